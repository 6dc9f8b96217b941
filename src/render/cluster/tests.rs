use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::devops::ClusterState,
    testing::{seeded, yaml},
};

const BAREMETAL: &str = "clusterType: baremetal, machines: [{ip: 192.0.2.1}, {ip: 192.0.2.2}, {ip: 192.0.2.3}]";

fn cluster(fields: &str) -> Cluster {
    let mut object: Value =
        yaml("{metadata: {name: c, namespace: team}, spec: {clusterType: hosted, version: v1.34.3}}");
    json_patch::merge(&mut object["spec"], &yaml(&format!("{{{fields}}}")));
    serde_json::from_value(object).unwrap()
}

fn state(fields: &str) -> ClusterState {
    let mut state = ClusterState::default();
    Plan::new(&cluster(fields)).unwrap().network.report(&mut state);
    state
}

fn control_plane(fields: &str) -> Result<Value, Problem> {
    Plan::new(&cluster(fields))?.control_plane(&Default::default()).map(|(mut object, _)| object["spec"].take())
}

fn master(fields: &str, version: &str) -> ControlPlaneHost {
    let files = || [("tls.crt".into(), vec![1]), ("tls.key".into(), vec![2])].into();
    let secrets = ["ca", "proxy", "sa", "etcd", "admin"].map(|suffix| (suffix, files())).into();
    Plan::new(&cluster(fields)).unwrap().control_plane_host(&Version::parse(version).unwrap(), &secrets, false).unwrap()
}

#[test]
fn the_network_is_derived_as_documented() {
    for (fields, services, mask, dns) in [
        ("", "10.244.255.0/24", 24, "10.244.255.10"),
        ("properties: {maxClusterServiceNum: 1024, maxNodePodNum: 32}", "10.244.252.0/22", 27, "10.244.252.10"),
        (
            "clusterCIDR: 10.97.0.0/16, serviceCIDR: 10.96.0.0/16, properties: {maxNodePodNum: 64}",
            "10.96.0.0/16",
            26,
            "10.96.0.10",
        ),
        ("clusterCIDR: 'fd00:1::/56'", "fd00:1:0:ff:ffff:ffff:ffff:ff00/120", 64, "fd00:1:0:ff:ffff:ffff:ffff:ff0a"),
    ] {
        let state = state(fields);
        assert_eq!(
            (state.service_cidr.unwrap().as_str(), state.node_cidr_mask_size.unwrap(), state.dns_ip.unwrap().as_str()),
            (services, mask, dns)
        );
        control_plane(fields).unwrap();
    }
    let dual = state("serviceCIDR: 10.96.0.0/16, features: {ipv6DualStack: true}");
    assert_eq!(dual.secondary_cluster_cidr.unwrap(), "fd00:245::/56");
    assert!(dual.secondary_service_cidr.unwrap().ends_with("/120"));
    assert_eq!((dual.node_cidr_mask_size_ipv4, dual.node_cidr_mask_size_ipv6), (Some(24), Some(64)));
}

#[test]
fn bad_input_names_its_field() {
    for (fields, start) in [
        ("clusterType: null", "spec.clusterType: "),
        ("version: v1.19.6", "spec.version: v1.19.6 is too old"),
        ("clusterCIDR: 10.0.0.0", "spec.clusterCIDR: must be a range"),
        ("clusterCIDR: '10.0.0.0/16,10.1.0.0/16'", "spec.clusterCIDR: must be a range"),
        ("clusterCIDR: 10.0.0.0/25, serviceCIDR: 10.1.0.0/16", "spec.clusterCIDR: 10.0.0.0/25 must be from /8 to /24"),
        ("clusterCIDR: 10.0.0.0/24", "spec.clusterCIDR: 10.0.0.0/24 has no room"),
        ("serviceCIDR: 10.244.1.0/24", "spec.serviceCIDR: 10.244.1.0/24 overlaps"),
        ("serviceCIDR: 10.1.0.0/29", "spec.serviceCIDR: 10.1.0.0/29 must be from"),
        (
            "serviceCIDR: 10.1.0.0/16, properties: {maxClusterServiceNum: 64}",
            "spec.properties.maxClusterServiceNum: set either",
        ),
        ("properties: {maxClusterServiceNum: 100}", "spec.properties.maxClusterServiceNum: must be a power"),
        ("properties: {maxNodePodNum: 110}", "spec.properties.maxNodePodNum: "),
        ("publicAlternativeNames: ['a b']", "spec.publicAlternativeNames[0]: "),
        ("apiServerExtraArgs: {'v=1': ''}", "spec.apiServerExtraArgs: "),
        ("controlPlane: {version: 1.33.0}", "spec.controlPlane.version: "),
        ("controlPlane: {replicas: many}", "spec.controlPlane.replicas: "),
        ("controlPlane: {expose: {type: Ingress}}", "spec.controlPlane.expose.host: "),
        ("clusterType: baremetal", "spec.machines: is required"),
        ("clusterType: baremetal, machines: [{ip: 192.0.2.1}, {ip: 192.0.2.1}]", "spec.machines[1].ip: "),
        (&format!("{BAREMETAL}, kubeadm: {{Other: {{}}}}"), "spec.kubeadm.Other: "),
        (&format!("{BAREMETAL}, etcd: {{local: {{dataDir: etcd}}}}"), "spec.etcd.local.dataDir: "),
    ] {
        let message = control_plane(fields).unwrap_err().message;
        assert!(message.starts_with(start), "{fields}: {message}");
    }
}

#[test]
fn immutable_fields_cannot_change_once_the_cluster_has_data() {
    let first = cluster(BAREMETAL);
    let plan = Plan::new(&first).unwrap();
    for (change, refused) in [
        ("version: 1.35.0, publicAlternativeNames: [a.test], features: {ha: {kube: {vip: 192.0.2.9}}}", None),
        ("dnsDomain: other", Some("spec.dnsDomain")),
        ("clusterCIDR: 10.1.0.0/16", Some("spec.clusterCIDR")),
        ("etcd: {external: {endpoints: [a]}}", Some("spec.etcd")),
        ("features: {ha: {thirdParty: {vip: 192.0.2.9, vport: 1}}}", Some("spec.features.ha.thirdParty")),
    ] {
        let mut later = cluster(&format!("{BAREMETAL}, {change}"));
        later.annotations_mut().insert(RECORD_ANNOTATION.into(), json!(plan.record_with(&plan.version)).to_string());
        assert_eq!(Plan::new(&later).err().as_ref().and_then(|problem| problem.message.split(':').next()), refused);
    }
}

#[test]
fn a_hosted_cluster_is_exposed_according_to_its_addresses() {
    for (fields, expose) in [
        ("", "{type: ClusterIP, extraSANs: []}"),
        ("features: {publicLB: true}", "{type: LoadBalancer, extraSANs: []}"),
        (
            "publicAlternativeNames: [a.test], features: {internalLB: true, ha: {thirdParty: {vip: 192.0.2.1, vport: 30443}}}",
            "{type: NodePort, host: a.test, port: 30443, nodePort: 30443, advertiseAddress: 192.0.2.1, extraSANs: [a.test, 192.0.2.1]}",
        ),
        (
            "features: {ha: {kube: {vip: 192.0.2.1}}}",
            "{type: NodePort, host: 192.0.2.1, port: 6443, advertiseAddress: 192.0.2.1, extraSANs: [192.0.2.1]}",
        ),
        (
            "publicAlternativeNames: [a.test], controlPlane: {expose: {type: Ingress}}",
            "{type: Ingress, host: a.test, extraSANs: [a.test]}",
        ),
    ] {
        assert_eq!(control_plane(fields).unwrap()["expose"], yaml::<Value>(expose));
    }
    let spec = control_plane("features: {ipvs: true}, schedulerExtraArgs: {--v: '2'}, properties: {maxNodePodNum: 16}")
        .unwrap();
    assert_eq!(
        (&spec["addons"]["kubeProxy"]["mode"], &spec["scheduler"]["extraArgs"]),
        (&json!("ipvs"), &json!(["--v=2"]))
    );
    assert_eq!(spec["controllerManager"]["extraArgs"], json!(["--node-cidr-mask-size-ipv4=28"]));
}

#[test]
fn a_hosted_clusters_flags_merge_with_those_of_its_control_plane() {
    let spec = control_plane(
        "apiServerExtraArgs: {feature-gates: A=true, audit-log-path: /var/log/kubernetes/a},
         controllerManagerExtraArgs: {node-cidr-mask-size: '25'},
         controlPlane: {apiServer: {extraArgs: [--feature-gates=B=true], overlay: {spec: {additionalVolumes: [{name: v}]}}}}",
    )
    .unwrap();
    let expected = json!(["--audit-log-path=/var/log/kubernetes/a", "--feature-gates=B=true,A=true"]);
    assert_eq!(spec["apiServer"]["extraArgs"], expected);
    assert_eq!(spec["controllerManager"]["extraArgs"], json!(["--node-cidr-mask-size=25"]));
}

#[test]
fn kubeadms_default_lists_are_merged_with_a_clusters_flags() {
    let fields = format!(
        "{BAREMETAL}, controllerManagerExtraArgs: {{controllers: '*,-ttl'}}, apiServerExtraArgs: {{v: '2', service-account-key-file: /a}},
         kubeadm: {{ClusterConfiguration: {{apiServer: {{extraArgs: [{{name: enable-admission-plugins, value: A}}]}}}}}}"
    );
    let document = &master(&fields, "1.34.3").documents[0];
    let flags = |part: &str| {
        let all = document[part]["extraArgs"].as_array().unwrap().iter();
        all.map(|each| format!("{}={}", each["name"], each["value"]).replace('"', "")).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(flags("controllerManager"), "controllers=*,-ttl,bootstrapsigner,tokencleaner node-cidr-mask-size=24");
    assert_eq!(
        flags("apiServer"),
        "service-account-key-file=/a service-account-key-file=/etc/kubernetes/pki/sa.pub v=2 enable-admission-plugins=A,NodeRestriction"
    );
}

#[test]
fn ignored_fields_are_reported() {
    let resource =
        cluster("criType: docker, features: {gpuType: Physical, hooks: {cniInstall: dke-cni}}, machines: [{ip: a}]");
    let ignored = Plan::new(&resource).unwrap().ignored;
    let fields: Vec<_> = ignored.iter().filter_map(|text| text.split(':').next()).collect();
    assert_eq!(fields, ["spec.criType", "spec.features.gpuType", "spec.features.hooks.cniInstall", "spec.machines"]);
}

#[test]
fn control_plane_hosts_restart_for_their_settings_but_not_for_a_version_or_another_host() {
    let default = master(BAREMETAL, "1.33.4");
    assert_eq!(master("clusterType: baremetal, machines: [{ip: 192.0.2.1}]", "1.34.3").revision, default.revision);
    let changed = master(
        &format!(
            "{BAREMETAL}, apiServerExtraArgs: {{a: '$(B)'}}, features: {{ipvs: true, ha: {{kube: {{vip: 192.0.2.9}}}}}}"
        ),
        "1.33.4",
    );
    assert!(changed.revision != default.revision && changed.etcd_revision == default.etcd_revision);
    assert_eq!(changed.documents[0]["apiServer"]["extraArgs"], yaml::<Value>("[{name: a, value: '$$(B)'}]"));
    assert_eq!(changed.documents[2]["ipvs"]["excludeCIDRs"], json!(["192.0.2.9/32"]));
}

#[test]
fn each_host_finds_the_api_by_its_own_address_first() {
    let resource = cluster(BAREMETAL);
    let lines = Plan::new(&resource).unwrap().host_names("192.0.2.2".parse().ok());
    assert_eq!(
        lines,
        ["192.0.2.2", "192.0.2.1", "192.0.2.3"].map(|address| format!("{address} api.matryoshka.internal"))
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_network_that_is_accepted_is_valid_for_a_control_plane(start: u32, length in 0..=32, services in 4..17, pods in 3..10) {
        let range = format!("{}/{length}", std::net::Ipv4Addr::from(start));
        let fields = format!("clusterCIDR: {range}, properties: {{maxClusterServiceNum: {}, maxNodePodNum: {}}}", 1 << services, 1 << pods);
        let resource = cluster(&fields);
        if let Ok(plan) = Plan::new(&resource) {
            let (pods, services) = (plan.network.pods[0], plan.network.services[0]);
            prop_assert!(pods.contains(&services) && pods != services && pods.broadcast() == services.broadcast());
            prop_assert_eq!(plan.control_plane(&Default::default()).err(), None);
        }
    }
}

fn with_etcd_tag(version: &str, tag: &str) -> Cluster {
    cluster(&format!(
        "{BAREMETAL}, version: {version}, kubeadm: {{ClusterConfiguration: {{etcd: {{local: {{imageTag: '{tag}'}}}}}}}}"
    ))
}

/// Parses space-separated image tags. A `!` marks a member that isn't ready.
fn members(tags: &str) -> Vec<EtcdMember> {
    let member =
        |tag: &str| EtcdMember::new(&format!("m.test:5000/etcd:{}", tag.trim_matches('!')), !tag.contains('!'));
    tags.split(' ').map(|tag| member(tag).unwrap()).collect()
}

#[test]
fn etcd_gets_the_patch_that_its_next_minor_needs_before_the_hosts_are_upgraded() {
    let patch = |tag: &str| Err((Reason::Upgrading, Some(tag.to_string())));
    for (version, tag, running, expected) in [
        ("1.33.4", "", "3.5.16-0 3.5.16-0 3.5.16-0", Ok(())),
        ("1.34.3", "", "3.5.24-0 3.5.24-0 3.5.24-0", patch("3.5.26-0")),
        ("1.34.3", "", "3.5.26-0 3.5.26-0 3.5.24-0", patch("3.5.26-0")),
        ("1.34.3", "", "3.5.26-0 3.5.26-0", Err((Reason::Upgrading, None))),
        ("1.34.3", "", "3.5.26-0 3.5.26-0 3.5.26-0!", Err((Reason::Upgrading, None))),
        ("1.34.3", "", "3.5.26-0 3.5.26-0 3.5.26-0", Ok(())),
        ("1.36.8", "", "3.6.6-0 3.6.6-0 3.6.6-0", Ok(())),
        ("1.37.3", "", "3.6.8-0 3.6.8-0 3.6.8-0", patch("3.6.11-0")),
        ("1.37.3", "", "3.5.26-0 3.5.26-0 3.5.26-0", Err((Reason::UpgradeHeld, None))),
        ("1.34.3", "3.5.16-0", "3.5.16-0 3.5.16-0 3.5.16-0", Ok(())),
        ("1.34.3", "3.5.26-0", "3.5.24-0 3.5.24-0 3.5.24-0", Err((Reason::Upgrading, None))),
    ] {
        let outcome = Plan::new(&with_etcd_tag(version, tag)).unwrap().check_etcd_for_upgrade(&members(running));
        assert_eq!(outcome.map_err(|hold| (hold.problem.reason, hold.patch)), expected, "{version} {tag} {running}");
    }
}

#[test]
fn etcd_cannot_change_its_minor_from_an_old_patch_version() {
    let check = |version: &str, tag, running| {
        let cluster = with_etcd_tag(version, tag);
        Plan::new(&cluster).unwrap().check_etcd_for_host(&Version::parse(version).unwrap(), &members(running))
    };
    for (version, tag, running, advice) in [
        ("1.33.4", "3.6.5-0", "3.5.26-0 3.5.24-0", "3.5.26-0"),
        ("1.34.3", "", "3.5.16-0", "3.5.26-0"),
        ("1.36.8", "3.7.0-0", "3.6.8-0", "3.6.11-0"),
        ("1.33.4", "", "3.6.17-0", "3.6.17-0"),
    ] {
        let message = check(version, tag, running).unwrap_err().message;
        assert!(message.contains(&format!("tag to {advice},")), "{message}");
    }
    for (tag, running) in [("", "3.5.26-0"), ("", "3.5.16-0 3.6.5-0"), ("3.5.26-0", "3.5.16-0"), ("own", "3.5.16-0")] {
        assert_eq!(check("1.34.3", tag, running), Ok(()), "{tag} {running}");
    }
    assert_eq!(check("1.99.0", "", "3.99.0-0"), Ok(()));
}
