//! A task's processes: the supervisor's descendants.

use std::io;
use std::task::{Context, Waker};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{self, SignalKind};

use super::kernel::{self, Cgroups, Logins};
use crate::os::{Child, Exit, Launch, Reaped, SpawnError, Step, Stop};

pub(crate) struct ProcessTree {
    children: unix::Signal,
    /// The latest task's first process, which also names its group.
    first: Option<Pid>,
    /// A further process in the task's cgroups, such as a health check, and how it has ended.
    helper: Option<(Pid, Option<Exit>)>,
    cgroups: Cgroups,
    logins: Logins,
    #[cfg(target_os = "linux")]
    tether: Option<kernel::Tether>,
}

impl ProcessTree {
    pub(crate) fn new() -> io::Result<Self> {
        let children = unix::signal(SignalKind::child())?;
        Ok(Self {
            children,
            first: None,
            helper: None,
            cgroups: Cgroups::default(),
            logins: Logins::default(),
            #[cfg(target_os = "linux")]
            tether: None,
        })
    }

    /// The caller must have no other thread.
    pub(crate) fn spawn(&mut self, launch: Launch) -> Result<Child, SpawnError> {
        self.cgroups = Cgroups::create(launch.limits).map_err(limits_error)?;
        let (id, child) = self.spawn_in_cgroups(&launch)?;
        self.first = id;
        #[cfg(target_os = "linux")]
        if let Some(group) =
            id.filter(|_| launch.confinement.is_some() && launch.terminal.is_none())
        {
            self.tether = kernel::Tether::new(group).ok();
        }
        Ok(child)
    }

    fn spawn_in_cgroups(&mut self, launch: &Launch) -> Result<(Option<Pid>, Child), SpawnError> {
        let login = self.logins.login_of(&launch.account);
        let folders = launch.confinement.as_ref().map_or(self.cgroups.folders(), |it| &it.cgroups);
        let cgroups = kernel::open_cgroups(folders).map_err(limits_error)?;
        let (id, child) = super::process::spawn(launch, &login, &cgroups)?;
        Ok((Pid::from_raw(id), child))
    }

    /// Completes when a process may have ended. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        self.children.recv().await;
    }

    /// Collects every child that has ended.
    pub(crate) fn reap(&mut self) -> Reaped {
        let mut exit = None;
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let ended = status
                        .exit_status()
                        .map(Exit::Code)
                        .or(status.terminating_signal().map(Exit::Signal));
                    match &mut self.helper {
                        _ if Some(pid) == self.first => exit = ended,
                        Some((helper, its_exit)) if *helper == pid => *its_exit = ended,
                        _ => {}
                    }
                }
                Err(Errno::INTR) => {}
                rest => {
                    let has_members = |it| process::test_kill_process_group(it).is_ok();
                    let any_left = rest.is_ok() || self.group().is_some_and(has_members);
                    return Reaped { exit, any_left };
                }
            }
        }
    }

    pub(crate) fn stop(&mut self, stop: Stop) {
        // All processes are frozen first. Otherwise the end of a pipeline could see its writer die, and
        // take that for the end of its input.
        let signals: &[Signal] = match stop {
            Stop::Politely => &[Signal::STOP, Signal::TERM, Signal::CONT],
            Stop::ByForce => &[Signal::STOP, Signal::KILL],
        };
        let descendants = kernel::descendants();
        for &signal in signals {
            for &pid in &descendants {
                _ = process::kill_process(pid, signal);
            }
            if let Some(group) = self.group() {
                _ = process::kill_process_group(group, signal);
            }
        }
    }

    pub(crate) fn saw_oom_kill(&self) -> bool {
        self.cgroups.saw_oom_kill()
    }

    /// Lets go of what belonged to the task that has just ended.
    pub(crate) fn release(&mut self) {
        self.cgroups = Cgroups::default();
    }

    /// The task's process group. Systems other than Linux know its processes only by that.
    fn group(&self) -> Option<Pid> {
        self.first.filter(|_| cfg!(not(target_os = "linux")))
    }
}

#[cfg(target_os = "linux")]
impl ProcessTree {
    /// Like [`Self::spawn`], for a process beside the task's own.
    pub(crate) fn spawn_helper(&mut self, launch: Launch) -> Result<Child, SpawnError> {
        let (id, child) = self.spawn_in_cgroups(&launch)?;
        self.helper = id.map(|id| (id, None));
        Ok(child)
    }

    /// How the helper has ended, once [`Self::reap`] has found that it has.
    pub(crate) fn take_helper_exit(&mut self) -> Option<Exit> {
        self.helper.take_if(|(_, exit)| exit.is_some())?.1
    }

    pub(crate) fn kill_helper(&mut self) {
        if let Some((id, None)) = self.helper.take() {
            _ = process::kill_process_group(id, Signal::KILL);
        }
    }
}

fn limits_error(error: anyhow::Error) -> SpawnError {
    SpawnError(Step::Limits, io::Error::other(format!("{error:#}")))
}

/// Catches the signal that a host's shutdown sends to all. Dying of it would leave the task beyond
/// its limit and beyond a cancel.
pub(crate) struct Shutdown(Option<unix::Signal>);

impl Shutdown {
    pub(crate) fn watch() -> Self {
        Self(unix::signal(SignalKind::terminate()).ok())
    }

    pub(crate) fn has_begun(self) -> bool {
        let task = &mut Context::from_waker(Waker::noop());
        self.0.is_some_and(|mut term| term.poll_recv(task).is_ready())
    }
}

/// Names a signal, like `9 (KILL)`.
pub(crate) fn signal_name(signal: i32) -> String {
    match nix::sys::signal::Signal::try_from(signal) {
        Ok(known) => format!("{signal} ({})", known.as_str().trim_start_matches("SIG")),
        Err(_) => signal.to_string(),
    }
}
