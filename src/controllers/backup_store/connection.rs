//! Creates and reads the Secrets of the platform's backup store, and connects to the store with them.

use anyhow::Context;
use k8s_openapi::{
    api::core::v1::{Secret, Service},
    jiff::{SignedDuration, Timestamp},
};
use kube::{Api, api::PostParams, core::ObjectMeta};

use crate::{
    api::matryoshka::{KeyAlgorithm, Usage},
    backup::{
        Client, Keys, Mount,
        protocol::{TOKEN_FILE, URL_FILE, directory_token},
    },
    pki::{self, AltName, Profile},
    render::{backup::StoreSettings, control_plane::ServiceAddresses, secret},
    runtime::Runtime,
    util::{
        files::{Files, secret_files},
        hash::short_hash,
    },
};

/// Clients trust this one certificate and no CA, so its expiry would protect nothing. Deleting its Secret replaces it.
const CERTIFICATE_LIFETIME: &str = "876000h";

/// Holds the fingerprint of the platform's key in each Backup's Secret, so that a restarted operator notices a new key.
const PLATFORM_KEY_FILE: &str = "platform-key-fingerprint";

pub struct Connection {
    pub client: Client,
    /// The platform's key, which encrypts each backup's own key.
    pub keys: Keys,
    /// Tells this installation from another that uses the same bucket. It is the UID of the store's namespace.
    pub installation: String,
    pub version: String,
    url: String,
    authority: Vec<u8>,
    token: String,
}

impl Connection {
    pub async fn open(runtime: &Runtime, store: &StoreSettings) -> anyhow::Result<Self> {
        let secrets = runtime.beside_store(store);
        let serving = ensure_secret(&secrets, &store.serving_secret(), || serving_files(store)).await?;
        let new_key = || {
            tracing::warn!(
                "generating the backups' key in Secret {:?}; keep a copy outside this cluster",
                store.key_secret()
            );
            Ok([(Mount::KEY_FILE.into(), Keys::generate_file().into())].into())
        };
        let mut key_files = secret_files(ensure_secret(&secrets, &store.key_secret(), new_key).await?);
        let keys = Keys::parse(&key_files.remove(Mount::KEY_FILE).unwrap_or_default())
            .with_context(|| format!("Secret {:?} needs the platform's age key under `key`", store.key_secret()))?;

        let installation = runtime.namespace_uid(&store.namespace).await.context("couldn't read its namespace")?;
        let mut files = secret_files(serving);
        let mut file = |name: &str| {
            files.remove(name).with_context(|| format!("Secret {:?} lacks {name}; delete it", store.serving_secret()))
        };
        let authority = file(Mount::AUTHORITY_FILE)?;
        let token = String::from_utf8(file(TOKEN_FILE)?)?.trim().to_string();
        let service: Service =
            runtime.beside_store(store).get(&store.name).await.context("couldn't read its Service")?;
        let address = ServiceAddresses::of(&service).address().context("the backup store's Service has no address")?;
        let url = store.url();
        let client = Client::new(&url, &authority, token.clone(), Some(address))?;
        let fingerprint = keys.fingerprints().next().unwrap_or_default();
        let version = short_hash([&authority, format!("{token} {fingerprint}").as_bytes()].concat(), 8);
        Ok(Self { client, keys, installation, version, url, authority, token })
    }

    /// Returns the files with which a job reads and writes the backup at `path`.
    pub fn job_files(&self, path: &str, key: Vec<u8>) -> Files {
        let files = [
            (Mount::KEY_FILE, key),
            (URL_FILE, self.url.clone().into()),
            (TOKEN_FILE, directory_token(&self.token, path).into()),
            (Mount::AUTHORITY_FILE, self.authority.clone()),
            (PLATFORM_KEY_FILE, self.keys.fingerprints().next().unwrap_or_default().into()),
        ];
        files.map(|(name, file)| (name.into(), file)).into()
    }
}

/// The operator generates these Secrets, because a GitOps tool would see a chart's random values as drift. They have no
/// owner, so that they outlive an uninstall. If two operators race, one fails, and finds the Secret when it retries.
async fn ensure_secret(
    secrets: &Api<Secret>,
    name: &str,
    generate: impl FnOnce() -> anyhow::Result<Files>,
) -> anyhow::Result<Secret> {
    if let Some(existing) = secrets.get_opt(name).await.with_context(|| format!("couldn't read Secret {name:?}"))? {
        return Ok(existing);
    }
    let new = secret(&ObjectMeta::default(), name, "Opaque", generate()?);
    let created = secrets.create(&PostParams::default(), &new).await;
    created.inspect(|_| tracing::info!("Created Secret {name:?}")).with_context(|| format!("couldn't create {name:?}"))
}

fn serving_files(store: &StoreSettings) -> anyhow::Result<Files> {
    let lifetime = Some(CERTIFICATE_LIFETIME.into());
    let profile = Profile {
        common_name: "matryoshka backup store".into(),
        alt_names: [AltName::Dns(store.hostname())].into(),
        usages: [Usage::Server].into(),
        ..Profile::lasting(false, KeyAlgorithm::EcdsaP256, "", &lifetime, SignedDuration::ZERO)?
    };
    let mut files = pki::ensure(&profile, None, None, Timestamp::now())?.files;
    files.insert(TOKEN_FILE.into(), hex::encode(pki::random::<32>()?).into());
    Ok(files)
}
