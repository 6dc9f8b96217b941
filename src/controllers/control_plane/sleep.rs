//! Takes a control plane to sleep and back. A pass changes the record alone, and the next one's children follow.

use std::time::{Duration, Instant};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{ResourceExt, api::DynamicObject};

use super::{ControlPlanes, probe, refresh, wakers::Ticket};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, PARTS, RequestResult, SleepStage, SleepState},
        problem::{Problem, Reason},
    },
    render::control_plane::{
        Endpoint, Plan,
        rotation::ROTATE_ANNOTATION,
        sleep::{SLEEP_ANNOTATION, Sleep, UNTIL_WOKEN, WAKE_ANNOTATION},
    },
    runtime::{ReconcileContext, ReconcileResult, Report, Summary},
    util::time::whole_second,
};

/// For every replica of the gateway to hold new connections, and to tell of one that came just before.
const NOTICE: Duration = Duration::from_secs(2);
/// One that can't start must not keep the others waiting.
const LONGEST_START: Duration = Duration::from_secs(30);

/// The gateway's Lease for a tenant. Only its changes count, so no two clocks need agree.
pub struct Use(String);

impl Summary for Use {
    fn new(object: DynamicObject) -> Self {
        Self(object.data["spec"]["renewTime"].as_str().unwrap_or_default().into())
    }
}

#[derive(Default)]
pub struct Bedside {
    /// The last note of use, and since when it has been awake with that.
    quiet: Option<(Option<String>, Instant)>,
    /// Since when its Service has told the gateway to hold connections.
    closed: Option<Instant>,
    ticket: Option<Ticket>,
}

impl Bedside {
    /// One that can't go on must not hold a place.
    pub fn leave_queue(&mut self) {
        self.ticket = None;
    }
}

/// One pass's work on sleep.
pub struct Night<'a, 'plan> {
    pub planes: &'a ControlPlanes,
    pub resource: &'a ControlPlane,
    pub plan: &'a mut Plan<'plan>,
    pub endpoint: &'a Endpoint,
    pub bedside: &'a mut Bedside,
    pub ctx: &'a mut ReconcileContext,
    pub report: &'a mut Report<ControlPlaneState>,
}

impl Night<'_, '_> {
    pub async fn step(mut self) -> ReconcileResult<()> {
        if self.ctx.suspended_by.is_some() {
            self.bedside.ticket = None;
            return Ok(());
        }
        let uses = self.planes.uses.as_ref().zip(self.plan.gateway());
        let last_use = uses.and_then(|(uses, gateway)| self.ctx.last_use(gateway, uses)).map(|it| it.0.clone());
        match self.plan.record.sleep.clone() {
            None => self.while_awake(last_use).await,
            Some(sleep) => self.while_asleep(sleep, last_use).await,
        }
    }

    fn take_request(&mut self, key: &str) -> Option<String> {
        self.plan.record.take_up(self.resource.annotations(), key)
    }

    fn answer(&mut self, token: &str, outcome: Result<&str, String>) {
        self.plan.record.sleep_answer = Some(RequestResult::new(token, outcome.map(String::from)));
    }

    async fn while_awake(&mut self, last_use: Option<String>) -> ReconcileResult<()> {
        (self.bedside.ticket, self.bedside.closed) = (None, None);
        if let Some(token) = self.take_request(WAKE_ANNOTATION) {
            self.answer(&token, Ok("It is awake"));
            self.bedside.quiet = None;
        }
        // A start or a change leaves it the whole time.
        let is_sound = self.is_sound();
        self.bedside.quiet.take_if(|(seen, _)| *seen != last_use || !is_sound);
        let quiet_for = self.bedside.quiet.get_or_insert_with(|| (last_use.clone(), Instant::now())).1.elapsed();
        let request = self.take_request(SLEEP_ANNOTATION);
        if request.is_none() {
            let Some(idle_after) = self.plan.idle_after() else { return Ok(()) };
            // A connection is noted up to a quarter of this before it ends.
            let left = (idle_after + idle_after / 4).saturating_sub(quiet_for);
            if !left.is_zero() {
                self.report.requeue_after(left);
                return Ok(());
            }
        }
        let is_until_woken = request.as_ref().is_some_and(|token| token.ends_with(UNTIL_WOKEN));
        let may_sleep = self.may_sleep(is_until_woken).await?;
        if let Some(token) = &request {
            self.answer(token, may_sleep.clone().map(|()| "It goes to sleep"));
        }
        if may_sleep.is_ok() {
            let (stage, since, generation) = (SleepStage::Holding, Timestamp::now(), self.resource.metadata.generation);
            self.plan.record.sleep =
                Some(Sleep { stage, since, last_use, is_until_woken, generation, is_called: false });
        }
        Ok(())
    }

    /// Only one that is sound, as nothing is repaired in its sleep.
    async fn may_sleep(&mut self, despite_nodes: bool) -> ReconcileResult<Result<(), String>> {
        let is_rolling = self.report.details.platform.as_ref().is_some_and(|platform| platform.turn.is_some());
        if !self.is_sound() || is_rolling || self.has_work() {
            return Ok(Err("it isn't up to date, and `matryoshka status` says why; ask again when it is".into()));
        }
        if despite_nodes {
            return Ok(Ok(()));
        }
        let tenant = probe::as_operator(self.plan, self.endpoint, self.ctx).await?;
        Ok(match async { tenant?.0.nodes("Status").await }.await {
            Ok(nodes) => nodes.iter().find(|(_, status)| status.starts_with("Ready")).map_or(Ok(()), |(node, _)| {
                Err(format!("its node {node:?} is ready. To sleep all the same, give --until-woken"))
            }),
            Err(error) => Err(format!("its nodes can't be listed: {error}")),
        })
    }

    /// A tunnel that is down is a node's fault, and may hide a part that isn't done.
    fn is_sound(&self) -> bool {
        let is_done = |(part, _): &(&str, &str)| {
            self.report.last_reason(part).is_none_or(|it| [part, "TunnelDown"].contains(&it))
        };
        match self.report.last_reason("UpToDate") {
            Some("TunnelDown") => PARTS.iter().all(is_done),
            reason => reason == Some("UpToDate"),
        }
    }

    fn has_work(&self) -> bool {
        let record = &self.plan.record;
        let is_asked = record.new_request(self.resource.annotations(), ROTATE_ANNOTATION).is_some();
        is_asked || record.operation.is_some() || record.trust.rotation.is_some()
    }

    /// Why it should wake, if it should.
    fn call(&mut self, sleep: &Sleep, last_use: &Option<String>) -> Option<&'static str> {
        if let Some(token) = self.take_request(WAKE_ANNOTATION) {
            self.answer(&token, Ok("It wakes"));
            return Some("it was asked to");
        }
        let causes = [
            (last_use.is_some() && *last_use != sleep.last_use, "a client has connected"),
            (sleep.generation != self.resource.metadata.generation, "its spec has changed"),
        ];
        let unasked = causes.into_iter().find(|(holds, _)| *holds && !sleep.is_until_woken).map(|(_, cause)| cause);
        // The record outlives the resource, and only one that has been ready falls asleep.
        let is_new = self.report.details.first_ready_at.is_none();
        unasked
            .or(is_new.then_some("it was made anew"))
            .or(self.has_work().then_some("there is work on its data or keys"))
    }

    async fn while_asleep(&mut self, mut sleep: Sleep, last_use: Option<String>) -> ReconcileResult<()> {
        self.bedside.quiet = None;
        let is_waking = sleep.is_called || sleep.stage.is_waking();
        if let Some(token) = self.take_request(SLEEP_ANNOTATION) {
            sleep.is_until_woken |= !is_waking && token.ends_with(UNTIL_WOKEN);
            self.answer(&token, if is_waking { Err("it is waking; ask again".into()) } else { Ok("It sleeps") });
        }
        if let Some(cause) = self.call(&sleep, &last_use).filter(|_| !is_waking) {
            self.ctx.event("Normal", "Woken", &format!("Waking, as {cause}")).await;
            sleep.is_called = true;
        }
        let lasted = Duration::try_from(Timestamp::now().duration_since(sleep.since)).unwrap_or_default();
        let next = match sleep.stage {
            // An operation stops and starts the components by itself.
            _ if self.plan.record.is_halted() => None,
            SleepStage::Holding if sleep.is_called => None,
            SleepStage::Holding
                if let Some(left) =
                    NOTICE.checked_sub(self.bedside.closed.get_or_insert_with(Instant::now).elapsed()) =>
            {
                self.report.requeue_after(left);
                Some(SleepStage::Holding)
            }
            SleepStage::Holding => Some(SleepStage::Stopping),
            // To the end, so that no held connection meets a pod that is about to stop.
            SleepStage::Stopping => match self.planes.stop_components(self.plan, self.ctx).await? {
                true => Some(SleepStage::Asleep),
                false => Some(SleepStage::Stopping),
            },
            SleepStage::Asleep if sleep.is_called && self.queue().is_admitted() => Some(SleepStage::Starting),
            SleepStage::Asleep => Some(SleepStage::Asleep),
            SleepStage::Starting => Some(self.await_api_server(lasted)),
            SleepStage::Resuming => self.release_leases(&sleep, lasted).await?,
        };
        let since = if next == Some(sleep.stage) { sleep.since } else { Timestamp::now() };
        sleep.is_until_woken &= !sleep.is_called;
        sleep.is_called &= next != Some(SleepStage::Starting);
        self.plan.record.sleep = next.map(|stage| Sleep { stage, since, ..sleep });
        Ok(())
    }

    fn queue(&mut self) -> &Ticket {
        self.bedside.ticket.get_or_insert_with(|| self.planes.wakers.join(self.ctx.notifier()))
    }

    fn await_api_server(&mut self, lasted: Duration) -> SleepStage {
        match LONGEST_START.checked_sub(lasted) {
            Some(left) => self.report.requeue_after(left),
            None => self.bedside.ticket = None,
        }
        let servers = self.ctx.group(&self.planes.caches.pods, &self.plan.children.components()[0].1);
        if servers.iter().any(|pod| pod.is_ready()) { SleepStage::Resuming } else { SleepStage::Starting }
    }

    /// Or the new controllers would wait out those of pods that are gone, as they do if this keeps failing.
    async fn release_leases(&mut self, sleep: &Sleep, lasted: Duration) -> ReconcileResult<Option<SleepStage>> {
        // The first pass of the stage opens the gateway and starts the controllers.
        let is_open = self.bedside.ticket.take().is_none();
        self.report.requeue_after(Duration::from_millis(100));
        if !is_open {
            return Ok(Some(SleepStage::Resuming));
        }
        let tenant = probe::as_operator(self.plan, self.endpoint, self.ctx).await?;
        let released = async { refresh::release_leases(&tenant?.0, self.plan, sleep.since).await }.await;
        Ok((released.is_err() && lasted < Duration::from_secs(15)).then_some(SleepStage::Resuming))
    }
}

/// Returns why it doesn't serve, if that is for its sleep.
pub fn report(plan: &Plan<'_>, report: &mut Report<ControlPlaneState>) -> Option<Problem> {
    let sleep = plan.record.sleep.as_ref();
    report.details.last_sleep_request.clone_from(&plan.record.sleep_answer);
    report.details.sleep = sleep.map(|sleep| SleepState {
        stage: sleep.stage,
        since: Time(whole_second(sleep.since)),
        until_woken: sleep.is_until_woken,
    });
    let (sleep, command) = (sleep?, format!("matryoshka wake {} -n {}", plan.name, plan.namespace()));
    Some(match sleep.stage {
        SleepStage::Holding | SleepStage::Stopping => Problem::new(Reason::FallingAsleep, "it is falling asleep"),
        SleepStage::Asleep if sleep.is_called => Problem::new(Reason::Waking, "it waits for others to wake first"),
        SleepStage::Asleep if plan.gateway().is_some() && !sleep.is_until_woken => {
            Problem::new(Reason::Asleep, format!("It sleeps until a client connects, or you run: {command}"))
        }
        SleepStage::Asleep => Problem::new(Reason::Asleep, format!("It sleeps until you run: {command}")),
        SleepStage::Starting | SleepStage::Resuming => Problem::new(Reason::Waking, "it is waking"),
    })
}
