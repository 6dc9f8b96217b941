//! The pods that work on backups and on etcd's volumes. They have no token, and only the files that their task needs.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::{Value, json};

use crate::{
    api::{
        matryoshka::Etcd,
        names::{self, Limit},
        problem::Problem,
    },
    backup::{FETCH_PORT, Job, Mount, Task},
    render::{
        Settings, etcd, flags,
        inputs::{Inputs, Source, SourceKind},
        network_policies::SAVES_LABEL,
        pod, typed,
    },
    util::{encoding::without_nulls, hash::sha256},
};

pub const JOB_CONTAINER: &str = "work";
/// Far more than 8 GiB needs. It ends a pod that hangs where no other deadline reaches.
const DEADLINE_SECONDS: u32 = 4 * 3600;

/// Where etcd's own pods may run, and with which image and user.
pub struct JobTemplate {
    helper_image: String,
    like: PodSpec,
}

/// Keys of a Secret, and the names that their files get.
type Items = Vec<(String, &'static str)>;

/// A job, and the volumes that it is given.
pub struct JobRequirements {
    job: Job,
    secrets: Vec<(Mount, Source, Items)>,
    claims: Vec<(Mount, String)>,
    request: String,
}

impl JobRequirements {
    pub fn new(job: Job) -> Result<Self, Problem> {
        let mut needs = Self { job: job.clone(), secrets: Vec::new(), claims: Vec::new(), request: String::new() };
        let Some(location) = job.location else { return Ok(needs) };
        if !matches!(job.task, Task::Forget) {
            let (source, key) = location.key()?;
            needs.secrets.push((Mount::Key, source, vec![(key.into(), Mount::KEY_FILE)]));
        }
        needs.claims.extend(location.claim_name().map(|name| (Mount::Store, name.clone())));
        let Some(bucket) = &location.store.s3 else { return Ok(needs) };
        if let Some(authority) = &bucket.ca_secret {
            let source = Source::new(SourceKind::Secret, &authority.name, "store.s3.caSecret")?;
            let key = authority.key_or(Mount::AUTHORITY_FILE).into();
            needs.secrets.push((Mount::Authority, source, vec![(key, Mount::AUTHORITY_FILE)]));
        }
        needs.secret(Mount::Credentials, &bucket.credentials_secret.name, &Mount::CREDENTIAL_FILES)
    }

    pub fn secret(mut self, mount: Mount, name: &str, files: &[&'static str]) -> Result<Self, Problem> {
        let files = files.iter().map(|file| (file.to_string(), *file)).collect();
        self.secrets.push((mount, Source::new(SourceKind::Secret, name, field(mount))?, files));
        Ok(self)
    }

    pub fn member(mut self, claim: String) -> Self {
        self.claims.push((Mount::Member, claim));
        self
    }

    /// So that the answer to an earlier one doesn't count.
    pub fn for_request(self, token: &str) -> Self {
        Self { request: token.into(), ..self }
    }

    pub fn serves(&self) -> bool {
        matches!(self.job.task, Task::Fetch)
    }

    pub fn sources(&self) -> BTreeSet<Source> {
        self.secrets.iter().map(|(_, source, _)| source.clone()).collect()
    }
}

fn field(mount: Mount) -> &'static str {
    match mount {
        Mount::Key => "keySecret",
        Mount::Credentials => "store.s3.credentialsSecret",
        Mount::Authority => "store.s3.caSecret",
        _ => "the backup's pod",
    }
}

impl JobTemplate {
    pub fn new(etcd: &Etcd, settings: &Settings) -> Result<Self, Problem> {
        let plan = etcd::Plan::new(etcd, settings)?;
        let mut like = plan.members(1, plan.size)?.pod();
        // A scratch etcd needs what a member does.
        let resources = &mut like.containers[0].resources;
        *resources = etcd.spec.job_resources.clone().or(resources.take());
        Ok(Self { helper_image: settings.helper_for(&etcd.spec.provenance), like })
    }

    /// Its name holds a hash of its spec and of the store's Secrets, so a mended setting is tried at once.
    pub fn pod(
        &self,
        owner: &str,
        app: &str,
        needs: &JobRequirements,
        digests: &Inputs<[u8; 32]>,
    ) -> Result<Pod, Problem> {
        let (job, mut identity) = (without_nulls(json!(needs.job)).to_string(), Vec::new());
        let mut volumes: Vec<(String, Value)> = vec![(Mount::Scratch.name(), json!({"emptyDir": {}}))];
        for (mount, source, files) in &needs.secrets {
            for (key, _) in files {
                let digest = digests.file(source, key, field(*mount))?;
                identity.extend(digest.iter().filter(|_| ![Mount::Contents, Mount::EtcdClient].contains(mount)));
            }
            let items: Value = files.iter().map(|(key, path)| json!({"key": key, "path": path})).collect();
            volumes.push((mount.name(), json!({"secret": {"secretName": source.name(), "items": items}})));
        }
        for (mount, claim) in &needs.claims {
            volumes.push((mount.name(), json!({"persistentVolumeClaim": {"claimName": claim}})));
        }
        let (verb, needs_etcd) = match needs.job.task {
            Task::Save { .. } => ("save", true),
            Task::Inspect => ("inspect", true),
            Task::Seed(_) => ("seed", true),
            Task::Load(_) => ("load", true),
            Task::Fetch => ("fetch", false),
            Task::Check => ("check", false),
            Task::Forget => ("forget", false),
        };

        let (directory, member) = (names::mount_path("helper"), &self.like.containers[0]);
        volumes.extend(needs_etcd.then(|| ("helper".into(), json!({"emptyDir": {}}))));
        let container = |name: &str, image: Option<&String>, command: Value| {
            let mounts = volumes.iter().filter(|(volume, _)| name != "install" || volume == "helper");
            let mut container = json!(pod::restricted_container(name, &[]));
            (container["image"], container["command"]) = (json!(image), command);
            container["volumeMounts"] =
                mounts.map(|(it, _)| json!({"name": it, "mountPath": names::mount_path(it)})).collect();
            container["resources"] = json!(member.resources);
            container
        };
        let (own, ours) = ("/usr/local/bin/matryoshka", Some(&self.helper_image));
        let install = container("install", ours, json!([own, "helper", "install", format!("--directory={directory}")]));
        let (image, program) =
            if needs_etcd { (member.image.as_ref(), format!("{directory}/matryoshka")) } else { (ours, own.into()) };
        let mut main = container(JOB_CONTAINER, image, json!([program, "helper", "job", flags::escape(&job, &[])]));
        if needs.serves() {
            main["readinessProbe"] = json!({"tcpSocket": {"port": FETCH_PORT}, "periodSeconds": 1});
        }

        let named = |(name, volume): &(String, Value)| {
            let mut volume = volume.clone();
            volume["name"] = name.as_str().into();
            volume
        };
        let like = &self.like;
        let spec = json!({
            "restartPolicy": "Never",
            "activeDeadlineSeconds": DEADLINE_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": like.security_context,
            "imagePullSecrets": like.image_pull_secrets,
            "nodeSelector": like.node_selector,
            "affinity": like.affinity.as_ref().map(|affinity| json!({"nodeAffinity": affinity.node_affinity})),
            "tolerations": like.tolerations,
            "priorityClassName": like.priority_class_name,
            "runtimeClassName": like.runtime_class_name,
            "initContainers": needs_etcd.then_some([install]),
            "containers": [main],
            "volumes": volumes.iter().map(named).collect::<Value>(),
        });
        identity.extend(spec.to_string().bytes().chain(needs.request.bytes()));
        let name =
            format!("{}-{verb}-{}", names::fit(owner, Limit::ControlPlane), &hex::encode(sha256(&identity))[..7]);
        let mut labels = pod::app_labels(app);
        if let Task::Save { host, prefix: None, .. } = &needs.job.task {
            labels.insert(SAVES_LABEL.into(), host.clone());
        }
        Ok(typed(json!({"metadata": pod::run_once_metadata(name, labels), "spec": spec})))
    }
}
