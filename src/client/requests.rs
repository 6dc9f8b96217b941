//! Requests an operation by setting its annotation on the ControlPlane.

use anyhow::bail;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::HostCluster;
use crate::api::matryoshka::ControlPlane;

/// Returns a value that tells this request from earlier ones. The status reports the request's result under it.
pub fn new_token() -> String {
    Timestamp::now().as_millisecond().to_string()
}

pub async fn send(host: &HostCluster, name: &str, annotation: &str, value: &str) -> anyhow::Result<()> {
    if let Some(message) = host.control_plane(name).await?.blocking_spec_error() {
        bail!("correct the spec of {name} first: {message}");
    }
    let patch = Patch::Merge(json!({"metadata": {"annotations": {annotation: value}}}));
    Ok(host.untyped::<ControlPlane>().patch(name, &PatchParams::default(), &patch).await.map(drop)?)
}
