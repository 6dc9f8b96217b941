//! Runs rotations on Secrets in memory, and verifies the certificate chains with OpenSSL.

use std::{collections::BTreeMap, fs, process::Command};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;

use super::{
    tests::{SETTINGS, assigned, resource},
    *,
};
use crate::{
    api::matryoshka::{ROTATE_ANNOTATION, Root, RotationStage},
    lifecycle::{
        self, Observed, Progress, Request, TaskResults,
        encryption::{PLAIN, encrypts},
    },
    render::{
        credentials::{CredentialSummary, ExistingSecret},
        inputs::Inputs,
    },
    testing::{observed, seeded},
    util::files::{Files, secret_files},
};

#[derive(Clone)]
struct Tenant {
    resource: ControlPlane,
    record: Option<Record>,
    secrets: BTreeMap<String, Files>,
    user_secrets: Vec<&'static str>,
}

impl Tenant {
    fn new(spec: &str) -> Self {
        let mut tenant =
            Self { resource: resource(spec), record: None, secrets: BTreeMap::new(), user_secrets: Vec::new() };
        tenant.reconcile(|_, _| ());
        tenant
    }

    /// Writes the Secrets, and then lets `then` change the record.
    fn reconcile<T>(&mut self, then: impl FnOnce(&mut Plan, &CredentialSummary) -> T) -> T {
        let mut plan = Plan::new(&self.resource, self.record.as_ref(), &SETTINGS).unwrap();
        let mut wanted = plan.credentials(&plan.endpoint(&assigned()).unwrap()).unwrap();
        wanted.missing_root_advice = self.record.as_ref().map(|_| String::new());
        let found = |(name, files): (&String, &Files)| {
            (
                name.clone(),
                ExistingSecret { files: files.clone(), is_ours: !self.user_secrets.contains(&name.as_str()) },
            )
        };
        let (desired, summary) = wanted.render(&self.secrets.iter().map(found).collect(), Timestamp::now()).unwrap();
        self.secrets.extend(desired.into_iter().map(|each| (each.secret.name_any(), secret_files(each.secret))));
        let result = then(&mut plan, &summary);
        self.record = Some(plan.record);
        result
    }

    /// Runs the real state machine, with the rotation's task done or not.
    fn step(&mut self, token: Option<&str>, is_done: bool) {
        self.reconcile(|plan, summary| {
            let annotations = token.map(|token| (ROTATE_ANNOTATION.into(), token.into())).into_iter().collect();
            let desired = plan.desired().unwrap();
            let keys = Some(plan.keys(summary));
            let now = Timestamp::now();
            let mut seen =
                Observed { desired, keys, now, requests: Request::from_annotations(&annotations), ..observed() };
            seen.etcd.has_volumes = !seen.desired.is_ephemeral;
            plan.record.requests = Vec::new();
            let results = TaskResults { rotation: is_done.then_some(Progress::Done(())), ..Default::default() };
            plan.record = lifecycle::step(&plan.record, &seen, &results).record;
        });
    }

    fn stage(&self) -> Option<RotationStage> {
        self.record.as_ref()?.trust.rotation.as_ref().map(|rotation| rotation.stage)
    }

    /// A stage that rewrites the Secrets takes a second step.
    fn end_stage(&mut self) {
        let stage = self.stage();
        while self.stage() == stage {
            self.step(None, true);
        }
    }

    fn request_rotation(&mut self, token: &str) -> Result<Vec<Root>, String> {
        // This finishes any rewrite that the rotation would wait for.
        self.step(None, true);
        self.step(Some(token), false);
        let trust = self.record.clone().unwrap().trust;
        trust.rotation.map(|rotation| rotation.roots).ok_or_else(|| trust.last_result.unwrap().message)
    }

    /// Runs a whole rotation. Returns the Secrets from before it, and those of each stage.
    fn rotate(&mut self, token: &str) -> Vec<BTreeMap<String, Files>> {
        self.request_rotation(token).unwrap();
        let mut states = vec![self.secrets.clone()];
        for _ in 0..4 {
            self.reconcile(|_, _| ());
            let first = self.secrets.clone();
            self.reconcile(|_, _| ());
            assert!(first == self.secrets, "a second reconcile changes nothing");
            self.end_stage();
            states.push(first);
        }
        states
    }
}

fn verifies(leaf: &Files, verifier: &Files) -> bool {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("chain"), &leaf["tls.crt"]).unwrap();
    fs::write(directory.path().join("trusted"), &verifier["ca.crt"]).unwrap();
    let arguments = ["verify", "-x509_strict", "-CAfile", "trusted", "-untrusted", "chain", "chain"];
    Command::new("openssl").args(arguments).current_dir(&directory).output().unwrap().status.success()
}

#[test]
fn an_imported_ca_is_unchanged_until_it_is_rotated() {
    let source = Tenant::new("pki: {caDuration: 1000h}").secrets;
    let files = [("ca.crt", "a-etcd", "tls.crt"), ("ca.key", "a-etcd", "tls.key"), ("sa.key", "a-sa", "tls.key")];
    let files: Files = files.map(|(name, secret, key)| (name.into(), source[secret][key].clone())).into();
    let resource = resource(
        "import: {secret: {name: s}}, etcd: {external: {servers: [e]}}, network: {serviceCIDRs: [10.1.0.0/16], podCIDRs: [10.2.0.0/16]}",
    );
    let mut plan = Plan::new(&resource, None, &SETTINGS).unwrap();
    let inputs = Inputs([(plan.import_source().unwrap().unwrap(), files.clone())].into());
    let secrets = plan.import(&inputs, Timestamp::now()).unwrap().into_iter().collect();
    let mut tenant = Tenant { resource, record: None, secrets, user_secrets: Vec::new() };
    assert_eq!(tenant.reconcile(|_, summary| summary.imported.clone()), ["a-ca"]);
    let states = tenant.rotate("all");
    assert_eq!(states[1]["a-ca"]["tls.crt"], files["ca.crt"]);
    assert!(
        verifies(&states[4]["a-apiserver"], &states[0]["a-admin"])
            && !verifies(&states[0]["a-admin"], &states[4]["a-apiserver"])
    );
    assert!(tenant.reconcile(|_, summary| summary.imported.is_empty()));
}

#[test]
fn old_leaves_are_trusted_until_the_last_stage_and_old_clients_trust_new_leaves() {
    let mut tenant = Tenant::new("");
    let states = tenant.rotate("all");
    for name in ["a-admin", "a-front-proxy-client"] {
        for (presenting, trusting) in (0..5).flat_map(|presenting| (0..5).map(move |trusting| (presenting, trusting))) {
            let is_dropped = presenting < 2 && trusting == 4;
            assert_eq!(
                verifies(&states[presenting][name], &states[trusting][name]),
                !is_dropped,
                "{name}: {presenting} to {trusting}"
            );
        }
    }
    let count_keys = |state: &BTreeMap<String, Files>| crate::pki::pem_blocks(&state["a-sa"]["tls.crt"]).len();
    assert_eq!(states.iter().map(count_keys).collect::<Vec<_>>(), [1, 2, 2, 2, 1]);
    for root in ["a-ca", "a-etcd", "a-proxy", "a-sa"] {
        assert!(
            states[4][root].values().all(|file| *file != states[0][root]["tls.key"]),
            "{root} has forgotten its old key"
        );
    }

    let later = [(); 3].map(|()| tenant.rotate("ca@again").remove(4));
    assert_eq!(
        later.each_ref().map(|state| verifies(&state["a-apiserver"], &states[0]["a-admin"])),
        [true, true, false]
    );
    assert_eq!(later[2]["a-sa"], states[4]["a-sa"]);
}

#[test]
fn a_record_that_is_older_than_its_secrets_removes_no_trusted_ca() {
    let mut tenant = Tenant::new("");
    let old = tenant.secrets["a-admin"].clone();
    tenant.request_rotation("ca@1").unwrap();
    let trusting = tenant.record.clone();
    for _ in 0..2 {
        tenant.record.clone_from(&trusting);
        tenant.end_stage();
        tenant.reconcile(|_, _| ());
        assert!(verifies(&old, &tenant.secrets["a-apiserver"]));
    }
}

#[test]
fn a_root_that_cannot_be_rotated_is_skipped_by_default_and_refused_if_named() {
    let mut tenant = Tenant::new("encryption: {enabled: false}, etcd: {managed: {storage: {ephemeral: true}}}");
    tenant.user_secrets = vec!["a-ca"];
    assert_eq!(tenant.clone().request_rotation("1").unwrap(), [Root::FrontProxyCa, Root::ServiceAccountKey]);
    for (token, start) in [
        ("front-proxy-ca, ca@1", "ca can't be rotated, because you supply Secret \"a-ca\""),
        ("etcd-ca@1", "etcd-ca can't be rotated, because restarting"),
        ("encryption-key@1", "encryption-key can't be rotated, because spec.encryption is off"),
        ("sa@1", "there is no CA or key \"sa\" to rotate; choose from ca, etcd-ca,"),
    ] {
        assert!(tenant.request_rotation(token).unwrap_err().starts_with(start), "{token}");
    }
}

#[test]
fn the_expiry_warning_is_about_the_ca_certificate_that_nodes_hold() {
    let mut tenant = Tenant::new("");
    tenant.reconcile(|plan, summary| plan.record.trust.node_authority = summary.authorities.get("a-ca").cloned());
    // A longer duration renews the CA's certificate with the same key.
    tenant.resource = resource("pki: {caDuration: 200000h}");
    let warning = |tenant: &mut Tenant| {
        tenant.reconcile(|plan, summary| {
            plan.expiring_authority(summary).map(|(term, text)| (term.clone(), text)).unwrap()
        })
    };
    let (term, text) = warning(&mut tenant);
    assert!(text.ends_with("Run: matryoshka rotate a -n team --only ca"));
    assert_eq!(term.ends_at.duration_since(term.warn_at), SignedDuration::from_hours(8760));
    assert_eq!(term.ends_at.duration_since(Timestamp::now()).as_hours(), 87_599);
    tenant.rotate("ca@1");
    assert_eq!(warning(&mut tenant).0.ends_at.duration_since(Timestamp::now()).as_hours(), 199_999);
    tenant.user_secrets = vec!["a-ca"];
    assert!(warning(&mut tenant).1.starts_with("The CA in Secret \"a-ca\" expires at"));
}

#[test]
fn an_existing_unencrypted_control_plane_is_not_encrypted_by_default() {
    let mut tenant = Tenant::new("encryption: {enabled: false}");
    tenant.resource = resource("");
    tenant.step(None, false);
    assert_eq!(tenant.stage(), None);
    assert!(!tenant.secrets.contains_key("a-encryption"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    /// An API server may run with the configuration of this stage or the previous one, and write with either's first
    /// key.
    #[test]
    fn no_encryption_key_is_removed_while_data_needs_it(starts_on: bool, settings in prop::collection::vec(any::<bool>(), 1..4)) {
        let spec = |is_on: bool| format!("encryption: {{enabled: {is_on}}}");
        let mut tenant = Tenant::new(&spec(starts_on));
        let providers = |tenant: &mut Tenant| Some(tenant.reconcile(|_, summary| summary.providers.clone())).filter(|all| !all.is_empty()).unwrap_or(vec![PLAIN.into()]);
        let mut earlier = providers(&mut tenant);
        let mut in_use = vec![earlier[0].clone()];
        for (round, is_on) in settings.into_iter().enumerate() {
            tenant.resource = resource(&spec(is_on));
            tenant.step(None, true);
            if tenant.stage().is_none() {
                tenant.request_rotation(&format!("encryption-key@{round}")).ok();
            }
            while let Some(stage) = tenant.stage() {
                let now = providers(&mut tenant);
                in_use.push(now[0].clone());
                prop_assert!(in_use.iter().all(|key| now.contains(key) && earlier.contains(key)), "{stage:?}: {in_use:?} with {earlier:?} and {now:?}");
                if stage == RotationStage::Waiting {
                    in_use = vec![now[0].clone()];
                }
                tenant.end_stage();
                earlier = now;
            }
            prop_assert_eq!((encrypts(&earlier), earlier.len()), (is_on, 1 + usize::from(is_on)));
        }
    }
}

#[test]
fn an_encryption_configuration_that_covers_more_than_secrets_is_left_alone() {
    let mut tenant = Tenant::new("");
    let file = tenant.secrets.get_mut("a-encryption").unwrap().get_mut("encryption.yaml").unwrap();
    *file = String::from_utf8_lossy(file).replace("- secrets", "- configmaps\n  - secrets").into();
    let edited = tenant.secrets["a-encryption"].clone();
    assert!(tenant.request_rotation("encryption-key@1").unwrap_err().contains("you supply"));
    assert!(tenant.secrets["a-encryption"] == edited);
}
