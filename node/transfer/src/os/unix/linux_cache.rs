//! Keeps a huge transfer out of the page cache, without evicting what others have put there.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::kernel::is_in_memory;
use super::{close, read_at};

/// Peers ask for a piece soon after it is written, or not at all.
const BEHIND_BYTES: u64 = 32 << 20;
pub(super) const WRITE_AND_WAIT: libc::c_uint = libc::SYNC_FILE_RANGE_WAIT_BEFORE
    | libc::SYNC_FILE_RANGE_WRITE
    | libc::SYNC_FILE_RANGE_WAIT_AFTER;

/// Reads, and then drops the pages that only this read brought into the cache. Returns whether
/// there were any.
pub(crate) fn read_quietly(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<bool> {
    if is_in_memory(file) {
        return read_at(file, bytes, offset).map(|()| false);
    }
    let page = rustix::param::page_size() as u64;
    let start = offset / page * page;
    let cached =
        cached_pages(file, start, (offset - start) as usize + bytes.len()).unwrap_or_default();
    let cold = cached.iter().any(|state| state & 1 == 0);
    if cold {
        // Pages that were read ahead would look like someone else's at the next read.
        _ = fadvise(file, 0, None, Advice::Random);
    }
    let read = read_at(file, bytes, offset);
    let mut at = start;
    for run in cached.chunk_by(|a, b| a & 1 == b & 1) {
        if run[0] & 1 == 0 {
            _ = fadvise(file, at, NonZero::new(run.len() as u64 * page), Advice::DontNeed);
        }
        at += run.len() as u64 * page;
    }
    read.map(|()| cold)
}

/// A byte for each page, whose low bit says that it is cached.
#[expect(unsafe_code, reason = "no safe wrapper asks which pages are cached")]
fn cached_pages(file: &File, offset: u64, length: usize) -> Option<Vec<u8>> {
    let mut pages = vec![0; length.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping is new, is never read, and is gone on return. `mincore` writes one byte for
    // each of its pages, which is what `pages` has.
    unsafe {
        let mapping =
            mmap(std::ptr::null_mut(), length, ProtFlags::empty(), MapFlags::SHARED, file, offset)
                .ok()?;
        let status = libc::mincore(mapping, length, pages.as_mut_ptr());
        _ = munmap(mapping, length);
        (status == 0).then_some(pages)
    }
}

/// Lets a producer write further ahead, so that it and its reader wake each other less. Only a pipe is changed.
pub(crate) fn widen_pipe(file: &File) {
    _ = rustix::pipe::fcntl_setpipe_size(file, 1 << 20);
}

/// How much of the page cache has yet to reach a disk, on the whole machine.
pub(crate) fn dirty_bytes() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = |name| {
        let value = text.lines().find_map(|line| line.strip_prefix(name))?;
        value.strip_suffix("kB")?.trim().parse::<u64>().ok()
    };
    Some((kib("Dirty:")? + kib("Writeback:")?) << 10)
}

/// Sends what is written on to the disk at once, and drops it from the cache a little later.
#[derive(Default)]
pub(crate) struct WriteBehind(Mutex<VecDeque<WrittenRange>>);

/// Bytes of a file that are on their way to the disk.
struct WrittenRange {
    file: File,
    offset: u64,
    length: u64,
}

impl WriteBehind {
    pub(crate) fn wrote(&self, file: File, offset: u64, length: u64) -> io::Result<()> {
        if is_in_memory(&file) {
            return close(file);
        }
        sync_range(&file, offset, length, libc::SYNC_FILE_RANGE_WRITE)?;
        let mut written = self.0.lock().expect("no holder panics");
        written.push_back(WrittenRange { file, offset, length });
        let is_full = written.iter().map(|range| range.length).sum::<u64>() > BEHIND_BYTES;
        let oldest = written.pop_front_if(|_| is_full);
        drop(written);
        oldest.map_or(Ok(()), settle)
    }

    /// Waits for all that was written, and closes the files, so that a program among them can be run.
    pub(crate) fn finish(&self) -> io::Result<()> {
        std::mem::take(&mut *self.0.lock().expect("no holder panics"))
            .into_iter()
            .try_for_each(settle)
    }
}

/// Waits for a range to reach the disk, and drops it from the cache. A write error that this reports is
/// not reported again, so it must not be ignored.
fn settle(WrittenRange { file, offset, length }: WrittenRange) -> io::Result<()> {
    sync_range(&file, offset, length, WRITE_AND_WAIT)?;
    _ = fadvise(&file, offset, NonZero::new(length), Advice::DontNeed);
    close(file)
}

/// Reports whether writing a file to its disk has failed. Unlike `fsync`, it flushes no disk's cache.
pub(crate) fn check_written(file: &File) -> io::Result<()> {
    // A length of zero stands for the whole file.
    sync_range(file, 0, 0, WRITE_AND_WAIT)
}

/// Does nothing where the call is not supported.
fn sync_range(file: &File, offset: u64, length: u64, flags: libc::c_uint) -> io::Result<()> {
    match sync_file_range(file, offset, length, flags) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
        synced => synced,
    }
}

#[expect(unsafe_code, reason = "no safe wrapper starts the writing of a range")]
pub(super) fn sync_file_range(
    file: &File,
    offset: u64,
    length: u64,
    flags: libc::c_uint,
) -> io::Result<()> {
    // SAFETY: the call takes only integers, and touches no memory of this process.
    let status =
        unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, length as _, flags) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
