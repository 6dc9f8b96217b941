//! The operator, with the chart's rights and no others.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    process::{Child, Command, ExitStatus},
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Value, json};

use super::{Team, eventually, host_file, shell, until};

pub struct Operator {
    process: Child,
    log_file: String,
    account: String,
    arguments: Vec<String>,
}

impl Operator {
    /// Serves the team's namespace alone, so that tests can run side by side.
    pub fn start(team: &Team) -> Self {
        Self::install(team, true);
        Self::run(team, &["--namespace", &team.namespace]).ready()
    }

    /// The chart's RBAC, and a kubeconfig for its service account.
    pub fn install(team: &Team, is_namespaced: bool) {
        let namespace = &team.namespace;
        let watched = if is_namespaced { namespace.as_str() } else { "" };
        shell(&format!(
            "helm template matryoshka charts/matryoshka --namespace {namespace} --show-only templates/rbac.yaml \
               --set watchNamespace={watched},crds.install=false | kubectl create --validate=false -f -"
        ));
        let token = team.kubectl("create token matryoshka");
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": namespace}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority": "ca.crt"}}],
            "users": [{"name": "u", "user": {"token": token}}],
        });
        fs::write(host_file(&format!("{namespace}.conf")), kubeconfig.to_string()).unwrap();
    }

    pub fn run(team: &Team, arguments: &[&str]) -> Self {
        let kubeconfig = format!("--kubeconfig={}", host_file(&format!("{}.conf", team.namespace)));
        let addresses = ["--metrics-bind-address=127.0.0.1:0", "--health-probe-bind-address=127.0.0.1:0"];
        let arguments =
            ["operator", "--log-format=json", &kubeconfig].into_iter().chain(addresses).chain(arguments.to_vec());
        Self::spawn(
            format!("system:serviceaccount:{}:matryoshka", team.namespace),
            arguments.map(String::from).collect(),
        )
    }

    fn spawn(account: String, arguments: Vec<String>) -> Self {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        let log_file = host_file(&format!("operator-{}.log", RUNS.fetch_add(1, Ordering::Relaxed)));
        let binary = std::env::var("MATRYOSHKA_BINARY").unwrap_or(env!("CARGO_BIN_EXE_matryoshka").into());
        let process = Command::new(binary).args(&arguments).stderr(File::create(&log_file).unwrap()).spawn().unwrap();
        Self { process, log_file, account, arguments }
    }

    pub fn ready(self) -> Self {
        self.await_line("ready");
        self
    }

    /// Kills it and starts it again. Returns once the new one has been over every resource.
    pub fn restart(&mut self) {
        let resources = self.metric("resources");
        self.kill();
        *self = Self::spawn(self.account.clone(), self.arguments.clone()).ready();
        until(|| self.metric("resources"), |seen| *seen >= resources);
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub fn terminate(&mut self) -> ExitStatus {
        shell(&format!("kill -TERM {}", self.process.id()));
        self.await_exit()
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        eventually(|| self.process.try_wait().unwrap().ok_or("still running"))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log_file).unwrap()
    }

    #[track_caller]
    pub fn await_line(&self, message: &str) -> Value {
        eventually(|| {
            let log = self.log();
            let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            lines.find(|line| line["message"] == message).ok_or_else(|| log.clone())
        })
    }

    /// The whole response, from the server named `metrics` or `health`.
    pub fn fetch(&self, server: &str, path: &str) -> String {
        let line = self.await_line(&format!("serving {server}"));
        let mut connection = TcpStream::connect(line["address"].as_str().unwrap()).unwrap();
        write!(connection, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        connection.read_to_string(&mut response).unwrap();
        response
    }

    /// The sum of the series that start like this, after `matryoshka_`.
    pub fn metric(&self, start: &str) -> u64 {
        let (text, start) = (self.fetch("metrics", "/metrics"), format!("matryoshka_{start}"));
        let series = text.lines().filter(|line| line.starts_with(&start));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Makes it pass over the resource, and waits for that.
    pub fn pass(&self, team: &Team, object: &str) {
        let passes = || self.metric(&format!("passes_total{{kind=\"{}\"", object.split_once('/').unwrap().0));
        let before = passes();
        team.patch(object, &format!("metadata: {{annotations: {{poke: '{}-{before}'}}}}", self.process.id()));
        until(passes, |now| *now > before);
    }

    /// Its writes, but for the Lease, as the API server recorded them.
    pub fn writes(&self) -> Vec<String> {
        let log = fs::read_to_string(host_file("audit.log")).unwrap_or_default();
        let entries = log.lines().filter(|line| line.contains(&format!("\"{}\"", self.account)));
        let entries = entries.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.map(|entry| format!("{} {}", entry["verb"], entry["requestURI"])).collect()
    }

    /// Ten more passes and a restart write nothing.
    #[track_caller]
    pub fn assert_settled(&mut self, team: &Team, object: &str) {
        // A pass that was under way at the first poke may still write.
        (0..2).for_each(|_| self.pass(team, object));
        let before = self.writes();
        assert!(!before.is_empty(), "the audit log doesn't see the operator");
        (0..10).for_each(|_| self.pass(team, object));
        self.restart();
        assert_eq!(self.writes()[before.len()..], [""; 0]);
    }

    pub fn resident_mebibytes(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("The operator's log:\n{}", self.log());
        }
    }
}
