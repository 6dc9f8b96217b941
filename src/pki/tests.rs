//! OpenSSL creates the user-provided CAs, and verifies the certificates that this module issues.

use std::{fs, process::Command};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::testing::{seeded, yaml};

fn profile(spec: &str) -> Profile {
    Profile::new(&yaml(&format!("{{secretName: s, {spec}}}")), "name".into()).unwrap()
}

fn pair(issued: &Issued) -> KeyPair {
    KeyPair::parse(&issued.files["tls.crt"], &issued.files["tls.key"]).unwrap()
}

fn new_authority(spec: &str, now: Timestamp) -> Authority {
    Authority::new(pair(&ensure(&profile(&format!("isCA: true, {spec}")), None, None, now).unwrap()), now).unwrap()
}

struct OpenSsl(TempDir);

impl OpenSsl {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn run(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn new_ca(&self, name: &str, make_key: &str, options: &str) {
        self.run(&format!(
            "openssl {make_key} >{name}.key
             openssl req -x509 -key {name}.key -days 30 -addext keyUsage=critical,keyCertSign {options} >{name}.crt"
        ));
    }

    fn read(&self, certificate: &str, key: &str) -> Result<Authority, Error> {
        let file = |name| fs::read(self.0.path().join(name)).unwrap();
        Authority::new(KeyPair::parse(&file(certificate), &file(key))?, Timestamp::now())
    }

    fn save(&self, issued: &Issued) {
        issued.files.iter().for_each(|(name, file)| fs::write(self.0.path().join(name), file).unwrap());
    }

    fn issue_and_verify(&self, authority: &Authority, trusted: &str) -> Issued {
        let issued = ensure(&profile("sans: [a.test]"), Some(authority), None, Timestamp::now()).unwrap();
        self.save(&issued);
        for purpose in ["sslserver", "sslclient"] {
            self.run(&format!(
                "openssl verify -x509_strict -purpose {purpose} -verify_hostname a.test -CAfile {trusted} \
                 -untrusted tls.crt tls.crt"
            ));
        }
        issued
    }
}

const SEC1: &str = "ecparam -name prime256v1 -genkey";

#[test]
fn user_provided_cas_issue_leaves_that_a_strict_client_accepts() {
    for (make_key, options) in [
        ("genrsa -traditional 2048", "-subj /CN=pkcs1"),
        ("genpkey -algorithm RSA", "-subj /CN=pkcs8"),
        (SEC1, "-subj /CN=sec1"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384", "-subj /CN=p384"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-521", "-subj /CN=p521 -sha512"),
        ("genpkey -algorithm ed25519", "-subj /CN=ed25519"),
        (SEC1, "-subj /CN=mail/emailAddress=pki@example.test"),
        (SEC1, "-subj /DC=test/DC=example/CN=directory"),
        (SEC1, "-subj /O=one+OU=two/CN=multi -multivalue-rdn"),
        (SEC1, "-subj /CN=odd-id -addext subjectKeyIdentifier=01:02:03"),
    ] {
        let openssl = OpenSsl::new();
        openssl.new_ca("root", make_key, options);
        openssl.issue_and_verify(&openssl.read("root.crt", "root.key").unwrap(), "root.crt");
        let id = |file, kind| openssl.run(&format!("openssl x509 -in {file} -noout -ext {kind}KeyIdentifier | sed 1d"));
        assert_eq!(id("tls.crt", "authority"), id("root.crt", "subject"), "{options}");
        assert!(id("root.crt", "subject").contains(':'));
    }
}

#[test]
fn an_intermediate_sends_its_chain_but_is_trusted_alone() {
    let openssl = OpenSsl::new();
    openssl.new_ca("root", SEC1, "-subj /CN=root");
    openssl.new_ca("middle", SEC1, "-subj /CN=middle -CA root.crt -CAkey root.key");
    for order in ["middle.crt root.crt", "root.crt middle.crt"] {
        openssl.run(&format!("cat {order} >chain.crt"));
        let issued = openssl.issue_and_verify(&openssl.read("chain.crt", "middle.key").unwrap(), "root.crt");
        assert_eq!(issued.files["ca.crt"], openssl.run("cat middle.crt").into_bytes());
    }
}

#[test]
fn a_pem_file_reads_the_same_however_it_was_saved() {
    let openssl = OpenSsl::new();
    openssl.new_ca("root", SEC1, "-subj /CN=root");
    let certificate = openssl.run("cat root.crt");
    let key = openssl.run("cat root.key");
    let ways: [fn(&str) -> String; 4] = [
        |file| file.replace('\n', "\r\n"),
        |file| format!("\u{feff}{file}"),
        |file| format!("Bag Attributes\n# a comment\n{file}\n\n"),
        |file| file.trim_end().into(),
    ];
    for save in ways {
        let pair = KeyPair::parse(save(&certificate).as_bytes(), save(&key).as_bytes()).unwrap();
        assert_eq!(pair.certificate.to_pem(), certificate);
    }
}

#[test]
fn an_unusable_issuer_is_refused_with_its_cause() {
    let openssl = OpenSsl::new();
    openssl.new_ca("root", SEC1, "-subj /CN=root -addext basicConstraints=critical,CA:TRUE,pathlen:0");
    openssl.new_ca("leaf", SEC1, "-subj /CN=leaf -addext basicConstraints=CA:FALSE");
    openssl.run("openssl pkey -in root.key -aes128 -passout pass:secret >locked.key");
    assert!(matches!(openssl.read("root.crt", "leaf.key"), Err(Error::KeyMismatch)));
    assert!(matches!(openssl.read("leaf.crt", "leaf.key"), Err(Error::NotAnAuthority)));
    assert!(matches!(openssl.read("root.crt", "locked.key"), Err(Error::UnreadableKey)));
    assert!(matches!(openssl.read("root.key", "root.key"), Err(Error::UnreadableCertificate)));
    let root = openssl.read("root.crt", "root.key").unwrap();
    assert!(matches!(ensure(&profile("isCA: true"), Some(&root), None, Timestamp::now()), Err(Error::PathTooLong)));
    let next_year = Timestamp::now() + SignedDuration::from_hours(8760);
    assert!(matches!(Authority::new(root.0, next_year), Err(Error::OutOfDate(..))));
}

#[test]
fn a_certificate_matches_its_profile() {
    let (openssl, now) = (OpenSsl::new(), Timestamp::now());
    let authority = new_authority("commonName: ca", now);
    for (algorithm, key) in [("ECDSA-P256", "P-256"), ("ECDSA-P384", "P-384"), ("RSA-2048", "2048 bit")] {
        let spec = "commonName: 'a, b=c', groups: [x, 'y:z', w], sans: ['fd00::1', '*.A.test.'], usages: [Server]";
        openssl.save(
            &ensure(&profile(&format!("{spec}, keyAlgorithm: {algorithm}")), Some(&authority), None, now).unwrap(),
        );
        openssl.run("openssl verify -x509_strict -verify_ip fd00::1 -verify_hostname b.a.test -CAfile ca.crt tls.crt");
        let text = openssl.run("openssl x509 -in tls.crt -noout -text -nameopt RFC2253");
        assert!(text.contains(r"Subject: CN=a\, b=c,O=y:z,O=x,O=w") && text.contains(key), "{text}");
        assert!(text.contains("Server Authentication") && !text.contains("Client Authentication"));
    }
}

#[test]
fn a_leaf_is_reissued_exactly_when_it_differs_or_is_due() {
    let now = Timestamp::now();
    let authority = new_authority("", now);
    let spec = "sans: [a.test, 10.0.0.1], groups: [a, b]";
    let first = ensure(&profile(spec), Some(&authority), None, now).unwrap();
    for (spec, hours, is_reissued) in [
        (spec, 5839, false),
        ("sans: [10.0.0.1, A.test, a.test.], groups: [b, a], usages: [Client, Server], duration: 525600m", 0, false),
        (spec, 5840, true),
        (spec, 9000, true),
        ("sans: [b.test, 10.0.0.1], groups: [a, b]", 0, true),
        ("sans: [a.test, 10.0.0.1], groups: [a]", 0, true),
        (&format!("{spec}, usages: [Client]"), 0, true),
        (&format!("{spec}, commonName: other"), 0, true),
        (&format!("{spec}, duration: 100h"), 0, true),
        (&format!("{spec}, keyAlgorithm: ECDSA-P384"), 0, true),
    ] {
        let later = now + SignedDuration::from_hours(hours);
        let second = ensure(&profile(spec), Some(&authority), Some(pair(&first)), later).unwrap();
        assert_eq!(second.files != first.files, is_reissued, "{spec} after {hours} h");
        assert_eq!(second.files["ca.crt"], first.files["ca.crt"]);
    }
    let same_name_ca = new_authority("", now);
    assert!(ensure(&profile(spec), Some(&same_name_ca), Some(pair(&first)), now).unwrap().cause.is_some());
}

#[test]
fn a_renewed_authority_keeps_its_key_and_its_leaves() {
    let now = Timestamp::now();
    let ca = profile("isCA: true, duration: 90h");
    let leaf = profile("duration: 80h, renewBefore: 1h");
    let first = ensure(&ca, None, None, now).unwrap();
    let issued = ensure(&leaf, Some(&Authority::new(pair(&first), now).unwrap()), None, now).unwrap();
    let later = first.renew_at.unwrap();
    let second = ensure(&ca, None, Some(pair(&first)), later).unwrap();
    assert!(second.not_after > first.not_after);
    assert_eq!(second.files["tls.key"], first.files["tls.key"]);
    let kept = ensure(&leaf, Some(&Authority::new(pair(&second), later).unwrap()), Some(pair(&issued)), later).unwrap();
    assert_eq!((&kept.files["tls.crt"], &kept.files["ca.crt"]), (&issued.files["tls.crt"], &second.files["tls.crt"]));
}

#[test]
fn a_malformed_entry_is_refused_by_name() {
    for (spec, field) in [
        ("sans: [a, '[fd00::1]']", "spec.sans[1]"),
        ("sans: ['https://a']", "spec.sans[0]"),
        ("sans: ['a:443']", "spec.sans[0]"),
        ("sans: [10.0.0.256]", "spec.sans[0]"),
        ("duration: 1s", "spec.duration"),
        ("duration: 1d", "spec.duration"),
        ("duration: 99999999999999999999h", "spec.duration"),
        ("duration: 1h, renewBefore: 1h", "spec.renewBefore"),
    ] {
        let problem = Profile::new(&yaml(&format!("{{secretName: s, {spec}}}")), "name".into()).unwrap_err();
        assert!(problem.message.starts_with(field), "{spec}: {problem}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_new_certificate_is_not_reissued_and_never_outlives_its_issuer(
        names in prop::collection::vec("[a-zA-Z]{1,9}(\\.[a-z]{1,5})?|10\\.0\\.0\\.[0-9]|fd00::[0-9a-f]", 0..4),
        groups in prop::collection::vec("\\PC{1,12}", 0..4),
        seconds in 10..7200,
    ) {
        let now = Timestamp::now();
        let authority = new_authority("duration: 1h", now);
        let spec = serde_json::json!({"secretName": "s", "sans": names, "groups": groups, "duration": format!("{seconds}s")});
        let profile = Profile::new(&serde_json::from_value(spec).unwrap(), "name".into()).unwrap();
        let issued = ensure(&profile, Some(&authority), None, now).unwrap();
        prop_assert!(issued.not_after <= authority.0.certificate.not_after());
        prop_assert_eq!(ensure(&profile, Some(&authority), Some(pair(&issued)), now).unwrap().cause, None);
    }
}
