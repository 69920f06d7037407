//! What a user may do, and where.

use std::collections::BTreeSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// In a right's OS users, it stands for all of them.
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
    /// Write files
    Push,
    /// Read files
    Pull,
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

impl Right {
    pub fn check(&self) -> Result<(), String> {
        use Ability::*;
        let has = |abilities: &[Ability]| self.can.iter().find(|it| abilities.contains(it));
        if let Some(name) = self.run_as.iter().find(|name| !is_user_name(name)) {
            return Err(format!("{name:?} is not a user name"));
        }
        match (has(&[Exec, Push, Pull, Dangerous, Approve]), has(&[Exec, Push, Pull, Dangerous])) {
            _ if self.can.is_empty() => Err("a right needs at least one action, in --can".into()),
            // It would look like a limit, and be none.
            _ if self.can.contains(&Admin) && (self.hosts.is_some() || !self.run_as.is_empty()) => {
                Err("admin is for the whole fleet, and takes no --hosts or --as".into())
            }
            _ if self.can.contains(&Admin) => Ok(()),
            (Some(it), _) if self.hosts.is_none() => {
                Err(format!("a right to {it} needs its hosts, in --hosts"))
            }
            (_, Some(it)) if self.run_as.is_empty() => {
                Err(format!("a right to {it} needs its OS users, in --as"))
            }
            _ => Ok(()),
        }
    }

    /// With no name, it is the agent's own user.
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
        self.hosts.iter().try_for_each(|hosts| write!(f, " on {hosts}"))?;
        if self.run_as.is_empty() { Ok(()) } else { write!(f, " as {}", self.run_as.join(",")) }
    }
}
