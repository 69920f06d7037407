//! What one step can know: parameters, its lane's host, and how earlier steps ended.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use covey_hosts::HostSet;
use covey_report::{Status, StepStatus};
use covey_spec::ExecRequest;
use covey_types::HostId;

use super::StepStart;
use super::record::{Key, Record, RunState};
use crate::check::variables;
use crate::condition::Test;
use crate::fill;
use crate::finding::{Fault, fault};
use crate::options::Command;
use crate::tree::Flow;

/// For the outputs that a command's text does not name, and that a script may still read.
const MAX_UNNAMED_BYTES: usize = 48 << 10;

pub(super) struct Values<'a> {
    pub(super) flow: &'a Flow,
    pub(super) book: &'a RunState,
    pub(super) key: Key,
}

impl Values<'_> {
    /// Also gives what the client needs to fill the step in for itself.
    pub(super) fn start(
        &self,
        command: &Command,
    ) -> Result<(StepStart, BTreeMap<String, String>), String> {
        let order = command
            .to_request(self.flow, &|name| self.get(name))
            .map_err(|error| error.to_string())?;

        let names = command
            .words()
            .filter(|_| order.request.client_path().is_some())
            .flat_map(|word| fill::names(&word.text));
        let late = names.filter(|(_, name)| !self.flow.params.contains_key(*name));
        let for_client =
            late.filter_map(|(_, name)| Some((name.into(), self.get(name).ok()??))).collect();
        let mut request = order.request;
        let mut unset = BTreeMap::new();
        if let Some(exec) = request.as_exec_mut() {
            unset = self
                .add_variables(command, exec)
                .map_err(|Fault(message, hint)| format!("{message}; {hint}"))?;
        }
        let parsed = Vec::from_iter(
            request
                .selection
                .hosts
                .iter()
                .chain(&request.selection.exclude)
                .flat_map(|set| set.parse::<HostSet>()),
        );
        let sets = parsed
            .iter()
            .flat_map(HostSet::steps)
            .map(|(label, status)| ((label.into(), status.into()), self.hosts(label, status)));
        let step = self.flow.steps[self.key.step].name.clone();
        Ok((StepStart { step, sets: sets.collect(), request, only: None, unset }, for_client))
    }

    pub(super) fn message(&self, text: &str) -> String {
        fill::text(text, &|name| Ok(self.get(name).unwrap_or(None))).unwrap_or_else(|_| text.into())
    }

    pub(super) fn test(&self, name: &str, test: &Test) -> Result<bool, String> {
        let (records, has) =
            (|| self.records(name), |status| self.records(name).any(|it| it.status == status));
        let has_failed = || has(StepStatus::Failed) || has(StepStatus::Cancelled);
        Ok(match test {
            Test::Ok => records().next().is_some() && !has_failed(),
            Test::Failed => has_failed(),
            Test::Skipped => records().all(|it| it.status == StepStatus::Skipped),
            Test::Exit(orders, code) => {
                let refused = |it: &Record| (it.status == StepStatus::Failed).then_some(255);
                let largest = records().filter_map(|it| it.ends.code().or(refused(it))).max();
                largest.is_some_and(|it| orders.contains(&it.cmp(code)))
            }
            Test::Output(pattern, is_wanted) => {
                let mut answers = records().map(|it| it.ends.matches(*pattern));
                let found = answers.find(|it| *it != Ok(false)).unwrap_or(Ok(false));
                found.map_err(|why| format!("cannot search the output of {name}: {why}"))?
                    == *is_wanted
            }
            Test::Equals(text, is_wanted) => {
                let value = self.get(name).map_err(|Fault(message, _)| message)?;
                (value == Some(self.message(text))) == *is_wanted
            }
        })
    }

    fn get(&self, name: &str) -> Result<Option<String>, Fault> {
        match name.strip_suffix("_output").filter(|label| self.flow.labels.contains_key(*label)) {
            Some(label) => self
                .records(label)
                .next()
                .map_or(Ok(String::new()), |it| it.ends.text())
                .map(Some)
                .map_err(|why| {
                    fault(
                        format!("cannot use the output of {label}: {why}"),
                        "write it to a file, and move that with push",
                    )
                }),
            None if name == "each" => Ok(self.book.host_of(self.flow, self.key).map(Into::into)),
            None => Ok(self.flow.params.get(name).cloned().flatten()),
        }
    }

    /// Gives the outputs that it had to leave out, each with the reason. The step's own `--env` wins.
    fn add_variables(
        &self,
        command: &Command,
        request: &mut ExecRequest,
    ) -> Result<BTreeMap<String, String>, Fault> {
        let named =
            BTreeSet::from_iter(command.operands.iter().flat_map(|word| variables(&word.text)));
        let (mut room, mut unset) = (MAX_UNNAMED_BYTES, BTreeMap::new());
        let mut outputs = Vec::from_iter(self.flow.outputs_for(self.key.step));
        outputs.sort_by_key(|&(_, step)| std::cmp::Reverse(step));
        let outputs = outputs.into_iter().map(|(label, _)| format!("{label}_output"));
        for name in self.flow.params.keys().cloned().chain(["each".into()]).chain(outputs) {
            let is_needed = named.contains(name.as_str()) || !name.ends_with("_output");
            let value = match self.get(&name) {
                value if is_needed => value?,
                Ok(Some(value)) if name.len() + value.len() <= room => {
                    room -= name.len() + value.len();
                    Some(value)
                }
                left_out => {
                    let why = match left_out {
                        Err(Fault(message, hint)) => format!("{message}; {hint}"),
                        Ok(_) => {
                            "later steps' outputs take up the 48 KiB that a script can have".into()
                        }
                    };
                    unset.insert(name.clone(), why);
                    None
                }
            };
            value
                .into_iter()
                .for_each(|value| _ = request.env.entry(name.clone()).or_insert(value));
        }
        unset.retain(|name, _| !request.env.contains_key(name));
        Ok(unset)
    }

    /// The hosts of `@step:LABEL:WANTED`. The check has made sure that `wanted` is a status or `started`.
    fn hosts(&self, label: &str, wanted: &str) -> BTreeSet<HostId> {
        let ends = self.records(label).map(|it| &it.ends);
        if let Some(wanted) = Status::named(wanted) {
            return ends.flat_map(|it| it.hosts(move |status| status == wanted)).collect();
        }
        let before = self.book.started_before.range(self.keys(label)).flat_map(|(_, hosts)| hosts);
        ends.flat_map(|it| it.started()).chain(before.copied()).collect()
    }

    /// None if it never began.
    fn records(&self, label: &str) -> impl Iterator<Item = &Record> {
        let records = self.book.records.range(self.keys(label));
        records.map(|(_, record)| record).filter(|it| it.attempt > 0)
    }

    fn keys(&self, label: &str) -> RangeInclusive<Key> {
        self.key.sees(self.flow, self.flow.labels[label])
    }
}
