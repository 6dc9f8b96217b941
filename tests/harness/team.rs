//! A namespace for one test. Objects are named `Kind/name`, and written as YAML.

use std::process::Command;

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::{binary, condition, eventually, host_file, request, shell, until, yaml};

const JSON: &str = "application/json";

/// Cluster API's kinds are written with `capi.` in front.
fn api_version(kind: &str) -> &'static str {
    match kind {
        "Cluster" | "ClusterCredential" | "Machine" => "devops.k8s.io/v1",
        "EtcdadmConfig" => "bootstrap.cluster.x-k8s.io/v1beta1",
        _ if kind.starts_with("capi.") => "cluster.x-k8s.io/v1beta2",
        "MachineDeployment" => "cluster.k8s.io/v1alpha1",
        "NodeUnit" | "NodeGroup" => "site.superedge.io/v1alpha1",
        "Deployment" | "ReplicaSet" | "StatefulSet" => "apps/v1",
        "Lease" => "coordination.k8s.io/v1",
        "PodDisruptionBudget" => "policy/v1",
        "Backup" | "Etcd" | "NodeDeployment" | "SSHHost" => "matryoshka.onmetal.de/v1alpha1",
        _ if kind.starts_with("Kube") || kind.starts_with("ControlPlane") => "matryoshka.onmetal.de/v1alpha1",
        _ => "v1",
    }
}

pub struct Team {
    pub namespace: String,
}

impl Team {
    /// Creates the namespace, which enforces the restricted Pod Security level.
    pub fn new(namespace: &str) -> Self {
        let metadata = json!({"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
        request("POST", "/api/v1/namespaces", JSON, &json!({"metadata": metadata})).unwrap();
        Self { namespace: namespace.into() }
    }

    pub fn path(&self, object: &str) -> String {
        let (kind, rest) = object.split_at(object.find(['/', '?']).unwrap_or(object.len()));
        let root = if api_version(kind) == "v1" { "api" } else { "apis" };
        let is_namespaced = !["ControlPlaneClass", "Node", "NodeUnit", "NodeGroup"].contains(&kind);
        let scope = if is_namespaced { format!("/namespaces/{}", self.namespace) } else { String::new() };
        let plural = format!("{}s", kind.trim_start_matches("capi.").to_lowercase()).replace("sss", "sses");
        format!("/{root}/{}{scope}/{plural}{rest}", api_version(kind))
    }

    /// `fields` holds the object's top-level fields as flow YAML, without the outer braces.
    pub fn try_create(&self, object: &str, fields: &str) -> Result<Value, String> {
        let (kind, name) = object.split_once('/').unwrap();
        let mut body = yaml(&format!(
            "{{apiVersion: {}, kind: {}, {fields}}}",
            api_version(kind),
            kind.trim_start_matches("capi.")
        ));
        body["metadata"]["name"] = name.into();
        request("POST", &self.path(&format!("{kind}?fieldValidation=Strict")), JSON, &body)
    }

    #[track_caller]
    pub fn create(&self, object: &str, fields: &str) -> Value {
        self.try_create(object, fields).unwrap()
    }

    /// Returns the object, or null if it doesn't exist.
    pub fn get(&self, object: &str) -> Value {
        request("GET", &self.path(object), JSON, &Value::Null).unwrap_or_else(|error| {
            assert!(error.contains("not found"), "{error}");
            Value::Null
        })
    }

    pub fn list(&self, kind: &str) -> Vec<Value> {
        self.get(kind)["items"].as_array().unwrap().clone()
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        self.list(kind).iter().map(|each| each["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    /// Uses a strategic merge patch for built-in kinds, and a JSON merge patch for custom resources.
    pub fn try_patch(&self, object: &str, fields: &str) -> Result<Value, String> {
        let path = self.path(object);
        let is_built_in =
            ["/api/", "/apis/apps/", "/apis/policy/", "/apis/coordination"].iter().any(|root| path.starts_with(root));
        let style = if is_built_in { "strategic-merge" } else { "merge" };
        request("PATCH", &path, &format!("application/{style}-patch+json"), &yaml(&format!("{{{fields}}}")))
    }

    #[track_caller]
    pub fn patch(&self, object: &str, fields: &str) -> Value {
        self.try_patch(object, fields).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, object: &str) {
        request("DELETE", &self.path(object), JSON, &Value::Null).unwrap();
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        shell(&format!("kubectl --namespace {} {arguments}", self.namespace))
    }

    /// Returns a `--kubeconfig` flag that makes a process act as this service account.
    pub fn kubeconfig_flag(&self, account: &str) -> String {
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": self.namespace}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority": "ca.crt"}}],
            "users": [{"name": "u", "user": {"token": self.kubectl(&format!("create token {account}"))}}],
        });
        let file = tempfile::NamedTempFile::new_in(host_file("")).unwrap().into_temp_path().keep().unwrap();
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        format!("--kubeconfig={}", file.display())
    }

    /// Runs the `matryoshka` command. The error holds both standard output and standard error.
    pub fn matryoshka(&self, arguments: &str) -> Result<String, String> {
        let mut command = Command::new(binary());
        let output = command.args(["-n", &self.namespace]).args(arguments.split(' ')).output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(out) } else { Err(out + &errors) }
    }

    /// Returns one key of a Secret, or an empty string.
    pub fn file(&self, secret: &str, key: &str) -> String {
        let file = serde_json::from_value::<ByteString>(self.get(&format!("Secret/{secret}"))["data"][key].take());
        String::from_utf8(file.unwrap_or_default().0).unwrap()
    }

    #[track_caller]
    pub fn until(&self, object: &str, predicate: impl Fn(&Value) -> bool) -> Value {
        until(|| self.get(object), predicate)
    }

    #[track_caller]
    pub fn await_gone(&self, object: &str) {
        self.until(object, Value::is_null);
    }

    /// Waits until `Ready` has this reason for the current generation, and returns the message.
    #[track_caller]
    pub fn await_reason(&self, object: &str, reason: &str) -> String {
        let found = self.until(object, |found| condition(found, "Ready")["reason"] == reason && is_current(found));
        for each in found["status"]["conditions"].as_array().unwrap() {
            assert_eq!(each["observedGeneration"], found["metadata"]["generation"], "{each}");
        }
        assert_eq!(condition(&found, "Ready")["status"], if reason == "Ready" { "True" } else { "False" });
        assert!(condition(&found, "Stalled").is_null() || condition(&found, "Reconciling").is_null(), "{found}");
        condition(&found, "Ready")["message"].as_str().unwrap().into()
    }

    /// Waits for an Event with this reason, and returns its message.
    #[track_caller]
    pub fn await_event(&self, name: &str, reason: &str) -> String {
        let events = format!("Event?fieldSelector=involvedObject.name={name},reason={reason}");
        until(|| self.list(&events), |events| !events.is_empty())[0]["message"].as_str().unwrap().into()
    }

    /// Marks every pending pod as running and ready, because the test cluster has no kubelet.
    pub fn start_pods(&self) {
        for pod in self.list("Pod?fieldSelector=status.phase=Pending") {
            let object = format!("Pod/{}/status", pod["metadata"]["name"].as_str().unwrap());
            self.try_patch(&object, "status: {phase: Running, conditions: [{type: Ready, status: 'True'}]}").ok();
        }
    }

    /// Starts pods until the component has rolled out, and returns its Deployment.
    #[track_caller]
    pub fn roll_out(&self, component: &str) -> Value {
        eventually(|| {
            self.start_pods();
            let found = self.get(component);
            if is_current(&found) && condition(&found, "Ready")["status"] == "True" { Ok(()) } else { Err(found) }
        });
        self.get(&format!("Deployment/{}", component.split_once('/').unwrap().1))
    }
}

/// Whether the object's status describes its current generation.
pub(super) fn is_current(found: &Value) -> bool {
    found["status"]["observedGeneration"] == found["metadata"]["generation"]
}
