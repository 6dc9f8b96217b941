use serde_json::Value;

use crate::harness::{Operator, Team, until};

const LABEL: &str = "matryoshka.onmetal.de/shard";

fn workloads(team: &Team) -> Vec<Value> {
    let all = [team.list("Deployment"), team.list("StatefulSet")].concat();
    all.iter().map(|each| each["metadata"]["generation"].clone()).collect()
}

#[test]
fn shards_split_the_tenants_and_a_tenant_moves_with_its_children() {
    let team = Team::new("shards");
    Operator::install(&team, true);
    let [first, second] = ["notin (b)", "=b"]
        .map(|test| Operator::run(&team, &["--namespace=shards", &format!("--shard-selector={LABEL} {test}")]).ready());
    team.create("ControlPlane/plain", "spec: {version: 1.34.3}");
    team.create("ControlPlane/marked", &format!("metadata: {{labels: {{{LABEL}: b}}}}, spec: {{version: 1.34.3}}"));
    // A ControlPlane, its Etcd, its API server and three Kubeconfigs.
    let await_split =
        |expected: [u64; 2]| until(|| [&first, &second].map(|it| it.metric("resources")), |seen| *seen == expected);
    await_split([6, 6]);
    let has = |operator: &Operator, name: &str| {
        operator
            .fetch("metrics", "/metrics")
            .contains(&format!("control_plane_ready{{namespace=\"shards\",name=\"{name}\"}} 0"))
    };
    assert_eq!(
        [has(&first, "plain"), has(&first, "marked"), has(&second, "marked"), has(&second, "plain")],
        [true, false, true, false]
    );

    let before = until(|| workloads(&team), |all| all.len() == 4);
    team.patch("ControlPlane/marked", &format!("metadata: {{labels: {{{LABEL}: null}}}}"));
    await_split([12, 0]);
    assert!(has(&first, "marked") && !has(&second, "marked"));
    assert_eq!(workloads(&team), before);
}
