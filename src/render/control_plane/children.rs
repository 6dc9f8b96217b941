//! Renders the child resources of a ControlPlane: its Etcd, its three components and its Kubeconfigs.

use std::{collections::BTreeMap, ops::RangeInclusive};

use json_patch::merge;
use k8s_openapi::api::{core::v1::ResourceRequirements, policy::v1::PodDisruptionBudget};
use kube::core::ObjectMeta;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Endpoint, Plan, ServiceAddresses,
    certificates::{FRONT_PROXY_CLIENT, SECRET_TYPE},
    endpoint::DEFAULT_PORT,
    network,
    pods::or_default,
    record::wants_ephemeral,
};
use crate::{
    api::{
        matryoshka::{
            Cluster, Context, Etcd, EtcdSpec, KubeAPIServer, KubeControllerManager, KubeScheduler, Kubeconfig,
            KubeconfigSpec, NamedCluster, NamedContext, NamedUser, Pki, SecretReference, SecretSelector, Tuning, User,
        },
        names::VERSION_LABEL,
        problem::Problem,
        version::Version,
    },
    lifecycle::Datastore,
    render::{
        component, credentials::TRUSTED_FILE, etcd, flags::Flags, images, network_policies::HOST_NETWORK_ANNOTATION,
        pod,
    },
    util::encoding::without_nulls,
};

/// The minor versions in which the gate `ListFromCacheSnapshot` is on by default and can be turned off. A later minor
/// version may lock it.
const SNAPSHOT_GATE_MINORS: RangeInclusive<u32> = 34..=37;
const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

/// What a component's pods run now. During an upgrade, that may differ from the spec.
pub struct ComponentPods {
    pub version: Version,
    /// The image that the component keeps while it runs an earlier version than the spec's.
    pub earlier_image: Option<String>,
    /// Changes when an ephemeral etcd has restarted empty. The change restarts the component, which wouldn't otherwise
    /// notice that the data is gone.
    pub etcd_reset: Option<String>,
}

/// The settings in which the three components differ.
struct Kind<'a, Pod> {
    /// The component's position in `ChildNames::components`.
    index: usize,
    field: &'static str,
    binary: &'static str,
    tuning: &'a Option<Tuning<Pod>>,
    resources: ResourceRequirements,
}

fn secret(name: impl Serialize) -> Value {
    json!({"name": name})
}

impl Plan<'_> {
    /// Validates each child as its own controller will, so that bad input is refused before anything is applied.
    /// Returns the fields that have no effect.
    pub(super) fn check_children(&self) -> Result<Vec<String>, Problem> {
        let store = self.spec.etcd.as_ref();
        let chosen_stores =
            store.iter().flat_map(|etcd| [etcd.managed.is_some(), etcd.shared.is_some(), etcd.external.is_some()]);
        if chosen_stores.filter(|is_chosen| *is_chosen).count() > 1 {
            return Err(Problem::invalid("spec.etcd", "give one of managed, shared and external"));
        }
        let (pods, settings) = (self.wanted_pods(), self.settings);
        let endpoint = self.endpoint(&ServiceAddresses::default())?;
        // If the data has yet to move to the managed etcd that the spec asks for, that Etcd is validated already.
        let future_etcd = self.wanted_datastore().is_managed().then(|| self.job_model());
        let etcd_notes = self.etcd().or(future_etcd).map_or(Ok(Vec::new()), |resource| {
            let plan = etcd::Plan::new(&resource, settings)?;
            plan.members(1, plan.size).map(|_| plan.ignored())
        });
        let notes_of = |plan: Result<component::Plan, Problem>| {
            let component::Plan { mut ignored, overridden, .. } = plan?;
            // Of the child's fields that a flag overrides, only the feature gates come straight from the user.
            ignored.retain(|note| !overridden.contains(note) || note.starts_with("spec.featureGates"));
            Ok(ignored)
        };
        let mut notes: Vec<String> = self.ignored_exposure().chain(self.ignored_agent_image(&endpoint)).collect();
        notes.extend(self.ignored_direct_hosts());
        for (field, planned) in [
            ("etcd.managed", etcd_notes),
            ("apiServer", notes_of(component::Plan::new(&self.api_server(&endpoint, &pods)?, settings))),
            ("controllerManager", notes_of(component::Plan::new(&self.controller_manager(&pods)?, settings))),
            ("scheduler", notes_of(component::Plan::new(&self.scheduler(&pods)?, settings))),
        ] {
            let ignored = planned.map_err(|problem| relocate_problem(problem, field))?;
            notes.extend(ignored.iter().map(|message| relocate(message, field)));
        }
        notes.extend(self.overridden_fields());
        Ok(notes)
    }

    pub fn wanted_pods(&self) -> ComponentPods {
        ComponentPods { version: self.version.clone(), earlier_image: None, etcd_reset: None }
    }

    /// Returns the Etcd whose pods the backup and restore jobs are modelled on.
    pub fn job_model(&self) -> Etcd {
        self.etcd().unwrap_or_else(|| Etcd::new(&self.children.etcd, self.pods.etcd()))
    }

    pub(super) fn etcd_replicas(&self) -> i32 {
        let settings = self.former_etcd.as_ref().or(self.spec.etcd.as_ref().and_then(|etcd| etcd.managed.as_ref()));
        settings.and_then(|settings| settings.replicas).unwrap_or(1)
    }

    /// Returns the control plane's own Etcd, if that holds the data or a move leads there.
    pub fn etcd(&self) -> Option<Etcd> {
        let is_needed =
            self.record.datastore.is_managed() || self.record.move_target().is_some_and(Datastore::is_managed);
        let mut spec = is_needed.then(|| self.pods.etcd())?;
        spec.settings = self.former_etcd.clone().unwrap_or(spec.settings);
        let ca_secret = Some(SecretReference { name: self.secret("etcd") });
        let pki = Some(Pki { ca_secret, ca_duration: None, ..self.spec.pki.clone().unwrap_or_default() });
        // The record (the saved state) outlives the Etcd, so it can tell a recreated Etcd not to start empty.
        let had_data = self.record.version.is_some() && self.record.has_volumes() && !wants_ephemeral(self.resource);
        let mut metadata = self.metadata(&self.children.etcd);
        let api_server = json!(self.spec.api_server.as_ref().map(|tuning| &tuning.overlay));
        let marks = [
            (etcd::BOOTSTRAPPED_ANNOTATION, had_data),
            (HOST_NETWORK_ANNOTATION, api_server["spec"]["hostNetwork"] == true),
        ];
        for (annotation, _) in marks.into_iter().filter(|(_, applies)| *applies) {
            metadata.annotations.get_or_insert_default().insert(annotation.into(), "true".into());
        }
        let rebuild = self.workloads.rebuild.clone();
        let asleep = !self.workloads.runs_etcd;
        let spec = EtcdSpec { pki, rebuild, asleep, deletion_policy: self.spec.deletion_policy, ..spec };
        Some(Etcd { metadata, spec, status: None })
    }

    pub fn api_server(&self, endpoint: &Endpoint, pods: &ComponentPods) -> Result<KubeAPIServer, Problem> {
        let tuning = &self.spec.api_server;
        let resources = pod::resources_or_default(&self.pods.resources.api_server, "100m", "320Mi");
        let kind = Kind { index: 0, field: "apiServer", binary: "kube-apiserver", tuning, resources };
        let authenticators = self.authenticators()?;
        let audit = self.audit()?;
        let issuers = self.token_issuers();
        let sidecar = json!({"tunnel": self.has_tunnel(), "directHosts": self.direct_hosts()?, "resources": self.pods.resources.sidecar});
        self.component(kind, pods, |flags| {
            // The operator writes the endpoint, because clients may reach the API on another port than it listens on.
            flags.set("endpoint-reconciler-type", "none");
            // The tenant's Service IPs mean nothing where the API server runs.
            flags.set("enable-aggregator-routing", true);
            // The binary would publish the advertised address with the port that it listens on, which clients may not reach.
            flags.set("external-hostname", endpoint.authority());
            if flags.uses_default("external-hostname") {
                flags.set("service-account-jwks-uri", format!("{}/openid/v1/jwks", endpoint.url()));
            }
            let client = secret(etcd::client_secret(&self.children.etcd));
            let servers = etcd::client_urls(&self.children.etcd, self.etcd_replicas());
            let managed = json!({"servers": servers, "certificateAuthoritySecret": client, "keySecret": client});
            let shared = self.record.datastore.shared().map(|store| self.shared_connection(store));
            if shared.is_some() {
                flags.set("etcd-compaction-interval", "0s");
            }
            let external = self.external_connection();
            // The CAs' certificates are read from the Secrets of certificates they signed, so this pod gets no CA key.
            let serving = secret(self.secret("apiserver"));
            let proxy = secret(self.secret(FRONT_PROXY_CLIENT));
            let mut authentication = discovery_access(&self.api_server_flags(), &pods.version);
            authentication["bootstrapToken"] = true.into();
            authentication["clientCertificateSecret"] = serving.clone();
            if !authenticators.is_empty() {
                authentication["configuration"]["jwt"] = authenticators.into();
            }
            json!({
                "audit": audit,
                // The watch cache drops old snapshots only when the API server compacts, which it doesn't do on a
                // shared etcd. With the gate on, continue tokens would never expire.
                "featureGates": (shared.is_some() && SNAPSHOT_GATE_MINORS.contains(&pods.version.minor()))
                    .then(|| json!({"ListFromCacheSnapshot": false})),
                "encryption": self.record.has_encryption().then(|| {
                    json!({"configurationSecret": {"name": self.secret("encryption"), "key": self.encryption_file()}})
                }),
                "etcd": external.map_or(shared.clone().unwrap_or(managed), |external| json!(external)),
                "port": DEFAULT_PORT,
                "advertiseAddress": endpoint.advertised.map(|address| address.ip()),
                "serviceCIDRs": network::texts(&self.network.services),
                "allowPrivileged": true,
                "admissionPlugins": ["NodeRestriction"],
                "secureServing": {"secret": serving},
                "authentication": authentication,
                "serviceAccount": {
                    "issuer": issuers[0],
                    "acceptedIssuers": issuers[1..],
                    "keySecret": {"name": self.secret("sa"), "key": "tls.crt"},
                    "signingKeySecret": secret(self.secret("sa")),
                },
                "sidecar": self.has_agents(endpoint).then_some(sidecar),
                "kubeletClient": {"keySecret": secret(self.secret("kubelet-client"))},
                "aggregation": {"certificateAuthoritySecret": proxy, "keySecret": proxy, "allowedNames": [FRONT_PROXY_CLIENT]},
            })
        })
    }

    pub fn controller_manager(&self, pods: &ComponentPods) -> Result<KubeControllerManager, Problem> {
        let tuning = &self.spec.controller_manager;
        let resources = pod::resources_or_default(&self.pods.resources.controller_manager, "25m", "128Mi");
        let kind = Kind { index: 1, field: "controllerManager", binary: "kube-controller-manager", tuning, resources };
        self.component(kind, pods, |flags| {
            flags.set("allocate-node-cidrs", true);
            flags.set("cluster-cidr", network::texts(&self.network.pods).join(","));
            flags.set("service-cluster-ip-range", network::texts(&self.network.services).join(","));
            // At the default request rate, creating the controllers' ServiceAccounts takes seconds.
            flags.set("kube-api-qps", 200);
            flags.set("kube-api-burst", 400);
            // The controller manager finds a new API server only at its next retry, by default up to 4.4 s later.
            flags.set("leader-elect-retry-period", "1s");
            let kubeconfig = secret(self.secret("controller-manager-kubeconfig"));
            let signer = self.secret("signer");
            json!({
                "generic": {"kubeconfigSecret": kubeconfig, "controllers": ["*", "bootstrapsigner", "tokencleaner"]},
                "shared": {"clusterName": self.record.cluster.name},
                "serviceAccountController": {
                    "privateKeySecret": secret(self.secret("sa")),
                    "rootCertificateSecret": {"name": signer, "key": TRUSTED_FILE},
                },
                "csrSigningController": {"clusterSigningSecret": secret(signer)},
                "secureServing": {"secret": secret(self.secret("controller-manager"))},
                "authentication": {"kubeconfigSecret": kubeconfig, "skipLookup": true},
                "authorization": {"kubeconfigSecret": kubeconfig},
            })
        })
    }

    pub fn scheduler(&self, pods: &ComponentPods) -> Result<KubeScheduler, Problem> {
        let scheduler = self.spec.scheduler.as_ref();
        let resources = pod::resources_or_default(&self.pods.resources.scheduler, "10m", "64Mi");
        let tuning = &scheduler.map(|scheduler| scheduler.tuning.clone());
        let kind = Kind { index: 2, field: "scheduler", binary: "kube-scheduler", tuning, resources };
        let kubeconfig = secret(self.secret("scheduler-kubeconfig"));
        self.component(kind, pods, |_| {
            json!({
                "componentConfig": {"kubeconfigSecret": kubeconfig},
                "configuration": scheduler.and_then(|scheduler| scheduler.configuration.as_ref()),
                "secureServing": {"secret": secret(self.secret("scheduler"))},
                "authentication": {"kubeconfigSecret": kubeconfig, "skipLookup": true},
                "authorization": {"kubeconfigSecret": kubeconfig},
            })
        })
    }

    /// Builds one component. `customize` adds the flags, and returns the spec fields, that only this kind has.
    fn component<Pod: Serialize + Clone + Default, Child: serde::de::DeserializeOwned>(
        &self,
        kind: Kind<Pod>,
        pods: &ComponentPods,
        customize: impl FnOnce(&mut Flags) -> Value,
    ) -> Result<Child, Problem> {
        let tuning = kind.tuning.clone().unwrap_or_default();
        let (name, app) = &self.children.components()[kind.index];
        let flags = Flags::new(&tuning.extra_args, &tuning.remove_args);
        let mut flags = flags.map_err(|problem| relocate_problem(problem, kind.field))?;
        let mut spec = customize(&mut flags);

        let mut overlay = json!(tuning.overlay.unwrap_or_default());
        overlay["metadata"]["labels"][VERSION_LABEL] = pods.version.tag.as_str().into();
        if let Some(reset) = &pods.etcd_reset {
            overlay["metadata"]["annotations"][etcd::RESET_ANNOTATION] = reset.as_str().into();
        }
        self.pods.fill_overlay(&mut overlay, kind.field, Some(&kind.resources));
        or_default(&mut overlay["spec"]["topologySpreadConstraints"], &json!(pod::zone_spread(app)));
        or_default(&mut overlay["spec"]["affinity"]["podAntiAffinity"], &json!(pod::node_anti_affinity(app)));
        overlay["spec"]["tolerations"] = json!(pod::with_quick_eviction(&overlay["spec"]["tolerations"]));
        // Kubernetes refuses a copy of a pod that has this affinity, so Velero must skip the pods. After a restore,
        // their Deployment recreates them.
        or_default(&mut overlay["metadata"]["labels"]["velero.io/exclude-from-backup"], &"true".into());
        or_default(&mut overlay["spec"]["enableServiceLinks"], &false.into());

        let image = if pods.version == self.version { &tuning.image } else { &pods.earlier_image };
        let default_image = || self.pods.images.image(&images::kubernetes(kind.binary, &pods.version));
        merge(&mut spec, &json!(self.pods.provenance));
        spec["version"] = pods.version.tag.as_str().into();
        spec["image"] = image.clone().unwrap_or_else(default_image).into();
        spec["replicas"] = self.replicas()[kind.index].into();
        merge(&mut spec, &json!({"featureGates": tuning.feature_gates}));
        spec["extraArgs"] = flags.arguments().collect();
        spec["removeArgs"] = flags.unmatched_removals(&[]).cloned().collect();
        spec["overlay"] = overlay;
        // The user's overlay is merged in as JSON, so the result is decoded, and not built as a struct.
        serde_path_to_error::deserialize(without_nulls(json!({"metadata": self.metadata(name), "spec": spec})))
            .map_err(|error| Problem::invalid(format!("spec.{}", kind.field), error))
    }

    /// Returns how many pods the API server, the controller manager and the scheduler have now.
    pub fn replicas(&self) -> [i32; 3] {
        let api_servers = if self.workloads.runs_api_servers { self.spec.replicas } else { 0 };
        let controllers = if self.workloads.runs_controllers { self.spec.replicas.min(2) } else { 0 };
        [api_servers, controllers, controllers]
    }

    /// Returns the Kubeconfigs of the admin, the controller manager and the scheduler.
    pub fn kubeconfigs(&self, endpoint: &Endpoint) -> [Kubeconfig; 3] {
        let cluster = &self.record.cluster.name;
        let internal = self.internal_url();
        let kubeconfig = |name: &str, user: &str, file: &str, server: &str| {
            kubeconfig(self.metadata(name), cluster, (user, file), server, self.secret_labels())
        };
        [
            kubeconfig(&self.name, "admin", "kubeconfig", &endpoint.url()),
            kubeconfig(
                &self.children.controller_manager,
                "controller-manager",
                "controller-manager-kubeconfig",
                &internal,
            ),
            kubeconfig(&self.children.scheduler, "scheduler", "scheduler-kubeconfig", &internal),
        ]
    }

    /// Returns the API's URL for pods in the same namespace of the host cluster.
    pub(super) fn internal_url(&self) -> String {
        format!("https://{}:{}", self.name, self.service_port())
    }

    /// Returns the three components' budgets, which the controller applies only if there are several replicas.
    pub fn disruption_budgets(&self) -> [PodDisruptionBudget; 3] {
        self.children.components().map(|(name, app)| pod::disruption_budget(self.metadata(name), &app, true))
    }
}

/// Builds a Kubeconfig that reads its certificate from Secret `<cluster>-<user>`, and writes Secret `<cluster>-<file>`.
pub fn kubeconfig(
    metadata: ObjectMeta,
    cluster: &str,
    (user, file): (&str, &str),
    server: &str,
    labels: BTreeMap<String, String>,
) -> Kubeconfig {
    let user = format!("{cluster}-{user}");
    let certificate = Some(SecretSelector { name: user.clone(), key: String::new() });
    let context = format!("{user}@{cluster}");
    let connection =
        Cluster { server: server.into(), certificate_authority_secret: certificate.clone(), ..Default::default() };
    let login =
        User { client_certificate_secret: certificate.clone(), client_key_secret: certificate, ..Default::default() };
    let spec = KubeconfigSpec {
        secret_name: format!("{cluster}-{file}"),
        secret_type: Some(SECRET_TYPE.into()),
        secret_labels: labels,
        // Cluster API reads the admin's kubeconfig from the key `value`.
        additional_keys: if file == "kubeconfig" { vec!["value".into()] } else { Vec::new() },
        clusters: vec![NamedCluster { name: cluster.into(), cluster: connection }],
        users: vec![NamedUser { name: user.clone(), user: login }],
        contexts: vec![NamedContext {
            name: context.clone(),
            context: Context { cluster: cluster.into(), user, namespace: None },
        }],
        current_context: context,
        ..Default::default()
    };
    Kubeconfig { metadata, spec, status: None }
}

/// Allows the anonymous read of cluster-info that `kubeadm join` needs, unless the user's flags decide on anonymous
/// access, or no authorizer would restrict it. Limiting it to that path takes an AuthenticationConfiguration, which
/// needs its feature gates and excludes --oidc-*. Without one, all paths are opened, and RBAC guards the others.
fn discovery_access(flags: &Flags, version: &Version) -> Value {
    if component::allows_everyone(flags)
        || flags.user_sets("anonymous-auth")
        || flags.user_sets("authentication-config")
    {
        json!({})
    } else if !component::can_limit_anonymous_paths(flags, version)
        || flags.user_sets_any(|name| name.starts_with("oidc-"))
    {
        json!({"anonymous": true})
    } else {
        json!({"configuration": {"anonymous": {"conditions": [{"path": CLUSTER_INFO}]}}})
    }
}

pub fn relocate_problem(problem: Problem, field: &str) -> Problem {
    Problem::new(problem.reason, relocate(&problem.message, field))
}

/// Rewrites a message about a child's field so that it names the ControlPlane's field. `field` is the path of the
/// child's settings in the ControlPlane's spec.
pub fn relocate(message: &str, field: &str) -> String {
    match message.strip_prefix("spec.") {
        Some(rest) if field == "apiServer" && rest.starts_with("etcd.") => {
            rest.replacen("etcd.", "spec.etcd.external.", 1)
        }
        Some(rest) if field == "apiServer" && rest.starts_with("authentication.configuration") => {
            rest.replacen("authentication.configuration", "spec.authentication", 1)
        }
        Some(rest) if field == "apiServer" && rest.starts_with("sidecar.tunnel") => {
            rest.replacen("sidecar.", "spec.", 1)
        }
        Some(rest) if field == "apiServer" && rest.starts_with("audit.") => {
            message.replacen("webhookKubeconfigSecret", "webhook", 1)
        }
        Some(rest) => format!("spec.{field}.{rest}"),
        None => message.into(),
    }
}
