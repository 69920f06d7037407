//! What a host knows of one uploader: its pieces, its open requests and its pace.

use std::collections::VecDeque;
use std::time::Duration;

use covey_chunking::PieceIndex;

use super::UploaderKind;
use crate::service_time::ServiceTime;
use crate::{LinkId, MAX_WINDOW, PieceSet, Time};

/// What the two ends add to a round trip, in waking up and checking a piece.
const TURNAROUND: Duration = Duration::from_millis(1);
/// What the two ends add to a round trip where each thread must wait some time slices for a core.
const BUSY_TURNAROUND: Duration = Duration::from_millis(30);
/// What is in flight takes memory at every relay on the way.
const MAX_BUSY_WINDOW: usize = 8;
/// A few of a scheduler's time slices.
const LONE_PAUSE: Duration = Duration::from_millis(20);
const MIN_LONE_WINDOW: usize = 6;
const MAX_LONE_WINDOW: usize = 32;

/// A host is behind when an uploader has more than this many pieces that it wants.
const BEHIND: usize = 6;

pub(super) struct Uploader {
    pub(super) link: LinkId,
    pub(super) kind: UploaderKind,
    pub(super) has: PieceSet,
    pub(super) announced: u64,
    /// False once a pick has found nothing here, until that may have changed.
    pub(super) useful: bool,
    /// How many wanted pieces this uploader had at the last pick.
    pub(super) lead: usize,
    pub(super) offers: VecDeque<PieceIndex>,
    pub(super) requests: VecDeque<OpenRequest>,
    /// When this uploader began on the oldest open request, or finished the last.
    pub(super) served_at: Time,
    /// Until this time the uploader counts as slow, and is asked only when no other is at work.
    pub(super) rest_until: Time,
    pub(super) replaced: bool,
    /// Present for a bridge: what it adds to the round trip.
    pub(super) distance: Option<Duration>,
    round_trip: Duration,
    service: ServiceTime,
}

pub(super) struct OpenRequest {
    piece: PieceIndex,
    /// The request may still be answered, but the host no longer counts on that.
    given_up: bool,
}

impl Uploader {
    pub(super) fn new(
        link: LinkId,
        kind: UploaderKind,
        round_trip: Duration,
        has: PieceSet,
    ) -> Self {
        Self {
            link,
            kind,
            has,
            announced: 0,
            useful: false,
            lead: 0,
            offers: VecDeque::new(),
            requests: VecDeque::new(),
            served_at: Time::ZERO,
            rest_until: Time::ZERO,
            replaced: false,
            distance: None,
            round_trip,
            service: ServiceTime::default(),
        }
    }

    /// One request, plus as many as this link serves in two round trips. The second round trip lets
    /// a link that its window holds back grow; anything deeper would only delay fresh pieces.
    ///
    /// A host that has fallen behind asks for one more, which wins it a larger share of the uploader.
    pub(super) fn window(&self) -> usize {
        let horizon = (self.round_trip + self.distance.unwrap_or_default()) * 2 + TURNAROUND;
        let catching_up = usize::from(self.lead > BEHIND);
        (1 + catching_up + self.served_in(horizon)).min(MAX_WINDOW)
    }

    /// The least window while the host's cores are all taken.
    pub(super) fn busy_window(&self) -> usize {
        (1 + self.served_in(BUSY_TURNAROUND)).min(MAX_BUSY_WINDOW)
    }

    /// The window of a host's only uploader, which its links share. With no other to keep the host
    /// busy, it must outlast a thread's wait for a core at either end.
    pub(super) fn lone_window(&self) -> usize {
        self.served_in(LONE_PAUSE).clamp(MIN_LONE_WINDOW, MAX_LONE_WINDOW)
    }

    /// How many pieces this link serves in a span of time, up to a full window.
    fn served_in(&self, span: Duration) -> usize {
        let served = |service: Duration| span.as_nanos() / service.as_nanos().max(1);
        self.service.average().map_or(0, served).min(MAX_WINDOW as u128) as usize
    }

    pub(super) fn is_busy(&self) -> bool {
        self.waiting_since().is_some()
    }

    /// Since when a request that the host counts on has waited.
    pub(super) fn waiting_since(&self) -> Option<Time> {
        self.requests.back().filter(|request| !request.given_up).map(|_| self.served_at)
    }

    pub(super) fn owes(&self, piece: PieceIndex) -> bool {
        self.requests.iter().any(|request| request.piece == piece)
    }

    pub(super) fn start_request(&mut self, now: Time, piece: PieceIndex) {
        if self.requests.is_empty() {
            self.served_at = now;
        }
        self.requests.push_back(OpenRequest { piece, given_up: false });
    }

    /// Closes a request, and returns how long the link spent on it. The request is the oldest,
    /// unless that one has been sent again for what its recipe left missing.
    pub(super) fn finish_request(&mut self, now: Time, piece: PieceIndex) -> Option<Duration> {
        self.requests.remove(self.requests.iter().position(|request| request.piece == piece)?);
        let took = now.saturating_sub(std::mem::replace(&mut self.served_at, now));
        self.service.record(took);
        Some(took)
    }

    pub(super) fn give_up_requests(&mut self) -> impl Iterator<Item = PieceIndex> {
        self.requests.iter_mut().filter(|request| !request.given_up).map(|request| {
            request.given_up = true;
            request.piece
        })
    }
}
