//! The flags that narrow a list of jobs or of audit records to some hosts and some time.

use covey_api::HistoryScope;
use covey_types::{Timestamp, parse_duration};
use jiff::ZonedDateTime;
use jiff::civil::{DateTime, Time};

#[derive(clap::Args)]
pub(crate) struct HistoryFlags {
    /// Only entries that concern a host of this set
    #[arg(short = 'w', value_name = "SET")]
    sets: Vec<String>,
    /// Only from this time on: 2h (ago), yesterday, 14:30, 2026-01-31 or '2026-01-31 14:30'
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, &ZonedDateTime::now()))]
    since: Option<Timestamp>,
    /// Only up to this time. A date means the start of that day
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, &ZonedDateTime::now()))]
    until: Option<Timestamp>,
}

impl HistoryFlags {
    pub(crate) fn scope(self) -> anyhow::Result<HistoryScope> {
        let Self { sets, since, until } = self;
        anyhow::ensure!(
            since.zip(until).is_none_or(|(since, until)| since <= until),
            "--since is later than --until"
        );
        // A set's operators apply from left to right, so one set's must not reach back into another.
        let has_operator = |set: &String| set.contains(['!', '&', '^']);
        anyhow::ensure!(
            !sets.iter().skip(1).any(has_operator),
            "only the first -w can have !, & or ^ here"
        );
        Ok(HistoryScope { hosts: (!sets.is_empty()).then(|| sets.join(",")), since, until })
    }
}

/// A time with no offset is in the zone of `now`, and a time of day is the last such.
fn parse_time(text: &str, now: &ZonedDateTime) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let read = || -> Result<jiff::Timestamp, jiff::Error> {
        let time = match text {
            "today" => now.start_of_day()?,
            "yesterday" => now.yesterday()?.start_of_day()?,
            _ if let Ok(time) = text.parse() => return Ok(time),
            _ if text.contains('-') => {
                text.parse::<DateTime>()?.to_zoned_datetime(now.time_zone().clone())?
            }
            _ if let Ok(ago) = parse_duration(text) => now.checked_sub(ago)?,
            _ => {
                let today = now.with().time(format!("{text:0>5}").parse::<Time>()?).build()?;
                if today > *now { today.yesterday()? } else { today }
            }
        };
        Ok(time.timestamp())
    };
    let time = read().map_err(
        |_| "write a time like 2h, yesterday, 14:30, 2026-01-31 or 2026-01-31T14:30:00Z",
    )?;
    Ok(Timestamp::from_ms(time.as_millisecond().max(0) as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_people_write_it() {
        let now: ZonedDateTime = "2026-01-31T10:00:00+01:00[+01:00]".parse().unwrap();
        for (text, expected) in [
            ("90m", "2026-01-31T07:30:00Z"),
            ("yesterday", "2026-01-29T23:00:00Z"),
            ("9:15", "2026-01-31T08:15:00Z"),
            ("14:30", "2026-01-30T13:30:00Z"),
            ("2026-01-05", "2026-01-04T23:00:00Z"),
            ("2026-01-05 14:30", "2026-01-05T13:30:00Z"),
            ("2026-01-05T14:30:00Z", "2026-01-05T14:30:00Z"),
        ] {
            let expected = expected.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64;
            assert_eq!(parse_time(text, &now).map(Timestamp::as_ms), Ok(expected), "{text}");
        }
        for text in ["", "monday", "2026-13-01", "25:00"] {
            assert!(parse_time(text, &now).is_err(), "{text}");
        }
    }
}
