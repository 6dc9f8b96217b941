//! The platform's backup store: a file server in front of a volume or a bucket. `protocol` describes its requests.
//!
//! The server has no access to Kubernetes, and holds no key that decrypts a backup.

mod quota;
mod storage;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{body::Body, response::IntoResponse};
use futures::StreamExt;
use http::{Method, Request, StatusCode, header::CONTENT_LENGTH};
use storage::Storage;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{
    Mount, bucket,
    format::{BACKUP_FILES, INDEX_FILE},
    http_server::{self, Outcome, Refusal, has_token, not_found},
    job::Mounts,
    protocol::{OWNER_FILE, SEALED_KEY_FILE, STORE_PORT, TOKEN_FILE, directory_token},
};
use crate::{
    api::{matryoshka::Bucket, names::is_subdomain},
    net::{listener::Listener, pending_handshakes::PendingHandshakes, serving_certificate::ServingCertificate},
};
use object_store::ObjectStore;

/// How long a refused upload is still read. A client whose connection closes while it sends may miss the answer.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = STORE_PORT)]
    port: u16,
    #[command(flatten)]
    mounts: Mounts,
    /// The bucket that holds the backups, as JSON. Default: they are kept on the volume.
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<Bucket>(text))]
    bucket: Option<Bucket>,
    #[command(flatten)]
    role: bucket::Role,
}

struct Server {
    mounts: Mounts,
    storage: Storage,
    tls: TlsAcceptor,
    handshakes: PendingHandshakes,
}

/// `quota` is the most bytes that one namespace may store.
pub async fn run(options: Options, quota: u64, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let bucket = options.bucket.map(|bucket| bucket::connect(&bucket, &options.role, &options.mounts)).transpose()?;
    let server = Arc::new(Server::new(options.mounts, bucket, quota)?);
    // Open connections aren't drained, because the operator runs an interrupted job again.
    Listener::on_every_interface(options.port)?.serve(server, Server::handle, stop).await;
    Ok(())
}

impl Server {
    fn new(mounts: Mounts, bucket: Option<Arc<dyn ObjectStore>>, quota: u64) -> anyhow::Result<Self> {
        let [certificate, key] = ["tls.crt", "tls.key"].map(|name| mounts.directory(Mount::Serving).join(name));
        let tls = Arc::new(ServingCertificate::new(certificate, key).into_config()?).into();
        Ok(Self { storage: Storage::open(&mounts, bucket, quota)?, mounts, tls, handshakes: Default::default() })
    }

    /// The token is read for each connection, because the operator replaces it if it is lost.
    async fn handle(self: Arc<Self>, stream: TcpStream, _: SocketAddr) -> anyhow::Result<()> {
        let stream = self.handshakes.wait(self.tls.accept(stream)).await??;
        let token: Arc<str> = self.mounts.text(Mount::Serving, TOKEN_FILE)?.into();
        http_server::serve_connection(stream, move |request| self.clone().respond(token.clone(), request)).await
    }

    async fn respond(self: Arc<Self>, token: Arc<str>, request: Request<Body>) -> Outcome {
        let (head, mut body) = request.into_parts();
        let outcome = self.route(&token, &head, &mut body).await;
        if let Err(Refusal(status, why)) = &outcome {
            if status.is_server_error() {
                tracing::warn!(method = %head.method, path = head.uri.path(), "{why}");
            }
            tokio::spawn(timeout(DISCARD_TIMEOUT, body.into_data_stream().take_while(is_data).count()));
        }
        outcome
    }

    async fn route(self: &Arc<Self>, operator_token: &str, head: &http::request::Parts, body: &mut Body) -> Outcome {
        let is_operator = has_token(&head.headers, operator_token);
        let denied = || Refusal(StatusCode::FORBIDDEN, "the token doesn't permit this request".into());
        let segments: Vec<&str> = head.uri.path().split('/').skip(1).collect();
        // Every segment is a Kubernetes name or one of our file names, so no path can leave its directory.
        if !segments.iter().all(|segment| is_subdomain(segment)) {
            return Err(not_found());
        }
        match (&head.method, &segments[..]) {
            (method, ["files", namespace, name, id, file]) => {
                let directory = format!("{namespace}/{name}/{id}");
                if !is_operator && !has_token(&head.headers, &directory_token(operator_token, &directory)) {
                    return Err(denied());
                }
                let is_operator_file = [OWNER_FILE, SEALED_KEY_FILE].contains(file);
                if !(BACKUP_FILES.contains(file) || (is_operator_file && is_operator)) {
                    return Err(denied());
                }
                self.serve_file(method, [namespace, &directory, file], is_operator, body).await
            }
            _ if !is_operator => Err(denied()),
            (&Method::GET, ["list", prefix @ ..]) if prefix.len() <= 2 => {
                Ok(serde_json::to_vec(&self.storage.list(&prefix.join("/")).await?)?.into_response())
            }
            _ => Err(not_found()),
        }
    }

    async fn serve_file(
        self: &Arc<Self>,
        method: &Method,
        [namespace, directory, name]: [&str; 3],
        is_operator: bool,
        body: &mut Body,
    ) -> Outcome {
        let storage = &self.storage;
        let file = format!("{directory}/{name}");
        // The operator's requests aren't limited, so that a tenant can't keep its backups from being checked or removed.
        let mut request = storage.quotas.admit(namespace, is_operator)?;
        let check_writable = async || if is_operator { Ok(()) } else { self.check_incomplete(directory).await };
        match *method {
            Method::HEAD => Ok([(CONTENT_LENGTH, storage.size(&file).await?.ok_or_else(not_found)?)].into_response()),
            Method::GET => {
                let (size, stream) = storage.read(&file).await?.ok_or_else(not_found)?;
                // A file that is deleted while it is open keeps its blocks, so a download counts until its last byte.
                request.hold(size);
                let stream = stream.inspect(move |_| _ = &request);
                Ok(([(CONTENT_LENGTH, size)], Body::from_stream(stream)).into_response())
            }
            Method::PUT => {
                check_writable().await?;
                // The operator must be able to update its own files in a namespace that is over its quota.
                let is_exempt = is_operator && storage.size(&file).await?.is_some();
                let upload = storage.receive(request, name, is_exempt, body).await?;
                // The backup may have been completed while the upload ran.
                check_writable().await?;
                // In a task of its own, the file is counted even if the client disconnects meanwhile.
                let server = self.clone();
                let commit = tokio::spawn(async move { server.storage.commit(upload, &file).await });
                Ok(commit.await?.context("couldn't store the file")?.into_response())
            }
            Method::DELETE => {
                check_writable().await?;
                Ok(storage.delete(&request, &file).await?.into_response())
            }
            _ => Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "use GET, HEAD, PUT or DELETE".into())),
        }
    }

    /// A job's token outlives the job, so it must not be able to change a backup that is complete or has been removed.
    async fn check_incomplete(&self, directory: &str) -> Result<(), Refusal> {
        let exists = async |name| self.storage.size(&format!("{directory}/{name}")).await.map(|size| size.is_some());
        match (exists(OWNER_FILE).await?, exists(INDEX_FILE).await?) {
            (true, false) => Ok(()),
            (true, true) => Err(Refusal(StatusCode::CONFLICT, "the backup is complete, and can't be changed".into())),
            (false, _) => Err(Refusal(StatusCode::CONFLICT, "the backup's directory doesn't exist".into())),
        }
    }
}

fn is_data<T, E>(chunk: &Result<T, E>) -> std::future::Ready<bool> {
    std::future::ready(chunk.is_ok())
}
