//! Tests importing from Kamaji. The e2e scenario `import` covers importing a running kubeadm cluster.

use std::fs;

use serde_json::{Value, json};

use crate::{
    harness::{Team, assert_contains, condition, host_file, shell, until},
    setup,
};

const HOSTED: &str = "ControlPlane/shop-hosted";

/// Creates Kamaji's Secrets with kubeadm, as Kamaji does.
fn make_secrets(team: &Team) {
    shell(&format!(
        "cd $(mktemp -d -p $HOST_DIRECTORY)
         printf 'apiVersion: kubeadm.k8s.io/v1beta4\\nkind: %s\\n%s\\n---\\n' InitConfiguration 'localAPIEndpoint: {{advertiseAddress: 192.0.2.7}}' \\
           ClusterConfiguration \"certificatesDir: $PWD\"$'\\nkubernetesVersion: '$(kubeadm version -o short) >kubeadm.yaml
         kubeadm init phase certs all --config kubeadm.yaml
         secret() {{ kubectl --namespace {} create secret generic shop-\"$@\"; }}
         secret ca --from-file=ca.{{crt,key}}
         secret front-proxy-ca-certificate --from-file=front-proxy-ca.{{crt,key}}
         secret sa-certificate --from-file=sa.{{pub,key}}
         secret datastore-certificate --from-file={{ca.crt=etcd/ca.crt,server.crt=apiserver-etcd-client.crt,server.key=apiserver-etcd-client.key}}
         secret keys --from-literal \"current={{resources: [{{resources: [secrets], providers: [{{aescbc: {{keys: [{{name: old, secret: $(openssl rand -base64 32)}}]}}}}]}}]}}\"",
        team.namespace
    ));
}

#[test]
fn a_tenant_of_kamaji_is_converted_and_its_keys_become_the_roots() {
    let (team, mut operator) = setup("kamaji");
    make_secrets(&team);
    team.create("Service/shop", "spec: {selector: {kamaji.clastix.io/name: shop}, ports: [{port: 6443}]}");
    let (tenant, secrets) = (fs::read_to_string("tests/api/kamaji.yaml").unwrap(), team.kubectl("get secrets -o yaml"));
    let [input, output] = ["kamaji-input.yaml", "kamaji-output.yaml"].map(host_file);
    let convert = |text: String| {
        fs::write(&input, text).unwrap();
        shell(&format!("{} convert -f {input} 2>&1 >{output} || true", env!("CARGO_BIN_EXE_matryoshka")))
    };
    for (old, new, cause) in [
        ("driver: etcd", "driver: MySQL", "is MySQL, and only etcd can be imported"),
        ("secretName: shop-ca", "secretName: other", "the input has no Secret \"other\""),
        ("controlPlaneEndpoint", "other", "status.controlPlaneEndpoint: "),
        ("v1.34.3", "v1.29.0", "as a ControlPlane, spec.version: must be 1.30 or later"),
    ] {
        assert_contains(&convert(format!("{}---\n{secrets}", tenant.replace(old, new))), cause);
    }
    let warnings = convert(format!("\u{feff}{tenant}---\n{secrets}").replace('\n', "\r\n"));
    let left = warnings.lines().filter_map(|line| line.strip_suffix(": not carried over")?.rsplit(' ').next());
    assert_eq!(
        left.collect::<Vec<_>>().join(" "),
        "spec.addons.konnectivity.agent.extraArgs spec.controlPlane.deployment.probes \
         spec.controlPlane.deployment.registrySettings.tagSuffix spec.writePermissions.blockDeletion",
        "{warnings}"
    );
    ["erases the data", "--etcd-prefix=/stale is left out"].iter().for_each(|words| assert_contains(&warnings, words));

    team.kubectl(&format!("create -f {output}"));
    let pod = team.until("Deployment/shop-hosted", Value::is_object)["spec"]["template"]["spec"].take();
    for flag in [
        "--etcd-servers=https://etcd-0.stores.svc:2379,https://etcd-1.stores.svc:2379",
        "--etcd-prefix=/kamaji_shop",
        "--etcd-compaction-interval=0",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--advertise-address=192.0.2.7",
        "--encryption-provider-config=/srv/kubernetes/encryption/encryption.yaml",
        "--event-ttl=2h",
        "--anonymous-auth=true",
    ] {
        assert_contains(&pod["containers"][0]["command"].to_string(), flag);
    }
    assert_eq!(
        (&pod["nodeSelector"], &pod["containers"][0]["resources"]),
        (&json!({"pool": "planes"}), &json!({"requests": {"memory": "1Gi"}}))
    );
    assert_contains(&pod["containers"][0]["volumeMounts"].to_string(), "/etc/keys");
    let spec = team.get(HOSTED)["spec"].take();
    assert_eq!(spec["addons"], json!({"kubeProxy": {"enabled": false}}));
    assert_eq!(spec["scheduler"]["overlay"]["spec"]["additionalVolumes"], json!([{"name": "scratch", "emptyDir": {}}]));
    operator.restart();
    for (imported, original) in [
        (("ca", "tls.crt"), ("ca", "ca.crt")),
        (("proxy", "tls.crt"), ("front-proxy-ca-certificate", "front-proxy-ca.crt")),
        (("sa", "tls.crt"), ("sa-certificate", "sa.pub")),
    ] {
        assert_eq!(
            team.file(&format!("shop-hosted-{}", imported.0), imported.1),
            team.file(&format!("shop-{}", original.0), original.1)
        );
    }
    assert_contains(&team.file("shop-hosted-encryption", "encryption.yaml"), "name: old");
    let (authority, leaf) = (team.file("shop-ca", "ca.crt"), team.file("shop-hosted-apiserver", "tls.crt"));
    let service = team.get("Service/shop")["spec"].take();
    for name in
        ["hostname shop.example", "hostname shop.kamaji.svc", "ip 192.0.2.7", &format!("ip {}", service["clusterIP"])]
    {
        shell(&format!("openssl verify -verify_{name} -CAfile <(echo '{authority}') <(echo '{leaf}')"));
    }
    assert_eq!(
        service["selector"],
        json!({"kamaji.clastix.io/name": "shop"}),
        "the Service must be adopted only after the API server responds"
    );
}

#[test]
fn missing_or_mismatched_keys_block_the_import() {
    let (team, _operator) = setup("bad-import");
    make_secrets(&team);
    let own = "version: 1.34.3, import: {secret: {name: shop-ca}}, expose: {adoptService: absent}";
    team.create(HOSTED, &format!("spec: {{{own}}}"));
    assert_contains(&team.await_reason(HOSTED, "InvalidSpec"), "spec.etcd.external: is required with import");
    let network = "network: {serviceCIDRs: [10.96.0.0/16], podCIDRs: [10.244.0.0/16]}";
    team.patch(HOSTED, &format!("spec: {{etcd: {{external: {{servers: ['https://etcd.test']}}}}, {network}}}"));
    assert_contains(&team.await_reason(HOSTED, "KeyMissing"), "has no key \"sa.key\"");
    let (key, other) = (team.file("shop-ca", "ca.key"), team.file("shop-sa-certificate", "sa.key"));
    team.patch("Secret/shop-ca", &format!("stringData: {}", json!({"sa.key": other, "ca.key": other})));
    assert_contains(&team.await_reason(HOSTED, "InvalidSecret"), "spec.import.secret: ca.crt of Secret \"shop-ca\"");
    assert!(team.get("Secret/shop-hosted-ca").is_null());
    team.patch("Secret/shop-ca", &format!("stringData: {}", json!({"ca.key": key})));
    let found = until(|| team.get(HOSTED), |found| condition(found, "EndpointReady").is_object());
    assert_contains(
        condition(&found, "EndpointReady")["message"].as_str().unwrap(),
        "Service \"absent\" doesn't exist",
    );
    assert_eq!(condition(&found, "Encrypted")["reason"], "NotEncrypted");
}
