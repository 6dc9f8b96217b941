//! Lets a reconcile read a *shared store*, which is an Etcd in any namespace that has opted in to holding tenants' data,
//! and lets the store's reconcile read those tenants.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, Service};
use kube::api::{ApiResource, DynamicObject, ListParams, ObjectList, PostParams};
use serde_json::{Value, json};

use super::{ReconcileContext, ReconcileError, ReconcileResult, context::requests_in};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneStatus, Etcd},
        names,
        problem::Reason,
    },
    lifecycle::{Record, StoreName, TenantName},
    pki::ClientIdentity,
    render::{
        control_plane::{ChildNames, ServiceAddresses},
        etcd,
    },
    util::files::{Files, config_map_files, secret_files},
};

pub struct SharedStore {
    /// Whether `spec.sharedWith` matches this resource's namespace. Even if not, the tenant's data may be removed.
    pub admits_namespace: bool,
    /// The reason in the Etcd's own `Ready` condition, if it isn't ready.
    pub unready: Option<Reason>,
    pub address: SocketAddr,
    /// The contents of the Secret of the Etcd's CA.
    pub authority: Files,
    pub admin: ClientIdentity,
}

impl ReconcileContext {
    /// Returns None if there is no such Etcd, or if it has never been shared.
    pub async fn shared_store(&self, store: &StoreName) -> ReconcileResult<Option<SharedStore>> {
        store.check()?;
        let StoreName { namespace, name } = store;
        let Some(shared_etcd) = self.read_in::<Etcd>(namespace, &ApiResource::erase::<Etcd>(&()), name).await? else {
            return Ok(None);
        };
        let admits_namespace = names::matches_any(&shared_etcd.spec.shared_with, &self.owner.namespace);
        if !admits_namespace && !shared_etcd.status.as_ref().is_some_and(|status| status.details.is_shared) {
            return Ok(None);
        }
        let starting = || store.starting();
        let read_secret = async |name: String| {
            names::check_object_name("the shared Etcd's Secret", &name)?;
            let secret = self.read_in::<Secret>(namespace, &ApiResource::erase::<Secret>(&()), &name).await?;
            Ok::<_, ReconcileError>(secret_files(secret.ok_or_else(starting)?))
        };
        let service = self.read_in::<Service>(namespace, &ApiResource::erase::<Service>(&()), name).await?;
        let ready = shared_etcd.status.as_ref().and_then(|status| status.ready());
        Ok(Some(SharedStore {
            admits_namespace,
            unready: ready.and_then(|ready| serde_json::from_value(json!(ready.reason)).ok()),
            address: service.and_then(|service| ServiceAddresses::of(&service).address()).ok_or_else(starting)?,
            authority: read_secret(etcd::authority_secret(&shared_etcd)).await?,
            admin: ClientIdentity::of_secret(read_secret(etcd::client_secret(name)).await?),
        }))
    }

    /// Returns None if the tenant is gone, or is in a namespace that this operator doesn't serve.
    pub async fn status_of_tenant(&self, tenant: &TenantName) -> ReconcileResult<Option<ControlPlaneStatus>> {
        let control_planes = requests_in(&tenant.namespace, &ApiResource::erase::<ControlPlane>(&()));
        match self.send::<ControlPlane>(control_planes.get(&tenant.name, &Default::default())).await {
            Ok(control_plane) => Ok(control_plane.status),
            Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => Ok(None),
            Err(error) => Err(ReconcileError::of_request("read", &format!("ControlPlane {tenant}"), error)),
        }
    }

    /// Returns the pods of the tenant's API servers.
    pub async fn api_servers_of(&self, tenant: &TenantName) -> ReconcileResult<Vec<DynamicObject>> {
        let selector = format!("{}={}", names::APP_LABEL, ChildNames::of(&tenant.name).api_server_app());
        let pods = requests_in(&tenant.namespace, &ApiResource::erase::<Pod>(&()));
        let list = self.send::<ObjectList<DynamicObject>>(pods.list(&ListParams::default().labels(&selector))).await;
        Ok(list.map_err(|error| ReconcileError::of_request("list", "pods", error))?.items)
    }

    /// Returns the client certificate with which the operator reaches the tenant.
    pub async fn operator_identity_in(&self, tenant: &TenantName) -> ReconcileResult<Option<ClientIdentity>> {
        let (namespace, name) = (&tenant.namespace, &ChildNames::of(&tenant.name).record);
        let map = self.read_in::<ConfigMap>(namespace, &ApiResource::erase::<ConfigMap>(&()), name).await?;
        let Some(record) = map.and_then(|map| Record::read(name, &config_map_files(map)).ok()) else { return Ok(None) };
        let name = format!("{}-operator", record.cluster.name);
        names::check_object_name("the operator's Secret", &name)?;
        let secret = self.read_in::<Secret>(namespace, &ApiResource::erase::<Secret>(&()), &name).await?;
        Ok(secret.map(secret_files).map(ClientIdentity::of_secret))
    }

    /// Returns whether the resource's namespace is terminating. A dry-run create needs no right to read namespaces.
    pub async fn is_namespace_deleted(&self) -> ReconcileResult<bool> {
        let options = PostParams { dry_run: true, field_manager: None };
        let probe = json!({"metadata": {"generateName": "a"}});
        let request = self.requests(&ApiResource::erase::<ConfigMap>(&())).create(&options, probe.to_string().into());
        let response = self.send::<Value>(request).await;
        match response.map_err(|error| ReconcileError::of_request("dry-run the creation of", "a ConfigMap", error)) {
            Err(ReconcileError::Problem(problem)) if problem.reason == Reason::Deleting => Ok(true),
            answer => answer.map(|_| false),
        }
    }
}
