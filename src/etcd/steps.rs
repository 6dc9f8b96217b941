//! Chooses the next change to an etcd cluster, such as adding or restarting a member, from etcd's own member list and
//! the state of the pods. This module does no I/O and keeps no state, so a restarted operator resumes where it was.

use std::collections::BTreeMap;

/// What a member may do if it starts without data. A member that has data ignores this.
#[derive(Clone, Debug, PartialEq)]
pub enum JoinPolicy {
    /// The first member starts a cluster.
    Bootstrap,
    /// This learner has been added to the member list, and may join.
    Invite { learner: usize, members: Vec<usize> },
    /// A member without data exits, so that it can neither start an empty cluster nor vote after losing its log.
    Closed,
}

/// The member, pod and volume that share one StatefulSet ordinal.
#[derive(Clone, Debug, Default)]
pub struct MemberSlot {
    pub member: Option<Member>,
    /// This is None unless the pod responds with that member's ID.
    pub health: Option<Health>,
    pub has_pod: bool,
    pub is_pod_ready: bool,
    /// The pod has an earlier revision than the StatefulSet.
    pub is_outdated: bool,
    pub has_claim: bool,
    pub volume: Volume,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub id: u64,
    pub is_learner: bool,
    pub has_started: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Health {
    pub is_leader: bool,
    /// The member has a leader, isn't lagging, and has found no corruption.
    pub is_healthy: bool,
    pub size: u64,
    pub size_in_use: u64,
}

/// What etcd reported about its data when it last exited.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Volume {
    #[default]
    Unknown,
    Empty,
    /// The volume holds the data of a member that has been removed.
    Removed,
}

/// One action of the Etcd controller. Each `usize` is a StatefulSet ordinal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    AddLearner(usize),
    Promote(usize),
    Remove(usize),
    /// Removes a member whose data differs from the majority's. It then joins again with a new volume.
    RemoveCorrupt(usize),
    /// Clears the CORRUPT alarm of a removed member, which has this ID.
    ClearCorruptAlarm(u64),
    /// Waits for a user, because no majority of the members has the same data.
    AwaitRestore,
    MoveLeader {
        from: usize,
        to: usize,
    },
    Restart(usize),
    /// Deletes a volume that belongs to no member.
    Discard(usize),
    Defragment(usize),
    /// Clears the NOSPACE alarm.
    ClearAlarm,
    /// Waits for a new member to start or to catch up.
    AwaitJoining(usize),
    /// Waits for this member to be healthy.
    AwaitMember(usize),
    /// Waits for a user to free space.
    AwaitSpace,
    Idle,
}

/// The observed state of an etcd cluster that has a quorum.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub slots: BTreeMap<usize, MemberSlot>,
    /// The number of members that the spec asks for.
    pub wanted: usize,
    /// The StatefulSet's current number of replicas.
    pub pods: usize,
    /// The database size, in bytes, at which etcd refuses writes.
    pub quota: u64,
    /// etcd has raised its NOSPACE alarm.
    pub is_full: bool,
    /// The IDs of the members for which etcd has raised its CORRUPT alarm. The ID is 0 if no majority agrees.
    pub corrupt: Vec<u64>,
    pub is_ephemeral: bool,
}

impl MemberSlot {
    pub fn is_voter(&self) -> bool {
        self.member.is_some_and(|member| !member.is_learner)
    }

    pub fn is_healthy(&self) -> bool {
        self.health.is_some_and(|health| health.is_healthy)
    }

    pub fn is_leader(&self) -> bool {
        self.health.is_some_and(|health| health.is_leader)
    }

    /// The pod answers neither the operator nor the kubelet, so restarting it can't harm the quorum.
    pub fn is_stuck_on_old_revision(&self) -> bool {
        self.has_pod && self.is_outdated && self.health.is_none() && !self.is_pod_ready
    }
}

impl Cluster {
    /// Returns the highest ordinal whose slot matches.
    fn find(&self, matches: impl Fn(usize, &MemberSlot) -> bool) -> Option<usize> {
        self.slots.iter().rev().find(|(ordinal, slot)| matches(**ordinal, slot)).map(|(ordinal, _)| *ordinal)
    }

    fn slot(&self, ordinal: usize) -> MemberSlot {
        self.slots.get(&ordinal).cloned().unwrap_or_default()
    }

    fn first_free_ordinal(&self) -> Option<usize> {
        (0..self.wanted).find(|ordinal| self.slot(*ordinal).member.is_none())
    }

    pub fn learner(&self) -> Option<Member> {
        self.slots.values().find_map(|slot| slot.member.filter(|member| member.is_learner))
    }

    /// Counts a pod for each member, and a pod for the next member to join once no old volume is in its way.
    pub fn pods_needed(&self) -> usize {
        let is_joining = self.learner().is_some();
        let next =
            self.first_free_ordinal().filter(|next| !is_joining && (*next < self.pods || !self.slot(*next).has_claim));
        self.find(|_, slot| slot.member.is_some()).max(next).map_or(1, |last| last + 1)
    }

    pub fn join_policy(&self) -> JoinPolicy {
        let members =
            self.slots.iter().filter(|(_, slot)| slot.member.is_some()).map(|(ordinal, _)| *ordinal).collect();
        match self.find(|_, slot| slot.member.is_some_and(|member| member.is_learner && !member.has_started)) {
            Some(learner) => JoinPolicy::Invite { learner, members },
            None => JoinPolicy::Closed,
        }
    }

    pub fn next_step(&self) -> Step {
        let steps = [
            Self::repair_corruption,
            Self::repair,
            Self::shrink,
            Self::finish_joining,
            Self::await_voters,
            Self::grow,
            Self::restart_outdated,
        ];
        match steps.iter().find_map(|step| step(self)) {
            // A full store refuses writes, so freeing space needn't wait for a member. It does wait while a pod is
            // outdated, because that pod may still have an older quota.
            Some(Step::AwaitJoining(_) | Step::AwaitMember(_))
                if self.is_full && self.find(|_, slot| slot.is_outdated).is_none() =>
            {
                self.maintain()
            }
            step => step.unwrap_or_else(|| self.maintain()),
        }
    }

    /// Returns whether this member is healthy and is the only voter.
    pub fn is_alone(&self, ordinal: usize) -> bool {
        self.slot(ordinal).is_healthy() && self.find(|other, slot| other != ordinal && slot.is_voter()).is_none()
    }

    /// Returns whether one pod's ephemeral storage holds the only copy of the data.
    pub fn is_irreplaceable(&self) -> bool {
        self.is_ephemeral && self.slots.values().filter(|slot| slot.is_voter()).count() == 1
    }

    /// etcd refuses every request while it has a CORRUPT alarm, so this comes before all other steps.
    fn repair_corruption(&self) -> Option<Step> {
        let id = *self.corrupt.iter().min()?;
        let is_corrupt = |slot: &MemberSlot| slot.member.is_some_and(|member| self.corrupt.contains(&member.id));
        let voters = || self.slots.values().filter(|slot| slot.is_voter());
        let sound = voters().filter(|slot| slot.health.is_some() && !is_corrupt(slot)).count();
        Some(match self.find(|_, slot| is_corrupt(slot)) {
            _ if id == 0 => Step::AwaitRestore,
            None => Step::ClearCorruptAlarm(id),
            Some(ordinal) if sound * 2 > voters().count() => Step::RemoveCorrupt(ordinal),
            Some(_) => self
                .find(|_, slot| slot.is_voter() && slot.health.is_none())
                .map_or(Step::AwaitRestore, Step::AwaitMember),
        })
    }

    /// Returns a repair that can't make anything worse, and so needn't wait for other steps.
    fn repair(&self) -> Option<Step> {
        let has_lost_data = |slot: &MemberSlot| {
            slot.member.is_some_and(|member| member.has_started)
                && slot.volume == Volume::Empty
                && slot.health.is_none()
        };
        let is_left_over = |ordinal, slot: &MemberSlot| match slot.member {
            None if ordinal >= self.pods => slot.has_claim && !slot.has_pod,
            None => slot.volume == Volume::Removed,
            Some(_) => false,
        };
        let are_voters_ready = self.await_voters().is_none();
        (self.find(|_, slot| has_lost_data(slot)).map(Step::Remove))
            .or(self.find(|_, slot| slot.is_stuck_on_old_revision()).map(Step::Restart))
            .or(self.find(|ordinal, slot| are_voters_ready && is_left_over(ordinal, slot)).map(Step::Discard))
    }

    /// Removes a surplus member: a learner or a broken one first, and a healthy one only while all voters are healthy.
    fn shrink(&self) -> Option<Step> {
        let is_surplus = |ordinal, slot: &MemberSlot| ordinal >= self.wanted && slot.member.is_some();
        if let Some(broken) =
            self.find(|ordinal, slot| is_surplus(ordinal, slot) && !(slot.is_voter() && slot.is_healthy()))
        {
            return Some(Step::Remove(broken));
        }
        let last = self.find(is_surplus)?;
        let is_complete = (0..self.wanted).all(|ordinal| self.slot(ordinal).is_voter());
        (is_complete && self.await_voters().is_none()).then(|| self.after_moving_leader(last, Step::Remove))
    }

    fn finish_joining(&self) -> Option<Step> {
        let learner = self.find(|_, slot| slot.member.is_some_and(|member| member.is_learner))?;
        let slot = self.slot(learner);
        let is_up = slot.is_healthy() && slot.is_pod_ready && slot.member.is_some_and(|member| member.has_started);
        Some(if is_up { Step::Promote(learner) } else { Step::AwaitJoining(learner) })
    }

    /// Waits until every voter is healthy and its pod is ready, because clients reach only ready pods.
    fn await_voters(&self) -> Option<Step> {
        self.find(|_, slot| slot.is_voter() && !(slot.is_healthy() && slot.is_pod_ready)).map(Step::AwaitMember)
    }

    /// The pod is started before the learner is added, so that a pod that can't start leaves no learner behind.
    fn grow(&self) -> Option<Step> {
        let next = self.first_free_ordinal()?;
        Some(if self.slot(next).volume == Volume::Empty { Step::AddLearner(next) } else { Step::AwaitJoining(next) })
    }

    fn restart_outdated(&self) -> Option<Step> {
        let outdated = self.followers_first(|slot| slot.is_outdated && !self.is_irreplaceable())?;
        Some(self.after_moving_leader(outdated, Step::Restart))
    }

    /// Defragments the members, and clears the NOSPACE alarm once the databases are below 90% of the quota.
    fn maintain(&self) -> Step {
        // Defragmenting pauses the member, so it must free enough space to be worth it: 1% of the quota if the store
        // is full, 5% if it is nearly full, and otherwise 25%.
        let is_fragmented = |health: Health| {
            let divisor = if self.is_full {
                100
            } else if health.size >= self.quota / 10 * 8 {
                20
            } else {
                4
            };
            health.size.saturating_sub(health.size_in_use) >= self.quota / divisor
        };
        match self.followers_first(|slot| slot.health.is_some_and(is_fragmented)) {
            Some(fragmented) => self.after_moving_leader(fragmented, Step::Defragment),
            None if !self.is_full => Step::Idle,
            None if self.largest(|health| health.size) < self.quota / 10 * 9 => Step::ClearAlarm,
            None => Step::AwaitSpace,
        }
    }

    pub fn largest(&self, measure: fn(Health) -> u64) -> u64 {
        self.slots.values().filter_map(|slot| slot.health.map(measure)).max().unwrap_or(0)
    }

    /// Returns a voter that matches, and the leader only if no follower matches.
    fn followers_first(&self, matches: impl Fn(&MemberSlot) -> bool) -> Option<usize> {
        let among = |leaders| self.find(|_, slot| slot.is_voter() && slot.is_leader() == leaders && matches(slot));
        among(false).or(among(true))
    }

    /// Returns `step` for the member, or first a handover if the member leads and another healthy voter exists. A
    /// handover takes milliseconds, and an election takes seconds.
    fn after_moving_leader(&self, ordinal: usize, step: fn(usize) -> Step) -> Step {
        self.handover_from(ordinal).filter(|_| self.slot(ordinal).is_leader()).unwrap_or_else(|| step(ordinal))
    }

    fn handover_from(&self, from: usize) -> Option<Step> {
        let (to, _) =
            self.slots.iter().find(|(other, slot)| **other != from && slot.is_voter() && slot.is_healthy())?;
        Some(Step::MoveLeader { from, to: *to })
    }

    /// Returns a step that moves the leadership to another voter, but only while all voters are healthy.
    pub(super) fn optional_handover(&self) -> Option<Step> {
        self.handover_from(self.find(|_, slot| slot.is_leader())?).filter(|_| self.await_voters().is_none())
    }
}
