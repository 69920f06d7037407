//! Makes pieces out of an older file's bytes, wherever in it they are. Each is verified like any other.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32};
use std::sync::{Arc, RwLock};

use covey_chunking::{Anchors, Chunker, EntryId, PieceIndex, Recipe, Segment};

use super::old_file::OldFile;
use super::plan::Plan;
use super::state::{BASIS, EXISTS};

/// A smaller piece is fetched whole: its recipe would cost a round trip to save a packet or two.
const MIN_RECIPE_BYTES: u64 = 8 << 10;
/// The older version of a small file is searched for moved chunks only up to this size.
const MAX_INDEXED_FOR_PACK_BYTES: u64 = 4 << 20;
/// After this many recipes in a row have found nothing, only one piece in `PROBE_EVERY` gets one.
const MAX_FRUITLESS: u32 = 32;
const PROBE_EVERY: u32 = 8;

/// What one transfer has learned of where its pieces' bytes are in older files.
#[derive(Default)]
pub(super) struct Delta {
    anchors: RwLock<HashMap<EntryId, Arc<Anchors>>>,
    recipes: RecipeHistory,
}

impl Delta {
    pub(super) fn wants_recipe(&self, plan: &Plan, piece: PieceIndex) -> bool {
        if plan.is_dry_run() {
            return !plan.write_options.diff;
        }
        let old_version =
            plan.payload.segments(piece).into_iter().filter(|it| plan.is(it.entry, EXISTS | BASIS));
        self.recipes.is_worth_asking(piece, old_version.map(|segment| segment.length as u64).sum())
    }

    /// Fills what it can of a piece, and gives the ranges that are still missing.
    pub(super) fn rebuild(
        &self,
        plan: &Plan,
        piece: PieceIndex,
        recipe: &Recipe,
        bytes: &mut [u8],
    ) -> Vec<(u32, u32)> {
        let mut old_versions = plan.old_versions();
        let mut filled = Vec::new();
        for segment @ Segment { entry, offset, .. } in plan.payload.segments(piece) {
            let Some(file) = plan.old_version(entry, &mut old_versions) else { continue };
            let mut old = old_file(plan, entry, &file);
            let is_large = plan.payload.is_large(entry);
            let mut shift = if is_large { self.recipes.shift.load(Relaxed) } else { 0 };
            let mut rebuild = |anchors: Option<&Anchors>, old: &mut OldFile| {
                recipe.rebuild(bytes, segment.within(), offset, anchors, &mut shift, |to, from| {
                    old.read(to, from)
                })
            };
            let anchors = self.anchors.read().expect("no holder panics").get(&entry).cloned();
            let mut found = rebuild(anchors.as_deref(), &mut old);
            let is_whole = found.iter().map(Range::len).sum::<usize>() == segment.length;
            if !is_large && !is_whole && old.size_bytes <= MAX_INDEXED_FOR_PACK_BYTES {
                found = rebuild(Some(&index(plan, entry, &file, &|| false)), &mut old);
            }
            if is_large {
                self.recipes.shift.store(shift, Relaxed);
            }
            filled.extend(found);
        }
        self.recipes.note(&filled);
        Recipe::missing(bytes.len(), &filled)
    }

    pub(super) fn is_indexed(&self, id: EntryId) -> bool {
        self.anchors.read().expect("no holder panics").contains_key(&id)
    }

    /// Reads an entry's older version, so that recipes find its chunks wherever they have moved.
    pub(super) fn add_index(
        &self,
        plan: &Plan,
        id: EntryId,
        old: &File,
        is_stopped: &dyn Fn() -> bool,
    ) {
        let anchors = Arc::new(index(plan, id, old, is_stopped));
        self.anchors.write().expect("no holder panics").insert(id, anchors);
    }
}

pub(super) fn index(
    plan: &Plan,
    id: EntryId,
    file: &File,
    is_stopped: &dyn Fn() -> bool,
) -> Anchors {
    let descriptor = plan.payload.descriptor();
    let chunker = Chunker::for_pieces_of(descriptor.listing.piece_bytes());
    let total_bytes = if plan.payload.is_large(id) { descriptor.data_bytes } else { 0 };
    old_file(plan, id, file).index(chunker, total_bytes, is_stopped)
}

fn old_file<'a>(plan: &Plan, id: EntryId, file: &'a File) -> OldFile<'a> {
    OldFile::new(file, crate::is_huge(&plan.payload, id))
}

/// How recipes have fared in one transfer.
#[derive(Default)]
pub(crate) struct RecipeHistory {
    /// How far from their new place older bytes were last found.
    pub(super) shift: AtomicI64,
    /// How many pieces in a row have gained nothing from a recipe.
    fruitless: AtomicU32,
}

impl RecipeHistory {
    /// Whether to ask for a piece's recipe, where `old_bytes` of it have an older version.
    pub(crate) fn is_worth_asking(&self, piece: PieceIndex, old_bytes: u64) -> bool {
        old_bytes >= MIN_RECIPE_BYTES
            && (self.fruitless.load(Relaxed) < MAX_FRUITLESS || piece.is_multiple_of(PROBE_EVERY))
    }

    pub(crate) fn note(&self, filled: &[Range<usize>]) {
        if filled.is_empty() {
            self.fruitless.fetch_add(1, Relaxed);
        } else {
            self.fruitless.store(0, Relaxed);
        }
    }
}
