//! What a run knows of its steps, and the log by which that is stored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;

use covey_report::{Event, Step, StepStatus, Summary, Tag, Tagged, plain_text};
use covey_types::{HostId, JobId, Timestamp};
use serde::{Deserialize, Serialize};

use super::each::Lanes;
use super::values::Values;
use crate::ast::{Flow, Kind, Node, ROOT, StepId};
use crate::results::StepResults;

/// Names a record: a step and, inside an `each`, a lane. A lane is one host's way through the `each`,
/// numbered by the host's index. The `each` itself has a record with no lane, and one for each lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Key {
    pub(super) step: StepId,
    pub(super) lane: Option<u32>,
}

impl Key {
    pub(super) const ROOT: Self = Self { step: ROOT, lane: None };

    /// Whether this names a lane itself, and not a step inside one.
    pub(super) fn is_lane(self, flow: &Flow) -> bool {
        self.lane.is_some() && flow.steps[self.step].each.is_none()
    }

    pub(super) fn at(self, step: StepId) -> Self {
        Self { step, ..self }
    }

    /// The key of another step, in this key's lane if both steps are in the same `each`.
    pub(super) fn beside(self, flow: &Flow, step: StepId) -> Self {
        let each = flow.steps[step].each;
        Self {
            step,
            lane: self.lane.filter(|_| each.is_some() && each == flow.steps[self.step].each),
        }
    }

    /// The records of another step that this key's step can read. That is one record, or all the lanes'
    /// if the other step is in an `each` and this one is not.
    pub(super) fn sees(self, flow: &Flow, step: StepId) -> RangeInclusive<Self> {
        let key = self.beside(flow, step);
        if flow.steps[step].each.is_some() { key.lanes() } else { key..=key }
    }

    /// This key alone if it has a lane. Otherwise this key, and its step's key in every lane.
    pub(super) fn lanes(self) -> RangeInclusive<Self> {
        self..=Self { lane: self.lane.or(Some(u32::MAX)), ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub(super) status: StepStatus,
    /// Zero for a step that a resumed run has yet to take up again.
    pub(super) attempt: u32,
    /// When the step's first try began. This and `due` are by the run's clock in memory, and by the wall clock in the log.
    #[serde(rename = "began_ms")]
    pub(super) began: Timestamp,
    /// When the step's next try begins.
    #[serde(rename = "due_ms", skip_serializing_if = "Option::is_none")]
    pub(super) due: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) job: Option<JobId>,
    /// The version that the step's action waits for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) awaited: Option<String>,
    /// The index of the arm that an `if` has chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) arm: Option<usize>,
    /// The hosts of an `each`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) lanes: Vec<(HostId, String)>,
    #[serde(rename = "ends", skip_serializing_if = "StepResults::is_empty")]
    pub(super) results: StepResults,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<String>,
}

impl Record {
    pub(super) fn ended(&self, status: StepStatus, error: Option<String>) -> Self {
        Self { status, error, due: None, ..self.clone() }
    }

    /// The record of a wave's first lane, once the pause before it is over.
    pub(super) fn after_pause(now: Timestamp) -> Self {
        Self { status: StepStatus::Retrying, due: Some(now), ..Self::default() }
    }

    pub(super) fn next_try(&self, now: Timestamp) -> Self {
        let began = if self.attempt == 0 { now } else { self.began };
        Self {
            attempt: self.attempt + 1,
            began,
            job: None,
            ..self.ended(StepStatus::Running, None)
        }
    }
}

/// How hard a run is stopped, from the mildest. At every level no further step begins, except in a `finally`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopLevel {
    Hold,
    Abort,
    /// Running jobs are cancelled too.
    Cancel,
    /// No `finally` is spared.
    Kill,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    /// The entry's index in the log.
    pub number: u32,
    /// The event that the flow's subscribers get for this entry.
    pub event: Option<Tagged>,
    pub(super) change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Change {
    /// A step's new record, with the counts of its job if that has just ended.
    Step(Key, Record, Option<Summary>),
    Stop(StopLevel, String),
}

#[derive(Clone)]
pub(super) struct Stop {
    pub(super) level: StopLevel,
    pub(super) reason: String,
}

#[derive(Default)]
pub(super) struct RunState {
    pub(super) records: BTreeMap<Key, Record>,
    pub(super) stop: Option<Stop>,
    pub(super) counts: Summary,
    pub(super) entries: u32,
    pub(super) unsaved: VecDeque<LogEntry>,
    /// The running jobs. This field, `paused` and `lanes` are derived from the records.
    pub(super) jobs: BTreeMap<JobId, Key>,
    /// The steps that wait to be continued, each with the number of the entry that paused it.
    pub(super) paused: BTreeMap<Key, u32>,
    pub(super) lanes: BTreeMap<StepId, Lanes>,
    /// The hosts that started a labelled step in earlier tries of a block around it.
    pub(super) started_before: BTreeMap<Key, BTreeSet<HostId>>,
}

impl RunState {
    /// Logs a step's new record, with an event for it. `add` gives the event what the record does not have.
    pub(super) fn write(
        &mut self,
        flow: &Flow,
        now: Timestamp,
        key: Key,
        mut record: Record,
        add: impl FnOnce(&mut Step),
    ) {
        let node = &flow.steps[key.step];
        let is_lane = key.is_lane(flow);
        // A stop may have cut off a part of the step, and `try` must not pass that off as done.
        let is_stopped = self.stop_for(node, StopLevel::Hold).is_some();
        if record.status == StepStatus::Failed && node.is_tried && !is_lane && is_stopped {
            record.status = StepStatus::Cancelled;
        }
        let each = self.host_of(flow, key).map(String::from);
        let parent = if is_lane { key.step } else { node.parent };
        let mut step = Step {
            status: record.status,
            number: self.entries,
            kind: if is_lane { "host" } else { node.kind_name() }.into(),
            line: node.at.line,
            text: each.clone().filter(|_| is_lane).unwrap_or_else(|| node.text.clone()),
            filled: Values { flow, state: self, key }.filled(&node.text).filter(|_| !is_lane),
            parent: (parent != ROOT).then(|| flow.steps[parent].name.clone()),
            attempt: record.attempt,
            hosts: None,
            counts: None,
            seconds: record.status.has_ended().then(|| now.ms_since(record.began) as f64 / 1000.0),
            error: record.error.as_deref().map(plain_text),
            note: None,
            is_tried: node.is_tried && !is_lane,
            earlier: false,
            values: BTreeMap::new(),
        };
        add(&mut step);
        let tag = Some(Tag { step: node.name.clone(), each, job: record.job });
        let counts = step.counts.filter(|_| record.job.is_some());
        // A lane that has not begun is shown only for its pause, and for being skipped after that.
        let is_shown = record.attempt > 0
            || step.status == StepStatus::Paused
            || (step.status == StepStatus::Skipped && self.paused.contains_key(&key));
        let event =
            (key != Key::ROOT && is_shown).then_some(Tagged { event: Event::Step(step), tag });
        self.log(flow, Change::Step(key, record, counts), event);
    }

    pub(super) fn log(&mut self, flow: &Flow, change: Change, event: Option<Tagged>) {
        self.unsaved.push_back(LogEntry { number: self.entries, event, change: change.clone() });
        self.apply(flow, change);
    }

    pub(super) fn apply(&mut self, flow: &Flow, change: Change) {
        self.entries += 1;
        let (key, record, counts) = match change {
            Change::Stop(level, reason) => {
                self.stop = Some(Stop { level, reason });
                return;
            }
            Change::Step(key, record, counts) => (key, record, counts),
        };
        self.counts.add_all(counts.unwrap_or_default());
        match (record.job, record.status) {
            (Some(job), StepStatus::Running) => _ = self.jobs.insert(job, key),
            (Some(job), _) => _ = self.jobs.remove(&job),
            (None, StepStatus::Paused) => _ = self.paused.insert(key, self.entries),
            (None, _) => _ = self.paused.remove(&key),
        }
        let is_running = record.status.is_running();
        let old = self.records.insert(key, record);
        if is_running && old.is_some_and(|it| it.status == StepStatus::Retrying && it.attempt > 0) {
            self.forget_inside(flow, key);
        }
    }

    /// Drops the records inside a block, so that its next try starts afresh.
    fn forget_inside(&mut self, flow: &Flow, key: Key) {
        for step in flow.within(key.step).skip(1) {
            self.lanes.remove(&step);
            let keys = Vec::from_iter(self.records_of(step, key.lane).map(|(&key, _)| key));
            for key in keys {
                let record = self.records.remove(&key).filter(|_| flow.steps[step].is_labelled);
                if let Some(record) = record {
                    self.started_before.entry(key).or_default().extend(record.results.started());
                }
            }
        }
    }

    /// A step's record in one lane or, with no lane given, all its records.
    pub(super) fn records_of(
        &self,
        step: StepId,
        lane: Option<u32>,
    ) -> impl Iterator<Item = (&Key, &Record)> {
        self.records.range(Key { step, lane }.lanes())
    }

    /// The name of a lane's host.
    pub(super) fn host_of(&self, flow: &Flow, key: Key) -> Option<&str> {
        let each = Key { step: flow.steps[key.step].each.unwrap_or(key.step), lane: None };
        Some(&self.records.get(&each)?.lanes.get(key.lane? as usize)?.1)
    }

    /// Why this step must not go on, if a stop of at least this kind reaches it.
    pub(super) fn stop_for(&self, node: &Node, least: StopLevel) -> Option<&str> {
        let least = if node.is_cleanup { StopLevel::Kill } else { least };
        self.stop.as_ref().filter(|stop| stop.level >= least).map(|stop| stop.reason.as_str())
    }
}

/// Whether a step has no steps inside it, so that its own error is the cause of its failure.
pub(super) fn is_leaf(node: &Node) -> bool {
    matches!(node.kind, Kind::Job(_) | Kind::Wait(_) | Kind::Confirm(_))
}
