//! One bridge's loop.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use covey_chunking::{Squeezer, expand_within};
use covey_job::wire::{FromEnd, PayloadHello, ToEnd};
use covey_job::{JobId, Pass};
use covey_link::{Identity, Link, PublicKey, frame};
use covey_swarm::{Bridge, Form, HashBook, Request, Serve, Span, ToFeeder, ToTaker, Violation};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::ring::{CacheLimits, Ring};
use super::supply::{self, Delivery};
use crate::feed::{Takers, loss};
use crate::pace::Pacer;
use crate::shelf::{Served, cut};

/// With no supply and nothing to do for this long, it takes the master to have forgotten it.
const MAX_IDLE_BEATS: u32 = 120;
const BEAT_EVERY: Duration = Duration::from_secs(1);

pub(super) enum Input {
    Order { pass: Vec<u8>, order: ToEnd },
    Supply { link: Box<Link>, is_bridge: bool },
}

pub(super) struct Crossing {
    identity: Arc<Identity>,
    job: JobId,
    source: PublicKey,
    span: Span,
    book: Arc<HashBook>,
    takers: Takers<Bridge>,
    ring: Ring,
    supply: Option<Supply>,
    crosses_border: bool,
    /// The pages of hashes below this are all here.
    pages: u32,
    began: Instant,
}

struct Supply {
    /// The bridge's window bounds its requests, and each other message follows one from a taker.
    outgoing: mpsc::UnboundedSender<ToFeeder>,
    deliveries: mpsc::Receiver<Delivery>,
    _task: JoinSet<()>,
}

impl Crossing {
    pub(super) fn new(
        identity: Arc<Identity>,
        job: JobId,
        &Pass { source, piece_count, listing_pieces, piece_bytes, .. }: &Pass,
        cache: Arc<CacheLimits>,
    ) -> anyhow::Result<Self> {
        let (source, span) =
            (PublicKey(*source), Span { piece_count, listing_pieces, piece_bytes });
        let verifier = source.verifier().context("the source's key is not valid")?;
        let book =
            Arc::new(HashBook::new(piece_count, piece_bytes, &job.0.to_be_bytes(), verifier));
        let ring = Ring::new(cache, piece_count, piece_bytes);
        let bridge = Bridge::new(span, ring.slots());
        Ok(Self {
            takers: Takers::new(bridge, book.clone(), None, Pacer::new(None, None)),
            supply: None,
            crosses_border: true,
            pages: 0,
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
    pub(super) async fn run(mut self, mut inputs: mpsc::Receiver<Input>, tell: impl Fn(FromEnd)) {
        let (mut beats, mut idle_beats) = (tokio::time::interval(BEAT_EVERY), 0);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let due = self.takers.serve.poll_timeout();
            tokio::select! {
                biased;
                input = inputs.recv() => match input {
                    Some(Input::Order { pass, order }) => self.obey(pass, order).unwrap_or_else(&tell),
                    Some(Input::Supply { link, is_bridge }) => self.accept(*link, is_bridge),
                    None => return,
                },
                _ = beats.tick() => {
                    idle_beats = if self.supply.is_some() { 0 } else { idle_beats + 1 };
                    if idle_beats > MAX_IDLE_BEATS {
                        return;
                    }
                    tell(FromEnd::Alive);
                }
                Some((id, event)) = self.takers.events.recv() => {
                    idle_beats = 0;
                    if let Some((who, end)) = self.takers.handle(self.began.elapsed(), id, event) {
                        tell(loss(who, end));
                    }
                }
                Some(delivery) = async { Some(self.supply.as_mut()?.deliveries.recv().await) } => {
                    let handled = delivery.map(|delivery| self.handle_delivery(delivery));
                    if let Some(Err(violation)) = &handled {
                        tracing::warn!(job = %self.job, "dropped the bridge's feeder: {violation}");
                    }
                    if handled != Some(Ok(())) {
                        self.supply = None;
                        self.takers.serve.handle_supply_lost();
                    }
                }
                () = sleep_until(self.began + due.unwrap_or_default()), if due.is_some() => {
                    self.takers.serve.handle_timeout(self.began.elapsed());
                }
            }
            self.flush();
        }
    }

    fn obey(&mut self, pass: Vec<u8>, order: ToEnd) -> Result<(), FromEnd> {
        let (job, pass) = (self.job, Some(pass.into()));
        match order {
            ToEnd::Feed(peer) => {
                self.takers.dial(&self.identity, peer, PayloadHello::Feed { job, pass })?
            }
            ToEnd::Supply(peer) => {
                self.takers.dial(&self.identity, peer, PayloadHello::Supply { job, pass })?
            }
            ToEnd::Forget { host } => self.takers.shun(host),
            ToEnd::Open { crosses_border } => self.crosses_border = crosses_border,
            _ => {}
        }
        Ok(())
    }

    fn accept(&mut self, link: Link, is_bridge: bool) {
        let (job, book, piece_bytes) = (self.job, self.book.clone(), self.span.piece_bytes);
        if !is_bridge && link.peer().is_none_or(|peer| peer.key != self.source) {
            return tracing::warn!(%job, "refused a link that claimed to be the source's");
        }
        self.takers.serve.handle_supply(link.round_trip(), self.crosses_border);
        let (outgoing, deliveries, mut task) =
            (mpsc::unbounded_channel(), mpsc::channel(2), JoinSet::new());
        task.spawn(async move {
            let Err(end) = supply::take(link, (&book, piece_bytes), outgoing.1, deliveries.0).await;
            tracing::info!(%job, "the bridge's supply has ended: {end}");
        });
        self.supply = Some(Supply { outgoing: outgoing.0, deliveries: deliveries.1, _task: task });
        // A page may have come on a link that was replaced before it could say so.
        self.count_pages();
    }

    fn handle_delivery(&mut self, delivery: Delivery) -> Result<(), Violation> {
        let bridge = &mut self.takers.serve;
        match delivery {
            Delivery::Page => self.count_pages(),
            Delivery::Seal => bridge.handle_seal(),
            Delivery::Distance(distance) => bridge.handle_distance(distance),
            Delivery::Answer { piece, is_recipe, wire } => {
                bridge.handle_answer(piece, is_recipe)?;
                self.ring.push(wire);
                bridge.handle_shrunk(self.ring.slots());
            }
        }
        Ok(())
    }

    fn count_pages(&mut self) {
        self.pages = self.book.next_missing_page(self.pages);
        self.takers.serve.handle_hashed(self.pages, self.book.pieces_in(self.pages));
    }

    fn flush(&mut self) {
        self.takers.flush_with(|bridge, request| {
            let held = bridge.find(request)?;
            let wire = self.ring.get(held.serial);
            bridge.handle_shrunk(self.ring.slots());
            if held.needs_cutting { cut_from(&wire?, request, self.span.piece_bytes) } else { wire }
        });
        while let Some(message) = self.takers.serve.poll_message(self.began.elapsed()) {
            self.supply.as_ref().map(|supply| supply.outgoing.send(message));
        }
    }
}

/// Answers a request for ranges, from the answer that has the whole piece.
fn cut_from(wire: &[u8], Request { piece, form, .. }: &Request, piece_bytes: u32) -> Option<Bytes> {
    let (head_bytes, rest) = wire.split_first_chunk()?;
    let (head, body) = rest.split_at_checked(u32::from_be_bytes(*head_bytes) as usize)?;
    let (ToTaker::Piece { is_squeezed, .. }, Form::Ranges(ranges)) =
        (frame::decode(head).ok()?, form)
    else {
        return None;
    };
    let mut plain = if is_squeezed { vec![0; piece_bytes as usize] } else { body.to_vec() };
    if is_squeezed {
        let length = expand_within(body, &mut plain)?;
        plain.truncate(length);
    }
    cut(&mut plain, ranges);
    let squeezed = is_squeezed.then(|| Squeezer::default().squeeze(&plain)).flatten();
    let served = squeezed.map_or(Served::Plain, |bytes| Served::Squeezed(bytes.into()));
    let ((head, body), mut answer) = (served.on_the_wire(*piece, &plain), Vec::new());
    frame::append(&mut answer, &head);
    answer.extend_from_slice(body);
    Some(answer.into())
}
