//! Counts each namespace's requests and bytes, so that no tenant can use up the store.

use std::{collections::HashMap, sync::Arc};

use http::StatusCode;
use parking_lot::Mutex;

use crate::backup::http_server::Refusal;

/// How many requests the jobs of one namespace may have open at once.
pub const MAX_REQUESTS: usize = 256;

#[derive(Default)]
struct Usage {
    requests: usize,
    /// The size of the namespace's files when they were last listed, plus what has been stored since.
    stored: Option<u64>,
    /// The bytes that open requests hold: uploads that haven't been stored yet, and the files being downloaded.
    held: u64,
}

/// A namespace has an entry only while it has requests, so its files are listed again after each pause.
#[derive(Clone, Default)]
pub struct Quotas(Arc<Mutex<HashMap<String, Usage>>>);

/// One open request. Dropping it gives back the bytes that it holds.
pub struct OpenRequest {
    quotas: Quotas,
    pub namespace: String,
    held: u64,
}

/// A namespace's usage, in bytes.
pub struct Totals {
    pub stored: u64,
    pub held: u64,
}

impl Quotas {
    pub fn admit(&self, namespace: &str, is_unlimited: bool) -> Result<OpenRequest, Refusal> {
        let mut namespaces = self.0.lock();
        let usage = namespaces.entry(namespace.into()).or_default();
        if usage.requests >= MAX_REQUESTS && !is_unlimited {
            let message = format!("namespace {namespace:?} has {MAX_REQUESTS} open requests, which is the limit");
            return Err(Refusal(StatusCode::TOO_MANY_REQUESTS, message));
        }
        usage.requests += 1;
        Ok(OpenRequest { quotas: self.clone(), namespace: namespace.into(), held: 0 })
    }
}

impl OpenRequest {
    fn update<T>(&self, change: impl FnOnce(&mut Usage) -> T) -> T {
        change(self.quotas.0.lock().entry(self.namespace.clone()).or_default())
    }

    pub fn needs_listing(&self) -> bool {
        self.update(|usage| usage.stored.is_none())
    }

    /// Does nothing if another request has listed the files first, because that one may have stored a file since.
    pub fn set_listed(&self, bytes: u64) {
        self.update(|usage| _ = usage.stored.get_or_insert(bytes));
    }

    pub fn hold(&mut self, bytes: u64) -> Totals {
        self.held += bytes;
        self.update(|usage| {
            usage.held += bytes;
            Totals { stored: usage.stored.unwrap_or(0), held: usage.held }
        })
    }

    pub fn mark_stored(self) {
        self.update(|usage| usage.stored = usage.stored.map(|stored| stored + self.held));
    }

    pub fn subtract_deleted(&self, bytes: u64) {
        self.update(|usage| usage.stored = usage.stored.map(|stored| stored.saturating_sub(bytes)));
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut namespaces = self.quotas.0.lock();
        let Some(usage) = namespaces.get_mut(&self.namespace) else { return };
        usage.requests -= 1;
        usage.held -= self.held;
        if usage.requests == 0 {
            namespaces.remove(&self.namespace);
        }
    }
}
