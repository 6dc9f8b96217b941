//! Merges and validates one host's settings: first its Cluster's, and then its Machine's on top. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;

use super::{check_no_nul, is_registry_path, script::File, steps, to_toml};
use crate::{
    api::{
        devops::{ClusterSpec, Customization, Downloads, MachineSpec, NodeSettings, Upgrade, UpgradeMode},
        names,
        problem::Problem,
    },
    pki,
    render::{
        cluster::{ClusterType, parse_flags},
        flags::merge_maps,
        inputs::{Inputs, Source, SourceKind},
    },
};

/// The limit for all of a host's files together, because the operator holds them in memory.
const MAX_FILE_BYTES: usize = 8 << 20;

/// A file to copy to `path` on the host, from `key` of a ConfigMap or Secret.
struct FileSpec {
    /// The entry's field path, for messages.
    field: String,
    source: Source,
    key: String,
    path: String,
    mode: String,
}

#[derive(Default)]
pub struct Settings {
    /// The step names in `skipConditions`. They may include names that [`steps::can_be_skipped`] refuses.
    pub skipped: BTreeSet<String>,
    /// Fields of the most recently added spec that have no effect, each with the reason.
    pub ignored: Vec<String>,
    /// Whether `upgrade.mode` is `Manual`, in which a worker is upgraded only once its Node has the upgrade label.
    pub is_upgraded_by_label: bool,
    pub skips_drain: bool,
    /// How many of the cluster's pods may be unready when the next node starts its upgrade.
    pub max_unready: CountOrPercent,
    files: Vec<FileSpec>,
    /// The commands of the hooks. The Cluster's commands run before the Machine's.
    pub(super) pre_install: Vec<String>,
    pub(super) post_install: Vec<String>,
    pub(super) kubelet_flags: BTreeMap<String, String>,
    /// Preflight checks to ignore, in lower case because that is how kubeadm compares them.
    ignored_checks: BTreeSet<String>,
    /// `failCgroupV1` in a bare-metal Cluster's KubeletConfiguration.
    pub(super) fails_cgroup_v1: Option<bool>,
    /// The network interface whose addresses the Node gets. Empty for the one that has the host's `ip`.
    pub(super) device: String,
    /// `debian` or `rhel`. Empty if the host may be either.
    pub(super) os_family: &'static str,
    pub(super) downloads: Downloads,
    /// The URLs of the mirrors, by the registry that they mirror.
    mirrors: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CountOrPercent {
    amount: usize,
    is_percentage: bool,
}

impl CountOrPercent {
    fn parse(value: &IntOrString) -> Option<Self> {
        match value {
            IntOrString::Int(count) => Some(Self { amount: (*count).try_into().ok()?, is_percentage: false }),
            IntOrString::String(text) => {
                let amount = text.strip_suffix('%')?.parse().ok().filter(|amount| *amount <= 100)?;
                Some(Self { amount, is_percentage: true })
            }
        }
    }

    /// Returns the count, or the percentage of `total` rounded down.
    pub fn of(self, total: usize) -> usize {
        if self.is_percentage { total * self.amount / 100 } else { self.amount }
    }
}

impl Settings {
    pub fn of_cluster(spec: &ClusterSpec) -> Result<Self, Problem> {
        check_no_nul("spec", &json!(spec))?;
        let os_family = match spec.os_type.as_deref().map(str::to_lowercase).as_deref() {
            None | Some("") => "",
            Some("debian" | "ubuntu") => "debian",
            Some("centos" | "rhel") => "rhel",
            Some(_) => {
                return Err(Problem::invalid("spec.osType", "must be centos, rhel, debian or ubuntu, or left out"));
            }
        };
        let kubeadm = if ClusterType::of(spec) == Some(ClusterType::Baremetal) { spec.kubeadm.as_ref() } else { None };
        let fails_cgroup_v1 = kubeadm.and_then(|documents| documents["KubeletConfiguration"]["failCgroupV1"].as_bool());
        let mut settings = Self { os_family, fails_cgroup_v1, ..Self::default() };
        if let Some(features) = &spec.features {
            settings.add_customization(&features.customization, "spec.features", &["cniInstall"])?;
            settings.add_upgrade(features.upgrade.as_ref(), "spec.features.upgrade")?;
        }
        settings.add_node_settings(&spec.settings).map(|()| settings)
    }

    pub fn with_machine(mut self, spec: &MachineSpec) -> Result<Self, Problem> {
        check_no_nul("spec", &json!(spec))?;
        self.ignored.clear();
        self.files.iter_mut().for_each(|file| file.field = format!("the Cluster's {}", file.field));
        if let Some(feature) = &spec.feature {
            self.add_customization(feature, "spec.feature", &[])?;
        }
        self.add_node_settings(&spec.settings).map(|()| self)
    }

    /// Adds skipped steps, hooks and files. `other_hooks` are valid hook names that are handled elsewhere.
    fn add_customization(&mut self, spec: &Customization, field: &str, other_hooks: &[&str]) -> Result<(), Problem> {
        for name in spec.skip_conditions.iter().flatten() {
            self.skipped.insert(name.clone());
            if !steps::can_be_skipped(name) {
                self.ignored.push(format!("{field}.skipConditions: there is no step {name:?} that can be skipped"));
            }
        }
        for (name, command) in spec.hooks.iter().flatten() {
            let command = command.replace("\r\n", "\n");
            match name.as_str() {
                "preInstall" => self.pre_install.push(command),
                "postInstall" => self.post_install.push(command),
                other if other_hooks.contains(&other) => {}
                _ => self.ignored.push(format!(
                    "{field}.hooks.{name}: this resource has no such hook; use one such as preInstall or postInstall"
                )),
            }
        }
        for (index, file) in spec.files.iter().flatten().enumerate() {
            let field = format!("{field}.files[{index}]");
            let (kind, name, key) = match file.src.split('/').collect::<Vec<_>>()[..] {
                ["configmap", name, key] => (SourceKind::ConfigMap, name, key),
                ["secret", name, key] => (SourceKind::Secret, name, key),
                _ => {
                    let advice = "the operator reads no local files. Use configmap/NAME/KEY or secret/NAME/KEY";
                    self.ignored.push(format!("{field}.src: {advice}"));
                    continue;
                }
            };
            let parts: Vec<&str> = file.dst.split('/').collect();
            let is_plain = |part: &&str| !["", ".", ".."].contains(part) && part.trim() == *part;
            if parts.len() < 2
                || !parts[0].is_empty()
                || !parts[1..].iter().all(is_plain)
                || file.dst.contains(char::is_control)
            {
                let message = "must be the absolute path of a file, on one line";
                return Err(Problem::invalid(format!("{field}.dst"), message));
            }
            let is_program = parts[parts.len() - 2].ends_with("bin");
            let default_mode = match kind {
                SourceKind::Secret if is_program => "0700",
                SourceKind::Secret => "0600",
                _ if is_program => "0755",
                _ => "0644",
            };
            let source = Source::new(kind, name, &format!("{field}.src"))?;
            let mode = file.mode.clone().unwrap_or(default_mode.into());
            self.files.push(FileSpec { field, source, key: key.into(), path: file.dst.clone(), mode });
        }
        Ok(())
    }

    fn add_upgrade(&mut self, spec: Option<&Upgrade>, field: &str) -> Result<(), Problem> {
        let Some(Upgrade { mode, strategy }) = spec else { return Ok(()) };
        let strategy = strategy.clone().unwrap_or_default();
        self.is_upgraded_by_label = mode.map_or(self.is_upgraded_by_label, |mode| mode == UpgradeMode::Manual);
        self.skips_drain = strategy.drain_node_before_upgrade.map_or(self.skips_drain, |drains| !drains);
        if let Some(value) = &strategy.max_unready {
            let refusal =
                Problem::invalid(format!("{field}.strategy.maxUnready"), "must be a count, or from 0% to 100%");
            self.max_unready = CountOrPercent::parse(value).ok_or(refusal)?;
        }
        Ok(())
    }

    /// Merges the fields that Clusters and Machines share. A value in `spec` overrides the earlier one.
    fn add_node_settings(&mut self, spec: &NodeSettings) -> Result<(), Problem> {
        self.add_upgrade(spec.upgrade.as_ref(), "spec.upgrade")?;
        merge_maps(&mut self.kubelet_flags, parse_flags("spec.kubeletExtraArgs", &spec.kubelet_extra_args)?);
        self.ignored_checks.extend(spec.ignore_preflight_errors.iter().flatten().map(|name| name.to_lowercase()));
        self.device = spec.network_device.clone().unwrap_or(std::mem::take(&mut self.device));
        for (registry, mirror) in spec.registry.iter().flat_map(|registry| registry.mirrors.iter().flatten()) {
            let field = format!("spec.registry.mirrors.{registry}");
            let name = if registry == "*" { "_default" } else { registry };
            if !is_registry_path(name) || name.contains('/') {
                return Err(Problem::invalid(field, "must be a registry's host, such as docker.io, or *"));
            }
            let urls = mirror.endpoint.iter().chain(&mirror.endpoints).flatten();
            let urls = urls.map(|url| if url.contains("://") { url.clone() } else { format!("https://{url}") });
            self.mirrors.insert(name.into(), urls.map(|url| checked_url(&field, &url)).collect::<Result<_, _>>()?);
        }
        let downloads = spec.downloads.clone().unwrap_or_default();
        let merged = &mut self.downloads;
        for (name, new_url, merged) in [
            ("kubernetes", downloads.kubernetes, &mut merged.kubernetes),
            ("containerd", downloads.containerd, &mut merged.containerd),
            ("runc", downloads.runc, &mut merged.runc),
            ("proxy", downloads.proxy, &mut merged.proxy),
            ("cniPlugins", downloads.cni_plugins, &mut merged.cni_plugins),
        ] {
            *merged =
                new_url.map(|url| checked_url(&format!("spec.downloads.{name}"), &url)).transpose()?.or(merged.take());
        }
        if let Some(text) = downloads.certificate_authority {
            let bundle: String = pki::certificates(text.as_bytes()).map(|certificate| certificate.to_pem()).collect();
            let refusal = Problem::invalid("spec.downloads.certificateAuthority", "must hold a certificate as PEM");
            merged.certificate_authority = Some(Some(bundle).filter(|bundle| !bundle.is_empty()).ok_or(refusal)?);
        }
        for (new_version, merged) in [
            (downloads.containerd_version, &mut merged.containerd_version),
            (downloads.runc_version, &mut merged.runc_version),
            (downloads.cni_plugins_version, &mut merged.cni_plugins_version),
        ] {
            *merged = new_version.map(|version| version.trim_start_matches('v').into()).or(merged.take());
        }
        Ok(())
    }

    /// Returns only `all` if that is listed, because kubeadm refuses other names alongside it.
    pub(super) fn ignored_checks(&self) -> Vec<&str> {
        let has_all = self.ignored_checks.contains("all");
        self.ignored_checks.iter().map(String::as_str).filter(|name| !has_all || *name == "all").collect()
    }

    /// Whether the spec lets the kubelet start on cgroup v1. With None, the cluster's `kubelet-config` decides.
    pub(super) fn allows_cgroup_v1(&self) -> Option<bool> {
        // Go's flag parser accepts these spellings of false.
        let is_off = |value: &String| ["false", "False", "FALSE", "f", "F", "0"].contains(&value.as_str());
        self.kubelet_flags.get("fail-cgroupv1").map(is_off).or(self.fails_cgroup_v1.map(|fails| !fails))
    }

    /// Returns the ConfigMaps and Secrets that the host's files are read from.
    pub fn sources(&self) -> BTreeSet<Source> {
        self.files.iter().map(|file| file.source.clone()).collect()
    }

    pub(super) fn files(&self, inputs: &Inputs<Vec<u8>>) -> Result<Vec<File>, Problem> {
        let mut remaining = MAX_FILE_BYTES;
        let read = |file: &FileSpec| {
            let content = inputs.file(&file.source, &file.key, &format!("{}.src", file.field))?;
            remaining = remaining
                .checked_sub(content.len())
                .ok_or(Problem::invalid(&file.field, "a host's files must not exceed 8 MiB in total"))?;
            Ok((file.path.clone(), file.mode.clone(), content.clone()))
        };
        self.files.iter().map(read).collect()
    }

    /// containerd tries mirrors in file order, so each one is serialised separately to keep that order.
    pub(super) fn mirror_files(&self) -> impl Iterator<Item = File> {
        self.mirrors.iter().map(|(registry, urls)| {
            let table = |url: &String| {
                // containerd would append another /v2 to a path such as /v2/project.
                let has_api_path = url.parse::<http::Uri>().is_ok_and(|url| url.path().contains("/v2/"));
                let host = json!({"capabilities": ["pull", "resolve"], "override_path": has_api_path.then_some(true)});
                to_toml(&json!({"host": {url: host}}))
            };
            let text = format!("# Written by matryoshka.\n{}", urls.iter().map(table).collect::<String>());
            (format!("/etc/containerd/certs.d/{registry}/hosts.toml"), "0644".into(), text.into())
        })
    }

    /// Returns the IP addresses in the URLs of the mirrors. Host names are left out.
    pub fn mirror_addresses(&self) -> Vec<String> {
        let host = |url: &String| {
            url.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).parse::<std::net::IpAddr>().ok()
        };
        let addresses: BTreeSet<_> = self.mirrors.values().flatten().filter_map(host).collect();
        addresses.iter().map(ToString::to_string).collect()
    }
}

fn checked_url(field: &str, text: &str) -> Result<String, Problem> {
    let url = names::is_url(text, &["http", "https"]).then(|| text.trim_end_matches('/').into());
    url.ok_or(Problem::invalid(field, "must be an http or https URL, with no login or query"))
}

#[cfg(test)]
mod tests {
    use crate::hosts::tests::settings;

    #[test]
    fn a_mirror_with_the_api_in_its_path_is_used_as_it_is() {
        for (url, is_overridden) in
            [("https://m.test/v2/project", true), ("https://m.test/v2/", false), ("https://v2/project", false)]
        {
            let settings =
                settings(&format!("registry: {{mirrors: {{docker.io: {{endpoints: ['{url}']}}}}}}"), "").unwrap();
            let (_, _, text) = settings.mirror_files().next().unwrap();
            assert_eq!(String::from_utf8(text).unwrap().contains("override_path = true"), is_overridden, "{url}");
        }
    }

    #[test]
    fn a_file_from_a_secret_is_private_by_default() {
        for (source, directory, mode) in [
            ("secret", "/etc", "0600"),
            ("secret", "/usr/local/bin", "0700"),
            ("secret", "/home/robin", "0700"),
            ("configmap", "/etc", "0644"),
            ("configmap", "/usr/sbin", "0755"),
        ] {
            let machine = format!("feature: {{files: [{{src: {source}/a/b, dst: {directory}/file}}]}}");
            assert_eq!(settings("", &machine).unwrap().files[0].mode, mode, "{machine}");
        }
    }
}
