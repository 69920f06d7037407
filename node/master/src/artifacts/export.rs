//! Gives an artifact's content to a client of the API: a file as it is, and a folder as a tar.

use std::ffi::OsStr;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use covey_chunking::Kind;
use covey_master_core::ApiError;
use covey_spec::ArtifactContent;
use covey_transfer::{ArtifactReader, ArtifactStore, Lease};
use futures_util::Stream;
use tar::{EntryType, Header};
use tokio::sync::mpsc;

const PART_BYTES: usize = 256 << 10;

struct PartWriter(mpsc::Sender<io::Result<Bytes>>);

/// Waits until this master's store has all of an artifact.
pub(crate) async fn fetch(
    store: &ArtifactStore,
    content: ArtifactContent,
) -> Result<Lease, ApiError> {
    let store = store.clone();
    let fetch =
        move || store.lease(&content).and_then(|lease| lease.wait_until_whole().map(|()| lease));
    let fetched = tokio::task::spawn_blocking(fetch).await.map_err(ApiError::internal)?;
    fetched.map_err(|error| {
        ApiError::conflict(format!("the master cannot get the artifact: {error:#}"))
    })
}

pub(crate) fn export(lease: Lease) -> impl Stream<Item = io::Result<Bytes>> {
    let (sender, mut parts) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(PART_BYTES, PartWriter(sender.clone()));
        let written = lease
            .reader()
            .map_err(io::Error::other)
            .and_then(|mut reader| write(&mut reader, &mut out));
        if let Err(error) = written.and_then(|()| out.flush()) {
            _ = sender.blocking_send(Err(error));
        }
    });
    futures_util::stream::poll_fn(move |task| parts.poll_recv(task))
}

fn write(reader: &mut ArtifactReader, out: &mut impl Write) -> io::Result<()> {
    let manifest = reader.manifest().clone();
    if manifest.is_one_file() {
        return io::copy(&mut reader.file(0), out).map(drop);
    }
    let mut tar = tar::Builder::new(out);
    for id in manifest.ids().skip(1) {
        let (entry, path, mut header) = (manifest.entry(id), manifest.path(id), Header::new_gnu());
        header.set_mode(entry.meta.mode.into());
        header.set_mtime(entry.meta.modified_seconds.max(0) as u64);
        header.set_size(0);
        let path = OsStr::from_bytes(&path);
        let mut append_link = |kind, target: &[u8]| {
            let mut header = header.clone();
            header.set_entry_type(kind);
            tar.append_link(&mut header, path, OsStr::from_bytes(target))
        };
        match entry.kind {
            Kind::Symlink { .. } => append_link(EntryType::Symlink, manifest.target(id))?,
            Kind::HardLink { to } => append_link(EntryType::Link, &manifest.path(to))?,
            Kind::File { size_bytes } => {
                header.set_size(size_bytes);
                tar.append_data(&mut header, path, reader.file(id))?;
            }
            Kind::Folder { .. } => {
                header.set_entry_type(EntryType::Directory);
                tar.append_data(&mut header, path, io::empty())?;
            }
            Kind::Skipped(_) | Kind::Special(_) => {}
        }
    }
    tar.finish()
}

impl Write for PartWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
