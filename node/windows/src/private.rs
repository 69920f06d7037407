//! Windows' counterpart of mode 0600: only one user, the system and administrators have access.

use std::ffi::c_void;
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::path::Path;
use std::ptr::{null, null_mut};

use windows_sys::Win32::Security::Authorization::{
    ConvertStringSecurityDescriptorToSecurityDescriptorW, GetSecurityInfo, SDDL_REVISION_1,
    SE_FILE_OBJECT, SetSecurityInfo,
};
use windows_sys::Win32::Security::{
    ACL, ACL_REVISION, DACL_SECURITY_INFORMATION, GetSecurityDescriptorDacl,
    OWNER_SECURITY_INFORMATION, PROTECTED_DACL_SECURITY_INFORMATION, SECURITY_ATTRIBUTES,
    UNPROTECTED_DACL_SECURITY_INFORMATION,
};
use windows_sys::Win32::Storage::FileSystem::CreateDirectoryW;

use crate::user::sid_text;
use crate::{Local, User, check, wide};

/// The system, and the administrators' group, which can take anything over in any case.
const TRUSTED: [&str; 2] = ["S-1-5-18", "S-1-5-32-544"];

/// Rules for a new file, folder or pipe. What is made in such a folder inherits them.
pub struct Private(Local<c_void>);

impl Private {
    pub fn to(user: &User) -> io::Result<Self> {
        Self::new(String::new(), user)
    }

    /// Also names this process's user as the owner, which by default may be one of its groups.
    pub fn owned() -> io::Result<Self> {
        User::own().and_then(|user| Self::new(format!("O:{}", user.sid), user))
    }

    fn new(owner: String, user: &User) -> io::Result<Self> {
        let sids = TRUSTED.into_iter().chain([&*user.sid]);
        let rules = String::from_iter(sids.map(|sid| format!("(A;OICI;FA;;;{sid})")));
        let text = wide(format!("{owner}D:P{rules}"))?;
        let mut descriptor = Local::empty();
        // SAFETY: the text ends in a NUL, and the call writes one pointer.
        check(unsafe {
            ConvertStringSecurityDescriptorToSecurityDescriptorW(
                text.as_ptr(),
                SDDL_REVISION_1,
                &mut descriptor.0,
                null_mut(),
            )
        })?;
        Ok(Self(descriptor))
    }

    /// The result points into `self`.
    pub fn attributes(&self) -> SECURITY_ATTRIBUTES {
        SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: self.0.0,
            bInheritHandle: 0,
        }
    }

    /// Makes a folder that has these rules from its first moment.
    pub fn create_folder(&self, path: &Path) -> io::Result<()> {
        // SAFETY: the path ends in a NUL, and the rules outlive the call.
        check(unsafe { CreateDirectoryW(wide(path)?.as_ptr(), &self.attributes()) })
    }

    /// Replaces the rules of something that is open with `WRITE_DAC` and `READ_CONTROL`.
    pub fn impose(&self, on: impl AsHandle) -> io::Result<()> {
        let mut is_present = 0;
        let mut rules = null_mut();
        let mut is_default = 0;
        // SAFETY: the descriptor is valid, and keeps the rules that the call points to.
        unsafe {
            check(GetSecurityDescriptorDacl(
                self.0.0,
                &mut is_present,
                &mut rules,
                &mut is_default,
            ))?;
            set_rules(on, rules, PROTECTED_DACL_SECURITY_INFORMATION)
        }
    }
}

/// Gives something, and all in it, the rules of the folder that it is now in. A rename keeps the old ones.
pub fn inherit_access(of: impl AsHandle) -> io::Result<()> {
    #[repr(align(4))]
    struct Aligned(ACL);
    let revision = ACL_REVISION as u8;
    let size = size_of::<ACL>() as u16;
    let none = Aligned(ACL { AclRevision: revision, AclSize: size, ..Default::default() });
    // SAFETY: a header alone is a valid list.
    unsafe { set_rules(of, &none.0, UNPROTECTED_DACL_SECURITY_INFORMATION) }
}

/// Whether the owner is this user, the system or the administrators. No one else can set those owners.
pub fn is_own(it: impl AsHandle, user: &User) -> bool {
    let mut owner = null_mut();
    let mut descriptor = Local::empty();
    // SAFETY: the call writes two pointers, and `descriptor` keeps what `owner` points to.
    unsafe {
        let error = GetSecurityInfo(
            it.as_handle().as_raw_handle(),
            SE_FILE_OBJECT,
            OWNER_SECURITY_INFORMATION,
            &mut owner,
            null_mut(),
            null_mut(),
            null_mut(),
            &mut descriptor.0,
        );
        (error == 0 && !owner.is_null())
            && sid_text(owner).is_ok_and(|sid| sid == user.sid || TRUSTED.contains(&&*sid))
    }
}

/// # Safety
///
/// `rules` must point to a valid list.
unsafe fn set_rules(of: impl AsHandle, rules: *const ACL, flag: u32) -> io::Result<()> {
    let handle = of.as_handle().as_raw_handle();
    let what = DACL_SECURITY_INFORMATION | flag;
    // SAFETY: the call only reads the list.
    match unsafe {
        SetSecurityInfo(handle, SE_FILE_OBJECT, what, null_mut(), null_mut(), rules, null())
    } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code as i32)),
    }
}
