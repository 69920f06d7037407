//! The downloading half of a host: keeps every uploader busy, and leaves those that fall behind.

#[cfg(test)]
mod tests;
mod uploader;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use covey_chunking::PieceIndex;

use self::uploader::Uploader;
use crate::picker::{Pick, Picker};
use crate::service_time::{ServiceTime, rest_after};
use crate::{LinkId, MAX_WINDOW, PieceSet, Time, Violation};

/// Each uploader costs a piece of buffer: 12 × 4 MiB bounds a transfer's buffers at 48 MiB.
const MAX_UPLOADERS: usize = 12;
/// With few uploaders, their windows add up to this, so that none idles while a piece is checked.
const MIN_IN_FLIGHT: usize = 4;
/// How long nothing may arrive before the tracker is asked for help, and between such calls.
const STARVED_AFTER: Duration = Duration::from_secs(2);
/// A stream's producer may pause for hours, so there the calls for help grow this far apart.
const MAX_STARVED_GAP: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UploaderKind {
    Source,
    Peer,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DownloadAction {
    Request {
        link: LinkId,
        piece: PieceIndex,
        ahead: u8,
    },
    Decline {
        link: LinkId,
        piece: PieceIndex,
        /// How many of the pieces that follow have arrived too.
        more: u32,
    },
    /// Ask the tracker for an uploader to stand in for this slow one, which stays as a last resort.
    Replace {
        link: LinkId,
    },
    /// Close this link, which is already forgotten here.
    Close {
        link: LinkId,
    },
    /// Tell the tracker that nothing is arriving.
    Starved,
}

pub struct Download {
    picker: Picker,
    /// `None` until a stream's trailer has come.
    piece_count: Option<u32>,
    /// The pieces of which a verified copy has come, which may still be on its way to the store.
    arrived: PieceSet,
    /// The last run of arrived pieces that was counted, so that no decline counts it again.
    arrived_run: Range<PieceIndex>,
    stored: PieceSet,
    /// Every piece below this is stored.
    stored_prefix: PieceIndex,
    /// Pieces from here on are not asked for yet: the host may turn out to have them.
    gate: PieceIndex,
    has_trailer: bool,
    uploaders: Vec<Uploader>,
    /// The pace of all peers together, against which each is judged.
    peers: ServiceTime,
    are_cores_busy: bool,
    starved_at: Time,
    starved_gap: Duration,
    actions: VecDeque<DownloadAction>,
}

impl Download {
    /// `piece_count` is `None` for a stream.
    pub fn new(now: Time, piece_count: Option<u32>, seed: u64) -> Self {
        Self {
            picker: Picker::new(piece_count, seed),
            piece_count,
            arrived: PieceSet::new(piece_count),
            arrived_run: 0..0,
            stored: PieceSet::new(piece_count),
            stored_prefix: 0,
            gate: piece_count.unwrap_or(PieceIndex::MAX),
            has_trailer: false,
            uploaders: Vec::new(),
            peers: ServiceTime::default(),
            are_cores_busy: false,
            starved_at: now + STARVED_AFTER,
            starved_gap: STARVED_AFTER,
            actions: VecDeque::new(),
        }
    }

    /// Asks for no piece from `first` on, until [`Self::handle_scanned`] has passed it.
    pub fn gated_from(mut self, first: PieceIndex) -> Self {
        for piece in first..self.arrived.range().end {
            self.picker.set_wanted(piece, false);
        }
        Self { gate: first, ..self }
    }

    /// The host has stored a piece, at or past the gate, from bytes of its own.
    pub fn handle_reused(&mut self, piece: PieceIndex) {
        self.arrived.insert(piece);
        self.note_stored(piece);
    }

    /// The host has looked among its own bytes for every piece below `gate`.
    pub fn handle_scanned(&mut self, now: Time, gate: PieceIndex) {
        for piece in std::mem::replace(&mut self.gate, gate)..gate.min(self.arrived.range().end) {
            if !self.arrived.contains(piece) {
                self.picker.set_wanted(piece, true);
                for uploader in self.uploaders.iter_mut() {
                    uploader.useful = true;
                }
            }
        }
        self.starved_at = self.starved_at.max(now + STARVED_AFTER);
    }

    /// How many pieces are stored, from the first up to the first gap.
    pub fn stored_prefix(&self) -> u32 {
        self.stored_prefix
    }

    pub fn has_every_piece(&self) -> bool {
        self.piece_count == Some(self.stored_prefix)
    }

    /// Whether every piece is stored and the trailer has come.
    pub fn is_complete(&self) -> bool {
        self.has_every_piece() && self.has_trailer
    }

    pub fn handle_uploader(&mut self, link: LinkId, kind: UploaderKind, round_trip: Duration) {
        if self.uploaders.len() >= MAX_UPLOADERS {
            let peers =
                self.uploaders.iter().filter(|uploader| uploader.kind == UploaderKind::Peer);
            let worst =
                peers.max_by_key(|peer| (peer.rest_until, std::cmp::Reverse(peer.served_at)));
            let link = worst.unwrap_or(&self.uploaders[0]).link;
            self.handle_closed(link);
            self.actions.push_back(DownloadAction::Close { link });
        }
        self.uploaders.push(Uploader::new(link, kind, round_trip, self.arrived.emptied()));
    }

    pub fn handle_closed(&mut self, link: LinkId) {
        if let Some(at) = self.position(link) {
            self.release(at);
            self.picker.remove_holdings(&self.uploaders.remove(at).has);
        }
    }

    pub fn handle_distance(&mut self, link: LinkId, distance: Duration) {
        if let Some(at) = self.position(link) {
            self.uploaders[at].distance = Some(distance);
        }
    }

    pub fn handle_have(&mut self, link: LinkId, runs: &[(u32, u32)]) -> Result<(), Violation> {
        let Some(at) = self.position(link) else { return Ok(()) };
        let uploader = &mut self.uploaders[at];
        for &(start, length) in runs {
            // An honest uploader names each piece once, which bounds the work that one can cause. In a
            // stream, the tracked range bounds it.
            uploader.announced += if self.arrived.is_sliding() { 0 } else { u64::from(length) };
            let end = u64::from(start) + u64::from(length);
            if end.max(uploader.announced) > self.arrived.range().end.into() {
                return Err(Violation::OutOfRange);
            }
            uploader.useful |= self.picker.add_holdings(&mut uploader.has, start..end as u32);
        }
        Ok(())
    }

    pub fn handle_offer(&mut self, link: LinkId, piece: PieceIndex) -> Result<(), Violation> {
        let Some(at) = self.position(link) else { return Ok(()) };
        let uploader = &mut self.uploaders[at];
        if piece >= self.arrived.range().end {
            return Err(Violation::OutOfRange);
        }
        if uploader.offers.len() >= MAX_WINDOW {
            return Err(Violation::Flood);
        }
        uploader.offers.push_back(piece);
        Ok(())
    }

    /// A verified piece came over `link`. `stored` is false for a copy that lost a race.
    pub fn handle_piece(&mut self, now: Time, link: LinkId, piece: PieceIndex, stored: bool) {
        self.arrived.insert(piece);
        self.picker.set_wanted(piece, false);
        if stored {
            self.note_stored(piece);
        }

        let timeout = self.peers.timeout();
        let Some(at) = self.position(link) else { return };
        let uploader = &mut self.uploaders[at];
        let Some(took) = uploader.finish_request(now, piece) else { return };
        self.starved_at = now + STARVED_AFTER.max(took * 2);
        self.starved_gap = STARVED_AFTER;
        if uploader.kind == UploaderKind::Peer {
            uploader.rest_until = if took > timeout { now + rest_after(took) } else { Time::ZERO };
            // One straggler must not set the pace, but a slowing of every link soon does.
            self.peers.record(took.min(timeout));
        }
    }

    /// `piece_count` is news only in a stream.
    pub fn handle_trailer(&mut self, piece_count: u32) {
        self.piece_count = Some(piece_count);
        self.has_trailer = true;
    }

    /// Whether more threads want this machine's cores than it has. Deeper windows then let each wake-up
    /// handle several pieces. Where links are the limit, they would only delay fresh pieces.
    pub fn set_cores_busy(&mut self, are_busy: bool) {
        self.are_cores_busy = are_busy;
    }

    pub fn handle_timeout(&mut self, now: Time) {
        let timeout = self.peers.timeout();
        for at in 0..self.uploaders.len() {
            if self.uploaders[at].waiting_since().is_none_or(|since| now < since + timeout) {
                continue;
            }
            self.release(at);
            let uploader = &mut self.uploaders[at];
            // The source stays in use however slow it is: no one else has what it offers.
            if uploader.kind == UploaderKind::Peer {
                uploader.rest_until = Time::MAX;
                if !std::mem::replace(&mut uploader.replaced, true) {
                    self.actions.push_back(DownloadAction::Replace { link: uploader.link });
                }
            }
        }
        if now >= self.starved_at && !self.is_complete() {
            self.starved_at = now + self.starved_gap;
            if self.arrived.is_sliding() {
                self.starved_gap = (self.starved_gap * 2).min(MAX_STARVED_GAP);
            }
            self.actions.push_back(DownloadAction::Starved);
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let oldest = self.uploaders.iter().filter_map(Uploader::waiting_since).min();
        let overdue_at = oldest.map_or(Time::MAX, |since| since + self.peers.timeout());
        (!self.is_complete()).then_some(overdue_at.min(self.starved_at))
    }

    pub fn poll_action(&mut self, now: Time) -> Option<DownloadAction> {
        if let Some(action) = self.actions.pop_front() {
            return Some(action);
        }
        let prompt = |uploader: &Uploader| uploader.rest_until <= now;
        self.request_from(now, prompt).or_else(|| {
            let idle =
                !self.uploaders.iter().any(|uploader| prompt(uploader) && uploader.is_busy());
            if idle { self.request_from(now, |uploader| !prompt(uploader)) } else { None }
        })
    }

    fn request_from(
        &mut self,
        now: Time,
        eligible: impl Fn(&Uploader) -> bool,
    ) -> Option<DownloadAction> {
        let count = self.uploaders.len();
        let is_alone =
            count == 1 || self.uploaders.iter().all(|it| it.kind == UploaderKind::Source);
        for at in 0..self.uploaders.len() {
            let (before, rest) = self.uploaders.split_at_mut(at);
            let (uploader, after) = rest.split_first_mut().expect("it is within the list");
            let link = uploader.link;
            let in_flight = if is_alone { uploader.lone_window() } else { MIN_IN_FLIGHT };
            let while_busy = if self.are_cores_busy { uploader.busy_window() } else { 0 };
            let window = uploader.window().max(in_flight.div_ceil(count)).max(while_busy);
            if !eligible(uploader) || uploader.requests.len() >= window {
                continue;
            }
            let answerable = uploader.offers.iter().position(|&piece| piece < self.gate);
            let offer = answerable.and_then(|at| uploader.offers.remove(at));
            // Prefer a peer to the source, and to a bridge, which may have to fetch the piece again
            // across a border.
            let is_nearer = |piece: PieceIndex| {
                let mut peers =
                    before.iter().chain(&*after).filter(|it| it.kind == UploaderKind::Peer);
                uploader.kind == UploaderKind::Source
                    && peers.any(|it| it.rest_until <= now && it.has.contains(piece))
            };
            let piece = match offer {
                Some(piece) if self.picker.wants(piece) => piece,
                Some(piece) => {
                    let more = self.count_arrived_after(piece);
                    return Some(DownloadAction::Decline { link, piece, more });
                }
                None if !uploader.useful => continue,
                None => {
                    match self.picker.pick(&uploader.has, |it| uploader.owes(it) || is_nearer(it)) {
                        Some(Pick { piece, choices }) => {
                            uploader.lead = choices;
                            piece
                        }
                        None => {
                            uploader.lead = 0;
                            uploader.useful = false;
                            continue;
                        }
                    }
                }
            };
            self.picker.set_wanted(piece, false);
            uploader.start_request(now, piece);
            let ahead = if uploader.kind == UploaderKind::Source { window as u8 - 1 } else { 0 };
            return Some(DownloadAction::Request { link, piece, ahead });
        }
        None
    }

    fn note_stored(&mut self, piece: PieceIndex) {
        self.stored.insert(piece);
        while self.stored.contains(self.stored_prefix) {
            self.stored_prefix += 1;
        }
        let position = self.stored_prefix;
        if self.stored.slide_to(position) > 0 {
            self.arrived.slide_to(position);
            self.picker.slide_to(position);
            for uploader in &mut self.uploaders {
                uploader.has.slide_to(position);
            }
        }
    }

    /// How many pieces in a row have arrived after this one.
    fn count_arrived_after(&mut self, piece: PieceIndex) -> u32 {
        let next = piece + 1;
        if !self.arrived_run.contains(&next) {
            self.arrived_run = next..next.max(self.stored_prefix);
        }
        while self.arrived.contains(self.arrived_run.end) {
            self.arrived_run.end += 1;
        }
        self.arrived_run.end - next
    }

    /// Lets other uploaders be asked for what this one owes.
    fn release(&mut self, at: usize) {
        for piece in self.uploaders[at].give_up_requests() {
            self.picker.set_wanted(piece, !self.arrived.contains(piece));
        }
        for uploader in self.uploaders.iter_mut() {
            uploader.useful = true;
        }
    }

    fn position(&self, link: LinkId) -> Option<usize> {
        self.uploaders.iter().position(|uploader| uploader.link == link)
    }
}
