//! What a tenant's data was made with. It is a ConfigMap with the lifetime of the roots, so it
//! survives a restore that drops the status, and a deletion that keeps the data.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{
    CLUSTER_NAME_LABEL, Plan, RouteKind,
    encryption::Encryption,
    network::{self, Network},
    operation::{Operation, Stage, request, requests},
    rotation::Trust,
    shared_store::Home,
    sleep::{SLEEP_ANNOTATION, Sleep, WAKE_ANNOTATION},
};
use crate::{
    api::{
        matryoshka::{ControlPlane, RequestResult, Root},
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    render::class::Inherited,
    util::files::Files,
};

const KEY: &str = "record.json";
const MOST_REMEMBERED: usize = 500;

/// Stored: add fields with defaults, and never rename one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub cluster_name: String,
    #[serde(rename = "serviceCIDRs")]
    pub service_cidrs: Vec<String>,
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    pub dns_domain: String,
    pub ca_secret: String,
    /// The prefix in an external etcd. None if etcd is managed.
    pub external_prefix: Option<String>,
    /// The newest API server that has been ready on this data.
    pub version: Option<String>,
    pub node_port: Option<i32>,
    /// Every host that clients were told to dial, until the user drops it.
    #[serde(default)]
    pub hosts: Vec<String>,
    /// What we may have made for another's proxy. Those kinds aren't watched.
    #[serde(default)]
    pub route: Option<RouteKind>,
    /// Tells this cluster's backups from those of an earlier one of its name. It comes from its first CA's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
    /// The last requests that were taken up, as `annotation=value`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<String>,
    /// The Backup that the data last came from, and when. What was saved between the two has been rejected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_restore: Option<(String, Timestamp)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<Operation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<RequestResult>,
    /// It began with `restoreFrom`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_restored: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    #[serde(default)]
    pub trust: Trust,
    /// Its roots came from `spec.import`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_imported: bool,
    #[serde(default)]
    pub inherited: Inherited,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep: Option<Sleep>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep_answer: Option<RequestResult>,
    #[serde(default, skip_serializing_if = "Home::is_own")]
    pub home: Home,
    /// It has a copy of the data that is no longer used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vacated: Option<Home>,
}

impl Record {
    pub fn read(name: &str, files: &Files) -> Result<Self, Problem> {
        serde_json::from_slice(files.get(KEY).map_or(&[], Vec::as_slice)).map_err(|error| {
            let message =
                format!("ConfigMap {name:?} says what the data was made with, and is damaged: {error}. Restore it");
            Problem::new(Reason::RootLost, message)
        })
    }

    pub(super) fn new(resource: &ControlPlane, network: &Network, earlier: Option<&Self>) -> Result<Self, Problem> {
        let spec = &resource.spec;
        let (cluster_name, ca_secret) = Self::names(resource, earlier);
        names::check_object_name("spec.clusterName", &cluster_name)?;
        let external = spec.etcd.as_ref().and_then(|store| store.external.as_ref());
        // A request that is older than the record may have been met long ago, and must not be again.
        let first = || Self {
            requests: requests(resource.annotations()),
            encryption: Encryption::at_first(resource),
            ..Default::default()
        };
        let has_data = |record: &&Self| match &record.operation {
            Some(operation) if operation.is_origin => operation.stage == Stage::Starting,
            _ => record.version.is_some(),
        };
        let record = Self {
            home: earlier.filter(has_data).map_or(Home::wanted_by(resource), |earlier| earlier.home.clone()),
            ca_secret,
            cluster_name,
            service_cidrs: network::texts(&network.services),
            pod_cidrs: network::texts(&network.pods),
            dns_domain: network.domain.clone(),
            external_prefix: external.map(|store| store.prefix.clone().unwrap_or("/registry".into())),
            ..earlier.cloned().unwrap_or_else(first)
        };
        earlier.map_or(Ok(()), |earlier| record.check_against(earlier))?;
        Ok(record)
    }

    /// The prefix of the Secrets, and the Secret of the CA.
    fn names(resource: &ControlPlane, earlier: Option<&Self>) -> (String, String) {
        let cluster_name = (resource.spec.cluster_name.as_ref())
            .or(earlier.map(|record| &record.cluster_name))
            .or(resource.labels().get(CLUSTER_NAME_LABEL))
            .map_or(resource.name_any(), String::clone);
        let own = resource.spec.pki.as_ref().and_then(|pki| pki.ca_secret.as_ref());
        let ca_secret = own.map_or(format!("{cluster_name}-ca"), |secret| secret.name.clone());
        (cluster_name, ca_secret)
    }

    /// Each root's suffix, and its Secret.
    pub fn roots(&self) -> Vec<(&'static str, String)> {
        let others = ["proxy", "sa", "etcd"].into_iter().chain(self.has_encryption().then_some("encryption"));
        let others = others.map(|suffix| (suffix, format!("{}-{suffix}", self.cluster_name)));
        [("ca", self.ca_secret.clone())].into_iter().chain(others).collect()
    }

    /// Whether the API servers read a Secret with the encryption's keys.
    pub fn has_encryption(&self) -> bool {
        self.encryption.is_some() || self.trust.rotation.as_ref().is_some_and(|it| it.has(Root::EncryptionKey))
    }

    /// Without what happened to this one resource.
    pub fn for_backup(&self) -> Self {
        Self {
            route: None,
            requests: Vec::new(),
            last_restore: None,
            operation: None,
            answer: None,
            is_restored: false,
            inherited: Inherited::default(),
            sleep: None,
            sleep_answer: None,
            home: Home::Own,
            vacated: None,
            ..self.clone()
        }
    }

    /// A backup's, for a new resource. A clone answers at none of its source's addresses.
    pub fn inherited_by(self, resource: &ControlPlane, operation: Operation) -> Self {
        let ((cluster_name, ca_secret), is_clone) = (Self::names(resource, None), operation.rebuild.clone);
        Self {
            cluster_name,
            ca_secret,
            node_port: self.node_port.filter(|_| !is_clone),
            identity: self.identity.clone().filter(|_| !is_clone),
            hosts: if is_clone { Vec::new() } else { self.hosts.clone() },
            requests: requests(resource.annotations()),
            operation: Some(operation),
            is_restored: true,
            encryption: self.encryption.clone().or(Encryption::at_first(resource).filter(|_| is_clone)),
            trust: if is_clone { Trust::default() } else { self.trust.clone() },
            ..self.for_backup()
        }
    }

    fn check_against(&self, earlier: &Self) -> Result<(), Problem> {
        let fixed = |record: &Self| {
            let store = record.external_prefix.as_ref().map(|prefix| format!("external, with the prefix {prefix}"));
            [
                ("spec.clusterName", record.cluster_name.clone()),
                ("spec.network.dnsDomain", record.dns_domain.clone()),
                ("spec.pki.caSecret", record.ca_secret.clone()),
                ("spec.etcd", store.unwrap_or("managed or shared".into())),
            ]
        };
        match fixed(self).into_iter().zip(fixed(earlier)).find(|(now, before)| now != before) {
            Some((_, (field, before))) => {
                Err(Problem::invalid(field, format!("can't change: the data was made with {before:?}; change it back")))
            }
            None => Ok(()),
        }
    }

    pub fn new_request(&self, annotations: &BTreeMap<String, String>, key: &str) -> Option<String> {
        request(annotations, key).filter(|value| !self.requests.contains(&format!("{key}={value}")))
    }

    /// The annotation's value, the first time that it is seen. So one that Git puts back isn't met again.
    pub fn take_up(&mut self, annotations: &BTreeMap<String, String>, key: &str) -> Option<String> {
        let value = self.new_request(annotations, key)?;
        // These are many, and would push out a restore's, which must never be met twice.
        if [SLEEP_ANNOTATION, WAKE_ANNOTATION].contains(&key) {
            self.requests.retain(|each| !each.starts_with(&format!("{key}=")));
        }
        self.requests.push(format!("{key}={value}"));
        self.requests.drain(..self.requests.len().saturating_sub(MOST_REMEMBERED));
        Some(value)
    }

    /// False for a backup that the last restore went back past.
    pub fn stands_by(&self, backup: &str, taken: Timestamp) -> bool {
        self.last_restore.as_ref().is_none_or(|(used, at)| used == backup || taken >= *at)
    }

    /// Whether an operation keeps the components stopped.
    pub fn is_halted(&self) -> bool {
        self.operation.as_ref().is_some_and(Operation::halts_components)
    }

    /// Ends the operation.
    pub fn finish(&mut self, outcome: Result<String, String>) {
        self.answer = self.operation.take().map(|operation| RequestResult::new(&operation.token, outcome));
    }

    pub fn last_ran(&self) -> Option<Version> {
        Version::parse(self.version.as_ref()?).ok()
    }
}

impl Plan<'_> {
    pub fn record_object(&self) -> ConfigMap {
        let data = Some([(KEY.into(), format!("{:#}\n", serde_json::json!(self.record)))].into());
        ConfigMap { metadata: self.metadata(&self.children.record), data, ..Default::default() }
    }
}
