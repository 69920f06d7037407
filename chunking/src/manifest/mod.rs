//! The list of what a payload holds: one file, or a folder and all that is in it.
//!
//! An entry has a parent and a name, and never a path. Since a parent is always an earlier folder
//! and a name is always one component, no manifest can describe a place outside its root.

mod archive;
mod codec;
mod records;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::archive::{Account, Archive, ArchiveBuilder, Rights};

/// An entry's place in the list. The root is 0, and a folder's contents follow it.
pub type EntryId = u32;

const MAX_NAME_BYTES: usize = 1024;
const MAX_TARGET_BYTES: usize = 4096;
const MAX_FILE_BYTES: u64 = i64::MAX as u64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    entries: Vec<Entry>,
    /// Every name, each link's followed by its target.
    text: Vec<u8>,
    /// Where each sparse file has data.
    extents: BTreeMap<EntryId, Vec<Range<u64>>>,
    archive: Option<Archive>,
    has_several_sources: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub parent: EntryId,
    pub meta: Meta,
    pub kind: Kind,
    name_at: u32,
    name_bytes: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    pub mode: u16,
    pub modified_seconds: i64,
    pub modified_nanos: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A folder, whose contents are the entries up to `end`.
    Folder {
        end: EntryId,
    },
    File {
        size_bytes: u64,
    },
    Symlink {
        target_bytes: u16,
    },
    HardLink {
        to: EntryId,
    },
    Skipped(Skip),
    Special(Special),
}

/// A FIFO, a socket or a device. Only an archive has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Special {
    Fifo,
    Socket,
    Character { major: u16, minor: u32 },
    Block { major: u16, minor: u32 },
}

/// Why something at the source is not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Skip {
    /// A socket, device or FIFO.
    Special,
    Unreadable,
}

/// What an entry is, as it is given to a [`Builder`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item<'a> {
    Folder,
    /// A file. If it has `extents`, the rest of it is holes.
    File {
        size_bytes: u64,
        #[serde(deserialize_with = "codec::bounded_extents")]
        extents: Option<Vec<Range<u64>>>,
    },
    Symlink(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Another name of an earlier file. In an archive, that may also be a symlink or a special file.
    HardLink(EntryId),
    Skipped(Skip),
    Special(Special),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadManifest {
    #[error("it has over {} million entries, which is the limit", Manifest::MAX_ENTRIES / 1_000_000)]
    TooManyEntries,
    #[error("its list of names is over the limit of 2 GiB")]
    TooLarge,
    #[error("its folders nest more than {} deep", Manifest::MAX_DEPTH)]
    TooDeep,
    #[error("its list of files is malformed: {0}")]
    Malformed(&'static str),
}

impl Manifest {
    /// The most entries in a manifest. Each extent of a sparse file counts as one too.
    pub const MAX_ENTRIES: usize = 10_000_000;
    pub const MAX_BYTES: u64 = 2 << 30;
    pub const MAX_DEPTH: usize = 512;

    pub fn ids(&self) -> Range<EntryId> {
        0..self.entries.len() as u32
    }

    pub fn entry(&self, id: EntryId) -> &Entry {
        &self.entries[id as usize]
    }

    /// Present if the source was listed with `--archive`.
    pub fn archive(&self) -> Option<&Archive> {
        self.archive.as_ref()
    }

    /// Whether the root only holds the sources together, and stands for no folder of theirs.
    pub fn has_several_sources(&self) -> bool {
        self.has_several_sources
    }

    pub fn is_one_file(&self) -> bool {
        matches!(self.entry(0).kind, Kind::File { .. })
    }

    pub fn name(&self, id: EntryId) -> &[u8] {
        let Entry { name_at, name_bytes, .. } = *self.entry(id);
        &self.text[name_at as usize..][..name_bytes.into()]
    }

    /// A symlink's target. Empty for any other entry.
    pub fn target(&self, id: EntryId) -> &[u8] {
        let Entry { name_at, name_bytes, kind, .. } = *self.entry(id);
        let length = if let Kind::Symlink { target_bytes } = kind { target_bytes } else { 0 };
        &self.text[name_at as usize + usize::from(name_bytes)..][..length.into()]
    }

    /// A file's size. Zero for any other entry.
    pub fn size(&self, id: EntryId) -> u64 {
        if let Kind::File { size_bytes } = self.entry(id).kind { size_bytes } else { 0 }
    }

    /// Where a sparse file has data. `None` for a file without holes.
    pub fn extents(&self, id: EntryId) -> Option<&[Range<u64>]> {
        self.extents.get(&id).map(Vec::as_slice)
    }

    /// A file's size without its holes.
    pub fn data_bytes(&self, id: EntryId) -> u64 {
        let sum = |extents: &[Range<u64>]| extents.iter().map(|it| it.end - it.start).sum();
        self.extents(id).map_or(self.size(id), sum)
    }

    /// The entry that follows this one and all that is in it.
    pub fn after(&self, id: EntryId) -> EntryId {
        if let Kind::Folder { end } = self.entry(id).kind { end } else { id + 1 }
    }

    /// A folder's entries, in the order of their names.
    pub fn children(&self, folder: EntryId) -> impl Iterator<Item = EntryId> {
        let end = self.after(folder);
        let within = move |id: EntryId| (id < end).then_some(id);
        std::iter::successors(within(folder + 1), move |&id| within(self.after(id)))
    }

    /// The entries from just below the root down to this one.
    fn lineage(&self, id: EntryId) -> Vec<EntryId> {
        let up = std::iter::successors(Some(id), |&id| Some(self.entry(id).parent));
        let mut lineage = Vec::from_iter(up.take_while(|&id| id != 0));
        lineage.reverse();
        lineage
    }

    /// An entry's path from the root, whose own path is empty.
    pub fn path(&self, id: EntryId) -> Vec<u8> {
        Vec::from_iter(self.lineage(id).into_iter().map(|id| self.name(id))).join(&b'/')
    }
}

/// The only way to make a [`Manifest`]. It takes entries depth first, in the order of their names.
#[derive(Default)]
pub struct Builder {
    manifest: Manifest,
    /// The open folders, each with the last entry in it.
    open: Vec<(EntryId, Option<EntryId>)>,
    extents: usize,
    /// Whether there is an entry that only an archive may have.
    needs_archive: bool,
}

impl Builder {
    /// For a manifest whose root, a folder with no name, has the sources as its entries.
    pub fn for_several_sources() -> Self {
        Self {
            manifest: Manifest { has_several_sources: true, ..Manifest::default() },
            ..Self::default()
        }
    }

    /// `depth` is 0 for the root, whose name may be empty if it is a folder.
    pub fn push(
        &mut self,
        depth: usize,
        name: &[u8],
        meta: Meta,
        item: Item,
    ) -> Result<EntryId, BadManifest> {
        let id = self.manifest.entries.len() as u32;
        self.check_place(depth, name, &item)?;
        demand(meta.mode <= 0o7777 && meta.modified_nanos < 1_000_000_000, "a mode or a time")?;
        let (kind, target) = self.kind_of(id, item)?;
        let Manifest { entries, text, .. } = &mut self.manifest;
        if entries.len() + self.extents >= Manifest::MAX_ENTRIES {
            return Err(BadManifest::TooManyEntries);
        }
        if (text.len() + name.len() + target.len()) as u64 > Manifest::MAX_BYTES {
            return Err(BadManifest::TooLarge);
        }
        for (folder, _) in self.open.drain(depth..) {
            entries[folder as usize].kind = Kind::Folder { end: id };
        }
        let parent = self.open.last_mut().map_or(0, |(parent, last)| {
            *last = Some(id);
            *parent
        });
        entries.push(Entry {
            parent,
            meta,
            kind,
            name_at: text.len() as u32,
            name_bytes: name.len() as u16,
        });
        text.extend_from_slice(name);
        text.extend_from_slice(target);
        self.open.extend(matches!(kind, Kind::Folder { .. }).then_some((id, None)));
        Ok(id)
    }

    pub fn finish(self) -> Result<Manifest, BadManifest> {
        self.finish_with(None)
    }

    pub fn finish_with(mut self, archive: Option<Archive>) -> Result<Manifest, BadManifest> {
        match &archive {
            Some(it) => {
                demand(it.entry_count() == self.manifest.entries.len(), "its list of rights")?
            }
            None => demand(!self.needs_archive, "an entry that only an archive may have")?,
        }
        self.manifest.archive = archive;
        let end = self.manifest.entries.len() as u32;
        for (folder, _) in self.open {
            self.manifest.entries[folder as usize].kind = Kind::Folder { end };
        }
        demand(end > 0, "it has no root").map(|()| self.manifest)
    }

    fn check_place(&self, depth: usize, name: &[u8], item: &Item) -> Result<(), BadManifest> {
        let is_root = self.manifest.entries.is_empty();
        demand(is_root == (depth == 0) && depth <= self.open.len(), "an entry is in no folder")?;
        demand(!is_root || matches!(item, Item::Folder | Item::File { .. }), "its root")?;
        let plain = !matches!(name, b"" | b"." | b"..") && name.len() <= MAX_NAME_BYTES;
        let nameless_root = is_root && name.is_empty() && *item == Item::Folder;
        demand(nameless_root || (plain && !name.contains(&b'/') && !name.contains(&0)), "a name")?;
        demand(nameless_root || !is_root || !self.manifest.has_several_sources, "its root")?;
        let before = depth.checked_sub(1).and_then(|parent| self.open[parent].1);
        demand(before.is_none_or(|it| self.manifest.name(it) < name), "names are out of order")?;
        if depth > Manifest::MAX_DEPTH { Err(BadManifest::TooDeep) } else { Ok(()) }
    }

    fn kind_of<'a>(
        &mut self,
        id: EntryId,
        item: Item<'a>,
    ) -> Result<(Kind, &'a [u8]), BadManifest> {
        let kind = match item {
            Item::Folder => Kind::Folder { end: id + 1 },
            Item::Skipped(why) => Kind::Skipped(why),
            Item::Special(special) => {
                self.needs_archive = true;
                Kind::Special(special)
            }
            Item::File { size_bytes, extents } => {
                demand(size_bytes <= MAX_FILE_BYTES, "a size")?;
                if let Some(extents) = extents {
                    let edges = extents.iter().flat_map(|extent| [extent.start, extent.end]);
                    let ordered = edges.chain([size_bytes + 1]).is_sorted_by(|a, b| a < b);
                    demand(ordered, "a file's extents")?;
                    self.extents += extents.len();
                    self.manifest.extents.insert(id, extents);
                }
                Kind::File { size_bytes }
            }
            Item::HardLink(to) => {
                match self.manifest.entries.get(to as usize).map(|first| first.kind) {
                    Some(Kind::File { .. }) => {}
                    Some(Kind::Symlink { .. } | Kind::Special(_)) => self.needs_archive = true,
                    _ => return Err(BadManifest::Malformed("a hard link")),
                }
                Kind::HardLink { to }
            }
            Item::Symlink(target) => {
                demand(
                    (1..=MAX_TARGET_BYTES).contains(&target.len()) && !target.contains(&0),
                    "a link",
                )?;
                return Ok((Kind::Symlink { target_bytes: target.len() as u16 }, target));
            }
        };
        Ok((kind, &[]))
    }
}

fn demand(holds: bool, what: &'static str) -> Result<(), BadManifest> {
    if holds { Ok(()) } else { Err(BadManifest::Malformed(what)) }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn file(size_bytes: u64) -> Item<'static> {
        Item::File { size_bytes, extents: None }
    }

    pub(crate) fn build(items: Vec<(usize, &str, Item)>) -> Result<Manifest, BadManifest> {
        let mut builder = Builder::default();
        for (depth, name, item) in items {
            builder.push(depth, name.as_bytes(), Meta::default(), item)?;
        }
        builder.finish()
    }

    pub(crate) fn sample() -> Manifest {
        let sparse =
            Item::File { size_bytes: 1 << 30, extents: Some(vec![0..9, 200_000..300_000]) };
        let items = vec![
            (0, "root", Item::Folder),
            (1, "a", Item::Folder),
            (2, "big", file(100_000)),
            (2, "small", file(5)),
            (1, "b", Item::Symlink(b"../up")),
            (1, "c", Item::HardLink(3)),
            (1, "d", sparse),
            (1, "e", Item::Skipped(Skip::Special)),
            (1, "f", file(7)),
        ];
        build(items).unwrap()
    }

    #[test]
    fn entries_know_their_places() {
        let manifest = sample();
        assert_eq!(Vec::from_iter(manifest.children(0)), [1, 4, 5, 6, 7, 8]);
        assert_eq!((manifest.path(3), manifest.target(4)), (b"a/small".to_vec(), &b"../up"[..]));
    }

    #[test]
    fn nothing_can_be_placed_outside_the_root_or_twice() {
        let link = || Item::Symlink(b"/etc");
        for second in [
            (1, "..", Item::Folder),
            (1, "b/../..", file(1)),
            (1, "b\0", file(1)),
            (1, "", file(1)),
            (1, "a", Item::Folder),
            (2, "passwd", file(1)),
            (0, "other", Item::Folder),
            (1, "b", Item::HardLink(1)),
            (1, "b", Item::HardLink(9)),
            (1, "b", Item::Special(Special::Fifo)),
            (1, "b", Item::File { size_bytes: 5, extents: Some(vec![0..3, 4..6]) }),
        ] {
            let items = vec![(0, "", Item::Folder), (1, "a", link()), second.clone()];
            assert!(build(items).is_err(), "{second:?}");
        }
        assert!(build(vec![(0, "a", link())]).is_err() && build(vec![(0, "", file(1))]).is_err());
    }

    #[test]
    fn too_many_entries_are_refused() {
        let mut builder = Builder { extents: Manifest::MAX_ENTRIES - 1, ..Builder::default() };
        builder.push(0, b"", Meta::default(), Item::Folder).unwrap();
        assert_eq!(
            builder.push(1, b"a", Meta::default(), file(0)),
            Err(BadManifest::TooManyEntries)
        );
    }
}
