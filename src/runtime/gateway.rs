//! Gives a reconcile access to the shared gateway's namespace: hostname claims, activity Leases and its Service.
//! The gateway is the proxy that gives all tenants one address. A claim is a ConfigMap that reserves a hostname for one
//! ControlPlane, its *holder*. The gateway renews a tenant's activity Lease while clients use that tenant.

use std::{net::SocketAddr, sync::Arc};

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::api::{ApiResource, DeleteParams, DynamicObject, PostParams, Preconditions};
use serde_json::{Value, json};

use super::{Cache, ReconcileContext, ReconcileResult, Summary, context::requests_in, topics::Topic};
use crate::{
    api::matryoshka::ControlPlane,
    lifecycle::Record,
    net::gateway::Holder,
    pki::AltName,
    render::{
        control_plane::{ChildNames, ServiceAddresses},
        gateway::{self, Gateway, HostnameOwner},
    },
    util::files::config_map_files,
};

/// The outcome of asking for a hostname.
pub enum Claim {
    Held,
    /// Another control plane holds the hostname.
    Taken,
    /// The hostname is in none of the domains that the control plane may use.
    NotAllowed,
}

fn config_maps() -> ApiResource {
    ApiResource::erase::<ConfigMap>(&())
}

impl ReconcileContext {
    fn as_holder(&self) -> Holder {
        (self.owner.namespace.clone(), self.owner.reference.name.clone())
    }

    /// `<name>.<namespace>.<domain>` needs no claim, because it names its holder. A new claim must be in one of the
    /// `domains`, and takes over from a holder that no longer wants the hostname.
    pub async fn claim_hostname(
        &mut self,
        gateway: &Gateway,
        host: &str,
        domains: &[String],
    ) -> ReconcileResult<Claim> {
        if let HostnameOwner::NamedInHostname(holder) = gateway::hostname_owner(host, &gateway.domain) {
            return Ok(if holder == self.as_holder() { Claim::Held } else { Claim::Taken });
        }
        let name = gateway::claim_name(host);
        match self.read_in::<ConfigMap>(&gateway.namespace, &config_maps(), &name).await? {
            Some(claim) if gateway::holder(&claim) == self.as_holder() => return Ok(Claim::Held),
            _ if !gateway::is_in_any_domain(host, domains) => return Ok(Claim::NotAllowed),
            Some(claim) if self.still_wants(&gateway::holder(&claim), host).await? => return Ok(Claim::Taken),
            Some(claim) => self.delete_claim(gateway, claim).await?,
            None => {}
        }
        let claim = json!(gateway::claim(host, &self.as_holder())).to_string();
        let request = requests_in(&gateway.namespace, &config_maps()).create(&PostParams::default(), claim.into());
        self.change::<Value>("create", "ConfigMap", &name, request).await.map(|_| Claim::Held)
    }

    pub async fn release_hostname(&mut self, gateway: &Gateway, host: &str) -> ReconcileResult<()> {
        let claim = self.read_in(&gateway.namespace, &config_maps(), &gateway::claim_name(host)).await?;
        match claim.filter(|claim| gateway::holder(claim) == self.as_holder()) {
            Some(claim) => self.delete_claim(gateway, claim).await,
            None => Ok(()),
        }
    }

    async fn delete_claim(&mut self, gateway: &Gateway, claim: ConfigMap) -> ReconcileResult<()> {
        let name = claim.metadata.name.unwrap_or_default();
        let if_same_uid =
            DeleteParams::default().preconditions(Preconditions { uid: claim.metadata.uid, resource_version: None });
        let request = requests_in(&gateway.namespace, &config_maps()).delete(&name, &if_same_uid);
        self.change::<Value>("delete", "ConfigMap", &name, request).await.map(drop)
    }

    /// Returns whether the holder's spec or its record, the ConfigMap with its lasting state, has the hostname. The
    /// record outlives a ControlPlane whose data is retained, so a recreated ControlPlane keeps its hostname. A record
    /// that can't be parsed counts as having the hostname.
    async fn still_wants(&self, (namespace, name): &Holder, host: &str) -> ReconcileResult<bool> {
        let resource = self.read_in::<DynamicObject>(namespace, &ApiResource::erase::<ControlPlane>(&()), name).await?;
        let spec_host = resource.and_then(|resource| AltName::parse(resource.data["spec"]["expose"]["host"].as_str()?));
        if spec_host.is_some_and(|spec_host| spec_host.to_string() == host) {
            return Ok(true);
        }
        let record = self.read_in(namespace, &config_maps(), &ChildNames::of(name).record).await?.map(config_map_files);
        let lists_host = |record: Record| record.hosts.iter().any(|listed| listed == host);
        Ok(record.is_some_and(|files| Record::read(name, &files).map_or(true, lists_host)))
    }

    pub fn activity_lease<T: Summary>(&mut self, gateway: &Gateway, leases: &Cache<T>) -> Option<Arc<T>> {
        let name = gateway::activity_lease_name(&self.as_holder());
        self.subscriptions.add(Topic::new(&leases.resource.kind, &gateway.namespace, &name));
        leases.get(&(gateway.namespace.clone(), name))
    }

    pub async fn gateway_address(&self, gateway: &Gateway) -> ReconcileResult<Option<SocketAddr>> {
        let service = self.read_in(&gateway.namespace, &ApiResource::erase::<Service>(&()), &gateway.service).await?;
        Ok(service.and_then(|service| ServiceAddresses::of(&service).address()))
    }
}
