//! The journal's file: checksummed frames, written by a thread of their own so that a slow disk
//! never delays a heartbeat.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::Context;
use covey_link::{disk, frame};
use serde::Serialize;

const CHECKSUM_BYTES: usize = 8;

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

/// The answer to one write.
pub(crate) struct Written(mpsc::Receiver<anyhow::Result<()>>);

impl Written {
    /// Blocks until the write is durable.
    pub(crate) fn wait(self) -> anyhow::Result<()> {
        self.0.recv().context("the journal is closed")?
    }
}

enum Change {
    Append(Vec<u8>),
    Rewrite(Vec<u8>),
}

pub(super) struct Writer {
    changes: Option<mpsc::Sender<(Change, mpsc::SyncSender<anyhow::Result<()>>)>>,
    thread: Option<std::thread::JoinHandle<()>>,
    failed: Arc<AtomicBool>,
}

impl Writer {
    /// The first change must be a rewrite.
    pub(super) fn spawn(path: PathBuf) -> io::Result<Self> {
        let (changes, queue) = mpsc::channel::<(_, mpsc::SyncSender<_>)>();
        let failed = Arc::<AtomicBool>::default();
        let flag = failed.clone();
        let thread = std::thread::Builder::new().name("journal".into()).spawn(move || {
            let mut file = None;
            for (change, answer) in queue {
                let result = apply(&path, file.take(), change).map(|open| file = Some(open));
                flag.store(result.is_err(), Ordering::Relaxed);
                _ = answer.send(result);
            }
        })?;
        Ok(Self { changes: Some(changes), thread: Some(thread), failed })
    }

    /// The last write failed and may have left part of a record, after which nothing can follow.
    pub(super) fn needs_rewrite(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    pub(super) fn append(&self, record: Vec<u8>) -> Written {
        self.send(Change::Append(record))
    }

    pub(super) fn rewrite(&self, records: Vec<u8>) -> Written {
        self.send(Change::Rewrite(records))
    }

    fn send(&self, change: Change) -> Written {
        let (answer, written) = mpsc::sync_channel(1);
        self.changes.as_ref().map(|changes| changes.send((change, answer)));
        Written(written)
    }
}

/// Waits for what is queued, so that an orderly stop loses nothing.
impl Drop for Writer {
    fn drop(&mut self) {
        self.changes = None;
        self.thread.take().map(|thread| thread.join());
    }
}

fn apply(path: &Path, file: Option<File>, change: Change) -> anyhow::Result<File> {
    match change {
        Change::Rewrite(records) => disk::replace(path, &records, 0o600),
        Change::Append(record) => {
            let append = || {
                let mut file = file.context("an earlier write failed")?;
                file.write_all(&record)?;
                file.sync_data()?;
                anyhow::Ok(file)
            };
            append().with_context(|| format!("cannot write {}", path.display()))
        }
    }
}
