//! Finds the pieces that this host already has, without asking for their recipes. Each is verified like
//! any other.

use std::fs::File;

use anyhow::bail;
use covey_chunking::{EntryId, PieceIndex, Segment, VerifiedPiece};
use covey_swarm::HashBook;

use super::Destination;
use super::diff::MAX_DIFF_BYTES;
use super::held::MAX_HELD_BYTES;
use super::pieces::open_old;
use super::plan::{OldVersions, Plan};
use super::prepare::stage_large;
use super::state::{BASIS, DIFFERS, KEEPABLE, PREFILLED, SAME_SIZE, STAGED};
use crate::hash_ahead::HashAhead;
use crate::os;

/// An older file up to this size is indexed at its first difference. A larger one is worth reading
/// again only if its bytes seem to have moved: this many pieces in a row differ, or two if it has another size.
const CHEAP_INDEX_BYTES: u64 = 64 << 20;
const MOVED_AFTER_PIECES: u32 = 8;

/// Goes through the pieces in order, looking for each at its own place in staging or in an older file,
/// and at its own distance from the older file's end.
pub(crate) struct LocalScan<'a> {
    destination: &'a Destination,
    book: &'a HashBook,
    bytes: Vec<u8>,
    ahead: HashAhead<'a>,
    misses: u32,
    /// Whether the last piece was found by its distance from the end.
    is_past_last_edit: bool,
    /// How much a dry run has chosen to fetch.
    fetched_bytes: usize,
}

impl<'a> LocalScan<'a> {
    pub(crate) fn new(destination: &'a Destination, book: &'a HashBook) -> Self {
        Self {
            destination,
            book,
            bytes: Vec::new(),
            ahead: HashAhead::new(destination.payload()),
            misses: 0,
            is_past_last_edit: false,
            fetched_bytes: 0,
        }
    }

    /// Looks for a piece among the host's own bytes, and returns whether it has been stored. Its
    /// hash must be in the book.
    pub(crate) fn scan(
        &mut self,
        piece: PieceIndex,
        is_stopped: &dyn Fn() -> bool,
    ) -> anyhow::Result<bool> {
        let (destination, plan) = (self.destination, &self.destination.plan);
        if self.take_remembered(piece) || self.is_in_place(piece) {
            self.misses = 0;
            return Ok(true);
        }
        if plan.write_options.dry_run {
            return Ok(self.dry_run(piece));
        }
        let Some(Segment { entry, offset, length, .. }) = plan.payload.range(piece) else {
            return self.scan_pack(piece);
        };
        if self.reuse_anywhere(piece, entry)? {
            self.misses = 0;
            return Ok(true);
        }
        self.misses += 1;
        plan.set(entry, DIFFERS);
        if !plan.is(entry, STAGED) {
            self.stage_after_first_difference(piece, entry, is_stopped)?;
        }
        if !destination.delta.is_indexed(entry)
            && let Some(old) = plan.old_version(entry, &mut plan.old_versions())
        {
            let old_size = os::Stat::of(&old).map_or(0, |stat| stat.size_bytes);
            let is_resized = old_size != plan.manifest().size(entry);
            let moved = self.misses >= if is_resized { 2 } else { MOVED_AFTER_PIECES };
            // A file that differs only from where the older one ends has merely been added to.
            if old_size <= CHEAP_INDEX_BYTES || (moved && offset + (length as u64) < old_size) {
                destination.delta.add_index(plan, entry, &old, is_stopped);
            }
        }
        Ok(false)
    }

    /// Whether the index shows that the piece is in its place, in files that need not be staged. If so,
    /// those files stay in the index.
    pub(crate) fn take_remembered(&self, piece: PieceIndex) -> bool {
        let (destination, plan) = (self.destination, &self.destination.plan);
        let stays = |it: &Segment| plan.write_options.dry_run || plan.may_stay(it.entry);
        let is_there =
            destination.remembered(piece).is_some_and(|it| Some(it) == self.book.hash(piece))
                && plan.payload.segments(piece).iter().all(stays);
        if is_there {
            destination.hash_index.note_used(&plan.payload, piece);
        }
        is_there
    }

    /// Whether a large file that may stay has the piece in its place, by hashes that several threads
    /// take ahead of the scan.
    fn is_in_place(&mut self, piece: PieceIndex) -> bool {
        let (destination, plan) = (self.destination, &self.destination.plan);
        let Some(Segment { entry, offset, .. }) = plan.payload.range(piece) else {
            return false;
        };
        // A file that differs mostly does so at its start, which then costs no reading ahead.
        let is_candidate = match plan.is_dry_run() {
            true => plan.may_match(entry),
            false => plan.may_stay(entry),
        };
        if offset == 0 || !is_candidate {
            return false;
        }
        let open = || open_old(destination, entry, &mut plan.old_versions());
        self.ahead.hash(piece, open).is_some_and(|it| Some(it) == self.book.hash(piece))
    }

    /// Whether a dry run can do without the piece. It needs a pack that differs, since a pack's hash does not tell
    /// which of its files do, and with `--diff` any piece of a small file that differs.
    fn dry_run(&mut self, piece: PieceIndex) -> bool {
        let plan = &self.destination.plan;
        let entries = Vec::from_iter(plan.payload.segments(piece).iter().map(|it| it.entry));
        let may_match = |&id: &EntryId| plan.may_match(id);
        let mut old = plan.old_versions();
        let open = |id| plan.tree_of_old(id, &mut old).read(id).ok();
        if entries.iter().all(may_match) && self.load(piece, open).is_some() {
            return true;
        }
        if let [only] = entries[..] {
            plan.set(only, DIFFERS);
        }
        let length = plan.payload.length(piece);
        let is_for_diff = plan.write_options.diff
            && self.fetched_bytes + length <= MAX_HELD_BYTES
            && entries.iter().any(|&id| plan.manifest().size(id) <= MAX_DIFF_BYTES);
        let is_needed = is_for_diff || entries.iter().any(may_match);
        self.fetched_bytes += if is_needed { length } else { 0 };
        !is_needed
    }

    /// Looks first where the last piece was.
    fn reuse_anywhere(&mut self, piece: PieceIndex, entry: EntryId) -> anyhow::Result<bool> {
        if self.is_past_last_edit && self.reuse_from_end(piece, entry)? {
            return Ok(true);
        }
        let has_tried = std::mem::take(&mut self.is_past_last_edit);
        if self.reuse_range(piece, entry)? {
            return Ok(true);
        }
        // A file that is wholly new would otherwise be read and hashed twice.
        let is_worth_trying =
            self.misses < MOVED_AFTER_PIECES || self.misses.is_multiple_of(MOVED_AFTER_PIECES);
        self.is_past_last_edit =
            !has_tried && is_worth_trying && self.reuse_from_end(piece, entry)?;
        Ok(self.is_past_last_edit)
    }

    /// After a file's last insertion or deletion, each byte is as far from the end as it was.
    fn reuse_from_end(&mut self, piece: PieceIndex, entry: EntryId) -> anyhow::Result<bool> {
        let (destination, plan) = (self.destination, &self.destination.plan);
        let payload = &plan.payload;
        let size = payload.manifest().size(entry);
        let mut find = || {
            let old = plan.old_version(entry, &mut plan.old_versions())?;
            let old_size = os::Stat::of(&old).ok()?.size_bytes;
            let segment = payload.range(piece).filter(|_| old_size != size)?;
            let offset = old_size.checked_sub(size - segment.offset)?;
            self.bytes.resize(segment.length, 0);
            crate::read_segment(payload, &old, Segment { offset, ..segment }, &mut self.bytes)
                .ok()?;
            self.book.hash(piece)
        };
        let hash = if plan.is(entry, STAGED) { find() } else { None };
        match hash.and_then(|hash| payload.verify(piece, &self.bytes, &hash).ok()) {
            Some(verified) => destination.write(&verified).map(|()| true),
            None => Ok(false),
        }
    }

    fn reuse_range(&mut self, piece: PieceIndex, entry: EntryId) -> anyhow::Result<bool> {
        let (destination, plan) = (self.destination, &self.destination.plan);
        let staged = || destination.staged_tree().in_staging()?.read(entry).ok();
        if plan.is(entry, PREFILLED) && self.load(piece, |_| staged()).is_some() {
            // An earlier transfer's staging says nothing of whether the old file is right too.
            if destination.is_resumed()
                && !plan.is(entry, DIFFERS)
                && self.load(piece, |_| read_in_place(plan, entry)).is_none()
            {
                plan.set(entry, DIFFERS);
            }
            return Ok(true);
        }
        let mut old_versions = plan.old_versions();
        let Some(verified) =
            self.load(piece, |id| open_old_version(destination, id, &mut old_versions))
        else {
            return Ok(false);
        };
        if plan.is(entry, STAGED) {
            destination.write(&verified)?;
        }
        Ok(true)
    }

    /// Handles the first difference in a file that matched so far: the pieces before it must now be
    /// staged after all.
    fn stage_after_first_difference(
        &mut self,
        piece: PieceIndex,
        entry: EntryId,
        is_stopped: &dyn Fn() -> bool,
    ) -> anyhow::Result<()> {
        let (destination, plan) = (self.destination, &self.destination.plan);
        stage_large(destination.staged_tree(), entry)?;
        let is_own =
            |&piece: &PieceIndex| plan.payload.range(piece).is_some_and(|it| it.entry == entry);
        let first = (0..piece).rev().take_while(is_own).last().unwrap_or(piece);
        for piece in (first..piece).take_while(|_| !is_stopped()) {
            let staged = |_| destination.staged_tree().in_staging()?.read(entry).ok();
            if !plan.is(entry, PREFILLED) || self.load(piece, staged).is_none() {
                let verified = self.load(piece, |_| read_in_place(plan, entry));
                let Some(verified) = verified else {
                    destination.hash_index.forget();
                    bail!("{} changed while its bytes were being reused", plan.display_path(entry))
                };
                destination.write(&verified)?;
            }
        }
        plan.set(entry, STAGED);
        Ok(())
    }

    fn scan_pack(&mut self, piece: PieceIndex) -> anyhow::Result<bool> {
        let (destination, plan) = (self.destination, &self.destination.plan);
        let entries = Vec::from_iter(plan.payload.segments(piece).iter().map(|it| it.entry));
        if !entries.iter().all(|&id| plan.is(id, SAME_SIZE | BASIS | PREFILLED)) {
            return Ok(false);
        }
        let mut old_versions = plan.old_versions();
        let mut staged = destination.staged_tree().in_staging();
        let open = |id| match &mut staged {
            Some(staged) if plan.is(id, PREFILLED) => staged.read(id).ok(),
            _ => open_old_version(destination, id, &mut old_versions),
        };
        let Some(verified) = self.load(piece, open) else { return Ok(false) };
        let all_stay = entries.iter().all(|&id| plan.is(id, KEEPABLE) && !plan.is(id, PREFILLED));
        if !all_stay {
            destination.write(&verified)?;
        }
        Ok(true)
    }

    /// The piece, if the files that `open` gives have it at its own place.
    fn load(
        &mut self,
        piece: PieceIndex,
        mut open: impl FnMut(EntryId) -> Option<File>,
    ) -> Option<VerifiedPiece<'_>> {
        let payload = self.destination.payload();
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

fn read_in_place(plan: &Plan, id: EntryId) -> Option<File> {
    plan.tree_of_old(id, &mut plan.old_versions()).read(id).ok()
}

fn open_old_version(
    destination: &Destination,
    id: EntryId,
    old_versions: &mut OldVersions,
) -> Option<File> {
    if destination.plan.is(id, SAME_SIZE) {
        open_old(destination, id, old_versions)
    } else {
        destination.plan.old_version(id, old_versions)
    }
}
