//! The agent's side of a spool: it answers reads, on a thread of its own.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};

use bytes::Bytes;
use covey_report::Stream;
use covey_types::JobId;
use covey_types::cbor::encode;
use covey_wire::{ReadReply, ReadRequest, SendingKey, Up};

use super::{job_folder, segment_path};
use crate::os;

const MAX_QUEUED: usize = 256;

/// A read of a job's output, and where to send the reply.
pub(crate) struct QueuedRead {
    pub(crate) id: u64,
    pub(crate) job: JobId,
    pub(crate) request: ReadRequest,
    pub(crate) key: SendingKey,
    pub(crate) replies: tokio::sync::mpsc::Sender<Bytes>,
}

/// Too many reads are waiting, or no thread could be started for them.
pub(crate) struct Busy;

/// Answers reads in the order of asking. Its thread starts with the first read.
pub(crate) struct SpoolReader {
    data: PathBuf,
    queue: Option<SyncSender<QueuedRead>>,
}

impl SpoolReader {
    pub(crate) fn new(data: PathBuf) -> Self {
        Self { data, queue: None }
    }

    pub(crate) fn enqueue(&mut self, read: QueuedRead) -> Result<(), Busy> {
        let queue = match &self.queue {
            Some(queue) => queue,
            None => self.queue.insert(spawn_thread(self.data.clone()).map_err(|_| Busy)?),
        };
        queue.try_send(read).map_err(|_| Busy)
    }
}

fn spawn_thread(data: PathBuf) -> io::Result<SyncSender<QueuedRead>> {
    let (queue, reads) = mpsc::sync_channel(MAX_QUEUED);
    std::thread::Builder::new().name("spool".into()).spawn(move || {
        for QueuedRead { id, job, request, key, replies } in reads {
            let reply = read(&job_folder(&data, job), request);
            let message = key.protect_up(Up::read_reply(id, reply));
            _ = replies.blocking_send(encode(&message));
        }
    })?;
    Ok(queue)
}

/// How far each stream got, for a task whose supervisor cannot say.
pub(crate) fn sizes(folder: &Path) -> [u64; 2] {
    Stream::BOTH.map(|stream| {
        let start = starts(folder, stream).unwrap_or_default().pop().unwrap_or(0);
        start + fs::metadata(segment_path(folder, stream, start)).map_or(0, |last| last.len())
    })
}

pub(super) fn read(
    folder: &Path,
    ReadRequest { stream, offset, length, .. }: ReadRequest,
) -> ReadReply {
    let gone = |until, reason: &str| ReadReply::Gone { until, reason: reason.into() };
    let starts = match starts(folder, stream) {
        Ok(starts) => starts,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return gone(u64::MAX, "the host's spool has expired, or its disk was full");
        }
        Err(error) => return gone(u64::MAX, &format!("cannot read the host's spool: {error}")),
    };
    let mut bytes = vec![0; length.min(ReadRequest::MAX_BYTES) as usize];
    let mut filled = 0;
    let later = starts.partition_point(|&start| start <= offset);
    for &start in &starts[later.saturating_sub(1)..] {
        let within = offset.saturating_add(filled as u64).checked_sub(start);
        let Some(within) = within.filter(|_| filled < bytes.len()) else { break };
        let file = File::open(segment_path(folder, stream, start));
        match file.and_then(|file| os::read_at(&file, &mut bytes[filled..], within)) {
            Ok(count) => filled += count,
            Err(_) => break,
        }
    }
    bytes.truncate(filled);
    match filled {
        0 => gone(starts.get(later).copied().unwrap_or(u64::MAX), "the host's spool was full"),
        _ => ReadReply::Bytes(bytes.into()),
    }
}

/// Where a stream's segments start, in order.
fn starts(folder: &Path, stream: Stream) -> io::Result<Vec<u64>> {
    let prefix = format!("{stream}.");
    let start =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok();
    let mut starts = Vec::from_iter(fs::read_dir(folder)?.flatten().filter_map(start));
    starts.sort_unstable();
    Ok(starts)
}
