//! The replacement of a control plane's roots: how it is asked for, its position, and what follows from that.

use std::collections::BTreeSet;

use clap::ValueEnum;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    Plan,
    encryption::{Encryption, encrypts, wishes_encryption},
};
use crate::{
    api::{
        matryoshka::{RequestResult, Root, RotationStage},
        problem::Problem,
    },
    pki,
    render::credentials::{
        CaValidity, CredentialSummary, Credentials,
        encryption::{DesiredEncryption, PLAIN},
        key_rotation::Phase,
    },
    util::hash::short_hash,
};

/// Its value is a token, or `ROOT,ROOT@TOKEN` for some of the roots.
pub const ROTATE_ANNOTATION: &str = "matryoshka.onmetal.de/rotate";
/// On a Node that has been moved to a CA: the start of that one's hash.
pub const AUTHORITY_LABEL: &str = "matryoshka.onmetal.de/authority";
/// On the pods of add-ons, so that they roll.
pub(super) const ROTATED_ANNOTATION: &str = "matryoshka.onmetal.de/rotated";
/// The token of a rotation that turns encryption on or off.
pub const SWITCH_TOKEN: &str = "spec.encryption";

/// What has become of the roots. Stored, in the record: add fields with defaults, and never rename one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Trust {
    pub rotation: Option<Rotation>,
    pub answer: Option<RequestResult>,
    /// The hash of the CA before its first rotation, by which hosts know their cluster.
    pub first_authority: Option<String>,
    /// The CA's certificate as nodes got it. Renewing it doesn't reach their copies.
    pub node_authority: Option<CaValidity>,
    pub addons_mark: Option<String>,
}

/// Stored, in the record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    /// As the status echoes it.
    pub token: String,
    /// Tells it from any other.
    pub id: String,
    pub roots: Vec<Root>,
    pub stage: RotationStage,
    pub since: Timestamp,
    /// It leads to no encryption, and not to a new key.
    pub decrypts: bool,
    /// Those that were seen with the old CA.
    pub old_nodes: BTreeSet<String>,
    /// What it does, for its answer.
    pub outcome: String,
}

/// The value of [`AUTHORITY_LABEL`].
pub fn node_mark(hash: &str) -> String {
    format!("{:.32}", hash.trim_start_matches("sha256:"))
}

impl Rotation {
    fn new(token: &str, roots: Vec<Root>, outcome: String, now: Timestamp) -> Self {
        let id = short_hash(format!("{token} {now}"), 5);
        let (token, stage) = (token.into(), RotationStage::Trusting);
        Self { token, id, roots, stage, since: now, decrypts: false, old_nodes: BTreeSet::new(), outcome }
    }

    pub fn has(&self, root: Root) -> bool {
        self.roots.contains(&root)
    }

    fn phase(&self) -> Phase {
        match self.stage {
            RotationStage::Trusting => Phase::Trust,
            RotationStage::Moving | RotationStage::Waiting => Phase::Move,
            RotationStage::Dropping => Phase::Drop,
        }
    }
}

fn listed(roots: &[Root]) -> String {
    roots.iter().map(Root::to_string).collect::<Vec<_>>().join(", ")
}

impl Plan<'_> {
    pub fn rotation(&self) -> Option<&Rotation> {
        self.record.trust.rotation.as_ref()
    }

    pub fn rotate_command(&self) -> String {
        format!("matryoshka rotate {} -n {}", self.name, self.own_metadata().namespace.as_deref().unwrap_or_default())
    }

    pub fn token_overlap(&self) -> Result<SignedDuration, Problem> {
        const FIELD: &str = "spec.rotation.tokenOverlap";
        let given = pki::parse_duration(FIELD, &self.spec.rotation.clone().unwrap_or_default().token_overlap)?;
        let overlap = Some(given.unwrap_or(SignedDuration::from_hours(1))).filter(|it| it.as_hours() <= 8760);
        overlap.ok_or(Problem::invalid(FIELD, "must be at most 8760h"))
    }

    pub fn root_secret(&self, root: Root) -> String {
        match root {
            Root::Ca => self.record.ca_secret.clone(),
            Root::EtcdCa => self.secret("etcd"),
            Root::FrontProxyCa => self.secret("proxy"),
            Root::ServiceAccountKey => self.secret("sa"),
            Root::EncryptionKey => self.secret("encryption"),
        }
    }

    /// Adds the encryption's keys, and says how far each root is.
    pub(super) fn add_rotation(&self, all: &mut Credentials) {
        let rotation = self.rotation();
        all.phases =
            rotation.iter().flat_map(|it| it.roots.iter().map(|root| (self.root_secret(*root), it.phase()))).collect();
        if self.record.has_encryption() {
            // A restore may bring back data that needs any key.
            let settled = self.record.encryption.as_ref().filter(|_| self.record.operation.is_none());
            let wish = DesiredEncryption {
                starts_encrypted: self.record.encryption.is_some() && Encryption::at_first(self.resource).is_some(),
                may_be_missing: self.record.encryption.is_none(),
                next: rotation.filter(|it| !it.decrypts).map_or(PLAIN.into(), |it| it.id.clone()),
                rewritten: settled.map(|it| it.rewritten.clone()).unwrap_or_default(),
            };
            let secret = self.root_secret(Root::EncryptionKey);
            all.encryption(&secret, wish);
            // The data in an external etcd outlives the control plane, whatever the policy.
            all.always_kept = self.record.external_prefix.as_ref().map(|_| secret);
        }
    }

    /// What the annotation's value asks for, or why it can't be.
    pub fn requested_rotation(
        &self,
        token: &str,
        standing: &CredentialSummary,
        now: Timestamp,
    ) -> Result<Rotation, String> {
        let all = Root::value_variants();
        let parse = |name: &str| {
            Root::from_str(name.trim(), true)
                .map_err(|_| format!("there is no root {name:?}; choose from {}", listed(all)))
        };
        let named = token
            .split_once('@')
            .map(|(names, _)| names.split(',').map(parse).collect::<Result<Vec<_>, _>>())
            .transpose()?;
        let (mut roots, mut left) = (Vec::new(), Vec::new());
        for root in all.iter().filter(|root| named.as_ref().is_none_or(|named| named.contains(root))) {
            match self.obstacle(*root, standing) {
                None => roots.push(*root),
                Some(why) => left.push(format!("{root} stays, as {why}")),
            }
        }
        if roots.is_empty() || (named.is_some() && !left.is_empty()) {
            return Err(left.join("; "));
        }
        left.insert(0, format!("Rotated {}", listed(&roots)));
        Ok(Rotation::new(token, roots, left.join("; "), now))
    }

    fn obstacle(&self, root: Root, standing: &CredentialSummary) -> Option<String> {
        let store = self.etcd().map(|etcd| etcd.spec.settings);
        let is_only_copy = store.as_ref().is_some_and(|it| it.replicas.unwrap_or(1) == 1) && !self.can_be_rebuilt();
        let secret = self.root_secret(root);
        Some(match root {
            _ if standing.user_provided.contains(&secret) => format!("Secret {secret:?} is yours, and is only read"),
            Root::EtcdCa if store.is_none() => "its etcd is external or shared".into(),
            Root::EtcdCa if is_only_copy => "restarting the one ephemeral member would lose the data".into(),
            Root::EncryptionKey if !encrypts(&standing.providers) => "spec.encryption is off".into(),
            _ => return None,
        })
    }

    /// Turning encryption on or off is a rotation from or to no key.
    pub fn change_of_encryption(&self, standing: &CredentialSummary, now: Timestamp) -> Option<Rotation> {
        let is_ours = !self.has_users_encryption(standing);
        let wanted =
            wishes_encryption(self.resource).filter(|wanted| is_ours && *wanted != encrypts(&standing.providers))?;
        let outcome = format!("Turned encryption {}", if wanted { "on" } else { "off" });
        Some(Rotation { decrypts: !wanted, ..Rotation::new(SWITCH_TOKEN, vec![Root::EncryptionKey], outcome, now) })
    }

    /// Call once all that the stage waits for is done.
    pub fn end_stage(&mut self, standing: &CredentialSummary, now: Timestamp) {
        let (authority, trust) = (standing.authorities.get(&self.record.ca_secret).cloned(), &mut self.record.trust);
        let Some(mut rotation) = trust.rotation.take() else { return };
        // Their pods get new tokens as soon as there are any, and at the end forget the old CA.
        let rolls_addons = match rotation.stage {
            RotationStage::Moving => rotation.has(Root::ServiceAccountKey),
            RotationStage::Dropping => rotation.has(Root::Ca),
            _ => false,
        };
        if rolls_addons {
            trust.addons_mark = Some(format!("{}-{:?}", rotation.id, rotation.stage));
        }
        rotation.stage = match rotation.stage {
            RotationStage::Trusting => {
                if rotation.has(Root::EncryptionKey) {
                    self.record.encryption.get_or_insert_default();
                }
                RotationStage::Moving
            }
            RotationStage::Moving => {
                if rotation.has(Root::Ca) {
                    trust.node_authority = authority;
                }
                RotationStage::Waiting
            }
            RotationStage::Waiting => RotationStage::Dropping,
            RotationStage::Dropping => {
                return trust.answer = Some(RequestResult::new(&rotation.token, Ok(rotation.outcome)));
            }
        };
        trust.rotation = Some(Rotation { since: now, ..rotation });
    }
}

impl Trust {
    /// The hash of the CA that nodes are to be moved to. None until a rotation has got that far.
    pub fn moved_to(&self) -> Option<&str> {
        let hash = &self.node_authority.as_ref()?.hash;
        self.first_authority.as_ref().filter(|first| *first != hash).map(|_| hash.as_str())
    }
}
