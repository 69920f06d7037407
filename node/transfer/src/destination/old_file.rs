//! Reads an older version of a file, for the bytes that a newer one shares with it.

use std::fs::File;
use std::io;

use covey_chunking::{Anchors, Chunker};

use crate::os;

const BUFFER_BYTES: u64 = 256 << 10;
/// Sixteen of the largest chunks, so little is read twice at the ends of blocks.
const INDEX_BLOCK_BYTES: u64 = 1 << 20;

/// Turns many small reads, mostly in order, into a few large ones.
pub(super) struct OldFile<'a> {
    file: &'a File,
    /// Zero if the size cannot be found, so that nothing is reused.
    pub(super) size_bytes: u64,
    /// Its reads stay out of the page cache.
    is_huge: bool,
    buffer_offset: u64,
    buffer: Vec<u8>,
}

impl<'a> OldFile<'a> {
    pub(super) fn new(file: &'a File, is_huge: bool) -> Self {
        let size_bytes = os::Stat::of(file).map_or(0, |stat| stat.size_bytes);
        Self { file, size_bytes, is_huge, buffer_offset: 0, buffer: Vec::new() }
    }

    /// Returns false if the file does not have these bytes, or cannot be read.
    pub(super) fn read(&mut self, to: &mut [u8], from: u64) -> bool {
        let end = from.saturating_add(to.len() as u64);
        if end > self.size_bytes {
            return false;
        }
        let buffered = self.buffer_offset..=self.buffer_offset + self.buffer.len() as u64;
        if !buffered.contains(&from) || !buffered.contains(&end) {
            // A jump reads only what was asked for, since it is often a guess that fails.
            let ahead =
                if buffered.contains(&from) { BUFFER_BYTES.min(self.size_bytes - from) } else { 0 };
            self.buffer_offset = from;
            self.buffer.resize(to.len().max(ahead as usize), 0);
            if read_at(self.file, self.is_huge, &mut self.buffer, from).is_err() {
                self.buffer.clear();
                return false;
            }
        }
        to.copy_from_slice(&self.buffer[(from - self.buffer_offset) as usize..][..to.len()]);
        true
    }

    /// Reads the whole file. `total_bytes` is the size of all the files that may be indexed.
    pub(super) fn index(
        &self,
        chunker: Chunker,
        total_bytes: u64,
        is_stopped: &dyn Fn() -> bool,
    ) -> Anchors {
        let mut anchors = Anchors::new(chunker, total_bytes);
        let mut block = Vec::new();
        for data in os::data_in(self.file, 0..self.size_bytes) {
            let mut offset = data.start;
            while offset < data.end && !is_stopped() {
                block.resize((data.end - offset).min(INDEX_BLOCK_BYTES) as usize, 0);
                if read_at(self.file, self.is_huge, &mut block, offset).is_err() {
                    break;
                }
                // The chunk that the block's end has cut off begins the next block.
                let is_last = offset + block.len() as u64 == data.end;
                let start = offset;
                for (at, hash) in
                    chunker.chunks(&block).filter(|(at, _)| is_last || at.end < block.len())
                {
                    anchors.add(hash, start + at.start as u64);
                    offset = start + at.end as u64;
                }
            }
        }
        anchors.sorted()
    }
}

/// A huge file's reads stay out of the page cache.
pub(super) fn read_at(file: &File, is_huge: bool, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    if is_huge {
        os::read_quietly(file, bytes, offset).map(drop)
    } else {
        os::read_at(file, bytes, offset)
    }
}

/// Whether the first `size_bytes` of two files can be read, and are the same.
pub(super) fn have_same_bytes(files: [&File; 2], size_bytes: u64) -> bool {
    let mut blocks = [Vec::new(), Vec::new()];
    (0..size_bytes).step_by(BUFFER_BYTES as usize).all(|offset| {
        let are_read = files.iter().zip(&mut blocks).all(|(file, block)| {
            block.resize(BUFFER_BYTES.min(size_bytes - offset) as usize, 0);
            read_at(file, size_bytes > crate::HUGE_BYTES, block, offset).is_ok()
        });
        are_read && blocks[0] == blocks[1]
    })
}
