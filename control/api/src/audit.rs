//! The audit log's records, the check of their chain, and reconciliations.

use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditRecord {
    /// Records are numbered from 1, with no gaps.
    pub number: u64,
    pub time: String,
    pub actor: String,
    pub action: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
    pub detail: String,
    /// The hash of the record before, on the first of a log whose start has been forgotten.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<String>,
    /// The hash of the other fields, and of the previous record's hash.
    pub hash: String,
}

/// How far a log has come. It starts empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditHead {
    pub records: u64,
    pub hash: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "ReconcileRequest")]
pub struct JournalCheckRequest {
    /// The set of hosts to check. The default is all.
    pub hosts: Option<String>,
    /// Only mismatches of jobs that are no older than this.
    pub since_seconds: Option<u64>,
}

/// How one host's journal compares with the master's record.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Reconciled")]
pub struct JournalCheck {
    pub host: String,
    /// How many jobs the host's journal has.
    pub jobs: usize,
    /// The journal has forgotten jobs from before this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    pub mismatches: Vec<Mismatch>,
    /// Why the journal could not be checked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Mismatch {
    pub job: JobId,
    pub problem: String,
}

impl AuditHead {
    /// Numbers a new record, and chains it on.
    pub fn append(&mut self, mut record: AuditRecord) -> AuditRecord {
        record.number = self.records + 1;
        let AuditRecord { number, time, actor, action, job, detail, .. } = &record;
        let number = number.to_string();
        let job = job.map_or(String::new(), String::from);
        let mut hasher = blake3::Hasher::new();
        for field in [&self.hash, &number, time, actor, action, &job, detail] {
            hasher.update(&(field.len() as u64).to_be_bytes()).update(field.as_bytes());
        }
        record.hash = hasher.finalize().to_string();
        *self = Self { records: record.number, hash: record.hash.clone() };
        record
    }

    /// Checks that `record` is the next of the log, and moves past it.
    pub fn verify_next(&mut self, record: &AuditRecord) -> Result<(), ChainFault> {
        if self.records == 0
            && let Some(hash) = record.previous.clone()
        {
            *self = Self { records: record.number.saturating_sub(1), hash };
        }
        let expected = self.records + 1;
        if record.number > expected {
            return Err(ChainFault::Missing(expected));
        }
        if record.number < expected {
            return Err(ChainFault::OutOfPlace(record.number));
        }
        if self.append(record.clone()) != *record {
            return Err(ChainFault::Edited(expected));
        }
        Ok(())
    }
}

/// What is wrong with an audit log, at the record with this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChainFault {
    #[error("record {0} is missing")]
    Missing(u64),
    #[error("record {0} is out of its place")]
    OutOfPlace(u64),
    #[error("record {0} has been edited")]
    Edited(u64),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_records_hash_is_pinned_and_covers_every_field() {
        let text = |text: &str| text.to_owned();
        let record = AuditRecord {
            time: text("t"),
            actor: text("a"),
            action: text("b"),
            detail: text("c"),
            ..AuditRecord::default()
        };
        let record = AuditHead::default().append(record);
        assert_eq!(record.hash, "7df7c3a1f09a6ca1c745b1b9c3c21b37fd9c7ed5e093ceb4dc19c561e156cdd5");
        for edited in [
            AuditRecord { time: text("u"), ..record.clone() },
            AuditRecord { actor: text("ab"), action: text(""), ..record.clone() },
            AuditRecord { job: Some(JobId(0)), ..record.clone() },
            AuditRecord { detail: text(""), ..record.clone() },
        ] {
            assert_eq!(AuditHead::default().verify_next(&edited), Err(ChainFault::Edited(1)));
        }
    }
}
