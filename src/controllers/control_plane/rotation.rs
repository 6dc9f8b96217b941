//! Takes a rotation through its stages. A pass ends a stage by changing the record alone, and the next one's Secrets follow.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;

use super::{
    ControlPlanes, probe,
    refresh::{self, Sweep},
};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, RequestResult, Root, RotationStage, RotationState},
        names,
        problem::{Problem, Reason},
    },
    etcd::Connection,
    pki::{self, ClientIdentity},
    render::{
        control_plane::{
            Consumer, Endpoint, Plan,
            encryption::{Encryption, encrypts},
            rotation::{AUTHORITY_LABEL, ROTATE_ANNOTATION, Rotation, SWITCH_TOKEN, node_mark},
        },
        credentials::{CredentialSummary, encryption::is_rewritten},
        etcd::{CLIENT_PORT, client_secret},
        inputs::Inputs,
    },
    runtime::{
        ConditionStatus, ReconcileContext, ReconcileError, ReconcileResult, Report,
        tenant::{Error, Tenant},
    },
    util::{
        files::{self, secret_files},
        time::{later, whole_second},
    },
};

const POLL: Duration = Duration::from_secs(5);
const MOST_NODES_NAMED: usize = 100;
const MOST_NODES_REMEMBERED: usize = 500;

/// One pass's work on the keys.
pub struct Turn<'a, 'plan> {
    pub planes: &'a ControlPlanes,
    pub plan: &'a mut Plan<'plan>,
    pub endpoint: &'a Endpoint,
    pub standing: &'a CredentialSummary,
    pub sweep: &'a mut Sweep,
    pub ctx: &'a mut ReconcileContext,
    pub report: &'a mut Report<ControlPlaneState>,
}

/// What a stage still waits for.
type Obstacle = Option<String>;

fn some_of(names: &[String]) -> String {
    match names.split_at_checked(5) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and more", first.join(", ")),
        _ => names.join(", "),
    }
}

fn needs_rewriting(plan: &Plan<'_>, standing: &CredentialSummary) -> bool {
    let is_too_early =
        plan.rotation().is_some_and(|it| it.has(Root::EncryptionKey) && it.stage < RotationStage::Waiting);
    let is_left = |encryption: &Encryption| !is_rewritten(&standing.providers, &encryption.rewritten);
    !is_too_early && !standing.providers.is_empty() && plan.record.encryption.as_ref().is_some_and(is_left)
}

impl Turn<'_, '_> {
    /// Returns what is left to do.
    pub async fn take(mut self, resource: &ControlPlane, is_serving: bool) -> ReconcileResult<Option<Problem>> {
        let earlier = self.plan.rotation().map(|rotation| rotation.stage);
        let obstacle = match self.ctx.suspended_by {
            Some(field) => Some(format!("{field} holds it")),
            _ if self.plan.record.operation.is_some() => Some("a restore comes first".into()),
            _ if !is_serving => Some("waiting for the API server".into()),
            _ => self.advance(resource).await?,
        };
        let Some(rotation) = self.plan.rotation() else {
            let is_busy = needs_rewriting(self.plan, self.standing);
            return Ok(obstacle
                .filter(|_| is_busy)
                .map(|why| Problem::new(Reason::Rotating, format!("encryption: {why}"))));
        };
        let work = match (rotation.token.as_str(), rotation.decrypts) {
            (_, true) => "turning encryption off",
            (SWITCH_TOKEN, _) => "turning encryption on",
            _ => "rotating",
        };
        let step = format!("{work}, step {} of 4, {:?}", rotation.stage as u8 + 1, rotation.stage);
        if earlier != Some(rotation.stage) {
            self.ctx.event("Normal", "Rotating", &format!("Began {step}")).await;
        }
        let message = obstacle.map_or(step.clone(), |obstacle| format!("{step}: {obstacle}"));
        Ok(Some(Problem::new(Reason::Rotating, message)))
    }

    /// It changes the record at most once, as all that it sees follows from the record as it was.
    async fn advance(&mut self, resource: &ControlPlane) -> ReconcileResult<Obstacle> {
        let rotation = self.plan.rotation().cloned();
        if needs_rewriting(self.plan, self.standing) {
            return self.rewrite().await;
        }
        let Some(rotation) = rotation else {
            self.begin(resource).await;
            return Ok(None);
        };
        self.report.requeue_after(POLL);
        let obstacle = match rotation.stage {
            RotationStage::Waiting => self.await_tenant(&rotation).await?,
            stage => match self.await_pods(usize::MAX).await? {
                None if stage == RotationStage::Dropping => self.forget().await?,
                obstacle => obstacle,
            },
        };
        if obstacle.is_none() {
            self.plan.end_stage(self.standing, Timestamp::now());
        }
        Ok(obstacle)
    }

    async fn begin(&mut self, resource: &ControlPlane) {
        let (plan, now) = (&mut *self.plan, Timestamp::now());
        if let Some(change) = plan.change_of_encryption(self.standing, now) {
            plan.record.trust.rotation = Some(change);
        } else if let Some(token) = plan.record.take_up(resource.annotations(), ROTATE_ANNOTATION) {
            match plan.requested_rotation(&token, self.standing, now) {
                Ok(rotation) => plan.record.trust.rotation = Some(rotation),
                Err(why) => {
                    self.ctx.event("Warning", "RotationRefused", &format!("{token:?}: {why}")).await;
                    plan.record.trust.answer = Some(RequestResult::new(&token, Err(why)));
                }
            }
        }
        if plan.rotation().is_some_and(|rotation| rotation.has(Root::Ca)) {
            let current = self.standing.authorities.get(&plan.record.ca_secret).map(|term| term.hash.clone());
            plan.record.trust.first_authority = plan.record.trust.first_authority.take().or(current);
        }
    }

    /// For the first `count` consumers to run with the Secrets as they now are. These are read live, as this pass may
    /// just have written them.
    async fn await_pods(&mut self, count: usize) -> ReconcileResult<Obstacle> {
        // First, or pods would count as current for having a Secret that is about to change.
        for derived in self.plan.derived_secrets() {
            let [own, origin] = [self.ctx.secret(&derived.name).await?, self.ctx.secret(&derived.origin).await?]
                .map(|it| it.map(secret_files));
            if !own.zip(origin).is_some_and(|(own, origin)| (derived.is_current)(own, origin)) {
                return Ok(Some(format!("waiting for Secret {:?}", derived.name)));
            }
        }
        let mut behind = Vec::new();
        for consumer in self.plan.consumers(self.endpoint)?.iter().take(count) {
            behind.extend(self.stragglers(consumer).await?);
        }
        if !behind.is_empty() {
            return Ok(Some(format!("waiting for the pods {} to be replaced or ready", some_of(&behind))));
        }
        Ok(None)
    }

    async fn stragglers(&mut self, consumer: &Consumer) -> ReconcileResult<Vec<String>> {
        let files = self.ctx.files(consumer.sources()).await?.0;
        let checksum = consumer
            .checksum(&Inputs(files.into_iter().map(|(source, files)| (source, files::digests(&files))).collect()));
        let mut pods = self.ctx.group(&self.planes.caches.pods, &consumer.app);
        pods.retain(|pod| !pod.is_finished);
        if pods.is_empty() {
            return Ok(vec![format!("of {}", consumer.app)]);
        }
        Ok(pods
            .iter()
            .filter(|pod| !pod.is_ready() || pod.checksum.as_ref() != Some(&checksum))
            .map(|pod| pod.name.clone())
            .collect())
    }

    async fn tenant(&mut self) -> ReconcileResult<Result<Tenant, Error>> {
        Ok(probe::as_operator(self.plan, self.endpoint, self.ctx).await?.map(|(tenant, _)| tenant))
    }

    async fn rewrite(&mut self) -> ReconcileResult<Obstacle> {
        self.report.requeue_after(POLL);
        if let Some(obstacle) = self.await_pods(1).await? {
            return Ok(Some(obstacle));
        }
        // A member that misses the rewrite would keep data whose key then goes, and a recovery might take that.
        let store = self.ctx.cached(&self.planes.kinds.etcds, &self.plan.children.etcd);
        if store.is_some_and(|store| store.contents.ready.is_err()) {
            return Ok(Some("waiting for every member of etcd to be healthy".into()));
        }
        let (tenant, providers) = (self.tenant().await?, &self.standing.providers);
        let purpose = format!("{providers:?} {:?}", self.plan.record.answer);
        Ok(Some(match async { self.sweep.rewrite(&tenant?, &purpose).await }.await {
            Ok(true) => {
                self.plan.record.encryption = Some(Encryption { rewritten: providers.clone() });
                "every Secret is rewritten".into()
            }
            Ok(false) => {
                self.report.requeue_after(Duration::ZERO);
                format!("rewriting the Secrets; {} are done", self.sweep.count)
            }
            Err(error) => format!("rewriting the Secrets: {error}"),
        }))
    }

    async fn await_tenant(&mut self, rotation: &Rotation) -> ReconcileResult<Obstacle> {
        let tenant = match self.tenant().await? {
            Ok(tenant) => tenant,
            Err(error) => return Ok(Some(error.problem().message)),
        };
        let said = |error: Error| Some(error.problem().message);
        let mut obstacles = Vec::from_iter(self.await_nodes(&tenant, rotation).await.unwrap_or_else(said));
        if rotation.has(Root::EtcdCa) {
            obstacles.extend(self.await_members().await?);
        }
        if let Some(until) = tokens_valid_until(self.plan)?.filter(|until| Timestamp::now() < *until) {
            obstacles.push(format!("old service-account tokens are valid until {until:.0}"));
        }
        // Last, as a token is refused from the moment that its Secret has another.
        if obstacles.is_empty() && rotation.has(Root::ServiceAccountKey) {
            let reissued = self.sweep.reissue_tokens(&tenant, &rotation.id).await;
            return Ok(
                reissued.map_or_else(said, |is_done| (!is_done).then(|| "issuing the token Secrets anew".into()))
            );
        }
        Ok(Some(obstacles.join("; ")).filter(|all| !all.is_empty()))
    }

    /// They take up a new certificate without a restart, once their kubelets have refreshed the file.
    async fn await_members(&mut self) -> ReconcileResult<Obstacle> {
        let name = &self.plan.children.etcd;
        let mut identity = ClientIdentity::of_secret(secret_files(
            self.ctx.secret(&client_secret(name)).await?.ok_or(ReconcileError::Conflict)?,
        ));
        identity.authority =
            pki::certificates(&identity.authority).next().ok_or(ReconcileError::Conflict)?.to_pem().into();
        let mut behind = Vec::new();
        for pod in self.ctx.group(&self.planes.caches.pods, &names::app_label("Etcd", name)) {
            let Some(address) = pod.address.filter(|_| !pod.is_gone) else { continue };
            if Connection::open((address, CLIENT_PORT).into(), name, &identity).await.is_err() {
                behind.push(pod.name.clone());
            }
        }
        Ok((!behind.is_empty()).then(|| format!("waiting for {} to answer with a new certificate", some_of(&behind))))
    }

    async fn await_nodes(&mut self, tenant: &Tenant, rotation: &Rotation) -> Result<Obstacle, Error> {
        let Some(hash) = self.plan.record.trust.moved_to().filter(|_| rotation.has(Root::Ca)) else { return Ok(None) };
        let nodes = unmoved_nodes(tenant, hash, rotation).await?;
        if let Some(rotation) = &mut self.plan.record.trust.rotation {
            let room = MOST_NODES_REMEMBERED.saturating_sub(rotation.old_nodes.len());
            rotation.old_nodes.extend(nodes.iter().take(room).cloned());
        }
        self.report.details.rotation.iter_mut().for_each(|state| state.nodes.clone_from(&nodes));
        Ok((!nodes.is_empty()).then(|| {
            format!(
                "the nodes {} have the old CA. Machines move by themselves. Replace any other, or run on it as root what this \
                 prints: {} --node-script",
                some_of(&nodes),
                self.plan.rotate_command()
            )
        }))
    }

    async fn forget(&mut self) -> ReconcileResult<Obstacle> {
        let forgotten = match self.tenant().await? {
            Ok(tenant) => refresh::forget_authorities(&tenant, self.plan, self.ctx).await?,
            Err(error) => Err(error),
        };
        Ok(forgotten.err().map(|error| error.problem().message))
    }
}

fn tokens_valid_until(plan: &Plan<'_>) -> Result<Option<Timestamp>, Problem> {
    let waiting = plan.rotation().filter(|it| it.has(Root::ServiceAccountKey) && it.stage == RotationStage::Waiting);
    waiting.map(|rotation| Ok(later(rotation.since, plan.token_overlap()?))).transpose()
}

/// One that has joined since every server moved got only the new CA, unless it is an old one that has registered again.
async fn unmoved_nodes(tenant: &Tenant, hash: &str, rotation: &Rotation) -> Result<Vec<String>, Error> {
    let query = format!("/api/v1/nodes?limit=100&labelSelector={AUTHORITY_LABEL}!={}", node_mark(hash));
    let (mut names, mut position) = (Vec::new(), Some(String::new()));
    while let Some(here) = position.filter(|_| names.len() < MOST_NODES_NAMED) {
        let page;
        (page, position) = tenant.metadata(&query, &here).await?;
        for node in page {
            let is_older = node.creation_timestamp.is_none_or(|time| time.0 <= rotation.since);
            names.extend(
                node.name.filter(|name| names::is_subdomain(name) && (is_older || rotation.old_nodes.contains(name))),
            );
        }
    }
    names.truncate(MOST_NODES_NAMED);
    Ok(names)
}

pub fn report(
    plan: &Plan<'_>,
    standing: &CredentialSummary,
    report: &mut Report<ControlPlaneState>,
) -> Result<(), Problem> {
    let whole = |time: Timestamp| Time(whole_second(time));
    let (until, earlier) = (tokens_valid_until(plan)?.map(whole), report.details.rotation.take());
    report.details.last_rotation.clone_from(&plan.record.trust.answer);
    report.details.rotation = plan.rotation().map(|rotation| RotationState {
        token: rotation.token.clone(),
        roots: rotation.roots.clone(),
        stage: rotation.stage,
        since: whole(rotation.since),
        nodes: earlier.filter(|state| state.stage == rotation.stage).map(|state| state.nodes).unwrap_or_default(),
        old_tokens_valid_until: until,
    });
    match plan.expiring_authority(standing) {
        Some((term, warning)) if term.warn_at <= Timestamp::now() => {
            report.condition("AuthorityExpiring", ConditionStatus::True, "AuthorityExpiring", &warning)
        }
        _ => {}
    }
    let is_whole = plan.record.encryption.as_ref().is_some_and(|it| encrypts(&it.rewritten));
    let outcome = match (encrypts(&standing.providers), is_whole) {
        _ if plan.has_users_encryption(standing) => return Ok(()),
        (true, true) => Ok("Secrets are encrypted in etcd".into()),
        (true, false) => {
            Err(Problem::new(Reason::Rotating, "New writes are encrypted, and the stored Secrets are being rewritten"))
        }
        (false, _) if plan.rotation().is_some_and(|it| it.has(Root::EncryptionKey)) => {
            Err(Problem::new(Reason::Rotating, "New writes aren't encrypted; UpToDate says how far the change is"))
        }
        (false, _) => {
            Err(Problem::new(Reason::NotEncrypted, "To encrypt Secrets in etcd, set spec.encryption.enabled"))
        }
    };
    report.outcome("Encrypted", &outcome);
    Ok(())
}
