//! Takes over the root keys (the CAs, the service-account key and the encryption key) and the Service of a control
//! plane that another system runs.

use k8s_openapi::{
    api::core::v1::{Service, ServicePort},
    apimachinery::pkg::util::intstr::IntOrString,
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{Plan, ServiceAddresses};
use crate::{
    api::{
        matryoshka::Root,
        names::{self, APP_LABEL},
        problem::{Problem, Reason},
    },
    pki::{self, AltName, Authority, Key, KeyPair},
    render::{
        credentials::{encryption, key_rotation::IMPORTED},
        inputs::{Inputs, Source, SourceKind},
    },
    util::{encoding::without_nulls, files::Files},
};

const FIELD: &str = "spec.import.secret";
const SERVICE_FIELD: &str = "spec.expose.adoptService";
/// This annotation on an adopted Service holds the merge patch that undoes the adoption.
const UNDO_ANNOTATION: &str = "matryoshka.onmetal.de/undo";

impl Plan<'_> {
    pub(super) fn check_import(&self) -> Result<(), Problem> {
        if let Some(name) = self.adopted_service() {
            names::check_object_name(SERVICE_FIELD, name)?;
            if *name == self.name {
                return Err(Problem::invalid(
                    SERVICE_FIELD,
                    "must differ from the control plane's name, because the operator creates a Service of that name",
                ));
            }
        }
        let network = self.spec.network.clone().unwrap_or_default();
        match self.import_source()? {
            None => Ok(()),
            _ if !self.record.datastore.is_external() => {
                Err(Problem::invalid("spec.etcd.external", "is required with import: name the etcd that has the data"))
            }
            _ if network.service_cidrs.is_empty() || network.pod_cidrs.is_empty() => Err(Problem::invalid(
                "spec.network",
                "spec.import needs serviceCIDRs and podCIDRs; give the imported cluster's ranges",
            )),
            _ if self.spec.pki.as_ref().is_some_and(|pki| pki.ca_secret.is_some()) => Err(Problem::invalid(
                "spec.pki.caSecret",
                "can't be combined with spec.import, which supplies the CA; remove it",
            )),
            _ => Ok(()),
        }
    }

    pub fn import_source(&self) -> Result<Option<Source>, Problem> {
        self.spec.import.as_ref().map(|import| Source::new(SourceKind::Secret, &import.secret.name, FIELD)).transpose()
    }

    /// Returns the name and the files of each imported root's Secret, and notes the import in the record.
    pub fn import(&mut self, inputs: &Inputs<Vec<u8>>, now: Timestamp) -> Result<Vec<(String, Files)>, Problem> {
        let Some(source) = self.import_source()? else { return Ok(Vec::new()) };
        let source_files = inputs.all(&source, FIELD)?;
        let file = |name: &str| inputs.file(&source, name, FIELD).cloned();
        let unusable = |name: &str, error: pki::Error| {
            Problem::new(Reason::InvalidSecret, format!("{FIELD}: {name} of {source}: {error}"))
        };
        let has_proxy = source_files.keys().any(|name| name.starts_with("front-proxy-ca."));
        let mut roots = Vec::new();
        for (root, stem) in
            [(Root::Ca, "ca")].into_iter().chain(has_proxy.then_some((Root::FrontProxyCa, "front-proxy-ca")))
        {
            let certificate = file(&format!("{stem}.crt"))?;
            let key = file(&format!("{stem}.key"))?;
            let authority = KeyPair::parse(&certificate, &key).and_then(|pair| Authority::new(pair, now));
            authority.map_err(|error| unusable(&format!("{stem}.crt"), error))?;
            let files = [("tls.crt", certificate.clone()), (IMPORTED, certificate), ("tls.key", key)];
            roots.push((root, files.map(|(name, file)| (name.into(), file)).into()));
        }
        let signing_key = file("sa.key")?;
        Key::parse(&signing_key).map_err(|error| unusable("sa.key", error))?;
        roots.push((Root::ServiceAccountKey, [("tls.key".into(), signing_key)].into()));
        if let Some(text) = source_files.get(encryption::FILE) {
            if self.has_encryption_flag() {
                let advice = format!(
                    "--encryption-provider-config can't be combined with {} in {source}; remove one",
                    encryption::FILE
                );
                return Err(Problem::invalid("spec.apiServer.extraArgs", advice));
            }
            let files = [(encryption::FILE.into(), text.clone())].into();
            encryption::check(&files).map_err(|error| unusable(encryption::FILE, error))?;
            self.record.encryption.get_or_insert_default();
            roots.push((Root::EncryptionKey, files));
        } else if self.record.encryption.is_some() {
            let advice = "must be false until the imported cluster's own API servers have stopped, because they can't read encrypted Secrets";
            return Err(Problem::invalid("spec.encryption.enabled", advice));
        }
        self.record.is_imported = true;
        Ok(roots.into_iter().map(|(root, files)| (self.root_secret(root), files)).collect())
    }

    pub fn adopted_service(&self) -> Option<&String> {
        self.expose.adopt_service.as_ref()
    }

    /// Returns the names and addresses by which clients may reach an adopted Service.
    pub fn alt_names_of(&self, service: &Service) -> Vec<AltName> {
        let ServiceAddresses { cluster_ips, load_balancer, .. } = ServiceAddresses::of(service);
        let external = service.spec.iter().flat_map(|spec| spec.external_ips.iter().flatten());
        let hosts = names::of_service(&service.name_any(), self.own_metadata()).map(AltName::Dns);
        let addresses =
            cluster_ips.into_iter().map(AltName::Ip).chain(external.filter_map(|text| AltName::parse(text)));
        hosts.into_iter().chain(addresses).chain(load_balancer).collect()
    }

    /// Returns the merge patch that points a Service at the API servers, or None if it already points there.
    pub fn adoption_patch(&self, service: Option<&Service>) -> Result<Option<Value>, Problem> {
        let name = self.adopted_service().cloned().unwrap_or_default();
        let refusal = |why: &str| Problem::new(Reason::NotOwned, format!("{SERVICE_FIELD}: Service {name:?} {why}"));
        let service = service.ok_or_else(|| refusal("doesn't exist; create it, or remove the field"))?;
        let spec = service.spec.clone().unwrap_or_default();
        let app = &self.children.api_server_app();
        let selector = spec.selector.unwrap_or_default();
        let mut ports = spec.ports.clone().unwrap_or_default();
        if service.labels().contains_key(APP_LABEL) || selector.get(APP_LABEL).is_some_and(|other| other != app) {
            return Err(refusal("belongs to another of the operator's resources; name another Service"));
        }
        let first: &mut ServicePort =
            ports.first_mut().ok_or_else(|| refusal("has no port; add one, or name another Service"))?;
        let target = Some(IntOrString::String("https".into()));
        if selector.len() == 1 && selector.contains_key(APP_LABEL) && first.target_port == target {
            return Ok(None);
        }
        first.target_port = target;
        let mut new_selector: Map<_, _> = selector.keys().map(|key| (key.clone(), Value::Null)).collect();
        new_selector.insert(APP_LABEL.into(), app.as_str().into());
        let mut old_selector = json!(selector);
        old_selector[APP_LABEL] = Value::Null;
        let undo = json!({
            "metadata": {"annotations": {UNDO_ANNOTATION: null}},
            "spec": {"selector": (!selector.is_empty()).then_some(old_selector), "ports": without_nulls(json!(spec.ports))},
        });
        // If the Service is patched again, the first undo patch stays, because it has the state before the adoption.
        let undo = service.annotations().get(UNDO_ANNOTATION).cloned().unwrap_or(undo.to_string());
        Ok(Some(json!({
            "metadata": {"resourceVersion": service.resource_version(), "ownerReferences": null, "annotations": {UNDO_ANNOTATION: undo}},
            "spec": {"selector": new_selector, "ports": ports},
        })))
    }
}
