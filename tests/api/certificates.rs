use crate::{
    harness::{Operator, Team, assert_contains, until},
    setup,
};

const CA: &str = "KubeCertificate/ca";
const CA_SPEC: &str = "spec: {secretName: ca, isCA: true}";
const LEAF: &str = "KubeCertificate/leaf";

fn issued_leaf(namespace: &str, more: &str) -> (Team, Operator) {
    let (team, operator) = setup(namespace);
    team.create(LEAF, &format!("spec: {{secretName: leaf, issuerSecret: {{name: ca}}, {more}}}"));
    team.await_reason(LEAF, "SecretMissing");
    team.create(CA, CA_SPEC);
    team.await_reason(CA, "Ready");
    team.await_reason(LEAF, "Ready");
    (team, operator)
}

fn text(team: &Team, secret: &str) -> String {
    team.kubectl(&format!(
        r"get secret {secret} -o jsonpath='{{.data.tls\.crt}}' | base64 -d | openssl x509 -noout -text"
    ))
}

#[test]
fn changing_a_name_reissues_the_certificate_with_the_same_ca() {
    let (team, mut operator) = issued_leaf("reissue", "sans: [old.test]");
    let authority = team.get("Secret/ca");
    team.patch(LEAF, "spec: {sans: [new.test, 'fd00::1']}");
    team.await_reason(LEAF, "Ready");
    assert_contains(&text(&team, "leaf"), "DNS:new.test, IP Address:FD00:0:0:0:0:0:0:1\n");
    assert_eq!(team.file("leaf", "ca.crt"), team.file("ca", "tls.crt"));
    assert_eq!(team.get("Secret/leaf")["type"], "kubernetes.io/tls");
    operator.assert_settled(&team, LEAF);
    operator.assert_settled(&team, CA);
    assert_eq!(team.get("Secret/ca"), authority);
}

#[test]
fn a_certificate_is_renewed_when_due_and_after_expiry() {
    let (team, mut operator) = issued_leaf("renew", "duration: 10s, renewBefore: 5s");
    let await_renewal = || {
        let before = team.file("leaf", "tls.crt");
        until(|| team.file("leaf", "tls.crt"), |now| *now != before);
    };
    let authority = team.file("leaf", "ca.crt");
    await_renewal();
    operator.kill();
    let check = r"get secret leaf -o jsonpath='{.data.tls\.crt}' | base64 -d | openssl x509 -checkend 0 || true";
    until(|| team.kubectl(check), |verdict| verdict.contains("will expire"));
    let _operator = Operator::run(&team, &["--namespace=renew"]);
    until(|| team.kubectl(check), |verdict| verdict.contains("will not expire"));
    assert_eq!(team.file("leaf", "ca.crt"), authority);
}

#[test]
fn a_lost_leaf_is_replaced_and_a_lost_root_is_not() {
    let (team, mut operator) = issued_leaf("lost", "");
    team.patch("Secret/leaf", "stringData: {tls.key: rubbish}");
    until(|| team.file("leaf", "tls.key"), |key| key.contains("PRIVATE KEY"));

    let root = team.get("Secret/ca");
    team.patch("Secret/ca", "stringData: {tls.key: rubbish}");
    assert_contains(&team.await_reason(CA, "RootLost"), "Restore it");
    team.delete("Secret/ca");
    team.await_reason(LEAF, "SecretMissing");
    operator.restart();
    assert_contains(&team.await_reason(CA, "RootLost"), "is gone");
    assert!(team.get("Secret/ca").is_null() && team.get("Secret/leaf").is_object());

    let metadata = format!("metadata: {{annotations: {}}}", root["metadata"]["annotations"]);
    team.create("Secret/ca", &format!("{metadata}, type: kubernetes.io/tls, data: {}", root["data"]));
    team.await_reason(CA, "Ready");
    team.await_reason(LEAF, "Ready");
    assert_eq!(team.get("Secret/ca")["data"], root["data"]);
}

#[test]
fn a_root_outlives_its_resource_and_is_found_again_by_name() {
    let (team, _operator) = issued_leaf("outlive", "");
    let root = team.get("Secret/ca")["data"].take();
    team.delete(CA);
    team.delete(LEAF);
    team.await_gone("Secret/leaf");
    team.create(CA, CA_SPEC);
    team.await_reason(CA, "Ready");
    team.patch(CA, "spec: {keyAlgorithm: RSA-2048}");
    assert_contains(&team.await_reason(CA, "InvalidSpec"), "spec.keyAlgorithm");
    assert_eq!(team.get("Secret/ca")["data"], root);

    team.patch(CA, "spec: {keyAlgorithm: null, commonName: renamed}");
    team.await_reason(CA, "Ready");
    assert_contains(&text(&team, "ca"), "renamed");
    assert_eq!(team.get("Secret/ca")["data"]["tls.key"], root["tls.key"]);
}

#[test]
fn an_issuer_whose_key_does_not_match_is_reported_in_a_condition() {
    let (team, operator) = issued_leaf("mismatch", "");
    let (leaf, key) = (team.get("Secret/leaf"), team.file("leaf", "tls.key"));
    team.create("Secret/odd", &format!("stringData: {{tls.crt: {:?}, tls.key: {key:?}}}", team.file("ca", "tls.crt")));
    team.patch(LEAF, "spec: {issuerSecret: {name: odd}}");
    assert_contains(&team.await_reason(LEAF, "InvalidIssuer"), "tls.key doesn't match");
    assert_eq!(team.get("Secret/leaf"), leaf);
    let published = format!("{}{}{}", operator.log(), team.get("Event"), team.get("KubeCertificate"));
    assert!(!published.contains(key.lines().nth(1).unwrap()));
}
