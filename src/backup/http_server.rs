//! The HTTP handling that the platform's backup store shares with the job that serves one backup.

use std::{convert::Infallible, time::Duration};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, Request, StatusCode, header::AUTHORIZATION};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::util::errors::describe;

/// This also ends a connection that is idle between two requests.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// Limits the memory of each connection.
const BUFFER_SIZE: usize = 64 << 10;

/// The status and the message of a request that has failed.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

pub type Outcome = Result<Response, Refusal>;

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, describe(error.into().as_ref()))
    }
}

pub fn not_found() -> Refusal {
    Refusal(StatusCode::NOT_FOUND, "there is no such file".into())
}

pub fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let sent = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    sent.is_some_and(|sent| !sent.is_empty() && verify_slices_are_equal(sent, token.as_bytes()).is_ok())
}

pub async fn serve_connection<Work: Future<Output = Outcome>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    respond: impl Fn(Request<Body>) -> Work,
) -> anyhow::Result<()> {
    let service = service_fn(move |request: Request<Incoming>| {
        let work = respond(request.map(Body::new));
        async { Ok::<_, Infallible>(work.await.unwrap_or_else(|Refusal(status, why)| (status, why).into_response())) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(BUFFER_SIZE);
    Ok(builder.serve_connection(TokioIo::new(stream), service).await?)
}
