//! The agent's side of the supervisors of workloads' tasks.

use super::layout::MASTERS_FOLDER;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use covey_agent_core::{StoredWorkloads, TaskEvent, TaskId, TaskStart, WorkloadEvent};
use covey_base::disk;
use covey_types::MonoTime;
use covey_workload::{Cause, InstanceId, InstanceReason};
use tokio::sync::mpsc;

use super::layout::{Layout, OTHER_USERS_FOLDER, tag_of};
use super::protocol::{FromSupervisor, RunningTask, TAG_VARIABLE, TaskRun, ToSupervisor};
use crate::SUPERVISE_TASKS;
use crate::driver::EventSender;
use crate::os::{self, ForkServer, Socket, Sockets};
use crate::supervisor::protocol::Channel;

pub(super) type RunningTasks = BTreeMap<TaskId, Arc<RunningTask>>;

pub(super) struct Tasks {
    layout: Layout,
    log_bytes: u64,
    events: EventSender,
    /// Both come with the first task.
    sockets: Option<Sockets>,
    fork_server: Option<ForkServer>,
    links: BTreeMap<TaskId, mpsc::UnboundedSender<ToSupervisor>>,
    running: Arc<Mutex<RunningTasks>>,
}

impl Tasks {
    /// Kills any task that the stored state does not name.
    pub(super) fn open(
        layout: Layout,
        log_bytes: u64,
        stored: &StoredWorkloads,
        events: EventSender,
    ) -> anyhow::Result<Self> {
        let started = BTreeSet::from_iter(
            stored
                .instances
                .iter()
                .filter(|it| it.units.is_some())
                .map(|it| it.assigned.id.to_string()),
        );
        for file in layout.sockets().read_dir().into_iter().flatten().flatten() {
            let tag = file.file_name().to_string_lossy().into_owned();
            if !tag.split('.').next().is_some_and(|instance| started.contains(instance)) {
                fs::remove_file(file.path())
                    .with_context(|| format!("cannot remove {}", file.path().display()))?;
                os::kill_tagged(TAG_VARIABLE, &tag);
            }
        }
        Ok(Self {
            layout,
            log_bytes,
            events,
            sockets: None,
            fork_server: None,
            links: BTreeMap::new(),
            running: Arc::default(),
        })
    }

    pub(super) fn running(&self) -> RunningTasks {
        self.running.lock().expect("no holder panics").clone()
    }

    /// Returns the task's end, if it cannot be started.
    pub(super) fn start(&mut self, task: TaskId, start: TaskStart) -> Option<TaskEvent> {
        let socket = match self.fork_supervisor(&tag_of(task)) {
            Ok(socket) => socket,
            Err(error) => {
                return Some(TaskEvent::Ended(Some(Cause::new(
                    InstanceReason::CannotStart,
                    format_args!("cannot start a supervisor: {error:#}"),
                ))));
            }
        };
        self.spawn_link(task, Some(socket));
        let TaskStart {
            name,
            spec,
            secrets,
            root,
            priority,
            runs_once,
            user,
            ip,
            ports,
            lease_until,
        } = start;
        let own = self.layout.instance(task.instance);
        let folder = fs::read_link(&own).unwrap_or(own);
        let (log, lease_until_ms) =
            (self.layout.log(task.instance, &name), lease_until.map(boot_time_of));
        self.send(
            task,
            ToSupervisor::Run(
                TaskRun {
                    spec,
                    secrets,
                    priority,
                    runs_once,
                    user,
                    ip,
                    ports,
                    folder,
                    root: root.map(|id| self.layout.roots().join(id.to_string())),
                    hidden: vec![
                        self.layout.data.clone(),
                        OTHER_USERS_FOLDER.into(),
                        MASTERS_FOLDER.into(),
                    ],
                    log,
                    log_bytes: self.log_bytes,
                    lease_until_ms,
                }
                .into(),
            ),
        );
        None
    }

    pub(super) fn adopt(&mut self, task: TaskId) {
        let socket = self.sockets().and_then(|sockets| Ok(sockets.connect(&tag_of(task))?));
        self.spawn_link(task, socket.ok());
    }

    pub(super) fn stop(&self, task: TaskId) {
        self.send(task, ToSupervisor::Stop);
    }

    pub(super) fn kill(&self, task: TaskId) {
        self.send(task, ToSupervisor::Kill);
    }

    pub(super) fn renew(&self, task: TaskId, until: MonoTime) {
        self.send(task, ToSupervisor::Renew { until_ms: boot_time_of(until) });
    }

    pub(super) fn forget(&mut self, instance: InstanceId) {
        self.links.retain(|task, _| task.instance != instance);
    }

    fn send(&self, task: TaskId, message: ToSupervisor) {
        self.links.get(&task).map(|link| link.send(message));
    }

    fn sockets(&mut self) -> anyhow::Result<&Sockets> {
        if self.sockets.is_none() {
            disk::create_private_folder(&self.layout.sockets())?;
            self.sockets = Some(Sockets::open(&self.layout.sockets())?);
        }
        self.sockets.as_ref().context("they have just been opened")
    }

    fn fork_supervisor(&mut self, tag: &str) -> anyhow::Result<Socket> {
        _ = fs::remove_file(self.layout.sockets().join(tag));
        let (listener, socket) = self.sockets()?.listen(tag)?;
        if self.fork_server.as_ref().is_none_or(|server| server.fork(&listener).is_err()) {
            self.fork_server
                .insert(ForkServer::start(SUPERVISE_TASKS, &self.layout.sockets())?)
                .fork(&listener)?;
        }
        Ok(socket)
    }

    /// Without a socket, the task has been found gone.
    fn spawn_link(&mut self, task: TaskId, socket: Option<Socket>) {
        let (sender, mut messages) = mpsc::unbounded_channel();
        self.links.insert(task, sender);
        let (events, running, path) =
            (self.events.clone(), self.running.clone(), self.layout.sockets().join(tag_of(task)));
        tokio::spawn(async move {
            let killed = socket
                .is_some()
                .then(|| Cause::new(InstanceReason::Exited, "its supervisor was killed"));
            let mut channel = socket.map(Channel::new);
            let ended = loop {
                let Some(channel) = &mut channel else { break None };
                tokio::select! {
                    Some(message) = messages.recv() => channel.send(&message),
                    report = channel.receive() => match report {
                        Some(FromSupervisor::Task { event: end @ (TaskEvent::Ended(_) | TaskEvent::Finished) }) => break Some(end),
                        Some(FromSupervisor::Task { event }) => events.workloads(WorkloadEvent::Task { task, event }),
                        Some(FromSupervisor::Running(it)) => _ = running.lock().expect("no holder panics").insert(task, it.into()),
                        Some(FromSupervisor::Unknown) => {}
                        None => break None,
                    },
                }
            };
            if ended.is_none() && path.exists() {
                _ = tokio::task::spawn_blocking(move || {
                    os::kill_tagged(TAG_VARIABLE, &tag_of(task))
                })
                .await;
            }
            // A supervisor whose task has ended leaves once its socket has gone.
            _ = fs::remove_file(path);
            running.lock().expect("no holder panics").remove(&task);
            events.workloads(WorkloadEvent::Task {
                task,
                event: ended.unwrap_or(TaskEvent::Ended(killed)),
            });
        });
    }
}

/// The clocks are read in the order that makes the result too early, if anything.
fn boot_time_of(time: MonoTime) -> u64 {
    let boot_time_ms = os::boot_time_ms();
    boot_time_ms + time.ms_since(covey_base::steady_time().plus_ms(1))
}
