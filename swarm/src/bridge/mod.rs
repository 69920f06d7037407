//! A relay's stand-in for the source: a [`Seed`] to its zone and to the bridges beyond, which fetches
//! each answer once, and keeps the newest for whoever else asks.
//!
//! It fetches only what is asked for, so a piece that every host already has never crosses. It never
//! looks inside an answer, and so needs no manifest: each host verifies what it takes.

mod cache;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use covey_chunking::{PayloadDescriptor, PieceIndex};

use self::cache::{Ask, Cache};
use crate::{
    Batch, DownloaderKind, Form, LinkId, MAX_BRIDGE_WINDOW, Request, Seed, Serve, Time, ToUploader,
    Violation,
};

/// Hashes are kept this far ahead of the offers: a round trip of 100 ms, at 300 MB/s.
const HASH_AHEAD_BYTES: u32 = 32 << 20;
/// A downloader that has been silent this long is no longer waited for.
const HOST_PATIENCE: Duration = Duration::from_secs(2);
const BRIDGE_PATIENCE: Duration = Duration::from_secs(15);
const LOOK_AGAIN: Duration = Duration::from_millis(250);
/// Where several ask, ranges of more than one part in this many are cut from the whole piece.
const WHOLE_ABOVE: u32 = 8;

/// All that a bridge knows of a payload.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub piece_count: u32,
    pub listing_pieces: u32,
    pub piece_bytes: u32,
}

impl From<&PayloadDescriptor> for Span {
    fn from(descriptor: &PayloadDescriptor) -> Self {
        let (piece_count, listing_pieces) = (descriptor.piece_count, descriptor.listing_pieces());
        Self { piece_count, listing_pieces, piece_bytes: descriptor.listing.piece_bytes() }
    }
}

/// Where the answer to a request is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    /// Answers are numbered from zero, as they arrive.
    pub serial: u64,
    /// It is the whole piece, of which the request wants only ranges.
    pub needs_cutting: bool,
}

pub struct Bridge {
    seed: Seed,
    span: Span,
    cache: Cache,
    wanted: BTreeSet<Ask>,
    /// Sent to the uploader, which answers in this order.
    asked: VecDeque<Ask>,
    /// Just past the furthest piece that has been asked for.
    frontier: PieceIndex,
    supply: Option<Supply>,
    /// When each downloader last showed that it is at work.
    heard_at: BTreeMap<LinkId, Time>,
    /// The links that are writing an answer. News that a downloader has not asked for shows nothing.
    answering: BTreeSet<LinkId>,
    /// It has had downloaders, and has none now.
    is_deserted: bool,
    now: Time,
    look_again_at: Option<Time>,
}

struct Supply {
    /// Fetching a piece again would cross a border, so the quick downloaders wait for the slow.
    is_dear: bool,
    round_trip: Duration,
    told: Option<ToUploader>,
    told_until: PieceIndex,
    /// The reach may have changed since it was told.
    is_stale: bool,
}

impl Bridge {
    /// Its owner can keep the last `slots` answers.
    pub fn new(span: Span, slots: usize) -> Self {
        Self {
            seed: Seed::new(span.piece_count).with_listing(span.listing_pieces),
            span,
            cache: Cache::new(slots),
            wanted: BTreeSet::new(),
            asked: VecDeque::new(),
            frontier: 0,
            supply: None,
            heard_at: BTreeMap::new(),
            answering: BTreeSet::new(),
            is_deserted: false,
            now: Time::ZERO,
            look_again_at: None,
        }
    }

    /// A link from the source, or from a bridge nearer to it, in place of any older one.
    pub fn handle_supply(&mut self, round_trip: Duration, crosses_border: bool) {
        self.handle_supply_lost();
        let (is_dear, is_stale) = (crosses_border, true);
        self.supply = Some(Supply { is_dear, round_trip, told: None, told_until: 0, is_stale });
        self.handle_distance(Duration::ZERO);
    }

    pub fn handle_supply_lost(&mut self) {
        self.supply = None;
        self.asked.drain(..).for_each(|ask| self.cache.unexpect(&ask));
        self.want_all();
    }

    /// The uploader is itself this far from the source.
    pub fn handle_distance(&mut self, distance: Duration) {
        let own = self.supply.as_ref().map_or(Duration::ZERO, |supply| supply.round_trip);
        self.seed.upload.set_distance(own + distance);
    }

    /// The first `pages` pages of hashes are here, and cover this many `pieces`.
    pub fn handle_hashed(&mut self, pages: u32, pieces: u32) {
        self.seed.handle_pages(pages);
        self.seed.handle_hashed(pieces);
    }

    pub fn handle_trailer(&mut self) {
        self.seed.handle_trailer();
    }

    /// The uploader has answered the oldest request.
    pub fn handle_answer(&mut self, piece: PieceIndex, is_recipe: bool) -> Result<(), Violation> {
        let fits = |ask: &mut Ask| ask.0 == piece && (ask.1 == Form::Recipe) == is_recipe;
        let ask = self.asked.pop_front_if(fits).ok_or(Violation::NotRequested(piece))?;
        self.cache.add(ask);
        Ok(())
    }

    /// From now on, only the last `slots` answers are kept.
    pub fn handle_shrunk(&mut self, slots: usize) {
        self.cache.shrink(slots);
    }

    /// `None` unless the request came in a [`Batch`], and nothing has been handled since.
    pub fn find(&self, request: &Request) -> Option<Held> {
        self.cache.find(request)
    }

    /// What to send the uploader. Poll the batches first, which frees room in the cache.
    pub fn poll_message(&mut self, now: Time) -> Option<ToUploader> {
        self.now = now;
        self.supply.as_ref()?;
        self.want_evicted();
        self.next_request().or_else(|| self.next_reach())
    }

    fn next_request(&mut self) -> Option<ToUploader> {
        let piece = self.wanted.first().filter(|_| self.asked.len() < MAX_BRIDGE_WINDOW)?.0;
        while !self.cache.has_room() {
            // What comes before the oldest goes ahead, or a downloader could wait on its own account.
            let oldest = self.cache.oldest()?;
            if oldest <= piece && self.is_awaited(oldest) {
                self.look_again_at.get_or_insert(self.now + LOOK_AGAIN);
                return None;
            }
            self.cache.evict();
        }
        let ask = self.wanted.pop_first()?;
        self.cache.expect(ask.clone());
        self.asked.push_back(ask.clone());
        self.frontier = self.frontier.max(piece + 1);
        self.supply.as_mut()?.is_stale = true;
        Some(ToUploader::Request(Request { piece, form: ask.1, ..Request::default() }))
    }

    fn next_reach(&mut self) -> Option<ToUploader> {
        let until = self.seed.horizon(HASH_AHEAD_BYTES / self.span.piece_bytes);
        self.supply.as_ref().filter(|supply| supply.is_stale || supply.told_until != until)?;
        let prospects = self.active().flat_map(|(link, _)| self.prospects(link));
        let unfetched = prospects.filter(|&piece| !self.cache.covers(&(piece, Form::Any)));
        let from = unfetched.chain(self.wanted.first().map(|ask| ask.0)).min();
        let next = if self.is_deserted { self.span.piece_count } else { self.frontier };
        let (reach, supply) =
            (ToUploader::Reach { from: from.unwrap_or(next), until }, self.supply.as_mut()?);
        (supply.is_stale, supply.told_until) = (false, until);
        (supply.told.replace(reach.clone()).as_ref() != Some(&reach)).then_some(reach)
    }

    /// A downloader has asked for it, or is on its way there. One that is too far behind is on its own.
    fn is_awaited(&self, piece: PieceIndex) -> bool {
        let is_dear = self.supply.as_ref().is_some_and(|supply| supply.is_dear);
        let is_near = |at| piece.checked_sub(at).is_some_and(|by| (by as usize) < self.cache.slots);
        // One that itself waits for room would never get there.
        let mut moving = self
            .active()
            .filter(|(_, queue)| queue.front().is_none_or(|it| self.ask_for(it).is_none()));
        moving.any(|(link, queue)| {
            queue.iter().any(|it| it.piece == piece)
                || (is_dear && self.prospects(link).any(is_near))
        })
    }

    /// The pieces from which a downloader will go on.
    fn prospects(&self, link: LinkId) -> impl Iterator<Item = PieceIndex> {
        self.seed.prospects(link).chain(self.seed.bridges.get(&link).map(|reach| reach.start))
    }

    /// The downloaders that are at work, or that wait for this bridge.
    fn active(&self) -> impl Iterator<Item = (LinkId, &VecDeque<Request>)> {
        self.seed.upload.queues().filter_map(|(link, queue, is_writing)| {
            let is_bridge = self.seed.bridges.contains_key(&link);
            let patience = if is_bridge { BRIDGE_PATIENCE } else { HOST_PATIENCE };
            let is_heard = self.heard_at.get(&link).is_some_and(|&at| self.now < at + patience);
            (is_heard || !(is_writing || queue.is_empty())).then_some((link, queue))
        })
    }

    /// A downloader that was not waited for has come to an answer that is gone.
    fn want_evicted(&mut self) {
        let is_gone = |request| self.ask_for(request).is_some_and(|it| !self.wanted.contains(&it));
        let mut idle = self.seed.upload.queues().filter(|&(.., is_writing)| !is_writing);
        if idle.any(|(_, queue, _)| queue.front().is_some_and(is_gone)) {
            drop(idle);
            self.want_all();
        }
    }

    fn want_all(&mut self) {
        let requests = self.seed.upload.queues().flat_map(|(_, queue, _)| queue);
        self.wanted = requests.filter_map(|request| self.ask_for(request)).collect();
    }

    /// `None` if its answer is here, or on its way.
    fn ask_for(&self, Request { piece, form, .. }: &Request) -> Option<Ask> {
        let (exact, whole) = ((*piece, form.clone()), (*piece, Form::Any));
        let Form::Ranges(ranges) = form else {
            return (!self.cache.covers(&exact)).then_some(exact);
        };
        if self.cache.covers(&exact) || self.cache.covers(&whole) {
            return None;
        }
        let is_shared = self.seed.bridges.len() + usize::from(self.seed.has_hosts()) > 1;
        let bytes: u64 = ranges.iter().map(|&(_, length)| u64::from(length)).sum();
        let is_large = bytes > (self.span.piece_bytes / WHOLE_ABOVE).into();
        Some(if is_shared && is_large { whole } else { exact })
    }
}

impl Serve for Bridge {
    fn handle_downloader(&mut self, now: Time, link: LinkId, kind: DownloaderKind) {
        self.heard_at.insert(link, now);
        self.is_deserted = false;
        self.seed.handle_downloader(now, link, kind);
    }

    fn handle_message(
        &mut self,
        now: Time,
        link: LinkId,
        message: ToUploader,
    ) -> Result<(), Violation> {
        let ask = match &message {
            ToUploader::Request(request) => self.ask_for(request),
            _ => None,
        };
        self.heard_at.entry(link).and_modify(|at| *at = now);
        self.supply.iter_mut().for_each(|supply| supply.is_stale = true);
        self.seed.handle_message(now, link, message).map(|()| self.wanted.extend(ask))
    }

    fn handle_sent(&mut self, now: Time, link: LinkId) {
        if self.answering.remove(&link) {
            self.heard_at.insert(link, now);
        }
        self.seed.handle_sent(now, link);
    }

    fn handle_closed(&mut self, link: LinkId) {
        self.is_deserted |= self.heard_at.remove(&link).is_some() && self.heard_at.is_empty();
        self.answering.remove(&link);
        self.supply.iter_mut().for_each(|supply| supply.is_stale = true);
        self.seed.handle_closed(link);
        self.want_all();
    }

    fn handle_timeout(&mut self, now: Time) {
        self.look_again_at.take_if(|at| *at <= now);
        self.seed.handle_timeout(now);
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.seed.poll_timeout().into_iter().chain(self.look_again_at).min()
    }

    fn poll_batch(&mut self) -> Option<(LinkId, Batch)> {
        let (link, batch) = self.seed.poll_batch_if(|it| self.cache.find(it).is_some())?;
        if batch.piece.is_some() {
            self.answering.insert(link);
            self.heard_at.entry(link).and_modify(|at| *at = self.now.max(*at));
        }
        Some((link, batch))
    }
}
