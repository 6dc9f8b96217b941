//! Why a resource is not ready: the reason and the message of its `Ready` condition.

use std::fmt::Display;

/// The variant's name is the condition's reason, which scripts match on: never rename one. `docs/conditions.md`
/// lists them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
pub enum Reason {
    InvalidSpec,
    SecretMissing,
    ConfigMapMissing,
    KeyMissing,
    InvalidSecret,
    NotOwned,
    Rejected,
    RequestFailed,
    Suspended,
    RollingOut,
    QuotaExceeded,
    PodRejected,
    Unschedulable,
    ImagePullFailed,
    ContainerCannotStart,
    Crashing,
    PodStarting,
    PodNotReady,
    NodeUnreachable,
    InvalidIssuer,
    /// A CA, another root key, or the record (the ConfigMap with a ControlPlane's state) is missing or unreadable.
    RootLost,
    StorageUnavailable,
    ChangingMembers,
    MemberDown,
    QuorumLost,
    DataLost,
    /// etcd is out of space.
    StoreFull,
    AddressPending,
    Unreachable,
    /// The pods are ready, but the component doesn't do its job.
    NotWorking,
    Upgrading,
    UpgradeHeld,
    VersionRefused,
    /// Another ControlPlane has this hostname on the shared gateway.
    HostTaken,
    RouteRefused,
    TunnelDown,
    Provisioning,
    AddressRefused,
    HostUnreachable,
    HostKeyChanged,
    LoginRefused,
    StepFailed,
    ClusterNotReady,
    NodeNotReady,
    WaitingForTurn,
    WaitingForOwner,
    WaitingForInit,
    Deleting,
    Conflict,
    TooFewHosts,
    ControllerMissing,
    Paused,
    /// A step of an operation or of a backup is running.
    Working,
    JobFailed,
    Restoring,
    NoBackup,
    BackupFailing,
    BackupOverdue,
    /// The control plane takes no backups automatically.
    BackupsDisabled,
    BackupStoreUnavailable,
    /// A backup in the platform's store belongs to another namespace.
    AccessDenied,
    Rotating,
    NotEncrypted,
    ClassMissing,
    InvalidClass,
    /// An annotation or a suspension blocks an update of the operator or the class.
    Held,
    /// Another control plane's update has failed, so no further update starts.
    Halted,
    UpdateFailed,
    Asleep,
    FallingAsleep,
    Waking,
    /// The shared Etcd doesn't admit this namespace.
    NotShared,
    StoreNotReady,
    /// The data is moving to another etcd.
    Moving,
    DeadlineExceeded,
    OperationFailed,
    Cancelled,
    /// A newer release of the operator wrote the ControlPlane's record ConfigMap.
    UnsupportedRecord,
}

impl Reason {
    /// Whether the resource can't make progress until a user acts.
    pub fn stalls(self) -> bool {
        use Reason::*;
        matches!(
            self,
            InvalidSpec
                | InvalidSecret
                | NotOwned
                | Rejected
                | InvalidIssuer
                | RootLost
                | DataLost
                | VersionRefused
                | HostTaken
                | AddressRefused
                | HostKeyChanged
                | Conflict
                | DeadlineExceeded
                | OperationFailed
                | UnsupportedRecord
        )
    }

    /// Whether the cause can go away without an event on any of the operator's watches.
    pub fn needs_retry(self) -> bool {
        use Reason::*;
        matches!(
            self,
            NotOwned | Rejected | RequestFailed | QuotaExceeded | InvalidIssuer | HostTaken | RouteRefused | NotShared
        )
    }

    /// Whether the reason is a normal part of a start or a change, and not a fault.
    pub fn is_routine(self) -> bool {
        use Reason::*;
        self.is_progress_report()
            || matches!(
                self,
                Suspended | ChangingMembers | AddressPending | Upgrading | Deleting | Paused | Working | Restoring
            )
            || matches!(self, Rotating | Held | ClusterNotReady | WaitingForTurn | WaitingForOwner | WaitingForInit)
            || matches!(self, Asleep | FallingAsleep | Waking | Moving | Cancelled)
    }

    /// Whether a server or a node didn't answer, which says nothing about the resource itself.
    pub fn is_outage(self) -> bool {
        matches!(self, Self::RequestFailed | Self::BackupStoreUnavailable | Self::NodeUnreachable)
    }

    /// Whether the problem is expected to end by itself, so that an operation waits instead of failing.
    pub fn is_temporary(self) -> bool {
        self.is_routine() || self.is_outage()
    }

    /// Whether the resource is stopped on purpose, so that nothing is in progress and nothing is wrong.
    pub fn is_at_rest(self) -> bool {
        matches!(self, Self::Suspended | Self::Asleep | Self::Cancelled)
    }

    /// Whether a Machine's fault lies with its host, so that another host could work.
    pub fn blames_host(self) -> bool {
        use Reason::*;
        matches!(self, NodeNotReady | HostUnreachable | HostKeyChanged | LoginRefused | StepFailed | AddressRefused)
    }

    /// Whether the message changes often, and only to report progress.
    pub fn is_progress_report(self) -> bool {
        matches!(self, Self::RollingOut | Self::PodStarting | Self::Provisioning)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Problem {
    /// Returns the dotted path, inside the spec, of the field that the message starts with.
    pub fn spec_field(&self) -> Option<&str> {
        self.message.strip_prefix("spec.")?.split([':', '[']).next()
    }

    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn invalid(field: impl Display, message: impl Display) -> Self {
        Self::new(Reason::InvalidSpec, format!("{field}: {message}"))
    }
}
