//! Looks up the entries of a large tree on several threads, for a caller that goes through them in order.

use std::io;
use std::ops::Range;

use covey_chunking::{EntryId, Kind, Manifest};

use crate::cursor::{Cursor, RootEntry};
use crate::os::{Stat, Type};
use crate::parallel::map_shares;

/// At about 100 bytes each, this many entries are looked up at once.
const BATCH_ENTRIES: EntryId = 16 << 10;
/// Fewer entries take less time than starting a thread does.
const MIN_ENTRIES_PER_THREAD: usize = 1024;
const MAX_THREADS: usize = 8;

pub(crate) struct StatAhead<'a> {
    root_entry: &'a RootEntry,
    manifest: &'a Manifest,
    cursor: Cursor<'a>,
    batch: Range<EntryId>,
    /// For each entry of the batch, what its look-up gave. `None` where that failed or was left out.
    found: Vec<Option<Option<Stat>>>,
}

impl<'a> StatAhead<'a> {
    pub(crate) fn new(root_entry: &'a RootEntry, manifest: &'a Manifest) -> Self {
        let cursor = Cursor::new(root_entry, manifest);
        // The root is looked up by itself, since nothing else is if it is missing.
        Self { root_entry, manifest, cursor, batch: 0..1, found: Vec::new() }
    }

    /// Like [`Cursor::stat`]. No `id` may be below an earlier one.
    pub(crate) fn stat(&mut self, id: EntryId) -> io::Result<Option<Stat>> {
        if id >= self.batch.end {
            self.batch = id..self.manifest.ids().end.min(id + BATCH_ENTRIES);
            self.found = self.look_up_batch();
        }
        match self.found.get((id - self.batch.start) as usize) {
            Some(&Some(found)) => Ok(found),
            _ => self.cursor.stat(id),
        }
    }

    fn look_up_batch(&self) -> Vec<Option<Option<Stat>>> {
        let wanted = (self.batch.len() / MIN_ENTRIES_PER_THREAD).min(MAX_THREADS);
        if wanted < 2 {
            return Vec::new();
        }
        let threads = covey_base::core_count().min(wanted);
        let (root_entry, manifest) = (self.root_entry, self.manifest);
        map_shares(self.batch.clone(), threads, |ids| look_up(root_entry, manifest, ids)).concat()
    }
}

/// Leaves out whatever is in a folder that is missing or cannot be entered.
fn look_up(
    root_entry: &RootEntry,
    manifest: &Manifest,
    ids: Range<EntryId>,
) -> Vec<Option<Option<Stat>>> {
    let mut cursor = Cursor::new(root_entry, manifest);
    let mut skip_until = 0;
    let look_up_one = |id| {
        if id < skip_until {
            return None;
        }
        let entry = manifest.entry(id);
        let found = cursor.stat(id).ok();
        let is_folder = found.flatten().is_some_and(|stat| stat.kind == Type::Folder);
        if found.is_none() {
            skip_until = manifest.after(entry.parent);
        } else if matches!(entry.kind, Kind::Folder { .. }) && !is_folder {
            skip_until = manifest.after(id);
        }
        found
    };
    ids.map(look_up_one).collect()
}

#[cfg(test)]
mod tests {
    use covey_chunking::{Builder, Item, Meta};

    use super::*;
    use crate::os::Folder;

    #[test]
    fn it_finds_what_a_cursor_does_also_where_folders_and_files_are_missing() {
        let root = tempfile::tempdir().unwrap();
        let mut builder = Builder::default();
        builder.push(0, b"", Meta::default(), Item::Folder).unwrap();
        for folder in 10..50 {
            let path = root.path().join(folder.to_string());
            builder.push(1, folder.to_string().as_bytes(), Meta::default(), Item::Folder).unwrap();
            match folder % 3 {
                0 => {}
                1 => std::fs::create_dir(&path).unwrap(),
                _ => std::fs::write(&path, "not a folder").unwrap(),
            }
            for name in (100..600).map(|number| number.to_string()) {
                let file = Item::File { size_bytes: 0, extents: None };
                builder.push(2, name.as_bytes(), Meta::default(), file).unwrap();
                if folder % 3 == 1 && name.ends_with('7') {
                    std::fs::write(path.join(name), "").unwrap();
                }
            }
        }
        let manifest = builder.finish().unwrap();
        let root_entry = RootEntry::new(Folder::open(root.path()).unwrap(), b".");
        let mut ahead = StatAhead::new(&root_entry, &manifest);
        let mut cursor = Cursor::new(&root_entry, &manifest);
        for id in manifest.ids() {
            let [found, expected] = [ahead.stat(id), cursor.stat(id)];
            assert_eq!(found.map_err(|it| it.kind()), expected.map_err(|it| it.kind()), "{id}");
        }
    }
}
