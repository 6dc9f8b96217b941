//! A client for the platform's backup store, and for a job that serves a backup from a tenant's volume.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http::{Method, StatusCode, header::CONTENT_LENGTH};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use reqwest::{Body, Certificate, ClientBuilder, RequestBuilder, Response, Url, redirect::Policy};

use super::{
    SNAPSHOT_FILE,
    protocol::{Directory, LARGEST_SMALL_FILE},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit for every request except the transfer of a snapshot and a list of the whole store.
const SHORT_TIMEOUT: Duration = Duration::from_secs(15);
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

pub type ByteStream = BoxStream<'static, io::Result<Bytes>>;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    token: String,
}

#[derive(Debug, thiserror::Error)]
#[error("the backup store answered {status}: {message}")]
pub struct Refused {
    pub status: StatusCode,
    message: String,
}

fn builder(authorities: Vec<Certificate>) -> ClientBuilder {
    let builder = reqwest::Client::builder().tls_certs_only(authorities).connect_timeout(CONNECT_TIMEOUT);
    builder.no_proxy().redirect(Policy::none()).http1_only()
}

impl Client {
    /// If `address` is given, the client dials it instead of resolving the URL's hostname.
    pub fn new(url: &str, authority: &[u8], token: String, address: Option<SocketAddr>) -> anyhow::Result<Self> {
        let mut builder = builder(Certificate::from_pem_bundle(authority)?);
        if let Some(address) = address {
            builder = builder.resolve(Url::parse(url)?.host_str().unwrap_or_default(), address);
        }
        Ok(Self { http: builder.build()?, url: url.into(), token })
    }

    /// Connects to a job's pod. That needs no TLS, because the backup's key encrypts and authenticates all it serves.
    pub fn of_job(address: SocketAddr, token: String) -> anyhow::Result<Self> {
        Ok(Self { http: builder(Vec::new()).build()?, url: format!("http://{address}"), token })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/{path}", self.url)).bearer_auth(&self.token)
    }

    /// Returns None if the file doesn't exist.
    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Option<Response>> {
        let response = request.send().await.map_err(reqwest::Error::without_url);
        let response = response.with_context(|| format!("couldn't reach the backup store at {}", self.url))?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => Ok(Some(response)),
            status => {
                let message = small_body(response).await.unwrap_or_default();
                Err(Refused { status, message: String::from_utf8_lossy(&message).trim().into() }.into())
            }
        }
    }

    /// Returns the response to a `GET` of any path, which must be small.
    pub async fn get(&self, path: &str) -> anyhow::Result<Option<Vec<u8>>> {
        match self.send(self.request(Method::GET, path).timeout(SHORT_TIMEOUT)).await? {
            Some(response) => small_body(response).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn read(&self, file: &str) -> anyhow::Result<Option<Vec<u8>>> {
        self.get(&format!("files/{file}")).await
    }

    pub async fn size(&self, file: &str) -> anyhow::Result<Option<u64>> {
        let response = self.send(self.request(Method::HEAD, &format!("files/{file}")).timeout(SHORT_TIMEOUT)).await?;
        response.as_ref().map(length).transpose()
    }

    /// Returns the file's size and its contents.
    pub async fn stream(&self, file: &str) -> anyhow::Result<Option<(u64, ByteStream)>> {
        let Some(response) = self.send(self.request(Method::GET, &format!("files/{file}"))).await? else {
            return Ok(None);
        };
        Ok(Some((length(&response)?, response.bytes_stream().map_err(io::Error::other).boxed())))
    }

    pub async fn write(&self, file: &str, body: impl Into<Body>) -> anyhow::Result<()> {
        let request = self.request(Method::PUT, &format!("files/{file}")).body(body);
        let response =
            self.send(if file.ends_with(SNAPSHOT_FILE) { request } else { request.timeout(SHORT_TIMEOUT) }).await?;
        response.map(drop).with_context(|| format!("{file:?} is not a path in the backup store"))
    }

    pub async fn delete(&self, file: &str) -> anyhow::Result<()> {
        self.send(self.request(Method::DELETE, &format!("files/{file}")).timeout(SHORT_TIMEOUT)).await.map(drop)
    }

    /// `prefix` is `NAMESPACE/NAME`, `NAMESPACE`, or empty for the whole store.
    pub async fn list(&self, prefix: &str) -> anyhow::Result<Vec<Directory>> {
        let request = self.request(Method::GET, format!("list/{prefix}").trim_end_matches('/')).timeout(LIST_TIMEOUT);
        let response = self.send(request).await?.with_context(|| format!("{prefix:?} is not a path in the store"))?;
        Ok(serde_json::from_slice(&response.bytes().await?)?)
    }
}

fn length(response: &Response) -> anyhow::Result<u64> {
    Ok(response.headers().get(CONTENT_LENGTH).context("the response has no length")?.to_str()?.parse()?)
}

async fn small_body(response: Response) -> anyhow::Result<Vec<u8>> {
    // A job's answer holds a small file in base64.
    let limit = 2 * LARGEST_SMALL_FILE;
    ensure!(response.content_length() <= Some(limit), "the response is over the limit of 4 MiB");
    let body = Limited::new(Body::from(response), limit.try_into()?).collect().await;
    Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes().into())
}
