//! Piece hashes. Each is a subtree of the file's BLAKE3 tree, so together they give `b3sum`'s root.

use std::fmt;

use blake3::hazmat::{HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root};

use crate::{Layout, PieceIndex};

/// The hash of one piece. It depends on the piece's offset as well as its bytes.
pub type PieceHash = [u8; 32];

/// The BLAKE3 hash of a whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileHash(pub [u8; 32]);

impl fmt::Display for FileHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from_bytes(self.0).fmt(f)
    }
}

/// Bytes that matched their piece's hash. Only [`Layout::verify`] makes one.
#[derive(Debug)]
pub struct VerifiedPiece<'a> {
    index: PieceIndex,
    bytes: &'a [u8],
}

impl VerifiedPiece<'_> {
    pub fn index(&self) -> PieceIndex {
        self.index
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("piece {0} does not match its hash")]
pub struct BadPiece(pub PieceIndex);

impl Layout {
    /// Hashes a piece. `bytes` must have the piece's length.
    pub fn hash(&self, piece: PieceIndex, bytes: &[u8]) -> PieceHash {
        // A root node hashes differently from any other, and a lone piece is its file's root.
        if self.piece_count() == 1 {
            return blake3::hash(bytes).into();
        }
        blake3::Hasher::new().set_input_offset(self.offset(piece)).update(bytes).finalize_non_root()
    }

    pub fn verify<'a>(
        &self,
        index: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        let fits = index < self.piece_count() && bytes.len() == self.length(index);
        if !fits || self.hash(index, bytes) != *expected {
            return Err(BadPiece(index));
        }
        Ok(VerifiedPiece { index, bytes })
    }

    /// Folds the hashes of all pieces, in order, into the file's. `None` if there are too few.
    pub fn fold(&self, mut hashes: impl Iterator<Item = PieceHash>) -> Option<FileHash> {
        if self.piece_count() == 1 {
            return hashes.next().map(FileHash);
        }
        let (left, right) = children(self.piece_count(), &mut hashes)?;
        Some(FileHash(merge_subtrees_root(&left, &right, Mode::Hash).into()))
    }
}

/// The two subtrees over the next `count` pieces. The left takes the largest power of two.
fn children(
    count: u32,
    hashes: &mut impl Iterator<Item = PieceHash>,
) -> Option<(PieceHash, PieceHash)> {
    let mut subtree = |count| match count {
        1 => hashes.next(),
        _ => children(count, hashes).map(|(l, r)| merge_subtrees_non_root(&l, &r, Mode::Hash)),
    };
    let left = count.next_power_of_two() / 2;
    Some((subtree(left)?, subtree(count - left)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_bytes(len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
        bytes
    }

    #[test]
    fn pieces_fold_to_the_plain_blake3_hash() {
        for piece_bytes in [1024, 4096] {
            for pieces in 0..20 {
                for extra in [0, 1, piece_bytes - 1] {
                    let file = random_bytes(pieces * piece_bytes + extra);
                    let layout = Layout::new(file.len() as u64, piece_bytes as u32).unwrap();
                    let hashes = (0..layout.piece_count()).map(|i| {
                        layout.hash(i, &file[layout.offset(i) as usize..][..layout.length(i)])
                    });
                    assert_eq!(layout.fold(hashes), Some(FileHash(blake3::hash(&file).into())));
                }
            }
        }
    }

    #[test]
    fn only_the_right_bytes_in_the_right_place_verify() {
        let layout = Layout::new(3072, 1024).unwrap();
        let mut piece = random_bytes(1024);
        let hash = layout.hash(1, &piece);
        assert_eq!(layout.verify(1, &piece, &hash).unwrap().bytes(), piece);
        assert_eq!(layout.verify(2, &piece, &hash).unwrap_err(), BadPiece(2));
        assert_eq!(layout.verify(3, &[], &hash).unwrap_err(), BadPiece(3));
        assert_eq!(layout.verify(1, &random_bytes(2048), &hash).unwrap_err(), BadPiece(1));
        piece[1000] ^= 1;
        assert_eq!(layout.verify(1, &piece, &hash).unwrap_err(), BadPiece(1));
    }
}
