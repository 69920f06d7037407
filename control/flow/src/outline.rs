//! What can be said of a flow's steps before it runs: for a dry run, the checks of rights, and the client.

use std::collections::BTreeMap;

use covey_hosts::HostSet;
use covey_spec::JobKind;

use crate::command::{LATE, SETS, StepRequest};
use crate::fill;
use crate::finding::Diagnostic;
use crate::options::Command;
use crate::tree::{Flow, Kind};
use crate::words::Word;

pub struct StepOutline {
    pub step: String,
    pub line: u32,
    pub depth: u32,
    pub text: String,
    /// Of a job or an `each`, with stand-ins for the values that come later.
    pub job: Option<StepRequest>,
    pub is_each: bool,
    pub hosts: HostsKnown,
    /// The other end of its transfer is a host that a later value names.
    pub has_late_end: bool,
}

/// When a step's hosts are known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostsKnown {
    Now,
    /// They are those of the last `each`, one by one.
    OfEach,
    Later,
}

/// Why a step's request cannot be made while the flow runs.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error("the flow has no step {0}")]
    NoSuchStep(String),
    #[error(transparent)]
    Invalid(#[from] Diagnostic),
}

impl Flow {
    /// One for each step, and for each further arm of an `if`, in the order of the text.
    pub fn outline(&self) -> Vec<StepOutline> {
        let mut sketches = Vec::new();
        for (id, node) in self.steps.iter().enumerate().skip(1) {
            let (line, depth, command) =
                (node.at.line, self.around(id).count() as u32 - 1, node.command());
            let plain = |step: &str, depth, text: &str| StepOutline {
                step: step.into(),
                line,
                depth,
                text: text.into(),
                job: None,
                is_each: false,
                hosts: HostsKnown::Now,
                has_late_end: false,
            };
            let parent = &self.steps[node.parent];
            if let Kind::If(arms) = &parent.kind {
                let opened = arms[1..]
                    .iter()
                    .find(|(_, it)| it.steps.iter().chain(&it.finally).min() == Some(&id));
                sketches.extend(opened.map(|(condition, _)| {
                    plain(
                        &parent.name,
                        depth - 1,
                        if condition.is_some() { "else if …" } else { "else" },
                    )
                }));
            }
            let end = command.and_then(Command::end).and_then(|end| fill::split_place(&end.text).0);
            sketches.push(StepOutline {
                job: command.and_then(|it| self.outline_request(it).ok()),
                is_each: matches!(node.kind, Kind::Each(..)),
                hosts: command.map_or(HostsKnown::Now, |it| self.hosts_of(it)),
                has_late_end: end.is_some_and(|host| self.is_late(host)),
                ..plain(&node.name, depth, &node.text)
            });
        }
        sketches
    }

    /// Why the client must stay while the flow runs, if it must.
    pub fn needs_client(&self) -> Option<String> {
        self.outline().into_iter().find_map(|StepOutline { line, job, .. }| {
            let order = job?;
            let (what, instead) = match order.request.client_path() {
                Some(_) if order.request.kind() == JobKind::Push => {
                    ("reads the client's files", "write its source as HOST:PATH")
                }
                Some(_) => ("writes the client's files", "write its destination as HOST:PATH"),
                None if order.client.output.outdir.is_some() => {
                    ("writes the client's files", "leave out --outdir, or pull a file to HOST:PATH")
                }
                None if order.request.sealed.is_some() => (
                    "has a password or a secret, which the client seals",
                    "keep it in a file on the hosts",
                ),
                None => return None,
            };
            Some(format!("line {line} {what}, and so needs the client attached; {instead}"))
        })
    }

    /// What the client makes of a step, from its own copy of the flow and the master's `values`.
    pub fn step_request(
        &self,
        step: &str,
        values: &BTreeMap<String, String>,
    ) -> Result<StepRequest, StepError> {
        let command =
            self.steps.iter().skip(1).find(|node| node.name == step).and_then(|it| it.command());
        let command = command.ok_or_else(|| StepError::NoSuchStep(step.into()))?;
        let given =
            |name: &str| values.get(name).filter(|_| !self.params.contains_key(name)).cloned();
        Ok(command.to_request(self, &|name| {
            Ok(self.stand_in(name).map(|it| given(name).unwrap_or(it)))
        })?)
    }

    pub(crate) fn outline_request(&self, command: &Command) -> Result<StepRequest, Diagnostic> {
        // No one stand-in is a time, a rate and a mode, so an option that lacks its value is left out.
        let lacks = |word: &Word| {
            fill::names(&word.text).iter().any(|(_, name)| self.params.get(*name) == Some(&None))
        };
        let mut command = command.clone();
        let is_kept = |id| LATE.contains(&id) || ["batch", "hostfile", "script"].contains(&id);
        command.options.retain(|it| is_kept(it.id) || !it.value.as_ref().is_some_and(lacks));
        command.to_request(self, &|name| Ok(self.stand_in(name)))
    }

    fn hosts_of(&self, command: &Command) -> HostsKnown {
        let words = Vec::from_iter(command.values_of(&SETS).chain(command.values_of(&["filters"])));
        let names_a_step = |word: &Word| {
            let set = fill::set(&word.text, &|name| Ok(self.stand_in(name))).ok();
            set.and_then(|it| it.parse::<HostSet>().ok())
                .is_some_and(|it| it.steps().next().is_some())
        };
        match words[..] {
            [word] if word.text == "{each}" && command.has("sets") && !command.has("hostfile") => {
                HostsKnown::OfEach
            }
            _ if words.iter().any(|word| self.is_late(&word.text) || names_a_step(word)) => {
                HostsKnown::Later
            }
            _ => HostsKnown::Now,
        }
    }

    fn is_late(&self, word: &str) -> bool {
        let is_late = |name: &str| self.stand_in(name).is_some() && !self.params.contains_key(name);
        fill::names(word).into_iter().any(|(_, name)| is_late(name))
    }
}
