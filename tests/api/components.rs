use serde_json::{Value, json};

use crate::{
    KUBECONFIG_DATA,
    harness::{Operator, Team, assert_contains, condition, request, until},
    scheduler, setup,
};

const A: &str = "KubeScheduler/a";

fn running_scheduler(namespace: &str, more: &str) -> (Team, Operator) {
    let (team, operator) = setup(namespace);
    team.create("Secret/k", KUBECONFIG_DATA);
    team.create(A, &scheduler(more));
    team.roll_out(A);
    (team, operator)
}

fn container(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]
}

fn generation(team: &Team, name: &str) -> Value {
    team.get(&format!("Deployment/{name}"))["metadata"]["generation"].take()
}

#[test]
fn more_reconciles_and_a_restart_change_nothing() {
    let (team, mut operator) = setup("settled");
    team.create("Secret/sa", "stringData: {tls.key: x}");
    // The overlay holds values that the server defaults or rewrites.
    team.create(
        "KubeAPIServer/a",
        "spec: {version: 1.31.4, etcd: {servers: [e]}, authentication: {},
          serviceAccount: {issuer: i, keySecret: {name: sa}, signingKeySecret: {name: sa}},
          featureGates: {A: true, B: false, C: true, D: true}, runtimeConfig: {a/v1: true, b/v1: false, c/v1: true},
          extraArgs: [--v=4, --service-account-issuer=b, --service-account-issuer=a],
          overlay: {metadata: {annotations: {a: ''}, finalizers: []}, spec: {
            nodeSelector: {}, tolerations: [], hostNetwork: false, hostname: '', affinity: {}, priority: 0,
            additionalVolumes: [{name: v, emptyDir: {}}], additionalImagePullSecrets: [{name: pull}],
            apiServerContainer: {resources: {requests: {cpu: '0.5', memory: 1024Mi}, limits: {cpu: 1}},
              additionalPorts: [{containerPort: 80}], additionalEnv: [{name: EMPTY, value: ''}]}}}}",
    );
    let deployment = team.roll_out("KubeAPIServer/a");
    operator.assert_settled(&team, "KubeAPIServer/a");
    assert_eq!(team.get("Deployment/a"), deployment);
    assert_eq!(team.list("ReplicaSet").len(), 1);
    assert_eq!(deployment["metadata"]["managedFields"][0]["manager"], "matryoshka.onmetal.de/KubeAPIServer");
}

#[test]
fn the_status_mirrors_the_deployment() {
    let (team, _operator) = running_scheduler("mirror", "replicas: 2, removeArgs: [nothing]");
    let found = team.until(A, |found| condition(found, "Progressing")["reason"] == "NewReplicaSetAvailable");
    for count in ["replicas", "readyReplicas", "updatedReplicas", "availableReplicas"] {
        assert_eq!(found["status"][count], 2, "{count}");
    }
    assert_eq!(condition(&found, "Available")["status"], "True");
    assert_eq!(condition(&found, "DeploymentFailure")["reason"], "Applied");
    assert_contains(condition(&found, "FieldsIgnored")["message"].as_str().unwrap(), "spec.removeArgs");
    let table = team.kubectl("get matryoshka").split_whitespace().collect::<Vec<_>>().join(" ");
    assert_contains(
        &table,
        "NAME READY UP-TO-DATE AVAILABLE AGE VERSION STATUS kubescheduler.matryoshka.onmetal.de/a 2 2 2 ",
    );
}

#[test]
fn a_field_removed_from_the_spec_is_removed_from_the_deployment() {
    let (team, _operator) = running_scheduler("swap", "extraArgs: [--old=1], overlay: {spec: {nodeSelector: {a: b}}}");
    team.patch(A, "spec: {extraArgs: [--new=1], overlay: null}");
    let deployment = team.roll_out(A)["spec"].to_string();
    assert!(deployment.contains("--new=1") && !deployment.contains("--old") && !deployment.contains("nodeSelector"));
}

#[test]
fn other_writers_keep_what_the_spec_leaves_unset() {
    let (team, mut operator) = running_scheduler("writers", "");
    team.kubectl("set resources deployment/a --requests=cpu=7m");
    team.kubectl("rollout restart deployment/a");
    team.patch(A, "spec: {extraArgs: [--v=3]}");
    let deployment = team.roll_out(A);
    assert_eq!(container(&deployment)["resources"], json!({"requests": {"cpu": "7m"}}));
    assert!(deployment["spec"]["template"]["metadata"]["annotations"]["kubectl.kubernetes.io/restartedAt"].is_string());
    operator.assert_settled(&team, A);
}

#[test]
fn the_scale_subresource_serves_kubectl_and_autoscalers() {
    let (team, _operator) = running_scheduler("scale", "");
    team.kubectl("scale kubescheduler/a --replicas=0");
    assert_eq!(team.await_reason(A, "Ready"), "Scaled to zero");
    // A HorizontalPodAutoscaler scales in this way.
    let mut scale = team.get("KubeScheduler/a/scale");
    assert_eq!(scale["status"]["selector"], "matryoshka.onmetal.de/app=kubescheduler-a");
    scale["spec"]["replicas"] = 3.into();
    request("PUT", &team.path("KubeScheduler/a/scale"), "application/json", &scale).unwrap();
    assert_eq!(team.roll_out(A)["status"]["readyReplicas"], 3);
}

#[test]
fn drift_is_repaired() {
    let (team, _operator) = running_scheduler("drift", "");
    let wanted = team.get("Deployment/a")["spec"].take();
    for change in [
        "set image deployment/a kube-scheduler=other",
        "scale deployment/a --replicas=5",
        r#"patch deployment/a --type json -p '[{"op":"remove","path":"/spec/template/spec/containers/0/livenessProbe"}]'"#,
        "label deployment/a matryoshka.onmetal.de/app-",
        "delete deployment/a --wait=false",
    ] {
        team.kubectl(change);
        team.until("Deployment/a", |found| found["spec"] == wanted && found["metadata"]["labels"].is_object());
    }
}

#[test]
fn a_changed_source_restarts_each_consumer_once_and_nothing_else() {
    let (team, operator) = running_scheduler("sources", "");
    team.create("ConfigMap/map", "data: {a: one}");
    team.create(
        "KubeScheduler/b",
        &scheduler("overlay: {spec: {additionalVolumes: [{name: v, configMap: {name: map}}]}}"),
    );
    team.roll_out("KubeScheduler/b");
    let counts = || {
        ["a", "b"].map(|app| {
            team.list(&format!("ReplicaSet?labelSelector=matryoshka.onmetal.de/app=kubescheduler-{app}")).len()
        })
    };
    for (object, change, expected) in [
        ("ConfigMap/map", "data: {a: two}", [1, 2]),
        ("Secret/k", "metadata: {labels: {only: metadata}}", [1, 2]),
        ("Secret/k", "stringData: {kubeconfig: two}", [2, 3]),
    ] {
        team.patch(object, change);
        until(counts, |seen| *seen == expected);
        for component in [A, "KubeScheduler/b"] {
            operator.reconcile(&team, component);
            team.roll_out(component);
        }
        assert_eq!(counts(), expected);
    }
}

#[test]
fn a_missing_secret_or_key_is_a_condition_and_stops_nothing_that_runs() {
    let (team, _operator) = setup("missing");
    team.create(A, &scheduler(""));
    assert_contains(&team.await_reason(A, "SecretMissing"), "spec.componentConfig.kubeconfigSecret: Secret \"k\"");
    assert_eq!(condition(&team.get(A), "DeploymentFailure")["reason"], "BuildError");
    assert_eq!(condition(&team.get(A), "Available")["status"], "Unknown");
    team.create("Secret/k", "stringData: {config: x}");
    assert_contains(&team.await_reason(A, "KeyMissing"), "no key \"kubeconfig\"");
    team.patch("Secret/k", KUBECONFIG_DATA);
    let running = team.roll_out(A);
    team.delete("Secret/k");
    team.await_reason(A, "SecretMissing");
    assert_eq!(team.get("Deployment/a")["spec"], running["spec"]);
    assert_eq!(team.get(A)["status"]["readyReplicas"], 1);
}

#[test]
fn a_rejection_by_the_host_cluster_is_a_condition() {
    let (team, _operator) = running_scheduler("refused", "");
    team.patch(A, "spec: {overlay: {spec: {dnsPolicy: Nonsense}}}");
    assert_contains(&team.await_reason(A, "Rejected"), "dnsPolicy");
    assert_eq!(condition(&team.get(A), "DeploymentFailure")["reason"], "ApplyError");
    team.patch(A, "spec: {overlay: null, selector: {matchLabels: {a: b}}}");
    assert_contains(&team.await_reason(A, "Rejected"), "spec.selector can't change");
    team.patch(A, "spec: {selector: null, overlay: {spec: {hostPID: true}}}");
    assert_contains(&team.await_reason(A, "PodRejected"), "violates PodSecurity");

    team.create("ResourceQuota/q", "spec: {hard: {pods: '1'}}");
    team.until("ResourceQuota/q", |quota| quota["status"]["used"]["pods"] == "1");
    team.create("KubeScheduler/b", &scheduler(""));
    assert_contains(&team.await_reason("KubeScheduler/b", "QuotaExceeded"), "exceeded quota: q");
}

#[test]
fn names_with_a_digit_a_dot_or_many_letters_work() {
    let (team, _operator) = setup("names");
    let long = "a".repeat(253);
    team.create(&format!("Secret/{long}"), KUBECONFIG_DATA);
    for name in ["1st", "a.b", &long] {
        let component = format!("KubeScheduler/{name}");
        team.create(&component, &scheduler("").replace("name: k", &format!("name: {long}")));
        team.roll_out(&component);
    }
    assert_eq!(team.list("Pod").len(), 3);
}

#[test]
fn a_deployment_of_somebody_else_is_not_taken_over() {
    let (team, _operator) = running_scheduler("taken", "");
    team.kubectl("create deployment theirs --image=x --replicas=0");
    team.create("KubeScheduler/theirs", &scheduler(""));
    team.await_reason("KubeScheduler/theirs", "NotOwned");
    assert_eq!(generation(&team, "theirs"), 1);

    team.create(
        "KubeControllerManager/a",
        "spec: {version: 1.34.3, generic: {kubeconfigSecret: {name: k}}, shared: {}}",
    );
    assert_contains(&team.await_reason("KubeControllerManager/a", "NotOwned"), "belongs to KubeScheduler/a");
    team.delete("Deployment/theirs");
    team.roll_out("KubeScheduler/theirs");
}

#[test]
fn the_replica_set_of_an_earlier_deployment_is_deleted() {
    let (team, _operator) = running_scheduler("stale-replica-set", "");
    let current = team.names("ReplicaSet");
    let mut spec = team.list("ReplicaSet")[0]["spec"].take();
    spec["selector"]["matchLabels"]["pod-template-hash"] = "earlier".into();
    spec["template"]["metadata"]["labels"]["pod-template-hash"] = "earlier".into();
    // The garbage collector can't look up this API version, so it leaves the ReplicaSet, as when it has missed a deletion.
    let owner = "{apiVersion: apps/v0, kind: Deployment, name: a, uid: earlier, controller: true}";
    let labels = &spec["template"]["metadata"]["labels"];
    team.create(
        "ReplicaSet/earlier",
        &format!("metadata: {{labels: {labels}, ownerReferences: [{owner}]}}, spec: {spec}"),
    );
    team.await_gone("ReplicaSet/earlier");
    assert_eq!(team.names("ReplicaSet"), current);
}

#[test]
fn suspending_stops_changes_and_repair() {
    let (team, operator) = running_scheduler("suspend", "");
    team.patch(A, "spec: {suspend: true, replicas: 2}");
    team.await_reason(A, "Suspended");
    team.kubectl("set image deployment/a kube-scheduler=other");
    operator.reconcile(&team, A);
    assert_eq!(container(&team.get("Deployment/a"))["image"], "other");
    team.patch(A, "spec: {suspend: false}");
    assert_eq!(container(&team.roll_out(A))["image"], "registry.k8s.io/kube-scheduler:v1.34.3");
}

#[test]
fn deletion_removes_the_pods_and_an_orphan_is_adopted() {
    let (team, _operator) = running_scheduler("delete", "");
    let pods = team.names("Pod");
    team.kubectl("delete kubescheduler/a --cascade=orphan");
    let owner = team.create(A, &scheduler(""));
    assert_eq!(team.roll_out(A)["metadata"]["ownerReferences"][0]["uid"], owner["metadata"]["uid"]);
    assert_eq!(team.names("Pod"), pods);
    team.kubectl("delete kubescheduler/a --cascade=foreground --timeout=120s");
    assert!(team.list("Pod").is_empty() && team.list("Deployment").is_empty());
}

#[test]
fn a_mounted_scheduler_configuration_is_refused_until_it_names_a_kubeconfig() {
    let (team, _operator) = setup("mounted");
    team.create("Secret/k", KUBECONFIG_DATA);
    team.create("ConfigMap/profile", "data: {config.yaml: 'profiles: []'}");
    let mounted = "extraArgs: [--config=/etc/profile/config.yaml], overlay: {spec: {
        additionalVolumes: [{name: v, configMap: {name: profile}}],
        schedulerContainer: {additionalVolumeMounts: [{name: v, mountPath: /etc/profile}]}}}";
    team.create(A, &scheduler(mounted));
    let advice = "clientConnection: {kubeconfig: /srv/kubernetes/kubeconfig/kubeconfig}";
    assert_contains(&team.await_reason(A, "InvalidSpec"), advice);
    team.patch("ConfigMap/profile", &format!("data: {{config.yaml: '{advice}'}}"));
    team.roll_out(A);
}
