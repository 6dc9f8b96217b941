//! The backup format, and the jobs that save and restore backups from pods in the tenant's namespace.

mod archive;
mod dump;
mod format;
mod job;
mod progress;
mod save;
mod scratch;
mod seed;
mod store;

pub use dump::{COMPLETE_MARKER, mark_complete};
pub use format::{Contents, Index, Keys};
pub use job::{FETCH_PORT, Failure, Fetched, Job, JobEnvironment, JobResult, Load, Location, Mount, Saved, Seed, Task};
pub use progress::Progress;
