//! The process that owns one run of a workload's task, so that the task outlives its agent.
//!
//! It keeps the task's log, checks its health, and ends it when its lease runs out. The agent starts the next run.
//! Supervisors are forked from one small process, so each costs little time and shares most of its memory.

use std::future::pending;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use covey_agent_core::TaskEvent;
use covey_output::SecretMask;
use covey_spec::Program;
use covey_types::{format_duration, format_size};
use covey_workload::{Cause, InstanceReason, Probe, with_output};
use futures_util::future::LocalBoxFuture;
use tokio::time::{Instant, sleep_until};

use super::enclosure::Enclosure;
use super::health::{self, Health, Verdict};
use super::logs::LogWriter;
use super::output::MaskedOutput;
use super::protocol::{FromSupervisor, RunningTask, TaskRun, ToSupervisor};
use crate::os::{self, Child, Exit, Listener, ProcessTree, Stop};
use crate::supervisor::agent_link::{AgentEvent, AgentLink};

/// How often a supervisor that has no agent looks whether one could still come, and one with a lease reads the clock.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A process may have forked just as the last KILL went round.
const KILL_EVERY: Duration = Duration::from_millis(50);
/// A task gets TERM at most this share of a lease before the lease's end, which leaves time for renewals to be missed.
const LEASE_PER_STOP: u64 = 4;

type Link = AgentLink<ToSupervisor, FromSupervisor>;

struct Task<'a> {
    agent: &'a mut Link,
    /// The name of the supervisor's socket, in the folder in which it runs.
    tag: &'a str,
    run: TaskRun,
    enclosure: Enclosure,
    processes: ProcessTree,
    log: &'a mut LogWriter,
    mask: Option<SecretMask>,
    output: MaskedOutput,
    /// What the agent has last been told.
    state: TaskEvent,
    health: Option<Health>,
    check: Check,
    /// How long before the end of its lease the task gets TERM.
    lease_notice_ms: u64,
    /// Present once the task is being ended: what the agent will be told, and when the task gets KILL.
    ending: Option<(TaskEvent, Instant)>,
}

enum Check {
    None,
    Due(Instant),
    Probing(LocalBoxFuture<'static, Result<(), String>>),
    /// A command runs, and fails at this time.
    Running {
        until: Instant,
        output: MaskedOutput,
    },
}

impl Check {
    /// Returns a probe's result. Meanwhile it reads what a command prints, which would else block it. Cancel-safe.
    async fn probed(&mut self) -> Result<(), String> {
        match self {
            Self::Probing(probe) => probe.await,
            Self::Running { output, .. } => loop {
                output.next().await;
            },
            Self::None | Self::Due(_) => pending().await,
        }
    }
}

/// Forks a supervisor for each listener that the agent sends. Call it before anything is opened, and before any thread is started.
pub fn supervise_tasks() -> anyhow::Result<()> {
    if os::serve_forks().context("only an agent starts a supervisor")? == os::Forked::No {
        return Ok(());
    }
    let inherited = os::become_supervisor()?;
    let tag = inherited.name.clone();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut agent = Link::new(Listener::new(inherited)?);
        let run = loop {
            match agent.next().await {
                AgentEvent::Message(ToSupervisor::Run(run)) => break *run,
                AgentEvent::Gone => return Ok(()),
                AgentEvent::Message(_) | AgentEvent::Connected => {}
            }
        };
        let (mut log, runs_once) = (LogWriter::open(run.log.clone(), run.log_bytes), run.runs_once);
        let end = match Task::start(&mut agent, &tag, run, &mut log) {
            Ok(task) => task.watch().await,
            Err(error) => {
                let cause = Cause::new(InstanceReason::CannotStart, format_args!("{error:#}"));
                log.write(format!("covey: {}\n", cause.error).as_bytes());
                TaskEvent::Ended(Some(cause))
            }
        };
        let has_output = (runs_once && !log.is_empty()).then_some(TaskEvent::HasOutput);
        hand_over(&mut agent, &tag, Vec::from_iter(has_output.into_iter().chain([end]))).await;
        Ok(())
    })
}

/// Stays until an agent has taken the task's last events, which it shows by removing the socket.
async fn hand_over(agent: &mut Link, tag: &str, events: Vec<TaskEvent>) {
    let send = |agent: &mut Link| {
        events.iter().for_each(|event| agent.send(&FromSupervisor::Task { event: event.clone() }))
    };
    send(agent);
    loop {
        match tokio::time::timeout(LOOK_EVERY, agent.next()).await {
            Ok(AgentEvent::Connected) => send(agent),
            _ if !agent.is_connected() && !Path::new(tag).exists() => return,
            _ => {}
        }
    }
}

impl<'a> Task<'a> {
    fn start(
        agent: &'a mut Link,
        tag: &'a str,
        run: TaskRun,
        log: &'a mut LogWriter,
    ) -> anyhow::Result<Self> {
        let lease_ms =
            run.lease_until_ms.map(|until_ms| until_ms.saturating_sub(os::boot_time_ms()));
        anyhow::ensure!(lease_ms != Some(0), "its lease has run out");
        // Whatever else listened there would pass the task's checks.
        for name in run.spec.ports.keys() {
            let address = address_of(&run, name)?;
            anyhow::ensure!(
                !TcpListener::bind(address)
                    .is_err_and(|error| error.kind() == ErrorKind::AddrInUse),
                "something else listens on {address}"
            );
        }
        let mut processes = ProcessTree::new()?;
        let enclosure = Enclosure::create(&run, tag)?;
        let Child { outputs: [output, _], .. } =
            enclosure.spawn(&run.spec.program, |launch| processes.spawn(launch))?;
        let mask = SecretMask::new(run.secrets.values().map(|it| it.0.as_str()));
        let mut task = Self {
            output: MaskedOutput::new(output, mask.clone()),
            state: if run.spec.health.is_some() {
                TaskEvent::NotHealthy(None)
            } else {
                TaskEvent::Healthy
            },
            health: run.spec.health.as_ref().map(|check| Health::new(check, Instant::now())),
            check: if run.spec.health.is_some() { Check::Due(Instant::now()) } else { Check::None },
            lease_notice_ms: run.spec.stop_within_ms.min(lease_ms.unwrap_or(0) / LEASE_PER_STOP),
            ending: None,
            agent,
            tag,
            run,
            enclosure,
            processes,
            log,
            mask,
        };
        task.report_all();
        Ok(task)
    }

    /// Returns the task's end, once all its processes are gone.
    async fn watch(mut self) -> TaskEvent {
        let end = loop {
            let look_at = self.next_look();
            tokio::select! {
                event = self.agent.next() => self.handle(event),
                () = self.processes.changed() => {}
                bytes = self.output.next() => self.note_output(&bytes),
                result = self.check.probed() => self.note_check(result),
                () = async { if let Some(time) = look_at { sleep_until(time).await } else { pending().await } } => {}
            }
            let reaped = self.processes.reap();
            if let Some(exit) = reaped.exit {
                self.handle_exit(exit, reaped.any_left);
            }
            if let Some((end, _)) = self.ending.take_if(|_| !reaped.any_left) {
                break end;
            }
            self.look().await;
        };
        let rest = self.output.rest().await;
        self.log.write(&rest);
        let TaskEvent::Ended(Some(cause)) = end else { return end };
        let new_line =
            if self.output.tail().last().is_some_and(|&byte| byte != b'\n') { "\n" } else { "" };
        self.log.write(format!("{new_line}covey: {}\n", cause.error).as_bytes());
        TaskEvent::Ended(Some(match cause.reason {
            InstanceReason::Exited => {
                Cause::new(cause.reason, with_output(cause.error, self.output.tail()))
            }
            _ => cause,
        }))
    }

    fn handle(&mut self, event: AgentEvent<ToSupervisor>) {
        match event {
            AgentEvent::Message(ToSupervisor::Stop) => self.stop(None),
            AgentEvent::Message(ToSupervisor::Kill) => {
                self.ending.get_or_insert((TaskEvent::Ended(None), Instant::now())).1 =
                    Instant::now();
                self.check = Check::None;
            }
            AgentEvent::Message(ToSupervisor::Renew { until_ms }) if self.ending.is_none() => {
                self.run.lease_until_ms = self.run.lease_until_ms.map(|it| it.max(until_ms))
            }
            AgentEvent::Connected => self.report_all(),
            AgentEvent::Message(_) | AgentEvent::Gone => {}
        }
    }

    fn next_look(&self) -> Option<Instant> {
        let check_at = match self.check {
            Check::Due(time) | Check::Running { until: time, .. } => Some(time),
            Check::None | Check::Probing(_) => None,
        };
        let notice =
            Duration::from_millis(if self.ending.is_some() { 0 } else { self.lease_notice_ms });
        let lease_at = self
            .lease_left()
            .map(|left| Instant::now() + left.saturating_sub(notice).min(LOOK_EVERY));
        let alone_at = (!self.agent.is_connected()).then(|| Instant::now() + LOOK_EVERY);
        [check_at, lease_at, alone_at, self.ending.as_ref().map(|it| it.1)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Does whatever has come due.
    async fn look(&mut self) {
        let (now, lease_left) = (Instant::now(), self.lease_left());
        if lease_left.is_some_and(|left| left.as_millis() <= self.lease_notice_ms.into()) {
            self.stop(Some(Cause::new(
                InstanceReason::LeaseExpired,
                "its lease has run out, since no leader has renewed it",
            )));
        }
        // With its agent's data folder gone, nothing could ever stop the task.
        if !self.agent.is_connected() && !Path::new(self.tag).exists() {
            self.stop(None);
        }
        if self.ending.as_ref().is_some_and(|it| now >= it.1)
            || lease_left.is_some_and(|left| left.is_zero())
        {
            self.kill();
            _ = tokio::time::timeout(KILL_EVERY, self.processes.changed()).await;
            self.ending.iter_mut().for_each(|it| it.1 = now);
        }
        match (&mut self.check, self.processes.take_helper_exit()) {
            (Check::Due(time), _) if now >= *time => self.begin_check(now),
            (Check::Running { .. }, Some(Exit::Code(0))) => self.note_check(Ok(())),
            (Check::Running { output, .. }, Some(exit)) => {
                output.rest().await;
                let error = with_output(format!("its check {exit}"), output.tail());
                self.note_check(Err(error));
            }
            (Check::Running { until, .. }, None) if now >= *until => {
                self.processes.kill_helper();
                self.note_check(Err("its check has taken too long".into()));
            }
            _ => {}
        }
    }

    fn begin_check(&mut self, now: Instant) {
        let Some(check) = self.run.spec.health.clone() else { return };
        let probe = |address, path| {
            Check::Probing(Box::pin(health::probe(address, path, check.timeout_ms)))
        };
        let begun = match check.probe.clone() {
            Probe::Http { port, path } => {
                address_of(&self.run, &port).map(|address| probe(address, Some(path)))
            }
            Probe::Tcp { port } => address_of(&self.run, &port).map(|address| probe(address, None)),
            Probe::Command(text) => {
                let child = self
                    .enclosure
                    .spawn(&Program::Shell(text), |launch| self.processes.spawn_helper(launch));
                child.map(|Child { outputs: [output, _], .. }| Check::Running {
                    until: now + Duration::from_millis(check.timeout_ms),
                    output: MaskedOutput::new(output, self.mask.clone()),
                })
            }
        };
        match begun {
            Ok(check) => self.check = check,
            Err(error) => self.note_check(Err(format!("{error:#}"))),
        }
    }

    fn note_check(&mut self, result: Result<(), String>) {
        let Some(health) = &mut self.health else { return };
        let (verdict, wait) = health.note(result.is_ok(), Instant::now());
        self.check = Check::Due(Instant::now() + wait);
        match (verdict, result.err()) {
            (Verdict::Healthy, _) => self.report(TaskEvent::Healthy),
            // A task that is only slow to start has nothing to report.
            (Verdict::Starting, _)
                if wait
                    < Duration::from_millis(
                        self.run.spec.health.as_ref().map_or(0, |it| it.every_ms.min(50)),
                    ) => {}
            (Verdict::Starting | Verdict::Unhealthy, failure) => {
                self.report(TaskEvent::NotHealthy(failure))
            }
            (Verdict::Restart, failure) => {
                let how = match &self.run.spec.health {
                    Some(check) if !health.has_passed() => format!(
                        "was not healthy within its grace of {}",
                        format_duration(check.grace_ms)
                    ),
                    _ => "has stayed unhealthy".into(),
                };
                self.stop(Some(Cause::new(
                    InstanceReason::Unhealthy,
                    format_args!("it {how}: {}", failure.unwrap_or_default()),
                )));
            }
        }
    }

    /// Sends TERM. Only the first cause counts.
    fn stop(&mut self, cause: Option<Cause>) {
        if self.ending.is_none() {
            self.ending = Some((
                TaskEvent::Ended(cause),
                Instant::now() + Duration::from_millis(self.run.spec.stop_within_ms),
            ));
            self.check = Check::None;
            self.report(TaskEvent::NotHealthy(None));
            self.processes.stop(Stop::Politely);
        }
    }

    /// Processes that outlive the task's first one get no time to stop, unless all had been told to.
    fn handle_exit(&mut self, exit: Exit, any_left: bool) {
        self.enclosure.sandbox.iter_mut().for_each(os::Sandbox::let_end);
        if self.ending.is_none() {
            (self.ending, self.check) =
                (Some((self.end_of(exit), Instant::now() + KILL_EVERY)), Check::None);
            if any_left {
                self.kill();
            }
        }
    }

    fn kill(&mut self) {
        if self.run.priority.is_preemptible() {
            self.enclosure.cgroups.stop_yielding();
        }
        match &self.enclosure.sandbox {
            Some(sandbox) => sandbox.kill(),
            None => self.processes.stop(Stop::ByForce),
        }
    }

    fn end_of(&self, exit: Exit) -> TaskEvent {
        let (cgroups, limit_bytes) =
            (&self.enclosure.cgroups, self.run.spec.resources.memory_bytes);
        let cause = if !cgroups.saw_oom_kill() {
            if self.run.runs_once && exit == Exit::Code(0) {
                return TaskEvent::Finished;
            }
            Cause::new(InstanceReason::Exited, exit)
        } else if limit_bytes > 0 && cgroups.has_reached_its_limit() {
            Cause::new(
                InstanceReason::OutOfMemory,
                format_args!("out of memory: killed at the limit of {}", format_size(limit_bytes)),
            )
        } else if limit_bytes > 0 && self.run.priority.is_preemptible() {
            Cause::new(
                InstanceReason::Preempted,
                "the kernel has killed it, since its host ran short of memory",
            )
        } else {
            Cause::new(
                InstanceReason::OutOfMemory,
                "out of memory: killed because the host ran short",
            )
        };
        TaskEvent::Ended(Some(cause))
    }

    fn lease_left(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.run.lease_until_ms?.saturating_sub(os::boot_time_ms())))
    }

    fn note_output(&mut self, bytes: &[u8]) {
        let was_empty = self.log.is_empty();
        self.log.write(bytes);
        if was_empty {
            self.report_output();
        }
    }

    fn report_output(&mut self) {
        if self.run.runs_once && !self.log.is_empty() {
            self.agent.send(&FromSupervisor::Task { event: TaskEvent::HasOutput });
        }
    }

    fn report(&mut self, event: TaskEvent) {
        if self.state != event {
            self.state = event.clone();
            self.agent.send(&FromSupervisor::Task { event });
        }
    }

    fn report_all(&mut self) {
        let running = RunningTask {
            setting: self.enclosure.setting.clone(),
            requested: self.run.spec.resources.clone(),
        };
        self.agent.send(&FromSupervisor::Running(running.into()));
        self.agent.send(&FromSupervisor::Task { event: self.state.clone() });
        self.report_output();
    }
}

fn address_of(run: &TaskRun, port: &str) -> anyhow::Result<SocketAddr> {
    let ip = run.ip.parse().context("the host has no IP")?;
    Ok(SocketAddr::new(
        ip,
        *run.ports.get(port).with_context(|| format!("it has no port named {port}"))?,
    ))
}
