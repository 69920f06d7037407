//! The links of one push, and its source. Machines are numbered: the hosts, the source, and then each
//! zone's relay.

use std::time::Duration;

use covey_chunking::PieceIndex;
use covey_swarm::{Batch, DownloaderKind, LinkId, Member, Seed, Serve, Time, ToUploader, Tracker};

use super::Broken;
use super::bridges::Relay;
use super::hosts::{Content, Host, Verifier};
use super::network::{Flow, Network};
use super::{Fault, Outcome, Scenario};
use crate::queue::Queue;

/// What one core reads and hashes.
const HASH_BYTES_PER_SECOND: f64 = 1.5e9;
const HASH_AHEAD_BYTES: u32 = 16 << 20;
/// An introduction, then TCP's and TLS's handshakes and the hello.
const DIAL_DELAYS: u32 = 6;

pub(super) struct World<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) now: Time,
    pub(super) queue: Queue<Event>,
    pub(super) network: Network,
    /// By zone, as are the relays.
    pub(super) trackers: Vec<Tracker>,
    pub(super) relays: Vec<Relay>,
    pub(super) hosts: Vec<Host>,
    pub(super) links: Vec<Link>,
    pub(super) verifier: Verifier,
    pub(super) unfinished: usize,
    pub(super) outcome: Outcome,
    pub(super) broken: Option<Broken>,
    seed: Seed,
    pub(super) hashed: u32,
    is_hashing: bool,
    /// When each machine is next woken.
    timers: Vec<Time>,
}

pub(super) struct Link {
    pub(super) uploader: usize,
    pub(super) downloader: usize,
    pub(super) open: bool,
    pub(super) flow: Flow,
    /// The piece being written, and how much of it is left.
    writing: Option<(PieceIndex, usize)>,
}

pub(super) enum Event {
    Join(Vec<Member>),
    Stop(usize),
    /// A zone's relay goes, or comes.
    Outage(usize, bool),
    Hashed,
    Open(LinkId),
    Timer(usize),
    Replace(Member, Member),
    Starved(Member),
    ToUploader(LinkId, ToUploader),
    /// The flow may send its next segment.
    Writable(LinkId),
    /// A segment of this size has left the uploader.
    Sent(LinkId, usize),
    Announcements(LinkId, Batch),
    /// A bridge hears how many hashes its uploader has.
    Hashes(LinkId, u32),
    Piece(LinkId, PieceIndex, Content),
}

impl<'a> World<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        let (count, zones) = (scenario.hosts as usize, scenario.borders.len() + 1);
        let (mut rates, mut queue) = (vec![scenario.bytes_per_second; count], Queue::new());
        let (mut first, mut rng) = (Vec::new(), fastrand::Rng::with_seed(scenario.seed));
        for (host, rate) in rates.iter_mut().enumerate() {
            use Fault::*;
            match scenario.faults.get(host) {
                Some(Slow(share)) => *rate *= share,
                Some(Killed(at) | Stalled(at) | Restarted(at)) => {
                    queue.push(*at, Event::Stop(host))
                }
                Some(Late(at)) => {
                    queue.push(*at, Event::Join(vec![host as Member]));
                    continue;
                }
                None if !scenario.begin_within.is_zero() => {
                    queue.push(
                        scenario.begin_within.mul_f64(rng.f64()),
                        Event::Join(vec![host as Member]),
                    );
                    continue;
                }
                Some(Lying) | None => {}
            }
            first.push(host as Member);
        }
        // Each border is one more port, after those of the machines.
        rates.resize(count + 1 + zones, scenario.source_bytes_per_second);
        rates.extend(scenario.borders.iter().map(|border| border.bytes_per_second));
        (0..zones)
            .filter(|_| zones > 1)
            .for_each(|it| queue.push(Time::ZERO, Event::Outage(it, false)));
        for (zone, times) in &scenario.outages {
            queue.push(times.start, Event::Outage(*zone, true));
            queue.push(times.end, Event::Outage(*zone, false));
        }
        queue.push(Time::ZERO, Event::Join(first));
        Self {
            scenario,
            now: Time::ZERO,
            queue,
            network: Network::new(rates, scenario.layout.piece_bytes() as usize / 4),
            trackers: (0..zones as u64).map(|zone| Tracker::new(scenario.seed + zone)).collect(),
            relays: (0..zones).map(|_| Relay::new(scenario)).collect(),
            hosts: (0..count).map(|host| Host::new(scenario, host, Time::ZERO)).collect(),
            links: Vec::new(),
            verifier: Verifier::new(scenario.layout.piece_count()),
            unfinished: (0..count).filter(|&host| scenario.awaits(host)).count(),
            outcome: Outcome {
                finished: vec![None; count],
                source_sent_bytes: 0,
                received_bytes: 0,
                crossed_bytes: vec![0; zones - 1],
            },
            broken: None,
            seed: Seed::new(Some(scenario.layout.piece_count())),
            hashed: 0,
            is_hashing: false,
            timers: vec![Time::MAX; count + 1 + zones],
        }
    }

    pub(super) fn run(mut self, limit: Duration) -> Result<Outcome, Broken> {
        self.flush(self.source());
        while self.unfinished > 0
            && let Some((now, event)) = self.queue.pop_until(limit)
        {
            self.now = now;
            self.handle(event);
        }
        let is_left =
            |&host: &usize| self.scenario.awaits(host) && self.outcome.finished[host].is_none();
        let left = (0..self.hosts.len()).find(is_left).map(|host| Broken::Completion(host as u32));
        self.broken.or(left).map_or(Ok(self.outcome), Err)
    }

    pub(super) fn source(&self) -> usize {
        self.hosts.len()
    }

    /// The zone whose relay this machine is.
    pub(super) fn relay_zone(&self, machine: usize) -> Option<usize> {
        machine.checked_sub(self.source() + 1)
    }

    pub(super) fn dial(&mut self, uploader: usize, downloader: usize) -> LinkId {
        let border = self.relay_zone(downloader).and_then(|zone| zone.checked_sub(1));
        let flow = match border.map(|at| (self.timers.len() + at, self.scenario.borders[at].delay))
        {
            Some((port, delay)) => self.network.flow(uploader, port, delay),
            None => self.network.flow(uploader, downloader, self.scenario.delay),
        };
        let id = LinkId(self.links.len() as u32);
        self.queue.push(self.now + flow.delay * DIAL_DELAYS, Event::Open(id));
        self.links.push(Link { uploader, downloader, open: true, flow, writing: None });
        id
    }

    pub(super) fn tell_uploader(&mut self, id: LinkId, message: ToUploader) {
        let delay = self.links[id.0 as usize].flow.delay;
        self.queue.push(self.now + delay, Event::ToUploader(id, message));
    }

    fn handle(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Join(hosts) => self.join(&hosts),
            Event::Stop(host) => self.stop(host),
            Event::Outage(zone, is_down) => self.set_outage(zone, is_down),
            Event::Hashed => {
                (self.hashed, self.is_hashing) = (self.hashed + 1, false);
                self.send_hashes(0);
                self.seed.handle_hashed(self.hashed);
                self.flush(self.source());
            }
            Event::Open(id) => self.open(id),
            Event::Timer(machine) => self.wake(machine),
            Event::Replace(host, uploader) => {
                self.track(host, |it| it.handle_replace(host, uploader))
            }
            Event::Starved(host) => {
                let stored = self.hosts[host as usize].stored.iter().flatten().count();
                self.track(host, |it| it.handle_starved(host, stored as u64));
            }
            Event::ToUploader(id, message) => {
                if let Some((from, _)) = self.live(id) {
                    self.serve(from)
                        .handle_message(now, id, message)
                        .expect("downloaders are honest");
                    self.flush(from);
                }
            }
            Event::Writable(id) => self.write(id),
            Event::Sent(id, bytes) => self.sent(id, bytes),
            Event::Announcements(id, batch) => {
                self.arrive(id, |world, to| match world.relay_zone(to) {
                    Some(zone) => world.relays[zone].hear(batch),
                    None => world.hosts[to].hear(id, batch),
                })
            }
            Event::Hashes(id, hashed) => self.arrive(id, |world, to| {
                if let Some(zone) = world.relay_zone(to) {
                    world.relay_hears_hashes(zone, hashed);
                }
            }),
            Event::Piece(id, piece, content) => {
                self.arrive(id, |world, to| match world.relay_zone(to) {
                    Some(zone) => world.relay_receives(zone, piece),
                    None => world.host_receives(id, piece, content),
                })
            }
        }
    }

    fn arrive(&mut self, id: LinkId, deliver: impl FnOnce(&mut Self, usize)) {
        if let Some((_, to)) = self.live(id) {
            deliver(self, to);
            self.flush(to);
        }
    }

    fn open(&mut self, id: LinkId) {
        let Link { open, flow: Flow { delay, .. }, .. } = self.links[id.0 as usize];
        let Some((from, to)) = self.live(id) else {
            open.then(|| self.lose(id));
            return;
        };
        let (now, zone) = (self.now, self.relay_zone(to));
        match zone {
            Some(zone) => {
                self.relays[zone].bridge.handle_supply(delay * 2, zone > 0);
                self.send_hashes(zone);
            }
            None => self.add_uploader(id, delay * 2),
        }
        self.serve(from).handle_downloader(
            now,
            id,
            zone.map_or(DownloaderKind::Host, |_| DownloaderKind::Bridge),
        );
        self.flush(from);
        self.flush(to);
    }

    fn wake(&mut self, machine: usize) {
        let now = self.now;
        if self.timers[machine] == now {
            self.timers[machine] = Time::MAX;
            self.hosts.get_mut(machine).into_iter().for_each(|it| it.download.handle_timeout(now));
            self.serve(machine).handle_timeout(now);
            self.flush(machine);
        }
    }

    fn write(&mut self, id: LinkId) {
        let link = &mut self.links[id.0 as usize];
        let Some((_, left)) = link.writing else { return };
        match link.flow.blocked_until(self.now) {
            Some(until) => self.queue.push(until, Event::Writable(id)),
            None => {
                let bytes = left.min(self.network.segment_bytes);
                self.queue
                    .push(self.network.send(self.now, &link.flow, bytes), Event::Sent(id, bytes));
            }
        }
    }

    fn sent(&mut self, id: LinkId, bytes: usize) {
        let Some((from, _)) = self.live(id) else { return };
        let (now, link) = (self.now, &mut self.links[id.0 as usize]);
        let Some((piece, left)) = link.writing.take() else { return };
        let arrival = self.network.carry(now, &mut link.flow, bytes);
        self.outcome.source_sent_bytes += if from == self.hosts.len() { bytes as u64 } else { 0 };
        if left > bytes {
            link.writing = Some((piece, left - bytes));
            return self.write(id);
        }
        // Announcements that gathered meanwhile share the piece's last packet, and are read with it.
        self.serve(from).handle_sent(now, id);
        self.flush(from);
        self.queue.push(arrival, Event::Piece(id, piece, self.content_from(from, piece)));
    }

    /// Carries out all that a machine's state machines now want.
    pub(super) fn flush(&mut self, machine: usize) {
        if !self.is_up(machine) {
            return;
        }
        match machine.cmp(&self.source()) {
            std::cmp::Ordering::Less => self.flush_download(machine),
            std::cmp::Ordering::Equal => self.flush_source(),
            std::cmp::Ordering::Greater => {}
        }
        let now = self.now;
        while let Some((id, batch)) = self.serve(machine).poll_batch() {
            let link = &mut self.links[id.0 as usize];
            let (piece, announcements) =
                (batch.piece.as_ref().map(|it| it.piece), Batch { piece: None, ..batch });
            if announcements != Batch::default() {
                self.queue.push(link.flow.signal(now), Event::Announcements(id, announcements));
            }
            link.writing = piece.map(|piece| (piece, self.scenario.layout.length(piece)));
            match piece {
                Some(_) => self.write(id),
                None => self.serve(machine).handle_sent(now, id),
            }
        }
        self.relay_zone(machine).into_iter().for_each(|zone| self.flush_relay(zone));
        let taking = self.hosts.get(machine).and_then(|host| host.download.poll_timeout());
        let due = taking.into_iter().chain(self.serve(machine).poll_timeout()).min();
        if let Some(due) = due.map(|due| due.max(now)).filter(|&due| due < self.timers[machine]) {
            self.timers[machine] = due;
            self.queue.push(due, Event::Timer(machine));
        }
    }

    fn flush_source(&mut self) {
        let layout = self.scenario.layout;
        if self.seed.wants_trailer() {
            self.seed.handle_trailer(layout.piece_count());
        }
        if !self.is_hashing
            && self.hashed < self.seed.horizon(HASH_AHEAD_BYTES / layout.piece_bytes())
        {
            let seconds = layout.length(self.hashed) as f64 / HASH_BYTES_PER_SECOND;
            self.is_hashing = true;
            self.queue.push(self.now + Duration::from_secs_f64(seconds), Event::Hashed);
        }
    }

    /// Resets every link of a machine that has died.
    pub(super) fn reset_links(&mut self, machine: usize) {
        for id in (0..self.links.len() as u32).map(LinkId) {
            let Link { uploader, downloader, open, .. } = self.links[id.0 as usize];
            if open && [uploader, downloader].contains(&machine) {
                self.lose(id);
            }
        }
    }

    /// Ends a link that has failed, and has the end that is left tell the tracker.
    pub(super) fn lose(&mut self, id: LinkId) {
        let Link { uploader, downloader, .. } = self.links[id.0 as usize];
        self.close(id);
        let host = downloader as Member;
        if downloader < self.source() && uploader >= self.source() && self.is_up(uploader) {
            self.track(host, |tracker| tracker.handle_downloader_lost(host));
        } else if downloader < self.source() && self.is_up(downloader) {
            self.queue
                .push(self.now + self.scenario.delay, Event::Replace(host, uploader as Member));
        }
        self.flush(downloader);
    }

    pub(super) fn close(&mut self, id: LinkId) {
        let link = &mut self.links[id.0 as usize];
        let Link { uploader, downloader, .. } = *link;
        if std::mem::take(&mut link.open) {
            match self.relay_zone(downloader) {
                Some(zone) => self.relays[zone].bridge.handle_supply_lost(),
                None => self.hosts[downloader].download.handle_closed(id),
            }
            self.serve(uploader).handle_closed(id);
            self.flush(uploader);
        }
    }

    /// A link's uploader and downloader, if it is open and both are running.
    fn live(&self, id: LinkId) -> Option<(usize, usize)> {
        let Link { uploader, downloader, open, .. } = self.links[id.0 as usize];
        (open && self.is_up(uploader) && self.is_up(downloader)).then_some((uploader, downloader))
    }

    pub(super) fn is_up(&self, machine: usize) -> bool {
        match self.relay_zone(machine) {
            Some(zone) => self.relays[zone].up,
            None => self.hosts.get(machine).is_none_or(|host| host.up),
        }
    }

    fn serve(&mut self, machine: usize) -> &mut dyn Serve {
        match (self.relay_zone(machine), self.hosts.get_mut(machine)) {
            (Some(zone), _) => &mut self.relays[zone].bridge,
            (None, Some(host)) => &mut host.upload,
            (None, None) => &mut self.seed,
        }
    }
}
