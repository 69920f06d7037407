//! Starts this program again, as a supervisor or a helper, and cleans that process.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Stdio;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd;
use rustix::fs::Mode;

/// What a login gets. Programs that use `select` break with more.
const USUAL_OPEN_FILES: u64 = 1024;

/// Starts this same program, even if its file has since been replaced, with `listener` as stdin.
pub(crate) fn start_supervisor(
    word: &str,
    data: &Path,
    listener: UnixListener,
) -> io::Result<tokio::process::Child> {
    own_program(word).current_dir(data).stdin(OwnedFd::from(listener)).stdout(Stdio::null()).spawn()
}

/// The same, with pipes for a question and its answer. Dropping it kills it.
pub(crate) fn start_helper(word: &str) -> io::Result<tokio::process::Child> {
    own_program(word).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()
}

/// Gives stdout, and leaves none for a library to print to.
pub(crate) fn take_stdout() -> io::Result<File> {
    let stdout = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    Ok(stdout.into())
}

fn own_program(word: &str) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(super::OWN_PROGRAM);
    command.arg0("covey").arg(word).env_clear().stderr(Stdio::null());
    command
}

/// Sheds all that this process has inherited from the agent, and gives its listener.
///
/// Call it before anything is opened.
#[expect(unsafe_code, reason = "no safe wrapper closes a bare descriptor or resets a signal")]
pub(crate) fn become_supervisor() -> io::Result<UnixListener> {
    let open = std::fs::read_dir("/proc/self/fd")?.flatten();
    let open = Vec::from_iter(open.filter_map(|fd| fd.file_name().to_str()?.parse::<i32>().ok()));
    // SAFETY: nothing in this process owns a descriptor past stderr yet, and the default action
    // runs none of its code. SIGPIPE stays ignored here, and is reset in each child.
    unsafe {
        open.into_iter().filter(|&fd| fd > 2).for_each(|fd| _ = libc::close(fd));
        for signal in (1..32).filter(|&signal| signal != libc::SIGPIPE) {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
    SigSet::empty().thread_set_mask()?;
    unistd::setsid()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    rustix::thread::set_name(c"covey-super")?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most.min(USUAL_OPEN_FILES as _), most)?;

    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(listener)
}
