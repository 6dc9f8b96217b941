//! Renders the sidecar container, which sits in front of an API server. It also accepts the tunnels that the agents on
//! the tenant's nodes open, through which the API server reaches those nodes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use k8s_openapi::{
    api::core::v1::{Container, ContainerPort},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{Process, egress};
use crate::{
    api::{
        matryoshka::{SecureServing, Sidecar},
        names,
        problem::Problem,
    },
    render::pod,
};

const PORT: u16 = 7443;
const SOCKET_SLOT: &str = "tunnel";

/// Returns the sidecar arguments that depend on the spec.
pub fn configure(
    process: &mut Process,
    spec: &Sidecar,
    serving: &Option<SecureServing>,
) -> Result<Vec<String>, Problem> {
    let serving = serving.as_ref().ok_or(Problem::invalid("spec.sidecar", "needs spec.secureServing"))?;
    let files = [("ca-file", "ca.crt"), ("tls-cert-file", "tls.crt"), ("tls-private-key-file", "tls.key")];
    process.require("spec.secureServing.secret", &serving.secret.name, files.map(|(_, key)| key.into()).into())?;
    let mut arguments = Vec::from(files.map(|(flag, key)| format!("--{flag}={}/{key}", names::mount_path("tls"))));
    if spec.tunnel {
        let [socket, url_socket] =
            ["egress", "url"].map(|name| format!("{}/{name}.sock", names::mount_path(SOCKET_SLOT)));
        egress::use_tunnel(process, &socket, spec.direct_hosts.as_ref().map(|_| url_socket.as_str()))?;
        process.scratch(SOCKET_SLOT, names::mount_path(SOCKET_SLOT), true);
        arguments.push(format!("--egress-socket={socket}"));
        if let Some(hosts) = &spec.direct_hosts {
            egress::check_direct_hosts("spec.sidecar.directHosts", hosts)?;
            arguments.push(format!("--url-socket={url_socket}"));
            arguments.extend(hosts.iter().map(|host| format!("--direct-host={host}")));
        }
    } else if spec.direct_hosts.is_some() {
        process.ignored.push("spec.sidecar.directHosts: has no effect without the tunnel".into());
    }
    arguments.extend(process.flags.value("audit-policy-file").map(|_| "--alias-clients".into()));
    Ok(arguments)
}

/// Builds the sidecar, which takes over the port name `https` from `main`. It is an ordinary container, because a
/// native sidecar would delay the API server's start.
pub fn container(process: &Process, main: &mut Container, image: &str) -> Result<Option<Container>, Problem> {
    let Some(arguments) = &process.sidecar_arguments else { return Ok(None) };
    let main_port = main.ports.iter_mut().flatten().next().filter(|port| port.container_port != i32::from(PORT));
    let main_port = main_port.ok_or(Problem::invalid(
        "spec.extraArgs",
        format!("with a sidecar, the API server's port (--secure-port) can't be 0 or {PORT}"),
    ))?;
    let port = ContainerPort { container_port: PORT.into(), ..main_port.clone() };
    main_port.name = Some("apiserver".into());
    let bind_address = process.flags.value("bind-address").and_then(|text| text.parse::<IpAddr>().ok());
    let bind_address = bind_address.filter(|address| !address.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into());
    let api_server = SocketAddr::new(bind_address, main_port.container_port.try_into().unwrap_or_default());

    // A ResourceQuota that requires a limit on the API server requires one on the sidecar too.
    let main_limits = main.resources.iter().flat_map(|resources| &resources.limits).flatten();
    let limit = |(name, _): (&String, _)| {
        let (_, amount) = [("cpu", "1"), ("memory", "256Mi")].into_iter().find(|(known, _)| known == name)?;
        Some((name.clone(), Quantity(amount.into())))
    };
    let mut resources = pod::requests("5m", "16Mi");
    resources.limits = Some(main_limits.filter_map(limit).collect());
    resources.limits.take_if(|limits| limits.is_empty());

    let command = ["helper".into(), "sidecar".into(), format!("--port={PORT}"), format!("--api-server={api_server}")];
    let mounts = process.mounts.iter().filter(|mount| ["tls", SOCKET_SLOT].map(names::volume).contains(&mount.name));
    Ok(Some(Container {
        image: Some(image.into()),
        args: Some(command.into_iter().chain(arguments.clone()).collect()),
        ports: Some(vec![port]),
        volume_mounts: Some(mounts.cloned().collect()),
        resources: Some(process.sidecar_resources.clone().unwrap_or(resources)),
        ..pod::restricted_container("matryoshka-sidecar", &[])
    }))
}
