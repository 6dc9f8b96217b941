//! Renders the certificates, Services and StatefulSet of an Etcd.

pub mod rebuild;
mod stateful_set;

use std::{collections::BTreeMap, net::Ipv4Addr};

use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, Service, ServicePort, ServiceSpec},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{ResourceExt, core::ObjectMeta};

use super::{
    Settings,
    credentials::Credentials,
    flags::Flags,
    images, pod,
    quantity::{self, GIB},
    versions,
};
use crate::{
    api::{
        matryoshka::{Etcd, Storage, Usage},
        names::{self, Limit},
        problem::Problem,
        version::Version,
    },
    backup::Index,
    etcd::JoinPolicy,
    pki::AltName,
};

pub const CLIENT_PORT: u16 = 2379;
pub(super) const PEER_PORT: u16 = 2380;
pub(super) const METRICS_PORT: u16 = 2381;
pub const TLS_DIRECTORY: &str = "/srv/kubernetes/tls";
/// The client Service selects on this label. It is `false` on a learner, which passes its probes but rejects requests.
pub const SERVING_LABEL: &str = "matryoshka.onmetal.de/serving";
/// Set once the cluster has answered a request. From then on, an empty volume means that data was lost.
pub const BOOTSTRAPPED_ANNOTATION: &str = "matryoshka.onmetal.de/founded";
/// Changes whenever an ephemeral cluster has started empty again, after which its clients must restart.
pub const RESET_ANNOTATION: &str = "matryoshka.onmetal.de/etcd-reset";
/// Present from when an ephemeral cluster is allowed to start empty again until it has a quorum.
pub const RESET_PENDING_ANNOTATION: &str = "matryoshka.onmetal.de/etcd-reset-pending";
const STATE_VARIABLE: &str = "ETCD_INITIAL_CLUSTER_STATE";
/// The common name in the members' certificate. Peers must have it, so a client's certificate can't join the cluster.
const MEMBER_NAME: &str = "etcd-member";
const CLIENT_NAME: &str = "etcd-client";
/// The users that have full access to a shared etcd.
pub const ADMINS: [&str; 2] = [MEMBER_NAME, CLIENT_NAME];

pub fn authority_secret(etcd: &Etcd) -> String {
    let user_secret = etcd.spec.pki.as_ref().and_then(|pki| pki.ca_secret.as_ref());
    user_secret.map_or(format!("{}-ca", etcd.name_any()), |user_secret| user_secret.name.clone())
}

pub fn client_secret(etcd: &str) -> String {
    format!("{etcd}-client")
}

pub fn member_secret(etcd: &str) -> String {
    format!("{etcd}-member")
}

pub fn client_url(etcd: &str) -> String {
    format!("https://{etcd}:{CLIENT_PORT}")
}

/// Returns the URLs for an API server, which keeps a connection to each. With only the Service, it would redial a
/// crashed pod for up to 20 s. The list has a majority of the members, so one of them is alive whenever there is a
/// quorum. The Service is listed too, because a member's name may resolve to its old address for a while.
pub fn client_urls(etcd: &str, replicas: i32) -> Vec<String> {
    let majority = if replicas > 1 { replicas.min(5) / 2 + 1 } else { 0 };
    let members = (0..majority).map(|ordinal| client_url(&format!("{etcd}-{ordinal}.{}", peers_name(etcd))));
    [client_url(etcd)].into_iter().chain(members).collect()
}

fn peers_name(etcd: &str) -> String {
    format!("{etcd}-peers")
}

pub fn claim_name(etcd: &str, ordinal: usize) -> String {
    format!("data-{etcd}-{ordinal}")
}

/// Returns the ordinal in the name of a member's pod or volume claim.
pub fn ordinal(name: &str) -> Option<usize> {
    name.rsplit_once('-')?.1.parse().ok()
}

/// A validated Etcd, with its defaults filled in.
pub struct Plan<'a> {
    etcd: &'a Etcd,
    pub name: String,
    /// The value of the app label on the members' pods.
    pub app: String,
    pub version: Version,
    pub image: String,
    pub replicas: usize,
    pub storage: Storage,
    /// The size of each member's volume, in bytes.
    pub size: u64,
    /// Whether the StatefulSet keeps the pod template that another operator release wrote.
    pub keeps_template: bool,
    /// Whether members wait before they stop, so that leadership can be moved first. False for a single member.
    pub delays_stop: bool,
}

impl<'a> Plan<'a> {
    pub fn new(etcd: &'a Etcd, platform: &Settings) -> Result<Self, Problem> {
        let (name, settings) = (etcd.name_any(), &etcd.spec.settings);
        names::check_service_name(&name, Limit::StatefulSet)?;
        let version = Version::parse(settings.version.as_deref().unwrap_or(versions::OLDEST_ETCD)).ok();
        let version = version.filter(|version| version.release >= (3, 5));
        let version = version.ok_or(Problem::invalid("spec.version", "must be a full etcd version, from 3.5.0"))?;
        let replicas = match settings.replicas.unwrap_or(1) {
            count @ (1 | 3 | 5) => count.unsigned_abs() as usize,
            _ => return Err(Problem::invalid("spec.replicas", "must be 1, 3 or 5")),
        };
        let storage = settings.storage.clone().unwrap_or_default();
        if storage.ephemeral && !etcd.spec.shared_with.is_empty() {
            return Err(Problem::invalid(
                "spec.sharedWith",
                "can't be combined with ephemeral storage, which loses etcd's users on a restart",
            ));
        }
        let size = storage.size.as_ref().map_or(Some(8 * GIB), quantity::bytes).filter(|size| *size >= GIB);
        let size = size.ok_or(Problem::invalid("spec.storage.size", "must be a size of at least 1Gi, such as 8Gi"))?;
        let size = size.next_multiple_of(quantity::MIB);
        let image = settings.image.clone().unwrap_or_else(|| platform.image(&images::etcd(&version.tag)));
        let app = names::app_label("Etcd", &name);
        let keeps_template = platform.keeps_template(&etcd.spec.provenance);
        Ok(Self { etcd, app, name, version, image, replicas, storage, size, keeps_template, delays_stop: replicas > 1 })
    }

    /// Fields that were accepted but have no effect, each with the reason.
    pub fn ignored(&self) -> Vec<String> {
        let metadata = self.etcd.spec.settings.overlay.as_ref().and_then(|overlay| overlay.metadata.as_ref());
        let mut ignored: Vec<String> = metadata.into_iter().flat_map(super::overlay::ignored_metadata).collect();
        if self.storage.ephemeral && self.storage.storage_class_name.is_some() {
            ignored.push("spec.storage.storageClassName: doesn't apply to ephemeral storage".into());
        }
        if self.storage.ephemeral && self.etcd.spec.asleep {
            ignored.push("spec.asleep: is ignored, because ephemeral storage would lose its data".into());
        }
        ignored
    }

    /// Checks that the members can start on this backup's data. The error says what to do.
    pub fn check_restore(&self, index: &Index) -> Result<(), String> {
        index.snapshot_version().map_or(Ok(()), |made_by| versions::check_etcd_restore(&made_by, &self.version))
    }

    /// Returns the name of the ControlPlane that this Etcd belongs to.
    pub fn control_plane(&self) -> Option<&str> {
        self.etcd.labels().get(names::CONTROL_PLANE_LABEL).map(String::as_str)
    }

    pub fn how_to_start_over(&self) -> String {
        match self.control_plane() {
            Some(owner) => names::purge_advice(owner, &self.etcd.metadata),
            None => "To start over with no data, delete this resource and its volume claims".into(),
        }
    }

    pub fn how_to_recover(&self) -> String {
        match self.control_plane() {
            Some(owner) => format!("To rebuild etcd, run: matryoshka recover {owner} -n {}", self.namespace()),
            None => "To rebuild etcd, set spec.rebuild".into(),
        }
    }

    /// Returns the database's size limit. The default is a quarter of the volume, up to 8 GiB, because defragmenting
    /// needs room for a second copy, and the write-ahead log needs room too.
    pub fn quota(&self, volume_size: u64) -> u64 {
        let flags = Flags::new(&self.etcd.spec.settings.extra_args, &[]).unwrap_or_default();
        let from_flag = flags.value("quota-backend-bytes").and_then(|text| text.parse().ok());
        from_flag.filter(|bytes| *bytes > 0).unwrap_or((volume_size / 4).min(8 * GIB))
    }

    pub fn namespace(&self) -> String {
        self.etcd.namespace().unwrap_or_default()
    }

    pub fn pod_name(&self, ordinal: usize) -> String {
        format!("{}-{ordinal}", self.name)
    }

    /// The URL has no namespace or domain, so the data can be moved to another namespace or host cluster.
    pub fn peer_url(&self, ordinal: usize) -> String {
        self.url_of(&self.pod_name(ordinal), PEER_PORT)
    }

    fn url_of(&self, pod: &str, port: u16) -> String {
        format!("https://{pod}.{}:{port}", self.peers_name())
    }

    fn peers_name(&self) -> String {
        peers_name(&self.name)
    }

    pub fn join_policy_name(&self) -> String {
        format!("{}-admission", self.name)
    }

    fn metadata(&self, name: String) -> ObjectMeta {
        let namespace = self.etcd.namespace();
        let labels = Some(pod::app_labels(&self.app));
        ObjectMeta { name: Some(name), namespace, labels, ..Default::default() }
    }

    pub fn credentials(&self) -> Result<Credentials, Problem> {
        let spec = self.etcd.spec.pki.clone().unwrap_or_default();
        let mut credentials =
            Credentials::new(&self.etcd.metadata, &spec, "kubernetes.io/tls", pod::app_labels(&self.app))?;
        let authority = authority_secret(self.etcd);
        match spec.ca_secret {
            Some(_) => credentials.user_authority(&authority),
            None => credentials.authority(&authority, "etcd-ca"),
        }
        // The certificate names all five possible members, so that scaling up doesn't reissue it.
        let members = (0..5).map(|ordinal| format!("{}.{}", self.pod_name(ordinal), self.peers_name()));
        let hosts = names::of_service(&self.name, &self.etcd.metadata).into_iter().chain(members);
        let alt_names = hosts.map(AltName::Dns).chain([AltName::Ip(Ipv4Addr::LOCALHOST.into())]).collect();
        credentials.server(
            &member_secret(&self.name),
            &authority,
            MEMBER_NAME,
            &[Usage::Server, Usage::Client],
            alt_names,
        );
        credentials.with_oldest = Some(member_secret(&self.name));
        credentials.client(&client_secret(&self.name), &authority, CLIENT_NAME, None);
        Ok(credentials)
    }

    /// Returns the client Service and the peer Service. `is_starting` means that the only member isn't ready yet. The
    /// client Service then routes to it already, because a client that is rejected waits before it tries again.
    pub fn services(&self, is_starting: bool) -> [Service; 2] {
        let service = |name: String, port_name: &str, port: u16, spec: ServiceSpec| {
            let port = ServicePort {
                name: Some(port_name.into()),
                port: port.into(),
                target_port: Some(IntOrString::String(port_name.into())),
                ..Default::default()
            };
            Service {
                metadata: self.metadata(name),
                spec: Some(ServiceSpec { ports: Some(vec![port]), ..spec }),
                status: None,
            }
        };
        let clients = ServiceSpec {
            selector: Some(self.serving_labels()),
            publish_not_ready_addresses: is_starting.then_some(true),
            ..Default::default()
        };
        // Members must find each other before any can be ready.
        let peers = ServiceSpec {
            selector: Some(pod::app_labels(&self.app)),
            cluster_ip: Some("None".into()),
            publish_not_ready_addresses: Some(true),
            ..Default::default()
        };
        [
            service(self.name.clone(), "client", CLIENT_PORT, clients),
            service(self.peers_name(), "peer", PEER_PORT, peers),
        ]
    }

    fn serving_labels(&self) -> BTreeMap<String, String> {
        pod::app_labels(&self.app).into_iter().chain([(SERVING_LABEL.into(), "true".into())]).collect()
    }

    /// Renders the ConfigMap that says which member may start or join the cluster. Containers read it only at startup,
    /// so a change restarts nothing. A member without data exits if the list lacks its name. So only the admitted
    /// member is listed by name, and the others get placeholders. etcd learns their real names from the cluster.
    pub fn join_policy(&self, join_policy: &JoinPolicy) -> ConfigMap {
        let entry = |ordinal: usize, is_named: bool| {
            let name = if is_named { self.pod_name(ordinal) } else { format!("peer.{ordinal}") };
            format!("{name}={}", self.peer_url(ordinal))
        };
        let (state, members) = match join_policy {
            JoinPolicy::Bootstrap => ("new", vec![entry(0, true)]),
            JoinPolicy::Invite { learner, members } => {
                ("existing", members.iter().map(|ordinal| entry(*ordinal, ordinal == learner)).collect())
            }
            JoinPolicy::Closed => ("existing", vec![entry(0, false)]),
        };
        let data = [(STATE_VARIABLE, state.into()), ("ETCD_INITIAL_CLUSTER", members.join(","))];
        let data = Some(data.map(|(key, value)| (key.into(), value)).into());
        ConfigMap { metadata: self.metadata(self.join_policy_name()), data, ..Default::default() }
    }

    pub fn disruption_budget(&self) -> PodDisruptionBudget {
        // Members without a quorum are all unready, and evicting an ephemeral one would destroy its data.
        pod::disruption_budget(self.metadata(self.name.clone()), &self.app, !self.storage.ephemeral)
    }
}
