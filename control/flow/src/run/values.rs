//! What one step can know: parameters, its lane's host, and how earlier steps ended.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use covey_hosts::HostSet;
use covey_report::{Status, StepStatus};
use covey_spec::JobAction;
use covey_types::HostId;

use super::StepStart;
use super::record::{Key, Record, RunState};
use crate::ast::Flow;
use crate::check::variables;
use crate::condition::Test;
use crate::diagnostic::{Fault, fault};
use crate::fill;
use crate::options::Command;

/// The limit on the outputs that a command gets although its text does not name them. Its script may read them.
const MAX_UNNAMED_BYTES: usize = 48 << 10;

pub(super) struct Values<'a> {
    pub(super) flow: &'a Flow,
    pub(super) state: &'a RunState,
    pub(super) key: Key,
}

pub(super) struct PreparedStep {
    pub(super) start: StepStart,
    /// The values that the client needs to fill the step in for itself.
    pub(super) client_values: BTreeMap<String, String>,
}

impl Values<'_> {
    /// Fills in a step's values, and makes the request for its job.
    pub(super) fn prepare(&self, command: &Command) -> Result<PreparedStep, String> {
        let filled = command.to_request(self.flow, &|name| self.get(name));
        let crate::StepRequest { mut request, action, .. } =
            filled.map_err(|error| error.to_string())?;
        let mut client_values = BTreeMap::new();
        if request.client_path().is_some() {
            for (_, name) in command.words().flat_map(|word| fill::names(&word.text)) {
                if !self.flow.params.contains_key(name)
                    && let Ok(Some(value)) = self.get(name)
                {
                    client_values.insert(name.into(), value);
                }
            }
        }
        let mut unset = BTreeMap::new();
        if let Some(exec) = request.as_exec_mut() {
            unset =
                self.add_variables(command, &mut exec.env).map_err(|fault| fault.to_string())?;
        }
        if let JobAction::Push(push) = &mut request.action
            && push.from_exec.is_some()
        {
            self.add_variables(command, &mut push.env).map_err(|fault| fault.to_string())?;
        }
        let mut sets = BTreeMap::new();
        let written_sets = request.selection.hosts.iter().chain(&request.selection.exclude);
        for set in written_sets.flat_map(|set| set.parse::<HostSet>()) {
            for (label, status) in set.steps() {
                sets.insert((label.into(), status.into()), self.hosts(label, status));
            }
        }
        let step = self.flow.steps[self.key.step].name.clone();
        Ok(PreparedStep {
            start: StepStart { step, sets, request, action, awaited: None, only: None, unset },
            client_values,
        })
    }

    /// A step's text for people, with each `{name}` filled in, and the value of each `$name` after it. `None` if it has neither.
    pub(super) fn filled(&self, text: &str) -> Option<String> {
        let mut filled = String::new();
        let mut variables = BTreeMap::new();
        let mut rest = text;
        while let Some(at) = rest.find(['{', '$']) {
            filled += &rest[..at];
            rest = &rest[at..];
            let mark = ["{{", "${", "{", "$"]
                .into_iter()
                .find(|mark| rest.starts_with(mark))
                .expect("it starts with one");
            rest = &rest[mark.len()..];
            let name = rest
                .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                .next()
                .unwrap_or_default();
            match (mark, self.get(name).ok().flatten().map(|value| shown(&value))) {
                ("{", Some(value)) if rest[name.len()..].starts_with('}') => {
                    filled += &value;
                    rest = &rest[name.len() + 1..];
                }
                (_, value) => {
                    filled += mark;
                    variables
                        .extend(value.filter(|_| mark.starts_with('$')).map(|value| (name, value)));
                }
            }
        }
        filled += rest;
        for (index, (name, value)) in variables.into_iter().enumerate() {
            filled += &format!("{} {name}={value}", if index == 0 { "  #" } else { "," });
        }
        (filled != text).then_some(filled)
    }

    pub(super) fn message(&self, text: &str) -> String {
        fill::text(text, &|name| Ok(self.get(name).unwrap_or(None))).unwrap_or_else(|_| text.into())
    }

    /// Evaluates one test of the step, parameter or `each` that has this name.
    pub(super) fn test(&self, name: &str, test: &Test) -> Result<bool, String> {
        let records = || self.records(name);
        let has_failed =
            || records().any(|it| matches!(it.status, StepStatus::Failed | StepStatus::Cancelled));
        Ok(match test {
            Test::Ok => records().next().is_some() && !has_failed(),
            Test::Failed => has_failed(),
            Test::Skipped => records().all(|it| it.status == StepStatus::Skipped),
            Test::Exit { orderings, code } => {
                let refused = |it: &Record| (it.status == StepStatus::Failed).then_some(255);
                let largest = records().filter_map(|it| it.results.code().or(refused(it))).max();
                largest.is_some_and(|it| orderings.contains(&it.cmp(code)))
            }
            Test::Output { pattern, is_negated } => {
                self.output_matches(name, *pattern)? != *is_negated
            }
            Test::Equals { text, is_negated } => {
                let value = self.get(name).map_err(|fault| fault.message)?;
                (value == Some(self.message(text))) != *is_negated
            }
        })
    }

    fn output_matches(&self, label: &str, pattern: usize) -> Result<bool, String> {
        for record in self.records(label) {
            let found = record.results.matches(pattern);
            if found.map_err(|why| format!("cannot search the output of {label}: {why}"))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The value of a parameter, of `each` or of `LABEL_output`. `None` if the flow has no such name.
    fn get(&self, name: &str) -> Result<Option<String>, Fault> {
        if let Some(label) = name.strip_suffix("_output")
            && self.flow.labels.contains_key(label)
        {
            let Some(record) = self.records(label).next() else { return Ok(Some(String::new())) };
            return record.results.text().map(Some).map_err(|why| {
                let hint = "write it to a file, and move that with push";
                fault(format!("cannot use the output of {label}: {why}"), hint)
            });
        }
        if name == "each" {
            return Ok(self.state.host_of(self.flow, self.key).map(Into::into));
        }
        Ok(self.flow.params.get(name).cloned().flatten())
    }

    /// Adds the flow's values to a command's environment, where its own `--env` has not set them. Returns the
    /// outputs that had to be left out, each with the reason.
    fn add_variables(
        &self,
        command: &Command,
        env: &mut BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>, Fault> {
        let named = BTreeSet::from_iter(
            command.shell_words().into_iter().flat_map(|word| variables(&word.text)),
        );
        let mut room = MAX_UNNAMED_BYTES;
        let mut unset = BTreeMap::new();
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
                        Err(fault) => fault.to_string(),
                        Ok(_) => {
                            "later steps' outputs take up the 48 KiB that a script can have".into()
                        }
                    };
                    unset.insert(name.clone(), why);
                    None
                }
            };
            if let Some(value) = value {
                env.entry(name).or_insert(value);
            }
        }
        unset.retain(|name, _| !env.contains_key(name));
        Ok(unset)
    }

    /// The hosts of `@step:LABEL:WANTED`. The check has made sure that `wanted` is a status or `started`.
    fn hosts(&self, label: &str, wanted: &str) -> BTreeSet<HostId> {
        let results = self.records(label).map(|it| &it.results);
        if let Some(wanted) = Status::named(wanted) {
            return results.flat_map(|it| it.hosts(move |status| status == wanted)).collect();
        }
        let before = self.state.started_before.range(self.keys(label)).flat_map(|(_, hosts)| hosts);
        results.flat_map(|it| it.started()).chain(before.copied()).collect()
    }

    /// The records of a labelled step that this step can read. There are none if that step never began.
    fn records(&self, label: &str) -> impl Iterator<Item = &Record> {
        let records = self.state.records.range(self.keys(label));
        records.map(|(_, record)| record).filter(|it| it.attempt > 0)
    }

    fn keys(&self, label: &str) -> RangeInclusive<Key> {
        self.key.sees(self.flow, self.flow.labels[label])
    }
}

/// A value as a step's line shows it.
fn shown(value: &str) -> String {
    const MAX_CHARS: usize = 80;
    let end = value.char_indices().nth(MAX_CHARS).map_or(value.len(), |(end, _)| end);
    covey_report::plain_text(&value[..end]) + if end < value.len() { "…" } else { "" }
}
