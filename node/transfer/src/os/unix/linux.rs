//! What Linux has beyond other Unixes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::LazyLock;

use nix::unistd::{self, User};
use rustix::fs::{
    self, AtFlags, FallocateFlags, OFlags, RenameFlags, SeekFrom, StatxAttributes, StatxFlags,
};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::os::Assurance;

/// Opens a folder that can be entered but not read.
pub(super) const ENTER_ONLY: OFlags = OFlags::PATH;

/// Claims a file's space at once, since pieces arrive out of order.
pub(crate) fn reserve(file: &File, size_bytes: u64) -> io::Result<()> {
    // On tmpfs that would only fault in every page before the first piece.
    if is_in_memory(file) {
        return Ok(());
    }
    match fs::fallocate(file, FallocateFlags::empty(), 0, size_bytes) {
        Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub(super) fn is_in_memory(file: &File) -> bool {
    fs::fstatfs(file).is_ok_and(|stats| stats.f_type == libc::TMPFS_MAGIC)
}

/// Makes `to` share all of `from`'s blocks. Returns whether the file system could.
pub(crate) fn clone(from: &File, to: &File) -> bool {
    fs::ioctl_ficlone(to, from).is_ok()
}

/// The parts of a range that are not holes. A file system that cannot tell gives all of it.
pub(crate) fn data_in(file: &File, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let mut at = within.start;
    std::iter::from_fn(move || {
        let start = match fs::seek(file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => return None,
            start => start.unwrap_or(at),
        };
        let end = fs::seek(file, SeekFrom::Hole(start)).ok().filter(|&end| end > start);
        at = end.map_or(within.end, |end| end.min(within.end));
        (start < at).then_some(start..at)
    })
}

/// `None` before Linux 5.8.
pub(super) fn is_mount(folder: &File, name: &[u8]) -> Option<bool> {
    let it = fs::statx(folder, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()).ok()?;
    let is_known = it.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT);
    is_known.then(|| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

pub(super) fn is_made_up(folder: &File) -> bool {
    use libc::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC};
    let kinds = [PROC_SUPER_MAGIC, SYSFS_MAGIC, CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC];
    fs::fstatfs(folder).is_ok_and(|stats| kinds.contains(&stats.f_type))
}

pub(super) fn exchange(folder: &File, name: &[u8], other: &[u8]) -> io::Result<()> {
    Ok(fs::renameat_with(folder, name, folder, other, RenameFlags::EXCHANGE)?)
}

pub(super) fn sync_file_system(folder: &File) -> rustix::io::Result<()> {
    fs::syncfs(folder)
}

/// `syncfs` reports write errors only since Linux 5.8. It never reaches the daemon of most FUSE file
/// systems, and an overlay does not pass on the errors of the file system below it.
pub(super) fn assurance(file: &File) -> Assurance {
    if !is_local(file) {
        Assurance::None
    } else if is_at_least(5, 8) {
        Assurance::Durable
    } else {
        Assurance::Attempted
    }
}

const XFS_SUPER_MAGIC: u32 = 0x5846_5342;
const ZFS_SUPER_MAGIC: u32 = 0x2fc1_2fc1;
const KEEP_CTIME: [u32; 4] = [
    libc::EXT4_SUPER_MAGIC as u32,
    libc::BTRFS_SUPER_MAGIC as u32,
    libc::F2FS_SUPER_MAGIC as u32,
    XFS_SUPER_MAGIC,
];

/// Whether a file system is known to be this kernel's own, on a disk or in memory.
pub(super) fn is_local(file: &File) -> bool {
    let others = [libc::TMPFS_MAGIC as u32, ZFS_SUPER_MAGIC];
    magic_of(file).is_some_and(|magic| KEEP_CTIME.contains(&magic) || others.contains(&magic))
}

/// Whether the file system moves the ctime at every write, and at the first through `mmap` to a clean page.
pub(crate) fn keeps_ctime(file: &File) -> bool {
    magic_of(file).is_some_and(|magic| KEEP_CTIME.contains(&magic))
}

#[allow(clippy::unnecessary_cast, reason = "the field's type differs between processors")]
fn magic_of(file: &File) -> Option<u32> {
    fs::fstatfs(file).ok().map(|stats| stats.f_type as u32)
}

/// Compares the running kernel's version. One that cannot be read counts as old.
pub(super) fn is_at_least(major: u32, minor: u32) -> bool {
    static VERSION: LazyLock<Option<(u32, u32)>> =
        LazyLock::new(|| version_of(rustix::system::uname().release().to_str().ok()?));
    *VERSION >= Some((major, minor))
}

fn version_of(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Only the effective ids change. The real ones stay the agent's, so the user cannot signal it.
pub(super) fn switch_thread(user: &User) -> io::Result<()> {
    let groups = unistd::getgrouplist(&std::ffi::CString::new(&*user.name)?, user.gid)?;
    set_thread_groups(&Vec::from_iter(groups.iter().map(|gid| Gid::from_raw(gid.as_raw()))))?;
    set_thread_res_gid(None, Gid::from_raw(user.gid.as_raw()), None)?;
    Ok(set_thread_res_uid(None, Uid::from_raw(user.uid.as_raw()), None)?)
}

/// Whether, at this instant, the whole machine has more runnable threads than cores.
pub(crate) fn threads_wait_for_cores() -> Option<bool> {
    let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok()??;
    let load = std::fs::read_to_string("/proc/loadavg").ok()?;
    let (runnable, _all) = load.split(' ').nth(3)?.split_once('/')?;
    Some(runnable.parse::<libc::c_long>().ok()? > cores)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_kernels_version_is_its_first_two_numbers() {
        let releases = ["4.18.0-553.el8_10.x86_64", "5.10-rc1", "6", ""];
        assert_eq!(releases.map(super::version_of), [Some((4, 18)), Some((5, 10)), None, None]);
    }
}
