//! Decides which private hosts the API server may dial from the host cluster, when a webhook is given by URL.

use http::Uri;
use serde_json::json;

use super::Plan;
use crate::{api::problem::Problem, render::component::check_direct_hosts};

const FIELD: &str = "spec.tunnel.directHosts";
/// Each of these flags names a file with a URL that the API server dials in the same way as an admission webhook's.
const FLAGS_WITH_URLS: [&str; 5] = [
    "audit-webhook-config-file",
    "authentication-token-webhook-config-file",
    "authorization-config",
    "authorization-webhook-config-file",
    "tracing-config-file",
];

impl Plan<'_> {
    fn listed_hosts(&self) -> &[String] {
        self.spec.tunnel.as_ref().map_or(&[], |tunnel| &tunnel.direct_hosts)
    }

    /// Returns the KubeAPIServer's `spec.sidecar.directHosts`. None lets it dial every URL directly.
    pub(super) fn direct_hosts(&self) -> Result<Option<Vec<String>>, Problem> {
        let listed = self.listed_hosts();
        check_direct_hosts(FIELD, listed)?;
        if !self.has_tunnel() || (listed.is_empty() && self.dials_unknown_hosts()) {
            return Ok(None);
        }
        let audit_url = self.spec.audit.as_ref().and_then(|audit| audit.webhook.as_ref()?.url.parse::<Uri>().ok());
        let audit_host = audit_url.and_then(|url| {
            let default_port = if url.scheme_str() == Some("http") { 80 } else { 443 };
            Some(format!("{}:{}", url.host()?, url.port_u16().unwrap_or(default_port)))
        });
        // A host that the sidecar couldn't take is left out, so that it doesn't make the spec invalid.
        let audit_host = audit_host.filter(|host| check_direct_hosts(FIELD, std::slice::from_ref(host)).is_ok());
        Ok(Some(listed.iter().cloned().chain(audit_host).collect()))
    }

    /// Whether the API server may depend on a host that the spec doesn't name: one in a mounted file, or a proxy in its
    /// environment. Cutting it off from an authorisation webhook would take the tenant down.
    fn dials_unknown_hosts(&self) -> bool {
        let overlay = json!(self.spec.api_server.as_ref().map(|tuning| &tuning.overlay));
        let container = &overlay["spec"]["apiServerContainer"];
        let mut variables =
            container["additionalEnv"].as_array().into_iter().flatten().filter_map(|it| it["name"].as_str());
        self.api_server_flags().user_sets_any(|name| FLAGS_WITH_URLS.contains(&name))
            || variables.any(|name| name.to_uppercase().ends_with("_PROXY"))
            || container["additionalEnvFrom"][0].is_object()
    }

    pub(super) fn ignored_direct_hosts(&self) -> Option<String> {
        (!self.has_tunnel() && !self.listed_hosts().is_empty())
            .then(|| format!("{FIELD}: has no effect without the tunnel, because every host is dialled directly"))
    }
}
