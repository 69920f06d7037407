//! The least that the master's clock can say now. It shows that a grant was held up on its way,
//! however wrong this host's own clock is.

use covey_types::UnixMs;

/// Clocks differ in rate by far less than one part in this many.
const DRIFT: u64 = 1000;

/// The best reading so far, and this host's steady time when it came.
#[derive(Clone, Copy, Default)]
pub struct MasterClock(UnixMs, u64);

impl MasterClock {
    /// A reading that was itself held up changes nothing.
    pub fn note(&mut self, now: u64, reading: UnixMs) {
        if reading >= self.at_least(now) {
            *self = Self(reading, now);
        }
    }

    pub fn at_least(&self, now: u64) -> UnixMs {
        let elapsed = if self.0 == 0 { 0 } else { now - self.1 };
        self.0.saturating_add(elapsed - elapsed.div_ceil(DRIFT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_reading_cannot_turn_it_back_and_a_slow_master_is_followed() {
        let mut clock = MasterClock::default();
        clock.note(7000, 100);
        clock.note(17_000, 5100);
        assert_eq!(clock.at_least(17_000), 10_090);
        clock.note(17_000, 10_095);
        assert_eq!(clock.at_least(17_000), 10_095);
    }
}
