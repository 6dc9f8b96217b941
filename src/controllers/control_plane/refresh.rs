//! Brings a tenant's own objects in line with its keys, after a restore or in a rotation.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::names,
    render::control_plane::Plan,
    runtime::{
        ReconcileContext, ReconcileError, ReconcileResult,
        tenant::{Error, Tenant},
    },
    util::files::secret_files,
};

/// So few that their annotations fit in one answer.
const SECRETS: &str = "/api/v1/secrets?limit=15";
/// Of each pass, which has a deadline.
const SHARE: Duration = Duration::from_secs(5);

/// A walk through the tenant's Secrets over several passes. After a restart it starts again, which does no harm.
#[derive(Default)]
pub struct Sweep {
    /// A walk for another purpose doesn't count.
    purpose: String,
    position: String,
    pub count: usize,
}

impl Sweep {
    /// An API server stores an object anew on any write, if it read it with another key than the first. True when all are.
    pub async fn rewrite(&mut self, tenant: &Tenant, purpose: &str) -> Result<bool, Error> {
        self.walk(tenant, purpose, SECRETS, &json!({})).await
    }

    /// Empties the Secrets that hold a service account's token, which the controller manager then fills in again.
    pub async fn reissue_tokens(&mut self, tenant: &Tenant, purpose: &str) -> Result<bool, Error> {
        let query = format!("{SECRETS}&fieldSelector=type=kubernetes.io/service-account-token");
        self.walk(tenant, purpose, &query, &json!({"data": {"token": null, "ca.crt": null}})).await
    }

    async fn walk(&mut self, tenant: &Tenant, purpose: &str, query: &str, change: &Value) -> Result<bool, Error> {
        let (started, purpose) = (Instant::now(), format!("{purpose} {query}"));
        if self.purpose != purpose {
            *self = Self { purpose, ..Default::default() };
        }
        while started.elapsed() < SHARE {
            let (page, next) = tenant.metadata(query, &self.position).await?;
            for each in &page {
                let [namespace, name] =
                    [&each.namespace, &each.name].map(|text| text.as_deref().filter(|it| names::is_subdomain(it)));
                let Some((namespace, name)) = namespace.zip(name) else { continue };
                match tenant.merge(&format!("/api/v1/namespaces/{namespace}/secrets/{name}"), change).await {
                    // Not if it is the namespace that is gone, as after a forced deletion: the Secret is then still stored.
                    Err(Error::Refused { code: 404, status }) if status["details"]["kind"] == "secrets" => {}
                    Err(error) if error.is(404) => {
                        return Err(Error::NoAnswer(format!(
                            "Secret {namespace}/{name} has outlived its namespace; create that again"
                        )));
                    }
                    // A token that is immutable stays as it is, and no key is kept for it.
                    Err(error) if error.is(422) && change["data"].is_object() => {}
                    Err(error) => return Err(Error::NoAnswer(format!("Secret {namespace}/{name}: {error}"))),
                    Ok(()) => {}
                }
            }
            self.count += page.len();
            let Some(next) = next else {
                *self = Self::default();
                return Ok(true);
            };
            self.position = next;
        }
        Ok(false)
    }
}

/// Those that were last renewed before `since` name pods that are gone.
pub async fn release_leases(tenant: &Tenant, plan: &Plan<'_>, since: Timestamp) -> Result<(), Error> {
    for name in plan.leases().into_iter().flatten() {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{name}");
        let renewed = |lease: &Value| lease["spec"]["renewTime"].as_str()?.parse::<Timestamp>().ok();
        if let Some(lease) = tenant.get(&path).await?.filter(|lease| renewed(lease) < Some(since)) {
            let metadata = json!({"resourceVersion": lease["metadata"]["resourceVersion"]});
            tenant
                .merge(&path, &json!({"metadata": metadata, "spec": {"holderIdentity": "", "renewTime": null}}))
                .await?;
        }
    }
    Ok(())
}

/// Extension API servers trust the CAs in this ConfigMap, to which API servers add theirs and from which they remove none.
pub async fn forget_authorities(
    tenant: &Tenant,
    plan: &Plan<'_>,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Result<(), Error>> {
    let mut change = json!({});
    for (key, leaf) in [("client-ca-file", "apiserver"), ("requestheader-client-ca-file", "front-proxy-client")] {
        let trusted = ctx.secret(&plan.secret(leaf)).await?.and_then(|secret| secret_files(secret).remove("ca.crt"));
        change["data"][key] = String::from_utf8_lossy(&trusted.ok_or(ReconcileError::Conflict)?).into();
    }
    let changed =
        tenant.merge("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication", &change).await;
    Ok(changed.or_else(|error| if error.is(404) { Ok(()) } else { Err(error) }))
}
