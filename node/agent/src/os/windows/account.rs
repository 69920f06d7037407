//! The OS user that a task runs as.

use std::path::PathBuf;

use covey_windows::{Logon, User};

pub(crate) struct Account {
    pub(crate) name: String,
    /// Empty until the user has logged on.
    pub(crate) home: PathBuf,
    pub(super) user: User,
    pub(super) logon: Option<Logon>,
}

impl Account {
    /// Looks a user up. `None` stands for the agent's own user.
    pub(crate) fn find(name: Option<&str>) -> anyhow::Result<Self> {
        let user = name.map_or_else(|| Ok(User::own()?.clone()), User::find)?;
        Ok(Self { name: user.name.clone(), home: PathBuf::new(), user, logon: None })
    }

    /// An id that is the same under every name that the user has.
    pub(crate) fn id(&self) -> String {
        self.user.sid.clone()
    }

    pub(crate) fn needs_password(&self) -> bool {
        !self.user.is_own()
    }

    pub(crate) fn log_on(self, password: Option<&str>) -> anyhow::Result<Self> {
        let name = Some(&*self.name).filter(|_| self.needs_password());
        let logon = Logon::new(name, password)?.with_profile();
        Ok(Self {
            home: logon.home().unwrap_or_else(super::facts::system_root),
            logon: Some(logon),
            ..self
        })
    }
}
