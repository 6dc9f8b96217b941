//! A client for one etcd member. Every call has a timeout.

use std::{net::SocketAddr, time::Duration};

use http::uri::PathAndQuery;
use prost::Message;
use tokio::time::timeout;
use tonic::{
    client::Grpc,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;

use super::messages::{
    self, AddMember, AlarmRequest, Alarms, Compact, Count, Empty, ListMembers, MemberId, Members, Range, SnapshotPart,
    Status,
};
use crate::pki::ClientIdentity;

const SHORT_TIMEOUT: Duration = Duration::from_secs(3);
/// For slow calls, such as defragmenting. etcd continues the work after this timeout, and answers no other call until
/// the work is done.
const LONG_TIMEOUT: Duration = Duration::from_secs(15);
const ALARM_METHOD: &str = "/etcdserverpb.Maintenance/Alarm";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("couldn't connect")]
    Connecting(#[from] tonic::transport::Error),
    #[error("{}", .0.message())]
    Refused(Box<tonic::Status>),
    #[error("no answer in time")]
    Timeout,
}

#[derive(Clone)]
pub struct Connection(Grpc<Channel>);

/// How many keys had a prefix, and the store's revision when they were counted.
pub struct KeyCount {
    pub keys: i64,
    pub revision: i64,
}

/// A stream of the database, followed by its SHA-256.
pub struct Snapshot(tonic::Streaming<SnapshotPart>);

impl Snapshot {
    pub async fn next(&mut self) -> Result<Option<prost::bytes::Bytes>, Error> {
        let part = timeout(4 * LONG_TIMEOUT, self.0.message()).await.map_err(|_| Error::Timeout)?;
        Ok(part.map_err(|status| Error::Refused(status.into()))?.map(|part| part.blob))
    }
}

impl Connection {
    /// Dials the address, and verifies the member's certificate for the name.
    pub async fn open(address: SocketAddr, name: &str, identity: &ClientIdentity) -> Result<Self, Error> {
        let mut tls =
            ClientTlsConfig::new().domain_name(name).ca_certificate(Certificate::from_pem(&identity.authority));
        if !identity.certificate.is_empty() {
            tls = tls.identity(Identity::from_pem(&identity.certificate, &identity.key));
        }
        Self::connect(Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?).await
    }

    /// Connects without TLS, to a scratch etcd or to an external one that has an `http` URL.
    pub async fn open_plain(address: SocketAddr) -> Result<Self, Error> {
        Self::connect(Endpoint::from_shared(format!("http://{address}"))?).await
    }

    async fn connect(endpoint: Endpoint) -> Result<Self, Error> {
        let channel = timeout(SHORT_TIMEOUT, endpoint.connect()).await.map_err(|_| Error::Timeout)??;
        Ok(Self(Grpc::new(channel).max_decoding_message_size(64 << 10)))
    }

    async fn call<Response: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + 'static,
        deadline: Duration,
    ) -> Result<Response, Error> {
        let mut grpc = self.0.clone();
        let exchange = async {
            grpc.ready().await?;
            let answer =
                grpc.unary(tonic::Request::new(request), PathAndQuery::from_static(method), ProstCodec::default());
            answer.await.map(tonic::Response::into_inner).map_err(|status| Error::Refused(status.into()))
        };
        timeout(deadline, exchange).await.unwrap_or(Err(Error::Timeout))
    }

    pub(super) fn for_large_answers(self) -> Self {
        Self(self.0.max_decoding_message_size(256 << 20))
    }

    /// Makes a call with the long timeout.
    pub(super) async fn request<Response: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> Result<Response, Error> {
        self.call(method, request, LONG_TIMEOUT).await
    }

    /// Makes a call with the long timeout, and ignores the contents of the response.
    pub(super) async fn execute(&self, method: &'static str, request: impl Message + 'static) -> Result<(), Error> {
        self.request::<Empty>(method, request).await.map(drop)
    }

    pub async fn status(&self) -> Result<Status, Error> {
        self.call("/etcdserverpb.Maintenance/Status", Empty {}, SHORT_TIMEOUT).await
    }

    /// Lists the members. The call succeeds only if the cluster has a quorum.
    pub async fn members(&self) -> Result<Vec<messages::Member>, Error> {
        let request = ListMembers { linearizable: true };
        Ok(self.call::<Members>("/etcdserverpb.Cluster/MemberList", request, SHORT_TIMEOUT).await?.members)
    }

    pub async fn add_learner(&self, peer_url: String) -> Result<(), Error> {
        self.execute("/etcdserverpb.Cluster/MemberAdd", AddMember { peer_urls: vec![peer_url], is_learner: true }).await
    }

    pub async fn promote(&self, id: u64) -> Result<(), Error> {
        self.execute("/etcdserverpb.Cluster/MemberPromote", MemberId { id }).await
    }

    pub async fn remove(&self, id: u64) -> Result<(), Error> {
        self.execute("/etcdserverpb.Cluster/MemberRemove", MemberId { id }).await
    }

    /// Only the leader accepts this call.
    pub async fn move_leader(&self, id: u64) -> Result<(), Error> {
        self.execute("/etcdserverpb.Maintenance/MoveLeader", MemberId { id }).await
    }

    pub async fn defragment(&self) -> Result<(), Error> {
        self.execute("/etcdserverpb.Maintenance/Defragment", Empty {}).await
    }

    /// Drops all history before the revision. etcd answers OutOfRange if that history is already gone.
    pub async fn compact(&self, revision: i64) -> Result<(), Error> {
        match self.execute("/etcdserverpb.KV/Compact", Compact { revision, physical: true }).await {
            Err(Error::Refused(status)) if status.code() == tonic::Code::OutOfRange => Ok(()),
            answer => answer,
        }
    }

    pub async fn count(&self, prefix: &str) -> Result<KeyCount, Error> {
        let answer = self.call::<Count>("/etcdserverpb.KV/Range", Range::under(prefix, true), LONG_TIMEOUT).await?;
        Ok(KeyCount { keys: answer.count, revision: answer.header.revision })
    }

    /// Deletes all keys with the prefix.
    pub async fn delete(&self, prefix: &str) -> Result<(), Error> {
        self.execute("/etcdserverpb.KV/DeleteRange", Range::under(prefix, false)).await
    }

    pub async fn snapshot(&self) -> Result<Snapshot, Error> {
        let mut grpc = self.0.clone();
        let method = PathAndQuery::from_static("/etcdserverpb.Maintenance/Snapshot");
        grpc.ready().await?;
        let answer =
            timeout(LONG_TIMEOUT, grpc.server_streaming(tonic::Request::new(Empty {}), method, ProstCodec::default()));
        let answer = answer.await.map_err(|_| Error::Timeout)?.map_err(|status| Error::Refused(status.into()))?;
        Ok(Snapshot(answer.into_inner()))
    }

    /// Returns the IDs of the members that have this alarm.
    async fn members_with(&self, alarm: i32) -> Result<Vec<u64>, Error> {
        let raised = self.call::<Alarms>(ALARM_METHOD, AlarmRequest::default(), SHORT_TIMEOUT).await?.alarms;
        Ok(raised.into_iter().filter(|raised| raised.alarm == alarm).map(|raised| raised.member_id).collect())
    }

    async fn clear_alarm(&self, alarm: i32, member_id: u64) -> Result<(), Error> {
        self.execute(ALARM_METHOD, AlarmRequest { action: messages::DEACTIVATE, member_id, alarm }).await
    }

    pub async fn corrupt_members(&self) -> Result<Vec<u64>, Error> {
        self.members_with(messages::CORRUPT).await
    }

    pub async fn clear_corrupt_alarm(&self, member_id: u64) -> Result<(), Error> {
        self.clear_alarm(messages::CORRUPT, member_id).await
    }

    /// Clears the NOSPACE alarms, so that etcd accepts writes again. Other alarms stay.
    pub async fn clear_space_alarm(&self) -> Result<(), Error> {
        for member_id in self.members_with(messages::NO_SPACE).await? {
            self.clear_alarm(messages::NO_SPACE, member_id).await?;
        }
        Ok(())
    }
}
