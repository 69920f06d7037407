//! Looks up users, by name or from this process.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::null;
use std::sync::OnceLock;

use anyhow::{Context, ensure};
use windows_sys::Win32::Foundation::ERROR_NONE_MAPPED;
use windows_sys::Win32::Security::Authorization::ConvertSidToStringSidW;
use windows_sys::Win32::Security::{
    GetTokenInformation, LookupAccountNameW, LookupAccountSidW, PSID, SidTypeUser, TOKEN_DUPLICATE,
    TOKEN_IMPERSONATE, TOKEN_QUERY, TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

use crate::{Local, check, narrow, own, until_nul, wide};

const MAX_NAME_UNITS: usize = 512;
/// The longest SID has 68 bytes, and a `TOKEN_USER` puts 16 before it.
type SidBuffer = [u64; 16];

#[derive(Clone)]
pub struct User {
    pub name: String,
    /// The user's SID, like `S-1-5-18`.
    pub sid: String,
}

impl User {
    /// The user that this process runs as.
    pub fn own() -> io::Result<&'static Self> {
        static OWN: OnceLock<User> = OnceLock::new();
        if let Some(user) = OWN.get() {
            return Ok(user);
        }
        let token = own_token()?;
        let mut buffer = SidBuffer::default();
        let mut size = 0;
        let place = buffer.as_mut_ptr().cast();
        let room = size_of::<SidBuffer>() as u32;
        // SAFETY: the buffer has the stated size, and then starts with a pointer to a SID in itself.
        let user = unsafe {
            check(GetTokenInformation(token.as_raw_handle(), TokenUser, place, room, &mut size))?;
            let sid = (*place.cast::<TOKEN_USER>()).User.Sid;
            let text = sid_text(sid)?;
            Self { name: name_of(sid).unwrap_or_else(|_| text.clone()), sid: text }
        };
        Ok(OWN.get_or_init(|| user))
    }

    /// `name` may be `USER`, `DOMAIN\USER` or `USER@DOMAIN`.
    pub fn find(name: &str) -> anyhow::Result<Self> {
        let own = Self::own()?;
        if name.eq_ignore_ascii_case(&own.name) {
            return Ok(own.clone());
        }
        let mut sid = SidBuffer::default();
        let mut domain = [0; MAX_NAME_UNITS];
        let mut kind = 0;
        let mut sid_bytes = size_of_val(&sid) as u32;
        let mut domain_units = domain.len() as u32;
        // SAFETY: the name ends in a NUL, and each buffer has its stated size.
        let found = check(unsafe {
            LookupAccountNameW(
                null(),
                wide(name)?.as_ptr(),
                sid.as_mut_ptr().cast(),
                &mut sid_bytes,
                domain.as_mut_ptr(),
                &mut domain_units,
                &mut kind,
            )
        });
        let is_unknown = |it: &io::Error| it.raw_os_error() == Some(ERROR_NONE_MAPPED as i32);
        ensure!(!found.as_ref().is_err_and(is_unknown), "there is no user named {name}");
        found.with_context(|| format!("cannot look up the user {name}"))?;
        ensure!(kind == SidTypeUser, "{name} is a group or a built-in account, and cannot log on");
        // SAFETY: the call has put a SID there.
        Ok(Self { name: name.into(), sid: unsafe { sid_text(sid.as_mut_ptr().cast()) }? })
    }

    pub fn is_own(&self) -> bool {
        Self::own().is_ok_and(|own| own.sid == self.sid)
    }
}

pub(crate) fn own_token() -> io::Result<OwnedHandle> {
    let mut token = std::ptr::null_mut();
    let access = TOKEN_QUERY | TOKEN_DUPLICATE | TOKEN_IMPERSONATE;
    // SAFETY: the call writes one new handle.
    unsafe {
        check(OpenProcessToken(GetCurrentProcess(), access, &mut token))?;
        own(token)
    }
}

/// # Safety
///
/// `sid` must point to a valid SID.
pub(crate) unsafe fn sid_text(sid: PSID) -> io::Result<String> {
    let mut text = Local::empty();
    // SAFETY: the call gives text that ends in a NUL, and that `text` keeps.
    unsafe {
        check(ConvertSidToStringSidW(sid, &mut text.0))?;
        Ok(String::from_utf16_lossy(until_nul(text.0)))
    }
}

/// # Safety
///
/// `sid` must point to a valid SID.
unsafe fn name_of(sid: PSID) -> io::Result<String> {
    let [mut name, mut domain] = [[0; MAX_NAME_UNITS]; 2];
    let mut kind = 0;
    let [mut name_units, mut domain_units] = [MAX_NAME_UNITS as u32; 2];
    // SAFETY: each buffer has its stated size.
    check(unsafe {
        LookupAccountSidW(
            null(),
            sid,
            name.as_mut_ptr(),
            &mut name_units,
            domain.as_mut_ptr(),
            &mut domain_units,
            &mut kind,
        )
    })?;
    Ok(narrow(&name).to_string_lossy().into())
}
