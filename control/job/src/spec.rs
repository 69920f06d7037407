//! A job as its hosts see it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Exec, HostId, Pull, Push, Sealed, UnixMs, Upgrade};

/// An Ed25519 public key.
pub type Key = serde_bytes::ByteArray<32>;

/// A job's id: the time of submission, then random bits. Ids sort by age, and a master that is
/// restored from a backup does not repeat one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobId(pub u64);

impl JobId {
    const RANDOM_BITS: u32 = 20;

    pub fn created_ms(self) -> UnixMs {
        self.0 >> Self::RANDOM_BITS
    }

    /// An id above `last`, even if the clock has gone back.
    pub fn next(last: Option<JobId>, now: UnixMs, random: u64) -> Self {
        let id = (now << Self::RANDOM_BITS) | (random % (1 << Self::RANDOM_BITS));
        Self(id.max(last.map_or(0, |last| last.0 + 1)))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16);
        id.map(Self).ok_or_else(|| format!("{text:?} is not a job id, which has 16 hex digits"))
    }
}

impl TryFrom<String> for JobId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<JobId> for String {
    fn from(id: JobId) -> Self {
        id.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: JobId,
    pub created_ms: UnixMs,
    /// The submitter's time zone, for dates in paths.
    pub utc_offset_seconds: i32,
    pub run_as: Option<String>,
    pub limit_ms: Option<u64>,
    pub lost_after_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<Sealed>,
    pub task: Task,
    /// The flow of which it is a step or, if that resumes another, the first of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<JobId>,
}

impl JobSpec {
    /// The job that paths and `COVEY_JOB` name, which is the same for all of a flow's steps.
    pub fn whole(&self) -> JobId {
        self.flow.unwrap_or(self.id)
    }

    /// Of an encoded one, even from a version whose other fields this one cannot read.
    pub fn id_of(spec: &[u8]) -> Option<JobId> {
        #[derive(Deserialize)]
        struct Start {
            id: JobId,
        }
        crate::wire::decode::<Start>(spec).map(|it| it.id)
    }

    /// The bytes that hosts receive, and that a grant names by their hash.
    pub fn encode(&self) -> Vec<u8> {
        crate::wire::encode(self).into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Task {
    Ping,
    Exec(Exec),
    Push(Push),
    Pull(Pull),
    Upgrade(Upgrade),
    /// From a newer version. It fails on this host alone.
    #[serde(other)]
    Unknown,
}

impl Task {
    /// It brings, or starts, a new program for the agent.
    pub fn is_for_upgrade(&self) -> bool {
        matches!(self, Self::Upgrade(_) | Self::Push(Push { for_upgrade: true, .. }))
    }

    /// The host that is a transfer's source or sink.
    pub fn end_host(&self) -> Option<HostId> {
        match self {
            Self::Push(Push { from: end, .. }) | Self::Pull(Pull { to: end, .. }) => end.host,
            _ => None,
        }
    }
}

/// Checks that a name can only name an entry of the folder that it is put in.
pub(crate) fn check_file_name(name: &str) -> Result<(), String> {
    let bad = matches!(name, "" | "." | "..") || name.contains(['/', '\0']) || name.len() > 1024;
    if bad { Err(format!("{name:?} is not a file name")) } else { Ok(()) }
}
