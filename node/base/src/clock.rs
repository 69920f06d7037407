//! The time of day, and a filter that keeps a brief jump of the system clock from being acted on.

use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Instant;

use covey_types::{MonoTime, Now, Timestamp};

/// A step of under 30 s harms nothing, since a grant is good for 5 minutes. A real correction is
/// followed within a minute.
const DAEMON_LIMITS: JumpLimits =
    JumpLimits { tolerance_ms: 30_000, least_hold_ms: 10_000, most_hold_ms: 60_000 };

static FILTERED: OnceLock<FilteredClock> = OnceLock::new();

struct FilteredClock {
    uptime_ms: fn() -> u64,
    filter: Mutex<JumpFilter>,
}

/// The time by this machine's clock. See also [`filter_clock_jumps`].
pub fn wall_time() -> Timestamp {
    let Some(clock) = FILTERED.get() else { return Timestamp::from_ms(system_ms()) };
    let mut filter = clock.filter.lock().expect("no holder panics");
    let was_holding = filter.is_holding();
    let system = system_ms();
    let now = filter.read((clock.uptime_ms)(), system);
    let is_holding = filter.is_holding();
    drop(filter);
    if is_holding && !was_holding {
        let seconds = (system as i64 - now as i64) / 1000;
        tracing::warn!(
            "this machine's clock has jumped by {seconds:+}s; keeping the old time for up to a minute, in case it comes back"
        );
    } else if was_holding && !is_holding {
        tracing::info!("following this machine's clock again");
    }
    Timestamp::from_ms(now)
}

/// A time that does not jump when the clock is set. It starts at the wall time of its first reading.
pub fn steady_time() -> MonoTime {
    static START: LazyLock<(MonoTime, Instant)> =
        LazyLock::new(|| (MonoTime::from_ms(wall_time().as_ms()), Instant::now()));
    let (start, started_at) = *START;
    start + started_at.elapsed()
}

/// Reads both clocks.
pub fn now() -> Now {
    Now { wall: wall_time(), steady: steady_time() }
}

/// From now on, [`wall_time`] follows a jump of the system clock only once the jump has lasted.
/// `uptime_ms` must go on counting while the machine is suspended, or waking would look like a jump.
pub fn filter_clock_jumps(uptime_ms: fn() -> u64) {
    let filter = JumpFilter::new(DAEMON_LIMITS, uptime_ms(), system_ms());
    FILTERED.get_or_init(|| FilteredClock { uptime_ms, filter: Mutex::new(filter) });
}

fn system_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

#[derive(Clone, Copy)]
pub struct JumpLimits {
    /// A step up to this size is followed at once.
    pub tolerance_ms: u64,
    /// A larger step is held off for as long as the setting before it had lasted, within these bounds.
    /// A clock that was wrong from the start is thus corrected soon.
    pub least_hold_ms: u64,
    pub most_hold_ms: u64,
}

/// Turns readings of a wall clock into a time that ignores brief jumps.
pub struct JumpFilter {
    limits: JumpLimits,
    believed: Setting,
    /// What the wall clock has jumped to, while that is not yet believed.
    doubted: Option<Setting>,
    /// The offset before the last jump that was believed. A return to it needs no waiting.
    former_offset_ms: Option<i64>,
}

/// How the wall clock is set: its lead over the monotonic clock, and since when by the latter.
#[derive(Clone, Copy)]
struct Setting {
    offset_ms: i64,
    since_ms: u64,
}

impl Setting {
    fn of(monotonic_ms: u64, wall_ms: u64) -> Self {
        Self { offset_ms: wall_ms as i64 - monotonic_ms as i64, since_ms: monotonic_ms }
    }
}

impl JumpFilter {
    pub fn new(limits: JumpLimits, monotonic_ms: u64, wall_ms: u64) -> Self {
        let believed = Setting::of(monotonic_ms, wall_ms);
        Self { limits, believed, doubted: None, former_offset_ms: None }
    }

    /// Gives the time to go by.
    pub fn read(&mut self, monotonic_ms: u64, wall_ms: u64) -> u64 {
        let JumpLimits { tolerance_ms, least_hold_ms, most_hold_ms } = self.limits;
        let present = Setting::of(monotonic_ms, wall_ms);
        let agrees = |offset_ms: i64| offset_ms.abs_diff(present.offset_ms) <= tolerance_ms;
        let doubted = self.doubted.take().filter(|it| agrees(it.offset_ms)).unwrap_or(present);
        if agrees(self.believed.offset_ms) {
            self.believed.offset_ms = present.offset_ms;
            return wall_ms;
        }
        if self.former_offset_ms.is_some_and(agrees) {
            self.believed = Setting { since_ms: 0, ..present };
            self.former_offset_ms = None;
            return wall_ms;
        }
        let lasted_ms = doubted.since_ms.saturating_sub(self.believed.since_ms);
        if monotonic_ms >= doubted.since_ms + lasted_ms.clamp(least_hold_ms, most_hold_ms) {
            self.former_offset_ms = Some(self.believed.offset_ms);
            self.believed = Setting { since_ms: doubted.since_ms, ..present };
            return wall_ms;
        }
        self.doubted = Some(doubted);
        monotonic_ms.saturating_add_signed(self.believed.offset_ms)
    }

    fn is_holding(&self) -> bool {
        self.doubted.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400;

    /// Each step is a second since the start, and how far off the wall clock then is. Gives how far
    /// off the filtered time is.
    fn errors(at_start: i64, steps: &[(i64, i64)]) -> Vec<i64> {
        let wall_ms = |second: i64, error: i64| (20_000 * DAY + second + error) as u64 * 1000;
        let mut filter = JumpFilter::new(DAEMON_LIMITS, 0, wall_ms(0, at_start));
        let read = |&(second, error): &(i64, i64)| {
            let time = filter.read(second as u64 * 1000, wall_ms(second, error));
            (time as i64 - wall_ms(second, 0) as i64) / 1000
        };
        steps.iter().map(read).collect()
    }

    #[test]
    fn a_brief_jump_either_way_is_ignored_and_a_small_step_is_followed() {
        for jump in [4 * DAY, -4 * DAY] {
            assert_eq!(errors(0, &[(1, jump), (7, jump), (8, 0)]), [0, 0, 0]);
            assert_eq!(errors(0, &[(900, jump), (959, jump), (960, 0), (961, jump)]), [0; 4]);
        }
        assert_eq!(errors(0, &[(1, 20), (2, -5)]), [20, -5]);
    }

    #[test]
    fn a_lasting_jump_is_followed_and_so_is_the_way_back() {
        assert_eq!(errors(0, &[(900, DAY), (960, DAY), (2000, 0)]), [0, DAY, 0]);
        assert_eq!(errors(0, &[(900, DAY), (950, 2 * DAY), (1000, 2 * DAY)]), [0, 0, 0]);
    }

    #[test]
    fn a_clock_that_was_wrong_at_the_start_is_corrected_soon() {
        assert_eq!(errors(DAY, &[(6, 0), (15, 0), (16, 0)]), [DAY, DAY, 0]);
    }
}
