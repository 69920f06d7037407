//! Spots the trouble that shows only over time: a rise in failures, and a burst of refusals.

use std::collections::{BTreeMap, VecDeque};

use covey_types::MonoTime;

use crate::FailureCounts;

/// A window with fewer failures than this is no sign of a rise.
const MIN_FAILURES: u64 = 10;
/// A smaller share of failures is never high.
const MIN_HIGH_SHARE: f64 = 0.2;
/// The usual share of failures is that of this many windows before the last.
const BASELINE_WINDOWS: u64 = 12;
/// This many refusals in one window are a burst.
const BURST_REFUSALS: usize = 30;
const MAX_SOURCES: usize = 10_000;

/// Watches the running counts of results for a rise in the share that are failures.
#[derive(Default)]
pub struct FailureRate {
    samples: VecDeque<Sample>,
    is_high: bool,
}

struct Sample {
    time: MonoTime,
    totals: FailureCounts,
}

impl FailureRate {
    /// Gives the last window's counts, from when their share of failures has doubled until it is low again.
    pub fn evaluate(
        &mut self,
        now: MonoTime,
        window_ms: u64,
        totals: FailureCounts,
    ) -> Option<FailureCounts> {
        self.samples.push_back(Sample { time: now, totals });
        let history_ms = (BASELINE_WINDOWS + 1) * window_ms;
        let window_start = self.totals_before(now, window_ms);
        let recent = totals.since(window_start);
        let baseline = window_start.since(self.totals_before(now, history_ms));
        let has_risen = recent.failed >= MIN_FAILURES && recent.share() >= 2.0 * baseline.share();
        self.is_high = recent.share() >= MIN_HIGH_SHARE && (self.is_high || has_risen);
        while self.samples.get(1).is_some_and(|sample| now.ms_since(sample.time) >= history_ms) {
            self.samples.pop_front();
        }
        self.is_high.then_some(recent)
    }

    /// The running counts as they were at least `ago_ms` before `now`.
    fn totals_before(&self, now: MonoTime, ago_ms: u64) -> FailureCounts {
        let sample = self.samples.iter().rfind(|sample| now.ms_since(sample.time) >= ago_ms);
        sample.map(|sample| sample.totals).unwrap_or_default()
    }
}

/// The times of the latest refusals of each user or address.
#[derive(Default)]
pub struct RefusalBursts(BTreeMap<String, VecDeque<MonoTime>>);

impl RefusalBursts {
    /// Records a refusal. Gives the count of the source's recent refusals if they are now a burst.
    pub fn record(&mut self, now: MonoTime, window_ms: u64, source: &str) -> Option<usize> {
        if self.0.len() == MAX_SOURCES && !self.0.contains_key(source) {
            return None;
        }
        let times = self.0.entry(source.into()).or_default();
        times.push_back(now);
        while times.len() > BURST_REFUSALS || now.ms_since(times[0]) > window_ms {
            times.pop_front();
        }
        (times.len() == BURST_REFUSALS).then_some(BURST_REFUSALS)
    }

    /// Forgets the sources that have had no refusal in the last window.
    pub fn forget_quiet(&mut self, now: MonoTime, window_ms: u64) {
        self.0.retain(|_, times| times.back().is_some_and(|&last| now.ms_since(last) <= window_ms));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_rate_is_high_from_its_rise_until_it_is_low_again() {
        let mut rate = FailureRate::default();
        let mut totals = FailureCounts::default();
        let mut now = MonoTime::default();
        for (windows, failed, expected) in
            [(20, 15, false), (1, 25, false), (1, 60, true), (50, 60, true), (1, 19, false)]
        {
            let mut is_high = false;
            for _ in 0..windows {
                totals = [totals, FailureCounts { failed, counted: 100 }].into_iter().sum();
                now = now.plus_ms(10);
                is_high = rate.evaluate(now, 10, totals).is_some();
            }
            assert_eq!(is_high, expected, "{failed} in 100");
        }
    }

    #[test]
    fn only_many_refusals_of_one_source_in_one_window_are_a_burst() {
        let mut bursts = RefusalBursts::default();
        let mut is_burst = |ms, source| bursts.record(MonoTime::from_ms(ms), 100, source).is_some();
        assert!(!(0..100).any(|count| is_burst(count * 10, "slow")));
        assert_eq!((1000..1100).position(|ms| is_burst(ms, "quick")), Some(BURST_REFUSALS - 1));
        bursts.forget_quiet(MonoTime::from_ms(1100), 100);
        assert_eq!(Vec::from_iter(bursts.0.keys()), ["quick"]);
    }
}
