//! Windows' users and access rules, for the other crates' OS modules. On other systems this crate is empty.
#![cfg(windows)]
#![expect(unsafe_code, reason = "this crate is the safe wrapper")]

mod logon;
mod private;
mod user;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::io::{FromRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE, LocalFree};

pub use crate::logon::Logon;
pub use crate::private::{Private, inherit_access, is_own};
pub use crate::user::User;

/// Text as Windows takes it, with a NUL after it.
pub fn wide(text: impl AsRef<OsStr>) -> io::Result<Vec<u16>> {
    let units = Vec::from_iter(text.as_ref().encode_wide().chain([0]));
    if units[..units.len() - 1].contains(&0) {
        Err(io::Error::new(io::ErrorKind::InvalidInput, "it holds a NUL"))
    } else {
        Ok(units)
    }
}

/// The text before the first NUL.
pub fn narrow(units: &[u16]) -> OsString {
    OsString::from_wide(units.split(|&unit| unit == 0).next().unwrap_or_default())
}

/// Checks the result of a call that returns zero when it fails.
pub fn check(result: i32) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Takes ownership of the handle that a call has returned, or gives its error.
///
/// # Safety
///
/// `handle` must be that call's result, and have no other owner.
pub unsafe fn own(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the handle is open, and the caller gives it up.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// Memory that a call has allocated for its result.
struct Local<T>(*mut T);

impl<T> Local<T> {
    fn empty() -> Self {
        Self(std::ptr::null_mut())
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer is null, or came from `LocalAlloc` and is freed only here.
        unsafe { LocalFree(self.0.cast()) };
    }
}

/// # Safety
///
/// A NUL must follow `text`, which must outlive the result.
unsafe fn until_nul<'a>(text: *const u16) -> &'a [u16] {
    // SAFETY: nothing past the NUL is read.
    unsafe { std::slice::from_raw_parts(text, (0..).take_while(|&at| *text.add(at) != 0).count()) }
}
