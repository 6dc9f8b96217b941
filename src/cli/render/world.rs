//! Plays the cluster: holds the input's Secrets and ConfigMaps, and renders each resource once
//! those that it reads are there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{anyhow, ensure};
use k8s_openapi::{
    api::core::v1::{ConfigMap, Secret},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{documents::Document, schema};
use crate::{
    api::{
        self, GROUP,
        matryoshka::{KubeAPIServer, KubeCertificate, KubeControllerManager, KubeScheduler, Kubeconfig},
        problem::{Problem, Reason},
    },
    render::{
        Settings, certificate,
        component::{self, Component},
        inputs::{self, Files, Inputs, Source, SourceKind},
        kubeconfig,
        names::{self, WRITER_ANNOTATION},
    },
};

#[derive(Default)]
pub struct Rendered {
    pub objects: Vec<Value>,
    pub warnings: Vec<String>,
}

pub fn render(documents: Vec<Document>, namespace: Option<&str>, settings: &Settings) -> anyhow::Result<Rendered> {
    let mut world = World::default();
    let resources = world.admit(documents, namespace)?;
    // Those that write Secrets go first, so that a pod's optional Secret counts if it is made here.
    let (mut waiting, components): (Vec<_>, Vec<_>) =
        resources.iter().partition(|each| each.object["spec"]["secretName"].is_string());
    while !waiting.is_empty() {
        let failures: Vec<_> =
            waiting.iter().filter_map(|each| Some((*each, world.render(each, settings).err()?))).collect();
        let cause = failures.iter().find(|(_, problem)| problem.reason != Reason::SecretMissing);
        if let Some((document, problem)) = cause.or(failures.first().filter(|_| failures.len() == waiting.len())) {
            return Err(anyhow!("{document}: {problem}"));
        }
        waiting = failures.into_iter().map(|(document, _)| document).collect();
    }
    for document in components {
        world.render(document, settings).map_err(|problem| anyhow!("{document}: {problem}"))?;
    }
    if resources.is_empty() {
        world.rendered.warnings.push(format!("the input holds no resource of {GROUP}"));
    }
    Ok(world.rendered)
}

/// Kind, namespace and name.
type Identity = (String, String, String);

fn identity(object: &Value) -> Identity {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_string();
    (text("/kind"), text("/metadata/namespace"), text("/metadata/name"))
}

#[derive(Default)]
struct World {
    files: BTreeMap<Identity, Files>,
    /// `Kind/name` for each object, or None for one that isn't ours.
    writers: BTreeMap<Identity, Option<String>>,
    rendered: Rendered,
}

impl World {
    /// Validates the input, keeps its Secrets and ConfigMaps, and returns its resources.
    fn admit(&mut self, documents: Vec<Document>, namespace: Option<&str>) -> anyhow::Result<Vec<Document>> {
        let schemas = schemas();
        let mut resources = Vec::new();
        for mut document in documents {
            let (api_version, kind) = (document.text("/apiVersion"), document.text("/kind"));
            let is_ours = api_version.split('/').next() == Some(GROUP);
            let Some((wanted, schema)) =
                schemas.get(kind).filter(|(wanted, _)| is_ours || wanted != "v1" || api_version == "v1")
            else {
                let kinds: Vec<&str> =
                    schemas.iter().filter(|(_, (version, _))| version != "v1").map(|(kind, _)| kind.as_str()).collect();
                ensure!(!is_ours, "{document}: kind: must be one of {}", kinds.join(", "));
                continue;
            };
            ensure!(api_version == wanted, "{document}: apiVersion: must be {wanted}");
            self.admit_one(&mut document, schema, namespace).map_err(|problem| anyhow!("{document}: {problem}"))?;
            resources.extend(is_ours.then_some(document));
        }
        Ok(resources)
    }

    fn admit_one(&mut self, document: &mut Document, schema: &Value, namespace: Option<&str>) -> Result<(), Problem> {
        document.object.as_object_mut().map(|fields| fields.remove("status"));
        schema::check(&mut document.object, schema, "")?;
        names::check_object_name("metadata.name", document.text("/metadata/name"))?;
        if let Some(namespace) = namespace.filter(|_| document.text("/metadata/namespace").is_empty()) {
            document.object["metadata"]["namespace"] = namespace.into();
        }
        let (object, id) = (&document.object, identity(&document.object));
        let writer = object["metadata"]["annotations"][WRITER_ANNOTATION].as_str().map(String::from);
        if self.writers.insert(id.clone(), writer).is_some() {
            return Err(Problem::invalid("metadata.name", "the input holds this object twice; remove one"));
        }
        match id.0.as_str() {
            "Secret" => self.files.insert(id, inputs::secret_files(decode(object)?)),
            "ConfigMap" => self.files.insert(id, inputs::config_map_files(decode(object)?)),
            _ => None,
        };
        Ok(())
    }

    fn render(&mut self, document: &Document, settings: &Settings) -> Result<(), Problem> {
        let (kind, namespace, name) = identity(&document.object);
        let writer = format!("{kind}/{name}");
        let (mut object, ignored) = match kind.as_str() {
            "KubeAPIServer" => self.component(&decode::<KubeAPIServer>(&document.object)?, settings)?,
            "KubeControllerManager" => self.component(&decode::<KubeControllerManager>(&document.object)?, settings)?,
            "KubeScheduler" => self.component(&decode::<KubeScheduler>(&document.object)?, settings)?,
            "Kubeconfig" => {
                let resource: Kubeconfig = decode(&document.object)?;
                let plan = kubeconfig::Plan::new(&resource)?;
                let inputs = self.inputs(&namespace, plan.sources(), Files::clone);
                (json!(plan.finish(&inputs)?), Vec::new())
            }
            _ => self.certificate(&decode(&document.object)?, &writer)?,
        };
        object["metadata"]["annotations"][WRITER_ANNOTATION] = writer.as_str().into();
        let id = identity(&object);
        self.check_free(&id, &writer)?;
        if id.0 == "Secret" {
            self.files.insert(id.clone(), inputs::secret_files(decode(&object)?));
        }
        self.writers.insert(id, Some(writer));
        self.rendered.objects.push(object);
        self.rendered.warnings.extend(ignored.iter().map(|field| format!("{document}: {field}")));
        Ok(())
    }

    fn component(&self, resource: &impl Component, settings: &Settings) -> Result<(Value, Vec<String>), Problem> {
        let plan = component::Plan::new(resource, settings)?;
        let digests = self.inputs(&resource.namespace().unwrap_or_default(), plan.sources(), inputs::digests);
        let ignored = plan.ignored.clone();
        Ok((json!(plan.finish(&digests)?), ignored))
    }

    fn certificate(&self, resource: &KubeCertificate, writer: &str) -> Result<(Value, Vec<String>), Problem> {
        let (plan, namespace) = (certificate::Plan::new(resource)?, resource.namespace().unwrap_or_default());
        let target = source_identity(&namespace, &plan.target);
        self.check_free(&target, writer)?;
        let (inputs, ignored) = (self.inputs(&namespace, plan.sources(), Files::clone), plan.ignored.clone());
        Ok((json!(plan.finish(&inputs, self.files.get(&target), Timestamp::now())?.secret), ignored))
    }

    fn inputs<File>(
        &self,
        namespace: &str,
        sources: BTreeSet<Source>,
        view: fn(&Files) -> BTreeMap<String, File>,
    ) -> Inputs<File> {
        let find = |source: Source| Some((source.clone(), view(self.files.get(&source_identity(namespace, &source))?)));
        Inputs(sources.into_iter().filter_map(find).collect())
    }

    fn check_free(&self, id: &Identity, writer: &str) -> Result<(), Problem> {
        let Some(holder) = self.writers.get(id).filter(|holder| holder.as_deref() != Some(writer)) else {
            return Ok(());
        };
        let field = if id.0 == "Secret" { "spec.secretName" } else { "metadata.name" };
        let holder = holder.as_deref().unwrap_or("something else");
        Err(Problem::new(
            Reason::NotOwned,
            format!("{field}: {} {:?} belongs to {holder}; choose another name", id.0, id.2),
        ))
    }
}

fn source_identity(namespace: &str, source: &Source) -> Identity {
    let kind = match source.kind {
        SourceKind::Secret => Secret::kind(&()),
        SourceKind::ConfigMap => ConfigMap::kind(&()),
    };
    (kind.into(), namespace.into(), source.name().into())
}

fn decode<T: DeserializeOwned>(object: &Value) -> Result<T, Problem> {
    serde_path_to_error::deserialize(object).map_err(|error| Problem::invalid(error.path(), error.inner()))
}

/// The API version and schema of each kind that we read.
fn schemas() -> BTreeMap<String, (String, Value)> {
    fn of<T: JsonSchema>() -> Value {
        let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
        settings.into_generator().into_root_schema_for::<T>().into()
    }
    let ours = api::crds().into_iter().map(|crd| {
        let version = &crd.spec.versions[0];
        let mut schema = json!(version.schema)["openAPIV3Schema"].take();
        let fields = &mut schema["properties"];
        (fields["apiVersion"], fields["kind"], fields["metadata"]) = (json!({}), json!({}), of::<ObjectMeta>());
        (crd.spec.names.kind.clone(), (format!("{}/{}", crd.spec.group, version.name), schema))
    });
    let core = [("Secret", of::<Secret>()), ("ConfigMap", of::<ConfigMap>())];
    ours.chain(core.map(|(kind, schema)| (kind.into(), ("v1".into(), schema)))).collect()
}
