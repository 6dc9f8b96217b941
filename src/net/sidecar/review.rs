//! Asks the API server whether a token belongs to the agent on the tenant's nodes. The request is a SelfSubjectReview
//! that is sent with that token, so the sidecar needs no credentials of its own.

use anyhow::{anyhow, bail};
use http::{
    HeaderValue, Request, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST},
    request::Builder,
};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use serde_json::Value;

use super::{SERVER_NAME, Sidecar};
use crate::{
    api::names::AGENT,
    net::{
        client::{HTTP, connect_tls, send},
        listener::connect,
    },
};

/// This is enough for the table of 20,000 Nodes.
const MAX_RESPONSE_BYTES: usize = 8 << 20;

impl Sidecar {
    pub(super) async fn ask_api_server(
        &self,
        request: Builder,
        authorization: &HeaderValue,
        body: &str,
    ) -> anyhow::Result<(StatusCode, Bytes)> {
        let request = request.header(HOST, SERVER_NAME).header(AUTHORIZATION, authorization).body(body.into())?;
        let stream = connect(self.options.api_server).await?;
        let stream = connect_tls(stream, &self.options.ca_file, &SERVER_NAME.try_into()?, HTTP).await?;
        let (head, body) = send(stream, request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        Ok((head.status, body.to_bytes()))
    }

    /// Returns the agent's node, or None if the token isn't an agent's. An error means that the review itself failed.
    pub(super) async fn review(&self, authorization: &HeaderValue) -> anyhow::Result<Option<String>> {
        let request =
            Request::post("/apis/authentication.k8s.io/v1/selfsubjectreviews").header(CONTENT_TYPE, "application/json");
        let body = match self.ask_api_server(request, authorization, "{}").await? {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => return Ok(None),
            (status, _) if !status.is_success() => bail!("the API server answered {status}"),
            (_, body) => body,
        };
        let user = &serde_json::from_slice::<Value>(&body)?["status"]["userInfo"];
        let node = user["extra"]["authentication.kubernetes.io/node-name"][0].as_str().unwrap_or("(none)");
        Ok((user["username"] == format!("system:serviceaccount:kube-system:{AGENT}")).then(|| node.into()))
    }
}
