//! The next step, from etcd's own member list and the state of the pods. No I/O and no memory, so
//! a restart of the operator resumes wherever it was.

use std::collections::BTreeMap;

/// What a member that starts without data may do. One with data never looks.
#[derive(Clone, Debug, PartialEq)]
pub enum Admission {
    /// The first member starts a cluster.
    Found,
    /// This one has been added to the members, and may join.
    Invite { guest: usize, members: Vec<usize> },
    /// It exits, and so can neither start an empty cluster nor vote with a log that it has forgotten.
    Closed,
}

/// Everything that has one ordinal. Members are numbered as their pods are.
#[derive(Clone, Debug, Default)]
pub struct Seat {
    pub member: Option<Member>,
    /// None unless its pod answers as that member.
    pub health: Option<Health>,
    pub has_pod: bool,
    pub is_pod_ready: bool,
    /// Its pod is of an earlier revision.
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
    /// It has a leader, keeps up, and has found no corruption.
    pub is_sound: bool,
    pub size: u64,
    pub size_in_use: u64,
}

/// What etcd itself said of its data as it last exited.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Volume {
    #[default]
    Unknown,
    Empty,
    /// It holds a member that has been removed.
    Expelled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    AddLearner(usize),
    Promote(usize),
    Remove(usize),
    MoveLeader {
        from: usize,
        to: usize,
    },
    Restart(usize),
    /// Deletes the volume of one that is no member.
    Discard(usize),
    Defragment(usize),
    Disarm,
    /// For this one to start, or to catch up.
    AwaitJoining(usize),
    /// For this member to be healthy.
    AwaitMember(usize),
    /// For somebody to free space.
    AwaitSpace,
    Rest,
}

/// A cluster with a quorum.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub seats: BTreeMap<usize, Seat>,
    pub wanted: usize,
    /// How many pods the StatefulSet has been asking for.
    pub pods: usize,
    pub quota: u64,
    pub is_full: bool,
    pub is_ephemeral: bool,
}

impl Seat {
    pub fn is_voter(&self) -> bool {
        self.member.is_some_and(|member| !member.is_learner)
    }

    pub fn is_healthy(&self) -> bool {
        self.health.is_some_and(|health| health.is_sound)
    }

    pub fn is_leader(&self) -> bool {
        self.health.is_some_and(|health| health.is_leader)
    }

    /// Neither we nor the kubelet get an answer, so the others lose nothing if it restarts.
    pub fn is_stuck_on_old_revision(&self) -> bool {
        self.has_pod && self.is_outdated && self.health.is_none() && !self.is_pod_ready
    }
}

impl Cluster {
    fn find(&self, matches: impl Fn(usize, &Seat) -> bool) -> Option<usize> {
        self.seats.iter().rev().find(|(ordinal, seat)| matches(**ordinal, seat)).map(|(ordinal, _)| *ordinal)
    }

    fn seat(&self, ordinal: usize) -> Seat {
        self.seats.get(&ordinal).cloned().unwrap_or_default()
    }

    fn vacancy(&self) -> Option<usize> {
        (0..self.wanted).find(|ordinal| self.seat(*ordinal).member.is_none())
    }

    /// One pod for each member, and one for the next to join once no old volume is in its way.
    pub fn pods_needed(&self) -> usize {
        let is_joining = self.find(|_, seat| seat.member.is_some_and(|member| member.is_learner)).is_some();
        let next = self.vacancy().filter(|next| !is_joining && (*next < self.pods || !self.seat(*next).has_claim));
        self.find(|_, seat| seat.member.is_some()).max(next).map_or(1, |last| last + 1)
    }

    pub fn admission(&self) -> Admission {
        let members =
            self.seats.iter().filter(|(_, seat)| seat.member.is_some()).map(|(ordinal, _)| *ordinal).collect();
        match self.find(|_, seat| seat.member.is_some_and(|member| member.is_learner && !member.has_started)) {
            Some(guest) => Admission::Invite { guest, members },
            None => Admission::Closed,
        }
    }

    pub fn next_step(&self) -> Step {
        let steps = [Self::mend, Self::shrink, Self::finish_joining, Self::await_voters, Self::grow, Self::roll];
        match steps.iter().find_map(|step| step(self)) {
            // A full store takes no writes, so freeing it needn't wait for a member. An old pod may have an older quota.
            Some(Step::AwaitJoining(_) | Step::AwaitMember(_))
                if self.is_full && self.find(|_, seat| seat.is_outdated).is_none() =>
            {
                self.maintain()
            }
            step => step.unwrap_or_else(|| self.maintain()),
        }
    }

    /// Whether the cluster works, and only by this member.
    pub fn is_alone(&self, ordinal: usize) -> bool {
        self.seat(ordinal).is_healthy() && self.find(|other, seat| other != ordinal && seat.is_voter()).is_none()
    }

    /// One pod holds the only copy of the data.
    pub fn is_irreplaceable(&self) -> bool {
        self.is_ephemeral && self.seats.values().filter(|seat| seat.is_voter()).count() == 1
    }

    /// What can't make anything worse, and so waits for nothing.
    fn mend(&self) -> Option<Step> {
        let has_forgotten = |seat: &Seat| {
            seat.member.is_some_and(|member| member.has_started)
                && seat.volume == Volume::Empty
                && seat.health.is_none()
        };
        let is_left_over = |ordinal, seat: &Seat| match seat.member {
            None if ordinal >= self.pods => seat.has_claim && !seat.has_pod,
            None => seat.volume == Volume::Expelled,
            Some(_) => false,
        };
        let is_sound = self.await_voters().is_none();
        (self.find(|_, seat| has_forgotten(seat)).map(Step::Remove))
            .or(self.find(|_, seat| seat.is_stuck_on_old_revision()).map(Step::Restart))
            .or(self.find(|ordinal, seat| is_sound && is_left_over(ordinal, seat)).map(Step::Discard))
    }

    /// A broken member goes first, and a healthy one only while all others are healthy.
    fn shrink(&self) -> Option<Step> {
        let is_surplus = |ordinal, seat: &Seat| ordinal >= self.wanted && seat.member.is_some();
        if let Some(useless) =
            self.find(|ordinal, seat| is_surplus(ordinal, seat) && !(seat.is_voter() && seat.is_healthy()))
        {
            return Some(Step::Remove(useless));
        }
        let last = self.find(is_surplus)?;
        let is_complete = (0..self.wanted).all(|ordinal| self.seat(ordinal).is_voter());
        (is_complete && self.await_voters().is_none()).then(|| self.sparing_the_leader(last, Step::Remove))
    }

    fn finish_joining(&self) -> Option<Step> {
        let learner = self.find(|_, seat| seat.member.is_some_and(|member| member.is_learner))?;
        let seat = self.seat(learner);
        let is_up = seat.is_healthy() && seat.is_pod_ready && seat.member.is_some_and(|member| member.has_started);
        Some(if is_up { Step::Promote(learner) } else { Step::AwaitJoining(learner) })
    }

    /// A member counts once clients are sent to it too.
    fn await_voters(&self) -> Option<Step> {
        self.find(|_, seat| seat.is_voter() && !(seat.is_healthy() && seat.is_pod_ready)).map(Step::AwaitMember)
    }

    /// The pod comes first, so one that can't start leaves no learner behind.
    fn grow(&self) -> Option<Step> {
        let next = self.vacancy()?;
        Some(if self.seat(next).volume == Volume::Empty { Step::AddLearner(next) } else { Step::AwaitJoining(next) })
    }

    fn roll(&self) -> Option<Step> {
        let outdated = self.followers_first(|seat| seat.is_outdated && !self.is_irreplaceable())?;
        Some(self.sparing_the_leader(outdated, Step::Restart))
    }

    fn maintain(&self) -> Step {
        // Defragmenting pauses the member, so it must be worth it.
        let is_wasteful = |health: Health| {
            let share = if self.is_full {
                100
            } else if health.size >= self.quota / 10 * 8 {
                20
            } else {
                4
            };
            health.size.saturating_sub(health.size_in_use) >= self.quota / share
        };
        match self.followers_first(|seat| seat.health.is_some_and(is_wasteful)) {
            Some(wasteful) => self.sparing_the_leader(wasteful, Step::Defragment),
            None if !self.is_full => Step::Rest,
            None if self.largest(|health| health.size) < self.quota / 10 * 9 => Step::Disarm,
            None => Step::AwaitSpace,
        }
    }

    pub fn largest(&self, measure: fn(Health) -> u64) -> u64 {
        self.seats.values().filter_map(|seat| seat.health.map(measure)).max().unwrap_or(0)
    }

    fn followers_first(&self, matches: impl Fn(&Seat) -> bool) -> Option<usize> {
        let among = |leaders| self.find(|_, seat| seat.is_voter() && seat.is_leader() == leaders && matches(seat));
        among(false).or(among(true))
    }

    /// Handing over takes milliseconds, and an election takes seconds.
    fn sparing_the_leader(&self, ordinal: usize, step: fn(usize) -> Step) -> Step {
        let mut others =
            self.seats.iter().filter(|(other, seat)| **other != ordinal && seat.is_voter() && seat.is_healthy());
        match others.next().filter(|_| self.seat(ordinal).is_leader()) {
            Some((to, _)) => Step::MoveLeader { from: ordinal, to: *to },
            None => step(ordinal),
        }
    }
}
