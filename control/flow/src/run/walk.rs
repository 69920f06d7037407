//! One walk through the tree: sequences, branches, conditions and waits.

use covey_report::{Step, StepStatus, plain_text};
use covey_types::Timestamp;

use super::FlowContext;
use super::record::{Change, Key, Record, RunState, StopLevel, is_leaf};
use super::values::Values;

use crate::ast::{Arm, Block, Flow, Kind, Node, Retry};

/// How far a step has come, for the block that it is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum StepProgress {
    Running,
    Passed,
    Failed(String),
    /// A stop has cut the step short, or has kept it from beginning.
    Stopped,
}

impl StepProgress {
    /// The progress of two steps that must both end. If both fail, the first one's error is reported.
    pub(super) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Running, _) | (_, Self::Running) => Self::Running,
            (failed @ Self::Failed(_), _) | (_, failed @ Self::Failed(_)) => failed,
            (Self::Passed, progress) | (progress, _) => progress,
        }
    }
}

/// How a block's steps are run.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Sequential,
    Parallel,
}

pub(super) struct Walk<'a> {
    pub(super) flow: &'a Flow,
    pub(super) state: &'a mut RunState,
    pub(super) context: &'a mut dyn FlowContext,
    pub(super) now: Timestamp,
    pub(super) wake: Option<Timestamp>,
    pub(super) has_aborted: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        flow: &'a Flow,
        state: &'a mut RunState,
        context: &'a mut dyn FlowContext,
        now: Timestamp,
    ) -> Self {
        Self { flow, state, context, now, wake: None, has_aborted: false }
    }

    /// Takes a step as far as it can go now, and says how far that is.
    pub(super) fn step(&mut self, key: Key) -> StepProgress {
        // A step with no record is like one that waits for its first try.
        let (status, attempt, due) = match self.state.records.get(&key) {
            Some(record) => (record.status, record.attempt, record.due),
            None => (StepStatus::Retrying, 0, None),
        };
        let is_stopped = self.is_stopped(key);
        match status {
            _ if status.has_ended() => {}
            StepStatus::Retrying if is_stopped && attempt == 0 => return StepProgress::Stopped,
            StepStatus::Retrying | StepStatus::Paused if is_stopped => {
                self.end(key, StepProgress::Stopped)
            }
            StepStatus::Retrying if due.is_some_and(|due| !self.is_due_or_wake(due)) => {}
            StepStatus::Retrying => {
                self.begin(key);
                self.drive(key);
            }
            _ => self.drive(key),
        }
        self.progress(key)
    }

    /// What a step's record means for the block that the step is in.
    fn progress(&self, key: Key) -> StepProgress {
        let Some(record) = self.state.records.get(&key) else { return StepProgress::Running };
        let node = self.node(key);
        let error = record.error.as_deref().unwrap_or_default();
        match record.status {
            StepStatus::Ok | StepStatus::Skipped => StepProgress::Passed,
            StepStatus::Failed if node.is_tried && !key.is_lane(self.flow) => StepProgress::Passed,
            StepStatus::Failed if is_leaf(node) => {
                StepProgress::Failed(format!("{}: {error}", node.title()))
            }
            StepStatus::Failed => StepProgress::Failed(error.into()),
            StepStatus::Cancelled => StepProgress::Stopped,
            StepStatus::Running | StepStatus::Retrying | StepStatus::Paused => {
                StepProgress::Running
            }
        }
    }

    fn begin(&mut self, key: Key) {
        let record = self.state.records.get(&key).cloned().unwrap_or_default().next_try(self.now);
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
                let line = self.node(key).at.line;
                let text = plain_text(&self.values(key).message(text));
                let reason = format!(
                    "aborted at line {line}{}{text}",
                    if text.is_empty() { "" } else { ": " }
                );
                self.write(key, record.ended(StepStatus::Failed, Some(reason.clone())), |_| ());
                if self.state.stop.is_none() {
                    self.state.log(self.flow, Change::Stop(StopLevel::Abort, reason), None);
                    self.has_aborted = true;
                }
            }
            _ => self.write(key, record, |_| ()),
        }
    }

    fn begin_if(&mut self, key: Key, arms: &[Arm], record: Record) {
        // A resumed run keeps to the arm that was chosen.
        let chosen = match record.arm {
            Some(arm) => Ok(Some(arm)),
            None => self.choose_arm(key, arms),
        };
        let record = match chosen {
            Ok(Some(arm)) => Record { arm: Some(arm), ..record },
            Ok(None) => record.ended(StepStatus::Skipped, None),
            Err(error) => {
                let error = format!("{}: {error}", self.node(key).title());
                record.ended(StepStatus::Failed, Some(error))
            }
        };
        let note = match (record.status, record.arm) {
            (StepStatus::Skipped, _) => {
                Some("its condition is false, so its steps do not run".into())
            }
            (_, Some(arm @ 1..)) if arms[arm].condition.is_some() => {
                Some(format!("its `else if` number {arm} holds"))
            }
            (_, Some(1..)) => Some("it takes its `else`".into()),
            _ => None,
        };
        self.write(key, record, |step| step.note = note);
    }

    /// The index of the first arm whose condition holds.
    fn choose_arm(&self, key: Key, arms: &[Arm]) -> Result<Option<usize>, String> {
        let values = self.values(key);
        for (index, arm) in arms.iter().enumerate() {
            let Some(condition) = &arm.condition else { return Ok(Some(index)) };
            if condition.holds(&|name, test| values.test(name, test))? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// Moves a running step on, and ends it if it is done.
    fn drive(&mut self, key: Key) {
        let Some(&Record { status: StepStatus::Running, began, arm, .. }) =
            self.state.records.get(&key)
        else {
            return;
        };
        let progress = match &self.node(key).kind {
            Kind::Job(_) => return self.drive_job(key),
            Kind::Each(command, _) if key.lane.is_none() => return self.drive_each(key, command),
            Kind::Block(block) | Kind::Finally(block) | Kind::Each(_, block) => {
                self.block(key, block, Order::Sequential)
            }
            Kind::Parallel(block) => self.block(key, block, Order::Parallel),
            Kind::If(arms) => match arm.and_then(|arm| arms.get(arm)) {
                Some(arm) => self.block(key, &arm.block, Order::Sequential),
                None => StepProgress::Passed,
            },
            Kind::Wait(_) if self.is_stopped(key) => StepProgress::Stopped,
            Kind::Wait(ms) if self.is_due_or_wake(began.plus_ms(*ms)) => StepProgress::Passed,
            Kind::Wait(_) | Kind::Confirm(_) | Kind::Abort(_) => StepProgress::Running,
        };
        self.end(key, progress);
    }

    fn block(&mut self, key: Key, block: &Block, order: Order) -> StepProgress {
        let mut progress = StepProgress::Passed;
        for &step in &block.steps {
            if order == Order::Parallel || progress == StepProgress::Passed {
                progress = progress.and(self.step(key.at(step)));
            }
        }
        let Some(finally) = block.finally else { return progress };
        if progress == StepProgress::Running {
            return progress;
        }
        match (progress, self.step(key.at(finally))) {
            (StepProgress::Failed(first), StepProgress::Failed(second)) => {
                StepProgress::Failed(format!("{first}; then, in `finally`, {second}"))
            }
            (progress, cleanup) => progress.and(cleanup),
        }
    }

    fn end(&mut self, key: Key, progress: StepProgress) {
        let (status, error) = match progress {
            StepProgress::Running => return,
            StepProgress::Passed => (StepStatus::Ok, None),
            StepProgress::Failed(error) => (StepStatus::Failed, Some(error)),
            StepProgress::Stopped => (StepStatus::Cancelled, None),
        };
        let mut record = Record { job: None, ..self.state.records[&key].ended(status, error) };
        if let Retry::Times { retries, every_ms } = self.node(key).retry
            && status == StepStatus::Failed
            && record.attempt <= retries
            && !self.is_stopped(key)
        {
            let due = self.now.plus_ms(every_ms);
            record.status = StepStatus::Retrying;
            record.due = Some(due);
            self.wake_at(due);
        }
        self.write(key, record, |_| ());
    }

    pub(super) fn write(&mut self, key: Key, record: Record, add: impl FnOnce(&mut Step)) {
        self.state.write(self.flow, self.now, key, record, add);
    }

    /// Says whether a time has come. If it has not, the run is woken when it does.
    pub(super) fn is_due_or_wake(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.wake_at(time);
            return false;
        }
        true
    }

    pub(super) fn wake_at(&mut self, time: Timestamp) {
        self.wake = Some(self.wake.map_or(time, |it| it.min(time)));
    }

    pub(super) fn is_stopped(&self, key: Key) -> bool {
        self.state.stop_for(self.node(key), StopLevel::Hold).is_some()
    }

    pub(super) fn node(&self, key: Key) -> &'a Node {
        &self.flow.steps[key.step]
    }

    pub(super) fn values(&self, key: Key) -> Values<'_> {
        Values { flow: self.flow, state: self.state, key }
    }
}
