//! The supervisor's side of a spool.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use covey_report::Stream;

use super::{SEGMENTS, segment_path};

/// Writes one stream. It makes no file until there is a byte to put in it.
pub(crate) struct SpoolWriter {
    folder: PathBuf,
    stream: Stream,
    segment_bytes: u64,
    /// How much of the stream's end also reaches clients by way of the master, with no need of the disk.
    tail_bytes: u64,
    segments: VecDeque<Range<u64>>,
    /// The last segment, unless writing to it has failed.
    file: Option<File>,
    size: u64,
    /// The end of the last bytes that a client needed and that only the tail has.
    unstored_until: u64,
}

impl SpoolWriter {
    pub(crate) fn new(
        folder: PathBuf,
        stream: Stream,
        segment_bytes: u64,
        tail_bytes: u64,
    ) -> Self {
        Self {
            folder,
            stream,
            segment_bytes,
            tail_bytes,
            segments: VecDeque::new(),
            file: None,
            size: 0,
            unstored_until: 0,
        }
    }

    /// Takes as many bytes as it can without losing any from the offset `needed_from` on, and returns how many.
    /// With no such offset it takes them all, and what does not fit becomes a gap.
    pub(crate) fn write(&mut self, bytes: &[u8], needed_from: Option<u64>) -> usize {
        let mut taken = 0;
        while taken < bytes.len() {
            let rest = &bytes[taken..];
            let step = match needed_from {
                Some(offset) => self.write_keeping(rest, offset),
                None => self.store(rest).unwrap_or_else(|| self.skip(rest.len())),
            };
            if step == 0 {
                break;
            }
            taken += step;
        }
        taken
    }

    fn write_keeping(&mut self, bytes: &[u8], needed_from: u64) -> usize {
        // More on the disk would push unstored bytes out of the tail, their only copy.
        if needed_from >= self.unstored_until {
            // The margin of one segment covers what is lost on its way when a client has to reconnect.
            if self.next_dropped().is_some_and(|it| it.end + self.segment_bytes > needed_from) {
                return 0;
            }
            loop {
                if let Some(written) = self.store(bytes) {
                    return written;
                }
                let Some(read) = self.segments.pop_front_if(|it| it.end <= needed_from) else {
                    break;
                };
                self.remove(read);
            }
        }
        let room_in_tail = needed_from.saturating_add(self.tail_bytes).saturating_sub(self.size);
        let length = room_in_tail.min(bytes.len() as u64) as usize;
        if length > 0 {
            self.skip(length);
            self.unstored_until = self.size;
        }
        length
    }

    /// The segment that the next write would drop.
    fn next_dropped(&self) -> Option<&Range<u64>> {
        self.segments.get(1).filter(|_| self.room() == 0 && self.segments.len() as u64 == SEGMENTS)
    }

    /// Puts some of the bytes on the disk. Returns `None` if the disk takes none, as when it is full.
    fn store(&mut self, bytes: &[u8]) -> Option<usize> {
        let written = self.write_some(bytes).ok().filter(|&written| written > 0);
        if written.is_none() {
            self.file = None;
            if let Some(empty) = self.segments.pop_back_if(|it| it.is_empty()) {
                self.remove(empty);
            }
        }
        written
    }

    fn skip(&mut self, length: usize) -> usize {
        self.size += length as u64;
        length
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.room() == 0 {
            if self.segments.is_empty() {
                _ = fs::create_dir(&self.folder);
            }
            self.file = Some(File::create(segment_path(&self.folder, self.stream, self.size))?);
            self.segments.push_back(self.size..self.size);
            if self.segments.len() as u64 > SEGMENTS {
                let oldest = self.segments.remove(1).expect("there are several");
                self.remove(oldest);
            }
        }
        let length = self.room().min(bytes.len() as u64) as usize;
        let written = self.file.as_ref().map_or(Ok(0), |mut file| file.write(&bytes[..length]))?;
        self.size += written as u64;
        if let Some(last) = self.segments.back_mut() {
            last.end = self.size;
        }
        Ok(written)
    }

    fn room(&self) -> u64 {
        let open = self.segments.back().filter(|_| self.file.is_some());
        open.map_or(0, |last| self.segment_bytes - (last.end - last.start))
    }

    fn remove(&self, segment: Range<u64>) {
        _ = fs::remove_file(segment_path(&self.folder, self.stream, segment.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_spool_takes_more_only_as_its_client_reads() {
        let data = tempfile::tempdir().unwrap();
        let mut writer = SpoolWriter::new(data.path().join("job"), Stream::Stdout, 10, 4);
        let taken = [0, 29, 30, 55].map(|needed_from| writer.write(&[1; 500], Some(needed_from)));
        assert_eq!(taken, [80, 0, 10, 20]);
        assert_eq!(writer.write(&[1; 500], None), 500);
    }

    #[test]
    fn with_no_disk_a_client_gets_one_tail_at_a_time() {
        let data = tempfile::tempdir().unwrap();
        let parent = data.path().join("missing");
        let mut writer = SpoolWriter::new(parent.join("job"), Stream::Stdout, 10, 4);
        let mut write = |needed_from| writer.write(&[1; 50], Some(needed_from));
        assert_eq!([write(0), write(0), write(4)], [4, 0, 4]);
        // The disk is back, but the client has yet to take what only the tail has.
        fs::create_dir(&parent).unwrap();
        assert_eq!([write(5), write(9)], [1, 50]);
    }
}
