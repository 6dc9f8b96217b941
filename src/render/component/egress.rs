//! Decides which of the API server's connections go through the tunnel, which leads from its sidecar to the agents on
//! the tenant's nodes.

use http::uri::Authority;
use ipnet::IpNet;
use serde_json::{Map, Value, json};

use super::Process;
use crate::{
    api::{problem::Problem, version::Version},
    pki::AltName,
    render::flags::{Flags, Gate},
};

pub const FILE_FLAG: &str = "egress-selector-config-file";
const ISSUER_FIELD: &str = "egressSelectorType";
const ISSUER_GATE: Gate =
    Gate { name: "StructuredAuthenticationConfigurationEgressSelector", alpha: 34, beta: 34, stable: None };

pub fn check_direct_hosts(field: &str, hosts: &[String]) -> Result<(), Problem> {
    let is_host = |text: &str| !text.contains('*') && AltName::parse(text.trim_matches(['[', ']'])).is_some();
    let has_port = |text: &str| text.parse::<Authority>().is_ok_and(|it| it.port().is_some() && is_host(it.host()));
    let is_valid =
        |text: &String| !text.contains('@') && (is_host(text) || has_port(text) || text.parse::<IpNet>().is_ok());
    let advice = "must be a hostname or an IP address, with or without a port, or a range such as 10.1.0.0/16";
    let invalid = hosts.iter().position(|host| !is_valid(host));
    invalid.map_or(Ok(()), |index| Err(Problem::invalid(format!("{field}[{index}]"), advice)))
}

/// Routes connections to nodes, pods and Services through the sidecar's `socket`, and those to webhooks that are given
/// by URL through its `url_socket`.
pub fn use_tunnel(process: &mut Process, socket: &str, url_socket: Option<&str>) -> Result<(), Problem> {
    const FIELD: &str = "spec.sidecar.tunnel";
    let select = |name: &str, socket: &str| json!({"name": name, "connection": {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": socket}}}});
    let selection = select("cluster", socket);
    let url_selection = url_socket.map(|socket| select("controlplane", socket));
    let user_selections = process.mounted.get(FILE_FLAG).and_then(|file| file["egressSelections"].as_array());
    let has_tunnel = user_selections.is_some_and(|selections| selections.contains(&selection));
    if let Some(cause) = process.flags.overridden_by(FILE_FLAG)
        && !has_tunnel
    {
        process
            .ignored
            .push(format!("{FIELD}: is overridden by {cause}, unless your egressSelections have {selection}"));
    }
    let configuration = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": Value::from_iter([selection].into_iter().chain(url_selection)),
    });
    let path = process.inline_file(FIELD, FILE_FLAG, &configuration)?;
    process.flags.set(FILE_FLAG, path);
    Ok(())
}

/// Checks `egressSelectorType` of each issuer in an AuthenticationConfiguration, after the tunnel is configured.
///
/// The API server rejects a type that its egress selector doesn't define. Such a type is removed, and the issuer is
/// then dialled directly. If the user supplies the selector, every type is kept.
pub fn configure_issuer_egress(process: &Process, field: &str, file: &mut Map<String, Value>) -> Result<(), Problem> {
    let flags = &process.flags;
    let authenticators = file.get_mut("jwt").and_then(Value::as_array_mut);
    for (index, authenticator) in authenticators.into_iter().flatten().enumerate() {
        let Some(issuer) = authenticator.get_mut("issuer").and_then(Value::as_object_mut) else { continue };
        let Some(type_) = issuer.get(ISSUER_FIELD).and_then(Value::as_str) else { continue };
        check_issuer_support(flags, &process.version, format!("{field}.jwt[{index}].issuer"))?;
        // `controlplane` asks for the host cluster's network. The operator defines `cluster` only if there is a tunnel.
        let is_direct = type_ == "controlplane" || (type_ == "cluster" && flags.value(FILE_FLAG).is_none());
        if is_direct && !flags.user_sets(FILE_FLAG) {
            issuer.remove(ISSUER_FIELD);
        }
    }
    Ok(())
}

/// `issuer` is the field path of an issuer that has an `egressSelectorType`.
pub fn check_issuer_support(flags: &Flags, version: &Version, issuer: String) -> Result<(), Problem> {
    if flags.has_feature(&ISSUER_GATE, version) {
        return Ok(());
    }
    let advice = format!("needs version 1.34 or later, with the feature gate {} on", ISSUER_GATE.name);
    Err(Problem::invalid(format!("{issuer}.{ISSUER_FIELD}"), advice))
}
