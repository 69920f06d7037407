use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use covey_chunking::FilterRules;
use covey_pki::{Principal, testing};
use covey_report::{Outcome, Status};
use covey_spec::ArtifactContent;
use covey_types::{CipherKey, JobId};
use covey_wire::{FromStore, HeldCopy, ToStore};
use tempfile::TempDir;

use super::*;
use crate::{RateCap, ReceiveJob, ReceiverEvent};

const MIB: usize = 1 << 20;

struct Daemon {
    folder: TempDir,
    store: ArtifactStore,
    reports: mpsc::Receiver<FromStore>,
    last_id: u64,
}

impl Daemon {
    fn new(limits: StoreLimits) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let identity = Arc::new(testing::identity(&testing::authority(), Principal::Host(1)));
        let store = ArtifactStore::open(
            folder.path().join("store"),
            limits,
            identity,
            String::new(),
            RateCap::default(),
        );
        let (sender, reports) = mpsc::channel();
        store.report_to(move |message| _ = sender.send(message));
        Self { folder, store, reports, last_id: 0 }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn put(&mut self, family: u64, files: &[(&str, &[u8])]) -> Sealed {
        let source = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            write(&source.path().join(name), bytes);
        }
        self.last_id += 1;
        let new =
            NewArtifact { id: JobId(self.last_id), family, payload_key: CipherKey::new([1; 32]) };
        put_local(&self.store, source.path(), new).unwrap()
    }

    /// Installs as a sync's push would.
    fn install(&self, content: &ArtifactContent, exclude: &[&str]) -> Outcome {
        let receive = ReceiveJob {
            dest: self.path("dest").to_str().unwrap().into(),
            filter: FilterRules {
                exclude: exclude.iter().map(|&it| it.into()).collect(),
                ..FilterRules::default()
            },
            ..ReceiveJob::of_artifact(content)
        };
        let job = InstallJob {
            receive,
            content: content.clone(),
            is_prefetch: false,
            sync: Some(SyncOnHost {
                key: JobId(1),
                others: Default::default(),
                folder: self.path("syncs"),
            }),
        };
        let (sender, ends) = mpsc::channel();
        let report = move |event| {
            if let ReceiverEvent::Finished { outcome, .. } = event {
                sender.send(*outcome).unwrap()
            }
        };
        let _receiver = install(&self.store, job, report).unwrap();
        let outcome = ends.recv().unwrap();
        assert_eq!(outcome.status, Status::Ok, "{outcome:?}");
        outcome
    }

    fn keep(&self, content: &ArtifactContent) -> FromStore {
        self.store.handle(ToStore::Keep { content: content.clone() });
        self.reports.recv().unwrap()
    }

    fn disk_bytes(&self) -> usize {
        self.store.lock().catalog.bytes_of(|_| true) as usize
    }

    fn ids(&self) -> Vec<u64> {
        self.store.lock().catalog.entries().iter().map(|it| it.id.0).collect()
    }
}

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

#[test]
fn a_version_stores_only_what_differs_and_outlives_its_base() {
    let mut daemon = Daemon::new(StoreLimits::default());
    let (large, small) = (noise(1, 4 * MIB), noise(2, 20_000));
    let first = daemon.put(1, &[("app.tar", &large), ("small", &small)]).content;
    let before = daemon.disk_bytes();
    let edited = [&large[..1000], b"inserted", &large[1000..]].concat();
    let second =
        daemon.put(1, &[("a", b"new"), ("moved/app-2.tar", &edited), ("small", &small)]).content;
    assert!(daemon.disk_bytes() - before < MIB / 16, "{} more", daemon.disk_bytes() - before);
    daemon.store.handle(ToStore::Remove { id: first.id });
    daemon.install(&second, &[]);
    assert!(fs::read(daemon.path("dest/moved/app-2.tar")).unwrap() == edited);
    assert_eq!(fs::read(daemon.path("dest/small")).unwrap(), small);
}

#[test]
fn the_hash_of_a_folder_covers_names_and_contents_and_no_times() {
    let mut daemon = Daemon::new(StoreLimits::default());
    let mut hash = |name, bytes: &[u8]| daemon.put(1, &[(name, bytes)]).blake3;
    let first = hash("a", b"1");
    assert_eq!(
        [hash("a", b"1"), hash("a", b"2"), hash("b", b"1")].map(|it| it == first),
        [true, false, false]
    );
}

#[test]
fn a_sync_removes_what_its_earlier_versions_left_and_nothing_else() {
    let mut daemon = Daemon::new(StoreLimits::default());
    let first = daemon.put(1, &[("old/a", b"1"), ("logs/b", b"1"), ("c", b"1")]).content;
    let second = daemon.put(1, &[("c", b"2"), ("d.tmp", b"2")]).content;
    daemon.install(&first, &[]);
    write(&daemon.path("dest/logs/own"), b"");
    assert_eq!(daemon.install(&second, &["*.tmp"]).changed, Some(true));
    let is_there = |name| daemon.path("dest").join(name).exists();
    assert_eq!(["old", "logs/b", "d.tmp", "logs/own"].map(is_there), [false, false, false, true]);
    assert_eq!(fs::read(daemon.path("dest/c")).unwrap(), b"2");
    assert_eq!(daemon.install(&second, &["*.tmp"]).changed, Some(false));
}

#[test]
fn the_cache_evicts_the_oldest_that_is_neither_kept_nor_in_use() {
    let mut daemon =
        Daemon::new(StoreLimits { cache_bytes: 5 * MIB as u64 / 2, ..StoreLimits::default() });
    let put = |daemon: &mut Daemon, seed| daemon.put(u64::from(seed), &[("a", &noise(seed, MIB))]);
    let kept = put(&mut daemon, 1).content;
    assert_eq!(daemon.keep(&kept), FromStore::Stored(HeldCopy { id: kept.id, is_kept: true }));
    let _in_use = put(&mut daemon, 2);
    for seed in 3..=5 {
        put(&mut daemon, seed);
    }
    assert_eq!(daemon.ids(), [1, 2, 5]);
}

#[test]
fn a_keeper_refuses_when_it_is_full_and_finds_rot() {
    let limits = StoreLimits {
        kept_bytes: 3 * MIB as u64 / 2,
        scrub_every: Duration::from_millis(20),
        ..StoreLimits::default()
    };
    let mut daemon = Daemon::new(limits);
    let [first, second] =
        [1, 2].map(|seed| daemon.put(u64::from(seed), &[("a", &noise(seed, MIB))]).content);
    daemon.keep(&first);
    assert!(
        matches!(daemon.keep(&second), FromStore::CannotKeep { error, .. } if error.contains("it is full"))
    );

    let folder = daemon.store.lock().catalog.whole(first.id).unwrap().folder.clone();
    let pack = folder
        .read_dir()
        .unwrap()
        .flatten()
        .map(|it| it.path())
        .find(|it| it.extension().is_some())
        .unwrap();
    crate::os::write_at(&fs::File::options().write(true).open(pack).unwrap(), b"rot", 500_000)
        .unwrap();
    assert!(
        matches!(daemon.reports.recv().unwrap(), FromStore::Lacks { id, error: Some(_) } if id == first.id)
    );
    assert_eq!(daemon.ids(), [1, 2]);
}
