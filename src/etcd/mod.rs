//! Talking to etcd's members, and deciding what to do with them next.

mod access;
mod client;
mod keys;
mod messages;
mod steps;
#[cfg(test)]
mod tests;

pub use client::{Connection, Error};
pub use keys::{Entry, Reader, Writer};
pub use messages::Status;
pub use steps::{Admission, Cluster, Health, Member, Seat, Step, Volume};
