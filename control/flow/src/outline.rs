//! What can be said of a flow's steps before it runs: for a dry run, the checks of rights, and the client.

use std::collections::BTreeMap;

use covey_hosts::HostSet;
use covey_spec::JobKind;

use crate::ast::{Flow, Kind};
use crate::command::{LATE_OPTIONS, SET_OPTIONS, StepRequest};
use crate::diagnostic::Diagnostic;
use crate::fill;
use crate::options::Command;
use crate::words::Word;

pub struct StepOutline {
    pub step: String,
    pub line: u32,
    pub depth: u32,
    pub text: String,
    /// The request of a job or an `each`, with placeholders for the values that come later.
    pub job: Option<StepRequest>,
    pub is_each: bool,
    pub hosts: HostsKnown,
    /// The step is a transfer, and its source or sink is a host that a later value names.
    pub has_late_end: bool,
    /// A parameter of its workload has a placeholder, since its value is not known yet.
    pub has_late_values: bool,
}

/// When a step's hosts are known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostsKnown {
    Now,
    /// The step runs on the hosts of the `each` that it is in, one by one.
    OfEach,
    Later,
    /// The step acts on the master alone.
    None,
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
    /// An outline of each step, and of each `else` or `else if`, in the order of the text.
    pub fn outline(&self) -> Vec<StepOutline> {
        let mut outlines = Vec::new();
        for (id, node) in self.steps.iter().enumerate().skip(1) {
            let depth = self.around(id).count() as u32 - 1;
            let plain = |step: &str, depth, text: &str| StepOutline {
                step: step.into(),
                line: node.at.line,
                depth,
                text: text.into(),
                job: None,
                is_each: false,
                hosts: HostsKnown::Now,
                has_late_end: false,
                has_late_values: false,
            };
            let parent = &self.steps[node.parent];
            if let Kind::If(arms) = &parent.kind
                && let Some(arm) =
                    arms[1..].iter().find(|arm| arm.block.children().min() == Some(id))
            {
                let text = if arm.condition.is_some() { "else if …" } else { "else" };
                outlines.push(plain(&parent.name, depth - 1, text));
            }
            let command = node.command();
            let endpoint = command.and_then(Command::endpoint);
            let endpoint_host = endpoint.and_then(|word| fill::split_host_as_written(&word.text).0);
            outlines.push(StepOutline {
                job: command.and_then(|it| self.outline_request(it).ok()),
                is_each: matches!(node.kind, Kind::Each(..)),
                hosts: command.map_or(HostsKnown::Now, |it| self.hosts_of(it)),
                has_late_end: endpoint_host.is_some_and(|host| self.is_late(host)),
                has_late_values: command.is_some_and(|it| {
                    it.values_of(&["params"]).any(|word| self.is_late(&word.text))
                }),
                ..plain(&node.name, depth, &node.text)
            });
        }
        outlines
    }

    /// Why the client must stay while the flow runs, if it must.
    pub fn needs_client(&self) -> Option<String> {
        self.outline().into_iter().find_map(|StepOutline { line, job, .. }| {
            let step_request = job?;
            let (what, instead) = match step_request.request.client_path() {
                Some(_) if step_request.request.kind() == JobKind::Push => (
                    "reads the client's files",
                    "write its source as HOST:PATH, or upload it and give --on-master",
                ),
                Some(_) => ("writes the client's files", "write its destination as HOST:PATH"),
                None if step_request.client.output.outdir.is_some() => {
                    ("writes the client's files", "leave out --outdir, or pull a file to HOST:PATH")
                }
                None if step_request.request.sealed.is_some() => (
                    "has a password or a secret, which the client seals",
                    "store it by `covey secret set`, and write --secret NAME",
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
            Ok(self.value_or_placeholder(name).map(|it| given(name).unwrap_or(it)))
        })?)
    }

    pub(crate) fn outline_request(&self, command: &Command) -> Result<StepRequest, Diagnostic> {
        // No one placeholder is valid as a time, a rate and a mode, so an option that lacks its value is left out.
        let lacks = |word: &Word| {
            fill::names(&word.text).iter().any(|(_, name)| self.params.get(*name) == Some(&None))
        };
        let mut command = command.clone();
        let is_kept = |id| {
            LATE_OPTIONS.contains(&id)
                || ["batch", "hostfile", "exclude_from", "script"].contains(&id)
        };
        command.options.retain(|it| is_kept(it.id) || !it.value.as_ref().is_some_and(lacks));
        command.to_request(self, &|name| Ok(self.value_or_placeholder(name)))
    }

    fn hosts_of(&self, command: &Command) -> HostsKnown {
        let words =
            Vec::from_iter(command.values_of(&SET_OPTIONS).chain(command.values_of(&["filters"])));
        let names_a_step = |word: &Word| {
            let set = fill::set(&word.text, &|name| Ok(self.value_or_placeholder(name))).ok();
            set.and_then(|it| it.parse::<HostSet>().ok())
                .is_some_and(|it| it.steps().next().is_some())
        };
        match words[..] {
            _ if !command.verb.has_hosts() => HostsKnown::None,
            [word] if word.text == "{each}" && command.has("sets") && !command.has("hostfile") => {
                HostsKnown::OfEach
            }
            _ if words.iter().any(|word| self.is_late(&word.text) || names_a_step(word)) => {
                HostsKnown::Later
            }
            _ => HostsKnown::Now,
        }
    }

    /// Whether a word has a value that is known only while the flow runs.
    fn is_late(&self, word: &str) -> bool {
        let is_late = |name: &str| {
            self.value_or_placeholder(name).is_some() && !self.params.contains_key(name)
        };
        fill::names(word).into_iter().any(|(_, name)| is_late(name))
    }
}
