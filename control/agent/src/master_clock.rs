//! A lower bound on the master's steady clock. It shows that a grant was held up on its way, however
//! wrong this host's own wall clock is.

use covey_types::MonoTime;

/// Clocks differ in rate by far less than one part in this many.
const DRIFT: u64 = 1000;

#[derive(Clone, Copy, Default)]
pub struct MasterClock {
    /// The best reading so far, or zero before the first.
    reading_ms: u64,
    received_at: MonoTime,
}

impl MasterClock {
    /// Takes a reading from a welcome or heartbeat. A reading that was itself held up changes nothing.
    pub fn note(&mut self, now: MonoTime, reading_ms: u64) {
        if reading_ms >= self.at_least(now) {
            *self = Self { reading_ms, received_at: now };
        }
    }

    /// The least that the master's clock can read now.
    pub fn at_least(&self, now: MonoTime) -> u64 {
        if self.reading_ms == 0 {
            return 0;
        }
        let elapsed_ms = now.ms_since(self.received_at);
        self.reading_ms.saturating_add(elapsed_ms - elapsed_ms.div_ceil(DRIFT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_reading_cannot_turn_the_clock_back_and_a_slow_master_is_followed() {
        let mut clock = MasterClock::default();
        let later = MonoTime::from_ms(17_000);
        clock.note(MonoTime::from_ms(7000), 100);
        clock.note(later, 5100);
        assert_eq!(clock.at_least(later), 10_090);
        clock.note(later, 10_095);
        assert_eq!(clock.at_least(later), 10_095);
    }
}
