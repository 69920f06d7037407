//! The process that owns one run of a workload's task, so that the task outlives its agent.
//!
//! It keeps the task's log, checks its health, and ends it when its lease runs out. The agent starts the next run.
//! Supervisors are forked from one small process, so each costs little time and shares most of its memory.

use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use covey_agent_core::TaskEvent;
use covey_spec::{Limits, Program};
use covey_types::{format_duration, format_size};
use covey_workload::{Cause, InstanceReason, Ports, Probe, Resources, TaskSpec, with_output};
use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use super::health::{self, Health, Verdict};
use super::logs::LogWriter;
use crate::os::{self, Account, Exit, Launch, Listener, Output, ProcessTree, Service, Stop};
use crate::supervisor::agent_link::{AgentEvent, AgentLink};
use crate::supervisor::launch;

/// Each of a task's processes has its tag in this variable, by which it is found if its supervisor is killed.
pub(super) const TAG_VARIABLE: &str = "COVEY_TASK_ID";
/// How often a supervisor that has no agent looks whether one could still come, and one with a lease reads the clock.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A process may have forked just as the last KILL went round.
const KILL_EVERY: Duration = Duration::from_millis(50);
/// A task gets TERM at most this share of a lease before the lease's end, which leaves time for renewals to be missed.
const LEASE_PER_STOP: u64 = 4;
/// How much of the end of a task's output goes into the cause of its failure.
const TAIL_BYTES: usize = 160;

/// A supervisor may be older than its agent.
#[derive(Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(super) enum ToSupervisor {
    Run(Box<TaskRun>),
    Stop,
    /// By [`os::boot_time_ms`], which also runs while the host is suspended.
    Renew {
        until_ms: u64,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(super) enum FromSupervisor {
    Running {
        cgroups: Vec<PathBuf>,
        requested: Resources,
    },
    Task {
        event: TaskEvent,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TaskRun {
    pub(super) spec: TaskSpec,
    pub(super) user: Option<String>,
    pub(super) ip: String,
    pub(super) ports: Ports,
    pub(super) folder: PathBuf,
    pub(super) log: PathBuf,
    pub(super) log_bytes: u64,
    pub(super) lease_until_ms: Option<u64>,
}

type Link = AgentLink<ToSupervisor, FromSupervisor>;

struct Task<'a> {
    agent: &'a mut Link,
    /// The name of the supervisor's socket, in the folder in which it runs.
    tag: &'a str,
    run: TaskRun,
    processes: ProcessTree,
    log: LogWriter,
    output: Option<Output>,
    tail: Vec<u8>,
    /// What the agent has last been told.
    state: TaskEvent,
    health: Option<Health>,
    check: Check,
    /// How long before the end of its lease the task gets TERM.
    lease_notice_ms: u64,
    /// Present once the task is being ended: why, and when it gets KILL.
    ending: Option<(Option<Cause>, Instant)>,
}

enum Check {
    None,
    Due(Instant),
    Probing(LocalBoxFuture<'static, Result<(), String>>),
    /// A command runs, and fails at this time.
    Running {
        until: Instant,
        output: Option<Output>,
        tail: Vec<u8>,
    },
}

impl Check {
    /// Returns a probe's result. Meanwhile it reads what a command prints, which would else block it. Cancel-safe.
    async fn probed(&mut self) -> Result<(), String> {
        match self {
            Self::Probing(probe) => return probe.await,
            Self::Running { output, tail, .. } => {
                while let Some(open) = output {
                    let mut bytes = Vec::new();
                    let is_open = poll_fn(|task| open.poll_read(task, &mut bytes)).await;
                    extend_tail(tail, &bytes);
                    output.take_if(|_| !is_open);
                }
            }
            Self::None | Self::Due(_) => {}
        }
        pending().await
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
        let cause = Task::new(&mut agent, &tag, run)?.run().await;
        hand_over(&mut agent, &tag, cause).await;
        Ok(())
    })
}

/// Stays until an agent has taken the task's end, which it shows by removing the socket.
async fn hand_over(agent: &mut Link, tag: &str, cause: Option<Cause>) {
    let ended = FromSupervisor::Task { event: TaskEvent::Ended(cause) };
    agent.send(&ended);
    loop {
        match tokio::time::timeout(LOOK_EVERY, agent.next()).await {
            Ok(AgentEvent::Connected) => agent.send(&ended),
            _ if !agent.is_connected() && !Path::new(tag).exists() => return,
            _ => {}
        }
    }
}

impl<'a> Task<'a> {
    fn new(agent: &'a mut Link, tag: &'a str, run: TaskRun) -> anyhow::Result<Self> {
        let lease_ms =
            run.lease_until_ms.map_or(0, |until_ms| until_ms.saturating_sub(os::boot_time_ms()));
        Ok(Self {
            processes: ProcessTree::new()?,
            log: LogWriter::open(run.log.clone(), run.log_bytes),
            output: None,
            tail: Vec::new(),
            state: if run.spec.health.is_some() {
                TaskEvent::NotHealthy(None)
            } else {
                TaskEvent::Healthy
            },
            health: run.spec.health.as_ref().map(|check| Health::new(check, Instant::now())),
            check: if run.spec.health.is_some() { Check::Due(Instant::now()) } else { Check::None },
            lease_notice_ms: run.spec.stop_within_ms.min(lease_ms / LEASE_PER_STOP),
            ending: None,
            agent,
            tag,
            run,
        })
    }

    /// Returns once all the task's processes are gone.
    async fn run(mut self) -> Option<Cause> {
        let cause = match self.start() {
            Ok(()) => self.watch().await,
            Err(error) => Some(Cause::new(InstanceReason::CannotStart, format_args!("{error:#}"))),
        };
        if let Some(Cause { error, .. }) = &cause {
            let new_line =
                if self.tail.last().is_some_and(|&byte| byte != b'\n') { "\n" } else { "" };
            self.log.write(format!("{new_line}covey: {error}\n").as_bytes());
        }
        cause.map(|cause| {
            if cause.reason == InstanceReason::Exited {
                Cause::new(cause.reason, with_output(cause.error, &self.tail))
            } else {
                cause
            }
        })
    }

    fn start(&mut self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.lease_left().is_none_or(|left| !left.is_zero()),
            "its lease has run out"
        );
        // Whatever else listened there would pass the task's checks.
        for name in self.run.spec.ports.keys() {
            let address = self.address_of(name)?;
            anyhow::ensure!(
                !TcpListener::bind(address)
                    .is_err_and(|error| error.kind() == ErrorKind::AddrInUse),
                "something else listens on {address}"
            );
        }
        let launch = self.launch_of(&self.run.spec.program)?;
        let [output, _] =
            launch::spawn(&self.run.spec.program, launch, |launch| self.processes.spawn(launch))?
                .outputs;
        self.output = Some(output);
        self.report_all();
        Ok(())
    }

    async fn watch(&mut self) -> Option<Cause> {
        let mut buffer = Vec::new();
        loop {
            let look_at = self.next_look();
            buffer.clear();
            tokio::select! {
                event = self.agent.next() => self.handle(event),
                () = self.processes.changed() => {}
                is_open = poll_fn(|task| self.output.as_mut().map_or(std::task::Poll::Pending, |it| it.poll_read(task, &mut buffer))) => {
                    self.output.take_if(|_| !is_open);
                    self.note_output(&buffer);
                }
                result = self.check.probed() => self.note_check(result),
                () = async { if let Some(time) = look_at { sleep_until(time).await } else { pending().await } } => {}
            }
            let reaped = self.processes.reap();
            if let Some(exit) = reaped.exit {
                self.end(Some(self.cause_of(exit)), reaped.any_left);
            }
            if self.ending.is_some() && !reaped.any_left {
                break;
            }
            self.look().await;
        }
        if let Some(mut output) = self.output.take() {
            output.read_rest(&mut buffer).await;
            self.note_output(&buffer);
        }
        self.processes.release();
        self.ending.take()?.0
    }

    fn handle(&mut self, event: AgentEvent<ToSupervisor>) {
        match event {
            AgentEvent::Message(ToSupervisor::Stop) => self.end(None, true),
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
            self.end(
                Some(Cause::new(
                    InstanceReason::LeaseExpired,
                    "its lease has run out, since no leader has renewed it",
                )),
                true,
            );
        }
        // With its agent's data folder gone, nothing could ever stop the task.
        if !self.agent.is_connected() && !Path::new(self.tag).exists() {
            self.end(None, true);
        }
        if self.ending.as_ref().is_some_and(|it| now >= it.1)
            || lease_left.is_some_and(|left| left.is_zero())
        {
            self.processes.stop(Stop::ByForce);
            _ = tokio::time::timeout(KILL_EVERY, self.processes.changed()).await;
            self.ending.iter_mut().for_each(|it| it.1 = now);
        }
        match (&mut self.check, self.processes.take_helper_exit()) {
            (Check::Due(time), _) if now >= *time => self.begin_check(now),
            (Check::Running { .. }, Some(Exit::Code(0))) => self.note_check(Ok(())),
            (Check::Running { output, tail, .. }, Some(exit)) => {
                if let Some(output) = output {
                    let mut bytes = Vec::new();
                    output.read_rest(&mut bytes).await;
                    extend_tail(tail, &bytes);
                }
                let error = with_output(format!("its check {exit}"), tail);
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
                self.address_of(&port).map(|address| probe(address, Some(path)))
            }
            Probe::Tcp { port } => self.address_of(&port).map(|address| probe(address, None)),
            Probe::Command(text) => {
                let program = Program::Shell(text);
                let child = self.launch_of(&program).and_then(|launch| {
                    launch::spawn(&program, launch, |launch| self.processes.spawn_helper(launch))
                });
                child.map(|os::Child { outputs: [output, _], .. }| Check::Running {
                    until: now + Duration::from_millis(check.timeout_ms),
                    output: Some(output),
                    tail: Vec::new(),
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
                self.end(
                    Some(Cause::new(
                        InstanceReason::Unhealthy,
                        format_args!("it {how}: {}", failure.unwrap_or_default()),
                    )),
                    true,
                );
            }
        }
    }

    /// Only the first cause counts. Processes that outlive the task's first one get no time to stop.
    fn end(&mut self, cause: Option<Cause>, any_left: bool) {
        if self.ending.is_some() {
            return;
        }
        let has_exited = cause.as_ref().is_some_and(|it| {
            matches!(it.reason, InstanceReason::Exited | InstanceReason::OutOfMemory)
        });
        self.ending = Some((
            cause,
            Instant::now()
                + Duration::from_millis(if has_exited { 0 } else { self.run.spec.stop_within_ms }),
        ));
        self.check = Check::None;
        if any_left {
            self.report(TaskEvent::NotHealthy(None));
            self.processes.stop(if has_exited { Stop::ByForce } else { Stop::Politely });
        }
    }

    fn cause_of(&self, exit: Exit) -> Cause {
        match self.run.spec.resources.memory_bytes {
            _ if !self.processes.saw_oom_kill() => Cause::new(InstanceReason::Exited, exit),
            0 => Cause::new(
                InstanceReason::OutOfMemory,
                "out of memory: killed because the host ran short",
            ),
            bytes => Cause::new(
                InstanceReason::OutOfMemory,
                format_args!("out of memory: killed at the limit of {}", format_size(bytes)),
            ),
        }
    }

    fn launch_of(&self, program: &Program) -> anyhow::Result<Launch> {
        let TaskRun { spec, user, folder, .. } = &self.run;
        let mut env =
            BTreeMap::from_iter(spec.env.iter().map(|(name, value)| (name.clone(), value.into())));
        env.insert(TAG_VARIABLE.into(), self.tag.into());
        Ok(Launch {
            account: Account::find(user.as_deref())?,
            folders: vec![folder.clone()],
            call: launch::call_of(program, Path::new(""))?,
            env,
            limits: Limits {
                memory_bytes: Some(spec.resources.memory_bytes).filter(|&bytes| bytes > 0),
                ..Limits::default()
            },
            stdin: false,
            stdout: None,
            terminal: None,
            service: Some(Service {
                tag: self.tag.into(),
                share_millicpus: spec.resources.millicpus,
            }),
        })
    }

    fn address_of(&self, port: &str) -> anyhow::Result<SocketAddr> {
        let ip = self.run.ip.parse().context("the host has no IP")?;
        Ok(SocketAddr::new(
            ip,
            *self.run.ports.get(port).with_context(|| format!("it has no port named {port}"))?,
        ))
    }

    fn lease_left(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.run.lease_until_ms?.saturating_sub(os::boot_time_ms())))
    }

    fn note_output(&mut self, bytes: &[u8]) {
        self.log.write(bytes);
        extend_tail(&mut self.tail, bytes);
    }

    fn report(&mut self, event: TaskEvent) {
        if self.state != event {
            self.state = event.clone();
            self.agent.send(&FromSupervisor::Task { event });
        }
    }

    fn report_all(&mut self) {
        self.agent.send(&FromSupervisor::Running {
            cgroups: self.processes.cgroup_folders(),
            requested: self.run.spec.resources.clone(),
        });
        self.agent.send(&FromSupervisor::Task { event: self.state.clone() });
    }
}

fn extend_tail(tail: &mut Vec<u8>, bytes: &[u8]) {
    tail.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
}
