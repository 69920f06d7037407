//! The journal's stored records. An older agent reads them after a rollback, so their names stay.

use covey_report::Outcome;
use covey_types::JobId;
use serde::{Deserialize, Serialize};

use super::late_grants::LateGrants;

pub(super) const FORMAT: u32 = 1;

/// One record of the journal. A driver stores records in order, and need not look inside them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Record(pub(super) Entry);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Entry {
    Header {
        format: u32,
        horizon: JobId,
        epoch: u64,
        /// A header may come again, later in the journal, to add a late grant.
        #[serde(default)]
        late_grants: LateGrants,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        master_decrypts: bool,
    },
    /// A job, its new stage, and whether the host has begun it.
    Job(JobId, Stage, bool),
    /// The master has stopped this host as the job's source or sink.
    #[serde(rename = "EndClosed")]
    EndpointClosed(JobId),
}

/// How far a job has come on this host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// A push or an upgrade is under way. It becomes `Repeatable` if the agent restarts.
    Receiving,
    Running(Box<Running>),
    /// No harm can come of starting the job again: the agent died before a command began or during a
    /// push, or the host's part is only to be a transfer's endpoint or to be pulled from.
    Repeatable,
    /// The job has a result, which the master has not yet recorded.
    Ended(Box<Outcome>),
    /// The master has the result, though one that is restored may ask again. A host that was pulled
    /// from has no outcome, since the sink reports it.
    Recorded(Option<Box<Outcome>>),
}

/// A command that has been, or is about to be, handed to a supervisor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Running {
    #[serde(rename = "turn")]
    pub(crate) run: RunId,
    /// The host's boot id at the time.
    pub(crate) boot: String,
    pub(crate) progress_every_ms: u64,
}

/// Names one of the commands that one supervisor runs in turn. The agent and the supervisor both count
/// them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub supervisor: u64,
    pub number: u64,
}

impl RunId {
    pub fn first(supervisor: u64) -> Self {
        Self { supervisor, number: 0 }
    }

    pub fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }
}

/// What a driver has read from the disk.
#[derive(Clone, Debug)]
pub struct StoredJournal {
    /// Every record up to the first damaged one.
    pub records: Vec<Record>,
    /// False if the journal is missing or cut short. Every earlier job is then refused.
    pub is_whole: bool,
}

impl StoredJournal {
    /// The journal of a new identity, which cannot have run anything.
    pub fn fresh() -> Self {
        let late_grants = LateGrants::default();
        let header = Entry::Header {
            format: FORMAT,
            horizon: JobId(0),
            epoch: 0,
            late_grants,
            master_decrypts: false,
        };
        Self { records: vec![Record(header)], is_whole: true }
    }

    /// Applies a write, for a driver that keeps its journal in memory.
    pub fn apply(&mut self, change: JournalChange) {
        match change {
            JournalChange::Append { record, .. } => self.records.push(record),
            JournalChange::Rewrite(records) => *self = Self { records, is_whole: true },
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("has format {0}, from a newer covey")]
pub struct NewerFormat(pub u32);

#[derive(Clone, Debug)]
pub struct JournalWrite {
    pub id: WriteId,
    pub change: JournalChange,
    /// If false, the driver need answer only if the write fails. Answering anyway does no harm.
    pub needs_answer: bool,
}

#[derive(Clone, Debug)]
pub enum JournalChange {
    /// With `sync`, this record and all before it must survive the host's crash once the write is
    /// answered. Without it, the record need survive only the agent's.
    Append { record: Record, sync: bool },
    /// Replace the whole journal, atomically and durably. If that fails, the old one stays in use.
    Rewrite(Vec<Record>),
}

/// Ties the answer to a write to whatever waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteId {
    pub(super) serial: u64,
    /// The job that waits for the write, if any does.
    pub(crate) waiter: Option<JobId>,
}

#[derive(Clone, Debug)]
pub struct JournalWritten {
    pub id: WriteId,
    /// The error is in words for the user whose job could not start.
    pub result: Result<(), String>,
    /// False if the journal may end in part of a record, after which only a rewrite can follow.
    pub can_append: bool,
}

impl JournalWritten {
    pub fn ok(id: WriteId) -> Self {
        Self { id, result: Ok(()), can_append: true }
    }
}
