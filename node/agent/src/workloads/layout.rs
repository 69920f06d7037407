//! Where the files of workloads are.

use std::path::{Path, PathBuf};

use covey_agent_core::TaskId;
use covey_workload::InstanceId;

/// No other user can enter an agent's data folder, so their instances' folders are here.
pub(super) const OTHER_USERS_FOLDER: &str = "/var/lib/covey-instances";
/// Where a master on the same host has its data, if it has been installed as a service.
pub(super) const MASTERS_FOLDER: &str = "/var/lib/covey-master";

#[derive(Clone)]
pub(super) struct Layout {
    /// The agent's data folder.
    pub(super) data: PathBuf,
    pub(super) root: PathBuf,
}

impl Layout {
    pub(super) fn new(data: &Path) -> Self {
        Self { data: data.into(), root: data.join("workloads") }
    }

    pub(super) fn state(&self) -> PathBuf {
        self.root.join("state")
    }

    pub(super) fn sockets(&self) -> PathBuf {
        self.root.join("sockets")
    }

    pub(super) fn instances(&self) -> PathBuf {
        self.root.join("instances")
    }

    /// The instance's folder, or a symlink to it.
    pub(super) fn instance(&self, id: InstanceId) -> PathBuf {
        self.instances().join(id.to_string())
    }

    /// Has the artifacts that tasks have as their roots, each under its id.
    pub(super) fn roots(&self) -> PathBuf {
        self.root.join("roots")
    }

    pub(super) fn logs(&self) -> PathBuf {
        self.root.join("logs")
    }

    pub(super) fn log(&self, instance: InstanceId, task: &str) -> PathBuf {
        self.logs().join(instance.to_string()).join(task)
    }
}

/// The name of a task's socket. It is also in the names of its cgroups, and among its variables.
pub(super) fn tag_of(TaskId { instance, number }: TaskId) -> String {
    format!("{instance}.{number:x}")
}
