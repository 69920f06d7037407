//! How long a link takes over a piece, and when that counts as slow.

use std::time::Duration;

/// Links that share a host's bandwidth differ by up to their number, so less than this is noise.
const SLOW_FACTOR: u32 = 4;
/// The shortest timeout. A busy scheduler or one retransmission can cost this much on a healthy
/// link.
const MIN_TIMEOUT: Duration = Duration::from_millis(200);
/// The timeout before any piece has been timed.
const FIRST_TIMEOUT: Duration = Duration::from_secs(3);

/// A moving average of the time that a piece takes.
#[derive(Clone, Copy, Default)]
pub(crate) struct ServiceTime(Option<Duration>);

impl ServiceTime {
    pub(crate) fn record(&mut self, sample: Duration) {
        self.0 = Some(self.0.map_or(sample, |average| (average * 7 + sample) / 8));
    }

    pub(crate) fn average(self) -> Option<Duration> {
        self.0
    }

    /// The longest that a piece may take before its link counts as slow.
    pub(crate) fn timeout(self) -> Duration {
        self.0.map_or(FIRST_TIMEOUT, |average| (average * SLOW_FACTOR).max(MIN_TIMEOUT))
    }
}

/// How long to pass over a link that took `sample` over a piece: it then wastes 5% of its turns.
pub(crate) fn rest_after(sample: Duration) -> Duration {
    (sample * 20).min(Duration::from_secs(30))
}
