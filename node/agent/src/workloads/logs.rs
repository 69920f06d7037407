//! A task's output, in files that are named after their offsets. The oldest goes when the log would pass its cap.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use covey_wire::{LogChunk, LogRequest, LogStart};
use tokio::time::Instant;

use super::layout::Layout;

const SEGMENTS: u64 = 4;
/// The logs of the instances that have left the host are kept up to this number, and up to the size of this many full logs.
const ENDED_KEPT: usize = 10_000;
const FULL_LOGS_KEPT: u64 = 64;
const LOOK_EVERY: Duration = Duration::from_millis(100);
const MAX_WAIT: Duration = Duration::from_secs(30);
const SEARCH_BYTES: u64 = 64 << 10;

pub(super) struct LogWriter {
    folder: PathBuf,
    segment_bytes: u64,
    /// The last segment, with its offset.
    open: Option<(File, u64)>,
    end: u64,
}

/// A file of a log.
struct Segment {
    path: PathBuf,
    start: u64,
    end: u64,
}

impl LogWriter {
    /// It goes on from the end of the task's earlier runs.
    pub(super) fn open(folder: PathBuf, cap_bytes: u64) -> Self {
        let last = segments(&folder).pop();
        let open = last
            .as_ref()
            .and_then(|it| Some((File::options().append(true).open(&it.path).ok()?, it.start)));
        Self {
            folder,
            segment_bytes: (cap_bytes / SEGMENTS).max(1),
            open,
            end: last.map_or(0, |it| it.end),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.end == 0
    }

    /// What the disk will not take is dropped, since a task must not stall or die for its log.
    pub(super) fn write(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.write_some(bytes) {
                Ok(count @ 1..) => (bytes, self.end) = (&bytes[count..], self.end + count as u64),
                Ok(0) | Err(_) => return,
            }
        }
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (file, start) = match &mut self.open {
            Some(open) if self.end - open.1 < self.segment_bytes => open,
            open => {
                let mut old = segments(&self.folder);
                old.truncate(old.len().saturating_sub(SEGMENTS as usize - 1));
                old.into_iter().try_for_each(|it| fs::remove_file(it.path))?;
                DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
                open.insert((
                    File::options()
                        .append(true)
                        .create(true)
                        .open(self.folder.join(self.end.to_string()))?,
                    self.end,
                ))
            }
        };
        file.write(&bytes[..bytes.len().min((*start + self.segment_bytes - self.end) as usize)])
    }
}

pub(super) async fn read(layout: &Layout, mut request: LogRequest) -> LogChunk {
    let failed = |error: String| LogChunk { error: Some(error), ..LogChunk::default() };
    if let Err(error) = covey_workload::check_label(&request.task) {
        return failed(error);
    }
    let deadline = Instant::now() + Duration::from_millis(request.wait_ms).min(MAX_WAIT);
    loop {
        let (folder, start, max_bytes) = (
            layout.log(request.instance, &request.task),
            request.start,
            request.max_bytes.min(LogRequest::MAX_BYTES),
        );
        match tokio::task::spawn_blocking(move || read_now(&folder, start, max_bytes.into()))
            .await
            .unwrap_or_else(|error| Err(error.into()))
        {
            Ok(chunk) if !chunk.bytes.is_empty() || Instant::now() >= deadline => return chunk,
            Ok(chunk) => request.start = LogStart::Offset(chunk.offset),
            // The segment has just been rotated away.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => return failed(format!("cannot read its log: {error}")),
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Removes the oldest logs of the instances that the host no longer has.
pub(super) fn remove_old(layout: &Layout, log_bytes: u64) {
    let all = layout.logs().read_dir().into_iter().flatten().flatten();
    let ended =
        all.filter(|it| layout.instances().join(it.file_name()).symlink_metadata().is_err());
    let measure = |instance: fs::DirEntry| {
        let tasks = instance.path().read_dir().into_iter().flatten().flatten();
        let files = Vec::from_iter(
            tasks.flat_map(|task| segments(&task.path())).filter_map(|it| it.path.metadata().ok()),
        );
        let last_write = files.iter().filter_map(|it| it.modified().ok()).max();
        (
            std::cmp::Reverse(last_write),
            files.iter().map(fs::Metadata::len).sum::<u64>(),
            instance.path(),
        )
    };
    let mut ended = Vec::from_iter(ended.map(measure));
    ended.sort();
    let mut total_bytes = 0;
    for (newer, (_, size_bytes, folder)) in ended.into_iter().enumerate() {
        total_bytes += size_bytes;
        if newer >= ENDED_KEPT || total_bytes > FULL_LOGS_KEPT.saturating_mul(log_bytes) {
            _ = fs::remove_dir_all(folder);
        }
    }
}

fn read_now(folder: &Path, start: LogStart, max_bytes: u64) -> io::Result<LogChunk> {
    let segments = segments(folder);
    let end = segments.last().map_or(0, |it| it.end);
    let wanted = match start {
        LogStart::Offset(offset) => offset,
        LogStart::LastLines(count) => start_of_last_lines(&segments, count, end)?,
    };
    let Some(segment) = segments.iter().find(|it| it.end > wanted) else {
        return Ok(LogChunk { offset: end, end, ..LogChunk::default() });
    };
    let offset = wanted.max(segment.start);
    Ok(LogChunk {
        offset,
        bytes: segment.read(offset, segment.end.min(offset + max_bytes))?.into(),
        end,
        error: None,
    })
}

fn start_of_last_lines(segments: &[Segment], count: u32, end: u64) -> io::Result<u64> {
    let Some(mut to_skip) = count.checked_sub(1) else { return Ok(end) };
    for segment in segments.iter().rev() {
        // The log's last byte ends a line, and starts none.
        let mut until = segment.end.min(end.saturating_sub(1));
        while until > segment.start {
            let from = until.saturating_sub(SEARCH_BYTES).max(segment.start);
            for (at, _) in segment
                .read(from, until)?
                .iter()
                .enumerate()
                .rev()
                .filter(|&(_, &byte)| byte == b'\n')
            {
                let Some(left) = to_skip.checked_sub(1) else { return Ok(from + at as u64 + 1) };
                to_skip = left;
            }
            until = from;
        }
    }
    Ok(0)
}

/// Oldest first.
fn segments(folder: &Path) -> Vec<Segment> {
    let segment = |file: fs::DirEntry| {
        let start: u64 = file.file_name().to_str()?.parse().ok()?;
        Some(Segment { start, end: start + file.metadata().ok()?.len(), path: file.path() })
    };
    let mut all =
        Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().filter_map(segment));
    all.sort_by_key(|it| it.start);
    all
}

impl Segment {
    fn read(&self, from: u64, until: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (until - from) as usize];
        File::open(&self.path)?.read_exact_at(&mut bytes, from - self.start).map(|()| bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_newest_bytes_within_its_cap_across_runs() {
        let folder = tempfile::tempdir().unwrap();
        for run in ["abc", "def"] {
            let mut log = LogWriter::open(folder.path().into(), 16);
            run.chars().for_each(|letter| {
                log.write(format!("{letter}{letter}{letter}{letter}\n").as_bytes())
            });
        }
        let read_all = |mut start| {
            let mut text = String::new();
            loop {
                let chunk = read_now(folder.path(), start, 3).unwrap();
                if chunk.bytes.is_empty() {
                    return text;
                }
                text += str::from_utf8(&chunk.bytes).unwrap();
                start = LogStart::Offset(chunk.offset + chunk.bytes.len() as u64);
            }
        };
        assert_eq!(read_all(LogStart::Offset(0)), "ddd\neeee\nffff\n");
        assert_eq!(
            [0, 1, 2].map(|count| read_all(LogStart::LastLines(count))),
            ["", "ffff\n", "eeee\nffff\n"]
        );
    }
}
