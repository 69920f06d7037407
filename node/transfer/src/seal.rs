//! The source's last word, which allows the commit.

use covey_chunking::EntryId;
use covey_job::Key;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Seal {
    /// The hash of a payload that is one file.
    pub(crate) blake3: Option<Key>,
    pub(crate) grew: bool,
    /// The files of a pull whose bytes are not to be kept.
    pub(crate) spoiled: Vec<(EntryId, Spoil)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Spoil {
    Changed,
    Unreadable,
}

impl Seal {
    /// This many fit a message.
    pub(crate) const MAX_SPOILED: usize = 800;
}
