//! The division of a run of bytes into aligned, power-of-two pieces.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A piece's place in its payload, counted from zero.
pub type PieceIndex = u32;

const MIN_PIECE_BYTES: u32 = 32 << 10;
/// Above this, a piece no longer stays in a core's cache from decryption to the write.
const CACHED_PIECE_BYTES: u32 = 512 << 10;
const MAX_PIECE_BYTES: u32 = 4 << 20;

/// The last host lags the source by some tens of pieces, which is about 3% of this many.
/// Twice as many halve that, and cost as much again in messages.
const WANTED_PIECES: u64 = 1024;
/// Every host keeps 32 bytes of hash a piece, so pieces grow again to hold that to 4 MiB.
const COMFORTABLE_PIECES: u64 = 1 << 17;
/// Bounds the tables that a declared size makes a host allocate: 64 TiB in the largest pieces.
pub(crate) const MAX_PIECES: u64 = 1 << 24;

/// A size, and that of the pieces into which it is cut. A size of zero is one empty piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Unchecked")]
#[schemars(!try_from)]
pub struct Layout {
    size_bytes: u64,
    #[schemars(extend("enum" = Vec::from_iter((10..=MAX_PIECE_BYTES.ilog2()).map(|power| 1u32 << power))))]
    piece_bytes: u32,
}

impl Layout {
    /// Chooses the piece size for a whole payload.
    pub fn for_size(size_bytes: u64) -> Result<Self, BadLayout> {
        let to_make = |pieces: u64| size_bytes.div_ceil(pieces).next_power_of_two();
        let piece_bytes = to_make(WANTED_PIECES)
            .clamp(MIN_PIECE_BYTES.into(), CACHED_PIECE_BYTES.into())
            .max(to_make(COMFORTABLE_PIECES))
            .min(MAX_PIECE_BYTES.into());
        Self::new(size_bytes, piece_bytes as u32)
    }

    pub fn new(size_bytes: u64, piece_bytes: u32) -> Result<Self, BadLayout> {
        let allowed = blake3::CHUNK_LEN as u32..=MAX_PIECE_BYTES;
        if !piece_bytes.is_power_of_two() || !allowed.contains(&piece_bytes) {
            return Err(BadLayout::PieceSize(piece_bytes));
        }
        if size_bytes.div_ceil(piece_bytes.into()) > MAX_PIECES {
            return Err(BadLayout::TooManyPieces(size_bytes));
        }
        Ok(Self { size_bytes, piece_bytes })
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// The length of every piece but the last.
    pub fn piece_bytes(&self) -> u32 {
        self.piece_bytes
    }

    pub fn piece_count(&self) -> u32 {
        self.size_bytes.div_ceil(self.piece_bytes.into()).max(1) as u32
    }

    pub fn offset(&self, piece: PieceIndex) -> u64 {
        u64::from(piece) * u64::from(self.piece_bytes)
    }

    /// A piece's length in bytes; zero past the end of the file.
    pub fn length(&self, piece: PieceIndex) -> usize {
        self.size_bytes.saturating_sub(self.offset(piece)).min(self.piece_bytes.into()) as usize
    }
}

#[derive(Deserialize)]
struct Unchecked {
    size_bytes: u64,
    piece_bytes: u32,
}

impl TryFrom<Unchecked> for Layout {
    type Error = BadLayout;

    fn try_from(layout: Unchecked) -> Result<Self, BadLayout> {
        Self::new(layout.size_bytes, layout.piece_bytes)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadLayout {
    #[error("a piece size must be a power of two from 1 KiB to 4 MiB, and {0} is not")]
    PieceSize(u32),
    #[error("{0} bytes of data need more than {MAX_PIECES} pieces; the limit is 64 TiB")]
    TooManyPieces(u64),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn piece_size_follows_file_size() {
        for (size_bytes, piece_bytes, pieces) in [
            (0, 32 << 10, 1),
            (1, 32 << 10, 1),
            (64 << 20, 64 << 10, 1024),
            (512 << 20, 512 << 10, 1024),
            (20_000_000_000, 512 << 10, 38_147),
            (1 << 40, 4 << 20, 1 << 18),
        ] {
            let layout = Layout::for_size(size_bytes).unwrap();
            assert_eq!((layout.piece_bytes(), layout.piece_count()), (piece_bytes, pieces));
        }
    }

    #[test]
    fn absurd_layouts_are_refused() {
        assert_eq!(Layout::for_size(u64::MAX), Err(BadLayout::TooManyPieces(u64::MAX)));
        assert_eq!(Layout::new(1 << 40, 1024), Err(BadLayout::TooManyPieces(1 << 40)));
        for piece_bytes in [0, 512, 3000, 8 << 20] {
            assert_eq!(Layout::new(10, piece_bytes), Err(BadLayout::PieceSize(piece_bytes)));
        }
    }
}
