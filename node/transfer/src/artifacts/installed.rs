//! The paths that a sync may have written at its destination, so that it can remove those which a later version lacks.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use covey_base::disk;
use covey_chunking::Manifest;
use covey_types::JobId;

pub(super) type Paths = BTreeSet<Vec<u8>>;

/// Its file has each path from the destination, with a NUL after it.
pub(super) struct InstalledPaths {
    file: PathBuf,
    new: Paths,
    adds_paths: bool,
    /// The paths of earlier versions that the new one lacks.
    pub(super) stale: Paths,
}

impl InstalledPaths {
    pub(super) fn read(
        folder: &Path,
        sync: JobId,
        dest: &str,
        manifest: &Manifest,
    ) -> anyhow::Result<Self> {
        let file = folder.join(format!("{sync}-{}", &blake3::hash(dest.as_bytes()).to_hex()[..16]));
        let bytes = match std::fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("cannot read {}", file.display()))?,
        };
        let old = Paths::from_iter(
            bytes.split(|&byte| byte == 0).filter(|path| !path.is_empty()).map(Vec::from),
        );
        let new = if manifest.is_one_file() {
            Paths::from([manifest.name(0).to_vec()])
        } else {
            manifest.ids().skip(1).map(|id| manifest.path(id)).collect()
        };
        Ok(Self { file, stale: &old - &new, adds_paths: !new.is_subset(&old), new })
    }

    /// Adds the new version's paths durably, before any of them is written.
    pub(super) fn begin(&self) -> anyhow::Result<()> {
        if self.adds_paths {
            self.file.parent().map(disk::create_private_folder).transpose()?;
            self.write(self.new.union(&self.stale))?;
        }
        Ok(())
    }

    /// Forgets the stale paths, once they have been removed.
    pub(super) fn finish(self) -> anyhow::Result<()> {
        if self.stale.is_empty() { Ok(()) } else { self.write(self.new.iter()) }
    }

    fn write<'a>(&self, paths: impl Iterator<Item = &'a Vec<u8>>) -> anyhow::Result<()> {
        let bytes = Vec::from_iter(paths.flat_map(|path| path.iter().copied().chain([0])));
        disk::replace(&self.file, &bytes, 0o600).map(drop)
    }
}
