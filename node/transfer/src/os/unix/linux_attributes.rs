//! Extended attributes, which also hold ACLs, security labels and capabilities.
//!
//! Attributes are read by name, since a file need not be readable to show its ACL, and since
//! opening it would break its leases.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use super::Folder;
use super::kernel::is_at_least;

/// Linux allows no larger value, and no larger list of names.
const MAX_BYTES: usize = 64 << 10;
/// A buffer that is enough for nearly all values. The kernel allocates as much as it is offered.
const USUAL_BYTES: usize = 256;

/// The names of an entry's attributes. A file system that has no attributes gives none.
pub(crate) fn attribute_names(folder: &Folder, name: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    read(|bytes| read_into(folder, name, None, bytes)).map(split_names)
}

/// Like [`attribute_names`], for a file that is open.
pub(crate) fn attribute_names_of(file: &File) -> io::Result<Vec<Vec<u8>>> {
    read(|bytes| fs::flistxattr(file, bytes)).map(split_names)
}

fn split_names(list: Option<Vec<u8>>) -> Vec<Vec<u8>> {
    list.unwrap_or_default()
        .split(|&byte| byte == 0)
        .filter(|key| !key.is_empty())
        .map(Vec::from)
        .collect()
}

pub(crate) fn attribute(folder: &Folder, name: &[u8], key: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let key = CString::new(key)?;
    read(|bytes| read_into(folder, name, Some(&key), bytes))
}

/// Like [`attribute`], for a file that is open.
pub(crate) fn attribute_of(file: &File, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
    read(|bytes| fs::fgetxattr(file, key, bytes))
}

/// With no value, the attribute is removed if it is there.
pub(crate) fn set_attribute(file: &File, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
    match value {
        Some(value) => Ok(fs::fsetxattr(file, key, value, XattrFlags::empty())?),
        None => match fs::fremovexattr(file, key) {
            Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(()),
            // Some file systems refuse the removal without looking whether there is anything.
            Err(_) if attribute_of(file, key).is_ok_and(|it| it.is_none()) => Ok(()),
            Err(error) => Err(error.into()),
        },
    }
}

/// Like [`set_attribute`], for a symlink or a special file, which cannot be opened.
pub(crate) fn set_attribute_at(
    folder: &Folder,
    name: &[u8],
    key: &[u8],
    value: Option<&[u8]>,
) -> io::Result<()> {
    let path = path_through_proc(folder, name);
    Ok(match value {
        Some(value) => fs::lsetxattr(path, key, value, XattrFlags::empty()),
        None => fs::lremovexattr(path, key),
    }?)
}

fn path_through_proc(folder: &Folder, name: &[u8]) -> Vec<u8> {
    [format!("/proc/self/fd/{}/", folder.file().as_raw_fd()).as_bytes(), name].concat()
}

fn read(fill: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = vec![0; USUAL_BYTES];
    let mut length = fill(&mut bytes);
    if length == Err(Errno::RANGE) {
        bytes.resize(MAX_BYTES, 0);
        length = fill(&mut bytes);
    }
    match length {
        Ok(length) => Ok(Some(bytes[..length].to_vec())),
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Reads the value of `key` or, with none, the list of names.
fn read_into(
    folder: &Folder,
    name: &[u8],
    key: Option<&CStr>,
    bytes: &mut [u8],
) -> rustix::io::Result<usize> {
    /// A container's filter of system calls may refuse those that are newer than itself.
    static IS_FILTERED: AtomicBool = AtomicBool::new(false);

    if is_at_least(6, 13) && !IS_FILTERED.load(Relaxed) {
        let name = CString::new(name).map_err(|_| Errno::INVAL)?;
        match read_at(folder.file(), &name, key, bytes) {
            Err(Errno::NOSYS | Errno::PERM) => IS_FILTERED.store(true, Relaxed),
            length => return length,
        }
    }
    let path = path_through_proc(folder, name);
    let length = match key {
        Some(key) => fs::lgetxattr(path, key, &mut *bytes),
        None => fs::llistxattr(path, &mut *bytes),
    };
    if length != Err(Errno::NOENT) {
        return length;
    }
    // The entry is gone, or /proc is not mounted.
    let file = folder.read(name).map_err(|it| Errno::from_io_error(&it).unwrap_or(Errno::IO))?;
    match key {
        Some(key) => fs::fgetxattr(file, key, bytes),
        None => fs::flistxattr(file, bytes),
    }
}

/// `getxattrat` or `listxattrat`, which cost a third of a look-up through /proc.
#[expect(unsafe_code, reason = "no library wraps these calls")]
fn read_at(
    folder: &File,
    name: &CStr,
    key: Option<&CStr>,
    bytes: &mut [u8],
) -> rustix::io::Result<usize> {
    // New calls are numbered in step on every processor.
    const GETXATTRAT: libc::c_long = libc::SYS_openat2 + 27;
    const LISTXATTRAT: libc::c_long = libc::SYS_openat2 + 28;
    /// The kernel's `struct xattr_args`.
    #[repr(C, align(8))]
    struct Args {
        value: u64,
        size: u32,
        flags: u32,
    }

    let folder = folder.as_raw_fd();
    let name = name.as_ptr();
    let flags = libc::AT_SYMLINK_NOFOLLOW;
    let buffer = bytes.as_mut_ptr();
    let size = bytes.len();
    let args = Args { value: buffer.expose_provenance() as u64, size: size as u32, flags: 0 };
    // SAFETY: the strings end with a zero, and they and `args` outlive the call. Either call writes at
    // most `size` bytes, to `buffer`, which has that many.
    let length = unsafe {
        match key.map(CStr::as_ptr) {
            Some(key) => {
                let args_size = size_of::<Args>();
                libc::syscall(GETXATTRAT, folder, name, flags, key, &raw const args, args_size)
            }
            None => libc::syscall(LISTXATTRAT, folder, name, flags, buffer, size),
        }
    };
    usize::try_from(length).map_err(|_| Errno::from_raw_os_error(nix::errno::Errno::last_raw()))
}
