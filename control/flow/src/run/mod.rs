//! The interpreter. All that it knows is a record for each step that has begun. At every event it walks
//! the tree from the top, passes what has ended, and begins what may. Each change of a record is an
//! [`LogEntry`], so a log of those brings a run back as it was.

mod each;
mod job;
mod record;
mod resume;
#[cfg(test)]
mod tests;
mod values;
mod walk;

use std::collections::{BTreeMap, BTreeSet};

use covey_report::{FlowOutcome, StepStatus, Summary};
use covey_spec::JobRequest;
use covey_types::{HostId, JobId, UnixMs};

use self::record::{Change, Key, RunState};
pub use self::record::{LogEntry, Stop};
use self::walk::{StepProgress, Walk};
use crate::ends::{OutputWatcher, StepResults};
use crate::tree::Flow;

/// Retries could else make a log without end.
const MAX_ENTRIES: u32 = 2_000_000;

/// The fleet, as a flow sees it. A job that starts must be stored together with the entries that tell of it.
pub trait FlowContext {
    fn start(&mut self, start: Start) -> Started;
    /// The hosts of an `each`, in the order of their names. There are none where a job would be skipped.
    fn choose(&mut self, start: Start) -> Result<Vec<(HostId, String)>, String>;
    /// It may be asked again, until the job has ended.
    fn cancel(&mut self, job: JobId, reason: &str);
    /// Starts no more of its hosts. It too may be asked again.
    fn hold(&mut self, job: JobId);
    fn is_revoked(&self, host: HostId) -> bool;
}

pub struct Start {
    pub step: String,
    pub request: JobRequest,
    /// On a further try, these take the place of the request's own choice.
    pub only: Option<Vec<HostId>>,
    /// The hosts of each `@step:LABEL:STATUS` in the request, by label and status.
    pub sets: BTreeMap<(String, String), BTreeSet<HostId>>,
    /// The variables for earlier steps' outputs that the command does not get, each with the reason.
    pub unset: BTreeMap<String, String>,
}

impl Start {
    /// Fails if the step's command, or this text of its script, mentions a variable that it does not get.
    pub fn check_variables(&self, script: &[u8]) -> Result<(), String> {
        let JobRequest { command, argv, .. } = &self.request;
        let script = String::from_utf8_lossy(script);
        let texts =
            command.iter().chain(argv.iter().flatten()).map(String::as_str).chain([&*script]);
        let mut words =
            texts.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
        match words.find_map(|word| self.unset.get_key_value(word)) {
            Some((name, why)) => Err(format!("it uses {name}, which would be unset: {why}")),
            None => Ok(()),
        }
    }
}

pub enum Started {
    Job {
        id: JobId,
        hosts: u32,
        note: Option<String>,
    },
    /// It names earlier steps' hosts, and comes to none.
    NoHosts,
    /// Its user's quota is taken for now.
    Busy,
    Refused(String),
}

pub struct Run {
    flow: Flow,
    book: RunState,
    wake_ms: Option<UnixMs>,
    verdict: Option<FlowOutcome>,
}

impl Run {
    pub fn new(flow: Flow) -> Self {
        Self { flow, book: RunState::default(), wake_ms: None, verdict: None }
    }

    /// Takes in an entry that was stored, in its turn.
    pub fn replay(&mut self, entry: LogEntry) {
        self.book.apply(&self.flow, entry.change);
    }

    /// Call it after each `handle_*`, and at each timeout.
    pub fn advance(&mut self, now: UnixMs, world: &mut dyn FlowContext) {
        if self.book.entries > MAX_ENTRIES {
            self.handle_stop(Stop::Kill, "the flow's steps have changed status two million times");
        }
        let mut walk = Walk::new(&self.flow, &mut self.book, world, now);
        let mut went = walk.step(Key::ROOT);
        // Branches that were walked before an `abort` have yet to hear of it.
        if walk.has_aborted {
            went = walk.step(Key::ROOT);
        }
        self.wake_ms = walk.wake_ms;
        let (flow, error) = match (went, self.book.stop.clone()) {
            (StepProgress::Running, _) => return,
            (_, Some((Stop::Abort, reason))) => (StepStatus::Failed, Some(reason)),
            (StepProgress::Passed, _) => (StepStatus::Ok, None),
            (StepProgress::Failed(error), None) => (StepStatus::Failed, Some(error)),
            (StepProgress::Failed(error), Some((_, reason))) => {
                (StepStatus::Cancelled, Some(format!("{reason}; {error}")))
            }
            (StepProgress::Stopped, stop) => (StepStatus::Cancelled, stop.map(|it| it.1)),
        };
        self.verdict = Some(FlowOutcome { flow, error });
    }

    /// `cause` says what went wrong, if any host is not ok.
    pub fn handle_ended(
        &mut self,
        now: UnixMs,
        job: JobId,
        ends: StepResults,
        cause: Option<String>,
    ) {
        job::handle_ended(&self.flow, &mut self.book, now, job, ends, cause);
    }

    /// Says how many steps were at a `confirm`.
    pub fn handle_continue(&mut self, now: UnixMs) -> usize {
        let paused = std::mem::take(&mut self.book.paused);
        for &key in &paused {
            let record = self.book.records[&key].ended(StepStatus::Ok, None);
            self.book.write(&self.flow, now, key, record, |_| ());
        }
        paused.len()
    }

    /// It does nothing to a run that is already stopped as hard.
    pub fn handle_stop(&mut self, stop: Stop, reason: &str) {
        if self.stop() < Some(stop) {
            self.book.log(&self.flow, Change::Stop(stop, reason.into()), None);
        }
    }

    pub fn poll_entry(&mut self) -> Option<LogEntry> {
        self.book.unsaved.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<UnixMs> {
        self.wake_ms
    }

    /// Present once it has ended.
    pub fn verdict(&self) -> Option<&FlowOutcome> {
        self.verdict.as_ref()
    }

    pub fn stop(&self) -> Option<Stop> {
        self.book.stop.as_ref().map(|it| it.0)
    }

    pub fn is_paused(&self) -> bool {
        !self.book.paused.is_empty()
    }

    /// The results of all its jobs.
    pub fn counts(&self) -> Summary {
        self.book.counts
    }

    pub fn running_jobs(&self) -> Vec<JobId> {
        self.book.jobs.keys().copied().collect()
    }

    /// Those that are in no `finally`.
    pub fn stoppable_jobs(&self) -> Vec<JobId> {
        let jobs = self.book.jobs.iter().filter(|(_, key)| !self.flow.steps[key.step].is_cleanup);
        jobs.map(|(&job, _)| job).collect()
    }

    /// What it wants of a running job's output.
    pub fn listener(&self, job: JobId) -> OutputWatcher {
        let node = self.book.jobs.get(&job).map(|key| &self.flow.steps[key.step]);
        let Some(node) = node.filter(|it| it.is_labelled && it.is_exec()) else {
            return OutputWatcher::default();
        };
        let own =
            self.flow.patterns.iter().enumerate().filter(|(_, (label, _))| *label == node.name);
        OutputWatcher {
            keeps_text: true,
            patterns: own.map(|(at, (_, regex))| (at, regex.clone())).collect(),
        }
    }

    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    pub fn request(&self) -> &JobRequest {
        &self.flow.request
    }
}
