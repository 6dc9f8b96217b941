//! Converts Kamaji's TenantControlPlane to a ControlPlane that imports its keys, its datastore and its address.

use anyhow::{Context, anyhow, bail, ensure};
use json_patch::merge;
use k8s_openapi::jiff::Timestamp;
use kube::core::ObjectMeta;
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
    document: &'a Document,
    input: &'a [Document],
    fields: Fields,
    warnings: Vec<String>,
}

pub fn convert_all(input: &[Document], namespace: Option<&str>) -> anyhow::Result<Vec<Value>> {
    let schema = schema::of_spec::<ControlPlane>();
    let mut objects: Vec<Value> = Vec::new();
    for document in input.iter().filter(|document| document.text("/kind") == KIND) {
        let mut tenant =
            Tenant { document, input, fields: Fields::new(&document.object["spec"]), warnings: Vec::new() };
        let converted = tenant.convert(namespace, &schema).with_context(|| document.to_string())?;
        let is_new = objects.iter().all(|other| other["metadata"] != converted[0]["metadata"]);
        ensure!(is_new, "{document}: appears twice in the input");
        objects.extend(converted);
        tenant.warnings.append(&mut tenant.fields.warnings);
        let unconverted = tenant.fields.unconverted().into_iter().map(|path| format!("{path}: not carried over"));
        unconverted.chain(tenant.warnings).for_each(|text| terminal::tell(format!("warning: {document}: {text}")));
    }
    ensure!(!objects.is_empty(), "the input contains no {KIND}");
    Ok(objects)
}

impl Tenant<'_> {
    /// Returns the Secret with the tenant's keys, the Secret with its etcd client certificate, and the ControlPlane.
    fn convert(&mut self, namespace: Option<&str>, schema: &Value) -> anyhow::Result<[Value; 3]> {
        let old_name = self.document.text("/metadata/name");
        let namespace = self.document.object["metadata"]["namespace"].as_str().or(namespace);
        // The name must differ, because Kamaji's Deployment and Secrets have the names that the operator would use.
        let name = names::fit(&format!("{}-hosted", old_name.replace('.', "-")), Limit::ControlPlane);
        let keys_name = format!("{name}-import");
        let client_name = format!("{name}-datastore");
        let (mut external, client) = self.store()?;
        let mut keys = self.root_keys()?;
        keys.extend(self.encryption()?.map(|file| (encryption::FILE.into(), file)));
        external["certificateAuthoritySecret"] = json!({"name": client_name});
        external["keySecret"] = json!({"name": client_name});
        // Encryption is on by default, so it is turned off for a tenant that doesn't encrypt its Secrets.
        let encryption_enabled = (!keys.contains_key(encryption::FILE)).then_some(false);
        let imported_settings = json!({
            "import": {"secret": {"name": keys_name}},
            "etcd": {"external": external},
            "expose": self.address()?,
            "encryption": {"enabled": encryption_enabled},
        });
        let mut spec = self.fields.carry_over();
        kamaji_defaults::preserve_behaviour(&mut self.fields, &mut spec, old_name, &name);
        merge(&mut spec, &without_nulls(imported_settings));
        kamaji_fields::drop_empty(&mut spec);
        let conversion_error = |error: String| anyhow!("as a ControlPlane, {error}");
        schema::check(&mut spec, schema, "spec").map_err(|problem| conversion_error(problem.message))?;

        let metadata = ObjectMeta { name: Some(name), namespace: namespace.map(String::from), ..Default::default() };
        let version = format!("{GROUP}/v1alpha1");
        let control_plane = json!({"apiVersion": version, "kind": "ControlPlane", "metadata": metadata, "spec": spec});
        // The operator's own validation runs here, so that a bad spec or key is reported before anything is applied.
        let resource = serde_json::from_value(control_plane.clone())?;
        let settings = Settings::default();
        let mut plan = Plan::new(&resource, None, &settings).map_err(|problem| conversion_error(problem.message))?;
        let inputs = Inputs(plan.import_source()?.into_iter().map(|source| (source, keys.clone())).collect());
        plan.import(&inputs, Timestamp::now()).map_err(|problem| conversion_error(problem.message))?;
        self.warnings.extend(plan.ignored.into_iter().map(|text| conversion_error(text).to_string()));
        self.warnings.push(format!(
            "deleting this {KIND} erases the data in etcd, unless you first annotate the {KIND} with \
             kamaji.clastix.io/paused=true and remove its finalizers"
        ));
        let [keys, client] = [(keys_name, keys), (client_name, client)]
            .map(|(name, files)| json!(secret(&metadata, &name, "Opaque", files)));
        Ok([keys, client, control_plane])
    }

    fn find(&self, kind: &str, name: &str) -> anyhow::Result<&Document> {
        let is_in_namespace = |other: &Document| {
            ["", self.document.text("/metadata/namespace")].contains(&other.text("/metadata/namespace"))
        };
        let document = self.input.iter().find(|other| {
            other.text("/kind") == kind && other.text("/metadata/name") == name && is_in_namespace(other)
        });
        document.with_context(|| format!("the input has no {kind} {name:?}; add it"))
    }

    /// Reads files from a Secret. Each item of `keys` is a file name and the Secret's key for it.
    fn files(&self, secret: &str, keys: &[(&str, &str)]) -> anyhow::Result<Files> {
        let document = self.find("Secret", secret)?;
        let decoded = serde_json::from_value(document.object.clone());
        let mut files = secret_files(decoded.map_err(|_| anyhow!("{document}: data: each value must be base64"))?);
        let take = |(file, key): &(&str, &str)| {
            Ok((file.to_string(), files.remove(*key).with_context(|| format!("{document} has no key {key:?}"))?))
        };
        keys.iter().map(take).collect()
    }

    /// Returns the Secret's name from the status, or else the name that Kamaji uses by default.
    fn secret_name(&self, status_path: &str, suffix: &str) -> String {
        let name_in_status =
            Some(self.document.text(&format!("/status/{status_path}/secretName"))).filter(|name| !name.is_empty());
        name_in_status.map_or(format!("{}-{suffix}", self.document.text("/metadata/name")), String::from)
    }

    /// Reads the cluster's CA, the front proxy's CA and the service-account key from Kamaji's Secrets.
    fn root_keys(&self) -> anyhow::Result<Files> {
        let mut files = Files::new();
        for (status_path, suffix, keys) in [
            ("ca", "ca", &["ca.crt", "ca.key"][..]),
            ("frontProxyCA", "front-proxy-ca-certificate", &["front-proxy-ca.crt", "front-proxy-ca.key"]),
            ("sa", "sa-certificate", &["sa.key"]),
        ] {
            let keys: Vec<_> = keys.iter().map(|key| (*key, *key)).collect();
            files.extend(self.files(&self.secret_name(&format!("certificates/{status_path}"), suffix), &keys)?);
        }
        Ok(files)
    }

    fn encryption(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let Some((secret, key)) = self.fields.take_encryption() else { return Ok(None) };
        Ok(self.files(&secret, &[("file", &key)])?.remove("file"))
    }

    /// Returns `spec.etcd.external`, and the files for its client Secret.
    fn store(&mut self) -> anyhow::Result<(Value, Files)> {
        let overrides = self.fields.take("dataStoreOverrides");
        ensure!(overrides.is_null(), "spec.dataStoreOverrides: only a tenant with a single DataStore can be imported");
        // The user name isn't needed, because etcd takes it from the client certificate.
        let [store_in_spec, schema, _] =
            ["dataStore", "dataStoreSchema", "dataStoreUsername"].map(|field| self.fields.take(field));
        let storage = &self.document.object["status"]["storage"];
        let (Some(name), Some(schema)) = (
            storage["dataStoreName"].as_str().or(store_in_spec.as_str()),
            storage["setup"]["schema"].as_str().or(schema.as_str()),
        ) else {
            bail!("status.storage: is required to find the data; export the object with kubectl get -o yaml");
        };
        let store = self.find("DataStore", name)?;
        let driver = store.text("/spec/driver");
        ensure!(driver == "etcd", "spec.dataStore: {name:?} is {driver}, and only etcd can be imported");
        let endpoints = store.object["spec"]["endpoints"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let servers: Vec<String> = endpoints.map(|endpoint| format!("https://{endpoint}")).collect();
        let secret = self.secret_name("storage/certificate", "datastore-certificate");
        let client =
            self.files(&secret, &[("ca.crt", "ca.crt"), ("tls.crt", "server.crt"), ("tls.key", "server.key")])?;
        let expires_at = pki::expiry(&client["tls.crt"])
            .with_context(|| format!("Secret {secret:?}: server.crt is not a certificate"))?;
        self.warnings.push(format!(
            "the etcd client certificate expires at {expires_at}, and the operator doesn't renew it; \
             replace it before then in the Secret that spec.etcd.external.keySecret names"
        ));
        Ok((json!({"servers": servers, "prefix": format!("/{schema}")}), client))
    }

    /// Returns a `spec.expose` that keeps the tenant's address, and adopts Kamaji's Service.
    fn address(&mut self) -> anyhow::Result<Value> {
        let status = &self.document.object["status"];
        let fields = &mut self.fields;
        let [address, advertised, port] =
            ["address", "advertiseAddress", "port"].map(|field| fields.take(&format!("networkProfile.{field}")));
        let published = status["controlPlaneEndpoint"].as_str().and_then(|text| text.rsplit_once(':'));
        let (mut host, mut port) = match published {
            Some((host, port)) => (json!(host.trim_matches(['[', ']'])), json!(port.parse::<u16>().ok())),
            None => (address.clone(), port),
        };
        let service_port = port.clone();
        // If there is an Ingress or a Gateway, clients connect to its hostname and not to the Service.
        for route in ["ingress", "gateway"] {
            let route_spec = fields.take(&format!("controlPlane.{route}"));
            let Some(name) = route_spec["hostname"].as_str() else { continue };
            let (name, number) = name.split_once(':').unwrap_or((name, ""));
            host = json!(name);
            port = number.parse::<u16>().map_or(service_port.clone(), Value::from);
            let type_ = if route == "ingress" { "Ingress" } else { "TLSRoute" };
            self.warnings.push(format!(
                "spec.controlPlane.{route}: Kamaji's {type_} is deleted with the {KIND}. Before you delete that, set \
                 spec.expose.type to {type_}, and set the ingress class or parentRefs"
            ));
        }
        ensure!(
            host.is_string(),
            "status.controlPlaneEndpoint: is required; export the object with kubectl get -o yaml"
        );
        let service = &status["kubernetesResources"]["service"];
        let is_ip = |value: &&Value| value.as_str().is_some_and(|text| text.parse::<std::net::IpAddr>().is_ok());
        let address_for_pods =
            [&advertised, &host, &address, &service["loadBalancer"]["ingress"][0]["ip"]].into_iter().find(is_ip);
        // The address is unusable if a proxy changes the port, because pods would connect to it on the proxy's port.
        let address_for_pods = if port == service_port { address_for_pods } else { None };
        Ok(json!({
            "host": host,
            "port": port,
            "advertiseAddress": address_for_pods.filter(|address| **address != host),
            "adoptService": service["name"].as_str().unwrap_or(self.document.text("/metadata/name")),
        }))
    }
}
