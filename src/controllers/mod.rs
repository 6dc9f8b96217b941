//! One module for each kind's controller, and the modules that several controllers share.

mod backup;
mod backup_store;
mod certificate;
mod class;
mod cluster;
mod component;
mod control_plane;
mod credentials;
mod deletion_timeout;
mod etcd;
mod etcdadm;
mod host_caches;
mod jobs;
mod kubeconfig;
mod machine;
mod network_policies;
mod observed;
mod operation;
mod placement;
mod pool;
pub mod routes;
mod sites;
mod tenant_objects;

use std::{collections::BTreeSet, sync::Arc};

use backup_store::PlatformStore;
use component::Components;
pub use control_plane::{RolloutLimiter, WakeLimiter};
use host_caches::HostCaches;
pub use host_caches::Policy;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use observed::Caches;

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
        "controlplaneclass",
        "backup",
        "cluster",
        "machine",
        "etcdadmconfig",
        "nodedeployment",
        "sites",
    ])
}

/// Starts the named controllers and the watches that they need, and no others.
pub async fn start(
    runtime: &Arc<Runtime>,
    enabled: &BTreeSet<&str>,
    settings: Settings,
    policy: Policy,
    (rollouts, wakes): (Arc<RolloutLimiter>, Arc<WakeLimiter>),
) {
    if enabled.contains("sites") && runtime.serves_all_namespaces() {
        sites::start(runtime).await;
    }
    // Several confined operators may read one class, and would overwrite each other's verdict.
    if enabled.contains("controlplaneclass") && runtime.serves_all_namespaces() {
        drive(runtime, Arc::new(class::Classes(settings.clone()))).await;
    }
    if enabled.iter().any(|name| *name != "sites") {
        watch_sources(runtime, SourceKind::Secret).await;
    }
    if enabled.contains("kubecertificate") {
        drive(runtime, Arc::new(certificate::Certificates)).await;
    }
    if enabled.contains("kubeconfig") {
        drive(runtime, Arc::new(kubeconfig::Kubeconfigs)).await;
    }
    let [api_server, controller_manager, scheduler] = COMPONENTS.map(|name| enabled.contains(name));
    let [etcd, control_plane, cluster, machine, etcdadm, pool] =
        ["etcd", "controlplane", "cluster", "machine", "etcdadmconfig", "nodedeployment"]
            .map(|name| enabled.contains(name));
    let has_components = api_server || controller_manager || scheduler;
    let needs_shared_caches = etcd || control_plane || cluster || machine || pool || enabled.contains("backup");
    if has_components || needs_shared_caches || etcdadm {
        watch_sources(runtime, SourceKind::ConfigMap).await;
    }
    if etcdadm {
        drive(runtime, Arc::new(etcdadm::EtcdadmConfigs)).await;
    }
    if !(has_components || needs_shared_caches) {
        return;
    }
    let pods = observed::watch::<Pod, _>(runtime).await;
    let deployments = observed::watch::<Deployment, _>(runtime).await;
    let network_policies = network_policies::NetworkPolicies::start(runtime, policy.network.clone()).await;
    if has_components {
        let components = Arc::new(Components {
            deployments: deployments.clone(),
            pods: pods.clone(),
            trials: placement::Trials::new(pods.clone()),
            network_policies: network_policies.clone(),
            settings: settings.clone(),
        });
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
    if !needs_shared_caches {
        return;
    }
    let store = settings.backup_store.clone().map(|settings| PlatformStore::new(runtime, settings));
    let has_classes = enabled.contains("controlplaneclass");
    let caches = Caches::start(runtime, pods, deployments, network_policies, store.clone(), has_classes).await;
    if etcd {
        drive(runtime, etcd::Etcds::start(runtime, caches.clone(), settings.clone()).await).await;
    }
    if control_plane {
        let controller = control_plane::ControlPlanes::start(
            runtime,
            caches.clone(),
            settings.clone(),
            policy.tenant_role.clone(),
            (rollouts.clone(), wakes),
        )
        .await;
        let initial_reconciles = drive(runtime, controller).await;
        tokio::spawn(async move {
            initial_reconciles.finished().await;
            rollouts.mark_controller_started();
        });
        drive(runtime, Arc::new(operation::Operations(caches.clone()))).await;
    }
    if enabled.contains("backup") {
        if let Some(store) = store {
            tokio::spawn(backup_store::sweep_forever(store, caches.clone()));
        }
        drive(runtime, Arc::new(backup::Backups { caches: caches.clone(), settings: settings.clone() })).await;
    }
    if cluster || machine || pool {
        let caches = HostCaches::start(runtime, caches, policy, cluster || machine).await;
        if pool {
            drive(runtime, pool::Pools::start(runtime, caches.clone()).await).await;
        }
        if cluster {
            drive(runtime, Arc::new(cluster::Clusters { caches: caches.clone(), settings })).await;
        }
        if machine {
            drive(runtime, Arc::new(machine::Machines(caches))).await;
        }
    }
}
