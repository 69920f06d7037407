//! Bounds the headers of a tar, which the `tar` crate reads into memory however long they claim to be.

use std::cell::Cell;
use std::io::{self, Read};

/// The room for all that comes before an entry's bytes: its long names, its attributes and its map of holes.
const MAX_HEADER_BYTES: u64 = 4 << 20;

/// Applies to all that is read of a tar, except within [`Self::lifted`].
pub struct TarHeaderLimit {
    left_bytes: Cell<u64>,
}

struct Limited<'a, R> {
    tar: R,
    left_bytes: &'a Cell<u64>,
}

impl Default for TarHeaderLimit {
    fn default() -> Self {
        Self { left_bytes: MAX_HEADER_BYTES.into() }
    }
}

impl TarHeaderLimit {
    pub const EXCEEDED: &str = "an entry has over 4 MiB of headers";

    pub fn apply_to(&self, tar: impl Read) -> impl Read {
        Limited { tar, left_bytes: &self.left_bytes }
    }

    /// `read_entry` must read all of an entry's bytes, or the rest count as headers of the next entry.
    pub fn lifted<T>(&self, read_entry: impl FnOnce() -> T) -> T {
        self.left_bytes.set(u64::MAX);
        let read = read_entry();
        self.left_bytes.set(MAX_HEADER_BYTES);
        read
    }

    pub fn is_exceeded(&self) -> bool {
        self.left_bytes.get() == 0
    }
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.left_bytes.get() == 0 {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, TarHeaderLimit::EXCEEDED));
        }
        let length = self.tar.by_ref().take(self.left_bytes.get()).read(bytes)?;
        self.left_bytes.set(self.left_bytes.get() - length as u64);
        Ok(length)
    }
}
