//! How many bytes a transfer's hosts have, and how fast they gain more.

use std::collections::{BTreeMap, VecDeque};

use covey_report::TransferProgress;
use covey_types::{HostId, MonoTime};

/// The rate is the mean over about this long.
const RATE_OVER_MS: u64 = 3000;

#[derive(Default)]
pub(super) struct Progress {
    running: BTreeMap<HostId, HostProgress>,
    /// The hosts that have ended `ok`, and what their payloads come to.
    complete_hosts: u64,
    complete_bytes: u64,
    /// All that hosts have gained since their first reports to this leader.
    gained_bytes: u64,
    samples: VecDeque<(MonoTime, u64)>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct HostProgress {
    pub(super) done_bytes: u64,
    /// Zero while it is not known.
    pub(super) total_bytes: u64,
}

impl Progress {
    /// Returns whether the host has more than it had.
    pub(super) fn handle_report(&mut self, host: HostId, report: HostProgress) -> bool {
        let before = self.running.insert(host, report).map(|it| it.done_bytes);
        let gained = report.done_bytes.saturating_sub(before.unwrap_or(report.done_bytes));
        self.gained_bytes = self.gained_bytes.saturating_add(gained);
        report.done_bytes > before.unwrap_or(0)
    }

    /// `size_bytes` is that of the payload, if it is known and the same for all hosts.
    pub(super) fn handle_complete(&mut self, host: HostId, size_bytes: Option<u64>) {
        let last = self.running.get(&host).copied().unwrap_or_default();
        let size_bytes = size_bytes.unwrap_or(last.total_bytes.max(last.done_bytes));
        self.handle_report(host, HostProgress { done_bytes: size_bytes, total_bytes: size_bytes });
        self.remove(host);
        self.complete_hosts += 1;
        self.complete_bytes = self.complete_bytes.saturating_add(size_bytes);
    }

    pub(super) fn remove(&mut self, host: HostId) {
        self.running.remove(&host);
    }

    /// Call it about twice a second.
    pub(super) fn sample(&mut self, now: MonoTime) {
        self.samples.push_back((now, self.gained_bytes));
        while self.samples.pop_front_if(|(at, _)| now.ms_since(*at) > RATE_OVER_MS).is_some() {}
    }

    /// Of the `open_hosts`, each whose size is not known is taken to have the mean of the others'.
    pub(super) fn summary(&self, open_hosts: u32) -> TransferProgress {
        let sum = |bytes: fn(&HostProgress) -> u64| {
            self.running.values().map(bytes).fold(self.complete_bytes, u64::saturating_add)
        };
        let done_bytes = sum(|it| it.done_bytes);
        let sized_hosts = self.running.values().filter(|it| it.total_bytes > 0).count() as u64;
        let total_bytes = (sized_hosts > 0).then(|| {
            let all_hosts = u128::from(self.complete_hosts + u64::from(open_hosts));
            let total = u128::from(sum(|it| it.total_bytes)) * all_hosts
                / u128::from(self.complete_hosts + sized_hosts);
            u64::try_from(total).unwrap_or(u64::MAX).max(done_bytes)
        });
        let bytes_per_second = match (self.samples.front(), self.samples.back()) {
            (Some(&(first_at, first)), Some(&(last_at, last))) => {
                (last - first).saturating_mul(1000) / last_at.ms_since(first_at).max(1)
            }
            _ => 0,
        };
        TransferProgress::new(done_bytes, total_bytes, bytes_per_second)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_counts_the_hosts_that_have_yet_to_start() {
        let mut progress = Progress::default();
        progress.handle_complete(HostId(1), Some(1000));
        for (ms, done_bytes) in [(0, 300), (1000, 400), (2000, 500)] {
            progress.handle_report(HostId(2), HostProgress { done_bytes, total_bytes: 1000 });
            progress.sample(MonoTime::ZERO.plus_ms(ms));
        }
        let summary = progress.summary(2);
        assert_eq!((summary.done_bytes, summary.total_bytes), (1500, Some(3000)));
        assert_eq!((summary.bytes_per_second, summary.seconds_left), (100, Some(15)));
    }
}
