//! `matryoshka join-command`: creates a bootstrap token in a tenant, and prints the `kubeadm join` command for it.

use anyhow::{Context, ensure};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{Api, api::PostParams};
use serde_json::json;

use super::{
    Format,
    access::{Access, TenantCredential},
    object_name,
    terminal::{self, tell},
};
use crate::{client::HostCluster, render::token, util::encoding::to_yaml};

#[derive(clap::Args)]
#[command(after_help = "The worker needs kubeadm, a kubelet and a container runtime. Run the command on it as root.")]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// How long the token is valid, from 1m to 168h. Workers that have already joined no longer need it.
    #[arg(long, default_value = "1h", value_parser = |text: &str| super::parse_ttl(text, 1, 168), value_name = "DURATION")]
    ttl: SignedDuration,
    /// Print cloud-init user data that runs the command.
    #[arg(long, conflicts_with = "output")]
    cloud_init: bool,
    /// Print the endpoint, token, CA hash and command as YAML or JSON.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(Arguments { name, ttl, cloud_init, output }: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let control_plane = host.control_plane(&name).await?;
    let status_hint = format!("See: matryoshka status {name} -n {}", host.namespace);
    let url = control_plane
        .status
        .details
        .endpoint
        .as_ref()
        .with_context(|| format!("{name} has no endpoint yet. {status_hint}"))?;
    let endpoint = url.trim_start_matches("https://");
    // The endpoint comes from the status, and goes into a command that the user runs as root.
    let is_safe = |c: char| c.is_ascii_alphanumeric() || ".-:[]".contains(c);
    ensure!(
        endpoint.chars().all(is_safe) && !endpoint.starts_with('-'),
        "{url:?} is not a valid endpoint. {status_hint}"
    );
    let credential = TenantCredential::read(&host, &control_plane).await?;
    let hash = token::authority_hash(&credential.identity.authority).context("the admin kubeconfig has no CA")?;

    let expiry = Timestamp::from_second((Timestamp::now() + ttl).as_second())?;
    let (token, secret) = token::mint("Made by matryoshka join-command", expiry)?;
    let access = Access::open(&host, &credential, true).await?;
    Api::namespaced(access.client().await?, "kube-system").create(&PostParams::default(), &secret).await?;
    if endpoint.contains(".svc:") {
        tell(format!("warning: only workers in the host cluster can reach {endpoint}. For others, set spec.expose"));
    }
    let command = ["kubeadm", "join", endpoint, "--token", &token, "--discovery-token-ca-cert-hash", &hash];
    if let Some(format) = output {
        let parts = json!({"endpoint": endpoint, "token": token, "caCertHash": hash, "expiresAt": expiry.to_string(), "command": command});
        return format.print_one(&parts);
    }
    tell(format!("The token expires at {expiry}."));
    terminal::print_data(&match cloud_init {
        true => format!("#cloud-config\n{}", to_yaml(&json!({"runcmd": [command]}))),
        // Without quotes, a shell would treat the brackets of an IPv6 address as a glob.
        false => {
            command.map(|word| if word.contains('[') { format!("'{word}'") } else { word.into() }).join(" ") + "\n"
        }
    })
}
