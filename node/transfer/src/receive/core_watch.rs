//! Whether this machine's cores are all taken, by a sample now and then.

use std::time::Duration;

use covey_swarm::Time;

use crate::os;

const SAMPLE_EVERY: Duration = Duration::from_millis(20);
/// A sample shows one instant, so a busy one counts for this long.
const BUSY_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct CoreWatch {
    sample_at: Time,
    busy_until: Time,
}

impl CoreWatch {
    pub(super) fn are_busy(&mut self, now: Time) -> bool {
        if now >= self.sample_at.max(self.busy_until) {
            self.sample_at = now + SAMPLE_EVERY;
            if os::threads_wait_for_cores() == Some(true) {
                self.busy_until = now + BUSY_FOR;
            }
        }
        now < self.busy_until
    }
}
