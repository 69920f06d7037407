//! Tasks' output on disk: a folder for each job, and in it segments like `stdout.4096`, each named
//! by the offset of its first byte. A gap between segments is output that was not kept.

mod read;
mod sweep;
mod write;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use covey_report::Stream;
use covey_types::JobId;

pub(crate) use self::read::{QueuedRead, SpoolReader, sizes};
pub(crate) use self::sweep::Sweeper;
pub(crate) use self::write::SpoolWriter;

pub(crate) const FOLDER: &str = "spool";
/// A full stream has its first segment, and the newest of the others.
const SEGMENTS: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct SpoolLimits {
    /// The limit for each of a task's two streams.
    stream_bytes: u64,
    /// The limit for the spools of all tasks that have ended.
    total_bytes: u64,
    keep: Duration,
}

impl Default for SpoolLimits {
    fn default() -> Self {
        Self::new(None, None, None).expect("the defaults fit each other")
    }
}

impl SpoolLimits {
    /// A limit that is not given gets its default.
    pub fn new(
        stream_bytes: Option<u64>,
        total_bytes: Option<u64>,
        keep: Option<Duration>,
    ) -> anyhow::Result<Self> {
        let stream_bytes = stream_bytes.unwrap_or(256 << 20);
        let total_bytes = total_bytes.unwrap_or(stream_bytes.saturating_mul(8));
        // The newest segments must hold well more than a reader has on its way.
        ensure!(stream_bytes >= 4_000_000, "--spool-size must be at least 4MB");
        ensure!(total_bytes / 3 >= stream_bytes, "--spool-total must be at least 3 × --spool-size");
        Ok(Self {
            stream_bytes,
            total_bytes,
            keep: keep.unwrap_or(Duration::from_secs(7 * 86_400)),
        })
    }

    pub(crate) fn segment_bytes(&self) -> u64 {
        self.stream_bytes / SEGMENTS
    }
}

pub(crate) fn job_folder(data: &Path, job: JobId) -> PathBuf {
    data.join(FOLDER).join(job.to_string())
}

/// Stores all of a job's stdout at once.
pub(crate) fn store_stdout(folder: &Path, bytes: &[u8]) -> std::io::Result<()> {
    std::io::Write::write_all(&mut create_stdout(folder)?, bytes)
}

/// The one file of a stdout that the agent writes, and no supervisor.
pub(crate) fn create_stdout(folder: &Path) -> std::io::Result<std::fs::File> {
    std::fs::create_dir_all(folder)?;
    std::fs::File::create(segment_path(folder, Stream::Stdout, 0))
}

fn segment_path(folder: &Path, stream: Stream, start: u64) -> PathBuf {
    folder.join(format!("{stream}.{start}"))
}

#[cfg(test)]
mod tests {
    use covey_wire::{ReadReply, ReadRequest};

    use super::*;

    #[test]
    fn a_full_stream_keeps_its_start_and_its_end_and_shows_the_gap() {
        let data = tempfile::tempdir().unwrap();
        let folder = data.path().join("job");
        let written = Vec::from_iter(0..=204u8);
        let mut writer = SpoolWriter::new(folder.clone(), Stream::Stderr, 10, 0);
        for bytes in written.chunks(7) {
            assert_eq!(writer.write(bytes, None), bytes.len());
        }
        assert_eq!(sizes(&folder), [0, 205]);

        let read = |offset| match read::read(
            &folder,
            ReadRequest { reader: None, stream: Stream::Stderr, offset, length: 30 },
        ) {
            ReadReply::Bytes(bytes) => Ok(bytes.to_vec()),
            ReadReply::Gone { until, .. } => Err(until),
            ReadReply::Busy => unreachable!(),
        };
        assert_eq!([read(3), read(10)], [Ok(written[3..10].to_vec()), Err(140)]);
        assert_eq!([read(145), read(205)], [Ok(written[145..175].to_vec()), Err(u64::MAX)]);
    }
}
