//! Starts a task's process.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::unistd;

use super::Account;

/// For the child, until it becomes the task.
const STACK_BYTES: usize = 64 << 10;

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
#[expect(unsafe_code, reason = "no safe wrapper lets a child change between clone and exec")]
pub(crate) fn spawn(launch: &Launch) -> Result<Child, SpawnError> {
    let unstarted = |error| SpawnError(Step::Fork, error);
    // The user owns each pipe, or it could not open /dev/stdout.
    let pipe = || io::pipe().and_then(|ends| launch.account.give(&ends.0).map(|()| ends));
    let (stdout, stderr) = (pipe().map_err(unstarted)?, pipe().map_err(unstarted)?);
    let stdin = launch.stdin.then(pipe).transpose().map_err(unstarted)?;
    let (mut failures, mut failed) = io::pipe().map_err(unstarted)?;

    let image = Image::of(launch).map_err(unstarted)?;
    let become_task = || {
        let stdin = stdin.as_ref().map(|(reader, _)| reader);
        let Err((step, errno)) = launch.enter(&image, stdin, [&stdout.1, &stderr.1]);
        _ = failed.write_all(&[step as u8, errno as u8]);
        1
    };
    // Copying this process's memory is a third of what a short command costs. But a child that
    // becomes another user, or is given limits, must not have that memory in common with it.
    let plain = !launch.account.is_another() && launch.cgroups.is_empty();
    let flags =
        if plain { CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK } else { CloneFlags::empty() };
    let mut stack = vec![0; STACK_BYTES];
    // SAFETY: the child needs a small part of its stack. This process has one thread, which holds no
    // lock here and is suspended for as long as memory is shared.
    let id =
        unsafe { nix::sched::clone(Box::new(become_task), &mut stack, flags, Some(libc::SIGCHLD)) };
    let id = id.map_err(|errno| unstarted(errno.into()))?;

    drop(failed);
    let mut failure = [0; 2];
    if failures.read_exact(&mut failure).is_err() {
        return Ok(Child { id: id.as_raw() as u32, stdin, outputs: [stdout.0, stderr.0] });
    }
    _ = nix::sys::wait::waitpid(id, None);
    let steps = [Step::Limits, Step::User, Step::Folder, Step::Program];
    let step = steps.into_iter().find(|&step| step as u8 == failure[0]).unwrap_or(Step::Fork);
    Err(SpawnError(step, io::Error::from_raw_os_error(failure[1].into())))
}

impl Launch {
    /// Runs in the child. It calls `execve` itself, since `execvp` would hand a file that the
    /// kernel refuses to a shell.
    #[expect(unsafe_code, reason = "the safe wrapper of execve allocates")]
    fn enter(
        &self,
        image: &Image,
        stdin: Option<&PipeReader>,
        [stdout, stderr]: [&PipeWriter; 2],
    ) -> Result<Infallible, (Step, Errno)> {
        // SAFETY: the default action runs none of this process's code.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        stdin
            .map_or(Ok(()), unistd::dup2_stdin)
            .and_then(|()| unistd::dup2_stdout(stdout))
            .and_then(|()| unistd::dup2_stderr(stderr))
            .map_err(|errno| (Step::Fork, errno))?;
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

        let mut failure = Errno::ENOENT;
        for (program, words) in &image.programs {
            // SAFETY: each list ends in a null, and points to strings that `image` keeps.
            unsafe { libc::execve(*program, words.as_ptr(), image.env.as_ptr()) };
            match Errno::last() {
                Errno::ENOENT | Errno::ENOTDIR => {}
                Errno::EACCES => failure = Errno::EACCES,
                errno => return Err((Step::Program, errno)),
            }
        }
        Err((Step::Program, failure))
    }
}

/// The arguments of `execve`. What a child allocated in shared memory would never be freed.
#[derive(Default)]
struct Image {
    texts: Vec<CString>,
    programs: Vec<(*const c_char, Vec<*const c_char>)>,
    env: Vec<*const c_char>,
}

impl Image {
    fn of(launch: &Launch) -> io::Result<Self> {
        let mut image = Self::default();
        let pairs =
            launch.env.iter().map(|(key, value)| [key.as_ref(), &**value].join(OsStr::new("=")));
        image.env = image.list(pairs)?;
        let arguments = image.list(&launch.arguments)?;
        for (program, name) in &launch.programs {
            let first = image.list([program.as_os_str(), name])?;
            image.programs.push((first[0], [&first[1..2], &arguments].concat()));
        }
        Ok(image)
    }

    /// Pointers to the texts, and then a null.
    fn list(
        &mut self,
        texts: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> io::Result<Vec<*const c_char>> {
        let first = self.texts.len();
        for text in texts {
            self.texts.push(CString::new(text.as_ref().as_bytes())?);
        }
        Ok(self.texts[first..].iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect())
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
