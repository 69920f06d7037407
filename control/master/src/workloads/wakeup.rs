//! When a workload must next be looked at.

use covey_types::MonoTime;

use super::workload::Workload;
use crate::context::{Context, Timer};

/// The earliest of the times that one pass over a workload has found to lie ahead.
pub(super) struct Wakeup {
    now: MonoTime,
    at: MonoTime,
}

impl Wakeup {
    pub(super) fn new(now: MonoTime) -> Self {
        Self { now, at: MonoTime::NEVER }
    }

    /// If the time is yet to come, the workload is looked at again then.
    pub(super) fn has_come(&mut self, time: MonoTime) -> bool {
        if self.now < time {
            self.at(time);
        }
        self.now >= time
    }

    pub(super) fn at(&mut self, time: MonoTime) {
        self.at = self.at.min(time);
    }

    pub(super) fn after_ms(&mut self, ms: u64) {
        self.at(self.now.plus_ms(ms));
    }

    /// Sets the workload's timer, for no sooner than the end of its rest.
    pub(super) fn schedule(self, cx: &mut Context, workload: &Workload) {
        if self.at != MonoTime::NEVER {
            let wait_ms = self.at.max(workload.rests_until).ms_since(self.now);
            cx.wake_within(Timer::Workload(workload.record.id), wait_ms);
        }
    }
}
