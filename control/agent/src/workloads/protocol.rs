//! What the core and its driver say to each other about workloads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_spec::{ArtifactId, SecretString};
use covey_types::MonoTime;
use covey_wire::{Assigned, Generation, LogChunk, LogRequest, NameChanges, Revision};
use covey_workload::{Cause, InstanceId, Ports, Priority, TaskSpec};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId {
    pub instance: InstanceId,
    /// Its place among the instance's tasks, in the order of their names.
    pub number: usize,
}

/// All that a host needs in order to run its instances with no master, also after a reboot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoredWorkloads {
    pub generation: Generation,
    pub ip: String,
    pub revisions: Vec<Revision>,
    pub instances: Vec<StoredInstance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredInstance {
    pub assigned: Assigned,
    /// Present once the instance is prepared.
    pub ports: Option<Ports>,
    /// Which units of each named resource it has. Present once its tasks may have started.
    pub units: Option<BTreeMap<String, Vec<u32>>>,
    pub restarts: u32,
    /// The numbers of the tasks that have run once, and have exited with 0.
    pub finished_tasks: BTreeSet<usize>,
    /// Present once the host has ended it by itself.
    pub end: Option<InstanceEnd>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InstanceEnd {
    Finished,
    Cut(Cause),
}

#[derive(Debug)]
pub enum WorkloadEffect {
    /// Replace what is stored, durably. Answer with [`WorkloadEvent::Stored`], even if that fails.
    Store(Box<StoredWorkloads>),
    /// Make the instance's folder, unpack its artifacts there, and choose its ports, but none of `taken`. Answer with
    /// [`WorkloadEvent::Prepared`].
    Prepare {
        instance: InstanceId,
        revision: Arc<Revision>,
        taken: BTreeSet<u16>,
    },
    /// [`TaskEvent::Ended`] comes in the end.
    Start {
        task: TaskId,
        start: Box<TaskStart>,
    },
    /// Find a task that an earlier agent may have started. [`TaskEvent::Ended`] comes at once if it is gone.
    Adopt(TaskId),
    Stop(TaskId),
    /// Like [`Self::Stop`], with no time to stop.
    Kill(TaskId),
    /// Answer with [`WorkloadEvent::Measured`].
    Measure,
    /// The task may run until this time.
    Renew {
        task: TaskId,
        until: MonoTime,
    },
    /// None of its tasks is running. Give up any preparation, and remove its folder.
    Remove(InstanceId),
    /// Answer with [`WorkloadEvent::Log`].
    ReadLog {
        id: u64,
        request: LogRequest,
    },
    Names(NameChanges),
}

#[derive(Debug)]
pub struct TaskStart {
    pub name: String,
    /// With Covey's own variables in its `env`.
    pub spec: TaskSpec,
    pub secrets: BTreeMap<String, SecretString>,
    /// The artifact that the spec's `root` names.
    pub root: Option<ArtifactId>,
    pub priority: Priority,
    /// An exit with 0 is [`TaskEvent::Finished`].
    pub runs_once: bool,
    pub user: Option<String>,
    pub ip: String,
    /// The ports of all the instance's tasks.
    pub ports: Ports,
    /// The task must have ended by then, unless its lease is renewed.
    pub lease_until: Option<MonoTime>,
}

#[derive(Debug)]
pub enum WorkloadEvent {
    /// The driver passes it once, before the agent has a link. `own_user` is the name of the agent's OS user.
    Restored {
        stored: Box<StoredWorkloads>,
        own_user: String,
    },
    Stored,
    Prepared {
        instance: InstanceId,
        result: Result<Ports, String>,
    },
    Task {
        task: TaskId,
        event: TaskEvent,
    },
    Log {
        id: u64,
        chunk: LogChunk,
    },
    Measured(Measurement),
}

#[derive(Debug, Default)]
pub struct Measurement {
    /// Only of the tasks that are running, and have cgroups.
    pub tasks: BTreeMap<TaskId, TaskSample>,
    /// What the host offers, and how much more all its processes could have before it must evict. The latter may be less than none.
    pub offered_bytes: u64,
    pub spare_bytes: i64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TaskSample {
    /// Since the task last started.
    pub cpu_us: u64,
    pub memory_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskEvent {
    /// The task is running, and has yet to be found healthy or has stopped being so. The text is its check's last failure.
    NotHealthy(Option<String>),
    Healthy,
    /// All its processes are gone. There is no cause if it was told to stop, or if the host has rebooted.
    Ended(Option<Cause>),
    /// Like [`Self::Ended`], for a task that runs once and has exited with 0.
    Finished,
    /// A task that runs once has written to its log.
    HasOutput,
}
