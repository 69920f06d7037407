//! A stream: one file whose length is known only at its end. Its pieces are all of one size, but for the last.

use blake3::hazmat::{Mode, merge_subtrees_non_root, merge_subtrees_root};

use crate::{BadPiece, FileHash, PieceHash, PieceIndex, Segment, VerifiedPiece};

/// What is known of a stream's length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamLayout {
    /// `None` until the stream has ended.
    pub size_bytes: Option<u64>,
}

impl StreamLayout {
    pub const PIECE_BYTES: u32 = 256 << 10;
    /// 512 TiB, which leaves room in a [`PieceIndex`] for the pieces that are tracked beyond the last.
    pub const MAX_BYTES: u64 = (Self::PIECE_BYTES as u64) << 31;

    pub fn piece_count(self) -> Option<u32> {
        self.size_bytes.map(|size| size.div_ceil(Self::PIECE_BYTES.into()) as u32)
    }

    pub fn offset(piece: PieceIndex) -> u64 {
        u64::from(piece) * u64::from(Self::PIECE_BYTES)
    }

    pub fn length(self, piece: PieceIndex) -> usize {
        let left = self.size_bytes.unwrap_or(u64::MAX).saturating_sub(Self::offset(piece));
        left.min(Self::PIECE_BYTES.into()) as usize
    }

    pub fn segment(self, piece: PieceIndex) -> Segment {
        Segment { entry: 0, offset: Self::offset(piece), at: 0, length: self.length(piece) }
    }

    /// A piece hashes as a subtree of the stream's BLAKE3 tree, unless it is the whole stream.
    pub fn hash(self, piece: PieceIndex, bytes: &[u8]) -> PieceHash {
        let is_whole = self.piece_count() == Some(1);
        crate::hash::of_piece((!is_whole).then(|| Self::offset(piece)), bytes)
    }

    pub fn verify<'a>(
        self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        let fits = !bytes.is_empty() && bytes.len() == self.length(piece);
        VerifiedPiece::if_true(fits && self.hash(piece, bytes) == *expected, piece, bytes)
    }
}

/// Folds a stream's piece hashes, in order, into `b3sum`'s root. It holds one hash for each level of the tree.
#[derive(Default)]
pub struct StreamTree {
    subtrees: Vec<PieceHash>,
    piece_count: u32,
}

impl StreamTree {
    pub fn piece_count(&self) -> u32 {
        self.piece_count
    }

    pub fn push(&mut self, hash: PieceHash) {
        // Two subtrees are merged only once a piece follows them, since the root is hashed in another way.
        while let [.., left, right] = &self.subtrees[..]
            && self.subtrees.len() > self.piece_count.count_ones() as usize
        {
            let parent = merge_subtrees_non_root(left, right, Mode::Hash);
            self.subtrees.truncate(self.subtrees.len() - 2);
            self.subtrees.push(parent);
        }
        self.subtrees.push(hash);
        self.piece_count += 1;
    }

    pub fn root(&self) -> FileHash {
        FileHash(match &self.subtrees[..] {
            [] => blake3::hash(&[]).into(),
            [whole] => *whole,
            [first, middle @ .., last] => {
                let merge = |right, left| merge_subtrees_non_root(left, &right, Mode::Hash);
                merge_subtrees_root(first, &middle.iter().rfold(*last, merge), Mode::Hash).into()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fold_to_the_plain_blake3_hash_at_every_length() {
        let piece_bytes = StreamLayout::PIECE_BYTES as usize;
        let mut bytes = vec![0; 9 * piece_bytes];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for size in (0..9).flat_map(|pieces| [0, 1, 1025].map(|more| pieces * piece_bytes + more)) {
            let layout = StreamLayout { size_bytes: Some(size as u64) };
            let mut tree = StreamTree::default();
            for (piece, bytes) in (0..).zip(bytes[..size].chunks(piece_bytes)) {
                let hash = layout.hash(piece, bytes);
                assert!(layout.verify(piece, bytes, &hash).is_ok());
                assert!(layout.verify(piece + 1, bytes, &hash).is_err());
                tree.push(hash);
            }
            assert_eq!(tree.root(), FileHash(blake3::hash(&bytes[..size]).into()), "{size}");
        }
    }
}
