//! What transfers leave behind: their staging, which is removed in the end if it is never resumed, and
//! the records of their commits.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use covey_base::{disk, frame};
use covey_transfer::{CommitHistory, remove_abandoned};
use serde_bytes::ByteBuf;

const FORMAT: u32 = 1;
const FOLDER: &str = "staging";
const HISTORY_FOLDER: &str = "commits";

/// A file for each staging, which holds a format, its user and its path. One of another format is left alone.
#[derive(Clone)]
pub(crate) struct Leftovers {
    folder: PathBuf,
    keep: Duration,
    pub(crate) history: CommitHistory,
}

impl Leftovers {
    pub(crate) fn open(data: &Path, keep: Duration) -> anyhow::Result<Self> {
        let folder = data.join(FOLDER);
        disk::create_private_folder(&folder)?;
        Ok(Self { folder, keep, history: CommitHistory::open(data.join(HISTORY_FOLDER))? })
    }

    /// Only the agent's own user may call it.
    pub(crate) fn note(&self, run_as: Option<&str>, staging: &Path, exists: bool) {
        let record =
            frame::encode(&(FORMAT, run_as, ByteBuf::from(staging.as_os_str().as_encoded_bytes())));
        let path = self.folder.join(blake3::hash(&record).to_hex().as_str());
        _ = if exists { fs::write(path, record) } else { fs::remove_file(path) };
    }

    /// On another thread, since a destination's disk may hang.
    pub(crate) fn sweep(&self) -> Option<JoinHandle<()>> {
        self.history.prune();
        let (folder, keep) = (&self.folder, self.keep);
        let is_due = move |entry: &fs::DirEntry| {
            entry
                .metadata()
                .and_then(|it| it.modified())
                .is_ok_and(|at| at.elapsed().is_ok_and(|age| age >= keep))
        };
        let due = Vec::from_iter(fs::read_dir(folder).ok()?.flatten().filter(is_due));
        // In CBOR, a small number at an array's start is its second byte.
        let is_own =
            |record: &[u8]| record.get(1).is_none_or(|&format| u32::from(format) <= FORMAT);
        let is_gone = move |record: Vec<u8>| {
            is_own(&record)
                && frame::decode(&record).map_or(
                    true,
                    |(_, run_as, path): (u32, Option<String>, ByteBuf)| {
                        remove_abandoned(run_as.as_deref(), &crate::os::path_of(&path), keep)
                    },
                )
        };
        let thread = (!due.is_empty()).then(std::thread::Builder::new)?;
        let sweep = move || {
            for entry in due.iter().filter(|entry| fs::read(entry.path()).is_ok_and(is_gone)) {
                _ = fs::remove_file(entry.path());
            }
        };
        thread.spawn(sweep).ok()
    }
}
