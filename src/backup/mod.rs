//! Backups: their format, and the work that pods in the tenant's namespace do with them.

mod archive;
mod dump;
mod format;
mod job;
mod progress;
mod save;
mod scratch;
mod seed;
mod store;

pub use dump::{WHOLE_MARK, mark_as_whole};
pub use format::{Contents, Index, Keys};
pub use job::{Ending, FETCH_PORT, Failure, Fetched, Job, Load, Location, Mount, Saved, Seed, Task, Workplace};
pub use progress::Progress;
