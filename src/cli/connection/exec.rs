//! Runs a kubeconfig's exec plugin.

use std::{
    io::{IsTerminal, stdin},
    process::Stdio,
};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    credential::{Credential, Identity, bearer},
    files::{self, text},
};
use crate::util::encoding::without_nulls;

const EXTENSION: &str = "client.authentication.k8s.io/exec";

pub struct Plugin {
    config: Box<ExecConfig>,
    /// The cluster information for the plugin. Null unless `provideClusterInfo` is set.
    cluster: Value,
}

impl Plugin {
    pub fn new(exec: &Value, cluster: &Value) -> anyhow::Result<Self> {
        let config: Box<ExecConfig> = serde_path_to_error::deserialize(without_nulls(exec.clone())).context("exec")?;
        let mut extensions = cluster["extensions"].as_array().into_iter().flatten();
        let cluster_info = json!({
            "server": cluster["server"],
            "tls-server-name": cluster["tls-server-name"],
            "insecure-skip-tls-verify": cluster["insecure-skip-tls-verify"],
            "certificate-authority-data": files::data_or_file(cluster, "certificate-authority")?.map(|bytes| BASE64_STANDARD.encode(bytes)),
            "proxy-url": cluster["proxy-url"],
            "disable-compression": cluster["disable-compression"],
            "config": extensions.find(|entry| entry["name"] == EXTENSION).map(|entry| &entry["extension"]),
        });
        Ok(Self { cluster: if config.provide_cluster_info { cluster_info } else { Value::Null }, config })
    }

    /// Errors name only the command, because its arguments and its output may contain secrets.
    pub async fn run(&self) -> anyhow::Result<Credential> {
        let ExecConfig { command, args, env, interactive_mode, install_hint, api_version, .. } = &*self.config;
        let program = command.as_deref().context("command: is required")?;
        let is_interactive = *interactive_mode != Some(ExecInteractiveMode::Never) && stdin().is_terminal();
        ensure!(
            is_interactive || *interactive_mode != Some(ExecInteractiveMode::Always),
            "interactiveMode: {program} needs a terminal on standard input"
        );
        let spec = json!({"interactive": is_interactive, "cluster": self.cluster});
        let request = without_nulls(json!({"apiVersion": api_version, "kind": "ExecCredential", "spec": spec}));
        let variables = env.iter().flatten();
        let child =
            Command::new(program)
                .args(args.iter().flatten())
                .envs(variables.filter_map(|variable| {
                    Some((variable.get("name")?, variable.get("value").map_or("", String::as_str)))
                }))
                .env("KUBERNETES_EXEC_INFO", request.to_string())
                .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
                .stdout(Stdio::piped())
                .spawn();
        let hint = install_hint.as_ref().map(|hint| format!(" ({})", hint.trim())).unwrap_or_default();
        let output = child.with_context(|| format!("couldn't run {program}{hint}"))?.wait_with_output().await?;
        ensure!(output.status.success(), "{program} failed with {}", output.status);
        let response = files::parse(&output.stdout).ok().and_then(|mut documents| documents.pop()).unwrap_or_default();
        credential(&response["status"]).with_context(|| format!("the output of {program}"))
    }
}

fn credential(status: &Value) -> anyhow::Result<Credential> {
    let authorization = text(status, "token").map(bearer).transpose()?;
    let identity = text(status, "clientCertificateData").zip(text(status, "clientKeyData"));
    let identity = identity.map(|(certificate, key)| Identity { certificate: certificate.into(), key: key.into() });
    ensure!(
        authorization.is_some() || identity.is_some(),
        "must be an ExecCredential whose status has a token, or a certificate and its key"
    );
    let renew_at = text(status, "expirationTimestamp").map(str::parse::<Timestamp>).transpose();
    Ok(Credential { authorization, identity, renew_at: renew_at.context("status.expirationTimestamp")? })
}
