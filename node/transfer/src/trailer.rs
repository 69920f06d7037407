//! The trailer: the source's last signed message, without which no host commits.

use std::time::Duration;

use covey_base::frame;
use covey_chunking::{EntryId, FileTree, Manifest, Payload};
use covey_swarm::HashBook;
use covey_types::Key;
use serde::{Deserialize, Serialize};

use crate::error::TransferError;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Trailer {
    /// The hash of a payload that is one file.
    pub(crate) blake3: Option<Key>,
    pub(crate) grew: bool,
    /// The files of a pull whose bytes are not to be kept.
    #[serde(rename = "spoiled")]
    pub(crate) bad_files: Vec<(EntryId, FileProblem)>,
    /// How many bad files did not fit in the list. If there are any, no file can be trusted.
    pub(crate) unnamed: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) live: Option<LiveChanges>,
}

/// What has happened to a live source's files since they were listed.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LiveChanges {
    /// The first files that have changed. They land as they were read.
    pub(crate) changed: Vec<EntryId>,
    pub(crate) more_changed: u32,
    /// The first and the last of each run of files that were gone before they had been read. They do not land.
    pub(crate) vanished: Vec<(EntryId, EntryId)>,
}

impl LiveChanges {
    /// At 11 bytes for a run and 5 for a file, the two lists fit one message.
    pub(crate) const MAX_VANISHED_RUNS: usize = 1200;
    pub(crate) const MAX_CHANGED: usize = 64;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum FileProblem {
    Changed,
    Unreadable,
}

impl Trailer {
    /// The most bad files that fit in one message.
    pub(crate) const MAX_BAD_FILES: usize = 800;

    /// The trailer in a book, if it agrees with the hashes by which the pieces were verified.
    pub(crate) fn check(book: &HashBook, payload: &Payload) -> Result<Self, TransferError> {
        let mismatch = || {
            let message =
                "the source changed during the transfer: its trailer does not match its hashes";
            TransferError::SourceFailed(message.into())
        };
        let trailer: Self = frame::decode(book.trailer_body().ok_or_else(mismatch)?)
            .map_err(TransferError::source_failed)?;
        // Only the source hashes holes, so for a sparse file the trailer's hash cannot be checked here.
        let folded = FileTree::of(payload).and_then(|tree| tree.fold(|it| book.hash(it), &[]));
        if folded.is_some_and(|hash| Some(hash.0) != trailer.blake3.map(|it| *it)) {
            return Err(mismatch());
        }
        Ok(trailer)
    }

    /// The longest that the source may take to make the trailer. It checks every entry again,
    /// hashes holes, and rereads files that have grown. This allows 10 ms an entry and 50 MB a
    /// second.
    pub(crate) fn time_allowed(manifest: &Manifest) -> Duration {
        let ms = manifest.ids().map(|id| 10 + manifest.size(id) / 50_000);
        Duration::from_millis(ms.fold(0, u64::saturating_add))
    }
}
