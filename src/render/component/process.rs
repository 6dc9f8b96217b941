//! Collects a binary's flags together with the files that they name.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, DownwardAPIVolumeSource, EmptyDirVolumeSource, ObjectFieldSelector, ResourceRequirements,
    SecretVolumeSource, Volume, VolumeMount,
};
use serde_json::Value;

use crate::{
    api::{
        GROUP,
        matryoshka::{ComponentSpec, DelegatedAuthentication, DelegatedAuthorization, SecretSelector, SecureServing},
        names,
        problem::Problem,
        version::Version,
    },
    render::{
        flags::Flags,
        inputs::{Source, SourceKind},
        references::Reference,
    },
};

/// Inline files are stored in a pod's annotations, so the limit is well below the 256 KiB that those may take in total.
const LARGEST_INLINE_FILE: usize = 64 * 1024;

/// The flags, volumes and files of a component's binary, as collected so far. In the methods, `field` is the spec field
/// that messages name, and `slot` is the short name from which a volume's name and mount path are made.
pub struct Process {
    pub version: Version,
    pub flags: Flags,
    /// The configuration files that the user mounts and the operator can read, by flag.
    pub mounted: BTreeMap<&'static str, Value>,
    pub volumes: Vec<Volume>,
    pub mounts: Vec<VolumeMount>,
    pub annotations: BTreeMap<String, String>,
    /// The Secret keys that the operator's flags refer to, each with the spec field that selected it.
    pub required: Vec<Reference>,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
    pub capabilities: Vec<String>,
    pub sidecar_arguments: Option<Vec<String>>,
    pub sidecar_resources: Option<ResourceRequirements>,
}

impl Process {
    pub fn new(spec: &ComponentSpec, mounted: BTreeMap<&'static str, Value>) -> Result<Self, Problem> {
        let mut flags = Flags::new(&spec.extra_args, &spec.remove_args)?;
        flags.set("bind-address", "0.0.0.0");
        flags.set_switches("feature-gates", "spec.featureGates", &spec.feature_gates)?;
        Ok(Self {
            version: Version::parse(&spec.version)?,
            flags,
            mounted,
            volumes: Vec::new(),
            mounts: Vec::new(),
            annotations: BTreeMap::new(),
            required: Vec::new(),
            ignored: Vec::new(),
            capabilities: Vec::new(),
            sidecar_arguments: None,
            sidecar_resources: None,
        })
    }

    /// Mounts a Secret, and points each flag at its key.
    pub fn secret(&mut self, field: &str, slot: &str, name: &str, flags: &[(&str, &str)]) -> Result<(), Problem> {
        let mut keys = Vec::new();
        for (flag, key) in flags {
            names::check_data_key(field, key)?;
            self.flags.set_field(flag, field, format!("{}/{key}", names::mount_path(slot)));
            // If the user replaces or removes the flag, the binary doesn't read this key, so the Secret may lack it.
            if self.flags.uses_default(flag) {
                keys.push(key.to_string());
            }
        }
        self.require(field, name, keys)?;
        let secret = SecretVolumeSource { secret_name: Some(name.into()), ..Default::default() };
        self.mount(slot, names::mount_path(slot), Volume { secret: Some(secret), ..Default::default() });
        Ok(())
    }

    pub fn require(&mut self, field: &str, secret: &str, keys: Vec<String>) -> Result<(), Problem> {
        let source = Source::new(SourceKind::Secret, secret, field)?;
        self.required.push(Reference { source, keys: Some(keys), optional: false, field: field.into() });
        Ok(())
    }

    /// Calls [`Self::secret`] for one key that the user may choose. Does nothing without a selector.
    pub fn selected_secret<'a>(
        &mut self,
        field: &str,
        slot: &str,
        selector: impl Into<Option<&'a SecretSelector>>,
        (flag, default_key): (&str, &str),
    ) -> Result<(), Problem> {
        let Some(selector) = selector.into() else { return Ok(()) };
        self.secret(field, slot, &selector.name, &[(flag, selector.key_or(default_key))])
    }

    pub fn serving_certificate(&mut self, serving: &Option<SecureServing>) -> Result<(), Problem> {
        let Some(serving) = serving else { return Ok(()) };
        let flags = [("tls-cert-file", "tls.crt"), ("tls-private-key-file", "tls.key")];
        self.secret("spec.secureServing.secret", "tls", &serving.secret.name, &flags)
    }

    /// Points a flag at an [`Self::inline_file`].
    pub fn inline(&mut self, field: &str, flag: &str, contents: &Value) -> Result<(), Problem> {
        let path = self.inline_file(field, flag, contents)?;
        self.flags.set_field(flag, field, path);
        Ok(())
    }

    /// Mounts a file that holds nothing secret, and returns its path. The contents are stored in the pod's annotations,
    /// so old pods keep the old file if a new one turns out to be bad.
    pub fn inline_file(&mut self, field: &str, flag: &str, contents: &Value) -> Result<String, Problem> {
        let annotation = format!("{GROUP}/{flag}");
        let contents = contents.to_string();
        if contents.len() > LARGEST_INLINE_FILE {
            return Err(Problem::invalid(field, "must be at most 64 KiB; mount a larger file through the overlay"));
        }
        let field_path = format!("metadata.annotations['{annotation}']");
        let file = DownwardAPIVolumeFile {
            path: "config.json".into(),
            field_ref: Some(ObjectFieldSelector { field_path, api_version: Some("v1".into()) }),
            ..Default::default()
        };
        let path = format!("{}/{}", names::mount_path(flag), file.path);
        self.annotations.insert(annotation, contents);
        let files = DownwardAPIVolumeSource { items: Some(vec![file]), ..Default::default() };
        self.mount(flag, names::mount_path(flag), Volume { downward_api: Some(files), ..Default::default() });
        Ok(path)
    }

    /// Mounts a writable directory, because the root filesystem is read-only.
    pub fn scratch(&mut self, slot: &str, path: String, in_memory: bool) {
        let directory = EmptyDirVolumeSource { medium: in_memory.then(|| "Memory".into()), size_limit: None };
        self.mount(slot, path, Volume { empty_dir: Some(directory), ..Default::default() });
    }

    fn mount(&mut self, slot: &str, mount_path: String, volume: Volume) {
        let name = names::volume(slot);
        self.mounts.push(VolumeMount { name: name.clone(), mount_path, ..Default::default() });
        self.volumes.push(Volume { name, ..volume });
    }

    /// Sets the flags that the controller manager and the scheduler share: leader election, the kubeconfig, and
    /// delegated authentication and authorization.
    pub fn configure_api_client(
        &mut self,
        (field, kubeconfig): (&str, &SecretSelector),
        authentication: &Option<DelegatedAuthentication>,
        authorization: &Option<DelegatedAuthorization>,
    ) -> Result<(), Problem> {
        self.flags.set("leader-elect", true);
        self.flags.set("v", 2);
        if self.flags.value("master").is_some_and(|server| !server.is_empty()) {
            self.ignored.push("spec.extraArgs: --master overrides the server in the kubeconfig".into());
        }
        if let Some(authentication) = authentication {
            self.flags.set_switch(
                "authentication-skip-lookup",
                "spec.authentication.skipLookup",
                authentication.skip_lookup,
            );
        }
        let authentication = authentication.as_ref().map(|spec| &spec.kubeconfig_secret);
        let authorization = authorization.as_ref().map(|spec| &spec.kubeconfig_secret);
        for (field, slot, selector) in [
            (field, "kubeconfig", Some(kubeconfig)),
            ("spec.authentication.kubeconfigSecret", "authentication-kubeconfig", authentication),
            ("spec.authorization.kubeconfigSecret", "authorization-kubeconfig", authorization),
        ] {
            // Each of these Secrets is mounted under the name of its flag.
            self.selected_secret(field, slot, selector, (slot, "kubeconfig"))?;
        }
        Ok(())
    }
}
