//! Asks every etcd pod for its status, and the leader for the member list.

use std::collections::BTreeMap;

use futures::future::join_all;
use k8s_openapi::jiff::Timestamp;

use super::{Observed, storage};
use crate::{
    api::{
        matryoshka::{EtcdMember, EtcdState},
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::observed::PodState,
    etcd::{self, Cluster, Connection, Health, Member, MemberSlot, Status, Volume},
    pki::ClientIdentity,
    render::{
        etcd::{CLIENT_PORT, Plan, client_secret},
        quantity::{self, MIB},
    },
    runtime::{ConditionStatus, ReconcileContext, ReconcileResult, Report},
    util::{errors::describe, files::secret_files},
};

/// A member that is more log entries behind than this doesn't yet help the quorum.
const MAX_LAG: u64 = 1000;

#[derive(Default)]
pub struct Probe {
    pub answers: BTreeMap<usize, (Connection, Status)>,
    /// The answers of pods that are being deleted. They are used only to move the leadership away.
    stopping: Vec<(Connection, Status)>,
    /// The error of the last pod that didn't answer.
    pub failure: Option<String>,
    /// This is None without a quorum.
    members: Option<BTreeMap<usize, Member>>,
    /// The IDs in etcd's CORRUPT alarms.
    corrupt: Vec<u64>,
}

/// Infers what the pod's volume holds from how etcd last exited, because the operator can't read the volume. etcd exits
/// with code 0 when its member is removed, and logs "permanently removed" if it starts again on that data.
pub fn volume(pod: &PodState) -> Volume {
    match pod.exit().filter(|exit| exit.restarted.is_none()) {
        Some(_) if pod.has_asked_to_join() => Volume::Empty,
        Some(exit) if exit.code == 0 || exit.log.contains("permanently removed") => Volume::Removed,
        _ => Volume::Unknown,
    }
}

impl Probe {
    pub async fn run(plan: &Plan<'_>, seen: &Observed, ctx: &mut ReconcileContext) -> ReconcileResult<Self> {
        // A pod that outlives its grace period is on a dead node.
        let may_answer = |pod: &PodState| !pod.is_finished && pod.deleted_at.is_none_or(|end| Timestamp::now() < end);
        let running = seen.pods.iter().filter(|(_, pod)| may_answer(pod));
        let addresses: Vec<_> = running.filter_map(|(ordinal, pod)| Some((*ordinal, pod.address?))).collect();
        let mut probe = Self::default();
        if addresses.is_empty() {
            return Ok(probe);
        }
        let name = client_secret(&plan.name);
        let missing = || Problem::new(Reason::RollingOut, format!("waiting for Secret {name:?}"));
        let secret = ctx.secret(&name).await?.ok_or_else(missing)?;
        let identity = ClientIdentity::of_secret(secret_files(secret));
        ctx.release_concurrency_permit();
        let ask = async |(ordinal, address)| {
            let connection = Connection::open((address, CLIENT_PORT).into(), &plan.name, &identity).await?;
            let status = connection.status().await?;
            Ok::<_, etcd::Error>((ordinal, (connection, status)))
        };
        for answer in join_all(addresses.into_iter().map(ask)).await {
            match answer {
                Ok((ordinal, answer)) if seen.pods[&ordinal].is_gone => probe.stopping.push(answer),
                Ok((ordinal, answer)) => drop(probe.answers.insert(ordinal, answer)),
                Err(error) => probe.failure = Some(describe(&error)),
            }
        }

        let mut clusters = probe.answers.values().map(|(_, status)| status.header.cluster_id);
        if clusters.next().is_some_and(|first| clusters.any(|other| other != first)) {
            let message = "the members' volumes hold data of different etcd clusters; delete the \
                           PersistentVolumeClaims and pods of the cluster that you don't want";
            return Err(Problem::new(Reason::DataLost, message).into());
        }
        let Some((leader, status)) = probe.leader() else { return Ok(probe) };
        let Ok(members) = leader.members().await else { return Ok(probe) };
        if has_alarm(status, "CORRUPT") {
            probe.corrupt = leader.corrupt_members().await.unwrap_or_default();
        }
        let mut by_ordinal = BTreeMap::new();
        for member in members {
            let (id, urls) = (member.id, &member.peer_urls);
            let Some(ordinal) = (0..5).find(|ordinal| *urls == [plan.peer_url(*ordinal)]) else {
                let message = format!("member {id:x} at {urls:?} isn't a pod of this Etcd; remove it with etcdctl");
                return Err(Problem::new(Reason::NotOwned, message).into());
            };
            by_ordinal
                .insert(ordinal, Member { id, is_learner: member.is_learner, has_started: !member.name.is_empty() });
        }
        probe.members = Some(by_ordinal);
        Ok(probe)
    }

    pub fn leader(&self) -> Option<&(Connection, Status)> {
        self.answers.values().find(|(_, status)| status.leader == status.header.member_id)
    }

    /// Returns the leader if its pod is being deleted, and the ID of the most up-to-date voter to succeed it.
    pub fn stopping_leader(&self) -> Option<(&Connection, u64)> {
        let (leader, leader_status) =
            self.stopping.iter().find(|(_, status)| status.leader == status.header.member_id)?;
        let followers = self.answers.values().map(|(_, status)| status);
        let voters = followers.filter(|status| !status.is_learner && status.leader == leader_status.leader);
        Some((leader, voters.max_by_key(|status| status.raft_applied_index)?.header.member_id))
    }

    pub fn slot(&self, ordinal: usize, seen: &Observed) -> MemberSlot {
        let (pod, claim) = (seen.pods.get(&ordinal), seen.claims.get(&ordinal));
        let member = self.members.as_ref().and_then(|members| members.get(&ordinal)).copied();
        let status = self.answers.get(&ordinal).map(|(_, status)| status);
        let status = status.filter(|status| member.is_some_and(|member| member.id == status.header.member_id));
        let newest = self.leader().map_or(0, |(_, status)| status.raft_applied_index);
        let revision = seen.set.as_ref().and_then(|set| set.contents.revision.as_ref());
        MemberSlot {
            member,
            health: status.map(|status| Health {
                is_leader: status.leader == status.header.member_id,
                is_healthy: status.leader != 0
                    && newest.saturating_sub(status.raft_applied_index) <= MAX_LAG
                    && !has_alarm(status, "CORRUPT"),
                size: status.db_size,
                size_in_use: status.db_size_in_use,
            }),
            has_pod: pod.is_some(),
            is_pod_ready: pod.is_some_and(|pod| pod.is_ready()),
            is_outdated: revision
                .zip(pod)
                .is_some_and(|(newest, pod)| !pod.is_gone && pod.revision.as_ref() != Some(newest)),
            has_claim: claim.is_some(),
            volume: pod.map(|pod| volume(pod)).unwrap_or_default(),
        }
    }

    pub fn cluster(&self, plan: &Plan<'_>, seen: &Observed) -> Option<Cluster> {
        self.members.as_ref().map(|_| Cluster {
            slots: (0..5).map(|ordinal| (ordinal, self.slot(ordinal, seen))).collect(),
            wanted: plan.replicas,
            pods: seen.set.as_ref().map_or(seen.pod_count(), |set| set.contents.replicas),
            quota: plan.quota(storage::smallest_volume(plan, seen)),
            corrupt: self.corrupt.clone(),
            is_ephemeral: plan.storage.ephemeral,
            is_full: self.answers.values().any(|(_, status)| has_alarm(status, "NOSPACE")),
        })
    }

    pub fn report(&self, plan: &Plan<'_>, cluster: Option<&Cluster>, report: &mut Report<EtcdState>) {
        let details = &mut report.details;
        let Some(cluster) = cluster else {
            (details.ready_replicas, details.leader) = (Some(0), None);
            return details.members.iter_mut().for_each(|member| member.healthy = false);
        };
        let to_member = |(ordinal, slot): (&usize, &MemberSlot)| {
            let Member { id, is_learner, .. } = slot.member?;
            Some(EtcdMember {
                name: plan.pod_name(*ordinal),
                id: format!("{id:x}"),
                learner: is_learner,
                healthy: slot.is_healthy(),
            })
        };
        details.members = cluster.slots.iter().filter_map(to_member).collect();
        details.ready_replicas =
            details.members.iter().filter(|member| member.healthy && !member.learner).count().try_into().ok();
        details.leader =
            cluster.slots.iter().find(|(_, slot)| slot.is_leader()).map(|(ordinal, _)| plan.pod_name(*ordinal));
        let versions = self.answers.values().filter_map(|(_, status)| Version::parse(&status.version).ok());
        details.version = versions.min().map(|version| version.tag);
        details.database_size = Some(quantity::text(cluster.largest(|health| health.size).next_multiple_of(8 * MIB)));
        details.quota = Some(quantity::text(cluster.quota));

        if cluster.is_full || cluster.largest(|health| health.size_in_use) >= cluster.quota / 10 * 7 {
            let quota = quantity::text(cluster.quota);
            let message = format!("over 70% of the quota of {quota} is in use; delete data, or raise storage.size");
            report.condition("StoreNearlyFull", ConditionStatus::True, "StoreNearlyFull", &message);
        }
    }
}

fn has_alarm(status: &Status, alarm: &str) -> bool {
    status.errors.iter().any(|error| error.contains(alarm))
}
