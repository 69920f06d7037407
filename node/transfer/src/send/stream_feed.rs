//! Cuts a stream into pieces as it is produced, and signs their hashes a page at a time.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, ensure};
use bytes::Bytes;
use covey_chunking::{FileHash, PayloadDescriptor, PieceIndex, Segment, StreamLayout, StreamTree};
use covey_swarm::{HashBook, Window};
use tokio::sync::mpsc;

use super::feed::{Feed, FeedEvent};
use super::window::HeldWindow;
use crate::buffer_pool::BufferPool;
use crate::piece_cache::{Expired, PieceCache, PieceSource};

/// The window has the pieces themselves, so the cache is only for the newest as they were compressed.
const CACHE_BYTES: isize = 8 << 20;

pub(super) struct StreamFeed {
    input: File,
    pieces: Arc<StreamPieces>,
    cache: Arc<PieceCache>,
    /// The stream's hash and length, once it has ended.
    end: OnceLock<(FileHash, u64)>,
}

struct StreamPieces {
    book: Arc<HashBook>,
    window: HeldWindow,
}

impl StreamFeed {
    pub(super) fn new(input: File, book: Arc<HashBook>) -> Self {
        crate::os::widen_pipe(&input);
        let pieces = Arc::new(StreamPieces { book, window: HeldWindow::new(Window::OF_STREAM) });
        let cache = PieceCache::new(pieces.clone(), &PayloadDescriptor::stream(), CACHE_BYTES);
        Self { input, pieces, cache: cache.into(), end: OnceLock::new() }
    }

    /// Reads to the end of the input, unless the source is stopped first.
    fn read_all(&self, emit: impl Fn(FeedEvent)) -> anyhow::Result<()> {
        let StreamPieces { book, window } = &*self.pieces;
        let buffers = BufferPool::default();
        let mut tree = StreamTree::default();
        let mut hashes = Vec::new();
        while window.wait_for_room(tree.piece_count()) {
            let piece = tree.piece_count();
            let page = book.page_number(piece);
            let mut bytes = buffers.take();
            bytes.resize(StreamLayout::PIECE_BYTES as usize, 0);
            let length = fill(&self.input, &mut bytes).context("cannot read the stream")?;
            let read_bytes = StreamLayout::offset(piece) + length as u64;
            ensure!(read_bytes <= StreamLayout::MAX_BYTES, "a stream can have at most 512 TiB");
            let layout = StreamLayout { size_bytes: (length < bytes.len()).then_some(read_bytes) };
            if length > 0 {
                bytes.truncate(length);
                hashes.push(layout.hash(piece, &bytes));
                tree.push(hashes[hashes.len() - 1]);
                window.hold(piece, Bytes::from_owner(bytes));
            }
            if let Some(size_bytes) = layout.size_bytes {
                // A full first piece was hashed as a subtree, before it turned out to be the whole stream.
                if let Some(whole) = window.get(0).filter(|_| length == 0 && piece == 1) {
                    hashes = vec![layout.hash(0, &whole)];
                    tree = StreamTree::default();
                    tree.push(hashes[0]);
                }
                if !hashes.is_empty() {
                    book.sign_last_page(page, &hashes, size_bytes);
                    emit(FeedEvent::Signed);
                }
                _ = self.end.set((tree.root(), size_bytes));
                emit(FeedEvent::StreamEnded);
                break;
            }
            if hashes.len() == book.pieces_of(page).len() {
                book.sign_page(page, &std::mem::take(&mut hashes));
                emit(FeedEvent::Signed);
            }
        }
        Ok(())
    }
}

impl Feed for StreamFeed {
    fn descriptor(&self) -> PayloadDescriptor {
        PayloadDescriptor::stream()
    }

    fn book(&self) -> Arc<HashBook> {
        self.pieces.book.clone()
    }

    fn cache(&self) -> Arc<PieceCache> {
        self.cache.clone()
    }

    fn window(&self) -> Option<&HeldWindow> {
        Some(&self.pieces.window)
    }

    /// The thread is none of the runtime's, which could not end while a read waits for the producer.
    fn start(self: Arc<Self>, events: mpsc::UnboundedSender<anyhow::Result<FeedEvent>>) {
        let sender = events.clone();
        let read = move || {
            if let Err(error) = self.read_all(|event| _ = sender.send(Ok(event))) {
                _ = sender.send(Err(error));
            }
        };
        if let Err(error) = std::thread::Builder::new().name("stream".into()).spawn(read) {
            _ = events.send(Err(error).context("cannot start a thread"));
        }
    }

    /// Only the window holds a stream back.
    fn set_horizon(&self, _horizon: PieceIndex) {}

    fn sign_trailer(&self) -> anyhow::Result<()> {
        let &(hash, size_bytes) = self.end.get().context("the stream has not ended")?;
        self.pieces.book.sign_stream_trailer(hash, size_bytes);
        Ok(())
    }

    fn stop(&self) {
        self.pieces.window.stop();
    }
}

impl PieceSource for StreamPieces {
    fn length(&self, piece: PieceIndex) -> usize {
        self.book.stream_layout().length(piece)
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        vec![self.book.stream_layout().segment(piece)]
    }

    fn read(&self, _piece: PieceIndex, _bytes: &mut [u8]) -> anyhow::Result<()> {
        Err(Expired.into())
    }

    fn held(&self, piece: PieceIndex) -> Option<Bytes> {
        self.window.get(piece)
    }
}

/// Reads until `bytes` is full or the input has ended, and returns how much there was.
fn fill(mut input: &File, bytes: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < bytes.len() {
        match input.read(&mut bytes[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            // Some programs leave the pipe that they give a child non-blocking.
            Err(error) if error.kind() == ErrorKind::WouldBlock => crate::os::wait_readable(input)?,
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
