//! The EtcdadmConfig kind: a Cluster API bootstrap configuration that makes a machine an etcd member. The group
//! `bootstrap.cluster.x-k8s.io` and the field names are those of etcdadm-bootstrap-provider.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{is_false, status::Status};

/// How the machine is set up. The data is rendered once, so later changes have no effect.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "bootstrap.cluster.x-k8s.io",
    version = "v1beta1",
    kind = "EtcdadmConfig",
    doc = "First-boot data that makes one machine a member of an etcd cluster, in a Secret of the same name.",
    namespaced,
    category = "matryoshka",
    status = "EtcdadmConfigStatus",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Role", type_ = "string", json_path = ".status.role"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct EtcdadmConfigSpec {
    /// Default: `cloud-config`.
    pub format: Option<BootFormat>,
    /// The image already has etcdadm, so don't install it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub etcdadm_builtin: bool,
    /// Commands that install etcdadm. Default: if it is missing, build v0.1.5 with Go, which verifies its checksum.
    pub etcdadm_install_commands: Option<Vec<String>>,
    /// Commands that run first.
    pub pre_etcdadm_commands: Option<Vec<String>>,
    /// Commands that run last.
    pub post_etcdadm_commands: Option<Vec<String>>,
    /// Files that are written before the commands run.
    #[schemars(length(max = 256))]
    pub files: Option<Vec<BootFile>>,
    /// Accounts to create. Bottlerocket takes only their keys, for its admin container.
    #[schemars(length(max = 256))]
    pub users: Option<Vec<User>>,
    /// Comma-separated TLS cipher suites. If you provide etcdadm yourself, it must have `--cipher-suites`.
    pub cipher_suites: Option<String>,
    /// Time servers.
    pub ntp: Option<Ntp>,
    /// A proxy for containerd, and for the commands.
    pub proxy: Option<Proxy>,
    /// A mirror of `public.ecr.aws`. The Secret `registry-credentials` may hold its `username` and `password`.
    pub registry_mirror: Option<RegistryMirror>,
    /// More CAs to trust.
    pub cert_bundles: Option<Vec<CertBundle>>,
    /// Settings for the format `cloud-config`.
    pub cloud_init_config: Option<CloudInitConfig>,
    /// Settings for the format `bottlerocket`, which requires them.
    pub bottlerocket_config: Option<BottlerocketConfig>,
    /// Leave the CA's key out of the data, which a machine's metadata service may show to any process. A command must then put it in `/etc/etcd/pki/ca.key`.
    #[serde(default, rename = "omitCAKey", skip_serializing_if = "is_false")]
    pub omit_ca_key: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BootFormat {
    #[default]
    CloudConfig,
    Bottlerocket,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BootFile {
    /// An absolute path.
    pub path: String,
    /// The file's owner, such as `root:root`.
    pub owner: Option<String>,
    /// The octal mode, such as `"0640"`.
    pub permissions: Option<String>,
    /// How the content is encoded.
    pub encoding: Option<Encoding>,
    /// Append to the file instead of replacing it.
    pub append: Option<bool>,
    /// The content.
    pub content: Option<String>,
    /// The Secret that holds the content, instead of `content`.
    pub content_from: Option<FromSecret>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Base64,
    Gzip,
    #[serde(rename = "gzip+base64")]
    GzipBase64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FromSecret {
    /// One key of a Secret.
    pub secret: SecretKey,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// A Secret in the same namespace.
    pub name: String,
    /// The key to read.
    pub key: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct User {
    /// The login name.
    pub name: String,
    /// The real name.
    pub gecos: Option<String>,
    /// Additional groups, separated by commas.
    pub groups: Option<String>,
    /// The login shell.
    pub shell: Option<String>,
    /// A rule for sudo.
    pub sudo: Option<String>,
    /// The home directory.
    pub home_dir: Option<String>,
    /// Default: a new group with the user's name.
    pub primary_group: Option<String>,
    /// Create the account expired, so that nobody can log in to it.
    pub inactive: Option<bool>,
    /// Refuse logins by password. Default: true.
    pub lock_password: Option<bool>,
    /// A password's hash.
    pub passwd: Option<String>,
    /// The Secret that holds the hash, instead of `passwd`.
    pub passwd_from: Option<FromSecret>,
    /// Public keys that may log in.
    pub ssh_authorized_keys: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Ntp {
    /// Bottlerocket gets the servers only if this is true.
    pub enabled: Option<bool>,
    /// The time servers' names or addresses.
    pub servers: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Proxy {
    /// The proxy for plain HTTP. Bottlerocket has no such setting.
    pub http_proxy: Option<String>,
    /// The proxy for HTTPS.
    pub https_proxy: Option<String>,
    /// Destinations that bypass the proxy.
    pub no_proxy: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RegistryMirror {
    /// `host[:port][/path]`, with no scheme.
    pub endpoint: Option<String>,
    /// The mirror's CA as PEM. Default: the CAs that the system trusts.
    pub ca_cert: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CertBundle {
    /// A name that no other bundle has.
    pub name: String,
    /// The certificates as PEM.
    pub data: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CloudInitConfig {
    /// etcd's version, such as 3.5.36. Default: the operator's patch of 3.5.
    pub version: Option<String>,
    /// Where etcdadm fetches etcd.
    #[serde(rename = "etcdReleaseURL")]
    pub etcd_release_url: Option<String>,
    /// Where etcdadm installs etcd's binaries.
    pub install_dir: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BottlerocketConfig {
    /// etcd's image, with a tag. It is required.
    pub etcd_image: Option<String>,
    /// The image of the host container that runs etcdadm.
    pub bootstrap_image: String,
    /// The image of pods' sandboxes.
    pub pause_image: String,
    /// The admin container's image. Default: the system's.
    pub admin_image: Option<String>,
    /// The control container's image. Setting it adds the container.
    pub control_image: Option<String>,
    /// More host containers.
    pub custom_host_containers: Option<Vec<HostContainer>>,
    /// Containers that run during boot.
    pub custom_bootstrap_containers: Option<Vec<BootstrapContainer>>,
    /// The kernel's settings.
    pub kernel: Option<Kernel>,
    /// The kernel's command line.
    pub boot: Option<Boot>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostContainer {
    /// A name that no other host container has.
    pub name: String,
    /// Whether the container has full root privileges on the host.
    pub superpowered: bool,
    /// The container's image.
    pub image: String,
    /// The container's user data, in base64.
    pub user_data: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BootstrapContainer {
    /// A name that no other bootstrap container has.
    pub name: String,
    /// The container's image.
    pub image: String,
    /// On which boots the container runs.
    pub mode: RunMode,
    /// Whether the boot stops if the container fails.
    pub essential: Option<bool>,
    /// The container's user data, in base64.
    pub user_data: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RunMode {
    Always,
    Off,
    Once,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Kernel {
    /// Sysctls.
    pub sysctl_settings: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Boot {
    /// Each parameter's values.
    pub boot_kernel_parameters: Option<BTreeMap<String, Vec<String>>>,
}

pub type EtcdadmConfigStatus = Status<EtcdadmState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdadmState {
    /// Whether the bootstrap data exists. This is not the health of etcd.
    pub ready: Option<bool>,
    /// The same as `ready`, for Cluster API's contract v1beta2.
    pub initialization: Option<BootstrapInitialization>,
    /// The Secret with the keys `value`, for the bootstrap data, and `format`.
    pub data_secret_name: Option<String>,
    /// `init` for the first member, and `join` for the others.
    pub role: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BootstrapInitialization {
    /// Whether the bootstrap data exists.
    pub data_secret_created: bool,
}

impl EtcdadmState {
    pub fn new(data_secret_name: Option<String>, role: Option<String>) -> Self {
        let data_secret_created = data_secret_name.is_some();
        let initialization = Some(BootstrapInitialization { data_secret_created });
        Self { ready: Some(data_secret_created), initialization, data_secret_name, role }
    }
}
