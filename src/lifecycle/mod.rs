//! The state machine of a control plane. It does no I/O and reads no clock, so that a simulator can run it. Its state
//! is the [`Record`], which the controller stores in a ConfigMap, and its input is [`Observed`].
//!
//! - `admit` decides whether a request may start beside what is running.
//! - [`tasks`] names the work that the saved stages need, which the controller then does.
//! - [`step`] takes the results of that work, and returns the next [`Record`].
//! - [`posture`] decides which workloads run, and at which versions.
//!
//! docs/architecture.md has a diagram of the stages.

mod admit;
mod datastore;
pub mod encryption;
mod migration;
mod observed;
mod operation;
pub mod platform_update;
mod posture;
mod record;
mod request;
mod restore;
pub mod rotation;
pub mod sleep;
mod step;
mod task;
#[cfg(test)]
mod tests;
pub mod upgrade;

use admit::Decision;
pub use datastore::{Datastore, Marker, StoreName, TenantName};
pub use observed::{BackupFacts, Components, Desired, EtcdFacts, Keys, Observed};
pub use operation::{Operation, Stage};
pub use posture::{Workloads, posture};
pub use record::{ClusterSettings, Inherited, Record, RouteKind};
pub use request::{Action, Request, Source, annotation};
pub use restore::recovery_backup;
pub use step::{CANCELLED_BEFORE_START, Step, step};
pub use task::{OperationTask, Outcome, Progress, Task, TaskResults, tasks};
