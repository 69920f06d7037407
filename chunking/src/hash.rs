//! Piece hashes. A large file's are subtrees of its BLAKE3 tree, so together they give `b3sum`'s root.

use std::fmt;
use std::iter::Peekable;
use std::ops::Range;

use blake3::hazmat::{
    HasherExt, Mode, left_subtree_len, merge_subtrees_non_root, merge_subtrees_root,
};

use crate::{Payload, PieceIndex};

/// A hole is hashed in parts of at most this, which threads can share out.
const MAX_HOLE_BYTES: u64 = 256 << 20;

/// The hash of one piece. For a large file, it depends on the piece's offset as well as its bytes.
pub type PieceHash = [u8; 32];

/// The BLAKE3 hash of a whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileHash(pub [u8; 32]);

impl fmt::Display for FileHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from_bytes(self.0).fmt(f)
    }
}

/// Bytes that matched their piece's hash. Only a `verify` makes one.
#[derive(Debug)]
pub struct VerifiedPiece<'a> {
    index: PieceIndex,
    bytes: &'a [u8],
}

impl<'a> VerifiedPiece<'a> {
    pub(crate) fn if_true(
        matches: bool,
        index: PieceIndex,
        bytes: &'a [u8],
    ) -> Result<Self, BadPiece> {
        matches.then_some(Self { index, bytes }).ok_or(BadPiece(index))
    }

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

pub(crate) fn of_piece(offset: Option<u64>, bytes: &[u8]) -> PieceHash {
    match offset {
        Some(offset) => {
            blake3::Hasher::new().set_input_offset(offset).update(bytes).finalize_non_root()
        }
        None => blake3::hash(bytes).into(),
    }
}

/// The BLAKE3 tree of a payload that is one file.
pub struct FileTree<'a>(&'a Payload);

enum Leaf {
    Piece(PieceIndex),
    Hole(Range<u64>),
}

impl<'a> FileTree<'a> {
    pub fn of(payload: &'a Payload) -> Option<Self> {
        payload.manifest().is_one_file().then_some(Self(payload))
    }

    /// The subtrees that no piece covers, in order.
    pub fn holes(&self) -> Vec<Range<u64>> {
        let mut holes = Vec::new();
        self.walk(&mut |leaf| {
            if let Leaf::Hole(hole) = leaf {
                holes.push(hole);
            }
            Some([0; 32])
        });
        holes
    }

    /// BLAKE3 mixes each block's place into its hash, so every zero must be hashed.
    pub fn hash_hole(hole: Range<u64>) -> PieceHash {
        let zeros = vec![0; 256 << 10];
        let mut hasher = blake3::Hasher::new();
        hasher.set_input_offset(hole.start);
        for at in hole.clone().step_by(zeros.len()) {
            hasher.update(&zeros[..(hole.end - at).min(zeros.len() as u64) as usize]);
        }
        hasher.finalize_non_root()
    }

    /// `holes` are the hashes of [`Self::holes`]. `None` if any hash is missing.
    pub fn fold(
        &self,
        pieces: impl Fn(PieceIndex) -> Option<PieceHash>,
        holes: &[PieceHash],
    ) -> Option<FileHash> {
        let mut holes = holes.iter().copied();
        self.walk(&mut |leaf| match leaf {
            Leaf::Piece(piece) => pieces(piece),
            Leaf::Hole(_) => holes.next(),
        })
    }

    fn walk(&self, leaf: &mut impl FnMut(Leaf) -> Option<PieceHash>) -> Option<FileHash> {
        let mut pieces = self.0.data_pieces().peekable();
        let hash = match self.0.manifest().size(0) {
            0 => blake3::hash(&[]).into(),
            _ if !self.0.is_large(0) => leaf(Leaf::Piece(pieces.next()?))?,
            size => {
                let (left, right) = self.children(0..size, &mut pieces, leaf)?;
                merge_subtrees_root(&left, &right, Mode::Hash).into()
            }
        };
        Some(FileHash(hash))
    }

    fn children(
        &self,
        node: Range<u64>,
        pieces: &mut Peekable<Range<PieceIndex>>,
        leaf: &mut impl FnMut(Leaf) -> Option<PieceHash>,
    ) -> Option<(PieceHash, PieceHash)> {
        let mut subtree = |node: Range<u64>| {
            let next = pieces.peek().and_then(|&piece| self.0.range(piece));
            match (next.filter(|next| next.offset < node.end), node.end - node.start) {
                (None, ..=MAX_HOLE_BYTES) => leaf(Leaf::Hole(node)),
                (Some(next), length)
                    if next.length as u64 == length && next.offset == node.start =>
                {
                    leaf(Leaf::Piece(pieces.next()?))
                }
                _ => self
                    .children(node, pieces, leaf)
                    .map(|(l, r)| merge_subtrees_non_root(&l, &r, Mode::Hash)),
            }
        };
        let middle = node.start + left_subtree_len(node.end - node.start);
        Some((subtree(node.start..middle)?, subtree(middle..node.end)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Item;
    use crate::manifest::tests::build;

    #[test]
    fn pieces_and_holes_fold_to_the_plain_blake3_hash() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.u64(..12) * (32 << 10) + [0, 1, 1024, 32_767][random.usize(..4)];
            let mut edges = Vec::from_iter((0..random.usize(..7)).map(|_| random.u64(..=size)));
            edges.sort_unstable();
            edges.dedup();
            let extents =
                Vec::from_iter(edges.as_chunks().0.iter().map(|&[start, end]| start..end));
            let mut file = vec![0; size as usize];
            extents
                .iter()
                .for_each(|it| random.fill(&mut file[it.start as usize..it.end as usize]));

            let item =
                Item::File { size_bytes: size, extents: Some(extents).filter(|_| seed % 3 > 0) };
            let payload = Payload::of(build(vec![(0, "f", item)]).unwrap()).unwrap().0;
            let tree = FileTree::of(&payload).unwrap();
            let holes = Vec::from_iter(tree.holes().into_iter().map(FileTree::hash_hole));
            let hash = |piece| {
                let part = payload.segments(piece)[0];
                Some(payload.hash(piece, &file[part.offset as usize..][..part.length]))
            };
            assert_eq!(
                tree.fold(hash, &holes),
                Some(FileHash(blake3::hash(&file).into())),
                "seed {seed}"
            );
        }
    }
}
