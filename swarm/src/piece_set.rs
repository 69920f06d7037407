//! A set of pieces within a range: all of a payload, or a stretch of a stream that slides forward.

use std::ops::Range;

use covey_chunking::PieceIndex;
use fixedbitset::{Block, FixedBitSet};

use crate::window::tracked_around;

#[derive(Clone)]
pub struct PieceSet {
    first: PieceIndex,
    bits: FixedBitSet,
    is_sliding: bool,
}

impl PieceSet {
    /// An empty set. `piece_count` is `None` for a stream.
    pub fn new(piece_count: Option<u32>) -> Self {
        let length = piece_count.unwrap_or(tracked_around(0).end);
        let bits = FixedBitSet::with_capacity(length as usize);
        Self { first: 0, bits, is_sliding: piece_count.is_none() }
    }

    /// An empty set with the same range.
    pub(crate) fn emptied(&self) -> Self {
        Self { bits: FixedBitSet::with_capacity(self.bits.len()), ..*self }
    }

    pub fn range(&self) -> Range<PieceIndex> {
        self.first..self.first + self.bits.len() as u32
    }

    pub(crate) fn is_sliding(&self) -> bool {
        self.is_sliding
    }

    pub fn contains(&self, piece: PieceIndex) -> bool {
        piece.checked_sub(self.first).is_some_and(|at| self.bits.contains(at as usize))
    }

    /// Returns whether the piece is new. One outside the range is not kept.
    pub fn insert(&mut self, piece: PieceIndex) -> bool {
        self.range().contains(&piece) && !self.bits.put((piece - self.first) as usize)
    }

    pub(crate) fn set(&mut self, piece: PieceIndex, is_member: bool) {
        if self.range().contains(&piece) {
            self.bits.set((piece - self.first) as usize, is_member);
        }
    }

    /// Moves a stream's range forward to lie around `position`. Returns by how many pieces.
    pub fn slide_to(&mut self, position: PieceIndex) -> u32 {
        let first = tracked_around(position).start;
        if !self.is_sliding || first <= self.first {
            return 0;
        }
        let mut slid = Self { first, ..self.emptied() };
        self.iter().for_each(|piece| slid.set(piece, true));
        first - std::mem::replace(self, slid).first
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = PieceIndex> {
        self.bits.ones().map(|at| self.first + at as u32)
    }

    /// The members of both sets, highest first. The two must have the same range.
    pub(crate) fn common_newest_first(&self, other: &Self) -> impl Iterator<Item = PieceIndex> {
        let blocks = self.bits.as_slice().iter().zip(other.bits.as_slice()).map(|(a, b)| a & b);
        blocks.enumerate().rev().filter(|&(_, bits)| bits != 0).flat_map(|(block, mut bits)| {
            let start = self.first + block as u32 * Block::BITS;
            std::iter::from_fn(move || {
                let bit = bits.checked_ilog2()?;
                bits ^= 1 << bit;
                Some(start + bit)
            })
        })
    }
}
