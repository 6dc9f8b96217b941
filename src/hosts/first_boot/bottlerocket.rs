//! Renders bootstrap data in the `bottlerocket` format.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{HEADER, MIRRORED_REGISTRY, Member, Plan, mirror_login};
use crate::{
    api::{etcdadm::BottlerocketConfig, problem::Problem},
    hosts::to_toml,
    render::inputs::Inputs,
    util::encoding::{to_yaml, without_nulls},
};

const FIELD: &str = "spec.bottlerocketConfig";
const MIRROR_BUNDLE: &str = "registry-mirror-ca";
/// The bootstrap container counts its command's words, so the suites can't be left out. Members have RSA keys.
const DEFAULT_CIPHER_SUITES: &str = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384";

impl Plan<'_> {
    fn bottlerocket_config(&self) -> Result<&BottlerocketConfig, Problem> {
        let message = "is required for bottlerocket: set etcdImage, bootstrapImage and pauseImage";
        self.spec.bottlerocket_config.as_ref().ok_or(Problem::invalid(FIELD, message))
    }

    /// Splits etcd's image into repository and version, which the bootstrap container takes separately.
    fn etcd_image(&self) -> Result<(&str, &str), Problem> {
        let image = self.bottlerocket_config()?.etcd_image.as_deref().unwrap_or_default();
        let parts = image
            .split('@')
            .next()
            .and_then(|name| name.rsplit_once(':'))
            .filter(|(name, tag)| !name.is_empty() && !tag.is_empty() && !tag.contains('/'));
        let message = "must be an image with a tag, which is etcd's version";
        let (repository, tag) = parts.ok_or(Problem::invalid(format!("{FIELD}.etcdImage"), message))?;
        Ok((repository, tag.strip_prefix('v').unwrap_or(tag)))
    }

    /// Validates the spec, and returns the fields that have no effect.
    pub(super) fn check_bottlerocket(&self) -> Result<Vec<String>, Problem> {
        let (spec, config) = (self.spec, self.bottlerocket_config()?);
        self.etcd_image()?;
        // These values become unquoted positional arguments of the bootstrap container's command.
        for (field, text) in
            [("spec.bottlerocketConfig.etcdImage", &config.etcd_image), ("spec.cipherSuites", &spec.cipher_suites)]
        {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.,:/@[]".contains(c);
            if text.as_ref().is_some_and(|text| !text.chars().all(is_allowed)) {
                let message = "may contain only ASCII letters, digits and these characters: - _ . , : / @ [ ]";
                return Err(Problem::invalid(field, message));
            }
        }
        let host_container_names = config.custom_host_containers.iter().flatten().map(|custom| custom.name.as_str());
        check_distinct(
            "spec.bottlerocketConfig.customHostContainers",
            host_container_names
                .chain(["admin", "kubeadm-bootstrap"])
                .chain(config.control_image.as_ref().map(|_| "control")),
        )?;
        check_distinct(
            "spec.bottlerocketConfig.customBootstrapContainers",
            config.custom_bootstrap_containers.iter().flatten().map(|custom| custom.name.as_str()),
        )?;
        check_distinct(
            "spec.certBundles",
            spec.cert_bundles.iter().flatten().map(|bundle| bundle.name.as_str()).chain([MIRROR_BUNDLE]),
        )?;

        let proxy = spec.proxy.clone().unwrap_or_default();
        let has_more_than_keys = |user| {
            without_nulls(json!(user))
                .as_object()
                .is_some_and(|fields| fields.keys().any(|key| !["name", "sshAuthorizedKeys"].contains(&key.as_str())))
        };
        let ignored = [
            ("spec.files", spec.files.is_some(), "Bottlerocket takes no files; use customBootstrapContainers"),
            ("spec.preEtcdadmCommands", spec.pre_etcdadm_commands.is_some(), "Bottlerocket has no shell"),
            ("spec.postEtcdadmCommands", spec.post_etcdadm_commands.is_some(), "Bottlerocket has no shell"),
            ("spec.etcdadmInstallCommands", spec.etcdadm_install_commands.is_some(), "Bottlerocket has no shell"),
            ("spec.cloudInitConfig", spec.cloud_init_config.is_some(), "applies only to cloud-config"),
            (
                "spec.users",
                spec.users.iter().flatten().any(has_more_than_keys),
                "Bottlerocket takes only sshAuthorizedKeys",
            ),
            (
                "spec.proxy.httpProxy",
                proxy.http_proxy.is_some() && proxy.http_proxy != proxy.https_proxy,
                "Bottlerocket takes only httpsProxy",
            ),
            ("spec.proxy.noProxy", proxy.no_proxy.is_some() && proxy.https_proxy.is_none(), "needs httpsProxy"),
            (
                "spec.ntp",
                spec.ntp.as_ref().is_some_and(|ntp| ntp.enabled != Some(true)),
                "Bottlerocket can't turn NTP off. To use your own servers, set spec.ntp.enabled to true",
            ),
            (
                "spec.bottlerocketConfig.etcdImage",
                config.etcd_image.as_ref().is_some_and(|image| image.contains('@')),
                "the digest is ignored, because the bootstrap container uses only the image's tag",
            ),
        ];
        let ignored = ignored.into_iter().filter(|(_, is_ignored, _)| *is_ignored);
        Ok(ignored.map(|(field, _, why)| format!("{field}: {why}")).collect())
    }

    pub(super) fn bottlerocket(&self, member: &Member, inputs: &Inputs<Vec<u8>>) -> Result<String, Problem> {
        let (spec, config) = (self.spec, self.bottlerocket_config()?);
        let proxy = spec.proxy.clone().filter(|proxy| proxy.https_proxy.is_some()).unwrap_or_default();
        let containers = config.custom_bootstrap_containers.as_ref().map(|containers| {
            let fields = containers.iter().map(|custom| json!({"source": custom.image, "mode": custom.mode, "essential": custom.essential == Some(true), "user-data": custom.user_data}));
            containers.iter().map(|custom| &custom.name).zip(fields).collect::<Value>()
        });
        let bundles = spec.cert_bundles.iter().flatten().map(|bundle| (bundle.name.as_str(), bundle.data.as_str()));
        let bundles = bundles.chain(self.mirror_ca().map(|text| (MIRROR_BUNDLE, text)));
        let bundles: Vec<_> = bundles
            .map(|(name, text)| (name, json!({"data": BASE64_STANDARD.encode(text), "trusted": true})))
            .collect();
        let login = mirror_login(inputs)?;
        let registry = self.mirror().map(|endpoint| {
            let entry = |[username, password]: [String; 2]| {
                [MIRRORED_REGISTRY, endpoint]
                    .map(|registry| json!({"registry": registry, "username": username, "password": password}))
            };
            json!({"mirrors": {MIRRORED_REGISTRY: [format!("https://{endpoint}")]}, "credentials": login.map(entry)})
        });
        let servers = spec.ntp.as_ref().filter(|ntp| ntp.enabled == Some(true)).and_then(|ntp| ntp.servers.as_ref());
        let parameters = config.boot.as_ref().and_then(|boot| boot.boot_kernel_parameters.as_ref());
        Ok(to_toml(&json!({"settings": {
            "host-containers": self.host_containers(member)?,
            "kubernetes": {
                "cluster-domain": "cluster.local",
                "standalone-mode": true,
                "authentication-mode": "tls",
                "server-tls-bootstrap": false,
                "pod-infra-container-image": config.pause_image,
            },
            "network": {"hostname": member.name, "https-proxy": proxy.https_proxy, "no-proxy": proxy.no_proxy},
            "bootstrap-containers": containers,
            "container-registry": registry,
            "pki": (!bundles.is_empty()).then(|| Value::from_iter(bundles)),
            "ntp": servers.map(|servers| json!({"time-servers": servers})),
            "kernel": config.kernel.as_ref().and_then(|kernel| kernel.sysctl_settings.as_ref()).map(|sysctls| json!({"sysctl": sysctls})),
            "boot": parameters.map(|values| json!({"reboot-to-reconcile": true, "kernel-parameters": values})),
        }})))
    }

    fn host_containers(&self, member: &Member) -> Result<Value, Problem> {
        let config = self.bottlerocket_config()?;
        let (repository, version) = self.etcd_image()?;
        let arguments = format!("{repository} {version} {}", self.cipher_suites().unwrap_or(DEFAULT_CIPHER_SUITES));
        let command = member
            .join_url
            .as_ref()
            .map_or(format!("EtcdadmInit {arguments}"), |url| format!("EtcdadmJoin {arguments} {url}"));
        let user_data =
            to_yaml(&json!({"write_files": self.common_files(member, "/var/lib/etcd/pki"), "runcmd": command}));
        let keys: Vec<_> =
            self.spec.users.iter().flatten().flat_map(|user| user.ssh_authorized_keys.iter().flatten()).collect();
        let keys =
            (!keys.is_empty()).then(|| BASE64_STANDARD.encode(json!({"ssh": {"authorized-keys": keys}}).to_string()));
        let container = |is_superpowered: bool, image: Option<&String>, data: Option<String>| json!({"enabled": true, "superpowered": is_superpowered, "source": image, "user-data": data});
        let mut containers = json!({
            "admin": container(true, config.admin_image.as_ref().filter(|image| !image.is_empty()), keys),
            "kubeadm-bootstrap": container(true, Some(&config.bootstrap_image), Some(BASE64_STANDARD.encode(format!("{HEADER}{user_data}")))),
            "control": config.control_image.as_ref().filter(|image| !image.is_empty()).map(|image| container(false, Some(image), None)),
        });
        for custom in config.custom_host_containers.iter().flatten() {
            containers[&custom.name] = container(custom.superpowered, Some(&custom.image), custom.user_data.clone());
        }
        Ok(containers)
    }
}

fn check_distinct<'a>(field: &str, mut names: impl Iterator<Item = &'a str>) -> Result<(), Problem> {
    let mut seen = BTreeSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => {
            Err(Problem::invalid(field, format!("the name {name:?} is used twice or is reserved; choose another")))
        }
        None => Ok(()),
    }
}
