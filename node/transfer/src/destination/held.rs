//! What a dry run has fetched, and keeps in memory in place of a staging.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

use covey_chunking::{PieceIndex, Recipe, VerifiedPiece};

/// A dry run holds this much. Other hosts get the rest from the source.
pub(super) const MAX_HELD_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct HeldPieces(Mutex<State>);

#[derive(Default)]
struct State {
    /// With `--diff`.
    pieces: HashMap<PieceIndex, Vec<u8>>,
    /// Without `--diff`.
    recipes: HashMap<PieceIndex, Recipe>,
    bytes: usize,
}

impl HeldPieces {
    pub(super) fn hold(&self, piece: &VerifiedPiece) {
        if let Some(mut state) = self.with_room_for(piece.bytes().len()) {
            state.pieces.insert(piece.index(), piece.bytes().into());
        }
    }

    pub(super) fn hold_recipe(&self, piece: PieceIndex, recipe: &Recipe) {
        if let Some(mut state) = self.with_room_for(recipe.wire_bytes()) {
            state.recipes.insert(piece, recipe.clone());
        }
    }

    pub(super) fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> bool {
        self.state().pieces.get(&piece).map(|held| bytes.copy_from_slice(held)).is_some()
    }

    pub(super) fn recipe(&self, piece: PieceIndex) -> Option<Recipe> {
        self.state().recipes.get(&piece).cloned()
    }

    pub(super) fn has(&self, piece: PieceIndex) -> bool {
        let state = self.state();
        state.pieces.contains_key(&piece) || state.recipes.contains_key(&piece)
    }

    fn with_room_for(&self, bytes: usize) -> Option<MutexGuard<'_, State>> {
        let mut state = self.state();
        state.bytes = Some(state.bytes + bytes).filter(|&total| total <= MAX_HELD_BYTES)?;
        Some(state)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }
}
