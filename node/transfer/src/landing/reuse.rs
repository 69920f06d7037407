//! Makes pieces out of bytes that this host already has. Each is verified like any other.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::ensure;
use covey_chunking::{Anchors, Chunker, EntryId, PieceIndex, Recipe, Segment, VerifiedPiece};
use covey_swarm::HashBook;

use super::{BASIS, EXISTS, KEEPABLE, Landing, PRIMED, SAME_SIZE, STAGED};
use crate::os;
use crate::tree::Cursor;

/// A smaller piece is fetched whole: its recipe would cost a round trip to save a packet or two.
const MIN_RECIPE_BYTES: usize = 8 << 10;
/// After this many recipes in a row have found nothing, only one piece in `PROBE_EVERY` gets one.
const MAX_FRUITLESS: u32 = 32;
const PROBE_EVERY: u32 = 8;
/// An older file up to this size is indexed at its first difference. A larger one is worth reading
/// again only if its bytes seem to have moved: it has another size, or this many pieces in a row differ.
const CHEAP_INDEX_BYTES: u64 = 64 << 20;
const MOVED_AFTER_PIECES: u32 = 8;
const WINDOW_BYTES: u64 = 256 << 10;
const INDEX_BLOCK_BYTES: u64 = 4 << 20;

/// The destination, and the basis if there is one.
pub(super) type Olders<'a> = (Cursor<'a>, Option<Cursor<'a>>);

/// Goes through the pieces in order, looking for each at its own place in staging or in an older file.
pub(crate) struct Surveyor<'a> {
    landing: &'a Landing,
    book: &'a HashBook,
    bytes: Vec<u8>,
    misses: u32,
}

impl Landing {
    pub(crate) fn surveyor<'a>(&'a self, book: &'a HashBook) -> Surveyor<'a> {
        Surveyor { landing: self, book, bytes: Vec::new(), misses: 0 }
    }

    /// Whether this host has anything that a piece might be made from.
    pub(crate) fn may_have(&self, piece: PieceIndex) -> bool {
        self.payload.segments(piece).iter().any(|it| self.is(it.entry, EXISTS | BASIS | PRIMED))
    }

    pub(crate) fn wants_recipe(&self, piece: PieceIndex) -> bool {
        let older =
            self.payload.segments(piece).into_iter().filter(|it| self.is(it.entry, EXISTS | BASIS));
        older.map(|segment| segment.length).sum::<usize>() >= MIN_RECIPE_BYTES
            && (self.fruitless.load(Relaxed) < MAX_FRUITLESS || piece.is_multiple_of(PROBE_EVERY))
    }

    /// Fills what it can of a piece, and gives the ranges that are still missing.
    pub(crate) fn rebuild(
        &self,
        piece: PieceIndex,
        recipe: &Recipe,
        bytes: &mut [u8],
    ) -> Vec<(u32, u32)> {
        let (mut olders, mut filled) = (self.olders(), Vec::new());
        for segment @ Segment { entry, offset, .. } in self.payload.segments(piece) {
            let Some(mut old) =
                self.older(entry, &mut olders).and_then(|file| Window::new(self, entry, file))
            else {
                continue;
            };
            let is_large = self.payload.is_large(entry);
            let mut shift = if is_large { self.shift.load(Relaxed) } else { 0 };
            let mut rebuild = |anchors: Option<&Anchors>, old: &mut Window| {
                recipe.rebuild(
                    bytes,
                    (segment.within(), offset),
                    anchors,
                    &mut shift,
                    |to, from| old.read(to, from),
                )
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
        match filled.is_empty() {
            true => _ = self.fruitless.fetch_add(1, Relaxed),
            false => self.fruitless.store(0, Relaxed),
        }
        Recipe::missing(bytes.len(), &filled)
    }

    pub(super) fn olders(&self) -> Olders<'_> {
        (self.at_dest(), self.place.basis.as_ref().map(|site| Cursor::new(site, self.manifest())))
    }

    pub(super) fn older(&self, id: EntryId, (dest, basis): &mut Olders) -> Option<File> {
        match basis {
            Some(basis) if self.is(id, BASIS) => basis.read(id).ok(),
            _ => self.is(id, EXISTS).then(|| dest.read(id).ok())?,
        }
    }

    fn index(&self, id: EntryId, file: &File, is_stopped: &dyn Fn() -> bool) -> Anchors {
        let (shape, size) =
            (self.payload.shape(), os::Stat::of(file).map_or(0, |it| it.size_bytes));
        let chunker = Chunker::for_pieces_of(shape.listing.piece_bytes());
        let total_bytes = if self.payload.is_large(id) { shape.data_bytes } else { 0 };
        let (mut anchors, mut block) = (Anchors::new(chunker, total_bytes), Vec::new());
        for data in os::data_in(file, 0..size) {
            let mut offset = data.start;
            while offset < data.end && !is_stopped() {
                block.resize((data.end - offset).min(INDEX_BLOCK_BYTES) as usize, 0);
                if self.read_older(id, file, &mut block, offset).is_err() {
                    break;
                }
                // The chunk that the block's end has cut off begins the next block.
                let (is_last, start) = (offset + block.len() as u64 == data.end, offset);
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

    fn read_older(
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

impl Surveyor<'_> {
    /// Says whether the piece has been stored. Its hash must be in the book.
    pub(crate) fn survey(
        &mut self,
        piece: PieceIndex,
        is_stopped: &dyn Fn() -> bool,
    ) -> anyhow::Result<bool> {
        let landing = self.landing;
        let Some(Segment { entry, offset, length, .. }) = landing.payload.range(piece) else {
            return self.survey_pack(piece);
        };
        if self.reuse_range(piece, entry)? {
            self.misses = 0;
            return Ok(true);
        }
        self.misses += 1;
        landing.changed.store(true, Relaxed);
        if !landing.is(entry, STAGED) {
            self.diverge(piece, entry, is_stopped)?;
        }
        let anchors = &landing.anchors;
        if !anchors.read().expect("no holder panics").contains_key(&entry)
            && let Some(old) = landing.older(entry, &mut landing.olders())
        {
            let old_size = os::Stat::of(&old).map_or(0, |stat| stat.size_bytes);
            let moved =
                old_size != landing.manifest().size(entry) || self.misses >= MOVED_AFTER_PIECES;
            // A file that differs only from where the older one ends has merely been added to.
            if old_size <= CHEAP_INDEX_BYTES || (moved && offset + (length as u64) < old_size) {
                let index = Arc::new(landing.index(entry, &old, is_stopped));
                anchors.write().expect("no holder panics").insert(entry, index);
            }
        }
        Ok(false)
    }

    fn reuse_range(&mut self, piece: PieceIndex, entry: EntryId) -> anyhow::Result<bool> {
        let landing = self.landing;
        let staged = || landing.in_staging()?.read(entry).ok();
        if landing.is(entry, PRIMED) && self.load(piece, |_| staged()).is_some() {
            return Ok(true);
        }
        let mut olders = landing.olders();
        let Some(verified) = self.load(piece, |_| landing.older(entry, &mut olders)) else {
            return Ok(false);
        };
        if landing.is(entry, STAGED) { landing.write(&verified) } else { Ok(()) }.map(|()| true)
    }

    /// A file that was the same so far is not. What was passed must now be staged after all.
    fn diverge(
        &mut self,
        piece: PieceIndex,
        entry: EntryId,
        is_stopped: &dyn Fn() -> bool,
    ) -> anyhow::Result<()> {
        let landing = self.landing;
        landing.stage_large(entry)?;
        let is_own =
            |&piece: &PieceIndex| landing.payload.range(piece).is_some_and(|it| it.entry == entry);
        let first = (0..piece).rev().take_while(is_own).last().unwrap_or(piece);
        for piece in (first..piece).take_while(|_| !is_stopped()) {
            let staged = |_| landing.in_staging()?.read(entry).ok();
            if !landing.is(entry, PRIMED) || self.load(piece, staged).is_none() {
                let verified = self.load(piece, |_| landing.at_dest().read(entry).ok());
                ensure!(
                    verified.is_some(),
                    "{} changed while its bytes were being reused",
                    landing.shown(entry)
                );
                verified.map_or(Ok(()), |verified| landing.write(&verified))?;
            }
        }
        landing.set(entry, STAGED);
        Ok(())
    }

    fn survey_pack(&mut self, piece: PieceIndex) -> anyhow::Result<bool> {
        let landing = self.landing;
        let entries = Vec::from_iter(landing.payload.segments(piece).iter().map(|it| it.entry));
        if !entries.iter().all(|&id| landing.is(id, SAME_SIZE | BASIS | PRIMED)) {
            return Ok(false);
        }
        let (mut olders, mut staged) = (landing.olders(), landing.in_staging());
        let open = |id| match &mut staged {
            Some(staged) if landing.is(id, PRIMED) => staged.read(id).ok(),
            _ => landing.older(id, &mut olders),
        };
        let Some(verified) = self.load(piece, open) else { return Ok(false) };
        let all_stay =
            entries.iter().all(|&id| landing.is(id, KEEPABLE) && !landing.is(id, PRIMED));
        if all_stay { Ok(()) } else { landing.write(&verified) }.map(|()| true)
    }

    /// The piece, if the files that `open` gives have it at its own place.
    fn load(
        &mut self,
        piece: PieceIndex,
        mut open: impl FnMut(EntryId) -> Option<File>,
    ) -> Option<VerifiedPiece<'_>> {
        let payload = &self.landing.payload;
        self.bytes.resize(payload.length(piece), 0);
        for segment in payload.segments(piece) {
            crate::read_segment(
                payload,
                &open(segment.entry)?,
                segment,
                &mut self.bytes[segment.within()],
            )
            .ok()?;
        }
        payload.verify(piece, &self.bytes, &self.book.hash(piece)?).ok()
    }
}

/// Turns many small reads of an older file, mostly in order, into a few large ones.
struct Window<'a> {
    landing: &'a Landing,
    entry: EntryId,
    file: File,
    size_bytes: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    fn new(landing: &'a Landing, entry: EntryId, file: File) -> Option<Self> {
        let size_bytes = os::Stat::of(&file).ok()?.size_bytes;
        Some(Self { landing, entry, file, size_bytes, start: 0, bytes: Vec::new() })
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
            if self.landing.read_older(self.entry, &self.file, &mut self.bytes, from).is_err() {
                self.bytes.clear();
                return false;
            }
        }
        to.copy_from_slice(&self.bytes[(from - self.start) as usize..][..to.len()]);
        true
    }
}
