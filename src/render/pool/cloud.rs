//! Renders a NodeDeployment in a cloud as a MachineDeployment, from which Kubermatic's machine-controller creates the
//! machines. Any change to its template replaces every machine, so the template must not depend on the time,
//! randomness, a UID or the value of a cloud's credential.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use json_patch::merge;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    ClusterInfo, check, kubelet, node_labels,
    template::{Context, is_empty, is_true},
};
use crate::{
    api::{
        matryoshka::{CLOUDS, Cloud, NodeDeployment, NodeDeploymentSpec},
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    render::inputs::{Source, SourceKind},
    util::{encoding::without_nulls, files::Files, hash::sha256},
};

pub const CREDENTIALS_FIELD: &str = "spec.credentialsSecret";
const AUTOSCALER: &str = "cluster.k8s.io/cluster-api-autoscaler-node-group";
const PROFILE_ANNOTATION: &str = "k8c.io/operating-system-profile";
/// A field of RHEL's settings, and the key of the credentials that it is read from.
const RHEL_PASSWORD: &str = "rhelSubscriptionManagerPassword";
/// Annotations that say who manages the NodeDeployment, and would be wrong on a copy.
const NOT_COPIED: [&str; 5] = ["kubectl.kubernetes.io", "onmetal.de", "argoproj.io", "fluxcd.io", "helm.sh"];

pub struct Plan<'a> {
    pool: &'a NodeDeployment,
    cloud: &'static Cloud,
    /// The name of operating-system-manager's profile for the machines.
    profile: String,
    /// machine-controller's `providerSpec.value`, without the parts that depend on the cluster or the credentials.
    config: Value,
    pub credentials: Option<Source>,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
}

/// Returns the name of the credentials' copy in the tenant cluster's kube-system namespace.
pub fn secret_name(pool: &NodeDeployment) -> String {
    names::fit(&format!("{}-cloud-credentials", pool.name_any()), Limit::Deployment)
}

impl<'a> Plan<'a> {
    pub fn new(pool: &'a NodeDeployment) -> Result<Self, Problem> {
        let (spec, mut ignored) = (&pool.spec, check(&pool.spec)?);
        let provider = spec.template.cloud.clouds.iter().find_map(|(name, node)| Some((name, node, CLOUDS.get(name)?)));
        let (name, node, cloud) = provider.ok_or(Problem::invalid("spec.template.cloud", "set a cloud provider"))?;
        let (system, system_spec) = operating_system(spec, name, &mut ignored)?;
        match (spec.min_replicas, spec.max_replicas) {
            (None, None) => {}
            (Some(min), Some(max)) if min <= max => {}
            _ => {
                let message =
                    "set both minReplicas and maxReplicas or neither, and keep minReplicas at most maxReplicas";
                return Err(Problem::invalid("spec.minReplicas", message));
            }
        }

        let mut datacenters = spec.datacenter.clone().unwrap_or_default().clouds;
        let datacenter = datacenters.remove(name).unwrap_or_default();
        ignored.extend(
            datacenters
                .keys()
                .map(|other| format!("spec.datacenter.{other}: is ignored, because the pool's cloud is {name}")),
        );
        let parts = [("spec.template.cloud", &cloud.node, node), ("spec.datacenter", &cloud.datacenter, &datacenter)];
        for (field, fields, values) in parts {
            if let Some(missing) = fields.required().find(|key| is_empty(&values[key])) {
                return Err(Problem::invalid(format!("{field}.{name}.{missing}"), "is required"));
            }
        }
        let context = Context::new(json!({
            "node": node, "datacenter": datacenter, "cluster": spec.cluster_name, "project": spec.project_id, "os": system,
        }));
        let cloud_spec = context.evaluate(&cloud.spec)?;
        let unread = context.unread("node").into_iter();
        ignored.extend(unread.map(|key| {
            format!("spec.template.cloud.{name}.{key}: has no effect here, and `kubectl explain` says why")
        }));

        let profile = profile(pool, name, &system, &system_spec)?;
        let keys: Vec<&str> = spec.ssh_public_keys.iter().flatten().map(|key| key.trim()).collect();
        let config = json!({
            "sshPublicKeys": (!keys.is_empty()).then_some(keys),
            "cloudProvider": cloud.provider,
            "cloudProviderSpec": cloud_spec,
            "operatingSystem": system,
            "operatingSystemSpec": system_spec,
        });
        let secret = spec.credentials_secret.as_ref();
        let source = secret.map(|secret| Source::new(SourceKind::Secret, &secret.name, CREDENTIALS_FIELD));
        Ok(Self { pool, cloud, profile, config, credentials: source.transpose()?, ignored })
    }

    /// Returns the Secret for the tenant cluster. It has only those keys of the user's Secret that this cloud reads.
    pub fn secret(&self, files: &Files) -> Result<Value, Problem> {
        let copy = |(key, _): (&'static str, _)| Some((key, BASE64_STANDARD.encode(files.get(key)?.trim_ascii())));
        let data: BTreeMap<_, _> = self.cloud.credentials().filter_map(copy).collect();
        if data.is_empty() {
            let keys = self.cloud.credentials().map(|(key, _)| key).collect::<Vec<_>>().join(", ");
            let message = format!("{CREDENTIALS_FIELD}: the Secret has none of the keys {keys}; add the credentials");
            return Err(Problem::new(Reason::KeyMissing, message));
        }
        let metadata = json!({"name": secret_name(self.pool), "namespace": "kube-system"});
        Ok(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}))
    }

    /// operating-system-manager reads RHEL's password only from the MachineDeployment's template, so a new password
    /// replaces the machines. `files` are those of the user's Secret.
    pub fn add_rhel_password(&mut self, files: Option<&Files>) {
        let settings = &mut self.config["operatingSystemSpec"];
        match files.and_then(|files| files.get(RHEL_PASSWORD)) {
            _ if settings["rhelSubscriptionManagerUser"].is_null() => {}
            Some(password) => settings[RHEL_PASSWORD] = String::from_utf8_lossy(password.trim_ascii()).into(),
            None => self.ignored.push(format!(
                "spec.template.operatingSystem.rhel.rhelSubscriptionManagerUser: can't register without the key \
                 {RHEL_PASSWORD} in {CREDENTIALS_FIELD}"
            )),
        }
    }

    /// Returns `spec.replicas`, unless the pool has autoscaling bounds. The autoscaler then owns the count, so
    /// `present`, the MachineDeployment's current count, is kept within the bounds.
    pub fn replicas(&self, present: Option<i32>) -> i32 {
        let spec = &self.pool.spec;
        let bounds = spec.min_replicas.zip(spec.max_replicas);
        bounds.map_or(spec.replicas, |(min, max)| present.unwrap_or(spec.replicas).clamp(min, max))
    }

    /// `secret` is the result of [`Self::secret`], if the pool has credentials.
    pub fn machine_deployment(
        &self,
        cluster: &ClusterInfo,
        secret: Option<&Value>,
        replicas: i32,
    ) -> Result<Value, Problem> {
        let (name, spec) = (self.pool.name_any(), &self.pool.spec);
        let mut config = self.config.clone();
        let families: Vec<String> = cluster.families.iter().map(|family| format!("IPv{family}")).collect();
        config["network"] = json!({"ipFamily": families.join("+")});
        for (key, path) in
            self.cloud.credentials().filter(|(key, _)| secret.is_some_and(|secret| secret["data"][key].is_string()))
        {
            let reference =
                json!({"secretKeyRef": {"namespace": "kube-system", "name": secret_name(self.pool), "key": key}});
            let patch = path.rsplit('.').fold(reference, |inner, step| json!({step: inner}));
            merge(&mut config["cloudProviderSpec"], &patch);
        }
        let identity = format!("md-{}-{}", spec.cluster_name, &hex::encode(sha256(name.as_bytes()))[..10]);
        let labels = json!({"machine": names::fit(&identity, Limit::Label)});
        Ok(without_nulls(json!({
            "apiVersion": "cluster.k8s.io/v1alpha1",
            "kind": "MachineDeployment",
            "metadata": {"name": name, "namespace": "kube-system", "annotations": self.annotations(), "finalizers": ["foregroundDeletion"]},
            "spec": {
                "replicas": replicas,
                "paused": spec.paused.then_some(true),
                "selector": {"matchLabels": labels},
                "template": {
                    "metadata": {"labels": labels, "annotations": spec.machine_annotations.as_ref().filter(|annotations| !annotations.is_empty())},
                    "spec": {
                        "metadata": {"labels": node_labels(spec)},
                        "taints": spec.template.taints.as_ref().filter(|taints| !taints.is_empty()),
                        "versions": {"kubelet": kubelet(spec, &cluster.version)?.tag.trim_start_matches('v')},
                        "providerSpec": {"value": config},
                    },
                },
            },
        })))
    }

    fn annotations(&self) -> BTreeMap<String, String> {
        let (spec, mut annotations) = (&self.pool.spec, self.pool.annotations().clone());
        annotations.retain(|key, _| {
            !key.split_once('/').is_some_and(|(owner, _)| NOT_COPIED.iter().any(|domain| owner.ends_with(domain)))
        });
        annotations.insert(PROFILE_ANNOTATION.into(), self.profile.clone());
        for (end, bound) in [("min", spec.min_replicas), ("max", spec.max_replicas)] {
            annotations.extend(bound.map(|count| (format!("{AUTOSCALER}-{end}-size"), count.to_string())));
        }
        annotations
    }
}

/// The profile is always named, because operating-system-manager chooses one only once, and then refuses it for
/// another operating system.
fn profile(pool: &NodeDeployment, cloud: &str, system: &str, settings: &Value) -> Result<String, Problem> {
    let profiles = pool.spec.datacenter.as_ref().and_then(|datacenter| datacenter.operating_system_profiles.as_ref());
    match profiles.and_then(|profiles| profiles.get(system)).or(pool.annotations().get(PROFILE_ANNOTATION)) {
        Some(name) => Ok(name.clone()),
        None if settings["provisioningUtility"] != "cloud-init" => Ok(format!("osp-{system}")),
        None if cloud == "anexia" => Ok("osp-flatcar-cloud-init".into()),
        None => Err(Problem::invalid(
            "spec.datacenter.operatingSystemProfiles.flatcar",
            "is required, because the default profile for Flatcar with cloud-init supports only Anexia",
        )),
    }
}

/// Returns the operating system's name and settings.
fn operating_system(
    spec: &NodeDeploymentSpec,
    cloud: &str,
    ignored: &mut Vec<String>,
) -> Result<(String, Value), Problem> {
    let field = "spec.template.operatingSystem";
    let systems = without_nulls(json!(spec.template.operating_system));
    let [(name, options)] = Vec::from_iter(systems.as_object().into_iter().flatten())[..] else {
        return Err(Problem::invalid(field, "set exactly one operating system"));
    };
    let text = |name: &str| Some(&options[name]).filter(|value| is_true(value));
    for (secret, why) in [
        (RHEL_PASSWORD, "anyone who reads the pool could read it; move it to that key of spec.credentialsSecret"),
        ("rhsmOfflineToken", "is never used; remove it"),
    ] {
        ignored.extend(text(secret).map(|_| format!("{field}.rhel.{secret}: {why}")));
    }
    let settings = match name.as_str() {
        "centos" | "sles" => {
            let message = "operating-system-manager can't set up this system; choose another";
            return Err(Problem::invalid(format!("{field}.{name}"), message));
        }
        "flatcar" => json!({
            "disableAutoUpdate": options["disableAutoUpdate"] == true,
            "disableLocksmithD": true,
            "provisioningUtility": text("provisioningUtility").unwrap_or(&if cloud == "anexia" { "cloud-init" } else { "ignition" }.into()),
        }),
        _ => json!({
            "distUpgradeOnBoot": options["distUpgradeOnBoot"] == true,
            "rhelSubscriptionManagerUser": text("rhelSubscriptionManagerUser"),
        }),
    };
    Ok((name.clone(), settings))
}
