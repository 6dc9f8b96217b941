//! Decides when the operator takes a backup automatically, and which of those backups it deletes.

use chrono::DateTime;
use croner::{Cron, errors::CronError};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::core::ObjectMeta;

use crate::{
    api::{matryoshka::BackupPolicy, problem::Problem},
    render::Settings,
    util::hash::sha256,
};

/// Says why the operator created a Backup. Retention deletes only Backups that have this label.
pub const CAUSE_LABEL: &str = "matryoshka.onmetal.de/cause";
pub const SCHEDULE: &str = "schedule";
pub const UPGRADE: &str = "upgrade";
pub const RESTORE: &str = "restore";

/// The time that a scheduled backup has to finish. A large one takes minutes.
const GRACE_PERIOD: SignedDuration = SignedDuration::from_hours(1);

const DEFAULT_KEEP: u32 = 7;

pub struct Schedule(Cron);

/// A control plane's `spec.backup`, with the defaults filled in.
pub struct Policy {
    /// None if no backups are taken automatically.
    pub schedule: Option<Schedule>,
    pub is_default_schedule: bool,
    pub before_upgrade: bool,
    pub keep: usize,
}

impl Policy {
    pub fn new(
        spec: Option<&BackupPolicy>,
        is_ephemeral: bool,
        settings: &Settings,
        control_plane: &ObjectMeta,
    ) -> Result<Self, Problem> {
        // A platform that has turned its store off may have no StorageClass for a volume of backups either.
        let has_store = settings.backup_store.is_some() || spec.is_some();
        let spec = spec.cloned().unwrap_or_default();
        let is_enabled = spec.enabled.unwrap_or((has_store && !is_ephemeral) || spec.schedule.is_some());
        let [namespace, name] =
            [&control_plane.namespace, &control_plane.name].map(|text| text.clone().unwrap_or_default());
        // The time of day follows from the name, so that a fleet's backups are spread over the day.
        let [first, second, ..] = sha256(format!("{namespace}/{name}").as_bytes());
        let minute = u16::from_be_bytes([first, second]) % (24 * 60);
        let schedule = parse(spec.schedule.as_ref().unwrap_or(&format!("{} {} * * *", minute % 60, minute / 60)))?;
        Ok(Self {
            schedule: is_enabled.then_some(schedule),
            is_default_schedule: spec.schedule.is_none(),
            before_upgrade: spec.before_upgrade.unwrap_or(is_enabled),
            keep: spec.keep.unwrap_or(DEFAULT_KEEP) as usize,
        })
    }
}

pub fn parse(text: &str) -> Result<Schedule, Problem> {
    let invalid = |why: String| {
        Problem::invalid(
            "spec.backup.schedule",
            format!(
                "{why}. Write a cron expression of minute, hour, day, month and weekday, \
                 such as \"0 * * * *\", or @daily"
            ),
        )
    };
    let (text, count) = (text.trim(), text.split_whitespace().count());
    if count != 5 && !text.starts_with('@') {
        return Err(invalid(format!("the schedule has {count} field(s)")));
    }
    let unreadable =
        |error: CronError| invalid(format!("{text:?} isn't valid ({})", error.to_string().trim_end_matches('.')));
    let schedule = Schedule(text.parse().map_err(unreadable)?);
    schedule.around(Timestamp::constant(2_000_000_000, 0)).ok_or(invalid("the schedule matches no date".into()))?;
    Ok(schedule)
}

impl Schedule {
    /// Returns the previous and the next scheduled time.
    pub fn around(&self, now: Timestamp) -> Option<[Timestamp; 2]> {
        let now = DateTime::from_timestamp(now.as_second(), 0)?;
        let times = [self.0.find_previous_occurrence(&now, true), self.0.find_next_occurrence(&now, false)];
        let [last, next] = times.map(|time| Timestamp::from_second(time.ok()?.timestamp()).ok());
        Some([last?, next?])
    }

    /// Returns the time by which the backup that follows one taken at `last` must have finished. `started` is when
    /// that backup began, if it has.
    pub fn overdue_at(&self, last: Timestamp, started: Option<Timestamp>) -> Option<Timestamp> {
        let [_, next] = self.around(last)?;
        next.max(started.unwrap_or(next)).checked_add(GRACE_PERIOD).ok()
    }
}

/// Returns how many of the oldest backups may be deleted. `are_good` says whether each backup succeeded, oldest first.
/// A failed backup never counts towards `keep`.
pub fn surplus(are_good: &[bool], keep: usize) -> usize {
    let good = are_good.iter().enumerate().filter(|(_, is_good)| **is_good);
    good.rev().nth(keep.max(1) - 1).map_or(0, |(oldest_kept, _)| oldest_kept)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        render::backup::StoreSettings,
        testing::{seeded, yaml},
    };

    #[test]
    fn a_schedule_is_cron_in_utc() {
        let around =
            |text, now: &str| parse(text).unwrap().around(now.parse().unwrap()).unwrap().map(|time| time.to_string());
        assert_eq!(around(" 30 */6 * * *\n", "2027-01-01T06:30:00Z"), ["2027-01-01T06:30:00Z", "2027-01-01T12:30:00Z"]);
        assert_eq!(around("@daily", "2027-01-01T23:59:59Z"), ["2027-01-01T00:00:00Z", "2027-01-02T00:00:00Z"]);
        for text in ["", "* * * * * *", "61 * * * *", "0 0 30 2 *", "@sometimes", "hourly"] {
            assert!(parse(text).is_err_and(|problem| problem.message.starts_with("spec.backup.schedule: ")), "{text}");
        }
        assert!(parse("61 * * * *").is_err_and(|problem| problem.message.contains("\"61 * * * *\" isn't valid")));
    }

    #[test]
    fn a_backup_is_overdue_an_hour_after_the_first_scheduled_time_that_it_missed() {
        let overdue_at =
            |text, last: &str| parse(text).unwrap().overdue_at(last.parse().unwrap(), None).unwrap().to_string();
        assert_eq!(overdue_at("@daily", "2027-01-01T00:00:00Z"), "2027-01-02T01:00:00Z");
        assert_eq!(overdue_at("@daily", "2027-01-01T23:59:00Z"), "2027-01-02T01:00:00Z");
        assert_eq!(overdue_at("0 0 1 * *", "2027-01-01T00:00:09Z"), "2027-02-01T01:00:00Z");
        let [last, woken, overdue] =
            ["01T00", "09T12", "09T13"].map(|time| format!("2027-01-{time}:00:00Z").parse().ok());
        assert_eq!(parse("@daily").unwrap().overdue_at(last.unwrap(), woken), overdue);
    }

    #[test]
    fn backups_are_daily_unless_etcd_is_ephemeral_or_the_spec_opts_out() {
        let store = StoreSettings { namespace: "n".into(), name: "s".into(), keep_deleted: SignedDuration::ZERO };
        let settings = Settings { backup_store: Some(store), ..Default::default() };
        let without_store = |spec| Policy::new(spec, false, &Settings::default(), &ObjectMeta::default()).unwrap();
        assert!(without_store(None).schedule.is_none() && !without_store(None).before_upgrade);
        assert!(without_store(Some(&BackupPolicy::default())).schedule.is_some());
        for (spec, is_ephemeral, is_scheduled, before_upgrade) in [
            ("{}", false, true, true),
            ("{keep: 3}", true, false, false),
            ("{enabled: true}", true, true, true),
            ("{schedule: '@daily'}", true, true, true),
            ("{enabled: false, schedule: '@daily'}", false, false, false),
            ("{enabled: false, beforeUpgrade: true}", false, false, true),
            ("{beforeUpgrade: false}", false, true, false),
        ] {
            let policy = Policy::new(Some(&yaml(spec)), is_ephemeral, &settings, &yaml("{name: a}")).unwrap();
            assert_eq!((policy.schedule.is_some(), policy.before_upgrade), (is_scheduled, before_upgrade), "{spec}");
        }
        let around = |name: u32| {
            let policy = Policy::new(None, false, &settings, &yaml(&format!("{{name: n{name}}}"))).unwrap();
            policy.schedule.unwrap().around("2027-01-01T00:00:00Z".parse().unwrap()).unwrap()
        };
        assert!((0..200).map(around).all(|[last, next]| next.duration_since(last) == SignedDuration::from_hours(24)));
        let hours = std::collections::BTreeSet::from_iter((0..200).map(|name| around(name)[1].as_second() / 3600 % 24));
        assert_eq!(hours.len(), 24);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn retention_keeps_exactly_as_many_good_ones_as_it_can(are_good in prop::collection::vec(any::<bool>(), 0..12), keep in 0..5usize) {
            let good = |all: &[bool]| all.iter().filter(|is_good| **is_good).count();
            prop_assert_eq!(good(&are_good[surplus(&are_good, keep)..]), good(&are_good).min(keep.max(1)));
        }
    }
}
