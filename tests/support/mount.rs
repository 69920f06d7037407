//! A small file system, for tests that fill one.

use std::path::PathBuf;
use std::process::Command;

use super::{is_root, needs};

pub(crate) struct Mount(pub(crate) PathBuf);

impl Mount {
    /// `None` if the test must be skipped.
    pub(crate) fn tmpfs(folder: PathBuf, size: &str) -> Option<Self> {
        std::fs::create_dir_all(&folder).unwrap();
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"]).arg(&folder);
        let mounted = is_root() && mount.status().unwrap().success();
        needs("the right to mount a tmpfs", mounted).then(|| Self(folder))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
