//! Wall time and steady time. They are two types so that one is never stored or compared as the other.

use std::ops::{Add, Sub};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A reading of a wall clock, in milliseconds since 1970. It means the same on every machine and after
/// a restart, so it may be stored and sent. It can jump, so it must not measure a timeout.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
#[serde(transparent)]
#[schemars(inline, description = "")]
pub struct Timestamp(u64);

/// A reading of a steady clock, in milliseconds. It never jumps, but it means nothing to another
/// process, and so it cannot be serialized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MonoTime(u64);

macro_rules! arithmetic_in_milliseconds {
    ($time:ident) => {
        impl $time {
            pub const fn from_ms(ms: u64) -> Self {
                Self(ms)
            }

            pub const fn as_ms(self) -> u64 {
                self.0
            }

            pub const fn plus_ms(self, ms: u64) -> Self {
                Self(self.0.saturating_add(ms))
            }

            pub const fn minus_ms(self, ms: u64) -> Self {
                Self(self.0.saturating_sub(ms))
            }

            /// The milliseconds from `earlier` to this time, or zero if `earlier` is later.
            pub const fn ms_since(self, earlier: Self) -> u64 {
                self.0.saturating_sub(earlier.0)
            }

            /// The time from `earlier` to this time, or zero if `earlier` is later.
            pub const fn since(self, earlier: Self) -> Duration {
                Duration::from_millis(self.ms_since(earlier))
            }
        }

        impl Add<Duration> for $time {
            type Output = Self;

            fn add(self, duration: Duration) -> Self {
                self.plus_ms(duration.as_millis().try_into().unwrap_or(u64::MAX))
            }
        }

        impl Sub<Duration> for $time {
            type Output = Self;

            fn sub(self, duration: Duration) -> Self {
                self.minus_ms(duration.as_millis().try_into().unwrap_or(u64::MAX))
            }
        }
    };
}

arithmetic_in_milliseconds!(Timestamp);
arithmetic_in_milliseconds!(MonoTime);

impl MonoTime {
    /// Earlier than any reading.
    pub const ZERO: Self = Self(0);
    /// Later than any reading.
    pub const NEVER: Self = Self(u64::MAX);
}

/// Both clocks, read at one moment. A driver passes it to a core with each input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    pub wall: Timestamp,
    pub steady: MonoTime,
}

impl Now {
    /// The wall time at which the steady clock read, or will read, `time`.
    pub fn to_wall(self, time: MonoTime) -> Timestamp {
        self.wall.plus_ms(time.ms_since(self.steady)).minus_ms(self.steady.ms_since(time))
    }

    /// The steady time at which the wall clock read, or will read, `time`, unless it is set in between.
    pub fn to_steady(self, time: Timestamp) -> MonoTime {
        self.steady.plus_ms(time.ms_since(self.wall)).minus_ms(self.wall.ms_since(time))
    }

    /// Both clocks, `ms` later.
    pub fn plus_ms(self, ms: u64) -> Self {
        Self { wall: self.wall.plus_ms(ms), steady: self.steady.plus_ms(ms) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_keeps_its_distance_from_now_on_the_other_clock() {
        let now = Now { wall: Timestamp::from_ms(5000), steady: MonoTime::from_ms(100) };
        assert_eq!(now.to_wall(MonoTime::from_ms(40)), Timestamp::from_ms(4940));
        assert_eq!(now.to_wall(MonoTime::from_ms(130)), Timestamp::from_ms(5030));
        assert_eq!(now.to_steady(Timestamp::from_ms(4950)), MonoTime::from_ms(50));
        assert_eq!(now.to_steady(Timestamp::from_ms(7000)), MonoTime::from_ms(2100));
    }
}
