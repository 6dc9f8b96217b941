//! Runs the `matryoshka` binary as a child process that logs JSON.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    process::{Child, Command, ExitStatus},
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::Value;

use super::{eventually, host_file, shell};

pub const ANY_PORTS: [&str; 2] = ["--metrics-bind-address=127.0.0.1:0", "--health-probe-bind-address=127.0.0.1:0"];

pub struct Process {
    child: Child,
    log_file: String,
    arguments: Vec<String>,
}

impl Process {
    pub fn spawn(arguments: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::spawn_with(arguments, None::<(&str, &str)>)
    }

    /// Like [`Self::spawn`], with extra environment variables. A respawn doesn't get them.
    pub fn spawn_with(
        arguments: impl IntoIterator<Item = impl ToString>,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        let arguments: Vec<String> = arguments.into_iter().map(|each| each.to_string()).collect();
        let log_file = host_file(&format!("process-{}.log", RUNS.fetch_add(1, Ordering::Relaxed)));
        let binary = super::binary();
        let log = File::create(&log_file).unwrap();
        let child =
            Command::new(binary).args(&arguments).arg("--log-format=json").envs(variables).stderr(log).spawn().unwrap();
        Self { child, log_file, arguments }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn respawn(&mut self) {
        self.kill();
        *self = Self::spawn(&self.arguments);
    }

    /// Waits until the process listens, and returns its port.
    pub fn port(&self) -> u16 {
        self.await_line("listening")["address"].as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn terminate(&mut self) -> ExitStatus {
        shell(&format!("kill -TERM {}", self.child.id()));
        self.await_exit()
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().ok_or("still running"))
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

    /// Returns the whole HTTP response from the server named `metrics` or `health`.
    pub fn fetch(&self, server: &str, path: &str) -> String {
        let line = self.await_line(&format!("serving {server}"));
        let mut connection = TcpStream::connect(line["address"].as_str().unwrap()).unwrap();
        write!(connection, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        connection.read_to_string(&mut response).unwrap();
        response
    }

    /// Returns the sum of the series whose names start with `matryoshka_` followed by `start`.
    pub fn metric(&self, start: &str) -> u64 {
        let (text, start) = (self.fetch("metrics", "/metrics"), format!("matryoshka_{start}"));
        let series = text.lines().filter(|line| line.starts_with(&start));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Returns the CPU time, including that of finished threads. Linux reports it in hundredths of a second.
    pub fn cpu_seconds(&self) -> f64 {
        let statistics = fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap();
        let fields = statistics.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
    }

    pub fn resident_mebibytes(&self) -> f64 {
        self.mebibytes("VmRSS:")
    }

    pub fn peak_mebibytes(&self) -> f64 {
        self.mebibytes("VmHWM:")
    }

    fn mebibytes(&self, figure: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("The log of {:?}:\n{}", self.arguments, self.log());
        }
    }
}
