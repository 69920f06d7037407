//! Takes each host of a set through a block, in a lane of its own.

use std::collections::BTreeSet;

use covey_report::{Status, StepStatus};
use covey_spec::{Amount, Pause};
use covey_types::format_duration;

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
    /// The first lane of each wave but the first.
    waves: BTreeSet<u32>,
    pause: Option<Pause>,
    /// The first lane that has been neither opened nor passed over.
    next: u32,
    open: BTreeSet<u32>,
    begun: u32,
    failed: u32,
    /// The combined progress of the lanes that have ended.
    progress: StepProgress,
}

impl Lanes {
    /// A wave starts only once all lanes of earlier ones have ended.
    fn has_room_for(&self, lane: u32) -> bool {
        let wave_start = self.waves.range(..=lane).next_back();
        (self.open.len() as u32) < self.fanout
            && self.open.first().is_none_or(|oldest| Some(oldest) >= wave_start)
    }
}

/// The last size repeats.
fn wave_starts(sizes: &[Amount], count: u32) -> BTreeSet<u32> {
    let sizes = sizes.iter().chain(sizes.last().into_iter().cycle());
    let starts = sizes.scan(0u32, |start, size| {
        *start = start.saturating_add((size.of(count).ceil() as u32).max(1));
        Some(*start)
    });
    starts.take_while(|&start| start < count).collect()
}

impl Walk<'_> {
    pub(super) fn begin_each(&mut self, key: Key, command: &Command, record: Record) {
        let steps = self.flow.within(key.step).len();
        let mut left_out = None;
        let chosen = if record.lanes.is_empty() {
            let prepared = self.values(key).prepare(command);
            prepared.and_then(|prepared| self.context.select_hosts(prepared.start)).map(|chosen| {
                left_out = chosen.note;
                chosen.hosts
            })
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
            step.note = note.or(left_out);
        });
    }

    pub(super) fn drive_each(&mut self, key: Key, command: &Command) {
        let count = self.state.records[&key].lanes.len() as u32;
        let mut lanes =
            self.state.lanes.remove(&key.step).unwrap_or_else(|| self.new_lanes(command, count));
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
            if !has_begun
                && !is_over
                && (!lanes.has_room_for(lane) || self.pauses_before(key, lane, &lanes))
            {
                break;
            }
            if is_over && self.state.paused.contains_key(&Key { lane: Some(lane), ..key }) {
                let unbegun = Record { status: StepStatus::Retrying, ..Record::default() };
                self.write(Key { lane: Some(lane), ..key }, unbegun, |step| {
                    step.status = StepStatus::Skipped
                });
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

    /// Whether a wave's first lane must wait. The pause is that lane's record, so it outlasts a change of leader:
    /// first `Paused`, and then due.
    fn pauses_before(&mut self, each: Key, lane: u32, lanes: &Lanes) -> bool {
        let Some(pause) = lanes.pause.filter(|_| lanes.waves.contains(&lane)) else { return false };
        let key = Key { lane: Some(lane), ..each };
        match self.state.records.get(&key).map(|record| (record.status, record.due)) {
            Some((StepStatus::Paused, None)) => true,
            Some((StepStatus::Paused, Some(due))) if !self.is_due_or_wake(due) => true,
            Some((StepStatus::Paused, Some(_))) => {
                self.write(key, Record::after_pause(self.now), |_| ());
                false
            }
            Some((_, Some(_))) => false,
            _ => {
                let (due, note) = match pause {
                    Pause::Ms(ms) => (
                        Some(self.now.plus_ms(ms)),
                        format!("its wave starts in {}", format_duration(ms)),
                    ),
                    Pause::Confirm => (None, "its wave is next".into()),
                };
                self.write(
                    key,
                    Record { status: StepStatus::Paused, due, ..Record::default() },
                    |step| step.note = Some(note),
                );
                self.pauses_before(each, lane, lanes)
            }
        }
    }

    fn new_lanes(&self, command: &Command, count: u32) -> Lanes {
        let options =
            self.flow.outline_request(command).map(|it| it.request.options).unwrap_or_default();
        Lanes {
            fanout: options.fanout.unwrap_or(MAX_OPEN).min(MAX_OPEN),
            max_errors: options.max_errors.unwrap_or(Amount::Hosts(0)),
            waves: wave_starts(&options.batch, count),
            pause: options.pause,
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
