//! Output that cannot be shown yet. More than a little of it waits in a temporary file.

use std::io::{Read, Seek, Write};

use anyhow::Context;
use tempfile::SpooledTempFile;

const MEMORY_BYTES: usize = 64 << 10;
const CANNOT_BUFFER: &str = "cannot hold output in a temporary file";

pub(super) struct OutputBuffer {
    file: SpooledTempFile,
    len: u64,
}

impl Default for OutputBuffer {
    fn default() -> Self {
        Self { file: SpooledTempFile::new(MEMORY_BYTES), len: 0 }
    }
}

impl OutputBuffer {
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn push(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).context(CANNOT_BUFFER)
    }

    pub(super) fn reader(&mut self) -> anyhow::Result<impl std::io::BufRead> {
        self.file.rewind().context(CANNOT_BUFFER)?;
        Ok(std::io::BufReader::new(&mut self.file))
    }

    /// Gives `take` all that is buffered, a part at a time.
    pub(super) fn replay(
        &mut self,
        mut take: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut part = vec![0; self.len.min(MEMORY_BYTES as u64) as usize];
        self.file.rewind().context(CANNOT_BUFFER)?;
        loop {
            match self.file.read(&mut part).context(CANNOT_BUFFER)? {
                0 => return Ok(()),
                length => take(&part[..length])?,
            }
        }
    }
}
