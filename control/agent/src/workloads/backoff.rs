//! When a task that has failed starts again, and when it counts as one that keeps failing.

use covey_types::MonoTime;

/// The first restart comes at once, the second after this time, and each further one after twice as long.
const SECOND_DELAY_MS: u64 = 50;
const MAX_DELAY_MS: u64 = 60_000;
/// A task that has been healthy for this long is forgiven its failures.
pub(super) const FORGIVEN_AFTER_MS: u64 = 10_000;
/// A task keeps failing once it has failed this many times in a row, over at least this time.
const MANY_FAILURES: u32 = 6;
const FAILING_FOR_MS: u64 = 5000;

#[derive(Default)]
pub(super) struct Backoff {
    failures: u32,
    first_at: MonoTime,
    last_at: MonoTime,
}

impl Backoff {
    pub(super) fn note_failure(&mut self, now: MonoTime) {
        if self.failures == 0 {
            self.first_at = now;
        }
        (self.failures, self.last_at) = (self.failures.saturating_add(1), now);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failures > 0
    }

    pub(super) fn next_try(&self) -> MonoTime {
        let doublings = self.failures.checked_sub(2);
        self.last_at.plus_ms(
            doublings.map_or(0, |count| (SECOND_DELAY_MS << count.min(16)).min(MAX_DELAY_MS)),
        )
    }

    pub(super) fn keeps_failing(&self) -> bool {
        self.failures >= MANY_FAILURES && self.last_at.ms_since(self.first_at) >= FAILING_FOR_MS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_fails_at_once_starts_ever_later_and_keeps_failing_after_some_seconds() {
        let mut backoff = Backoff::default();
        let mut starts = Vec::new();
        while !backoff.keeps_failing() {
            starts.push(backoff.next_try().as_ms());
            backoff.note_failure(backoff.next_try());
        }
        assert_eq!(starts, [0, 0, 50, 150, 350, 750, 1550, 3150, 6350]);
    }
}
