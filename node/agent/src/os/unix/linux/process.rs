//! Starts processes, and finds them again.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::CommandExt;

use nix::sched::CloneFlags;
use rustix::process::{self, Pid};

/// The size of the child's stack, until the child becomes the task.
const STACK_BYTES: usize = 64 << 10;

/// Runs `child` in a new process. With `shares_memory`, this process waits until the child has called `execve`.
///
/// # Safety
///
/// This process must have one thread, which holds no lock.
#[expect(unsafe_code, reason = "no safe wrapper lets a child change between clone and exec")]
pub(crate) unsafe fn fork(
    child: impl FnMut() -> isize,
    shares_memory: bool,
) -> nix::Result<nix::unistd::Pid> {
    let shared = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    let flags = if shares_memory { shared } else { CloneFlags::empty() };
    let mut stack = vec![0; STACK_BYTES];
    // SAFETY: the child needs a small part of its stack, and the one other thread that could touch
    // its memory is suspended for as long as that is shared.
    unsafe { nix::sched::clone(Box::new(child), &mut stack, flags, Some(libc::SIGCHLD)) }
}

/// Makes this process go last for the CPU and the disk, and first when memory runs out.
pub(crate) fn yield_to_others() {
    _ = process::setpriority_process(None, 19);
    yield_memory_and_disk();
}

#[expect(unsafe_code, reason = "no safe wrapper sets an I/O priority")]
pub(crate) fn yield_memory_and_disk() {
    const THIS_PROCESS: (libc::c_long, libc::c_long) = (1, 0);
    const LOWEST_BEST_EFFORT: libc::c_long = 2 << 13 | 7;
    _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // SAFETY: the call takes three integers, and touches no memory.
    unsafe {
        libc::syscall(libc::SYS_ioprio_set, THIS_PROCESS.0, THIS_PROCESS.1, LOWEST_BEST_EFFORT)
    };
}

/// Has the child killed when this thread ends. Its own children are not.
#[expect(unsafe_code, reason = "the child must ask for it itself")]
pub(crate) fn tie_to_parent(command: &mut std::process::Command) {
    // SAFETY: `prctl` is one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?)) };
}

/// Makes this process adopt orphans, so that nothing that it starts can leave its descendants.
pub(crate) fn adopt_orphans() -> io::Result<()> {
    process::set_child_subreaper(Some(process::getpid()))?;
    Ok(rustix::thread::set_name(c"covey-super")?)
}

/// This process's descendants, with parents before their children.
pub(crate) fn descendants() -> Vec<Pid> {
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|it| it.parse().ok()) else { continue };
        let stat = std::fs::read(entry.path().join("stat")).unwrap_or_default();
        children.entry(parent_in(&stat).unwrap_or(0)).or_default().push(pid);
    }
    let mut parents = vec![process::getpid().as_raw_pid()];
    let mut found = Vec::new();
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            parents.push(child);
            found.extend(Pid::from_raw(child));
        }
    }
    found
}

/// Reads the parent's id. A process's name may hold any bytes, so the fields are counted from its last bracket.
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
