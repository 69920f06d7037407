//! The source's half: hands each piece to one downloader, and only then serves like any other host.
//! A bridge gets no offers, and may ask for any piece.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use covey_chunking::PieceIndex;

use crate::service_time::{ServiceTime, rest_after};
use crate::window::tracked_around;
use crate::{
    Batch, DownloaderKind, Form, LinkId, MAX_WINDOW, Request, Serve, Time, ToUploader, Upload,
    Violation,
};

/// A source that has had nothing new to offer for this long serves what it has offered to anyone. A piece that
/// was lost with its only holder would otherwise keep a window from ever moving.
const OPEN_AFTER: Duration = Duration::from_secs(1);

pub struct Seed {
    pub(crate) upload: Upload,
    /// The largest number, until a stream has ended.
    piece_count: u32,
    /// How many pieces hold the manifest. Every downloader needs them before it can use any other,
    /// so they are served to all at once.
    listing: u32,
    /// Pieces below this have signed hashes.
    hashed: u32,
    /// Pieces below this have been offered.
    offered: u32,
    /// Anyone may ask for the pieces below this.
    opened: u32,
    /// When to look next whether the offers have stopped, and how many there were at the last look.
    idle_check: (Time, u32),
    /// Pieces to offer again, because their downloader went away or is slow to pass them on.
    returned: VecDeque<PieceIndex>,
    downloaders: Vec<Downloader>,
    /// Each bridge's last [`ToUploader::Reach`].
    pub(crate) bridges: BTreeMap<LinkId, Range<PieceIndex>>,
    /// For each link of a bridge, that bridge's first link.
    first_links: BTreeMap<LinkId, LinkId>,
    pace: ServiceTime,
    has_trailer: bool,
    /// Whether every piece has been offered and the trailer is signed, so that anyone may now ask
    /// for any piece.
    open: bool,
}

#[derive(Default)]
struct Downloader {
    link: LinkId,
    offers: Vec<PieceIndex>,
    ahead: usize,
    /// The piece that this downloader last requested, and when.
    last: Option<(PieceIndex, Time)>,
    rest_until: Option<Time>,
}

impl Seed {
    /// `piece_count` is `None` for a stream.
    pub fn new(piece_count: Option<u32>) -> Self {
        Self {
            upload: Upload::new(piece_count),
            piece_count: piece_count.unwrap_or(PieceIndex::MAX),
            listing: 0,
            hashed: 0,
            offered: 0,
            opened: 0,
            idle_check: (Time::ZERO, 0),
            returned: VecDeque::new(),
            downloaders: Vec::new(),
            bridges: BTreeMap::new(),
            first_links: BTreeMap::new(),
            pace: ServiceTime::default(),
            has_trailer: false,
            open: false,
        }
    }

    pub fn with_listing(self, pieces: u32) -> Self {
        Self { listing: pieces, ..self }
    }

    /// The first `count` pieces now have signed hashes.
    pub fn handle_hashed(&mut self, count: u32) {
        self.hashed = count;
        while self.offered < count.min(self.listing) {
            self.upload.handle_stored(Time::ZERO, self.offered);
            self.upload.announce_all();
            self.offered += 1;
        }
        self.make_offers();
    }

    /// How many pieces have been offered to hosts.
    pub fn offered(&self) -> u32 {
        self.offered
    }

    /// How far hashes are needed, if hosts need them this many pieces `ahead` of the offers.
    pub fn horizon(&self, ahead: u32) -> PieceIndex {
        let untils = self.bridges.values().map(|reach| reach.end);
        untils.fold(self.offered.saturating_add(ahead), u32::max).min(self.piece_count)
    }

    /// Whether it is time to check the files and sign the trailer: every piece has been offered.
    /// With bridges it is enough that every piece has been hashed, since offers in other zones are
    /// not seen here.
    pub fn wants_trailer(&self) -> bool {
        let is_bridged = !self.bridges.is_empty() && self.hashed == self.piece_count;
        !self.has_trailer && (is_bridged || self.has_offered_all())
    }

    /// `piece_count` is news only in a stream.
    pub fn handle_trailer(&mut self, piece_count: u32) {
        self.piece_count = piece_count;
        self.has_trailer = true;
        self.upload.handle_trailer();
        self.make_offers();
    }

    /// The pieces that a host has been offered and has not answered, and the next that will be offered.
    pub(crate) fn next_pieces(&self, link: LinkId) -> impl Iterator<Item = PieceIndex> {
        let downloader = self.downloaders.iter().find(|downloader| downloader.link == link);
        downloader
            .into_iter()
            .flat_map(|downloader| downloader.offers.iter().copied().chain([self.offered]))
    }

    /// The first link of the bridge that `link` leads to. `None` if it leads to a host.
    pub(crate) fn bridge_of(&self, link: LinkId) -> Option<LinkId> {
        self.first_links.get(&link).copied()
    }

    pub(crate) fn has_hosts(&self) -> bool {
        !self.downloaders.is_empty()
    }

    pub(crate) fn poll_batch_if(
        &mut self,
        is_ready: impl Fn(&Request) -> bool,
    ) -> Option<(LinkId, Batch)> {
        self.upload.poll_batch_if(|request| request.piece < self.hashed && is_ready(request))
    }

    fn has_offered_all(&self) -> bool {
        self.offered == self.piece_count && self.returned.is_empty()
    }

    fn handle_bridge_message(
        &mut self,
        link: LinkId,
        message: ToUploader,
    ) -> Result<(), Violation> {
        match message {
            ToUploader::Request(request) if request.piece < self.piece_count => {
                self.upload.enqueue(link, request)?
            }
            ToUploader::Request(_) => return Err(Violation::OutOfRange),
            ToUploader::Reach { from, until } => {
                _ = self.bridges.entry(link).and_modify(|reach| *reach = from..until)
            }
            _ => {}
        }
        Ok(())
    }

    fn make_offers(&mut self) {
        let all_resting = self.downloaders.iter().all(|downloader| downloader.rest_until.is_some());
        while !self.open {
            if self.has_trailer && self.has_offered_all() {
                // Downloaders now fetch whatever the swarm has lost.
                self.open = true;
                return self.open_offered();
            }
            let eligible = self.downloaders.iter_mut().filter(|downloader| {
                (all_resting || downloader.rest_until.is_none())
                    && downloader.offers.len() <= downloader.ahead
            });
            let Some(downloader) = eligible.min_by_key(|downloader| downloader.offers.len()) else {
                return;
            };
            let piece = match self.returned.pop_front() {
                Some(piece) => piece,
                None if self.offered < self.hashed => {
                    self.offered += 1;
                    self.offered - 1
                }
                None => return,
            };
            downloader.offers.push(piece);
            self.upload.offer(downloader.link, piece);
        }
    }

    fn open_offered(&mut self) {
        let tracked =
            if self.upload.is_for_stream() { tracked_around(self.offered).start } else { 0 };
        for piece in std::mem::replace(&mut self.opened, self.offered).max(tracked)..self.offered {
            self.upload.handle_stored(Time::ZERO, piece);
        }
        self.upload.announce_all();
    }

    /// When to look whether the offers have stopped. `None` while some are still to be made.
    fn idle_check_due(&self) -> Option<Time> {
        (self.opened < self.offered && self.offered == self.hashed).then_some(self.idle_check.0)
    }

    /// Rests a downloader that is much slower than the others: whatever it alone held would lag.
    fn time_downloader(&mut self, now: Time, at: usize, piece: PieceIndex) {
        let timeout = self.pace.timeout();
        // When many seem slow at once, it was the source that paused.
        let resting =
            self.downloaders.iter().filter(|downloader| downloader.rest_until.is_some()).count();
        let may_rest = resting < self.downloaders.len() / 4;
        let downloader = &mut self.downloaders[at];
        let Some((previous, since)) = downloader.last.replace((piece, now)) else { return };
        let took = now.saturating_sub(since);
        self.pace.record(took.min(timeout));
        if took > timeout && may_rest && downloader.rest_until.is_none() {
            downloader.rest_until = Some(now + rest_after(took));
            self.returned.extend([previous, piece]);
        }
    }
}

impl Serve for Seed {
    fn handle_downloader(&mut self, now: Time, link: LinkId, kind: DownloaderKind) {
        self.upload.handle_downloader(now, link, kind);
        match kind {
            DownloaderKind::Host => {
                self.downloaders.push(Downloader { link, ..Downloader::default() })
            }
            DownloaderKind::Bridge => {
                self.bridges.insert(link, 0..0);
                self.first_links.insert(link, link);
            }
            DownloaderKind::ParallelToBridge { first } => _ = self.first_links.insert(link, first),
        }
        self.make_offers();
    }

    fn handle_message(
        &mut self,
        now: Time,
        link: LinkId,
        message: ToUploader,
    ) -> Result<(), Violation> {
        let piece = match message {
            _ if self.bridge_of(link).is_some() => {
                return self.handle_bridge_message(link, message);
            }
            // A request for ranges follows one for the recipe, which used up the offer.
            ToUploader::Request(request @ Request { form: Form::Ranges(_), piece, .. })
                if piece < self.offered =>
            {
                return self.upload.enqueue(link, request);
            }
            ToUploader::Request(Request { piece, .. }) | ToUploader::Decline { piece, .. } => piece,
            _ => return Ok(()),
        };
        let Some(at) = self.downloaders.iter().position(|downloader| downloader.link == link)
        else {
            return Ok(());
        };
        let downloader = &mut self.downloaders[at];
        let Some(offer) = downloader.offers.iter().position(|&offered| offered == piece) else {
            return self.upload.handle_message(now, link, message);
        };
        downloader.offers.remove(offer);
        if let ToUploader::Request(request) = message {
            downloader.ahead = usize::from(request.ahead).min(MAX_WINDOW - 1);
            self.upload.enqueue(link, request)?;
            self.time_downloader(now, at, piece);
        } else if let ToUploader::Decline { more, .. } = message {
            // The swarm has what one host holds, so those pieces need no offer.
            let held_until = piece.saturating_add(more).saturating_add(1);
            self.offered = self.offered.max(held_until.min(self.hashed));
            // A downloader that has the pieces should not need a round trip to decline each.
            downloader.ahead = (downloader.ahead + 1).min(MAX_WINDOW / 2);
            downloader.last = None;
        }
        self.make_offers();
        Ok(())
    }

    fn handle_sent(&mut self, now: Time, link: LinkId) {
        self.upload.handle_sent(now, link);
    }

    fn handle_closed(&mut self, link: LinkId) {
        self.upload.handle_closed(link);
        self.bridges.remove(&link);
        self.first_links.remove(&link);
        for downloader in self.downloaders.extract_if(.., |downloader| downloader.link == link) {
            self.returned.extend(downloader.offers);
        }
        self.make_offers();
    }

    fn poll_timeout(&self) -> Option<Time> {
        let rests = self.downloaders.iter().filter_map(|downloader| downloader.rest_until);
        rests.chain(self.idle_check_due()).min()
    }

    fn handle_timeout(&mut self, now: Time) {
        if self.idle_check_due().is_some_and(|due| due <= now) {
            let (_, before) =
                std::mem::replace(&mut self.idle_check, (now + OPEN_AFTER, self.offered));
            if before == self.offered {
                self.open_offered();
            }
        }
        for downloader in &mut self.downloaders {
            if downloader.rest_until.take_if(|until| *until <= now).is_some() {
                downloader.last = None;
            }
        }
        self.make_offers();
    }

    fn poll_batch(&mut self) -> Option<(LinkId, Batch)> {
        self.poll_batch_if(|_| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: LinkId = LinkId(0);
    const B: LinkId = LinkId(1);

    fn seed(piece_count: u32) -> Seed {
        let mut seed = Seed::new(Some(piece_count));
        seed.handle_downloader(Time::ZERO, A, DownloaderKind::Host);
        seed.handle_downloader(Time::ZERO, B, DownloaderKind::Host);
        seed
    }

    fn offers(seed: &mut Seed) -> Vec<(LinkId, PieceIndex)> {
        let mut offers = Vec::new();
        while let Some((link, batch)) = seed.poll_batch() {
            offers.extend(batch.offers.iter().map(|&piece| (link, piece)));
            seed.handle_sent(Time::ZERO, link);
        }
        offers
    }

    fn take(seed: &mut Seed, link: LinkId, piece: PieceIndex) -> Result<(), Violation> {
        let request = Request { piece, ..Request::default() };
        seed.handle_message(Time::ZERO, link, ToUploader::Request(request))
    }

    #[test]
    fn each_piece_is_offered_once_as_soon_as_it_is_hashed() {
        let mut seed = seed(3);
        assert_eq!(offers(&mut seed), []);
        seed.handle_hashed(2);
        assert_eq!(offers(&mut seed), [(A, 0), (B, 1)]);
        assert_eq!(take(&mut seed, B, 0), Err(Violation::NotAnnounced(0)));
        take(&mut seed, B, 1).unwrap();
        assert!(!seed.wants_trailer());

        seed.handle_hashed(3);
        assert_eq!(offers(&mut seed), [(B, 2)]);
        assert!(seed.wants_trailer());
        seed.handle_trailer(3);
        assert_eq!(take(&mut seed, B, 0), Ok(()));
    }

    #[test]
    fn pieces_that_a_downloader_holds_are_not_offered_and_are_announced_as_one_run() {
        let mut seed = seed(100_000);
        seed.handle_hashed(99_000);
        assert_eq!(offers(&mut seed), [(A, 0), (B, 1)]);
        let decline = |piece, more| ToUploader::Decline { piece, more };
        seed.handle_message(Time::ZERO, A, decline(0, 49_999)).unwrap();
        assert_eq!(offers(&mut seed), [(A, 50_000), (A, 50_001)]);
        seed.handle_message(Time::ZERO, B, decline(1, u32::MAX)).unwrap();
        assert_eq!((offers(&mut seed), seed.offered()), (vec![], 99_000));

        seed.handle_hashed(100_000);
        offers(&mut seed);
        seed.handle_message(Time::ZERO, B, decline(99_000, 999)).unwrap();
        seed.handle_trailer(100_000);
        assert_eq!(seed.poll_batch().unwrap().1.have, [(0, 100_000)]);
    }

    #[test]
    fn a_source_with_nothing_new_serves_what_it_has_offered_to_anyone() {
        let mut seed = seed(9);
        seed.handle_hashed(2);
        offers(&mut seed);
        seed.handle_timeout(Time::ZERO);
        assert_eq!((offers(&mut seed), seed.poll_timeout()), (vec![], Some(OPEN_AFTER)));
        assert_eq!(take(&mut seed, B, 0), Err(Violation::NotAnnounced(0)));
        seed.handle_timeout(OPEN_AFTER);
        assert_eq!((take(&mut seed, B, 0), seed.poll_timeout()), (Ok(()), None));
    }

    #[test]
    fn a_lost_downloaders_offer_goes_to_another() {
        let mut seed = seed(5);
        seed.handle_hashed(5);
        offers(&mut seed);
        seed.handle_closed(A);
        take(&mut seed, B, 1).unwrap();
        assert_eq!(offers(&mut seed), [(B, 0)]);
    }
}
