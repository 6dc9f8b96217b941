//! Renders an EtcdadmConfig as the bootstrap data for its machine's first boot. No I/O.

mod bottlerocket;
mod cloud_config;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

pub use cloud_config::RENEWAL_UNIT;
use serde_json::{Value, json};

use super::{check_no_nul, is_registry_path};
use crate::{
    api::{
        etcdadm::{BootFormat, EtcdadmConfigSpec, FromSecret},
        problem::Problem,
    },
    render::inputs::{Inputs, Source, SourceKind},
};

/// The registry that `registryMirror` mirrors.
const MIRRORED_REGISTRY: &str = "public.ecr.aws";
/// The name of the Secret that holds the mirror's username and password.
const MIRROR_LOGIN: &str = "registry-credentials";
const HEADER: &str = "## template: jinja\n#cloud-config\n";

/// The inputs for one etcd member that don't come from the spec.
pub struct Member {
    pub name: String,
    /// The comma-separated URLs of the etcd cluster to join. None for the first member.
    pub join_url: Option<String>,
    /// The etcd CA's certificate and key, as PEM.
    pub ca_certificate: String,
    pub ca_key: String,
}

/// A spec that has been validated.
pub struct Plan<'a> {
    spec: &'a EtcdadmConfigSpec,
    pub format: BootFormat,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
}

impl<'a> Plan<'a> {
    pub fn new(spec: &'a EtcdadmConfigSpec) -> Result<Self, Problem> {
        check_no_nul("spec", &json!(spec))?;
        let mut plan = Self { spec, format: spec.format.unwrap_or_default(), ignored: Vec::new() };
        if plan.mirror().is_some_and(|endpoint| !is_registry_path(endpoint)) {
            return Err(Problem::invalid("spec.registryMirror.endpoint", "must be host[:port][/path], with no scheme"));
        }
        let mut ignored = match plan.format {
            BootFormat::CloudConfig => plan.check_cloud_config()?,
            BootFormat::Bottlerocket => plan.check_bottlerocket()?,
        };
        if spec.registry_mirror.as_ref().is_some_and(|mirror| mirror.ca_cert.is_some()) && plan.mirror().is_none() {
            ignored.push("spec.registryMirror.caCert: has no effect without an endpoint".into());
        }
        plan.ignored = ignored;
        // This checks the names of the Secrets that the spec refers to.
        plan.sources().map(|_| plan)
    }

    /// Returns the Secrets that [`Self::render`] reads.
    pub fn sources(&self) -> Result<BTreeSet<Source>, Problem> {
        let files = self.spec.files.iter().flatten().enumerate();
        let files = files.map(|(index, file)| (format!("spec.files[{index}].contentFrom"), &file.content_from));
        let users = self.spec.users.iter().flatten().enumerate();
        let users = users.map(|(index, user)| (format!("spec.users[{index}].passwdFrom"), &user.passwd_from));
        let secrets = (self.format == BootFormat::CloudConfig).then_some(files.chain(users)).into_iter().flatten();
        let secrets = secrets.filter_map(|(field, from)| Some((field, from.as_ref()?.secret.name.as_str())));
        let login = self.mirror().map(|_| (String::new(), MIRROR_LOGIN));
        secrets.chain(login).map(|(field, name)| Source::new(SourceKind::Secret, name, &field)).collect()
    }

    pub fn render(&self, member: &Member, inputs: &Inputs<Vec<u8>>) -> Result<String, Problem> {
        match self.format {
            BootFormat::CloudConfig => self.cloud_config(member, inputs),
            BootFormat::Bottlerocket => self.bottlerocket(member, inputs),
        }
    }

    fn cipher_suites(&self) -> Option<&str> {
        self.spec.cipher_suites.as_deref().filter(|suites| !suites.is_empty())
    }

    fn mirror(&self) -> Option<&str> {
        self.spec.registry_mirror.as_ref()?.endpoint.as_deref().filter(|endpoint| !endpoint.is_empty())
    }

    fn mirror_ca(&self) -> Option<&str> {
        self.mirror().and(self.spec.registry_mirror.as_ref()?.ca_cert.as_deref()).filter(|text| !text.is_empty())
    }

    /// Returns the `write_files` entries that both formats need.
    fn common_files(&self, member: &Member, directory: &str) -> Vec<Value> {
        let mut files = vec![
            root_file(&format!("{directory}/ca.crt"), "0640", &member.ca_certificate),
            // The boot commands write Cluster API's success marker into this directory.
            root_file("/run/cluster-api/placeholder", "0640", "This file makes its directory exist.\n"),
        ];
        files.extend(
            (!self.spec.omit_ca_key).then(|| root_file(&format!("{directory}/ca.key"), "0600", &member.ca_key)),
        );
        files
    }
}

fn root_file(path: &str, permissions: &str, content: &str) -> Value {
    json!({"path": path, "owner": "root:root", "permissions": permissions, "content": content})
}

fn from_secret<'a>(inputs: &'a Inputs<Vec<u8>>, from: &FromSecret, field: &str) -> Result<&'a Vec<u8>, Problem> {
    inputs.file(&Source::new(SourceKind::Secret, &from.secret.name, field)?, &from.secret.key, field)
}

/// Decodes a file as text, without a byte order mark or trailing line breaks.
fn trimmed_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()
}

/// Returns the mirror's username and password, if their Secret exists.
fn mirror_login(inputs: &Inputs<Vec<u8>>) -> Result<Option<[String; 2]>, Problem> {
    let source = Source::new(SourceKind::Secret, MIRROR_LOGIN, "")?;
    let part = |key| inputs.file(&source, key, "spec.registryMirror").map(|bytes| trimmed_text(bytes));
    inputs.0.contains_key(&source).then(|| Ok([part("username")?, part("password")?])).transpose()
}
