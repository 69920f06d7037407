//! Reads files of settings, and tells with one `stat` each whether any has changed since.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Some file systems keep times in whole seconds, so a second edit this soon may leave no trace.
const SETTLES_WITHIN_SECONDS: u64 = 2;

#[derive(Default)]
pub(super) struct Files {
    /// The stamp of each file that was read, or `None` for one that was missing.
    stamps: BTreeMap<PathBuf, Option<Stamp>>,
    is_unsure: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    device: u64,
    inode: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        Some(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            changed_seconds: metadata.ctime(),
            changed_nanoseconds: metadata.ctime_nsec(),
        })
    }
}

impl Files {
    /// Returns `None` if the file is missing or closed to this process.
    pub(super) fn read(&mut self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        self.watch(path.as_ref())?;
        fs::read(path).inspect_err(|_| self.is_unsure = true).ok()
    }

    /// What the shell's `FOLDER/*.EXTENSION` gives in the C locale.
    pub(super) fn list(&mut self, folder: &Path, extension: &str) -> Vec<PathBuf> {
        self.watch(folder);
        let mut paths = Vec::new();
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            if !is_hidden && entry.path().extension().is_some_and(|it| it == extension) {
                paths.push(entry.path());
            }
        }
        paths.sort();
        paths
    }

    pub(super) fn may_have_changed(&self) -> bool {
        self.is_unsure || self.stamps.iter().any(|(path, stamp)| Stamp::of(path) != *stamp)
    }

    /// The stamp is taken before the read, so that an edit between the two is noticed next time.
    fn watch(&mut self, path: &Path) -> Option<Stamp> {
        let stamp = (*self.stamps.entry(path.into()).or_insert_with(|| Stamp::of(path)))?;
        let now_seconds = (covey_base::wall_time().as_ms() / 1000) as i64;
        self.is_unsure |= now_seconds.abs_diff(stamp.changed_seconds) <= SETTLES_WITHIN_SECONDS;
        Some(stamp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_appears_or_is_edited_is_a_change_and_a_fresh_one_is_not_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a");
        let mut files = Files::default();
        assert_eq!((files.read(&path), files.may_have_changed()), (None, false));
        fs::write(&path, "1").unwrap();
        assert!(files.may_have_changed());

        let mut files = Files::default();
        assert_eq!((files.read(&path), files.may_have_changed()), (Some(b"1".into()), true));
        files.is_unsure = false;
        assert!(!files.may_have_changed());
        while !files.may_have_changed() {
            fs::write(&path, "2").unwrap();
        }
    }
}
