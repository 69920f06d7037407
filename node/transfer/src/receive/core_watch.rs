//! Whether a download is held back by this machine's cores, by a sample now and then.

use std::time::Duration;

use covey_swarm::Time;

use crate::os;

/// A slower download is taken to wait for its links, however busy the cores are.
const MIN_BYTES_PER_SECOND: f64 = 10e6;
const SAMPLE_EVERY: Duration = Duration::from_millis(20);
/// A sample shows one instant, so a busy one counts for this long.
const BUSY_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct CoreWatch {
    sample_at: Time,
    busy_until: Time,
}

impl CoreWatch {
    pub(super) fn are_the_limit(&mut self, now: Time, received_bytes: u64) -> bool {
        let is_fast = received_bytes as f64 >= MIN_BYTES_PER_SECOND * now.as_secs_f64();
        if is_fast && now >= self.sample_at.max(self.busy_until) {
            self.sample_at = now + SAMPLE_EVERY;
            if os::threads_wait_for_cores() == Some(true) {
                self.busy_until = now + BUSY_FOR;
            }
        }
        now < self.busy_until
    }
}
