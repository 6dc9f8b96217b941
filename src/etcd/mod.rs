//! A client for etcd's members, users and keys, and the choice of the next change to an etcd cluster.

mod access;
mod client;
mod keys;
mod learner_timer;
mod messages;
mod steps;
#[cfg(test)]
mod tests;

pub use client::{Connection, Error, KeyCount};
pub use keys::{Entry, Reader, Writer};
pub use learner_timer::LearnerTimer;
pub use messages::Status;
pub use steps::{Cluster, Health, JoinPolicy, Member, MemberSlot, Step, Volume};
