//! What a host's journal says of its work, for the master to compare with its own record.

use covey_report::{Outcome, Status};
use covey_types::{HostId, JobId};
use serde::{Deserialize, Serialize};

pub const JOURNAL_PAGE_PURPOSE: &str = "covey journal 1";

/// One page of a journal, which the host signs with its key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalPage {
    /// The id of the request, so that no older page can stand in for this one.
    pub id: u64,
    pub host: HostId,
    /// The host may have forgotten any job up to this one.
    pub horizon: JobId,
    /// Oldest first. A full page may have another after it.
    pub entries: Vec<JournalEntry>,
}

impl JournalPage {
    /// How many jobs a journal keeps at least. Older ones fall behind its horizon.
    pub const REMEMBERED: usize = 1000;
    /// This many entries fit in a frame.
    pub const MAX_ENTRIES: usize = 1000;
}

/// What a host knows of one job. It is sent as an array, since field names would not fit in a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "EntryArray", into = "EntryArray")]
pub struct JournalEntry {
    pub job: JobId,
    /// False for a job that the host only refused.
    pub has_begun: bool,
    /// How the job ended, if the host knows.
    pub outcome: Option<OutcomeDigest>,
}

type EntryArray = (JobId, bool, Option<OutcomeDigest>);

impl From<EntryArray> for JournalEntry {
    fn from((job, has_begun, outcome): EntryArray) -> Self {
        Self { job, has_begun, outcome }
    }
}

impl From<JournalEntry> for EntryArray {
    fn from(entry: JournalEntry) -> Self {
        (entry.job, entry.has_begun, entry.outcome)
    }
}

/// Enough of an [`Outcome`] to tell whether two records of it agree. It is sent as an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "DigestArray", into = "DigestArray")]
pub struct OutcomeDigest {
    pub status: Status,
    pub exit_code: Option<i32>,
    /// A hash of the signal, of the output's sizes and of what landed where.
    details: u64,
}

type DigestArray = (Status, Option<i32>, u64);

impl From<DigestArray> for OutcomeDigest {
    fn from((status, exit_code, details): DigestArray) -> Self {
        Self { status, exit_code, details }
    }
}

impl From<OutcomeDigest> for DigestArray {
    fn from(digest: OutcomeDigest) -> Self {
        (digest.status, digest.exit_code, digest.details)
    }
}

impl OutcomeDigest {
    /// `outcome` must have been through [`Outcome::sanitized`], as the master's stored copy has.
    pub fn of(outcome: &Outcome) -> Self {
        let details = (outcome.signal, outcome.output_bytes(), &outcome.blake3, &outcome.path);
        let mut hash = [0; 8];
        hash.copy_from_slice(&blake3::hash(&covey_types::cbor::encode(&details)).as_bytes()[..8]);
        Self {
            status: outcome.status,
            exit_code: outcome.exit_code,
            details: u64::from_be_bytes(hash),
        }
    }
}

impl std::fmt::Display for OutcomeDigest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.exit_code {
            None | Some(0) => write!(f, "{}", self.status),
            Some(code) => write!(f, "{} with code {code}", self.status),
        }
    }
}

#[cfg(test)]
mod tests {
    use covey_types::cbor::encode;

    use super::*;
    use crate::MAX_UP_BYTES;

    #[test]
    fn the_largest_page_fits_a_frame() {
        let digest = OutcomeDigest {
            status: Status::Unreachable,
            exit_code: Some(i32::MIN),
            details: u64::MAX,
        };
        let entry = JournalEntry { job: JobId(1), has_begun: true, outcome: Some(digest) };
        assert!(encode(&vec![entry; JournalPage::MAX_ENTRIES]).len() < MAX_UP_BYTES - 1024);
    }
}
