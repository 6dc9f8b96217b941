//! The HTTP endpoints for metrics and health.

use std::{
    fs, io,
    net::{Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{Router, routing::get};
use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, WWW_AUTHENTICATE},
};
use tokio::net::TcpListener;

use super::metrics::Metrics;
use crate::backup::has_token;

/// The metrics name every tenant, so with `token_file` they are served only to a client that sends that token.
pub fn metrics(metrics: Arc<Metrics>, token_file: Option<PathBuf>) -> Router {
    let format = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    let respond = async move |headers: HeaderMap| {
        // The file is read for each request, because Kubernetes may fill in or replace the token while the pod runs.
        let token = token_file.as_ref().map(|file| fs::read_to_string(file).unwrap_or_default());
        if token.is_some_and(|token| !has_token(&headers, token.trim())) {
            let advice = "send the token from the chart's Secret <release>-metrics as a bearer token\n";
            return Err((StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], advice));
        }
        Ok((format, metrics.text()))
    };
    Router::new().route("/metrics", get(respond))
}

/// The operator does all its work on one thread, so any response shows that it isn't stuck.
pub fn health(is_ready: Arc<AtomicBool>) -> Router {
    let ready = async move || match is_ready.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not yet watching the host cluster; see the log\n"),
    };
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready))
}

/// `address` is `host:port`, or `:port` for every interface, or `0` to disable the endpoint.
pub async fn serve(name: &str, address: &str, routes: Router) -> io::Result<()> {
    let listener = match address.strip_prefix(':').map(str::parse::<u16>) {
        _ if address == "0" => return Ok(()),
        Some(Ok(port)) => {
            let every_interface = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
            TcpListener::bind::<&[std::net::SocketAddr]>(&every_interface).await
        }
        _ => TcpListener::bind(address).await,
    }?;
    tracing::info!(address = %listener.local_addr()?, "serving {name}");
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
