//! Loads the credential of a kubeconfig's user: from its fields, an exec plugin or an OIDC provider.

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{
    exec::Plugin,
    files::{Selection, data_or_file, text},
    oidc::Provider,
};

/// How often to read credential files again. They can change while we run, as a service account's token does.
const FILE_REREAD_INTERVAL: SignedDuration = SignedDuration::from_secs(60);

/// A client certificate and its key, both in PEM.
#[derive(PartialEq)]
pub struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

pub struct Credential {
    pub authorization: Option<HeaderValue>,
    pub identity: Option<Identity>,
    /// If `None`, the credential is used until the server rejects it.
    pub renew_at: Option<Timestamp>,
}

impl Credential {
    pub fn needs_renewal(&self) -> bool {
        self.renew_at.is_some_and(|time| time <= Timestamp::now())
    }

    pub fn expire(&mut self) {
        self.renew_at = Some(Timestamp::MIN);
    }
}

pub enum Source {
    /// A kubeconfig's user entry with a token, a password or a certificate, or with the paths of files that hold them.
    Fields(Value),
    Exec(Plugin),
    /// The provider, and the user entry. If the entry has a certificate, it is presented beside the provider's token.
    Oidc(Provider, Value),
}

impl Source {
    /// Follows kubectl's precedence: a token or password overrides any plugin, and a certificate overrides `exec`.
    pub fn new(Selection { cluster, user, user_name, user_file, .. }: Selection) -> anyhow::Result<Self> {
        let has_any = |fields: &[&str]| fields.iter().any(|field| text(&user, field).is_some());
        let has_header = has_any(&["token", "tokenFile", "username"]);
        let has_certificate = has_any(&["client-certificate", "client-certificate-data"]);
        Ok(match text(&user["auth-provider"], "name") {
            _ if has_header => Self::Fields(user),
            Some("oidc") => Self::Oidc(Provider::new(&user, user_name, user_file), user),
            Some(other) => bail!("auth-provider: kubectl no longer supports {other:?}; use the provider's exec plugin"),
            None if user["exec"].is_object() && !has_certificate => Self::Exec(Plugin::new(&user["exec"], &cluster)?),
            None => Self::Fields(user),
        })
    }

    pub async fn fetch(&mut self) -> anyhow::Result<Credential> {
        match self {
            Self::Fields(user) => {
                let renew_at = Some(Timestamp::now() + FILE_REREAD_INTERVAL);
                Ok(Credential { authorization: authorization(user)?, identity: identity(user)?, renew_at })
            }
            Self::Exec(plugin) => plugin.run().await.context("exec"),
            Self::Oidc(provider, user) => {
                let (token, renew_at) = provider.token().await.context("auth-provider")?;
                Ok(Credential { authorization: Some(bearer(&token)?), identity: identity(user)?, renew_at })
            }
        }
    }
}

/// Prefers `tokenFile`, whose token may have been renewed. `token` is the fallback if that file can't be read.
fn authorization(user: &Value) -> anyhow::Result<Option<HeaderValue>> {
    let read = |path| std::fs::read_to_string(path).with_context(|| format!("tokenFile: couldn't read {path}"));
    match (text(user, "tokenFile").map(read), text(user, "token"), text(user, "username")) {
        (Some(Ok(token)), ..) => bearer(&token).map(Some),
        (_, Some(token), _) => bearer(token).map(Some),
        (Some(Err(error)), ..) => Err(error),
        (None, None, name) => name.map(|name| basic(name, text(user, "password").unwrap_or_default())).transpose(),
    }
}

fn identity(user: &Value) -> anyhow::Result<Option<Identity>> {
    let Some(certificate) = data_or_file(user, "client-certificate")? else { return Ok(None) };
    let key = data_or_file(user, "client-key")?.context("client-key: is required with client-certificate")?;
    Ok(Some(Identity { certificate, key }))
}

pub fn bearer(token: &str) -> anyhow::Result<HeaderValue> {
    header(format!("Bearer {}", token.trim()))
}

pub fn basic(user: &str, password: &str) -> anyhow::Result<HeaderValue> {
    header(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

fn header(text: String) -> anyhow::Result<HeaderValue> {
    let mut value = HeaderValue::try_from(text).context("the token must be one line of text")?;
    value.set_sensitive(true);
    Ok(value)
}
