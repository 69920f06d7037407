//! Users and groups.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use nix::unistd::{self, Group, User};

use crate::os::Owner;

/// Makes this thread act as `name`, and gives that user's home. With no name, it stays the agent's
/// own user. Root needs no password.
pub(crate) fn become_user(
    name: Option<&str>,
    _password: Option<&str>,
) -> anyhow::Result<Option<PathBuf>> {
    let own = unistd::geteuid();
    let Some(name) = name else {
        let home = User::from_uid(own).ok().flatten().map(|user| user.dir);
        return Ok(home.or_else(std::env::home_dir));
    };
    let user = User::from_name(name).with_context(|| format!("cannot look up the user {name}"))?;
    let user = user.with_context(|| format!("there is no user named {name}"))?;
    if user.uid != own {
        ensure!(
            own.is_root(),
            "cannot run as {name}: the agent is not root, so it runs only as itself"
        );
        super::kernel::switch_thread(&user).with_context(|| format!("cannot run as {name}"))?;
    }
    Ok(Some(user.dir))
}

/// Lets this thread remove what `name` has left behind.
pub(crate) fn stand_in_for(name: Option<&str>) -> anyhow::Result<()> {
    become_user(name, None).map(drop)
}

/// Returns a function that a new thread calls to act as this thread's user. On Unix a thread
/// inherits that, so the function does nothing.
pub(crate) fn pass_on_user() -> impl Fn() + Send + Sync + 'static {
    || {}
}

pub(crate) fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub(crate) fn own_gid() -> u32 {
    rustix::process::getegid().as_raw()
}

impl Owner {
    /// Reads `USER:GROUP` as `chown` does: each a name or a number, and `USER:` for that user's group.
    pub(crate) fn find(text: &str) -> anyhow::Result<Self> {
        let (user, group) =
            text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        let number = |name: &str| name.parse().ok().filter(|&id| id != u32::MAX);
        let account = User::from_name(user).ok().flatten();
        let uid = account.as_ref().map(|account| account.uid.as_raw()).or_else(|| number(user));
        ensure!(uid.is_some() || user.is_empty(), "there is no user named {user}");
        let gid = match group {
            None => None,
            Some("") => account.map(|account| account.gid.as_raw()),
            Some(name) => {
                let gid = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
                Some(
                    gid.or_else(|| number(name))
                        .with_context(|| format!("there is no group named {name}"))?,
                )
            }
        };
        Ok(Self { uid, gid })
    }
}
