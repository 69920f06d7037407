//! How far a running transfer has got.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The sums over a transfer's hosts, but for those that have failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TransferProgress {
    /// What the hosts have, whether it was sent or was there already.
    pub done_bytes: u64,
    /// A stream has none. In a pull it is an estimate until every host has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_bytes: Option<u64>,
    /// The mean over the last three seconds.
    pub bytes_per_second: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds_left: Option<u64>,
}

impl TransferProgress {
    pub fn new(done_bytes: u64, total_bytes: Option<u64>, bytes_per_second: u64) -> Self {
        let left_bytes = total_bytes.map(|total| total.saturating_sub(done_bytes));
        let seconds_left =
            left_bytes.filter(|_| bytes_per_second > 0).map(|left| left.div_ceil(bytes_per_second));
        Self { done_bytes, total_bytes, bytes_per_second, seconds_left }
    }

    /// The progress of two transfers together.
    pub fn plus(self, other: Self) -> Self {
        Self::new(
            self.done_bytes.saturating_add(other.done_bytes),
            self.total_bytes.zip(other.total_bytes).map(|(own, other)| own.saturating_add(other)),
            self.bytes_per_second.saturating_add(other.bytes_per_second),
        )
    }
}
