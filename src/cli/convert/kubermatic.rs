//! Converts a node deployment from the JSON of Kubermatic's API to a NodeDeployment resource.

use anyhow::{Context, anyhow, bail, ensure};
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
    let schema = schema::of_spec::<NodeDeployment>();
    let mut node_deployments: Vec<Value> = Vec::new();
    for (file, values) in files {
        let inputs = values.into_iter().flat_map(|value| value.as_array().cloned().unwrap_or(vec![value]));
        for (index, input) in inputs.enumerate() {
            let location = format!("{file}: node deployment {}", index + 1);
            let (pool, warnings) = convert(input, cluster, namespace, &schema).context(location.clone())?;
            let name = &pool["metadata"]["name"];
            ensure!(
                node_deployments.iter().all(|other| other["metadata"]["name"] != *name),
                "{location}: name: {name} appears twice in the input"
            );
            warnings.iter().for_each(|warning| terminal::tell(format!("warning: {file}: {name}: {warning}")));
            node_deployments.push(pool);
        }
    }
    ensure!(!node_deployments.is_empty(), "the input contains no node deployment and no TenantControlPlane");
    Ok(node_deployments)
}

/// Returns the NodeDeployment, and warnings about what the user must still do.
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
        "kind: this kind can't be converted. Give a Kamaji TenantControlPlane, or a node deployment from Kubermatic's \
         REST API, which has no kind"
    );
    fields.retain(|name, _| !OUTPUT_ONLY.contains(&name.as_str()));
    let text = json!({"type": "string"});
    let outer = json!({"name": text, "annotations": {"type": "object", "additionalProperties": text}, "spec": {"type": "object"}});
    schema::check(&mut input, &json!({"properties": outer, "required": ["spec"]}), "")?;

    let mut spec = input["spec"].take();
    let label = |key: &str| spec["template"]["labels"][key].as_str().map(String::from);
    let Some(cluster) = cluster.map(String::from).or(label("system/cluster")) else {
        bail!("has no system/cluster label; give --cluster-name");
    };
    spec["projectID"] = label("system/project").into();
    spec["clusterName"] = cluster.as_str().into();
    drop_zero_values(&mut spec);
    schema::check(&mut spec, schema, "spec")?;
    ensure!(
        spec["template"]["cloud"].as_object().is_some_and(|providers| providers.len() == 1),
        "spec.template.cloud: give exactly one provider"
    );
    let name = input["name"].as_str().filter(|name| !name.is_empty()).map_or(format!("{cluster}-worker"), String::from);
    names::check_object_name("name", &name)?;

    let metadata = json!({"name": name, "namespace": namespace, "annotations": input["annotations"]});
    let mut pool = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "NodeDeployment", "metadata": metadata, "spec": spec});
    let resource: NodeDeployment = serde_path_to_error::deserialize(&pool).map_err(|error| anyhow!("{error}"))?;
    let mut warnings = match Plan::new(&resource) {
        Ok(plan) => plan.ignored,
        // The input never has a datacenter, because Kubermatic stores it elsewhere, so its absence is only a warning.
        Err(problem) if problem.message.contains("spec.datacenter") => vec![problem.message],
        Err(problem) => return Err(problem.into()),
    };
    warnings.push(
        "add spec.datacenter, spec.credentialsSecret and spec.sshPublicKeys, which Kubermatic keeps elsewhere".into(),
    );
    let pinned =
        resource.spec.template.versions.and_then(|versions| versions.kubelet).filter(|version| !version.is_empty());
    const FIELD: &str = "spec.template.versions.kubelet";
    warnings.push(match pinned {
        Some(version) => format!("{FIELD}: is pinned to {version}; remove it to follow the control plane's version"),
        None => format!(
            "{FIELD}: is unset, so each control plane upgrade replaces the machines; set it to upgrade them separately"
        ),
    });
    warnings.extend(differences(&pool["spec"]["template"]));
    if let Some(rhel) = pool.pointer_mut("/spec/template/operatingSystem/rhel").and_then(Value::as_object_mut) {
        for secret in ["rhelSubscriptionManagerPassword", "rhsmOfflineToken"] {
            warnings.retain(|warning| !warning.contains(secret));
            let why =
                "is left out, because it is a secret. The password belongs in the Secret of spec.credentialsSecret";
            warnings.extend(rhel.remove(secret).map(|_| format!("spec.template.operatingSystem.rhel.{secret}: {why}")));
        }
    }
    Ok((without_nulls(pool), warnings))
}

/// Returns warnings for the fields that produce different machines here than in Kubermatic.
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
    let paths_in_use = newly_used.into_iter().filter(|path| template.pointer(&format!("/{path}")).is_some());
    let warning = |path: &str| {
        format!("spec.template.{}: takes effect in matryoshka; Kubermatic may have ignored it", path.replace('/', "."))
    };
    let aws = &template["cloud"]["aws"];
    let encryption = (aws.is_object() && aws["ebsVolumeEncrypted"].is_null()).then(|| {
        "spec.template.cloud.aws.ebsVolumeEncrypted: is unset, so matryoshka encrypts the EBS volumes; \
         set it to false for unencrypted volumes"
            .into()
    });
    paths_in_use.map(warning).chain(encryption).collect()
}

/// Kubermatic writes unset fields as zero values, which here could have a meaning or be rejected.
fn drop_zero_values(spec: &mut Value) {
    let is_unset = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty) || *value == json!({});
    for part in ["/template/cloud", "/template/operatingSystem"] {
        let choices =
            spec.pointer_mut(part).and_then(Value::as_object_mut).into_iter().flat_map(|map| map.values_mut());
        choices.filter_map(Value::as_object_mut).for_each(|fields| fields.retain(|_, value| !is_unset(value)));
    }
    // A maximum of 0 means that autoscaling is off.
    if let Some(fields) = spec.as_object_mut().filter(|fields| fields.get("maxReplicas") == Some(&0.into())) {
        fields.retain(|name, _| !["minReplicas", "maxReplicas"].contains(&name.as_str()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    fn warnings(template: &str) -> String {
        let schema = schema::of_spec::<NodeDeployment>();
        let input =
            yaml(&format!("{{spec: {{replicas: 1, template: {{operatingSystem: {{ubuntu: {{}}}}, {template}}}}}}}"));
        convert(input, Some("c"), None, &schema).unwrap().1.join("\n")
    }

    #[test]
    fn differences_from_kubermatic_are_reported() {
        let usual = warnings("cloud: {aws: {instanceType: a}}");
        assert!(usual.contains("encrypts the EBS volumes") && usual.contains("replaces the machines"), "{usual}");
        let chosen =
            warnings("cloud: {aws: {instanceType: a, ebsVolumeEncrypted: false}}, versions: {kubelet: 1.34.3}");
        assert!(!chosen.contains("encrypts the EBS") && !chosen.contains("replaces the machines"), "{chosen}");
        assert!(
            warnings("cloud: {azure: {size: a, assignAvailabilitySet: false}}")
                .contains("assignAvailabilitySet: takes effect")
        );
    }
}
