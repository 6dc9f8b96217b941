use crate::{
    KUBECONFIG_DATA,
    harness::{Operator, Team, assert_contains, shell, until},
    scheduler, setup,
};

const ROOT: &str = "KubeCertificate/root";
const SHORT_TIMES: [&str; 2] = ["--leader-elect-lease-duration=15s", "--leader-elect-renew-deadline=12s"];
const ROOT_SPEC: &str = "spec: {secretName: root}";

#[test]
fn an_object_that_does_not_decode_does_not_affect_others() {
    let team = Team::new("undecodable");
    let bad = scheduler(
        "overlay: {spec: {additionalContainers: [{name: c, livenessProbe: {tcpSocket: {port: 99999999999}}}]}}",
    );
    team.create("Secret/k", KUBECONFIG_DATA);
    team.create("KubeScheduler/early", &bad);
    let _operator = Operator::start(&team);
    team.create("KubeScheduler/late", &bad);
    team.create("KubeScheduler/empty", "");
    assert_contains(&team.await_reason("KubeScheduler/empty", "InvalidSpec"), "missing field `spec`");
    team.create("KubeScheduler/good", &scheduler(""));
    team.roll_out("KubeScheduler/good");
    for name in ["early", "late"] {
        assert_contains(&team.await_event(name, "InvalidSpec"), "spec.overlay");
    }
}

#[test]
fn an_object_that_does_not_decode_is_deleted_and_reports_the_skipped_cleanup() {
    let (team, _operator) = setup("undecodable-deleted");
    let metadata = "metadata: {finalizers: [matryoshka.onmetal.de/shared-keys]}";
    let container = "{name: c, livenessProbe: {tcpSocket: {port: 99999999999}}}";
    let scheduler = format!("scheduler: {{overlay: {{spec: {{additionalContainers: [{container}]}}}}}}");
    team.create("ControlPlane/a", &format!("{metadata}, spec: {{version: 1.34.3, {scheduler}}}"));
    team.delete("ControlPlane/a");
    team.await_gone("ControlPlane/a");
    assert_contains(&team.await_event("a", "CleanupSkipped"), "spec.scheduler: invalid value");
}

#[test]
fn a_namespace_can_be_deleted_after_its_secrets() {
    let (team, operator) = setup("doomed");
    team.kubectl("apply -f examples/components");
    team.await_reason("Kubeconfig/demo-admin", "Ready");
    team.kubectl("delete secrets --all --wait=false");
    team.await_reason("KubeCertificate/demo-ca", "RootLost");
    shell("kubectl delete namespace doomed --timeout=120s");
    assert_contains(&operator.fetch("health", "/healthz"), "200 OK");
}

#[test]
fn the_operator_serves_only_the_namespace_and_controllers_that_it_is_given() {
    let (team, other) = (Team::new("chosen"), Team::new("not-chosen"));
    Operator::install(&team, false);
    other.create(ROOT, ROOT_SPEC);
    team.create("KubeScheduler/a", &scheduler(""));
    team.create(ROOT, ROOT_SPEC);
    let operator = Operator::run(&team, &["--namespace=chosen", "--controllers=*,-kubescheduler"]).ready();
    team.await_reason(ROOT, "Ready");
    operator.reconcile(&team, ROOT);
    assert_eq!(operator.metric("resources"), 1);
    assert!(other.get(ROOT)["status"].is_null() && team.get("KubeScheduler/a")["status"].is_null());
    assert!(team.list("Lease").is_empty());
}

#[test]
fn health_and_metrics_reflect_the_operators_state() {
    let team = Team::new("endpoints");
    Operator::install(&team, true);
    let without_rights = Operator::run(&team, &[]);
    until(|| without_rights.metric("watch_errors_total"), |errors| *errors > 0);
    assert_contains(&without_rights.fetch("health", "/readyz"), "503");
    assert_contains(&without_rights.log(), "forbidden");

    let operator = Operator::run(&team, &["--namespace=endpoints"]).ready();
    assert_contains(&operator.fetch("health", "/readyz"), "200 OK");
    team.create(ROOT, ROOT_SPEC);
    until(|| operator.metric(r#"resources{kind="KubeCertificate",outcome="ready"}"#), |count| *count == 1);
    until(|| (operator.metric("writes_total"), operator.writes().len() as u64), |(ours, servers)| ours == servers);
    team.delete(ROOT);
    until(|| operator.metric("resources"), |count| *count == 0);
}

#[test]
fn one_replica_leads_and_another_takes_over_after_a_stop_or_a_crash() {
    let team = Team::new("election");
    Operator::install(&team, true);
    let (lease, id) = ("Lease/election.ac80ddf4.onmetal.de", "--leader-election-id=election.ac80ddf4.onmetal.de");
    let replica =
        || Operator::run(&team, &["--namespace=election", "--leader-elect", id, SHORT_TIMES[0], SHORT_TIMES[1]]);
    let standby = || {
        let operator = replica();
        until(|| operator.fetch("health", "/readyz"), |answer| answer.contains("200 OK"));
        operator
    };
    let mut first = replica().ready();
    assert!(first.terminate().success());
    assert!(team.get(lease)["spec"]["holderIdentity"].is_null());

    let (mut second, mut third) = (replica().ready(), standby());
    team.create(ROOT, ROOT_SPEC);
    team.await_reason(ROOT, "Ready");
    assert_eq!([second.metric("leader"), third.metric("leader"), third.metric("passes_total")], [1, 0, 0]);
    second.kill();
    third.await_line("leading");
    until(|| third.metric("resources"), |count| *count == 1);

    team.patch(lease, "spec: {holderIdentity: usurper}");
    assert!(!third.await_exit().success());
    assert_contains(&third.log(), "lost the Lease");
}

/// The Lease lasts longer than the test's timeout, so no replica can get it by waiting for it to expire.
#[test]
fn a_long_lease_delays_neither_a_restarted_container_nor_a_handover() {
    let team = Team::new("long-lease");
    Operator::install(&team, true);
    let replica = |identity: &str| {
        let flags = format!(
            "--namespace=long-lease --leader-elect --leader-election-id=long-lease.ac80ddf4.onmetal.de \
             --leader-election-identity={identity} --leader-elect-lease-duration=1h --leader-elect-renew-deadline=30m \
             --leader-elect-retry-period=10m"
        );
        Operator::run(&team, &flags.split(' ').collect::<Vec<_>>())
    };
    let lease = || team.get("Lease/long-lease.ac80ddf4.onmetal.de")["spec"].take();
    let (mut leader, standby) = (replica("a").ready(), replica("b"));
    until(|| standby.fetch("health", "/readyz"), |answer| answer.contains("200 OK"));
    leader.restart();
    assert!(lease()["holderIdentity"] == "a" && lease()["leaseDurationSeconds"] == 3600, "{}", lease());
    assert!(leader.terminate().success());
    standby.await_line("leading");
}

#[test]
fn a_standby_takes_over_once_the_leaders_pod_is_deleted() {
    let team = Team::new("deleted-leader");
    Operator::install(&team, true);
    let replica = |name: &str| {
        let pod = team.create(
            &format!("Pod/{name}"),
            "spec: {containers: [{name: a, image: a, securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false,
             capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}}]}",
        );
        let flags = format!(
            "--namespace=deleted-leader --leader-elect --leader-election-id=deleted-leader.ac80ddf4.onmetal.de \
             --leader-election-identity=pod/deleted-leader/{name}/{} --leader-elect-lease-duration=1h \
             --leader-elect-renew-deadline=30m --leader-elect-retry-period=10m",
            pod["metadata"]["uid"].as_str().unwrap()
        );
        Operator::run(&team, &flags.split(' ').collect::<Vec<_>>())
    };
    let holder = || team.get("Lease/deleted-leader.ac80ddf4.onmetal.de")["spec"]["holderIdentity"].to_string();
    let (_leader, standby) = (replica("a").ready(), replica("b"));
    until(|| standby.fetch("health", "/readyz"), |answer| answer.contains("200 OK"));
    assert_contains(&holder(), "pod/deleted-leader/a/");
    team.delete("Pod/a");
    standby.await_line("leading");
    assert_contains(&holder(), "pod/deleted-leader/b/");
}

#[test]
fn the_flags_and_the_chart_refuse_lease_times_that_contradict_each_other() {
    let team = Team::new("lease-times");
    let chart = |values: &str| {
        let only = "--show-only templates/deployment.yaml --set crds.install=false";
        shell(&format!("helm template charts/matryoshka {only} --set {values} 2>&1 || true"))
    };
    for (flag, value, words) in [
        ("lease-duration=90s", "leaseDurationSeconds=90", ["must be shorter than", "must be less than"]),
        ("retry-period=31s", "retryPeriodSeconds=31", ["at most a third"; 2]),
        ("renew-deadline=0s", "renewDeadlineSeconds=0", ["give whole seconds", "renewDeadlineSeconds"]),
    ] {
        assert_contains(&team.matryoshka(&format!("operator --leader-elect-{flag}")).unwrap_err(), words[0]);
        assert_contains(&chart(&format!("leaderElection.{value}")), words[1]);
    }
    assert_contains(&chart("leaderElection.leaseDurationSeconds=137"), "--leader-elect-lease-duration=137s");
    assert_contains(&chart("leaderElection=null"), "--leader-elect-renew-deadline=90s");
}

#[test]
fn the_chart_refuses_a_tag_in_the_repository() {
    let chart = |repository| {
        let only = "--show-only templates/deployment.yaml --set crds.install=false,image.tag=one";
        shell(&format!("helm template charts/matryoshka {only} --set image.repository={repository} 2>&1 || true"))
    };
    assert_contains(&chart("mirror.test:5000/ours"), "\"mirror.test:5000/ours:one\"");
    assert_contains(&chart("mirror.test:5000/ours:one"), "image.repository must have no tag");
}
