//! Puts another program in this process's place.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use nix::unistd::Pid;

use super::own_program;

pub(crate) const CAN_UPGRADE: bool = true;

pub(crate) fn is_own_program(path: &Path) -> bool {
    let place = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    place(path).is_some_and(|it| Some(it) == place(own_program()))
}

/// Replaces this program. The process keeps its id, so a service manager sees no restart. Returns only on
/// failure.
pub(crate) fn become_program(path: &Path, args: impl IntoIterator<Item = OsString>) -> io::Error {
    std::process::Command::new(path).args(args).exec()
}

/// Reaps the children of the program that this one has replaced, which would else stay as zombies.
/// Call it before any child is started.
pub(crate) fn reap_inherited() {
    let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    let children =
        Vec::from_iter(children.split_whitespace().flat_map(str::parse).map(Pid::from_raw));
    if !children.is_empty() {
        let reap =
            move || children.into_iter().for_each(|it| _ = nix::sys::wait::waitpid(it, None));
        _ = std::thread::Builder::new().name("reaper".into()).spawn(reap);
    }
}
