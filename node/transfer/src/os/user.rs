//! Users and groups.

use std::ffi::CString;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use nix::unistd::{self, Group, User};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// Makes this thread, and the threads that it goes on to start, act as `name`. Gives that user's
/// home. With no name, it stays the agent's own user.
///
/// Only the effective ids change. The real ones stay the agent's, so the user cannot signal it.
pub(crate) fn become_user(name: Option<&str>) -> anyhow::Result<Option<PathBuf>> {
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
        let groups = unistd::getgrouplist(&CString::new(name)?, user.gid)?;
        let groups: Vec<_> = groups.iter().map(|gid| Gid::from_raw(gid.as_raw())).collect();
        set_thread_groups(&groups)
            .and_then(|()| set_thread_res_gid(None, Gid::from_raw(user.gid.as_raw()), None))
            .and_then(|()| set_thread_res_uid(None, Uid::from_raw(user.uid.as_raw()), None))
            .with_context(|| format!("cannot run as {name}"))?;
    }
    Ok(Some(user.dir))
}

pub(crate) fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Each part is `None` where it is to be left as it comes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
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
