//! Whether a host's journal and the master's record tell the same story of a job.

use covey_report::Status;
use covey_wire::{JournalEntry, OutcomeDigest};

/// What the master has of one host's part in a job that has ended.
#[derive(Clone, Copy, Debug)]
pub enum RecordedResult {
    /// The host was to be a transfer's source or sink, which has no result.
    Endpoint,
    /// A pull's sink gives the result, and the host never hears it.
    Pulled(Status),
    Result(OutcomeDigest),
}

/// Says how a host's journal and the master's record differ on a job that the host should still remember.
pub fn mismatch(journal: Option<JournalEntry>, master: Option<RecordedResult>) -> Option<String> {
    let only_master = |what: String| {
        Some(format!("the master has it as {what}, and the host has no record of it"))
    };
    match (journal, master) {
        (Some(JournalEntry { has_begun: true, outcome, .. }), None) => {
            let outcome = outcome.map_or(String::new(), |digest| format!(" ({digest})"));
            Some(format!("the host has run it{outcome}, and the master has no record of that"))
        }
        (None, Some(RecordedResult::Pulled(Status::Ok))) => only_master("ok".into()),
        (Some(JournalEntry { has_begun: false, .. }), Some(RecordedResult::Pulled(Status::Ok))) => {
            Some("the master has it as ok, and the host never began it".into())
        }
        // The master makes up no exit code.
        (None, Some(RecordedResult::Result(digest))) if digest.exit_code.is_some() => {
            only_master(digest.to_string())
        }
        (
            Some(JournalEntry { has_begun, outcome: Some(own), .. }),
            Some(RecordedResult::Result(recorded)),
        ) => {
            match (own.status, recorded) {
                _ if own == recorded => None,
                // One side admits that it does not know.
                (Status::Lost, _) | (_, OutcomeDigest { status: Status::Lost, .. }) => None,
                // The master puts the cause of a cancel in its place.
                (Status::Cancelled, OutcomeDigest { exit_code: None, .. }) => None,
                (_, OutcomeDigest { exit_code: None, .. }) if !has_begun => None,
                _ if (own.status, own.exit_code) == (recorded.status, recorded.exit_code) => {
                    Some(format!("both have it as {own}, but with other output or files"))
                }
                _ => Some(format!("the host has it as {own}, and the master as {recorded}")),
            }
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use covey_report::Outcome;
    use covey_types::JobId;

    use super::*;

    #[test]
    fn only_what_no_fault_explains_is_a_mismatch() {
        let not_ok = |status| Outcome::not_ok(status, "why");
        let (ok, failed) =
            (Outcome::ok(), Outcome { exit_code: Some(3), ..not_ok(Status::Failed) });
        let ran = |it: &Outcome| {
            Some(JournalEntry {
                job: JobId(1),
                has_begun: true,
                outcome: Some(OutcomeDigest::of(it)),
            })
        };
        let refused = Some(JournalEntry {
            job: JobId(1),
            has_begun: false,
            outcome: Some(OutcomeDigest::of(&not_ok(Status::Denied))),
        });
        let has = |it: &Outcome| Some(RecordedResult::Result(OutcomeDigest::of(it)));
        for (journal, master, expected) in [
            (ran(&ok), has(&ok), ""),
            (ran(&ok), has(&not_ok(Status::Lost)), ""),
            (ran(&not_ok(Status::Lost)), has(&ok), ""),
            (ran(&not_ok(Status::Cancelled)), has(&not_ok(Status::Failed)), ""),
            (refused, None, ""),
            (refused, has(&not_ok(Status::Unreachable)), ""),
            (None, has(&not_ok(Status::Unreachable)), ""),
            (None, Some(RecordedResult::Endpoint), ""),
            (ran(&failed), None, "the host has run it (failed with code 3), and the master has no"),
            (None, has(&failed), "the master has it as failed with code 3, and the host has no"),
            (None, Some(RecordedResult::Pulled(Status::Ok)), "the master has it as ok"),
            (ran(&failed), has(&ok), "the host has it as failed with code 3, and the master as ok"),
            (
                refused,
                Some(RecordedResult::Pulled(Status::Ok)),
                "the master has it as ok, and the host never",
            ),
            (refused, has(&ok), "the host has it as denied, and the master as ok"),
            (
                ran(&ok),
                has(&not_ok(Status::Unreachable)),
                "the host has it as ok, and the master as unr",
            ),
            (
                ran(&ok.clone().with_output_bytes([1, 0])),
                has(&ok),
                "both have it as ok, but with other",
            ),
        ] {
            let found = mismatch(journal, master).unwrap_or_default();
            assert!(
                found.starts_with(expected) && found.is_empty() == expected.is_empty(),
                "{journal:?} {master:?}: {found}"
            );
        }
    }
}
