//! Starts a task's process.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle, BorrowedHandle, OwnedHandle};
use std::path::Path;
use std::ptr::{null, null_mut};

use covey_spec::CpuPriority;
use covey_windows::{Logon, check, own, wide};
use windows_sys::Win32::Foundation::{
    ERROR_BAD_EXE_FORMAT, ERROR_EXE_MACHINE_TYPE_MISMATCH, HANDLE_FLAG_INHERIT,
    SetHandleInformation,
};
use windows_sys::Win32::Globalization::{GetOEMCP, IsValidCodePage};
use windows_sys::Win32::System::JobObjects::AssignProcessToJobObject;
use windows_sys::Win32::System::Threading::*;

use super::Output;
use super::command_line::{CommandLine, Environment};
use crate::os::{Child, Launch, SpawnError, Step};

/// A job sets this variable where its programs write in another code page than the console's.
const CODE_PAGE: &str = "COVEY_CODE_PAGE";

/// Starts a task in `job`, with a hidden console of its own, and returns its first process.
pub(super) fn spawn(
    launch: &Launch,
    job: &OwnedHandle,
) -> Result<(OwnedHandle, Child), SpawnError> {
    let at = |step| move |error| SpawnError(step, error);
    let logon = launch.account.logon.as_ref().expect("a task's user has logged on");
    let mut env = Environment::default();
    for (name, value) in logon.environment().map_err(at(Step::Process))? {
        env.set(&name, value);
    }
    // Without this, whoever may write to the task's folder could put a `hostname.bat` there.
    env.set("NoDefaultCurrentDirectoryInExePath", "1");
    for (name, value) in &launch.env {
        env.set(name, value);
    }
    let code_page = code_page(&env).map_err(at(Step::Process))?;
    let folder = first_folder(launch).map_err(at(Step::Folder))?;
    let command = CommandLine::of(&launch.call, &folder, &mut env).map_err(at(Step::Program))?;

    let pipe = || io::pipe().map_err(at(Step::Process));
    let stdin = launch.stdin.then(pipe).transpose()?;
    let stdout = pipe()?;
    let stderr = pipe()?;
    let nothing = File::open("NUL").map_err(at(Step::Process))?;
    let input = stdin.as_ref().map_or(nothing.as_handle(), |(reader, _)| reader.as_handle());
    let handles = [input, stdout.1.as_handle(), stderr.1.as_handle()];
    let priority =
        if launch.limits.priority == CpuPriority::Batch { IDLE_PRIORITY_CLASS } else { 0 };
    let (process, thread) =
        create(logon, &command, (&env, &folder), handles, priority).map_err(at(Step::Program))?;
    // SAFETY: the handles are open. The process is in the job before it runs, so no child of it can be outside.
    unsafe {
        let joined = check(AssignProcessToJobObject(job.as_raw_handle(), process.as_raw_handle()));
        if let Err(error) = joined {
            TerminateProcess(process.as_raw_handle(), 1);
            return Err(SpawnError(Step::Process, error));
        }
        ResumeThread(thread.as_raw_handle());
    }
    let outputs = [stdout.0, stderr.0].map(|pipe| Output::new(pipe, code_page));
    Ok((process, Child { stdin, outputs }))
}

pub(crate) fn is_unknown_format(error: &io::Error) -> bool {
    let codes = [ERROR_BAD_EXE_FORMAT, ERROR_EXE_MACHINE_TYPE_MISMATCH];
    error.raw_os_error().is_some_and(|code| codes.contains(&(code as u32)))
}

fn code_page(env: &Environment) -> io::Result<u32> {
    let given = env.get(CODE_PAGE).to_string_lossy().into_owned();
    // SAFETY: the calls take and give only numbers.
    let page = unsafe {
        if given.is_empty() { Some(GetOEMCP()) } else { given.parse().ok() }
            .filter(|&page| IsValidCodePage(page) != 0)
    };
    page.ok_or_else(|| io::Error::other(format!("{CODE_PAGE}={given} names no code page here")))
}

fn first_folder(launch: &Launch) -> io::Result<std::path::PathBuf> {
    let is_there = |folder| match std::path::absolute(folder)? {
        path if path.metadata()?.is_dir() => Ok(path),
        _ => Err(io::ErrorKind::NotADirectory.into()),
    };
    launch.folders.iter().map(is_there).reduce(Result::or).expect("a task has a folder")
}

/// Returns the process, suspended, and its thread. The process inherits `handles` and no other.
fn create(
    logon: &Logon,
    command: &CommandLine,
    (env, folder): (&Environment, &Path),
    handles: [BorrowedHandle; 3],
    priority: u32,
) -> io::Result<(OwnedHandle, OwnedHandle)> {
    let program = wide(&command.program)?;
    let mut line = wide(&command.line)?;
    let folder = wide(folder)?;
    let mut block = Vec::new();
    for (name, value) in env.0.values() {
        block.extend(name.encode_utf16().chain([b'='.into()]).chain(wide(value)?));
    }
    block.push(0);
    let handles @ [stdin, stdout, stderr] = handles.map(|it| it.as_raw_handle());
    let mut attributes = [0usize; 64];
    let mut no_desktop = [0];
    let list = attributes.as_mut_ptr().cast::<c_void>();
    let mut list_bytes = size_of_val(&attributes);
    let startup = STARTUPINFOEXW {
        StartupInfo: STARTUPINFOW {
            cb: size_of::<STARTUPINFOEXW>() as u32,
            // The agent's own desktop would not let another user in. An empty name makes one for the logon.
            lpDesktop: if logon.user.is_own() { null_mut() } else { no_desktop.as_mut_ptr() },
            dwFlags: STARTF_USESTDHANDLES,
            hStdInput: stdin,
            hStdOutput: stdout,
            hStdError: stderr,
            ..Default::default()
        },
        lpAttributeList: list,
    };
    let flags = CREATE_SUSPENDED
        | CREATE_NO_WINDOW
        | CREATE_UNICODE_ENVIRONMENT
        | EXTENDED_STARTUPINFO_PRESENT
        | priority;
    let mut info = PROCESS_INFORMATION::default();
    // SAFETY: each text ends in a NUL and the block in two. All that the list and `startup` point to
    // outlives the call, which writes two new handles.
    unsafe {
        for handle in handles {
            check(SetHandleInformation(handle, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT))?;
        }
        check(InitializeProcThreadAttributeList(list, 1, 0, &mut list_bytes))?;
        let kind = PROC_THREAD_ATTRIBUTE_HANDLE_LIST as usize;
        let bytes = size_of_val(&handles);
        let only = handles.as_ptr().cast();
        check(UpdateProcThreadAttribute(list, 0, kind, only, bytes, null_mut(), null()))?;
        let program = program.as_ptr();
        let line = line.as_mut_ptr();
        let folder = folder.as_ptr();
        let env = block.as_ptr().cast();
        let startup = (&raw const startup).cast();
        let no = null();
        let created = check(if logon.user.is_own() {
            CreateProcessW(program, line, no, no, 1, flags, env, folder, startup, &mut info)
        } else {
            let user = logon.as_handle().as_raw_handle();
            CreateProcessAsUserW(
                user, program, line, no, no, 1, flags, env, folder, startup, &mut info,
            )
        });
        DeleteProcThreadAttributeList(list);
        created.and_then(|()| Ok((own(info.hProcess)?, own(info.hThread)?)))
    }
}
