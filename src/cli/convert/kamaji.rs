//! Kamaji's TenantControlPlane, as a ControlPlane that imports it: its keys, its store and its address.

use anyhow::{Context, anyhow, bail, ensure};
use json_patch::merge;
use k8s_openapi::jiff::Timestamp;
use kube::{CustomResourceExt, core::ObjectMeta};
use serde_json::{Value, json};

use super::{
    kamaji_defaults,
    kamaji_fields::{self, Fields},
};
use crate::{
    api::{
        GROUP,
        matryoshka::ControlPlane,
        names::{self, Limit},
    },
    cli::{documents::Document, schema, terminal},
    pki,
    render::{Settings, control_plane::Plan, credentials::encryption, inputs::Inputs, secret},
    util::{
        encoding::without_nulls,
        files::{Files, secret_files},
    },
};

const KIND: &str = "TenantControlPlane";

/// One TenantControlPlane, and the rest of the input.
struct Tenant<'a> {
    own: &'a Document,
    all: &'a [Document],
    fields: Fields,
    notes: Vec<String>,
}

pub fn convert_all(all: &[Document], namespace: Option<&str>) -> anyhow::Result<Vec<Value>> {
    let schema = json!(ControlPlane::crd().spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"].take();
    let mut objects: Vec<Value> = Vec::new();
    for own in all.iter().filter(|each| each.text("/kind") == KIND) {
        let mut tenant = Tenant { own, all, fields: Fields::new(&own.object["spec"]), notes: Vec::new() };
        let converted = tenant.convert(namespace, &schema).with_context(|| own.to_string())?;
        ensure!(objects.iter().all(|each| each["metadata"] != converted[0]["metadata"]), "{own}: it is there twice");
        objects.extend(converted);
        tenant.notes.append(&mut tenant.fields.notes);
        let left = tenant.fields.left().into_iter().map(|path| format!("{path}: not carried over"));
        left.chain(tenant.notes).for_each(|note| terminal::tell(format!("warning: {own}: {note}")));
    }
    ensure!(!objects.is_empty(), "the input holds no {KIND}");
    Ok(objects)
}

impl Tenant<'_> {
    fn convert(&mut self, namespace: Option<&str>, schema: &Value) -> anyhow::Result<[Value; 3]> {
        let (old, namespace) =
            (self.own.text("/metadata/name"), self.own.object["metadata"]["namespace"].as_str().or(namespace));
        // Kamaji's Deployment and Secrets have the names that ours would.
        let name = names::fit(&format!("{}-hosted", old.replace('.', "-")), Limit::ControlPlane);
        let (keys_name, client_name) = (format!("{name}-import"), format!("{name}-datastore"));
        let (mut external, client) = self.store()?;
        let mut keys = self.roots()?;
        keys.extend(self.encryption()?.map(|file| (encryption::FILE.into(), file)));
        (external["certificateAuthoritySecret"], external["keySecret"]) =
            (json!({"name": client_name}), json!({"name": client_name}));
        let taken_over = json!({
            "import": {"secret": {"name": keys_name}},
            "etcd": {"external": external},
            "expose": self.address()?,
            "encryption": {"enabled": (!keys.contains_key(encryption::FILE)).then_some(false)},
        });
        let mut spec = self.fields.carry_over();
        kamaji_defaults::keep_or_name(&mut self.fields, &mut spec, (old, &name));
        merge(&mut spec, &without_nulls(taken_over));
        kamaji_fields::drop_empty(&mut spec);
        let as_ours = |error: String| anyhow!("as a ControlPlane, {error}");
        schema::check(&mut spec, schema, "spec").map_err(|problem| as_ours(problem.message))?;

        let metadata = ObjectMeta { name: Some(name), namespace: namespace.map(String::from), ..Default::default() };
        let plane = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "ControlPlane", "metadata": metadata, "spec": spec});
        let (resource, settings) = (serde_json::from_value(plane.clone())?, Settings::default());
        let mut plan = Plan::new(&resource, None, &settings).map_err(|problem| as_ours(problem.message))?;
        let inputs = Inputs(plan.import_source()?.into_iter().map(|source| (source, keys.clone())).collect());
        plan.import(&inputs, Timestamp::now()).map_err(|problem| as_ours(problem.message))?;
        self.notes.extend(plan.ignored.into_iter().map(|text| as_ours(text).to_string()));
        self.notes.push(format!(
            "deleting this {KIND} erases the data, unless it is paused and its finalizers are removed first"
        ));
        let [keys, client] = [(keys_name, keys), (client_name, client)]
            .map(|(name, files)| json!(secret(&metadata, &name, "Opaque", files)));
        Ok([keys, client, plane])
    }

    fn find(&self, kind: &str, name: &str) -> anyhow::Result<&Document> {
        let is_near =
            |each: &Document| ["", self.own.text("/metadata/namespace")].contains(&each.text("/metadata/namespace"));
        let found = self
            .all
            .iter()
            .find(|each| each.text("/kind") == kind && each.text("/metadata/name") == name && is_near(each));
        found.with_context(|| format!("the input lacks its {kind} {name:?}; add that"))
    }

    /// Takes each file from its key in the Secret.
    fn files(&self, secret: &str, keys: &[(&str, &str)]) -> anyhow::Result<Files> {
        let found = self.find("Secret", secret)?;
        let decoded = serde_json::from_value(found.object.clone());
        let mut files = secret_files(decoded.map_err(|_| anyhow!("{found}: data: each value must be base64"))?);
        let take = |(file, key): &(&str, &str)| {
            Ok((file.to_string(), files.remove(*key).with_context(|| format!("{found} has no key {key:?}"))?))
        };
        keys.iter().map(take).collect()
    }

    /// As the status names it, or else by Kamaji's convention.
    fn secret_name(&self, place: &str, suffix: &str) -> String {
        let named = Some(self.own.text(&format!("/status/{place}/secretName"))).filter(|name| !name.is_empty());
        named.map_or(format!("{}-{suffix}", self.own.text("/metadata/name")), String::from)
    }

    fn roots(&self) -> anyhow::Result<Files> {
        let mut all = Files::new();
        for (place, suffix, keys) in [
            ("ca", "ca", &["ca.crt", "ca.key"][..]),
            ("frontProxyCA", "front-proxy-ca-certificate", &["front-proxy-ca.crt", "front-proxy-ca.key"]),
            ("sa", "sa-certificate", &["sa.key"]),
        ] {
            let keys: Vec<_> = keys.iter().map(|key| (*key, *key)).collect();
            all.extend(self.files(&self.secret_name(&format!("certificates/{place}"), suffix), &keys)?);
        }
        Ok(all)
    }

    fn encryption(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let Some((secret, key)) = self.fields.take_encryption() else { return Ok(None) };
        Ok(self.files(&secret, &[("file", &key)])?.remove("file"))
    }

    /// The connection, and the files of its Secret.
    fn store(&mut self) -> anyhow::Result<(Value, Files)> {
        let overrides = self.fields.take("dataStoreOverrides");
        ensure!(overrides.is_null(), "spec.dataStoreOverrides: the data must be in one store");
        let [named, schema, _] =
            ["dataStore", "dataStoreSchema", "dataStoreUsername"].map(|field| self.fields.take(field));
        let storage = &self.own.object["status"]["storage"];
        let (Some(name), Some(schema)) = (
            storage["dataStoreName"].as_str().or(named.as_str()),
            storage["setup"]["schema"].as_str().or(schema.as_str()),
        ) else {
            bail!(
                "status.storage: it says where the data is; take the object from the cluster, with kubectl get -o yaml"
            );
        };
        let store = self.find("DataStore", name)?;
        let driver = store.text("/spec/driver");
        ensure!(driver == "etcd", "spec.dataStore: {name:?} is {driver}, and only etcd can be imported");
        let endpoints = store.object["spec"]["endpoints"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let servers: Vec<String> = endpoints.map(|each| format!("https://{each}")).collect();
        let secret = self.secret_name("storage/certificate", "datastore-certificate");
        let client =
            self.files(&secret, &[("ca.crt", "ca.crt"), ("tls.crt", "server.crt"), ("tls.key", "server.key")])?;
        let end = pki::expiry(&client["tls.crt"])
            .with_context(|| format!("Secret {secret:?}: server.crt is no certificate"))?;
        self.notes.push(format!("the certificate for etcd ends at {end}, and is yours to renew from now on"));
        Ok((json!({"servers": servers, "prefix": format!("/{schema}")}), client))
    }

    fn address(&mut self) -> anyhow::Result<Value> {
        let (status, fields) = (&self.own.object["status"], &mut self.fields);
        let [address, advertised, port] =
            ["address", "advertiseAddress", "port"].map(|field| fields.take(&format!("networkProfile.{field}")));
        let published = status["controlPlaneEndpoint"].as_str().and_then(|text| text.rsplit_once(':'));
        let (mut host, mut port) = match published {
            Some((host, port)) => (json!(host.trim_matches(['[', ']'])), json!(port.parse::<u16>().ok())),
            None => (address.clone(), port),
        };
        let service_port = port.clone();
        for route in ["ingress", "gateway"] {
            let taken = fields.take(&format!("controlPlane.{route}"));
            let Some(name) = taken["hostname"].as_str() else { continue };
            let (name, number) = name.split_once(':').unwrap_or((name, ""));
            (host, port) = (json!(name), number.parse::<u16>().map_or(service_port.clone(), Value::from));
            let type_ = if route == "ingress" { "Ingress" } else { "TLSRoute" };
            self.notes.push(format!("spec.controlPlane.{route}: its {type_} goes with the {KIND}; set spec.expose.type to {type_}, with its class or its parents, before that"));
        }
        ensure!(
            host.is_string(),
            "status.controlPlaneEndpoint: it says what workers dial; take the object from the cluster"
        );
        let service = &status["kubernetesResources"]["service"];
        let is_ip = |value: &&Value| value.as_str().is_some_and(|text| text.parse::<std::net::IpAddr>().is_ok());
        let for_pods =
            [&advertised, &host, &address, &service["loadBalancer"]["ingress"][0]["ip"]].into_iter().find(is_ip);
        // Pods would dial that address at the proxy's port.
        let for_pods = for_pods.filter(|_| port == service_port);
        Ok(json!({
            "host": host,
            "port": port,
            "advertiseAddress": for_pods.filter(|address| **address != host),
            "adoptService": service["name"].as_str().unwrap_or(self.own.text("/metadata/name")),
        }))
    }
}
