//! The journal's file: checksummed frames, written by a thread of their own so that a slow disk
//! never delays a heartbeat.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::Context;
use covey_base::{disk, frame};
use serde::Serialize;

use crate::os;

const CHECKSUM_BYTES: usize = 8;
/// Room for a few thousand jobs, so that a command can still be run to clear a full disk.
const RESERVED_BYTES: u64 = 1 << 20;

/// A record: a frame, then the start of that frame's BLAKE3 hash.
pub(super) fn encode(record: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::append(&mut bytes, record);
    bytes.extend_from_slice(&blake3::hash(&bytes).as_bytes()[..CHECKSUM_BYTES]);
    bytes
}

pub(super) struct Contents {
    /// The CBOR of each record, up to the first damaged one.
    pub(super) records: Vec<Vec<u8>>,
    pub(super) whole: bool,
}

pub(super) fn read(path: &Path) -> anyhow::Result<Contents> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let mut rest = bytes.as_slice();
    let next = || {
        let length = u32::from_be_bytes(*rest.first_chunk()?) as usize;
        let (frame, tail) = rest.split_at_checked(length.checked_add(4)?)?;
        rest = tail.strip_prefix(&blake3::hash(frame).as_bytes()[..CHECKSUM_BYTES])?;
        Some(frame[4..].to_vec())
    };
    let records = std::iter::from_fn(next).collect();
    Ok(Contents { records, whole: rest.is_empty() && !bytes.is_empty() })
}

/// Told how a write went, on the journal's thread.
pub(super) type Then = Box<dyn FnOnce(anyhow::Result<()>) + Send>;

pub(super) enum Change {
    /// Without `sync`, the record survives the agent's death but not the host's.
    Append { record: Vec<u8>, sync: bool },
    /// If it fails, the old file stays in use.
    Rewrite(Vec<u8>),
}

pub(super) struct Writer {
    changes: Option<mpsc::Sender<(Change, Then)>>,
    thread: Option<std::thread::JoinHandle<()>>,
    broken: Arc<AtomicBool>,
}

impl Writer {
    /// Unless the file is `whole`, the first change must be a rewrite.
    pub(super) fn spawn(path: PathBuf, whole: bool) -> io::Result<Self> {
        let (changes, queue) = mpsc::channel::<(Change, Then)>();
        let mut file = OpenOptions::new().append(true).open(&path).ok().filter(|_| whole);
        let broken = Arc::new(AtomicBool::new(file.is_none()));
        let flag = broken.clone();
        let thread = std::thread::Builder::new().name("journal".into()).spawn(move || {
            for (change, then) in queue {
                let result = apply(&path, &mut file, change);
                flag.store(file.is_none(), Ordering::Relaxed);
                then(result);
            }
        })?;
        Ok(Self { changes: Some(changes), thread: Some(thread), broken })
    }

    /// The file may end in part of a record, after which nothing can follow.
    pub(super) fn needs_rewrite(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
    }

    pub(super) fn send(&self, change: Change, then: Then) {
        self.changes.as_ref().map(|changes| changes.send((change, then)));
    }
}

/// Waits for what is queued, so that an orderly stop loses nothing.
impl Drop for Writer {
    fn drop(&mut self) {
        self.changes = None;
        self.thread.take().map(|thread| thread.join());
    }
}

fn apply(path: &Path, file: &mut Option<File>, change: Change) -> anyhow::Result<()> {
    file.take_if(|_| matches!(change, Change::Rewrite(_)) && !os::REPLACES_OPEN_FILES);
    match change {
        Change::Rewrite(records) => match disk::replace(path, &records, 0o600) {
            Ok(new) => {
                _ = os::reserve_ahead(file.insert(new), RESERVED_BYTES);
                Ok(())
            }
            Err(error) => {
                // It may have failed after the rename, and left the old file without a name.
                file.take_if(|old| !os::has_name(old));
                Err(error)
            }
        },
        Change::Append { record, sync } => {
            let mut append = || {
                let mut open = file.take().context("an earlier write failed")?;
                open.write_all(&record)?;
                if sync {
                    open.sync_data()?;
                }
                *file = Some(open);
                anyhow::Ok(())
            };
            append().with_context(|| format!("cannot write {}", path.display()))
        }
    }
}
