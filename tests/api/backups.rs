//! The test cluster has no node, so jobs run here as processes, and controller tests end where a pod would start.

use std::fs;

use serde_json::{Value, json};

use crate::{
    harness::{assert_contains, condition, host_file, shell, until},
    setup,
};

#[test]
#[ignore = "needs an etcd with etcdutl"]
fn etcdutl_restores_a_backup_of_format_1_and_an_interrupted_seed_job_resumes() {
    let (programs, mounts) = (std::env::var("ETCD_PROGRAMS").unwrap(), host_file("job"));
    shell(&format!(
        "mkdir -p {mounts}/{{key,member/data,scratch,store/team/demo}}; echo old >{mounts}/member/data/file
         cp -r tests/api/format-1 {mounts}/store/team/demo/1; cp tests/api/format-1/key {mounts}/key"
    ));
    let run = |task: Value, has_backup: bool| {
        let location = has_backup.then(|| json!({"store": {}, "keySecret": {}, "path": "team/demo/1"}));
        let (job, binary) = (json!({"task": task, "location": location}), env!("CARGO_BIN_EXE_matryoshka"));
        shell(&format!(
            "{binary} helper job --mounts {mounts} --programs {programs} --last-words {mounts}/words '{job}' || true"
        ));
        serde_json::from_slice::<Value>(&fs::read(format!("{mounts}/words")).unwrap()).unwrap()
    };
    let seed = |token, is_clone, has_backup| {
        run(
            json!({"seed": {"token": token, "member": "m", "peerUrl": "http://127.0.0.1:7380", "isClone": is_clone}}),
            has_backup,
        )
    };
    let keys = || {
        shell(&format!(
            "{programs}/etcd --data-dir {mounts}/member/data --listen-peer-urls http://127.0.0.1:7380 \
               --{{listen,advertise}}-client-urls=http://127.0.0.1:7379 2>/dev/null &
             {programs}/etcdctl --endpoints 127.0.0.1:7379 --command-timeout 60s get --prefix / --print-value-only | xargs
             kill $!; wait"
        ))
    };
    assert_eq!(run("inspect".into(), false), json!({"Ok": null}));
    let snapshot = format!("{mounts}/store/team/demo/1/snapshot.zst.age");
    shell(&format!("echo >>{snapshot}"));
    assert_contains(&seed("a", false, true)["Err"].to_string(), "cut short or altered");
    assert_eq!(shell(&format!("cd {mounts}/member; find . -type f")), "./data/file\n");

    shell(&format!("truncate --size -1 {snapshot}"));
    assert_eq!(seed("a", false, true), json!({"Ok": null}));
    // Simulate a job that was interrupted between its two renames, and a store that has gone since.
    shell(&format!("mv {mounts}/member/{{data,staged}}; rm -r {mounts}/store/team"));
    assert_eq!([seed("a", false, true), seed("a", false, true)], [json!({"Ok": null}), json!({"Ok": null})]);
    assert_eq!(fs::read_to_string(format!("{mounts}/member/previous/file")).unwrap(), "old\n");
    assert_eq!(keys(), "node kept token\n");
    assert!(run("inspect".into(), false)["Ok"].as_i64() > Some(1_000_000_000));
    assert_eq!(seed("b", true, false), json!({"Ok": null}));
    assert_eq!(keys(), "kept\n");
}

#[test]
fn a_backup_reports_what_it_waits_for_and_its_pod_mounts_only_the_secrets_it_needs() {
    let (team, mut operator) = setup("backups");
    team.create("Backup/b", "spec: {controlPlane: a}");
    assert_contains(&team.await_reason("Backup/b", "ClusterNotReady"), "there is no ControlPlane \"a\"");
    let s3 = "store: {s3: {bucket: bucket, credentialsSecret: {name: s3}}}";
    let refusal = team.try_create("ControlPlane/a", &format!("spec: {{version: 1.34.3, backup: {{{s3}}}}}"));
    assert_contains(&refusal.unwrap_err(), "spec.backup.keySecret");
    team.create("ControlPlane/a", "spec: {version: 1.34.3, backup: {schedule: hourly}}");
    assert_contains(&team.await_reason("ControlPlane/a", "InvalidSpec"), "spec.backup.schedule");
    team.patch(
        "ControlPlane/a",
        &format!("spec: {{backup: {{enabled: false, schedule: null, keySecret: {{name: age}}, {s3}}}}}"),
    );
    until(|| team.list("Pod?labelSelector=matryoshka.onmetal.de/app=kubeapiserver-a"), |pods| !pods.is_empty());
    team.start_pods();

    assert_contains(&team.await_reason("Backup/b", "SecretMissing"), "keySecret: Secret \"age\"");
    team.create("Secret/age", "stringData: {key: hunter2}");
    assert!(!team.await_reason("Backup/b", "InvalidSecret").contains("hunter2"));
    team.patch("Secret/age", &format!("stringData: {{key: {:?}}}", include_str!("format-1/key")));
    team.create("Secret/s3", "stringData: {AWS_ACCESS_KEY_ID: a}");
    assert_contains(&team.await_reason("Backup/b", "KeyMissing"), "AWS_SECRET_ACCESS_KEY");
    team.until("ControlPlane/a", |found| condition(found, "BackedUp")["reason"] == "BackupFailing");
    team.patch("Secret/s3", "stringData: {AWS_SECRET_ACCESS_KEY: b}");
    let pod =
        until(|| team.list("Pod?labelSelector=matryoshka.onmetal.de/app=backup-b"), |pods| pods.len() == 1).remove(0);
    let secrets =
        pod["spec"]["volumes"].as_array().unwrap().iter().filter_map(|volume| volume["secret"]["secretName"].as_str());
    assert_eq!(Vec::from_iter(secrets), ["age", "s3", "b-contents", "a-etcd-client", "a-etcd-client"]);
    assert_eq!(pod["spec"]["automountServiceAccountToken"], false);
    team.start_pods();
    team.until("Backup/b", |found| condition(found, "Ready")["message"].to_string().contains("is running"));
    let written = operator.metric("writes_total{kind=\"Pod\"");
    (0..3).for_each(|_| operator.reconcile(&team, "Backup/b"));
    assert_eq!(operator.metric("writes_total{kind=\"Pod\""), written);
    operator.restart();
    operator.reconcile(&team, "Backup/b");
    assert_eq!(operator.metric("writes_total{kind=\"Pod\"") + operator.metric("writes_total{kind=\"Secret\""), 0);

    team.patch("ControlPlane/a", "metadata: {annotations: {matryoshka.onmetal.de/restore: absent@1}}");
    let answer = team.until("ControlPlane/a", |found| found["status"]["lastRequest"]["token"] == "absent@1");
    assert_contains(&answer["status"]["lastRequest"].to_string(), "there is no Backup");
    let request_restore =
        |value| team.kubectl(&format!("annotate --overwrite controlplane a matryoshka.onmetal.de/restore={value}"));
    request_restore("absent@2");
    team.until("ControlPlane/a", |found| found["status"]["lastRequest"]["token"] == "absent@2");
    request_restore("absent@1");
    (0..2).for_each(|_| operator.reconcile(&team, "ControlPlane/a"));
    assert_eq!(team.get("ControlPlane/a")["status"]["lastRequest"]["token"], "absent@2");
}
