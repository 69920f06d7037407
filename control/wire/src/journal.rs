//! What a host's journal says of its work, for the master to compare with its own record.

use covey_report::{Outcome, Status};
use covey_types::{HostId, JobId};
use serde::{Deserialize, Serialize};

pub const JOURNAL_PAGE_PURPOSE: &str = "covey journal 1";

/// One page of a journal, which the host signs with its key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalPage {
    /// That of the request, so that no older page can stand in for this one.
    pub id: u64,
    pub host: HostId,
    /// The host may have forgotten any job up to this one.
    pub horizon: JobId,
    /// Oldest first. A full page may have another after it.
    pub entries: Vec<JournalEntry>,
}

/// A job; whether the host began it; and how it ended, if the host knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalEntry(pub JobId, pub bool, pub Option<OutcomeDigest>);

/// A status, an exit code, and a hash of the signal, of the output's sizes and of what landed where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutcomeDigest(pub Status, pub Option<i32>, u64);

impl JournalPage {
    /// How many jobs a journal keeps at least. Older ones fall behind its horizon.
    pub const REMEMBERED: usize = 1000;
    /// They fit a frame.
    pub const MAX_ENTRIES: usize = 1000;
}

impl OutcomeDigest {
    /// Of an outcome that has been made plain, as the master stores it.
    pub fn of(outcome: &Outcome) -> Self {
        let rest = (outcome.signal, outcome.output_bytes(), &outcome.blake3, &outcome.path);
        let mut hash = [0; 8];
        hash.copy_from_slice(&blake3::hash(&covey_types::cbor::encode(&rest)).as_bytes()[..8]);
        Self(outcome.status, outcome.exit_code, u64::from_be_bytes(hash))
    }
}

impl std::fmt::Display for OutcomeDigest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0)?;
        self.1.filter(|&code| code != 0).map_or(Ok(()), |code| write!(f, " with code {code}"))
    }
}

#[cfg(test)]
mod tests {
    use covey_types::cbor::encode;

    use super::*;
    use crate::MAX_UP_BYTES;

    #[test]
    fn the_largest_page_fits_a_frame() {
        let entry = JournalEntry(
            JobId(1),
            true,
            Some(OutcomeDigest(Status::Unreachable, Some(i32::MIN), u64::MAX)),
        );
        assert!(encode(&vec![entry; JournalPage::MAX_ENTRIES]).len() < MAX_UP_BYTES - 1024);
    }
}
