//! Caps and counts the payload that crosses each border.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use covey_base::TokenBucket;
use covey_pki::Node;

/// A bucket for each daemon across a border. Streams share these, and so follow a change of rate.
#[derive(Default)]
pub struct Rates(Mutex<BTreeMap<Node, Arc<TokenBucket>>>);

impl Rates {
    /// Caps the payload that is sent to each of these daemons, and lifts every other cap.
    pub fn set(&self, rates: impl IntoIterator<Item = (Node, u64)>) {
        let rates = BTreeMap::from_iter(rates);
        for &node in rates.keys() {
            self.bucket(node);
        }
        for (node, bucket) in self.buckets().iter() {
            bucket.set_rate(rates.get(node).copied().unwrap_or(TokenBucket::FREE));
        }
    }

    /// The payload that has gone to each daemon across a border, since the last call.
    pub fn take_sent_bytes(&self) -> Vec<(Node, u64)> {
        self.buckets()
            .iter()
            .map(|(&node, bucket)| (node, bucket.sent_bytes.swap(0, Relaxed)))
            .collect()
    }

    pub(super) fn is_capped(&self, node: Node) -> bool {
        self.buckets().get(&node).is_some_and(|it| it.rate() != TokenBucket::FREE)
    }

    pub(super) fn bucket(&self, node: Node) -> Arc<TokenBucket> {
        self.buckets().entry(node).or_insert_with(|| TokenBucket::new(TokenBucket::FREE)).clone()
    }

    fn buckets(&self) -> MutexGuard<'_, BTreeMap<Node, Arc<TokenBucket>>> {
        self.0.lock().expect("no holder panics")
    }
}
