//! The files that a transfer sends, and the watch that is kept on them.

mod walk;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf, is_separator};
use std::sync::Mutex;

use anyhow::{Context, ensure};
use covey_chunking::{
    EntryId, Filter, FilterRules, Kind, Manifest, Payload, PieceIndex, Segment, Shape,
};
use covey_job::Placing;
use covey_swarm::HashBook;

use self::walk::Walk;
use crate::os::{self, Folder, Stat, Type};
use crate::seal::{Seal, Spoil};
use crate::shelf::Store;
use crate::tree::{Cursor, Site, shown};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Any change fails the job.
    Push,
    /// A file may grow, and one that otherwise changes fails alone.
    Pull,
}

pub struct Source {
    path: PathBuf,
    root: Root,
    payload: Payload,
    listing: Vec<u8>,
    /// What is sent of it, which in a rehearsal is only the listing.
    shape: Shape,
    stamps: Vec<Stamp>,
    purpose: Purpose,
    filter: Filter,
    spoiled: Mutex<BTreeMap<EntryId, Spoil>>,
}

enum Root {
    /// It stays open, since it may also be one of the destinations, and be renamed over.
    File(File),
    Folder(Site),
}

/// What shows a change, besides the size and time that the manifest has.
#[derive(Clone, Copy)]
struct Stamp {
    inode: u64,
    changed_ns: i64,
    links: u32,
    /// In a pull, what [`ends`] gave.
    ends: u32,
}

impl From<Stat> for Stamp {
    fn from(stat: Stat) -> Self {
        Self { inode: stat.id.1, changed_ns: stat.changed_ns, links: stat.links as u32, ends: 0 }
    }
}

#[derive(PartialEq, Eq)]
enum Change {
    None,
    Grew,
    Other,
}

impl Source {
    /// Lists a push's source. As in rsync, a folder with a slash after it stands for its contents.
    pub fn for_push(path: &Path, rules: &FilterRules, placing: &Placing) -> anyhow::Result<Self> {
        let mut source = Self::open(path, rules, Purpose::Push)?;
        let (manifest, shown) = (source.manifest(), path.display());
        ensure!(
            !placing.delete || !manifest.is_one_file(),
            "--delete needs a folder, and {shown} is a file"
        );
        ensure!(
            !placing.removes() || manifest.is_one_file() || has_contents(manifest, false),
            "{shown} is empty, and would empty the destination; refusing"
        );
        if placing.rehearse {
            source.shape = source.shape.listing_only();
        }
        Ok(source)
    }

    pub(crate) fn open(path: &Path, rules: &FilterRules, purpose: Purpose) -> anyhow::Result<Self> {
        let (filter, shown) = (Filter::new(rules).map_err(anyhow::Error::msg)?, path.display());
        let cannot_read = || format!("cannot read {shown}");
        let is_glob = path.as_os_str().as_encoded_bytes().contains(&b'*');
        let hint =
            if is_glob { "; * is not expanded, so name a folder and use --match" } else { "" };
        // Asked first, since even opening a device may do something.
        let kind =
            path.metadata().map_err(|error| anyhow::anyhow!("{}: {error}{hint}", cannot_read()))?;
        ensure!(kind.is_file() || kind.is_dir(), "{shown} is not a regular file or a folder");
        let last =
            path.as_os_str().as_encoded_bytes().rsplit(|&byte| is_separator(byte.into())).next();
        let name = last.filter(|name| !matches!(*name, b"." | b"..")).unwrap_or_default();
        let walk = Walk::new(path, &filter, purpose);
        let (root, (manifest, stamps)) = if kind.is_dir() {
            let folder = Folder::open(path).with_context(cannot_read)?;
            let listed = walk.folder(name, &folder, Stat::of(folder.file())?)?;
            (Root::Folder(Site { folder, name: b".".into() }), listed)
        } else {
            let file = os::open_source(path).with_context(cannot_read)?;
            let stat = Stat::of(&file)?;
            // Files under /proc claim to be empty, and would arrive so.
            let understated =
                os::read_at(&file, &mut [0], stat.size_bytes).is_ok() && Stat::of(&file)? == stat;
            ensure!(
                stat.kind == Type::File && !understated,
                "{shown} holds more than its stated size; send a copy of it"
            );
            let listed = walk.file(name, &file, stat)?;
            (Root::File(file), listed)
        };
        let taken =
            if kind.is_dir() { has_contents(&manifest, true) } else { filter.takes(name, false) };
        let by_path = rules.matches.iter().any(|rule| rule.contains('/'));
        let hint =
            if by_path { "; a --match with a / must match the whole relative path" } else { "" };
        ensure!(filter.is_empty() || taken, "the filter matches nothing in {shown}{hint}");
        let (payload, listing) =
            Payload::of(manifest).with_context(|| format!("cannot send {shown}"))?;
        Ok(Self {
            path: path.into(),
            root,
            shape: payload.shape().clone(),
            payload,
            listing,
            stamps,
            purpose,
            filter,
            spoiled: Mutex::default(),
        })
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn manifest(&self) -> &Manifest {
        self.payload.manifest()
    }

    pub(crate) fn payload(&self) -> &Payload {
        &self.payload
    }

    /// Reads a piece, and says whether it would be dear or unsafe to read it a second time.
    pub(crate) fn read_first(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<bool> {
        if piece < self.shape.listing_pieces() {
            bytes.copy_from_slice(
                &self.listing[self.shape.listing.offset(piece) as usize..][..bytes.len()],
            );
            return Ok(false);
        }
        let (mut cursor, mut cold) = (self.cursor(), false);
        for segment @ Segment { entry, .. } in self.payload.segments(piece) {
            let bytes = &mut bytes[segment.within()];
            match (self.read_segment(&mut cursor, segment, bytes), self.purpose) {
                (Ok((Change::None, was_cold)), _)
                | (Ok((Change::Grew, was_cold)), Purpose::Pull) => cold |= was_cold,
                (read, Purpose::Pull) => {
                    bytes.fill(0);
                    self.spoil(
                        entry,
                        if read.is_ok() { Spoil::Changed } else { Spoil::Unreadable },
                    );
                }
                (Ok(_), Purpose::Push) => return Err(self.changed(entry)),
                (Err(error), Purpose::Push) => {
                    return Err(error).with_context(|| {
                        format!("cannot read the source {}", self.shown(entry).display())
                    });
                }
            }
        }
        Ok(cold || self.purpose == Purpose::Pull || self.payload.range(piece).is_none())
    }

    /// Looks at every entry again, once all have been read.
    pub(crate) fn last_look(&self, book: &HashBook) -> anyhow::Result<Seal> {
        let (mut cursor, mut grew) = (self.cursor(), false);
        for id in self.manifest().ids() {
            let watched = match self.manifest().entry(id).kind {
                Kind::File { .. } => true,
                // A folder's time also moves with the files that a filter leaves out.
                Kind::Folder { .. } => self.purpose == Purpose::Push && self.filter.is_empty(),
                Kind::Symlink { .. } | Kind::HardLink { .. } => self.purpose == Purpose::Push,
                Kind::Skipped(_) => false,
            };
            let stat = match (&self.root, &mut cursor) {
                _ if !watched => continue,
                (Root::File(file), _) => Stat::of(file).ok(),
                (_, cursor) => cursor.as_mut().and_then(|cursor| cursor.stat(id).ok()?),
            };
            match (stat.map_or(Change::Other, |stat| self.change(id, stat)), self.purpose) {
                (Change::None, _) => {}
                (_, Purpose::Push) => return Err(self.changed(id)),
                (Change::Grew, _) if self.prefix_holds(id, book) => grew = true,
                (_, Purpose::Pull) => self.spoil(id, Spoil::Changed),
            }
        }
        if self.purpose == Purpose::Push && !self.filter.is_empty() {
            self.check_nothing_is_new()?;
        }
        let mut spoiled = Vec::from_iter(self.spoiled.lock().expect("no holder panics").clone());
        let unnamed = spoiled.len().saturating_sub(Seal::MAX_SPOILED) as u32;
        spoiled.truncate(Seal::MAX_SPOILED);
        Ok(Seal { blake3: None, grew, spoiled, unnamed })
    }

    fn check_nothing_is_new(&self) -> anyhow::Result<()> {
        let Root::Folder(Site { folder, .. }) = &self.root else { return Ok(()) };
        let (then, walk) = (self.manifest(), Walk::new(&self.path, &self.filter, self.purpose));
        let (now, _) = walk.folder(then.name(0), folder, Stat::of(folder.file())?)?;
        let is_new = |id: &EntryId| !then.ids().contains(id) || then.name(*id) != now.name(*id);
        now.ids().find(is_new).map_or(Ok(()), |id| Err(changed(&shown(&self.path, &now, id))))
    }

    /// Also says whether it came from the disk and not the cache.
    fn read_segment(
        &self,
        cursor: &mut Option<Cursor>,
        segment: Segment,
        bytes: &mut [u8],
    ) -> io::Result<(Change, bool)> {
        let opened = match cursor.as_mut().map(|cursor| cursor.read(segment.entry)).transpose() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok((Change::Other, false));
            }
            opened => opened?,
        };
        let file = match (&opened, &self.root) {
            (Some(file), _) | (None, Root::File(file)) => file,
            (None, Root::Folder(_)) => unreachable!("a folder has a cursor"),
        };
        let read = crate::read_segment(&self.payload, file, segment, bytes);
        let size_bytes = self.manifest().size(segment.entry);
        // First, because a file that has shrunk also fails the read.
        match self.change(segment.entry, Stat::of(file)?) {
            Change::Other => Ok((Change::Other, false)),
            Change::Grew if ends(file, size_bytes) != self.stamps[segment.entry as usize].ends => {
                Ok((Change::Other, false))
            }
            change => Ok((change, read?)),
        }
    }

    fn change(&self, id: EntryId, now: Stat) -> Change {
        let (entry, then, stamp) =
            (self.manifest().entry(id), self.stamps[id as usize], Stamp::from(now));
        let size =
            if let Kind::File { size_bytes } = entry.kind { size_bytes } else { now.size_bytes };
        // Gaining or losing a name is no change to the bytes.
        let untouched = stamp.changed_ns == then.changed_ns || stamp.links != then.links;
        match now.size_bytes.cmp(&size) {
            _ if stamp.inode != then.inode => Change::Other,
            std::cmp::Ordering::Equal if now.meta == entry.meta && untouched => Change::None,
            std::cmp::Ordering::Greater => Change::Grew,
            _ => Change::Other,
        }
    }

    /// Whether a file that has grown still begins with what was hashed. A small one was read at once.
    fn prefix_holds(&self, id: EntryId, book: &HashBook) -> bool {
        let own =
            |&piece: &PieceIndex| self.payload.range(piece).is_some_and(|range| range.entry == id);
        let mut bytes = Vec::new();
        !self.payload.is_large(id)
            || self.payload.data_pieces().filter(own).all(|piece| {
                bytes.resize(self.payload.length(piece), 0);
                self.read(piece, &mut bytes).is_ok()
                    && book.hash(piece) == Some(self.payload.hash(piece, &bytes))
            })
    }

    fn spoil(&self, id: EntryId, why: Spoil) {
        self.spoiled.lock().expect("no holder panics").entry(id).or_insert(why);
    }

    fn cursor(&self) -> Option<Cursor<'_>> {
        let Root::Folder(site) = &self.root else { return None };
        Some(Cursor::new(site, self.manifest()))
    }

    fn changed(&self, id: EntryId) -> anyhow::Error {
        changed(&self.shown(id))
    }

    fn shown(&self, id: EntryId) -> PathBuf {
        shown(&self.path, self.manifest(), id)
    }
}

impl Store for Source {
    fn length(&self, piece: PieceIndex) -> usize {
        self.payload.length(piece)
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.payload.segments(piece)
    }

    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        self.read_first(piece, bytes).map(drop)
    }
}

fn changed(path: &Path) -> anyhow::Error {
    anyhow::anyhow!("the source {} changed during the push", path.display())
}

/// A digest of the first and last bytes of a file's first `size_bytes`. It tells a file that was added
/// to from one that was written anew, and longer, before any of it had been hashed.
fn ends(file: &File, size_bytes: u64) -> u32 {
    const END_BYTES: u64 = 512;
    let (mut bytes, length) = ([[0; END_BYTES as usize]; 2], size_bytes.min(END_BYTES));
    for (bytes, at) in bytes.iter_mut().zip([0, size_bytes - length]) {
        _ = os::read_at(file, &mut bytes[..length as usize], at);
    }
    let [a, b, c, d, ..] = *blake3::hash(bytes.as_flattened()).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}

/// Whether anything below the root is sent or could not be read; with `files`, other than folders.
fn has_contents(manifest: &Manifest, files: bool) -> bool {
    manifest.ids().skip(1).any(|id| match manifest.entry(id).kind {
        Kind::Skipped(why) => why == covey_chunking::Skip::Unreadable,
        Kind::Folder { .. } => !files,
        _ => true,
    })
}
