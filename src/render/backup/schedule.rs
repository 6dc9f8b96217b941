//! Decides when the operator takes a backup automatically, and which of those backups it deletes.

use chrono::DateTime;
use croner::{Cron, errors::CronError};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::api::problem::Problem;

/// Says why the operator created a Backup. Retention deletes only Backups that have this label.
pub const CAUSE_LABEL: &str = "matryoshka.onmetal.de/cause";
pub const SCHEDULE: &str = "schedule";
pub const UPGRADE: &str = "upgrade";
pub const RESTORE: &str = "restore";

/// The time that a scheduled backup has to finish. A large one takes minutes.
const GRACE_PERIOD: SignedDuration = SignedDuration::from_hours(1);

pub struct Schedule(Cron);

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
    use crate::testing::seeded;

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

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn retention_keeps_exactly_as_many_good_ones_as_it_can(are_good in prop::collection::vec(any::<bool>(), 0..12), keep in 0..5usize) {
            let good = |all: &[bool]| all.iter().filter(|is_good| **is_good).count();
            prop_assert_eq!(good(&are_good[surplus(&are_good, keep)..]), good(&are_good).min(keep.max(1)));
        }
    }
}
