//! Orders the commits of transfers whose places overlap, so that the latest job wins on every path.
//!
//! An agent keeps a record of each recent commit on disk. With it, an earlier job yields even if it
//! starts late or resumes after a restart, and a job that resumes knows whether it had already
//! changed anything.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use covey_base::{disk, frame};
use covey_types::JobId;
use serde::{Deserialize, Serialize};

use super::written_paths::{PathNames, WrittenPaths, overlap};
use crate::os;

const FORMAT: u32 = 1;
const MAX_RECORDS: usize = 256;
/// A record takes 9 bytes an entry, so this holds over 70 pushes of 50,000 files.
const MAX_BYTES: u64 = 32 << 20;

/// The recent commits on this host. The default keeps nothing on disk, and so orders only the
/// transfers that are open at the same time.
#[derive(Clone, Default)]
pub struct CommitHistory {
    shared: Arc<Shared>,
    epoch: u64,
}

#[derive(Default)]
struct Shared {
    folder: Option<PathBuf>,
    has_grown: AtomicBool,
    open: Mutex<OpenTransfers>,
    commit_ended: Condvar,
}

#[derive(Default)]
struct OpenTransfers {
    next_key: u64,
    by_key: BTreeMap<u64, OpenTransfer>,
}

struct OpenTransfer {
    job: JobId,
    /// The destination's path, which is unknown until the manifest has come.
    root: Option<PathNames>,
    later: Vec<Arc<WrittenPaths>>,
    is_committing: bool,
    /// Whether an earlier job has committed to this transfer's destination since the transfer
    /// began.
    is_invalidated: bool,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    epoch: u64,
    changed: bool,
    #[serde(rename = "claim")]
    written: Arc<WrittenPaths>,
}

/// One transfer's part in the history.
pub(crate) struct HistoryEntry {
    history: CommitHistory,
    key: u64,
    record: Option<File>,
    is_resumed: bool,
    has_changed: AtomicBool,
}

/// While this guard lives, no other transfer commits to a place that overlaps.
pub(super) struct Committing<'a>(&'a HistoryEntry);

impl CommitHistory {
    pub fn open(folder: PathBuf) -> anyhow::Result<Self> {
        disk::create_private_folder(&folder)?;
        let shared = Shared { folder: Some(folder), has_grown: true.into(), ..Shared::default() };
        Ok(Self { shared: shared.into(), epoch: 0 })
    }

    /// Job ids may go back when a master is restored, so records of other epochs order nothing.
    pub fn in_epoch(&self, epoch: u64) -> Self {
        Self { shared: self.shared.clone(), epoch }
    }

    /// Removes the oldest records, beyond the limits. Only the agent's own user may call it.
    pub fn prune(&self) {
        if !self.shared.has_grown.swap(false, Relaxed) {
            return;
        }
        let mut records = Vec::from_iter(self.records().filter_map(|(_, path)| {
            let metadata = path.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        }));
        records.sort_unstable();
        let mut total_bytes = 0;
        for (newer, (_, bytes, path)) in records.into_iter().rev().enumerate() {
            total_bytes += bytes;
            if newer >= MAX_RECORDS || (newer > 0 && total_bytes > MAX_BYTES) {
                _ = fs::remove_file(path);
            }
        }
    }

    /// Enters a transfer in the history. Call this before the thread becomes another user. `dest`
    /// tells apart the transfers of one pull.
    pub(crate) fn begin(&self, job: JobId, dest: &str) -> HistoryEntry {
        let mut open = self.shared.open();
        let key = open.next_key;
        open.next_key += 1;
        let transfer = OpenTransfer {
            job,
            root: None,
            later: Vec::new(),
            is_committing: false,
            is_invalidated: false,
        };
        open.by_key.insert(key, transfer);
        drop(open);

        // A commit is recorded before open transfers are told of it, so none falls between the two.
        let later = self.records().filter(|(other, _)| *other > job);
        let later = later.filter_map(|(_, path)| Record::read(&mut File::open(path).ok()?));
        let later = Vec::from_iter(later.filter(|it| it.epoch == self.epoch).map(|it| it.written));
        let mut record = self.open_record(job, dest);
        let is_resumed = record.as_mut().and_then(Record::read).is_some_and(|it| it.changed);
        let has_changed = AtomicBool::new(is_resumed);
        let history = HistoryEntry { history: self.clone(), key, record, is_resumed, has_changed };
        history.with_own(|own| own.later.extend(later));
        history
    }

    fn records(&self) -> impl Iterator<Item = (JobId, PathBuf)> {
        let job_of = |path: &Path| path.file_stem()?.to_str()?.parse().ok();
        let entries = self.shared.folder.iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.path()).filter_map(move |path| Some((job_of(&path)?, path)))
    }

    fn open_record(&self, job: JobId, dest: &str) -> Option<File> {
        let name = format!("{job}.{}", &blake3::hash(dest.as_bytes()).to_hex()[..16]);
        let path = self.shared.folder.as_ref()?.join(name);
        self.shared.has_grown.store(true, Relaxed);
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).open(&path);
        opened.inspect_err(|error| tracing::warn!("cannot write {}: {error}", path.display())).ok()
    }
}

impl Shared {
    fn open(&self) -> MutexGuard<'_, OpenTransfers> {
        self.open.lock().expect("no holder panics")
    }
}

impl OpenTransfer {
    fn may_overlap(&self, root: &PathNames) -> bool {
        self.root.as_ref().is_none_or(|own| overlap(own, root))
    }
}

impl Record {
    fn read(file: &mut File) -> Option<Self> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        frame::decode::<Self>(&bytes).ok().filter(|record| record.format == FORMAT)
    }
}

impl HistoryEntry {
    pub(super) fn set_root(&self, root: &PathNames) {
        self.with_own(|own| {
            own.later.retain(|written| overlap(&written.root, root));
            own.root = Some(root.clone());
        });
    }

    /// The later jobs that have committed to an overlapping place.
    pub(super) fn later(&self) -> Vec<Arc<WrittenPaths>> {
        self.with_own(|own| own.later.clone()).unwrap_or_default()
    }

    /// Whether this transfer, or a run of it that was cut short, has begun to change its place.
    pub(super) fn has_changed(&self) -> bool {
        self.has_changed.load(Relaxed)
    }

    /// Whether a run of this transfer was cut short after it had begun to change its place.
    pub(super) fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Waits until no other transfer is committing to an overlapping place.
    pub(super) fn commit(&self) -> Committing<'_> {
        let mut open = self.wait_for_others();
        if let Some(own) = open.by_key.get_mut(&self.key) {
            own.is_committing = true;
        }
        Committing(self)
    }

    /// Whether an earlier job has changed the place under this transfer, since the last call. It waits
    /// for that commit to end, so that another attempt finds the place at rest.
    pub(crate) fn take_invalidation(&self) -> bool {
        let mut open = self.wait_for_others();
        open.by_key.get_mut(&self.key).is_some_and(|own| std::mem::take(&mut own.is_invalidated))
    }

    /// Leaves the history: the transfer has its result, and needs to hear of no more commits.
    pub(crate) fn end(&self) {
        self.history.shared.open().by_key.remove(&self.key);
    }

    fn wait_for_others(&self) -> MutexGuard<'_, OpenTransfers> {
        let is_held_up = |open: &mut OpenTransfers| {
            let root = open.by_key.get(&self.key).and_then(|own| own.root.as_ref());
            let mut committing = open.by_key.values().filter(|other| other.is_committing);
            root.is_some_and(|root| committing.any(|other| other.may_overlap(root)))
        };
        let shared = &self.history.shared;
        shared.commit_ended.wait_while(shared.open(), is_held_up).expect("no holder panics")
    }

    fn with_own<T>(&self, act: impl FnOnce(&mut OpenTransfer) -> T) -> Option<T> {
        self.history.shared.open().by_key.get_mut(&self.key).map(act)
    }
}

impl Drop for HistoryEntry {
    fn drop(&mut self) {
        self.end();
    }
}

impl Committing<'_> {
    /// Records a commit that is about to be made. A record of a change is durable on return.
    pub(super) fn record(&self, written: WrittenPaths, changed: bool) -> Arc<WrittenPaths> {
        let written = Arc::new(written);
        let epoch = self.0.history.epoch;
        let changed = changed || self.0.has_changed();
        let write = |file: &File| -> io::Result<()> {
            let record = Record { format: FORMAT, epoch, changed, written: written.clone() };
            let bytes = frame::encode(&record);
            os::write_at(file, &bytes, 0)?;
            file.set_len(bytes.len() as u64)?;
            if changed { file.sync_data() } else { Ok(()) }
        };
        // A full data folder must not stop the push that may be meant to mend it.
        if let Some(Err(error)) = self.0.record.as_ref().map(write) {
            tracing::warn!(job = %written.job, "cannot record the commit: {error}");
        }
        written
    }

    /// Takes back the record of a commit that will not be made after all.
    pub(super) fn retract(&self) {
        if let Some(record) = self.0.record.as_ref().filter(|_| !self.0.has_changed()) {
            _ = record.set_len(0);
        }
    }

    /// Takes back a commit that failed after it was announced, so that no earlier job yields to it.
    pub(super) fn withdraw(&self, job: JobId) {
        if let Some(record) = &self.0.record {
            _ = record.set_len(0);
        }
        for other in self.0.history.shared.open().by_key.values_mut() {
            other.later.retain(|written| written.job != job);
        }
    }

    /// Tells the transfers with overlapping places that the recorded commit is now being made.
    pub(super) fn announce(&self, written: Arc<WrittenPaths>, changed: bool) {
        let HistoryEntry { history, has_changed, .. } = self.0;
        has_changed.fetch_or(changed, Relaxed);
        let mut open = history.shared.open();
        for other in open.by_key.values_mut().filter(|other| other.may_overlap(&written.root)) {
            if other.job < written.job {
                other.later.push(written.clone());
            } else if other.job > written.job {
                other.is_invalidated = true;
            }
        }
    }
}

impl Drop for Committing<'_> {
    fn drop(&mut self) {
        self.0.with_own(|own| own.is_committing = false);
        self.0.history.shared.commit_ended.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::super::written_paths::tests::push;
    use super::*;

    fn begin(history: &CommitHistory, job: u64, text: &str) -> (HistoryEntry, WrittenPaths) {
        let history = history.begin(JobId(job), text);
        let (written, _) = push(job, text);
        history.set_root(&written.root);
        (history, written)
    }

    fn commit(history: &CommitHistory, job: u64, text: &str, changed: bool) {
        let (history, written) = begin(history, job, text);
        let committing = history.commit();
        committing.announce(committing.record(written, changed), changed);
    }

    fn later_jobs(history: &HistoryEntry) -> Vec<u64> {
        history.later().iter().map(|written| written.job.0).collect()
    }

    #[test]
    fn a_commit_supersedes_earlier_jobs_and_invalidates_later_ones_where_places_overlap() {
        let history = CommitHistory::default();
        let turns = [(1, "/a/b:"), (2, "/b:"), (4, "/: x"), (5, "/b:")]
            .map(|(job, text)| begin(&history, job, text).0);
        commit(&history, 3, "/a: x", true);
        assert_eq!(turns.each_ref().map(later_jobs), [vec![3], vec![], vec![], vec![]]);
        assert_eq!(
            turns.each_ref().map(HistoryEntry::take_invalidation),
            [false, false, true, false]
        );
        assert!(!turns[2].take_invalidation());
    }

    #[test]
    fn records_outlive_a_restart_but_order_nothing_in_another_epoch() {
        let folder = tempfile::tempdir().unwrap();
        let restarted = || CommitHistory::open(folder.path().join("commits")).unwrap();
        commit(&restarted(), 2, "/a: x", true);
        commit(&restarted(), 3, "/b: x", false);
        assert_eq!(later_jobs(&begin(&restarted(), 1, "/a: x").0), [2]);
        assert!(begin(&restarted().in_epoch(7), 1, "/a: x").0.later().is_empty());
        assert!(!begin(&restarted(), 3, "/b: x").0.has_changed());
        // The run that resumes finds nothing left to change, and may itself be cut short.
        commit(&restarted(), 2, "/a: x", false);
        assert!(begin(&restarted(), 2, "/a: x").0.has_changed());
    }

    #[test]
    fn only_so_many_records_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let history = CommitHistory::open(folder.path().join("commits")).unwrap();
        for job in 0..MAX_RECORDS as u64 + 5 {
            commit(&history, job, "/a:", false);
        }
        history.prune();
        assert_eq!(history.records().map(|(job, _)| job).min(), Some(JobId(5)));
    }
}
