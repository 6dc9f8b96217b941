//! Renders the Secret of a Kubeconfig.

use std::collections::BTreeSet;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde_json::{Value, json};

use super::inputs::{Inputs, Source, SourceKind};
use crate::{
    api::{
        matryoshka::{Cluster, Kubeconfig, KubeconfigSpec, SecretSelector, User},
        names,
        problem::{Problem, Reason},
    },
    util::encoding::to_yaml,
};

/// A kubeconfig that lacks only the contents of its Secrets.
pub struct Plan<'a> {
    kubeconfig: &'a Kubeconfig,
    file: Value,
    secret_values: Vec<SecretValue>,
    /// The keys of the output Secret. Each gets a copy of the file.
    keys: Vec<String>,
}

/// A value in the file that comes from a Secret.
struct SecretValue {
    /// A JSON pointer to the object in the file that takes the value.
    parent: String,
    /// The name of the value's field in that object.
    name: &'static str,
    source: Source,
    key: String,
    /// The spec field to name in messages.
    field: String,
}

impl<'a> Plan<'a> {
    pub fn new(kubeconfig: &'a Kubeconfig) -> Result<Self, Problem> {
        let spec = &kubeconfig.spec;
        names::check_object_name("spec.secretName", &spec.secret_name)?;
        names::check_labels("spec.secretLabels", &spec.secret_labels)?;
        check_contexts(spec)?;
        let main_key = non_empty(&spec.kubeconfig_key).unwrap_or("kubeconfig");
        names::check_data_key("spec.kubeconfigKey", main_key)?;
        spec.additional_keys.iter().try_for_each(|key| names::check_data_key("spec.additionalKeys", key))?;

        let keys = spec.additional_keys.iter().cloned().chain([main_key.into()]).collect();
        let mut plan = Self { kubeconfig, file: outline(spec), secret_values: Vec::new(), keys };
        for (index, entry) in spec.clusters.iter().enumerate() {
            plan.add_cluster(index, &entry.cluster)?;
        }
        for (index, entry) in spec.users.iter().enumerate() {
            plan.add_user(index, &entry.user)?;
        }
        Ok(plan)
    }

    fn add_cluster(&mut self, index: usize, cluster: &Cluster) -> Result<(), Problem> {
        let field = format!("spec.clusters[{index}].cluster");
        if !cluster.server.parse::<http::Uri>().is_ok_and(|url| url.host().is_some_and(|host| !host.is_empty())) {
            let advice = "must be a URL such as https://api.example:6443, or https://[fd00::1]:6443 for IPv6";
            return Err(Problem::invalid(format!("{field}.server"), advice));
        }
        if cluster.insecure_skip_tls_verify && cluster.certificate_authority_secret.is_some() {
            return Err(Problem::invalid(
                field,
                "clients refuse insecureSkipTLSVerify together with a CA; remove one of them",
            ));
        }
        let authority = &cluster.certificate_authority_secret;
        self.add_secret_values(
            "cluster",
            index,
            [("certificateAuthoritySecret", authority, "ca.crt", "certificate-authority-data")],
        )
    }

    fn add_user(&mut self, index: usize, user: &User) -> Result<(), Problem> {
        if user.client_certificate_secret.is_some() && user.client_key_secret.is_none() {
            let field = format!("spec.users[{index}].user.clientKeySecret");
            return Err(Problem::invalid(field, "is required with clientCertificateSecret"));
        }
        self.add_secret_values(
            "user",
            index,
            [
                ("clientCertificateSecret", &user.client_certificate_secret, "tls.crt", "client-certificate-data"),
                ("clientKeySecret", &user.client_key_secret, "tls.key", "client-key-data"),
                ("tokenSecret", &user.token_secret, "token", "token"),
                ("passwordSecret", &user.password_secret, "password", "password"),
            ],
        )
    }

    /// Each row has the spec's field, its value, its default key, and the field's name in the file.
    fn add_secret_values<const N: usize>(
        &mut self,
        entry: &str,
        index: usize,
        rows: [(&str, &Option<SecretSelector>, &str, &'static str); N],
    ) -> Result<(), Problem> {
        for (field, selector, default_key, name) in rows {
            let Some(selector) = selector else { continue };
            let field = format!("spec.{entry}s[{index}].{entry}.{field}");
            if selector.name == self.kubeconfig.spec.secret_name {
                return Err(Problem::invalid(field, "names the Secret that this Kubeconfig writes; change secretName"));
            }
            let source = Source::new(SourceKind::Secret, &selector.name, &field)?;
            let parent = format!("/{entry}s/{index}/{entry}");
            let key = selector.key_or(default_key).into();
            self.secret_values.push(SecretValue { parent, name, source, key, field });
        }
        Ok(())
    }

    pub fn sources(&self) -> BTreeSet<Source> {
        self.secret_values.iter().map(|pending| pending.source.clone()).collect()
    }

    pub fn render(mut self, inputs: &Inputs<Vec<u8>>) -> Result<Secret, Problem> {
        for pending in &self.secret_values {
            let value = pending.value(inputs.file(&pending.source, &pending.key, &pending.field)?)?;
            if let Some(parent) = self.file.pointer_mut(&pending.parent) {
                parent[pending.name] = value;
            }
        }
        let (spec, file) = (&self.kubeconfig.spec, to_yaml(&self.file));
        let files = self.keys.into_iter().map(|key| (key, file.clone().into_bytes())).collect();
        let type_ = spec.secret_type.as_deref().unwrap_or("Opaque");
        let mut secret = super::secret(&self.kubeconfig.metadata, &spec.secret_name, type_, files);
        secret.metadata.labels = Some(spec.secret_labels.clone()).filter(|labels| !labels.is_empty());
        Ok(secret)
    }
}

impl SecretValue {
    /// Converts a Secret's value for the kubeconfig, where `*-data` fields are base64. Editors often add a byte order
    /// mark or a final newline, so text loses both. A password keeps its spaces, which may be part of it.
    fn value(&self, file: &[u8]) -> Result<Value, Problem> {
        let Self { field, source, key, .. } = self;
        let unusable = |why: &str| Problem::new(Reason::InvalidSecret, format!("{field}: {key:?} in {source} {why}"));
        let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
        if file.trim_ascii().is_empty() {
            return Err(unusable("is empty"));
        }
        if self.name.ends_with("-data") {
            return Ok(json!(ByteString(file.into())));
        }
        let text = str::from_utf8(file).map_err(|_| unusable("must be UTF-8 text"))?;
        let text = if self.name == "token" { text.trim() } else { text.trim_end_matches(['\r', '\n']) };
        if text.contains(char::is_control) {
            return Err(unusable("must be a single line"));
        }
        Ok(text.into())
    }
}

fn non_empty(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

/// Returns the kubeconfig without the values that come from Secrets.
fn outline(spec: &KubeconfigSpec) -> Value {
    let entry = |name: &str, kind: &str, mut body: Value| {
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        json!({"name": name, kind: body})
    };
    let clusters = spec.clusters.iter().map(|item| {
        let cluster = &item.cluster;
        let body = json!({
            "server": cluster.server,
            "tls-server-name": non_empty(&cluster.tls_server_name),
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify.then_some(true),
            "proxy-url": non_empty(&cluster.proxy_url),
            "disable-compression": cluster.disable_compression.then_some(true),
        });
        entry(&item.name, "cluster", body)
    });
    let users = spec.users.iter().map(|item| {
        let user = &item.user;
        let body = json!({
            "username": non_empty(&user.username),
            "as": non_empty(&user.as_user),
            "as-uid": non_empty(&user.as_uid),
            "as-groups": user.as_groups,
            "as-user-extra": user.as_user_extra,
        });
        entry(&item.name, "user", body)
    });
    let contexts = spec.contexts.iter().map(|item| entry(&item.name, "context", json!(item.context)));
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": clusters.collect::<Value>(),
        "users": users.collect::<Value>(),
        "contexts": contexts.collect::<Value>(),
        "current-context": spec.current_context,
    })
}

fn check_contexts(spec: &KubeconfigSpec) -> Result<(), Problem> {
    let clusters = unique_names("clusters", spec.clusters.iter().map(|item| &item.name))?;
    let users = unique_names("users", spec.users.iter().map(|item| &item.name))?;
    let contexts = unique_names("contexts", spec.contexts.iter().map(|item| &item.name))?;
    // Clients take an empty name to mean none.
    let check = |field: String, name: &String, known: &BTreeSet<&String>| match name.is_empty() || known.contains(name)
    {
        true => Ok(()),
        false => Err(Problem::invalid(field, format!("{name:?} is not defined; choose from {known:?}"))),
    };
    for (index, item) in spec.contexts.iter().enumerate() {
        check(format!("spec.contexts[{index}].context.cluster"), &item.context.cluster, &clusters)?;
        check(format!("spec.contexts[{index}].context.user"), &item.context.user, &users)?;
    }
    check("spec.currentContext".into(), &spec.current_context, &contexts)
}

fn unique_names<'a>(list: &str, names: impl Iterator<Item = &'a String>) -> Result<BTreeSet<&'a String>, Problem> {
    let mut seen = BTreeSet::new();
    for (index, name) in names.enumerate() {
        if !seen.insert(name) {
            return Err(Problem::invalid(
                format!("spec.{list}[{index}].name"),
                format!("{name:?} is used twice; choose another name"),
            ));
        }
    }
    Ok(seen)
}
