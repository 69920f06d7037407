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

/// Applies the limits to one direction of one transfer.
pub(crate) struct RateLimit {
    buckets: Vec<Arc<TokenBucket>>,
    /// One part waits at a time, so jobs share a cap equally however many links each has.
    turn: tokio::sync::Mutex<()>,
}

impl RateLimit {
    pub(crate) fn new(bytes_per_second: Option<u64>, cap: Option<Arc<TokenBucket>>) -> Self {
        Self {
            buckets: bytes_per_second.map(TokenBucket::new).into_iter().chain(cap).collect(),
            turn: ().into(),
        }
    }

    pub(crate) fn is_free(&self) -> bool {
        self.buckets.is_empty()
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
                let now = Instant::now();
                let due = bucket.charge(now, bytes);
                if due > now {
                    tokio::time::sleep_until(due).await;
                }
            }
        }
    }
}
