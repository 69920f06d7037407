//! What a user may do, and where.

use std::collections::BTreeSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Among a right's OS users, this name stands for all of them.
pub const ANY_USER: &str = "*";

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Ability {
    /// Run commands and scripts
    Exec,
    /// Open a terminal
    Shell,
    /// Write files
    Push,
    /// Read files
    Pull,
    /// Put artifacts, and tag, share and remove one's own
    Publish,
    /// Deploy workloads, and change one's own
    Deploy,
    /// Use --allow-dangerous
    Dangerous,
    /// Approve other people's jobs
    Approve,
    /// Read the audit log, for the whole fleet
    Audit,
    /// Everything, on every host
    Admin,
}

/// A user has any number of these, and one of them must allow all that a job does on a host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Right {
    /// A set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hosts: Option<String>,
    #[serde(default, rename = "as", skip_serializing_if = "Vec::is_empty")]
    pub run_as: Vec<String>,
    pub can: BTreeSet<Ability>,
}

/// Why a right cannot be granted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RightError {
    #[error("{0:?} is not a user name")]
    BadUserName(String),
    #[error("a right needs at least one action, in --can")]
    NoAbility,
    #[error("admin is for the whole fleet, and takes no --hosts or --as")]
    LimitedAdmin,
    #[error("a right to {0} needs its hosts, in --hosts")]
    NoHosts(Ability),
    #[error("a right to {0} needs its OS users, in --as")]
    NoUsers(Ability),
}

impl Ability {
    fn needs_users(self) -> bool {
        matches!(
            self,
            Self::Exec | Self::Shell | Self::Push | Self::Pull | Self::Deploy | Self::Dangerous
        )
    }

    fn needs_hosts(self) -> bool {
        self.needs_users() || self == Self::Approve
    }
}

impl Right {
    pub fn check(&self) -> Result<(), RightError> {
        if let Some(name) = self.run_as.iter().find(|name| !is_user_name(name)) {
            return Err(RightError::BadUserName(name.clone()));
        }
        if self.can.is_empty() {
            return Err(RightError::NoAbility);
        }
        if self.can.contains(&Ability::Admin) {
            // Hosts or users would look like a limit on an admin, and be none.
            let looks_limited = self.hosts.is_some() || !self.run_as.is_empty();
            return if looks_limited { Err(RightError::LimitedAdmin) } else { Ok(()) };
        }
        if self.hosts.is_none()
            && let Some(&ability) = self.can.iter().find(|ability| ability.needs_hosts())
        {
            return Err(RightError::NoHosts(ability));
        }
        if self.run_as.is_empty()
            && let Some(&ability) = self.can.iter().find(|ability| ability.needs_users())
        {
            return Err(RightError::NoUsers(ability));
        }
        Ok(())
    }

    /// Whether the right covers an OS user. `None` stands for the agent's own user.
    pub fn allows_user(&self, name: Option<&str>) -> bool {
        self.run_as.iter().any(|allowed| allowed == ANY_USER || Some(allowed.as_str()) == name)
    }
}

pub fn is_user_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && !name.contains(char::is_control)
}

impl fmt::Display for Ability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Like `exec,push on web* as deploy`.
impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.can.iter().map(ToString::to_string)).join(","))?;
        if let Some(hosts) = &self.hosts {
            write!(f, " on {hosts}")?;
        }
        if self.run_as.is_empty() { Ok(()) } else { write!(f, " as {}", self.run_as.join(",")) }
    }
}
