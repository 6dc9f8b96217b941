//! Chooses the member that initializes an etcd cluster, and publishes its address for the other members.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
    core::ObjectMeta,
};
use serde_json::{Value, json};

use super::{Owners, POLL, waiting};
use crate::{
    api::{
        etcdadm::{EtcdadmConfig, EtcdadmState},
        names,
        problem::{Problem, Reason},
    },
    pki::AltName,
    render::etcd::CLIENT_PORT,
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileResult, Report},
    util::files::secret_files,
};

const LOCK_KEY: &str = "lock-information";
/// An annotation on the address Secret. It names the Machine that has the address.
const MACHINE_ANNOTATION: &str = "matryoshka.onmetal.de/machine";

fn address_secret(owners: &Owners) -> String {
    format!("{}-etcd-init", owners.cluster)
}

/// Returns the URLs at which new members join, or None until the first member's address is published.
pub async fn join_url(
    owners: &Owners,
    needs_bootstrap_data: bool,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Option<String>> {
    let name = address_secret(owners);
    let Some(secret) = ctx.secret(&name).await? else { return Ok(None) };
    if needs_bootstrap_data && is_stale(&secret, owners, ctx).await? {
        let message = format!(
            "the etcd address in Secret {name:?} belongs to a Machine that no longer exists; waiting for another \
             member to publish its address there. If no member is left, delete the Secret"
        );
        return Err(waiting(Reason::WaitingForInit, message));
    }
    let files = secret_files(secret);
    let text = |key| {
        let text = String::from_utf8_lossy(files.get(key)?);
        Some(text.trim_start_matches('\u{feff}').trim().to_string()).filter(|text| !text.is_empty())
    };
    let url_from_address =
        || AltName::parse(&text("address")?).map(|host| format!("https://{}", host.with_port(CLIENT_PORT)));
    let is_url = |text: &str| {
        text.starts_with("https://") && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/[]".contains(c))
    };
    let urls = text("clientUrls").or_else(url_from_address).filter(|urls| urls.split(',').all(is_url));
    let advice = format!(
        "Secret {name:?} must have the key \"address\" with the first member's hostname or IP address, or the key \
         \"clientUrls\" with comma-separated https URLs"
    );
    Ok(Some(urls.ok_or(Problem::new(Reason::InvalidSecret, advice))?))
}

/// Takes the lock for `etcdadm init`. The lock is only ever created, so exactly one member wins a race for it.
pub async fn take_lock(owners: &Owners, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let name = format!("{}-etcd-lock", owners.cluster);
    let secret = address_secret(owners);
    let wait_for = |first_member: &str| {
        let advice = if owners.has_machine {
            String::new()
        } else {
            format!(
                ". Once that member runs, set the key \"address\" of Secret {secret:?} to its hostname or IP address"
            )
        };
        let message = format!("waiting for the address of the first member{first_member}{advice}");
        Err(waiting(Reason::WaitingForInit, message))
    };
    if owners.is_initialized {
        return wait_for("");
    }
    let Some(lock) = ctx.config_map(&name).await? else {
        let metadata = ObjectMeta { name: Some(name), labels: Some(owners.labels()), ..Default::default() };
        let data = Some([(LOCK_KEY.into(), json!({"machineName": owners.member}).to_string())].into());
        return ctx.apply(&ConfigMap { metadata, data, ..Default::default() }, None, Lifetime::Owned).await.map(drop);
    };
    let information =
        lock.data.as_ref().and_then(|data| serde_json::from_str::<Value>(data.get(LOCK_KEY)?).ok()).unwrap_or_default();
    let holder = information["machineName"].as_str().unwrap_or_default();
    names::check_object_name(format!("ConfigMap {name:?}, machineName"), holder)?;
    if holder == owners.member {
        return Ok(());
    }
    // A member is named after its Machine or its EtcdadmConfig. If neither exists, the lock is freed for another.
    for kind in owners.machines.iter().chain(&[ApiResource::erase::<EtcdadmConfig>(&())]) {
        if ctx.read::<DynamicObject>(kind, holder).await?.is_some() {
            return wait_for(&format!(", {holder:?}"));
        }
    }
    ctx.delete_unchanged(&ApiResource::erase::<ConfigMap>(&()), &name, &Ownership::new(&lock.metadata)).await?;
    Err(waiting(Reason::WaitingForInit, format!("the first member, {holder:?}, is gone; choosing another")))
}

/// Whether the published address belongs to a Machine that no longer exists.
async fn is_stale(secret: &Secret, owners: &Owners, ctx: &ReconcileContext) -> ReconcileResult<bool> {
    let Some((machines, name)) = owners.machines.as_ref().zip(secret.annotations().get(MACHINE_ANNOTATION)) else {
        return Ok(false);
    };
    names::check_object_name(MACHINE_ANNOTATION, name)?;
    Ok(ctx.read::<DynamicObject>(machines, name).await?.is_none())
}

/// Publishes the address at which new members join, because upstream Cluster API doesn't. The first member publishes
/// its own address. Once that member's Machine is gone, any other member replaces the address with its own.
pub async fn publish_address(
    owners: &Owners,
    ctx: &mut ReconcileContext,
    report: &mut Report<EtcdadmState>,
) -> ReconcileResult<()> {
    if !owners.has_machine {
        return Ok(());
    }
    let Some(role) = report.details.role.clone() else { return Ok(()) };
    let existing = ctx.secret(&address_secret(owners)).await?;
    report.retry_every(if existing.is_some() { POLL * 12 } else { POLL });
    let is_due = match &existing {
        Some(secret) => is_stale(secret, owners, ctx).await?,
        None => role == "init",
    };
    if !is_due {
        return Ok(());
    }
    let Some(host) = owners.address.as_deref().and_then(AltName::parse) else { return Ok(()) };
    let url = format!("https://{}", host.with_port(CLIENT_PORT));
    let files = [("address".into(), host.to_string().into()), ("clientUrls".into(), url.into())];
    let mut secret = owners.secret(&address_secret(owners), files.into());
    secret.metadata.annotations = Some([(MACHINE_ANNOTATION.into(), owners.member.clone())].into());
    // The Secret is deleted with its Cluster, so that a later Cluster of the same name initializes a new etcd.
    secret.metadata.owner_references = owners.reference.clone().map(|cluster| vec![cluster]);
    let ownership = existing.map(|secret| Ownership::new(&secret.metadata));
    ctx.apply(&secret, ownership.as_ref(), Lifetime::Outlives).await.map(drop)
}
