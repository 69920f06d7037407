//! What users ask for, and how that is written as a job's request.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use covey_hosts::Selection;
use covey_spec::{ExecRequest, FlowRequest, JobOptions, JobRequest};

#[derive(Clone, Debug)]
pub struct Request {
    /// When the request is first sent, counted from the moment at which requests may begin.
    pub at: Duration,
    pub submitter: Submitter,
    pub work: Work,
    pub options: JobOptions,
    /// What the second person decides, if one is needed.
    pub review: Review,
    /// What the submitter does to the job, and how long after it has been accepted.
    pub interruption: Option<(Interruption, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Submitter {
    Admin,
    /// A user whose every command needs a second person.
    Trainee,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Review {
    Approve,
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    Cancel,
    Hold,
}

#[derive(Clone, Debug)]
pub enum Work {
    Ping { hosts: Range<u32> },
    Command(Command),
    Flow(Vec<Block>),
}

#[derive(Clone, Debug)]
pub struct Command {
    /// Differs for each command of a scenario. It is in the command's text, so that a process can be
    /// traced to what a user asked for without trusting a job's id.
    pub tag: u32,
    pub hosts: Range<u32>,
    pub takes: Duration,
    /// The chance that one run exits with an error.
    pub fails_percent: u32,
}

/// One statement of a flow.
#[derive(Clone, Debug)]
pub enum Block {
    Step(Step),
    Parallel([Step; 2]),
    Each { command: Command, fanout: u32 },
    Finally(Command),
    Wait { seconds: u32 },
    Confirm,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub command: Command,
    /// The flow goes on if the step fails.
    pub is_tried: bool,
    pub retries: u32,
}

impl Request {
    /// A request that is sent at once, and left alone. It waits a minute for its hosts, as a user would
    /// ask of a job on a million.
    pub fn by_admin(work: Work) -> Self {
        Self {
            at: Duration::ZERO,
            submitter: Submitter::Admin,
            work,
            options: JobOptions { wait_seconds: Some(60.0), ..JobOptions::default() },
            review: Review::Approve,
            interruption: None,
        }
    }

    pub(super) fn to_job_request(&self) -> JobRequest {
        let on = |hosts| Selection::of(set_of(hosts));
        let request = match &self.work {
            Work::Ping { hosts } => JobRequest::default().with_selection(on(hosts)),
            Work::Command(command) => {
                let exec = ExecRequest { command: Some(command.text()), ..ExecRequest::default() };
                JobRequest::new(exec).with_selection(on(&command.hosts))
            }
            Work::Flow(blocks) => {
                let text = String::from_iter(blocks.iter().map(|block| format!("{block}\n")));
                JobRequest::new(FlowRequest { text: Some(text), ..FlowRequest::default() })
            }
        };
        JobRequest { options: self.options.clone(), ..request }
    }
}

impl Work {
    /// Every command, as a step. One that is not written as a step is neither tried nor retried.
    pub(super) fn steps(&self) -> Vec<Step> {
        match self {
            Self::Ping { .. } => Vec::new(),
            Self::Command(command) => vec![Step::plain(command)],
            Self::Flow(blocks) => blocks.iter().flat_map(Block::steps).collect(),
        }
    }

    /// The hosts of the first command.
    pub(super) fn some_hosts(&self) -> Option<Range<u32>> {
        self.steps().first().map(|step| step.command.hosts.clone())
    }
}

impl Command {
    pub(super) fn text(&self) -> String {
        format!("work {}", self.tag)
    }

    /// Finds the tag in a command's text, or in a job's description.
    pub(super) fn tag_in(text: &str) -> Option<u32> {
        text.rsplit_once("work ")?.1.parse().ok()
    }
}

impl Block {
    fn steps(&self) -> Vec<Step> {
        match self {
            Self::Step(step) => vec![step.clone()],
            Self::Parallel(steps) => steps.to_vec(),
            Self::Each { command, .. } | Self::Finally(command) => vec![Step::plain(command)],
            Self::Wait { .. } | Self::Confirm => Vec::new(),
        }
    }
}

impl Step {
    fn plain(command: &Command) -> Self {
        Self { command: command.clone(), is_tried: false, retries: 0 }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Step(step) => write!(f, "{step}"),
            Self::Parallel([one, other]) => write!(f, "parallel {{ {one} ; {other} }}"),
            Self::Each { command, fanout } => {
                let hosts = set_of(&command.hosts);
                let text = command.text();
                write!(f, "each -w {hosts} -f {fanout} {{ exec -w {{each}} -- {text} }}")
            }
            Self::Finally(command) => write!(f, "finally {{ {} }}", Step::plain(command)),
            Self::Wait { seconds } => write!(f, "wait {seconds}s"),
            Self::Confirm => f.write_str("confirm"),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_tried {
            f.write_str("try ")?;
        }
        if self.retries > 0 {
            write!(f, "retry {} ", self.retries)?;
        }
        write!(f, "exec -w {} -- {}", set_of(&self.command.hosts), self.command.text())
    }
}

fn set_of(hosts: &Range<u32>) -> String {
    format!("m[{}-{}]", hosts.start, hosts.end - 1)
}
