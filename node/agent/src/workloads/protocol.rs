//! The messages between an agent and the supervisor of a workload's task. A supervisor may be older than its agent.

use std::collections::BTreeMap;
use std::path::PathBuf;

use covey_agent_core::TaskEvent;
use covey_spec::SecretString;
use covey_workload::{Ports, Priority, Resources, TaskSpec};
use serde::{Deserialize, Serialize};

use crate::supervisor::protocol::TaskSetting;

/// Each of a task's processes has its tag in this variable, by which it is found if its supervisor is killed.
pub(super) const TAG_VARIABLE: &str = "COVEY_TASK_ID";

#[derive(Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(super) enum ToSupervisor {
    Run(Box<TaskRun>),
    Stop,
    Kill,
    /// By [`crate::os::boot_time_ms`], which also runs while the host is suspended.
    Renew {
        until_ms: u64,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(super) enum FromSupervisor {
    Running(Box<RunningTask>),
    Task {
        event: TaskEvent,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TaskRun {
    pub(super) spec: TaskSpec,
    pub(super) secrets: BTreeMap<String, SecretString>,
    pub(super) priority: Priority,
    pub(super) runs_once: bool,
    pub(super) user: Option<String>,
    pub(super) ip: String,
    pub(super) ports: Ports,
    pub(super) folder: PathBuf,
    /// Where the artifact of its `root` has been unpacked.
    pub(super) root: Option<PathBuf>,
    /// What no sandbox may show.
    pub(super) hidden: Vec<PathBuf>,
    pub(super) log: PathBuf,
    pub(super) log_bytes: u64,
    pub(super) lease_until_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RunningTask {
    pub(super) setting: TaskSetting,
    pub(super) requested: Resources,
}
