//! Each zone's bridge, supplied by its parent's. The source supplies that of zone 0.

use covey_chunking::PieceIndex;
use covey_swarm::{Batch, Bridge, LinkId, Span, Tracker};

use super::world::{Event, World};
use super::{Defect, Scenario};

pub(super) struct Relay {
    pub(super) bridge: Bridge,
    pub(super) up: bool,
    supply: Option<LinkId>,
    hashed: u32,
    piece_count: u32,
}

impl Relay {
    pub(super) fn new(Scenario { layout, cache_slots, .. }: &Scenario) -> Self {
        let (piece_count, piece_bytes) = (layout.piece_count(), layout.piece_bytes());
        let bridge = Bridge::new(
            Span { piece_count: Some(piece_count), listing_pieces: 0, piece_bytes },
            *cache_slots,
        );
        Self { bridge, up: false, supply: None, hashed: 0, piece_count }
    }

    pub(super) fn hear(&mut self, batch: Batch) {
        batch.distance.into_iter().for_each(|it| self.bridge.handle_distance(it));
        batch.trailer.then(|| self.bridge.handle_trailer(self.piece_count));
    }
}

impl World<'_> {
    /// A bridge that comes back holds nothing, as one on a sibling relay would.
    pub(super) fn set_outage(&mut self, zone: usize, is_down: bool) {
        let (scenario, machine) = (self.scenario, self.source() + 1 + zone);
        if is_down {
            self.relays[zone].up = false;
            return self.reset_links(machine);
        }
        let is_abandoned =
            scenario.defect == Some(Defect::BridgesAreNotReplaced) && !self.now.is_zero();
        if self.relays[zone].up || is_abandoned {
            return;
        }
        self.relays[zone] = Relay { up: true, ..Relay::new(scenario) };
        self.children(zone).into_iter().chain([zone]).for_each(|zone| self.supply(zone));
        self.track_zone(zone, Tracker::handle_source_attached);
    }

    fn supply(&mut self, zone: usize) {
        let parent = zone.checked_sub(1).map(|at| 1 + self.scenario.borders[at].parent);
        let (uploader, downloader) =
            (self.source() + parent.unwrap_or(0), self.source() + 1 + zone);
        if self.is_up(uploader) && self.is_up(downloader) {
            self.relays[zone].supply = Some(self.dial(uploader, downloader));
        }
    }

    /// Tells a zone's bridge how many hashes its uploader has. Each hash is a page of its own.
    pub(super) fn send_hashes(&mut self, zone: usize) {
        let Some(id) = self.relays.get(zone).and_then(|relay| relay.supply) else { return };
        let hashed = match zone.checked_sub(1) {
            Some(border) => self.relays[self.scenario.borders[border].parent].hashed,
            None => self.hashed,
        };
        let delay = self.links[id.0 as usize].flow.delay;
        self.queue.push(self.now + delay, Event::Hashes(id, hashed));
    }

    pub(super) fn relay_hears_hashes(&mut self, zone: usize, hashed: u32) {
        let relay = &mut self.relays[zone];
        relay.hashed = relay.hashed.max(hashed);
        relay.bridge.handle_hashed(relay.hashed);
        self.children(zone).into_iter().for_each(|child| self.send_hashes(child));
    }

    fn children(&self, zone: usize) -> Vec<usize> {
        let borders = (1..).zip(&self.scenario.borders);
        borders.filter(|(_, border)| border.parent == zone).map(|(child, _)| child).collect()
    }

    pub(super) fn relay_receives(&mut self, zone: usize, piece: PieceIndex) {
        self.relays[zone]
            .bridge
            .handle_answer(Bridge::FIRST_SUPPLY, piece, false)
            .expect("uploaders answer in order");
        if let Some(border) = zone.checked_sub(1) {
            self.outcome.crossed_bytes[border] += self.scenario.layout.length(piece) as u64;
        }
    }

    pub(super) fn flush_relay(&mut self, zone: usize) {
        while let Some(id) = self.relays[zone].supply
            && let Some((_, message)) = self.relays[zone].bridge.poll_message(self.now)
        {
            self.tell_uploader(id, message);
        }
    }
}
