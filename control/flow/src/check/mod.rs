//! Finds all that is wrong with a flow before it runs.

mod shell;

use covey_hosts::HostSet;
use covey_report::Status;
use covey_spec::{FlowRequest, JobKind, JobRequest, PathTemplate};

pub(crate) use self::shell::variables;
use crate::ast::{Arm, Flow, Kind, MAX_FLOW_BYTES, ROOT, StepId, tests_of};
use crate::command::{LATE_OPTIONS, SET_OPTIONS, fill_option};
use crate::condition::Test;
use crate::diagnostic::{Diagnostics, Fault, Position, fault, suggest};
use crate::fill;
use crate::options::Command;
use crate::words::{Word, normalize};

impl Flow {
    /// Parses and checks a flow, and gives it unless it has an error. A parameter may still lack its value.
    pub fn check(request: &JobRequest) -> (Option<Self>, Diagnostics) {
        let mut diagnostics = Diagnostics::default();
        let Some(text) = request.as_flow().map(FlowRequest::text) else {
            diagnostics
                .add(fault("the job is not a flow", "give it the kind `flow`").at(Position::START));
            return (None, diagnostics);
        };
        if text.len() > MAX_FLOW_BYTES {
            let hint = "move long commands into scripts";
            diagnostics.add(fault("a flow can have at most 256 KiB", hint).at(Position::START));
            return (None, diagnostics);
        }
        let flow = crate::parse::parse(&normalize(text), request, &mut diagnostics);
        let mut checker = Checker { flow: &flow, diagnostics: &mut diagnostics };
        checker.check_whole();
        for id in 1..flow.steps.len() {
            checker.check_step(id);
        }
        (Some(flow).filter(|_| !diagnostics.has_errors()), diagnostics)
    }

    /// The parameters that have no default, and were not given.
    pub fn missing_params(&self) -> Vec<&str> {
        self.params
            .iter()
            .filter(|(_, value)| value.is_none())
            .map(|(name, _)| name.as_str())
            .collect()
    }

    /// Why step `from` cannot know how step `of` ended, if it cannot.
    pub(crate) fn hidden_from(&self, from: StepId, of: StepId) -> Option<&'static str> {
        let ancestor =
            self.around(of).find(|&outer| self.within(outer).contains(&from)).unwrap_or(ROOT);
        if self.within(of).contains(&from) || from == ancestor {
            return Some("has not ended here");
        }
        // The child of the common ancestor that is, or holds, a step.
        let branch_of = |id| {
            let mut upwards = std::iter::once(id).chain(self.around(id));
            upwards.find(|&it| self.steps[it].parent == ancestor && it != ancestor)
        };
        let ours = branch_of(from);
        let theirs = branch_of(of);
        if let Kind::If(arms) = &self.steps[ancestor].kind
            && arm_of(arms, ours) != arm_of(arms, theirs)
        {
            return Some("is in another arm of this `if`");
        }
        let is_finally = |branch: Option<StepId>| {
            branch.is_some_and(|id| matches!(self.steps[id].kind, Kind::Finally(_)))
        };
        if is_finally(ours) {
            None
        } else if is_finally(theirs) {
            Some("is in a `finally` that runs later")
        } else if matches!(self.steps[ancestor].kind, Kind::Parallel(_)) {
            Some("runs at the same time, in another branch")
        } else if of > from {
            Some("comes later")
        } else {
            None
        }
    }

    /// The labelled commands whose output the step `from` can use, each with its label.
    pub(crate) fn outputs_for(&self, from: StepId) -> impl Iterator<Item = (&str, StepId)> {
        let has = move |&(_, of): &(&str, StepId)| self.check_output(from, of).is_ok();
        self.labels.iter().map(|(label, &of)| (label.as_str(), of)).filter(has)
    }

    fn check_output(&self, from: StepId, of: StepId) -> Result<(), &'static str> {
        let source = &self.steps[of];
        match self.hidden_from(from, of) {
            _ if !source.is_exec() => Err("is no `exec`, and has no output"),
            Some(why) => Err(why),
            None if source.each.is_some() && source.each != self.steps[from].each => Err(
                "has an output for each host of its `each`, which only the steps in there can use",
            ),
            None => Ok(()),
        }
    }

    /// A parameter's value, or a placeholder for a value that is not known yet. `None` if the flow has
    /// nothing of this name.
    pub(crate) fn value_or_placeholder(&self, name: &str) -> Option<String> {
        let is_late = name == "each"
            || name.strip_suffix("_output").is_some_and(|it| self.labels.contains_key(it));
        match self.params.get(name) {
            Some(Some(value)) => Some(value.clone()),
            known => (known.is_some() || is_late).then(|| "1".into()),
        }
    }
}

/// The index of the arm that has this step directly in its block.
fn arm_of(arms: &[Arm], step: Option<StepId>) -> Option<usize> {
    let step = step?;
    arms.iter().position(|arm| arm.block.children().any(|child| child == step))
}

struct Checker<'a> {
    flow: &'a Flow,
    diagnostics: &'a mut Diagnostics,
}

impl Checker<'_> {
    fn check_whole(&mut self) {
        let Flow { steps, params, .. } = self.flow;
        if steps.len() == 1 {
            self.add(
                fault("the flow has no steps", "write one like `exec -w web1 -- uptime`"),
                Position::START,
            );
        }
        for name in self.flow.source().params.keys().filter(|name| !params.contains_key(*name)) {
            let hint = suggest(name, params.keys(), &format!("declare it with `param {name}`"));
            self.add(fault(format!("the flow has no parameter `{name}`"), hint), Position::START);
        }
    }

    fn check_step(&mut self, id: StepId) {
        let node = &self.flow.steps[id];
        match &node.kind {
            Kind::Job(command) | Kind::Each(command, _) => self.check_command(id, command),
            Kind::If(arms) => {
                for (word, test) in tests_of(arms) {
                    self.check_test(id, word, test);
                }
            }
            Kind::Abort(text) | Kind::Confirm(text) => {
                for (_, name) in fill::names(text) {
                    self.check_value(id, name, node.at);
                }
            }
            _ => {}
        }
    }

    fn check_test(&mut self, id: StepId, Word { text: name, at, .. }: &Word, test: &Test) {
        let hint =
            "a step's tests are ok, failed, skipped, exit and output; a value's are == and !=";
        if let Test::Equals { text, .. } = test {
            for (_, name) in fill::names(text) {
                self.check_value(id, name, *at);
            }
            if self.flow.labels.contains_key(name) {
                return self.add(fault(format!("`{name}` is a step"), hint), *at);
            }
            self.check_value(id, name, *at);
            return;
        }
        let Some(of) = self.find_label(id, name, *at) else { return };
        let source = &self.flow.steps[of];
        let is_caught =
            |step: StepId| self.flow.steps[step].is_tried && !self.flow.within(step).contains(&id);
        let may_be_seen =
            self.flow.steps[id].is_cleanup || self.flow.around(of).chain([of]).any(is_caught);
        if *test == Test::Failed && !may_be_seen {
            let message = format!("a failure of `{name}` ends the flow before it comes here");
            self.diagnostics.add(fault(message, format!("write `{name}: try …`")).warning_at(*at));
        }
        let lacks = match test {
            Test::Output { .. } if !source.is_exec() => "output",
            Test::Exit { .. } if !matches!(source.kind, Kind::Job(_)) => "exit code",
            _ => return,
        };
        self.add(fault(format!("`{name}` has no {lacks}"), "label the command itself"), *at);
    }

    fn check_command(&mut self, id: StepId, command: &Command) {
        let mut is_sound = !command.is_faulty;
        for given in &command.options {
            let Some(word) = &given.value else { continue };
            let is_sound_word = if given.id == "from_exec" {
                self.check_producer(id, word)
            } else {
                self.check_names(id, word, given.id)
            };
            let filled =
                fill_option(given.id, word, &|name| Ok(self.flow.value_or_placeholder(name)));
            match filled {
                Ok(set) if SET_OPTIONS.contains(&given.id) => self.check_set(id, &set, word.at),
                Ok(_) => {}
                Err(diagnostic) => {
                    // A word with a wrong name has had its diagnostic already.
                    if is_sound_word {
                        self.diagnostics.add(diagnostic);
                    }
                    is_sound = false;
                }
            }
        }
        if command.kind == Some(JobKind::Exec) {
            let has_shell = !command.has("argv") && !command.has("script");
            self.check_shell_text(id, &command.operands, has_shell);
        } else {
            for word in &command.operands {
                is_sound &= self.check_names(id, word, "path");
            }
        }
        if is_sound && let Err(diagnostic) = self.flow.outline_request(command) {
            self.diagnostics.add(diagnostic);
        }
    }

    /// Checks the `HOST:COMMAND` of `--from-exec`, and says whether its host can be filled in.
    fn check_producer(&mut self, id: StepId, word: &Word) -> bool {
        let (Some(host), _) = fill::split_host_as_written(&word.text) else { return true };
        self.check_shell_text(id, &[word.part(host.len() + 1..word.text.len())], true);
        self.check_names(id, &word.part(0..host.len()), "path")
    }

    /// Checks each `{name}` in a word, and says whether all can be used. `option` is the id of the word's
    /// option, or `path` for an operand.
    fn check_names(&mut self, id: StepId, word: &Word, option: &str) -> bool {
        for name in
            variables(&word.text).filter(|name| self.flow.value_or_placeholder(name).is_some())
        {
            let message = format!("no shell reads this word, so ${name} stays as it is written");
            self.diagnostics.add(fault(message, format!("write {{{name}}}")).warning_at(word.at));
        }
        let mut is_sound = true;
        for (offset, name) in fill::names(&word.text) {
            let at = word.part(offset..offset).at;
            let is_known = self.flow.value_or_placeholder(name).is_some();
            let is_macro = ["path", "cwd", "basis", "link_dest"].contains(&option)
                && PathTemplate::MACROS.contains(&name);
            if is_macro {
                continue;
            }
            if !is_known && ["env", "exclude_files", "include"].contains(&option) {
                self.warn_of_unknown(
                    format!("{{{name}}} is no parameter, and stays as it is written"),
                    name,
                    "see that this is meant",
                    at,
                );
                continue;
            }
            if is_known
                && !self.flow.params.contains_key(name)
                && option != "path"
                && !LATE_OPTIONS.contains(&option)
            {
                let hint = "this option takes only parameters; paths, sets, filters and --env take any value";
                self.add(
                    fault(format!("{{{name}}} is not known before the flow starts"), hint),
                    at,
                );
                is_sound = false;
            } else {
                is_sound &= self.check_value(id, name, at);
            }
        }
        is_sound
    }

    /// Reports a name that has no value at this step, and says whether it has one.
    fn check_value(&mut self, id: StepId, name: &str, at: Position) -> bool {
        let flow = self.flow;
        let source =
            name.strip_suffix("_output").and_then(|label| Some((label, *flow.labels.get(label)?)));
        let wrong = match source.map(|(label, of)| (label, flow.check_output(id, of))) {
            Some((_, Ok(()))) => return true,
            Some((label, Err(why))) => fault(
                format!("the step `{label}` {why}"),
                "use the output of a command that has ended by now",
            ),
            None if flow.params.contains_key(name) => return true,
            None if name == "each" && flow.steps[id].each.is_some() => return true,
            None if !self.diagnostics.takes_errors() => return false,
            None if name == "each" => {
                fault("this is not inside an `each`", "on a path, {host} is the step's own host")
            }
            None => {
                let outputs = flow.labels.keys().map(|label| format!("{label}_output"));
                let known = flow
                    .params
                    .keys()
                    .cloned()
                    .chain(outputs)
                    .chain(PathTemplate::MACROS.map(Into::into))
                    .filter(|it| it != name);
                let otherwise = match name.strip_suffix("_output") {
                    Some(label) => format!("label a command `{label}:`"),
                    None if PathTemplate::MACROS.contains(&name) => {
                        "only a path can hold that macro".into()
                    }
                    None => format!("declare it with `param {name}`"),
                };
                fault(
                    format!("there is no parameter or output named `{name}`"),
                    suggest(name, known, &otherwise),
                )
            }
        };
        self.add(wrong, at);
        false
    }

    fn check_set(&mut self, id: StepId, set: &str, at: Position) {
        let statuses =
            Vec::from_iter(Status::ALL.iter().map(ToString::to_string).chain(["started".into()]));
        for (label, status) in set.parse::<HostSet>().iter().flat_map(HostSet::steps) {
            if self
                .find_label(id, label, at)
                .is_some_and(|of| self.flow.steps[of].command().is_none())
            {
                self.add(
                    fault(format!("the step `{label}` has no hosts"), "label a job or an `each`"),
                    at,
                );
            }
            if !statuses.iter().any(|it| it == status) {
                let hint =
                    suggest(status, &statuses, &format!("there are {}", statuses.join(", ")));
                self.add(fault(format!("`{status}` is not a status"), hint), at);
            }
        }
    }

    /// Warns of a name that the flow does not have. If `otherwise`, the fallback hint, is empty, only a
    /// name that is close to one of the flow's gets a warning.
    fn warn_of_unknown(&mut self, message: String, name: &str, otherwise: &str, at: Position) {
        if !self.diagnostics.takes_warnings() {
            return;
        }
        let outputs = self.flow.labels.keys().map(|label| format!("{label}_output"));
        let hint = suggest(name, self.flow.params.keys().cloned().chain(outputs), otherwise);
        if !hint.is_empty() {
            self.diagnostics.add(fault(message, hint).warning_at(at));
        }
    }

    fn find_label(&mut self, from: StepId, label: &str, at: Position) -> Option<StepId> {
        let wrong = match self
            .flow
            .labels
            .get(label)
            .map(|&of| (of, self.flow.hidden_from(from, of)))
        {
            Some((of, None)) => return Some(of),
            Some((_, Some(why))) => {
                fault(format!("the step `{label}` {why}"), "name a step that has ended by now")
            }
            None if !self.diagnostics.takes_errors() => return None,
            None => fault(
                format!("no step has the label `{label}`"),
                suggest(label, self.flow.labels.keys(), &format!("write `{label}:` before a step")),
            ),
        };
        self.add(wrong, at);
        None
    }

    fn add(&mut self, fault: Fault, at: Position) {
        self.diagnostics.add(fault.at(at));
    }
}

#[cfg(test)]
mod tests;
