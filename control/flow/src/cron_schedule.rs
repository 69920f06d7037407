//! When a schedule is due.

use covey_types::Timestamp;
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;

/// No more than this many missed times are counted.
const MAX_COUNTED: u32 = 1000;
const MAX_CRON_BYTES: usize = 256;
/// A clock that goes back by more than this has been corrected, and not merely adjusted.
const CORRECTION_MS: u64 = 3 * 3_600_000;

pub struct CronSchedule {
    cron: Cron,
    zone: TimeZone,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "bad cron {cron:?}: {cause}; write minute, hour, day, month and weekday, like '30 2 * * mon-fri'"
)]
pub struct InvalidCron {
    cron: String,
    cause: String,
}

/// What to do about a schedule's times up to now.
#[derive(Debug, PartialEq, Eq)]
pub struct Due {
    /// The latest time, which is to be run, unless it is too long ago.
    pub run: Option<Timestamp>,
    /// How many other times there were, up to 1,000.
    pub missed: u32,
    pub next: Option<Timestamp>,
}

impl CronSchedule {
    pub fn new(cron: &str, zone: TimeZone) -> Result<Self, InvalidCron> {
        let invalid = |cause: &str| InvalidCron { cron: cron.into(), cause: cause.into() };
        if cron.len() > MAX_CRON_BYTES {
            return Err(invalid("it is too long"));
        }
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        match parser.parse(cron) {
            Ok(cron) => Ok(Self { cron, zone }),
            Err(error) => Err(invalid(error.to_string().trim_end_matches('.'))),
        }
    }

    /// The schedule's first time after `time`.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        to_timestamp(&self.cron.find_next_occurrence(&self.in_zone(time)?, false).ok()?)
    }

    /// The time to wait for, where `next` was chosen by an earlier reading of the clock. A clock that is
    /// a little behind brings no time round again. One that is over three hours behind has been corrected,
    /// and the schedule must not rest until it has caught up.
    pub fn corrected_next(&self, next: Timestamp, now: Timestamp) -> Option<Timestamp> {
        match self.after(now.plus_ms(CORRECTION_MS)) {
            Some(latest) if next > latest => self.after(now),
            _ => Some(next),
        }
    }

    /// `first` is the earliest time that has not been handled, and is not after `now`.
    pub fn due(&self, first: Timestamp, now: Timestamp, grace_ms: u64) -> Due {
        let times = std::iter::successors(Some(first), |&time| self.after(time));
        let count =
            times.take_while(|&time| time <= now).take(MAX_COUNTED as usize + 1).count() as u32;
        let latest = self.at_or_before(now).map_or(first, |time| time.max(first));
        let run = (now.ms_since(latest) <= grace_ms).then_some(latest);
        Due {
            run,
            missed: (count - u32::from(run.is_some())).min(MAX_COUNTED),
            next: self.after(now),
        }
    }

    pub fn utc_offset_seconds(&self, time: Timestamp) -> i32 {
        self.in_zone(time).map_or(0, |local| local.offset().seconds())
    }

    fn at_or_before(&self, time: Timestamp) -> Option<Timestamp> {
        to_timestamp(&self.cron.find_previous_occurrence(&self.in_zone(time)?, true).ok()?)
    }

    /// The time in the schedule's zone, rounded down to the second.
    fn in_zone(&self, time: Timestamp) -> Option<ZonedDateTime> {
        let time = jiff::Timestamp::from_second((time.as_ms() / 1000) as i64).ok()?;
        Some(time.to_zoned_datetime(self.zone.clone()))
    }
}

fn to_timestamp(time: &ZonedDateTime) -> Option<Timestamp> {
    time.timestamp().as_millisecond().try_into().ok().map(Timestamp::from_ms)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        Timestamp::from_ms(time.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64)
    }

    fn in_berlin(cron: &str) -> CronSchedule {
        CronSchedule::new(cron, TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()).unwrap()
    }

    #[test]
    fn only_a_clock_that_goes_far_back_brings_times_round_again() {
        let hourly = in_berlin("0 * * * *");
        let next = at("2026-06-05T12:00Z");
        assert_eq!(hourly.corrected_next(next, at("2026-06-05T09:30Z")), Some(next));
        assert_eq!(
            hourly.corrected_next(next, at("2026-06-01T09:30Z")),
            Some(at("2026-06-01T10:00Z"))
        );
        let new_year = at("2026-12-31T23:00Z");
        assert_eq!(
            in_berlin("@yearly").corrected_next(new_year, at("2026-06-01T09:30Z")),
            Some(new_year)
        );
    }

    #[test]
    fn a_fixed_time_comes_once_on_the_days_that_clocks_change_and_an_interval_keeps_its_pace() {
        for (cron, from, expected) in [
            ("30 2 * * *", "2026-03-28T12:00Z", ["2026-03-29T03:00+02", "2026-03-30T02:30+02"]),
            ("30 2 * * *", "2026-10-24T12:00Z", ["2026-10-25T02:30+02", "2026-10-26T02:30+01"]),
            ("30 2,14 * * *", "2026-10-24T23:00Z", ["2026-10-25T02:30+02", "2026-10-25T14:30+01"]),
            ("30 * * * *", "2026-10-25T00:00Z", ["2026-10-25T02:30+02", "2026-10-25T02:30+01"]),
            ("30 * * * *", "2026-03-29T00:00Z", ["2026-03-29T01:30+01", "2026-03-29T03:30+02"]),
        ] {
            let schedule = in_berlin(cron);
            let first = schedule.after(at(from)).unwrap();
            assert_eq!(
                [first, schedule.after(first).unwrap()],
                expected.map(at),
                "{cron} from {from}"
            );
            let run = schedule.due(first, first.plus_ms(999), 1000);
            assert_eq!(run, Due { run: Some(first), missed: 0, next: Some(at(expected[1])) });
        }
    }

    #[test]
    fn of_the_times_that_have_passed_only_the_latest_runs_and_only_within_its_grace() {
        let schedule = in_berlin("0 * * * *");
        let first = at("2026-01-01T00:00Z");
        let last = at("2026-01-01T03:00Z");
        let next = Some(at("2026-01-01T04:00Z"));
        assert_eq!(
            schedule.due(first, last.plus_ms(60_000), 60_000),
            Due { run: Some(last), missed: 3, next }
        );
        assert_eq!(
            schedule.due(first, last.plus_ms(60_001), 60_000),
            Due { run: None, missed: 4, next }
        );
        assert_eq!(
            in_berlin("* * * * * *").due(Timestamp::default(), first, 1000).missed,
            MAX_COUNTED
        );
        assert_eq!(in_berlin("0 0 30 2 *").after(first), None);
        for bad in ["", "* * * *", "61 * * * *", "@reboot", "*/0 * * * *"] {
            assert!(CronSchedule::new(bad, TimeZone::UTC).is_err(), "{bad}");
        }
    }
}
