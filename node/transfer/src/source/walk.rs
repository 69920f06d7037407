//! Goes through a source depth first, and builds its manifest.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, ensure};
use covey_chunking::{
    ArchiveBuilder, BadManifest, Builder, EntryId, Filter, Item, Manifest, Meta, Rights, Skip,
};
use covey_spec::ReadOptions;

use super::look_up::{Content, Entry, LookUp, names};
use super::{Purpose, Stamp, shown};
use crate::archive::{self, Holder};
use crate::cursor::{Member, Members, join};
use crate::os::{self, Folder, Stat};

/// A smaller hole is not worth an entry. It is kept all the same, as zeros that are not written.
const MIN_HOLE_BYTES: u64 = 32 << 10;
/// The sizes of a batch of look-ups. They hold the entries that wait to be listed, at each depth, to about 5 MB.
const NAMES_AT_ONCE: usize = 16 << 10;
const FOLDERS_AT_ONCE: usize = 32;

pub(super) struct Walk<'a> {
    root: &'a Path,
    filter: &'a Filter,
    purpose: Purpose,
    look_up: LookUp<'a>,
    builder: Builder,
    read_options: ReadOptions,
    /// Stays empty unless an archive is wanted.
    archive: ArchiveBuilder,
    stamps: Vec<Stamp>,
    /// The folders on the way here that are listed only if something in them is, with their depths.
    unlisted: Vec<(usize, Entry, Rights)>,
    first_names: HashMap<(u64, u64), EntryId>,
}

/// An open folder, and where it is.
#[derive(Clone, Copy)]
struct Parent<'a> {
    folder: &'a Folder,
    path: &'a [u8],
    /// The depth of the folder's entries.
    depth: usize,
}

enum Contents {
    ReadAhead(Vec<Entry>),
    /// `None` if there are too many.
    Names(Option<Vec<Vec<u8>>>),
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        root: &'a Path,
        filter: &'a Filter,
        read_options: ReadOptions,
        purpose: Purpose,
    ) -> Self {
        Self {
            root,
            filter,
            purpose,
            look_up: LookUp::new(filter, read_options.archive, purpose),
            read_options,
            archive: ArchiveBuilder::default(),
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
        let extents = has_holes(stat).then(|| extents(file, stat));
        self.list_root(name, file, stat, Item::File { size_bytes: stat.size_bytes, extents })?;
        self.finish()
    }

    pub(super) fn folder(
        mut self,
        name: &[u8],
        folder: &Folder,
        stat: Stat,
    ) -> anyhow::Result<(Manifest, Vec<Stamp>)> {
        let names = names(folder, Manifest::MAX_ENTRIES).with_context(|| self.cannot_read(b""))?;
        self.list_root(name, folder.file(), stat, Item::Folder)?;
        self.visit_names(Parent { folder, path: b"", depth: 1 }, names)?;
        self.finish()
    }

    /// `stat` is that of any folder. It fills the root's place, which nothing looks at.
    pub(super) fn several(
        mut self,
        members: &Members,
        stat: Stat,
    ) -> anyhow::Result<(Manifest, Vec<Stamp>)> {
        self.builder = Builder::for_several_sources();
        let stat = Stat { meta: Meta::default(), ..stat };
        let root = Entry {
            name: Vec::new(),
            sent_as: None,
            stat,
            mode: 0,
            has_attributes: false,
            content: Ok(Content::Folder),
        };
        self.list(0, &root, Rights::default(), Item::Folder)?;
        for (sent_as, Member { folder, name }) in &members.by_name {
            let (path, folder) = &members.folders[*folder];
            let cannot_read = || format!("cannot read {}", path.join(os::name_of(name)).display());
            let Some(entry) =
                self.look_up.entry(folder, sent_as, name).with_context(cannot_read)?
            else {
                // No folder's time would show that it has gone.
                let is_there = !folder.stat(name).is_ok_and(|it| it.is_none());
                ensure!(
                    is_there || self.purpose != Purpose::Push,
                    "{}: it has just been removed",
                    cannot_read()
                );
                continue;
            };
            let entry = Entry { sent_as: Some(sent_as.clone()), ..entry };
            let parent = Parent { folder, path: b"", depth: 1 };
            match entry.content {
                Ok(Content::Folder) => self.descend(parent, entry, None)?,
                _ => self.list_leaf(parent, entry)?,
            }
        }
        self.finish()
    }

    fn list_root(
        &mut self,
        name: &[u8],
        file: &File,
        stat: Stat,
        item: Item,
    ) -> anyhow::Result<()> {
        let root = self.look_up.root(name, file, stat).with_context(|| self.cannot_read(b""))?;
        let rights = rights_of(&root, Holder::Open(file)).with_context(|| self.cannot_read(b""))?;
        self.list(0, &root, rights, item)
    }

    fn finish(self) -> anyhow::Result<(Manifest, Vec<Stamp>)> {
        let mut archive = self.read_options.archive.then(|| self.archive.finish());
        if let Some(archive) = archive.as_mut().filter(|_| !self.read_options.numeric_ids) {
            archive::add_names(archive)?;
        }
        Ok((self.builder.finish_with(archive)?, self.stamps))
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
                self.list_leaf(parent, entry)?;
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
            let contents = match entries {
                Some(entries) => Contents::ReadAhead(entries),
                None => Contents::Names(names(&folder, Manifest::MAX_ENTRIES)?),
            };
            let rights = rights_of(&entry, Holder::Open(folder.file()))?;
            io::Result::Ok((folder, rights, contents))
        };
        let (folder, rights, contents) = match open() {
            Ok(opened) => opened,
            Err(error) => return self.list_unreadable(parent, &entry, error),
        };
        let path = join(parent.path, entry.sent_name());
        if self.filter.picks_files() {
            self.unlisted.push((parent.depth, entry, rights));
        } else {
            self.list(parent.depth, &entry, rights, Item::Folder)?;
        }
        let inner = Parent { folder: &folder, path: &path, depth: parent.depth + 1 };
        match contents {
            Contents::ReadAhead(entries) => self.visit_entries(inner, entries)?,
            Contents::Names(names) => self.visit_names(inner, names)?,
        }
        self.unlisted.pop();
        Ok(())
    }

    fn list_leaf(&mut self, parent: Parent, entry: Entry) -> anyhow::Result<()> {
        let Entry { name, stat, .. } = &entry;
        let mut target = Vec::new();
        let item = match (&entry.content, self.first_names.get(&stat.id)) {
            (Ok(_), Some(&first)) => Ok(Item::HardLink(first)),
            (Ok(Content::File { .. }), None) => has_holes(*stat)
                .then(|| parent.folder.read(name).map(|file| extents(&file, *stat)))
                .transpose()
                .map(|extents| Item::File { size_bytes: stat.size_bytes, extents }),
            (Ok(Content::Symlink), _) => parent.folder.read_link(name).map(|read| {
                target = read;
                Item::Symlink(&target)
            }),
            (Ok(Content::Folder), _) => Ok(Item::Folder),
            (&Ok(Content::Special(special)), _) if self.read_options.archive => {
                Ok(Item::Special(special))
            }
            (Ok(Content::Special(_)), _) => Ok(Item::Skipped(Skip::Special)),
            (Err(error), _) => Err(io::Error::new(error.kind(), error.to_string())),
        };
        match item
            .and_then(|item| Ok((rights_of(&entry, Holder::Named(parent.folder, name))?, item)))
        {
            Ok((rights, item)) => self.list(parent.depth, &entry, rights, item),
            Err(error) => self.list_unreadable(parent, &entry, error),
        }
    }

    /// What cannot be read fails a push, and a pull lists it as skipped. What has gone is left out, as it would have been a moment later.
    fn list_unreadable(
        &mut self,
        parent: Parent,
        entry: &Entry,
        error: io::Error,
    ) -> anyhow::Result<()> {
        // The error does not show that: a mount point whose mount fails is not found either.
        if parent.folder.stat(&entry.name).is_ok_and(|now| now.is_none()) {
            return Ok(());
        }
        match self.purpose {
            Purpose::Push | Purpose::LivePush => {
                Err(error).with_context(|| self.cannot_read(&join(parent.path, entry.sent_name())))
            }
            Purpose::Pull | Purpose::PullToStdout => {
                self.list(parent.depth, entry, Rights::default(), Item::Skipped(Skip::Unreadable))
            }
        }
    }

    fn list(
        &mut self,
        depth: usize,
        entry: &Entry,
        rights: Rights,
        item: Item,
    ) -> anyhow::Result<()> {
        for (depth, folder, rights) in std::mem::take(&mut self.unlisted) {
            self.list(depth, &folder, rights, Item::Folder)?;
        }
        let &Entry { stat, mode, .. } = entry;
        let is_file = matches!(item, Item::File { .. });
        let may_be_linked_to = is_file
            || (self.read_options.archive && matches!(item, Item::Symlink(_) | Item::Special(_)));
        if self.read_options.archive {
            self.archive.push(rights).with_context(|| self.cannot_send())?;
        }
        let id = self.builder.push(depth, entry.sent_name(), Meta { mode, ..stat.meta }, item);
        let id = id.with_context(|| self.cannot_send())?;
        let mut stamp = Stamp::from(stat);
        if is_file && let Ok(Content::File { edge_digest }) = entry.content {
            stamp.edge_digest = edge_digest;
        }
        self.stamps.push(stamp);
        if may_be_linked_to && stat.links > 1 {
            self.first_names.insert(stat.id, id);
        }
        Ok(())
    }

    fn cannot_read(&self, path: &[u8]) -> String {
        format!("cannot read {}", self.root.join(os::name_of(path)).display())
    }

    fn cannot_send(&self) -> String {
        format!("cannot send {}", shown(self.root))
    }
}

fn rights_of(entry: &Entry, holder: Holder) -> io::Result<Rights> {
    let attributes = if entry.has_attributes { holder.read_all()? } else { Default::default() };
    Ok(Rights::new(entry.stat.uid, entry.stat.gid, &attributes))
}

fn has_holes(stat: Stat) -> bool {
    stat.allocated_bytes + 4096 <= stat.size_bytes
}

fn extents(file: &File, stat: Stat) -> Vec<Range<u64>> {
    let mut extents = Vec::<Range<u64>>::new();
    for data in os::data_in(file, 0..stat.size_bytes) {
        match extents.last_mut() {
            Some(last) if data.start - last.end < MIN_HOLE_BYTES => last.end = data.end,
            _ => extents.push(data),
        }
    }
    extents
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
        let walk = Walk::new(root.path(), &filter, ReadOptions::default(), Purpose::Push);
        let (manifest, stamps) =
            walk.folder(b"", &folder, Stat::of(folder.file()).unwrap()).unwrap();
        let paths = manifest.ids().map(|id| String::from_utf8(manifest.path(id)).unwrap());
        assert_eq!(stamps.len(), expected.len());
        assert_eq!(Vec::from_iter(paths), expected);
    }

    #[test]
    fn an_entry_that_is_not_found_is_left_out_only_if_it_has_gone() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("mount")).unwrap();
        let folder = Folder::open(root.path()).unwrap();
        let filter = Filter::new(&Default::default()).unwrap();
        let mut walk = Walk::new(root.path(), &filter, ReadOptions::default(), Purpose::Push);
        let entry = walk.look_up.entries(&folder, b"", &[b"mount".into()]).unwrap().remove(0);
        let parent = Parent { folder: &folder, path: b"", depth: 1 };
        assert!(walk.list_unreadable(parent, &entry, io::ErrorKind::NotFound.into()).is_err());
        fs::remove_dir(root.path().join("mount")).unwrap();
        assert!(walk.list_unreadable(parent, &entry, io::ErrorKind::NotFound.into()).is_ok());
    }
}
