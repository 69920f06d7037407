//! Finds the pieces that this host already has in their own places. Each is verified like any other.

use std::fs::File;
use std::sync::Arc;

use anyhow::ensure;
use covey_chunking::{EntryId, PieceIndex, Segment, VerifiedPiece};
use covey_swarm::HashBook;

use super::{BASIS, DIFFERS, EXISTS, KEEPABLE, Landing, PRIMED, SAME_SIZE, STAGED};
use crate::os;

/// An older file up to this size is indexed at its first difference. A larger one is worth reading
/// again only if its bytes seem to have moved: it has another size, or this many pieces in a row differ.
const CHEAP_INDEX_BYTES: u64 = 64 << 20;
const MOVED_AFTER_PIECES: u32 = 8;

/// Goes through the pieces in order, looking for each at its own place in staging or in an older file.
pub(crate) struct LocalScan<'a> {
    landing: &'a Landing,
    book: &'a HashBook,
    bytes: Vec<u8>,
    misses: u32,
}

impl Landing {
    pub(crate) fn surveyor<'a>(&'a self, book: &'a HashBook) -> LocalScan<'a> {
        LocalScan { landing: self, book, bytes: Vec::new(), misses: 0 }
    }

    /// Whether this host has anything that a piece might be made from. A dry run surveys every piece,
    /// so as to fetch none that it does not need.
    pub(crate) fn may_have(&self, piece: PieceIndex) -> bool {
        self.write_options.rehearse
            || self
                .payload
                .segments(piece)
                .iter()
                .any(|it| self.is(it.entry, EXISTS | BASIS | PRIMED))
    }
}

impl LocalScan<'_> {
    /// Says whether the piece has been stored. Its hash must be in the book.
    pub(crate) fn survey(
        &mut self,
        piece: PieceIndex,
        is_stopped: &dyn Fn() -> bool,
    ) -> anyhow::Result<bool> {
        let landing = self.landing;
        if landing.write_options.rehearse {
            return Ok(self.rehearse(piece));
        }
        let Some(Segment { entry, offset, length, .. }) = landing.payload.range(piece) else {
            return self.survey_pack(piece);
        };
        if self.reuse_range(piece, entry)? {
            self.misses = 0;
            return Ok(true);
        }
        self.misses += 1;
        landing.set(entry, DIFFERS);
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

    /// Says whether a dry run can do without the piece. It fetches only a pack that differs, since the
    /// hash does not tell which of its files do.
    fn rehearse(&mut self, piece: PieceIndex) -> bool {
        let landing = self.landing;
        let entries = Vec::from_iter(landing.payload.segments(piece).iter().map(|it| it.entry));
        let may_match = |&id: &EntryId| landing.is(id, SAME_SIZE) && !landing.is(id, DIFFERS);
        if !entries.iter().any(may_match) {
            return true;
        }
        let mut dest = landing.at_dest();
        if entries.iter().all(may_match) && self.load(piece, |id| dest.read(id).ok()).is_some() {
            return true;
        }
        if let [only] = entries[..] {
            landing.set(only, DIFFERS);
        }
        entries.len() == 1
    }

    fn reuse_range(&mut self, piece: PieceIndex, entry: EntryId) -> anyhow::Result<bool> {
        let landing = self.landing;
        let staged = || landing.in_staging()?.read(entry).ok();
        if landing.is(entry, PRIMED) && self.load(piece, |_| staged()).is_some() {
            // An earlier transfer's staging says nothing of whether the old file is right too.
            if landing.is_resumed()
                && !landing.is(entry, DIFFERS)
                && self.load(piece, |_| landing.at_dest().read(entry).ok()).is_none()
            {
                landing.set(entry, DIFFERS);
            }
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
