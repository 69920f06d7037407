//! One task, from its script to its outcome.

use std::path::PathBuf;
use std::time::Duration;

use covey_report::{Outcome, Status};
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
const RETRY_REPORT_AFTER: Duration = Duration::from_millis(20);
/// What a task has left behind, as in `exec > >(tee log)`, may write until it is this quiet, and for this long in all.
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

/// Also gives the task's stdin, if its input has not ended.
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
    let was_ended = outcome.signal.is_some() || outcome.exit_code.is_some_and(|it| it as u32 > 128);
    let outcome = match outcome.status {
        Status::Failed if was_ended && shutdown.has_begun() => {
            Outcome::not_ok(Status::Lost, "the host was shutting down, and ended the task")
        }
        _ => outcome,
    };
    (outcome, task.stdin.and_then(Stdin::into_open_end))
}

fn failed(error: impl Into<anyhow::Error>) -> Box<Outcome> {
    Outcome::failed(error.into()).into()
}

impl Task<'_> {
    async fn run(&mut self) -> Result<Outcome, Box<Outcome>> {
        let assignment = self.assignment;
        let password = assignment.password.as_ref().map(|it| it.0.as_str());
        let account = Account::find(assignment.run_as.as_deref());
        let account = account.and_then(|it| it.log_on(password)).map_err(failed)?;
        let (script, _folder) = match &assignment.exec.program {
            Program::Script(script, _) => Some(self.fetch(script, &account).await?),
            Program::Shell(_) | Program::Argv(_) => None,
        }
        .unzip();
        let text = script.as_deref().map(script::head).transpose().map_err(failed)?;
        let checked = assignment.policy.check_command(&assignment.exec, &text.unwrap_or_default());
        checked.map_err(|denial| Outcome::not_ok(Status::Denied, denial.to_string()))?;
        let child = launch::start(self.processes, assignment, account, &script.unwrap_or_default());
        let child = child.map_err(failed)?;
        self.capture.attach(child.outputs);
        match child.stdin.map(Stdin::new).transpose() {
            Ok(stdin) => self.stdin = stdin,
            Err(error) => return Ok(self.stop(*failed(error)).await),
        }
        self.ask_for_input();

        let outcome = loop {
            let happened = self.next(self.limit_at).await;
            if let Some(exit) = self.processes.reap().exit {
                let outcome = self.judge(exit, self.processes.saw_oom_kill());
                if let Some(stopped) = self.feed_stragglers().await {
                    break stopped;
                }
                break self.drain_stragglers().await.unwrap_or(outcome);
            }
            if let Some(stopped) = self.stop_for(happened).await {
                break stopped;
            }
        };
        self.capture.take_rest().await;
        self.wait_for_client().await;
        Ok(outcome)
    }

    /// Stops the task, if what has happened calls for that.
    async fn stop_for(&mut self, happened: TaskEvent) -> Option<Outcome> {
        let outcome = match happened {
            TaskEvent::Cancelled => Outcome::cancelled(),
            TaskEvent::TimeIsUp if self.limit_at.is_some_and(|at| Instant::now() >= at) => {
                self.timed_out()
            }
            TaskEvent::Starved(reason) => Outcome::not_ok(
                Status::Failed,
                format!("stopped, since its input was cut short: {reason}"),
            ),
            TaskEvent::TimeIsUp | TaskEvent::ChildEnded => return None,
        };
        Some(self.stop(outcome).await)
    }

    /// What the task has left behind, as with `setsid -f`, gets the input for as long as it reads.
    /// Gives an outcome if that had to be stopped.
    async fn feed_stragglers(&mut self) -> Option<Outcome> {
        let (mut last_read, mut quiet_at) = (None, Instant::now());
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
            let happened =
                self.next(Some(self.limit_at.map_or(quiet_at, |at| at.min(quiet_at)))).await;
            if let Some(stopped) = self.stop_for(happened).await {
                return Some(stopped);
            }
        }
        None
    }

    /// Takes the output of what the task has left behind: all of a filter's, and a moment of a daemon's.
    /// Time that is spent waiting for the client does not count. Gives an outcome if they had to be stopped.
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
            let happened = self.next(Some(Instant::now() + STRAGGLERS_QUIET)).await;
            if let Some(stopped) = self.stop_for(happened).await {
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
                heard = self.agent.next() => match heard {
                    AgentEvent::Message(ToSupervisor::Cancel) => self.capture.release(),
                    heard => self.handle(heard),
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
        let mut fetch = Fetch::begin(script, account).map_err(failed)?;
        let patience_ms = self.assignment.lost_after_ms;
        while let Some(want) = fetch.want() {
            self.agent.send(&FromSupervisor::NeedsInput(want));
            let silent_at = Instant::now() + Duration::from_millis(patience_ms);
            let due = self.limit_at.map_or(silent_at, |limit_at| limit_at.min(silent_at));
            loop {
                match tokio::time::timeout_at(due, self.agent.next()).await {
                    Ok(AgentEvent::Message(ToSupervisor::Input(input))) => {
                        if fetch.handle_input(&input).map_err(failed)? {
                            break;
                        }
                    }
                    Ok(AgentEvent::Message(ToSupervisor::Cancel)) => {
                        return Err(Outcome::cancelled().into());
                    }
                    Ok(AgentEvent::Connected) => self.agent.send(&FromSupervisor::NeedsInput(want)),
                    Ok(AgentEvent::Message(_) | AgentEvent::Gone) => {}
                    Err(_) if due < silent_at => return Err(self.timed_out().into()),
                    Err(_) => {
                        let time = format_duration(patience_ms);
                        return Err(failed(anyhow::anyhow!(
                            "no more of the script came for {time}"
                        )));
                    }
                }
            }
        }
        fetch.finish(account).map_err(failed)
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
                heard = self.agent.next() => match heard {
                    AgentEvent::Message(ToSupervisor::Cancel) => return TaskEvent::Cancelled,
                    heard => self.handle(heard),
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

    /// Tells the agent what is due, and says when to call again.
    fn report(&mut self) -> Option<Instant> {
        if self.agent.is_backed_up() {
            return Some(Instant::now() + RETRY_REPORT_AFTER);
        }
        for report in self.capture.poll_reports() {
            self.agent.send(&report);
        }
        self.capture.report_due()
    }

    fn handle(&mut self, heard: AgentEvent) {
        match (heard, &mut self.stdin) {
            (AgentEvent::Message(ToSupervisor::Input(input)), Some(stdin)) => {
                stdin.handle_input(input)
            }
            (AgentEvent::Message(ToSupervisor::Reading(read)), _) => self.capture.handle_read(read),
            (AgentEvent::Message(ToSupervisor::Delivered { offsets }), _) => {
                self.capture.handle_delivered(offsets)
            }
            (AgentEvent::Connected, _) => {
                let pieces = self.capture.tails().into_iter();
                pieces.for_each(|piece| self.agent.send(&FromSupervisor::Output(piece)));
                self.ask_for_input();
            }
            (AgentEvent::Message(_) | AgentEvent::Gone, _) => {}
        }
    }

    fn ask_for_input(&mut self) {
        if let Some(want) = self.stdin.as_ref().and_then(Stdin::want) {
            self.agent.send(&FromSupervisor::NeedsInput(want));
        }
    }

    fn timed_out(&self) -> Outcome {
        Outcome::timed_out(self.assignment.limit_ms.unwrap_or_default())
    }

    fn judge(&self, exit: Exit, out_of_memory: bool) -> Outcome {
        let exec = &self.assignment.exec;
        let error = match exit {
            _ if out_of_memory => Some(match exec.limits.memory_bytes {
                Some(bytes) => {
                    format!("out of memory: killed at the limit of {}", format_size(bytes))
                }
                None => "out of memory: killed because the host ran short".into(),
            }),
            Exit::Code(code) if exec.ok_codes.iter().any(|&ok| i32::from(ok) == code) => None,
            // Windows' faults are known by their hexadecimal.
            Exit::Code(code @ ..0) => Some(format!("exited with code {code} ({code:#X})")),
            Exit::Code(code) => Some(format!("exited with code {code}")),
            Exit::Signal(signal) => Some(format!("killed by signal {}", os::signal_name(signal))),
        };
        let outcome =
            error.map_or_else(Outcome::ok, |error| Outcome::not_ok(Status::Failed, error));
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
