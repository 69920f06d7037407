//! Starts a run from where an earlier one failed.

use std::collections::{BTreeMap, BTreeSet};

use covey_report::StepStatus;
use covey_types::Now;

use super::Run;
use super::record::{Key, Record};
use crate::ast::{Flow, Kind, StepId, tests_of};
use crate::check::variables;
use crate::condition::Test;
use crate::fill;
use crate::options::Command;

impl Run {
    /// Resumes `earlier`, a run of the same text that has ended. The steps that passed there do not run again.
    pub fn resume(flow: Flow, earlier: Self, now: Now) -> Self {
        let mut old = EarlierRun { flow: &earlier.flow, records: earlier.state.records };
        let mut reopened = old.drop_aborts();
        old.add_unpassed(Key::ROOT, &mut reopened);
        old.reopen(&reopened);
        let mut run = Self::new(flow, now);
        for (key, record) in old.records {
            run.state.write(&run.flow, now.wall, key, record, |step| {
                step.earlier = true;
                step.seconds = None;
            });
        }
        run
    }
}

struct EarlierRun<'a> {
    flow: &'a Flow,
    records: BTreeMap<Key, Record>,
}

impl EarlierRun<'_> {
    /// Drops the records of the steps that made an `if` reach its `abort`, so that they run again in full:
    /// the `if` may have undone their work. The steps that read their results are dropped too. Returns the
    /// blocks that hold any dropped step.
    fn drop_aborts(&mut self) -> BTreeSet<Key> {
        let flow = self.flow;
        let aborts =
            self.records.keys().filter(|key| matches!(flow.steps[key.step].kind, Kind::Abort(_)));
        let mut due = Vec::from_iter(aborts.flat_map(|&key| self.causes(key)));
        let readers = readers(flow);
        let mut dropped = BTreeSet::new();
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
        for &key in &dropped {
            self.drop_whole(key);
        }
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
        let tests = Vec::from_iter(tests_of(arms));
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
        // Other lanes may have failed in the same way, and been stopped before they came to this `if`.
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

    /// Adds to `reopened` each step from `key` down that has not passed. A failure that `try` caught counts
    /// as passed, with all that is inside it.
    fn add_unpassed(&self, key: Key, reopened: &mut BTreeSet<Key>) {
        let Some(record) = self.records.get(&key) else { return };
        let node = &self.flow.steps[key.step];
        let has_passed = match record.status {
            StepStatus::Ok | StepStatus::Skipped => true,
            status => status == StepStatus::Failed && node.is_tried && !key.is_lane(self.flow),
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
        for child in inside.map(|step| key.at(step)).chain(lanes) {
            self.add_unpassed(child, reopened);
        }
    }

    fn reopen(&mut self, reopened: &BTreeSet<Key>) {
        for &key in reopened {
            let Some(record) = self.records.get_mut(&key) else { continue };
            record.attempt = 0;
            record.job = None;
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
                (Kind::If(arms), Some(&Record { arm: Some(arm), .. })) => &arms[arm].block.steps,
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
        for record in self.records.values_mut() {
            record.job = None;
        }
    }

    /// Drops the records of a step, and of all the steps inside it.
    fn drop_whole(&mut self, key: Key) {
        for step in self.flow.within(key.step) {
            self.records.extract_if(key.at(step).lanes(), |_, _| true).for_each(drop);
        }
    }

    /// The keys of the blocks that a step is inside, and of its lane.
    fn holders(&self, key: Key) -> Vec<Key> {
        let lane = self.flow.steps[key.step].each.map(|each| key.at(each));
        self.flow.around(key.step).map(|step| key.beside(self.flow, step)).chain(lane).collect()
    }
}

/// For each labelled step, the steps whose condition, hosts or values come from it.
fn readers(flow: &Flow) -> BTreeMap<StepId, BTreeSet<StepId>> {
    let mut readers = BTreeMap::<_, BTreeSet<_>>::new();
    for (id, node) in flow.steps.iter().enumerate() {
        let mut texts =
            Vec::from_iter(node.command().into_iter().flat_map(Command::words).map(|it| &it.text));
        let mut labels = Vec::new();
        if let Kind::If(arms) = &node.kind {
            for (word, test) in tests_of(arms) {
                labels.extend(test.label(word));
                if let Test::Equals { text, .. } = test {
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
