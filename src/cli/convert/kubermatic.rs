//! Kubermatic's JSON form of a NodeDeployment, as our resource.

use anyhow::{Context, anyhow, bail, ensure};
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::{
    api::{GROUP, matryoshka::NodeDeployment, names},
    cli::{schema, terminal},
    render::pool::cloud::Plan,
    util::encoding::without_nulls,
};

/// What Kubermatic's API adds to a reply.
const OUTPUT_ONLY: [&str; 4] = ["id", "creationTimestamp", "deletionTimestamp", "status"];

pub fn convert_all(
    files: Vec<(String, Vec<Value>)>,
    cluster: Option<&str>,
    namespace: Option<&str>,
) -> anyhow::Result<Vec<Value>> {
    let schema = json!(NodeDeployment::crd().spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"].take();
    let mut pools: Vec<Value> = Vec::new();
    for (file, values) in files {
        let inputs = values.into_iter().flat_map(|value| value.as_array().cloned().unwrap_or(vec![value]));
        for (index, input) in inputs.enumerate() {
            let place = format!("{file}: node deployment {}", index + 1);
            let (pool, notes) = convert(input, cluster, namespace, &schema).context(place.clone())?;
            let name = &pool["metadata"]["name"];
            ensure!(
                pools.iter().all(|other| other["metadata"]["name"] != *name),
                "{place}: name: {name} is there twice"
            );
            notes.iter().for_each(|note| terminal::tell(format!("warning: {file}: {name}: {note}")));
            pools.push(pool);
        }
    }
    ensure!(!pools.is_empty(), "the input holds no node deployment, and no TenantControlPlane");
    Ok(pools)
}

/// Also returns what is left for a person to do.
fn convert(
    input: Value,
    cluster: Option<&str>,
    namespace: Option<&str>,
    schema: &Value,
) -> anyhow::Result<(Value, Vec<String>)> {
    let mut input = without_nulls(input);
    let fields = input.as_object_mut().context("must be an object with name and spec")?;
    ensure!(
        !fields.contains_key("kind"),
        "kind: this is a Kubernetes object already; give Kubermatic's form, with name and spec, or Kamaji's TenantControlPlane"
    );
    fields.retain(|name, _| !OUTPUT_ONLY.contains(&name.as_str()));
    let text = json!({"type": "string"});
    let outer = json!({"name": text, "annotations": {"type": "object", "additionalProperties": text}, "spec": {"type": "object"}});
    schema::check(&mut input, &json!({"properties": outer, "required": ["spec"]}), "")?;

    let mut spec = input["spec"].take();
    let label = |key: &str| spec["template"]["labels"][key].as_str().map(String::from);
    let Some(cluster) = cluster.map(String::from).or(label("system/cluster")) else {
        bail!("names no cluster; give --cluster-name");
    };
    (spec["projectID"], spec["clusterName"]) = (label("system/project").into(), cluster.as_str().into());
    drop_zero_values(&mut spec);
    schema::check(&mut spec, schema, "spec")?;
    ensure!(
        spec["template"]["cloud"].as_object().is_some_and(|all| all.len() == 1),
        "spec.template.cloud: give exactly one provider"
    );
    let name = input["name"].as_str().filter(|name| !name.is_empty()).map_or(format!("{cluster}-worker"), String::from);
    names::check_object_name("name", &name)?;

    let metadata = json!({"name": name, "namespace": namespace, "annotations": input["annotations"]});
    let mut pool = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "NodeDeployment", "metadata": metadata, "spec": spec});
    let resource: NodeDeployment = serde_path_to_error::deserialize(&pool).map_err(|error| anyhow!("{error}"))?;
    let mut notes = match Plan::new(&resource) {
        Ok(plan) => plan.ignored,
        Err(problem) if problem.message.contains("spec.datacenter") => vec![problem.message],
        Err(problem) => return Err(problem.into()),
    };
    notes.push(
        "add spec.datacenter, spec.credentialsSecret and spec.sshPublicKeys, which Kubermatic keeps elsewhere".into(),
    );
    let pinned = resource.spec.template.versions.and_then(|versions| versions.kubelet).filter(|it| !it.is_empty());
    notes.push(match pinned {
        Some(it) => format!("spec.template.versions.kubelet: it stays at {it}; remove it to follow the control plane"),
        None => "spec.template.versions.kubelet: without it, each upgrade of the control plane replaces the machines; \
                 set it to choose the time, as with Kubermatic"
            .into(),
    });
    notes.extend(differences(&pool["spec"]["template"]));
    if let Some(rhel) = pool.pointer_mut("/spec/template/operatingSystem/rhel").and_then(Value::as_object_mut) {
        for secret in ["rhelSubscriptionManagerPassword", "rhsmOfflineToken"] {
            notes.retain(|note| !note.contains(secret));
            let why = "left out, as it is a secret. Give it to machine-controller in its environment";
            notes.extend(rhel.remove(secret).map(|_| format!("spec.template.operatingSystem.rhel.{secret}: {why}")));
        }
    }
    Ok((without_nulls(pool), notes))
}

/// Says where the same template gives other machines than it does with Kubermatic.
fn differences(template: &Value) -> Vec<String> {
    let newly_used = [
        "cloud/anexia/disks",
        "cloud/azure/assignAvailabilitySet",
        "cloud/gcp/assignPublicIP",
        "cloud/vmwareclouddirector/network",
        "cloud/vmwareclouddirector/vapp",
        "cloud/vsphere/tags",
        "operatingSystem/flatcar/provisioningUtility",
    ];
    let given = newly_used.into_iter().filter(|path| template.pointer(&format!("/{path}")).is_some());
    let note = |path: &str| {
        format!("spec.template.{}: it takes effect here, and may have had none in Kubermatic", path.replace('/', "."))
    };
    let aws = &template["cloud"]["aws"];
    let encryption = (aws.is_object() && aws["ebsVolumeEncrypted"].is_null()).then(|| {
        "spec.template.cloud.aws.ebsVolumeEncrypted: volumes are encrypted here, unless you set it to false".into()
    });
    given.map(note).chain(encryption).collect()
}

/// Kubermatic writes an unset field as its type's zero, which here could mean something or be refused.
fn drop_zero_values(spec: &mut Value) {
    let is_unset = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty) || *value == json!({});
    for part in ["/template/cloud", "/template/operatingSystem"] {
        let all = spec.pointer_mut(part).and_then(Value::as_object_mut).into_iter().flat_map(|all| all.values_mut());
        all.filter_map(Value::as_object_mut).for_each(|fields| fields.retain(|_, value| !is_unset(value)));
    }
    if let Some(fields) = spec.as_object_mut().filter(|fields| fields.get("maxReplicas") == Some(&0.into())) {
        fields.retain(|name, _| !["minReplicas", "maxReplicas"].contains(&name.as_str()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    fn notes(template: &str) -> String {
        let schema =
            json!(NodeDeployment::crd().spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"].take();
        let input =
            yaml(&format!("{{spec: {{replicas: 1, template: {{operatingSystem: {{ubuntu: {{}}}}, {template}}}}}}}"));
        convert(input, Some("c"), None, &schema).unwrap().1.join("\n")
    }

    #[test]
    fn what_differs_from_kubermatic_is_named() {
        let usual = notes("cloud: {aws: {instanceType: a}}");
        assert!(usual.contains("volumes are encrypted here") && usual.contains("replaces the machines"), "{usual}");
        let chosen = notes("cloud: {aws: {instanceType: a, ebsVolumeEncrypted: false}}, versions: {kubelet: 1.34.3}");
        assert!(!chosen.contains("encrypted here") && !chosen.contains("replaces the machines"), "{chosen}");
        assert!(
            notes("cloud: {azure: {size: a, assignAvailabilitySet: false}}")
                .contains("assignAvailabilitySet: it takes")
        );
    }
}
