//! Small functions that know nothing of the operator's kinds, and that every other module may import.

pub mod encoding;
pub mod errors;
pub mod files;
pub mod hash;
pub mod time;
