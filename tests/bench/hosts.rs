//! Measures whether unresponsive SSH hosts slow down a ControlPlane's reconcile.

use std::{net::TcpListener, thread::sleep, time::Instant};

use futures::TryStreamExt;
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::{
    Api,
    api::{WatchEvent, WatchParams},
};

use crate::{
    Results, SETTLE,
    harness::{CLIENT, Operator, RUNTIME, Team, until},
    median,
};

const MACHINES: usize = 20;
const ROUNDS: usize = 6;
const PER_ROUND: usize = 5;

/// Times a new ControlPlane from the create request to the watch event of etcd's StatefulSet. That includes issuing the
/// certificates and reconciling the Etcd.
fn milliseconds_to_etcd(team: &Team, name: &str) -> f64 {
    let sets = Api::<StatefulSet>::namespaced(CLIENT.clone(), &team.namespace);
    let only = WatchParams::default().fields(&format!("metadata.name={name}-etcd"));
    let mut events = Box::pin(RUNTIME.block_on(sets.watch(&only, "0")).unwrap());
    let (object, started) = (format!("ControlPlane/{name}"), Instant::now());
    team.create(&object, "spec: {version: 1.34.3, deletionPolicy: Delete}");
    while !matches!(RUNTIME.block_on(events.try_next()).unwrap().unwrap(), WatchEvent::Added(_)) {}
    let took = started.elapsed().as_secs_f64() * 1000.0;
    team.await_reason(&object, "StorageUnavailable");
    team.delete(&object);
    until(|| [team.names("Secret"), team.names("Pod"), team.names("Deployment")].concat(), Vec::is_empty);
    took
}

pub fn measure(results: &mut Results) {
    let team = Team::new("hosts");
    Operator::install(&team, false);
    let _operator = Operator::run(&team, &["--allowed-host-ranges=127.0.0.0/8"]).ready();
    team.create("ControlPlane/a", "spec: {version: 1.34.3, suspend: true}");
    // The kernel accepts each connection, but nothing is ever sent on it.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let spec = format!(
        "spec: {{clusterName: a, machine: {{ip: 127.0.0.1, port: {}, password: a}}}}",
        silent.local_addr().unwrap().port()
    );
    let machines: Vec<String> = (0..MACHINES).map(|index| format!("Machine/m{index}")).collect();
    let (mut without, mut with) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        sleep(SETTLE);
        without.extend((0..PER_ROUND).map(|index| milliseconds_to_etcd(&team, &format!("a-{round}-{index}"))));
        machines.iter().for_each(|machine| drop(team.create(machine, &spec)));
        let held: Vec<_> = machines.iter().map(|_| silent.accept().unwrap()).collect();
        sleep(SETTLE);
        with.extend((0..PER_ROUND).map(|index| milliseconds_to_etcd(&team, &format!("b-{round}-{index}"))));
        machines.iter().for_each(|machine| team.delete(machine));
        until(|| team.names("Machine"), Vec::is_empty);
        drop(held);
    }
    let (without, with) = (median(without), median(with));
    results.report("ControlPlane to etcd's StatefulSet, median", without, "ms", None);
    results.report("The same with 20 Machines whose hosts never answer", with, "ms", None);
    results.report("Ratio", with / without, "times", Some(1.2));
}
