//! Removes the staging of interrupted transfers, once it has waited long enough to be resumed.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use covey_base::{disk, frame};
use covey_transfer::remove_abandoned;
use serde_bytes::ByteBuf;

const FORMAT: u32 = 1;
const FOLDER: &str = "staging";

/// Word that a user's staging at a path is there, or no longer is.
pub(crate) struct Staging {
    pub(crate) user: Option<String>,
    pub(crate) path: PathBuf,
    pub(crate) exists: bool,
}

/// The format, the user and the path.
type Record = (u32, Option<String>, ByteBuf);

/// Keeps a file with a [`Record`] for each staging. A record of a newer format is left alone.
pub(crate) struct StagingGc {
    folder: PathBuf,
    keep: Duration,
    sweep: Option<JoinHandle<()>>,
}

impl StagingGc {
    pub(crate) fn open(data: &Path, keep: Duration) -> anyhow::Result<Self> {
        let folder = data.join(FOLDER);
        disk::create_private_folder(&folder)?;
        Ok(Self { folder, keep, sweep: None })
    }

    /// Call it only on a thread that acts as the agent's own user, which a transfer's thread may not.
    pub(crate) fn note(&self, staging: &Staging) {
        let path_bytes = ByteBuf::from(staging.path.as_os_str().as_encoded_bytes());
        let record = frame::encode(&(FORMAT, &staging.user, path_bytes));
        let path = self.folder.join(blake3::hash(&record).to_hex().as_str());
        _ = if staging.exists { fs::write(path, record) } else { fs::remove_file(path) };
    }

    /// Removes what is due on another thread, since a destination's disk may hang. One sweep runs at a time.
    pub(crate) fn sweep(&mut self) {
        if self.sweep.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return;
        }
        let keep = self.keep;
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let due = Vec::from_iter(entries.filter(|entry| is_older_than(entry, keep)));
        if due.is_empty() {
            return;
        }
        let sweep = move || {
            for entry in due {
                if fs::read(entry.path()).is_ok_and(|record| remove_staging(&record, keep)) {
                    _ = fs::remove_file(entry.path());
                }
            }
        };
        self.sweep = std::thread::Builder::new().spawn(sweep).ok();
    }
}

fn is_older_than(entry: &fs::DirEntry, age: Duration) -> bool {
    let modified = entry.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|at| at.elapsed().is_ok_and(|elapsed| elapsed >= age))
}

/// Removes the staging that a record names. Returns whether the record is of no further use.
fn remove_staging(record: &[u8], keep: Duration) -> bool {
    // In CBOR, a small number at an array's start is its second byte.
    if record.get(1).is_some_and(|&format| u32::from(format) > FORMAT) {
        return false;
    }
    match frame::decode::<Record>(record) {
        Ok((_, user, path)) => remove_abandoned(user.as_deref(), &crate::os::path_of(&path), keep),
        Err(_) => true,
    }
}
