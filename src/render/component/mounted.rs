//! Finds the configuration files that a user's flags name, if the overlay mounts them from a Secret or a ConfigMap.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::{KeyToPath, Volume};
use serde_json::Value;

use super::{Component, Overlays};
use crate::render::{
    flags::Flags,
    inputs::{Inputs, Source, SourceKind},
};

/// A key of a Secret or ConfigMap that may hold a flag's file. A projected volume can give several candidates.
struct Candidate {
    flag: &'static str,
    source: Source,
    key: String,
}

/// Returns the objects to read for [`super::Plan::with_files`]. There are none unless the user's flags name such a
/// file.
pub fn configuration_sources(component: &impl Component) -> BTreeSet<Source> {
    candidates(component).into_iter().map(|candidate| candidate.source).collect()
}

/// Returns each flag's file. A missing or malformed file is skipped, because `references::check` or the binary reports
/// it.
pub fn read(component: &impl Component, files: &Inputs<Vec<u8>>) -> BTreeMap<&'static str, Value> {
    let parse = |Candidate { flag, source, key }| {
        let text = str::from_utf8(files.0.get(&source)?.get(&key)?).ok()?;
        Some((flag, serde_saphyr::from_str::<Value>(text).ok().filter(Value::is_object)?))
    };
    candidates(component).into_iter().filter_map(parse).collect()
}

fn candidates<C: Component>(component: &C) -> Vec<Candidate> {
    let flags = Flags::new(&component.common().extra_args, &[]).unwrap_or_default();
    let mut candidates = Vec::new();
    for (flag, path) in C::FILE_FLAGS.iter().filter_map(|flag| Some((*flag, flags.value(flag)?))) {
        if let Some((volume, file)) = locate(component.overlays(), Path::new(path)) {
            candidates.extend(keys(&volume, &file).into_iter().map(|(source, key)| Candidate { flag, source, key }));
        }
    }
    candidates
}

/// Returns the volume that holds a container path, and the path within that volume. The innermost mount wins.
fn locate(overlays: Overlays, path: &Path) -> Option<(Volume, PathBuf)> {
    let mounts = overlays.container.additional_volume_mounts?.into_iter();
    let mount =
        mounts.filter(|mount| path.starts_with(&mount.mount_path)).max_by_key(|mount| mount.mount_path.len())?;
    // The kubelet expands `subPathExpr` from the container's environment, so the file isn't known here.
    if mount.sub_path_expr.is_some() {
        return None;
    }
    let below = path.strip_prefix(&mount.mount_path).ok()?;
    let file = Path::new(mount.sub_path.as_deref().unwrap_or_default()).components().chain(below.components());
    Some((overlays.pod.additional_volumes?.into_iter().find(|volume| volume.name == mount.name)?, file.collect()))
}

/// Returns each Secret or ConfigMap of the volume that may supply the file, with the key that would hold it.
fn keys(volume: &Volume, file: &Path) -> Vec<(Source, String)> {
    let key = |kind, name: &str, items: &Option<Vec<KeyToPath>>| {
        let key = match items.as_ref().filter(|items| !items.is_empty()) {
            Some(items) => items.iter().find(|item| Path::new(&item.path) == file)?.key.clone(),
            None => file.to_str()?.into(),
        };
        Some((Source::new(kind, name, "spec.overlay").ok()?, key))
    };
    let mut keys = Vec::new();
    keys.extend(volume.config_map.as_ref().and_then(|map| key(SourceKind::ConfigMap, &map.name, &map.items)));
    keys.extend(
        volume.secret.as_ref().and_then(|secret| key(SourceKind::Secret, secret.secret_name.as_ref()?, &secret.items)),
    );
    for part in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
        keys.extend(part.config_map.as_ref().and_then(|map| key(SourceKind::ConfigMap, &map.name, &map.items)));
        keys.extend(part.secret.as_ref().and_then(|secret| key(SourceKind::Secret, &secret.name, &secret.items)));
    }
    keys
}
