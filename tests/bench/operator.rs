//! Measures the operator's speed, memory and writes.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    api::{WatchEvent, WatchParams},
};

use crate::{
    Results, SETTLE,
    harness::{CLIENT, Operator, RUNTIME, Team, until},
};

const RESOURCES: u64 = 300;
const IDLE: Duration = Duration::from_secs(60);

/// Times a new KubeAPIServer from the create request to the watch event of its Deployment.
fn milliseconds_to_deployment(team: &Team, name: &str) -> f64 {
    let deployments = Api::<Deployment>::namespaced(CLIENT.clone(), &team.namespace);
    let only = WatchParams::default().fields(&format!("metadata.name={name}"));
    let mut events = Box::pin(RUNTIME.block_on(deployments.watch(&only, "0")).unwrap());
    // The watch now holds one connection. This request opens another, which the timed request reuses.
    team.create(&format!("Secret/{name}"), "stringData: {tls.key: key}");
    let started = Instant::now();
    team.create(
        &format!("KubeAPIServer/{name}"),
        &format!(
            "spec: {{version: 1.34.3, etcd: {{servers: [etcd]}}, authentication: {{}}, serviceAccount:
              {{issuer: i, keySecret: {{name: {name}}}, signingKeySecret: {{name: {name}}}}}}}"
        ),
    );
    while !matches!(RUNTIME.block_on(events.try_next()).unwrap().unwrap(), WatchEvent::Added(_)) {}
    started.elapsed().as_secs_f64() * 1000.0
}

fn writes_during(operator: &mut Operator, work: impl FnOnce(&mut Operator)) -> f64 {
    let before = operator.writes().len();
    work(operator);
    (operator.writes().len() - before) as f64
}

pub fn measure(results: &mut Results) {
    let team = Team::new("bench");
    Operator::install(&team, false);
    let mut operator = Operator::run(&team, &[]).ready();
    sleep(SETTLE);
    results.report("Memory, idle with no resources", operator.resident_mebibytes(), "MiB", Some(20.0));

    let mut times = Vec::new();
    for name in (0..RESOURCES).map(|index| format!("server-{index}")) {
        times.push(milliseconds_to_deployment(&team, &name));
        team.roll_out(&format!("KubeAPIServer/{name}"));
    }
    times.sort_by(f64::total_cmp);
    results.report("Resource to Deployment, median", times[times.len() / 2], "ms", Some(50.0));
    results.report("Resource to Deployment, 99th percentile", times[times.len() * 99 / 100], "ms", None);

    let all_ready = |operator: &Operator| {
        until(|| operator.metric(r#"resources{kind="KubeAPIServer",outcome="ready"}"#), |count| *count == RESOURCES)
    };
    all_ready(&operator);
    sleep(SETTLE);
    let writes = writes_during(&mut operator, |_| sleep(IDLE));
    results.report("Writes in 60 s with 300 idle resources", writes, "", Some(0.0));
    results.report("Memory, idle with 300 resources", operator.resident_mebibytes(), "MiB", Some(20.0));
    let writes = writes_during(&mut operator, |operator| {
        operator.restart();
        all_ready(operator);
        sleep(IDLE);
    });
    results.report("Writes in a restart and the 60 s after it", writes, "", Some(0.0));
    let without_secrets = operator.resident_mebibytes();
    results.report("Memory after that restart", without_secrets, "MiB", Some(20.0));

    let (others, data) = (Team::new("others"), format!("stringData: {{data: {}}}", "x".repeat(100_000)));
    (0..1000).for_each(|index| drop(others.create(&format!("Secret/unrelated-{index}"), &data)));
    for what in ["More memory for 1,000 unrelated Secrets of 100 kB", "The same after a restart"] {
        sleep(SETTLE);
        results.report(what, operator.resident_mebibytes() - without_secrets, "MiB", Some(10.0));
        operator.restart();
    }
}
