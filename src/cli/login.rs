//! Chooses a kubeconfig's credential: the admin's, or a new short-lived certificate for a user.

use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::{
    ByteString,
    api::{certificates::v1::CertificateSigningRequest, core::v1::Secret},
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    runtime::wait::await_condition,
};
use serde_json::json;

use super::{
    access::{Access, TenantCredential},
    parse_ttl,
    terminal::tell,
};
use crate::{
    api::matryoshka::{KeyAlgorithm, Usage},
    client::HostCluster,
    pki::{self, Authority, ClientIdentity, Key, Profile},
    render::credentials::key_rotation,
    util::files::secret_files,
};

const SIGNING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "Short-lived access", group = clap::ArgGroup::new("subject").multiple(true))]
pub struct Login {
    /// Have the tenant cluster sign a certificate for this user. Only a CA rotation can revoke it.
    #[arg(long, value_parser = subject, value_name = "NAME", group = "subject")]
    user: Option<String>,
    /// A group of the user. May be repeated.
    #[arg(long = "group", value_parser = subject, value_name = "NAME", requires = "user", conflicts_with = "break_glass")]
    groups: Vec<String>,
    /// How long the certificate is valid, from 10m to 8760h. Default: 1h.
    #[arg(long, value_parser = |text: &str| parse_ttl(text, 10, 8760), value_name = "DURATION", requires = "subject")]
    ttl: Option<SignedDuration>,
    /// Sign a system:masters certificate locally with the CA's key. Needs neither the operator nor RBAC bindings.
    #[arg(long, group = "subject")]
    break_glass: bool,
}

fn subject(text: &str) -> anyhow::Result<String> {
    anyhow::ensure!(
        !text.is_empty() && text.len() <= 256 && !text.contains(char::is_control),
        "give one line of at most 256 bytes"
    );
    Ok(text.into())
}

impl Login {
    pub async fn credential(self, host: &HostCluster, name: &str) -> anyhow::Result<TenantCredential> {
        let control_plane = host.control_plane(name).await?;
        let (user, groups) = match (self.user, self.break_glass) {
            (None, false) => return TenantCredential::read(host, &control_plane).await,
            (Some(user), false) => (user, self.groups),
            (user, true) => (user.unwrap_or("break-glass".into()), vec!["system:masters".into()]),
        };
        let profile = Profile {
            common_name: user.clone(),
            groups: groups.into_iter().collect(),
            usages: [Usage::Client].into(),
            duration: self.ttl.unwrap_or(SignedDuration::from_hours(1)),
            ..Profile::lasting(false, KeyAlgorithm::default(), "", &None, SignedDuration::ZERO)?
        };
        let identity = match self.break_glass {
            true => sign_locally(host, name, &profile).await?,
            false => sign_in_cluster(host, TenantCredential::read(host, &control_plane).await?, &profile).await?,
        };
        pki::expiry(&identity.certificate)
            .inspect(|time| tell(format!("The certificate for {user} expires at {time}.")));
        Ok(TenantCredential::new(host, &control_plane, user, identity))
    }
}

/// Signs with the key from the CA's Secret, so the tenant's API need not be running.
async fn sign_locally(host: &HostCluster, name: &str, profile: &Profile) -> anyhow::Result<ClientIdentity> {
    let secret_name = host.record(name).await?.cluster.ca_secret;
    let now = Timestamp::now();
    let cure = "--break-glass needs the right to read the CA's key. Ask an administrator of this namespace";
    let files = match host.api::<Secret>().get(&secret_name).await {
        Err(kube::Error::Api(status)) if status.code == 403 => bail!("{cure}: {}", status.message),
        secret => secret_files(secret?),
    };
    let issue = || {
        let pair = key_rotation::pair(&files)?;
        let authority = key_rotation::trusted(pair.certificate.to_pem().as_bytes(), &files);
        let issued = pki::ensure(profile, Some(&Authority::new(pair, now)?), None, now)?;
        Ok::<_, pki::Error>(ClientIdentity { authority, ..ClientIdentity::of_secret(issued.files) })
    };
    issue().with_context(|| format!("Secret {secret_name:?}"))
}

/// Uses a CertificateSigningRequest, so that the cluster's audit log records it. The key never leaves this machine.
async fn sign_in_cluster(
    host: &HostCluster,
    admin: TenantCredential,
    profile: &Profile,
) -> anyhow::Result<ClientIdentity> {
    if profile.groups.contains("system:masters") {
        bail!(
            "--group: Kubernetes won't sign for system:masters; use --break-glass or --group matryoshka:cluster-admins"
        );
    }
    let key = Key::generate(profile.algorithm)?;
    let requests = Api::<CertificateSigningRequest>::all(Access::open(host, &admin, true).await?.client().await?);
    let spec = json!({
        "request": ByteString(pki::signing_request(profile, &key)?.into()),
        "signerName": "kubernetes.io/kube-apiserver-client",
        "usages": ["digital signature", "client auth"],
        "expirationSeconds": profile.duration.as_secs(),
    });
    let request = serde_json::from_value(json!({"metadata": {"generateName": "matryoshka-"}, "spec": spec}))?;
    let name = requests.create(&PostParams::default(), &request).await?.name_any();
    let approval =
        json!({"status": {"conditions": [{"type": "Approved", "status": "True", "reason": "MatryoshkaKubeconfig"}]}});
    requests.patch_approval(&name, &PatchParams::default(), &Patch::Merge(approval)).await?;
    let certificate =
        |request: Option<&CertificateSigningRequest>| Some(request?.status.as_ref()?.certificate.clone()?.0);
    let signing =
        await_condition(requests, &name, |request: Option<&CertificateSigningRequest>| certificate(request).is_some());
    let unsigned = || format!("the controller manager hasn't signed the CSR {name}; see: matryoshka status NAME");
    let signed = tokio::time::timeout(SIGNING_TIMEOUT, signing).await.ok().with_context(unsigned)??;
    Ok(ClientIdentity {
        certificate: certificate(signed.as_ref()).with_context(unsigned)?,
        key: key.file().into(),
        ..admin.identity
    })
}
