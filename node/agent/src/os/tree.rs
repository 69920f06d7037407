//! A supervisor's descendants. It adopts every orphan, so no process of its task can leave them.

use std::collections::BTreeMap;

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(i32),
    Signal(i32),
}

pub(crate) struct Reaped {
    /// How the process that was asked about ended, if it just did.
    pub(crate) exit: Option<Exit>,
    pub(crate) any_left: bool,
}

/// Collects every child that has ended.
pub(crate) fn reap(about: u32) -> Reaped {
    let mut exit = None;
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid.as_raw_pid() as u32 == about => {
                let signal = status.terminating_signal().map(Exit::Signal);
                exit = status.exit_status().map(Exit::Code).or(signal);
            }
            Ok(Some(_)) | Err(Errno::INTR) => {}
            rest => return Reaped { exit, any_left: rest.is_ok() },
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Stop {
    Politely,
    ByForce,
}

pub(crate) fn signal_descendants(stop: Stop) {
    // A stopped process handles no TERM until it is continued.
    let signals: &[Signal] = match stop {
        Stop::Politely => &[Signal::TERM, Signal::CONT],
        Stop::ByForce => &[Signal::KILL],
    };
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|it| it.parse().ok()) else { continue };
        let stat = std::fs::read(entry.path().join("stat")).unwrap_or_default();
        children.entry(parent_in(&stat).unwrap_or(0)).or_default().push(pid);
    }
    let mut parents = vec![process::getpid().as_raw_pid()];
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            parents.push(child);
            let Some(pid) = Pid::from_raw(child) else { continue };
            signals.iter().for_each(|&signal| _ = process::kill_process(pid, signal));
        }
    }
}

/// Like `9 (KILL)`.
pub(crate) fn signal_name(signal: i32) -> String {
    match nix::sys::signal::Signal::try_from(signal) {
        Ok(known) => format!("{signal} ({})", known.as_str().trim_start_matches("SIG")),
        Err(_) => signal.to_string(),
    }
}

/// A process's name may hold any bytes, so the fields are counted from its last bracket.
fn parent_in(stat: &[u8]) -> Option<i32> {
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_whitespace().nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_cannot_hide_behind_its_name() {
        assert_eq!(super::parent_in(b"7 (\xff) S 1 (x) S 42 7 7 0"), Some(42));
    }
}
