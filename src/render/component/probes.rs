//! Probes on the component's own container, derived from its final flags.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use k8s_openapi::{
    api::core::v1::{ContainerPort, ExecAction, HTTPGetAction, Probe, TCPSocketAction},
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::Process;
use crate::{
    api::{names, problem::Problem},
    render::flags::Flags,
};

/// A restart on a busy node only adds load, so a component gets this long to start.
const SECONDS_TO_START: i32 = 360;

pub struct Health {
    /// The port that the binary listens on without `--secure-port`.
    pub default_port: u16,
    pub ready: &'static str,
    pub live: &'static str,
    pub access: Access,
}

/// The credentials that a probe needs to read the health paths.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Anonymous,
    /// A static token, which the helper (the operator's binary) generates inside the pod.
    Token,
    /// The probe can't get credentials, so it only checks that the port is open.
    Closed,
}

impl Health {
    /// Describes a client of the API server, that is, the controller manager or the scheduler.
    pub fn of_client(flags: &Flags, default_port: u16, ready: &'static str, live: &'static str) -> Self {
        const OPEN_PATHS: &str = "authorization-always-allow-paths";
        let covers =
            |path: &str, open: &str| open.strip_suffix('*').map_or(open == path, |start| path.starts_with(start));
        let is_open =
            |path| !flags.user_sets(OPEN_PATHS) || flags.items(OPEN_PATHS).iter().any(|open| covers(path, open));
        let access = if is_open(ready) && is_open(live) { Access::Anonymous } else { Access::Closed };
        Self { default_port, ready, live, access }
    }
}

#[derive(Default)]
pub struct Probes {
    pub port: Option<ContainerPort>,
    pub startup: Option<Probe>,
    pub readiness: Option<Probe>,
    pub liveness: Option<Probe>,
    /// The arguments of the init container that installs the helper binary, if the probes need that binary.
    pub helper_arguments: Option<Vec<String>>,
}

pub fn plan(process: &mut Process, health: &Health) -> Result<Probes, Problem> {
    let port = match process.flags.value("secure-port").map(str::parse::<u16>) {
        None => health.default_port,
        Some(Ok(0)) => {
            process
                .ignored
                .push("probes: the pods have no probes, because --secure-port=0 turns the health endpoints off".into());
            return Ok(Probes::default());
        }
        Some(Ok(port)) => port,
        Some(Err(_)) => return Err(Problem::invalid("spec.extraArgs", "--secure-port must be a number up to 65535")),
    };
    let bind_address = process.flags.value("bind-address").and_then(|text| text.parse::<IpAddr>().ok());
    let bind_address = bind_address.filter(|address| !address.is_unspecified());
    // An HTTP probe can't read a token from a file, and the kubelet dials the pod's IP, on which a binary with a
    // specific --bind-address may not listen. In both cases an exec probe runs the helper inside the container.
    let needs_helper = health.access == Access::Token || (bind_address.is_some() && health.access == Access::Anonymous);
    let helper_arguments = needs_helper.then(|| install_helper(process, health.access));

    let action = |path: &str| {
        let target = IntOrString::Int(port.into());
        if needs_helper {
            let address = SocketAddr::new(bind_address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port);
            let program = format!("{}/matryoshka", names::mount_path(PROGRAM_SLOT));
            let mut command = vec![
                program,
                "helper".into(),
                "probe".into(),
                format!("--address={address}"),
                format!("--path={path}"),
            ];
            command.extend((health.access == Access::Token).then(token_directory_flag));
            Probe { exec: Some(ExecAction { command: Some(command) }), ..Default::default() }
        } else if health.access == Access::Closed {
            Probe { tcp_socket: Some(TCPSocketAction { port: target, host: None }), ..Default::default() }
        } else {
            let get = HTTPGetAction {
                path: Some(path.into()),
                port: target,
                scheme: Some("HTTPS".into()),
                ..Default::default()
            };
            Probe { http_get: Some(get), ..Default::default() }
        }
    };
    // The period decides how soon a new pod serves. An exec probe starts a process, so it runs less often.
    let period = if needs_helper { 2 } else { 1 };
    Ok(Probes {
        port: Some(ContainerPort {
            name: Some("https".into()),
            container_port: port.into(),
            protocol: Some("TCP".into()),
            ..Default::default()
        }),
        startup: Some(Probe {
            period_seconds: Some(period),
            timeout_seconds: Some(10),
            failure_threshold: Some(SECONDS_TO_START / period),
            ..action(health.live)
        }),
        readiness: Some(Probe {
            period_seconds: Some(period),
            timeout_seconds: Some(5),
            failure_threshold: Some(3),
            ..action(health.ready)
        }),
        // A component that has started is restarted after failing this probe for one minute.
        liveness: Some(Probe {
            period_seconds: Some(10),
            timeout_seconds: Some(10),
            failure_threshold: Some(6),
            ..action(health.live)
        }),
        helper_arguments,
    })
}

const PROGRAM_SLOT: &str = "helper";
const TOKEN_SLOT: &str = "helper-token";

fn token_directory_flag() -> String {
    format!("--token-directory={}", names::mount_path(TOKEN_SLOT))
}

/// Adds the helper's volumes, and returns the arguments of the init container that fills them. The API server reads
/// only one token file, so the init container merges the user's file with the probe's token.
fn install_helper(process: &mut Process, access: Access) -> Vec<String> {
    process.scratch(PROGRAM_SLOT, names::mount_path(PROGRAM_SLOT), false);
    let mut arguments =
        vec!["helper".into(), "install".into(), format!("--directory={}", names::mount_path(PROGRAM_SLOT))];
    if access == Access::Token {
        process.scratch(TOKEN_SLOT, names::mount_path(TOKEN_SLOT), true);
        arguments.push(token_directory_flag());
        let user_file = process.flags.value("token-auth-file").filter(|path| !path.is_empty());
        arguments.extend(user_file.map(|path| format!("--token-auth-file={path}")));
        process.flags.force("token-auth-file", format!("{}/token.csv", names::mount_path(TOKEN_SLOT)));
    }
    arguments
}
