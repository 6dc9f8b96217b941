//! Reads all keys under a prefix at one revision, and writes them under another prefix.

use std::collections::{HashMap, hash_map::Entry::Vacant};

use prost::Message;

use super::{
    Connection, Error,
    messages::{Header, Range},
};

/// The most operations that etcd accepts in one transaction by default.
const BATCH: usize = 128;
const BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The key without the prefix.
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    /// The seconds until the key expires, or 0 if it never does.
    pub ttl: u32,
}

#[derive(Clone, Message)]
struct RangeResponse {
    #[prost(message, required, tag = "1")]
    header: Header,
    #[prost(message, repeated, tag = "2")]
    entries: Vec<KeyValue>,
}

#[derive(Clone, Message)]
struct KeyValue {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(int64, tag = "3")]
    mod_revision: i64,
    #[prost(bytes = "vec", tag = "5")]
    value: Vec<u8>,
    #[prost(int64, tag = "6")]
    lease: i64,
}

#[derive(Clone, Message)]
struct LeaseGrantRequest {
    #[prost(int64, tag = "1")]
    ttl: i64,
}

#[derive(Clone, Message)]
struct LeaseTimeToLiveRequest {
    #[prost(int64, tag = "1")]
    id: i64,
}

#[derive(Clone, Message)]
struct Lease {
    #[prost(int64, tag = "2")]
    id: i64,
    #[prost(int64, tag = "3")]
    seconds: i64,
}

#[derive(Clone, Message)]
struct Transaction {
    #[prost(message, repeated, tag = "2")]
    operations: Vec<RequestOp>,
}

#[derive(Clone, Message)]
struct RequestOp {
    #[prost(message, required, tag = "2")]
    put: Put,
}

#[derive(Clone, Message)]
struct Put {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
    #[prost(int64, tag = "3")]
    lease: i64,
}

impl Connection {
    /// Returns the revision at which the key was last written, or None if it doesn't exist.
    pub async fn modification_revision(&self, key: &str) -> Result<Option<i64>, Error> {
        let page: RangeResponse =
            self.request("/etcdserverpb.KV/Range", Range { key: key.into(), ..Range::default() }).await?;
        Ok(page.entries.first().map(|entry| entry.mod_revision))
    }
}

pub struct Reader {
    etcd: Connection,
    prefix_length: usize,
    unread: Range,
    /// The remaining seconds of each lease, by its ID.
    ttls: HashMap<i64, u32>,
}

impl Reader {
    pub fn new(etcd: &Connection, prefix: &str, revision: i64) -> Self {
        let unread = Range { limit: BATCH as i64, revision, ..Range::under(prefix, false) };
        Self { etcd: etcd.clone().for_large_answers(), prefix_length: prefix.len(), unread, ttls: HashMap::new() }
    }

    /// Returns an empty page after the last key.
    pub async fn next_page(&mut self) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        for KeyValue { key, value, lease, .. } in
            self.etcd.request::<RangeResponse>("/etcdserverpb.KV/Range", self.unread.clone()).await?.entries
        {
            // A key followed by a zero byte is the smallest key after it.
            self.unread.key = [&key[..], &[0]].concat();
            let ttl = if lease == 0 { 0 } else { self.ttl(lease).await? };
            entries.push(Entry { key: key.get(self.prefix_length..).unwrap_or_default().into(), value, ttl });
        }
        Ok(entries)
    }

    async fn ttl(&mut self, id: i64) -> Result<u32, Error> {
        if !self.ttls.contains_key(&id) {
            let lease: Lease =
                self.etcd.request("/etcdserverpb.Lease/LeaseTimeToLive", LeaseTimeToLiveRequest { id }).await?;
            self.ttls.insert(id, lease.seconds.max(1).try_into().unwrap_or(u32::MAX));
        }
        Ok(self.ttls[&id])
    }
}

/// Writes entries in batches. The caller must call `flush` after the last `put`.
pub struct Writer {
    etcd: Connection,
    prefix: String,
    batch: Vec<Entry>,
    bytes: usize,
}

impl Writer {
    pub fn new(etcd: &Connection, prefix: &str) -> Self {
        Self { etcd: etcd.clone(), prefix: prefix.into(), batch: Vec::new(), bytes: 0 }
    }

    pub async fn put(&mut self, entry: Entry) -> Result<(), Error> {
        let bytes = self.prefix.len() + entry.key.len() + entry.value.len();
        if self.batch.len() == BATCH || self.bytes + bytes > BATCH_BYTES {
            self.flush().await?;
        }
        self.bytes += bytes;
        self.batch.push(entry);
        Ok(())
    }

    /// Each batch gets its own leases, so that no lease expires before its keys are written.
    pub async fn flush(&mut self) -> Result<(), Error> {
        // Keys share a lease if their TTLs round up to the same minute. A TTL of 0 maps to ID 0, which means no lease.
        let (mut operations, mut leases) = (Vec::new(), HashMap::from([(0, 0)]));
        for Entry { key, value, ttl } in self.batch.drain(..) {
            let minutes = ttl.div_ceil(60);
            if let Vacant(missing) = leases.entry(minutes) {
                let request = LeaseGrantRequest { ttl: i64::from(minutes) * 60 };
                missing.insert(self.etcd.request::<Lease>("/etcdserverpb.Lease/LeaseGrant", request).await?.id);
            }
            operations.push(RequestOp {
                put: Put { key: [self.prefix.as_bytes(), &key].concat(), value, lease: leases[&minutes] },
            });
        }
        self.bytes = 0;
        self.etcd.execute("/etcdserverpb.KV/Txn", Transaction { operations }).await
    }
}
