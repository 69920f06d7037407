//! File systems of a test's own: small ones to fill, and other kinds than the machine's.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{is_root, needs, tool};

pub(crate) struct Mount(pub(crate) PathBuf);

/// Each constructor gives `None` if the test must be skipped.
impl Mount {
    /// `size` may be followed by other options, as in `1m,nr_inodes=9`.
    pub(crate) fn tmpfs(folder: PathBuf, size: &str) -> Option<Self> {
        fs::create_dir_all(&folder).unwrap();
        Self::new(&["-t", "tmpfs", "-o", &format!("size={size}")], Path::new("tmpfs"), folder)
    }

    /// A new file system of 300 MiB, which is the least for XFS, in a sparse file at `image`.
    pub(crate) fn image(folder: PathBuf, mkfs: &[&str], image: &Path) -> Option<Self> {
        fs::create_dir_all(&folder).unwrap();
        File::create(image).unwrap().set_len(300 << 20).unwrap();
        assert!(tool(mkfs[0])?.args(&mkfs[1..]).arg("-q").arg(image).status().unwrap().success());
        Self::new(&["-o", "loop"], image, folder)
    }

    pub(crate) fn bind(from: &Path, to: PathBuf) -> Option<Self> {
        Self::new(&["--bind"], from, to)
    }

    fn new(flags: &[&str], what: &Path, at: PathBuf) -> Option<Self> {
        let mut mount = Command::new("mount");
        mount.args(flags).arg(what).arg(&at);
        let mounted = is_root() && mount.status().unwrap().success();
        needs("the right to mount a file system", mounted).then(|| Self(at))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
