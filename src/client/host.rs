//! Reads control planes and their objects from the host cluster.

use std::fmt::Debug;

use anyhow::anyhow;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        authorization::v1::SelfSubjectAccessReview,
        core::v1::{ConfigMap, Pod},
    },
};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::ControlPlaneView;
use crate::{
    api::{matryoshka::ControlPlane, names::APP_LABEL},
    lifecycle::Record,
    render::control_plane::ChildNames,
    util::files::config_map_files,
};

#[derive(Clone)]
pub struct HostCluster {
    pub client: Client,
    pub url: String,
    pub namespace: String,
}

impl HostCluster {
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Returns an API that keeps the fields of a newer release, and can read an object that doesn't match the Rust
    /// type.
    pub fn untyped<K: Resource<DynamicType = ()>>(&self) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.namespace, &ApiResource::erase::<K>(&()))
    }

    pub async fn control_plane(&self, name: &str) -> anyhow::Result<ControlPlaneView> {
        let object = self.untyped::<ControlPlane>().get_opt(name).await?;
        match object {
            Some(object) => Ok(ControlPlaneView::new(object)),
            None => Err(self.not_found_error(name).await),
        }
    }

    /// Whether the record exists: the ConfigMap in which the operator keeps a control plane's state. A record without a
    /// ControlPlane means that a deleted control plane has left its data behind.
    pub async fn has_record(&self, name: &str) -> bool {
        matches!(self.api::<ConfigMap>().get_opt(&ChildNames::of(name).record).await, Ok(Some(_)))
    }

    pub async fn record(&self, name: &str) -> anyhow::Result<Record> {
        let name = ChildNames::of(name).record;
        Ok(Record::read(&name, &config_map_files(self.api::<ConfigMap>().get(&name).await?))?)
    }

    pub async fn not_found_error(&self, name: &str) -> anyhow::Error {
        let hint = match self.has_record(name).await {
            true => {
                "the data of a deleted control plane is kept: `undelete` or `create` adopts it, and `delete --purge` removes it"
            }
            false => {
                "`matryoshka list -A` shows all control planes, and `matryoshka undelete` brings back a deleted one"
            }
        };
        anyhow!("namespace {:?} has no control plane {name:?}; {hint}", self.namespace)
    }

    /// Whether the user may do this in the namespace.
    pub async fn is_allowed(&self, verb: &str, group: &str, resource: &str) -> anyhow::Result<bool> {
        let attributes = json!({"namespace": self.namespace, "group": group, "resource": resource, "verb": verb});
        let review: SelfSubjectAccessReview =
            serde_json::from_value(json!({"metadata": {}, "spec": {"resourceAttributes": attributes}}))?;
        let response = Api::all(self.client.clone()).create(&Default::default(), &review).await?;
        Ok(response.status.is_some_and(|status| status.allowed))
    }

    pub async fn labelled<K>(&self, label: &str, value: &str) -> kube::Result<Vec<K>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned,
    {
        Ok(self.api::<K>().list(&ListParams::default().labels(&format!("{label}={value}"))).await?.items)
    }

    /// Returns the pods whose [`APP_LABEL`] is `app` and that aren't terminating, with the ready ones first.
    pub async fn pods(&self, app: &str) -> kube::Result<Vec<Pod>> {
        let mut pods: Vec<Pod> = self.labelled(APP_LABEL, app).await?;
        pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        pods.sort_by_key(|pod| !is_ready(pod));
        Ok(pods)
    }
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Explains a 404 that means that the CRD isn't installed. A 404 for a missing namespace is passed on unchanged.
pub fn explain_missing_kind(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 404 && !status.message.starts_with("namespaces ") => {
            anyhow!("the host cluster has no ControlPlane CRD; install the matryoshka chart")
        }
        error => error.into(),
    }
}
