//! Keeps the Secrets of a ControlPlane or an Etcd issued.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use crate::{
    render::{
        credentials::{Credentials, Found, Standing},
        inputs::{secret_files, sha256},
    },
    runtime::{Claim, Halt, Lifetime, Pass},
};

/// Spares most passes a dozen reads and signature checks, and holds no key.
#[derive(Default)]
pub struct Checked(Option<([u8; 32], Standing)>);

pub async fn keep(
    pass: &mut Pass,
    wanted: Credentials,
    roots: Lifetime,
    checked: &mut Checked,
) -> Result<Standing, Halt> {
    let state = sha256(format!("{:?}", (&wanted, roots, pass.secrets_revision(wanted.names()))).as_bytes());
    if let Some((_, standing)) =
        checked.0.as_ref().filter(|(seen, standing)| *seen == state && Timestamp::now() < standing.next_renewal)
    {
        return Ok(standing.clone());
    }

    let (mut found, mut claims) = (BTreeMap::new(), BTreeMap::new());
    for name in wanted.names() {
        let Some(secret) = pass.secret(name).await? else { continue };
        let claim = Claim::new(&secret.metadata);
        // Sharing a neighbour's root would open each to the other's clients.
        if wanted.may_be_given(name)
            && ["Cluster/", "ControlPlane/", "Etcd/"].iter().any(|kind| claim.holder().starts_with(kind))
        {
            pass.check_owned("Secret", name, Some(&claim))?;
        }
        found.insert(name.clone(), Found { is_ours: pass.owns(&claim), files: secret_files(secret) });
        claims.insert(name.clone(), claim);
    }
    let always_kept = wanted.always_kept.clone();
    let issuing = tokio::task::spawn_blocking(move || wanted.finish(&found, Timestamp::now()));
    let (made, standing) = issuing.await.map_err(|_| Halt::Outdated)??;
    for each in made {
        let name = each.secret.name_any();
        let lifetime = match each.is_root {
            true if always_kept.as_ref() == Some(&name) => Lifetime::Outlives,
            true => roots,
            false => Lifetime::Owned,
        };
        pass.apply(&each.secret, claims.get(&name), lifetime).await?;
        if let Some(cause) = each.cause {
            pass.event("Normal", "Issued", &format!("Issued the certificate in Secret {name:?}, as {cause}")).await;
        }
    }
    checked.0 = Some((state, standing.clone()));
    Ok(standing)
}
