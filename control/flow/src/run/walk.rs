//! One walk through the tree: sequences, branches, conditions and waits.

use covey_report::{Step, StepStatus, plain_text};
use covey_types::Timestamp;

use super::FlowContext;
use super::record::{Change, Key, Record, RunState, StopLevel, is_leaf};
use super::values::Values;
use crate::condition::Condition;
use crate::tree::{Again, Block, Flow, Kind, Node};

/// How far a step has come, for the block that it is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum StepProgress {
    Running,
    Passed,
    Failed(String),
    /// A stop has cut it short, or has kept it from beginning.
    Stopped,
}

impl StepProgress {
    /// Of two things that must both end. The first failure is the one that is told.
    pub(super) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Running, _) | (_, Self::Running) => Self::Running,
            (failed @ Self::Failed(_), _) | (_, failed @ Self::Failed(_)) => failed,
            (Self::Passed, went) | (went, _) => went,
        }
    }
}

pub(super) struct Walk<'a> {
    pub(super) flow: &'a Flow,
    pub(super) book: &'a mut RunState,
    pub(super) world: &'a mut dyn FlowContext,
    pub(super) now: Timestamp,
    pub(super) wake: Option<Timestamp>,
    pub(super) has_aborted: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        flow: &'a Flow,
        book: &'a mut RunState,
        world: &'a mut dyn FlowContext,
        now: Timestamp,
    ) -> Self {
        Self { flow, book, world, now, wake: None, has_aborted: false }
    }

    pub(super) fn step(&mut self, key: Key) -> StepProgress {
        let node = self.node(key);
        let (status, attempt, due) = self
            .book
            .records
            .get(&key)
            .map_or((StepStatus::Retrying, 0, None), |it| (it.status, it.attempt, it.due));
        let is_stopped = self.is_stopped(key);
        match status {
            _ if status.has_ended() => {}
            StepStatus::Retrying if is_stopped && attempt == 0 => return StepProgress::Stopped,
            StepStatus::Retrying | StepStatus::Paused if is_stopped => {
                self.end(key, StepProgress::Stopped)
            }
            StepStatus::Retrying if due.is_some_and(|due| !self.has_come(due)) => {}
            StepStatus::Retrying => {
                self.begin(key);
                self.resume(key);
            }
            _ => self.resume(key),
        }
        let is_tried = node.is_tried && key.lane.is_some() == node.each.is_some();
        match self
            .book
            .records
            .get(&key)
            .map(|it| (it.status, it.error.as_deref().unwrap_or_default()))
        {
            Some((StepStatus::Ok | StepStatus::Skipped, _)) => StepProgress::Passed,
            Some((StepStatus::Failed, _)) if is_tried => StepProgress::Passed,
            Some((StepStatus::Failed, error)) if is_leaf(node) => {
                StepProgress::Failed(format!("{}: {error}", node.title()))
            }
            Some((StepStatus::Failed, error)) => StepProgress::Failed(error.into()),
            Some((StepStatus::Cancelled, _)) => StepProgress::Stopped,
            _ => StepProgress::Running,
        }
    }

    fn begin(&mut self, key: Key) {
        let record = self.book.records.get(&key).cloned().unwrap_or_default().next_try(self.now);
        match &self.node(key).kind {
            Kind::Job(command) => self.begin_job(key, command, record),
            Kind::Each(command, _) if key.lane.is_none() => self.begin_each(key, command, record),
            Kind::If(arms) => self.begin_if(key, arms, record),
            Kind::Confirm(text) => {
                let note =
                    Some(plain_text(&self.values(key).message(text))).filter(|it| !it.is_empty());
                self.write(key, Record { status: StepStatus::Paused, ..record }, |step| {
                    step.note = note
                });
            }
            Kind::Abort(text) => {
                let (line, text) =
                    (self.node(key).at.line, plain_text(&self.values(key).message(text)));
                let reason = format!(
                    "aborted at line {line}{}{text}",
                    if text.is_empty() { "" } else { ": " }
                );
                self.write(key, record.ended(StepStatus::Failed, Some(reason.clone())), |_| ());
                if self.book.stop.is_none() {
                    self.book.log(self.flow, Change::Stop(StopLevel::Abort, reason), None);
                    self.has_aborted = true;
                }
            }
            _ => self.write(key, record, |_| ()),
        }
    }

    /// A resumed run keeps to the arm that was chosen.
    fn begin_if(&mut self, key: Key, arms: &[(Option<Condition>, Block)], record: Record) {
        let values = self.values(key);
        let holds = |(at, (condition, _)): (usize, &(Option<Condition>, Block))| {
            let holds = condition
                .as_ref()
                .map_or(Ok(true), |it| it.holds(&|name, test| values.test(name, test)));
            holds.map(|it| it.then_some(at)).transpose()
        };
        let record = match record.arm.map(Ok).or_else(|| arms.iter().enumerate().find_map(holds)) {
            Some(Ok(arm)) => Record { arm: Some(arm), ..record },
            Some(Err(error)) => record
                .ended(StepStatus::Failed, Some(format!("{}: {error}", self.node(key).title()))),
            None => record.ended(StepStatus::Skipped, None),
        };
        let note = match (record.status, record.arm) {
            (StepStatus::Skipped, _) => Some("it does not hold".into()),
            (_, Some(arm @ 1..)) if arms[arm].0.is_some() => {
                Some(format!("its `else if` number {arm} holds"))
            }
            (_, Some(1..)) => Some("it takes its `else`".into()),
            _ => None,
        };
        self.write(key, record, |step| step.note = note);
    }

    fn resume(&mut self, key: Key) {
        let Some(&Record { status: StepStatus::Running, began, arm, .. }) =
            self.book.records.get(&key)
        else {
            return;
        };
        let went = match &self.node(key).kind {
            Kind::Job(_) => return self.tend_job(key),
            Kind::Each(command, _) if key.lane.is_none() => return self.tend_each(key, command),
            Kind::Block(block) | Kind::Finally(block) | Kind::Each(_, block) => {
                self.block(key, block, false)
            }
            Kind::Parallel(block) => self.block(key, block, true),
            Kind::If(arms) => arm
                .and_then(|arm| arms.get(arm))
                .map_or(StepProgress::Passed, |arm| self.block(key, &arm.1, false)),
            Kind::Wait(_) if self.is_stopped(key) => StepProgress::Stopped,
            Kind::Wait(ms) if self.has_come(began.plus_ms(*ms)) => StepProgress::Passed,
            Kind::Wait(_) | Kind::Confirm(_) | Kind::Abort(_) => StepProgress::Running,
        };
        self.end(key, went);
    }

    fn block(&mut self, key: Key, block: &Block, is_parallel: bool) -> StepProgress {
        let mut went = StepProgress::Passed;
        for &step in &block.steps {
            if is_parallel || went == StepProgress::Passed {
                went = went.and(self.step(key.at(step)));
            }
        }
        match (
            block.finally.filter(|_| went != StepProgress::Running).map(|it| self.step(key.at(it))),
            went,
        ) {
            (Some(StepProgress::Failed(second)), StepProgress::Failed(first)) => {
                StepProgress::Failed(format!("{first}; then, in `finally`, {second}"))
            }
            (finally, went) => went.and(finally.unwrap_or(StepProgress::Passed)),
        }
    }

    fn end(&mut self, key: Key, went: StepProgress) {
        let (status, error) = match went {
            StepProgress::Running => return,
            StepProgress::Passed => (StepStatus::Ok, None),
            StepProgress::Failed(error) => (StepStatus::Failed, Some(error)),
            StepProgress::Stopped => (StepStatus::Cancelled, None),
        };
        let mut record = Record { job: None, ..self.book.records[&key].ended(status, error) };
        if let Again::Times { retries, every_ms } = self.node(key).again
            && status == StepStatus::Failed
            && record.attempt <= retries
            && !self.is_stopped(key)
        {
            (record.status, record.due) = (StepStatus::Retrying, Some(self.now.plus_ms(every_ms)));
            self.wake_at(self.now.plus_ms(every_ms));
        }
        self.write(key, record, |_| ());
    }

    pub(super) fn write(&mut self, key: Key, record: Record, add: impl FnOnce(&mut Step)) {
        self.book.write(self.flow, self.now, key, record, add);
    }

    /// If it has not, the run is woken then.
    pub(super) fn has_come(&mut self, time: Timestamp) -> bool {
        (time > self.now).then(|| self.wake_at(time)).is_none()
    }

    pub(super) fn wake_at(&mut self, time: Timestamp) {
        self.wake = Some(self.wake.map_or(time, |it| it.min(time)));
    }

    pub(super) fn is_stopped(&self, key: Key) -> bool {
        self.book.stop_for(self.node(key), StopLevel::Hold).is_some()
    }

    pub(super) fn node(&self, key: Key) -> &'a Node {
        &self.flow.steps[key.step]
    }

    pub(super) fn values(&self, key: Key) -> Values<'_> {
        Values { flow: self.flow, book: self.book, key }
    }
}
