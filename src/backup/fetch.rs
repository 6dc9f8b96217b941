//! Serves one backup from a job's pod. The operator reads the backup's keys and spec from there. A job that rebuilds an
//! etcd member reads the whole backup from there, because one pod may not be able to mount both volumes.

use std::{net::IpAddr, sync::Arc};

use anyhow::Context;
use axum::{body::Body, response::IntoResponse};
use http::{Request, StatusCode, header::CONTENT_LENGTH};
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use super::{Client, Keys, format::BACKUP_FILES, http_server, store::Store};
use crate::net::listener::Listener;

pub const FETCH_PORT: u16 = 8443;

#[derive(Serialize, Deserialize)]
pub struct Fetched {
    /// The path of the backup that was found, which differs from the request if that asked for the newest.
    pub path: String,
    /// The backup's file with the control plane's spec, record and root keys, still encrypted.
    pub contents: ByteString,
}

impl Fetched {
    pub async fn from_job(address: IpAddr, keys: &Keys) -> anyhow::Result<Self> {
        let answer = Client::of_job((address, FETCH_PORT).into(), keys.job_token())?.get("backup").await?;
        Ok(serde_json::from_slice(&answer.context("the pod serves no backup")?)?)
    }
}

struct Server {
    store: Store,
    token: String,
    fetched: String,
}

impl Server {
    async fn respond(self: Arc<Self>, request: Request<Body>) -> http_server::Outcome {
        if !http_server::has_token(request.headers(), &self.token) {
            return Err(http_server::Refusal(StatusCode::UNAUTHORIZED, "the token is not this backup's".into()));
        }
        let file = match request.uri().path().rsplit('/').next() {
            Some("backup") => return Ok(self.fetched.clone().into_response()),
            Some(name) if BACKUP_FILES.contains(&name) => self.store.stream(name).await?,
            _ => None,
        };
        let (size, stream) = file.ok_or_else(http_server::not_found)?;
        Ok(([(CONTENT_LENGTH, size)], Body::from_stream(stream)).into_response())
    }
}

/// Runs until the pod is stopped.
pub async fn serve(store: Store, keys: &Keys) -> anyhow::Result<()> {
    let store = store.newest(keys).await?;
    let (_, contents) = store.contents(keys).await?;
    let fetched = serde_json::to_string(&Fetched { path: store.path.clone(), contents: ByteString(contents) })?;
    let server = Arc::new(Server { store, token: keys.job_token(), fetched });
    let handle = |server: Arc<Server>, stream, _| {
        http_server::serve_connection(stream, move |request| server.clone().respond(request))
    };
    Listener::on_every_interface(FETCH_PORT)?.serve(server, handle, std::future::pending()).await;
    Ok(())
}
