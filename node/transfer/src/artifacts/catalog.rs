//! The artifacts on a store's disk, each in a folder of its own: the room that they take, and which to evict.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use covey_spec::ArtifactId;
use covey_types::JobId;

use super::content::{INDEX_FILE, PARTIAL_FILE};

/// An empty file, whose time is that of the last scrub.
pub(super) const KEPT_FILE: &str = "kept";
const TRASH_PREFIX: &str = "trash-";
/// The leader has a place in memory for each cached artifact.
const MAX_CACHED: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct StoreLimits {
    /// For the artifacts that are not kept. Those in use may take more.
    pub cache_bytes: u64,
    pub kept_bytes: u64,
    /// How often each kept artifact is read and verified.
    pub scrub_every: Duration,
}

impl Default for StoreLimits {
    fn default() -> Self {
        Self {
            cache_bytes: 10_000_000_000,
            kept_bytes: 100_000_000_000,
            scrub_every: Duration::from_secs(7 * 86_400),
        }
    }
}

pub(super) struct Entry {
    pub(super) folder: PathBuf,
    pub(super) id: ArtifactId,
    family: u64,
    pub(super) is_whole: bool,
    pub(super) is_kept: bool,
    /// Each file's size. A pack has the same name in every entry that shares it.
    files: Vec<(String, u64)>,
    used_at: SystemTime,
    /// It is not evicted before then.
    held_until: Option<Instant>,
}

pub(super) struct Catalog {
    root: PathBuf,
    entries: Vec<Entry>,
}

impl Entry {
    /// `None` unless the folder has an artifact, or part of one.
    fn read(folder: PathBuf) -> Option<Self> {
        let own_name = folder.file_name()?.to_str()?.to_owned();
        let mut numbers = own_name.split('-').map(|part| u64::from_str_radix(part, 16).ok());
        let (id, family) = (JobId(numbers.next()??), numbers.next()??);
        let index = [INDEX_FILE, PARTIAL_FILE]
            .into_iter()
            .find_map(|name| folder.join(name).metadata().ok())?;
        let sized = |file: fs::DirEntry| {
            let name = file.file_name().into_string().ok()?;
            let name = if name.ends_with(super::packs::PACK_SUFFIX) {
                name
            } else {
                format!("{own_name}/{name}")
            };
            Some((name, file.metadata().ok()?.len()))
        };
        Some(Self {
            is_whole: folder.join(INDEX_FILE).exists(),
            is_kept: folder.join(KEPT_FILE).exists(),
            files: folder.read_dir().ok()?.flatten().filter_map(sized).collect(),
            used_at: index.modified().ok()?,
            held_until: None,
            folder,
            id,
            family,
        })
    }

    pub(super) fn touch(&mut self) {
        self.used_at = SystemTime::now();
        _ = File::options()
            .write(true)
            .open(self.folder.join(INDEX_FILE))
            .and_then(|it| it.set_modified(self.used_at));
    }
}

impl Catalog {
    /// Nothing is created until an artifact arrives.
    pub(super) fn open(root: PathBuf) -> Self {
        let mut catalog = Self { root, entries: Vec::new() };
        for file in catalog.root.read_dir().into_iter().flatten().flatten() {
            catalog.add(file.path());
        }
        catalog
    }

    pub(super) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(super) fn whole(&mut self, id: ArtifactId) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|it| it.id == id && it.is_whole)
    }

    pub(super) fn hold(&mut self, id: ArtifactId, until: Instant) {
        self.whole(id).into_iter().for_each(|entry| entry.held_until = Some(until));
    }

    /// A later version may be awaiting its wave, and stays held.
    pub(super) fn end_holds_up_to(&mut self, id: ArtifactId, family: u64) {
        for entry in self.entries.iter_mut().filter(|it| it.family == family && it.id <= id) {
            entry.held_until = None;
        }
    }

    /// The version that a new one of this family is likeliest to share bytes with: the newest before it, or else the oldest after.
    pub(super) fn base_for(&self, id: ArtifactId, family: u64) -> Option<ArtifactId> {
        let others =
            self.entries.iter().filter(|it| it.is_whole && it.family == family && it.id != id);
        others.map(|it| it.id).min_by_key(|other| (*other > id, other.0.abs_diff(id.0)))
    }

    /// What is left of this artifact or, failing that, of an interrupted one of its family.
    pub(super) fn partial_for(&self, id: ArtifactId, family: u64) -> Option<PathBuf> {
        let partial = self.entries.iter().filter(|it| !it.is_whole && it.family == family);
        partial.max_by_key(|it| (it.id == id, it.is_kept, it.used_at)).map(|it| it.folder.clone())
    }

    /// Makes the folder for an artifact that is about to arrive. It is no entry until it is added.
    pub(super) fn make_folder(&self, id: ArtifactId, family: u64) -> anyhow::Result<PathBuf> {
        let folder = self.root.join(format!(
            "{:016x}-{family:016x}-{:08x}",
            id.0,
            covey_base::random_u64() as u32
        ));
        covey_base::disk::create_private_folder(&self.root)?;
        covey_base::disk::create_private_folder(&folder)?;
        Ok(folder)
    }

    /// A folder with no index is deleted. A whole artifact takes the place of any part of it.
    pub(super) fn add(&mut self, folder: PathBuf) {
        let entry = Entry::read(folder.clone()).filter(|new| self.whole(new.id).is_none());
        let Some(entry) = entry else { return delete(&folder) };
        self.remove_where(|old| {
            old.id == entry.id && (entry.is_whole || !(old.is_kept || entry.is_kept))
        });
        self.entries.push(entry);
    }

    /// Returns false unless the folder had a whole artifact.
    pub(super) fn mark_damaged(&mut self, folder: &Path) -> bool {
        let Some(entry) = self.entries.iter_mut().find(|it| it.folder == folder && it.is_whole)
        else {
            return false;
        };
        entry.is_whole = false;
        _ = fs::rename(folder.join(INDEX_FILE), folder.join(PARTIAL_FILE));
        true
    }

    pub(super) fn unkeep(&mut self, id: ArtifactId) -> io::Result<()> {
        for entry in self.entries.iter_mut().filter(|it| it.id == id && it.is_kept) {
            fs::remove_file(entry.folder.join(KEPT_FILE))?;
            entry.is_kept = false;
        }
        Ok(())
    }

    pub(super) fn remove_where(&mut self, is_chosen: impl Fn(&Entry) -> bool) {
        self.entries.extract_if(.., |it| is_chosen(it)).for_each(|it| delete(&it.folder));
    }

    /// The room that these entries take, with a pack that several share counted once.
    pub(super) fn bytes_of(&self, is_chosen: impl Fn(&Entry) -> bool) -> u64 {
        let files = self.entries.iter().filter(|it| is_chosen(it)).flat_map(|it| &it.files);
        BTreeMap::from_iter(files.map(|(name, bytes)| (name, bytes))).into_values().sum()
    }

    pub(super) fn cached_bytes(&self) -> u64 {
        self.bytes_of(|_| true) - self.bytes_of(|it| it.is_kept)
    }

    /// Removes the cached entries that were used longest ago, until the rest fit. Returns the whole artifacts among them.
    pub(super) fn evict_to(
        &mut self,
        most_bytes: u64,
        in_use: &BTreeSet<ArtifactId>,
    ) -> Vec<ArtifactId> {
        let mut evicted = Vec::new();
        while self.cached_bytes() > most_bytes
            || self.entries.iter().filter(|it| !it.is_kept).count() > MAX_CACHED
        {
            let is_free = |it: &&Entry| {
                !it.is_kept
                    && !in_use.contains(&it.id)
                    && it.held_until.is_none_or(|until| until < Instant::now())
            };
            let Some(oldest) = self.entries.iter().filter(is_free).min_by_key(|it| it.used_at)
            else {
                break;
            };
            evicted.extend(oldest.is_whole.then_some(oldest.id));
            let folder = oldest.folder.clone();
            self.remove_where(|it| it.folder == folder);
        }
        evicted
    }

    /// `None` if that is not known.
    pub(super) fn free_bytes(&self) -> Option<u64> {
        covey_base::disk_space(self.root.parent()?).ok().map(|space| space.free_bytes)
    }
}

/// Freeing a large file takes a while, so that is left to another thread. What a crash leaves is deleted at the next start.
fn delete(folder: &Path) {
    let trash = folder.with_file_name(format!("{TRASH_PREFIX}{:016x}", covey_base::random_u64()));
    let doomed = if fs::rename(folder, &trash).is_ok() { trash } else { folder.into() };
    _ = std::thread::Builder::new().name("delete".into()).spawn(|| fs::remove_dir_all(doomed));
}
