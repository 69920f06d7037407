//! Finds out what a task's processes are doing with their pipes.

use std::fs;
use std::io::PipeReader;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use super::process::descendants;

/// Whether a descendant of this process sleeps in a read of this pipe.
/// One that waits in `poll` is not found, nor is one that `/proc` hides.
pub(crate) fn has_blocked_reader(pipe: &PipeReader) -> bool {
    let Some(name) = name_of(pipe) else { return false };
    descendants().into_iter().flat_map(threads_of).any(|thread| sleeps_on(&thread, &name))
}

/// Whether a descendant is a filter at work on the last of its input, as `xz` is after `cat big > >(xz)`.
/// Its stdin is a pipe, other than the task's own, that has no writer left. Unlike a daemon, it will end by itself.
pub(crate) fn has_busy_filter(task_stdin: Option<&PipeReader>) -> bool {
    let own = task_stdin.and_then(name_of);
    descendants().into_iter().any(|pid| {
        let stdin = PathBuf::from(format!("/proc/{}/fd/0", pid.as_raw_pid()));
        let is_other_pipe =
            |name: PathBuf| name.to_string_lossy().starts_with("pipe:") && Some(name) != own;
        fs::read_link(&stdin).is_ok_and(is_other_pipe)
            && has_no_writer(&stdin)
            && threads_of(pid).any(|thread| is_busy(&thread))
    })
}

/// What the links in `/proc/PID/fd` call a pipe.
fn name_of(pipe: &PipeReader) -> Option<PathBuf> {
    rustix::fs::fstat(pipe).ok().map(|stat| format!("pipe:[{}]", stat.st_ino).into())
}

fn threads_of(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid()));
    threads.into_iter().flatten().flatten().map(|thread| thread.path())
}

fn read(thread: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(thread.join(name)).unwrap_or_default()).into()
}

/// `wchan` names the kernel function in which a thread sleeps, and the first argument in `syscall` is then the descriptor.
fn sleeps_on(thread: &Path, pipe_name: &Path) -> bool {
    if !read(thread, "wchan").contains("pipe") {
        return false;
    }
    let call = read(thread, "syscall");
    let descriptor = call.split(' ').nth(1).and_then(|it| it.strip_prefix("0x"));
    let Some(Ok(descriptor)) = descriptor.map(|it| u32::from_str_radix(it, 16)) else {
        return false;
    };
    fs::read_link(thread.join(format!("fd/{descriptor}"))).is_ok_and(|it| it == pipe_name)
}

/// A busy thread runs, waits for a disk, or waits for room in a pipe. Its state is read on both sides of
/// `wchan`, which names nothing for a thread that has woken meanwhile.
fn is_busy(thread: &Path) -> bool {
    let is_awake =
        || read(thread, "stat").rsplit(") ").next().is_some_and(|it| it.starts_with(['R', 'D']));
    let waits_to_write =
        || ["pipe_write", "pipe_wait_writable"].iter().any(|it| read(thread, "wchan").contains(it));
    is_awake() || waits_to_write() || is_awake()
}

fn has_no_writer(pipe: &Path) -> bool {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let Ok(pipe) = rustix::fs::open(pipe, flags, Mode::empty()) else { return false };
    let mut polled = [PollFd::new(&pipe, PollFlags::empty())];
    rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok()
        && polled[0].revents().contains(PollFlags::HUP)
}
