//! The interpreter. All that it knows is a record for each step that has begun. At every event it walks
//! the tree from the top, passes what has ended, and begins what may. Each change of a record is a
//! [`LogEntry`], so a log of those brings a run back as it was.

mod clock;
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
use covey_types::{HostId, JobId, MonoTime, Now, Timestamp};

use self::clock::RunClock;
use self::record::{Change, Key, RunState, Stop};
pub use self::record::{LogEntry, StopLevel};
use self::walk::{StepProgress, Walk};
use crate::ast::Flow;
use crate::results::{OutputWatcher, StepResults};

/// The limit on a run's log, which retries could otherwise make endless.
const MAX_ENTRIES: u32 = 2_000_000;

pub struct ChosenHosts {
    /// In the order of their names.
    pub hosts: Vec<(HostId, String)>,
    /// Which hosts have been left out.
    pub note: Option<String>,
}

/// The fleet, as a flow sees it. A job that starts must be stored together with the entries that tell of it.
pub trait FlowContext {
    fn start(&mut self, start: StepStart) -> StartResult;
    /// The hosts of an `each`. There are none where a job would be skipped.
    fn select_hosts(&mut self, start: StepStart) -> Result<ChosenHosts, String>;
    /// Cancels a job. The run may repeat this call until the job has ended.
    fn cancel(&mut self, job: JobId, reason: &str);
    /// Stops the batch, if that is what a `deploy` step waits for. Returns whether it has stopped; the run repeats this call until then.
    fn stop_deploy(&mut self, awaited: &str) -> bool;
    /// Starts no more of a job's hosts. The run may repeat this call until the job has ended.
    fn hold(&mut self, job: JobId);
    fn is_revoked(&self, host: HostId) -> bool;
}

pub struct StepStart {
    pub step: String,
    pub request: JobRequest,
    /// What the master is to do in place of `request`.
    pub action: Option<crate::StepAction>,
    /// The version that the action waits for, if it is being asked again.
    pub awaited: Option<String>,
    /// On a further try, the hosts to run on in place of the request's selection.
    pub only: Option<Vec<HostId>>,
    /// The hosts of each `@step:LABEL:STATUS` in the request, by label and status.
    pub sets: BTreeMap<(String, String), BTreeSet<HostId>>,
    /// The variables for earlier steps' outputs that the command does not get, each with the reason.
    pub unset: BTreeMap<String, String>,
}

/// A command mentions a variable for an earlier step's output, and would not get it.
#[derive(Debug, thiserror::Error)]
#[error("it uses {name}, which would be unset: {reason}")]
pub struct UnsetVariable {
    name: String,
    reason: String,
}

impl StepStart {
    /// Fails if the step's command, or this text of its script, mentions a variable that it does not get.
    pub fn check_variables(&self, script: &[u8]) -> Result<(), UnsetVariable> {
        let Some(exec) = self.request.as_exec() else { return Ok(()) };
        let script = String::from_utf8_lossy(script);
        let texts = exec.command.iter().chain(exec.argv.iter().flatten());
        let texts = texts.map(String::as_str).chain([&*script]);
        let mut words =
            texts.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
        match words.find_map(|word| self.unset.get_key_value(word)) {
            Some((name, reason)) => {
                Err(UnsetVariable { name: name.clone(), reason: reason.clone() })
            }
            None => Ok(()),
        }
    }
}

pub enum StartResult {
    Job {
        id: JobId,
        hosts: u32,
        note: Option<String>,
    },
    /// The selection names earlier steps' hosts, and there are none.
    NoHosts,
    /// The step's action has been carried out.
    Done {
        note: String,
    },
    /// What the step's action waits for has yet to come about.
    Waiting {
        note: String,
        version: String,
    },
    /// The user's quota is used up for now, so the step is tried again shortly.
    Busy,
    Refused(String),
}

pub struct Run {
    flow: Flow,
    state: RunState,
    clock: RunClock,
    wake: Option<Timestamp>,
    outcome: Option<FlowOutcome>,
}

impl Run {
    pub fn new(flow: Flow, now: Now) -> Self {
        Self {
            flow,
            state: RunState::default(),
            clock: RunClock::new(now),
            wake: None,
            outcome: None,
        }
    }

    /// Applies an entry that was stored. Entries must come in their order.
    pub fn replay(&mut self, entry: LogEntry) {
        self.state.apply(&self.flow, entry.change);
    }

    /// Begins and ends whatever steps can. Call this after each `handle_*`, and at each timeout.
    pub fn advance(&mut self, now: Now, context: &mut dyn FlowContext) {
        if self.state.entries > MAX_ENTRIES {
            self.handle_stop(
                StopLevel::Kill,
                "the flow's steps have changed status two million times",
            );
        }
        let now = self.clock.read(now);
        let mut walk = Walk::new(&self.flow, &mut self.state, context, now);
        let mut progress = walk.step(Key::ROOT);
        // Branches that were walked before an `abort` have yet to hear of it.
        if walk.has_aborted {
            progress = walk.step(Key::ROOT);
        }
        self.wake = walk.wake;
        let (flow, error) = match (progress, self.state.stop.clone()) {
            (StepProgress::Running, _) => return,
            (_, Some(Stop { level: StopLevel::Abort, reason })) => {
                (StepStatus::Failed, Some(reason))
            }
            (StepProgress::Passed, _) => (StepStatus::Ok, None),
            (StepProgress::Failed(error), None) => (StepStatus::Failed, Some(error)),
            (StepProgress::Failed(error), Some(Stop { reason, .. })) => {
                (StepStatus::Cancelled, Some(format!("{reason}; {error}")))
            }
            (StepProgress::Stopped, stop) => (StepStatus::Cancelled, stop.map(|stop| stop.reason)),
        };
        self.outcome = Some(FlowOutcome { flow, error });
    }

    /// Records the end of a step's job. `cause` says what went wrong, if any host is not ok.
    pub fn handle_ended(
        &mut self,
        now: Now,
        job: JobId,
        results: StepResults,
        cause: Option<String>,
    ) {
        let now = self.clock.read(now);
        job::handle_ended(&self.flow, &mut self.state, now, job, results, cause);
    }

    /// Passes every `confirm` that is waiting, and says how many there were.
    pub fn handle_continue(&mut self, now: Now) -> usize {
        let now = self.clock.read(now);
        let paused = std::mem::take(&mut self.state.paused);
        for &key in paused.keys() {
            let record = match key.is_lane(&self.flow) {
                true => record::Record::after_pause(now),
                false => self.state.records[&key].ended(StepStatus::Ok, None),
            };
            self.state.write(&self.flow, now, key, record, |_| ());
        }
        paused.len()
    }

    /// Stops the run, unless it is already stopped at this level or a harder one.
    pub fn handle_stop(&mut self, stop: StopLevel, reason: &str) {
        if self.stop() < Some(stop) {
            self.state.log(&self.flow, Change::Stop(stop, reason.into()), None);
        }
    }

    pub fn poll_entry(&mut self) -> Option<LogEntry> {
        let mut entry = self.state.unsaved.pop_front()?;
        if let Change::Step(_, record, _) = &mut entry.change {
            record.began = self.clock.to_wall(record.began);
            record.due = record.due.map(|due| self.clock.to_wall(due));
        }
        Some(entry)
    }

    pub fn poll_timeout(&self) -> Option<MonoTime> {
        self.wake.map(|time| self.clock.to_steady(time))
    }

    /// How the run has ended, or `None` while it is running.
    pub fn outcome(&self) -> Option<&FlowOutcome> {
        self.outcome.as_ref()
    }

    pub fn stop(&self) -> Option<StopLevel> {
        self.state.stop.as_ref().map(|stop| stop.level)
    }

    pub fn is_paused(&self) -> bool {
        !self.state.paused.is_empty()
    }

    /// A number for each `confirm` that is waiting. No other pause of this run has it.
    pub fn pauses(&self) -> impl Iterator<Item = u32> {
        self.state.paused.values().copied()
    }

    /// The counts of the results of all the run's jobs.
    pub fn counts(&self) -> Summary {
        self.state.counts
    }

    pub fn running_jobs(&self) -> Vec<JobId> {
        self.state.jobs.keys().copied().collect()
    }

    /// The running jobs that are in no `finally`.
    pub fn stoppable_jobs(&self) -> Vec<JobId> {
        let jobs = self.state.jobs.iter().filter(|(_, key)| !self.flow.steps[key.step].is_cleanup);
        jobs.map(|(&job, _)| job).collect()
    }

    /// What the run needs to know of a running job's output.
    pub fn output_watcher(&self, job: JobId) -> OutputWatcher {
        let node = self.state.jobs.get(&job).map(|key| &self.flow.steps[key.step]);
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
