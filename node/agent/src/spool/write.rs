//! The supervisor's side of a spool.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use covey_job::Stream;

use super::{SEGMENTS, segment_path};

/// Writes one stream. It makes no file until there is a byte to put in it.
pub(crate) struct SpoolWriter {
    folder: PathBuf,
    stream: Stream,
    segment_bytes: u64,
    segments: VecDeque<Range<u64>>,
    /// The last segment, unless writing to it has failed.
    file: Option<File>,
    size: u64,
}

impl SpoolWriter {
    pub(crate) fn new(folder: PathBuf, stream: Stream, segment_bytes: u64) -> Self {
        Self { folder, stream, segment_bytes, segments: VecDeque::new(), file: None, size: 0 }
    }

    /// If writing this much would drop segments, where the last of them ends.
    pub(crate) fn would_drop(&self, bytes: usize) -> Option<u64> {
        let added = (bytes as u64).saturating_sub(self.room()).div_ceil(self.segment_bytes);
        let dropped = (self.segments.len() as u64 + added).saturating_sub(SEGMENTS);
        self.segments.iter().skip(1).take(dropped as usize).next_back().map(|last| last.end)
    }

    /// What the disk will not take becomes a gap: a full disk must not stop the task.
    pub(crate) fn write(&mut self, mut bytes: &[u8]) {
        let end = self.size + bytes.len() as u64;
        while !bytes.is_empty() {
            match self.write_some(bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(_) => {
                    self.file = None;
                    if let Some(empty) = self.segments.pop_back_if(|it| it.is_empty()) {
                        self.remove(empty);
                    }
                    break;
                }
            }
        }
        self.size = end;
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.room() == 0 {
            if self.segments.is_empty() {
                _ = fs::create_dir(&self.folder);
            }
            self.file = Some(File::create(segment_path(&self.folder, self.stream, self.size))?);
            self.segments.push_back(self.size..self.size);
            if self.segments.len() as u64 > SEGMENTS {
                self.segments.remove(1).into_iter().for_each(|oldest| self.remove(oldest));
            }
        }
        let length = self.room().min(bytes.len() as u64) as usize;
        let written = self.file.as_ref().map_or(Ok(0), |mut file| file.write(&bytes[..length]))?;
        self.size += written as u64;
        self.segments.back_mut().into_iter().for_each(|last| last.end = self.size);
        if written == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(written) }
    }

    fn room(&self) -> u64 {
        let open = self.segments.back().filter(|_| self.file.is_some());
        open.map_or(0, |last| self.segment_bytes - (last.end - last.start))
    }

    fn remove(&self, segment: Range<u64>) {
        _ = fs::remove_file(segment_path(&self.folder, self.stream, segment.start));
    }
}
