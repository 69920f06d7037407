//! Limits on the rate of payload: a job's own, and an agent's for all its jobs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

/// How much of a pause may be made up for afterwards.
const CREDIT: Duration = Duration::from_millis(100);
/// Bytes go in parts of this size at most, which stay in cache from the file to the socket.
const MAX_PART_BYTES: u64 = 128 << 10;
const MIN_PART_BYTES: u64 = 1 << 10;
const PARTS_A_SECOND: u64 = 100;

/// An agent's limit in each direction, which all its transfers share.
#[derive(Clone, Default)]
pub struct Cap {
    pub(crate) up: Option<Arc<Bucket>>,
    pub(crate) down: Option<Arc<Bucket>>,
}

impl Cap {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self { up: bytes_per_second.map(Bucket::new), down: bytes_per_second.map(Bucket::new) }
    }
}

pub(crate) struct Bucket {
    bytes_per_second: u64,
    /// When all that has been let through will have been paid for.
    paid_at: Mutex<Option<Instant>>,
}

impl Bucket {
    fn new(bytes_per_second: u64) -> Arc<Self> {
        Arc::new(Self { bytes_per_second: bytes_per_second.max(1), paid_at: Mutex::new(None) })
    }

    fn charge(&self, now: Instant, bytes: usize) -> Instant {
        let mut paid_at = self.paid_at.lock().expect("no holder panics");
        let from = paid_at.map_or(now, |at| at.max(now.checked_sub(CREDIT).unwrap_or(now)));
        *paid_at.insert(from + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64))
    }
}

/// One direction of one transfer.
pub(crate) struct Pacer {
    buckets: Vec<Arc<Bucket>>,
    /// One part waits at a time, so jobs share a cap equally however many links each has.
    turn: tokio::sync::Mutex<()>,
}

impl Pacer {
    pub(crate) fn new(bytes_per_second: Option<u64>, cap: Option<Arc<Bucket>>) -> Self {
        Self {
            buckets: bytes_per_second.map(Bucket::new).into_iter().chain(cap).collect(),
            turn: ().into(),
        }
    }

    pub(crate) fn is_free(&self) -> bool {
        self.buckets.is_empty()
    }

    /// The same for every job under one cap, or its shares would follow the size.
    pub(crate) fn part_bytes(&self) -> usize {
        let part = self.buckets.last().map_or(u64::MAX, |it| it.bytes_per_second / PARTS_A_SECOND);
        part.clamp(MIN_PART_BYTES, MAX_PART_BYTES) as usize
    }

    pub(crate) async fn admit(&self, bytes: usize) {
        if !self.is_free() {
            let _turn = self.turn.lock().await;
            for bucket in &self.buckets {
                let now = Instant::now();
                let due = bucket.charge(now, bytes);
                if due > now {
                    tokio::time::sleep_until(due).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_paid_for_at_the_rate_and_a_long_pause_earns_little() {
        let (bucket, start, second) = (Bucket::new(1000), Instant::now(), Duration::from_secs(1));
        assert_eq!([0, 1].map(|_| bucket.charge(start, 500)), [start + second / 2, start + second]);
        assert_eq!(bucket.charge(start + second * 60, 1000), start + second * 61 - CREDIT);
    }
}
