//! Renders the objects that each kind's controller would create, assuming that every pod starts.
//!
//! A [`ResourceInContext`] is one resource with the other objects of its namespace in the input. Nothing is known of a real host
//! cluster, so Services have no addresses or earlier node ports, and the host isn't OpenShift.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::cluster::ResourceInContext;
use crate::{
    api::{
        matryoshka::{ControlPlane, Etcd, KubeAPIServer, KubeControllerManager, KubeScheduler, PlatformSnapshot},
        problem::Problem,
    },
    etcd::JoinPolicy,
    lifecycle::Record,
    render::{
        Settings, certificate,
        class::Class,
        component::{self, Component},
        control_plane::{self, ChildNames, ServiceAddresses},
        credentials::{Credentials, ExistingSecret},
        etcd, kubeconfig, pool,
    },
    util::files::{self, Files},
};

#[derive(Default)]
pub struct Output {
    pub objects: Vec<Value>,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
}

/// Renders everything except workloads: Secrets, Services and child resources.
pub fn prerequisites(view: &ResourceInContext, settings: &Settings) -> Result<Output, Problem> {
    match view.kind() {
        "ControlPlane" => with_plan(view, settings, |resource, plan| control_plane(view, resource, plan)),
        "Etcd" => etcd(view, &view.resource()?, settings),
        "KubeCertificate" => {
            let plan = certificate::Plan::new(&view.resource()?)?;
            view.check_free("Secret", plan.target.name())?;
            let inputs = view.inputs(plan.sources(), Files::clone);
            let ignored = plan.ignored.clone();
            let existing = view.files("Secret", plan.target.name());
            Ok(Output { objects: vec![json!(plan.render(&inputs, existing, Timestamp::now())?.secret)], ignored })
        }
        "Kubeconfig" => {
            let resource = view.resource()?;
            let plan = kubeconfig::Plan::new(&resource)?;
            let inputs = view.inputs(plan.sources(), Files::clone);
            Ok(Output { objects: vec![json!(plan.render(&inputs)?)], ignored: Vec::new() })
        }
        "NodeDeployment" => Ok(Output { objects: Vec::new(), ignored: pool::validate(&view.resource()?)? }),
        _ => Ok(Output::default()),
    }
}

/// Renders the resource's Deployment or StatefulSet, if it has one.
pub fn workload(view: &ResourceInContext, settings: &Settings) -> Result<Output, Problem> {
    match view.kind() {
        "ControlPlane" => with_plan(view, settings, |_, plan| {
            // The only workload that a ControlPlane creates itself is the controller for its NodeUnits and NodeGroups.
            let digests = view.inputs([plan.sites_source()?].into(), files::digests);
            let sites = plan.has_sites().then(|| plan.sites_deployment(&digests)).transpose()?;
            Ok(Output { objects: sites.iter().map(|deployment| json!(deployment)).collect(), ignored: Vec::new() })
        }),
        "KubeAPIServer" => component(view, &view.resource::<KubeAPIServer>()?, settings),
        "KubeControllerManager" => component(view, &view.resource::<KubeControllerManager>()?, settings),
        "KubeScheduler" => component(view, &view.resource::<KubeScheduler>()?, settings),
        "Etcd" => {
            let resource = view.resource()?;
            let plan = etcd::Plan::new(&resource, settings)?;
            let members = plan.members(plan.replicas, plan.size)?;
            let digests = view.inputs(members.sources(), files::digests);
            Ok(Output { objects: vec![json!(members.render(&digests)?)], ignored: Vec::new() })
        }
        _ => Ok(Output::default()),
    }
}

fn component(view: &ResourceInContext, resource: &impl Component, settings: &Settings) -> Result<Output, Problem> {
    let files = view.inputs(component::configuration_sources(resource), Files::clone);
    let plan = component::Plan::with_files(resource, settings, &files)?;
    let digests = view.inputs(plan.sources(), files::digests);
    let ignored = plan.ignored.clone();
    Ok(Output { objects: vec![json!(plan.render(&digests)?)], ignored })
}

/// Applies the class to a ControlPlane, and passes the resulting plan to `render`. If the input has the record, which
/// is the ConfigMap with the settings that the data depends on, the plan keeps those settings.
fn with_plan(
    view: &ResourceInContext,
    settings: &Settings,
    render: impl FnOnce(&ControlPlane, control_plane::Plan) -> Result<Output, Problem>,
) -> Result<Output, Problem> {
    let original: ControlPlane = view.resource()?;
    let record = ChildNames::of(original.metadata.name.as_deref().unwrap_or_default()).record;
    let earlier_record = view.files("ConfigMap", &record).map(|files| Record::read(&record, files)).transpose()?;
    let class = Class::choose(&view.classes(), &original, original.spec.class_name.as_ref(), None)?;
    let platform =
        PlatformSnapshot::latest(class, settings, &original, earlier_record.as_ref().map(|record| &record.inherited));
    let (resource, overruled) = platform.apply(&original, view.spec())?;
    let planned = control_plane::Plan::new(&resource, earlier_record.as_ref(), settings);
    let mut plan = planned.map_err(|problem| platform.explain(problem, view.spec()))?;
    plan.use_platform(&platform, overruled);
    render(&resource, plan)
}

fn control_plane(
    view: &ResourceInContext,
    resource: &ControlPlane,
    mut plan: control_plane::Plan,
) -> Result<Output, Problem> {
    plan.check_source_ranges()?;
    let imported =
        plan.import(&view.inputs(plan.import_source()?.into_iter().collect(), Files::clone), Timestamp::now())?;
    let endpoint = plan.endpoint(&ServiceAddresses::default())?;
    let pods = plan.wanted_pods();
    let mut objects = vec![json!(plan.service(None)), json!(plan.record_object())];
    objects.extend(plan.route_kind().map(|kind| plan.route(kind, &kind.resources()[0], false)));
    objects.extend(issue_credentials(view, &plan.credentials(&endpoint)?, imported)?);
    objects.extend(plan.etcd().map(|etcd| json!(etcd)));
    objects.push(json!(plan.api_server(&endpoint, &pods)?));
    objects.push(json!(plan.controller_manager(&pods)?));
    objects.push(json!(plan.scheduler(&pods)?));
    objects
        .extend(plan.kubeconfigs(&endpoint).iter().chain(&plan.audit_kubeconfig()).map(|kubeconfig| json!(kubeconfig)));
    objects.extend(plan.has_sites().then(|| json!(plan.sites_kubeconfig())));
    if resource.spec.replicas > 1 {
        objects.extend(plan.disruption_budgets().iter().map(|budget| json!(budget)));
    }
    Ok(Output { objects, ignored: plan.ignored })
}

fn etcd(view: &ResourceInContext, resource: &Etcd, settings: &Settings) -> Result<Output, Problem> {
    let plan = etcd::Plan::new(resource, settings)?;
    let mut objects = issue_credentials(view, &plan.credentials()?, Vec::new())?;
    objects.extend(plan.services(false).map(|service| json!(service)));
    // This ConfigMap says which member may start without data. In a running cluster, none may.
    objects.push(json!(plan.join_policy(&JoinPolicy::Closed)));
    objects.extend((plan.replicas > 1).then(|| json!(plan.disruption_budget())));
    Ok(Output { objects, ignored: plan.ignored() })
}

fn issue_credentials(
    view: &ResourceInContext,
    wanted: &Credentials,
    imported: Vec<(String, Files)>,
) -> Result<Vec<Value>, Problem> {
    let find = |name: &String| {
        let files = view.files("Secret", name)?.clone();
        Some((name.clone(), ExistingSecret { files, is_ours: view.check_free("Secret", name).is_ok() }))
    };
    let imported = imported.into_iter().map(|(name, files)| (name, ExistingSecret { files, is_ours: true }));
    let (secrets, _) = wanted.render(&imported.chain(wanted.names().filter_map(find)).collect(), Timestamp::now())?;
    Ok(secrets.iter().map(|desired| json!(desired.secret)).collect())
}
