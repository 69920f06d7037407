//! A user who has been logged on, and so has a token, a home and an environment.

use std::ffi::OsString;
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle, BorrowedHandle, OwnedHandle};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use anyhow::Context;
use windows_sys::Win32::Security::{
    ImpersonateLoggedOnUser, LOGON32_LOGON_NETWORK_CLEARTEXT, LOGON32_PROVIDER_DEFAULT, LogonUserW,
};
use windows_sys::Win32::System::Environment::{CreateEnvironmentBlock, DestroyEnvironmentBlock};
use windows_sys::Win32::UI::Shell::{
    GetUserProfileDirectoryW, LoadUserProfileW, PROFILEINFOW, UnloadUserProfile,
};

use crate::user::own_token;
use crate::{User, check, narrow, own, until_nul, wide};

const PI_NOUI: u32 = 1;

pub struct Logon {
    pub user: User,
    token: OwnedHandle,
    /// The handle of the user's registry, while this has it loaded.
    profile: Option<usize>,
}

impl Logon {
    /// Logs a user on. `None` stands for this process's own user, who alone needs no password.
    pub fn new(name: Option<&str>, password: Option<&str>) -> anyhow::Result<Self> {
        let user = name.map_or_else(|| Ok(User::own()?.clone()), User::find)?;
        if user.is_own() {
            return Ok(Self { user, token: own_token()?, profile: None });
        }
        let name = &user.name;
        let password = password.with_context(|| format!("Windows needs the password of {name}"))?;
        let token =
            log_on(name, password).with_context(|| format!("Windows will not log {name} on"))?;
        Ok(Self { user, token, profile: None })
    }

    /// Loads the user's part of the registry, and makes a home for one who has none yet.
    pub fn with_profile(mut self) -> Self {
        let Some(mut name) = wide(&self.user.name).ok().filter(|_| !self.user.is_own()) else {
            return self;
        };
        let mut info = PROFILEINFOW {
            dwSize: size_of::<PROFILEINFOW>() as u32,
            dwFlags: PI_NOUI,
            lpUserName: name.as_mut_ptr(),
            ..Default::default()
        };
        // SAFETY: `info` has its stated size, and its one pointer is to text that ends in a NUL.
        let loaded = check(unsafe { LoadUserProfileW(self.token.as_raw_handle(), &mut info) });
        self.profile = loaded.ok().map(|()| info.hProfile as usize);
        self
    }

    pub fn home(&self) -> Option<PathBuf> {
        let mut path = [0; 1024];
        let mut units = 1024;
        // SAFETY: the buffer has its stated size.
        let found = check(unsafe {
            GetUserProfileDirectoryW(self.token.as_raw_handle(), path.as_mut_ptr(), &mut units)
        });
        found.ok().map(|()| narrow(&path).into())
    }

    /// The variables that a new session gets, with nothing of this process's own.
    pub fn environment(&self) -> io::Result<Vec<(String, OsString)>> {
        let mut block = null_mut();
        let mut pairs = Vec::new();
        // SAFETY: the block is texts that each end in a NUL, up to an empty one. None is kept.
        unsafe {
            check(CreateEnvironmentBlock(&mut block, self.token.as_raw_handle(), 0))?;
            let mut next = block.cast::<u16>().cast_const();
            while let pair @ [_, ..] = until_nul(next) {
                if let Some(at @ 1..) = pair.iter().position(|&unit| unit == b'='.into()) {
                    pairs.push((String::from_utf16_lossy(&pair[..at]), narrow(&pair[at + 1..])));
                }
                next = next.add(pair.len() + 1);
            }
            DestroyEnvironmentBlock(block);
        }
        Ok(pairs)
    }

    /// Makes this thread act as the user. Threads that it starts do not.
    pub fn impersonate(&self) -> io::Result<()> {
        // SAFETY: the token is open.
        check(unsafe { ImpersonateLoggedOnUser(self.token.as_raw_handle()) })
    }
}

impl AsHandle for Logon {
    fn as_handle(&self) -> BorrowedHandle<'_> {
        self.token.as_handle()
    }
}

impl Drop for Logon {
    fn drop(&mut self) {
        if let Some(profile) = self.profile {
            // SAFETY: the profile was loaded with this token, and is unloaded only here.
            unsafe { UnloadUserProfile(self.token.as_raw_handle(), profile as _) };
        }
    }
}

/// This kind of logon needs no right to sit at the machine, is not cut down by UAC, and reaches shares.
fn log_on(name: &str, password: &str) -> io::Result<OwnedHandle> {
    let (domain, name) = name.split_once('\\').map_or((None, name), |it| (Some(it.0), it.1));
    let domain = domain.map(wide).transpose()?;
    let mut token = null_mut();
    // SAFETY: each text ends in a NUL, and the call writes one new handle.
    unsafe {
        check(LogonUserW(
            wide(name)?.as_ptr(),
            domain.as_ref().map_or(null(), |it| it.as_ptr()),
            wide(password)?.as_ptr(),
            LOGON32_LOGON_NETWORK_CLEARTEXT,
            LOGON32_PROVIDER_DEFAULT,
            &mut token,
        ))?;
        own(token)
    }
}
