//! Starts this program again, as a supervisor or a helper, and cleans that process.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd;
use rustix::buffer::spare_capacity;
use rustix::fs::Mode;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::kernel;

/// The limit on open files that a login gets. Programs that use `select` break with more.
const USUAL_OPEN_FILES: u64 = 1024;

/// A socket between an agent and a supervisor. Tokio's own would wake its task whenever the other end had read a message.
pub(crate) struct Socket(AsyncFd<UnixStream>);

impl Socket {
    fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        watch(stream, Interest::READABLE).map(Self)
    }

    /// Waits until the socket can be read or, if `interest` has that, written.
    pub(crate) async fn ready(&self, interest: Interest) -> io::Result<()> {
        tokio::select! {
            biased;
            ready = self.0.readable() => ready.map(drop),
            () = self.writable(), if interest.is_writable() => Ok(()),
        }
    }

    /// Watches a copy of the descriptor. If the process has no descriptor to spare, it only waits a moment.
    async fn writable(&self) {
        let copy = self.0.get_ref().try_clone();
        match copy.and_then(|copy| watch(copy, Interest::WRITABLE)) {
            Ok(watched) => _ = watched.writable().await,
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }

    pub(crate) fn try_read_buf(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        self.0.try_io(Interest::READABLE, |stream| {
            Ok(rustix::io::read(stream, spare_capacity(buffer))?)
        })
    }

    pub(crate) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_ref().write(bytes)
    }
}

#[expect(unsafe_code, reason = "only AsyncFd watches a socket in one direction")]
pub(super) fn watch<T: AsRawFd + Into<OwnedFd>>(
    stream: T,
    interest: Interest,
) -> io::Result<AsyncFd<T>> {
    // SAFETY: a socket or a file owns one open descriptor for its whole life, and nothing here replaces the stream.
    Ok(unsafe { AsyncFd::register_with_interest(stream, interest) }?)
}

/// The folder in which supervisors have their sockets.
pub(crate) struct Sockets {
    _folder: File,
    path: PathBuf,
}

impl Sockets {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(|it| Self { path: kernel::short_path(&it, path), _folder: it })
    }

    /// Starts a supervisor, with its listener as stdin. The agent connects first, so that the supervisor sees the
    /// agent's death however soon that comes.
    pub(crate) fn start(&self, subcommand: &str, data: &Path, name: &str) -> io::Result<Socket> {
        let (listener, socket) = self.listen(name)?;
        let mut command = own_command(subcommand);
        command.current_dir(data).stdin(OwnedFd::from(listener)).stdout(Stdio::null());
        let mut child = command.spawn()?;
        tokio::spawn(async move { child.wait().await });
        Ok(socket)
    }

    /// Returns a supervisor's listener, and the agent's connection to it.
    pub(crate) fn listen(&self, name: &str) -> io::Result<(UnixListener, Socket)> {
        Ok((UnixListener::bind(self.path.join(name))?, self.connect(name)?))
    }

    pub(crate) fn connect(&self, name: &str) -> io::Result<Socket> {
        Socket::new(UnixStream::connect(self.path.join(name))?)
    }
}

/// What a supervisor inherits from its agent, in the form that it has before a runtime exists.
pub(crate) struct Inherited {
    pub(crate) name: String,
    listener: UnixListener,
}

pub(crate) struct Listener(tokio::net::UnixListener);

impl Listener {
    pub(crate) fn new(Inherited { listener, .. }: Inherited) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        tokio::net::UnixListener::from_std(listener).map(Self)
    }

    /// Waits for an agent to connect. Cancel-safe.
    pub(crate) async fn accept(&mut self) -> io::Result<Socket> {
        Socket::new(self.0.accept().await?.0.into_std()?)
    }
}

/// Takes stdout, and leaves none for a library to print to.
pub(crate) fn take_stdout() -> io::Result<File> {
    let stdout = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    Ok(stdout.into())
}

/// A command that runs this same program, even if its file has since been replaced.
pub(crate) fn own_command(subcommand: &str) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(super::own_program());
    command.arg0("covey").arg(subcommand).env_clear().stderr(Stdio::null());
    command
}

/// Drops all that this process has inherited from the agent, and returns its listener.
///
/// Call it before anything is opened.
#[expect(unsafe_code, reason = "no safe wrapper closes a bare descriptor or resets a signal")]
pub(crate) fn become_supervisor() -> io::Result<Inherited> {
    let open = std::fs::read_dir(kernel::OPEN_FILES)?.flatten();
    let open = Vec::from_iter(open.filter_map(|fd| fd.file_name().to_str()?.parse::<i32>().ok()));
    // SAFETY: nothing in this process owns a descriptor past stderr yet, and the default action
    // runs none of its code. SIGPIPE stays ignored here, and is reset in each child.
    unsafe {
        for fd in open.into_iter().filter(|&fd| fd > 2) {
            _ = libc::close(fd);
        }
        for signal in (1..32).filter(|&signal| signal != libc::SIGPIPE) {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
    SigSet::empty().thread_set_mask()?;
    unistd::setsid()?;
    kernel::adopt_orphans()?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most.min(USUAL_OPEN_FILES as _), most)?;

    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let address = listener.local_addr()?;
    let name = address.as_pathname().and_then(Path::file_name).unwrap_or_default();
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(Inherited { name: name.to_string_lossy().into(), listener })
}
