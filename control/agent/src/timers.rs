//! Every deadline of the agent, in order.

use std::time::Duration;

use covey_types::{JobId, MonoTime, TimerQueue};

/// How often a transfer reports its progress.
pub(crate) const PROGRESS_EVERY: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// A program on trial has held its link for long enough.
    TrialHealth,
    /// A live job's own deadline, of which it has one at a time.
    Job(JobId),
    /// An instance's next restart or stop.
    Instance(covey_workload::InstanceId),
    /// Instances' statuses have changed.
    Report,
    Lease,
    /// What the running tasks use is to be measured.
    Measure,
}

#[derive(Default)]
pub(crate) struct Timers {
    queue: TimerQueue<Timer>,
    next_progress_round: MonoTime,
}

impl Timers {
    /// Replaces any deadline that the timer had.
    pub(crate) fn set(&mut self, timer: Timer, deadline: MonoTime) {
        self.queue.set(timer, deadline);
    }

    pub(crate) fn cancel(&mut self, timer: Timer) {
        self.queue.cancel(timer);
    }

    /// Adds a new transfer to the next round of progress reports, which on an idle host is now. All
    /// transfers report in the same round, so that a run of short ones costs few messages.
    pub(crate) fn join_progress_round(&mut self, now: MonoTime, job: JobId) {
        self.set(Timer::Job(job), self.next_progress_round.max(now));
    }

    /// Sets the next report of a transfer that is reporting now.
    pub(crate) fn repeat_progress(&mut self, now: MonoTime, job: JobId) {
        self.next_progress_round = now + PROGRESS_EVERY;
        self.set(Timer::Job(job), self.next_progress_round);
    }

    pub(crate) fn earliest(&self) -> Option<MonoTime> {
        self.queue.earliest()
    }

    pub(crate) fn pop_due(&mut self, now: MonoTime) -> Option<Timer> {
        self.queue.pop_due(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(ms: u64) -> MonoTime {
        MonoTime::from_ms(ms)
    }

    #[test]
    fn a_new_transfer_reports_at_once_unless_a_round_has_just_been() {
        let mut timers = Timers::default();
        timers.join_progress_round(at(1000), JobId(1));
        assert_eq!(timers.pop_due(at(1000)), Some(Timer::Job(JobId(1))));
        timers.repeat_progress(at(1000), JobId(1));
        timers.join_progress_round(at(1100), JobId(2));
        assert_eq!(timers.earliest(), Some(at(1400)));
    }
}
