//! Starts a task's process.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use covey_spec::CpuPriority;
use nix::errno::Errno;
use nix::unistd;

use super::Output;
use super::account::PLAIN_SHELL;
use super::kernel::{self, Login};
use crate::os::{Call, Child, Launch, SandboxAddress, SpawnError, Step};

pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Starts a task in a session of its own, and returns its id. `cgroups` has the file by which it joins
/// each of its cgroups. The caller must have no other thread.
#[expect(unsafe_code, reason = "no safe wrapper lets a child change between fork and exec")]
pub(super) fn spawn(
    launch: &Launch,
    login: &Login,
    cgroups: &[File],
) -> Result<(i32, Child), SpawnError> {
    let process_error = |error| SpawnError(Step::Process, error);
    // The user owns each pipe, or it could not open /dev/stdout.
    let pipe = || io::pipe().and_then(|ends| launch.account.give(&ends.0).map(|()| ends));
    let output = || pipe().and_then(|(reader, writer)| Ok((Output::new(reader)?, writer)));
    let mut stdout = output().map_err(process_error)?;
    if let Some(path) = &launch.stdout {
        stdout.1 = super::pipes::open_named_pipe(path).map_err(process_error)?;
        launch.account.give(&stdout.1).map_err(process_error)?;
    }
    let stderr = output().map_err(process_error)?;
    let stdin = launch.stdin.then(pipe).transpose().map_err(process_error)?;
    let open_terminal =
        |name| super::pty::open_named(name).and_then(|it| launch.account.give(&it).map(|()| it));
    let terminal =
        launch.terminal.as_ref().map(open_terminal).transpose().map_err(process_error)?;
    let (mut failures, mut failed) = io::pipe().map_err(process_error)?;

    let image = Image::of(launch, login).map_err(process_error)?;
    #[cfg(target_os = "linux")]
    let entry = sandbox_of(launch)
        .map(kernel::SandboxEntry::open)
        .transpose()
        .map_err(|error| SpawnError(Step::Sandbox, error))?;
    let setup = Setup {
        launch,
        login,
        image: &image,
        cgroups,
        #[cfg(target_os = "linux")]
        sandbox: entry.as_ref(),
    };
    let become_task = || {
        let (stdin, outputs) = match &terminal {
            Some(terminal) => (Some(terminal.as_fd()), [terminal.as_fd(); 2]),
            None => (
                stdin.as_ref().map(|(reader, _)| reader.as_fd()),
                [
                    stdout.1.as_fd(),
                    if launch.confinement.is_some() { stdout.1.as_fd() } else { stderr.1.as_fd() },
                ],
            ),
        };
        let Err((step, errno)) = enter(&setup, stdin, outputs);
        _ = failed.write_all(&[step as u8, errno as u8]);
        1
    };
    // Copying this process's memory is a third of what a short command costs. But a child that
    // becomes another user, or is given limits, must not have that memory in common with it.
    let plain = !launch.account.is_another() && cgroups.is_empty() && sandbox_of(launch).is_none();
    // SAFETY: this process has one thread, which holds no lock here.
    let id = unsafe { kernel::fork(become_task, plain) }.map_err(|it| process_error(it.into()))?;

    drop(failed);
    #[cfg(target_os = "linux")]
    let id = entry.map_or(id, |entry| entry.process_inside(id));
    let mut failure = [0; 2];
    if failures.read_exact(&mut failure).is_err() {
        return Ok((id.as_raw(), Child { stdin, outputs: [stdout.0, stderr.0] }));
    }
    _ = nix::sys::wait::waitpid(id, None);
    let steps = [Step::Limits, Step::User, Step::Sandbox, Step::Folder, Step::Program];
    let step = steps.into_iter().find(|&step| step as u8 == failure[0]).unwrap_or(Step::Process);
    Err(SpawnError(step, io::Error::from_raw_os_error(failure[1].into())))
}

pub(crate) fn is_unknown_format(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOEXEC)
}

fn sandbox_of(launch: &Launch) -> Option<SandboxAddress> {
    launch.confinement.as_ref()?.sandbox
}

/// What a child needs to become the task.
struct Setup<'a> {
    launch: &'a Launch,
    login: &'a Login,
    image: &'a Image,
    cgroups: &'a [File],
    #[cfg(target_os = "linux")]
    sandbox: Option<&'a kernel::SandboxEntry>,
}

/// Runs in the child. It calls `execve` itself, since `execvp` would hand a file that the
/// kernel refuses to a shell.
#[expect(unsafe_code, reason = "the safe wrapper of execve allocates")]
fn enter(
    &Setup {
        launch,
        login,
        image,
        cgroups,
        #[cfg(target_os = "linux")]
        sandbox,
    }: &Setup,
    stdin: Option<BorrowedFd>,
    [stdout, stderr]: [BorrowedFd; 2],
) -> Result<Infallible, (Step, Errno)> {
    // SAFETY: the default action runs none of this process's code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    stdin
        .map_or(Ok(()), unistd::dup2_stdin)
        .and_then(|()| unistd::dup2_stdout(stdout))
        .and_then(|()| unistd::dup2_stderr(stderr))
        .map_err(|errno| (Step::Process, errno))?;
    #[cfg(target_os = "linux")]
    let in_sandbox = |step: fn(&kernel::SandboxEntry) -> nix::Result<()>| {
        sandbox.map_or(Ok(()), step).map_err(|errno| (Step::Sandbox, errno))
    };

    login.enter().map_err(|errno| (Step::User, errno))?;
    if launch.limits.priority == CpuPriority::Batch {
        kernel::yield_to_others();
    }
    #[cfg(target_os = "linux")]
    {
        // An idle cgroup has the task go last for the CPU, and lets its supervisor undo that in order to kill it.
        match launch.confinement.as_ref().filter(|it| it.is_preemptible) {
            Some(_) if cgroups.is_empty() => kernel::yield_to_others(),
            Some(_) => kernel::yield_memory_and_disk(),
            None => {}
        }
        in_sandbox(kernel::SandboxEntry::enter)?;
    }
    unistd::setsid().map_err(|errno| (Step::Process, errno))?;
    if launch.terminal.is_some() {
        rustix::process::ioctl_tiocsctty(stdout)
            .map_err(|errno| (Step::Process, Errno::from_raw(errno.raw_os_error())))?;
    }
    #[cfg(target_os = "linux")]
    in_sandbox(kernel::SandboxEntry::restrict)?;
    for mut procs in cgroups {
        procs.write_all(b"0").map_err(|_| (Step::Limits, Errno::last()))?;
    }
    launch.account.assume().map_err(|errno| (Step::User, errno))?;
    #[cfg(target_os = "linux")]
    {
        in_sandbox(kernel::SandboxEntry::drop_capabilities)?;
        // A change of user would clear this.
        if launch.confinement.is_some() {
            nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)
                .map_err(|errno| (Step::Process, errno))?;
        }
    }
    let entered = launch.folders.iter().any(|folder| unistd::chdir(folder).is_ok());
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

/// The arguments of `execve`. The parent builds them: what a child allocated in shared memory would
/// never be freed.
#[derive(Default)]
struct Image {
    texts: Vec<CString>,
    programs: Vec<(*const c_char, Vec<*const c_char>)>,
    env: Vec<*const c_char>,
}

impl Image {
    fn of(launch: &Launch, login: &Login) -> io::Result<Self> {
        let mut image = Self::default();
        let env = environment(launch, login);
        let pairs = env.iter().map(|(key, value)| [key.as_ref(), *value].join(OsStr::new("=")));
        image.env = image.list(pairs)?;
        let (names, arguments) = match &launch.call {
            Call::Shell(text) => (&vec![shell_of(launch).into()], &vec!["-c".into(), text.into()]),
            Call::Program { names, arguments } => (names, arguments),
        };
        let arguments = image.list(arguments)?;
        for name in names {
            for program in candidate_paths(name, env["PATH"]) {
                let first = image.list([program.as_os_str(), name])?;
                image.programs.push((first[0], [&first[1..2], &arguments].concat()));
            }
        }
        Ok(image)
    }

    /// Returns pointers to the texts, and then a null.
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

/// As under sshd, the host's settings replace the account's own values. The job's replace both.
fn environment<'a>(launch: &'a Launch, login: &'a Login) -> BTreeMap<&'a str, &'a OsStr> {
    let account = &launch.account;
    let of_account: [(_, &OsStr); 5] = [
        ("HOME", account.home.as_ref()),
        ("USER", account.name.as_ref()),
        ("LOGNAME", account.name.as_ref()),
        ("SHELL", shell_of(launch)),
        ("PATH", PATH.as_ref()),
    ];
    let given = login.variables.iter().chain(&launch.env);
    of_account.into_iter().chain(given.map(|(key, value)| (&**key, &**value))).collect()
}

fn shell_of(launch: &Launch) -> &OsStr {
    if sandbox_of(launch).is_some_and(|it| it.has_own_root) {
        PLAIN_SHELL.as_ref()
    } else {
        launch.account.shell.as_ref()
    }
}

/// The paths at which a program of this name may be.
fn candidate_paths(name: &OsString, path: &OsStr) -> Vec<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        vec![name.into()]
    } else {
        std::env::split_paths(path).map(|it| it.join(name)).collect()
    }
}
