//! Starts a run from where an earlier one failed.

use std::collections::{BTreeMap, BTreeSet};

use covey_job::{StepStatus, UnixMs};

use super::Run;
use super::record::{Key, Record};
use crate::condition::Test;
use crate::tree::{Flow, Kind, StepId};

impl Run {
    /// `earlier` is a run of the same text that has ended. What passed there does not run again.
    pub fn resume(flow: Flow, earlier: Self, now: UnixMs) -> Self {
        let mut old = Old { flow: &earlier.flow, records: earlier.book.records };
        let mut reopened = old.drop_aborts();
        old.add_unpassed(Key::ROOT, &mut reopened);
        old.reopen(&reopened);
        let mut run = Self::new(flow);
        for (key, record) in old.records {
            run.book.write(&run.flow, now, key, record, |step| {
                (step.earlier, step.seconds) = (true, None)
            });
        }
        run
    }
}

struct Old<'a> {
    flow: &'a Flow,
    records: BTreeMap<Key, Record>,
}

impl Old<'_> {
    /// An `abort` is no fault of its own: the steps that led its `if` there run again, whole, since the
    /// `if` may have undone their work. Gives the blocks that those are in.
    fn drop_aborts(&mut self) -> BTreeSet<Key> {
        let (flow, mut dropped) = (self.flow, Vec::new());
        for &key in
            self.records.keys().filter(|key| matches!(flow.steps[key.step].kind, Kind::Abort(_)))
        {
            let branch = flow.around(key.step).find_map(|id| match &flow.steps[id].kind {
                Kind::If(arms) => Some((id, arms)),
                _ => None,
            });
            let Some((branch, arms)) = branch else {
                dropped.push(key);
                continue;
            };
            let tests =
                Vec::from_iter(arms.iter().flat_map(|arm| &arm.0).flat_map(|it| it.tests()));
            let read = |keep: &dyn Fn(&Test, &Record) -> bool| {
                let steps = tests.iter().filter_map(|(word, test)| {
                    Some((
                        *flow
                            .labels
                            .get(word.text.strip_suffix("_output").unwrap_or(&word.text))?,
                        test,
                    ))
                });
                let records = steps.flat_map(|(step, test)| {
                    self.seen_from(key, step).filter(move |(_, it)| keep(test, it))
                });
                Vec::from_iter(records.map(|(&key, _)| key))
            };
            let failed = read(&|_, record| record.status == StepStatus::Failed);
            dropped.extend(if failed.is_empty() {
                read(&|test, _| !matches!(test, Test::Ok | Test::Failed | Test::Skipped))
            } else {
                failed
            });
            dropped.push(self.in_lane(key, branch));
        }
        dropped.iter().for_each(|&key| self.drop_whole(key));
        dropped.into_iter().flat_map(|key| self.holders(key)).collect()
    }

    /// A failure that `try` caught has passed, and all that is inside it stands.
    fn add_unpassed(&self, key: Key, reopened: &mut BTreeSet<Key>) {
        let (node, Some(record)) = (&self.flow.steps[key.step], self.records.get(&key)) else {
            return;
        };
        let is_lane = key.lane.is_some() && node.each.is_none();
        let has_passed = match record.status {
            StepStatus::Ok | StepStatus::Skipped => true,
            status => status == StepStatus::Failed && node.is_tried && !is_lane,
        };
        if has_passed && !reopened.contains(&key) {
            return;
        }
        reopened.insert(key);
        let inside = self
            .flow
            .within(key.step)
            .skip(1)
            .filter(|&step| self.flow.steps[step].parent == key.step);
        let lanes = (0..record.lanes.len() as u32).map(|lane| Key { lane: Some(lane), ..key });
        inside
            .map(|step| key.at(step))
            .chain(lanes)
            .for_each(|key| self.add_unpassed(key, reopened));
    }

    fn reopen(&mut self, reopened: &BTreeSet<Key>) {
        for &key in reopened {
            let Some(record) = self.records.get_mut(&key) else { continue };
            (record.attempt, record.job) = (0, None);
            *record = record.ended(StepStatus::Retrying, None);
        }
        // A `finally` runs again after its block, unless it is the only part that failed.
        let finallies = self
            .records
            .keys()
            .filter(|key| matches!(self.flow.steps[key.step].kind, Kind::Finally(_)));
        for key in Vec::from_iter(finallies.copied()) {
            let block = self.flow.steps[key.step].parent;
            let is_other =
                |step: &StepId| *step != key.step && self.flow.steps[*step].parent == block;
            let is_due = |step| self.records.get(&key.at(step)).is_none_or(|it| it.attempt == 0);
            let has_work = self.flow.within(block).skip(1).filter(is_other).any(is_due);
            if has_work && reopened.contains(&key.at(block)) {
                self.drop_whole(key);
            }
        }
        self.records.values_mut().for_each(|record| record.job = None);
    }

    fn drop_whole(&mut self, key: Key) {
        for step in self.flow.within(key.step) {
            let keys =
                self.records.range(key.at(step)..=Key { step, lane: key.lane.or(Some(u32::MAX)) });
            Vec::from_iter(keys.map(|(&key, _)| key))
                .iter()
                .for_each(|key| _ = self.records.remove(key));
        }
    }

    /// The records of all that a step is in, with its lane's.
    fn holders(&self, key: Key) -> Vec<Key> {
        let lane = self.flow.steps[key.step].each.map(|each| key.at(each));
        self.flow.around(key.step).map(|step| self.in_lane(key, step)).chain(lane).collect()
    }

    fn in_lane(&self, from: Key, step: StepId) -> Key {
        let each = self.flow.steps[step].each;
        Key {
            step,
            lane: from.lane.filter(|_| each.is_some() && each == self.flow.steps[from.step].each),
        }
    }

    fn seen_from(&self, from: Key, step: StepId) -> impl Iterator<Item = (&Key, &Record)> {
        let key = self.in_lane(from, step);
        let is_each = matches!(self.flow.steps[step].kind, Kind::Each(..));
        let records = self.records.range(key..=Key { step, lane: key.lane.or(Some(u32::MAX)) });
        records.filter(move |(key, _)| !is_each || key.lane.is_none())
    }
}
