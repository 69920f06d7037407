//! Every deadline of the agent, in order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use covey_types::{JobId, MonoTime};

/// How often a transfer reports its progress.
pub(crate) const PROGRESS_EVERY: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// A program on trial has held its link for long enough.
    TrialHealth,
    /// A live job's own deadline, of which it has one at a time.
    Job(JobId),
}

#[derive(Default)]
pub(crate) struct Timers {
    queue: BTreeSet<(MonoTime, Timer)>,
    deadlines: BTreeMap<Timer, MonoTime>,
    next_progress_round: MonoTime,
}

impl Timers {
    /// Replaces any deadline that the timer had.
    pub(crate) fn set(&mut self, timer: Timer, deadline: MonoTime) {
        self.cancel(timer);
        self.deadlines.insert(timer, deadline);
        self.queue.insert((deadline, timer));
    }

    pub(crate) fn cancel(&mut self, timer: Timer) {
        if let Some(deadline) = self.deadlines.remove(&timer) {
            self.queue.remove(&(deadline, timer));
        }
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
        self.queue.first().map(|&(deadline, _)| deadline)
    }

    pub(crate) fn pop_due(&mut self, now: MonoTime) -> Option<Timer> {
        let &(_, timer) = self.queue.first().filter(|&&(deadline, _)| deadline <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(ms: u64) -> MonoTime {
        MonoTime::from_ms(ms)
    }

    #[test]
    fn a_timer_fires_once_and_only_at_its_latest_deadline() {
        let mut timers = Timers::default();
        timers.set(Timer::TrialHealth, at(10));
        timers.set(Timer::Job(JobId(1)), at(20));
        timers.set(Timer::TrialHealth, at(30));
        assert_eq!(timers.pop_due(at(19)), None);
        assert_eq!(timers.pop_due(at(25)), Some(Timer::Job(JobId(1))));
        assert_eq!(timers.earliest(), Some(at(30)));
        timers.cancel(Timer::TrialHealth);
        assert_eq!(timers.earliest(), None);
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
