//! The signs of trouble that show only over time.

use std::collections::{BTreeMap, VecDeque};

use covey_types::UnixMs;

const LEAST_FAILURES: u64 = 10;
const LEAST_SHARE: f64 = 0.2;
/// What is usual is taken from this many windows before the last.
const USUAL_WINDOWS: u64 = 12;
const BURST: usize = 30;
const MAX_SOURCES: usize = 10_000;

/// Watches the running counts of failures, and of those and successes together.
#[derive(Default)]
pub struct FailureRate {
    counts: VecDeque<(UnixMs, (u64, u64))>,
    is_high: bool,
}

impl FailureRate {
    /// Gives the last window's counts, from when their share has doubled until it is low again.
    pub fn judge(&mut self, now: UnixMs, window_ms: u64, counts: (u64, u64)) -> Option<(u64, u64)> {
        self.counts.push_back((now, counts));
        let at = |ago_ms: u64| {
            let earlier = self.counts.iter().rfind(|(time, _)| time + ago_ms <= now);
            earlier.map_or((0, 0), |it| it.1)
        };
        let (start, usual_start) = (at(window_ms), at((USUAL_WINDOWS + 1) * window_ms));
        let between = |from: (u64, u64), to: (u64, u64)| (to.0 - from.0, to.1 - from.1);
        let share = |(failed, judged): (u64, u64)| failed as f64 / judged.max(1) as f64;
        let (recent, usual) = (between(start, counts), between(usual_start, start));
        let has_risen = recent.0 >= LEAST_FAILURES && share(recent) >= 2.0 * share(usual);
        self.is_high = share(recent) >= LEAST_SHARE && (self.is_high || has_risen);
        while self.counts.get(1).is_some_and(|it| it.0 + (USUAL_WINDOWS + 1) * window_ms <= now) {
            self.counts.pop_front();
        }
        self.is_high.then_some(recent)
    }
}

/// The latest refusals of each user or address.
#[derive(Default)]
pub struct Bursts(BTreeMap<String, VecDeque<UnixMs>>);

impl Bursts {
    /// Gives their count, if with this one they are a burst.
    pub fn note(&mut self, now: UnixMs, window_ms: u64, source: &str) -> Option<usize> {
        if self.0.len() == MAX_SOURCES && !self.0.contains_key(source) {
            return None;
        }
        let times = self.0.entry(source.into()).or_default();
        times.push_back(now);
        while times.len() > BURST || times[0] + window_ms < now {
            times.pop_front();
        }
        Some(times.len()).filter(|&it| it == BURST)
    }

    pub fn forget_quiet(&mut self, now: UnixMs, window_ms: u64) {
        self.0.retain(|_, times| times.back().is_some_and(|last| last + window_ms >= now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_rate_is_high_from_its_rise_until_it_is_low_again() {
        let (mut rate, mut counts, mut now) = (FailureRate::default(), (0, 0), 0);
        let mut after = |windows: u32, failed: u64| {
            (0..windows).fold(false, |_, _| {
                (counts, now) = ((counts.0 + failed, counts.1 + 100), now + 10);
                rate.judge(now, 10, counts).is_some()
            })
        };
        let steps = [(20, 15), (1, 25), (1, 60), (50, 60), (1, 19)];
        assert_eq!(
            steps.map(|(windows, failed)| after(windows, failed)),
            [false, false, true, true, false]
        );
    }

    #[test]
    fn only_many_refusals_of_one_source_in_one_window_are_a_burst() {
        let mut bursts = Bursts::default();
        assert!((0..100).all(|at| bursts.note(at * 10, 100, "slow").is_none()));
        assert_eq!(
            (0..100).position(|at| bursts.note(1000 + at, 100, "quick").is_some()),
            Some(BURST - 1)
        );
        bursts.forget_quiet(1100, 100);
        assert_eq!(Vec::from_iter(bursts.0.keys()), ["quick"]);
    }
}
