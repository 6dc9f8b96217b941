//! Issues and renews the certificates and keys of a ControlPlane, an Etcd, a Cluster or an EtcdadmConfig. A root is a
//! CA or another key that can't be replaced without harm, so its Secret may outlive the resource.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use tokio::{sync::Semaphore, task::JoinError};

use crate::{
    api::problem::{Problem, Reason},
    render::credentials::{CredentialSummary, Credentials, ExistingSecret},
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileResult},
    util::{files::secret_files, hash::sha256},
};

/// Limits the threads that generate and check keys, because each thread keeps a heap of its own.
static THREADS: Semaphore = Semaphore::const_new(2);

/// The result of the last check, which saves most reconciles a dozen reads and signature checks. It holds no key.
#[derive(Default)]
pub struct Checked(Option<Check>);

struct Check {
    wanted_hash: [u8; 32],
    /// The Secrets' revision before they were read.
    revision: u64,
    issued: Issued,
}

pub struct Issued {
    pub summary: CredentialSummary,
    /// The resource versions of the Secrets that were written.
    written: Vec<u64>,
}

/// Issues what is missing or due. The Secrets aren't read again until the wanted credentials change, somebody else
/// writes one of the Secrets, or a renewal is due.
pub async fn ensure(
    ctx: &mut ReconcileContext,
    wanted: Credentials,
    root_lifetime: Lifetime,
    checked: &mut Checked,
) -> ReconcileResult<CredentialSummary> {
    let hash = sha256(format!("{:?}", (&wanted, root_lifetime)).as_bytes());
    if let Some(Check { wanted_hash, revision, issued }) = &checked.0
        && *wanted_hash == hash
        && ctx.secrets_revision(wanted.names(), &issued.written) <= *revision
        && Timestamp::now() < issued.summary.next_renewal
    {
        return Ok(issued.summary.clone());
    }
    let revision = ctx.secrets_revision(wanted.names(), &[]);
    let issued = issue(ctx, wanted, root_lifetime, BTreeMap::new()).await?;
    Ok(checked.0.insert(Check { wanted_hash: hash, revision, issued }).issued.summary.clone())
}

/// `existing` must already hold any issuers that aren't in a Secret of this namespace.
pub async fn issue(
    ctx: &mut ReconcileContext,
    wanted: Credentials,
    root_lifetime: Lifetime,
    mut existing: BTreeMap<String, ExistingSecret>,
) -> ReconcileResult<Issued> {
    let mut ownerships = BTreeMap::new();
    for name in wanted.names() {
        if existing.contains_key(name) {
            continue;
        }
        let Some(secret) = ctx.secret(name).await? else { continue };
        let ownership = Ownership::new(&secret.metadata);
        // Two clusters that share a root CA would each accept the other's clients.
        let holder = ownership.holder();
        if wanted.may_be_user_provided(name)
            && ["Cluster/", "ControlPlane/", "Etcd/"].iter().any(|kind| holder.starts_with(kind))
            && !ctx.owns(&ownership)
        {
            let message = format!(
                "Secret {name:?} belongs to {holder}, whose data needs that key. For a new cluster, choose another name. \
                 To adopt the data of a deleted one, use exactly its name; a ClusterClass needs controlPlane.naming for that"
            );
            return Err(Problem::new(Reason::NotOwned, message).into());
        }
        existing.insert(name.clone(), ExistingSecret { is_ours: ctx.owns(&ownership), files: secret_files(secret) });
        ownerships.insert(name.clone(), ownership);
    }
    let always_kept = wanted.always_kept.clone();
    let thread = THREADS.acquire().await;
    let issuing = tokio::task::spawn_blocking(move || {
        let _thread = thread;
        wanted.render(&existing, Timestamp::now())
    });
    let (mut new_secrets, summary) = issuing.await.map_err(task_failed)??;
    // A suspended resource still renews its leaves. They go first, because any other change ends the reconcile.
    if ctx.suspended_by.is_some() {
        new_secrets.sort_by_key(|item| !item.is_due);
    }
    let mut written = Vec::new();
    for item in new_secrets {
        let name = item.secret.name_any();
        let lifetime = match item.is_root {
            true if always_kept.as_ref() == Some(&name) => Lifetime::Outlives,
            true => root_lifetime,
            false => Lifetime::Owned,
        };
        written.extend(match ownerships.get(&name) {
            Some(existing) if item.is_due => ctx.renew_secret(&item.secret, existing).await?,
            existing => ctx.apply_secret(&item.secret, existing, lifetime).await?,
        });
        if let Some(cause) = item.cause {
            ctx.event("Normal", "Issued", &format!("Issued the certificate in Secret {name:?}, because {cause}")).await;
        }
    }
    Ok(Issued { summary, written })
}

/// Converts the failure of the thread that issues certificates into a problem that is retried.
pub fn task_failed(error: JoinError) -> Problem {
    Problem::new(Reason::RequestFailed, format!("couldn't issue certificates: {error}"))
}
