//! What a Machine must remember about its host: the address, the SSH host key, and the cluster that the host joined.
//! This record is stored in an annotation, which survives a restore that drops the status.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    api::{
        devops::{Host, Machine},
        problem::Problem,
    },
    hosts::steps::NodeConfig,
    render::cluster::RECORD_ANNOTATION,
    runtime::{ReconcileContext, ReconcileResult},
    util::encoding::without_nulls,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// The address of the host that this record describes.
    ip: String,
    host_key: Option<String>,
    /// `owner`, `cluster` and `data_directory` are set before the host is first changed.
    pub owner: Option<String>,
    pub cluster: Option<String>,
    pub data_directory: Option<String>,
    /// Whether the host has recorded this Machine as its owner. Until then, the Node may belong to another Machine.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_accepted: bool,
    /// The steps that were requested to run again, each with the time of the request.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub repeats: BTreeMap<String, i64>,
}

impl Record {
    pub fn of(machine: &Machine) -> Result<Self, Problem> {
        let text = machine.annotations().get(RECORD_ANNOTATION).map_or("{}", String::as_str);
        serde_json::from_str(text).map_err(|error| {
            Problem::invalid(RECORD_ANNOTATION, format!("the annotation is damaged; remove it: {error}"))
        })
    }

    pub fn key_for(&self, host: &Host) -> Option<&str> {
        if self.ip == host.ip { self.host_key.as_deref() } else { None }
    }

    pub fn set_host_key(&mut self, host: &Host, key: Option<String>) {
        (self.ip, self.host_key) = (host.ip.clone(), key);
    }

    /// Returns the host with the recorded address and the spec's current credentials.
    pub fn claimed_host(&self, machine: &Machine) -> Host {
        Host { ip: self.ip.clone(), ..machine.spec.machine.clone().unwrap_or_default() }
    }

    pub fn check_unchanged(&self, machine: &Machine, host: &Host) -> Result<(), Problem> {
        let refusal = |field, recorded| {
            let message = format!("can't change; set it back to {recorded:?}, or delete and recreate this Machine");
            Err(Problem::invalid(field, message))
        };
        match &self.cluster {
            Some(_) if self.ip != host.ip => refusal("spec.machine.ip", &self.ip),
            Some(cluster) if *cluster != machine.spec.cluster_name => refusal("spec.clusterName", cluster),
            _ => Ok(()),
        }
    }

    /// Records the cluster that the host is about to join. The owner's text includes a hash of the cluster's CA, so it
    /// differs if the cluster was recreated under the same name.
    pub fn set_cluster(&mut self, machine: &Machine, node_config: &NodeConfig) -> Result<(), Problem> {
        if *self.owner.get_or_insert(node_config.owner.clone()) != node_config.owner {
            let advice =
                "the host joined an earlier cluster of this name, with another CA. Delete and recreate this Machine";
            return Err(Problem::invalid("spec.clusterName", advice));
        }
        self.cluster = Some(machine.spec.cluster_name.clone());
        self.data_directory = node_config.control_plane.as_ref().and_then(|master| master.data_directory.clone());
        Ok(())
    }

    pub async fn save(&self, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        ctx.annotate(RECORD_ANNOTATION, &self.text()).await
    }

    /// Saves the record and, in the same write, removes the annotation whose request the record now holds.
    pub async fn save_and_remove_annotation(
        &self,
        request_annotation: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        ctx.edit_own_metadata(json!({"annotations": {RECORD_ANNOTATION: self.text(), request_annotation: null}})).await
    }

    fn text(&self) -> String {
        without_nulls(json!(self)).to_string()
    }
}
