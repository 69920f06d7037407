//! Which piece to ask an uploader for: the rarest, and of those the newest.

use std::ops::Range;

use covey_chunking::PieceIndex;

use crate::PieceSet;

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
    wanted: PieceSet,
    /// How many uploaders hold each piece in the range of `wanted`.
    holders: Vec<u8>,
    rng: fastrand::Rng,
}

impl Picker {
    pub(crate) fn new(piece_count: Option<u32>, seed: u64) -> Self {
        let mut wanted = PieceSet::new(piece_count);
        wanted.range().for_each(|piece| wanted.set(piece, true));
        Self { holders: vec![0; wanted.range().len()], wanted, rng: fastrand::Rng::with_seed(seed) }
    }

    /// Follows a stream. The pieces that come into range are wanted.
    pub(crate) fn slide_to(&mut self, position: PieceIndex) {
        let Range { end: old_end, .. } = self.wanted.range();
        let length = self.holders.len();
        self.holders.drain(..length.min(self.wanted.slide_to(position) as usize));
        self.holders.resize(length, 0);
        (old_end..self.wanted.range().end).for_each(|piece| self.wanted.set(piece, true));
    }

    pub(crate) fn wants(&self, piece: PieceIndex) -> bool {
        self.wanted.contains(piece)
    }

    pub(crate) fn set_wanted(&mut self, piece: PieceIndex, wanted: bool) {
        self.wanted.set(piece, wanted);
    }

    /// Adds `pieces` to what an uploader `has`, and says whether any of them is wanted.
    pub(crate) fn add_holdings(&mut self, has: &mut PieceSet, pieces: Range<PieceIndex>) -> bool {
        let first = self.wanted.range().start;
        let mut useful = false;
        for piece in (pieces.start.max(first)..pieces.end).filter(|&piece| has.insert(piece)) {
            self.holders[(piece - first) as usize] += 1;
            useful |= self.wanted.contains(piece);
        }
        useful
    }

    pub(crate) fn remove_holdings(&mut self, has: &PieceSet) {
        for piece in has.iter() {
            self.holders[(piece - has.range().start) as usize] -= 1;
        }
    }

    /// Chooses among the wanted pieces that an uploader `has`, leaving out those that `skip` names.
    pub(crate) fn pick(
        &mut self,
        has: &PieceSet,
        skip: impl Fn(PieceIndex) -> bool,
    ) -> Option<Pick> {
        let mut rarest = [0; MAX_CANDIDATES];
        let mut count = 0;
        let mut fewest = u8::MAX;
        let mut choices = 0;
        let candidates = has.common_newest_first(&self.wanted).filter(|&piece| !skip(piece));
        for piece in candidates.take(MAX_CANDIDATES) {
            choices += 1;
            let holders = self.holders[(piece - has.range().start) as usize];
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
