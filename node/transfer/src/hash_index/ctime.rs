//! Decides whether a file's bytes can still change without its ctime moving.
//!
//! Three writes move no ctime: one in the same tick of the clock as the last, one that is already under
//! way, and one through `mmap` to a page that is already dirty.

use std::fs::File;
use std::time::{Duration, Instant};

use crate::os::{self, Stat};

/// By this long after a change, no write is still under way, and the kernel has usually flushed it.
const QUIET_NS: i64 = 60 * 1_000_000_000;
/// Twice the longest tick that Linux has.
const MAX_TICK_WAIT: Duration = Duration::from_millis(20);

/// Whether any later change of the file's bytes will move the ctime that `stat` has. The file system
/// must be one that keeps ctime.
pub(super) fn make_stable(file: &File, stat: &Stat, now_ns: i64) -> bool {
    if !has_ticked(stat.changed_ns, now_ns) {
        return false;
    }
    if now_ns - stat.changed_ns < QUIET_NS {
        return os::has_no_writer(file);
    }
    let flushed = os::flush(file);
    if let Err(error) = &flushed {
        tracing::warn!("cannot flush inode {} before it is hashed: {error}", stat.id.1);
    }
    flushed.is_ok()
}

/// Whether a write from now on would give a file another ctime than it has. A file system that keeps
/// only whole seconds is never trusted.
fn has_ticked(changed_ns: i64, now_ns: i64) -> bool {
    (1..now_ns).contains(&changed_ns) && changed_ns % 1_000_000_000 != 0
}

pub(super) fn is_past_its_tick(stat: &Stat) -> bool {
    has_ticked(stat.changed_ns, os::file_clock_ns())
}

/// Waits until [`is_past_its_tick`]. Returns false if one tick is not enough for that.
pub(super) fn wait_for_tick(stat: &Stat) -> bool {
    let began = Instant::now();
    let latest_ns = os::file_clock_ns().saturating_add(MAX_TICK_WAIT.as_nanos() as i64);
    while !is_past_its_tick(stat) {
        if !has_ticked(stat.changed_ns, latest_ns) || began.elapsed() > MAX_TICK_WAIT {
            return false;
        }
        std::thread::sleep(Duration::from_micros(500));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ctime_is_trusted_only_once_the_clock_has_left_it() {
        let second = 1_000_000_000;
        let cases = [(second + 4, second + 8), (second + 4, second + 4), (second + 9, second + 4)];
        assert_eq!(cases.map(|(then, now)| has_ticked(then, now)), [true, false, false]);
        assert!(!has_ticked(second, second + 8), "it may be rounded to whole seconds");
    }

    #[test]
    #[cfg(target_os = "linux")]
    #[expect(unsafe_code, reason = "the test writes through a mapping")]
    fn a_dirty_mapped_page_cannot_change_unseen() {
        use rustix::mm::{MapFlags, ProtFlags, mmap};

        // The program's own folder is more likely than /tmp to be on a disk.
        let program = std::env::current_exe().unwrap();
        let writer = tempfile::NamedTempFile::new_in(program.parent().unwrap()).unwrap();
        writer.as_file().set_len(1).unwrap();
        let file = File::open(&writer).unwrap();
        if !os::keeps_ctime(&file) {
            assert!(std::env::var_os("CI").is_none(), "this test needs ext4, XFS or Btrfs");
            return eprintln!("SKIPPED: this test needs ext4, XFS or Btrfs");
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and is never unmapped.
        let page = unsafe { mmap(std::ptr::null_mut(), 1, access, MapFlags::SHARED, &writer, 0) };
        let page = page.unwrap().cast::<u8>();
        // SAFETY: the page is mapped to be written, and the file has this byte.
        let write = |byte| unsafe { page.write_volatile(byte) };
        drop(writer);

        write(1);
        let stat = Stat::of(&file).unwrap();
        while !is_past_its_tick(&stat) {}
        assert!(!make_stable(&file, &stat, os::file_clock_ns()), "the mapping is a writer");
        assert!(make_stable(&file, &stat, stat.changed_ns + QUIET_NS));
        write(2);
        assert_ne!(Stat::of(&file).unwrap().changed_ns, stat.changed_ns);
    }
}
