//! The agent's side of a spool: it answers reads, on a thread of its own.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};

use bytes::Bytes;
use covey_report::Stream;
use covey_types::cbor::encode;
use covey_wire::{HostSecret, ReadReply, ReadRequest, Up};

use super::segment_path;
use crate::os;

const MAX_QUEUED: usize = 256;

type Uplink = (tokio::sync::mpsc::Sender<Bytes>, HostSecret);
type Request = (u64, PathBuf, ReadRequest, Uplink);

#[derive(Default)]
pub(crate) struct Librarian(Option<SyncSender<Request>>);

impl Librarian {
    /// Sends the answer to `uplink`, in its turn. False if it has too much to do.
    pub(crate) fn ask(
        &mut self,
        id: u64,
        folder: PathBuf,
        what: ReadRequest,
        uplink: Uplink,
    ) -> bool {
        self.0 = self.0.take().or_else(|| {
            let (sender, requests) = mpsc::sync_channel::<Request>(MAX_QUEUED);
            let serve = move || {
                for (id, folder, what, (uplink, secret)) in requests {
                    let answer =
                        Up::ReadReply { id, reply: read(&folder, what), mac: Default::default() };
                    _ = uplink.blocking_send(encode(&secret.authenticate_up(answer)));
                }
            };
            std::thread::Builder::new().name("spool".into()).spawn(serve).ok().map(|_| sender)
        });
        self.0.as_ref().is_some_and(|sender| sender.try_send((id, folder, what, uplink)).is_ok())
    }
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
    let (mut bytes, mut filled) = (vec![0; length.min(ReadRequest::MAX_BYTES) as usize], 0);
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
