//! Renders `spec.audit`, and rejects settings with which an API server would fail to start.

use serde_json::{Value, json};

use super::Plan;
use crate::{
    api::{
        matryoshka::{
            AuditRule, AuditWebhook, Cluster, Context, Kubeconfig, KubeconfigSpec, NamedCluster, NamedContext,
            NamedUser, SecretSelector, User,
        },
        names,
        problem::Problem,
        version::Version,
    },
    util::encoding::without_nulls,
};

impl Plan<'_> {
    /// Returns `spec.audit` of the KubeAPIServer.
    pub(super) fn audit(&self) -> Result<Option<Value>, Problem> {
        let Some(spec) = &self.spec.audit else { return Ok(None) };
        for (index, rule) in spec.policy.iter().flat_map(|policy| &policy.rules).enumerate() {
            check_rule(rule, &self.version).map_err(|(field, advice)| {
                Problem::invalid(format!("spec.audit.policy.rules[{index}].{field}"), advice)
            })?;
        }
        spec.webhook.iter().try_for_each(check_webhook)?;
        let default_policy = || {
            let leases = json!([{"group": "coordination.k8s.io", "resources": ["leases"]}]);
            json!({"omitStages": ["RequestReceived"], "rules": [
                {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*"]},
                {"level": "None", "resources": leases, "verbs": ["get", "update"]},
                {"level": "Metadata"},
            ]})
        };
        let policy = spec.policy.as_ref().map_or_else(default_policy, |policy| without_nulls(json!(policy)));
        let webhook = spec.webhook.as_ref().map(|_| json!({"name": self.secret("audit-kubeconfig")}));
        Ok(Some(json!({"policy": policy, "webhookKubeconfigSecret": webhook})))
    }

    /// Returns the audit webhook's Kubeconfig. The operator builds it, because a kubeconfig from the user could run a
    /// command, and a broken one would reach the running pods.
    pub fn audit_kubeconfig(&self) -> Option<Kubeconfig> {
        let webhook = self.spec.audit.as_ref()?.webhook.as_ref()?;
        let client = webhook.client_certificate_secret.clone();
        let client = client.map(|secret| SecretSelector { name: secret.name, key: String::new() });
        let cluster = Cluster {
            server: webhook.url.clone(),
            certificate_authority_secret: webhook.certificate_authority_secret.clone(),
            ..Default::default()
        };
        let user = User {
            token_secret: webhook.token_secret.clone(),
            client_certificate_secret: client.clone(),
            client_key_secret: client,
            ..Default::default()
        };
        let context = Context { cluster: "audit".into(), user: "audit".into(), namespace: None };
        let spec = KubeconfigSpec {
            secret_name: self.secret("audit-kubeconfig"),
            secret_labels: self.secret_labels(),
            clusters: vec![NamedCluster { name: "audit".into(), cluster }],
            users: vec![NamedUser { name: "audit".into(), user }],
            contexts: vec![NamedContext { name: "audit".into(), context }],
            current_context: "audit".into(),
            ..Default::default()
        };
        Some(Kubeconfig { metadata: self.metadata(&self.children.audit), spec, status: None })
    }
}

/// Rewrites a message about a field of the audit Kubeconfig so that it names the ControlPlane's field.
pub fn relocate_audit(problem: Problem) -> Problem {
    let message = ["spec.clusters[0].cluster.", "spec.users[0].user."]
        .iter()
        .find_map(|start| problem.message.strip_prefix(start));
    let message = message
        .map(|rest| format!("spec.audit.webhook.{}", rest.replacen("clientKeySecret", "clientCertificateSecret", 1)));
    Problem::new(problem.reason, message.unwrap_or(problem.message))
}

fn check_webhook(webhook: &AuditWebhook) -> Result<(), Problem> {
    let secrets = [
        ("certificateAuthoritySecret", webhook.certificate_authority_secret.as_ref().map(|secret| &secret.name)),
        ("tokenSecret", webhook.token_secret.as_ref().map(|secret| &secret.name)),
        ("clientCertificateSecret", webhook.client_certificate_secret.as_ref().map(|secret| &secret.name)),
    ];
    for (field, name) in secrets {
        name.map_or(Ok(()), |name| names::check_object_name(format!("spec.audit.webhook.{field}"), name))?;
    }
    // A kubeconfig's CA and credentials are used only over TLS, so plain HTTP is allowed only without them.
    let schemes = if secrets.iter().any(|(_, name)| name.is_some()) { &["https"][..] } else { &["https", "http"] };
    let advice = format!("must be an {} URL, with no user, query or fragment", schemes.join(" or "));
    if names::is_url(&webhook.url, schemes) { Ok(()) } else { Err(Problem::invalid("spec.audit.webhook.url", advice)) }
}

/// An error holds the field of the rule that is wrong, and the advice.
fn check_rule(rule: &AuditRule, version: &Version) -> Result<(), (&'static str, &'static str)> {
    let is_path =
        |url: &String| url == "*" || (url.starts_with('/') && !url.strip_suffix('*').unwrap_or(url).contains('*'));
    if !rule.non_resource_urls.iter().all(is_path) {
        Err(("nonResourceURLs", "each must start with /, and may have * only at its end"))
    } else if !(rule.non_resource_urls.is_empty() || rule.resources.is_empty() && rule.namespaces.is_empty()) {
        Err(("nonResourceURLs", "can't be combined with resources or namespaces; make two rules"))
    } else if !version.since(36) && rule.resources.iter().any(|entry| entry.group == "*") {
        Err(("resources", "the group * needs version 1.36 or later; list the groups"))
    } else if rule
        .resources
        .iter()
        .any(|entry| !["", "*"].contains(&entry.group.as_str()) && !names::is_subdomain(&entry.group))
    {
        Err(("resources", "a group must be a name such as apps, with no version"))
    } else if rule.resources.iter().any(|entry| entry.resources.is_empty() && !entry.resource_names.is_empty()) {
        Err(("resources", "resourceNames needs resources"))
    } else if rule.resources.iter().flat_map(|entry| &entry.resources).any(|name| *name != name.to_lowercase()) {
        Err(("resources", "give plurals in lower case, such as secrets, because a kind would match nothing"))
    } else {
        Ok(())
    }
}
