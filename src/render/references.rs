//! Finds every Secret and ConfigMap that a rendered pod reads, and computes a checksum of their contents.

use k8s_openapi::api::core::v1::{Container, KeyToPath, PodSpec, PodTemplateSpec, Volume};

use super::inputs::{
    Inputs, Source,
    SourceKind::{self, ConfigMap, Secret},
};
use crate::{api::problem::Problem, util::hash::sha256};

#[derive(Debug)]
pub struct Reference {
    pub source: Source,
    /// None if the pod gets every key.
    pub keys: Option<Vec<String>>,
    pub optional: bool,
    /// The spec field to name in messages.
    pub field: String,
}

/// The kind, name, keys and `optional` flag of a reference in a pod spec.
type Use<'a> = (SourceKind, &'a str, Option<Vec<String>>, Option<bool>);

pub fn of(pod: &PodSpec) -> Result<Vec<Reference>, Problem> {
    let volumes = pod.volumes.iter().flatten().map(|volume| (format!("volume {:?}", volume.name), in_volume(volume)));
    let containers = pod.containers.iter().chain(pod.init_containers.iter().flatten());
    let environments =
        containers.map(|container| (format!("environment of {:?}", container.name), in_environment(container)));
    let mut references = Vec::new();
    for (location, uses) in volumes.chain(environments) {
        let field = format!("spec.overlay.spec, {location}");
        for (kind, name, keys, optional) in uses {
            let source = Source::new(kind, name, &field)?;
            references.push(Reference { source, keys, optional: optional == Some(true), field: field.clone() });
        }
    }
    Ok(references)
}

fn in_volume(volume: &Volume) -> Vec<Use<'_>> {
    let keys = |items: &Option<Vec<KeyToPath>>| {
        items
            .as_ref()
            .filter(|items| !items.is_empty())
            .map(|items| items.iter().map(|item| item.key.clone()).collect())
    };
    let mut uses = Vec::new();
    if let Some(secret) = &volume.secret {
        uses.push((Secret, secret.secret_name.as_deref().unwrap_or_default(), keys(&secret.items), secret.optional));
    }
    uses.extend(volume.config_map.iter().map(|map| (ConfigMap, map.name.as_str(), keys(&map.items), map.optional)));
    for part in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
        uses.extend(
            part.secret.iter().map(|secret| (Secret, secret.name.as_str(), keys(&secret.items), secret.optional)),
        );
        uses.extend(part.config_map.iter().map(|map| (ConfigMap, map.name.as_str(), keys(&map.items), map.optional)));
    }
    uses
}

fn in_environment(container: &Container) -> Vec<Use<'_>> {
    let only = |key: &String| Some(vec![key.clone()]);
    let mut uses = Vec::new();
    for from in container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
        uses.extend(
            from.secret_key_ref.iter().map(|target| (Secret, target.name.as_str(), only(&target.key), target.optional)),
        );
        uses.extend(
            from.config_map_key_ref
                .iter()
                .map(|target| (ConfigMap, target.name.as_str(), only(&target.key), target.optional)),
        );
    }
    for from in container.env_from.iter().flatten() {
        uses.extend(from.secret_ref.iter().map(|target| (Secret, target.name.as_str(), None, target.optional)));
        uses.extend(from.config_map_ref.iter().map(|target| (ConfigMap, target.name.as_str(), None, target.optional)));
    }
    uses
}

/// Fails if a pod couldn't start because a required object or key is missing.
pub fn check(references: &[Reference], inputs: &Inputs<[u8; 32]>) -> Result<(), Problem> {
    for Reference { source, keys, field, .. } in references.iter().filter(|reference| !reference.optional) {
        inputs.all(source, field)?;
        keys.iter().flatten().try_for_each(|key| inputs.file(source, key, field).map(drop))?;
    }
    Ok(())
}

/// Checks the references, and annotates the pod template so that the pods restart when a referenced object changes.
pub fn add_checksum(
    pods: &mut PodTemplateSpec,
    references: &[Reference],
    inputs: &Inputs<[u8; 32]>,
) -> Result<(), Problem> {
    check(references, inputs)?;
    let annotations = pods.metadata.get_or_insert_default().annotations.get_or_insert_default();
    annotations.insert(super::pod::CHECKSUM_ANNOTATION.into(), checksum(references, inputs));
    Ok(())
}

/// The checksum changes exactly when something that the pod reads changes.
pub(super) fn checksum(references: &[Reference], inputs: &Inputs<[u8; 32]>) -> String {
    let mut summary = String::new();
    for Reference { source, keys, .. } in references {
        for (key, digest) in inputs.0.get(source).into_iter().flatten() {
            if keys.as_ref().is_none_or(|keys| keys.contains(key)) {
                summary += &format!("{source} {key} {}\n", hex::encode(digest));
            }
        }
    }
    hex::encode(sha256(summary.as_bytes()))
}
