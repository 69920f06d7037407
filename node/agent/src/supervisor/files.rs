//! The names of a supervisor's files. The paths are relative to the agent's data folder, in which a
//! supervisor runs.

use std::path::{Path, PathBuf};

use covey_agent_core::RunId;

pub(super) const FOLDER: &str = "supervisors";

pub(super) fn socket_name(run: RunId) -> String {
    format!("{:016x}", run.supervisor)
}

/// The first run of the supervisor that has this socket.
pub(super) fn first_run_of(socket_name: &str) -> Option<RunId> {
    u64::from_str_radix(socket_name, 16).ok().map(RunId::first)
}

pub(super) fn socket(run: RunId) -> PathBuf {
    Path::new(FOLDER).join(socket_name(run))
}

/// Holds the run's [`super::protocol::StoredResult`].
pub(super) fn result(run: RunId) -> PathBuf {
    socket(run).with_extension(format!("{}.ended", run.number))
}

/// Proves that the agent died before it gave this run its command, which may therefore start over.
pub(super) fn unused_marker(run: RunId) -> PathBuf {
    socket(run).with_extension(format!("{}.unused", run.number))
}

/// The named pipe by which a producer's stdout reaches the agent.
pub(super) fn stream_pipe(run: RunId) -> PathBuf {
    socket(run).with_extension("stream")
}
