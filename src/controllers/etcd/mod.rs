//! Keeps an etcd cluster: its objects first, and then one step with its members.

mod members;
mod storage;
mod survey;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::{
    ResourceExt,
    api::{DeleteParams, DynamicObject},
};
use survey::Survey;

use super::{
    credentials::{self, Checked},
    observed::{self, Common, Contents, PodState, VolumeClaim, Written},
};
use crate::{
    api::{
        matryoshka::{Etcd, EtcdState},
        problem::{Problem, Reason},
    },
    etcd::Volume,
    render::{
        etcd::{self, Admission, Plan},
        quantity,
        version::Version,
    },
    runtime::{Cache, Controller, Halt, Lifetime, Pass, Report, Runtime},
};

/// Set once the cluster has answered. From then on an empty volume is lost data, and no fresh start.
const FOUNDED_ANNOTATION: &str = "matryoshka.onmetal.de/founded";
const IDLE_POLL: Duration = Duration::from_secs(30);

pub struct Etcds {
    common: Arc<Common>,
    sets: Arc<Cache<Written<Set>>>,
}

struct Set {
    replicas: usize,
    /// None until its controller has seen the latest template.
    revision: Option<String>,
    /// The size and class of new volumes. None if ephemeral.
    template: Option<(u64, Option<String>)>,
}

impl Contents for Set {
    fn of(object: DynamicObject) -> Self {
        let set: StatefulSet = object.try_parse().unwrap_or_default();
        let (spec, status) = (set.spec.unwrap_or_default(), set.status.unwrap_or_default());
        let claim = spec.volume_claim_templates.into_iter().flatten().find_map(|claim| claim.spec);
        Self {
            replicas: spec.replicas.unwrap_or(1).unsigned_abs() as usize,
            revision: status.update_revision.filter(|_| status.observed_generation >= set.metadata.generation),
            template: claim.map(|claim| {
                let size = claim.resources.and_then(|all| quantity::bytes(all.requests?.get("storage")?));
                (size.unwrap_or(0), claim.storage_class_name)
            }),
        }
    }
}

/// What the host holds of one cluster, by ordinal.
struct Observed {
    set: Option<Arc<Written<Set>>>,
    pods: BTreeMap<usize, Arc<PodState>>,
    claims: BTreeMap<usize, Arc<VolumeClaim>>,
}

impl Observed {
    /// Without a StatefulSet, a pod for every volume that was kept, so that they can form a quorum.
    fn pod_count(&self) -> usize {
        let kept = self.claims.iter().filter(|(_, claim)| claim.was_bound).map(|(ordinal, _)| ordinal + 1).max();
        self.set.as_ref().map(|set| set.contents.replicas).max(kept).unwrap_or(1).clamp(1, 5)
    }

    fn is_all_empty(&self) -> bool {
        (0..self.pod_count())
            .all(|ordinal| self.pods.get(&ordinal).is_some_and(|pod| survey::volume(pod) == Volume::Empty))
    }
}

impl Etcds {
    pub async fn start(runtime: &Arc<Runtime>, common: Arc<Common>) -> Arc<Self> {
        Arc::new(Self { common, sets: observed::watch::<StatefulSet, _>(runtime).await })
    }

    async fn observe(&self, plan: &Plan<'_>, pass: &mut Pass) -> Result<Observed, Halt> {
        let set = pass.get(&self.sets, &plan.name).await?;
        pass.check_owned("StatefulSet", &plan.name, set.as_ref().map(|set| &set.claim))?;
        let (pods, claims) = (pass.group(&self.common.pods, &plan.app), pass.group(&self.common.claims, &plan.app));
        let numbered =
            |name: &str, expected: &dyn Fn(usize) -> String| etcd::ordinal(name).filter(|n| expected(*n) == name);
        let pod = |pod: Arc<PodState>| Some((numbered(&pod.name, &|n| plan.pod_name(n))?, pod));
        let claim =
            |claim: Arc<VolumeClaim>| Some((numbered(&claim.name, &|n| etcd::claim_name(&plan.name, n))?, claim));
        Ok(Observed {
            set,
            pods: pods.into_iter().filter_map(pod).collect(),
            claims: claims.into_iter().filter_map(claim).collect(),
        })
    }

    /// A StatefulSet's claim template can't change, so the set is made anew around its running pods.
    async fn keep_set(&self, plan: &Plan<'_>, seen: &mut Observed, count: usize, pass: &mut Pass) -> Result<(), Halt> {
        let members = plan.members(count, storage::smallest_volume(plan, seen))?;
        let digests = pass.digests(members.sources()).await?;
        let desired = members.finish(&digests)?;
        let template = (!plan.storage.ephemeral).then(|| (plan.size, plan.storage.storage_class_name.clone()));
        if let Some(set) = seen.set.as_ref().filter(|set| set.claim.is_terminating || set.contents.template != template)
        {
            if !set.claim.is_terminating {
                pass.delete(
                    &self.sets,
                    &plan.name,
                    &set.claim.uid,
                    DeleteParams::orphan(),
                    "its volumes' template changed",
                )
                .await?;
            }
            return Err(Problem::new(Reason::RollingOut, "waiting for the earlier StatefulSet to go").into());
        }
        seen.set = Some(pass.ensure(&self.sets, &desired, Lifetime::Owned).await?);
        Ok(())
    }
}

impl Controller<Etcd> for Etcds {
    type Details = EtcdState;
    type Memory = Checked;

    fn is_suspended(resource: &Etcd) -> bool {
        resource.spec.suspend
    }

    async fn reconcile(
        &self,
        resource: &Etcd,
        pass: &mut Pass,
        report: &mut Report<EtcdState>,
        checked: &mut Checked,
    ) -> Result<String, Halt> {
        let plan = Plan::new(resource)?;
        report.ignored = plan.ignored();
        report.look_again_within(IDLE_POLL);
        check_version(&plan.version, report.details.version.as_deref())?;
        let mut seen = self.observe(&plan, pass).await?;
        let is_founded = resource.annotations().contains_key(FOUNDED_ANNOTATION);
        storage::check_kind(&plan, &seen, is_founded)?;

        let mut wanted = plan.credentials()?;
        let has_data = is_founded || seen.claims.values().any(|claim| claim.was_bound);
        wanted.has_data = has_data.then(|| "To start over, delete this resource and its volume claims".into());
        let roots = resource.spec.deletion_policy.unwrap_or_default().into();
        report.look_again_at(credentials::keep(pass, wanted, roots, checked).await?.next_renewal);
        for service in plan.services() {
            pass.ensure(&self.common.services, &service, Lifetime::Owned).await?;
        }
        self.common.keep_budget(pass, &plan.disruption_budget(), plan.replicas > 1).await?;
        report.details.endpoint =
            Some(etcd::client_url(&format!("{}.{}.svc", plan.name, resource.namespace().unwrap_or_default())));
        report.details.client_secret = Some(etcd::client_secret(&plan.name));

        let survey = Survey::take(&plan, &seen, pass).await?;
        let cluster = survey.cluster(&plan, &seen);
        survey.report(&plan, cluster.as_ref(), report);
        if cluster.is_some() && !is_founded {
            pass.annotate(FOUNDED_ANNOTATION, "true").await?;
        }
        let is_new = !is_founded && seen.pod_count() == 1;
        let may_start_over = (plan.storage.ephemeral || !is_founded) && seen.is_all_empty();
        let (count, admission) = match &cluster {
            Some(cluster) => (cluster.pods_needed(), cluster.admission()),
            None if is_new || may_start_over => (1, Admission::Found),
            None => (seen.pod_count(), Admission::Closed),
        };
        pass.ensure(&self.common.config_maps, &plan.admission(&admission), Lifetime::Owned).await?;
        self.keep_set(&plan, &mut seen, count, pass).await?;
        self.keep_volumes(&plan, &seen, pass, report).await?;

        // Again, as applying the set may have outdated its pods, or changed their number.
        match survey.cluster(&plan, &seen) {
            Some(cluster) => self.advance(&plan, &seen, &survey, &cluster, pass, report).await,
            None => Err(self.revive(&seen, &survey, admission == Admission::Found, pass, report).await?.into()),
        }
    }
}

/// etcd can't open the data of a later minor, or join members that are two minors behind.
fn check_version(wanted: &Version, running: Option<&str>) -> Result<(), Problem> {
    match running.and_then(|text| Version::parse(text).ok()) {
        Some(running) if !(0..=1).contains(&wanted.minors_after(&running)) => Err(Problem::new(
            Reason::VersionRefused,
            format!("spec.version: the members run {running}, so {wanted} must be of the same minor or the next"),
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_moves_up_by_at_most_one_minor() {
        let allows = |wanted| check_version(&Version::parse(wanted).unwrap(), Some("3.6.4")).is_ok();
        assert_eq!(["3.5.16", "3.6.1", "3.7.0", "3.8.0"].map(allows), [false, true, true, false]);
    }
}
