//! The downloading half of a host: keeps every uploader busy, and leaves those that fall behind.

#[cfg(test)]
mod tests;
mod uploader;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use covey_chunking::PieceIndex;
use fixedbitset::FixedBitSet;

use self::uploader::Uploader;
use crate::picker::{Pick, Picker};
use crate::service_time::{ServiceTime, rest_after};
use crate::{LinkId, MAX_WINDOW, Time, Violation};

/// Each uploader costs a piece of buffer: 12 × 4 MiB bounds a transfer's buffers at 48 MiB.
const MAX_UPLOADERS: usize = 12;
/// With few uploaders, their windows add up to this, so that none idles while a piece is checked.
const MIN_IN_FLIGHT: usize = 4;
/// How long nothing may arrive before the tracker is asked for help, and between such calls.
const STARVED_AFTER: Duration = Duration::from_secs(2);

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
    arrived: FixedBitSet,
    /// The last run of arrived pieces that was counted, so that no decline counts it again.
    arrived_run: Range<PieceIndex>,
    missing: u32,
    /// Pieces from here on are not asked for yet: the host may turn out to have them.
    gate: PieceIndex,
    has_trailer: bool,
    uploaders: Vec<Uploader>,
    /// The pace of all peers together, against which each is judged.
    peers: ServiceTime,
    are_cores_busy: bool,
    starved_at: Time,
    actions: VecDeque<DownloadAction>,
}

impl Download {
    pub fn new(now: Time, piece_count: u32, seed: u64) -> Self {
        Self {
            picker: Picker::new(piece_count, seed),
            arrived: FixedBitSet::with_capacity(piece_count as usize),
            arrived_run: 0..0,
            missing: piece_count,
            gate: piece_count,
            has_trailer: false,
            uploaders: Vec::new(),
            peers: ServiceTime::default(),
            are_cores_busy: false,
            starved_at: now + STARVED_AFTER,
            actions: VecDeque::new(),
        }
    }

    /// Asks for no piece from `first` on, until [`Self::handle_scanned`] has passed it.
    pub fn gated_from(mut self, first: PieceIndex) -> Self {
        for piece in first..self.gate {
            self.picker.set_wanted(piece, false);
        }
        Self { gate: first, ..self }
    }

    /// The host has stored a piece, at or past the gate, from bytes of its own.
    pub fn handle_reused(&mut self, piece: PieceIndex) {
        self.missing -= u32::from(!self.arrived.put(piece as usize));
    }

    /// The host has looked among its own bytes for every piece below `gate`.
    pub fn handle_scanned(&mut self, now: Time, gate: PieceIndex) {
        for piece in std::mem::replace(&mut self.gate, gate)..gate {
            if !self.arrived.contains(piece as usize) {
                self.picker.set_wanted(piece, true);
                for uploader in self.uploaders.iter_mut() {
                    uploader.useful = true;
                }
            }
        }
        self.starved_at = self.starved_at.max(now + STARVED_AFTER);
    }

    pub fn has_every_piece(&self) -> bool {
        self.missing == 0
    }

    /// Whether every piece is stored and the trailer has come.
    pub fn is_complete(&self) -> bool {
        self.missing == 0 && self.has_trailer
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
        self.uploaders.push(Uploader::new(link, kind, round_trip, self.arrived.len()));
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
            // An honest uploader names each piece once, which bounds the work that one can cause.
            uploader.announced += u64::from(length);
            let end = u64::from(start) + u64::from(length);
            if end.max(uploader.announced) > self.arrived.len() as u64 {
                return Err(Violation::OutOfRange);
            }
            uploader.useful |=
                self.picker.add_holdings(&mut uploader.has, start as usize..end as usize);
        }
        Ok(())
    }

    pub fn handle_offer(&mut self, link: LinkId, piece: PieceIndex) -> Result<(), Violation> {
        let Some(at) = self.position(link) else { return Ok(()) };
        let uploader = &mut self.uploaders[at];
        if piece as usize >= self.arrived.len() {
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
        self.arrived.insert(piece as usize);
        self.picker.set_wanted(piece, false);
        self.missing -= u32::from(stored);

        let timeout = self.peers.timeout();
        let Some(at) = self.position(link) else { return };
        let uploader = &mut self.uploaders[at];
        let Some(took) = uploader.finish_request(now, piece) else { return };
        self.starved_at = now + STARVED_AFTER.max(took * 2);
        if uploader.kind == UploaderKind::Peer {
            uploader.rest_until = if took > timeout { now + rest_after(took) } else { Time::ZERO };
            // One straggler must not set the pace, but a slowing of every link soon does.
            self.peers.record(took.min(timeout));
        }
    }

    pub fn handle_trailer(&mut self) {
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
            self.starved_at = now + STARVED_AFTER;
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
                    && peers.any(|it| it.rest_until <= now && it.has.contains(piece as usize))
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

    /// How many pieces in a row have arrived after this one.
    fn count_arrived_after(&mut self, piece: PieceIndex) -> u32 {
        let next = piece + 1;
        if !self.arrived_run.contains(&next) {
            self.arrived_run = next..next;
        }
        while self.arrived.contains(self.arrived_run.end as usize) {
            self.arrived_run.end += 1;
        }
        self.arrived_run.end - next
    }

    /// Lets other uploaders be asked for what this one owes.
    fn release(&mut self, at: usize) {
        for piece in self.uploaders[at].give_up_requests() {
            self.picker.set_wanted(piece, !self.arrived.contains(piece as usize));
        }
        for uploader in self.uploaders.iter_mut() {
            uploader.useful = true;
        }
    }

    fn position(&self, link: LinkId) -> Option<usize> {
        self.uploaders.iter().position(|uploader| uploader.link == link)
    }
}
