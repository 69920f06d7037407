//! The OS user that a task runs as.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use nix::unistd::{self, Gid, Uid, User};

pub(super) const PLAIN_SHELL: &str = "/bin/sh";

#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) home: PathBuf,
    /// The login shell, or a plain one for a service's account that has none.
    pub(super) shell: PathBuf,
    pub(super) uid: Uid,
    pub(super) gid: Gid,
    /// `None` where this process is not root, so that the task keeps this process's groups.
    groups: Option<Vec<Gid>>,
}

impl Account {
    /// Looks a user up. `None` stands for the agent's own user.
    pub(crate) fn find(name: Option<&str>) -> anyhow::Result<Self> {
        let own = unistd::geteuid();
        let user = match name {
            Some(name) => User::from_name(name)
                .with_context(|| format!("cannot look up the user {name}"))?
                .with_context(|| format!("there is no user named {name}"))?,
            None => match User::from_uid(own) {
                Ok(Some(user)) => user,
                _ => return Ok(Self::nameless(own)),
            },
        };
        let User { name, uid, gid, dir: home, shell, .. } = user;
        ensure!(
            uid == own || own.is_root(),
            "cannot run as {name}: the agent is not root, so it runs only as itself"
        );
        let groups = || anyhow::Ok(unistd::getgrouplist(&CString::new(name.clone())?, gid)?);
        let groups = own.is_root().then(groups).transpose();
        let groups = groups.with_context(|| format!("cannot look up the groups of {name}"))?;
        let refuses = ["nologin", "false", "true", "sync"].iter().any(|it| shell.ends_with(it));
        let shell = if refuses || !shell.is_file() { PLAIN_SHELL.into() } else { shell };
        Ok(Self { name, home, shell, uid, gid, groups })
    }

    /// Containers often run under an id that no user has.
    fn nameless(uid: Uid) -> Self {
        let name = uid.to_string();
        let gid = unistd::getegid();
        Self { name, home: "/".into(), shell: PLAIN_SHELL.into(), uid, gid, groups: None }
    }

    /// An id that is the same under every name that the user has.
    pub(crate) fn id(&self) -> String {
        self.uid.to_string()
    }

    /// Root becomes any user without a password.
    pub(crate) fn needs_password(&self) -> bool {
        false
    }

    pub(crate) fn log_on(self, _password: Option<&str>) -> anyhow::Result<Self> {
        Ok(self)
    }

    /// Makes this user the owner of a file or pipe.
    pub(crate) fn give(&self, file: impl AsFd) -> io::Result<()> {
        if self.is_another() {
            std::os::unix::fs::fchown(file, Some(self.uid.into()), Some(self.gid.into()))
        } else {
            Ok(())
        }
    }

    /// Makes this process the user, for good.
    pub(super) fn assume(&self) -> nix::Result<()> {
        let Some(groups) = &self.groups else { return Ok(()) };
        let Self { uid, gid, .. } = *self;
        let grouped = unistd::setgroups(groups).and_then(|()| unistd::setresgid(gid, gid, gid));
        // Root in a user namespace may not set its groups, and has no need to.
        if self.is_another() {
            grouped?;
        }
        unistd::setresuid(uid, uid, uid)
    }

    /// Does `work` with this user's rights to files. The caller must have no other thread.
    #[cfg(target_os = "linux")]
    pub(super) fn with_file_rights<T>(&self, work: impl FnOnce() -> T) -> nix::Result<T> {
        let Some(groups) = self.groups.as_ref().filter(|_| self.is_another()) else {
            return Ok(work());
        };
        let own_groups = unistd::getgroups()?;
        unistd::setgroups(groups)?;
        let (own_gid, own_uid) = (unistd::setfsgid(self.gid), unistd::setfsuid(self.uid));
        // These calls report no failure, but return the id that was in force.
        let has_changed =
            unistd::setfsgid(self.gid) == self.gid && unistd::setfsuid(self.uid) == self.uid;
        let result = has_changed.then(work).ok_or(nix::errno::Errno::EPERM);
        unistd::setfsuid(own_uid);
        unistd::setfsgid(own_gid);
        unistd::setgroups(&own_groups).and(result)
    }

    /// Whether the task will be in this group.
    #[cfg(target_os = "linux")]
    pub(super) fn is_in(&self, group: Gid) -> bool {
        match &self.groups {
            Some(groups) => groups.contains(&group),
            None => self.gid == group || unistd::getgroups().is_ok_and(|it| it.contains(&group)),
        }
    }

    pub(crate) fn is_another(&self) -> bool {
        self.uid != unistd::geteuid()
    }
}
