//! The pieces that a source has read, cannot read again, and must hold until every host has them.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard};

use bytes::Bytes;
use covey_chunking::PieceIndex;
use covey_swarm::Window;

pub(crate) struct HeldWindow {
    size: Window,
    state: Mutex<State>,
    moved: Condvar,
}

#[derive(Default)]
struct State {
    pieces: BTreeMap<PieceIndex, Bytes>,
    /// Every host has the pieces below this.
    delivered: PieceIndex,
    is_stopped: bool,
}

impl HeldWindow {
    pub(super) fn new(size: Window) -> Self {
        Self { size, state: Mutex::default(), moved: Condvar::new() }
    }

    /// Waits until the slowest host is within a window of the piece. Returns false if the source is stopped first.
    pub(super) fn wait_for_room(&self, piece: PieceIndex) -> bool {
        let is_full = |state: &mut State| {
            !state.is_stopped && piece >= state.delivered.saturating_add(self.size.pieces)
        };
        !self.moved.wait_while(self.state(), is_full).expect("no holder panics").is_stopped
    }

    pub(super) fn hold(&self, piece: PieceIndex, bytes: Bytes) {
        let mut state = self.state();
        if piece >= state.delivered {
            state.pieces.insert(piece, bytes);
        }
    }

    pub(super) fn get(&self, piece: PieceIndex) -> Option<Bytes> {
        self.state().pieces.get(&piece).cloned()
    }

    /// Lets the pieces below `delivered` go. A new leader may at first give a lower number than the last did.
    pub(super) fn release(&self, delivered: PieceIndex) {
        let mut state = self.state();
        if delivered > state.delivered {
            state.delivered = delivered;
            state.pieces = state.pieces.split_off(&delivered);
            self.moved.notify_all();
        }
    }

    pub(super) fn stop(&self) {
        self.state().is_stopped = true;
        self.moved.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
