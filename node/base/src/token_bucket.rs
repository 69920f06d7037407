//! A limit on a rate, which any number of writers share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

/// How much of a pause may be made up for afterwards.
const CREDIT: Duration = Duration::from_millis(100);
const MIN_PART_BYTES: u64 = 1 << 10;
const PARTS_PER_SECOND: u64 = 100;

pub struct TokenBucket {
    bytes_per_second: AtomicU64,
    /// A border counts here what it sends, with a limit or without.
    pub sent_bytes: AtomicU64,
    /// When all that has been let through will have been paid for.
    paid_at: Mutex<Option<Instant>>,
}

impl TokenBucket {
    /// Parts of this size stay in cache from the file to the socket.
    pub const MAX_PART_BYTES: usize = 128 << 10;
    pub const FREE: u64 = u64::MAX;

    pub fn new(bytes_per_second: u64) -> Arc<Self> {
        Arc::new(Self {
            bytes_per_second: bytes_per_second.max(1).into(),
            sent_bytes: 0.into(),
            paid_at: None.into(),
        })
    }

    /// Charges for these bytes, and returns when they will have been paid for.
    pub fn charge(&self, now: Instant, bytes: usize) -> Instant {
        let cost = Duration::from_secs_f64(bytes as f64 / self.rate() as f64);
        let mut paid_at = self.paid_at.lock().expect("no holder panics");
        let from = paid_at.map_or(now, |at| at.max(now.checked_sub(CREDIT).unwrap_or(now)));
        *paid_at.insert(from + cost)
    }

    /// How much to charge at once, for an even flow.
    pub fn part_bytes(&self) -> usize {
        (self.rate() / PARTS_PER_SECOND).clamp(MIN_PART_BYTES, Self::MAX_PART_BYTES as u64) as usize
    }

    pub fn rate(&self) -> u64 {
        self.bytes_per_second.load(Relaxed)
    }

    pub fn set_rate(&self, bytes_per_second: u64) {
        self.bytes_per_second.store(bytes_per_second.max(1), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_paid_for_at_the_rate_and_a_long_pause_earns_little() {
        let bucket = TokenBucket::new(1000);
        let start = Instant::now();
        let second = Duration::from_secs(1);
        assert_eq!([0, 1].map(|_| bucket.charge(start, 500)), [start + second / 2, start + second]);
        assert_eq!(bucket.charge(start + second * 60, 1000), start + second * 61 - CREDIT);
    }
}
