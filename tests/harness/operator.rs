//! Runs the operator with only the permissions that the chart grants.

use std::{
    fs,
    ops::{Deref, DerefMut},
};

use serde_json::Value;

use super::{ANY_PORTS, Process, Team, host_file, shell, team::is_current, until};

pub struct Operator {
    process: Process,
    account: String,
}

impl Operator {
    /// Starts an operator that watches only the team's namespace, so that tests can run in parallel.
    pub fn start(team: &Team) -> Self {
        Self::install(team, true);
        Self::run(team, &["--namespace", &team.namespace]).ready()
    }

    /// Creates the chart's RBAC objects, including the gateway's.
    pub fn install(team: &Team, is_namespaced: bool) {
        let namespace = &team.namespace;
        let scope = if is_namespaced { format!("watchNamespace={namespace}") } else { "apis.sites=true".into() };
        shell(&format!(
            "helm template matryoshka charts/matryoshka --namespace {namespace} --show-only 'templates/*rbac.yaml' \
               --set {scope},crds.install=false,gateway.enabled=true,gateway.domain=gw.test | kubectl create --validate=false -f -"
        ));
    }

    pub fn run(team: &Team, arguments: &[&str]) -> Self {
        let kubeconfig = team.kubeconfig_flag("matryoshka");
        let process = Process::spawn([&["operator", &kubeconfig], &ANY_PORTS[..], arguments].concat());
        Self { process, account: format!("system:serviceaccount:{}:matryoshka", team.namespace) }
    }

    pub fn ready(self) -> Self {
        self.await_line("ready");
        self
    }

    /// Kills and restarts the operator. Returns once the new process has reconciled every resource.
    pub fn restart(&mut self) {
        let resources = self.metric("resources");
        self.respawn();
        self.await_line("ready");
        until(|| self.metric("resources"), |seen| *seen >= resources);
    }

    /// Triggers a reconcile of the resource, and waits for it.
    pub fn reconcile(&self, team: &Team, object: &str) {
        let reconciles = || self.metric(&format!("passes_total{{kind=\"{}\"", object.split_once('/').unwrap().0));
        let before = reconciles();
        team.patch(
            object,
            &format!("metadata: {{annotations: {{matryoshka.onmetal.de/poke: '{}-{before}'}}}}", self.process.id()),
        );
        until(reconciles, |now| *now > before);
    }

    /// Returns the operator's writes from the audit log, which leaves out the Lease.
    pub fn writes(&self) -> Vec<String> {
        let log = fs::read_to_string(host_file("audit.log")).unwrap_or_default();
        let entries = log.lines().filter(|line| line.contains(&format!("\"{}\"", self.account)));
        let entries = entries.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.map(|entry| format!("{} {}", entry["verb"], entry["requestURI"])).collect()
    }

    pub fn write_count(&self) -> usize {
        shell(&format!("grep -cF '\"{}\"' {}", self.account, host_file("audit.log"))).trim().parse().unwrap()
    }

    /// Asserts that ten more reconciles and a restart write nothing.
    #[track_caller]
    pub fn assert_settled(&mut self, team: &Team, object: &str) {
        // Triggering a reconcile makes any status write in flight conflict and retry, so first wait until writes stop.
        let new_writes = || {
            let before = self.writes().len();
            (0..2).for_each(|_| self.reconcile(team, object));
            self.writes().split_off(before)
        };
        team.until(object, is_current);
        until(new_writes, Vec::is_empty);
        let before = self.writes();
        assert!(!before.is_empty(), "the audit log doesn't see the operator");
        (0..10).for_each(|_| self.reconcile(team, object));
        self.restart();
        assert_eq!(self.writes()[before.len()..], [""; 0]);
    }
}

impl Deref for Operator {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Operator {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
