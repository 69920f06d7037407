//! Digests of how each file stood, at the destination and in staging, that show whether it was touched.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use covey_chunking::{EntryId, Manifest};

use crate::os::Stat;

pub(super) struct Marks(Box<[Mark]>);

#[derive(Default)]
struct Mark {
    old: AtomicU64,
    staged: AtomicU64,
}

impl Marks {
    pub(super) fn new(manifest: &Manifest) -> Self {
        Self(manifest.ids().map(|_| Mark::default()).collect())
    }

    /// Notes how the destination's file stood before its bytes were looked at.
    pub(super) fn note_old(&self, id: EntryId, stat: Stat) {
        self.0[id as usize].old.store(old_digest(stat), Relaxed);
    }

    pub(super) fn matches_old(&self, id: EntryId, stat: Stat) -> bool {
        self.0[id as usize].old.load(Relaxed) == old_digest(stat)
    }

    /// Notes which file a large one is staged in.
    pub(super) fn note_unfinished(&self, id: EntryId, file: &File) -> io::Result<()> {
        self.0[id as usize].staged.store(unfinished_digest(file)?, Relaxed);
        Ok(())
    }

    pub(super) fn matches_unfinished(&self, id: EntryId, file: &File) -> io::Result<bool> {
        Ok(self.0[id as usize].staged.load(Relaxed) == unfinished_digest(file)?)
    }

    /// Notes how a staged file stands once it is finished.
    pub(super) fn note_finished(&self, id: EntryId, stat: Stat) {
        self.0[id as usize].staged.store(finished_digest(stat), Relaxed);
    }

    pub(super) fn matches_finished(&self, id: EntryId, stat: Stat) -> bool {
        self.0[id as usize].staged.load(Relaxed) == finished_digest(stat)
    }
}

fn old_digest(stat: Stat) -> u64 {
    digest((stat.id, stat.size_bytes, stat.changed_ns))
}

/// This digest has no time of last change, since the commit itself links files and gives them their owners.
fn finished_digest(stat: Stat) -> u64 {
    digest((stat.id, stat.size_bytes, stat.meta.modified_seconds, stat.meta.modified_nanos))
}

/// The time of birth tells a file from a later one that has been given its inode's number.
fn unfinished_digest(file: &File) -> io::Result<u64> {
    let stat = Stat::of(file)?;
    Ok(digest((stat.id, stat.size_bytes, file.metadata()?.created().ok())))
}

fn digest(seen: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(seen)
}
