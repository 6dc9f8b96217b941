use crate::{
    harness::{Team, assert_contains, host_file, request, shell, until, yaml},
    setup,
};

const A: &str = "Kubeconfig/a";

fn spec(user: &str, more: &str) -> String {
    format!(
        "spec: {{secretName: out, currentContext: c, contexts: [{{name: c, context: {{cluster: c, user: u}}}}],
          clusters: [{{name: c, cluster: {{server: 'https://127.0.0.1:6443', certificateAuthoritySecret: {{name: in}}}}}}],
          users: [{{name: u, user: {{{user}}}}}], {more}}}"
    )
}

#[test]
fn kubectl_logs_in_with_the_written_file() {
    let (team, mut operator) = setup("login");
    let user =
        "clientCertificateSecret: {name: in, key: admin.crt}, clientKeySecret: {name: in, key: admin.key}, as: visitor,
        asUID: id-7, asUserExtra: {team: [blue]}";
    team.create(A, &spec(user, "secretType: a/b, secretLabels: {c: d}, kubeconfigKey: one, additionalKeys: [two]"));
    assert_contains(&team.await_reason(A, "SecretMissing"), "Secret \"in\"");
    let files = ["ca.crt", "admin.crt", "admin.key"].map(|name| format!("--from-file={}", host_file(name)));
    team.kubectl(&format!("create secret generic in {}", files.join(" ")));
    team.await_reason(A, "Ready");

    std::fs::write(host_file("written.conf"), team.file("out", "two")).unwrap();
    let identity = shell(&format!("kubectl --kubeconfig {} auth whoami", host_file("written.conf")));
    ["visitor", "id-7", "blue"].iter().for_each(|part| assert_contains(&identity, part));
    let secret = team.get("Secret/out");
    assert!(
        secret["type"] == "a/b"
            && secret["metadata"]["labels"]["c"] == "d"
            && secret["data"]["one"] == secret["data"]["two"]
    );
    operator.assert_settled(&team, A);
}

#[test]
fn the_secret_follows_its_sources_and_its_name() {
    let (team, _operator) = setup("follow");
    team.create("Secret/in", "stringData: {ca.crt: x, token: first}");
    team.create(A, &spec("tokenSecret: {name: in}", ""));
    team.await_reason(A, "Ready");
    for (object, change) in
        [("Secret/in", "stringData: {token: second}"), ("Secret/out", "stringData: {kubeconfig: x}")]
    {
        team.patch(object, change);
        until(|| team.file("out", "kubeconfig"), |file| file.contains("token: second"));
    }
    team.patch(A, "spec: {secretName: renamed}");
    team.await_reason(A, "Ready");
    assert_eq!(team.names("Secret"), ["in", "renamed"]);
}

#[test]
fn a_secret_with_another_owner_is_not_changed() {
    let (team, _operator) = setup("foreign");
    team.create("Secret/in", "stringData: {ca.crt: x}");
    let theirs = team.create("Secret/out", "stringData: {kubeconfig: theirs}");
    team.create(A, &spec("", ""));
    team.create("KubeCertificate/a", "spec: {secretName: out}");
    for object in [A, "KubeCertificate/a"] {
        assert_contains(&team.await_reason(object, "NotOwned"), "Secret \"out\" belongs to something else");
        team.delete(object);
    }
    assert_eq!(team.get("Secret/out"), theirs);
}

/// The operator creates by an apply that names a version which no object has, so that it can't
/// overwrite an object that appeared since it looked.
#[test]
fn an_apply_with_an_impossible_version_creates_but_never_overwrites() {
    let team = Team::new("if-absent");
    let secret = yaml("{apiVersion: v1, kind: Secret, metadata: {name: a, resourceVersion: '1'}}");
    let path = team.path("Secret/a?fieldManager=test&force=true");
    let apply = || request("PATCH", &path, "application/apply-patch+yaml", &secret);
    apply().unwrap();
    assert_contains(&apply().unwrap_err(), "has been modified");
}
