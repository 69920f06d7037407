//! Linux-PAM, loaded when it is needed, so that the program also runs where there is none.
#![expect(unsafe_code, reason = "the crates for PAM link it when the program is built")]

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr;

use anyhow::{Context, ensure};
use libloading::Library;
use nix::unistd::{self, Uid};

use crate::password::Rejection;

// From <security/_pam_types.h>.
const SUCCESS: c_int = 0;
const BUF_ERR: c_int = 5;
const CONV_ERR: c_int = 19;
const DISALLOW_NULL_AUTHTOK: c_int = 1;
const ITEM_TTY: c_int = 3;
const ITEM_RHOST: c_int = 4;
const ITEM_FAIL_DELAY: c_int = 10;
const PROMPT_ECHO_OFF: c_int = 1;
const ERROR_MSG: c_int = 3;
const TEXT_INFO: c_int = 4;

const NOBODY: Uid = Uid::from_raw(65_534);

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
    answers: *mut c_void,
}

/// This program's side of a conversation.
struct Answers {
    /// Without a password, a prompt for one fails.
    password: Option<CString>,
    was_asked: Cell<bool>,
}

type Handle = *mut c_void;
type Start =
    unsafe extern "C" fn(*const c_char, *const c_char, *const Conversation, *mut Handle) -> c_int;
type SetItem = unsafe extern "C" fn(Handle, c_int, *const c_void) -> c_int;
type Step = unsafe extern "C" fn(Handle, c_int) -> c_int;
type Describe = unsafe extern "C" fn(Handle, c_int) -> *const c_char;

/// A PAM transaction that only authenticates, and opens no session.
struct PamLogin {
    handle: Handle,
    authenticate: Step,
    check_account: Step,
    end: Step,
    describe: Describe,
    /// The handle points into these answers, and into the library.
    answers: Box<Answers>,
    _library: Library,
}

impl PamLogin {
    fn start(
        service: &str,
        origin: &str,
        user: &str,
        password: Option<&str>,
    ) -> anyhow::Result<Self> {
        let service = CString::new(service)?;
        let user = CString::new(user)?;
        let origin = CString::new(origin)?;
        let password =
            password.map(CString::new).transpose().ok().context("the password holds a NUL")?;
        let answers = Box::new(Answers { password, was_asked: Cell::new(false) });
        let conversation =
            Conversation { converse, answers: ptr::from_ref(&*answers).cast_mut().cast() };
        // SAFETY: the types are those of <security/pam_appl.h>. PAM copies the names, the items and the
        // conversation; the answers and the library outlive the handle.
        unsafe {
            let library = Library::new("libpam.so.0").context("cannot load PAM")?;
            let start = *library.get::<Start>(b"pam_start")?;
            let set_item = *library.get::<SetItem>(b"pam_set_item")?;
            let authenticate = *library.get(b"pam_authenticate")?;
            let check_account = *library.get(b"pam_acct_mgmt")?;
            let end = *library.get(b"pam_end")?;
            let describe = *library.get(b"pam_strerror")?;
            let mut handle = ptr::null_mut();
            let code = start(service.as_ptr(), user.as_ptr(), &conversation, &mut handle);
            ensure!(code == SUCCESS, "PAM cannot start the service {service:?} (error {code})");
            // pam_access and pam_time match on both, and take a login with no remote host for local.
            for (item, text) in [(ITEM_TTY, c"covey"), (ITEM_RHOST, &origin)] {
                let code = set_item(handle, item, text.as_ptr().cast());
                ensure!(code == SUCCESS, "PAM cannot be told where the job is from (error {code})");
            }
            if answers.password.is_none() {
                set_item(handle, ITEM_FAIL_DELAY, skip_delay as *const c_void);
            }
            Ok(Self {
                handle,
                authenticate,
                check_account,
                end,
                describe,
                answers,
                _library: library,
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

/// Takes the place of the pause after a failure, where the failure is expected.
extern "C" fn skip_delay(_code: c_int, _microseconds: c_uint, _answers: *mut c_void) {}

/// Gives the password to each hidden prompt, and fails at any other.
unsafe extern "C" fn converse(
    count: c_int,
    messages: *const *const Message,
    answer: *mut *mut Response,
    answers: *mut c_void,
) -> c_int {
    let Ok(count @ 1..) = usize::try_from(count) else { return CONV_ERR };
    // SAFETY: Linux-PAM passes `count` pointers to messages, and the answers that `start` gave it. It
    // frees the responses and their texts, which must therefore come from malloc.
    unsafe {
        let styles = std::slice::from_raw_parts(messages, count).iter().map(|&it| (*it).style);
        if !styles.clone().all(|style| [PROMPT_ECHO_OFF, ERROR_MSG, TEXT_INFO].contains(&style)) {
            return CONV_ERR;
        }
        let answers = &*answers.cast::<Answers>();
        if styles.clone().any(|style| style == PROMPT_ECHO_OFF) {
            answers.was_asked.set(true);
            if answers.password.is_none() {
                return CONV_ERR;
            }
        }
        let password = answers.password.as_deref().unwrap_or_default();
        let responses = libc::calloc(count, size_of::<Response>()).cast::<Response>();
        if responses.is_null() {
            return BUF_ERR;
        }
        for (at, _) in styles.enumerate().filter(|&(_, style)| style == PROMPT_ECHO_OFF) {
            (*responses.add(at)).text = libc::strdup(password.as_ptr());
        }
        *answer = responses;
    }
    SUCCESS
}

/// Checks a password. Call it only in a process of its own, since it changes the real user.
pub(crate) fn verify(
    service: &str,
    origin: &str,
    user: &str,
    password: &str,
) -> Result<(), Rejection> {
    // pam_rootok and its like let a real root past every check. With only root's effective id this
    // process is as su is, when an ordinary user has run it. Root in a user namespace may have no
    // other id to take, and the checks below hold without one.
    if unistd::geteuid().is_root() {
        _ = unistd::setresuid(NOBODY, unistd::ROOT, unistd::ROOT);
    }
    let start = |password| {
        PamLogin::start(service, origin, user, password)
            .map_err(|error| Rejection::Unavailable(format!("{error:#}")))
    };
    let refused = |what| {
        move |cause| Rejection::Refused(format!("PAM refuses the {what} of {user}: {cause}"))
    };
    let login = start(Some(password))?;
    login.authenticate().map_err(refused("password"))?;
    // A stack may ask for the password and then ignore a wrong one, so it must also fail with none.
    // A wrong password would be a stricter test, but a directory would count it for every host of
    // the job, and lock the account.
    if !login.answers.was_asked.get() || start(None)?.authenticate().is_ok() {
        return Err(Rejection::Unavailable(format!(
            "the PAM service {service} lets {user} in without one; fix /etc/pam.d/{service}, \
             or name another service in the policy"
        )));
    }
    login.check_account().map_err(refused("account"))
}
