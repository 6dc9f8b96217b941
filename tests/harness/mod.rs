//! A blocking client for the host cluster that `tests/host.sh` starts, and helpers to run `matryoshka` processes.

#![allow(dead_code, reason = "each test target uses a part")]

mod kinds;
pub mod network;
mod operator;
mod process;
mod team;

use std::{
    fmt::Debug,
    process::Command,
    sync::LazyLock,
    time::{Duration, Instant},
};

#[allow(unused_imports, reason = "each test target uses a part")]
pub use kinds::{declare_kind, install_cluster_api};
pub use operator::Operator;
pub use process::{ANY_PORTS, Process};
use serde_json::Value;
pub use team::Team;
use tokio::runtime::{Builder, Runtime};

const TIMEOUT: Duration = Duration::from_secs(120);

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
pub static CLIENT: LazyLock<kube::Client> = LazyLock::new(|| {
    let kubeconfig = kube::config::Kubeconfig::read_from(host_file("admin.conf")).unwrap();
    RUNTIME.block_on(async { kube::Client::try_from(kubeconfig).unwrap() })
});

pub fn host_file(name: &str) -> String {
    format!("{}/{name}", std::env::var("HOST_DIRECTORY").expect("run this through `make api` or `make bench`"))
}

/// Returns the program under test. `MATRYOSHKA_BINARY` names another build of it.
fn binary() -> String {
    std::env::var("MATRYOSHKA_BINARY").unwrap_or(env!("CARGO_BIN_EXE_matryoshka").into())
}

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Sends a request as the host cluster's admin. The error is the server's message.
pub fn request(method: &str, path: &str, content_type: &str, body: &Value) -> Result<Value, String> {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
    let request = http::Request::builder().method(method).uri(path).header("Content-Type", content_type);
    let client = &*CLIENT;
    RUNTIME.block_on(client.request(request.body(body).unwrap())).map_err(|error| match error {
        kube::Error::Api(status) => status.message,
        error => panic!("{method} {path}: {error}"),
    })
}

/// Polls until the attempt succeeds. On a timeout, panics with the attempt's last error.
#[track_caller]
pub fn eventually<T, Seen: Debug>(mut attempt: impl FnMut() -> Result<T, Seen>) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(found) => return found,
            Err(seen) => assert!(started.elapsed() < TIMEOUT, "timed out; last seen: {seen:#?}"),
        }
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// Polls until the value satisfies the condition.
#[track_caller]
pub fn until<T: Debug>(mut read: impl FnMut() -> T, condition: impl Fn(&T) -> bool) -> T {
    eventually(|| match read() {
        value if condition(&value) => Ok(value),
        value => Err(value),
    })
}

#[track_caller]
pub fn shell(script: &str) -> String {
    let output = Command::new("bash").args(["-euo", "pipefail", "-c", script]).output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the object's condition of this type, or null.
pub fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|each| each["type"] == type_).unwrap_or(&Value::Null)
}

#[track_caller]
pub fn assert_contains(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in {text:?}");
}
