//! Connects to an S3 bucket.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use object_store::{
    Certificate, ClientOptions, CredentialProvider, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, Checksum},
    buffered::BufWriter,
    path::Path,
    prefix::PrefixStore,
};
use url::Url;

use super::{Mount, job::Mounts, protocol::TOKEN_FILE};
use crate::api::matryoshka::Bucket;

/// This is S3's minimum part size, which is enough for 50 GiB.
const PART_SIZE: usize = 5 << 20;

/// A role that the pod assumes with its projected service-account token, in place of an access key.
#[derive(Default, clap::Args)]
pub struct Role {
    /// The ARN of a role to assume with the mounted token.
    #[arg(long)]
    role_arn: Option<String>,
    /// The URL of the service that exchanges the token. Default: Amazon's STS in the bucket's region.
    #[arg(long, requires = "role_arn")]
    sts_endpoint: Option<String>,
}

/// Reads the key from its mounted Secret for each request, because a temporary key is replaced while the pod runs.
#[derive(Debug)]
struct MountedKey(Mounts);

impl MountedKey {
    fn read(&self) -> anyhow::Result<AwsCredential> {
        let word = |name: &str| {
            let text = self.0.text(Mount::Credentials, name)?;
            ensure!(
                !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic()),
                "{name} in the bucket's Secret must be one word of ASCII"
            );
            Ok(text)
        };
        let [key_id, secret_key] = Mount::CREDENTIAL_FILES.map(word);
        let has_token = self.0.text(Mount::Credentials, Mount::SESSION_TOKEN_FILE).is_ok_and(|text| !text.is_empty());
        let token = has_token.then(|| word(Mount::SESSION_TOKEN_FILE)).transpose()?;
        Ok(AwsCredential { key_id: key_id?, secret_key: secret_key?, token })
    }
}

#[async_trait::async_trait]
impl CredentialProvider for MountedKey {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.read().map(Arc::new).map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
    }
}

/// Returns the objects below the bucket's prefix. A key or a role is always set, so that the client never asks a
/// metadata service for the machine's.
pub fn connect(bucket: &Bucket, role: &Role, mounts: &Mounts) -> anyhow::Result<Arc<dyn ObjectStore>> {
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(&bucket.bucket)
        .with_region(bucket.region.as_deref().unwrap_or("us-east-1"))
        .with_virtual_hosted_style_request(bucket.virtual_hosted == Some(true))
        // Google's and Alibaba's servers have no bulk deletion.
        .with_disable_bulk_delete(true)
        .with_client_options(client_options(bucket, mounts)?)
        // Retries are few, because the operator retries too, and reports the error in the meantime.
        .with_retry(RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..Default::default() });
    if let Some(url) = endpoint(bucket)? {
        builder = builder.with_endpoint(url);
    }
    if sends_checksums(bucket) {
        builder = builder.with_checksum_algorithm(Checksum::SHA256);
    }
    if let Some(arn) = &role.role_arn {
        let token = mounts.directory(Mount::Credentials).join(TOKEN_FILE);
        builder = builder
            .with_config(AmazonS3ConfigKey::RoleArn, arn)
            .with_config(AmazonS3ConfigKey::WebIdentityTokenFile, token.to_string_lossy());
        builder = role.sts_endpoint.iter().fold(builder, |it, url| it.with_config(AmazonS3ConfigKey::StsEndpoint, url));
    } else {
        let key = MountedKey(mounts.clone());
        // A malformed key must fail here, because a failed request would pass for an outage.
        key.read()?;
        builder = builder.with_credentials(Arc::new(key));
    }
    Ok(Arc::new(PrefixStore::new(builder.build()?, bucket.prefix.clone().unwrap_or_default())))
}

fn client_options(bucket: &Bucket, mounts: &Mounts) -> anyhow::Result<ClientOptions> {
    let is_plain_http = bucket.endpoint.as_ref().is_some_and(|url| url.starts_with("http://"));
    let mut options = ClientOptions::new()
        .with_allow_http(is_plain_http)
        .with_no_system_certificates(is_plain_http || bucket.ca_secret.is_some())
        .with_timeout_disabled()
        .with_read_timeout(Duration::from_secs(60));
    if bucket.ca_secret.is_some() {
        let authorities = Certificate::from_pem_bundle(&mounts.read(Mount::Authority, Mount::AUTHORITY_FILE)?)?;
        options = authorities.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    Ok(bucket.proxy.iter().fold(options, ClientOptions::with_proxy_url))
}

/// For virtual-hosted requests, the client expects the bucket's name to be in the hostname already.
fn endpoint(bucket: &Bucket) -> anyhow::Result<Option<String>> {
    let Some(endpoint) = bucket.endpoint.as_ref().map(|url| url.trim_end_matches('/')) else { return Ok(None) };
    if bucket.virtual_hosted != Some(true) {
        return Ok(Some(endpoint.into()));
    }
    Url::parse(endpoint)?.domain().context("virtualHosted needs an endpoint with a hostname, and not an IP address")?;
    Ok(Some(endpoint.replacen("://", &format!("://{}.", bucket.bucket), 1)))
}

/// Some other servers refuse the checksum's header, so only Amazon's get it by default.
fn sends_checksums(bucket: &Bucket) -> bool {
    let is_amazon = |url: Url| {
        url.domain().is_some_and(|host| host.ends_with(".amazonaws.com") || host.ends_with(".amazonaws.com.cn"))
    };
    bucket.checksums.unwrap_or(bucket.endpoint.as_ref().is_none_or(|url| Url::parse(url).is_ok_and(is_amazon)))
}

/// Returns a writer that uploads in parts, and holds up to three of them in memory.
pub fn writer(objects: Arc<dyn ObjectStore>, file: Path) -> BufWriter {
    BufWriter::with_capacity(objects, file, PART_SIZE).with_max_concurrency(2)
}

/// Turns the error for a missing object into None.
pub fn found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    fn bucket(fields: &str) -> Bucket {
        yaml(&format!("{{bucket: b1, credentialsSecret: {{name: s}}, {fields}}}"))
    }

    #[test]
    fn a_virtual_hosted_endpoint_starts_with_the_bucket() {
        let url = |fields| endpoint(&bucket(fields)).map_err(|error| error.to_string());
        assert_eq!(url("endpoint: 'https://s3.test:1/'"), Ok(Some("https://s3.test:1".into())));
        assert_eq!(url("endpoint: 'https://s3.test:1/', virtualHosted: true"), Ok(Some("https://b1.s3.test:1".into())));
        assert_eq!(url("virtualHosted: true"), Ok(None));
        assert!(
            url("endpoint: 'http://192.0.2.1', virtualHosted: true").is_err_and(|error| error.contains("hostname"))
        );
    }

    #[test]
    fn only_amazon_gets_checksums_by_default() {
        for (fields, expected) in [
            ("", true),
            ("endpoint: 'https://s3.eu-west-1.amazonaws.com'", true),
            ("endpoint: 'https://s3.test'", false),
            ("endpoint: 'https://s3.test', checksums: true", true),
            ("checksums: false", false),
        ] {
            assert_eq!(sends_checksums(&bucket(fields)), expected, "{fields}");
        }
    }
}
