//! The file that a push sends, and the watch that is kept on it.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_job::SourceFile;

use crate::feed::ReadAt;
use crate::os::{self, Stamp};

pub struct Source {
    path: PathBuf,
    name: String,
    file: File,
    stamp: Stamp,
}

impl Source {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let shown = path.display();
        let file = os::open_source(path).with_context(|| format!("cannot read {shown}"))?;
        let metadata = file.metadata().with_context(|| format!("cannot read {shown}"))?;
        ensure!(!metadata.is_dir(), "{shown} is a folder, and push sends one file");
        ensure!(metadata.is_file(), "{shown} is not a regular file");
        let name = path.file_name().and_then(|name| name.to_str());
        let name = name.with_context(|| format!("the name of {shown} is not valid UTF-8"))?.into();
        let source = Self { path: path.into(), name, file, stamp: Stamp::from(&metadata) };

        // Files under /proc claim to be empty, and would arrive so.
        if os::read_at(&source.file, &mut [0], metadata.len()).is_ok() {
            source.check_unchanged()?;
            anyhow::bail!("{shown} holds more than its stated size; push a copy of it");
        }
        Ok(source)
    }

    pub fn describe(&self) -> SourceFile {
        let Stamp { size_bytes, mode, modified: (modified_seconds, modified_nanos), .. } =
            self.stamp;
        SourceFile { name: self.name.clone(), size_bytes, mode, modified_seconds, modified_nanos }
    }

    pub(crate) fn check_unchanged(&self) -> anyhow::Result<()> {
        let shown = self.path.display();
        let metadata = self.file.metadata().with_context(|| format!("cannot read {shown}"))?;
        ensure!(
            self.stamp.shows_same_bytes(Stamp::from(&metadata)),
            "the source {shown} changed during the push"
        );
        Ok(())
    }
}

impl ReadAt for Source {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> anyhow::Result<()> {
        let read = os::read_at(&self.file, bytes, offset);
        // First, because a file that has shrunk also fails the read.
        self.check_unchanged()?;
        read.with_context(|| format!("cannot read the source {}", self.path.display()))
    }
}
