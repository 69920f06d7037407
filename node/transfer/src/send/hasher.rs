//! The source's hashing: of pieces just ahead of their sending, and of a lone file's holes.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use covey_base::frame;
use covey_chunking::{FileTree, PieceHash};
use covey_swarm::HashBook;

use super::hash_queue::{HashQueue, Work};
use super::indexed_source::{Hashed, IndexedSource};
use crate::piece_cache::{Cached, PieceCache};

const MAX_HOLE_THREADS: usize = 8;

pub(super) struct Hasher {
    pub(super) files: Arc<IndexedSource>,
    pub(super) book: Arc<HashBook>,
    pub(super) cache: Arc<PieceCache>,
    pub(super) queue: HashQueue,
}

impl Hasher {
    /// Does the queue's work, beside any other threads, and calls `signed` after each page or summary.
    pub(super) fn hash_pieces(&self, signed: impl Fn()) -> anyhow::Result<()> {
        let mut buffer = Vec::new();
        while let Some(work) = self.queue.take(|piece| self.files.remembered_run(piece)) {
            match work {
                Work::Summarize(pages) => {
                    let summary =
                        self.book.sign_summary(pages, |it| self.files.take_remembered(it));
                    summary.context("the index has lost a hash")?;
                }
                Work::Hash(piece) => {
                    let Hashed { hash, is_worth_keeping } = self.files.hash(piece, &mut buffer)?;
                    if is_worth_keeping {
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

    /// Checks that nothing has changed, and signs the trailer. Every piece must have been hashed.
    pub(super) fn sign_trailer(&self) -> anyhow::Result<()> {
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
