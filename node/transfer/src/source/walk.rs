//! Lists what a source holds.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use anyhow::Context;
use covey_chunking::{BadManifest, Builder, EntryId, Filter, Item, Manifest, Meta, Skip};

use super::{Purpose, Stamp, edge_digest};
use crate::cursor::is_staging;
use crate::os::{self, Folder, Stat, Type, acl};

/// A smaller hole is not worth an entry. It is kept all the same, as zeros that are not written.
const MIN_HOLE_BYTES: u64 = 32 << 10;

/// An entry as it was found, and the mode that it is sent with.
#[derive(Clone, Copy)]
struct Found {
    stat: Stat,
    mode: u16,
}

impl Found {
    fn as_it_is(stat: Stat) -> Self {
        Self { stat, mode: stat.meta.mode }
    }

    /// An ACL is not sent, so its mask must not arrive as the rights of the entry's group.
    fn without_acl(folder: &Folder, name: &[u8], stat: Stat) -> io::Result<Self> {
        if stat.meta.mode & 0o070 == 0 || !matches!(stat.kind, Type::File | Type::Folder) {
            return Ok(Self::as_it_is(stat));
        }
        Ok(Self::without(os::attribute(folder, name, acl::ACCESS)?, stat))
    }

    fn file_without_acl(file: &File, stat: Stat) -> io::Result<Self> {
        Ok(Self::without(os::attribute_of(file, acl::ACCESS)?, stat))
    }

    fn without(acl: Option<Vec<u8>>, stat: Stat) -> Self {
        let mode = stat.meta.mode;
        Self { stat, mode: acl.map_or(mode, |acl| acl::mode_without(&acl, mode)) }
    }
}

pub(super) struct Walk<'a> {
    root: &'a Path,
    filter: &'a Filter,
    purpose: Purpose,
    /// Whether the user is root, who need not be asked about each file.
    reads_everything: bool,
    builder: Builder,
    stamps: Vec<Stamp>,
    /// The folders on the way here that are listed only if something in them is.
    unlisted: Vec<(usize, Vec<u8>, Found)>,
    first_names: HashMap<(u64, u64), EntryId>,
    /// The path from the root to the current entry.
    path: Vec<u8>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(root: &'a Path, filter: &'a Filter, purpose: Purpose) -> Self {
        Self {
            root,
            filter,
            purpose,
            reads_everything: os::HAS_MODES && os::own_uid() == 0,
            builder: Builder::default(),
            stamps: Vec::new(),
            unlisted: Vec::new(),
            first_names: HashMap::new(),
            path: Vec::new(),
        }
    }

    pub(super) fn file(
        mut self,
        name: &[u8],
        file: &File,
        stat: Stat,
    ) -> anyhow::Result<(Manifest, Vec<Stamp>)> {
        let extents = has_holes(stat).then(|| extents(file, stat));
        let found = Found::file_without_acl(file, stat).with_context(|| self.cannot_read())?;
        self.list(0, name, found, Item::File { size_bytes: stat.size_bytes, extents })?;
        if self.purpose == Purpose::Pull {
            self.stamps[0].edge_digest = edge_digest(file, stat.size_bytes);
        }
        Ok((self.builder.finish()?, self.stamps))
    }

    pub(super) fn folder(
        mut self,
        name: &[u8],
        folder: &Folder,
        stat: Stat,
    ) -> anyhow::Result<(Manifest, Vec<Stamp>)> {
        let found = Found::file_without_acl(folder.file(), stat);
        let names = names(folder).with_context(|| self.cannot_read())?;
        self.list(0, name, found.with_context(|| self.cannot_read())?, Item::Folder)?;
        self.contents(1, folder, names)?;
        Ok((self.builder.finish()?, self.stamps))
    }

    fn contents(
        &mut self,
        depth: usize,
        folder: &Folder,
        names: Option<Vec<Vec<u8>>>,
    ) -> anyhow::Result<()> {
        let parent_bytes = self.path.len();
        let names = if depth > Manifest::MAX_DEPTH {
            Err(BadManifest::TooDeep)
        } else {
            names.ok_or(BadManifest::TooManyEntries)
        };
        let names = names.with_context(|| self.cannot_send())?;
        for name in names.iter().filter(|name| !is_staging(name)) {
            if parent_bytes > 0 {
                self.path.push(b'/');
            }
            self.path.extend(name);
            self.entry(depth, folder, name)?;
            self.path.truncate(parent_bytes);
        }
        Ok(())
    }

    fn entry(&mut self, depth: usize, folder: &Folder, name: &[u8]) -> anyhow::Result<()> {
        let stat = match folder.stat(name) {
            Ok(Some(stat)) => stat,
            // What has gone since the listing is left out. A push notices, by its folder's time.
            Ok(None) => return Ok(()),
            // The entry's kind is unknown, so it is skipped only if the filter leaves out both
            // kinds.
            Err(_) if [false, true].iter().all(|&it| !self.filter.takes(&self.path, it)) => {
                return Ok(());
            }
            Err(_) if self.purpose == Purpose::Pull => {
                let stat = Stat::of(folder.file())?;
                let item = Item::Skipped(Skip::Unreadable);
                return self.list(depth, name, Found::as_it_is(stat), item).map(drop);
            }
            Err(error) => return Err(error).with_context(|| self.cannot_read()),
        };
        if !self.filter.takes(&self.path, stat.kind == Type::Folder) {
            return Ok(());
        }
        let found = match Found::without_acl(folder, name, stat) {
            Ok(found) => found,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(_) if self.purpose == Purpose::Pull => {
                let item = Item::Skipped(Skip::Unreadable);
                return self.list(depth, name, Found::as_it_is(stat), item).map(drop);
            }
            Err(error) => return Err(error).with_context(|| self.cannot_read()),
        };
        let mut target = Vec::new();
        let item = match stat.kind {
            Type::Folder => {
                match folder.enter(name).and_then(|inner| Ok((names(&inner)?, inner))) {
                    Ok((names, inner)) => return self.descend(depth, name, found, &inner, names),
                    Err(error) => Err(error),
                }
            }
            Type::File => self.file_item(folder, name, stat),
            Type::Symlink => folder.read_link(name).map(|read| {
                target = read;
                Item::Symlink(&target)
            }),
            Type::Special => Ok(Item::Skipped(Skip::Special)),
        };
        let item = match item {
            Err(_) if self.purpose == Purpose::Pull => Item::Skipped(Skip::Unreadable),
            item => item.with_context(|| self.cannot_read())?,
        };
        let is_file = matches!(item, Item::File { .. });
        let id = self.list(depth, name, found, item)?;
        if is_file && stat.links > 1 {
            self.first_names.insert(stat.id, id);
        }
        if is_file && self.purpose == Purpose::Pull {
            self.stamps[id as usize].edge_digest =
                folder.read(name).map_or(0, |file| edge_digest(&file, stat.size_bytes));
        }
        Ok(())
    }

    fn descend(
        &mut self,
        depth: usize,
        name: &[u8],
        found: Found,
        folder: &Folder,
        names: Option<Vec<Vec<u8>>>,
    ) -> anyhow::Result<()> {
        if self.filter.picks_files() {
            self.unlisted.push((depth, name.into(), found));
        } else {
            self.list(depth, name, found, Item::Folder)?;
        }
        self.contents(depth + 1, folder, names)?;
        self.unlisted.pop();
        Ok(())
    }

    fn file_item(&self, folder: &Folder, name: &[u8], stat: Stat) -> io::Result<Item<'static>> {
        if let Some(&first) = self.first_names.get(&stat.id) {
            return Ok(Item::HardLink(first));
        }
        if !self.reads_everything {
            folder.check_readable(name)?;
        }
        let extents = has_holes(stat).then(|| folder.read(name).map(|file| extents(&file, stat)));
        Ok(Item::File { size_bytes: stat.size_bytes, extents: extents.transpose()? })
    }

    fn list(
        &mut self,
        depth: usize,
        name: &[u8],
        found: Found,
        item: Item,
    ) -> anyhow::Result<EntryId> {
        for (depth, name, found) in std::mem::take(&mut self.unlisted) {
            self.list(depth, &name, found, Item::Folder)?;
        }
        self.stamps.push(found.stat.into());
        let meta = Meta { mode: found.mode, ..found.stat.meta };
        self.builder.push(depth, name, meta, item).with_context(|| self.cannot_send())
    }

    fn cannot_read(&self) -> String {
        format!("cannot read {}", self.root.join(os::name_of(&self.path)).display())
    }

    fn cannot_send(&self) -> String {
        format!("cannot send {}", self.root.display())
    }
}

fn names(folder: &Folder) -> io::Result<Option<Vec<Vec<u8>>>> {
    if folder.is_made_up() {
        return Err(io::Error::other("its files have no true size; send a copy of them"));
    }
    folder.names_up_to(Manifest::MAX_ENTRIES)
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
