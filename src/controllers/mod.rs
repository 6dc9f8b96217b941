//! A module per kind: what it watches, and its short pipeline.

mod certificate;
mod component;
mod kubeconfig;

use std::{collections::BTreeSet, sync::Arc};

use component::Components;

use crate::{
    api::matryoshka::{KubeAPIServer, KubeControllerManager, KubeScheduler},
    render::{Settings, inputs::SourceKind},
    runtime::{Runtime, drive, watch_sources},
};

const COMPONENTS: [&str; 3] = ["kubeapiserver", "kubecontrollermanager", "kubescheduler"];

pub fn names() -> impl Iterator<Item = &'static str> {
    COMPONENTS.into_iter().chain(["kubeconfig", "kubecertificate"])
}

/// Starts the named controllers and the watches that they need, and no others.
pub async fn start(runtime: &Arc<Runtime>, enabled: &BTreeSet<&str>, settings: Settings) {
    watch_sources(runtime, SourceKind::Secret).await;
    if enabled.contains("kubecertificate") {
        drive(runtime, Arc::new(certificate::Certificates)).await;
    }
    if enabled.contains("kubeconfig") {
        drive(runtime, Arc::new(kubeconfig::Kubeconfigs)).await;
    }
    let [api_server, controller_manager, scheduler] = COMPONENTS.map(|name| enabled.contains(name));
    if !(api_server || controller_manager || scheduler) {
        return;
    }
    let components = Components::start(runtime, settings).await;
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
