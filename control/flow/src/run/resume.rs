//! Starts a run from where an earlier one failed.

use std::collections::{BTreeMap, BTreeSet};

use covey_report::StepStatus;
use covey_types::Now;

use super::Run;
use super::record::{Key, Record};
use crate::check::variables;
use crate::condition::Test;
use crate::fill;
use crate::options::Command;
use crate::tree::{Flow, Kind, StepId};

impl Run {
    /// `earlier` is a run of the same text that has ended. What passed there does not run again.
    pub fn resume(flow: Flow, earlier: Self, now: Now) -> Self {
        let mut old = Old { flow: &earlier.flow, records: earlier.book.records };
        let mut reopened = old.drop_aborts();
        old.add_unpassed(Key::ROOT, &mut reopened);
        old.reopen(&reopened);
        let mut run = Self::new(flow, now);
        for (key, record) in old.records {
            run.book.write(&run.flow, now.wall, key, record, |step| {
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
    /// `if` may have undone their work. So do those that went by how they ended. Gives the blocks that all are in.
    fn drop_aborts(&mut self) -> BTreeSet<Key> {
        let flow = self.flow;
        let aborts =
            self.records.keys().filter(|key| matches!(flow.steps[key.step].kind, Kind::Abort(_)));
        let mut due = Vec::from_iter(aborts.flat_map(|&key| self.causes(key)));
        let (readers, mut dropped) = (readers(flow), BTreeSet::new());
        while let Some(key) = due.pop() {
            if dropped.insert(key) {
                let inside = flow.within(key.step);
                let steps = readers
                    .range(inside.clone())
                    .flat_map(|(_, it)| it)
                    .filter(|it| !inside.contains(it));
                due.extend(
                    steps
                        .flat_map(|&step| self.records.range(key.sees(flow, step)))
                        .map(|it| *it.0),
                );
            }
        }
        dropped.iter().for_each(|&key| self.drop_whole(key));
        dropped.into_iter().flat_map(|key| self.holders(key)).collect()
    }

    /// The `if` that an `abort` is in, and the steps that made it hold.
    fn causes(&self, abort: Key) -> Vec<Key> {
        let flow = self.flow;
        let branch = flow.around(abort.step).find_map(|id| match &flow.steps[id].kind {
            Kind::If(arms) => Some((abort.beside(flow, id), arms)),
            _ => None,
        });
        let Some((branch, arms)) = branch else { return vec![abort] };
        let tests = Vec::from_iter(arms.iter().flat_map(|arm| &arm.0).flat_map(|it| it.tests()));
        let read = |from: Key, keep: &dyn Fn(&Test, &Record) -> bool| {
            let steps = tests
                .iter()
                .filter_map(|&(word, test)| Some((*flow.labels.get(test.label(word)?)?, test)));
            let records = steps.flat_map(|(step, test)| {
                self.records.range(from.sees(flow, step)).filter(move |(_, it)| keep(test, it))
            });
            Vec::from_iter(records.map(|(&key, _)| key))
        };
        let has_failed = |_: &Test, record: &Record| record.status == StepStatus::Failed;
        let mut causes = read(branch, &has_failed);
        if causes.is_empty() {
            causes =
                read(branch, &|test, _| !matches!(test, Test::Ok | Test::Failed | Test::Skipped));
        }
        // Other lanes may have failed alike, and been stopped before they came to this `if`.
        let each = flow.steps[branch.step].each.map(|step| Key { step, lane: None });
        let lanes = each.into_iter().flat_map(|each| self.records.range(each.lanes()).skip(1));
        let cut = lanes
            .filter(|(_, it)| it.status == StepStatus::Cancelled)
            .map(|(lane, _)| lane.at(branch.step));
        causes.extend(
            cut.filter(|key| !self.records.contains_key(key))
                .flat_map(|key| read(key, &has_failed)),
        );
        causes.push(branch);
        causes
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
            let steps = match (&self.flow.steps[block].kind, self.records.get(&key.at(block))) {
                (Kind::If(arms), Some(&Record { arm: Some(arm), .. })) => &arms[arm].1.steps,
                (
                    Kind::Block(it) | Kind::Parallel(it) | Kind::Finally(it) | Kind::Each(_, it),
                    _,
                ) => &it.steps,
                _ => continue,
            };
            let is_due = |step| self.records.get(&key.at(step)).is_none_or(|it| it.attempt == 0);
            let has_work = steps.iter().copied().any(is_due);
            if has_work && reopened.contains(&key.at(block)) {
                self.drop_whole(key);
            }
        }
        self.records.values_mut().for_each(|record| record.job = None);
    }

    fn drop_whole(&mut self, key: Key) {
        for step in self.flow.within(key.step) {
            self.records.extract_if(key.at(step).lanes(), |_, _| true).for_each(drop);
        }
    }

    /// The records of all that a step is in, with its lane's.
    fn holders(&self, key: Key) -> Vec<Key> {
        let lane = self.flow.steps[key.step].each.map(|each| key.at(each));
        self.flow.around(key.step).map(|step| key.beside(self.flow, step)).chain(lane).collect()
    }
}

/// For each labelled step, those whose condition, hosts or values come from it.
fn readers(flow: &Flow) -> BTreeMap<StepId, BTreeSet<StepId>> {
    let mut readers = BTreeMap::<_, BTreeSet<_>>::new();
    for (id, node) in flow.steps.iter().enumerate() {
        let mut texts =
            Vec::from_iter(node.command().into_iter().flat_map(Command::words).map(|it| &it.text));
        let mut labels = Vec::new();
        if let Kind::If(arms) = &node.kind {
            for (word, test) in arms.iter().flat_map(|arm| &arm.0).flat_map(|it| it.tests()) {
                labels.extend(test.label(word));
                if let Test::Equals(text, _) = test {
                    texts.push(text);
                }
            }
        }
        for text in texts {
            let names = variables(text).chain(fill::names(text).into_iter().map(|(_, name)| name));
            labels.extend(names.filter_map(|name| name.strip_suffix("_output")));
            labels.extend(text.split("@step:").skip(1).filter_map(|rest| rest.split(':').next()));
        }
        for &source in labels.into_iter().filter_map(|label| flow.labels.get(label)) {
            readers.entry(source).or_default().insert(id);
        }
    }
    readers
}
