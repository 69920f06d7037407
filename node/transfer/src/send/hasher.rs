//! The source's hashing: of pieces just ahead of their sending, and of a lone file's holes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use covey_base::frame;
use covey_chunking::{FileTree, PieceHash};
use covey_pki::Identity;
use covey_swarm::HashBook;
use tokio::sync::mpsc;

use super::indexed_source::{Hashed, IndexedSource};
use crate::piece_cache::{Cached, PieceCache};

const MAX_HOLE_THREADS: usize = 8;

pub(super) struct Hasher {
    pub(super) identity: Arc<Identity>,
    pub(super) files: Arc<IndexedSource>,
    pub(super) book: Arc<HashBook>,
    pub(super) cache: Arc<PieceCache>,
    pub(super) stopped: AtomicBool,
}

impl Hasher {
    /// Signs a page at a time, and tells `progress` how many pieces are done.
    pub(super) fn hash_pieces(&self, progress: &mpsc::Sender<anyhow::Result<u32>>) {
        let signer = self.identity.key().signer();
        let mut buffer = Vec::new();
        for span in self.book.page_spans() {
            let hashes = span.clone().map(|piece| {
                let Hashed { hash, is_worth_keeping } = self.files.hash(piece, &mut buffer)?;
                if is_worth_keeping {
                    self.cache.keep(piece, Cached::Plain(buffer.clone().into()));
                }
                Ok(hash)
            });
            let signed = hashes.collect::<anyhow::Result<Vec<_>>>().map(|hashes| {
                self.book.sign_page(&signer, span.start, &hashes);
                span.end
            });
            let failed = signed.is_err();
            if progress.blocking_send(signed).is_err() || failed {
                return;
            }
        }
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
        self.book
            .sign_trailer(&self.identity.key().signer(), &frame::encode(&trailer))
            .context("a page is unsigned")
    }

    fn hash_holes(&self, tree: &FileTree) -> Vec<PieceHash> {
        let holes = tree.holes();
        let next = AtomicUsize::new(0);
        let hashes = Vec::from_iter(holes.iter().map(|_| OnceLock::new()));
        let work = || {
            let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            for at in turns.take_while(|&at| at < holes.len() && !self.stopped.load(Relaxed)) {
                hashes[at].get_or_init(|| FileTree::hash_hole(holes[at].clone()));
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            for _ in 1..threads.min(MAX_HOLE_THREADS).min(holes.len()) {
                _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        hashes.into_iter().map_while(OnceLock::into_inner).collect()
    }
}
