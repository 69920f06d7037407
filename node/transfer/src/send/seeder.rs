//! The source's loop: hash, upload to the downloaders, and sign the trailer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use covey_link::Link;
use covey_pki::Identity;
use covey_swarm::{HashBook, Seed, Serve};
use covey_types::HostId;
use covey_wire::{FromEndpoint, PayloadHello, ToEndpoint};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::SendJob;
use super::hash_queue::HashQueue;
use super::hasher::Hasher;
use super::indexed_source::IndexedSource;
use crate::link_end::LinkEnd;
use crate::piece_cache::PieceCache;
use crate::rate_limit::RateLimit;
use crate::upload::{Downloaders, loss};
use crate::{Source, runtime};

/// How far hashing may run ahead of sending. Within this, a piece is still in the page cache or in
/// the piece cache.
const HASH_AHEAD_BYTES: u32 = 16 << 20;
const CACHE_BYTES: isize = 40 << 20;
/// A pull has one downloader, which need not be a host.
const SINK: HostId = HostId(0);

pub(super) enum Downloader {
    /// A downloader that the master has told the source to dial.
    Ordered(ToEndpoint),
    /// A pull's sink, which has dialled in.
    Accepted(Box<Link>),
    /// A further link from a pull's sink.
    Parallel(Box<Link>),
}

pub(super) struct Seeder {
    identity: Arc<Identity>,
    job: SendJob,
    hasher: Arc<Hasher>,
    downloaders: Downloaders<Seed>,
}

impl Seeder {
    pub(super) fn new(identity: Arc<Identity>, job: SendJob, source: Source) -> Self {
        let descriptor = source.descriptor().clone();
        let files = Arc::new(IndexedSource::new(source, &job.hash_index));
        let book = Arc::new(HashBook::for_source(
            descriptor.piece_count,
            descriptor.listing.piece_bytes(),
            &job.id.0.to_be_bytes(),
            identity.key().signer(),
        ));
        let cache = Arc::new(PieceCache::new(files.clone(), &descriptor, CACHE_BYTES));
        let seed = Seed::new(descriptor.piece_count).with_listing(descriptor.listing_pieces());
        let queue = HashQueue::new(book.clone(), descriptor.piece_count);
        Self {
            identity,
            downloaders: Downloaders::new(
                seed,
                book.clone(),
                Some(cache.clone()),
                RateLimit::new(job.bytes_per_second, job.cap.up.clone()),
            ),
            hasher: Arc::new(Hasher { files, book, cache, queue }),
            job,
        }
    }

    /// Runs until `downloaders` is closed. `lost` hears of each link's end, and says whether to go on.
    pub(super) async fn run(
        mut self,
        mut downloaders: mpsc::Receiver<Downloader>,
        offered_bytes: Arc<AtomicU64>,
        lost: impl Fn(FromEndpoint) -> bool,
    ) -> anyhow::Result<()> {
        let began = Instant::now();
        let descriptor = self.hasher.files.source.descriptor().clone();
        let (progress, mut hashed) = mpsc::unbounded_channel();
        for _ in 0..runtime::threads_for(descriptor.data_bytes) {
            let (hasher, progress) = (self.hasher.clone(), progress.clone());
            tokio::task::spawn_blocking(move || {
                let ended = hasher.hash_pieces(|| _ = progress.send(Ok(())));
                _ = progress.send(ended);
            });
        }
        let mut signing = None;
        let mut pages = 0;
        loop {
            if self.downloaders.serve.wants_trailer() && signing.is_none() {
                let hasher = self.hasher.clone();
                signing = Some(tokio::task::spawn_blocking(move || hasher.sign_trailer()));
            }
            let seed = &self.downloaders.serve;
            let ahead = HASH_AHEAD_BYTES / descriptor.listing.piece_bytes();
            let due = seed.poll_timeout();
            self.hasher.queue.set_horizon(seed.horizon(ahead));
            offered_bytes.store(
                descriptor.listing.offset(seed.offered()).min(descriptor.data_bytes),
                Ordering::Relaxed,
            );
            tokio::select! {
                downloader = downloaders.recv() => match downloader {
                    Some(downloader) => _ = self.add(downloader).map_err(&lost),
                    None => return Ok(()),
                },
                Some(result) = hashed.recv() => {
                    result?;
                    pages = self.hasher.book.next_missing_page(pages);
                    self.downloaders.handle_hashes();
                    self.downloaders.serve.handle_hashed(self.hasher.book.pieces_in(pages));
                }
                Some(signed) = async { Some(signing.as_mut()?.await) } => {
                    signed??;
                    signing = None;
                    self.downloaders.serve.handle_trailer();
                }
                Some((id, event)) = self.downloaders.events.recv() => match self.downloaders.handle(began.elapsed(), id, event) {
                    Some((_, LinkEnd::File(error))) => return Err(error),
                    Some((who, end)) if !lost(loss(who, &end)) => return Ok(()),
                    _ => {}
                },
                () = sleep_until(began + due.unwrap_or_default()), if due.is_some() => {
                    self.downloaders.serve.handle_timeout(began.elapsed());
                }
            }
            self.downloaders.flush();
        }
    }

    fn add(&mut self, downloader: Downloader) -> Result<(), FromEndpoint> {
        let identity = &self.identity;
        let job = self.job.id;
        match downloader {
            Downloader::Ordered(ToEndpoint::UploadTo(peer)) => {
                self.downloaders.dial(identity, peer, PayloadHello::Upload { job, ticket: None })?
            }
            Downloader::Ordered(ToEndpoint::UploadToBridge(peer)) => self.downloaders.dial(
                identity,
                peer,
                PayloadHello::UploadToBridge { job, ticket: None },
            )?,
            Downloader::Ordered(ToEndpoint::Forget { host }) => self.downloaders.ban_peer(host),
            Downloader::Ordered(_) => {}
            Downloader::Accepted(link) => self.downloaders.accept(SINK, *link),
            Downloader::Parallel(link) => self.downloaders.accept_parallel(SINK, *link),
        }
        Ok(())
    }
}

impl Drop for Seeder {
    fn drop(&mut self) {
        self.hasher.queue.stop();
    }
}
