//! Linux-PAM, loaded when it is needed, so that the program also runs where there is none.
#![expect(unsafe_code, reason = "the crates for PAM link it when the program is built")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Context, ensure};
use libloading::Library;

use crate::password::Rejection;

// From <security/_pam_types.h>.
const SUCCESS: c_int = 0;
const BUF_ERR: c_int = 5;
const CONV_ERR: c_int = 19;
const DISALLOW_NULL_AUTHTOK: c_int = 1;
const ITEM_TTY: c_int = 3;
const PROMPT_ECHO_OFF: c_int = 1;
const ERROR_MSG: c_int = 3;
const TEXT_INFO: c_int = 4;

#[repr(C)]
struct Message {
    style: c_int,
    text: *const c_char,
}

#[repr(C)]
struct Response {
    text: *mut c_char,
    code: c_int,
}

#[repr(C)]
struct Conversation {
    converse: unsafe extern "C" fn(
        c_int,
        *const *const Message,
        *mut *mut Response,
        *mut c_void,
    ) -> c_int,
    password: *mut c_void,
}

type Handle = *mut c_void;
type Start =
    unsafe extern "C" fn(*const c_char, *const c_char, *const Conversation, *mut Handle) -> c_int;
type SetItem = unsafe extern "C" fn(Handle, c_int, *const c_void) -> c_int;
type Step = unsafe extern "C" fn(Handle, c_int) -> c_int;
type Describe = unsafe extern "C" fn(Handle, c_int) -> *const c_char;

/// It opens no session.
struct PamLogin {
    handle: Handle,
    authenticate: Step,
    check_account: Step,
    end: Step,
    describe: Describe,
    /// The handle points into both.
    _kept: (CString, Library),
}

impl PamLogin {
    fn start(service: &str, user: &str, password: &str) -> anyhow::Result<Self> {
        let (service, user) = (CString::new(service)?, CString::new(user)?);
        let password = CString::new(password).ok().context("the password holds a NUL")?;
        let conversation = Conversation { converse, password: password.as_ptr().cast_mut().cast() };
        // SAFETY: the types are those of <security/pam_appl.h>. PAM copies the names, the item and the
        // conversation; the password and the library outlive the handle.
        unsafe {
            let library = Library::new("libpam.so.0").context("cannot load PAM")?;
            let (start, set_item) =
                (*library.get::<Start>(b"pam_start")?, *library.get::<SetItem>(b"pam_set_item")?);
            let (authenticate, check_account) =
                (*library.get(b"pam_authenticate")?, *library.get(b"pam_acct_mgmt")?);
            let (end, describe) = (*library.get(b"pam_end")?, *library.get(b"pam_strerror")?);
            let mut handle = ptr::null_mut();
            let code = start(service.as_ptr(), user.as_ptr(), &conversation, &mut handle);
            ensure!(code == SUCCESS, "PAM cannot start the service {service:?} (error {code})");
            // pam_access and pam_time match on it, and fail without one.
            set_item(handle, ITEM_TTY, c"covey".as_ptr().cast());
            Ok(Self {
                handle,
                authenticate,
                check_account,
                end,
                describe,
                _kept: (password, library),
            })
        }
    }

    fn authenticate(&self) -> Result<(), String> {
        self.take(self.authenticate)
    }

    fn check_account(&self) -> Result<(), String> {
        self.take(self.check_account)
    }

    fn take(&self, step: Step) -> Result<(), String> {
        // SAFETY: the handle is live, and pam_strerror gives a static text for any code.
        unsafe {
            match step(self.handle, DISALLOW_NULL_AUTHTOK) {
                SUCCESS => Ok(()),
                code => {
                    Err(CStr::from_ptr((self.describe)(self.handle, code)).to_string_lossy().into())
                }
            }
        }
    }
}

impl Drop for PamLogin {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.end)(self.handle, SUCCESS) };
    }
}

/// Gives the password to each hidden prompt, and fails at any other.
unsafe extern "C" fn converse(
    count: c_int,
    messages: *const *const Message,
    answer: *mut *mut Response,
    password: *mut c_void,
) -> c_int {
    let Ok(count @ 1..) = usize::try_from(count) else { return CONV_ERR };
    // SAFETY: Linux-PAM passes `count` pointers to messages, and the password that `start` gave it. It
    // frees the responses and their texts, which must therefore come from malloc.
    unsafe {
        let styles = std::slice::from_raw_parts(messages, count).iter().map(|&it| (*it).style);
        if !styles.clone().all(|style| [PROMPT_ECHO_OFF, ERROR_MSG, TEXT_INFO].contains(&style)) {
            return CONV_ERR;
        }
        let responses = libc::calloc(count, size_of::<Response>()).cast::<Response>();
        if responses.is_null() {
            return BUF_ERR;
        }
        for (at, _) in styles.enumerate().filter(|&(_, style)| style == PROMPT_ECHO_OFF) {
            (*responses.add(at)).text = libc::strdup(password.cast());
        }
        *answer = responses;
    }
    SUCCESS
}

pub(crate) fn verify(service: &str, user: &str, password: &str) -> Result<(), Rejection> {
    let login = PamLogin::start(service, user, password);
    let login = login.map_err(|error| Rejection::Unavailable(format!("{error:#}")))?;
    let refused = |what| {
        move |cause| Rejection::Refused(format!("PAM refuses the {what} of {user}: {cause}"))
    };
    login.authenticate().map_err(refused("password"))?;
    login.check_account().map_err(refused("account"))
}
