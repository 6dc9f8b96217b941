//! Renders the node agent, which runs inside the tenant.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde_json::json;

use super::{
    Endpoint, Plan, TenantObject,
    addons::{SYSTEM, account, workload},
    joining::grant,
};
use crate::{api::names::AGENT, render::pod, util::encoding::without_nulls};

/// The agent adds these unrouted addresses to every node: one from the IETF's reserved block, and a unique local one.
const LOCAL_ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 0, 64)), IpAddr::V6(Ipv6Addr::new(0xfd6d, 0x6174, 0x7279, 0, 0, 0, 0, 1))];

impl Endpoint {
    /// Returns the address that the agents must listen on, if the tenant's `kubernetes` Service points to them.
    fn agent_address(&self) -> Option<SocketAddr> {
        self.advertised.filter(|address| LOCAL_ADDRESSES.contains(&address.ip()))
    }
}

impl Plan<'_> {
    pub fn has_tunnel(&self) -> bool {
        self.spec.tunnel.as_ref().and_then(|tunnel| tunnel.enabled) != Some(false)
    }

    pub(super) fn has_agents(&self, endpoint: &Endpoint) -> bool {
        self.has_tunnel() || endpoint.agent_address().is_some()
    }

    /// Returns the endpoint of the tenant's `kubernetes` Service for an API that is reachable only by hostname.
    pub(super) fn agent_address(&self) -> Option<SocketAddr> {
        let address = LOCAL_ADDRESSES.into_iter().find(|address| self.network.is_primary_family(address))?;
        Some(SocketAddr::new(address, 6443))
    }

    fn agent_image(&self) -> Option<String> {
        self.spec.tunnel.as_ref()?.agent_image.clone()
    }

    /// Reports nothing while the load balancer is pending, because it may get only a hostname, which needs an agent.
    pub(super) fn ignored_agent_image(&self, endpoint: &Endpoint) -> Option<String> {
        let is_ignored = self.agent_image().is_some() && !self.has_agents(endpoint) && !endpoint.is_pending;
        is_ignored.then(|| "spec.tunnel.agentImage: is ignored, because this control plane runs no node agent".into())
    }

    pub(super) fn agent(&self, endpoint: &Endpoint) -> Vec<TenantObject> {
        let image = self.agent_image().unwrap_or(self.pods.helper_image.clone());
        let container = |name: &str, capabilities: &[String], arguments: Vec<String>| {
            let mut container = json!(pod::restricted_container(name, capabilities));
            container["image"] = json!(image);
            container["args"] = json!(arguments);
            container["resources"] = json!(pod::resources_or_default(&self.pods.resources.agent, "5m", "16Mi"));
            container
        };
        let mut arguments = vec!["helper".into(), "agent".into(), format!("--server={}", endpoint.authority())];
        arguments.extend(self.has_tunnel().then(|| "--tunnel".into()));
        arguments.extend(endpoint.agent_address().map(|address| format!("--listen={address}")));
        let mut main = container("agent", &[], arguments);
        main["env"] = json!([{"name": "NODE_ADDRESSES", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}}]);
        let addressing = endpoint.agent_address().map(|address| {
            let arguments = vec!["helper".into(), "add-address".into(), address.ip().to_string()];
            let mut container = container("add-address", &["NET_ADMIN".into()], arguments);
            // Only root can use a capability that is added to a container.
            let context = &mut container["securityContext"];
            context["runAsUser"] = 0.into();
            context["runAsNonRoot"] = false.into();
            [container]
        });
        let mut daemon_set = workload(
            &json!({"k8s-app": AGENT}),
            json!({
                "serviceAccountName": AGENT,
                "priorityClassName": "system-node-critical",
                // The network plugin may need the API before any pod has a network.
                "hostNetwork": true,
                "tolerations": [{"operator": "Exists"}],
                "securityContext": pod::restricted_context(),
                "initContainers": addressing,
                "containers": [main],
            }),
        );
        // A node's new agent opens its tunnels before the old agent stops.
        daemon_set["spec"]["minReadySeconds"] = 5.into();
        daemon_set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}});

        let leases = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["watch"]}]);
        let mut objects = Vec::from(grant(SYSTEM, AGENT, leases, &[("ServiceAccount", AGENT)]));
        objects.push(account(AGENT));
        objects.push(TenantObject::new("apps/v1", "DaemonSet", SYSTEM, AGENT, without_nulls(daemon_set)));
        objects
    }
}
