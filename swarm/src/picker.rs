//! Which piece to ask an uploader for: the rarest, and of those the newest.

use std::ops::Range;

use covey_chunking::PieceIndex;
use fixedbitset::{Block, FixedBitSet};

/// Bounds the cost of a pick for a host that is far behind. One that keeps up has fewer to weigh.
const MAX_CANDIDATES: usize = 64;

/// With more equally rare pieces than this to choose from, the choice is random.
const BACKLOG: usize = 8;

pub(crate) struct Pick {
    pub(crate) piece: PieceIndex,
    /// How many wanted pieces the uploader had, up to a limit.
    pub(crate) choices: usize,
}

pub(crate) struct Picker {
    /// Pieces that have not arrived and that no prompt uploader has been asked for.
    wanted: FixedBitSet,
    /// How many uploaders hold each piece.
    holders: Vec<u8>,
    rng: fastrand::Rng,
}

impl Picker {
    pub(crate) fn new(piece_count: u32, seed: u64) -> Self {
        let mut wanted = FixedBitSet::with_capacity(piece_count as usize);
        wanted.insert_range(..);
        Self { wanted, holders: vec![0; piece_count as usize], rng: fastrand::Rng::with_seed(seed) }
    }

    pub(crate) fn wants(&self, piece: PieceIndex) -> bool {
        self.wanted.contains(piece as usize)
    }

    pub(crate) fn set_wanted(&mut self, piece: PieceIndex, wanted: bool) {
        self.wanted.set(piece as usize, wanted);
    }

    /// Adds `pieces` to what an uploader `has`, and says whether any of them is wanted.
    pub(crate) fn add_holdings(&mut self, has: &mut FixedBitSet, pieces: Range<usize>) -> bool {
        let mut useful = false;
        for piece in pieces.filter(|&piece| !has.put(piece)) {
            self.holders[piece] += 1;
            useful |= self.wanted.contains(piece);
        }
        useful
    }

    pub(crate) fn remove_holdings(&mut self, has: &FixedBitSet) {
        for piece in has.ones() {
            self.holders[piece] -= 1;
        }
    }

    /// Chooses among the wanted pieces that an uploader `has`, leaving out those that `skip` names.
    pub(crate) fn pick(
        &mut self,
        has: &FixedBitSet,
        skip: impl Fn(PieceIndex) -> bool,
    ) -> Option<Pick> {
        let mut rarest = [0; MAX_CANDIDATES];
        let mut count = 0;
        let mut fewest = u8::MAX;
        let mut choices = 0;
        let candidates = newest_first(has, &self.wanted).filter(|&piece| !skip(piece));
        for piece in candidates.take(MAX_CANDIDATES) {
            choices += 1;
            let holders = self.holders[piece as usize];
            if holders < fewest {
                count = 0;
                fewest = holders;
            }
            if holders == fewest {
                rarest[count] = piece;
                count += 1;
            }
        }
        // The source sends in order, so the newest piece is the rarest in the whole swarm. But
        // where a backlog has formed, downloaders that all chose it would leave the rest unspread.
        let at = if count > BACKLOG { self.rng.usize(..count) } else { 0 };
        (count > 0).then_some(Pick { piece: rarest[at], choices })
    }
}

/// The members of both sets, highest first.
fn newest_first<'a>(
    a: &'a FixedBitSet,
    b: &'a FixedBitSet,
) -> impl Iterator<Item = PieceIndex> + 'a {
    let blocks = a.as_slice().iter().zip(b.as_slice()).map(|(a, b)| a & b).enumerate().rev();
    blocks.filter(|&(_, bits)| bits != 0).flat_map(|(block, mut bits)| {
        std::iter::from_fn(move || {
            let bit = bits.checked_ilog2()?;
            bits ^= 1 << bit;
            Some(block as u32 * Block::BITS + bit)
        })
    })
}
