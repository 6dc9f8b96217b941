//! Renders the node agent, a DaemonSet inside the tenant. It opens the tunnel through which the API server reaches
//! nodes, pods and Services. If the API has no IP address that pods can use, the agent also listens on a node-local
//! address, and forwards the traffic of the `kubernetes` Service to the API.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde_json::json;

use super::{
    Endpoint, Plan, TenantObject,
    addons::{SYSTEM, account, workload},
    joining::grant,
};
use crate::{api::names::AGENT, render::pod, util::encoding::without_nulls};

/// The unrouted addresses that an agent can listen on: one from the IETF's reserved IPv4 block, and a unique local IPv6
/// one. An agent that listens adds only the address of the tenant's primary IP family to its node.
const LOCAL_ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 0, 64)), IpAddr::V6(Ipv6Addr::new(0xfd6d, 0x6174, 0x7279, 0, 0, 0, 0, 1))];

impl Endpoint {
    /// Returns the address that the agents must listen on, if the tenant's `kubernetes` Service points to them.
    fn agent_listen_address(&self) -> Option<SocketAddr> {
        self.advertised.filter(|address| LOCAL_ADDRESSES.contains(&address.ip()))
    }
}

impl Plan<'_> {
    pub fn has_tunnel(&self) -> bool {
        self.spec.tunnel.as_ref().and_then(|tunnel| tunnel.enabled) != Some(false)
    }

    pub(super) fn has_agents(&self, endpoint: &Endpoint) -> bool {
        self.has_tunnel() || endpoint.agent_listen_address().is_some()
    }

    /// Returns the address that the tenant's `kubernetes` Service points to when pods reach the API through the agent.
    pub(super) fn node_local_address(&self) -> Option<SocketAddr> {
        let address = LOCAL_ADDRESSES.into_iter().find(|address| self.network.is_primary_family(address))?;
        Some(SocketAddr::new(address, 6443))
    }

    fn agent_image(&self) -> Option<String> {
        self.spec.tunnel.as_ref()?.agent_image.clone()
    }

    /// Returns a note if `agentImage` has no effect. There is no note while the load balancer is pending, because a
    /// load balancer that gets only a hostname makes the agent necessary.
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
        arguments.extend(endpoint.agent_listen_address().map(|address| format!("--listen={address}")));
        let main = container("agent", &[], arguments);
        let init_containers = endpoint.agent_listen_address().map(|address| {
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
                "initContainers": init_containers,
                "containers": [main],
            }),
        );
        // A node's new agent opens its tunnels before the old agent stops.
        daemon_set["spec"]["minReadySeconds"] = 5.into();
        daemon_set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}});

        // The agent finds each API server to open a tunnel to by watching the Leases that those servers renew.
        let lease_rules = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["watch"]}]);
        let mut objects = Vec::from(grant(SYSTEM, AGENT, lease_rules, &[("ServiceAccount", AGENT)]));
        // The sidecar lists the Nodes with an agent's token, to learn which agent may carry a connection to a kubelet.
        let node_rules = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}]);
        objects.extend(grant(None, AGENT, node_rules, &[("ServiceAccount", AGENT)]));
        objects.push(account(AGENT));
        objects.push(TenantObject::new("apps/v1", "DaemonSet", SYSTEM, AGENT, without_nulls(daemon_set)));
        objects
    }
}
