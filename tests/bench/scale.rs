//! Measures many ControlPlanes in a host cluster with no kubelet, and compares the operator with a plain client. Each
//! run gets a new cluster, and saves its results in a directory for later runs.

use std::{
    collections::HashSet,
    fmt::Debug,
    fs,
    future::ready,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{PersistentVolumeClaim, Pod},
};
use kube::{
    Api, Resource, ResourceExt,
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

use crate::{
    Results,
    harness::{CLIENT, Operator, RUNTIME, Team, until},
    median,
};

/// Matches the number of concurrent reconciles that the operator runs per kind.
const CONCURRENCY: usize = 8;
const PER_NAMESPACE: usize = 10;
/// The operator's default.
const POLLS_PER_SECOND: f64 = 1.5;
const QUIET: Duration = Duration::from_secs(40);
const IDLE: Duration = Duration::from_secs(60);
const WRITTEN_KINDS: [&str; 11] = [
    "ControlPlane",
    "Service",
    "Secret",
    "ConfigMap",
    "Etcd",
    "Kubeconfig",
    "StatefulSet",
    "KubeAPIServer",
    "KubeControllerManager",
    "KubeScheduler",
    "Deployment",
];

fn team(tenant: usize) -> Team {
    Team { namespace: format!("fleet-{:03}", tenant / PER_NAMESPACE) }
}

fn name(tenant: usize) -> String {
    format!("tenant{tenant:04}")
}

/// Leaves the response unparsed, so that the client uses little CPU.
async fn send(method: &str, path: &str, content_type: &str, body: String) -> Result<String, kube::Error> {
    let request = http::Request::builder().method(method).uri(path).header("Content-Type", content_type);
    CLIENT.request_text(request.body(body.into_bytes()).unwrap()).await
}

/// Patches this status onto each new object of a kind.
fn patch_new_objects<K: Resource<DynamicType = ()> + Clone + Debug + Send + Sync + 'static>(
    selection: watcher::Config,
    status: Value,
) {
    let api = Api::<PartialObjectMeta<K>>::all(CLIENT.clone());
    let (objects, mut seen) = (watcher(api, selection).default_backoff().applied_objects(), HashSet::new());
    let new = objects.filter_map(move |object| ready(object.ok().filter(|object| seen.insert(object.uid()))));
    RUNTIME.spawn(new.for_each_concurrent(CONCURRENCY, move |object| {
        let path = format!("{}/{}/status", K::url_path(&(), object.namespace().as_deref()), object.name_any());
        let body = json!({"status": status}).to_string();
        async move { drop(send("PATCH", &path, "application/merge-patch+json", body).await.unwrap()) }
    }));
}

/// Marks each new volume claim as bound, and each pod as ready. No pod has an IP address, so the tenants end up as
/// Unreachable.
fn prepare_host(count: usize) {
    (0..count).step_by(PER_NAMESPACE).for_each(|tenant| drop(Team::new(&team(tenant).namespace)));
    let default = json!({"name": "default", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}});
    let class = json!({"metadata": default, "provisioner": "bench.test"}).to_string();
    RUNTIME.block_on(send("POST", "/apis/storage.k8s.io/v1/storageclasses", "application/json", class)).unwrap();
    let running = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    patch_new_objects::<Pod>(watcher::Config::default().fields("status.phase=Pending"), running);
    let bound = json!({"phase": "Bound", "capacity": {"storage": "1Ti"}});
    patch_new_objects::<PersistentVolumeClaim>(Default::default(), bound);
}

/// Sleeps while the tasks that simulate the kubelet keep running.
fn pause(duration: Duration) {
    RUNTIME.block_on(async { tokio::time::sleep(duration).await });
}

/// Creates the ControlPlanes, and returns the seconds until each has its three Deployments, which are created last.
fn create_all(count: usize) -> f64 {
    let started = Instant::now();
    let creating = stream::iter(0..count).for_each_concurrent(CONCURRENCY, async |tenant| {
        let (version, metadata) = ("matryoshka.onmetal.de/v1alpha1", json!({"name": name(tenant)}));
        let body =
            json!({"apiVersion": version, "kind": "ControlPlane", "metadata": metadata, "spec": {"version": "1.34.3"}});
        send("POST", &team(tenant).path("ControlPlane"), "application/json", body.to_string()).await.unwrap();
    });
    let watching = async {
        let all = watcher(Api::<PartialObjectMeta<Deployment>>::all(CLIENT.clone()), Default::default());
        let (mut events, mut seen) = (Box::pin(all.default_backoff().applied_objects()), HashSet::new());
        while seen.len() < 3 * count {
            seen.extend(events.try_next().await.ok().flatten().map(|deployment| deployment.name_any()));
        }
    };
    RUNTIME.block_on(async { futures::join!(creating, watching) });
    started.elapsed().as_secs_f64()
}

fn await_idle(operator: &Operator) {
    let mut writes = u64::MAX;
    while std::mem::replace(&mut writes, operator.metric("writes_total")) != writes {
        pause(QUIET);
    }
}

fn still_starting(count: usize) -> usize {
    let lists = (0..count).step_by(PER_NAMESPACE).map(|tenant| team(tenant).get("ControlPlane"));
    let tenants = lists.flat_map(|list| list["items"].as_array().unwrap().clone());
    tenants.filter(|each| !each["status"].to_string().contains("Unreachable")).count()
}

/// Returns the first tenant's objects, without the fields that the API server filled in.
fn objects() -> Vec<Value> {
    let of_kind = |kind: &'static str| {
        let list = team(0).get(kind);
        let items = list["items"].as_array().unwrap().clone().into_iter();
        items.filter(|each| each["metadata"]["name"].as_str().unwrap().starts_with(&name(0))).map(move |mut object| {
            let fields = &object["metadata"];
            object["metadata"] =
                json!({"name": fields["name"], "labels": fields["labels"], "annotations": fields["annotations"]});
            (object["apiVersion"], object["kind"]) = (list["apiVersion"].clone(), kind.into());
            if kind == "Service" && object["spec"]["clusterIP"] != "None" {
                object["spec"].as_object_mut().unwrap().retain(|field, _| !field.starts_with("clusterIP"));
            }
            object
        })
    };
    WRITTEN_KINDS.into_iter().flat_map(of_kind).collect()
}

/// Returns the milliseconds from patching a ControlPlane until its Deployment has the change.
fn change(tenant: usize) -> f64 {
    let (team, started) = (team(tenant), Instant::now());
    team.patch(&format!("ControlPlane/{}", name(tenant)), "spec: {scheduler: {extraArgs: [--v=7]}}");
    team.until(&format!("Deployment/{}-scheduler", name(tenant)), |found| found["spec"].to_string().contains("--v=7"));
    started.elapsed().as_secs_f64() * 1000.0
}

pub fn measure_operator(results: &mut Results, count: usize, directory: &Path) {
    println!("{count} ControlPlanes, with no kubelet");
    let operator_team = Team::new("bench");
    Operator::install(&operator_team, false);
    let mut operator = Operator::run(&operator_team, &[]).ready();
    prepare_host(count);
    let seconds = create_all(count);
    results.report("Until all their objects exist", seconds, "s", None);
    results.report("The operator's CPU time for that", operator.cpu_seconds(), "s", None);
    fs::write(directory.join(count.to_string()), seconds.to_string()).unwrap();
    if let Ok(tenth) = fs::read_to_string(directory.join((count / 10).to_string())) {
        results.report("Compared with a tenth as many", seconds / tenth.parse::<f64>().unwrap(), "times", Some(12.0));
    }

    await_idle(&operator);
    results.report("Tenants whose status still says starting", still_starting(count) as f64, "", Some(0.0));
    fs::write(directory.join("objects"), json!(objects()).to_string()).unwrap();
    results.report("Writes per tenant", operator.metric("writes_total") as f64 / count as f64, "", None);
    let writes = operator.write_count();
    sleep(IDLE);
    results.report("Writes in 60 s while idle", (operator.write_count() - writes) as f64, "", Some(0.0));
    let limit = if count <= 100 { 48.0 } else { 160.0 };
    results.report("Memory while idle", operator.resident_mebibytes(), "MiB", Some(limit));

    let started = Instant::now();
    operator.restart();
    results.report("A restart, until it has reconciled every resource", started.elapsed().as_secs_f64(), "s", None);
    sleep(QUIET);
    results.report(
        "Writes in that restart and the 40 s after it",
        (operator.write_count() - writes) as f64,
        "",
        Some(0.0),
    );
    results.report("Memory after that restart", operator.resident_mebibytes(), "MiB", Some(limit));

    operator.respawn();
    operator.await_line("ready");
    until(|| operator.metric("queued_passes"), |queued| *queued > 0);
    let is_resyncing = || operator.metric("queued_passes{kind=\"ControlPlane\"}") > 0;
    let times: Vec<f64> = (count - 5..count).take_while(|_| is_resyncing()).map(change).collect();
    assert!(!times.is_empty(), "the resync was over before the first change");
    let (what, slowest) =
        (format!("{} changes during a resync", times.len()), times.iter().copied().fold(0.0, f64::max));
    results.report(&format!("{what}, the median"), median(times), "ms", None);
    results.report(&format!("{what}, the slowest"), slowest, "ms", Some(1000.0));
    await_idle(&operator);
    measure_health_checks(results, &operator, limit);
}

/// Measures the cost of periodic health checks. A large fleet has none in its first idle minutes, because their
/// interval grows with the fleet, so this waits for a minute at the full rate.
fn measure_health_checks(results: &mut Results, operator: &Operator, memory_limit: f64) {
    let read = || [operator.metric("passes_total") as f64, operator.cpu_seconds()];
    loop {
        let before = read();
        sleep(IDLE);
        let after = read();
        let [reconciles, cpu] = [0, 1].map(|index| (after[index] - before[index]) / IDLE.as_secs_f64());
        if reconciles >= 0.9 * POLLS_PER_SECOND {
            results.report("Reconciles per second while idle", reconciles, "", None);
            results.report("CPU while idle", cpu * 100.0, "%", Some(1.0));
            return results.report(
                "Memory during health checks",
                operator.resident_mebibytes(),
                "MiB",
                Some(memory_limit),
            );
        }
    }
}

/// The baseline: creates each object once, and writes the status of each custom resource once.
pub fn measure_baseline(results: &mut Results, count: usize, directory: &Path) {
    let objects: Vec<Value> = serde_json::from_slice(&fs::read(directory.join("objects")).unwrap()).unwrap();
    let texts: Vec<_> =
        objects.iter().map(|each| (each, each.to_string(), json!({"status": each["status"]}).to_string())).collect();
    prepare_host(count);
    let started = Instant::now();
    RUNTIME.block_on(stream::iter(0..count).for_each_concurrent(CONCURRENCY, async |tenant| {
        let for_tenant =
            |text: &str| text.replace(&name(0), &name(tenant)).replace(&team(0).namespace, &team(tenant).namespace);
        for (object, body, status) in &texts {
            let path = team(tenant).path(object["kind"].as_str().unwrap());
            send("POST", &path, "application/json", for_tenant(body)).await.unwrap();
            if path.contains("matryoshka") {
                let path = format!("{path}/{}/status", for_tenant(object["metadata"]["name"].as_str().unwrap()));
                send("PATCH", &path, "application/merge-patch+json", for_tenant(status)).await.unwrap();
            }
        }
    }));
    let (seconds, operator_seconds) =
        (started.elapsed().as_secs_f64(), fs::read_to_string(directory.join(count.to_string())).unwrap());
    results.report(&format!("A plain client, for the same {} objects each", objects.len()), seconds, "s", None);
    results.report(
        "The operator compared with that",
        operator_seconds.parse::<f64>().unwrap() / seconds,
        "times",
        Some(1.5),
    );
}
