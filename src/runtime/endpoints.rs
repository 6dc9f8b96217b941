//! The HTTP endpoints for metrics and health.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{Router, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::net::TcpListener;

use super::metrics::Metrics;

pub fn metrics(metrics: Arc<Metrics>) -> Router {
    let format = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    Router::new().route("/metrics", get(async move || (format, metrics.text())))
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
