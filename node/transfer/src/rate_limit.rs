//! Limits on the rate of payload: a job's own, and an agent's for all its jobs.

use std::sync::Arc;

use covey_base::TokenBucket;
use tokio::time::Instant;

/// An agent's limit in each direction, which all its transfers share.
#[derive(Clone, Default)]
pub struct RateCap {
    pub(crate) up: Option<Arc<TokenBucket>>,
    pub(crate) down: Option<Arc<TokenBucket>>,
}

impl RateCap {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self {
            up: bytes_per_second.map(TokenBucket::new),
            down: bytes_per_second.map(TokenBucket::new),
        }
    }
}

/// One job's own limit in each direction, which can be changed while the job runs.
#[derive(Clone)]
pub(crate) struct JobRate {
    pub(crate) up: Arc<TokenBucket>,
    pub(crate) down: Arc<TokenBucket>,
}

impl JobRate {
    pub(crate) fn new(bytes_per_second: Option<u64>) -> Self {
        let bucket = || TokenBucket::new(bytes_per_second.unwrap_or(TokenBucket::FREE));
        Self { up: bucket(), down: bucket() }
    }

    pub(crate) fn set(&self, bytes_per_second: Option<u64>) {
        for bucket in [&self.up, &self.down] {
            bucket.set_rate(bytes_per_second.unwrap_or(TokenBucket::FREE));
        }
    }
}

/// Applies the limits to one direction of one transfer.
pub(crate) struct RateLimit {
    buckets: Vec<Arc<TokenBucket>>,
    /// One part waits at a time, so jobs share a cap equally however many links each has.
    turn: tokio::sync::Mutex<()>,
}

impl RateLimit {
    pub(crate) fn new(own: Option<Arc<TokenBucket>>, cap: Option<Arc<TokenBucket>>) -> Self {
        Self { buckets: own.into_iter().chain(cap).collect(), turn: ().into() }
    }

    pub(crate) fn is_free(&self) -> bool {
        self.buckets.iter().all(|bucket| bucket.rate() == TokenBucket::FREE)
    }

    /// How much to send at once. Every job under one cap uses the same size, or the jobs' shares of
    /// the cap would follow their sizes.
    pub(crate) fn part_bytes(&self) -> usize {
        self.buckets.last().map_or(TokenBucket::MAX_PART_BYTES, |bucket| bucket.part_bytes())
    }

    pub(crate) async fn admit(&self, bytes: usize) {
        if !self.is_free() {
            let _turn = self.turn.lock().await;
            for bucket in &self.buckets {
                // No wait is longer than one part's, so a new rate soon applies.
                let mut unpaid = bytes;
                while unpaid > 0 {
                    let part = unpaid.min(bucket.part_bytes());
                    unpaid -= part;
                    let now = Instant::now();
                    let due = bucket.charge(now, part);
                    if due > now {
                        tokio::time::sleep_until(due).await;
                    }
                }
            }
        }
    }
}
