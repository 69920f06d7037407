//! The ids of hosts and jobs, and public keys.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// A host's number in its fleet. It is never reused.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct HostId(pub u32);

impl fmt::Display for HostId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An Ed25519 public key.
pub type Key = serde_bytes::ByteArray<32>;

/// A job's id: the time of submission, then random bits. Ids sort by age, and a master that is
/// restored from a backup does not repeat one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobId(pub u64);

crate::schema_of!(JobId, {"type": "string", "pattern": "^[0-9a-fA-F]{16}$"});

impl JobId {
    const RANDOM_BITS: u32 = 20;

    pub fn created(self) -> Timestamp {
        Timestamp::from_ms(self.0 >> Self::RANDOM_BITS)
    }

    /// The least id of a job that is submitted at this time.
    pub fn first_at(time: Timestamp) -> Self {
        Self(time.as_ms().saturating_mul(1 << Self::RANDOM_BITS))
    }

    /// An id above `last`, even if the clock has gone back.
    pub fn next(last: Option<JobId>, now: Timestamp, random: u64) -> Self {
        let id = (now.as_ms() << Self::RANDOM_BITS) | (random % (1 << Self::RANDOM_BITS));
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

/// A job as a user names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobReference {
    /// The first hex digits of its id, or all of them.
    Prefix { value: u64, digits: u32 },
    /// The newest of the user's own.
    Last,
}

impl JobReference {
    /// The ids that start with the prefix. `None` for [`Self::Last`].
    pub fn ids(self) -> Option<RangeInclusive<JobId>> {
        let Self::Prefix { value, digits } = self else { return None };
        let open_bits = u64::BITS - 4 * digits;
        let first = value << open_bits;
        Some(JobId(first)..=JobId(first | ((1 << open_bits) - 1)))
    }

    /// The id, if all of it is given.
    pub fn whole(self) -> Option<JobId> {
        self.ids().filter(|ids| ids.start() == ids.end()).map(|ids| *ids.start())
    }
}

impl FromStr for JobReference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_hex = text.len() <= 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        match u64::from_str_radix(text, 16) {
            Ok(value) if is_hex => Ok(Self::Prefix { value, digits: text.len() as u32 }),
            _ if text == "last" => Ok(Self::Last),
            _ => Err(format!(
                "{text:?} is not a job id; give its 16 hex digits, the first of them, or `last`"
            )),
        }
    }
}

impl fmt::Display for JobReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Prefix { value, digits } => {
                write!(f, "{value:0width$x}", width = digits as usize)
            }
            Self::Last => f.write_str("last"),
        }
    }
}
