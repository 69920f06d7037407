//! Rebuilds a piece from an older version of its files, wherever its bytes have moved to.
//!
//! An uploader describes a piece as content-defined chunks. The downloader finds what it can of them, and
//! asks for the rest. A chunk's hash is weak, since the whole piece is then verified like any other.

use std::ops::Range;

use fastcdc::v2020::FastCDC;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// Two bytes of length less one, and eight of hash.
const CHUNK_BYTES: usize = 10;
/// The index of old files is thinned to about this many chunks, of 16 bytes each.
const MAX_ANCHORS: u64 = 1 << 19;

#[derive(Clone, Copy)]
pub struct Chunker {
    average: usize,
}

impl Chunker {
    /// A piece is 64 chunks or more, and its recipe still fits a message.
    pub fn for_pieces_of(piece_bytes: u32) -> Self {
        Self { average: (piece_bytes as usize / 64).clamp(2 << 10, 16 << 10) }
    }

    fn max_bytes(self) -> usize {
        self.average * 4
    }

    /// Each chunk's range in `bytes`, and its hash.
    pub fn chunks(self, bytes: &[u8]) -> impl Iterator<Item = (Range<usize>, u64)> {
        let cuts =
            FastCDC::new(bytes, (self.average / 4) as _, self.average as _, self.max_bytes() as _);
        cuts.map(|cut| cut.offset..cut.offset + cut.length)
            .map(|at| (at.clone(), xxh3_64(&bytes[at])))
    }

    /// `parts` are the piece's bytes, file by file.
    pub fn describe<'a>(self, parts: impl Iterator<Item = &'a [u8]>) -> Recipe {
        let encode = |(at, hash): (Range<usize>, u64)| {
            ((at.len() - 1) as u16).to_le_bytes().into_iter().chain(hash.to_le_bytes())
        };
        Recipe(parts.flat_map(|part| self.chunks(part)).flat_map(encode).collect())
    }
}

/// Where some of an old file's chunks are. Their neighbours are found by looking beside them.
pub struct Anchors {
    one_in: u64,
    places: Vec<(u64, u64)>,
}

impl Anchors {
    /// `total_bytes` is the size of all the files that may be indexed.
    pub fn new(chunker: Chunker, total_bytes: u64) -> Self {
        Self {
            one_in: (total_bytes / chunker.average as u64).div_ceil(MAX_ANCHORS).max(1),
            places: Vec::new(),
        }
    }

    pub fn add(&mut self, hash: u64, offset: u64) {
        let repeat = self.places.last().is_some_and(|&(last, _)| last == hash);
        if hash.is_multiple_of(self.one_in)
            && !repeat
            && (self.places.len() as u64) < 2 * MAX_ANCHORS
        {
            self.places.push((hash, offset));
        }
    }

    /// Readies the index for lookups, once all chunks have been added.
    pub fn sorted(mut self) -> Self {
        self.places.sort_unstable();
        self.places.shrink_to_fit();
        self
    }

    fn find(&self, hash: u64) -> Option<u64> {
        self.places.binary_search_by_key(&hash, |&(hash, _)| hash).ok().map(|at| self.places[at].1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe(#[serde(with = "serde_bytes")] Vec<u8>);

impl Recipe {
    pub fn wire_bytes(&self) -> usize {
        self.0.len()
    }

    /// Fills what it can of `piece[part]`, which is the bytes at `offset` of a file, and gives the
    /// ranges of the piece that it has filled. `read` fills a buffer from the old file, if it can.
    /// `shift` is how far from their new place the last bytes were found.
    pub fn rebuild(
        &self,
        piece: &mut [u8],
        part: Range<usize>,
        offset: u64,
        anchors: Option<&Anchors>,
        shift: &mut i64,
        read: impl FnMut(&mut [u8], u64) -> bool,
    ) -> Vec<Range<usize>> {
        self.locate(piece, part, offset, anchors, shift, read)
            .into_iter()
            .map(|(at, _)| at)
            .collect()
    }

    /// Like [`Self::rebuild`], and gives with each range where in the old file it was found.
    pub fn locate(
        &self,
        piece: &mut [u8],
        part: Range<usize>,
        offset: u64,
        anchors: Option<&Anchors>,
        shift: &mut i64,
        mut read: impl FnMut(&mut [u8], u64) -> bool,
    ) -> Vec<(Range<usize>, u64)> {
        let inside = |(at, _): &(Range<usize>, u64)| at.start >= part.start && at.end <= part.end;
        let chunks = Vec::from_iter(self.chunks().filter(inside));
        let file_offset = |at: &Range<usize>| (offset + (at.start - part.start) as u64) as i64;
        let mut is_at = |(at, hash): &(Range<usize>, u64), shift: i64| {
            let from = u64::try_from(file_offset(at).saturating_add(shift));
            let bytes = &mut piece[at.clone()];
            from.is_ok_and(|from| read(bytes, from)) && xxh3_64(bytes) == *hash
        };
        let mut found = Vec::new();
        for chunk @ (at, hash) in &chunks {
            let anchored =
                anchors.and_then(|it| it.find(*hash)).map(|from| from as i64 - file_offset(at));
            let mut guesses =
                anchored.into_iter().chain([*shift]).chain((*shift != 0).then_some(0));
            found.push(guesses.find(|&guess| is_at(chunk, guess)).inspect(|&good| *shift = good));
        }
        for at in (1..chunks.len()).rev() {
            found[at - 1] =
                found[at - 1].or_else(|| found[at].filter(|&next| is_at(&chunks[at - 1], next)));
        }
        let place = |((at, _), shift): ((Range<usize>, u64), Option<i64>)| {
            let from = (file_offset(&at) + shift?) as u64;
            Some((at, from))
        };
        chunks.into_iter().zip(found).filter_map(place).collect()
    }

    /// The ranges of a piece of this length that `filled` does not cover. `filled` must be in
    /// order.
    pub fn missing(length: usize, filled: &[Range<usize>]) -> Vec<(u32, u32)> {
        let starts = [0].into_iter().chain(filled.iter().map(|range| range.end));
        let gaps = starts.zip(filled.iter().map(|range| range.start).chain([length]));
        gaps.filter(|(start, end)| start < end)
            .map(|(start, end)| (start as u32, (end - start) as u32))
            .collect()
    }

    fn chunks(&self) -> impl Iterator<Item = (Range<usize>, u64)> {
        self.0.as_chunks::<CHUNK_BYTES>().0.iter().scan(0, |end, &[low, high, ref hash @ ..]| {
            let start =
                std::mem::replace(end, *end + usize::from(u16::from_le_bytes([low, high])) + 1);
            Some((start..*end, u64::from_le_bytes(*hash)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 256 << 10;

    /// How many bytes of `new` must be sent to one who has `old`, and an index thinned for this size.
    fn sent(old: &[u8], new: &[u8], total_bytes: u64) -> u32 {
        let chunker = Chunker::for_pieces_of(PIECE as u32);
        let mut anchors = Anchors::new(chunker, total_bytes);
        for (at, hash) in chunker.chunks(old) {
            anchors.add(hash, at.start as u64);
        }
        let anchors = anchors.sorted();
        let mut shift = 0;
        let mut sent = 0;
        let read = |bytes: &mut [u8], from: u64| {
            old.get(from as usize..from as usize + bytes.len())
                .map(|it| bytes.copy_from_slice(it))
                .is_some()
        };
        for (offset, wanted) in (0..).step_by(PIECE).zip(new.chunks(PIECE)) {
            let recipe = chunker.describe([wanted].into_iter());
            let mut piece = vec![0; wanted.len()];
            let filled = recipe.rebuild(
                &mut piece,
                0..wanted.len(),
                offset,
                Some(&anchors),
                &mut shift,
                read,
            );
            for (start, length) in Recipe::missing(wanted.len(), &filled) {
                let gap = start as usize..(start + length) as usize;
                piece[gap.clone()].copy_from_slice(&wanted[gap]);
                sent += length;
            }
            assert!(piece == wanted);
        }
        sent
    }

    #[test]
    fn only_the_chunks_around_a_change_are_missing() {
        let mut old = vec![0; 8 * PIECE];
        fastrand::Rng::with_seed(1).fill(&mut old);
        let inserted = [&old[..1000], &[7; 100], &old[1000..]].concat();
        let swapped = [&old[3 * PIECE + 5..], &old[..3 * PIECE + 5]].concat();
        let mut overwritten = old.clone();
        overwritten[PIECE + 9000] ^= 1;
        for total_bytes in [0, 16 << 30] {
            assert_eq!(sent(&old, &old, total_bytes), 0);
            for new in [&inserted, &swapped, &overwritten] {
                assert!((1..=16 << 10).contains(&sent(&old, new, total_bytes)));
            }
        }
        assert_eq!(sent(&[], &old, 0), old.len() as u32);
    }
}
