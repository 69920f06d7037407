//! Starts supervisors, and their tasks.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd;
use rustix::fs::Mode;

use super::Account;

/// What a login gets. Programs that use `select` break with more.
const USUAL_OPEN_FILES: u64 = 1024;
/// A failed step's number rides on the `errno` that the child sends back, in units of this.
const STEP_UNIT: i32 = 1000;

/// Starts this same program, even if its file has since been replaced, with `listener` as stdin.
pub(crate) fn start_supervisor(
    word: &str,
    data: &Path,
    listener: UnixListener,
) -> io::Result<tokio::process::Child> {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("covey").arg(word).env_clear().current_dir(data);
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// Sheds all that this process has inherited from the agent, and gives its listener.
///
/// Call it before anything is opened.
#[expect(unsafe_code, reason = "no safe wrapper closes a bare descriptor or resets a signal")]
pub(crate) fn become_supervisor() -> io::Result<UnixListener> {
    let open = std::fs::read_dir("/proc/self/fd")?.flatten();
    let open = Vec::from_iter(open.filter_map(|fd| fd.file_name().to_str()?.parse::<i32>().ok()));
    // SAFETY: nothing in this process owns a descriptor past stderr yet, and the default action
    // runs none of its code. SIGPIPE stays ignored here, and `Command` resets it for a child.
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

pub(crate) struct Launch {
    pub(crate) account: Account,
    /// The first that the user can enter.
    pub(crate) folders: Vec<PathBuf>,
    /// The first that exists, each with its own first word.
    pub(crate) programs: Vec<(PathBuf, OsString)>,
    pub(crate) arguments: Vec<OsString>,
    pub(crate) env: BTreeMap<String, OsString>,
    /// The `cgroup.procs` of each cgroup to join.
    pub(crate) cgroups: Vec<File>,
    pub(crate) batch: bool,
    pub(crate) stdin: bool,
}

pub(crate) struct Child {
    pub(crate) id: u32,
    /// Both ends: the reader shows what the task has left unread.
    pub(crate) stdin: Option<(PipeReader, PipeWriter)>,
    pub(crate) outputs: [PipeReader; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Fork,
    Limits,
    User,
    Folder,
    Program,
}

pub(crate) struct SpawnError(pub(crate) Step, pub(crate) io::Error);

/// Starts a task in a session of its own. The caller must have no other thread.
#[expect(unsafe_code, reason = "the child must change between fork and exec")]
pub(crate) fn spawn(launch: Launch) -> Result<Child, SpawnError> {
    let start = || {
        // The user owns each pipe, or it could not open /dev/stdout.
        let pipe = || io::pipe().and_then(|ends| launch.account.give(&ends.0).map(|()| ends));
        let ((stdout, to_stdout), (stderr, to_stderr)) = (pipe()?, pipe()?);
        let stdin = launch.stdin.then(pipe).transpose()?;
        let from_stdin = stdin.as_ref().map(|(reader, _)| reader.try_clone()).transpose()?;
        let mut command = Command::new("/");
        command.stdin(from_stdin.map_or_else(Stdio::null, Stdio::from));
        command.stdout(to_stdout).stderr(to_stderr);
        let become_task = move || {
            let Err((step, errno)) = launch.enter();
            Err(io::Error::from_raw_os_error(step as i32 * STEP_UNIT + errno as i32))
        };
        // SAFETY: with one thread in the parent, no lock is held at the fork, so the child may
        // allocate and open files.
        let id = unsafe { command.pre_exec(become_task) }.spawn()?.id();
        Ok(Child { id, stdin, outputs: [stdout, stderr] })
    };
    start().map_err(|error: io::Error| {
        let code = error.raw_os_error().unwrap_or(0);
        let steps = [Step::Limits, Step::User, Step::Folder, Step::Program];
        match steps.into_iter().find(|&step| step as i32 == code / STEP_UNIT) {
            Some(step) => SpawnError(step, io::Error::from_raw_os_error(code % STEP_UNIT)),
            None => SpawnError(Step::Fork, error),
        }
    })
}

impl Launch {
    /// Runs in the child. It calls `execve` itself, since `execvp` would hand a file that the
    /// kernel refuses to a shell.
    fn enter(&self) -> Result<Infallible, (Step, Errno)> {
        unistd::setsid().map_err(|errno| (Step::Fork, errno))?;
        for mut procs in &self.cgroups {
            procs.write_all(b"0").map_err(|_| (Step::Limits, Errno::last()))?;
        }
        if self.batch {
            yield_to_others();
        }
        self.account.assume().map_err(|errno| (Step::User, errno))?;
        let entered = self.folders.iter().any(|folder| unistd::chdir(folder).is_ok());
        entered.then_some(()).ok_or_else(|| (Step::Folder, Errno::last()))?;

        let text = |text: &OsStr| {
            CString::new(text.as_bytes()).map_err(|_| (Step::Program, Errno::EINVAL))
        };
        let pair = |(key, value): (&String, &OsString)| {
            text(&[key.as_ref(), value.as_os_str()].join(OsStr::new("=")))
        };
        let env = self.env.iter().map(pair).collect::<Result<Vec<_>, _>>()?;
        let mut failure = Errno::ENOENT;
        for (program, name) in &self.programs {
            let words = [name].into_iter().chain(&self.arguments).map(|word| text(word));
            let words = words.collect::<Result<Vec<_>, _>>()?;
            match unistd::execve(&text(program.as_os_str())?, &words, &env) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                Err(Errno::EACCES) => failure = Errno::EACCES,
                Err(errno) => return Err((Step::Program, errno)),
            }
        }
        Err((Step::Program, failure))
    }
}

/// Goes last for the CPU and the disk, and first when memory runs out.
#[expect(unsafe_code, reason = "no safe wrapper sets an I/O priority")]
fn yield_to_others() {
    const THIS_PROCESS: (libc::c_long, libc::c_long) = (1, 0);
    const LOWEST_BEST_EFFORT: libc::c_long = 2 << 13 | 7;
    _ = rustix::process::setpriority_process(None, 19);
    _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // SAFETY: the call takes three integers, and touches no memory.
    unsafe {
        libc::syscall(libc::SYS_ioprio_set, THIS_PROCESS.0, THIS_PROCESS.1, LOWEST_BEST_EFFORT)
    };
}

pub(crate) fn unread_bytes(pipe: impl AsFd) -> usize {
    rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize
}

/// Lets a pipe hold this much, where the system allows it.
pub(crate) fn widen(pipe: impl AsFd, bytes: usize) {
    _ = rustix::pipe::fcntl_setpipe_size(pipe, bytes);
}
