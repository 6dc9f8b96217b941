//! Tests the examples for machines, and other projects' manifests. Manifests that name machines get only a dry run, so
//! that the operator connects to none.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::{
    harness::{Team, assert_contains, request},
    setup,
};

/// Returns the directory of another project's files. `tests/api.sh` runs the tests with `upstream` in their names if
/// `MATRYOSHKA_UPSTREAM` is set.
pub fn upstream(project: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MATRYOSHKA_UPSTREAM").expect("MATRYOSHKA_UPSTREAM is set")).join(project)
}

pub fn documents(project: &str) -> Vec<(PathBuf, Value)> {
    let files = fs::read_dir(upstream(project)).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        let all: Vec<Value> = serde_saphyr::from_multiple(&fs::read_to_string(&path).unwrap()).unwrap();
        all.into_iter().map(move |document| (path.clone(), document))
    };
    let all: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|ending| ending == "yaml")).flat_map(read).collect();
    assert!(all.len() >= 2);
    all
}

#[test]
fn our_examples_are_accepted() {
    let said = Team::new("examples").kubectl("create --dry-run=server -o name -f examples/hosts -f examples/pools");
    assert_eq!(said.lines().count(), 11, "{said}");
}

#[test]
#[ignore = "needs MATRYOSHKA_UPSTREAM"]
fn every_upstream_cluster_and_machine_that_fits_its_own_schema_is_accepted() {
    let team = Team::new("samples");
    for (path, mut document) in documents("kok-operator").into_iter().filter(|(_, each)| each["kind"] != "Namespace") {
        document["metadata"]["namespace"] = team.namespace.as_str().into();
        let url = team.path(&format!("{}?dryRun=All&fieldValidation=Strict", document["kind"].as_str().unwrap()));
        match request("POST", &url, "application/json", &document) {
            Ok(stored) => {
                assert_eq!(stored["spec"].as_object().unwrap().len(), document["spec"].as_object().unwrap().len())
            }
            // Three samples are older than their project's schema.
            Err(refusal) => {
                assert!(document["kind"] == "Cluster" && document["spec"]["type"].is_string(), "{path:?}: {refusal}")
            }
        }
    }
}

#[test]
#[ignore = "needs MATRYOSHKA_UPSTREAM"]
fn every_upstream_etcdadm_spec_renders() {
    let (team, _operator) = setup("etcdadm-samples");
    for (path, document) in documents("eks-anywhere") {
        let (name, spec) = (path.file_stem().unwrap().to_str().unwrap(), &document["spec"]["etcdadmConfigSpec"]);
        let metadata = json!({"labels": {"cluster.x-k8s.io/cluster-name": name}});
        team.create(&format!("EtcdadmConfig/{name}"), &format!("metadata: {metadata}, spec: {spec}"));
        team.await_reason(&format!("EtcdadmConfig/{name}"), "Ready");
        let data = team.file(name, "value");
        if spec["format"] == "bottlerocket" {
            let settings = &toml::from_str::<Value>(&data).unwrap()["settings"];
            assert_eq!(settings["kubernetes"]["pod-infra-container-image"], spec["bottlerocketConfig"]["pauseImage"]);
        } else {
            let commands = &serde_saphyr::from_str::<Value>(&data).unwrap()["runcmd"];
            assert_eq!(commands[0], spec["preEtcdadmCommands"][0]);
            assert_contains(&commands.to_string(), spec["cloudInitConfig"]["etcdReleaseURL"].as_str().unwrap());
        }
    }
}
