//! Chooses the spec that a reconcile uses. An invalid edit must not stop renewals, backups or a running operation, so
//! these go on with the last valid spec.
//!
//! The last valid spec is kept in the status, and not in the record (the ConfigMap with the lifecycle's state). A
//! tenant can edit the record, so a spec from there would have bypassed the host's admission checks.

use kube::{ResourceExt, api::ApiResource};
use serde_json::{Value, json};

use super::{
    Scope, cluster_api, exposure, origin,
    platform::{self, ResolvedClass},
    record::StoredRecord,
    shared_store,
};
use crate::{
    api::{
        matryoshka::{ControlPlane, Etcd, FallbackSpecs, PlatformSnapshot},
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    lifecycle::{Record, Request},
    render::{
        class::with_pod_settings,
        control_plane::{ChildNames, Plan},
    },
    runtime::{ReconcileResult, catch_problem},
    util::encoding::without_nulls,
};

pub struct ChosenSpec {
    /// The ControlPlane with the chosen spec, and with its class's values.
    pub resource: ControlPlane,
    /// The same spec as JSON.
    pub json: Value,
    /// The values of the ControlPlaneClass and the operator that this control plane runs with.
    platform: PlatformSnapshot,
    /// A note for each field that the class locks, and whose value in the spec is therefore not used.
    overruled: Vec<String>,
    /// The pod settings are the last ones that worked, and not the spec's.
    pub is_pinned: bool,
    /// Why the current spec isn't used.
    pub refusal: Option<Problem>,
}

impl ChosenSpec {
    fn new(resource: &ControlPlane, platform: &PlatformSnapshot, spec: &Value) -> Result<Self, Problem> {
        let (resource, overruled) = platform.apply(resource, spec)?;
        let json = platform.effective_spec(spec);
        Ok(Self { resource, json, platform: platform.clone(), overruled, is_pinned: false, refusal: None })
    }
}

pub async fn choose_spec(
    scope: &mut Scope<'_>,
    resource: &ControlPlane,
    class: &ResolvedClass,
    stored: &StoredRecord,
) -> ReconcileResult<ChosenSpec> {
    let current = without_nulls(class.spec.clone());
    // Without a record or a last valid spec, there is nothing to fall back to.
    let (Some(record), Some(mut specs)) = (&stored.record, scope.report.details.specs.clone()) else {
        class.store_in_status(scope);
        let mut spec = ChosenSpec::new(resource, &class.in_use, &current)?;
        if !stored.exists() {
            cluster_api::default_network(scope, &mut spec.resource).await?;
        }
        return Ok(spec);
    };
    let mut refusal = None;
    if specs.last_valid != current {
        refusal = catch_problem(check_new_spec(scope, resource, class, record, &specs.last_valid).await)?.err();
        // A failed request or a suspension says nothing about the spec, so neither causes a fallback.
        if let Some(problem) =
            refusal.take_if(|problem| matches!(problem.reason, Reason::RequestFailed | Reason::Suspended))
        {
            return Err(problem.into());
        }
        if refusal.is_none() {
            specs = accept(specs, current, record);
            // The new spec is saved before it is applied, so that a later fallback never undoes what has been applied.
            scope.ctx.write_status(&["specs"], json!(specs)).await?;
            scope.report.details.specs = Some(specs.clone());
        }
    }
    // The last valid spec may name another class than the refused one, so its class is resolved again.
    let fallback = refusal.as_ref().map(|refusal| {
        let spec = serde_json::from_value(specs.last_valid.clone()).map_err(|_| refusal.clone())?;
        let resource = ControlPlane { metadata: resource.metadata.clone(), spec, status: None };
        platform::resolve_class(scope, &resource, specs.last_valid.clone(), Some(record)).map(|class| (resource, class))
    });
    let fallback = fallback.transpose()?;
    let (resource, class) = fallback.as_ref().map_or((resource, class), |(resource, class)| (resource, class));
    class.store_in_status(scope);

    // An operation that stops the pods, such as a restore, can pin their settings. The pods then start again with the
    // settings that last worked, so that an untested edit of the spec can't keep them from starting.
    let is_pinned = record.operation.as_ref().is_some_and(|operation| operation.pinned_at_generation.is_some());
    let pinned = match &specs.last_working {
        Some(pods) if is_pinned => {
            ChosenSpec::new(resource, &class.in_use, &with_pod_settings(&specs.last_valid, pods)).ok()
        }
        _ => None,
    };
    let valid = ChosenSpec::new(resource, &class.in_use, &specs.last_valid)?;
    // A user who has lowered the version is undoing an upgrade. Pinned settings with a later version would repeat that
    // upgrade, so they aren't used.
    let wanted_version = Version::parse(&valid.resource.spec.version).ok();
    let is_usable = |spec: &ChosenSpec| {
        Plan::new(&spec.resource, Some(record), &scope.controller.settings)
            .is_ok_and(|plan| Some(plan.version) <= wanted_version)
    };
    Ok(match pinned.filter(is_usable) {
        Some(spec) => ChosenSpec { is_pinned: true, refusal, ..spec },
        None => ChosenSpec { refusal, ..valid },
    })
}

/// A new spec is valid if it can be rendered, if it leads to the same data as the last valid one, and if the host gives
/// it the Service and the hostnames that it asks for.
async fn check_new_spec(
    scope: &mut Scope<'_>,
    resource: &ControlPlane,
    class: &ResolvedClass,
    record: &Record,
    last_valid: &Value,
) -> ReconcileResult<()> {
    let settings = &scope.controller.settings;
    let spec = ChosenSpec::new(resource, &class.in_use, &class.spec)?;
    let plan = Plan::new(&spec.resource, Some(record), settings)?;
    // The new spec may name another class, so the last valid one is read with the class in the status.
    let last_class = scope.report.details.platform.as_ref().map_or(&class.in_use, |platform| &platform.in_use);
    if let Ok(earlier) = ChosenSpec::new(resource, last_class, last_valid)
        && let Ok(earlier) = Plan::new(&earlier.resource, Some(record), settings)
    {
        plan.check_same_data(&earlier.data_location())?;
        if plan.wanted_datastore() != earlier.wanted_datastore() {
            shared_store::check_move(scope, &plan).await?;
        }
    }
    plan.check_source_ranges()?;
    plan.credentials(&plan.endpoint(&Default::default())?)?;
    exposure::ensure_service(scope, &plan).await.map(drop)
}

/// Makes `spec` the last valid one. If it changes the pods, the settings that worked are kept until the new ones do.
fn accept(earlier: FallbackSpecs, spec: Value, record: &Record) -> FallbackSpecs {
    let [before, after] = [&earlier.last_valid, &spec].map(|spec| with_pod_settings(&json!({}), spec));
    // The record has no version before the first start, and then no settings have worked yet.
    let last_working =
        earlier.last_working.or(Some(before)).filter(|working| *working != after && record.version.is_some());
    let is_leaving_external = record.datastore.is_external() && spec["etcd"]["external"].is_null();
    let external_etcd = earlier.last_valid.pointer("/etcd/external").cloned().or(earlier.external_etcd);
    FallbackSpecs { last_valid: spec, last_working, external_etcd: external_etcd.filter(|_| is_leaving_external) }
}

/// Returns the plan, which is the validated spec together with the record. If no record exists, the plan has a new one.
pub async fn plan<'a, 'scope: 'a>(
    scope: &mut Scope<'scope>,
    spec: &'a ChosenSpec,
    stored: &StoredRecord,
) -> ReconcileResult<Plan<'a>> {
    let (resource, settings) = (&spec.resource, &scope.controller.settings);
    let volumes =
        scope.ctx.group(&scope.caches.claims, &names::app_label("Etcd", &ChildNames::of(&resource.name_any()).etcd));
    let has_old_data = volumes.iter().any(|claim| claim.may_hold_data) || origin::has_had_data(&resource.metadata);
    let is_new = !stored.exists() && !has_old_data;
    let mut plan = match &resource.spec.restore_from {
        Some(from) if is_new => origin::plan_from_backup(scope, resource, from).await?,
        _ => Plan::new(resource, stored.record.as_ref(), settings)?,
    };
    plan.use_platform(&spec.platform, spec.overruled.clone());
    match &stored.record {
        None => plan.check_source_ranges()?,
        // A suspended control plane can't save its record, and this release inherits more fields than earlier ones.
        Some(record) if scope.ctx.suspended_by.is_some() => plan.record.inherited.clone_from(&record.inherited),
        Some(_) => {}
    }
    if is_new {
        origin::import(&mut plan, scope.ctx).await?;
    }
    if !stored.exists() {
        plan.record.has_data = has_old_data;
        // A ControlPlaneOperation that is older than the new record may have run long ago, so it must not run again.
        let operations = scope.ctx.group(&scope.caches.operations, &plan.name);
        let requests =
            operations.iter().filter_map(|operation| Request::from_resource(&operation.name, &operation.spec));
        requests.for_each(|request| plan.record.mark_handled(&request));
    }
    // While the data moves to a shared etcd, the spec describes only that one, so the managed Etcd keeps its settings.
    if plan.record.datastore.is_managed() && !plan.wanted_datastore().is_managed() {
        let etcd = scope.ctx.read::<Etcd>(&ApiResource::erase::<Etcd>(&()), &plan.children.etcd).await?;
        plan.former_etcd = etcd.map(|etcd| etcd.spec.settings);
    }
    plan.use_former_external(scope.report.details.specs.as_ref())?;
    if let Some(specs) = scope.report.details.specs.as_mut().filter(|specs| specs.external_etcd.is_some())
        && !plan.record.datastore.is_external()
    {
        // Only the record knows whether the data has left the external etcd.
        if !stored.exists() {
            let message = format!(
                "ConfigMap {:?} is gone, and the data may still be in the external etcd. Restore that ConfigMap, or \
                 set spec.etcd.external again",
                plan.children.record
            );
            return Err(Problem::new(Reason::RootLost, message).into());
        }
        specs.external_etcd = None;
    }
    // Velero may restore the ControlPlane before its record and its PersistentVolumeClaims. It skips objects that
    // exist, so empty ones that were created now would take their place.
    let has_its_volumes = !volumes.is_empty() || !plan.record.has_volumes() || plan.desired()?.is_ephemeral;
    origin::await_restored_objects(
        resource,
        plan.record.operation.is_some() || (stored.exists() && has_its_volumes),
        scope.report,
    )?;
    if !stored.exists() && has_old_data {
        plan.check_prefix_is_given()?;
    }

    scope.report.ignored.clone_from(&plan.ignored);
    if resource.spec.restore_from.is_some() && !plan.record.is_restored {
        scope
            .report
            .ignored
            .push("spec.restoreFrom: applies only to a new control plane; use `matryoshka restore`".into());
    }
    if resource.spec.import.is_some() && !plan.record.is_imported {
        scope.report.ignored.push("spec.import: is ignored, because the CAs and keys already exist".into());
    }
    Ok(plan)
}
