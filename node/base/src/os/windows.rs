//! Files and this process, on Windows.
#![expect(unsafe_code, reason = "no safe wrapper makes these calls")]

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::time::Duration;

use covey_windows::{Private, User, check, is_own, own, wide};
use windows_sys::Win32::Foundation::{FILETIME, GENERIC_READ, GENERIC_WRITE};
use windows_sys::Win32::Storage::FileSystem::{
    CREATE_NEW, CreateFileW, FILE_ATTRIBUTE_NORMAL, FILE_FLAG_BACKUP_SEMANTICS,
    FILE_FLAG_OPEN_REPARSE_POINT, FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE,
    GetDiskFreeSpaceExW, MOVEFILE_REPLACE_EXISTING, MOVEFILE_WRITE_THROUGH, MoveFileExW,
    READ_CONTROL, WRITE_DAC,
};
use windows_sys::Win32::System::ProcessStatus::{GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetCurrentThread, GetProcessTimes, GetThreadTimes,
};

use super::{Space, Usage};

/// Windows has no such limit.
pub fn raise_file_limit() -> io::Result<()> {
    Ok(())
}

pub fn file_limit() -> u64 {
    u64::MAX
}

/// With no limit, a handle's number does not matter.
pub(crate) fn descriptor_of(_: &tokio::net::TcpStream) -> u64 {
    0
}

pub(crate) fn next_descriptor() -> u64 {
    0
}

pub fn usage() -> Usage {
    let mut memory = PROCESS_MEMORY_COUNTERS::default();
    let [mut process, mut thread] = [[FILETIME::default(); 4]; 2];
    // SAFETY: each call writes only to what it is given, which has the stated size.
    unsafe {
        GetProcessMemoryInfo(GetCurrentProcess(), &mut memory, size_of_val(&memory) as u32);
        let [start, end, kernel, user] = &mut process;
        GetProcessTimes(GetCurrentProcess(), start, end, kernel, user);
        let [start, end, kernel, user] = &mut thread;
        GetThreadTimes(GetCurrentThread(), start, end, kernel, user);
    }
    let ticks = |it: FILETIME| u64::from(it.dwHighDateTime) << 32 | u64::from(it.dwLowDateTime);
    let spent =
        |[.., kernel, user]: [_; 4]| Duration::from_micros((ticks(kernel) + ticks(user)) / 10);
    Usage {
        resident_bytes: memory.WorkingSetSize as u64,
        process_time: spent(process),
        thread_time: spent(thread),
        ..Usage::default()
    }
}

/// The space of the volume that the folder `path` is on, within the quota of this thread's user.
pub fn disk_space(path: &Path) -> io::Result<Space> {
    let path = wide(path.join(""))?;
    let mut free_bytes = 0;
    let mut size_bytes = 0;
    // SAFETY: the path ends in a NUL, and the call writes two numbers.
    check(unsafe {
        GetDiskFreeSpaceExW(path.as_ptr(), &mut free_bytes, &mut size_bytes, null_mut())
    })?;
    Ok(Space { free_bytes, size_bytes })
}

/// Creates a file. A mode that lets no one else in makes it private. With any other mode it takes
/// its folder's rules.
pub(crate) fn create_new(path: &Path, mode: u32) -> io::Result<File> {
    if mode & 0o077 != 0 {
        return File::create_new(path);
    }
    let private = Private::to(User::own()?)?;
    // SAFETY: the path ends in a NUL, `private` outlives the call, and the handle is new.
    let handle = unsafe {
        own(CreateFileW(
            wide(path)?.as_ptr(),
            GENERIC_READ | GENERIC_WRITE,
            FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
            &private.attributes(),
            CREATE_NEW,
            FILE_ATTRIBUTE_NORMAL,
            null_mut(),
        ))
    };
    handle.map(File::from)
}

/// Creates a private folder, since in ProgramData any user could otherwise add files to it. A
/// folder that exists keeps its rules.
pub(crate) fn create_data_folder(folder: &Path) -> io::Result<()> {
    if folder.symlink_metadata().is_err() {
        folder.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        match Private::to(User::own()?)?.create_folder(folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created,
        }
    }
    open_own(folder, READ_CONTROL).map(drop)
}

pub(crate) fn make_private(folder: &Path) -> io::Result<()> {
    Private::to(User::own()?)?.impose(open_own(folder, READ_CONTROL | WRITE_DAC)?)
}

/// Opens a folder that this user owns. If it is a junction, this user must own that too, since its
/// owner could later point it elsewhere.
fn open_own(folder: &Path, access: u32) -> io::Result<File> {
    let open = |access, flags| {
        let mut options = File::options();
        options.access_mode(access).custom_flags(FILE_FLAG_BACKUP_SEMANTICS | flags);
        let folder = options.open(folder)?;
        if !is_own(&folder, User::own()?) {
            return Err(io::Error::other(
                "it belongs to another user, or its disk keeps no owners",
            ));
        }
        Ok(folder)
    };
    open(READ_CONTROL, FILE_FLAG_OPEN_REPARSE_POINT).and_then(|_| open(access, 0))
}

/// Renames durably and atomically, with retries: a rename fails while `to` is open, as a virus
/// scanner may briefly have it.
pub(crate) fn rename(from: &Path, to: &Path, _folder: &Path) -> io::Result<()> {
    let from = wide(from)?;
    let to = wide(to)?;
    let flags = MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH;
    // SAFETY: both paths end in a NUL.
    let rename = || check(unsafe { MoveFileExW(from.as_ptr(), to.as_ptr(), flags) });
    [10, 50, 250].into_iter().fold(rename(), |renamed, ms| {
        renamed.or_else(|_| {
            std::thread::sleep(Duration::from_millis(ms));
            rename()
        })
    })
}

pub(crate) fn mode_if_own(file: &Metadata) -> Option<u32> {
    file.is_file().then_some(if file.permissions().readonly() { 0o400 } else { 0o600 })
}

/// A real symlink needs a privilege, so this is a file that holds the path.
pub(crate) fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    let mut file = create_new(link, 0o600)?;
    file.write_all(target.to_string_lossy().as_bytes()).and_then(|()| file.sync_all())
}

pub(crate) fn read_link(link: &Path) -> io::Result<PathBuf> {
    std::fs::read_to_string(link).map(PathBuf::from)
}
