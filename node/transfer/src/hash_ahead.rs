//! Hashes a large file's pieces on several threads, for a caller that goes through them in order.

use std::fs::File;
use std::ops::Range;

use covey_chunking::{Payload, PieceHash, PieceIndex};

use crate::parallel::map_shares;
use crate::runtime;

/// A thread reads this much at a time, which pays for its start and keeps a disk's seeks few.
const BYTES_PER_THREAD: u32 = 8 << 20;

pub(crate) struct HashAhead<'a> {
    payload: &'a Payload,
    threads: usize,
    batch: Range<PieceIndex>,
    /// For each piece of the batch, its hash if it could be read.
    hashes: Vec<Option<PieceHash>>,
}

impl<'a> HashAhead<'a> {
    pub(crate) fn new(payload: &'a Payload) -> Self {
        let threads = runtime::threads_for(payload.descriptor().data_bytes);
        Self { payload, threads, batch: 0..0, hashes: Vec::new() }
    }

    /// The hash of the bytes that are in a piece's place, in the file that `open` gives.
    pub(crate) fn hash(
        &mut self,
        piece: PieceIndex,
        open: impl FnOnce() -> Option<File>,
    ) -> Option<PieceHash> {
        if !self.batch.contains(&piece) {
            self.read_batch(piece, &open()?);
        }
        *self.hashes.get((piece - self.batch.start) as usize)?
    }

    fn read_batch(&mut self, first: PieceIndex, file: &File) {
        let payload = self.payload;
        let per_thread = (BYTES_PER_THREAD / payload.descriptor().listing.piece_bytes()) as usize;
        let file_of = |piece| payload.range(piece).map(|range| range.entry);
        let later = (first..).take(self.threads * per_thread);
        let count = later.take_while(|&piece| file_of(piece) == file_of(first)).count();
        self.batch = first..first + count as PieceIndex;
        let hash_share = |pieces: Range<PieceIndex>| {
            let mut bytes = Vec::new();
            Vec::from_iter(pieces.map(|piece| {
                let segment = payload.range(piece)?;
                bytes.resize(segment.length, 0);
                crate::read_segment(payload, file, segment, &mut bytes).ok()?;
                Some(payload.hash(piece, &bytes))
            }))
        };
        self.hashes =
            map_shares(self.batch.clone(), count.div_ceil(per_thread), hash_share).concat();
    }
}
