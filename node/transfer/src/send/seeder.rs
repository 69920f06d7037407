//! The source's loop: hash, upload to the downloaders, and sign the trailer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use covey_link::Link;
use covey_pki::Identity;
use covey_swarm::{Seed, Serve};
use covey_types::HostId;
use covey_wire::{FromEndpoint, PayloadHello, ToEndpoint};
use serde_bytes::ByteBuf;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::SendJob;
use super::feed::{Feed, FeedEvent};
use crate::link_end::LinkEnd;
use crate::rate_limit::{JobRate, RateLimit};
use crate::upload::{Downloaders, loss};

/// How far hashing may run ahead of sending. Within this, a piece is still in the page cache or in
/// the piece cache.
const HASH_AHEAD_BYTES: u32 = 16 << 20;
/// A pull has one downloader, which need not be a host.
const SINK: HostId = HostId(0);

pub(super) enum Downloader {
    /// A downloader that the master has told the source to dial.
    Ordered(ToEndpoint),
    /// The signed ticket to show the downloaders that are dialled from now on.
    Ticket(ByteBuf),
    /// A pull's sink, which has dialled in.
    Accepted(Box<Link>),
    /// A further link from a pull's sink.
    Parallel(Box<Link>),
}

pub(super) struct Seeder {
    identity: Arc<Identity>,
    job: SendJob,
    feed: Arc<dyn Feed>,
    downloaders: Downloaders<Seed>,
    /// The master has said that the stream may land.
    may_finish: bool,
    ticket: Option<ByteBuf>,
}

impl Seeder {
    pub(super) fn new(
        identity: Arc<Identity>,
        job: SendJob,
        rate: &JobRate,
        feed: Arc<dyn Feed>,
    ) -> Self {
        let descriptor = feed.descriptor();
        let seed =
            Seed::new(descriptor.known_piece_count()).with_listing(descriptor.listing_pieces());
        let rate_limit = RateLimit::new(Some(rate.up.clone()), job.cap.up.clone());
        let downloaders = Downloaders::new(seed, feed.book(), Some(feed.cache()), rate_limit);
        Self { identity, job, feed, downloaders, may_finish: false, ticket: None }
    }

    /// Runs until `downloaders` is closed. `report` hears of each link's end and of a stream's, and says whether to go on.
    pub(super) async fn run(
        mut self,
        first: Option<Downloader>,
        mut downloaders: mpsc::Receiver<Downloader>,
        offered_bytes: Arc<AtomicU64>,
        report: impl Fn(FromEndpoint) -> bool,
    ) -> anyhow::Result<()> {
        let began = Instant::now();
        let descriptor = self.feed.descriptor();
        let book = self.feed.book();
        let (sender, mut feed_events) = mpsc::unbounded_channel();
        self.feed.clone().start(sender);
        if let Some(downloader) = first {
            _ = self.add(downloader).map_err(&report);
        }
        let mut signing = None;
        let mut pages = 0;
        let mut awaits_finish = false;
        loop {
            let is_trailer_due =
                self.downloaders.serve.wants_trailer() || (awaits_finish && self.may_finish);
            if is_trailer_due && signing.is_none() {
                awaits_finish = false;
                let feed = self.feed.clone();
                signing = Some(tokio::task::spawn_blocking(move || feed.sign_trailer()));
            }
            let seed = &self.downloaders.serve;
            let ahead = HASH_AHEAD_BYTES / descriptor.listing.piece_bytes();
            let due = seed.poll_timeout();
            self.feed.set_horizon(seed.horizon(ahead));
            offered_bytes.store(
                descriptor.listing.offset(seed.offered()).min(descriptor.data_bytes),
                Ordering::Relaxed,
            );
            tokio::select! {
                downloader = downloaders.recv() => match downloader {
                    Some(downloader) => _ = self.add(downloader).map_err(&report),
                    None => return Ok(()),
                },
                Some(event) = feed_events.recv() => match event? {
                    FeedEvent::Signed => {
                        pages = book.next_missing_page(pages);
                        self.downloaders.handle_hashes();
                        self.downloaders.serve.handle_hashed(book.pieces_in(pages));
                    }
                    FeedEvent::StreamEnded => awaits_finish = report(FromEndpoint::Produced),
                },
                Some(signed) = async { Some(signing.as_mut()?.await) } => {
                    signed??;
                    signing = None;
                    self.downloaders.serve.handle_trailer(book.piece_count());
                }
                Some((id, event)) = self.downloaders.events.recv() => match self.downloaders.handle(began.elapsed(), id, event) {
                    Some((_, LinkEnd::File(error))) => return Err(error),
                    Some((who, end)) if !report(loss(who, &end)) => return Ok(()),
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
        let (job, ticket) = (self.job.id, self.ticket.clone());
        match downloader {
            Downloader::Ticket(ticket) => self.ticket = Some(ticket),
            Downloader::Ordered(ToEndpoint::UploadTo(peer)) => {
                self.downloaders.dial(identity, peer, PayloadHello::Upload { job, ticket })?
            }
            Downloader::Ordered(ToEndpoint::UploadToBridge(peer)) => self.downloaders.dial(
                identity,
                peer,
                PayloadHello::UploadToBridge { job, ticket },
            )?,
            Downloader::Ordered(ToEndpoint::Forget { host }) => self.downloaders.ban_peer(host),
            Downloader::Ordered(ToEndpoint::Delivered { pieces }) => {
                self.feed.window().inspect(|window| window.release(pieces));
            }
            Downloader::Ordered(ToEndpoint::Finish) => self.may_finish = true,
            Downloader::Ordered(_) => {}
            Downloader::Accepted(link) => self.downloaders.accept(SINK, *link),
            Downloader::Parallel(link) => self.downloaders.accept_parallel(SINK, *link),
        }
        Ok(())
    }
}

impl Drop for Seeder {
    fn drop(&mut self) {
        self.feed.stop();
    }
}
