//! The fields of etcd's gRPC messages that the operator uses. They are declared here so that the build needs no protoc.

use prost::Message;

#[derive(Clone, Message)]
pub struct Empty {}

#[derive(Clone, Message)]
pub struct Header {
    #[prost(uint64, tag = "1")]
    pub cluster_id: u64,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, Message)]
pub struct Status {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(uint64, tag = "3")]
    pub db_size: u64,
    #[prost(uint64, tag = "4")]
    pub leader: u64,
    #[prost(uint64, tag = "7")]
    pub raft_applied_index: u64,
    #[prost(string, repeated, tag = "8")]
    pub errors: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub db_size_in_use: u64,
    #[prost(bool, tag = "10")]
    pub is_learner: bool,
}

#[derive(Clone, Message)]
pub struct ListMembers {
    #[prost(bool, tag = "1")]
    pub linearizable: bool,
}

#[derive(Clone, Message)]
pub struct Members {
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<Member>,
}

#[derive(Clone, Message)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The name is empty until the member has started.
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub is_learner: bool,
}

#[derive(Clone, Message)]
pub struct AddMember {
    #[prost(string, repeated, tag = "1")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "2")]
    pub is_learner: bool,
}

/// The request to remove a member, to promote it, or to make it the leader.
#[derive(Clone, Message)]
pub struct MemberId {
    #[prost(uint64, tag = "1")]
    pub id: u64,
}

#[derive(Clone, Message)]
pub struct Compact {
    #[prost(int64, tag = "1")]
    pub revision: i64,
    #[prost(bool, tag = "2")]
    pub physical: bool,
}

/// The value of `AlarmRequest::action` that clears an alarm.
pub const DEACTIVATE: i32 = 2;
/// The alarm that etcd raises when its database reaches the quota.
pub const NO_SPACE: i32 = 1;
/// The alarm that etcd raises for a member whose data differs from the others'.
pub const CORRUPT: i32 = 2;

/// The default request lists all alarms.
#[derive(Clone, Message)]
pub struct AlarmRequest {
    #[prost(int32, tag = "1")]
    pub action: i32,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(int32, tag = "3")]
    pub alarm: i32,
}

#[derive(Clone, Message)]
pub struct Alarms {
    #[prost(message, repeated, tag = "2")]
    pub alarms: Vec<Alarm>,
}

#[derive(Clone, Message)]
pub struct Alarm {
    #[prost(uint64, tag = "1")]
    pub member_id: u64,
    #[prost(int32, tag = "2")]
    pub alarm: i32,
}

#[derive(Clone, Message)]
pub struct SnapshotPart {
    #[prost(bytes = "bytes", tag = "3")]
    pub blob: prost::bytes::Bytes,
}

/// The request to read, count or delete keys.
#[derive(Clone, Message)]
pub struct Range {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub end: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub limit: i64,
    #[prost(int64, tag = "4")]
    pub revision: i64,
    #[prost(bool, tag = "9")]
    pub count_only: bool,
}

impl Range {
    /// Selects the keys with a prefix, as etcd's own clients do. `last + 1` can't overflow: UTF-8 has no byte 255.
    pub fn under(prefix: &str, count_only: bool) -> Self {
        let (key, end) = match prefix.as_bytes().split_last() {
            Some((last, start)) => (prefix.into(), [start, &[last + 1]].concat()),
            None => (vec![0], vec![0]),
        };
        Self { key, end, count_only, ..Default::default() }
    }
}

#[derive(Clone, Message)]
pub struct Count {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(int64, tag = "4")]
    pub count: i64,
}
