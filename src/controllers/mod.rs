//! A module per kind: what it watches, and its short pipeline.

mod certificate;
mod cluster;
mod component;
mod control_plane;
mod credentials;
mod etcd;
mod etcdadm;
mod fleet;
mod inside;
mod kubeconfig;
mod machine;
mod observed;
pub mod routes;

use std::{collections::BTreeSet, sync::Arc};

use component::Components;
use fleet::Fleet;
pub use fleet::Policy;
use k8s_openapi::api::core::v1::Pod;
use observed::Common;

use crate::{
    api::matryoshka::{KubeAPIServer, KubeControllerManager, KubeScheduler},
    render::{Settings, inputs::SourceKind},
    runtime::{Runtime, drive, watch_sources},
};

const COMPONENTS: [&str; 3] = ["kubeapiserver", "kubecontrollermanager", "kubescheduler"];

pub fn names() -> impl Iterator<Item = &'static str> {
    COMPONENTS.into_iter().chain([
        "kubeconfig",
        "kubecertificate",
        "etcd",
        "controlplane",
        "cluster",
        "machine",
        "etcdadmconfig",
    ])
}

/// Starts the named controllers and the watches that they need, and no others.
pub async fn start(runtime: &Arc<Runtime>, enabled: &BTreeSet<&str>, settings: Settings, policy: Policy) {
    watch_sources(runtime, SourceKind::Secret).await;
    if enabled.contains("kubecertificate") {
        drive(runtime, Arc::new(certificate::Certificates)).await;
    }
    if enabled.contains("kubeconfig") {
        drive(runtime, Arc::new(kubeconfig::Kubeconfigs)).await;
    }
    let [api_server, controller_manager, scheduler] = COMPONENTS.map(|name| enabled.contains(name));
    let [etcd, control_plane, cluster, machine, etcdadm] =
        ["etcd", "controlplane", "cluster", "machine", "etcdadmconfig"].map(|name| enabled.contains(name));
    let has_components = api_server || controller_manager || scheduler;
    let has_wholes = etcd || control_plane || cluster || machine;
    if has_components || has_wholes || etcdadm {
        watch_sources(runtime, SourceKind::ConfigMap).await;
    }
    if etcdadm {
        drive(runtime, Arc::new(etcdadm::EtcdadmConfigs)).await;
    }
    if !(has_components || has_wholes) {
        return;
    }
    let pods = observed::watch::<Pod, _>(runtime).await;
    if has_components {
        let components = Components::start(runtime, pods.clone(), settings.clone()).await;
        if api_server {
            drive::<KubeAPIServer, _>(runtime, components.clone()).await;
        }
        if controller_manager {
            drive::<KubeControllerManager, _>(runtime, components.clone()).await;
        }
        if scheduler {
            drive::<KubeScheduler, _>(runtime, components).await;
        }
    }
    if !has_wholes {
        return;
    }
    let common = Common::start(runtime, pods).await;
    if etcd {
        drive(runtime, etcd::Etcds::start(runtime, common.clone()).await).await;
    }
    if control_plane {
        drive(runtime, control_plane::ControlPlanes::start(runtime, common.clone(), settings.clone()).await).await;
    }
    if cluster || machine {
        let fleet = Fleet::start(runtime, common, policy).await;
        if cluster {
            drive(runtime, Arc::new(cluster::Clusters { fleet: fleet.clone(), settings })).await;
        }
        if machine {
            drive(runtime, Arc::new(machine::Machines(fleet))).await;
        }
    }
}
