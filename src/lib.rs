//! A Kubernetes operator that hosts control planes as pods.
//!
//! The product's interfaces are its custom resources and its command line, so the library
//! exports the entry point alone.

#![forbid(unsafe_code)]

mod api;
mod backup;
mod cli;
mod client;
mod controllers;
mod etcd;
mod hosts;
mod lifecycle;
mod net;
mod pki;
mod render;
mod runtime;
#[cfg(test)]
mod testing;
mod util;

pub use cli::main;
