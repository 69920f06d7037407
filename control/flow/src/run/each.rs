//! Takes each host of a set through a block, in a lane of its own.

use std::collections::BTreeSet;

use covey_report::{Status, StepStatus};
use covey_spec::Amount;

use super::job::NO_HOSTS;
use super::record::{Key, Record};
use super::walk::{StepProgress, Walk};
use crate::options::Command;
use crate::results::StepResults;

/// The most lanes that run at once. Every event walks all of them.
const MAX_OPEN: u32 = 256;
/// The limit on an `each`'s hosts times its steps, since each such pair has a record in memory.
const MAX_RECORDS: usize = 500_000;
/// A walk opens no more lanes once it has logged this many entries. Steps that need no job end at once,
/// and a long `each` of those must not keep the master from its other work.
const MAX_ENTRIES_PER_WALK: usize = 2000;

/// The progress of a running `each`. It is not stored: after a restart it catches up with the records.
pub(super) struct Lanes {
    fanout: u32,
    max_errors: Amount,
    /// The first lane that has been neither opened nor passed over.
    next: u32,
    open: BTreeSet<u32>,
    begun: u32,
    failed: u32,
    /// The combined progress of the lanes that have ended.
    progress: StepProgress,
}

impl Walk<'_> {
    pub(super) fn begin_each(&mut self, key: Key, command: &Command, record: Record) {
        let steps = self.flow.within(key.step).len();
        let chosen = if record.lanes.is_empty() {
            let prepared = self.values(key).prepare(command);
            prepared.and_then(|prepared| self.context.select_hosts(prepared.start))
        } else {
            Ok(record.lanes.clone())
        };
        let fail = |error| {
            record.ended(StepStatus::Failed, Some(format!("{}: {error}", self.node(key).title())))
        };
        let record = match chosen {
            Ok(lanes) if lanes.is_empty() => record.ended(StepStatus::Skipped, None),
            Ok(lanes) if lanes.len() * steps > MAX_RECORDS => fail(format!(
                "an `each` of this length can have at most {} hosts; use --batch on its steps",
                MAX_RECORDS / steps
            )),
            Ok(lanes) => Record { lanes, ..record },
            Err(error) => fail(error),
        };
        let hosts = record.lanes.len() as u32;
        let note = (record.status == StepStatus::Skipped).then(|| NO_HOSTS.into());
        self.write(key, record, |step| {
            step.hosts = Some(hosts);
            step.note = note;
        });
    }

    pub(super) fn drive_each(&mut self, key: Key, command: &Command) {
        let mut lanes =
            self.state.lanes.remove(&key.step).unwrap_or_else(|| self.new_lanes(command));
        let count = self.state.records[&key].lanes.len() as u32;
        for lane in lanes.open.clone() {
            self.walk_lane(key, lane, &mut lanes);
        }
        while lanes.next < count {
            let lane = lanes.next;
            let has_begun = self
                .state
                .records
                .get(&Key { lane: Some(lane), ..key })
                .is_some_and(|it| it.attempt > 0);
            let is_over =
                self.is_stopped(key) || f64::from(lanes.failed) > lanes.max_errors.of(lanes.begun);
            if !has_begun && !is_over && lanes.open.len() as u32 >= lanes.fanout {
                break;
            }
            if self.state.unsaved.len() > MAX_ENTRIES_PER_WALK {
                self.wake_at(self.now);
                break;
            }
            lanes.next += 1;
            if !has_begun
                && self.context.is_revoked(self.state.records[&key].lanes[lane as usize].0)
            {
                continue;
            }
            if has_begun || !is_over {
                lanes.begun += 1;
                self.walk_lane(key, lane, &mut lanes);
            } else {
                lanes.progress = lanes.progress.and(StepProgress::Stopped);
            }
        }
        if lanes.next == count && lanes.open.is_empty() {
            self.end_each(key, lanes);
        } else {
            self.state.lanes.insert(key.step, lanes);
        }
    }

    fn new_lanes(&self, command: &Command) -> Lanes {
        let options =
            self.flow.outline_request(command).map(|it| it.request.options).unwrap_or_default();
        Lanes {
            fanout: options.fanout.unwrap_or(MAX_OPEN).min(MAX_OPEN),
            max_errors: options.max_errors.unwrap_or(Amount::Hosts(0)),
            next: 0,
            open: BTreeSet::new(),
            begun: 0,
            failed: 0,
            progress: StepProgress::Passed,
        }
    }

    fn walk_lane(&mut self, each: Key, lane: u32, lanes: &mut Lanes) {
        let key = Key { lane: Some(lane), ..each };
        let progress = match self.step(key) {
            StepProgress::Running => {
                lanes.open.insert(lane);
                return;
            }
            StepProgress::Failed(error) => {
                lanes.failed += 1;
                StepProgress::Failed(format!(
                    "for {}, {error}",
                    self.state.host_of(self.flow, key).unwrap_or_default()
                ))
            }
            progress => progress,
        };
        lanes.open.remove(&lane);
        lanes.progress = std::mem::replace(&mut lanes.progress, StepProgress::Passed).and(progress);
    }

    fn end_each(&mut self, key: Key, Lanes { progress, failed, .. }: Lanes) {
        let record = &self.state.records[&key];
        let status = |lane| match self
            .state
            .records
            .get(&Key { lane: Some(lane), ..key })
            .map(|it| it.status)
        {
            Some(StepStatus::Ok) => Status::Ok,
            Some(StepStatus::Failed) => Status::Failed,
            Some(StepStatus::Cancelled) => Status::Cancelled,
            _ => Status::Skipped,
        };
        let results = StepResults::of(
            (0..).zip(&record.lanes).map(|(lane, (host, _))| (*host, status(lane))),
        );
        let record = match progress {
            StepProgress::Failed(error) if failed > 1 => record
                .ended(StepStatus::Failed, Some(format!("{error}; and for {} more", failed - 1))),
            StepProgress::Failed(error) => record.ended(StepStatus::Failed, Some(error)),
            StepProgress::Stopped => record.ended(StepStatus::Cancelled, None),
            StepProgress::Passed | StepProgress::Running => record.ended(StepStatus::Ok, None),
        };
        let counts = results.counts();
        self.write(key, Record { results, ..record }, |step| step.counts = Some(counts));
    }
}
