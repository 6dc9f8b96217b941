//! Builds the record of a new control plane, and checks a spec against the record of an existing one. The record is the
//! state saved in the ConfigMap `<name>-record`: the settings that the data depends on, and each operation's stage.

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::ResourceExt;

use super::{
    CLUSTER_NAME_LABEL, Plan,
    encryption::initial_encryption,
    network::{self, Network},
};
use crate::{
    api::{
        matryoshka::{ControlPlane, RequestResult, SLEEP_ANNOTATION, WAKE_ANNOTATION},
        names,
        problem::Problem,
    },
    lifecycle::{self, Action, ClusterSettings, Datastore, Operation, Record, Request, Source, Stage},
};

/// Returns the stored record with what the spec may add to it, such as a second address family, or else a new record.
pub(super) fn record_for(
    resource: &ControlPlane,
    network: &Network,
    stored: Option<&Record>,
) -> Result<Record, Problem> {
    let (name, ca_secret) = secret_names(resource, stored);
    names::check_object_name("spec.clusterName", &name)?;
    let service_cidrs = network::texts(&network.services);
    let pod_cidrs = network::texts(&network.pods);
    let cluster = ClusterSettings { name, ca_secret, service_cidrs, pod_cidrs, dns_domain: network.domain.clone() };
    let Some(stored) = stored else { return Ok(Record { cluster, ..new_record(resource, Vec::new()) }) };
    // Data can move to a managed or a shared etcd from anywhere, but nothing is ever written to an external one.
    let wanted_store = Datastore::wanted_by(resource, Some(&stored.datastore));
    if wanted_store.is_external() && wanted_store != stored.datastore {
        let advice =
            format!("can't change to {wanted_store}, because the data is in {}; change it back", stored.datastore);
        return Err(Problem::invalid("spec.etcd", advice));
    }
    let immutable_fields = [
        ("spec.clusterName", cluster.name.clone(), stored.cluster.name.clone()),
        ("spec.network.dnsDomain", cluster.dns_domain.clone(), stored.cluster.dns_domain.clone()),
        ("spec.pki.caSecret", cluster.ca_secret.clone(), stored.cluster.ca_secret.clone()),
    ];
    match immutable_fields.into_iter().find(|(_, wanted, recorded)| wanted != recorded) {
        Some((field, _, recorded)) => {
            let advice = format!("can't change: the cluster was created with {recorded:?}; change it back");
            Err(Problem::invalid(field, advice))
        }
        None => Ok(Record { cluster, ..stored.clone() }),
    }
}

/// Marks the requests in the resource's annotations as handled. They are older than the new record, so they may have
/// been carried out long ago.
fn new_record(resource: &ControlPlane, requests: Vec<String>) -> Record {
    let datastore = Datastore::wanted_by(resource, None);
    let encryption = initial_encryption(resource);
    let mut record =
        Record { datastore, encryption, requests, is_ephemeral: wants_ephemeral(resource), ..Record::default() };
    Request::from_annotations(resource.annotations()).iter().for_each(|request| record.mark_handled(request));
    for key in [SLEEP_ANNOTATION, WAKE_ANNOTATION] {
        lifecycle::annotation(resource.annotations(), key).inspect(|value| record.mark_value_handled(key, value));
    }
    record
}

pub(super) fn wants_ephemeral(resource: &ControlPlane) -> bool {
    let storage = resource.spec.etcd.as_ref().and_then(|etcd| etcd.managed.as_ref()?.storage.as_ref());
    storage.is_some_and(|storage| storage.ephemeral)
}

/// Returns the prefix of the Secrets' names, and the name of the CA's Secret.
fn secret_names(resource: &ControlPlane, stored: Option<&Record>) -> (String, String) {
    let prefix = (resource.spec.cluster_name.as_ref())
        .or(stored.map(|record| &record.cluster.name))
        .or(resource.labels().get(CLUSTER_NAME_LABEL))
        .map_or(resource.name_any(), String::clone);
    let users_ca = resource.spec.pki.as_ref().and_then(|pki| pki.ca_secret.as_ref());
    let ca_secret = users_ca.map_or(format!("{prefix}-ca"), |secret| secret.name.clone());
    (prefix, ca_secret)
}

/// Returns the record of a control plane that is created from a backup, given the `source` record in that backup.
/// A clone gets its own identity and keys, and none of the source's addresses.
pub fn restored_record(
    resource: &ControlPlane,
    source: Record,
    backup: String,
    is_clone: bool,
    now: Timestamp,
) -> Record {
    let (name, ca_secret) = secret_names(resource, None);
    let source = match is_clone {
        false => source,
        true => {
            let encryption = source.encryption.or(initial_encryption(resource));
            Record { cluster: source.cluster, version: source.version, encryption, ..Record::default() }
        }
    };
    let Record { datastore, requests, .. } = new_record(resource, source.requests.clone());
    // An external etcd has kept the data, and only the keys and the record are restored.
    let summary = format!("Restored the root keys from Backup {backup:?}. The data in the external etcd is unchanged");
    let request = Request::new("restoreFrom", Source::Spec, Action::InitialRestore { backup, is_clone });
    let last_request = Some(RequestResult::new(&request.token, Ok(summary)));
    let operation = Some(Operation::new(request, Stage::Loading, now));
    let source = source.for_backup();
    let cluster = ClusterSettings { name, ca_secret, ..source.cluster.clone() };
    let record = Record { cluster, datastore, requests, is_restored: true, ..source };
    match record.datastore.is_external() {
        true => Record { has_data: true, last_request, ..record },
        false => Record { operation, ..record },
    }
}

impl Plan<'_> {
    pub fn record_object(&self) -> ConfigMap {
        let data = Some([self.record.to_file()].into());
        ConfigMap { metadata: self.metadata(&self.children.record), data, ..Default::default() }
    }
}
