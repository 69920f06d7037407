//! The source's hashing: of pieces just ahead of their sending, and of a lone file's holes.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use covey_base::frame;
use covey_chunking::{FileTree, PayloadDescriptor, PieceHash, PieceIndex};
use covey_swarm::HashBook;
use tokio::sync::mpsc;

use super::feed::{Feed, FeedEvent};
use super::hash_queue::{HashQueue, Work};
use super::indexed_source::{Hashed, IndexedSource};
use super::window::HeldWindow;
use crate::piece_cache::{Cached, PieceCache};
use crate::{HashIndex, Source, runtime};

const MAX_HOLE_THREADS: usize = 8;
const CACHE_BYTES: isize = 40 << 20;
/// Beside a window, the cache is only for the newest pieces as they were compressed.
const CACHE_BYTES_BESIDE_WINDOW: isize = 8 << 20;

pub(super) struct Hasher {
    files: Arc<IndexedSource>,
    book: Arc<HashBook>,
    cache: Arc<PieceCache>,
    queue: HashQueue,
}

impl Hasher {
    pub(super) fn new(source: Source, index: &HashIndex, book: Arc<HashBook>) -> Self {
        let descriptor = source.descriptor().clone();
        let files = Arc::new(IndexedSource::new(source, index));
        let cache_bytes =
            if files.window.is_some() { CACHE_BYTES_BESIDE_WINDOW } else { CACHE_BYTES };
        let cache = Arc::new(PieceCache::new(files.clone(), &descriptor, cache_bytes));
        Self { queue: HashQueue::new(book.clone(), descriptor.piece_count), files, book, cache }
    }

    /// Does the queue's work, beside any other threads, and calls `signed` after each page or summary.
    fn hash_pieces(&self, signed: impl Fn()) -> anyhow::Result<()> {
        let mut buffer = Vec::new();
        while let Some(work) = self.queue.take(|piece| self.files.remembered_run(piece)) {
            match work {
                Work::Summarize(pages) => {
                    let summary =
                        self.book.sign_summary(pages, |it| self.files.take_remembered(it));
                    summary.context("the index has lost a hash")?;
                }
                Work::Hash(piece) => {
                    if self.window().is_some_and(|window| !window.wait_for_room(piece)) {
                        break;
                    }
                    let Hashed { hash, is_worth_keeping } = self.files.hash(piece, &mut buffer)?;
                    if let Some(window) = self.window() {
                        window.hold(piece, std::mem::take(&mut buffer).into());
                    } else if is_worth_keeping {
                        self.cache.keep(piece, Cached::Plain(buffer.clone().into()));
                    }
                    let Some(hashes) = self.queue.finish(piece, hash) else { continue };
                    self.book.sign_page(self.book.page_number(piece), &hashes);
                }
            }
            signed();
        }
        Ok(())
    }

    fn hash_holes(&self, tree: &FileTree) -> Vec<PieceHash> {
        let holes = tree.holes();
        let next = AtomicUsize::new(0);
        let hashes = Vec::from_iter(holes.iter().map(|_| OnceLock::new()));
        let work = || {
            let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            for at in turns.take_while(|&at| at < holes.len() && !self.queue.is_stopped()) {
                hashes[at].get_or_init(|| FileTree::hash_hole(holes[at].clone()));
            }
        };
        let threads = covey_base::core_count();
        std::thread::scope(|scope| {
            for _ in 1..threads.min(MAX_HOLE_THREADS).min(holes.len()) {
                _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        hashes.into_iter().map_while(OnceLock::into_inner).collect()
    }
}

impl Feed for Hasher {
    fn descriptor(&self) -> PayloadDescriptor {
        self.files.source.descriptor().clone()
    }

    fn book(&self) -> Arc<HashBook> {
        self.book.clone()
    }

    fn cache(&self) -> Arc<PieceCache> {
        self.cache.clone()
    }

    fn window(&self) -> Option<&HeldWindow> {
        self.files.window.as_ref()
    }

    fn start(self: Arc<Self>, events: mpsc::UnboundedSender<anyhow::Result<FeedEvent>>) {
        for _ in 0..runtime::threads_for(self.files.source.descriptor().data_bytes) {
            let (hasher, events) = (self.clone(), events.clone());
            tokio::task::spawn_blocking(move || {
                let ended = hasher.hash_pieces(|| _ = events.send(Ok(FeedEvent::Signed)));
                _ = events.send(ended.map(|()| FeedEvent::Signed));
            });
        }
    }

    fn set_horizon(&self, horizon: PieceIndex) {
        self.queue.set_horizon(horizon);
    }

    /// Checks that nothing has changed, and signs the trailer.
    fn sign_trailer(&self) -> anyhow::Result<()> {
        self.files.save(&self.book);
        let source = &self.files.source;
        let tree = FileTree::of(source.payload());
        let hash =
            tree.map(|tree| tree.fold(|piece| self.book.hash(piece), &self.hash_holes(&tree)));
        let mut trailer = source.check_unchanged(&self.book)?;
        trailer.blake3 = hash
            .map(|hash| hash.map(|it| it.0.into()).context("the source was stopped"))
            .transpose()?;
        self.book.sign_trailer(&frame::encode(&trailer)).context("a page is unsigned")
    }

    fn stop(&self) {
        self.queue.stop();
        self.window().inspect(|window| window.stop());
    }
}
