//! The calls that differ between operating systems.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;
#[cfg(any(windows, test))]
mod windows_text;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use covey_spec::{JobSecrets, Limits, SecretString};

#[cfg(unix)]
pub(crate) use self::unix::*;
#[cfg(windows)]
pub(crate) use self::windows::*;

/// A job's password, where the system needs it to log the user on. Elsewhere it has no use past its check.
pub(crate) fn logon_password(secrets: &JobSecrets) -> Option<SecretString> {
    if cfg!(windows) { secrets.password.clone() } else { None }
}

/// How to start a task's first process.
pub(crate) struct Launch {
    pub(crate) account: Account,
    /// The task starts in the first of these folders that the user can enter.
    pub(crate) folders: Vec<PathBuf>,
    pub(crate) call: Call,
    /// Variables to set on top of a login's.
    pub(crate) env: BTreeMap<String, OsString>,
    pub(crate) limits: Limits,
    pub(crate) stdin: bool,
    /// A named pipe that takes stdout, in place of the supervisor.
    #[cfg_attr(windows, expect(dead_code, reason = "it has no such pipes"))]
    pub(crate) stdout: Option<PathBuf>,
    /// The task's controlling terminal, which takes all three of its streams.
    #[cfg_attr(windows, expect(dead_code, reason = "it has no terminals"))]
    pub(crate) terminal: Option<PtyName>,
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux runs workloads"))]
    pub(crate) confinement: Option<Confinement>,
}

/// Where a workload's task runs. Its first process, its checks and a shell in it all join this.
/// Their stderr goes with their stdout, and they die with their supervisors.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Confinement {
    pub(crate) cgroups: Vec<PathBuf>,
    pub(crate) is_preemptible: bool,
    pub(crate) sandbox: Option<SandboxAddress>,
}

/// All that a process needs in order to enter a sandbox.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct SandboxAddress {
    /// The sandbox's first process, and the inode of its mount namespace, since the system reuses ids.
    init: i32,
    namespace: u64,
    /// Present if it has a user namespace, in which `RLIMIT_NPROC` counts only its own processes.
    max_processes: Option<u32>,
    /// It has a root of its own, which may lack the user's shell.
    has_own_root: bool,
    may_bind_low_ports: bool,
}

/// The slave side of one pseudo-terminal. Its path alone would not do, since the system reuses those.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct PtyName {
    path: PathBuf,
    /// Its inode's time of change, in seconds and nanoseconds.
    changed: (i64, i64),
}

pub(crate) enum Call {
    /// Text for the user's shell.
    Shell(String),
    /// The first of `names` that is found.
    Program { names: Vec<OsString>, arguments: Vec<OsString> },
}

pub(crate) struct Child {
    /// Both ends of the pipe. The reader shows what the task has left unread.
    pub(crate) stdin: Option<(io::PipeReader, io::PipeWriter)>,
    pub(crate) outputs: [Output; 2],
}

/// The step at which starting a process can fail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Process,
    Limits,
    #[cfg_attr(windows, expect(dead_code, reason = "the user has logged on by then"))]
    User,
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux has a sandbox"))]
    Sandbox,
    Folder,
    Program,
}

pub(crate) struct SpawnError(pub(crate) Step, pub(crate) io::Error);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(i32),
    #[cfg_attr(windows, expect(dead_code, reason = "it has no signals"))]
    Signal(i32),
}

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            // Windows' faults are known by their hexadecimal codes.
            Self::Code(code @ ..0) => write!(f, "exited with code {code} ({code:#X})"),
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "killed by signal {}", signal_name(signal)),
        }
    }
}

pub(crate) struct Reaped {
    /// How the task's first process ended, if it just did.
    pub(crate) exit: Option<Exit>,
    pub(crate) any_left: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Stop {
    Politely,
    ByForce,
}

/// The names and values of the system's facts. A value is `None` where the host does not give it.
pub(crate) type Facts = [(&'static str, Option<String>); 8];
