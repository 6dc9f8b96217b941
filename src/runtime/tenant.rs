//! A client for the API server of a tenant, which is a hosted cluster. The server is untrusted, so every request has a
//! time limit and a size limit.

use std::{net::SocketAddr, time::Duration};

use http::{
    Method, Request,
    header::{ACCEPT, CONTENT_TYPE},
};
use http_body_util::{BodyExt, Limited};
use k8s_openapi::ByteString;
use kube::{Client, Config, core::ObjectMeta};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    api::problem::{Problem, Reason},
    pki::ClientIdentity,
    util::errors::describe,
};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 4 << 20;
/// At 50 objects per page, this is enough for the 150,000 pods that Kubernetes supports.
const MAX_PAGES: usize = 4000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NoAnswer(String),
    #[error("{}", .status["message"].as_str().map_or_else(|| format!("HTTP status {code}"), String::from))]
    Refused { code: u16, status: Value },
}

impl Error {
    /// Returns whether the server answered with this HTTP status code.
    pub fn is(&self, expected_code: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == expected_code)
    }

    pub fn problem(self) -> Problem {
        Problem::new(Reason::Unreachable, format!("the cluster's API: {self}"))
    }

    fn no_answer(error: impl std::error::Error) -> Self {
        Self::NoAnswer(describe(&error))
    }
}

/// A client for one tenant's API server. Its certificate is fixed, so create a new client when the Secret changes.
#[derive(Clone)]
pub struct Tenant(Client);

impl Tenant {
    /// Returns a client that connects to `address`, and expects a server certificate for `name`.
    pub fn new(address: SocketAddr, name: &str, identity: &ClientIdentity) -> Result<Self, Error> {
        let mut config = Config::new(format!("https://{address}").parse().map_err(Error::no_answer)?);
        let user = json!({
            "client-certificate-data": ByteString(identity.certificate.clone()),
            "client-key-data": ByteString(identity.key.clone()),
        });
        config.auth_info = serde_json::from_value(user).map_err(Error::no_answer)?;
        config.root_cert = Some(identity.authorities());
        config.tls_server_name = Some(name.into());
        config.default_retry = false;
        Client::try_from(config).map(Self).map_err(Error::no_answer)
    }

    /// Returns None if the object doesn't exist.
    pub async fn get(&self, path: &str) -> Result<Option<Value>, Error> {
        match self.send(Request::get(path), None).await {
            Err(error) if error.is(404) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Returns each node's name and its value in one of kubectl's columns. The rows of 5,000 nodes fit in one response.
    pub async fn nodes(&self, column: &str) -> Result<Vec<(String, String)>, Error> {
        let request = Request::get("/api/v1/nodes?includeObject=None");
        let table = self.send(request.header(ACCEPT, "application/json;as=Table;v=v1;g=meta.k8s.io"), None).await?;
        let index = table["columnDefinitions"].as_array().into_iter().flatten().position(|item| item["name"] == column);
        let missing = format!("its table of Nodes has no column {column:?}; use a supported Kubernetes version");
        let index = index.ok_or(Error::NoAnswer(missing))?;
        let cell = |row: &Value, index: usize| row["cells"][index].as_str().unwrap_or_default().to_string();
        Ok(table["rows"].as_array().into_iter().flatten().map(|row| (cell(row, 0), cell(row, index))).collect())
    }

    /// Succeeds if the path returns 200, even with a body that isn't JSON, which `send` reports as `Refused`.
    pub async fn check(&self, path: &str) -> Result<(), Error> {
        let response = self.send(Request::get(path), None).await;
        response.map(drop).or_else(|error| if error.is(200) { Ok(()) } else { Err(error) })
    }

    pub async fn apply(&self, path: &str, object: &Value, force: bool) -> Result<(), Error> {
        self.apply_as("matryoshka", path, object, force).await.map(drop)
    }

    pub(super) async fn apply_as(
        &self,
        manager: &str,
        path: &str,
        object: &Value,
        force: bool,
    ) -> Result<Value, Error> {
        let request = Request::patch(format!("{path}?fieldManager={manager}&force={force}"));
        self.send(request.header(CONTENT_TYPE, "application/apply-patch+yaml"), Some(object)).await
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<(), Error> {
        self.send(Request::post(path).header(CONTENT_TYPE, "application/json"), Some(object)).await.map(drop)
    }

    pub async fn merge(&self, path: &str, fields: &Value) -> Result<(), Error> {
        let request = Request::patch(format!("{path}?fieldManager=matryoshka"));
        self.send(request.header(CONTENT_TYPE, "application/merge-patch+json"), Some(fields)).await.map(drop)
    }

    /// Calls `visit` for each object of a list, page by page. `query` is a path that already contains a `?`.
    pub async fn each<T: DeserializeOwned>(&self, query: &str, mut visit: impl FnMut(T)) -> Result<(), Error> {
        let mut token = String::new();
        for _ in 0..MAX_PAGES {
            let mut page = self.send(Request::get(format!("{query}&limit=50&continue={token}")), None).await?;
            let items: Option<Vec<T>> = serde_json::from_value(page["items"].take()).map_err(Error::no_answer)?;
            items.into_iter().flatten().for_each(&mut visit);
            token = page["metadata"]["continue"].as_str().unwrap_or_default().into();
            if token.is_empty() {
                return Ok(());
            }
        }
        Err(Error::NoAnswer(format!("the list {query} has over {MAX_PAGES} pages")))
    }

    /// Returns the metadata of one page of a list, and the next continue token. An expired token gives an empty page.
    pub async fn metadata(&self, query: &str, token: &str) -> Result<(Vec<ObjectMeta>, Option<String>), Error> {
        let request = Request::get(format!("{query}&continue={token}"));
        let request = request.header(ACCEPT, "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io");
        let page = match self.send(request, None).await {
            Err(Error::Refused { code: 410, status }) if status["metadata"]["continue"].is_string() => status,
            answer => answer?,
        };
        let items =
            page["items"].as_array().into_iter().flatten().map(|item| ObjectMeta::deserialize(&item["metadata"]));
        let next = page["metadata"]["continue"].as_str().filter(|next| !next.is_empty()).map(String::from);
        Ok((items.collect::<Result<_, _>>().map_err(Error::no_answer)?, next))
    }

    pub async fn delete(&self, path: &str) -> Result<(), Error> {
        self.send(Request::builder().method(Method::DELETE).uri(path), None).await.map(drop)
    }

    async fn send(&self, request: http::request::Builder, body: Option<&Value>) -> Result<Value, Error> {
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes().into());
        let exchange = async {
            let response = self.0.send(request.map_err(Error::no_answer)?).await.map_err(Error::no_answer)?;
            let (head, body) = response.into_parts();
            let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(|error| Error::no_answer(&*error))?;
            let answer = serde_json::from_slice::<Value>(&body.to_bytes()).ok().filter(Value::is_object);
            match answer {
                Some(answer) if head.status.is_success() => Ok(answer),
                status => Err(Error::Refused { code: head.status.as_u16(), status: status.unwrap_or_default() }),
            }
        };
        tokio::time::timeout(TIMEOUT, exchange).await.unwrap_or(Err(Error::NoAnswer("no answer in 5 s".into())))
    }
}
