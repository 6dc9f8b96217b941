//! Updates the objects in a tenant's cluster that refer to old keys or old pods, after a restore or during a rotation.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::{
        names,
        problem::{Problem, Reason},
    },
    render::control_plane::Plan,
    runtime::{
        ReconcileContext, ReconcileResult,
        tenant::{Error, Tenant},
    },
    util::files::{Files, secret_files},
};

/// A page is small, so that it fits the limit on responses even if each Secret has large annotations.
const SECRETS: &str = "/api/v1/secrets?limit=15";
const TIME_PER_RECONCILE: Duration = Duration::from_secs(5);

/// The position in a walk through the tenant's Secrets, which takes several reconciles. It is safe to start again.
#[derive(Default)]
pub struct SecretRewrite {
    /// Identifies the rotation or operation that this walk is for, and its query. The walk restarts when it changes.
    purpose: String,
    /// The list's continue token for the next page.
    position: String,
    pub count: usize,
}

impl SecretRewrite {
    /// Patches each Secret with no change, which makes the API server store it with the current key. Returns true when
    /// done.
    pub async fn rewrite(&mut self, tenant: &Tenant, purpose: &str) -> Result<bool, Error> {
        self.walk(tenant, purpose, SECRETS, &json!({})).await
    }

    /// Empties the Secrets that hold a service account's token, which the controller manager then fills in again.
    pub async fn reissue_tokens(&mut self, tenant: &Tenant, purpose: &str) -> Result<bool, Error> {
        let query = format!("{SECRETS}&fieldSelector=type=kubernetes.io/service-account-token");
        self.walk(tenant, purpose, &query, &json!({"data": {"token": null, "ca.crt": null}})).await
    }

    async fn walk(&mut self, tenant: &Tenant, purpose: &str, query: &str, patch: &Value) -> Result<bool, Error> {
        let (started, purpose) = (Instant::now(), format!("{purpose} {query}"));
        if self.purpose != purpose {
            *self = Self { purpose, ..Default::default() };
        }
        while started.elapsed() < TIME_PER_RECONCILE {
            let (page, next) = tenant.metadata(query, &self.position).await?;
            for secret in &page {
                let [namespace, name] = [&secret.namespace, &secret.name]
                    .map(|text| text.as_deref().filter(|name| names::is_subdomain(name)));
                let Some((namespace, name)) = namespace.zip(name) else { continue };
                match tenant.merge(&format!("/api/v1/namespaces/{namespace}/secrets/{name}"), patch).await {
                    // The Secret has been deleted. If only its namespace is gone, it is still stored with the old key.
                    Err(Error::Refused { code: 404, status }) if status["details"]["kind"] == "secrets" => {}
                    Err(error) if error.is(404) => {
                        return Err(Error::NoAnswer(format!(
                            "Secret {namespace}/{name} can't be rewritten, because its namespace was deleted; create \
                             that namespace again"
                        )));
                    }
                    // An immutable token Secret can't be reissued, and doesn't keep the old key from being dropped.
                    Err(error) if error.is(422) && patch["data"].is_object() => {}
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

/// Releases the controllers' Leases that were last renewed before `since`, because their holders are gone.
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

/// Reads a Secret that the operator issues, and that may not have been written yet.
pub async fn issued_secret(name: &str, ctx: &mut ReconcileContext) -> ReconcileResult<Files> {
    let missing = || Problem::new(Reason::RollingOut, format!("waiting for Secret {name:?} to be issued"));
    Ok(secret_files(ctx.secret(name).await?.ok_or_else(missing)?))
}

/// Returns the patch for [`set_trusted_cas`].
pub async fn trusted_cas(plan: &Plan<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<Value> {
    let mut patch = json!({});
    for (key, leaf) in [("client-ca-file", "apiserver"), ("requestheader-client-ca-file", "front-proxy-client")] {
        let trusted = issued_secret(&plan.secret(leaf), ctx).await?.remove("ca.crt").unwrap_or_default();
        patch["data"][key] = String::from_utf8_lossy(&trusted).into();
    }
    Ok(patch)
}

/// Replaces the CAs that the tenant's extension API servers trust. kube-apiserver adds its CAs to this ConfigMap, but
/// never removes an old one.
pub async fn set_trusted_cas(tenant: &Tenant, patch: &Value) -> Result<(), Error> {
    let path = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
    tenant.merge(path, patch).await.or_else(|error| if error.is(404) { Ok(()) } else { Err(error) })
}
