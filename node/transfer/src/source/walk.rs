//! Goes through a source depth first, and builds its manifest.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::Context;
use covey_chunking::{BadManifest, Builder, EntryId, Filter, Item, Manifest, Meta, Skip};

use super::look_up::{Content, Entry, LookUp, join, names};
use super::{Purpose, Stamp};
use crate::os::{self, Folder, Stat};

/// These bound what has been looked up and not yet listed, at each depth, to about 5 MB.
const NAMES_AT_ONCE: usize = 16 << 10;
const FOLDERS_AT_ONCE: usize = 32;

pub(super) struct Walk<'a> {
    root: &'a Path,
    filter: &'a Filter,
    purpose: Purpose,
    look_up: LookUp<'a>,
    builder: Builder,
    stamps: Vec<Stamp>,
    /// The folders on the way here that are listed only if something in them is, with their depths.
    unlisted: Vec<(usize, Entry)>,
    first_names: HashMap<(u64, u64), EntryId>,
}

/// An open folder, and where it is.
#[derive(Clone, Copy)]
struct Parent<'a> {
    folder: &'a Folder,
    path: &'a [u8],
    /// That of its entries.
    depth: usize,
}

impl<'a> Walk<'a> {
    pub(super) fn new(root: &'a Path, filter: &'a Filter, purpose: Purpose) -> Self {
        Self {
            root,
            filter,
            purpose,
            look_up: LookUp::new(filter, purpose),
            builder: Builder::default(),
            stamps: Vec::new(),
            unlisted: Vec::new(),
            first_names: HashMap::new(),
        }
    }

    pub(super) fn file(
        mut self,
        name: &[u8],
        file: &File,
        stat: Stat,
    ) -> anyhow::Result<(Manifest, Vec<Stamp>)> {
        let root = self.look_up.root(name, file, stat).with_context(|| self.cannot_read(b""))?;
        self.list(0, root)?;
        Ok((self.builder.finish()?, self.stamps))
    }

    pub(super) fn folder(
        mut self,
        name: &[u8],
        folder: &Folder,
        stat: Stat,
    ) -> anyhow::Result<(Manifest, Vec<Stamp>)> {
        let names = names(folder, Manifest::MAX_ENTRIES).with_context(|| self.cannot_read(b""))?;
        let root = self.look_up.root(name, folder.file(), stat);
        self.list(0, root.with_context(|| self.cannot_read(b""))?)?;
        self.visit_names(Parent { folder, path: b"", depth: 1 }, names)?;
        Ok((self.builder.finish()?, self.stamps))
    }

    fn visit_names(&mut self, parent: Parent, names: Option<Vec<Vec<u8>>>) -> anyhow::Result<()> {
        let names = names.ok_or(BadManifest::TooManyEntries).with_context(|| self.cannot_send())?;
        for names in names.chunks(NAMES_AT_ONCE) {
            let entries = self.look_up.entries(parent.folder, parent.path, names);
            self.visit_entries(parent, entries.with_context(|| self.cannot_read(parent.path))?)?;
        }
        Ok(())
    }

    fn visit_entries(&mut self, parent: Parent, entries: Vec<Entry>) -> anyhow::Result<()> {
        let is_folder = |entry: &Entry| matches!(entry.content, Ok(Content::Folder));
        let mut entries = entries.into_iter();
        let mut read_ahead = Vec::new().into_iter();
        while let Some(entry) = entries.next() {
            if !is_folder(&entry) {
                self.list_readable(parent, entry)?;
                continue;
            }
            if read_ahead.len() == 0 {
                let folders =
                    [&entry].into_iter().chain(entries.as_slice()).filter(|it| is_folder(it));
                let folders = Vec::from_iter(folders.map(|it| &it.name[..]).take(FOLDERS_AT_ONCE));
                read_ahead =
                    self.look_up.read_ahead(parent.folder, parent.path, &folders).into_iter();
            }
            self.descend(parent, entry, read_ahead.next().flatten())?;
        }
        Ok(())
    }

    /// `entries` are those of the folder, if they have been read ahead.
    fn descend(
        &mut self,
        parent: Parent,
        entry: Entry,
        entries: Option<Vec<Entry>>,
    ) -> anyhow::Result<()> {
        if parent.depth >= Manifest::MAX_DEPTH {
            return Err(BadManifest::TooDeep).with_context(|| self.cannot_send());
        }
        let open = || {
            let folder = parent.folder.enter(&entry.name)?;
            let names =
                if entries.is_none() { names(&folder, Manifest::MAX_ENTRIES)? } else { None };
            io::Result::Ok((folder, names))
        };
        let (folder, names) = match open() {
            Ok(opened) => opened,
            Err(error) => {
                return self.list_readable(parent, Entry { content: Err(error), ..entry });
            }
        };
        let path = join(parent.path, &entry.name);
        if self.filter.picks_files() {
            self.unlisted.push((parent.depth, entry));
        } else {
            self.list(parent.depth, entry)?;
        }
        let inner = Parent { folder: &folder, path: &path, depth: parent.depth + 1 };
        match entries {
            Some(entries) => self.visit_entries(inner, entries)?,
            None => self.visit_names(inner, names)?,
        }
        self.unlisted.pop();
        Ok(())
    }

    /// What cannot be read fails a push. A pull lists it as skipped.
    fn list_readable(&mut self, parent: Parent, entry: Entry) -> anyhow::Result<()> {
        match entry.content {
            // A push notices what has gone, by its folder's time.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) if self.purpose == Purpose::Push => {
                Err(error).with_context(|| self.cannot_read(&join(parent.path, &entry.name)))
            }
            _ => self.list(parent.depth, entry),
        }
    }

    fn list(
        &mut self,
        depth: usize,
        Entry { name, stat, mode, content }: Entry,
    ) -> anyhow::Result<()> {
        for (depth, folder) in std::mem::take(&mut self.unlisted) {
            self.list(depth, folder)?;
        }
        let mut stamp = Stamp::from(stat);
        let target;
        let item = match (content, self.first_names.get(&stat.id)) {
            (Ok(Content::File { .. }), Some(&first)) => Item::HardLink(first),
            (Ok(Content::File { extents, edge_digest }), None) => {
                stamp.edge_digest = edge_digest;
                Item::File { size_bytes: stat.size_bytes, extents }
            }
            (Ok(Content::Folder), _) => Item::Folder,
            (Ok(Content::Symlink(read)), _) => {
                target = read;
                Item::Symlink(&target)
            }
            (Ok(Content::Special), _) => Item::Skipped(Skip::Special),
            (Err(_), _) => Item::Skipped(Skip::Unreadable),
        };
        let has_other_names = matches!(item, Item::File { .. }) && stat.links > 1;
        let id = self.builder.push(depth, &name, Meta { mode, ..stat.meta }, item);
        let id = id.with_context(|| self.cannot_send())?;
        self.stamps.push(stamp);
        if has_other_names {
            self.first_names.insert(stat.id, id);
        }
        Ok(())
    }

    fn cannot_read(&self, path: &[u8]) -> String {
        format!("cannot read {}", self.root.join(os::name_of(path)).display())
    }

    fn cannot_send(&self) -> String {
        format!("cannot send {}", self.root.display())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_tree_that_threads_share_is_listed_whole_and_in_order() {
        let root = tempfile::tempdir().unwrap();
        let mut expected = vec![String::new()];
        for folder in 100..100 + FOLDERS_AT_ONCE + 9 {
            let files = if folder == 105 { 1100 } else { folder % 3 };
            let paths = (1000..1000 + files).map(|file| format!("{folder}/in/{file}"));
            fs::create_dir_all(root.path().join(format!("{folder}/in"))).unwrap();
            expected.extend([folder.to_string(), format!("{folder}/in")]);
            for path in paths.chain([format!("{folder}x")]) {
                fs::write(root.path().join(&path), "").unwrap();
                expected.push(path);
            }
        }
        let folder = Folder::open(root.path()).unwrap();
        let filter = Filter::new(&Default::default()).unwrap();
        let walk = Walk::new(root.path(), &filter, Purpose::Push);
        let (manifest, stamps) =
            walk.folder(b"", &folder, Stat::of(folder.file()).unwrap()).unwrap();
        let paths = manifest.ids().map(|id| String::from_utf8(manifest.path(id)).unwrap());
        assert_eq!(stamps.len(), expected.len());
        assert_eq!(Vec::from_iter(paths), expected);
    }
}
