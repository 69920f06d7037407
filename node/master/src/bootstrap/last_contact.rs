//! A note of when a follower last heard from the leader, so that a promotion can say how old its copy is.

use std::fs;
use std::path::{Path, PathBuf};

use covey_base::frame;
use covey_types::Timestamp;
use serde::{Deserialize, Serialize};

use crate::store;

#[derive(Serialize, Deserialize)]
pub(crate) struct LastContact {
    #[serde(rename = "at_ms")]
    pub(crate) at: Timestamp,
    /// The index up to which the leader had committed.
    pub(crate) committed: u64,
}

impl LastContact {
    /// The note is only for a report, and so is not made durable.
    pub(crate) fn save(&self, data: &Path) {
        let path = Self::path(data);
        let new = path.with_extension("new");
        _ = fs::write(&new, frame::encode(self)).and_then(|()| fs::rename(new, path));
    }

    pub(super) fn load(data: &Path) -> Option<Self> {
        frame::decode(&fs::read(Self::path(data)).ok()?).ok()
    }

    fn path(data: &Path) -> PathBuf {
        data.join(store::FOLDER).join("contact")
    }
}
