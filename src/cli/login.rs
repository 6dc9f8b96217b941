//! Whom a kubeconfig is for: the published admin, or a user with a certificate that soon ends.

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
    access::{Access, Published},
    host::Host,
    lifetime,
    terminal::tell,
};
use crate::{
    api::matryoshka::{KeyAlgorithm, Usage},
    pki::{self, Authority, ClientIdentity, Key, Profile},
    render::credentials::succession,
    util::files::secret_files,
};

const SIGNING_PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "Short-lived access", group = clap::ArgGroup::new("whom").multiple(true))]
pub struct Login {
    /// In place of the admin's credential, have the cluster sign a new one for this user. Nothing can revoke it but a rotation.
    #[arg(long, value_parser = subject, value_name = "NAME", group = "whom")]
    user: Option<String>,
    /// One of the user's groups. It may be repeated.
    #[arg(long = "group", value_parser = subject, value_name = "NAME", requires = "user", conflicts_with = "break_glass")]
    groups: Vec<String>,
    /// How long it lasts, from 10m to 8760h. Default: 1h.
    #[arg(long, value_parser = |text: &str| lifetime(text, 10, 8760), value_name = "DURATION", requires = "whom")]
    ttl: Option<SignedDuration>,
    /// Sign it here with the CA's key, for system:masters. It needs neither the operator nor any binding in the cluster.
    #[arg(long, group = "whom")]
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
    pub async fn credential(self, host: &Host, name: &str) -> anyhow::Result<Published> {
        let hosted = host.control_plane(name).await?;
        let (user, groups) = match (self.user, self.break_glass) {
            (None, false) => return Published::read(host, &hosted).await,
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
            true => sign_here(host, name, &profile).await?,
            false => have_signed(host, Published::read(host, &hosted).await?, &profile).await?,
        };
        pki::expiry(&identity.certificate).inspect(|end| tell(format!("The credential of {user} expires at {end}.")));
        Ok(Published::new(host, &hosted, user, identity))
    }
}

async fn sign_here(host: &Host, name: &str, profile: &Profile) -> anyhow::Result<ClientIdentity> {
    let (name, now) = (host.record(name).await?.ca_secret, Timestamp::now());
    let files = secret_files(host.api::<Secret>().get(&name).await?);
    let issue = || {
        let pair = succession::pair(&files)?;
        let authority = succession::trusted(pair.certificate.to_pem().as_bytes(), &files);
        let issued = pki::ensure(profile, Some(&Authority::new(pair, now)?), None, now)?;
        Ok::<_, pki::Error>(ClientIdentity { authority, ..ClientIdentity::of_secret(issued.files) })
    };
    issue().with_context(|| format!("Secret {name:?}"))
}

/// By a CertificateSigningRequest, which the cluster's audit log shows. The key never leaves this machine.
async fn have_signed(host: &Host, admin: Published, profile: &Profile) -> anyhow::Result<ClientIdentity> {
    if profile.groups.contains("system:masters") {
        bail!(
            "--group: no cluster signs for system:masters; use --break-glass, or the group matryoshka:cluster-admins"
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
    let unsigned =
        || format!("the controller manager hasn't signed the request {name}; `matryoshka status` may say why");
    let signed = tokio::time::timeout(SIGNING_PATIENCE, signing).await.ok().with_context(unsigned)??;
    Ok(ClientIdentity {
        certificate: certificate(signed.as_ref()).with_context(unsigned)?,
        key: key.file().into(),
        ..admin.identity
    })
}
