//! When a schedule is due.

use covey_types::UnixMs;
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Past this many, missed times are no longer counted one by one.
const MAX_COUNTED: u32 = 1000;

pub struct CronSchedule {
    cron: Cron,
    zone: TimeZone,
}

/// What has come of the times up to now.
#[derive(Debug, PartialEq, Eq)]
pub struct Due {
    /// The latest, unless it is too long ago.
    pub run: Option<UnixMs>,
    /// How many others there were, up to 1,000.
    pub missed: u32,
    pub next: Option<UnixMs>,
}

impl CronSchedule {
    pub fn new(cron: &str, zone: TimeZone) -> Result<Self, String> {
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let parsed = if cron.len() > 256 {
            Err("it is too long".into())
        } else {
            parser.parse(cron).map_err(|error| error.to_string())
        };
        let hint = "write minute, hour, day, month and weekday, like '30 2 * * mon-fri'";
        let cron = parsed.map_err(|error| {
            format!("bad cron {cron:?}: {}; {hint}", error.trim_end_matches('.'))
        })?;
        Ok(Self { cron, zone })
    }

    pub fn after(&self, time: UnixMs) -> Option<UnixMs> {
        let from =
            Timestamp::from_second((time / 1000) as i64).ok()?.to_zoned_datetime(self.zone.clone());
        let next = self.cron.find_next_occurrence(&from, false).ok()?;
        next.timestamp().as_millisecond().try_into().ok()
    }

    /// The time to wait for, where `planned` was chosen by an earlier reading of the clock. A clock that is
    /// a little behind brings no time round again. One that is over three hours behind has been corrected,
    /// and the schedule must not rest until it has caught up.
    pub fn replan(&self, planned: UnixMs, now: UnixMs) -> Option<UnixMs> {
        const CORRECTION_MS: u64 = 3 * 3_600_000;
        match self.after(now + CORRECTION_MS) {
            Some(latest) if planned > latest => self.after(now),
            _ => Some(planned),
        }
    }

    /// `first` is the earliest time that has not been seen to, and is not after `now`.
    pub fn due(&self, first: UnixMs, now: UnixMs, grace_ms: u64) -> Due {
        let times = std::iter::successors(Some(first), |&time| self.after(time));
        let count =
            times.take_while(|&time| time <= now).take(MAX_COUNTED as usize + 1).count() as u32;
        let here = Timestamp::from_second((now / 1000) as i64)
            .map(|it| it.to_zoned_datetime(self.zone.clone()));
        let latest = here.ok().and_then(|it| self.cron.find_previous_occurrence(&it, true).ok());
        let latest = latest.map_or(first, |it| first.max(it.timestamp().as_millisecond() as u64));
        let run = (now.saturating_sub(latest) <= grace_ms).then_some(latest);
        Due {
            run,
            missed: (count - u32::from(run.is_some())).min(MAX_COUNTED),
            next: self.after(now),
        }
    }

    pub fn utc_offset_seconds(&self, time: UnixMs) -> i32 {
        Timestamp::from_millisecond(time as i64).map_or(0, |it| self.zone.to_offset(it).seconds())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(time: &str) -> UnixMs {
        time.parse::<Timestamp>().unwrap().as_millisecond() as u64
    }

    fn in_berlin(cron: &str) -> CronSchedule {
        CronSchedule::new(cron, TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()).unwrap()
    }

    #[test]
    fn only_a_clock_that_goes_far_back_brings_times_round_again() {
        let (hourly, planned) = (in_berlin("0 * * * *"), ms("2026-06-05T12:00Z"));
        assert_eq!(hourly.replan(planned, ms("2026-06-05T09:30Z")), Some(planned));
        assert_eq!(hourly.replan(planned, ms("2026-06-01T09:30Z")), Some(ms("2026-06-01T10:00Z")));
        let new_year = ms("2026-12-31T23:00Z");
        assert_eq!(in_berlin("@yearly").replan(new_year, ms("2026-06-01T09:30Z")), Some(new_year));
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
            let table = in_berlin(cron);
            let first = table.after(ms(from)).unwrap();
            assert_eq!(
                [first, table.after(first).unwrap()],
                expected.map(ms),
                "{cron} from {from}"
            );
            let run = table.due(first, first + 999, 1000);
            assert_eq!(run, Due { run: Some(first), missed: 0, next: Some(ms(expected[1])) });
        }
    }

    #[test]
    fn of_the_times_that_have_passed_only_the_latest_runs_and_only_within_its_grace() {
        let (table, first) = (in_berlin("0 * * * *"), ms("2026-01-01T00:00Z"));
        let (last, next) = (ms("2026-01-01T03:00Z"), Some(ms("2026-01-01T04:00Z")));
        assert_eq!(
            table.due(first, last + 60_000, 60_000),
            Due { run: Some(last), missed: 3, next }
        );
        assert_eq!(table.due(first, last + 60_001, 60_000), Due { run: None, missed: 4, next });
        assert_eq!(in_berlin("* * * * * *").due(0, first, 1000).missed, MAX_COUNTED);
        assert_eq!(in_berlin("0 0 30 2 *").after(first), None);
        for bad in ["", "* * * *", "61 * * * *", "@reboot", "*/0 * * * *"] {
            assert!(CronSchedule::new(bad, TimeZone::UTC).is_err(), "{bad}");
        }
    }
}
