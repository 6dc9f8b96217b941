//! Connects to an S3 bucket.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use object_store::{
    Certificate, ClientOptions, ObjectStore, RetryConfig, aws::AmazonS3Builder, buffered::BufWriter, path::Path,
    prefix::PrefixStore,
};

use super::{Mount, job::Mounts};
use crate::api::matryoshka::Bucket;

/// This is S3's minimum part size, which is enough for 50 GiB.
const PART_SIZE: usize = 5 << 20;

/// Returns the objects below the bucket's prefix. Both credentials are always set, so that the client never looks for
/// those of a machine or a pod.
pub fn connect(bucket: &Bucket, mounts: &Mounts) -> anyhow::Result<Arc<dyn ObjectStore>> {
    let [id, secret] = Mount::CREDENTIAL_FILES.map(|name| {
        let text = mounts.text(Mount::Credentials, name)?;
        let is_valid = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
        is_valid.then_some(text).ok_or(anyhow!("{name} in the bucket's Secret must be one word of ASCII"))
    });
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
    options = bucket.proxy.iter().fold(options, ClientOptions::with_proxy_url);
    let builder = AmazonS3Builder::new()
        .with_bucket_name(&bucket.bucket)
        .with_region(bucket.region.as_deref().unwrap_or("us-east-1"))
        .with_access_key_id(id?)
        .with_secret_access_key(secret?)
        .with_client_options(options)
        // Retries are few, because the operator retries too, and reports the error in the meantime.
        .with_retry(RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..Default::default() });
    let builder = bucket.endpoint.iter().fold(builder, |builder, url| builder.with_endpoint(url.trim_end_matches('/')));
    Ok(Arc::new(PrefixStore::new(builder.build()?, bucket.prefix.clone().unwrap_or_default())))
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
