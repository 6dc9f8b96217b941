//! Works out how the user's flags affect a ControlPlane: which values are really used, and which fields are overridden.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Plan, network};
use crate::{
    api::matryoshka::Tuning,
    render::flags::{Flags, is_true, runs_controller},
};

const ISSUER_FLAG: &str = "service-account-issuer";

/// Returns the user's flags for a component. Malformed flags are skipped, because planning the component reports them.
pub(super) fn flags_from_user<Pod>(tuning: Option<&Tuning<Pod>>) -> Flags {
    let Some(tuning) = tuning else { return Flags::default() };
    let mut flags = Flags::new(&tuning.extra_args, &tuning.remove_args).unwrap_or_default();
    flags.set_switches("feature-gates", "spec.featureGates", &tuning.feature_gates).ok();
    flags.overridden.clear();
    flags
}

impl Plan<'_> {
    pub(super) fn api_server_flags(&self) -> Flags {
        flags_from_user(self.spec.api_server.as_ref())
    }

    /// Returns the issuers to configure on the API server. There is always at least one.
    pub(super) fn token_issuers(&self) -> Vec<String> {
        if !self.spec.service_account_issuers.is_empty() {
            return self.spec.service_account_issuers.clone();
        }
        let default = format!("https://kubernetes.default.svc.{}", self.network.domain);
        // spec.authentication may trust another cluster, such as the host cluster, that has this same default issuer.
        // An issuer can't be listed twice, so the user's --service-account-issuer is used in that case.
        let is_default_taken = self.provider_urls().any(|url| *url == default);
        let flags = self.api_server_flags();
        match flags.values(ISSUER_FLAG).next() {
            Some(issuer) if is_default_taken => vec![issuer.into()],
            _ => vec![default],
        }
    }

    /// Returns the issuers that the API server accepts, including those in the user's flags.
    pub(super) fn accepted_issuers(&self) -> Vec<String> {
        let mut flags = self.api_server_flags();
        self.token_issuers().iter().for_each(|issuer| flags.set(ISSUER_FLAG, issuer));
        flags.values(ISSUER_FLAG).map(String::from).collect()
    }

    /// Returns the Lease names of the controller manager and the scheduler, or None where the user's settings change
    /// them.
    pub fn leases(&self) -> [Option<&'static str>; 2] {
        let scheduler = self.spec.scheduler.as_ref();
        let election = scheduler.and_then(|scheduler| scheduler.configuration.as_ref()?.get("leaderElection"));
        [
            default_lease(
                "kube-controller-manager",
                &flags_from_user(self.spec.controller_manager.as_ref()),
                &Value::Null,
            ),
            default_lease(
                "kube-scheduler",
                &flags_from_user(scheduler.map(|scheduler| &scheduler.tuning)),
                election.unwrap_or(&Value::Null),
            ),
        ]
    }

    /// Returns whether the controller manager creates each namespace's default ServiceAccount.
    pub fn creates_service_accounts(&self) -> bool {
        let mut flags = flags_from_user(self.spec.controller_manager.as_ref());
        flags.set("controllers", "*");
        // The flag is absent only if removeArgs drops it, and then every default controller runs.
        flags.value("controllers").is_none() || runs_controller(&flags.items("controllers"), "serviceaccount")
    }

    /// Returns the fields that a user's flag overrides, each with the reason.
    pub(super) fn overridden_fields(&self) -> Vec<String> {
        let mut server = self.api_server_flags();
        let mut manager = flags_from_user(self.spec.controller_manager.as_ref());
        let [services, pods] =
            [&self.network.services, &self.network.pods].map(|ranges| network::texts(ranges).join(","));
        server.set_field("service-cluster-ip-range", "spec.network.serviceCIDRs", &services);
        manager.set_field("service-cluster-ip-range", "spec.network.serviceCIDRs", &services);
        manager.set_field("cluster-cidr", "spec.network.podCIDRs", pods);
        server.set_issuers("spec.serviceAccountIssuers", &self.spec.service_account_issuers);
        if let Some(external) = self.spec.etcd.as_ref().and_then(|store| store.external.as_ref()) {
            server.set_field("etcd-servers", "spec.etcd.external.servers", external.servers.join(","));
            if let Some(prefix) = &external.prefix {
                server.set_field("etcd-prefix", "spec.etcd.external.prefix", prefix);
            }
        }
        let audit = self.spec.audit.as_ref();
        let external = self.spec.etcd.as_ref().and_then(|store| store.external.as_ref());
        let files = [
            ("audit.policy", "audit-policy-file", audit.is_some_and(|audit| audit.policy.is_some())),
            ("audit.webhook", "audit-webhook-config-file", audit.is_some_and(|audit| audit.webhook.is_some())),
            ("etcd.external.keySecret", "etcd-certfile", external.is_some_and(|etcd| etcd.key_secret.is_some())),
            (
                "etcd.external.certificateAuthoritySecret",
                "etcd-cafile",
                external.is_some_and(|etcd| etcd.certificate_authority_secret.is_some()),
            ),
            ("expose.extraSANs", "tls-cert-file", !self.expose.extra_sans.is_empty()),
        ];
        let overridden = |(field, flag, is_given): (&str, &str, bool)| {
            let cause = server.overridden_by(flag)?;
            is_given.then(|| format!("spec.{field}: is overridden by {cause}"))
        };
        let mut notes: Vec<String> = files.into_iter().filter_map(overridden).collect();
        if server.user_sets("advertise-address") && server.uses_default("endpoint-reconciler-type") {
            let advice = "--advertise-address doesn't change the endpoint of the kubernetes Service; set spec.expose.advertiseAddress";
            notes.push(format!("spec.apiServer.extraArgs: {advice}"));
        }
        notes.extend(server.overridden.into_iter().chain(manager.overridden));
        // Both components report an override of the Service range.
        let mut reported = BTreeSet::new();
        notes.retain(|note| reported.insert(note.clone()));
        notes
    }
}

/// `election` is the `leaderElection` section of the component's configuration, which flags override.
fn default_lease(name: &'static str, flags: &Flags, election: &Value) -> Option<&'static str> {
    let is_default = |flag, field: &str, default| {
        flags.value(flag).or(election[field].as_str()).is_none_or(|value| value == default)
    };
    let elects = flags.value("leader-elect").map_or(election["leaderElect"] != false, is_true);
    // With --config, the Lease may be renamed in a file that the operator can't read.
    (elects
        && !flags.user_sets("config")
        && is_default("leader-elect-resource-name", "resourceName", name)
        && is_default("leader-elect-resource-namespace", "resourceNamespace", "kube-system"))
    .then_some(name)
}
