//! What a Machine has learnt of its host and done to it. It is an annotation, which a restore that drops the status keeps.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    api::{
        devops::{Host, Machine},
        problem::Problem,
    },
    hosts::steps::Membership,
    render::cluster::RECORD_ANNOTATION,
    runtime::{ReconcileContext, ReconcileResult},
    util::encoding::without_nulls,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// The `ip` that the rest speaks of.
    ip: String,
    host_key: Option<String>,
    /// Set before the host is first changed, as are the next two.
    pub owner: Option<String>,
    pub cluster: Option<String>,
    pub data_directory: Option<String>,
    /// The host has agreed to be this Machine's. Until then, its Node may be another's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_accepted: bool,
    /// Steps that were asked to run again, and when.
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
        self.host_key.as_deref().filter(|_| self.ip == host.ip)
    }

    pub fn pin(&mut self, host: &Host, key: Option<String>) {
        (self.ip, self.host_key) = (host.ip.clone(), key);
    }

    /// The host as it was when we changed it, with the credentials of the spec.
    pub fn claimed_host(&self, machine: &Machine) -> Host {
        Host { ip: self.ip.clone(), ..machine.spec.machine.clone().unwrap_or_default() }
    }

    pub fn check_unchanged(&self, machine: &Machine, host: &Host) -> Result<(), Problem> {
        let refusal = |field, was| {
            Err(Problem::invalid(
                field,
                format!("can't change; put back {was:?}, or delete this Machine and make another"),
            ))
        };
        match &self.cluster {
            Some(_) if self.ip != host.ip => refusal("spec.machine.ip", &self.ip),
            Some(cluster) if *cluster != machine.spec.cluster_name => refusal("spec.clusterName", cluster),
            _ => Ok(()),
        }
    }

    pub fn claim(&mut self, machine: &Machine, membership: &Membership) -> Result<(), Problem> {
        if *self.owner.get_or_insert(membership.owner.clone()) != membership.owner {
            let cure = "the host joined an earlier cluster of this name, with another CA. Delete this Machine, and make it anew";
            return Err(Problem::invalid("spec.clusterName", cure));
        }
        self.cluster = Some(machine.spec.cluster_name.clone());
        self.data_directory = membership.control_plane.as_ref().and_then(|master| master.data_directory.clone());
        Ok(())
    }

    pub async fn save(&self, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        ctx.annotate(RECORD_ANNOTATION, &self.text()).await
    }

    /// In the same write, removes an annotation whose wish it now holds.
    pub async fn save_with(&self, fulfilled: &str, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        ctx.edit_own_metadata(json!({"annotations": {RECORD_ANNOTATION: self.text(), fulfilled: null}})).await
    }

    fn text(&self) -> String {
        without_nulls(json!(self)).to_string()
    }
}
