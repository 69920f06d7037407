//! A flow's syntax tree. Steps are numbered in the order in which they are written, so the
//! steps inside one follow it without a gap.

use std::collections::BTreeMap;
use std::ops::Range;

use covey_spec::{FlowRequest, JobKind, JobRequest};
use regex::bytes::Regex;

use crate::condition::{Condition, Test};
use crate::diagnostic::Position;
use crate::options::Command;
use crate::words::Word;

pub const MAX_FLOW_BYTES: usize = 256 << 10;
pub(crate) const MAX_STEPS: usize = 2000;
pub(crate) const MAX_DEPTH: usize = 32;

pub(crate) type StepId = usize;
/// The block that is the whole flow.
pub(crate) const ROOT: StepId = 0;

pub struct Flow {
    pub(crate) steps: Vec<Node>,
    pub(crate) labels: BTreeMap<String, StepId>,
    /// Each parameter's value, or `None` if it has no default and was not given.
    pub(crate) params: BTreeMap<String, Option<String>>,
    /// What conditions look for in output, each with the label of the step that writes it.
    pub(crate) patterns: Vec<(String, Regex)>,
    /// The request as it was submitted, whose kind is `flow`.
    pub(crate) request: JobRequest,
}

/// One step of the flow.
pub(crate) struct Node {
    pub(crate) kind: Kind,
    /// The step's label, or else its line, like `7` or `7.2`.
    pub(crate) name: String,
    pub(crate) is_labelled: bool,
    pub(crate) at: Position,
    /// The step as it is written, without what is inside its braces.
    pub(crate) text: String,
    /// The step has `try`, so its failure does not end the flow.
    pub(crate) is_tried: bool,
    pub(crate) retry: Retry,
    pub(crate) parent: StepId,
    /// The first step after those that are inside this one.
    pub(crate) end: StepId,
    /// The `each` that the step is in.
    pub(crate) each: Option<StepId>,
    /// The step is a `finally`, or is in one.
    pub(crate) is_cleanup: bool,
}

pub(crate) enum Kind {
    Job(Command),
    Block(Block),
    Parallel(Block),
    Finally(Block),
    Each(Command, Block),
    If(Vec<Arm>),
    /// A wait of this many milliseconds.
    Wait(u64),
    Confirm(String),
    Abort(String),
}

/// The `if`, an `else if` or the `else` of one `if` step.
pub(crate) struct Arm {
    /// `None` for the `else`.
    pub(crate) condition: Option<Condition>,
    pub(crate) block: Block,
}

#[derive(Default)]
pub(crate) struct Block {
    pub(crate) steps: Vec<StepId>,
    pub(crate) finally: Option<StepId>,
}

/// When a step that has failed is tried again: by `retry N`, or by `wait TIME until`.
#[derive(Clone, Copy, Default)]
pub(crate) enum Retry {
    #[default]
    Never,
    Times {
        retries: u32,
        every_ms: u64,
    },
    Until {
        within_ms: u64,
        every_ms: u64,
    },
}

impl Flow {
    /// The flow's text, and the parameters and files that came with it.
    pub fn source(&self) -> &FlowRequest {
        self.request.as_flow().expect("`Flow::check` takes no other kind of request")
    }

    /// The step, and all that are inside it.
    pub(crate) fn within(&self, id: StepId) -> Range<StepId> {
        id..self.steps[id].end
    }

    /// The steps that a step is inside, from the nearest to the root.
    pub(crate) fn around(&self, id: StepId) -> impl Iterator<Item = StepId> {
        let parent = |&id: &StepId| (id != ROOT).then(|| self.steps[id].parent);
        std::iter::successors(parent(&id), parent)
    }
}

impl Node {
    pub(crate) fn is_exec(&self) -> bool {
        matches!(&self.kind, Kind::Job(command) if command.kind == Some(JobKind::Exec))
    }

    pub(crate) fn command(&self) -> Option<&Command> {
        match &self.kind {
            Kind::Job(command) | Kind::Each(command, _) => Some(command),
            _ => None,
        }
    }

    pub(crate) fn kind_name(&self) -> &'static str {
        match &self.kind {
            Kind::Job(command) | Kind::Each(command, _) => command.verb(),
            Kind::Block(_) => "block",
            Kind::Parallel(_) => "parallel",
            Kind::Finally(_) => "finally",
            Kind::If(_) => "if",
            Kind::Wait(_) => "wait",
            Kind::Confirm(_) => "confirm",
            Kind::Abort(_) => "abort",
        }
    }

    /// What a message calls the step, like `drain` or `line 7`.
    pub(crate) fn title(&self) -> String {
        if self.is_labelled { self.name.clone() } else { format!("line {}", self.at.line) }
    }
}

impl Block {
    /// The block's own steps, and its `finally`.
    pub(crate) fn children(&self) -> impl Iterator<Item = StepId> {
        self.steps.iter().copied().chain(self.finally)
    }
}

/// Every test in the conditions of an `if`, with the word that names its subject.
pub(crate) fn tests_of(arms: &[Arm]) -> impl Iterator<Item = (&Word, &Test)> {
    arms.iter().flat_map(|arm| &arm.condition).flat_map(Condition::tests)
}
