//! Compares what users asked for, what the masters committed, and what really ran.
//!
//! The checker sees nothing of a core's memory, and never changes the course of a run.

use std::collections::{BTreeMap, BTreeSet};

use covey_report::{Outcome, Status};
use covey_types::{HostId, JobId};

use super::invariant::{Invariant, Violation};
use super::work::{Command, Request, Step, Submitter};

/// Something that a commit has made durable.
#[derive(Debug)]
pub(super) enum Committed {
    Job(JobId, JobState),
    /// The hosts that may be granted the job.
    Started {
        job: JobId,
        hosts: Vec<HostId>,
    },
    Result {
        job: JobId,
        host: HostId,
        outcome: Box<Outcome>,
    },
    /// The result of a host that had been given up as lost.
    LateResult {
        job: JobId,
        host: HostId,
        outcome: Box<Outcome>,
    },
}

#[derive(Debug, Default)]
pub(super) struct JobState {
    /// The tag of the job's command. A ping and a flow have none.
    pub(super) tag: Option<u32>,
    pub(super) step_of: Option<JobId>,
    pub(super) is_flow: bool,
    pub(super) is_of_sync: bool,
    pub(super) hosts: u32,
    pub(super) awaits_approval: bool,
    pub(super) is_approved: bool,
    pub(super) has_ended: bool,
    pub(super) is_ok: bool,
}

#[derive(Default)]
struct Job {
    state: JobState,
    started: BTreeSet<HostId>,
    /// The hosts that a grant has reached.
    granted: BTreeSet<HostId>,
    results: BTreeMap<HostId, Report>,
    late_results: BTreeMap<HostId, Report>,
}

/// What the checker needs of an outcome.
#[derive(Clone, Copy, Debug)]
struct Report {
    status: Status,
    has_exit_code: bool,
}

/// A process that has really started.
#[derive(Debug)]
struct Run {
    /// How the process ended. `None` while it runs, and if it was killed with its supervisor.
    exit: Option<Status>,
    is_acknowledged: bool,
}

/// What a user has asked for.
struct Ask {
    tags: Vec<u32>,
    needs_approval: bool,
    /// A second person has sent an approval, which may or may not have arrived.
    is_approval_sent: bool,
    /// The job that the user was told of.
    job: Option<JobId>,
}

struct AskedCommand {
    request: usize,
    step: Step,
}

#[derive(Default)]
pub(super) struct Checker {
    approve_above: Option<u32>,
    asks: Vec<Ask>,
    /// By tag.
    commands: BTreeMap<u32, AskedCommand>,
    jobs: BTreeMap<JobId, Job>,
    /// The status of each try of a command on a host, by the command's tag.
    tries: BTreeMap<(u32, HostId), Vec<Status>>,
    runs: BTreeMap<(JobId, HostId), Run>,
    deleted_journals: BTreeSet<HostId>,
    /// The first violation.
    violation: Option<Violation>,
}

impl Checker {
    pub(super) fn new(approve_above: Option<u32>) -> Self {
        Self { approve_above, ..Self::default() }
    }

    pub(super) fn result(&self) -> Result<(), Violation> {
        self.violation.clone().map_or(Ok(()), Err)
    }

    pub(super) fn fail(&mut self, invariant: Invariant, evidence: String) {
        self.violation.get_or_insert(Violation { invariant, evidence });
    }

    pub(super) fn command(&self, tag: u32) -> &Command {
        &self.commands[&tag].step.command
    }

    /// A job as its last commit left it, which is what `covey job show` would print.
    pub(super) fn job(&self, job: JobId) -> Option<&JobState> {
        self.jobs.get(&job).map(|job| &job.state)
    }

    pub(super) fn unfinished_job(&self) -> Option<JobId> {
        self.jobs.iter().find(|(_, job)| !job.state.has_ended).map(|(&id, _)| id)
    }

    /// Requests are numbered in the order of these calls.
    pub(super) fn note_request(&mut self, request: &Request) {
        let steps = request.work.steps();
        let hosts = BTreeSet::from_iter(steps.iter().flat_map(|step| step.command.hosts.clone()));
        let is_large = self.approve_above.is_some_and(|most| hosts.len() > most as usize);
        let is_trainee = request.submitter == Submitter::Trainee;
        let ask = Ask {
            tags: steps.iter().map(|step| step.command.tag).collect(),
            needs_approval: !steps.is_empty() && (is_large || is_trainee),
            is_approval_sent: false,
            job: None,
        };
        for step in steps {
            self.commands.insert(step.command.tag, AskedCommand { request: self.asks.len(), step });
        }
        self.asks.push(ask);
    }

    /// A sync runs this command by itself.
    pub(super) fn note_sync_command(&mut self, command: Command) {
        self.commands.insert(
            command.tag,
            AskedCommand {
                request: usize::MAX,
                step: Step { command, is_tried: false, retries: 0 },
            },
        );
    }

    pub(super) fn note_accepted(&mut self, request: usize, job: JobId) {
        if !self.jobs.contains_key(&job) {
            let evidence = format!("a user was told of {job} before its commit");
            self.fail(Invariant::DurableBeforeAction, evidence);
        }
        let first = *self.asks[request].job.get_or_insert(job);
        if first != job {
            let evidence = format!("request {request} has become {first} and {job}");
            self.fail(Invariant::OneJobForEachRequest, evidence);
        }
    }

    pub(super) fn note_approval_sent(&mut self, request: usize) {
        self.asks[request].is_approval_sent = true;
    }

    pub(super) fn note_approval_confirmed(&mut self, job: JobId) {
        if !self.job(job).is_some_and(|state| state.is_approved) {
            self.fail(Invariant::ApprovalIsKept, format!("the store lacks the approval of {job}"));
        }
    }

    pub(super) fn note_commit(&mut self, committed: Committed) {
        match committed {
            Committed::Job(id, state) => {
                let job = self.jobs.entry(id).or_default();
                let is_approval_lost = job.state.is_approved && !state.is_approved;
                job.state = state;
                if is_approval_lost {
                    self.fail(Invariant::ApprovalIsKept, format!("{id} is no longer approved"));
                }
            }
            Committed::Started { job, hosts } => {
                self.jobs.entry(job).or_default().started.extend(hosts);
            }
            Committed::Result { job, host, outcome } => self.note_result(job, host, &outcome),
            Committed::LateResult { job, host, outcome } => {
                self.jobs.entry(job).or_default().late_results.insert(host, Report::of(&outcome));
            }
        }
    }

    /// A grant has reached a host.
    pub(super) fn note_grant(&mut self, id: JobId, host: HostId) {
        match self.jobs.get_mut(&id).filter(|job| job.started.contains(&host)) {
            Some(job) => _ = job.granted.insert(host),
            None => {
                let evidence = format!("m{host} was granted {id} before that was committed");
                self.fail(Invariant::DurableBeforeAction, evidence);
            }
        }
    }

    /// A host has been told that it need not send a result again.
    pub(super) fn note_acknowledgement(&mut self, id: JobId, host: HostId) {
        if !self.jobs.get(&id).is_some_and(|job| job.results.contains_key(&host)) {
            let evidence = format!("m{host}'s result of {id} was acknowledged before its commit");
            self.fail(Invariant::DurableBeforeAction, evidence);
        }
        if let Some(run) = self.runs.get_mut(&(id, host)) {
            run.is_acknowledged = true;
        }
    }

    pub(super) fn note_run(&mut self, id: JobId, host: HostId, tag: u32) {
        if self.runs.insert((id, host), Run { exit: None, is_acknowledged: false }).is_some() {
            self.fail(Invariant::AtMostOneRun, format!("m{host} has run {id} twice"));
        }
        let Some(ask) = self.asks.get(self.commands[&tag].request) else { return };
        let outermost = self.job(id).and_then(|state| state.step_of).unwrap_or(id);
        let is_approved = self.job(outermost).is_some_and(|state| state.is_approved);
        if ask.needs_approval && !(ask.is_approval_sent && is_approved) {
            self.fail(Invariant::NoRunWithoutApproval, format!("m{host} has run {id}"));
        }
    }

    pub(super) fn note_exit(&mut self, job: JobId, host: HostId, status: Status) {
        if let Some(run) = self.runs.get_mut(&(job, host)) {
            run.exit = Some(status);
        }
    }

    pub(super) fn note_deleted_journal(&mut self, host: HostId) {
        self.deleted_journals.insert(host);
    }

    /// Makes the checks that need every job to have ended, and every message to have arrived.
    pub(super) fn check_final_state(&self) -> Result<(), Violation> {
        for (&id, job) in &self.jobs {
            if job.state.step_of.is_none()
                && !job.state.is_of_sync
                && !self.asks.iter().any(|ask| ask.job == Some(id))
            {
                let evidence = format!("no user was told of {id}");
                return Err(Violation { invariant: Invariant::OneJobForEachRequest, evidence });
            }
            if job.state.is_flow {
                self.check_flow(id, job)?;
            } else {
                self.check_results(id, job)?;
            }
        }
        for (&(job, host), run) in &self.runs {
            if !run.is_acknowledged && !self.deleted_journals.contains(&host) {
                let evidence = format!("m{host} has run {job}, and its result is not recorded");
                return Err(Violation { invariant: Invariant::EveryEndIsReported, evidence });
            }
        }
        Ok(())
    }

    fn note_result(&mut self, id: JobId, host: HostId, outcome: &Outcome) {
        let job = self.jobs.entry(id).or_default();
        if job.results.insert(host, Report::of(outcome)).is_some() {
            return self.fail(Invariant::ExactlyOneResult, format!("m{host} has two for {id}"));
        }
        let (Some(tag), Some(flow)) = (job.state.tag, job.state.step_of) else { return };
        let tries = self.tries.entry((tag, host)).or_default();
        // A retry leaves out the hosts on which the step has succeeded, or may have.
        let may_try = tries.len() <= self.commands[&tag].step.retries as usize
            && !matches!(tries.last(), Some(Status::Ok | Status::Lost));
        tries.push(outcome.status);
        if !may_try {
            let evidence = format!("the flow {flow} has tried work {tag} on m{host}: {tries:?}");
            self.fail(Invariant::OneJobForEachStep, evidence);
        }
    }

    fn check_results(&self, id: JobId, job: &Job) -> Result<(), Violation> {
        if job.results.len() != job.state.hosts as usize {
            let evidence = format!("{id} has {} for {} hosts", job.results.len(), job.state.hosts);
            return Err(Violation { invariant: Invariant::ExactlyOneResult, evidence });
        }
        for (&host, report) in job.results.iter().chain(&job.late_results) {
            let run = self.runs.get(&(id, host));
            let is_true = match job.state.tag {
                Some(_) => report.fits(run),
                None => report.status != Status::Ok || job.granted.contains(&host),
            };
            if !is_true {
                let evidence =
                    format!("{id} is {} on m{host}, whose run is {run:?}", report.status);
                return Err(Violation { invariant: Invariant::TrueResult, evidence });
            }
        }
        Ok(())
    }

    /// A flow is `ok` only if each step without `try` has succeeded on all of its hosts.
    fn check_flow(&self, id: JobId, flow: &Job) -> Result<(), Violation> {
        let asks = self.asks.iter().filter(|ask| flow.state.is_ok && ask.job == Some(id));
        for &tag in asks.flat_map(|ask| &ask.tags) {
            let step = &self.commands[&tag].step;
            let has_failed = |&host: &HostId| {
                self.tries.get(&(tag, host)).and_then(|tries| tries.last()) != Some(&Status::Ok)
            };
            if !step.is_tried
                && let Some(host) = step.command.hosts.clone().map(HostId).find(has_failed)
            {
                let evidence = format!("the flow {id} is ok, and work {tag} is not on m{host}");
                return Err(Violation { invariant: Invariant::TrueResult, evidence });
            }
        }
        Ok(())
    }
}

impl Report {
    fn of(outcome: &Outcome) -> Self {
        Self { status: outcome.status, has_exit_code: outcome.exit_code.is_some() }
    }

    /// Whether this result of a command is true of the host's run, or of its having none.
    fn fits(self, run: Option<&Run>) -> bool {
        let has_exited_so = run.is_some_and(|run| run.exit == Some(self.status));
        match self.status {
            Status::Lost => true,
            Status::Ok | Status::Timeout => has_exited_so,
            Status::Failed if self.has_exit_code => has_exited_so,
            Status::Cancelled => has_exited_so || run.is_none(),
            Status::Failed | Status::Denied | Status::Unreachable | Status::Skipped => {
                run.is_none()
            }
        }
    }
}
