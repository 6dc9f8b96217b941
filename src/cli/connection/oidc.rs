//! Reads and renews the ID token of a kubeconfig's `oidc` auth-provider.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{
    Request,
    header::{AUTHORIZATION, CONTENT_TYPE},
    request::Builder,
};
use http_body_util::{BodyExt, Limited};
use json_patch::merge;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use url::form_urlencoded::{Serializer, byte_serialize};

use super::{
    credential::basic,
    files::{self, text},
    proxy::Proxy,
    transport::Endpoint,
};
use crate::cli::terminal::tell;

/// A token is renewed this long before it expires, so that it doesn't expire during a request.
const RENEWAL_MARGIN: SignedDuration = SignedDuration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Provider {
    config: Value,
    /// The configuration that the file held when it was last read.
    stored: Value,
    user: String,
    file: PathBuf,
}

impl Provider {
    pub fn new(entry: &Value, user: String, file: PathBuf) -> Self {
        let config = entry["auth-provider"]["config"].clone();
        Self { stored: config.clone(), config, user, file }
    }

    /// Returns the ID token, and the time at which to renew it.
    pub async fn token(&mut self) -> anyhow::Result<(String, Option<Timestamp>)> {
        // kubectl may have renewed the tokens in the meantime, which can invalidate the ones in memory.
        let stored = files::read_user(&self.file, &self.user).map(|entry| entry["auth-provider"]["config"].clone());
        if let Some(stored) = stored.filter(|stored| *stored != self.stored) {
            (self.config, self.stored) = (stored.clone(), stored);
        }
        if self.renewal_time().is_none_or(|time| time <= Timestamp::now()) {
            let tokens = self.refresh().await.context("couldn't renew the id-token; log in again")?;
            merge(&mut self.config, &tokens);
            let save = |entry: &mut Value| merge(entry, &json!({"auth-provider": {"config": tokens}}));
            if let Err(error) = files::change_user(&self.file, &self.user, save) {
                tell(format!("warning: couldn't save the renewed tokens in {}: {error:#}", self.file.display()));
            }
        }
        Ok((self.field("id-token")?.into(), self.renewal_time()))
    }

    fn field(&self, name: &str) -> anyhow::Result<&str> {
        text(&self.config, name).with_context(|| format!("config.{name} is missing"))
    }

    fn renewal_time(&self) -> Option<Timestamp> {
        let claims = text(&self.config, "id-token")?.split('.').nth(1)?.trim_end_matches('=');
        let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
        Timestamp::from_second(claims["exp"].as_f64()? as i64).ok()?.checked_sub(RENEWAL_MARGIN).ok()
    }

    /// Exchanges the refresh token for new tokens, and returns them as fields of the provider's configuration.
    async fn refresh(&self) -> anyhow::Result<Value> {
        let refresh_token = self.field("refresh-token")?;
        let client_id = self.field("client-id")?;
        let secret = text(&self.config, "client-secret").unwrap_or_default();
        let issuer = self.field("idp-issuer-url")?.trim_end_matches('/');
        let discovery =
            self.fetch_json(&format!("{issuer}/.well-known/openid-configuration"), Request::builder(), "").await?;
        let url = text(&discovery, "token_endpoint").context("the issuer publishes no token_endpoint")?;

        let grant = [("grant_type", "refresh_token"), ("refresh_token", refresh_token)];
        let form = |extra_fields: &[(&str, &str)]| {
            let fields = grant.iter().chain(extra_fields).filter(|(_, value)| !value.is_empty());
            Serializer::new(String::new()).extend_pairs(fields).finish()
        };
        let post = || Request::builder().method("POST").header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let [user, password] = [client_id, secret].map(|text| byte_serialize(text.as_bytes()).collect::<String>());
        // Some issuers take the client's secret in the header, and others only in the form.
        let response =
            match self.fetch_json(url, post().header(AUTHORIZATION, basic(&user, &password)?), &form(&[])).await {
                Ok(response) => response,
                Err(_) => {
                    self.fetch_json(url, post(), &form(&[("client_id", client_id), ("client_secret", secret)])).await?
                }
            };
        Ok(json!({
            "id-token": text(&response, "id_token").context("the issuer's response has no id_token")?,
            "refresh-token": text(&response, "refresh_token").unwrap_or(refresh_token),
        }))
    }

    async fn fetch_json(&self, url: &str, request: Builder, body: &str) -> anyhow::Result<Value> {
        let mut endpoint = Endpoint::new(url, files::data_or_file(&self.config, "idp-certificate-authority")?)?;
        endpoint.proxy = Proxy::from_environment(&endpoint.config.cluster_url)?;
        let exchange = async {
            let request = request.uri(url).body(Vec::from(body).into())?;
            let (head, body) = endpoint.transport(None)?.request(request).await?.into_parts();
            ensure!(head.status.is_success(), "the server returned {}", head.status);
            let body = Limited::new(body, 1 << 20).collect().await.map_err(anyhow::Error::from_boxed)?;
            anyhow::Ok(serde_json::from_slice(&body.to_bytes())?)
        };
        let response = tokio::time::timeout(REQUEST_TIMEOUT, exchange).await;
        response.context("the request timed out").flatten().context(url.to_string())
    }
}
