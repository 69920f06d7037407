//! What happened in one stretch of time. Periods add up, so a report reads a few of them and no result.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use covey_report::{HostResult, Status};
use covey_spec::JobKind;
use serde::{Deserialize, Serialize};

use crate::Latencies;

const DAY: u64 = 86_400;
/// Past this many failing hosts in a period, those with the fewest failures are forgotten.
const MAX_FAILING: usize = 500;

/// The length of periods, and how long those are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resolution {
    pub seconds: u64,
    pub kept_seconds: u64,
}

impl Resolution {
    pub const ALL: [Self; 3] = [
        Self { seconds: 300, kept_seconds: DAY / 2 },
        Self { seconds: 3600, kept_seconds: 4 * DAY },
        Self { seconds: DAY, kept_seconds: 1830 * DAY },
    ];

    /// The finest resolution whose periods are kept for this long.
    pub fn reaching(seconds: u64) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.kept_seconds >= seconds)
    }

    /// The start of the period that holds `time`. Both are in seconds since 1970.
    pub fn start_of(self, time: u64) -> u64 {
        time - time % self.seconds
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub jobs: u64,
    pub jobs_ok: u64,
    pub statuses: BTreeMap<Status, u64>,
    /// The times of the hosts that ran the job to its end or its limit.
    pub latencies: Latencies,
    /// This and the other counts of bytes cover only the transfers that were `ok`.
    pub size_bytes: u64,
    pub received_bytes: u64,
    pub peer_bytes: u64,
}

impl Tally {
    pub fn add_result(&mut self, HostResult { outcome, seconds, .. }: &HostResult) {
        *self.statuses.entry(outcome.status).or_default() += 1;
        if matches!(outcome.status, Status::Ok | Status::Failed | Status::Timeout) {
            self.latencies.add(*seconds);
        }
        if let Some(size_bytes) = outcome.size_bytes {
            let received_bytes = outcome.received_bytes.unwrap_or(0);
            let peer_bytes = outcome.peer_bytes.unwrap_or(0).min(received_bytes);
            self.add_bytes(size_bytes, received_bytes, peer_bytes);
        }
    }

    pub fn add_job(&mut self, is_ok: bool) {
        self.jobs += 1;
        self.jobs_ok += u64::from(is_ok);
    }

    pub fn failures(&self) -> FailureCounts {
        let failures = self.statuses.iter().filter(|&(&status, _)| is_failure(status));
        let failed = failures.map(|(_, count)| count).sum();
        FailureCounts { failed, counted: failed + self.statuses.get(&Status::Ok).unwrap_or(&0) }
    }

    pub fn merge(&mut self, other: &Self) {
        self.jobs += other.jobs;
        self.jobs_ok += other.jobs_ok;
        for (&status, count) in &other.statuses {
            *self.statuses.entry(status).or_default() += count;
        }
        self.latencies.merge(&other.latencies);
        self.add_bytes(other.size_bytes, other.received_bytes, other.peer_bytes);
    }

    /// The sums saturate, because a host may claim any number.
    fn add_bytes(&mut self, size_bytes: u64, received_bytes: u64, peer_bytes: u64) {
        self.size_bytes = self.size_bytes.saturating_add(size_bytes);
        self.received_bytes = self.received_bytes.saturating_add(received_bytes);
        self.peer_bytes = self.peer_bytes.saturating_add(peer_bytes);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FailureCounts {
    pub failed: u64,
    /// The results that were failures or `ok`. Those that were cancelled or skipped do not count.
    pub counted: u64,
}

impl FailureCounts {
    /// How much running counts have grown since `earlier`.
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self { failed: self.failed - earlier.failed, counted: self.counted - earlier.counted }
    }

    /// The share that were failures.
    pub(crate) fn share(self) -> f64 {
        self.failed as f64 / self.counted.max(1) as f64
    }
}

impl std::iter::Sum for FailureCounts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |sum, more| Self {
            failed: sum.failed + more.failed,
            counted: sum.counted + more.counted,
        })
    }
}

/// What a person has stopped, or a rollout held back, says nothing of the host.
fn is_failure(status: Status) -> bool {
    !matches!(status, Status::Ok | Status::Cancelled | Status::Skipped)
}

/// The most that a relay or a border has had to bear.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Utilization {
    /// The share that was used of the tightest limit, and that limit's name. A border may have no limit.
    pub used: Option<(f64, String)>,
    pub links: u64,
    pub bytes_per_second: u64,
    /// All the bytes that were carried. Unlike the other fields, this is a sum and not a peak.
    pub bytes: u64,
}

impl Utilization {
    pub fn merge(&mut self, other: &Self) {
        let share = |it: &Self| it.used.as_ref().map(|used| used.0);
        if share(other) > share(self) {
            self.used.clone_from(&other.used);
        }
        self.links = self.links.max(other.links);
        self.bytes_per_second = self.bytes_per_second.max(other.bytes_per_second);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Period {
    pub zones: BTreeMap<String, Tally>,
    pub users: BTreeMap<String, Tally>,
    pub kinds: BTreeMap<String, Tally>,
    pub failing: BTreeMap<String, u64>,
    pub relays: BTreeMap<String, Utilization>,
    /// Each border, by the name of the zone below it.
    pub borders: BTreeMap<String, Utilization>,
}

impl Period {
    pub fn merge(&mut self, other: &Self) {
        merge_each(&mut self.zones, &other.zones, Tally::merge);
        merge_each(&mut self.users, &other.users, Tally::merge);
        merge_each(&mut self.kinds, &other.kinds, Tally::merge);
        merge_each(&mut self.failing, &other.failing, |sum, more| *sum += more);
        merge_each(&mut self.relays, &other.relays, Utilization::merge);
        merge_each(&mut self.borders, &other.borders, Utilization::merge);
    }

    /// Merges `fresh` into a stored period. A fifth of the failing hosts that are kept are the latest, so that
    /// a host which starts to fail can climb the list.
    pub fn absorb(&mut self, fresh: &Self) {
        self.merge(fresh);
        if self.failing.len() > MAX_FAILING {
            let mut hosts = self.most_failing(usize::MAX);
            hosts[MAX_FAILING * 4 / 5..].sort_by_key(|(host, _)| !fresh.failing.contains_key(host));
            self.failing = hosts.into_iter().take(MAX_FAILING).collect();
        }
    }

    pub(crate) fn most_failing(&self, count: usize) -> Vec<(String, u64)> {
        let mut hosts = Vec::from_iter(&self.failing);
        hosts.sort_by_key(|&(_, &failures)| Reverse(failures));
        hosts.into_iter().take(count).map(|(host, &failures)| (host.clone(), failures)).collect()
    }

    pub(crate) fn total(&self) -> Tally {
        let mut total = Tally::default();
        for it in self.kinds.values() {
            total.merge(it);
        }
        total
    }
}

fn merge_each<T: Clone>(
    sums: &mut BTreeMap<String, T>,
    more: &BTreeMap<String, T>,
    merge: fn(&mut T, &T),
) {
    for (name, value) in more {
        match sums.get_mut(name) {
            Some(sum) => merge(sum, value),
            None => _ = sums.insert(name.clone(), value.clone()),
        }
    }
}

/// Makes a period of one job.
#[derive(Default)]
pub struct JobTally(Period);

impl JobTally {
    pub fn add(&mut self, zone: &str, result: &HostResult) {
        match self.0.zones.get_mut(zone) {
            Some(tally) => tally.add_result(result),
            None => self.0.zones.entry(zone.into()).or_default().add_result(result),
        }
        if is_failure(result.outcome.status) {
            self.0.failing.insert(result.host.clone(), 1);
        }
    }

    /// Gives the job's period. The job counts once in each zone that it had a host in.
    pub fn finish(mut self, user: &str, kind: JobKind, is_ok: bool) -> Period {
        let mut all = Tally::default();
        for zone in self.0.zones.values_mut() {
            all.merge(zone);
            zone.add_job(zone.statuses.keys().all(|&it| it == Status::Ok));
        }
        all.add_job(is_ok);
        Period {
            users: [(user.into(), all.clone())].into(),
            kinds: [(kind.to_string(), all)].into(),
            ..self.0
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_starts_to_fail_after_a_mass_failure_comes_to_the_top() {
        let failing = |hosts: BTreeMap<String, u64>| Period { failing: hosts, ..Period::default() };
        let mut period = Period::default();
        period.absorb(&failing((0..2000).map(|it| (format!("a{it}"), 3)).collect()));
        for _ in 0..9 {
            period.absorb(&failing([("z".into(), 1)].into()));
        }
        assert_eq!(
            (period.most_failing(1), period.failing.len()),
            (vec![("z".into(), 9)], MAX_FAILING)
        );
    }
}
