//! One task, from fetching its script to its outcome. A task is the tree of processes that a command starts.

use std::path::PathBuf;
use std::time::Duration;

use covey_report::{Outcome, Reason, Status};
use covey_spec::{Program, Script};
use covey_types::{format_duration, format_size};
use tokio::time::Instant;

use super::agent_link::{AgentEvent, AgentLink};
use super::capture::Capture;
use super::launch;
use super::protocol::{Assignment, FromSupervisor, ToSupervisor};
use super::script::{self, Fetch};
use super::stdin::Stdin;
use crate::os::{self, Account, Exit, ProcessTree, ScriptFolder, Shutdown, Stop};

/// How long processes have after TERM, and how long they then get KILL.
const GRACE: Duration = Duration::from_secs(3);
/// A process may have forked just as the last KILL went round.
const KILL_EVERY: Duration = Duration::from_millis(50);
const LOOK_FOR_END_EVERY: Duration = Duration::from_millis(20);
const RETRY_REPORT_AFTER: Duration = Duration::from_millis(20);
/// Stragglers are the processes that outlive a task's first one, as in `exec > >(tee log)`. They may write
/// until they have been quiet for the first of these times, and for the second in all.
const STRAGGLERS_QUIET: Duration = Duration::from_millis(200);
const STRAGGLERS_FOR: Duration = Duration::from_millis(500);

struct Task<'a> {
    agent: &'a mut AgentLink,
    processes: &'a mut ProcessTree,
    capture: &'a mut Capture,
    assignment: &'a Assignment,
    limit_at: Option<Instant>,
    stdin: Option<Stdin>,
}

enum TaskEvent {
    ChildEnded,
    Cancelled,
    TimeIsUp,
    /// The task reads for input that will never come, for this reason.
    Starved(String),
}

/// Runs the task. Returns its outcome, and its stdin if the input has not ended.
pub(super) async fn run(
    agent: &mut AgentLink,
    processes: &mut ProcessTree,
    capture: &mut Capture,
    assignment: &Assignment,
) -> (Outcome, Option<os::Input>) {
    let limit_at = assignment.limit_ms.map(|ms| Instant::now() + Duration::from_millis(ms));
    let mut task = Task { agent, processes, capture, assignment, limit_at, stdin: None };
    let shutdown = Shutdown::watch();
    let outcome = task.run().await.unwrap_or_else(|outcome| *outcome);
    // A shell reports a child's death by a signal as a code above 128.
    let was_signalled =
        outcome.signal.is_some() || outcome.exit_code.is_some_and(|code| code as u32 > 128);
    let outcome = match outcome.status {
        Status::Failed if was_signalled && shutdown.has_begun() => {
            Outcome::not_ok(Status::Lost, "the host was shutting down, and ended the task")
                .with_code(Reason::HostLost)
        }
        _ => outcome,
    };
    (outcome, task.stdin.and_then(Stdin::into_open_end))
}

fn cannot_start(error: impl Into<anyhow::Error>) -> Box<Outcome> {
    Outcome::failed(error.into()).with_code(Reason::CannotStart).into()
}

fn input_cut(error: impl std::fmt::Display) -> Outcome {
    Outcome::failed(error).with_code(Reason::InputCut)
}

impl Task<'_> {
    async fn run(&mut self) -> Result<Outcome, Box<Outcome>> {
        let assignment = self.assignment;
        let password = assignment.password.as_ref().map(|it| it.0.as_str());
        let account = Account::find(assignment.run_as.as_deref());
        let account = account.and_then(|it| it.log_on(password)).map_err(cannot_start)?;
        let (script, _folder) = match &assignment.exec.program {
            Program::Script(script, _) => Some(self.fetch(script, &account).await?),
            Program::Shell(_) | Program::Argv(_) => None,
        }
        .unzip();
        let text = script.as_deref().map(script::head).transpose().map_err(cannot_start)?;
        let checked = assignment.policy.check_command(&assignment.exec, &text.unwrap_or_default());
        checked.map_err(|denial| {
            Outcome::not_ok(Status::Denied, denial.to_string()).with_code(Reason::PolicyDenied)
        })?;
        let child = launch::start(self.processes, assignment, account, &script.unwrap_or_default());
        let child = child.map_err(cannot_start)?;
        self.capture.attach(child.outputs);
        match child.stdin.map(Stdin::new).transpose() {
            Ok(stdin) => self.stdin = stdin,
            Err(error) => return Ok(self.stop(*cannot_start(error)).await),
        }
        self.ask_for_input();

        let outcome = loop {
            let event = self.next(self.limit_at).await;
            if let Some(exit) = self.processes.reap().exit {
                let outcome = self.outcome_of(exit);
                if let Some(stopped) = self.pass_input_to_stragglers().await {
                    break stopped;
                }
                if self.assignment.stream_pipe.is_some() && outcome.status == Status::Ok {
                    break self.wait_for_stragglers().await.unwrap_or(outcome);
                }
                break self.drain_stragglers().await.unwrap_or(outcome);
            }
            if let Some(stopped) = self.stop_for(event).await {
                break stopped;
            }
        };
        self.capture.take_rest().await;
        self.wait_for_client().await;
        Ok(outcome)
    }

    /// Stops the task if the event calls for that, and then returns its outcome.
    async fn stop_for(&mut self, event: TaskEvent) -> Option<Outcome> {
        let outcome = match event {
            TaskEvent::Cancelled => Outcome::cancelled(),
            TaskEvent::TimeIsUp if self.limit_at.is_some_and(|at| Instant::now() >= at) => {
                self.timed_out()
            }
            TaskEvent::Starved(reason) => {
                input_cut(format!("stopped, since its input was cut short: {reason}"))
            }
            TaskEvent::TimeIsUp | TaskEvent::ChildEnded => return None,
        };
        Some(self.stop(outcome).await)
    }

    /// Passes the input to stragglers, as after `setsid -f`, for as long as they read it.
    /// Returns an outcome if they had to be stopped.
    async fn pass_input_to_stragglers(&mut self) -> Option<Outcome> {
        let mut last_read = None;
        let mut quiet_at = Instant::now();
        while let Some(stdin) = self.stdin.as_ref().filter(|it| it.is_open())
            && self.processes.reap().any_left
        {
            let read = Some(stdin.read_bytes());
            if std::mem::replace(&mut last_read, read) != read
                || os::has_blocked_reader(stdin.pipe())
            {
                quiet_at = Instant::now() + STRAGGLERS_QUIET;
            } else if Instant::now() >= quiet_at {
                break;
            }
            let event =
                self.next(Some(self.limit_at.map_or(quiet_at, |at| at.min(quiet_at)))).await;
            if let Some(stopped) = self.stop_for(event).await {
                return Some(stopped);
            }
        }
        None
    }

    /// Waits until no straggler of a stream's producer has its stderr open. They may still be writing the
    /// stream, so a cancel must reach them. Returns an outcome if they had to be stopped.
    async fn wait_for_stragglers(&mut self) -> Option<Outcome> {
        while self.capture.is_open() {
            let event = self.next(Some(Instant::now() + LOOK_FOR_END_EVERY)).await;
            if let Some(stopped) = self.stop_for(event).await {
                return Some(stopped);
            }
        }
        None
    }

    /// Takes the output of stragglers: all of a filter's, and a moment of a daemon's.
    /// Time that is spent waiting for the client does not count. Returns an outcome if they had to be stopped.
    async fn drain_stragglers(&mut self) -> Option<Outcome> {
        let mut time_left = STRAGGLERS_FOR;
        while self.capture.is_open() {
            self.wait_for_client().await;
            let began = Instant::now();
            let is_quiet =
                tokio::time::timeout(STRAGGLERS_QUIET, self.capture.take_some()).await.is_err();
            time_left = time_left.saturating_sub(began.elapsed());
            if !is_quiet && !time_left.is_zero() {
                continue;
            }
            if !os::has_busy_filter(self.stdin.as_ref().map(Stdin::pipe)) {
                break;
            }
            let event = self.next(Some(Instant::now() + STRAGGLERS_QUIET)).await;
            if let Some(stopped) = self.stop_for(event).await {
                return Some(stopped);
            }
            time_left = STRAGGLERS_FOR;
        }
        None
    }

    /// Waits, after the task's exit, until the spool has taken all that has been read from the pipes.
    async fn wait_for_client(&mut self) {
        while self.capture.is_stalled() {
            let report_at = self.report();
            if !self.capture.is_stalled() {
                break;
            }
            tokio::select! {
                event = self.agent.next() => match event {
                    AgentEvent::Message(ToSupervisor::Cancel) => self.capture.release(),
                    event => self.handle(event),
                },
                () = sleep_until(self.limit_at) => self.capture.release(),
                () = sleep_until(report_at) => {}
            }
        }
    }

    async fn fetch(
        &mut self,
        script: &Script,
        account: &Account,
    ) -> Result<(PathBuf, ScriptFolder), Box<Outcome>> {
        let mut fetch = Fetch::begin(script, account).map_err(cannot_start)?;
        let timeout_ms = self.assignment.lost_after_ms;
        while let Some(request) = fetch.next_request() {
            self.agent.send(&FromSupervisor::NeedsInput(request));
            let silent_at = Instant::now() + Duration::from_millis(timeout_ms);
            let due = self.limit_at.map_or(silent_at, |limit_at| limit_at.min(silent_at));
            loop {
                match tokio::time::timeout_at(due, self.agent.next()).await {
                    Ok(AgentEvent::Message(ToSupervisor::Input(input))) => {
                        if let Some(reason) = fetch.cut_by(&input) {
                            return Err(
                                input_cut(format!("cannot fetch the script: {reason}")).into()
                            );
                        }
                        if fetch.handle_input(&input).map_err(cannot_start)? {
                            break;
                        }
                    }
                    Ok(AgentEvent::Message(ToSupervisor::Cancel)) => {
                        return Err(Outcome::cancelled().into());
                    }
                    Ok(AgentEvent::Connected) => {
                        self.agent.send(&FromSupervisor::NeedsInput(request))
                    }
                    Ok(AgentEvent::Message(_) | AgentEvent::Gone) => {}
                    Err(_) if due < silent_at => return Err(self.timed_out().into()),
                    Err(_) => {
                        let time = format_duration(timeout_ms);
                        return Err(
                            input_cut(format!("no more of the script came for {time}")).into()
                        );
                    }
                }
            }
        }
        fetch.finish(account).map_err(cannot_start)
    }

    /// Ends every process of the task.
    async fn stop(&mut self, mut outcome: Outcome) -> Outcome {
        let kill_at = Instant::now() + GRACE;
        self.processes.stop(Stop::Politely);
        self.capture.release();
        while self.processes.reap().any_left {
            let now = Instant::now();
            if now > kill_at + GRACE {
                outcome
                    .error
                    .get_or_insert_default()
                    .push_str(", but some of its processes would not die");
                break;
            }
            if now >= kill_at {
                self.processes.stop(Stop::ByForce);
            }
            self.next(Some(kill_at.max(now + KILL_EVERY))).await;
        }
        outcome
    }

    /// Moves output and input until something calls for a decision.
    async fn next(&mut self, deadline: Option<Instant>) -> TaskEvent {
        let mut time_is_up = std::pin::pin!(sleep_until(deadline));
        loop {
            let report_at = self.report();
            let look_at = self.stdin.as_ref().and_then(Stdin::look_at);
            tokio::select! {
                event = self.agent.next() => match event {
                    AgentEvent::Message(ToSupervisor::Cancel) => return TaskEvent::Cancelled,
                    AgentEvent::Gone if self.assignment.stream_pipe.is_some() => return TaskEvent::Cancelled,
                    event => self.handle(event),
                },
                () = self.processes.changed() => return TaskEvent::ChildEnded,
                () = &mut time_is_up => return TaskEvent::TimeIsUp,
                () = self.capture.take_some() => {}
                Some(()) = async { self.stdin.as_mut()?.drain().await } => self.ask_for_input(),
                () = sleep_until(report_at) => {}
                () = sleep_until(look_at) => {
                    if let Some(reason) = self.stdin.as_mut().and_then(Stdin::starves_task) {
                        return TaskEvent::Starved(reason);
                    }
                }
            }
        }
    }

    /// Sends the agent the reports that are due, and returns when to call again.
    fn report(&mut self) -> Option<Instant> {
        if self.agent.is_backed_up() {
            return Some(Instant::now() + RETRY_REPORT_AFTER);
        }
        for report in self.capture.poll_reports() {
            self.agent.send(&report);
        }
        self.capture.report_due()
    }

    fn handle(&mut self, event: AgentEvent) {
        match (event, &mut self.stdin) {
            (AgentEvent::Message(ToSupervisor::Input(input)), Some(stdin)) => {
                stdin.handle_input(input)
            }
            (AgentEvent::Message(ToSupervisor::Reading(read)), _) => self.capture.handle_read(read),
            (AgentEvent::Message(ToSupervisor::Delivered { offsets }), _) => {
                self.capture.handle_delivered(offsets)
            }
            (AgentEvent::Connected, _) => {
                for chunk in self.capture.tails() {
                    self.agent.send(&FromSupervisor::Output(chunk));
                }
                self.ask_for_input();
            }
            (AgentEvent::Message(_) | AgentEvent::Gone, _) => {}
        }
    }

    fn ask_for_input(&mut self) {
        if let Some(request) = self.stdin.as_ref().and_then(Stdin::next_request) {
            self.agent.send(&FromSupervisor::NeedsInput(request));
        }
    }

    fn timed_out(&self) -> Outcome {
        Outcome::timed_out(self.assignment.limit_ms.unwrap_or_default())
    }

    fn outcome_of(&self, exit: Exit) -> Outcome {
        let exec = &self.assignment.exec;
        let failed = |reason, error: String| Outcome::failed(error).with_code(reason);
        let outcome = match exit {
            _ if self.processes.saw_oom_kill() => {
                let error = match exec.limits.memory_bytes {
                    Some(bytes) => {
                        format!("out of memory: killed at the limit of {}", format_size(bytes))
                    }
                    None => "out of memory: killed because the host ran short".into(),
                };
                failed(Reason::OutOfMemory, error)
            }
            Exit::Code(code) if exec.ok_codes.iter().any(|&ok| i32::from(ok) == code) => {
                Outcome::ok()
            }
            Exit::Code(_) => failed(Reason::Exited, exit.to_string()),
            Exit::Signal(_) => failed(Reason::Signalled, exit.to_string()),
        };
        match exit {
            Exit::Code(code) => Outcome { exit_code: Some(code), ..outcome },
            Exit::Signal(signal) => Outcome { signal: Some(signal), ..outcome },
        }
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
