//! A host's validated SSH address and credentials. No I/O.

use k8s_openapi::ByteString;
use russh::keys::{PrivateKey, PublicKey, decode_secret_key, ssh_key::Kdf};

use crate::{
    api::{
        devops::Host,
        names,
        problem::{Problem, Reason},
    },
    pki::AltName,
    render::inputs::{Source, SourceKind},
    util::{files::Files, hash::sha256},
};

/// Limits the CPU time spent on decrypting a key. Each round takes milliseconds, and ssh-keygen's default is 24.
const MAX_KEY_ROUNDS: u32 = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub host: AltName,
    pub port: u16,
}

impl Address {
    pub fn new(host: &Host, field: &str) -> Result<Self, Problem> {
        let field = format!("{field}.ip");
        // The CRD's schema limits the port to this type's range.
        let port = host.port.unwrap_or(22).try_into().unwrap_or_default();
        let address = Self { host: AltName::checked(&field, &host.ip)?, port };
        names::check_object_name(field, &address.node_name()).map(|()| address)
    }

    pub fn node_name_of(ip: &str, field: &str) -> Result<String, Problem> {
        Self::new(&Host { ip: ip.into(), ..Default::default() }, field).map(|address| address.node_name())
    }

    pub fn node_name(&self) -> String {
        self.host.to_string().replace(':', "-")
    }
}

/// SSH credentials. The type doesn't implement `Debug`, so that they can't end up in a log.
#[derive(Clone)]
pub struct Login {
    pub address: Address,
    pub(super) user: String,
    pub(super) password: Option<String>,
    private_key: Option<String>,
    passphrase: Option<String>,
    /// The trusted host keys. Empty only for the first connection.
    pub(super) host_keys: Vec<PublicKey>,
}

impl Login {
    /// Returns the Secret that holds the credentials, if the spec names one.
    pub fn source(host: &Host, field: &str) -> Result<Option<Source>, Problem> {
        let field = format!("{field}.credentialsSecret");
        host.credentials_secret.as_ref().map(|secret| Source::new(SourceKind::Secret, &secret.name, &field)).transpose()
    }

    /// Host keys in the spec take precedence over the key that was `pinned` on first use.
    pub fn new(host: &Host, field: &str, secret: Option<&Files>, pinned: Option<&str>) -> Result<Self, Problem> {
        let from_base64 =
            |text: &Option<String>| Some(serde_json::from_value::<ByteString>(text.clone().into()).ok()?.0);
        let credential = |key: &str, inline: Option<Vec<u8>>| {
            let bytes = secret.and_then(|files| files.get(key)).cloned().or(inline)?;
            let text = String::from_utf8_lossy(&bytes);
            Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_string())
                .filter(|text| !text.is_empty())
        };
        let spec_keys: Vec<&str> = host.host_keys.iter().flatten().map(String::as_str).collect();
        let host_key = |(index, text)| {
            let advice = "must be a public key, as in the host's /etc/ssh/ssh_host_ed25519_key.pub";
            parse_host_key(text).ok_or_else(|| Problem::invalid(format!("{field}.hostKeys[{index}]"), advice))
        };
        let host_keys = if spec_keys.is_empty() { pinned.into_iter().collect() } else { spec_keys };
        let login = Self {
            address: Address::new(host, field)?,
            user: host.username.clone().unwrap_or("root".into()),
            password: credential("password", host.password.clone().map(Into::into)),
            private_key: credential("ssh-privatekey", from_base64(&host.private_key)),
            passphrase: credential("passphrase", from_base64(&host.pass_phrase)),
            host_keys: host_keys.into_iter().enumerate().map(host_key).collect::<Result<_, _>>()?,
        };
        match &login.password {
            None if login.private_key.is_none() => Err(Problem::invalid(
                format!("{field}.credentialsSecret"),
                "name a Secret that has the key ssh-privatekey or password",
            )),
            // sudo reads the password as the first line of a script's input, and bash would run any further line.
            Some(password) if password.contains(['\n', '\0']) => {
                Err(Problem::invalid(field, "the password must be one line"))
            }
            _ => Ok(login),
        }
    }

    /// Returns a hash that changes with any field, so that a host's job restarts with new credentials. The hash is
    /// never stored.
    pub fn digest(&self) -> [u8; 32] {
        let Self { address, user, password, private_key, passphrase, host_keys } = self;
        sha256(format!("{:?}", (address, user, password, private_key, passphrase, host_keys)).as_bytes())
    }

    /// Decodes the private key, which is slow with a passphrase. The only encrypted keys that are accepted are
    /// OpenSSH's, whose rounds can be limited in advance, and RSA keys in the old PEM format.
    pub(super) fn key(&self) -> Result<Option<PrivateKey>, Problem> {
        let Some(text) = &self.private_key else { return Ok(None) };
        let text = text.replace('\r', "");
        let key = match PrivateKey::from_openssh(&text) {
            Ok(key) if !key.is_encrypted() => Some(key),
            Ok(key) if matches!(key.kdf(), Kdf::Bcrypt { rounds: ..=MAX_KEY_ROUNDS, .. }) => {
                self.passphrase.as_ref().and_then(|passphrase| key.decrypt(passphrase).ok())
            }
            Ok(_) => None,
            // A second block could be another kind of encrypted key, whose rounds have no limit.
            Err(_) if text.contains("Proc-Type: 4,ENCRYPTED") && text.matches("-----BEGIN").count() == 1 => {
                let is_rsa = text.trim_start().starts_with("-----BEGIN RSA PRIVATE KEY-----");
                let passphrase = if is_rsa { self.passphrase.as_deref() } else { None };
                decode_secret_key(&text, passphrase).ok()
            }
            Err(_) => decode_secret_key(&text, None).ok(),
        };
        let advice = format!(
            "the private key can't be read. Use a key in ssh-keygen's format, with its passphrase and at most {MAX_KEY_ROUNDS} rounds"
        );
        key.map(Some).ok_or(Problem::new(Reason::InvalidSecret, advice))
    }
}

/// Parses a line of a `.pub` file, or the output of `ssh-keyscan`, which starts with the host's name.
fn parse_host_key(text: &str) -> Option<PublicKey> {
    let words: Vec<&str> = text.split_whitespace().collect();
    words.windows(2).find_map(|pair| PublicKey::from_openssh(&pair.join(" ")).ok())
}
