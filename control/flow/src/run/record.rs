//! What a run knows of its steps, and the log by which that is stored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;

use covey_report::{Event, Step, StepStatus, Summary, Tag, Tagged, plain_text};
use covey_types::{HostId, JobId, Timestamp};
use serde::{Deserialize, Serialize};

use super::each::Lanes;
use crate::ends::StepResults;
use crate::tree::{Flow, Kind, Node, ROOT, StepId};

/// A step, and in an `each` the place of its host. The `each` itself has a record with no lane,
/// and one for each host's way through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Key {
    pub(super) step: StepId,
    pub(super) lane: Option<u32>,
}

impl Key {
    pub(super) const ROOT: Self = Self { step: ROOT, lane: None };

    pub(super) fn at(self, step: StepId) -> Self {
        Self { step, ..self }
    }

    /// Another step, in this key's lane if both are in one `each`.
    pub(super) fn beside(self, flow: &Flow, step: StepId) -> Self {
        let each = flow.steps[step].each;
        Self {
            step,
            lane: self.lane.filter(|_| each.is_some() && each == flow.steps[self.step].each),
        }
    }

    /// What it knows of another step: one record, or one for each lane of an `each` that it is not in.
    pub(super) fn sees(self, flow: &Flow, step: StepId) -> RangeInclusive<Self> {
        let key = self.beside(flow, step);
        if flow.steps[step].each.is_some() { key.lanes() } else { key..=key }
    }

    /// Itself if it has a lane, and else with its step's key in every lane.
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
    /// When its next try begins.
    #[serde(rename = "due_ms", skip_serializing_if = "Option::is_none")]
    pub(super) due: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) job: Option<JobId>,
    /// The one that an `if` has chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) arm: Option<usize>,
    /// The hosts of an `each`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) lanes: Vec<(HostId, String)>,
    #[serde(skip_serializing_if = "StepResults::is_empty")]
    pub(super) ends: StepResults,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<String>,
}

impl Record {
    pub(super) fn ended(&self, status: StepStatus, error: Option<String>) -> Self {
        Self { status, error, due: None, ..self.clone() }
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

/// From the mildest. Each lets no further step begin, but for those of a `finally`.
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
    /// Its place in the log, from zero.
    pub number: u32,
    /// What followers are told of it.
    pub event: Option<Tagged>,
    pub(super) change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Change {
    /// With the results of a job that has just ended.
    Step(Key, Record, Option<Summary>),
    Stop(StopLevel, String),
}

#[derive(Default)]
pub(super) struct RunState {
    pub(super) records: BTreeMap<Key, Record>,
    pub(super) stop: Option<(StopLevel, String)>,
    pub(super) counts: Summary,
    pub(super) entries: u32,
    pub(super) unsaved: VecDeque<LogEntry>,
    /// These three follow from the records.
    pub(super) jobs: BTreeMap<JobId, Key>,
    pub(super) paused: BTreeSet<Key>,
    pub(super) lanes: BTreeMap<StepId, Lanes>,
    /// The hosts that started a labelled step in earlier tries of a block around it.
    pub(super) started_before: BTreeMap<Key, BTreeSet<HostId>>,
}

impl RunState {
    /// `add` puts in the event what the record does not have.
    pub(super) fn write(
        &mut self,
        flow: &Flow,
        now: Timestamp,
        key: Key,
        mut record: Record,
        add: impl FnOnce(&mut Step),
    ) {
        let node = &flow.steps[key.step];
        let is_lane = key.lane.is_some() && node.each.is_none();
        // A stop may have cut off a part of it, and `try` must not pass that off as done.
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
        let (tag, counts) = (
            Some(Tag { step: node.name.clone(), each, job: record.job }),
            step.counts.filter(|_| record.job.is_some()),
        );
        let event = (key != Key::ROOT && record.attempt > 0)
            .then_some(Tagged { event: Event::Step(step), tag });
        self.log(flow, Change::Step(key, record, counts), event);
    }

    pub(super) fn log(&mut self, flow: &Flow, change: Change, event: Option<Tagged>) {
        self.unsaved.push_back(LogEntry { number: self.entries, event, change: change.clone() });
        self.apply(flow, change);
    }

    pub(super) fn apply(&mut self, flow: &Flow, change: Change) {
        self.entries += 1;
        let (key, record, counts) = match change {
            Change::Stop(stop, reason) => return self.stop = Some((stop, reason)),
            Change::Step(key, record, counts) => (key, record, counts),
        };
        self.counts.add_all(counts.unwrap_or_default());
        match (record.job, record.status) {
            (Some(job), StepStatus::Running) => _ = self.jobs.insert(job, key),
            (Some(job), _) => _ = self.jobs.remove(&job),
            (None, StepStatus::Paused) => _ = self.paused.insert(key),
            (None, _) => _ = self.paused.remove(&key),
        }
        let is_running = record.status.is_running();
        let old = self.records.insert(key, record);
        if is_running && old.is_some_and(|it| it.status == StepStatus::Retrying && it.attempt > 0) {
            self.forget_inside(flow, key);
        }
    }

    /// A block that is tried again starts afresh.
    fn forget_inside(&mut self, flow: &Flow, key: Key) {
        for step in flow.within(key.step).skip(1) {
            self.lanes.remove(&step);
            let keys = Vec::from_iter(self.records_of(step, key.lane).map(|(&key, _)| key));
            for key in keys {
                let record = self.records.remove(&key).filter(|_| flow.steps[step].is_labelled);
                if let Some(record) = record {
                    self.started_before.entry(key).or_default().extend(record.ends.started());
                }
            }
        }
    }

    /// A step's record in one lane, or else all that it has.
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
        self.stop.as_ref().filter(|(stop, _)| *stop >= least).map(|(_, reason)| reason.as_str())
    }
}

/// Its own error is the cause, and not that of a step inside it.
pub(super) fn is_leaf(node: &Node) -> bool {
    matches!(node.kind, Kind::Job(_) | Kind::Wait(_) | Kind::Confirm(_))
}
