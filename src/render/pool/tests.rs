use json_patch::merge;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{cloud::Plan, *};
use crate::testing::{seeded, yaml};

fn pool(changes: &Value) -> NodeDeployment {
    let mut spec = yaml("{clusterName: c, template: {cloud: {hetzner: {type: t}}, operatingSystem: {ubuntu: {}}}}");
    merge(&mut spec, changes);
    NodeDeployment::new("a", serde_json::from_value(spec).unwrap())
}

fn in_cloud(cloud: &str, node: &str, datacenter: &str) -> Value {
    yaml(&format!("{{template: {{cloud: {{hetzner: null, {cloud}: {node}}}}}, datacenter: {{{cloud}: {datacenter}}}}}"))
}

fn convert(pool: &NodeDeployment) -> Result<Value, Problem> {
    let cluster = ClusterInfo { version: Version::parse("1.34.3").unwrap(), families: vec![6, 4] };
    Plan::new(pool)?.machine_deployment(&cluster, None, 2)
}

#[test]
fn the_rendered_machine_deployment_is_stable_because_a_change_would_replace_its_machines() {
    let mut pool = pool(&yaml(
        "{projectID: p, paused: true, minReplicas: 1, maxReplicas: 3, sshPublicKeys: [\"ssh-ed25519 AAAA\\r\\n\"],
          machineAnnotations: {forceRestart: now}, datacenter: {operatingSystemProfiles: {ubuntu: osp, rhel: other}},
          template: {labels: {tier: batch}, taints: [{key: k, effect: NoSchedule}]}}",
    ));
    pool.metadata.annotations =
        Some(yaml("{note: x, argocd.argoproj.io/tracking-id: x, meta.helm.sh/release-name: x}"));
    let expected: Value = yaml(
        "apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  {name: a, namespace: kube-system, finalizers: [foregroundDeletion], annotations: {note: x, k8c.io/operating-system-profile: osp,
    cluster.k8s.io/cluster-api-autoscaler-node-group-min-size: '1', cluster.k8s.io/cluster-api-autoscaler-node-group-max-size: '3'}}
spec:
  replicas: 2
  paused: true
  selector: {matchLabels: {machine: md-c-ca978112ca}}
  template:
    metadata: {labels: {machine: md-c-ca978112ca}, annotations: {forceRestart: now}}
    spec:
      metadata: {labels: {tier: batch, system/cluster: c, system/project: p}}
      taints: [{key: k, effect: NoSchedule}]
      versions: {kubelet: 1.34.3}
      providerSpec:
        value: {sshPublicKeys: [ssh-ed25519 AAAA], cloudProvider: hetzner, cloudProviderSpec: {serverType: t},
          operatingSystem: ubuntu, operatingSystemSpec: {distUpgradeOnBoot: false}, network: {ipFamily: IPv6+IPv4}}",
    );
    assert_eq!(convert(&pool).unwrap(), expected);
    let plan = Plan::new(&pool).unwrap();
    assert_eq!([None, Some(2), Some(9)].map(|present| plan.replicas(present)), [1, 2, 3]);
}

#[test]
fn every_operating_system_has_its_settings_and_no_password() {
    let upgrade = "{distUpgradeOnBoot: true}";
    let flatcar =
        |utility| format!("{{disableAutoUpdate: true, disableLocksmithD: true, provisioningUtility: {utility}}}");
    let user = "distUpgradeOnBoot: false, rhelSubscriptionManagerUser: u";
    let rhel = format!("{{{user}, rhelSubscriptionManagerPassword: secret, rhsmOfflineToken: secret}}");
    let plain = ["amzn2", "rockylinux", "ubuntu"].map(|system| (system, upgrade, upgrade.into(), 0));
    for (system, given, expected, ignored) in plain.into_iter().chain([
        ("flatcar", "{disableAutoUpdate: true}", flatcar("ignition"), 0),
        ("flatcar", "{disableAutoUpdate: true, provisioningUtility: cloud-init}", flatcar("cloud-init"), 0),
        ("rhel", &rhel, format!("{{{user}}}"), 2),
    ]) {
        let mut pool = pool(&yaml("datacenter: {operatingSystemProfiles: {flatcar: own}}"));
        pool.spec.template.operating_system = Some(yaml(&format!("{system}: {given}")));
        let config = &convert(&pool).unwrap()["spec"]["template"]["spec"]["providerSpec"]["value"];
        assert_eq!((&config["operatingSystem"], &config["operatingSystemSpec"]), (&system.into(), &yaml(&expected)));
        assert_eq!(validate(&pool).unwrap().len(), ignored);
    }
}

#[test]
fn the_profile_follows_the_operating_system() {
    let anexia = in_cloud("anexia", "{vlanID: v, templateID: t, cpus: 1, memory: 1, diskSize: 1}", "{locationID: l}");
    for (mut changes, system, profile) in [
        (json!({}), "rockylinux", "osp-rockylinux"),
        (json!({}), "flatcar", "osp-flatcar"),
        (anexia, "flatcar", "osp-flatcar-cloud-init"),
    ] {
        changes["template"]["operatingSystem"] = json!({"ubuntu": null, system: {}});
        assert_eq!(
            convert(&pool(&changes)).unwrap()["metadata"]["annotations"]["k8c.io/operating-system-profile"],
            profile
        );
    }
}

#[test]
fn rhel_registers_with_the_password_in_the_credentials() {
    let pool = pool(&yaml("template: {operatingSystem: {ubuntu: null, rhel: {rhelSubscriptionManagerUser: u}}}"));
    let mut plan = Plan::new(&pool).unwrap();
    plan.add_rhel_password(None);
    assert!(plan.ignored[0].contains("can't register without the key"), "{:?}", plan.ignored);
    plan.add_rhel_password(Some(&[("rhelSubscriptionManagerPassword".into(), "word\n".into())].into()));
    let cluster = ClusterInfo { version: Version::parse("1.34.3").unwrap(), families: vec![4] };
    let config =
        &plan.machine_deployment(&cluster, None, 1).unwrap()["spec"]["template"]["spec"]["providerSpec"]["value"];
    assert_eq!(config["operatingSystemSpec"]["rhelSubscriptionManagerPassword"], "word");
}

#[test]
fn an_invalid_spec_is_refused_with_the_field_name() {
    let anexia = "{vlanID: v, templateID: t, cpus: 1, memory: 1, diskSize: 1, disks: [{size: 1}]}";
    let kubevirt = "{cpus: '1', memory: 1G, primaryDiskOSImage: i, primaryDiskSize: s, primaryDiskStorageClassName: c}";
    for (changes, start) in [
        (yaml("template: {cloud: {gcp: {}}}"), "spec.template.cloud: "),
        (yaml("template: {operatingSystem: null}"), "spec.template.operatingSystem: "),
        (yaml("template: {operatingSystem: {ubuntu: null, sles: {}}}"), "spec.template.operatingSystem.sles: "),
        (yaml("template: {versions: {kubelet: '1.34'}}"), "spec.template.versions.kubelet: "),
        (yaml("template: {versions: {kubelet: 1.30.9}}"), "spec.template.versions.kubelet: v1.30.9 doesn't fit"),
        (yaml("template: {versions: {kubelet: 1.35.0}}"), "spec.template.versions.kubelet: v1.35.0 doesn't fit"),
        (yaml("template: {labels: {'a b': c}}"), "spec.template.labels: "),
        (yaml("dynamicConfig: true"), "spec.dynamicConfig: "),
        (yaml("minReplicas: 1"), "spec.minReplicas: "),
        (in_cloud("aws", "{instanceType: i}", "{}"), "spec.datacenter.aws.region: is required"),
        (in_cloud("anexia", anexia, "{locationID: l}"), "spec.template.cloud.anexia.diskSize: "),
        (in_cloud("packet", "{instanceType: i}", "{}"), "spec.template.cloud.packet: Equinix Metal closed"),
        (yaml("template: {operatingSystem: {ubuntu: null, centos: {}}}"), "spec.template.operatingSystem.centos: "),
        (yaml("datacenter: {hetzner: {datacenter: d, location: l}}"), "spec.datacenter.hetzner: "),
        (
            yaml("template: {operatingSystem: {ubuntu: null, flatcar: {provisioningUtility: cloud-init}}}"),
            "spec.datacenter.operatingSystemProfiles.flatcar: is required",
        ),
        (in_cloud("gcp", "{}", "{region: r}"), "spec.template.cloud.gcp.zone: "),
        (in_cloud("kubevirt", kubevirt, "{}"), "spec.template.cloud.kubevirt.primaryDiskOSImage: "),
    ] {
        let message = convert(&pool(&changes)).unwrap_err().message;
        assert!(message.starts_with(start), "{message}");
    }
    assert!(convert(&pool(&yaml("template: {versions: {kubelet: v1.31.0}}"))).is_ok());
}

#[test]
fn ignored_fields_are_reported() {
    let mut changes = in_cloud("aws", "{instanceType: i, spotInstanceMaxPrice: '1'}", "{region: r}");
    merge(&mut changes, &yaml("{datacenter: {gcp: {}}, template: {sshUserName: root}}"));
    let ignored = validate(&pool(&changes)).unwrap();
    let fields: Vec<_> = ignored.iter().map(|each| each.split(':').next().unwrap()).collect();
    assert_eq!(
        fields,
        ["spec.template.sshUserName", "spec.datacenter.gcp", "spec.template.cloud.aws.spotInstanceMaxPrice"]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn user_input_is_never_evaluated_as_a_template(text in r#"(\$\(cluster\)|\$first|\$refuse|[$()a/~"\n]){1,6}"#) {
        let node = json!({"instanceType": text, "tags": {&text: text}});
        let changes = json!({"template": {"cloud": {"hetzner": null, "aws": node}}, "datacenter": {"aws": {"region": text}}});
        let converted = convert(&pool(&changes)).unwrap();
        let spec = &converted["spec"]["template"]["spec"]["providerSpec"]["value"]["cloudProviderSpec"];
        prop_assert!(spec["instanceType"] == text && spec["tags"][&text] == text && spec["availabilityZone"] == text.clone() + "a");
    }
}
