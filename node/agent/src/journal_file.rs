//! The journal's file: checksummed frames, written by a thread of their own so that a slow disk never
//! delays a heartbeat. What the records say is the core's business.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::JoinHandle;

use anyhow::{Context, anyhow};
use covey_agent_core::{JournalChange, JournalWrite, JournalWritten, Record, StoredJournal};
use covey_base::{disk, frame};

use crate::os;

const FILE: &str = "journal";
const LENGTH_BYTES: usize = 4;
const CHECKSUM_BYTES: usize = 8;
/// Room for a few thousand jobs, so that a command can still be run to clear a full disk.
const RESERVED_BYTES: u64 = 1 << 20;

pub(crate) fn path(data: &Path) -> PathBuf {
    data.join(FILE)
}

/// Writes the journal of a new identity, which cannot have run anything.
pub(crate) fn create(data: &Path) -> anyhow::Result<()> {
    disk::replace(&path(data), &encode(&StoredJournal::fresh().records), 0o600).map(drop)
}

pub(crate) fn read(data: &Path) -> anyhow::Result<StoredJournal> {
    let path = path(data);
    let bytes = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let mut rest = bytes.as_slice();
    let mut records = Vec::new();
    while let Some((body, after)) = split_record(rest) {
        let record = frame::decode(body).map_err(|error| {
            anyhow!("{} has a record from a newer covey: {error}", path.display())
        })?;
        records.push(record);
        rest = after;
    }
    let is_whole = rest.is_empty() && !bytes.is_empty();
    if !is_whole {
        tracing::warn!("{} is missing or cut short; earlier jobs will be refused", path.display());
    }
    Ok(StoredJournal { records, is_whole })
}

/// Each record is a frame, and then the start of that frame's BLAKE3 hash.
fn encode(records: &[Record]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for record in records {
        let start = bytes.len();
        frame::append(&mut bytes, record);
        let checksum = blake3::hash(&bytes[start..]);
        bytes.extend_from_slice(&checksum.as_bytes()[..CHECKSUM_BYTES]);
    }
    bytes
}

/// Returns the first record's CBOR and what follows the record, unless it is damaged or cut short.
fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let length = u32::from_be_bytes(*bytes.first_chunk()?) as usize;
    let (frame, rest) = bytes.split_at_checked(length.checked_add(LENGTH_BYTES)?)?;
    let rest = rest.strip_prefix(&blake3::hash(frame).as_bytes()[..CHECKSUM_BYTES])?;
    Some((&frame[LENGTH_BYTES..], rest))
}

/// Carries out the core's writes, in order.
pub(crate) struct JournalWriter {
    writes: Option<mpsc::Sender<JournalWrite>>,
    thread: Option<JoinHandle<()>>,
}

impl JournalWriter {
    /// `answer` is called on the journal's thread. Nothing is appended to a file that is not whole.
    pub(crate) fn spawn(
        data: &Path,
        is_whole: bool,
        answer: impl Fn(JournalWritten) + Send + 'static,
    ) -> io::Result<Self> {
        let (writes, queue) = mpsc::channel::<JournalWrite>();
        let path = path(data);
        let file = if is_whole { OpenOptions::new().append(true).open(&path).ok() } else { None };
        let mut journal = OpenJournal { path, file };
        let thread = std::thread::Builder::new().name("journal".into()).spawn(move || {
            for write in queue {
                let result = journal.apply(&write.change).map_err(|error| format!("{error:#}"));
                if write.needs_answer || result.is_err() {
                    answer(JournalWritten {
                        id: write.id,
                        result,
                        can_append: journal.file.is_some(),
                    });
                }
            }
        })?;
        Ok(Self { writes: Some(writes), thread: Some(thread) })
    }

    pub(crate) fn write(&self, write: JournalWrite) {
        if let Some(writes) = &self.writes {
            _ = writes.send(write);
        }
    }
}

/// Waits for the writes that are queued, so that an orderly stop loses nothing.
impl Drop for JournalWriter {
    fn drop(&mut self) {
        self.writes = None;
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

struct OpenJournal {
    path: PathBuf,
    /// `None` while the file may end in part of a record, after which nothing can follow.
    file: Option<File>,
}

impl OpenJournal {
    fn apply(&mut self, change: &JournalChange) -> anyhow::Result<()> {
        match change {
            // A full disk must not keep the agent down: the jobs that need the journal will say so.
            JournalChange::Rewrite(records) => {
                self.rewrite(records).inspect_err(|error| tracing::warn!("{error:#}"))
            }
            JournalChange::Append { record, sync } => {
                let appended = self.append(record, *sync);
                appended.with_context(|| format!("cannot write {}", self.path.display()))
            }
        }
    }

    fn append(&mut self, record: &Record, sync: bool) -> anyhow::Result<()> {
        let mut file = self.file.take().context("an earlier write failed")?;
        file.write_all(&encode(std::slice::from_ref(record)))?;
        if sync {
            file.sync_data()?;
        }
        self.file = Some(file);
        Ok(())
    }

    fn rewrite(&mut self, records: &[Record]) -> anyhow::Result<()> {
        if !os::REPLACES_OPEN_FILES {
            self.file = None;
        }
        match disk::replace(&self.path, &encode(records), 0o600) {
            Ok(new) => {
                _ = os::reserve_ahead(self.file.insert(new), RESERVED_BYTES);
                Ok(())
            }
            Err(error) => {
                // The replacement may have failed after its rename, and left the old file without a name.
                self.file.take_if(|old| !os::has_name(old));
                Err(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_that_is_missing_empty_cut_or_altered_is_not_whole() {
        let data = tempfile::tempdir().unwrap();
        assert!(!read(data.path()).unwrap().is_whole);
        create(data.path()).unwrap();
        assert!(read(data.path()).unwrap().is_whole);

        let one = std::fs::read(path(data.path())).unwrap();
        let two = one.repeat(2);
        let mut altered = two.clone();
        altered[one.len() + LENGTH_BYTES] ^= 1;
        for (bytes, records_left) in [(&[][..], 0), (&two[..two.len() - 1], 1), (&altered, 1)] {
            std::fs::write(path(data.path()), bytes).unwrap();
            let stored = read(data.path()).unwrap();
            assert_eq!((stored.is_whole, stored.records.len()), (false, records_left));
        }
    }
}
