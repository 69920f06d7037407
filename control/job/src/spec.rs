//! A job as its hosts see it.

use std::fmt;
use std::str::FromStr;

use ciborium::Value;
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
        let Some(kind) = self.task.stricter_kind() else { return crate::wire::encode(self).into() };
        let mut spec = Value::serialized(self).expect("a spec has only plain values");
        if let Some(own) = field(&mut spec, "task").and_then(|task| field(task, "kind")) {
            *own = kind.into();
        }
        crate::wire::encode(&spec).into()
    }
}

fn field<'a>(map: &'a mut Value, name: &str) -> Option<&'a mut Value> {
    map.as_map_mut()?
        .iter_mut()
        .find(|(key, _)| key.as_text() == Some(name))
        .map(|(_, value)| value)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Task {
    Ping,
    Exec(Exec),
    #[serde(alias = "push_2")]
    Push(Push),
    #[serde(alias = "pull_2")]
    Pull(Pull),
    Upgrade(Upgrade),
    /// From a newer version. It fails on this host alone.
    #[serde(other)]
    Unknown,
}

impl Task {
    /// The kind under which to send a transfer that covey 0.1 would get wrong, by deleting or sending what is
    /// excluded, or by writing in a dry run. That version ignores new fields, but fails a kind that it does not know.
    fn stricter_kind(&self) -> Option<&'static str> {
        match self {
            Self::Push(push) => {
                let hosts_filter = push.placing.delete || push.from.host.is_some();
                (push.placing.rehearse || (hosts_filter && !push.filter.has_only_plain_names()))
                    .then_some("push_2")
            }
            Self::Pull(pull) => (!pull.filter.has_only_plain_names()).then_some("pull_2"),
            _ => None,
        }
    }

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

#[cfg(test)]
mod tests {
    use covey_chunking::FilterRules;

    use super::*;
    use crate::End;

    #[test]
    fn only_a_transfer_that_the_first_release_would_get_wrong_has_another_kind() {
        for (pattern, kind) in
            [("*.log", "pull"), ("cache/", "pull"), ("/cache", "pull_2"), ("a**", "pull_2")]
        {
            let task = Task::Pull(Pull {
                source: "a".into(),
                filter: FilterRules { exclude: vec![pattern.into()], ..FilterRules::default() },
                to: End { key: Key::new([1; 32]), host: None, user: None },
                dest: "b".into(),
                bytes_per_second: None,
            });
            let spec = JobSpec {
                id: JobId(1),
                created_ms: 0,
                utc_offset_seconds: 0,
                run_as: None,
                limit_ms: None,
                lost_after_ms: 0,
                sealed: None,
                task,
                flow: None,
            };
            let mut sent: Value = crate::wire::decode(&spec.encode()).unwrap();
            assert_eq!(
                field(field(&mut sent, "task").unwrap(), "kind").unwrap().as_text(),
                Some(kind)
            );
            assert_eq!(crate::wire::decode(&spec.encode()), Some(spec));
        }
    }
}
