//! A task's output: two plain streams of bytes, in which everything is placed by its offset.

use std::fmt;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// Both streams, in the order of every `[_; 2]` that is indexed by `stream as usize`.
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Some bytes of a stream. With none, it says only that the stream has grown to `offset`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputChunk {
    pub stream: Stream,
    pub offset: u64,
    pub bytes: Bytes,
}

/// A stream's size, and the latest of its bytes that are known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tail {
    offset: u64,
    bytes: Vec<u8>,
    size: u64,
}

impl Tail {
    /// Takes in bytes in any order and any number of times, and keeps at most `cap` of them.
    pub fn absorb(&mut self, offset: u64, bytes: &[u8], cap: usize) {
        let Some(end) = offset.checked_add(bytes.len() as u64) else { return };
        let known_end = self.end();
        self.size = self.size.max(end);
        if bytes.is_empty() || end < known_end {
            return;
        }
        let bytes = &bytes[bytes.len().saturating_sub(cap)..];
        let offset = end - bytes.len() as u64;
        let earlier =
            if offset <= known_end { offset.saturating_sub(self.offset) as usize } else { 0 };
        self.bytes.truncate(earlier);
        self.bytes.drain(..earlier.saturating_sub(cap - bytes.len()));
        self.bytes.extend_from_slice(bytes);
        self.offset = end - self.bytes.len() as u64;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Where the known bytes begin.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The known bytes from `offset` on. There are none if the byte at `offset` is not known.
    pub fn from(&self, offset: u64) -> &[u8] {
        let skipped = offset.checked_sub(self.offset).and_then(|skip| usize::try_from(skip).ok());
        skipped.and_then(|skipped| self.bytes.get(skipped..)).unwrap_or_default()
    }

    /// The chunks from which someone else could build the same tail.
    pub fn chunks(&self, stream: Stream) -> impl Iterator<Item = OutputChunk> + use<> {
        let chunk = |offset, bytes| OutputChunk { stream, offset, bytes };
        let known = (!self.bytes.is_empty())
            .then(|| chunk(self.offset, Bytes::copy_from_slice(&self.bytes)));
        let size = (self.size > self.end()).then(|| chunk(self.size, Bytes::new()));
        known.into_iter().chain(size)
    }

    fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_holds_only_true_bytes_whatever_order_they_come_in() {
        let stream = Vec::from_iter(0..=255u8);
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut tail = Tail::default();
            let mut size = 0;
            for _ in 0..20 {
                let start = random.usize(..200);
                let end = start + random.usize(..40);
                tail.absorb(start as u64, &stream[start..end], 16);
                size = size.max(end as u64);
                let known = tail.from(tail.offset());
                assert!(known.len() <= 16 && stream[tail.offset() as usize..].starts_with(known));
                assert_eq!(tail.size(), size, "seed {seed}");
            }
            let mut copy = Tail::default();
            for it in tail.chunks(Stream::Stdout) {
                copy.absorb(it.offset, &it.bytes, 16);
            }
            assert_eq!(copy, tail, "seed {seed}");
        }
    }

    #[test]
    fn adjoining_bytes_are_joined_and_an_impossible_offset_is_ignored() {
        let mut tail = Tail::default();
        [(0, "abc"), (2, "cde"), (u64::MAX, "x"), (9, "")]
            .into_iter()
            .for_each(|(offset, text)| tail.absorb(offset, text.as_bytes(), 4));
        assert_eq!((tail.from(1), tail.from(0), tail.size()), (&b"bcde"[..], &[][..], 9));
    }
}
