//! A relay's stand-in for the source: a [`Seed`] to its zone and to the bridges beyond, which fetches
//! each answer once, and keeps the newest for whoever else asks.
//!
//! A bridge fetches only what is asked for, so a piece that every host already has never crosses.
//! It never looks inside an answer, and so needs no manifest: each host verifies what it downloads.

mod cache;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use covey_chunking::{PayloadDescriptor, PieceIndex};

use self::cache::{AnswerKey, Cache};
use crate::{
    Batch, DownloaderKind, Form, LinkId, MAX_BRIDGE_WINDOW, Request, Seed, Serve, Time, ToUploader,
    Violation,
};

/// Hashes are kept this far ahead of the offers: a round trip of 100 ms, at 300 MB/s.
const HASH_AHEAD_BYTES: u32 = 32 << 20;
/// A downloader that has been silent this long is no longer waited for.
const HOST_TIMEOUT: Duration = Duration::from_secs(2);
const BRIDGE_TIMEOUT: Duration = Duration::from_secs(15);
const RECHECK_AFTER: Duration = Duration::from_millis(250);
/// Where several ask, ranges of more than one part in this many are cut from the whole piece.
const WHOLE_ABOVE: u32 = 8;

/// All that a bridge knows of a payload.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// `None` for a stream.
    pub piece_count: Option<u32>,
    pub listing_pieces: u32,
    pub piece_bytes: u32,
}

impl From<&PayloadDescriptor> for Span {
    fn from(descriptor: &PayloadDescriptor) -> Self {
        let piece_count = descriptor.known_piece_count();
        let listing_pieces = descriptor.listing_pieces();
        Self { piece_count, listing_pieces, piece_bytes: descriptor.listing.piece_bytes() }
    }
}

/// Where the answer to a request is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    /// Answers are numbered from zero, as they arrive.
    pub serial: u64,
    /// The answer is the whole piece, of which the request wants only ranges.
    pub needs_cutting: bool,
}

pub struct Bridge {
    seed: Seed,
    span: Span,
    cache: Cache,
    wanted: BTreeSet<AnswerKey>,
    /// The requests that have been sent on each link to the uploader, which answers in this order.
    asked: BTreeMap<LinkId, VecDeque<AnswerKey>>,
    /// Just past the furthest piece that has been asked for.
    frontier: PieceIndex,
    supply: Option<Supply>,
    /// When each downloader last showed that it is at work.
    heard_at: BTreeMap<LinkId, Time>,
    /// The links that are writing an answer. An announcement, which no downloader asks for, does not count.
    answering: BTreeSet<LinkId>,
    /// Whether the bridge has had downloaders, and has none now.
    has_lost_downloaders: bool,
    now: Time,
    recheck_at: Option<Time>,
}

struct Supply {
    /// Whether fetching a piece again would cross a border. If so, quick downloaders wait for slow
    /// ones.
    crosses_border: bool,
    round_trip: Duration,
    announced: Option<ToUploader>,
    told_until: PieceIndex,
    /// Whether the reach may have changed since the uploader was last told.
    is_stale: bool,
}

impl Bridge {
    /// The first link to the uploader. Every message but a request goes on this one.
    pub const FIRST_SUPPLY: LinkId = LinkId(0);

    /// `slots` is how many of the latest answers the caller can keep.
    pub fn new(span: Span, slots: usize) -> Self {
        Self {
            seed: Seed::new(span.piece_count).with_listing(span.listing_pieces),
            span,
            cache: Cache::new(slots),
            wanted: BTreeSet::new(),
            asked: BTreeMap::new(),
            frontier: 0,
            supply: None,
            heard_at: BTreeMap::new(),
            answering: BTreeSet::new(),
            has_lost_downloaders: false,
            now: Time::ZERO,
            recheck_at: None,
        }
    }

    /// A link from the source, or from a bridge nearer to it, in place of any older one.
    pub fn handle_supply(&mut self, round_trip: Duration, crosses_border: bool) {
        self.handle_supply_lost();
        self.supply = Some(Supply {
            crosses_border,
            round_trip,
            announced: None,
            told_until: 0,
            is_stale: true,
        });
        self.asked.insert(Self::FIRST_SUPPLY, VecDeque::new());
        self.handle_distance(Duration::ZERO);
    }

    /// One more link from the same uploader. It is lost along with the first.
    pub fn handle_parallel_supply(&mut self, link: LinkId) {
        self.asked.entry(link).or_default();
    }

    pub fn handle_supply_lost(&mut self) {
        self.supply = None;
        self.give_up_on(|_| true);
    }

    pub fn handle_parallel_supply_lost(&mut self, lost: LinkId) {
        self.give_up_on(|link| link == lost);
    }

    fn give_up_on(&mut self, is_lost: impl Fn(LinkId) -> bool) {
        for key in self.asked.extract_if(.., |&link, _| is_lost(link)).flat_map(|(_, keys)| keys) {
            self.cache.unexpect(&key);
        }
        self.want_all();
    }

    /// The uploader is itself this far from the source.
    pub fn handle_distance(&mut self, distance: Duration) {
        let own = self.supply.as_ref().map_or(Duration::ZERO, |supply| supply.round_trip);
        self.seed.upload.set_distance(own + distance);
    }

    /// The hashes of this many of the first pieces are here, or their summaries are.
    pub fn handle_hashed(&mut self, pieces: u32) {
        self.seed.handle_hashed(pieces);
    }

    pub fn handle_trailer(&mut self, piece_count: u32) {
        self.seed.handle_trailer(piece_count);
    }

    /// The uploader has answered the oldest request on `link`.
    pub fn handle_answer(
        &mut self,
        link: LinkId,
        piece: PieceIndex,
        is_recipe: bool,
    ) -> Result<(), Violation> {
        let fits = |key: &mut AnswerKey| key.0 == piece && (key.1 == Form::Recipe) == is_recipe;
        let key = self.asked.get_mut(&link).and_then(|asked| asked.pop_front_if(fits));
        let key = key.ok_or(Violation::NotRequested(piece))?;
        self.cache.add(key);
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

    /// What to send the uploader, and on which link. Poll the batches first, which frees room in the cache.
    pub fn poll_message(&mut self, now: Time) -> Option<(LinkId, ToUploader)> {
        self.now = now;
        self.supply.as_ref()?;
        self.want_evicted();
        self.next_request().or_else(|| Some((Self::FIRST_SUPPLY, self.next_reach()?)))
    }

    fn next_request(&mut self) -> Option<(LinkId, ToUploader)> {
        let open_requests: usize = self.asked.values().map(VecDeque::len).sum();
        let piece = self.wanted.first().filter(|_| open_requests < MAX_BRIDGE_WINDOW)?.0;
        while !self.cache.has_room() {
            // A piece that comes before the oldest cached one goes ahead, or a downloader could end
            // up waiting for itself.
            let oldest = self.cache.oldest()?;
            if oldest <= piece && self.is_awaited(oldest) {
                self.recheck_at.get_or_insert(self.now + RECHECK_AFTER);
                return None;
            }
            self.cache.evict();
        }
        let key = self.wanted.pop_first()?;
        self.cache.expect(key.clone());
        let (&link, asked) = self.asked.iter_mut().min_by_key(|(_, asked)| asked.len())?;
        asked.push_back(key.clone());
        self.frontier = self.frontier.max(piece + 1);
        self.supply.as_mut()?.is_stale = true;
        Some((link, ToUploader::Request(Request { piece, form: key.1, ..Request::default() })))
    }

    fn next_reach(&mut self) -> Option<ToUploader> {
        let until = self.seed.horizon(HASH_AHEAD_BYTES / self.span.piece_bytes);
        self.supply.as_ref().filter(|supply| supply.is_stale || supply.told_until != until)?;
        let next_pieces = self.active().flat_map(|(link, _)| self.next_pieces(link));
        let unfetched = next_pieces.filter(|&piece| !self.cache.covers(&(piece, Form::Any)));
        let from = unfetched.chain(self.wanted.first().map(|key| key.0)).min();
        let end = self.span.piece_count.unwrap_or(PieceIndex::MAX);
        let next = if self.has_lost_downloaders { end } else { self.frontier };
        let reach = ToUploader::Reach { from: from.unwrap_or(next), until };
        let supply = self.supply.as_mut()?;
        supply.is_stale = false;
        supply.told_until = until;
        (supply.announced.replace(reach.clone()).as_ref() != Some(&reach)).then_some(reach)
    }

    /// Whether a downloader has asked for the piece, or soon will. A downloader that is too far
    /// behind is not waited for.
    fn is_awaited(&self, piece: PieceIndex) -> bool {
        let crosses_border = self.supply.as_ref().is_some_and(|supply| supply.crosses_border);
        let is_near = |at| piece.checked_sub(at).is_some_and(|by| (by as usize) < self.cache.slots);
        // A downloader that is itself waiting for room would never reach the piece. A bridge's links count as one.
        let downloader_of = |link| self.seed.bridge_of(link).unwrap_or(link);
        let blocked = self
            .active()
            .filter(|(_, queue)| queue.front().is_some_and(|it| self.key_to_fetch(it).is_some()));
        let blocked = BTreeSet::from_iter(blocked.map(|(link, _)| downloader_of(link)));
        let mut moving = self.active().filter(|&(link, _)| !blocked.contains(&downloader_of(link)));
        moving.any(|(link, queue)| {
            queue.iter().any(|it| it.piece == piece)
                || (crosses_border && self.next_pieces(link).any(is_near))
        })
    }

    /// The pieces from which a downloader will go on.
    fn next_pieces(&self, link: LinkId) -> impl Iterator<Item = PieceIndex> {
        self.seed.next_pieces(link).chain(self.seed.bridges.get(&link).map(|reach| reach.start))
    }

    /// The downloaders that are at work, or that wait for this bridge.
    fn active(&self) -> impl Iterator<Item = (LinkId, &VecDeque<Request>)> {
        self.seed.upload.queues().filter_map(|(link, queue, is_writing)| {
            let is_bridge = self.seed.bridge_of(link).is_some();
            let timeout = if is_bridge { BRIDGE_TIMEOUT } else { HOST_TIMEOUT };
            let is_heard = self.heard_at.get(&link).is_some_and(|&at| self.now < at + timeout);
            (is_heard || !(is_writing || queue.is_empty())).then_some((link, queue))
        })
    }

    /// Fetches an answer again if it was evicted before a slow downloader came to it.
    fn want_evicted(&mut self) {
        let is_gone =
            |request| self.key_to_fetch(request).is_some_and(|it| !self.wanted.contains(&it));
        let mut idle = self.seed.upload.queues().filter(|&(.., is_writing)| !is_writing);
        if idle.any(|(_, queue, _)| queue.front().is_some_and(is_gone)) {
            drop(idle);
            self.want_all();
        }
    }

    fn mark_reach_stale(&mut self) {
        if let Some(supply) = &mut self.supply {
            supply.is_stale = true;
        }
    }

    fn want_all(&mut self) {
        let requests = self.seed.upload.queues().flat_map(|(_, queue, _)| queue);
        self.wanted = requests.filter_map(|request| self.key_to_fetch(request)).collect();
    }

    /// What to ask the uploader for. `None` if the answer is here, or on its way.
    fn key_to_fetch(&self, Request { piece, form, .. }: &Request) -> Option<AnswerKey> {
        let exact = (*piece, form.clone());
        let whole = (*piece, Form::Any);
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
        self.has_lost_downloaders = false;
        self.seed.handle_downloader(now, link, kind);
    }

    fn handle_message(
        &mut self,
        now: Time,
        link: LinkId,
        message: ToUploader,
    ) -> Result<(), Violation> {
        let key = match &message {
            ToUploader::Request(request) => self.key_to_fetch(request),
            _ => None,
        };
        self.heard_at.entry(link).and_modify(|at| *at = now);
        self.mark_reach_stale();
        self.seed.handle_message(now, link, message).map(|()| self.wanted.extend(key))
    }

    fn handle_sent(&mut self, now: Time, link: LinkId) {
        if self.answering.remove(&link) {
            self.heard_at.insert(link, now);
        }
        self.seed.handle_sent(now, link);
    }

    fn handle_closed(&mut self, link: LinkId) {
        self.has_lost_downloaders |=
            self.heard_at.remove(&link).is_some() && self.heard_at.is_empty();
        self.answering.remove(&link);
        self.mark_reach_stale();
        self.seed.handle_closed(link);
        self.want_all();
    }

    fn handle_timeout(&mut self, now: Time) {
        self.recheck_at.take_if(|at| *at <= now);
        self.seed.handle_timeout(now);
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.seed.poll_timeout().into_iter().chain(self.recheck_at).min()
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
