//! Group commit: one commit is in flight, and all that is staged meanwhile shares the next.

use std::collections::VecDeque;
use std::mem::take;

use covey_types::MonoTime;

use super::events::Event;
use crate::api::Effect;
use crate::store::{Change, HISTORY, History};

/// Past this many staged writes and waiting actions, the core takes nothing in until the store catches up.
const MAX_STAGED: usize = 50_000;
/// This many writes are committed without waiting for more. A commit costs as much as some tens of results do.
const ENOUGH_STAGED: usize = 4096;

/// How long a write may wait for others to share its commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Urgency {
    pub(crate) within_ms: u64,
}

impl Urgency {
    pub(crate) const AT_ONCE: Self = Self { within_ms: 0 };
}

/// What waits for a commit.
pub(super) enum Deferred {
    Event(Event),
    Effect(Box<Effect>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommitStart {
    /// A commit is in flight already, or nothing needs one yet.
    None,
    Started,
    /// Something waits for a commit, and the store already has everything. The commit counts as durable.
    NothingToWrite,
}

pub(super) struct Commits {
    staged: Vec<Change>,
    deferred: Vec<Deferred>,
    /// What waits for the commit in flight, if there is one.
    in_flight: Option<Vec<Deferred>>,
    started: u64,
    /// Nearly every commit changes this record several times, so it is staged once, at the start.
    history: History,
    has_history_changed: bool,
    /// The urgency of whatever is staged or deferred from now on.
    pub(super) urgency: Urgency,
    /// The most urgent of what has come since `due` was last set.
    most_urgent: Option<Urgency>,
    /// When the next commit starts.
    due: Option<MonoTime>,
}

impl Commits {
    pub(super) fn new(history: History) -> Self {
        Self {
            staged: Vec::new(),
            deferred: Vec::new(),
            in_flight: None,
            started: 0,
            history,
            has_history_changed: false,
            urgency: Urgency::AT_ONCE,
            most_urgent: None,
            due: None,
        }
    }

    pub(super) fn stage(&mut self, change: Change) {
        self.note_urgency();
        self.staged.push(change);
    }

    pub(super) fn defer(&mut self, deferred: Deferred) {
        self.note_urgency();
        self.deferred.push(deferred);
    }

    pub(super) fn history_mut(&mut self) -> &mut History {
        self.note_urgency();
        self.has_history_changed = true;
        &mut self.history
    }

    fn note_urgency(&mut self) {
        self.most_urgent = Some(self.most_urgent.map_or(self.urgency, |it| it.min(self.urgency)));
    }

    pub(super) fn next_number(&self) -> u64 {
        self.started + 1
    }

    pub(super) fn is_durable(&self, number: u64) -> bool {
        number < self.started || (number == self.started && self.in_flight.is_none())
    }

    pub(super) fn has_room(&self) -> bool {
        self.staged.len() + self.deferred.len() < MAX_STAGED
    }

    pub(super) fn poll_timeout(&self) -> Option<MonoTime> {
        self.due
    }

    pub(super) fn start(&mut self, now: MonoTime, effects: &mut VecDeque<Effect>) -> CommitStart {
        if self.in_flight.is_some() {
            return CommitStart::None;
        }
        if take(&mut self.has_history_changed) {
            self.staged.push(HISTORY.put((), &self.history));
        }
        if self.staged.is_empty() && self.deferred.is_empty() {
            return CommitStart::None;
        }
        let newly_due = self.most_urgent.take().map(|urgency| now.plus_ms(urgency.within_ms));
        self.due = self.due.into_iter().chain(newly_due).min();
        if self.due.is_some_and(|due| now < due) && self.staged.len() < ENOUGH_STAGED {
            return CommitStart::None;
        }
        self.due = None;
        self.started += 1;
        self.in_flight = Some(take(&mut self.deferred));
        if self.staged.is_empty() {
            return CommitStart::NothingToWrite;
        }
        effects.push_back(Effect::Commit(take(&mut self.staged)));
        CommitStart::Started
    }

    pub(super) fn finish(&mut self) -> Vec<Deferred> {
        self.in_flight.take().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::MASTERS;

    #[test]
    fn what_is_staged_during_a_commit_waits_for_the_next() {
        let mut commits = Commits::new(History::default());
        let mut effects = VecDeque::new();
        assert_eq!(commits.start(MonoTime::ZERO, &mut effects), CommitStart::None);
        commits.stage(MASTERS.delete(1));
        assert_eq!(commits.start(MonoTime::ZERO, &mut effects), CommitStart::Started);

        commits.defer(Deferred::Event(Event::MastersStored));
        assert_eq!(commits.start(MonoTime::ZERO, &mut effects), CommitStart::None);
        assert!(commits.finish().is_empty());
        assert_eq!(commits.start(MonoTime::ZERO, &mut effects), CommitStart::NothingToWrite);
        assert_eq!(commits.finish().len(), 1);
        assert_eq!(effects.len(), 1);
    }

    #[test]
    fn what_can_wait_does_so_until_it_is_due_or_something_urgent_comes() {
        let mut commits = Commits::new(History::default());
        let mut stage_and_start = |within_ms, ms| {
            commits.urgency = Urgency { within_ms };
            commits.stage(MASTERS.delete(1));
            let has_started =
                commits.start(MonoTime::from_ms(ms), &mut VecDeque::new()) == CommitStart::Started;
            commits.finish();
            (has_started, commits.poll_timeout().map(MonoTime::as_ms))
        };
        assert_eq!(stage_and_start(100, 100), (false, Some(200)));
        assert_eq!(stage_and_start(100, 199), (false, Some(200)));
        assert_eq!(stage_and_start(100, 200), (true, None));
        assert_eq!(stage_and_start(100, 201), (false, Some(301)));
        assert_eq!(stage_and_start(5, 202), (false, Some(207)));
        assert_eq!(stage_and_start(0, 203), (true, None));
    }
}
