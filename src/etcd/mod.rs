//! A client for etcd, and the decision what to do next with a cluster's members.

mod access;
mod client;
mod keys;
mod messages;
mod steps;
#[cfg(test)]
mod tests;

pub use client::{Connection, Error, KeyCount};
pub use keys::{Entry, Reader, Writer};
pub use messages::Status;
pub use steps::{Admission, Cluster, Health, Member, MemberSlot, Step, Volume};
