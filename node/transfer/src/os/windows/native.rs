//! NT's own calls on files, which unlike Win32's can start from an open folder.
#![expect(unsafe_code, reason = "no safe wrapper makes these calls")]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use covey_windows::{Private, check, narrow, own, wide};
use windows_sys::Wdk::Foundation::OBJECT_ATTRIBUTES;
use windows_sys::Wdk::Storage::FileSystem::*;
use windows_sys::Win32::Foundation::{
    ERROR_ALREADY_EXISTS, GetLastError, NTSTATUS, OBJ_CASE_INSENSITIVE, RtlNtStatusToDosError,
    STATUS_INVALID_INFO_CLASS, STATUS_INVALID_PARAMETER, STATUS_NOT_IMPLEMENTED,
    STATUS_NOT_SUPPORTED, UNICODE_STRING,
};
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_ATTRIBUTE_NORMAL, FILE_BASIC_INFO, FILE_READ_ATTRIBUTES,
    FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE, FILE_STANDARD_INFO, FileBasicInfo,
    FileStandardInfo, GetFileInformationByHandle, GetFileInformationByHandleEx,
    GetFinalPathNameByHandleW, SYNCHRONIZE,
};
use windows_sys::Win32::System::IO::{DeviceIoControl, IO_STATUS_BLOCK};
use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;
use windows_sys::Win32::System::Threading::CreateEventW;

/// How Windows before 10, and other file systems than NTFS, refuse a call with POSIX's semantics.
const TOO_NEW: [NTSTATUS; 4] = [
    STATUS_INVALID_INFO_CLASS,
    STATUS_INVALID_PARAMETER,
    STATUS_NOT_IMPLEMENTED,
    STATUS_NOT_SUPPORTED,
];

#[derive(Clone, Copy)]
pub(super) struct How {
    pub(super) access: u32,
    pub(super) disposition: NTCREATEFILE_CREATE_DISPOSITION,
    pub(super) options: NTCREATEFILE_CREATE_OPTIONS,
}

/// An empty name opens `within` again. Others may go on to read, write, rename and delete it.
pub(super) fn open(
    within: &File,
    name: &[u16],
    how: How,
    new: Option<&Private>,
) -> io::Result<File> {
    let bytes = size_of_val(name) as u16;
    let name =
        UNICODE_STRING { Length: bytes, MaximumLength: bytes, Buffer: name.as_ptr().cast_mut() };
    let attributes = OBJECT_ATTRIBUTES {
        Length: size_of::<OBJECT_ATTRIBUTES>() as u32,
        RootDirectory: within.as_raw_handle(),
        ObjectName: &name,
        Attributes: OBJ_CASE_INSENSITIVE,
        SecurityDescriptor: new.map_or(null(), |it| it.attributes().lpSecurityDescriptor.cast()),
        SecurityQualityOfService: null(),
    };
    let mut handle = null_mut();
    // SAFETY: all that `attributes` points to outlives the call, which waits and writes one new handle.
    unsafe {
        judge(NtCreateFile(
            &mut handle,
            how.access | SYNCHRONIZE | FILE_READ_ATTRIBUTES,
            &attributes,
            &mut IO_STATUS_BLOCK::default(),
            null(),
            FILE_ATTRIBUTE_NORMAL,
            FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
            how.disposition,
            how.options | FILE_SYNCHRONOUS_IO_NONALERT,
            null(),
            0,
        ))?;
        own(handle).map(File::from)
    }
}

/// Renames, replacing any file of that name. Before Windows 10, this fails while that file is open.
pub(super) fn rename(file: &File, to: &File, name: &[u16]) -> io::Result<()> {
    let plain = FILE_RENAME_REPLACE_IF_EXISTS;
    let posix = FILE_RENAME_POSIX_SEMANTICS;
    let tries = [
        (FileRenameInformationEx, plain | posix | FILE_RENAME_IGNORE_READONLY_ATTRIBUTE),
        (FileRenameInformationEx, plain | posix),
        (FileRenameInformation, plain),
    ];
    first_known(tries.into_iter().map(|(class, flags)| set_name(file, class, flags, to, name)))
}

pub(super) fn link(file: &File, to: &File, name: &[u16]) -> io::Result<()> {
    judge(set_name(file, FileLinkInformation, 0, to, name))
}

pub(super) fn delete(file: &File) -> io::Result<()> {
    let plain = FILE_DISPOSITION_DELETE;
    let posix = FILE_DISPOSITION_POSIX_SEMANTICS;
    let tries = [
        (
            FileDispositionInformationEx,
            plain | posix | FILE_DISPOSITION_IGNORE_READONLY_ATTRIBUTE,
            4,
        ),
        (FileDispositionInformation, plain, 1),
    ];
    // SAFETY: the one class takes four bytes of flags, and the other only their first.
    first_known(
        tries.into_iter().map(|(class, flags, bytes)| unsafe {
            set(file, class, (&raw const flags).cast(), bytes)
        }),
    )
}

pub(super) fn describe(file: &File) -> io::Result<(BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO)> {
    let handle = file.as_raw_handle();
    let mut info = BY_HANDLE_FILE_INFORMATION::default();
    let mut times = FILE_BASIC_INFO::default();
    let bytes = size_of::<FILE_BASIC_INFO>() as u32;
    // SAFETY: each call writes one structure, of the type that it is given.
    unsafe {
        check(GetFileInformationByHandle(handle, &mut info))?;
        check(GetFileInformationByHandleEx(handle, FileBasicInfo, (&raw mut times).cast(), bytes))?;
    }
    Ok((info, times))
}

/// The file's path at this moment.
pub(super) fn path_of(file: &File) -> io::Result<PathBuf> {
    let mut path = vec![0; 1 << 15];
    // SAFETY: the buffer has the stated size, which is that of the longest path.
    check(unsafe {
        GetFinalPathNameByHandleW(file.as_raw_handle(), path.as_mut_ptr(), path.len() as u32, 0)
    } as i32)?;
    Ok(narrow(&path).into())
}

pub(super) fn set_sparse(file: &File, is_sparse: bool) -> io::Result<()> {
    let handle = file.as_raw_handle();
    let mut returned = 0;
    // SAFETY: the call waits, and reads one byte.
    check(unsafe {
        DeviceIoControl(
            handle,
            FSCTL_SET_SPARSE,
            (&raw const is_sparse).cast(),
            1,
            null_mut(),
            0,
            &mut returned,
            null_mut(),
        )
    })
}

pub(super) fn is_dense(file: &File) -> bool {
    let mut info = FILE_STANDARD_INFO::default();
    let bytes = size_of::<FILE_STANDARD_INFO>() as u32;
    // SAFETY: the call writes one structure, of the type that it is given.
    let is_known = unsafe {
        GetFileInformationByHandleEx(
            file.as_raw_handle(),
            FileStandardInfo,
            (&raw mut info).cast(),
            bytes,
        ) != 0
    };
    is_known && info.AllocationSize >= info.EndOfFile
}

/// Holds a name for the whole machine until the handle is closed. `None` if another holds it.
pub(super) fn claim(name: &str) -> Option<OwnedHandle> {
    let name = wide(format!(r"Global\{name}")).ok()?;
    // SAFETY: the name ends in a NUL, and the handle is new.
    let (handle, error) = unsafe {
        let event = CreateEventW(null(), 0, 0, name.as_ptr());
        let error = GetLastError();
        (own(event), error)
    };
    handle.ok().filter(|_| error != ERROR_ALREADY_EXISTS)
}

/// A link's information is laid out as a rename's is.
fn set_name(file: &File, class: i32, flags: u32, to: &File, name: &[u16]) -> NTSTATUS {
    let bytes = size_of::<FILE_RENAME_INFORMATION>() + size_of_val(name);
    let mut buffer = vec![0u64; bytes.div_ceil(8)];
    let info = buffer.as_mut_ptr().cast::<FILE_RENAME_INFORMATION>();
    // SAFETY: the buffer is aligned, and has room for the structure with the name at its end.
    unsafe {
        (*info).Anonymous.Flags = flags;
        (*info).RootDirectory = to.as_raw_handle();
        (*info).FileNameLength = size_of_val(name) as u32;
        let place = info.byte_add(offset_of!(FILE_RENAME_INFORMATION, FileName)).cast::<u16>();
        place.copy_from_nonoverlapping(name.as_ptr(), name.len());
        set(file, class, info.cast(), bytes)
    }
}

/// # Safety
///
/// `info` must point to `bytes` of what `class` takes.
unsafe fn set(file: &File, class: i32, info: *const c_void, bytes: usize) -> NTSTATUS {
    let mut status = IO_STATUS_BLOCK::default();
    // SAFETY: the call waits, and only reads `info`.
    unsafe { NtSetInformationFile(file.as_raw_handle(), &mut status, info, bytes as u32, class) }
}

fn first_known(mut tries: impl Iterator<Item = NTSTATUS>) -> io::Result<()> {
    judge(tries.find(|status| !TOO_NEW.contains(status)).unwrap_or(STATUS_NOT_SUPPORTED))
}

fn judge(status: NTSTATUS) -> io::Result<()> {
    // SAFETY: the call only maps one number to another.
    let error = || io::Error::from_raw_os_error(unsafe { RtlNtStatusToDosError(status) } as i32);
    if status >= 0 { Ok(()) } else { Err(error()) }
}
