//! Sets the API server's authentication flags, and decides how the kubelet's probes can reach the health endpoints.

use serde_json::{Map, Value, json};

use super::{Process, authorization::allows_everyone, egress, probes::Access};
use crate::{
    api::{
        matryoshka::{Authentication, ServiceAccountTokens},
        problem::Problem,
        version::Version,
    },
    render::flags::{Flags, Gate, is_true},
};

const FIELD: &str = "spec.authentication.configuration";
pub const FILE_FLAG: &str = "authentication-config";
const HEALTH_PATHS: [&str; 3] = ["/healthz", "/livez", "/readyz"];
const FILE_GATE: Gate = Gate { name: "StructuredAuthenticationConfiguration", alpha: 29, beta: 30, stable: Some(34) };
const PATHS_GATE: Gate = Gate { name: "AnonymousAuthConfigurableEndpoints", alpha: 31, beta: 32, stable: Some(34) };

pub fn configure(
    process: &mut Process,
    spec: &Authentication,
    tokens: &ServiceAccountTokens,
) -> Result<Access, Problem> {
    process
        .flags
        .set_issuers("spec.serviceAccount.issuer", [&tokens.issuer].into_iter().chain(&tokens.accepted_issuers));
    process.flags.set_switch("enable-bootstrap-token-auth", "spec.authentication.bootstrapToken", spec.bootstrap_token);
    for (field, slot, selector, flag) in [
        (
            "serviceAccount.keySecret",
            "service-account-key",
            Some(&tokens.key_secret),
            ("service-account-key-file", "tls.key"),
        ),
        (
            "serviceAccount.signingKeySecret",
            "service-account-skey",
            Some(&tokens.signing_key_secret),
            ("service-account-signing-key-file", "tls.key"),
        ),
        ("authentication.tokenSecret", "token", spec.token_secret.as_ref(), ("token-auth-file", "token.csv")),
        (
            "authentication.clientCertificateSecret",
            "client-ca",
            spec.client_certificate_secret.as_ref(),
            ("client-ca-file", "ca.crt"),
        ),
    ] {
        process.selected_secret(&format!("spec.{field}"), slot, selector, flag)?;
    }

    let file_opens_health = configuration_file(process, spec)?;
    // The API server rejects --anonymous-auth if its configuration file has an `anonymous` section.
    if process.mounted.get(FILE_FLAG).is_some_and(|file| !file["anonymous"].is_null()) {
        let note = format!("spec.authentication.anonymous: is overridden by `anonymous` in the file of --{FILE_FLAG}");
        process.ignored.extend(spec.anonymous.then_some(note));
    } else if !file_opens_health {
        process.flags.set_switch("anonymous-auth", "spec.authentication.anonymous", spec.anonymous);
    }
    let flags = &process.flags;
    // With neither flag, the API server allows anonymous requests. A user's configuration file may forbid them.
    let flag_opens_health = flags.value("anonymous-auth").map_or(!flags.user_sets(FILE_FLAG), is_true);
    // If it authorizes every request (AlwaysAllow), the API server turns anonymous requests off.
    let is_open = (file_opens_health || flag_opens_health) && !allows_everyone(flags);
    Ok(if is_open { Access::Anonymous } else { Access::Token })
}

/// Whether an AuthenticationConfiguration can open single paths to anonymous requests.
pub fn can_limit_anonymous_paths(flags: &Flags, version: &Version) -> bool {
    flags.has_feature(&FILE_GATE, version) && flags.has_feature(&PATHS_GATE, version)
}

/// Renders the AuthenticationConfiguration if one is needed. Returns whether the file opens the health paths.
fn configuration_file(process: &mut Process, spec: &Authentication) -> Result<bool, Problem> {
    let (flags, version) = (&process.flags, &process.version);
    // The user's flags win. The API server refuses --oidc-* flags together with a configuration file.
    if flags.user_sets_any(|name| name == FILE_FLAG || name.starts_with("oidc-")) || flags.user_removes(FILE_FLAG) {
        if spec.configuration.is_some() {
            process
                .ignored
                .push(format!("{FIELD}: is overridden by --{FILE_FLAG} or --oidc-* in extraArgs or removeArgs"));
        }
        return Ok(false);
    }
    if spec.configuration.is_some() && !(version.since(30) && flags.has_feature(&FILE_GATE, version)) {
        let advice = format!("needs version 1.30 or later, with the feature gate {} on", FILE_GATE.name);
        return Err(Problem::invalid(FIELD, advice));
    }
    // The kubelet's probes have no credentials, so the file opens only the health paths to anonymous requests. It can't
    // if the user has set anonymous access, or if AlwaysAllow makes the API server turn that access off.
    let opens_health = can_limit_anonymous_paths(flags, version)
        && !spec.anonymous
        && !flags.user_sets("anonymous-auth")
        && !allows_everyone(flags);

    let mut file = spec.configuration.clone().unwrap_or_default();
    egress::configure_issuer_egress(process, FIELD, &mut file)?;
    if opens_health {
        open_health_paths(&mut file)?;
    } else if file.contains_key("anonymous") {
        let advice = "needs version 1.32 or later with its feature gates on, an authorisation mode, and neither \
                    spec.authentication.anonymous nor --anonymous-auth";
        return Err(Problem::invalid(format!("{FIELD}.anonymous"), advice));
    }
    if !file.is_empty() {
        let api_version = if version.since(34) { "v1" } else { "v1beta1" };
        file.entry("apiVersion").or_insert(format!("apiserver.config.k8s.io/{api_version}").into());
        file.entry("kind").or_insert("AuthenticationConfiguration".into());
        process.inline(FIELD, FILE_FLAG, &file.into())?;
    }
    Ok(opens_health)
}

fn open_health_paths(file: &mut Map<String, Value>) -> Result<(), Problem> {
    #[derive(Default, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Anonymous {
        enabled: Option<bool>,
        conditions: Vec<Value>,
    }
    let field = format!("{FIELD}.anonymous");
    let anonymous = file.remove("anonymous").map(serde_json::from_value::<Anonymous>).transpose();
    let anonymous = anonymous.map_err(|error| Problem::invalid(&field, error))?.unwrap_or_default();
    match (anonymous.enabled, anonymous.conditions.is_empty()) {
        (Some(true), true) => {
            let advice = "`enabled: true` needs paths in conditions. To allow anonymous requests on every path, remove \
                          this field and set spec.authentication.anonymous to true";
            return Err(Problem::invalid(field, advice));
        }
        (Some(false), false) => return Err(Problem::invalid(field, "remove either conditions or `enabled: false`")),
        _ => {}
    }
    let health =
        HEALTH_PATHS.map(|path| json!({"path": path})).into_iter().filter(|path| !anonymous.conditions.contains(path));
    let conditions: Value = health.chain(anonymous.conditions.iter().cloned()).collect();
    file.insert("anonymous".into(), json!({"enabled": true, "conditions": conditions}));
    Ok(())
}
