//! Times, counted in buckets that are an eighth of an octave wide. A percentile is thus within 5%.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const BUCKETS_PER_OCTAVE: f64 = 8.0;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latencies {
    /// Bucket `n` has the times up to 2^(n/8) ms.
    buckets: BTreeMap<u8, u64>,
    total_ms: u64,
}

impl Latencies {
    pub(crate) fn add(&mut self, seconds: f64) {
        let ms = (seconds * 1000.0).round();
        *self.buckets.entry(bucket_of(ms)).or_default() += 1;
        self.total_ms = self.total_ms.saturating_add(ms as u64);
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for (&at, count) in other.buckets.iter() {
            *self.buckets.entry(at).or_default() += count;
        }
        self.total_ms = self.total_ms.saturating_add(other.total_ms);
    }

    /// How many times are at most this long. The count is exact for a power of two of milliseconds.
    pub fn count_within(&self, seconds: f64) -> u64 {
        self.buckets.range(..=bucket_of((seconds * 1000.0).round())).map(|(_, count)| count).sum()
    }

    pub fn total_seconds(&self) -> f64 {
        self.total_ms as f64 / 1000.0
    }

    /// The time within which this share of the times lie, in seconds and to the millisecond.
    pub(crate) fn percentile(&self, share: f64) -> Option<f64> {
        let rank = (share * self.count_within(f64::INFINITY) as f64).ceil() as u64;
        let mut below = 0;
        let (&bucket, _) = self.buckets.iter().find(|&(_, count)| {
            below += count;
            below >= rank
        })?;
        Some(((f64::from(bucket) - 0.5) / BUCKETS_PER_OCTAVE).exp2().round() / 1000.0)
    }
}

fn bucket_of(ms: f64) -> u8 {
    (ms.max(1.0).log2() * BUCKETS_PER_OCTAVE).ceil() as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_of_merged_times_is_within_a_twentieth() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut times = Vec::from_iter(
                (0..random.usize(1..500)).map(|_| (random.f64() * 20.0 - 3.0).exp2()),
            );
            let mut all = Latencies::default();
            for part in times.chunks(7) {
                let mut some = Latencies::default();
                for &time in part.iter() {
                    some.add(time);
                }
                all.merge(&some);
            }
            times.sort_by(f64::total_cmp);
            for share in [0.5, 0.9, 0.99] {
                let exact = times[(share * times.len() as f64).ceil() as usize - 1];
                assert!(
                    (all.percentile(share).unwrap() / exact - 1.0).abs() < 0.055,
                    "seed {seed}"
                );
            }
        }
        assert_eq!(Latencies::default().percentile(0.5), None);
    }
}
