//! Requests for operations, which come from annotations, ControlPlaneOperations and the spec. The [`Record`], a control
//! plane's saved state, lists the handled ones, so that none runs twice.

use std::collections::BTreeMap;

use clap::ValueEnum;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde::{Deserialize, Serialize};

use super::{Datastore, Record};
use crate::{
    api::{
        matryoshka::{
            ControlPlaneOperationSpec, NO_SAVE, OperationPhase, OperationState, OperationType, RECOVER_ANNOTATION,
            RESTORE_ANNOTATION, ROTATE_ANNOTATION, RequestResult, Root, SLEEP_ANNOTATION, WAKE_ANNOTATION, WITH_BACKUP,
        },
        problem::Reason,
    },
    util::{hash::short_hash, time::whole_second},
};

const MAX_HANDLED: usize = 500;
const MAX_FINISHED: usize = 20;
/// The key under which the record lists a handled ControlPlaneOperation.
const RESOURCE_KEY: &str = "operation";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The annotation's value, the ControlPlaneOperation's name, or the field that asks. The status repeats it.
    pub token: String,
    pub source: Source,
    pub action: Action,
    /// Why the annotation's value couldn't be parsed. Such a request is refused.
    #[serde(skip)]
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Annotation,
    /// A ControlPlaneOperation that a user created.
    Resource,
    /// The ControlPlane's spec, which goes on asking for as long as it differs from the record.
    Spec,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Action {
    Restore {
        backup: String,
        saves_first: bool,
    },
    /// The restore of `spec.restoreFrom`, into a control plane that has no data yet.
    InitialRestore {
        backup: String,
        is_clone: bool,
    },
    Recover {
        backup: Option<String>,
    },
    Move(Datastore),
    Upgrade(String),
    /// The root keys to rotate. An empty list means all of them.
    Rotate(Vec<Root>),
    /// Turning encryption on or off is a rotation from or to no key.
    SetEncryption(bool),
}

/// An operation that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finished {
    pub request: Request,
    pub id: String,
    pub state: OperationState,
}

impl Action {
    pub fn type_(&self) -> OperationType {
        match self {
            Self::Restore { .. } | Self::InitialRestore { .. } => OperationType::Restore,
            Self::Recover { .. } => OperationType::Recover,
            Self::Move(_) => OperationType::Move,
            Self::Upgrade(_) => OperationType::Upgrade,
            Self::Rotate(_) | Self::SetEncryption(_) => OperationType::Rotate,
        }
    }

    /// Returns what messages call the operation.
    pub(super) fn noun(&self) -> &'static str {
        match self {
            Self::Restore { .. } | Self::InitialRestore { .. } => "restore",
            Self::Recover { .. } => "recovery",
            Self::Move(_) => "move",
            Self::Upgrade(_) => "upgrade",
            Self::Rotate(_) => "rotation",
            Self::SetEncryption(_) => "change of spec.encryption",
        }
    }

    /// Returns the reason that conditions show while the operation runs or waits.
    pub(super) fn reason(&self) -> Reason {
        match self {
            Self::Restore { .. } | Self::InitialRestore { .. } | Self::Recover { .. } => Reason::Restoring,
            Self::Move(_) => Reason::Moving,
            Self::Upgrade(_) => Reason::Upgrading,
            Self::Rotate(_) | Self::SetEncryption(_) => Reason::Rotating,
        }
    }

    pub fn backup(&self) -> Option<&String> {
        match self {
            Self::Restore { backup, .. } | Self::InitialRestore { backup, .. } => Some(backup),
            Self::Recover { backup } => backup.as_ref(),
            _ => None,
        }
    }

    pub fn move_target(&self) -> Option<&Datastore> {
        if let Self::Move(target) = self { Some(target) } else { None }
    }
}

/// Returns an annotation's value, trimmed and cut to a length that the record can hold.
pub fn annotation(annotations: &BTreeMap<String, String>, key: &str) -> Option<String> {
    annotations.get(key).map(|value| format!("{:.400}", value.trim()))
}

impl Request {
    pub fn new(token: &str, source: Source, action: Action) -> Self {
        Self { token: token.into(), source, action, error: None }
    }

    pub fn from_annotations(annotations: &BTreeMap<String, String>) -> Vec<Self> {
        let parse = |key, parser: fn(&str) -> Self| annotation(annotations, key).map(|token| parser(&token));
        [
            parse(RECOVER_ANNOTATION, Self::recovery),
            parse(RESTORE_ANNOTATION, Self::restore),
            parse(ROTATE_ANNOTATION, Self::rotation),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    fn recovery(token: &str) -> Self {
        let backup = token.rsplit_once(WITH_BACKUP).map(|(_, backup)| backup.into());
        Self::new(token, Source::Annotation, Action::Recover { backup })
    }

    fn restore(token: &str) -> Self {
        let backup = token.split_once('@').map(|(backup, _)| backup);
        let action = Action::Restore { backup: backup.unwrap_or(token).into(), saves_first: !token.ends_with(NO_SAVE) };
        let error =
            backup.is_none().then(|| "write the annotation as BACKUP@TOKEN, with any new word as the token".into());
        Self { error, ..Self::new(token, Source::Annotation, action) }
    }

    pub(super) fn rotation(token: &str) -> Self {
        let parse = |name: &str| {
            let choices = Root::list(Root::value_variants());
            Root::from_str(name.trim(), true)
                .map_err(|_| format!("there is no CA or key {name:?} to rotate; choose from {choices}"))
        };
        let names = token.split_once('@').into_iter().flat_map(|(names, _)| names.split(','));
        let roots: Result<std::collections::BTreeSet<Root>, String> = names.map(parse).collect();
        let action = Action::Rotate(roots.iter().flatten().copied().collect());
        Self { error: roots.err(), ..Self::new(token, Source::Annotation, action) }
    }

    /// Returns None for a move or an upgrade, which only the ControlPlane's spec can request.
    pub fn from_resource(name: &str, spec: &ControlPlaneOperationSpec) -> Option<Self> {
        let action = match spec.type_ {
            OperationType::Restore => Action::Restore { backup: spec.backup.clone()?, saves_first: !spec.no_save },
            OperationType::Recover => Action::Recover { backup: spec.backup.clone() },
            OperationType::Rotate => Action::Rotate(spec.roots.clone()),
            OperationType::Move | OperationType::Upgrade => return None,
        };
        Some(Self::new(name, Source::Resource, action))
    }

    /// Returns the spec of the ControlPlaneOperation that shows this request.
    pub fn to_resource(&self, control_plane: &str) -> ControlPlaneOperationSpec {
        let control_plane = control_plane.into();
        let type_ = self.action.type_();
        let backup = self.action.backup().cloned();
        let mut spec = ControlPlaneOperationSpec { control_plane, type_, backup, ..Default::default() };
        match &self.action {
            Action::Restore { saves_first, .. } => spec.no_save = !saves_first,
            Action::Move(target) => spec.target = Some(target.to_string()),
            Action::Upgrade(version) => spec.target = Some(version.clone()),
            Action::Rotate(roots) => spec.roots.clone_from(roots),
            Action::SetEncryption(_) => spec.roots = vec![Root::EncryptionKey],
            Action::InitialRestore { .. } | Action::Recover { .. } => {}
        }
        spec
    }

    pub fn resource_name(&self, control_plane: &str, id: &str) -> String {
        match self.source {
            Source::Resource => self.token.clone(),
            _ => format!("{control_plane}-{}-{id}", format!("{:?}", self.action.type_()).to_lowercase()),
        }
    }

    /// Returns an ID that differs from that of any earlier operation, also of one with the same token.
    pub(super) fn new_id(&self, now: Timestamp) -> String {
        short_hash(format!("{} {now}", self.token), 5)
    }

    /// Returns the key under which the record lists the request once it is handled. The spec's requests aren't listed.
    fn key(&self) -> Option<&'static str> {
        match (self.source, self.action.type_()) {
            (Source::Spec, _) => None,
            (Source::Resource, _) => Some(RESOURCE_KEY),
            (Source::Annotation, OperationType::Recover) => Some(RECOVER_ANNOTATION),
            (Source::Annotation, OperationType::Rotate) => Some(ROTATE_ANNOTATION),
            (Source::Annotation, _) => Some(RESTORE_ANNOTATION),
        }
    }
}

impl Record {
    pub fn has_handled(&self, request: &Request) -> bool {
        request.key().is_some_and(|key| self.has_handled_value(key, &request.token))
    }

    pub fn has_handled_value(&self, key: &str, value: &str) -> bool {
        self.requests.iter().any(|handled| handled.split_once('=') == Some((key, value)))
    }

    pub fn mark_handled(&mut self, request: &Request) {
        request.key().into_iter().for_each(|key| self.mark_value_handled(key, &request.token));
    }

    pub fn mark_value_handled(&mut self, key: &str, value: &str) {
        // Requests to sleep and to wake are frequent. Only the last of each is kept, so that they can't push a handled
        // restore out of the list.
        let keeps_only_last = [SLEEP_ANNOTATION, WAKE_ANNOTATION].contains(&key);
        let is_replaced = |(other, earlier): (&str, &str)| other == key && (keeps_only_last || earlier == value);
        self.requests.retain(|handled| !handled.split_once('=').is_some_and(is_replaced));
        self.requests.push(format!("{key}={value}"));
        self.requests.drain(..self.requests.len().saturating_sub(MAX_HANDLED));
    }

    /// Returns the request and the ID of the running operation and of the running rotation.
    pub fn running(&self) -> impl Iterator<Item = (&Request, &String)> {
        let operation = self.operation.iter().map(|operation| (&operation.request, &operation.id));
        operation.chain(self.trust.rotation.iter().map(|rotation| (&rotation.request, &rotation.id)))
    }

    /// Whether a new control plane is still being filled from `spec.restoreFrom`.
    pub fn is_starting_from_backup(&self) -> bool {
        self.running().any(|(request, _)| matches!(request.action, Action::InitialRestore { .. }))
    }

    /// Records how an operation ended. `state` needs only the phase, the message, and any stage and start.
    pub(super) fn finish(&mut self, request: Request, id: String, state: OperationState, now: Timestamp) {
        let succeeded = state.phase == OperationPhase::Succeeded;
        let result = Some(RequestResult { token: request.token.clone(), succeeded, message: state.message.clone() });
        match request.action.type_() {
            OperationType::Restore | OperationType::Recover | OperationType::Move => self.last_request = result,
            OperationType::Rotate => self.trust.last_result = result,
            OperationType::Upgrade => {}
        }
        let state = OperationState { finished_at: Some(Time(whole_second(now))), deadline: None, ..state };
        self.finished.push(Finished { request, id, state });
        self.finished.drain(..self.finished.len().saturating_sub(MAX_FINISHED));
    }
}
