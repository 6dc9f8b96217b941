//! Asks the API server whether a token belongs to the agent on the tenant's nodes. The request is a SelfSubjectReview
//! that is sent with that token, so the sidecar needs no credentials of its own.

use anyhow::{anyhow, bail};
use http::{
    HeaderValue, Request, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST},
};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;

use super::{SERVER_NAME, Sidecar};
use crate::{
    api::names::AGENT,
    net::{
        client::{HTTP, connect_tls, send},
        listener::connect,
    },
};

impl Sidecar {
    /// Returns the agent's node, or None if the token isn't an agent's. An error means that the review itself failed.
    pub(super) async fn review(&self, authorization: &HeaderValue) -> anyhow::Result<Option<String>> {
        let request = Request::post("/apis/authentication.k8s.io/v1/selfsubjectreviews")
            .header(HOST, SERVER_NAME)
            .header(AUTHORIZATION, authorization)
            .header(CONTENT_TYPE, "application/json")
            .body("{}".into())?;
        let stream = connect(self.options.api_server).await?;
        let response =
            send(connect_tls(stream, &self.options.ca_file, &SERVER_NAME.try_into()?, HTTP).await?, request).await?;
        match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Ok(None),
            status if !status.is_success() => bail!("the API server answered {status}"),
            _ => {}
        }
        let body = Limited::new(response.into_body(), 1 << 20).collect().await.map_err(|error| anyhow!(error))?;
        let user = &serde_json::from_slice::<Value>(&body.to_bytes())?["status"]["userInfo"];
        let node = user["extra"]["authentication.kubernetes.io/node-name"][0].as_str().unwrap_or("unnamed");
        Ok((user["username"] == format!("system:serviceaccount:kube-system:{AGENT}")).then(|| node.into()))
    }
}
