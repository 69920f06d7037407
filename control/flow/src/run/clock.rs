//! The clock by which a run measures its waits.

use covey_types::{MonoTime, Now, Timestamp};

/// Run time starts at the wall time at which a run was made or restored, and then moves with the steady
/// clock. A wait thus survives a change of leader, and setting the wall clock does not disturb it.
pub(super) struct RunClock {
    origin: Now,
    latest: Now,
}

impl RunClock {
    pub(super) fn new(now: Now) -> Self {
        Self { origin: now, latest: now }
    }

    /// Gives the run time at `now`.
    pub(super) fn read(&mut self, now: Now) -> Timestamp {
        self.latest = now;
        self.origin.to_wall(now.steady)
    }

    pub(super) fn to_steady(&self, run_time: Timestamp) -> MonoTime {
        self.origin.to_steady(run_time)
    }

    /// Converts a run time to be stored, by how the wall clock was set at the latest reading.
    pub(super) fn to_wall(&self, run_time: Timestamp) -> Timestamp {
        let run_now = self.origin.to_wall(self.latest.steady);
        let wall_now = self.latest.wall;
        run_time.plus_ms(wall_now.ms_since(run_now)).minus_ms(run_now.ms_since(wall_now))
    }
}
