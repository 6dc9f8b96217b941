//! Validates a ControlPlaneClass by planning a sample control plane with it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::Plan;
use crate::{
    api::{
        matryoshka::{ControlPlane, PlatformSnapshot},
        problem::Problem,
    },
    render::{
        Settings,
        class::{Class, covers},
        versions::KUBERNETES,
    },
};

/// Fails if the class's own values are invalid. A class that fits only some versions of Kubernetes is valid.
pub fn check_class(class: &Class, settings: &Settings) -> Result<(), Problem> {
    let mut results = KUBERNETES.iter().rev().map(|minor| check_with_version(class, minor.newest_patch, settings));
    let with_newest = results.next().unwrap_or(Ok(()));
    with_newest.or_else(|problem| results.find(Result::is_ok).unwrap_or(Err(problem)))
}

fn check_with_version(class: &Class, version: &str, settings: &Settings) -> Result<(), Problem> {
    // A class may leave these fields to its tenants. Without them, validation would stop before it reached the others.
    let mut spec = json!({"version": version, "expose": {}});
    let class_expose = class.spec.defaults.get("expose").unwrap_or(&Value::Null);
    for (field, value) in [
        ("type", json!("LoadBalancer")),
        ("host", json!("sample.example")),
        ("parentRefs", json!([{"name": "sample"}])),
    ] {
        if class_expose[field].is_null() {
            spec["expose"][field] = value;
        }
    }
    let sample = json!({"metadata": {"name": "sample", "namespace": "sample"}, "spec": spec});
    let sample = ControlPlane::deserialize(sample).map_err(|error| Problem::invalid("spec.defaults", error))?;
    let platform = PlatformSnapshot::latest(Some(class), settings, &sample, None);
    let planned = platform
        .apply(&sample, &spec)
        .and_then(|(resource, _)| Plan::new(&resource, None, settings)?.check_source_ranges());
    let Err(problem) = planned else { return Ok(()) };
    // A tenant can fill in a field that the class has neither set nor locked.
    if !problem.spec_field().is_some_and(|path| platform.sets(path) || covers(&platform.locked, path)) {
        return Ok(());
    }
    Err(Problem::new(problem.reason, problem.message.replacen("spec.", "spec.defaults.", 1)))
}

#[cfg(test)]
mod tests {
    use super::{super::tests::SETTINGS, *};

    #[test]
    fn a_class_is_refused_only_for_its_own_values() {
        for (spec, field) in [
            ("{}", None),
            ("{defaults: {expose: {type: NodePort}}}", None),
            ("{defaults: {expose: {type: TLSRoute}}}", None),
            ("{defaults: {expose: {type: NodePort}}, locked: [expose]}", Some("expose.host")),
            ("{defaults: {expose: {type: NodePort}, backup: {schedule: hourly}}}", Some("backup.schedule")),
            ("{defaults: {apiServer: {extraArgs: [--secure-port=x]}}}", Some("apiServer.extraArgs")),
            ("{defaults: {expose: {sourceRanges: [192.0.2.0/24]}}}", None),
            ("{defaults: {expose: {type: NodePort, sourceRanges: [192.0.2.0/24]}}}", Some("expose.sourceRanges")),
            ("{defaults: {network: {serviceCIDRs: [nonsense]}}}", Some("network.serviceCIDRs")),
        ] {
            let class = Class { name: "class".into(), spec: serde_saphyr::from_str(spec).unwrap() };
            match (check_class(&class, &SETTINGS), field) {
                (Err(problem), Some(field)) => {
                    assert!(problem.message.starts_with(&format!("spec.defaults.{field}")), "{spec}: {problem}");
                }
                (result, _) => assert!(result.is_ok() && field.is_none(), "{spec}: {result:?}"),
            }
        }
    }
}
