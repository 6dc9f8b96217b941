//! Lists every image that the operator uses, and decides where each is pulled from.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::versions;
use crate::api::{problem::Problem, version::Version};

pub const FLANNEL: [&str; 2] =
    ["ghcr.io/flannel-io/flannel:v0.27.4", "ghcr.io/flannel-io/flannel-cni-plugin:v1.8.0-flannel1"];
pub const KUBERNETES_REGISTRY: &str = "registry.k8s.io";
const BINARIES: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];

pub fn kubernetes(binary: &str, version: &Version) -> String {
    format!("{KUBERNETES_REGISTRY}/{binary}:{version}")
}

pub fn etcd(version: &str) -> String {
    format!("quay.io/coreos/etcd:v{}", version.trim_start_matches('v'))
}

pub fn core_dns(version: &Version) -> String {
    format!("{KUBERNETES_REGISTRY}/coredns/coredns:v{}", versions::kubernetes(version).core_dns)
}

/// Returns the pause image that kubeadm configures for a worker's container runtime.
fn pause(version: &Version) -> String {
    format!("{KUBERNETES_REGISTRY}/pause:{}", versions::kubernetes(version).pause)
}

/// Returns every image that a ControlPlane and its workers pull.
pub fn of_control_plane(version: &Version, etcd_version: &str, helper: &str) -> Vec<String> {
    let binaries = BINARIES.map(|binary| kubernetes(binary, version));
    binaries.into_iter().chain([etcd(etcd_version), core_dns(version), pause(version), helper.into()]).collect()
}

/// Moves an image to another registry and keeps its path. An image that is already in that registry is unchanged.
pub fn mirrored(official: &str, registry: Option<&str>) -> String {
    let Some(registry) = registry.map(|text| format!("{}/", text.trim_end_matches('/'))) else {
        return official.into();
    };
    match official.split_once('/') {
        _ if official.starts_with(&registry) => official.into(),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => registry + path,
        _ => registry + official,
    }
}

fn has_valid_characters(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@[]".contains(c))
}

pub fn check_registry(field: &str, text: &str) -> Result<(), Problem> {
    let (_, path) = text.split_once('/').unwrap_or_default();
    let is_path = path.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_./".contains(c));
    match has_valid_characters(text) && is_path && !text.contains("//") && !text.contains('@') {
        true => Ok(()),
        false => {
            Err(Problem::invalid(field, "must be a host with an optional lower-case path, such as mirror.example/k8s"))
        }
    }
}

fn without_digest(reference: &str) -> &str {
    reference.split('@').next().unwrap_or_default()
}

fn repository(reference: &str) -> &str {
    let name = without_digest(reference);
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(repository, _)| repository)
}

/// Returns `image` as it is named in the mirror that holds `other`, if both are versions of the same image.
pub fn in_repository_of(image: &str, other: &str) -> String {
    let [own, mirror] = [image, other].map(repository);
    let is_same_image = own.rsplit('/').next() == mirror.rsplit('/').next();
    if is_same_image { format!("{mirror}{}", &image[own.len()..]) } else { image.into() }
}

/// Returns the version in an image's tag, if the tag is one.
pub fn version_of(reference: &str) -> Option<Version> {
    Version::parse(without_digest(reference).rsplit_once(':')?.1).ok()
}

/// The fields of a ControlPlane's spec that say where its images come from.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sources {
    #[serde(rename = "imageRegistry")]
    pub registry: Option<String>,
    #[serde(rename = "images")]
    pub overrides: BTreeMap<String, String>,
}

impl Sources {
    pub fn image(&self, official: &str) -> String {
        let from_registry = mirrored(official, self.registry.as_deref());
        match self.overrides.get(official) {
            Some(digest) if digest.starts_with("sha256:") => format!("{}@{digest}", without_digest(&from_registry)),
            replacement => replacement.cloned().unwrap_or(from_registry),
        }
    }

    /// Validates the fields, and returns a warning for each override that has no effect. An override for another tag
    /// gets no warning, because it may be meant for another version.
    pub(super) fn check(&self, version: &Version, helper: &str) -> Result<Vec<String>, Problem> {
        self.registry.iter().try_for_each(|text| check_registry("spec.imageRegistry", text))?;
        let used: Vec<_> = of_control_plane(version, "", helper).into_iter().chain(FLANNEL.map(String::from)).collect();
        let mut ignored = Vec::new();
        for (official, replacement) in &self.overrides {
            let field = format!("spec.images[{official:?}]");
            let is_digest = |text: &str| text.len() == 64 && text.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
            if !has_valid_characters(replacement)
                || replacement.split_once("sha256:").is_some_and(|(_, digest)| !is_digest(digest))
            {
                return Err(Problem::invalid(
                    field,
                    "must be a digest (sha256: and 64 hexadecimal digits) or a full image reference",
                ));
            }
            if repository(official) == repository(&pause(version)) {
                ignored.push(format!("{field}: set the pause image in each node's container runtime instead"));
            } else if repository(official) == official
                || used.iter().all(|image| repository(image) != repository(official))
            {
                // Overrides are looked up by the full reference, so a key without a tag never matches either.
                ignored.push(format!("{field}: the operator uses no such image; `matryoshka images` lists the names"));
            }
        }
        Ok(ignored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn an_image_keeps_its_path_and_is_mirrored_once() {
        for (official, expected) in [
            ("quay.io/coreos/etcd:v3", "m.test/k/coreos/etcd:v3"),
            ("localhost/a:1", "m.test/k/a:1"),
            ("team/a:1", "m.test/k/team/a:1"),
            ("a:1", "m.test/k/a:1"),
            ("m.test/k/a:1", "m.test/k/a:1"),
            ("m.test/kk/a:1", "m.test/k/kk/a:1"),
        ] {
            assert_eq!(mirrored(official, Some("m.test/k/")), expected);
        }
    }

    #[test]
    fn an_override_is_a_digest_or_a_reference_and_an_unused_one_is_reported() {
        let (digest, version) = (format!("sha256:{}", "0".repeat(64)), Version::parse("1.34.3").unwrap());
        let dns = core_dns(&version);
        let sources: Sources = yaml(&format!(
            "{{imageRegistry: m.test, images: {{'{dns}': '{digest}', 'h:1@old': '{digest}', 'quay.io/coreos/etcd:v9': 'e/f:9',
              'registry.k8s.io/kube-proxy': a, 'etcd:v9': a, 'registry.k8s.io/pause:3.9': a}}}}"
        ));
        assert_eq!(sources.image(&dns), format!("m.test/coredns/coredns:v1.12.1@{digest}"));
        assert_eq!(sources.image("h:1@old"), format!("m.test/h:1@{digest}"));
        assert_eq!([etcd("9"), etcd("8")].map(|each| sources.image(&each)), ["e/f:9", "m.test/coreos/etcd:v8"]);
        assert_eq!(sources.check(&version, "h:2").unwrap().len(), 3);
        for bad in [
            "{images: {a: 'sha256:0'}}",
            "{images: {a: 'b c'}}",
            "{imageRegistry: 'https://m.test'}",
            "{imageRegistry: 'm.test/a:1'}",
        ] {
            assert!(yaml::<Sources>(bad).check(&version, "h").is_err(), "{bad}");
        }
    }
}
