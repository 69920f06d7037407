//! A state machine's deadlines, in order, so that a turn costs only what is due.

use std::collections::{BTreeMap, BTreeSet};

use crate::MonoTime;

/// Each timer has at most one deadline.
pub struct TimerQueue<T> {
    queue: BTreeSet<(MonoTime, T)>,
    deadlines: BTreeMap<T, MonoTime>,
}

impl<T> Default for TimerQueue<T> {
    fn default() -> Self {
        Self { queue: BTreeSet::new(), deadlines: BTreeMap::new() }
    }
}

impl<T: Copy + Ord> TimerQueue<T> {
    /// Replaces any deadline that the timer had.
    pub fn set(&mut self, timer: T, deadline: MonoTime) {
        let old = self.deadlines.insert(timer, deadline);
        if old != Some(deadline) {
            if let Some(old) = old {
                self.queue.remove(&(old, timer));
            }
            self.queue.insert((deadline, timer));
        }
    }

    pub fn cancel(&mut self, timer: T) {
        if let Some(deadline) = self.deadlines.remove(&timer) {
            self.queue.remove(&(deadline, timer));
        }
    }

    pub fn set_or_cancel(&mut self, timer: T, deadline: Option<MonoTime>) {
        match deadline {
            Some(deadline) => self.set(timer, deadline),
            None => self.cancel(timer),
        }
    }

    pub fn get(&self, timer: T) -> Option<MonoTime> {
        self.deadlines.get(&timer).copied()
    }

    pub fn earliest(&self) -> Option<MonoTime> {
        self.queue.first().map(|&(deadline, _)| deadline)
    }

    pub fn pop_due(&mut self, now: MonoTime) -> Option<T> {
        let &(_, timer) = self.queue.first().filter(|&&(deadline, _)| deadline <= now)?;
        self.cancel(timer);
        Some(timer)
    }

    /// Removes and returns every timer that is due, earliest first.
    pub fn take_due(&mut self, now: MonoTime) -> Vec<T> {
        std::iter::from_fn(|| self.pop_due(now)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_fires_once_and_only_at_its_latest_deadline() {
        let at = MonoTime::from_ms;
        let mut timers = TimerQueue::default();
        timers.set('a', at(10));
        timers.set('b', at(20));
        timers.set('a', at(30));
        timers.set('b', at(20));
        assert_eq!(timers.take_due(at(19)), []);
        assert_eq!(timers.take_due(at(25)), ['b']);
        assert_eq!(timers.earliest(), Some(at(30)));
        timers.set_or_cancel('a', None);
        assert_eq!(timers.earliest(), None);
    }
}
