//! The flags and the configuration file of kube-scheduler.

use serde_json::{Map, Value};

use super::{Component, Overlays, Process, probes::Health};
use crate::api::{
    matryoshka::{ComponentSpec, KubeScheduler},
    problem::Problem,
};

const FIELD: &str = "spec.configuration";
const FILE_FLAG: &str = "config";
/// The flags that the scheduler ignores when it has a configuration file, each with the file's equivalent field.
const FLAGS_IN_FILE: [(&str, &str); 5] = [
    ("contention-profiling", "enableContentionProfiling"),
    ("kube-api-burst", "clientConnection.burst"),
    ("kube-api-content-type", "clientConnection.contentType"),
    ("kube-api-qps", "clientConnection.qps"),
    ("profiling", "enableProfiling"),
];
/// The flags that override the file, each with its field under `leaderElection`.
const ELECTION_FLAGS: [(&str, &str); 7] = [
    ("leader-elect", "leaderElect"),
    ("leader-elect-lease-duration", "leaseDuration"),
    ("leader-elect-renew-deadline", "renewDeadline"),
    ("leader-elect-resource-lock", "resourceLock"),
    ("leader-elect-resource-name", "resourceName"),
    ("leader-elect-resource-namespace", "resourceNamespace"),
    ("leader-elect-retry-period", "retryPeriod"),
];

impl Component for KubeScheduler {
    const BINARY: &str = "kube-scheduler";
    const FILE_FLAGS: &[&str] = &[FILE_FLAG];

    fn common(&self) -> &ComponentSpec {
        &self.spec.component
    }

    fn overlays(&self) -> Overlays {
        Overlays::new(&self.spec.overlay, |spec| (spec.pod, spec.scheduler_container))
    }

    fn configure(&self, process: &mut Process) -> Result<Health, Problem> {
        let spec = &self.spec;
        let kubeconfig = ("spec.componentConfig.kubeconfigSecret", &spec.component_config.kubeconfig_secret);
        process.configure_api_client(kubeconfig, &spec.authentication, &spec.authorization)?;
        process.serving_certificate(&spec.secure_serving)?;
        match &spec.configuration {
            Some(configuration) => write_file(process, configuration.clone())?,
            None => check_mounted_file(process, self.overlays().pod.automount_service_account_token == Some(true))?,
        }
        if process.flags.value(FILE_FLAG).is_some_and(|path| !path.is_empty()) {
            let ignored = FLAGS_IN_FILE.iter().filter(|(flag, _)| process.flags.user_sets(flag));
            process.ignored.extend(ignored.map(|(flag, field)| {
                format!("spec.extraArgs: the scheduler ignores --{flag} when it has a configuration; set {field} there")
            }));
        }
        let (ready, live) = if process.version.since(31) { ("/readyz", "/livez") } else { ("/healthz", "/healthz") };
        Ok(Health::of_client(&process.flags, 10259, ready, live))
    }
}

/// Adds the kubeconfig to `spec.configuration`, because the scheduler ignores `--kubeconfig` when it has a file.
fn write_file(process: &mut Process, mut file: Map<String, Value>) -> Result<(), Problem> {
    if !process.version.since(25) {
        return Err(Problem::invalid(FIELD, "needs version 1.25 or later"));
    }
    if let Some(cause) = process.flags.overridden_by(FILE_FLAG) {
        return Err(Problem::invalid(FIELD, format!("can't be combined with {cause}; remove one")));
    }
    file.entry("apiVersion").or_insert("kubescheduler.config.k8s.io/v1".into());
    file.entry("kind").or_insert("KubeSchedulerConfiguration".into());
    let connection = file.entry("clientConnection").or_insert(Map::new().into()).as_object_mut();
    let connection = connection.ok_or(Problem::invalid(format!("{FIELD}.clientConnection"), "must be an object"))?;
    if let Some(path) = process.flags.value("kubeconfig")
        && connection.insert("kubeconfig".into(), path.into()).is_some_and(|user_path| user_path != path)
    {
        process.ignored.push(format!("{FIELD}.clientConnection.kubeconfig: is ignored, because the operator sets it"));
    }
    // A flag overrides the file, so the operator drops its default flag wherever the file sets the same field.
    let election = file.get("leaderElection").unwrap_or(&Value::Null);
    for (flag, field) in ELECTION_FLAGS.iter().filter(|(_, field)| !election[field].is_null()) {
        process.flags.unset(flag);
        if process.flags.user_sets(flag) {
            process.ignored.push(format!("{FIELD}.leaderElection.{field}: is overridden by --{flag} in extraArgs"));
        }
    }
    process.inline(FIELD, FILE_FLAG, &file.into())
}

/// Without a kubeconfig in its file, the scheduler can only use `--master` or a token for the host cluster.
fn check_mounted_file(process: &Process, has_host_token: bool) -> Result<(), Problem> {
    let Some(file) = process.mounted.get(FILE_FLAG) else { return Ok(()) };
    let has_kubeconfig = file["clientConnection"]["kubeconfig"].as_str().is_some_and(|path| !path.is_empty());
    if has_kubeconfig || has_host_token || process.flags.user_sets("master") {
        return Ok(());
    }
    let advice = format!(
        "the scheduler ignores --kubeconfig when --{FILE_FLAG} is set, and that file names no kubeconfig. Add \
         `clientConnection: {{kubeconfig: {}}}` to it, or move its contents to the scheduler's field `configuration`",
        process.flags.value("kubeconfig").unwrap_or("PATH")
    );
    Err(Problem::invalid("spec.extraArgs", advice))
}
