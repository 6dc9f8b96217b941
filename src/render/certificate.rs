//! Renders the Secret of a KubeCertificate. The key of a CA or of a self-signed certificate is a root key. Others trust
//! it, so the operator never replaces it.

use std::collections::BTreeSet;

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use kube::{ResourceExt, core::ObjectMeta};

use super::inputs::{Inputs, Source, SourceKind};
use crate::{
    api::{
        matryoshka::KubeCertificate,
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    pki::{self, Authority, Issued, KeyPair, Profile},
    util::files::Files,
};

/// Set on a KubeCertificate once its root key exists, and holds the Secret's name. The annotation distinguishes a lost
/// key from one that was never created, and survives a restore that drops the status and UIDs.
pub const ROOT_ANNOTATION: &str = "matryoshka.onmetal.de/root-created";

const ISSUER_FIELD: &str = "spec.issuerSecret";

/// A validated KubeCertificate, before any Secret has been read.
pub struct Plan {
    metadata: ObjectMeta,
    profile: Profile,
    issuer: Option<Source>,
    pub target: Source,
    /// The fields that have no effect, each with the reason.
    pub ignored: Vec<String>,
}

pub struct Outcome {
    pub secret: Secret,
    pub issued: Issued,
    /// Whether the Secret must outlive the resource.
    pub is_root: bool,
}

impl Plan {
    pub fn new(certificate: &KubeCertificate) -> Result<Self, Problem> {
        let spec = &certificate.spec;
        let target = Source::new(SourceKind::Secret, &spec.secret_name, "spec.secretName")?;
        let issuer =
            spec.issuer_secret.as_ref().map(|secret| Source::new(SourceKind::Secret, &secret.name, ISSUER_FIELD));
        let issuer = issuer.transpose()?;
        if issuer.as_ref() == Some(&target) {
            let advice = "must differ from secretName; leave it out for a self-signed certificate";
            return Err(Problem::invalid(ISSUER_FIELD, advice));
        }
        let profile = Profile::new(spec, names::fit(&certificate.name_any(), Limit::CommonName))?;
        let ignored = (spec.is_ca && !spec.usages.is_empty()).then(|| "spec.usages: doesn't apply to a CA".into());
        Ok(Self { metadata: certificate.metadata.clone(), profile, issuer, target, ignored: Vec::from_iter(ignored) })
    }

    pub fn sources(&self) -> BTreeSet<Source> {
        self.issuer.iter().cloned().collect()
    }

    /// `current` holds the target Secret's data, if that Secret exists. This may generate a key, which is slow.
    pub fn render(self, inputs: &Inputs<Vec<u8>>, current: Option<&Files>, now: Timestamp) -> Result<Outcome, Problem> {
        let current = self.current_pair(current)?;
        let is_root = self.asks_for_root() || current.as_ref().is_some_and(KeyPair::is_root);
        let signer = self.issuer.as_ref().unwrap_or(&self.target);
        let field = if self.issuer.is_some() { ISSUER_FIELD } else { "spec.secretName" };
        let unusable = |error: pki::Error| Problem::new(Reason::InvalidIssuer, format!("{field}: {signer}: {error}"));
        let issuer = match &self.issuer {
            None => None,
            Some(source) => {
                let file = |key| inputs.file(source, key, ISSUER_FIELD);
                let pair = KeyPair::parse(file("tls.crt")?, file("tls.key")?);
                Some(pair.and_then(|pair| Authority::new(pair, now)).map_err(unusable)?)
            }
        };
        let issued = pki::ensure(&self.profile, issuer.as_ref(), current, now).map_err(unusable)?;
        let secret = super::secret(&self.metadata, self.target.name(), "kubernetes.io/tls", issued.files.clone());
        Ok(Outcome { secret, issued, is_root })
    }

    fn asks_for_root(&self) -> bool {
        self.profile.is_ca || self.issuer.is_none()
    }

    /// Returns the target Secret's key pair, or None if a new key may be generated.
    fn current_pair(&self, files: Option<&Files>) -> Result<Option<KeyPair>, Problem> {
        let target = &self.target;
        let recorded = self.metadata.annotations.as_ref().and_then(|annotations| annotations.get(ROOT_ANNOTATION));
        let had_root = recorded.is_some_and(|name| name == target.name());
        let lost = |what: String| {
            let advice = format!(
                "Restore it. To start over with a new key, which nothing trusts yet, delete the Secret and remove \
                 the annotation {ROOT_ANNOTATION} from this KubeCertificate"
            );
            Problem::new(Reason::RootLost, format!("{target} held a root key, and {what}. {advice}"))
        };
        let Some(files) = files else {
            return if had_root { Err(lost("is gone".into())) } else { Ok(None) };
        };
        let file = |key: &str| files.get(key).map_or(&[][..], Vec::as_slice);
        match KeyPair::parse(file("tls.crt"), file("tls.key")) {
            Ok(pair) if pair.is_root() && pair.key.algorithm() != Some(self.profile.algorithm) => {
                Err(Problem::invalid(
                    "spec.keyAlgorithm",
                    format!(
                        "{target} holds a root key of another type, which is never replaced; change keyAlgorithm back, \
                         or choose a new secretName"
                    ),
                ))
            }
            Ok(pair) => Ok(Some(pair)),
            Err(error) if had_root => Err(lost(format!("is now unusable: {error}"))),
            Err(error) if self.asks_for_root() => {
                let advice = "A root key is never overwritten, so repair the Secret, or delete it to get a new key";
                Err(Problem::new(Reason::RootLost, format!("{target} exists, and is unusable: {error}. {advice}")))
            }
            Err(_) => Ok(None),
        }
    }
}
