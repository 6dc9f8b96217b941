//! Keeps the Secrets of a ControlPlane or an Etcd issued.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::Semaphore;

use crate::{
    render::credentials::{CredentialSummary, Credentials, Found},
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileError, ReconcileResult},
    util::{files::secret_files, hash::sha256},
};

/// For the work on keys. Each thread keeps a heap of its own.
static THREADS: Semaphore = Semaphore::const_new(2);

/// Spares most passes a dozen reads and signature checks, and holds no key.
#[derive(Default)]
pub struct Checked(Option<Check>);

struct Check {
    wanted: [u8; 32],
    /// Of the Secrets, before they were read.
    revision: u64,
    issued: Issued,
}

pub struct Issued {
    pub standing: CredentialSummary,
    /// The versions of the Secrets that it wrote.
    written: Vec<u64>,
}

pub async fn ensure(
    ctx: &mut ReconcileContext,
    wanted: Credentials,
    roots: Lifetime,
    checked: &mut Checked,
) -> ReconcileResult<CredentialSummary> {
    let hash = sha256(format!("{:?}", (&wanted, roots)).as_bytes());
    if let Some(Check { wanted: seen, revision, issued }) = &checked.0
        && *seen == hash
        && ctx.secrets_revision(wanted.names(), &issued.written) <= *revision
        && Timestamp::now() < issued.standing.next_renewal
    {
        return Ok(issued.standing.clone());
    }
    let revision = ctx.secrets_revision(wanted.names(), &[]);
    let issued = issue(ctx, wanted, roots, BTreeMap::new()).await?;
    Ok(checked.0.insert(Check { wanted: hash, revision, issued }).issued.standing.clone())
}

/// `found` starts with the issuers that are in no Secret of this namespace.
pub async fn issue(
    ctx: &mut ReconcileContext,
    wanted: Credentials,
    roots: Lifetime,
    mut found: BTreeMap<String, Found>,
) -> ReconcileResult<Issued> {
    let mut claims = BTreeMap::new();
    for name in wanted.names() {
        if found.contains_key(name) {
            continue;
        }
        let Some(secret) = ctx.secret(name).await? else { continue };
        let claim = Ownership::new(&secret.metadata);
        // Sharing a neighbour's root would open each to the other's clients.
        if wanted.may_be_given(name)
            && ["Cluster/", "ControlPlane/", "Etcd/"].iter().any(|kind| claim.holder().starts_with(kind))
        {
            ctx.check_owned("Secret", name, Some(&claim))?;
        }
        found.insert(name.clone(), Found { is_ours: ctx.owns(&claim), files: secret_files(secret) });
        claims.insert(name.clone(), claim);
    }
    let always_kept = wanted.always_kept.clone();
    let thread = THREADS.acquire().await;
    let issuing = tokio::task::spawn_blocking(move || {
        let _thread = thread;
        wanted.finish(&found, Timestamp::now())
    });
    let (made, standing) = issuing.await.map_err(|_| ReconcileError::Conflict)??;
    let mut written = Vec::new();
    for each in made {
        let name = each.secret.name_any();
        let lifetime = match each.is_root {
            true if always_kept.as_ref() == Some(&name) => Lifetime::Outlives,
            true => roots,
            false => Lifetime::Owned,
        };
        written.extend(ctx.apply_secret(&each.secret, claims.get(&name), lifetime).await?);
        if let Some(cause) = each.cause {
            ctx.event("Normal", "Issued", &format!("Issued the certificate in Secret {name:?}, as {cause}")).await;
        }
    }
    Ok(Issued { standing, written })
}
