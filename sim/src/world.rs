//! The hosts, source and tracker of one push, wired together as `covey-transfer` wires them.

use std::time::Duration;

use covey_chunking::PieceIndex;
use covey_swarm::{
    Batch, Download, DownloadAction, FeederKind, Introduction, LinkId, Member, Request, Seed,
    Serve, TakerKind, Time, ToFeeder, Tracker, Upload,
};

use crate::network::{Flow, Network};
use crate::queue::Queue;
use crate::{Fault, Outcome, Scenario};

/// What one core reads and hashes.
const HASH_BYTES_PER_SECOND: f64 = 1.5e9;
/// An introduction, then TCP's and TLS's handshakes and the hello.
const DIAL_DELAYS: u32 = 6;

pub(crate) struct World<'a> {
    scenario: &'a Scenario,
    now: Time,
    queue: Queue<Event>,
    network: Network,
    tracker: Tracker,
    /// The machine after the last host.
    seed: Seed,
    /// When each machine is next woken.
    timers: Vec<Time>,
    hosts: Vec<Host>,
    links: Vec<Link>,
    unfinished: usize,
    outcome: Outcome,
}

struct Host {
    download: Download,
    upload: Upload,
    stored: Vec<bool>,
    up: bool,
    /// Links that it takes over, closed ones included.
    feeders: Vec<LinkId>,
    liars: Vec<usize>,
}

struct Link {
    flow: Flow,
    open: bool,
    /// The piece being written, and how much of it is left.
    writing: Option<(PieceIndex, usize)>,
}

enum Event {
    Join(Vec<Member>),
    Stop(usize),
    Hashed(u32),
    Open(LinkId),
    Timer(usize),
    Replace(Member, Member),
    Starved(Member),
    ToFeeder(LinkId, ToFeeder),
    /// The flow may send its next segment.
    Writable(LinkId),
    /// A segment of this size has left the feeder.
    Sent(LinkId, usize),
    News(LinkId, Batch),
    Piece(LinkId, PieceIndex),
}

impl<'a> World<'a> {
    pub(crate) fn new(scenario: &'a Scenario) -> Self {
        let (count, pieces) = (scenario.hosts as usize, scenario.layout.piece_count());
        let mut rates = vec![scenario.bytes_per_second; count + 1];
        let (mut queue, mut first) = (Queue::new(), Vec::new());
        for (host, rate) in rates.iter_mut().enumerate().take(count) {
            match scenario.faults.get(host) {
                Some(Fault::Slow(share)) => *rate *= share,
                Some(Fault::Killed(at) | Fault::Stalled(at)) => queue.push(*at, Event::Stop(host)),
                Some(Fault::Late(at)) => {
                    queue.push(*at, Event::Join(vec![host as Member]));
                    continue;
                }
                Some(Fault::Lying) | None => {}
            }
            first.push(host as Member);
        }
        queue.push(Time::ZERO, Event::Join(first));
        queue.push(Time::ZERO, Event::Hashed(0));
        let host = |number| Host {
            download: Download::new(Time::ZERO, pieces, scenario.seed ^ (number << 32)),
            upload: Upload::new(pieces),
            stored: vec![false; pieces as usize],
            up: false,
            feeders: Vec::new(),
            liars: Vec::new(),
        };
        Self {
            scenario,
            now: Time::ZERO,
            queue,
            network: Network::new(
                rates,
                scenario.delay,
                scenario.layout.piece_bytes() as usize / 4,
            ),
            tracker: Tracker::new(scenario.seed),
            seed: Seed::new(pieces),
            timers: vec![Time::MAX; count + 1],
            hosts: (0..count as u64).map(host).collect(),
            links: Vec::new(),
            unfinished: (0..count).filter(|&host| is_awaited(scenario, host)).count(),
            outcome: Outcome {
                finished: vec![None; count],
                source_sent_bytes: 0,
                received_bytes: 0,
            },
        }
    }

    pub(crate) fn run(mut self, limit: Duration) -> Outcome {
        while self.unfinished > 0
            && let Some((now, event)) = self.queue.pop().filter(|(now, _)| *now <= limit)
        {
            self.now = now;
            self.handle(event);
            while let Some(introduction) = self.tracker.poll_introduction() {
                self.introduce(introduction);
            }
        }
        self.outcome
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Join(hosts) => self.join(&hosts),
            Event::Stop(host) => self.stop(host),
            Event::Hashed(count) => self.hash(count),
            Event::Open(id) => self.open(id),
            Event::Timer(machine) => self.wake(machine),
            Event::Replace(host, feeder) => self.tracker.handle_replace(host, feeder),
            Event::Starved(host) => {
                let stored = self.hosts[host as usize].stored.iter().filter(|&&stored| stored);
                self.tracker.handle_starved(host, stored.count() as u64);
            }
            Event::ToFeeder(id, message) => {
                if let Some((now, (from, _))) = self.live(id).map(|ends| (self.now, ends)) {
                    self.serve(from).handle_message(now, id, message).expect("takers are honest");
                    self.flush(from);
                }
            }
            Event::Writable(id) => self.write(id),
            Event::Sent(id, bytes) => self.sent(id, bytes),
            Event::News(id, batch) => self.hear(id, batch),
            Event::Piece(id, piece) => self.receive(id, piece),
        }
    }

    fn join(&mut self, hosts: &[Member]) {
        let rack = |host: Member| self.scenario.rack_size.map(|size| (host / size).into());
        self.tracker.handle_join(&hosts.iter().map(|&host| (host, rack(host))).collect::<Vec<_>>());
        for &host in hosts {
            self.hosts[host as usize].up = true;
            self.flush(host as usize);
        }
    }

    fn stop(&mut self, host: usize) {
        self.hosts[host].up = false;
        if let Fault::Killed(_) = self.scenario.faults[host] {
            self.tracker.handle_leave(host as Member);
            for id in (0..self.links.len() as u32).map(LinkId) {
                let Link { flow, open, .. } = &self.links[id.0 as usize];
                if *open && [flow.from, flow.to].contains(&host) {
                    self.lose(id);
                }
            }
        }
    }

    fn hash(&mut self, count: u32) {
        self.seed.handle_hashed(count);
        self.flush(self.hosts.len());
        if count < self.scenario.layout.piece_count() {
            let seconds = self.scenario.layout.length(count) as f64 / HASH_BYTES_PER_SECOND;
            self.queue.push(self.now + Duration::from_secs_f64(seconds), Event::Hashed(count + 1));
        }
    }

    fn introduce(&mut self, introduction: Introduction) {
        let (host, feeders) = match introduction {
            Introduction::Feeders { host, feeders } => (host as usize, feeders),
            Introduction::Taker { host } => (host as usize, vec![self.hosts.len() as Member]),
            Introduction::CutOff { host } => return self.hosts[host as usize].up = false,
        };
        for from in feeders.into_iter().map(|feeder| feeder as usize) {
            let taker = &mut self.hosts[host];
            let mut links = taker.feeders.iter().map(|id| &self.links[id.0 as usize]);
            if !taker.liars.contains(&from)
                && !links.any(|link| link.open && link.flow.from == from)
            {
                let id = LinkId(self.links.len() as u32);
                self.links.push(Link { flow: Flow::new(from, host), open: true, writing: None });
                taker.feeders.push(id);
                self.queue.push(self.now + self.network.delay * DIAL_DELAYS, Event::Open(id));
            }
        }
    }

    fn open(&mut self, id: LinkId) {
        let Some((from, to)) = self.live(id) else { return self.lose(id) };
        let kind = if from < self.hosts.len() { FeederKind::Peer } else { FeederKind::Source };
        self.hosts[to].download.handle_feeder(id, kind, self.network.delay * 2);
        let now = self.now;
        self.serve(from).handle_taker(now, id, TakerKind::Host);
        self.flush(from);
    }

    fn wake(&mut self, machine: usize) {
        let now = self.now;
        if self.timers[machine] == now {
            self.timers[machine] = Time::MAX;
            self.hosts
                .get_mut(machine)
                .into_iter()
                .for_each(|host| host.download.handle_timeout(now));
            self.serve(machine).handle_timeout(now);
            self.flush(machine);
        }
    }

    fn write(&mut self, id: LinkId) {
        let link = &mut self.links[id.0 as usize];
        let Some((_, left)) = link.writing else { return };
        match self.network.blocked_until(self.now, &mut link.flow) {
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
        let link = &mut self.links[id.0 as usize];
        let Some((piece, left)) = link.writing.take() else { return };
        let arrival = self.network.carry(self.now, &mut link.flow, bytes);
        self.outcome.source_sent_bytes += if from == self.hosts.len() { bytes as u64 } else { 0 };
        if left > bytes {
            link.writing = Some((piece, left - bytes));
            return self.write(id);
        }
        // News that gathered meanwhile shares the piece's last packet, and is read with it.
        let now = self.now;
        self.serve(from).handle_sent(now, id);
        self.flush(from);
        self.queue.push(arrival, Event::Piece(id, piece));
    }

    fn hear(&mut self, id: LinkId, batch: Batch) {
        let Some((_, to)) = self.live(id) else { return };
        let host = &mut self.hosts[to];
        host.download.handle_have(id, &batch.have).expect("feeders announce honestly");
        for piece in batch.offers {
            host.download.handle_offer(id, piece).expect("the source is honest");
        }
        if batch.seal {
            host.download.handle_seal();
            host.upload.handle_seal();
        }
        self.flush(to);
    }

    fn receive(&mut self, id: LinkId, piece: PieceIndex) {
        let Some((from, to)) = self.live(id) else { return };
        self.outcome.received_bytes += self.scenario.layout.length(piece) as u64;
        let host = &mut self.hosts[to];
        if self.scenario.faults.get(from) == Some(&Fault::Lying) {
            host.liars.push(from);
            return self.lose(id);
        }
        let stored = !std::mem::replace(&mut host.stored[piece as usize], true);
        host.download.handle_piece(self.now, id, piece, stored);
        host.upload.handle_stored(self.now, piece);
        self.flush(to);
    }

    /// Carries out all that a machine's state machines now want.
    fn flush(&mut self, machine: usize) {
        if !self.is_up(machine) {
            return;
        }
        if machine < self.hosts.len() {
            self.flush_download(machine);
        } else if self.seed.wants_seal() {
            self.seed.handle_seal();
        }
        let taking = self.hosts.get(machine).and_then(|host| host.download.poll_timeout());
        let due = taking.into_iter().chain(self.serve(machine).poll_timeout()).min();
        if let Some(due) =
            due.map(|due| due.max(self.now)).filter(|&due| due < self.timers[machine])
        {
            self.timers[machine] = due;
            self.queue.push(due, Event::Timer(machine));
        }
        while let Some((id, batch)) = self.serve(machine).poll_batch() {
            let (link, piece) =
                (&mut self.links[id.0 as usize], batch.piece.as_ref().map(|request| request.piece));
            if !batch.have.is_empty() || !batch.offers.is_empty() || batch.seal {
                self.queue.push(self.network.signal(self.now, &link.flow), Event::News(id, batch));
            }
            link.writing = piece.map(|piece| (piece, self.scenario.layout.length(piece)));
            match piece {
                Some(_) => self.write(id),
                None => {
                    let now = self.now;
                    self.serve(machine).handle_sent(now, id)
                }
            }
        }
    }

    fn flush_download(&mut self, host: usize) {
        if self.outcome.finished[host].is_some() {
            return;
        }
        if self.hosts[host].download.is_complete() {
            return self.finish(host);
        }
        while let Some(action) = self.hosts[host].download.poll_action(self.now) {
            let event = match action {
                DownloadAction::Request { link, piece, ahead } => Event::ToFeeder(
                    link,
                    ToFeeder::Request(Request { piece, ahead, ..Request::default() }),
                ),
                DownloadAction::Decline { link, piece } => {
                    Event::ToFeeder(link, ToFeeder::Decline { piece })
                }
                DownloadAction::Replace { link } => {
                    Event::Replace(host as Member, self.links[link.0 as usize].flow.from as Member)
                }
                DownloadAction::Starved => Event::Starved(host as Member),
                DownloadAction::Close { link } => {
                    self.close(link);
                    continue;
                }
            };
            self.queue.push(self.now + self.network.delay, event);
        }
    }

    fn finish(&mut self, host: usize) {
        assert!(self.hosts[host].stored.iter().all(|&stored| stored), "host {host} lacks a piece");
        self.outcome.finished[host] = Some(self.now);
        self.unfinished -= usize::from(is_awaited(self.scenario, host));
        self.tracker.handle_complete(host as Member);
        std::mem::take(&mut self.hosts[host].feeders).into_iter().for_each(|id| self.close(id));
    }

    /// Ends a link that has failed, and has the end that is left tell the tracker.
    fn lose(&mut self, id: LinkId) {
        let Flow { from, to, .. } = self.links[id.0 as usize].flow;
        self.close(id);
        if from == self.hosts.len() {
            self.tracker.handle_taker_lost(to as Member);
        } else if self.is_up(to) {
            self.queue
                .push(self.now + self.network.delay, Event::Replace(to as Member, from as Member));
        }
        self.flush(to);
    }

    fn close(&mut self, id: LinkId) {
        let link = &mut self.links[id.0 as usize];
        let Flow { from, to, .. } = link.flow;
        link.open = false;
        self.hosts[to].download.handle_closed(id);
        self.serve(from).handle_closed(id);
        self.flush(from);
    }

    /// A link's feeder and taker, if it is open and both are running.
    fn live(&self, id: LinkId) -> Option<(usize, usize)> {
        let Link { flow: Flow { from, to, .. }, open, .. } = self.links[id.0 as usize];
        (open && self.is_up(from) && self.is_up(to)).then_some((from, to))
    }

    fn is_up(&self, machine: usize) -> bool {
        self.hosts.get(machine).is_none_or(|host| host.up)
    }

    fn serve(&mut self, machine: usize) -> &mut dyn Serve {
        match self.hosts.get_mut(machine) {
            Some(host) => &mut host.upload,
            None => &mut self.seed,
        }
    }
}

/// Whether the run goes on until this host has finished.
fn is_awaited(scenario: &Scenario, host: usize) -> bool {
    matches!(scenario.faults.get(host), None | Some(Fault::Lying | Fault::Late(_)))
}
