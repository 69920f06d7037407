//! The source's loop: hash, feed the takers, and seal.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use covey_job::HostId;
use covey_job::wire::{PayloadHello, Peer};
use covey_link::{Identity, Link};
use covey_swarm::{HashBook, Seed, Serve};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::SendJob;
use super::hasher::Hasher;
use crate::Source;
use crate::feed::Takers;
use crate::link_end::LinkEnd;
use crate::pace::Pacer;
use crate::shelf::Shelf;

/// How far hashing may run ahead of sending. Within this, a piece is still cached or on the shelf.
const HASH_AHEAD_BYTES: u64 = 16 << 20;
const SHELF_BYTES: isize = 40 << 20;

pub(super) enum Taker {
    Dial(Peer),
    /// A pull's sink.
    Came(Box<Link>),
}

pub(super) struct Seeder {
    job: SendJob,
    hasher: Arc<Hasher>,
    takers: Takers<Seed>,
}

impl Seeder {
    pub(super) fn new(identity: Arc<Identity>, job: SendJob, source: Source) -> Self {
        let (shape, source) = (source.shape().clone(), Arc::new(source));
        let signer = identity.key().signer().public();
        let book = Arc::new(HashBook::new(
            shape.piece_count,
            shape.listing.piece_bytes(),
            &job.id.0.to_be_bytes(),
            signer,
        ));
        let shelf = Arc::new(Shelf::new(source.clone(), &shape, SHELF_BYTES));
        let seed = Seed::new(shape.piece_count).with_listing(shape.listing_pieces());
        Self {
            takers: Takers::new(
                seed,
                book.clone(),
                shelf.clone(),
                Pacer::new(job.bytes_per_second, job.cap.up.clone()),
            ),
            hasher: Arc::new(Hasher { identity, source, book, shelf, stopped: false.into() }),
            job,
        }
    }

    /// Runs until `takers` is closed. `lost` hears of each link's end, and says whether to go on.
    pub(super) async fn run(
        mut self,
        mut takers: mpsc::Receiver<Taker>,
        offered_bytes: Arc<AtomicU64>,
        lost: impl Fn(HostId, String) -> bool,
    ) -> anyhow::Result<()> {
        let (began, shape) = (Instant::now(), self.hasher.source.shape().clone());
        // The hasher waits for room in this queue, which is emptied as pieces are offered.
        let ((progress, mut hashed), hasher) = (mpsc::channel(1), self.hasher.clone());
        tokio::task::spawn_blocking(move || hasher.hash_pieces(&progress));
        let (mut sealing, mut hashed_count) = (None, 0);
        loop {
            if self.takers.serve.wants_seal() && sealing.is_none() {
                let hasher = self.hasher.clone();
                sealing = Some(tokio::task::spawn_blocking(move || hasher.seal()));
            }
            let (due, ahead) = (self.takers.serve.poll_timeout(), self.takers.serve.unoffered());
            offered_bytes.store(
                shape.listing.offset(hashed_count - ahead).min(shape.data_bytes),
                Ordering::Relaxed,
            );
            tokio::select! {
                taker = takers.recv() => match taker {
                    Some(taker) => self.add(taker).into_iter().for_each(|host| _ = lost(host, "the source is feeding too many hosts".into())),
                    None => return Ok(()),
                },
                Some(count) = hashed.recv(), if shape.listing.offset(ahead) < HASH_AHEAD_BYTES => {
                    hashed_count = count?;
                    self.takers.serve.handle_pages(self.hasher.book.page_number(hashed_count - 1) + 1);
                    self.takers.serve.handle_hashed(hashed_count);
                }
                Some(sealed) = async { Some(sealing.as_mut()?.await) } => {
                    sealed??;
                    sealing = None;
                    self.takers.serve.handle_seal();
                }
                Some((id, event)) = self.takers.events.recv() => match self.takers.handle(began.elapsed(), id, event) {
                    Some((_, LinkEnd::File(error))) => return Err(error),
                    Some((host, end)) if !lost(host, end.to_string()) => return Ok(()),
                    _ => {}
                },
                () = sleep_until(began + due.unwrap_or_default()), if due.is_some() => {
                    self.takers.serve.handle_timeout(began.elapsed());
                }
            }
            self.takers.flush();
        }
    }

    /// Gives the host, if there is no room for it.
    fn add(&mut self, taker: Taker) -> Option<HostId> {
        let peer = match taker {
            Taker::Dial(peer) => peer,
            Taker::Came(link) => {
                return Some(HostId(0)).filter(|&sink| !self.takers.add(sink, async { Ok(*link) }));
            }
        };
        let (identity, hello, host) =
            (self.hasher.identity.clone(), PayloadHello::Feed { job: self.job.id }, peer.id);
        let open = async move { crate::dial(&identity, &peer, &hello).await };
        (!self.takers.feeds(host) && !self.takers.add(host, open)).then_some(host)
    }
}

impl Drop for Seeder {
    fn drop(&mut self) {
        self.hasher.stopped.store(true, Ordering::Relaxed);
    }
}
