//! Limits how often something may happen, by the generic cell rate algorithm.

use crate::MonoTime;

#[derive(Clone, Copy, Default)]
pub struct RateLimiter {
    /// When all that has been allowed will have been paid for, in microseconds.
    paid_at_us: u64,
}

impl RateLimiter {
    /// Returns whether one more is allowed now, at this steady rate and up to `burst` at once.
    pub fn take(&mut self, now: MonoTime, a_second: u32, burst: u32) -> bool {
        let now_us = now.as_ms() * 1000;
        let cost_us = 1_000_000 / u64::from(a_second.max(1));
        let paid_at_us = self.paid_at_us.max(now_us) + cost_us;
        let is_allowed = paid_at_us <= now_us + cost_us * u64::from(burst);
        if is_allowed {
            self.paid_at_us = paid_at_us;
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_and_then_only_the_rate() {
        let mut limiter = RateLimiter::default();
        let mut allowed =
            |now| (0..100).filter(|_| limiter.take(MonoTime::from_ms(now), 10, 5)).count();
        assert_eq!([1000, 1099, 1200, 60_000].map(&mut allowed), [5, 0, 2, 5]);
    }
}
