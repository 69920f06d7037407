//! One bridge's loop.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use covey_base::frame;
use covey_chunking::{Compressor, expand_within};
use covey_link::Link;
use covey_pki::{Identity, PublicKey};
use covey_swarm::{
    Bridge, Form, HashBook, LinkId, Request, Serve, Span, ToDownloader, ToUploader, Window,
};
use covey_types::JobId;
use covey_wire::{BridgeTicket, FromEndpoint, PayloadHello, ToEndpoint};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::ring::{CacheLimits, Ring};
use super::supply::{Delivery, Supply};
use crate::link_end::LinkEnd;
use crate::piece_cache::{Served, cut};
use crate::rate_limit::RateLimit;
use crate::upload::{Downloaders, UploadEvent, loss};

/// After this many heartbeats with no supply and no work, a bridge assumes that the master has
/// forgotten it, and stops.
const MAX_IDLE_BEATS: u32 = 120;
const BEAT_EVERY: Duration = Duration::from_secs(1);

pub(super) enum Input {
    Order { ticket: Vec<u8>, order: ToEndpoint },
    Supply { link: Box<Link>, is_bridge: bool },
    ParallelSupply(Box<Link>),
}

pub(super) struct BridgeLoop {
    identity: Arc<Identity>,
    job: JobId,
    source: PublicKey,
    span: Span,
    book: Arc<HashBook>,
    downloaders: Downloaders<Bridge>,
    ring: Ring,
    supply: Option<Supply>,
    crosses_border: bool,
    /// The pages of hashes below this are all here, or their summaries are.
    pages: u32,
    /// The first page and the end of each summary whose pages have been asked for.
    expanded: BTreeMap<u32, u32>,
    began: Instant,
}

impl BridgeLoop {
    pub(super) fn new(
        identity: Arc<Identity>,
        job: JobId,
        &BridgeTicket { source, piece_count, listing_pieces, piece_bytes, is_stream, .. }: &BridgeTicket,
        cache: Arc<CacheLimits>,
    ) -> anyhow::Result<Self> {
        let source = PublicKey(*source);
        let piece_count = (!is_stream).then_some(piece_count);
        let span = Span { piece_count, listing_pieces, piece_bytes };
        let verifier = source.verifier().context("the source's key is not valid")?;
        let book =
            Arc::new(HashBook::new(piece_count, piece_bytes, &job.0.to_be_bytes(), verifier));
        let ring = Ring::new(cache, piece_count.unwrap_or(Window::OF_STREAM.pieces), piece_bytes);
        let bridge = Bridge::new(span, ring.slots());
        Ok(Self {
            downloaders: Downloaders::new(bridge, book.clone(), None, RateLimit::new(None, None)),
            supply: None,
            crosses_border: true,
            pages: 0,
            expanded: BTreeMap::new(),
            began: Instant::now(),
            identity,
            job,
            source,
            span,
            book,
            ring,
        })
    }

    /// Runs until `inputs` is closed.
    pub(super) async fn run(
        mut self,
        mut inputs: mpsc::Receiver<Input>,
        emit: impl Fn(FromEndpoint),
    ) {
        let mut beats = tokio::time::interval(BEAT_EVERY);
        let mut idle_beats = 0;
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let due = self.downloaders.serve.poll_timeout();
            tokio::select! {
                biased;
                input = inputs.recv() => match input {
                    Some(Input::Order { ticket, order }) => self.handle_order(ticket, order).unwrap_or_else(&emit),
                    Some(Input::Supply { link, is_bridge }) => self.accept(*link, is_bridge),
                    Some(Input::ParallelSupply(link)) => self.accept_parallel(*link),
                    None => return,
                },
                _ = beats.tick() => {
                    idle_beats = if self.supply.is_some() { 0 } else { idle_beats + 1 };
                    if idle_beats > MAX_IDLE_BEATS {
                        return;
                    }
                    emit(FromEndpoint::Alive);
                }
                Some((id, event)) = self.downloaders.events.recv() => {
                    idle_beats = 0;
                    if let UploadEvent::NeedsPage(page) = event {
                        self.expand(page);
                    }
                    if let Some((who, end)) = self.downloaders.handle(self.began.elapsed(), id, event) {
                        emit(loss(who, end));
                    }
                }
                Some((link, delivery)) = async { Some(self.supply.as_mut()?.next().await) } => {
                    if let Err(end) = self.handle_delivery(link, delivery).await {
                        tracing::info!(job = %self.job, "the bridge's supply has ended: {end}");
                        self.supply = None;
                        self.downloaders.serve.handle_supply_lost();
                    }
                }
                () = sleep_until(self.began + due.unwrap_or_default()), if due.is_some() => {
                    self.downloaders.serve.handle_timeout(self.began.elapsed());
                }
            }
            self.flush();
        }
    }

    fn handle_order(&mut self, ticket: Vec<u8>, order: ToEndpoint) -> Result<(), FromEndpoint> {
        let job = self.job;
        let ticket = Some(ticket.into());
        match order {
            ToEndpoint::UploadTo(peer) => {
                self.downloaders.dial(&self.identity, peer, PayloadHello::Upload { job, ticket })?
            }
            ToEndpoint::UploadToBridge(peer) => self.downloaders.dial(
                &self.identity,
                peer,
                PayloadHello::UploadToBridge { job, ticket },
            )?,
            ToEndpoint::Forget { host } => self.downloaders.ban_peer(host),
            ToEndpoint::Open { crosses_border } => self.crosses_border = crosses_border,
            _ => {}
        }
        Ok(())
    }

    fn accept(&mut self, link: Link, is_bridge: bool) {
        let uploader = link.peer().map(|peer| peer.key);
        let Some(uploader) = uploader.filter(|&key| is_bridge || key == self.source) else {
            return tracing::warn!(job = %self.job, "refused a link that claimed to be the source's");
        };
        self.downloaders.serve.handle_supply(link.round_trip(), self.crosses_border);
        let now = self.began.elapsed();
        self.supply =
            Some(Supply::new(now, link, uploader, self.book.clone(), self.span.piece_bytes));
        // A page may have come on a link that was replaced before it could say so.
        self.count_pages();
        for (&first, &end) in &self.expanded {
            self.ask_for_pages(first, end);
        }
    }

    fn accept_parallel(&mut self, link: Link) {
        if let Some(id) = self.supply.as_mut().and_then(|supply| supply.add(link)) {
            self.downloaders.serve.handle_parallel_supply(id);
        }
    }

    /// Asks once for the pages of this page's summary.
    fn expand(&mut self, page: u32) {
        if let Some(pages) = self.book.unexpanded(page)
            && self.expanded.insert(pages.start, pages.end).is_none()
        {
            self.ask_for_pages(pages.start, pages.end);
        }
    }

    fn ask_for_pages(&self, first: u32, until: u32) {
        let from = self.book.next_missing_page(first);
        if let Some(supply) = self.supply.as_ref().filter(|_| from < until) {
            supply.send(Bridge::FIRST_SUPPLY, ToUploader::Expand { from, until });
        }
    }

    /// Fails if the uploader is lost.
    async fn handle_delivery(&mut self, link: LinkId, delivery: Delivery) -> Result<(), LinkEnd> {
        let bridge = &mut self.downloaders.serve;
        match delivery {
            Delivery::Page => self.count_pages(),
            Delivery::Trailer => bridge.handle_trailer(self.book.piece_count()),
            Delivery::Distance(distance) => bridge.handle_distance(distance),
            Delivery::Answer { piece, is_recipe, wire } => {
                bridge.handle_answer(link, piece, is_recipe)?;
                if let Some(supply) = &mut self.supply {
                    supply.count_answer(self.began.elapsed(), wire.len());
                }
                self.ring.push(wire).await;
                bridge.handle_shrunk(self.ring.slots());
            }
            Delivery::Ended(end) if link == Bridge::FIRST_SUPPLY => return Err(end),
            Delivery::Ended(_) => bridge.handle_parallel_supply_lost(link),
        }
        Ok(())
    }

    fn count_pages(&mut self) {
        self.pages = self.book.next_unknown_page(self.pages);
        self.downloaders.handle_hashes();
        self.downloaders.serve.handle_hashed(self.book.pieces_in(self.pages));
    }

    fn flush(&mut self) {
        self.downloaders.flush_with(|bridge, request| {
            let held = bridge.find(request)?;
            let wire = self.ring.get(held.serial);
            bridge.handle_shrunk(self.ring.slots());
            if held.needs_cutting { cut_from(&wire?, request, self.span.piece_bytes) } else { wire }
        });
        while let Some((link, message)) = self.downloaders.serve.poll_message(self.began.elapsed())
        {
            if let Some(supply) = &self.supply {
                supply.send(link, message);
            }
        }
    }
}

/// Answers a request for ranges, from the answer that has the whole piece.
fn cut_from(
    wire: &Bytes,
    Request { piece, form, .. }: &Request,
    piece_bytes: u32,
) -> Option<Bytes> {
    let (head_bytes, rest) = wire.split_first_chunk()?;
    let (head, body) = rest.split_at_checked(u32::from_be_bytes(*head_bytes) as usize)?;
    let (is_compressed, ranges) = match (frame::decode(head).ok()?, form) {
        (ToDownloader::Piece { is_compressed, .. }, Form::Ranges(ranges)) => {
            (is_compressed, ranges)
        }
        // Sending all of it within the zone costs less than crossing the border again.
        (ToDownloader::Encrypted { .. }, _) => return Some(wire.clone()),
        _ => return None,
    };
    let mut plain = if is_compressed { vec![0; piece_bytes as usize] } else { body.to_vec() };
    if is_compressed {
        let length = expand_within(body, &mut plain)?;
        plain.truncate(length);
    }
    cut(&mut plain, ranges);
    let compressed = is_compressed.then(|| Compressor::default().compress(&plain)).flatten();
    let served = compressed.map_or(Served::Plain, |bytes| Served::Compressed(bytes.into()));
    let (head, body) = served.on_the_wire(*piece, &plain);
    let mut answer = Vec::new();
    frame::append(&mut answer, &head);
    answer.extend_from_slice(body);
    Some(answer.into())
}
