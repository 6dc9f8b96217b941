//! An in-memory stand-in for the cluster. It holds the input's Secrets and ConfigMaps, and renders each resource once
//! the Secrets that it reads exist.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{anyhow, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::core::ObjectMeta;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    documents::Document,
    objects::{self, Output},
    schema,
};
use crate::{
    api::{
        self, GROUP,
        matryoshka::CLASS_KIND,
        names::{self, WRITER_ANNOTATION},
        problem::{Problem, Reason},
    },
    render::{
        Settings,
        class::Class,
        inputs::{Inputs, Source},
    },
    util::{
        encoding::without_nulls,
        files::{self, Files},
    },
};

#[derive(Default)]
pub struct Rendered {
    pub objects: Vec<Value>,
    pub warnings: Vec<String>,
}

pub fn render(documents: Vec<Document>, namespace: Option<&str>, settings: &Settings) -> anyhow::Result<Rendered> {
    let mut cluster = FakeCluster::default();
    let mut resources = cluster.load(documents, namespace)?;
    // If the input includes earlier output, skip the child resources: their parents render them again.
    resources.retain(|document| !cluster.writers.contains_key(&writer_identity(&document.object)));
    if !cluster.classes.is_empty() && resources.iter().all(|document| document.text("/kind") != "ControlPlane") {
        cluster.rendered.warnings.push("to validate a ControlPlaneClass fully, add a ControlPlane to the input".into());
    }
    if resources.is_empty() {
        cluster.rendered.warnings.push(format!("the input has no resource of the API group {GROUP}"));
    }
    // All Secrets are rendered before any workload, so that a pod sees an optional Secret that is also rendered here.
    let mut waiting = std::mem::take(&mut resources);
    while !waiting.is_empty() {
        let (rendered_before, mut missing_secret) = (resources.len(), None);
        for document in std::mem::take(&mut waiting) {
            let output = objects::prerequisites(&cluster.view(&document.object), settings);
            match output.and_then(|output| cluster.store(&document, output)) {
                Ok(children) => {
                    waiting.extend(children);
                    resources.push(document);
                }
                Err(problem) if problem.reason == Reason::SecretMissing => {
                    missing_secret.get_or_insert(anyhow!("{document}: {problem}"));
                    waiting.push(document);
                }
                Err(problem) => return Err(anyhow!("{document}: {problem}")),
            }
        }
        // A missing Secret is an error only after a pass without progress, because another resource may render it.
        if let Some(error) = missing_secret
            && resources.len() == rendered_before
        {
            return Err(error);
        }
    }
    for document in resources {
        let output = objects::workload(&cluster.view(&document.object), settings);
        output
            .and_then(|output| cluster.store(&document, output))
            .map_err(|problem| anyhow!("{document}: {problem}"))?;
    }
    Ok(cluster.rendered)
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    kind: String,
    namespace: String,
    name: String,
}

fn identity(object: &Value) -> Identity {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_string();
    Identity { kind: text("/kind"), namespace: text("/metadata/namespace"), name: text("/metadata/name") }
}

/// Returns the resource that the object's `written-by` annotation names. Without one, the kind and name are empty.
fn writer_identity(object: &Value) -> Identity {
    let writer = object["metadata"]["annotations"][WRITER_ANNOTATION].as_str().and_then(|text| text.split_once('/'));
    let (kind, name) = writer.unwrap_or_default();
    Identity { kind: kind.into(), name: name.into(), ..identity(object) }
}

#[derive(Default)]
struct FakeCluster {
    files: BTreeMap<Identity, Files>,
    /// The `Kind/name` of the resource that wrote each object, or `None` if the user supplied the object.
    writers: BTreeMap<Identity, Option<String>>,
    classes: Vec<Class>,
    rendered: Rendered,
}

impl FakeCluster {
    /// Validates the input, keeps its Secrets and ConfigMaps, and returns its resources.
    fn load(&mut self, documents: Vec<Document>, namespace: Option<&str>) -> anyhow::Result<Vec<Document>> {
        let schemas = schemas(&documents);
        let mut resources = Vec::new();
        for mut document in documents {
            let api_version = document.text("/apiVersion");
            let kind = document.text("/kind");
            let is_matryoshka = api_version.split('/').next() == Some(GROUP);
            // Other projects' kinds are skipped, even one that is named Secret or ConfigMap. One of matryoshka's kinds
            // with the wrong apiVersion is an error.
            let Some((expected_version, schema)) = schemas
                .get(kind)
                .filter(|(expected_version, _)| is_matryoshka || expected_version != "v1" || api_version == "v1")
            else {
                ensure!(!is_matryoshka, "{document}: kind: must be one of {}", api::kind_names().join(", "));
                continue;
            };
            ensure!(api_version == expected_version, "{document}: apiVersion: must be {expected_version}");
            self.load_one(&mut document, schema, namespace).map_err(|problem| anyhow!("{document}: {problem}"))?;
            if document.text("/kind") == CLASS_KIND {
                let spec = serde_json::from_value(document.object["spec"].clone()).unwrap_or_default();
                self.classes.push(Class { name: document.text("/metadata/name").into(), spec });
            }
            resources.extend(is_matryoshka.then_some(document));
        }
        Ok(resources)
    }

    fn load_one(&mut self, document: &mut Document, schema: &Value, namespace: Option<&str>) -> Result<(), Problem> {
        document.object.as_object_mut().map(|fields| fields.remove("status"));
        schema::check(&mut document.object, schema, "")?;
        names::check_object_name("metadata.name", document.text("/metadata/name"))?;
        if let Some(namespace) = namespace
            && document.text("/metadata/namespace").is_empty()
        {
            document.object["metadata"]["namespace"] = namespace.into();
        }
        let (object, id) = (&document.object, identity(&document.object));
        let writer = object["metadata"]["annotations"][WRITER_ANNOTATION].as_str().map(String::from);
        if self.writers.insert(id, writer).is_some() {
            return Err(Problem::invalid("metadata.name", "the input contains this object twice; remove one copy"));
        }
        self.store_files(object)
    }

    fn view<'a>(&'a self, resource: &'a Value) -> ResourceInContext<'a> {
        ResourceInContext { cluster: self, resource, id: identity(resource) }
    }

    /// Stores the rendered objects, and returns those that are matryoshka resources and must be rendered next.
    fn store(&mut self, document: &Document, output: Output) -> Result<Vec<Document>, Problem> {
        let Identity { kind, name, .. } = identity(&document.object);
        let (writer, mut children) = (format!("{kind}/{name}"), Vec::new());
        for mut object in output.objects.into_iter().map(without_nulls) {
            object["metadata"]["annotations"][WRITER_ANNOTATION] = writer.as_str().into();
            let id = identity(&object);
            self.view(&document.object).check_free(&id.kind, &id.name)?;
            self.store_files(&object)?;
            self.writers.insert(id, Some(writer.clone()));
            children.extend(
                object["apiVersion"].as_str().filter(|text| text.starts_with(GROUP)).map(|_| document.child(&object)),
            );
            self.rendered.objects.push(object);
        }
        // A child's warnings would only repeat its parent's.
        if writer_identity(&document.object).kind.is_empty() {
            self.rendered.warnings.extend(output.ignored.iter().map(|field| format!("{document}: {field}")));
        }
        Ok(children)
    }

    fn store_files(&mut self, object: &Value) -> Result<(), Problem> {
        let id = identity(object);
        match id.kind.as_str() {
            "Secret" => self.files.insert(id, files::secret_files(decode(object)?)),
            "ConfigMap" => self.files.insert(id, files::config_map_files(decode(object)?)),
            _ => None,
        };
        Ok(())
    }
}

/// One resource, and what it can see of its namespace.
pub struct ResourceInContext<'a> {
    cluster: &'a FakeCluster,
    resource: &'a Value,
    id: Identity,
}

impl ResourceInContext<'_> {
    pub fn kind(&self) -> &str {
        &self.id.kind
    }

    pub fn resource<K: DeserializeOwned>(&self) -> Result<K, Problem> {
        decode(self.resource)
    }

    pub fn spec(&self) -> &Value {
        &self.resource["spec"]
    }

    pub fn classes(&self) -> Vec<&Class> {
        self.cluster.classes.iter().collect()
    }

    fn in_namespace(&self, kind: &str, name: &str) -> Identity {
        Identity { kind: kind.into(), namespace: self.id.namespace.clone(), name: name.into() }
    }

    pub fn files(&self, kind: &str, name: &str) -> Option<&Files> {
        self.cluster.files.get(&self.in_namespace(kind, name))
    }

    pub fn inputs<File>(
        &self,
        sources: BTreeSet<Source>,
        convert: fn(&Files) -> BTreeMap<String, File>,
    ) -> Inputs<File> {
        let find =
            |source: Source| Some((source.clone(), convert(self.files(&format!("{:?}", source.kind), source.name())?)));
        Inputs(sources.into_iter().filter_map(find).collect())
    }

    /// Fails if an object of this kind and name exists, and this resource didn't write it.
    pub fn check_free(&self, kind: &str, name: &str) -> Result<(), Problem> {
        let writer = format!("{}/{}", self.id.kind, self.id.name);
        let holder = self.cluster.writers.get(&self.in_namespace(kind, name));
        let Some(holder) = holder.filter(|holder| holder.as_ref() != Some(&writer)) else { return Ok(()) };
        let field = if self.resource["spec"]["secretName"] == name { "spec.secretName" } else { "metadata.name" };
        let holder = holder.as_deref().unwrap_or("something else");
        Err(Problem::new(
            Reason::NotOwned,
            format!("{field}: {kind} {name:?} belongs to {holder}; choose another name"),
        ))
    }
}

fn decode<T: DeserializeOwned>(object: &Value) -> Result<T, Problem> {
    serde_path_to_error::deserialize(object).map_err(|error| Problem::invalid(error.path(), error.inner()))
}

/// Returns the API version and schema of each kind that `render` reads from these documents.
fn schemas(documents: &[Document]) -> BTreeMap<String, (String, Value)> {
    fn of<T: JsonSchema>() -> Value {
        let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
        settings.into_generator().into_root_schema_for::<T>().into()
    }
    let present =
        api::KINDS.iter().filter(|(name, _)| documents.iter().any(|document| document.text("/kind") == *name));
    let custom = present.map(|(_, build)| {
        let crd = build();
        let version = &crd.spec.versions[0];
        let mut schema = json!(version.schema)["openAPIV3Schema"].take();
        let fields = &mut schema["properties"];
        fields["apiVersion"] = json!({});
        fields["kind"] = json!({});
        fields["metadata"] = of::<ObjectMeta>();
        (crd.spec.names.kind.clone(), (format!("{}/{}", crd.spec.group, version.name), schema))
    });
    let core = [("Secret", of::<Secret>()), ("ConfigMap", of::<ConfigMap>())];
    custom.chain(core.map(|(kind, schema)| (kind.into(), ("v1".into(), schema)))).collect()
}
