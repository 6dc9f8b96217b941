//! Tests of the commands that need an API server but no running pod.

use crate::{
    harness::{Team, assert_contains, shell, yaml},
    setup,
};

#[test]
fn a_control_plane_that_cannot_start_says_why_in_every_command() {
    let (team, _operator) = setup("commands");
    assert_contains(&team.matryoshka("create a --wait=false --etcd-replicas 3").unwrap(), "a was created");
    assert_contains(
        &team.matryoshka("create a").unwrap_err(),
        "error: controlplanes.matryoshka.onmetal.de \"a\" already exists\n",
    );
    team.await_reason("ControlPlane/a", "StorageUnavailable");
    team.await_reason("Kubeconfig/a", "Ready");

    assert_contains(&team.matryoshka("list").unwrap(), "\na      False   StorageUnavailable   <none>");
    assert_contains(&team.matryoshka("list -A").unwrap(), "\ncommands ");
    assert_eq!(yaml(&team.matryoshka("list -o json").unwrap())["items"][0]["spec"]["etcd"]["managed"]["replicas"], 3);
    let status = team.matryoshka("status a").unwrap_err();
    assert_contains(&status, "├─ ✗ etcd ");
    assert_contains(&status, "─ ✓ a-apiserver ");
    let document = yaml(&team.matryoshka("status a -o json").unwrap_err());
    assert_eq!(document["parts"][0]["state"], "bad");
    assert_eq!([&document["faults"][0]["type"], &document["faults"][0]["reason"]], ["Ready", "StorageUnavailable"]);
    assert!(document["conditions"].as_array().unwrap().iter().any(|condition| condition["type"] == "EtcdReady"));
    assert_contains(&team.matryoshka("doctor").unwrap_err(), "→ mark a StorageClass as the default");
    let labels = "metadata: {labels: {app.kubernetes.io/name: matryoshka-gateway}}";
    team.create("Service/gateway", &format!("{labels}, spec: {{type: LoadBalancer, ports: [{{port: 443}}]}}"));
    assert_contains(&team.matryoshka("doctor").unwrap_err(), "Service commands/gateway has no address");
    assert_contains(&team.matryoshka("doctor a").unwrap_err(), "no default StorageClass");
    assert_contains(
        &team.matryoshka("connect a -- true").unwrap_err(),
        "no API server is ready; for the reason, run: matryoshka status a -n commands",
    );
    assert_contains(&team.matryoshka("etcdctl a -- version").unwrap_err(), "no member of a-etcd is running");
    assert_contains(&team.matryoshka("status b").unwrap_err(), "has no control plane \"b\"");

    assert_contains(&team.matryoshka("backup a").unwrap_err(), "a has no data to back up, because it hasn't started");
    let program = env!("CARGO_BIN_EXE_matryoshka");
    let ghost = shell(&format!("! {program} undelete a -n commands-ghost --timeout 1s 2>&1"));
    assert_contains(&ghost, "stays until you run: kubectl delete namespace commands-ghost");
    assert_contains(&team.matryoshka("undelete a").unwrap_err(), "erase it and all its data");

    let deleted = team.matryoshka("delete a").unwrap();
    assert_contains(&deleted, "These are kept");
    assert_contains(&deleted, "It has no good Backup");
    assert_contains(&team.matryoshka("undelete a").unwrap_err(), "Its deletion has kept all its data and keys");
    assert_contains(&team.matryoshka("status a").unwrap_err(), "the data of a deleted control plane is kept");
    assert_contains(&team.matryoshka("delete a --purge").unwrap_err(), "--yes");
    assert_contains(&team.matryoshka("delete a --purge --yes").unwrap(), "secret/a-sa");
    assert_eq!(team.kubectl("get secrets,configmaps,pvc -o name"), "");
    assert_contains(&team.matryoshka("delete a --purge --yes").unwrap_err(), "has no control plane");
}

#[test]
fn create_stops_waiting_when_the_control_plane_is_stalled() {
    let (team, _operator) = setup("commands-stalled");
    team.create("Service/a", "spec: {ports: [{port: 80}]}");
    assert_contains(&team.matryoshka("create a").unwrap_err(), "can't start: Service \"a\" belongs to something else");
    assert_contains(&team.matryoshka("create b --timeout 1s").unwrap_err(), "b isn't ready yet");
}

#[test]
fn an_exec_plugin_added_to_the_kubeconfig_secret_is_dropped() {
    let (team, mut operator) = setup("commands-edited");
    team.create("ControlPlane/a", "spec: {version: 1.34.3}");
    team.await_reason("ControlPlane/a", "StorageUnavailable");
    team.await_reason("Kubeconfig/a", "Ready");
    operator.kill();
    let mut file = yaml(&team.file("a-kubeconfig", "kubeconfig"));
    let published = file.clone();
    file["users"][0]["user"]["exec"] = yaml("{command: theirs}");
    team.patch("Secret/a-kubeconfig", &format!("stringData: {{kubeconfig: {:?}}}", file.to_string()));
    let printed = yaml(&team.matryoshka("kubeconfig a").unwrap());
    for field in ["clusters", "users", "contexts", "current-context"] {
        assert_eq!(printed[field], published[field]);
    }
}

#[test]
fn kubectl_finds_the_plugin_and_colour_follows_the_environment() {
    let team = Team::new("commands-plugin");
    team.create("ControlPlane/a", "spec: {version: 1.34.3}");
    let directory = std::path::Path::new(env!("CARGO_BIN_EXE_kubectl-matryoshka")).parent().unwrap().display();
    let status = |variables| {
        shell(&format!("PATH={directory}:$PATH {variables} kubectl matryoshka status a -n {}", team.namespace))
    };
    assert_contains(&status(""), "… a   no operator has seen the latest spec");
    assert_contains(&status("CLICOLOR_FORCE=1"), "\u{1b}[36m…");
    assert_eq!(status("CLICOLOR_FORCE=1 NO_COLOR=1"), status(""));
}
