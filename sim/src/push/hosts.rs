//! The hosts and trackers of one push, wired together as `covey-transfer` wires them.

use std::time::Duration;

use covey_chunking::{Builder, Item, Meta, Payload, PieceHash, PieceIndex};
use covey_swarm::{
    Batch, Download, DownloadAction, Introduction, LinkId, Member, Request, Time, ToUploader,
    Tracker, Upload, UploaderKind,
};

use super::Broken;
use super::world::{Event, World};
use super::{Defect, Fault, Scenario};

const RESTART_TAKES: Duration = Duration::from_secs(1);

/// Stands for a piece's bytes. The true ones are its number.
pub(super) type Content = [u8; 4];

/// Checks contents as real pieces are checked.
pub(super) struct Verifier {
    payload: Payload,
    hashes: Vec<PieceHash>,
}

pub(super) struct Host {
    pub(super) download: Download,
    pub(super) upload: Upload,
    pub(super) stored: Vec<Option<Content>>,
    pub(super) up: bool,
    /// Links that it takes over, closed ones included.
    uploaders: Vec<LinkId>,
    liars: Vec<usize>,
}

impl Verifier {
    pub(super) fn new(pieces: u32) -> Self {
        let (mut builder, size_bytes) = (Builder::default(), size_of::<Content>() as u64);
        builder
            .push(0, b"piece", Meta::default(), Item::File { size_bytes, extents: None })
            .expect("it is a plain file");
        let (payload, _) =
            Payload::of(builder.finish().expect("it has an entry")).expect("it is small");
        let hashes = (0..pieces).map(|piece| payload.hash(0, &piece.to_le_bytes())).collect();
        Self { payload, hashes }
    }

    fn accepts(&self, piece: PieceIndex, content: Content) -> bool {
        self.payload.verify(0, &content, &self.hashes[piece as usize]).is_ok()
    }
}

impl Host {
    pub(super) fn new(scenario: &Scenario, number: usize, now: Time) -> Self {
        let pieces = scenario.layout.piece_count();
        Self {
            download: Download::new(now, Some(pieces), scenario.seed ^ ((number as u64) << 32)),
            upload: Upload::new(Some(pieces)),
            stored: vec![None; pieces as usize],
            up: false,
            uploaders: Vec::new(),
            liars: Vec::new(),
        }
    }

    pub(super) fn hear(&mut self, id: LinkId, batch: Batch) {
        batch.distance.into_iter().for_each(|it| self.download.handle_distance(id, it));
        self.download.handle_have(id, &batch.have).expect("uploaders announce honestly");
        for piece in batch.offers {
            self.download.handle_offer(id, piece).expect("the source is honest");
        }
        if batch.trailer {
            self.download.handle_trailer(self.stored.len() as u32);
            self.upload.handle_trailer();
        }
    }
}

impl World<'_> {
    pub(super) fn join(&mut self, hosts: &[Member]) {
        let scenario = self.scenario;
        for &host in hosts {
            self.hosts[host as usize] =
                Host { up: true, ..Host::new(scenario, host as usize, self.now) };
        }
        for zone in 0..self.trackers.len() {
            let own = hosts.iter().filter(|&&host| scenario.zone_of(host as usize) == zone);
            let racked =
                own.map(|&host| (host, scenario.rack_size.map(|size| (host / size).into())));
            self.track_zone(zone, |tracker| tracker.handle_join(&Vec::from_iter(racked)));
        }
        hosts.iter().for_each(|&host| self.flush(host as usize));
    }

    pub(super) fn stop(&mut self, host: usize) {
        let (fault, member) = (self.scenario.faults[host], host as Member);
        self.hosts[host].up = false;
        if let Fault::Killed(_) | Fault::Restarted(_) = fault {
            self.track(member, |tracker| tracker.handle_leave(member));
            self.reset_links(host);
        }
        if matches!(fault, Fault::Restarted(_)) && self.outcome.finished[host].is_none() {
            self.queue.push(self.now + RESTART_TAKES, Event::Join(vec![member]));
        }
    }

    /// Tells the tracker of this host's zone something.
    pub(super) fn track(&mut self, host: Member, tell: impl FnOnce(&mut Tracker)) {
        self.track_zone(self.scenario.zone_of(host as usize), tell);
    }

    pub(super) fn track_zone(&mut self, zone: usize, tell: impl FnOnce(&mut Tracker)) {
        self.trackers[zone].set_remote(zone > 0);
        tell(&mut self.trackers[zone]);
        let seed = if zone == 0 { self.source() } else { self.source() + 1 + zone };
        while let Some(introduction) = self.trackers[zone].poll_introduction() {
            match introduction {
                Introduction::Uploaders { host, uploaders } => uploaders
                    .into_iter()
                    .for_each(|uploader| self.introduce(uploader as usize, host as usize)),
                Introduction::Downloader { host } if self.is_up(seed) => {
                    self.introduce(seed, host as usize)
                }
                Introduction::Downloader { .. } => {}
                Introduction::CutOff { host } => self.hosts[host as usize].up = false,
            }
        }
    }

    fn introduce(&mut self, uploader: usize, host: usize) {
        let Host { uploaders, liars, .. } = &self.hosts[host];
        let mut links = uploaders.iter().map(|id| &self.links[id.0 as usize]);
        if !liars.contains(&uploader) && !links.any(|link| link.open && link.uploader == uploader) {
            let id = self.dial(uploader, host);
            self.hosts[host].uploaders.push(id);
        }
    }

    pub(super) fn add_uploader(&mut self, id: LinkId, round_trip: Duration) {
        let link = &self.links[id.0 as usize];
        let kind = if link.uploader < self.hosts.len() {
            UploaderKind::Peer
        } else {
            UploaderKind::Source
        };
        self.hosts[link.downloader].download.handle_uploader(id, kind, round_trip);
    }

    pub(super) fn content_from(&self, machine: usize, piece: PieceIndex) -> Content {
        match self.hosts.get(machine) {
            Some(_) if self.scenario.faults.get(machine) == Some(&Fault::Lying) => {
                (!piece).to_le_bytes()
            }
            Some(host) => host.stored[piece as usize].expect("a host serves only what it holds"),
            None => piece.to_le_bytes(),
        }
    }

    pub(super) fn host_receives(&mut self, id: LinkId, piece: PieceIndex, content: Content) {
        let link = &self.links[id.0 as usize];
        let host = &mut self.hosts[link.downloader];
        self.outcome.received_bytes += self.scenario.layout.length(piece) as u64;
        if !self.verifier.accepts(piece, content)
            && self.scenario.defect != Some(Defect::HostsDoNotVerify)
        {
            host.liars.push(link.uploader);
            return self.lose(id);
        }
        let is_new = host.stored[piece as usize].is_none();
        host.stored[piece as usize].get_or_insert(content);
        host.download.handle_piece(self.now, id, piece, is_new);
        host.upload.handle_stored(self.now, piece);
    }

    pub(super) fn flush_download(&mut self, host: usize) {
        if self.outcome.finished[host].is_some() {
            return;
        }
        if self.hosts[host].download.is_complete() {
            return self.commit(host);
        }
        let (member, soon) = (host as Member, self.now + self.scenario.delay);
        while let Some(action) = self.hosts[host].download.poll_action(self.now) {
            match action {
                DownloadAction::Request { link, piece, ahead } => self.tell_uploader(
                    link,
                    ToUploader::Request(Request { piece, ahead, ..Request::default() }),
                ),
                DownloadAction::Decline { link, piece, more } => {
                    self.tell_uploader(link, ToUploader::Decline { piece, more })
                }
                DownloadAction::Replace { link } => self.queue.push(
                    soon,
                    Event::Replace(member, self.links[link.0 as usize].uploader as Member),
                ),
                DownloadAction::Starved => self.queue.push(soon, Event::Starved(member)),
                DownloadAction::Close { link } => self.close(link),
            }
        }
    }

    fn commit(&mut self, host: usize) {
        let mut pieces = self.hosts[host].stored.iter().zip(0u32..);
        if pieces.any(|(&content, piece)| content != Some(piece.to_le_bytes())) {
            self.broken.get_or_insert(Broken::NoUnverifiedByte(host as u32));
        }
        self.outcome.finished[host] = Some(self.now);
        self.unfinished -= usize::from(self.scenario.awaits(host));
        self.track(host as Member, |tracker| tracker.handle_complete(host as Member));
        std::mem::take(&mut self.hosts[host].uploaders).into_iter().for_each(|id| self.close(id));
    }
}
