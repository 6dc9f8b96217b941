//! Renders each EtcdadmConfig, once, into a Secret with the first-boot data of a machine that runs an etcd member. One
//! member initializes the etcd cluster, and all others join it.

mod init;
mod owners;

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::core::v1::Secret,
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use owners::Owners;
use serde_json::json;

use super::credentials::{self, Checked};
use crate::{
    api::{
        etcdadm::{EtcdadmConfig, EtcdadmState},
        matryoshka::{KeyAlgorithm, Pki},
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    hosts::first_boot::{Member, Plan, RENEWAL_UNIT},
    pki::{Key, pem_blocks},
    render::{
        self,
        control_plane::{CLUSTER_NAME_LABEL, SECRET_TYPE},
        credentials::Credentials,
    },
    runtime::{
        ConditionStatus, Controller, Lifetime, Ownership, ReconcileContext, ReconcileError, ReconcileResult, Report,
        Sharers,
    },
    util::{
        encoding::without_nulls,
        files::{Files, secret_files},
        hash::short_hash,
        time::later,
    },
};

/// Cluster API's objects are polled and not watched, because their CRDs may not be installed.
const POLL: Duration = Duration::from_secs(5);
/// Annotations on the data Secret, from which a lost status can be rebuilt.
const ROLE_ANNOTATION: &str = "matryoshka.onmetal.de/role";
const SPEC_ANNOTATION: &str = "matryoshka.onmetal.de/spec";
const JOINS_ANNOTATION: &str = "matryoshka.onmetal.de/joins";

pub struct EtcdadmConfigs;

impl Controller<EtcdadmConfig> for EtcdadmConfigs {
    type Details = EtcdadmState;
    type Memory = Checked;

    const SUSPENDED_BY: &'static str = "the annotation cluster.x-k8s.io/paused";

    fn is_suspended(config: &EtcdadmConfig) -> bool {
        config.annotations().contains_key("cluster.x-k8s.io/paused")
    }

    async fn reconcile(
        &self,
        config: &EtcdadmConfig,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdadmState>,
        checked: &mut Checked,
    ) -> ReconcileResult<String> {
        let name = config.name_any();
        let existing = ctx.secret(&name).await?;
        ctx.check_owned("Secret", &name, existing.as_ref().map(|secret| Ownership::new(&secret.metadata)).as_ref())?;
        let annotation = |key| existing.as_ref().and_then(|secret| secret.annotations().get(key).cloned());
        let spec_hash = short_hash(without_nulls(json!(config.spec)).to_string(), 8);
        report.details = EtcdadmState::new(existing.as_ref().map(|_| name.clone()), annotation(ROLE_ANNOTATION));
        existing.iter().for_each(|secret| warn_of_expiry(secret, report));
        let plan = Plan::new(&config.spec);
        if annotation(SPEC_ANNOTATION).is_some_and(|hash| hash != spec_hash) {
            report.ignored.push(format!(
                "spec: changed since the bootstrap data was rendered. To render the data again, delete Secret {name:?}"
            ));
        } else if let Ok(plan) = &plan {
            report.ignored.clone_from(&plan.ignored);
        }
        // From here on, a plan means that the data has yet to be rendered. Once it exists, an invalid spec is harmless.
        let plan = if existing.is_none() { Some(plan?) } else { None };

        let owners = Owners::find(config, ctx).await;
        if plan.is_some() || owners.is_err() {
            report.retry_every(POLL);
        }
        let owners = owners?;
        if owners.is_paused {
            ctx.suspended_by.get_or_insert("the Cluster's spec.paused");
            report.retry_every(POLL);
        }
        let join_url = init::join_url(&owners, plan.is_some(), ctx).await?;
        if let Some((old, new)) = annotation(JOINS_ANNOTATION).zip(join_url.as_ref()).filter(|(old, new)| old != *new)
            && !owners.has_machine
        {
            report.ignored.push(format!(
                "etcd's new address {new} is ignored, because the existing bootstrap data joins {old}. If the machine \
                 hasn't joined yet, delete Secret {name:?}"
            ));
        }
        if plan.is_some() && join_url.is_none() {
            init::take_lock(&owners, ctx).await?;
        }
        let has_data = join_url.is_some() || existing.is_some();
        // The CA, client and address Secrets belong to the whole cluster, so that any member may write them.
        ctx.share_with(Some(Sharers::Set(owners.cluster.clone())));
        let shared = ensure_shared_secrets(config, &owners, has_data, ctx, report, checked).await;
        let published = init::publish_address(&owners, ctx, report).await;
        ctx.share_with(None);
        let (authority, ()) = (shared?, published?);

        if let Some(plan) = plan {
            let role = if join_url.is_some() { "join" } else { "init" };
            let text =
                |key| authority.get(key).map(|file| String::from_utf8_lossy(file).into_owned()).unwrap_or_default();
            let member = Member {
                name: owners.member.clone(),
                join_url,
                ca_certificate: text("tls.crt"),
                ca_key: text("tls.key"),
            };
            let data = plan.render(&member, &ctx.files(plan.sources()?).await?)?;
            let format = json!(plan.format).as_str().unwrap_or_default().into();
            let mut secret = owners.secret(&name, [("value".into(), data.into()), ("format".into(), format)].into());
            secret
                .annotations_mut()
                .extend([(ROLE_ANNOTATION.into(), role.into()), (SPEC_ANNOTATION.into(), spec_hash)]);
            secret.annotations_mut().extend(member.join_url.map(|url| (JOINS_ANNOTATION.into(), url)));
            ctx.apply(&secret, None, Lifetime::Owned).await?;
            report.details = EtcdadmState::new(Some(name.clone()), Some(role.into()));
        }
        Ok(format!("Secret {name:?} has the bootstrap data"))
    }

    fn summarize(report: &mut Report<EtcdadmState>, problem: Option<&Problem>) {
        let outcome = match problem {
            Some(problem) if report.details.ready != Some(true) => Err(problem.clone()),
            _ => Ok(String::new()),
        };
        report.outcome("DataSecretAvailable", &outcome);
    }
}

/// etcdadm signs a member's certificates for a year. Data that has no timer to renew them gets a warning before then.
fn warn_of_expiry(data: &Secret, report: &mut Report<EtcdadmState>) {
    let files = secret_files(data.clone());
    let renews = files.get("value").is_some_and(|value| String::from_utf8_lossy(value).contains(RENEWAL_UNIT));
    let Some(Time(rendered_at)) = data.creation_timestamp().filter(|_| !renews) else { return };
    let [warn_at, ends_at] = [305, 365].map(|days| later(rendered_at, SignedDuration::from_hours(24 * days)));
    if Timestamp::now() < warn_at {
        return report.requeue_at(warn_at);
    }
    let message = format!(
        "The member's certificates expire at about {ends_at}, and its bootstrap data doesn't renew them. Replace the machine"
    );
    report.condition("CertificatesExpiring", ConditionStatus::True, "CertificatesExpiring", &message);
}

/// Ensures and returns the CA, and ensures the two Secrets that an API server needs. All three outlive the members.
async fn ensure_shared_secrets(
    config: &EtcdadmConfig,
    owners: &Owners,
    has_data: bool,
    ctx: &mut ReconcileContext,
    report: &mut Report<EtcdadmState>,
    checked: &mut Checked,
) -> ReconcileResult<Files> {
    let cluster = &owners.cluster;
    let ca_secret = format!("{cluster}-managed-etcd");
    let client_secret = format!("{cluster}-apiserver-etcd-client");
    let public_secret = format!("{cluster}-etcd");
    // etcdadm loads only RSA keys.
    let pki = Pki { key_algorithm: Some(KeyAlgorithm::Rsa2048), ..Default::default() };
    let mut wanted = Credentials::new(&config.metadata, &pki, SECRET_TYPE, owners.labels())?;
    wanted.authority(&ca_secret, "etcd-ca");
    // Another controller may provide the client and public Secrets, but the public one must hold the same CA.
    let ownership_of = |secret: Option<Secret>| secret.map(|secret| Ownership::new(&secret.metadata));
    if ownership_of(ctx.secret(&client_secret).await?).is_none_or(|ownership| ctx.owns(&ownership)) {
        let user = names::fit(&format!("{cluster}-kube-apiserver-etcd-client"), Limit::CommonName);
        wanted.client(&client_secret, &ca_secret, &user, Some("system:masters"));
    }
    wanted.missing_root_advice = has_data.then(|| "Each etcd machine has a copy in /etc/etcd/pki".into());
    report.requeue_at(credentials::ensure(ctx, wanted, Lifetime::Outlives, checked).await?.next_renewal);

    let missing = || waiting(Reason::RollingOut, format!("waiting for Secret {ca_secret:?}"));
    let authority = secret_files(ctx.secret(&ca_secret).await?.ok_or_else(missing)?);
    if !authority.get("tls.key").is_some_and(|key| Key::parse(key).is_ok_and(|key| key.is_rsa())) {
        let message = format!(
            "the CA in Secret {ca_secret:?} has no RSA key, so etcdadm can't use it. Delete the EtcdadmConfigs of \
             {cluster:?}, that Secret and any Secret {cluster}-etcd-init, and create the EtcdadmConfigs again"
        );
        return Err(Problem::new(Reason::InvalidSecret, message).into());
    }
    let certificate = authority.get("tls.crt").cloned().unwrap_or_default();
    let published = ctx.secret(&public_secret).await?;
    let existing = ownership_of(published.clone());
    let holds_same_ca =
        |file: &Vec<u8>| pem_blocks(&certificate).first().is_some_and(|ca| pem_blocks(file).contains(ca));
    let is_foreign = existing.as_ref().is_some_and(|ownership| !ctx.owns(ownership));
    if !is_foreign || !published.map(secret_files).is_some_and(|files| files.values().any(holds_same_ca)) {
        let files = BTreeMap::from(["tls.crt", "ca.crt"].map(|key| (key.into(), certificate.clone())));
        ctx.apply(&owners.secret(&public_secret, files), existing.as_ref(), Lifetime::Outlives).await?;
    }
    Ok(authority)
}

impl Owners {
    fn labels(&self) -> BTreeMap<String, String> {
        [(CLUSTER_NAME_LABEL.into(), self.cluster.clone())].into()
    }

    fn secret(&self, name: &str, files: Files) -> Secret {
        let mut secret = render::secret(&Default::default(), name, SECRET_TYPE, files);
        secret.metadata.labels = Some(self.labels());
        secret
    }
}

fn waiting(reason: Reason, message: String) -> ReconcileError {
    Problem::new(reason, message).into()
}
