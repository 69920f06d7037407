//! The trailer: the source's last signed message, without which no host commits.

use std::time::Duration;

use covey_chunking::{EntryId, Manifest};
use covey_types::Key;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Trailer {
    /// The hash of a payload that is one file.
    pub(crate) blake3: Option<Key>,
    pub(crate) grew: bool,
    /// The files of a pull whose bytes are not to be kept.
    #[serde(rename = "spoiled")]
    pub(crate) bad_files: Vec<(EntryId, FileProblem)>,
    /// How many bad files did not fit in the list. If there are any, no file can be trusted.
    pub(crate) unnamed: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum FileProblem {
    Changed,
    Unreadable,
}

impl Trailer {
    /// The most bad files that fit in one message.
    pub(crate) const MAX_BAD_FILES: usize = 800;

    /// The longest that the source may take to make the trailer. It checks every entry again,
    /// hashes holes, and rereads files that have grown. This allows 10 ms an entry and 50 MB a
    /// second.
    pub(crate) fn time_allowed(manifest: &Manifest) -> Duration {
        let ms = manifest.ids().map(|id| 10 + manifest.size(id) / 50_000);
        Duration::from_millis(ms.fold(0, u64::saturating_add))
    }
}
