//! Limits how often an account's password may be guessed.

use covey_types::MonoTime;

/// One account's wrong passwords: five at once, and then one a minute. A right password forgives none, or
/// the account's own jobs would keep making room for a guesser.
#[derive(Default)]
pub struct LoginThrottle {
    /// When every wrong password will have been forgiven.
    forgiven_at: MonoTime,
}

impl LoginThrottle {
    const COST_MS: u64 = 60_000;
    const AT_ONCE: u64 = 5;

    /// Restores a stored [`Self::penalty_ms`]. The penalty is bounded, in case the clock was set back.
    pub fn with_penalty(penalty_ms: u64, now: MonoTime) -> Self {
        Self { forgiven_at: now.plus_ms(penalty_ms.min(Self::AT_ONCE * Self::COST_MS)) }
    }

    /// How long until every wrong password has been forgiven.
    pub fn penalty_ms(&self, now: MonoTime) -> u64 {
        self.forgiven_at.ms_since(now)
    }

    /// How long until another password may be tried, if that is not now.
    pub fn wait_ms(&self, now: MonoTime) -> Option<u64> {
        let wait_ms = self.penalty_ms(now).saturating_sub((Self::AT_ONCE - 1) * Self::COST_MS);
        (wait_ms > 0).then_some(wait_ms)
    }

    pub fn note_wrong(&mut self, now: MonoTime) {
        self.forgiven_at = self.forgiven_at.max(now).plus_ms(Self::COST_MS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Guesses until the throttle says to wait, and returns how many guesses that were.
    fn guess(throttle: &mut LoginThrottle, now_ms: u64) -> usize {
        let now = MonoTime::from_ms(now_ms);
        let mut guesses = 0;
        while throttle.wait_ms(now).is_none() {
            throttle.note_wrong(now);
            guesses += 1;
        }
        guesses
    }

    #[test]
    fn five_guesses_are_free_and_then_one_a_minute() {
        let mut throttle = LoginThrottle::default();
        let guesses = [0, 59_999, 60_000, 9_000_000].map(|now_ms| guess(&mut throttle, now_ms));
        assert_eq!(guesses, [5, 0, 1, 5]);
    }

    #[test]
    fn a_restored_penalty_keeps_its_wait_and_has_none_over_a_minute() {
        let mut throttle = LoginThrottle::default();
        guess(&mut throttle, 0);
        let penalty_ms = throttle.penalty_ms(MonoTime::from_ms(1000));
        let now = MonoTime::from_ms(7);
        assert_eq!(LoginThrottle::with_penalty(penalty_ms, now).wait_ms(now), Some(59_000));
        assert_eq!(LoginThrottle::with_penalty(u64::MAX, now).wait_ms(now), Some(60_000));
    }
}
