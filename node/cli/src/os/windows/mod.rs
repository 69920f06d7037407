//! Ctrl-C, the console and the usual folders, on Windows.
#![expect(unsafe_code, reason = "no safe wrapper makes these calls")]

pub(crate) mod service;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use covey_windows::check;
use same_file::Handle;
use tokio::signal::windows::{CtrlBreak, CtrlC, ctrl_break, ctrl_c};
use windows_sys::Win32::Globalization::CP_UTF8;
use windows_sys::Win32::Storage::FileSystem::{FILE_TYPE_DISK, FILE_TYPE_PIPE, GetFileType};
use windows_sys::Win32::System::Console::*;
use windows_sys::Win32::System::Pipes::PeekNamedPipe;

use super::StopSignal;

/// The main thread's stack on Unix. Windows gives an eighth of that.
const STACK_BYTES: usize = 8 << 20;

/// The console events that ask a command to stop.
pub(crate) struct Signals(CtrlC, CtrlBreak);

impl Signals {
    /// From here on, these wait for [`Self::next`] and no longer end the process.
    pub(crate) fn catch() -> io::Result<Self> {
        Ok(Self(ctrl_c()?, ctrl_break()?))
    }

    pub(crate) async fn next(&mut self) -> StopSignal {
        tokio::select! {
            _ = self.0.recv() => StopSignal::CtrlC,
            _ = self.1.recv() => StopSignal::Terminate,
            () = service::STOP.notified() => StopSignal::Terminate,
        }
    }
}

pub(crate) fn agent_data() -> PathBuf {
    PathBuf::from(std::env::var_os("ProgramData").unwrap_or(r"C:\ProgramData".into())).join("Covey")
}

pub(crate) fn config_folder() -> Option<PathBuf> {
    std::env::var_os("APPDATA").map(PathBuf::from)
}

pub(crate) fn cache_folder() -> Option<PathBuf> {
    std::env::var_os("LOCALAPPDATA").map(PathBuf::from)
}

/// On Windows only a write can tell whether stdout is closed.
pub(crate) fn is_stdout_closed() -> bool {
    false
}

pub(crate) fn is_stdin_piped() -> bool {
    // SAFETY: the call only asks about the handle.
    let kind = unsafe { GetFileType(io::stdin().as_raw_handle()) };
    matches!(kind, FILE_TYPE_DISK | FILE_TYPE_PIPE) && !io::stdin().is_terminal()
}

/// Whether stdin is a pipe that has ended with no bytes left.
pub(crate) fn is_stdin_empty() -> bool {
    let handle = io::stdin().as_raw_handle();
    // SAFETY: the call is given nothing to write to.
    let is_open =
        unsafe { PeekNamedPipe(handle, null_mut(), 0, null_mut(), null_mut(), null_mut()) } != 0;
    !is_open && !is_file(io::stdin())
}

pub(crate) fn is_stdin(path: &Path) -> bool {
    is_file(io::stdin()) && is_same(Handle::from_path(path), Handle::stdin())
}

pub(crate) fn is_stderr_stdout() -> bool {
    (io::stdout().is_terminal() && io::stderr().is_terminal())
        || (is_file(io::stdout()) && is_same(Handle::stdout(), Handle::stderr()))
}

/// Only files can be compared by their handles, since all pipes seem to be the same one.
fn is_file(stream: impl AsRawHandle) -> bool {
    // SAFETY: the call only asks about the handle.
    unsafe { GetFileType(stream.as_raw_handle()) == FILE_TYPE_DISK }
}

fn is_same(one: io::Result<Handle>, other: io::Result<Handle>) -> bool {
    one.is_ok_and(|one| other.is_ok_and(|other| one == other))
}

/// One of this process's streams, with no buffer and no lock.
pub(crate) fn direct(stream: impl AsHandle) -> io::Result<File> {
    stream.as_handle().try_clone_to_owned().map(File::from)
}

/// The console, to read and to write, whatever the streams are.
pub(crate) fn open_terminal() -> io::Result<(File, File)> {
    let open = |name| File::options().read(true).write(true).open(name);
    Ok((open("CONIN$")?, open("CONOUT$")?))
}

/// Until this is dropped, the console does not show what is typed.
pub(crate) struct NoEcho(File, CONSOLE_MODE);

impl NoEcho {
    pub(crate) fn on(keys: &File) -> io::Result<Self> {
        let keys = keys.try_clone()?;
        change_mode(&keys, |mode| mode & !ENABLE_ECHO_INPUT).map(|usual| Self(keys, usual))
    }
}

impl Drop for NoEcho {
    fn drop(&mut self) {
        _ = change_mode(&self.0, |_| self.1);
    }
}

/// Runs the program's work, with a console that takes UTF-8 and escape codes.
pub(crate) fn enter<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let is_seen = io::stdout().is_terminal() || io::stderr().is_terminal();
    let with_escapes = |mode| mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING;
    _ = (change_mode(&io::stdout(), with_escapes), change_mode(&io::stderr(), with_escapes));
    // SAFETY: the calls take and give only numbers.
    let swap_pages = |(input, output)| unsafe {
        let usual = (GetConsoleCP(), GetConsoleOutputCP());
        _ = (SetConsoleCP(input), SetConsoleOutputCP(output));
        usual
    };
    let usual = is_seen.then(|| swap_pages((CP_UTF8, CP_UTF8)));
    let done = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread.expect("a new process can start a thread").join()
    });
    if let Some(pages) = usual {
        swap_pages(pages);
    }
    done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Changes a console's mode, and gives the mode that it had.
fn change_mode(
    console: &impl AsRawHandle,
    change: impl FnOnce(CONSOLE_MODE) -> CONSOLE_MODE,
) -> io::Result<CONSOLE_MODE> {
    let mut mode = 0;
    // SAFETY: the first call writes one number, and the second takes one.
    unsafe {
        check(GetConsoleMode(console.as_raw_handle(), &mut mode))?;
        check(SetConsoleMode(console.as_raw_handle(), change(mode))).map(|()| mode)
    }
}
