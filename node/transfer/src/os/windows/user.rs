//! Users.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use covey_windows::{Logon, User};

use crate::os::Owner;

thread_local! {
    /// `None` while the thread is the agent's own user.
    static ACTING_AS: RefCell<Option<Arc<Logon>>> = const { RefCell::new(None) };
    static STANDING_IN_FOR: RefCell<Option<User>> = const { RefCell::new(None) };
}

/// Makes this thread act as `name`, and gives that user's home. With no name, it stays the agent's
/// own user.
pub(crate) fn become_user(
    name: Option<&str>,
    password: Option<&str>,
) -> anyhow::Result<Option<PathBuf>> {
    let logon = Logon::new(name, password)?;
    let home = logon.home();
    if !logon.user.is_own() {
        logon.impersonate().with_context(|| format!("cannot run as {}", logon.user.name))?;
        ACTING_AS.set(Some(logon.into()));
    }
    Ok(home)
}

/// Lets this thread remove what `name` has left behind. No password is kept, so it stays the agent's
/// own user, and only takes that one's files for its own.
pub(crate) fn stand_in_for(name: Option<&str>) -> anyhow::Result<()> {
    STANDING_IN_FOR.set(name.map(User::find).transpose()?);
    Ok(())
}

/// Returns a function that a new thread calls to act as this thread's user. If that fails, the new
/// thread must do nothing at all.
pub(crate) fn pass_on_user() -> impl Fn() + Send + Sync + 'static {
    let logon = ACTING_AS.with_borrow(Clone::clone);
    move || {
        if let Some(logon) = &logon {
            logon.impersonate().expect("another thread has this token");
        }
        ACTING_AS.set(logon.clone());
    }
}

pub(super) fn acting_user() -> std::io::Result<User> {
    let other = ACTING_AS.with_borrow(|it| it.as_ref().map(|logon| logon.user.clone()));
    let other = other.or_else(|| STANDING_IN_FOR.with_borrow(Clone::clone));
    other.map_or_else(|| User::own().cloned(), Ok)
}

/// Every file counts as root's. Windows' own rules decide what may be done to it.
pub(crate) fn own_uid() -> u32 {
    0
}

impl Owner {
    pub(crate) fn find(_: &str) -> anyhow::Result<Self> {
        anyhow::bail!("--owner does not apply on Windows; give -l, and the files are that user's")
    }
}
