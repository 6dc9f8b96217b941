//! The API server's authentication flags, and what they leave open to the kubelet's probes.

use serde_json::{Map, Value, json};

use super::{Process, probes::Access};
use crate::{
    api::{
        matryoshka::{Authentication, ServiceAccountTokens},
        problem::Problem,
    },
    render::flags::{Flags, is_true},
};

const FIELD: &str = "spec.authentication.configuration";
pub const FILE_FLAG: &str = "authentication-config";
const HEALTH_PATHS: [&str; 3] = ["/healthz", "/livez", "/readyz"];

pub fn configure(
    process: &mut Process,
    spec: &Authentication,
    tokens: &ServiceAccountTokens,
) -> Result<Access, Problem> {
    for issuer in [&tokens.issuer].into_iter().chain(&tokens.accepted_issuers) {
        process.flags.set("service-account-issuer", issuer);
    }
    process.flags.set("enable-bootstrap-token-auth", spec.bootstrap_token);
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
        process.selected(&format!("spec.{field}"), slot, selector, flag)?;
    }

    let file_opens_health = configuration_file(process, spec)?;
    if !file_opens_health {
        process.flags.set("anonymous-auth", spec.anonymous);
    }
    let flags = &process.flags;
    // With neither flag, the binary lets anonymous requests in; a user's own file may not.
    let flag_opens_health = flags.value("anonymous-auth").map_or(!flags.user_sets(FILE_FLAG), is_true);
    let is_open = (file_opens_health || flag_opens_health) && !authorises_everyone(flags);
    Ok(if is_open { Access::Anonymous } else { Access::Token })
}

/// The binary turns anonymous requests off when nothing would limit them.
fn authorises_everyone(flags: &Flags) -> bool {
    let modes = flags.items("authorization-mode");
    modes.contains(&"AlwaysAllow") || (modes.is_empty() && !flags.user_sets("authorization-config"))
}

/// Renders the AuthenticationConfiguration if one is needed. True if it governs anonymous requests.
fn configuration_file(process: &mut Process, spec: &Authentication) -> Result<bool, Problem> {
    let (flags, version) = (&process.flags, &process.version);
    if flags.user_sets_any(|name| name == FILE_FLAG || name.starts_with("oidc-")) || flags.user_removes(FILE_FLAG) {
        if spec.configuration.is_some() {
            process.ignored.push(format!("{FIELD}: gives way to --{FILE_FLAG} or --oidc-* in extraArgs or removeArgs"));
        }
        return Ok(false);
    }
    if spec.configuration.is_some() && !version.since(30) {
        return Err(Problem::invalid(FIELD, "needs version 1.30 or later"));
    }
    let gated_off = flags.items("feature-gates").iter().filter_map(|gate| gate.split_once('=')).any(|(name, value)| {
        ["AnonymousAuthConfigurableEndpoints", "StructuredAuthenticationConfiguration", "AllBeta"].contains(&name)
            && !is_true(value)
    });
    let opens_health = version.since(32)
        && !spec.anonymous
        && !gated_off
        && !flags.user_sets("anonymous-auth")
        && !authorises_everyone(flags);

    let mut file = spec.configuration.clone().unwrap_or_default();
    if opens_health {
        open_health_paths(&mut file)?;
    } else if file.contains_key("anonymous") {
        let cure = "needs version 1.32 or later with its feature gates on, an authorisation mode, and neither \
                    spec.authentication.anonymous nor --anonymous-auth";
        return Err(Problem::invalid(format!("{FIELD}.anonymous"), cure));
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
    let theirs = file.remove("anonymous").map(serde_json::from_value::<Anonymous>).transpose();
    let theirs = theirs.map_err(|error| Problem::invalid(&field, error))?.unwrap_or_default();
    match (theirs.enabled, theirs.conditions.is_empty()) {
        (Some(true), true) => {
            return Err(Problem::invalid(field, "list paths in conditions, or set spec.authentication.anonymous"));
        }
        (Some(false), false) => return Err(Problem::invalid(field, "remove conditions, or enabled: false")),
        _ => {}
    }
    let ours =
        HEALTH_PATHS.map(|path| json!({"path": path})).into_iter().filter(|path| !theirs.conditions.contains(path));
    let conditions: Value = ours.chain(theirs.conditions.iter().cloned()).collect();
    file.insert("anonymous".into(), json!({"enabled": true, "conditions": conditions}));
    Ok(())
}
