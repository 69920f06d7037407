//! Takes each host of a set through a block, in a lane of its own.

use std::collections::BTreeSet;

use covey_report::{Status, StepStatus};
use covey_spec::Amount;

use super::job::NO_HOSTS;
use super::record::{Key, Record};
use super::walk::{StepProgress, Walk};
use crate::ends::StepResults;
use crate::options::Command;

/// Every event walks all the open lanes.
const MAX_OPEN: u32 = 256;
/// Hosts times steps. Each of those has a record in memory.
const MAX_RECORDS: usize = 500_000;
/// Steps that need no job end at once, and must not keep the master from its other work.
const ENTRIES_A_WALK: usize = 2000;

/// It starts empty after a restart, and catches up with the records.
pub(super) struct Lanes {
    fanout: u32,
    max_errors: Amount,
    /// All before it have been opened or passed over.
    next: u32,
    open: BTreeSet<u32>,
    begun: u32,
    failed: u32,
    went: StepProgress,
}

impl Walk<'_> {
    pub(super) fn begin_each(&mut self, key: Key, command: &Command, record: Record) {
        let steps = self.flow.within(key.step).len();
        let chosen = match record.lanes.is_empty() {
            true => self
                .values(key)
                .start(command)
                .and_then(|(start, _)| self.world.select_hosts(start)),
            false => Ok(record.lanes.clone()),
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
        let (hosts, note) = (
            record.lanes.len() as u32,
            (record.status == StepStatus::Skipped).then(|| NO_HOSTS.into()),
        );
        self.write(key, record, |step| (step.hosts, step.note) = (Some(hosts), note));
    }

    pub(super) fn tend_each(&mut self, key: Key, command: &Command) {
        let mut lanes = self.book.lanes.remove(&key.step).unwrap_or_else(|| self.no_lanes(command));
        let count = self.book.records[&key].lanes.len() as u32;
        for lane in lanes.open.clone() {
            self.walk_lane(key, lane, &mut lanes);
        }
        while lanes.next < count {
            let lane = lanes.next;
            let has_begun = self
                .book
                .records
                .get(&Key { lane: Some(lane), ..key })
                .is_some_and(|it| it.attempt > 0);
            let is_over =
                self.is_stopped(key) || f64::from(lanes.failed) > lanes.max_errors.of(lanes.begun);
            if !has_begun && !is_over && lanes.open.len() as u32 >= lanes.fanout {
                break;
            }
            if self.book.unsaved.len() > ENTRIES_A_WALK {
                self.wake_at(self.now);
                break;
            }
            lanes.next += 1;
            if !has_begun && self.world.is_revoked(self.book.records[&key].lanes[lane as usize].0) {
                continue;
            }
            if has_begun || !is_over {
                lanes.begun += 1;
                self.walk_lane(key, lane, &mut lanes);
            } else {
                lanes.went = lanes.went.and(StepProgress::Stopped);
            }
        }
        match lanes.next == count && lanes.open.is_empty() {
            true => self.end_each(key, lanes),
            false => _ = self.book.lanes.insert(key.step, lanes),
        }
    }

    fn no_lanes(&self, command: &Command) -> Lanes {
        let options =
            self.flow.outline_request(command).map(|it| it.request.options).unwrap_or_default();
        Lanes {
            fanout: options.fanout.unwrap_or(MAX_OPEN).min(MAX_OPEN),
            max_errors: options.max_errors.unwrap_or(Amount::Hosts(0)),
            next: 0,
            open: BTreeSet::new(),
            begun: 0,
            failed: 0,
            went: StepProgress::Passed,
        }
    }

    fn walk_lane(&mut self, each: Key, lane: u32, lanes: &mut Lanes) {
        let key = Key { lane: Some(lane), ..each };
        let went = match self.step(key) {
            StepProgress::Running => {
                lanes.open.insert(lane);
                return;
            }
            StepProgress::Failed(error) => {
                lanes.failed += 1;
                StepProgress::Failed(format!(
                    "for {}, {error}",
                    self.book.host_of(self.flow, key).unwrap_or_default()
                ))
            }
            went => went,
        };
        lanes.open.remove(&lane);
        lanes.went = std::mem::replace(&mut lanes.went, StepProgress::Passed).and(went);
    }

    fn end_each(&mut self, key: Key, Lanes { went, failed, .. }: Lanes) {
        let record = &self.book.records[&key];
        let status = |lane| match self
            .book
            .records
            .get(&Key { lane: Some(lane), ..key })
            .map(|it| it.status)
        {
            Some(StepStatus::Ok) => Status::Ok,
            Some(StepStatus::Failed) => Status::Failed,
            Some(StepStatus::Cancelled) => Status::Cancelled,
            _ => Status::Skipped,
        };
        let ends = StepResults::of(
            (0..).zip(&record.lanes).map(|(lane, (host, _))| (*host, status(lane))),
        );
        let record = match went {
            StepProgress::Failed(error) if failed > 1 => record
                .ended(StepStatus::Failed, Some(format!("{error}; and for {} more", failed - 1))),
            StepProgress::Failed(error) => record.ended(StepStatus::Failed, Some(error)),
            StepProgress::Stopped => record.ended(StepStatus::Cancelled, None),
            StepProgress::Passed | StepProgress::Running => record.ended(StepStatus::Ok, None),
        };
        let counts = ends.counts();
        self.write(key, Record { ends, ..record }, |step| step.counts = Some(counts));
    }
}
