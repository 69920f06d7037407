//! `--diff`: how the text files of a dry run's source differ from the host's.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use covey_chunking::{EntryId, Kind};
use covey_swarm::HashBook;
use similar::TextDiff;

use super::Destination;
use super::state::{DIFFERS, EXISTS};

/// A larger file, on either side, gets no diff.
pub(super) const MAX_DIFF_BYTES: u64 = 1 << 20;
/// After this, a file's diff is still right, but may be longer than it need be.
const MINIMIZE_FOR: Duration = Duration::from_millis(200);

/// Why a file that differs has no diff.
pub(super) enum NoDiff {
    NotText,
    TooLarge,
    /// There was no room to hold the source's bytes.
    NotFetched,
    Unreadable,
}

impl NoDiff {
    /// `None` where no one would expect a diff.
    pub(super) fn remark(&self) -> Option<&'static str> {
        match self {
            Self::NotText => None,
            Self::TooLarge => Some(": it is over 1 MiB"),
            Self::NotFetched => Some(": the files that differ come to over 64 MiB"),
            Self::Unreadable => Some(": it cannot be read"),
        }
    }
}

/// A diff, or why there is none, for each file that would be created or get other bytes.
pub(super) fn diffs(
    destination: &Destination,
    book: &HashBook,
) -> BTreeMap<EntryId, Result<String, NoDiff>> {
    let plan = &destination.plan;
    let manifest = plan.manifest();
    let differs = |&id: &EntryId| {
        matches!(manifest.entry(id).kind, Kind::File { .. })
            && plan.changes(id)
            && (!plan.is(id, EXISTS) || plan.is(id, DIFFERS))
    };
    let start = |id| match manifest.size(id) {
        0..=MAX_DIFF_BYTES => (id, Ok(Vec::new())),
        _ => (id, Err(NoDiff::TooLarge)),
    };
    let mut contents = BTreeMap::from_iter(manifest.ids().filter(differs).map(start));
    collect_contents(destination, &mut contents, book);

    let mut dest = plan.at_dest();
    let mut diff = |id, new: Vec<u8>| {
        // A file with a hole has zeros in it.
        if new.len() as u64 != manifest.size(id) {
            return Err(NoDiff::NotText);
        }
        let mut old = Vec::new();
        if plan.is(id, EXISTS) {
            let read =
                dest.read(id).and_then(|it| it.take(MAX_DIFF_BYTES + 1).read_to_end(&mut old));
            if read.map_err(|_| NoDiff::Unreadable)? as u64 > MAX_DIFF_BYTES {
                return Err(NoDiff::TooLarge);
            }
        }
        let old = plan.is(id, EXISTS).then_some(&old[..]);
        unified(&plan.change_path(id), old, &new).ok_or(NoDiff::NotText)
    };
    contents.into_iter().map(|(id, new)| (id, new.and_then(|new| diff(id, new)))).collect()
}

/// Fills in the source's bytes: from the pieces that were fetched, and from the host's own where those are the same.
fn collect_contents(
    destination: &Destination,
    contents: &mut BTreeMap<EntryId, Result<Vec<u8>, NoDiff>>,
    book: &HashBook,
) {
    let plan = &destination.plan;
    let mut bytes = Vec::new();
    for piece in plan.payload.data_pieces() {
        let mut segments = plan.payload.segments(piece);
        segments.retain(|it| contents.get(&it.entry).is_some_and(Result::is_ok));
        if segments.is_empty() {
            continue;
        }
        bytes.resize(plan.payload.length(piece), 0);
        let is_here = destination.read(piece, &mut bytes).is_ok()
            && book.hash(piece) == Some(plan.payload.hash(piece, &bytes));
        for segment in segments {
            match contents.get_mut(&segment.entry) {
                Some(Ok(content)) if is_here => content.extend(&bytes[segment.within()]),
                _ => _ = contents.insert(segment.entry, Err(NoDiff::NotFetched)),
            }
        }
    }
}

/// `None` unless both sides are text: UTF-8, with no NUL. `old` is `None` for a file that is new.
fn unified(path: &str, old: Option<&[u8]>, new: &[u8]) -> Option<String> {
    let text = |bytes| str::from_utf8(bytes).ok().filter(|text: &&str| !text.contains('\0'));
    // Only a line feed ends a line, as in `diff` and `patch`.
    let lines = |bytes| Some(Vec::from_iter(text(bytes)?.split_inclusive('\n')));
    let (old_lines, new_lines) = (lines(old.unwrap_or_default())?, lines(new)?);
    let path = covey_report::plain_text(path);
    let old_name = if old.is_some() { format!("a/{path}") } else { "/dev/null".into() };
    let mut config = TextDiff::configure();
    let diff =
        config.newline_terminated(true).timeout(MINIMIZE_FOR).diff_slices(&old_lines, &new_lines);
    Some(diff.unified_diff().header(&old_name, &format!("b/{path}")).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_gets_a_unified_diff_and_other_bytes_get_none() {
        assert_eq!(
            unified("f", Some(b"a\nb\n"), b"a\nc").unwrap(),
            "--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n a\n-b\n+c\n\\ No newline at end of file\n"
        );
        assert_eq!(
            unified("f", None, b"a\n").unwrap(),
            "--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+a\n"
        );
        assert!(unified("f\n+x", None, b"a\n").unwrap().contains("+++ b/f\\n+x\n"));
        assert_eq!([unified("f", Some(b"\0"), b"a"), unified("f", None, b"\xff")], [None, None]);
    }
}
