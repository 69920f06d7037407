//! One end of one transfer's use of the index: what is remembered of its tree, and what it learns.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock};

use covey_base::frame;
use covey_chunking::{EntryId, FilterRules, Payload, PieceHash, PieceIndex};
use covey_swarm::HashBook;

use super::ctime::{make_stable, wait_for_tick};
use super::table::{self, BootId, Table, Version};
use super::{HashIndex, Store};
use crate::os::{self, Stat};

/// A payload below both of these is read about as quickly as its index is.
const MIN_BYTES: u64 = 1 << 20;
const MIN_ENTRIES: usize = 256;

pub(crate) struct TreeIndex {
    /// `None` if the tree is not indexed.
    place: Option<Place>,
    files: Mutex<Vec<FileState>>,
    table: OnceLock<Table>,
    /// Whether each device's file system keeps ctime.
    devices: Mutex<HashMap<u64, bool>>,
}

struct Place {
    store: Store,
    name: blake3::Hash,
    boot: BootId,
    rehash: bool,
}

#[derive(Clone, Copy)]
enum FileState {
    Untrusted,
    /// The file had this version when the transfer began.
    Listed(Version),
    /// Every byte that the transfer has taken for the file's is of this version.
    Trusted(Version),
}

impl TreeIndex {
    /// `root` is the tree's path, with no symlink in it, and `near` is open on its file system.
    pub(crate) fn new(
        index: &HashIndex,
        (root, near): (&Path, &File),
        rules: &FilterRules,
        payload: &Payload,
    ) -> Self {
        let mut devices = HashMap::new();
        let entries = payload.manifest().ids().len();
        let is_worth_it = payload.descriptor().data_bytes >= MIN_BYTES || entries >= MIN_ENTRIES;
        let place = index.store.clone().filter(|_| is_worth_it).and_then(|store| {
            let stat = Stat::of(near).ok().filter(|_| os::keeps_ctime(near))?;
            devices.insert(stat.id.0, true);
            let root = PathBuf::from_iter(root.components());
            // Each user has their own, since hashes tell of bytes that another may not read.
            let tree = (os::own_uid(), root.as_os_str().as_encoded_bytes(), rules);
            let name = blake3::hash(&frame::encode(&tree));
            Some(Place { store, name, boot: os::boot_id()?, rehash: index.rehash })
        });
        let files = vec![FileState::Untrusted; if place.is_some() { entries } else { 0 }];
        Self { place, files: files.into(), table: OnceLock::new(), devices: devices.into() }
    }

    pub(crate) fn list(&self, id: EntryId, version: Version) {
        self.set(id, FileState::Listed(version));
    }

    /// Looks up the files that have been listed.
    pub(crate) fn load(&self, payload: &Payload) {
        let Some(place) = &self.place else { return };
        if place.rehash {
            // The job may find a wrong hash, and then end without saving the right one.
            return place.store.remove(place.name);
        }
        let bytes = place.store.load(place.name);
        let files = self.files();
        let version_of = |id| files[id as usize].version();
        self.table.get_or_init(|| Table::new(bytes, payload, place.boot, version_of));
    }

    /// The hash that a piece had when its files last had the versions that were listed.
    pub(crate) fn remembered(&self, piece: PieceIndex) -> Option<PieceHash> {
        self.table.get()?.hash(piece)
    }

    /// The pieces of the large file, or of the pack, that a remembered piece belongs to.
    pub(crate) fn run(&self, piece: PieceIndex) -> Option<Range<PieceIndex>> {
        self.table.get()?.run(piece).map(|(pieces, _)| pieces.clone())
    }

    /// Notes that the transfer has used a piece's remembered hash, in place of reading it.
    pub(crate) fn note_used(&self, payload: &Payload, piece: PieceIndex) {
        let mut files = self.files();
        for segment in payload.segments(piece) {
            files[segment.entry as usize].trust();
        }
    }

    /// Call this before each read of a listed file whose bytes are hashed or compared.
    pub(crate) fn before_read(&self, id: EntryId, file: &File) {
        let Some(state) = self.files().get(id as usize).copied() else { return };
        let Some(listed) = state.version() else { return };
        let is_stable = |stat: &Stat| {
            let keeps_ctime =
                *self.devices().entry(stat.id.0).or_insert_with(|| os::keeps_ctime(file));
            keeps_ctime && make_stable(file, stat, os::file_clock_ns())
        };
        let unchanged = Stat::of(file).ok().filter(|stat| Version::of(stat) == listed);
        if unchanged.is_some_and(|stat| state.trusted().is_some() || is_stable(&stat)) {
            self.files()[id as usize].trust();
        } else {
            self.distrust(id);
        }
    }

    /// Trusts a file that this transfer has written, and that no one else can write to
    /// until this returns.
    pub(crate) fn trust_written(&self, id: EntryId, stat: &Stat) {
        let keeps_ctime = self.devices().get(&stat.id.0) == Some(&true);
        if keeps_ctime && wait_for_tick(stat) {
            self.set(id, FileState::Trusted(Version::of(stat)));
        }
    }

    pub(crate) fn distrust(&self, id: EntryId) {
        self.set(id, FileState::Untrusted);
    }

    pub(super) fn trusted(&self, id: EntryId) -> Option<Version> {
        self.files().get(id as usize)?.trusted()
    }

    /// Replaces what is remembered of the tree with the hashes of its trusted files.
    pub(crate) fn save(&self, payload: &Payload, book: &HashBook) {
        let Some(Place { store, name, boot, .. }) = &self.place else { return };
        let files = self.files();
        let version_of = |id| files[id as usize].trusted();
        let bytes = table::encode(payload, *boot, version_of, |piece| book.hash(piece));
        drop(files);
        let loaded = self.table.get().map(Table::bytes);
        if let Some(bytes) = bytes.filter(|bytes| Some(&bytes[..]) != loaded) {
            store.save(*name, bytes);
        }
    }

    /// Forgets the tree, since a remembered hash has turned out to be wrong.
    pub(crate) fn forget(&self) {
        self.files().fill(FileState::Untrusted);
        if let Some(Place { store, name, .. }) = &self.place {
            store.remove(*name);
        }
    }

    fn set(&self, id: EntryId, state: FileState) {
        if let Some(file) = self.files().get_mut(id as usize) {
            *file = state;
        }
    }

    fn devices(&self) -> MutexGuard<'_, HashMap<u64, bool>> {
        self.devices.lock().expect("no holder panics")
    }

    fn files(&self) -> MutexGuard<'_, Vec<FileState>> {
        self.files.lock().expect("no holder panics")
    }
}

impl FileState {
    fn version(self) -> Option<Version> {
        match self {
            Self::Listed(version) | Self::Trusted(version) => Some(version),
            Self::Untrusted => None,
        }
    }

    fn trusted(self) -> Option<Version> {
        match self {
            Self::Trusted(version) => Some(version),
            Self::Listed(_) | Self::Untrusted => None,
        }
    }

    fn trust(&mut self) {
        if let Self::Listed(version) = *self {
            *self = Self::Trusted(version);
        }
    }
}
