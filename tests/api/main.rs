//! Tests the operator against a real API server. Run with `make api`.

mod backups;
mod certificates;
mod classes;
mod clouds;
mod cluster_api;
mod clusters;
mod commands;
mod components;
mod connections;
mod control_planes;
mod defaults;
mod etcdadm;
mod etcds;
mod exposure;
mod fixtures;
#[path = "../harness/mod.rs"]
mod harness;
mod imports;
mod kubeconfigs;
mod maintenance;
mod operations;
mod pools;
mod runtime;
mod samples;
mod schemas;
mod shards;
mod sites;
mod tenancy;
mod tunnel;

use harness::{Operator, Team};

/// Nodes are cluster-scoped, so the tests that create Nodes hold this lock.
static NODES: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

fn setup(namespace: &str) -> (Team, Operator) {
    let team = Team::new(namespace);
    let operator = Operator::start(&team);
    (team, operator)
}

/// Returns the spec of a KubeScheduler that reads its kubeconfig from the Secret `k`.
fn scheduler(more: &str) -> String {
    format!("spec: {{version: 1.34.3, componentConfig: {{kubeconfigSecret: {{name: k}}}}, {more}}}")
}

const KUBECONFIG_DATA: &str = "stringData: {kubeconfig: one}";
