//! Lets the holders of the chart's tenant role read a control plane's kubeconfig. RBAC can limit a right to Secrets
//! only by their exact names, so each control plane gets a Role for its own, and a RoleBinding with the same subjects as
//! the namespace's bindings of the tenant role.

use std::sync::Arc;

use k8s_openapi::api::rbac::v1::{Role, RoleBinding, Subject};
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};

use super::Scope;
use crate::{
    api::problem::Reason,
    controllers::observed::{Managed, watch},
    render::control_plane::Plan,
    runtime::{Cache, Lifetime, ReconcileResult, Runtime, Summary},
};

/// A RoleBinding, grouped by the ClusterRole that it refers to.
struct Binding {
    cluster_role: Option<String>,
    subjects: Vec<Subject>,
}

impl Summary for Binding {
    fn new(object: DynamicObject) -> Self {
        let RoleBinding { role_ref, subjects, .. } = object.try_parse().unwrap_or_default();
        let cluster_role = (role_ref.kind == "ClusterRole").then_some(role_ref.name);
        Self { subjects: subjects.filter(|_| cluster_role.is_some()).unwrap_or_default(), cluster_role }
    }

    fn group(&self) -> Option<&str> {
        self.cluster_role.as_deref()
    }
}

pub struct KubeconfigReaders {
    tenant_role: String,
    all_bindings: Arc<Cache<Binding>>,
    own_roles: Arc<Cache<Managed<()>>>,
    own_bindings: Arc<Cache<Managed<()>>>,
}

impl KubeconfigReaders {
    pub async fn start(runtime: &Arc<Runtime>, tenant_role: String) -> Self {
        Self {
            tenant_role,
            all_bindings: Cache::whole(runtime, ApiResource::erase::<RoleBinding>(&())).await,
            own_roles: watch::<Role, _>(runtime).await,
            own_bindings: watch::<RoleBinding, _>(runtime).await,
        }
    }
}

pub async fn ensure(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    let (Some(readers), ctx) = (&scope.controller.kubeconfig_readers, &mut *scope.ctx) else { return Ok(()) };
    let bindings = ctx.group(&readers.all_bindings, &readers.tenant_role);
    let subjects: Vec<Subject> = bindings.iter().flat_map(|binding| binding.subjects.clone()).collect();
    let has_tenants = !subjects.is_empty();
    let (role, binding) = plan.kubeconfig_readers(subjects);
    let name = role.name_any();
    // A tenant chooses the Secret's name, so the right is given only once the operator has written that Secret. It then
    // stays through other faults of the Kubeconfig.
    let kubeconfig = ctx.cached(&scope.children.kubeconfigs, &plan.name).filter(|child| ctx.owns(&child.ownership));
    let is_own_secret = match kubeconfig.as_ref().map(|child| &child.contents.ready) {
        Some(Ok(_)) => true,
        Some(Err(problem)) if problem.reason == Reason::NotOwned => false,
        _ => ctx.cached(&readers.own_bindings, &name).is_some(),
    };
    if has_tenants && is_own_secret {
        ctx.ensure(&readers.own_roles, &role, Lifetime::Owned).await?;
        ctx.ensure(&readers.own_bindings, &binding, Lifetime::Owned).await.map(drop)
    } else {
        ctx.prune(&readers.own_bindings, &name).await?;
        ctx.prune(&readers.own_roles, &name).await
    }
}
