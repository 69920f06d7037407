//! Starts this program again, as a supervisor or a helper. A supervisor listens on a named pipe, and
//! has an empty file where Unix has its socket.

use std::fs::File;
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsHandle, IntoRawHandle, OwnedHandle};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use covey_windows::{Private, User, is_own, own, wide};
use windows_sys::Win32::Foundation::ERROR_PIPE_BUSY;
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_FIRST_PIPE_INSTANCE, FILE_FLAG_OVERLAPPED, PIPE_ACCESS_DUPLEX,
    SECURITY_IDENTIFICATION,
};
use windows_sys::Win32::System::Console::{GetStdHandle, STD_INPUT_HANDLE, SetStdHandle};
use windows_sys::Win32::System::Pipes::{
    CreateNamedPipeW, PIPE_REJECT_REMOTE_CLIENTS, PIPE_UNLIMITED_INSTANCES,
};
use windows_sys::Win32::System::Threading::{CREATE_BREAKAWAY_FROM_JOB, DETACHED_PROCESS};

const PIPE_BYTES: u32 = 64 << 10;

/// Either end of a named pipe: once connected, the two do not differ.
pub(crate) type Socket = tokio::net::windows::named_pipe::NamedPipeServer;

pub(crate) struct Sockets(PathBuf);

impl Sockets {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(path.into()))
    }

    /// Starts a supervisor, with its pipe as stdin. The agent connects first, so that the supervisor sees the
    /// agent's death however soon that comes.
    pub(crate) fn start(&self, subcommand: &str, data: &Path, name: &str) -> io::Result<Socket> {
        File::create_new(self.0.join(name))?;
        let pipe = create_pipe(name, FILE_FLAG_FIRST_PIPE_INSTANCE)?;
        let socket = self.connect(name)?;
        let mut command = own_command(subcommand);
        command.arg(name).current_dir(data).stdin(pipe).stdout(Stdio::null());
        // A supervisor must outlive the agent's job object, where that allows it.
        let free = command.creation_flags(DETACHED_PROCESS | CREATE_BREAKAWAY_FROM_JOB).spawn();
        free.or_else(|_| command.creation_flags(DETACHED_PROCESS).spawn()).map(|_| socket)
    }

    /// Anyone may take the name of a supervisor that has gone, so the pipe's owner is checked.
    pub(crate) fn connect(&self, name: &str) -> io::Result<Socket> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(FILE_FLAG_OVERLAPPED);
        let options = options.security_qos_flags(SECURITY_IDENTIFICATION);
        let mut pipe = options.open(path_of(name));
        for _ in 0..100 {
            if pipe.as_ref().is_err_and(|it| it.raw_os_error() == Some(ERROR_PIPE_BUSY as i32)) {
                std::thread::sleep(Duration::from_millis(20));
                pipe = options.open(path_of(name));
            }
        }
        match pipe? {
            pipe if is_own(&pipe, User::own()?) => socket_of(pipe.into()),
            _ => Err(io::Error::other("its pipe belongs to another user")),
        }
    }
}

/// What a supervisor inherits from its agent, in the form that it has before a runtime exists.
pub(crate) struct Inherited {
    pub(crate) name: String,
    pipe: OwnedHandle,
}

/// The listener always has an instance of the pipe waiting for the next agent.
pub(crate) struct Listener {
    name: String,
    waiting: Socket,
}

impl Listener {
    pub(crate) fn new(Inherited { name, pipe }: Inherited) -> io::Result<Self> {
        Ok(Self { name, waiting: socket_of(pipe)? })
    }

    /// Waits for an agent to connect. Cancel-safe.
    pub(crate) async fn accept(&mut self) -> io::Result<Socket> {
        self.waiting.connect().await?;
        Ok(std::mem::replace(&mut self.waiting, socket_of(create_pipe(&self.name, 0)?)?))
    }
}

pub(crate) fn take_stdout() -> io::Result<File> {
    io::stdout().as_handle().try_clone_to_owned().map(File::from)
}

/// A command that runs this same program. Windows' own libraries need some of the variables, so only Covey's are dropped.
pub(crate) fn own_command(subcommand: &str) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(super::own_program());
    let names = std::env::vars_os().map(|(name, _)| name);
    for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"COVEY_")) {
        _ = command.env_remove(name);
    }
    command.arg(subcommand).stderr(Stdio::null());
    command
}

/// Takes the pipe that the agent gave as stdin. Call it before anything has used stdin.
pub(crate) fn become_supervisor() -> io::Result<Inherited> {
    let name = std::env::args().nth(2).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: the handle's one other holder is this process's table, from which it is then taken.
    let pipe = unsafe {
        let pipe = own(GetStdHandle(STD_INPUT_HANDLE))?;
        SetStdHandle(STD_INPUT_HANDLE, std::ptr::null_mut());
        pipe
    };
    Ok(Inherited { name, pipe })
}

fn path_of(name: &str) -> String {
    format!(r"\\.\pipe\covey-supervisor-{name}")
}

fn create_pipe(name: &str, flags: u32) -> io::Result<OwnedHandle> {
    let private = Private::owned()?;
    // SAFETY: the path ends in a NUL, `private` outlives the call, and the handle is new.
    unsafe {
        own(CreateNamedPipeW(
            wide(path_of(name))?.as_ptr(),
            PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED | flags,
            PIPE_REJECT_REMOTE_CLIENTS,
            PIPE_UNLIMITED_INSTANCES,
            PIPE_BYTES,
            PIPE_BYTES,
            0,
            &private.attributes(),
        ))
    }
}

fn socket_of(pipe: OwnedHandle) -> io::Result<Socket> {
    // SAFETY: the handle is a named pipe that was opened for overlapped I/O, and has no other owner.
    unsafe { Socket::from_raw_handle(pipe.into_raw_handle()) }
}
