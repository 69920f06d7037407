//! Limits how often an account's password may be guessed.

use covey_types::UnixMs;

/// One account's wrong passwords: five at once, and then one a minute. A right one forgives none, or
/// its owner's own jobs would keep making room for a guesser.
#[derive(Default)]
pub struct LoginThrottle {
    forgiven_at: UnixMs,
}

impl LoginThrottle {
    const COST_MS: u64 = 60_000;
    const AT_ONCE: u64 = 5;

    /// Takes up an earlier count. Its size is bounded, in case the clock has since been set back.
    pub fn owing(owed_ms: u64, now: UnixMs) -> Self {
        Self { forgiven_at: now + owed_ms.min(Self::AT_ONCE * Self::COST_MS) }
    }

    /// How long until every wrong password has been forgiven.
    pub fn owed_ms(&self, now: UnixMs) -> u64 {
        self.forgiven_at.saturating_sub(now)
    }

    /// How long until another password may be tried, if that is not now.
    pub fn wait_ms(&self, now: UnixMs) -> Option<u64> {
        self.forgiven_at.checked_sub(now + (Self::AT_ONCE - 1) * Self::COST_MS).filter(|&ms| ms > 0)
    }

    pub fn note_wrong(&mut self, now: UnixMs) {
        self.forgiven_at = self.forgiven_at.max(now) + Self::COST_MS;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_guesses_are_free_and_then_one_a_minute() {
        let mut guesses = LoginThrottle::default();
        let mut made = |now| {
            std::iter::from_fn(|| guesses.wait_ms(now).is_none().then(|| guesses.note_wrong(now)))
                .count()
        };
        assert_eq!([0, 59_999, 60_000, 9_000_000].map(&mut made), [5, 0, 1, 5]);
    }

    #[test]
    fn a_count_that_is_taken_up_again_keeps_its_wait_and_has_none_over_a_minute() {
        let mut guesses = LoginThrottle::default();
        (0..5).for_each(|_| guesses.note_wrong(0));
        assert_eq!(LoginThrottle::owing(guesses.owed_ms(1000), 7).wait_ms(7), Some(59_000));
        assert_eq!(LoginThrottle::owing(u64::MAX, 7).wait_ms(7), Some(60_000));
    }
}
