//! Finds out whether a task is blocked on its input.

use std::fs;
use std::io::PipeReader;
use std::path::Path;

/// Whether a descendant of this process sleeps in a read of this pipe.
/// One that waits in `poll` is not found, nor is one that `/proc` hides.
pub(crate) fn has_blocked_reader(pipe: &PipeReader) -> bool {
    let Ok(stat) = rustix::fs::fstat(pipe) else { return false };
    let name = format!("pipe:[{}]", stat.st_ino);
    super::process::descendants().into_iter().any(|pid| {
        let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid()));
        threads.into_iter().flatten().flatten().any(|thread| sleeps_on(&thread.path(), &name))
    })
}

/// `wchan` names the kernel function in which a thread sleeps, and the first argument in `syscall` is then the descriptor.
fn sleeps_on(thread: &Path, pipe_name: &str) -> bool {
    let read = |name| fs::read_to_string(thread.join(name)).unwrap_or_default();
    if !read("wchan").contains("pipe") {
        return false;
    }
    let call = read("syscall");
    let descriptor = call.split(' ').nth(1).and_then(|it| it.strip_prefix("0x"));
    let Some(Ok(descriptor)) = descriptor.map(|it| u32::from_str_radix(it, 16)) else {
        return false;
    };
    fs::read_link(thread.join(format!("fd/{descriptor}")))
        .is_ok_and(|it| it == Path::new(pipe_name))
}
