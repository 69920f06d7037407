//! A task's sandbox: mount, PID and IPC namespaces, and a user namespace if the agent is not root.
//!
//! Its first process, `init`, builds the file system and then only reaps orphans. All else enters it from outside.
//! When `init` ends, the kernel kills every process in the sandbox.
//!
//! | Module | Does |
//! |---|---|
//! | `file_system` | Decides what a task sees |
//! | `mounts` | Makes and attaches mounts, by descriptor |
//! | `entry` | Takes a process in, and its privileges away |
//! | `seccomp` | Lists the system calls that are refused |

mod entry;
mod file_system;
mod mounts;
mod seccomp;

use std::fs;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use covey_workload::Volume;
use nix::errno::Errno;
use nix::sys::prctl;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

pub(crate) use self::entry::SandboxEntry;
pub(crate) use self::mounts::{descriptor_path, open_in_root};
use crate::os::{Account, SandboxAddress};

/// What `init` says when the sandbox is ready. Anything else is an error's text.
const READY: &str = "ready";
/// From this version on, each PID namespace has its own `pid_max`. Before it, that file is the host's.
const OWN_PID_MAX_SINCE: (u32, u32) = (6, 14);
/// Once a namespace's ids have wrapped round, the kernel passes over the lowest.
const RESERVED_PIDS: u32 = 300;

pub(crate) struct SandboxSpec<'a> {
    pub(crate) account: &'a Account,
    /// The instance's folder.
    pub(crate) folder: &'a Path,
    /// What takes the place of the host's system folders.
    pub(crate) root: Option<&'a Path>,
    pub(crate) volumes: &'a [Volume],
    /// The folders of the host's that the task must not see, whatever holds them.
    pub(crate) hidden: &'a [PathBuf],
    /// The task's own, which it may read, so that a runtime can find its limits.
    pub(crate) cgroups: &'a [PathBuf],
    pub(crate) has_gpus: bool,
    pub(crate) may_bind_low_ports: bool,
    pub(crate) max_processes: u32,
    /// A cgroup enforces `max_processes`.
    pub(crate) is_capped: bool,
}

pub(crate) struct Sandbox {
    address: SandboxAddress,
    init: OwnedFd,
    /// While this is open, `init` stays even if nothing else is in the sandbox.
    keeps_open: Option<PipeWriter>,
}

impl Sandbox {
    /// The caller must have no other thread, and must reap the child that this starts.
    #[expect(unsafe_code, reason = "no safe wrapper forks into new namespaces")]
    pub(crate) fn create(spec: &SandboxSpec) -> anyhow::Result<Self> {
        let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
        let own_ids = (!uid.is_root()).then_some((uid.as_raw(), gid.as_raw()));
        let user_namespace = own_ids.map_or(0, |_| libc::CLONE_NEWUSER);
        let ((mut reports, mut report), (is_open, keeps_open)) = (io::pipe()?, io::pipe()?);
        // SAFETY: this process has one thread.
        let forked = unsafe {
            fork_with(libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | user_namespace)
        };
        let Some(init) = forked.map_err(io::Error::from).context("cannot make namespaces")? else {
            drop((reports, keeps_open));
            let built = std::panic::catch_unwind(|| build(spec, own_ids))
                .unwrap_or_else(|_| Err(anyhow!("its first process has crashed")));
            _ = report.write_all(
                built
                    .as_ref()
                    .map_or_else(|error| format!("{error:#}"), |()| READY.into())
                    .as_bytes(),
            );
            if built.is_ok() {
                reap_orphans(is_open);
            }
            // SAFETY: this ends the child at once, and runs nothing of the parent's.
            unsafe { libc::_exit(0) }
        };
        drop(report);
        let mut said = String::new();
        reports.read_to_string(&mut said)?;
        ensure!(
            said == READY,
            "{}",
            if said.is_empty() { "its first process was killed" } else { &said }
        );
        let address = SandboxAddress {
            init: init.as_raw_pid(),
            namespace: mount_namespace_of(init)?,
            max_processes: own_ids.map(|_| spec.max_processes),
            has_own_root: spec.root.is_some(),
            may_bind_low_ports: spec.may_bind_low_ports,
        };
        Ok(Self {
            address,
            init: rustix::process::pidfd_open(init, PidfdFlags::empty())?,
            keeps_open: Some(keeps_open),
        })
    }

    pub(crate) fn address(&self) -> SandboxAddress {
        self.address
    }

    /// Lets the sandbox end once the orphans in it have.
    pub(crate) fn let_end(&mut self) {
        self.keeps_open = None;
    }

    /// Kills every process in it.
    pub(crate) fn kill(&self) {
        _ = rustix::process::pidfd_send_signal(&self.init, Signal::KILL);
    }
}

/// Like `fork`, with further flags of `clone`. The child gets `None`.
///
/// # Safety
///
/// This process must have one thread, which holds no lock.
#[expect(unsafe_code, reason = "the wrappers of clone want a new stack")]
unsafe fn fork_with(flags: libc::c_int) -> nix::Result<Option<Pid>> {
    let (flags, none) = ((flags | libc::SIGCHLD) as libc::c_long, 0 as libc::c_long);
    // SAFETY: the child has a copy of all memory, its stack included. With one thread, it may do anything.
    let id =
        Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, none, none, none, none) })?;
    Ok(Pid::from_raw(id as i32))
}

fn mount_namespace_of(process: Pid) -> io::Result<u64> {
    Ok(fs::metadata(format!("/proc/{}/ns/mnt", process.as_raw_pid()))?.ino())
}

/// Runs in `init`. `own_ids` are the user and the group of an agent that is not root.
fn build(spec: &SandboxSpec, own_ids: Option<(u32, u32)>) -> anyhow::Result<()> {
    if let Some((uid, gid)) = own_ids {
        let maps = [
            ("setgroups", "deny".into()),
            ("uid_map", format!("{uid} {uid} 1")),
            ("gid_map", format!("{gid} {gid} 1")),
        ];
        for (file, text) in maps {
            fs::write(format!("/proc/self/{file}"), text)
                .context("cannot set up a user namespace")?;
        }
    } else if !spec.is_capped {
        ensure!(
            kernel_version() >= Some(OWN_PID_MAX_SINCE),
            "cannot cap its processes: the agent has no pids cgroup, and Linux is older than 6.14"
        );
        fs::write("/proc/sys/kernel/pid_max", (spec.max_processes + RESERVED_PIDS).to_string())
            .context("cannot cap its processes")?;
    }
    file_system::build(spec)?;
    // To take on the user's rights for a volume has cleared both. No task can trace this process, which has capabilities that it lacks.
    prctl::set_dumpable(true)?;
    Ok(prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?)
}

fn kernel_version() -> Option<(u32, u32)> {
    let system = rustix::system::uname();
    let mut numbers =
        system.release().to_str().ok()?.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Returns once the other end of the pipe has been closed, and no orphan is left.
#[expect(unsafe_code, reason = "no safe wrapper closes bare descriptors, or ignores a signal")]
fn reap_orphans(is_open: PipeReader) {
    _ = rustix::stdio::dup2_stdin(is_open);
    _ = rustix::thread::set_name(c"covey-init");
    // SAFETY: this process uses no other descriptor before it exits. To ignore the signal has the kernel reap its children.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0);
    }
    _ = rustix::io::retry_on_intr(|| rustix::io::read(rustix::stdio::stdin(), &mut [0]));
    _ = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()));
}
