//! The caches of the host cluster's objects that several controllers read. Each keeps only the fields that they need.

pub mod backups;
mod conditions;
mod diagnosis;
pub mod operations;
mod pods;
pub mod rollout;
mod volumes;

use std::sync::Arc;

pub use conditions::Conditions;
pub use diagnosis::{check_nodes, diagnose, starting_or};
use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Service},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject},
};
pub use pods::{PodState, Termination, last_error};
use rollout::Rollout;
pub use volumes::VolumeClaim;

use super::{backup_store::PlatformStore, network_policies::NetworkPolicies};
use crate::{
    api::{
        matryoshka::{Backup, ControlPlane, ControlPlaneClass, ControlPlaneOperation, PlatformSnapshot},
        names::APP_LABEL,
        problem::Problem,
    },
    lifecycle::Inherited,
    render::{Settings, class::Class, control_plane::ServiceAddresses},
    runtime::{Cache, Lifetime, Ownership, ReconcileContext, ReconcileResult, Runtime, Summary},
    util::files::{self, Files},
};

/// Watches the objects of a kind that carry the operator's app label.
pub async fn watch<K: Resource<DynamicType = ()>, T: Summary>(runtime: &Arc<Runtime>) -> Arc<Cache<T>> {
    Cache::labelled(runtime, ApiResource::erase::<K>(&()), APP_LABEL).await
}

/// Deletes the pods that have this app label, without an Event. Returns true if there were none.
pub async fn delete_pods(cache: &Cache<PodState>, app: &str, ctx: &mut ReconcileContext) -> ReconcileResult<bool> {
    let pods = ctx.group(cache, app);
    for pod in pods.iter().filter(|pod| !pod.is_terminating()) {
        ctx.delete_quietly(cache, &pod.name, &pod.uid, DeleteParams::default()).await?;
    }
    Ok(pods.is_empty())
}

/// An object that the operator applies, with the few fields that it reads back.
pub struct Managed<Contents> {
    pub ownership: Ownership,
    pub contents: Contents,
}

pub trait Contents: Send + Sync + 'static {
    fn of(object: DynamicObject) -> Self;
}

impl<C: Contents> Summary for Managed<C> {
    fn new(object: DynamicObject) -> Self {
        Self { ownership: Ownership::new(&object.metadata), contents: C::of(object) }
    }
}

impl<C> AsRef<Ownership> for Managed<C> {
    fn as_ref(&self) -> &Ownership {
        &self.ownership
    }
}

impl Contents for () {
    fn of(_: DynamicObject) {}
}

impl Contents for ServiceAddresses {
    fn of(object: DynamicObject) -> Self {
        Self::of(&object.try_parse().unwrap_or_default())
    }
}

impl Contents for Files {
    fn of(object: DynamicObject) -> Self {
        files::config_map_files(object.try_parse().unwrap_or_default())
    }
}

impl Summary for Class {
    fn new(mut object: DynamicObject) -> Self {
        Self { name: object.name_any(), spec: serde_json::from_value(object.data["spec"].take()).unwrap_or_default() }
    }
}

/// The caches that the Etcd, ControlPlane and Backup controllers share.
pub struct Caches {
    pub pods: Arc<Cache<PodState>>,
    pub deployments: Arc<Cache<Rollout>>,
    pub claims: Arc<Cache<VolumeClaim>>,
    pub services: Arc<Cache<Managed<ServiceAddresses>>>,
    pub config_maps: Arc<Cache<Managed<Files>>>,
    /// `backups` and `operations` are grouped by their control plane.
    pub backups: Arc<Cache<backups::BackupSummary>>,
    pub operations: Arc<Cache<operations::OperationSummary>>,
    pub network_policies: Arc<NetworkPolicies>,
    pub backup_store: Option<Arc<PlatformStore>>,
    classes: Arc<Cache<Class>>,
    budgets: Arc<Cache<Managed<()>>>,
}

impl Caches {
    pub async fn start(
        runtime: &Arc<Runtime>,
        pods: Arc<Cache<PodState>>,
        deployments: Arc<Cache<Rollout>>,
        network_policies: Arc<NetworkPolicies>,
        backup_store: Option<Arc<PlatformStore>>,
        has_classes: bool,
    ) -> Arc<Self> {
        let classes = ApiResource::erase::<ControlPlaneClass>(&());
        Arc::new(Self {
            pods,
            deployments,
            network_policies,
            backup_store,
            classes: if has_classes {
                Cache::cluster_scoped(runtime, classes).await
            } else {
                Cache::empty(runtime, classes)
            },
            claims: watch::<PersistentVolumeClaim, _>(runtime).await,
            services: watch::<Service, _>(runtime).await,
            config_maps: watch::<ConfigMap, _>(runtime).await,
            backups: Cache::whole(runtime, ApiResource::erase::<Backup>(&())).await,
            operations: Cache::whole(runtime, ApiResource::erase::<ControlPlaneOperation>(&())).await,
            budgets: watch::<PodDisruptionBudget, _>(runtime).await,
        })
    }

    /// Returns the current values of a control plane's class and of the operator. `last_class` is the class that the
    /// control plane had until now.
    pub fn target_platform(
        &self,
        resource: &ControlPlane,
        class_name: Option<&String>,
        last_class: Option<&String>,
        inherited: Option<&Inherited>,
        settings: &Settings,
        ctx: &mut ReconcileContext,
    ) -> Result<PlatformSnapshot, Problem> {
        let classes = ctx.cluster_scoped(&self.classes);
        let class =
            Class::choose(&classes.iter().map(Arc::as_ref).collect::<Vec<_>>(), resource, class_name, last_class)?;
        Ok(PlatformSnapshot::latest(class, settings, resource, inherited))
    }

    /// Returns the domains in which the control plane's class lets it claim hostnames. A change applies at once, because
    /// it restarts no pod.
    pub fn gateway_domains(
        &self,
        resource: &ControlPlane,
        last_class: Option<&String>,
        ctx: &mut ReconcileContext,
    ) -> Vec<String> {
        let classes = ctx.cluster_scoped(&self.classes);
        let classes: Vec<&Class> = classes.iter().map(Arc::as_ref).collect();
        let class = Class::choose(&classes, resource, resource.spec.class_name.as_ref(), last_class);
        class.ok().flatten().map(|class| class.spec.gateway_domains.clone()).unwrap_or_default()
    }

    /// Returns a Backup of any control plane in the namespace.
    pub fn backup(&self, name: Option<&String>, ctx: &mut ReconcileContext) -> Option<Arc<backups::BackupSummary>> {
        let name = name?;
        // Subscriptions are by control plane, and this Backup may belong to another one.
        ctx.watch_kind(&self.backups);
        ctx.cached(&self.backups, name)
    }

    pub async fn ensure_budget(
        &self,
        ctx: &mut ReconcileContext,
        budget: &PodDisruptionBudget,
        is_wanted: bool,
    ) -> ReconcileResult<()> {
        match is_wanted {
            true => ctx.ensure(&self.budgets, budget, Lifetime::Owned).await.map(drop),
            false => ctx.prune(&self.budgets, &budget.name_any()).await,
        }
    }
}
