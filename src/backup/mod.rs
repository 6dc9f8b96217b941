//! The backup format, the jobs that save and restore backups from pods in the tenant's namespace, and the server of the
//! platform's backup store.

mod archive;
mod bucket;
pub mod choice;
mod client;
mod dump;
mod fetch;
mod format;
mod http_server;
mod job;
mod progress;
pub mod protocol;
mod save;
mod scratch;
mod seed;
pub mod server;
mod store;

pub use client::{Client, Refused};
pub use dump::{COMPLETE_MARKER, mark_complete};
pub use fetch::{FETCH_PORT, Fetched};
pub use format::{BACKUP_FILES, CONTENTS_FILE, Contents, INDEX_FILE, Index, Keys, SNAPSHOT_FILE};
pub use http_server::has_token;
pub use job::{Failure, Job, JobEnvironment, JobResult, Load, Location, Mount, Save, Saved, Seed, Task};
pub use progress::Progress;
