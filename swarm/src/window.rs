//! The window of a payload that can be read only once: a stream, or files that are in use.
//!
//! The source holds each piece until every host has it, and reads no further than a window ahead of the
//! slowest. No host is thus more than a window from any other, and each can forget what lies further back.

use std::ops::Range;

use covey_chunking::{PieceIndex, StreamLayout};

/// At 1 GB/s, this covers a round trip of 40 ms through the master.
const WINDOW_BYTES: u32 = 48 << 20;
/// Three pages of the largest pieces: one that is being hashed, and two on their way.
const MIN_WINDOW_PIECES: u32 = 24;
const REPORTS_PER_WINDOW: u32 = 12;

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub pieces: u32,
}

impl Window {
    pub const OF_STREAM: Self = Self::for_pieces_of(StreamLayout::PIECE_BYTES);

    pub const fn for_pieces_of(piece_bytes: u32) -> Self {
        let pieces = WINDOW_BYTES / piece_bytes;
        Self { pieces: if pieces > MIN_WINDOW_PIECES { pieces } else { MIN_WINDOW_PIECES } }
    }

    /// Whether a host should tell the master that it has `stored` pieces in a row, having last told it of `told`.
    pub fn is_report_due(self, told: u32, stored: u32) -> bool {
        stored >= told + self.pieces / REPORTS_PER_WINDOW
    }
}

/// The pieces of a stream that are worth knowing of, for one who has come to `position`: nearly two windows on
/// each side. The range moves in steps, so that the tables which follow it are seldom rebuilt.
pub(crate) fn tracked_around(position: PieceIndex) -> Range<PieceIndex> {
    const STEP: u32 = 64;
    let first = position.saturating_sub(2 * Window::OF_STREAM.pieces) / STEP * STEP;
    first..first.saturating_add(4 * Window::OF_STREAM.pieces)
}
