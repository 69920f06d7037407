//! What is shown of a run of periods.

use std::collections::BTreeMap;

use covey_report::Status;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{FailureCounts, Period, Resolution, Tally, Utilization};

const FAILING_SHOWN: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stats {
    /// The start of the first period, which holds the time that was asked for.
    pub since: String,
    pub step_seconds: u64,
    pub total: Figures,
    /// The periods, each named by its start. A job counts in the period in which it ended.
    pub periods: Vec<Named>,
    pub zones: Vec<Named>,
    pub users: Vec<Named>,
    pub kinds: Vec<Named>,
    pub failing_hosts: Vec<FailingHost>,
    pub relays: Vec<Headroom>,
    /// The borders, each named by the zone below it.
    pub borders: Vec<Headroom>,
    /// As it is now, of the online hosts that the caller can see and that some workload could use. Absent if there are none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<crate::Capacity>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    pub jobs: u64,
    pub jobs_ok: u64,
    pub results: u64,
    pub statuses: BTreeMap<Status, u64>,
    /// The share that were `ok`, of the results that were not `cancelled` or `skipped`.
    pub success_rate: Option<f64>,
    /// The median time from a host's grant to its result, within 5%.
    pub p50_seconds: Option<f64>,
    pub p90_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
    /// What transfers delivered, to all their hosts together.
    pub size_bytes: u64,
    pub received_bytes: u64,
    /// What hosts did not need to receive, by deltas and compression.
    pub saved_by_deltas_bytes: u64,
    /// What hosts received from each other, and not from the source.
    pub saved_by_swarm_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FailingHost {
    pub host: String,
    pub failures: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Headroom {
    pub name: String,
    /// The share of the tightest limit that was left at the busiest time. A border with no `rate` has none.
    pub headroom: Option<f64>,
    /// The tightest limit: `processor`, `open files` or `rate`.
    pub limit: Option<String>,
    pub peak_links: u64,
    pub peak_bytes_per_second: u64,
    pub bytes: u64,
    /// For each period: the share of the limit that was used or, with no limit, the bytes a second.
    pub load: Vec<Option<f64>>,
    /// The trend of `load`, once two periods have a value.
    pub trend: Option<Trend>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trend {
    Falling,
    Steady,
    Rising,
}

impl std::fmt::Display for Trend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Stats {
    /// The periods follow each other from `start`, which is in seconds since 1970.
    pub fn of(start: u64, step: Resolution, periods: &[Period]) -> Self {
        let time = |at: u64| {
            let time = jiff::Timestamp::from_second((start + at * step.seconds) as i64);
            time.unwrap_or_default().to_string()
        };
        let named =
            |(name, tally): (&String, &Tally)| Named { name: name.clone(), figures: tally.into() };
        let mut all = Period::default();
        for it in periods.iter() {
            all.merge(it);
        }
        let headrooms = |of: fn(&Period) -> &BTreeMap<String, Utilization>| {
            let each = |(name, peak): (&String, _)| {
                Headroom::of(name, peak, periods.iter().map(|it| of(it).get(name)))
            };
            of(&all).iter().map(each).collect()
        };
        let failing = all.most_failing(FAILING_SHOWN).into_iter();
        Self {
            since: time(0),
            step_seconds: step.seconds,
            total: (&all.total()).into(),
            periods: (0..).zip(periods).map(|(at, it)| named((&time(at), &it.total()))).collect(),
            zones: all.zones.iter().map(named).collect(),
            users: all.users.iter().map(named).collect(),
            kinds: all.kinds.iter().map(named).collect(),
            failing_hosts: failing.map(|(host, failures)| FailingHost { host, failures }).collect(),
            relays: headrooms(|it| &it.relays),
            borders: headrooms(|it| &it.borders),
            capacity: None,
        }
    }
}

impl From<&Tally> for Figures {
    fn from(tally: &Tally) -> Self {
        let FailureCounts { failed, counted } = tally.failures();
        let latencies = &tally.latencies;
        Self {
            jobs: tally.jobs,
            jobs_ok: tally.jobs_ok,
            results: tally.statuses.values().sum(),
            statuses: tally.statuses.clone(),
            success_rate: (counted > 0).then(|| (counted - failed) as f64 / counted as f64),
            p50_seconds: latencies.percentile(0.5),
            p90_seconds: latencies.percentile(0.9),
            p99_seconds: latencies.percentile(0.99),
            size_bytes: tally.size_bytes,
            received_bytes: tally.received_bytes,
            saved_by_deltas_bytes: tally.size_bytes.saturating_sub(tally.received_bytes),
            saved_by_swarm_bytes: tally.peer_bytes,
        }
    }
}

impl Headroom {
    fn of<'a>(
        name: &str,
        peak: &Utilization,
        periods: impl Iterator<Item = Option<&'a Utilization>>,
    ) -> Self {
        let load = Vec::from_iter(periods.map(|period| match peak.used {
            Some(_) => period?.used.as_ref().map(|it| it.0),
            None => Some(period?.bytes_per_second as f64),
        }));
        Self {
            name: name.into(),
            headroom: peak.used.as_ref().map(|it| (1.0 - it.0).max(0.0)),
            limit: peak.used.as_ref().map(|it| it.1.clone()),
            peak_links: peak.links,
            peak_bytes_per_second: peak.bytes_per_second,
            bytes: peak.bytes,
            trend: trend_of(&Vec::from_iter(load.iter().flatten().copied())),
            load,
        }
    }
}

/// Compares the later half with the earlier. A change under a fifth, or under 2% of a limit, is noise.
fn trend_of(load: &[f64]) -> Option<Trend> {
    let half = Some(load.len() / 2).filter(|&it| it > 0)?;
    let [earlier, later] =
        [&load[..half], &load[load.len() - half..]].map(|it| it.iter().sum::<f64>() / half as f64);
    Some(match later - earlier {
        change if change.abs() <= (earlier / 5.0).max(0.02) => Trend::Steady,
        ..0.0 => Trend::Falling,
        _ => Trend::Rising,
    })
}

#[cfg(test)]
mod tests {
    use covey_report::{HostResult, Outcome};
    use covey_spec::JobKind;

    use super::*;
    use crate::JobTally;

    #[test]
    fn periods_add_up_by_zone_user_and_kind() {
        let sent = Outcome {
            size_bytes: Some(100),
            received_bytes: Some(40),
            peer_bytes: Some(30),
            ..Outcome::ok()
        };
        let periods = [("ada", 0.1), ("bob", 0.6)].map(|(user, used)| {
            let mut job = JobTally::default();
            for (zone, host, outcome) in [
                ("a", "h1", sent.clone()),
                ("b", "h2", Outcome::not_ok(Status::Lost, "")),
                ("b", "h3", Outcome::not_ok(Status::Skipped, "")),
            ] {
                job.add(zone, &HostResult { host: host.into(), outcome, seconds: 0.5 });
            }
            let period = Utilization {
                used: Some((used, "rate".into())),
                bytes: 7,
                ..Utilization::default()
            };
            Period {
                borders: [("b".into(), period)].into(),
                ..job.finish(user, JobKind::Push, false)
            }
        });
        let Stats { total, periods, zones, users, failing_hosts, borders, .. } =
            Stats::of(0, Resolution::ALL[0], &periods);
        assert_eq!((total.jobs, total.results, total.success_rate), (2, 6, Some(0.5)));
        assert_eq!((total.saved_by_deltas_bytes, total.saved_by_swarm_bytes), (120, 60));
        assert_eq!(Vec::from_iter(zones.iter().map(|it| it.figures.jobs_ok)), [2, 0]);
        assert_eq!((users.len(), periods[1].name.as_str()), (2, "1970-01-01T00:05:00Z"));
        assert_eq!((failing_hosts.len(), failing_hosts[0].failures), (1, 2));
        assert_eq!(
            (borders[0].headroom, borders[0].trend, borders[0].bytes),
            (Some(0.4), Some(Trend::Rising), 14)
        );
    }
}
