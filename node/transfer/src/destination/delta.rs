//! Makes pieces out of an older file's bytes, wherever in it they are. Each is verified like any other.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use covey_chunking::{Anchors, Chunker, EntryId, PieceIndex, Recipe, Segment};

use super::{BASIS, Destination, EXISTS};
use crate::cursor::Cursor;
use crate::os;

/// A smaller piece is fetched whole: its recipe would cost a round trip to save a packet or two.
const MIN_RECIPE_BYTES: usize = 8 << 10;
/// After this many recipes in a row have found nothing, only one piece in `PROBE_EVERY` gets one.
const MAX_FRUITLESS: u32 = 32;
const PROBE_EVERY: u32 = 8;
const WINDOW_BYTES: u64 = 256 << 10;
const INDEX_BLOCK_BYTES: u64 = 4 << 20;

/// The destination, and the basis if there is one.
pub(super) type OldVersions<'a> = (Cursor<'a>, Option<Cursor<'a>>);

impl Destination {
    pub(crate) fn wants_recipe(&self, piece: PieceIndex) -> bool {
        let old_version =
            self.payload.segments(piece).into_iter().filter(|it| self.is(it.entry, EXISTS | BASIS));
        old_version.map(|segment| segment.length).sum::<usize>() >= MIN_RECIPE_BYTES
            && (self.fruitless.load(Relaxed) < MAX_FRUITLESS || piece.is_multiple_of(PROBE_EVERY))
    }

    /// Fills what it can of a piece, and gives the ranges that are still missing.
    pub(crate) fn rebuild(
        &self,
        piece: PieceIndex,
        recipe: &Recipe,
        bytes: &mut [u8],
    ) -> Vec<(u32, u32)> {
        let mut old_versions = self.old_versions();
        let mut filled = Vec::new();
        for segment @ Segment { entry, offset, .. } in self.payload.segments(piece) {
            let Some(mut old) = self
                .old_version(entry, &mut old_versions)
                .and_then(|file| Window::new(self, entry, file))
            else {
                continue;
            };
            let is_large = self.payload.is_large(entry);
            let mut shift = if is_large { self.shift.load(Relaxed) } else { 0 };
            let mut rebuild = |anchors: Option<&Anchors>, old: &mut Window| {
                recipe.rebuild(bytes, segment.within(), offset, anchors, &mut shift, |to, from| {
                    old.read(to, from)
                })
            };
            let anchors = self.anchors.read().expect("no holder panics").get(&entry).cloned();
            let mut found = rebuild(anchors.as_deref(), &mut old);
            let is_whole = found.iter().map(Range::len).sum::<usize>() == segment.length;
            if !is_large && !is_whole && old.size_bytes <= INDEX_BLOCK_BYTES {
                found = rebuild(Some(&self.index(entry, &old.file, &|| false)), &mut old);
            }
            if is_large {
                self.shift.store(shift, Relaxed);
            }
            filled.extend(found);
        }
        if filled.is_empty() {
            self.fruitless.fetch_add(1, Relaxed);
        } else {
            self.fruitless.store(0, Relaxed);
        }
        Recipe::missing(bytes.len(), &filled)
    }

    pub(super) fn old_versions(&self) -> OldVersions<'_> {
        (
            self.at_dest(),
            self.location.basis.as_ref().map(|root_entry| Cursor::new(root_entry, self.manifest())),
        )
    }

    pub(super) fn old_version(&self, id: EntryId, (dest, basis): &mut OldVersions) -> Option<File> {
        match basis {
            Some(basis) if self.is(id, BASIS) => basis.read(id).ok(),
            _ => self.is(id, EXISTS).then(|| dest.read(id).ok())?,
        }
    }

    pub(super) fn index(&self, id: EntryId, file: &File, is_stopped: &dyn Fn() -> bool) -> Anchors {
        let descriptor = self.payload.descriptor();
        let size = os::Stat::of(file).map_or(0, |it| it.size_bytes);
        let chunker = Chunker::for_pieces_of(descriptor.listing.piece_bytes());
        let total_bytes = if self.payload.is_large(id) { descriptor.data_bytes } else { 0 };
        let mut anchors = Anchors::new(chunker, total_bytes);
        let mut block = Vec::new();
        for data in os::data_in(file, 0..size) {
            let mut offset = data.start;
            while offset < data.end && !is_stopped() {
                block.resize((data.end - offset).min(INDEX_BLOCK_BYTES) as usize, 0);
                if self.read_old_version(id, file, &mut block, offset).is_err() {
                    break;
                }
                // The chunk that the block's end has cut off begins the next block.
                let is_last = offset + block.len() as u64 == data.end;
                let start = offset;
                for (at, hash) in
                    chunker.chunks(&block).filter(|(at, _)| is_last || at.end < block.len())
                {
                    anchors.add(hash, start + at.start as u64);
                    offset = start + at.end as u64;
                }
            }
        }
        anchors.sorted()
    }

    fn read_old_version(
        &self,
        entry: EntryId,
        file: &File,
        bytes: &mut [u8],
        offset: u64,
    ) -> io::Result<()> {
        crate::read_segment(
            &self.payload,
            file,
            Segment { entry, offset, at: 0, length: bytes.len() },
            bytes,
        )
        .map(drop)
    }
}

/// Turns many small reads of an older file, mostly in order, into a few large ones.
struct Window<'a> {
    destination: &'a Destination,
    entry: EntryId,
    file: File,
    size_bytes: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    fn new(destination: &'a Destination, entry: EntryId, file: File) -> Option<Self> {
        let size_bytes = os::Stat::of(&file).ok()?.size_bytes;
        Some(Self { destination, entry, file, size_bytes, start: 0, bytes: Vec::new() })
    }

    fn read(&mut self, to: &mut [u8], from: u64) -> bool {
        let end = from.saturating_add(to.len() as u64);
        if end > self.size_bytes {
            return false;
        }
        if from < self.start || end > self.start + self.bytes.len() as u64 {
            // A jump reads only what was asked for, since it is often a guess that fails.
            let follows_on = (self.start..=self.start + self.bytes.len() as u64).contains(&from);
            let length =
                if follows_on { WINDOW_BYTES.min(self.size_bytes - from) as usize } else { 0 };
            self.start = from;
            self.bytes.resize(length.max(to.len()), 0);
            if self
                .destination
                .read_old_version(self.entry, &self.file, &mut self.bytes, from)
                .is_err()
            {
                self.bytes.clear();
                return false;
            }
        }
        to.copy_from_slice(&self.bytes[(from - self.start) as usize..][..to.len()]);
        true
    }
}
