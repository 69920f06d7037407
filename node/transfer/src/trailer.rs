//! The source's last word, which allows the commit.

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
    pub(crate) spoiled: Vec<(EntryId, Spoil)>,
    /// How many more there are. With any, no file can be trusted.
    pub(crate) unnamed: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Spoil {
    Changed,
    Unreadable,
}

impl Trailer {
    /// This many fit a message.
    pub(crate) const MAX_SPOILED: usize = 800;

    /// The source looks at every entry again, hashes holes, and rereads what has grown. This allows it
    /// 10 ms an entry and 50 MB a second.
    pub(crate) fn longest_making(manifest: &Manifest) -> Duration {
        let ms = manifest.ids().map(|id| 10 + manifest.size(id) / 50_000);
        Duration::from_millis(ms.fold(0, u64::saturating_add))
    }
}
