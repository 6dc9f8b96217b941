//! Queries of control planes, and requests to them, for the command line and any other front end.

mod control_plane;
mod host;
pub mod requests;
mod staleness;

pub use control_plane::{ControlPlaneView, is_outage, is_routine};
pub use host::{HostCluster, explain_missing_kind, is_ready};
pub use staleness::NO_OPERATOR;
