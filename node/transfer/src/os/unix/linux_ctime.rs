//! The calls that make a file's ctime a proof that its bytes have not changed.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use rustix::fs::{self, SeekFrom};
use rustix::time::{ClockId, clock_gettime};

use super::linux_cache::{WRITE_AND_WAIT, sync_file_range};

/// The earliest time that the kernel may still give to a file. It moves once in each tick.
pub(crate) fn file_clock_ns() -> i64 {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    now.tv_sec.saturating_mul(1_000_000_000).saturating_add(now.tv_nsec)
}

pub(crate) fn boot_id() -> Option<[u8; 16]> {
    static ID: LazyLock<Option<[u8; 16]>> = LazyLock::new(|| {
        let text = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
        blake3::hash(&text).as_bytes().first_chunk().copied()
    });
    *ID
}

/// Waits for a `write` that is under way, and then writes the file's dirty pages. That makes every mapping
/// of them read-only until its next write.
pub(crate) fn flush(file: &File) -> io::Result<()> {
    // A buffered write holds the inode's lock. A seek for data takes that, and on XFS each read does.
    _ = fs::seek(file, SeekFrom::Data(0));
    sync_file_range(file, 0, 0, WRITE_AND_WAIT)
}

/// Whether no one has the file open, or mapped, to write. Only its owner and root can find out.
pub(crate) fn has_no_writer(file: &File) -> bool {
    take_lease(file) && end_lease(file)
}

/// While this is held, no one has the file open to write, and whoever opens it so must wait.
pub(crate) struct Lease(File);

impl Lease {
    /// The file must be open only to read.
    pub(crate) fn take(file: File) -> Option<Self> {
        take_lease(&file).then(|| Self(file))
    }

    pub(crate) fn file(&self) -> &File {
        &self.0
    }

    /// False once a writer has come, since the kernel lets that in after a while.
    pub(crate) fn is_held(&self) -> bool {
        fcntl(&self.0, libc::F_GETLEASE, 0) == libc::F_RDLCK
    }
}

impl Drop for Lease {
    /// Closing the file would not end the lease while a child that has just been forked shares it.
    fn drop(&mut self) {
        end_lease(&self.0);
    }
}

fn take_lease(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // The kernel signals the holder when a writer comes. SIGIO would end this process, and SIGURG is ignored.
    fcntl(file, F_SETSIG, libc::SIGURG) == 0 && fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) == 0
}

fn end_lease(file: &File) -> bool {
    fcntl(file, libc::F_SETLEASE, libc::F_UNLCK) == 0
}

#[expect(unsafe_code, reason = "no safe wrapper takes a lease")]
fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> libc::c_int {
    // SAFETY: these commands take only an integer, and touch no memory of this process.
    unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }
}
