//! When a host should have one more link to the source.
//!
//! One thread at each end does all the work of a link. A link that is fast may thus be held back by a
//! core, and not by the network.

use std::time::Duration;

use crate::Time;

/// Well under what one core of a slow machine can move.
const FAST_BYTES_PER_SECOND: f64 = 200e6;
/// A rate is judged over this long, which is also time for a new link to start.
const PERIOD: Duration = Duration::from_millis(50);

pub struct ParallelLinks {
    most: usize,
    /// Counts the first link, and also those that the other end has chosen not to open.
    asked_for: usize,
    period_began: Time,
    bytes_before: u64,
}

impl ParallelLinks {
    /// Call it when the first link opens, with the bytes that have been received so far.
    pub fn new(now: Time, received_bytes: u64, most: usize) -> Self {
        Self { most, asked_for: 1, period_began: now, bytes_before: received_bytes }
    }

    /// Whether to ask for another link now. `links` counts all that the host downloads over.
    pub fn wants_another(&mut self, now: Time, received_bytes: u64, links: usize) -> bool {
        let period = now.saturating_sub(self.period_began);
        if period < PERIOD {
            return false;
        }
        let bytes = received_bytes - std::mem::replace(&mut self.bytes_before, received_bytes);
        self.period_began = now;
        let links = links.max(self.asked_for);
        let is_fast = bytes as f64 / period.as_secs_f64() >= FAST_BYTES_PER_SECOND * links as f64;
        let is_wanted = is_fast && links < self.most;
        self.asked_for += usize::from(is_wanted);
        is_wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The links after 2 s on a network of this rate, where a core moves 700 MB/s.
    fn links_at(bytes_per_second: u64, cores: usize) -> usize {
        let mut parallel = ParallelLinks::new(Time::ZERO, 0, cores);
        let (mut links, mut received_bytes) = (1, 0);
        for now in (1..2000).map(Time::from_millis) {
            received_bytes += bytes_per_second.min(700_000_000 * links as u64) / 1000;
            links += usize::from(parallel.wants_another(now, received_bytes, links));
        }
        links
    }

    #[test]
    fn only_a_fast_link_gets_others_and_no_more_than_there_are_cores() {
        assert_eq!(links_at(125_000_000, 8), 1);
        assert_eq!(links_at(500_000_000, 8), 3);
        assert_eq!(links_at(3_125_000_000, 8), 8);
        assert_eq!(links_at(3_125_000_000, 2), 2);
    }
}
