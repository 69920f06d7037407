//! Whether a host's journal and the master's record tell the same story of a job.

use covey_job::{Brief, Entry, Status};

/// What the master has of one host's part in a job that has ended.
#[derive(Clone, Copy, Debug)]
pub enum Recorded {
    /// The host was to be a transfer's source or sink, which has no result.
    End,
    /// A pull's sink gives the result, and the host never hears it.
    Pulled(Status),
    Result(Brief),
}

/// Says how they differ. The job is one that the host would still remember.
pub fn mismatch(journal: Option<Entry>, master: Option<Recorded>) -> Option<String> {
    let only_master = |what: String| {
        Some(format!("the master has it as {what}, and the host has no record of it"))
    };
    match (journal, master) {
        (Some(Entry(_, true, ending)), None) => {
            let ending = ending.map_or(String::new(), |brief| format!(" ({brief})"));
            Some(format!("the host has run it{ending}, and the master has no record of that"))
        }
        (None, Some(Recorded::Pulled(Status::Ok))) => only_master("ok".into()),
        (Some(Entry(_, false, _)), Some(Recorded::Pulled(Status::Ok))) => {
            Some("the master has it as ok, and the host never began it".into())
        }
        // The master makes up no exit code.
        (None, Some(Recorded::Result(brief))) if brief.1.is_some() => {
            only_master(brief.to_string())
        }
        (Some(Entry(_, has_begun, Some(own))), Some(Recorded::Result(recorded))) => {
            match (own.0, recorded) {
                _ if own == recorded => None,
                // One side admits that it does not know.
                (Status::Lost, _) | (_, Brief { 0: Status::Lost, .. }) => None,
                // The master puts the cause of a cancel in its place.
                (Status::Cancelled, Brief { 1: None, .. }) => None,
                (_, Brief { 1: None, .. }) if !has_begun => None,
                _ if (own.0, own.1) == (recorded.0, recorded.1) => {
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
    use covey_job::{JobId, Outcome};

    use super::*;

    #[test]
    fn only_what_no_fault_explains_is_a_mismatch() {
        let not_ok = |status| Outcome::not_ok(status, "why");
        let (ok, failed) =
            (Outcome::ok(), Outcome { exit_code: Some(3), ..not_ok(Status::Failed) });
        let ran = |it: &Outcome| Some(Entry(JobId(1), true, Some(Brief::of(it))));
        let refused = Some(Entry(JobId(1), false, Some(Brief::of(&not_ok(Status::Denied)))));
        let has = |it: &Outcome| Some(Recorded::Result(Brief::of(it)));
        for (journal, master, expected) in [
            (ran(&ok), has(&ok), ""),
            (ran(&ok), has(&not_ok(Status::Lost)), ""),
            (ran(&not_ok(Status::Lost)), has(&ok), ""),
            (ran(&not_ok(Status::Cancelled)), has(&not_ok(Status::Failed)), ""),
            (refused, None, ""),
            (refused, has(&not_ok(Status::Unreachable)), ""),
            (None, has(&not_ok(Status::Unreachable)), ""),
            (None, Some(Recorded::End), ""),
            (ran(&failed), None, "the host has run it (failed with code 3), and the master has no"),
            (None, has(&failed), "the master has it as failed with code 3, and the host has no"),
            (None, Some(Recorded::Pulled(Status::Ok)), "the master has it as ok"),
            (ran(&failed), has(&ok), "the host has it as failed with code 3, and the master as ok"),
            (
                refused,
                Some(Recorded::Pulled(Status::Ok)),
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
