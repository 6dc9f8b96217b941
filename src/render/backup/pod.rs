//! Renders the pods of jobs. A job is a bare pod that runs our binary once, to work on a backup or on an etcd volume.
//! It gets no service-account token, and only the files that it needs.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::{Value, json};

use crate::{
    api::{
        matryoshka::{Etcd, EtcdConnection},
        names::{self, Limit},
        problem::Problem,
    },
    backup::{
        FETCH_PORT, Job, Mount, Task,
        protocol::{TOKEN_FILE, URL_FILE},
    },
    render::{
        Settings, etcd, flags,
        inputs::{Inputs, Source, SourceKind},
        network_policies::SAVES_LABEL,
        pod,
    },
    util::{encoding::without_nulls, hash::sha256},
};

pub const JOB_CONTAINER: &str = "work";
/// Ends a pod that hangs where no other timeout applies. A backup of 8 GiB needs far less time.
const DEADLINE_SECONDS: u32 = 4 * 3600;

/// Job pods copy their image, user and scheduling constraints from the pods of etcd's members.
pub struct JobTemplate {
    helper_image: String,
    member_pod: PodSpec,
}

/// Pairs of a Secret's key and the file name to mount it under.
type Items = Vec<(String, &'static str)>;

/// A job, and the Secrets and volume claims that its pod mounts.
pub struct JobRequirements {
    job: Job,
    secrets: Vec<(Mount, Source, Items)>,
    claims: Vec<(Mount, String)>,
    /// The token of the request that the job serves, or empty.
    request: String,
    /// The control plane's own Etcd, if the job connects to it. That Etcd's NetworkPolicy admits the pod by a label.
    own_etcd: Option<String>,
}

impl JobRequirements {
    pub fn new(job: Job) -> Result<Self, Problem> {
        let mut requirements =
            Self { job: job.clone(), secrets: Vec::new(), claims: Vec::new(), request: String::new(), own_etcd: None };
        let Some(location) = job.location else { return Ok(requirements) };
        if !matches!(job.task, Task::Delete | Task::Find(_)) {
            let (source, key) = location.key()?;
            requirements.secrets.push((Mount::Key, source, vec![(key.into(), Mount::KEY_FILE)]));
        }
        if location.is_in_platform_store() {
            let files = [URL_FILE, TOKEN_FILE, Mount::AUTHORITY_FILE];
            return requirements.secret(Mount::Credentials, &location.key_secret.name, &files);
        }
        let claim = location.claim_name().filter(|_| job.task.server().is_none());
        requirements.claims.extend(claim.map(|name| (Mount::Store, name.clone())));
        let Some(bucket) = &location.store.s3 else { return Ok(requirements) };
        if let Some(authority) = &bucket.ca_secret {
            let source = Source::new(SourceKind::Secret, &authority.name, "store.s3.caSecret")?;
            let key = authority.key_or(Mount::AUTHORITY_FILE).into();
            requirements.secrets.push((Mount::Authority, source, vec![(key, Mount::AUTHORITY_FILE)]));
        }
        requirements.secret(Mount::Credentials, &bucket.credentials_secret.name, &Mount::CREDENTIAL_FILES)
    }

    pub fn secret(mut self, mount: Mount, name: &str, files: &[&'static str]) -> Result<Self, Problem> {
        let files = files.iter().map(|file| (file.to_string(), *file)).collect();
        self.secrets.push((mount, Source::new(SourceKind::Secret, name, field(mount))?, files));
        Ok(self)
    }

    /// Mounts the CA and the client certificate of an etcd that the job connects to.
    pub fn etcd(mut self, connection: &EtcdConnection) -> Result<Self, Problem> {
        if let Some(authority) = &connection.certificate_authority_secret {
            let source = Source::new(SourceKind::Secret, &authority.name, field(Mount::EtcdAuthority))?;
            let key = authority.key_or(Mount::AUTHORITY_FILE).into();
            self.secrets.push((Mount::EtcdAuthority, source, vec![(key, Mount::AUTHORITY_FILE)]));
        }
        match &connection.key_secret {
            Some(client) => self.secret(Mount::EtcdClient, &client.name, &Mount::CLIENT_FILES),
            None => Ok(self),
        }
    }

    pub fn with_own_etcd(self, own_etcd: Option<String>) -> Self {
        Self { own_etcd, ..self }
    }

    /// Mounts the volume claim of an etcd member.
    pub fn member(mut self, claim: String) -> Self {
        self.claims.push((Mount::Member, claim));
        self
    }

    /// Makes the pod's name depend on the request, so that an earlier request's result is not reused.
    pub fn for_request(self, token: &str) -> Self {
        Self { request: token.into(), ..self }
    }

    /// Whether the job serves its result on a port, instead of returning it in its termination message.
    pub fn serves(&self) -> bool {
        matches!(self.job.task, Task::Fetch)
    }

    pub fn sources(&self) -> BTreeSet<Source> {
        self.secrets.iter().map(|(_, source, _)| source.clone()).collect()
    }
}

/// Returns what to call a mount's Secret in messages.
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
        let mut member_pod = plan.members(1, plan.size)?.pod();
        // A job may run a temporary etcd, which needs the same resources as a member.
        let resources = &mut member_pod.containers[0].resources;
        *resources = etcd.spec.job_resources.clone().or(resources.take());
        Ok(Self { helper_image: settings.job_image_for(&etcd.spec.provenance), member_pod })
    }

    /// The pod's name includes a hash of its spec and of the store's Secrets, so a corrected setting is tried at once.
    pub fn pod(
        &self,
        owner: &str,
        app: &str,
        requirements: &JobRequirements,
        digests: &Inputs<[u8; 32]>,
    ) -> Result<Pod, Problem> {
        let job = without_nulls(json!(requirements.job)).to_string();
        let mut hash_input = Vec::new();
        let mut volumes: Vec<(String, Value)> = vec![(Mount::Scratch.name(), json!({"emptyDir": {}}))];
        for (mount, source, files) in &requirements.secrets {
            let mut files = files.clone();
            if *mount == Mount::Credentials && digests.file(source, Mount::SESSION_TOKEN_FILE, "").is_ok() {
                files.push((Mount::SESSION_TOKEN_FILE.into(), Mount::SESSION_TOKEN_FILE));
            }
            for (key, _) in &files {
                let digest = digests.file(source, key, field(*mount))?;
                // These files are rewritten or renewed routinely, which mustn't replace a running job.
                if !matches!(mount, Mount::Contents | Mount::EtcdAuthority | Mount::EtcdClient) {
                    hash_input.extend(digest.iter());
                }
            }
            let items: Value = files.iter().map(|(key, path)| json!({"key": key, "path": path})).collect();
            volumes.push((mount.name(), json!({"secret": {"secretName": source.name(), "items": items}})));
        }
        for (mount, claim) in &requirements.claims {
            volumes.push((mount.name(), json!({"persistentVolumeClaim": {"claimName": claim}})));
        }
        let (verb, needs_etcd) = match requirements.job.task {
            Task::Save(_) => ("save", true),
            Task::Inspect => ("inspect", true),
            Task::Seed(_) => ("seed", true),
            Task::Load(_) => ("load", true),
            Task::Fetch => ("fetch", false),
            Task::Find(_) => ("find", false),
            Task::Check => ("check", false),
            Task::Delete => ("forget", false),
        };

        let directory = names::mount_path("helper");
        let member = &self.member_pod.containers[0];
        volumes.extend(needs_etcd.then(|| ("helper".into(), json!({"emptyDir": {}}))));
        let container = |name: &str, image: Option<&String>, command: Value| {
            let mounts = volumes.iter().filter(|(volume, _)| name != "install" || volume == "helper");
            let mut container = json!(pod::restricted_container(name, &[]));
            (container["image"], container["command"]) = (json!(image), command);
            container["volumeMounts"] =
                mounts.map(|(volume, _)| json!({"name": volume, "mountPath": names::mount_path(volume)})).collect();
            container["resources"] = json!(member.resources);
            container
        };
        let binary = "/usr/local/bin/matryoshka";
        let helper_image = Some(&self.helper_image);
        let install = container(
            "install",
            helper_image,
            json!([binary, "helper", "install", format!("--directory={directory}")]),
        );
        // A job that needs etcd's binary runs in etcd's image, into which the init container copies our binary.
        let (image, program) = if needs_etcd {
            (member.image.as_ref(), format!("{directory}/matryoshka"))
        } else {
            (helper_image, binary.into())
        };
        let mut main = container(JOB_CONTAINER, image, json!([program, "helper", "job", flags::escape(&job, &[])]));
        if requirements.serves() {
            main["readinessProbe"] = json!({"tcpSocket": {"port": FETCH_PORT}, "periodSeconds": 1});
        }

        let named_volume = |(name, volume): &(String, Value)| {
            let mut volume = volume.clone();
            volume["name"] = name.as_str().into();
            volume
        };
        let member_pod = &self.member_pod;
        let spec = json!({
            "restartPolicy": "Never",
            "activeDeadlineSeconds": DEADLINE_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": member_pod.security_context,
            "imagePullSecrets": member_pod.image_pull_secrets,
            "nodeSelector": member_pod.node_selector,
            "affinity": member_pod.affinity.as_ref().map(|affinity| json!({"nodeAffinity": affinity.node_affinity})),
            "tolerations": member_pod.tolerations,
            "priorityClassName": member_pod.priority_class_name,
            "runtimeClassName": member_pod.runtime_class_name,
            "initContainers": needs_etcd.then_some([install]),
            "containers": [main],
            "volumes": volumes.iter().map(named_volume).collect::<Value>(),
        });
        // The hash covers this exact JSON, including its nulls.
        hash_input.extend(spec.to_string().bytes().chain(requirements.request.bytes()));
        let name =
            format!("{}-{verb}-{}", names::fit(owner, Limit::ControlPlane), &hex::encode(sha256(&hash_input))[..7]);
        let mut labels = pod::app_labels(app);
        labels.extend(requirements.own_etcd.clone().map(|etcd| (SAVES_LABEL.into(), etcd)));
        let spec = serde_json::from_value(without_nulls(spec))
            .map_err(|error| Problem::invalid("spec.overlay.spec", format!("can't build the job's pod: {error}")))?;
        Ok(Pod { metadata: pod::run_once_metadata(name, labels), spec: Some(spec), status: None })
    }
}
