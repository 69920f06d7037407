//! Each push's trackers, one for each zone, and the carrying of their introductions.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use covey_chunking::PayloadDescriptor;
use covey_report::plain_text;
use covey_swarm::{Introduction, Span, Tracker};
use covey_types::{HostId, JobId, Key, UnixMs};
use covey_wire::tree::MASTER;
use covey_wire::{Down, FromEndpoint, TICKET_PURPOSE, Ticket, ToEndpoint};

use crate::bridges::{Bridge, Uploader};
use crate::{LiveTree, TreeEvent};

#[derive(Default)]
pub(crate) struct Swarm {
    /// By zone, as are the bridges.
    pub(crate) areas: BTreeMap<usize, Area>,
    pub(crate) bridges: BTreeMap<usize, Bridge>,
    /// Relays whose bridges have failed, each with when it may be tried again.
    pub(crate) passed_over: BTreeMap<HostId, UnixMs>,
    /// The daemon at which the source's routes start.
    pub(crate) source_at: Option<HostId>,
    /// The source's key, and what it sends.
    pub(crate) payload: Option<(Key, Span)>,
    /// A lone target takes straight from the source, wherever it is.
    pub(crate) is_shared: bool,
    /// The online hosts that have joined.
    members: HashMap<HostId, Joined>,
    /// Those that were revoked as members, and so may have a ticket.
    shunned: Vec<HostId>,
}

pub(crate) struct Area {
    tracker: Tracker,
    /// Who has been told of its downloaders.
    pub(crate) uploader: Option<Uploader>,
}

struct Joined {
    zone: usize,
    is_complete: bool,
    /// The uploader's last failure to reach it.
    error: String,
}

impl LiveTree {
    pub fn open_swarm(&mut self, job: JobId, targets: u32) {
        self.swarms.insert(job, Swarm { is_shared: targets > 1, ..Swarm::default() });
    }

    /// Call it before any host joins.
    pub fn describe_swarm(&mut self, job: JobId, source: Key, shape: &PayloadDescriptor) {
        self.swarms.entry(job).and_modify(|swarm| swarm.payload = Some((source, shape.into())));
    }

    /// Tells the hosts that are still feeding, and the bridges, to stop.
    pub fn close_swarm(&mut self, job: JobId) {
        let Some(Swarm { members, bridges, .. }) = self.swarms.get(&job) else { return };
        let hosts = Vec::from_iter(members.keys().copied());
        for relay in Vec::from_iter(bridges.values().map(|bridge| bridge.relay)) {
            self.order(job, Uploader::Bridge(relay), ToEndpoint::Stop);
        }
        self.send_all(&hosts, &Down::Release { job });
        self.swarms.remove(&job);
    }

    /// Adds those of `hosts` that are online. Those that are complete only feed others.
    pub fn join_swarm(&mut self, job: JobId, hosts: &[HostId], is_complete: bool) {
        let Some(swarm) = self.swarms.get_mut(&job) else { return };
        let (mut by_zone, known) = (BTreeMap::<_, Vec<_>>::new(), swarm.areas.len());
        for (&host, member) in hosts.iter().filter_map(|it| self.members.get_key_value(it)) {
            let fresh = Joined { zone: member.zone, is_complete, error: String::new() };
            let joined = swarm.members.entry(host).or_insert(fresh);
            joined.is_complete |= is_complete;
            by_zone.entry(joined.zone).or_default().push((host.0, member.rack));
            let area = || Area { tracker: Tracker::new(job.0), uploader: None };
            swarm.areas.entry(joined.zone).or_insert_with(area);
        }
        let (has_grown, shunned) = (swarm.areas.len() > known, swarm.shunned.clone());
        if has_grown {
            self.tick_swarm(job);
        }
        shunned.into_iter().for_each(|host| self.send_all(hosts, &Down::BanPeer { job, host }));
        for (zone, hosts) in by_zone {
            self.track(job, zone, |tracker| {
                tracker.handle_join(&hosts);
                hosts.iter().filter(|_| is_complete).for_each(|it| tracker.handle_complete(it.0));
            });
        }
    }

    pub fn leave_swarm(&mut self, job: JobId, host: HostId) {
        if let Some(joined) = self.swarms.get_mut(&job).and_then(|it| it.members.remove(&host)) {
            self.track(job, joined.zone, |tracker| tracker.handle_leave(host.0));
        }
    }

    /// Has everyone who may feed a revoked host, or take from it, drop it.
    pub fn ban_peer(&mut self, host: HostId) {
        for job in Vec::from_iter(self.swarms.keys().copied()) {
            let swarm = self.swarms.get_mut(&job).expect("it was just listed");
            swarm.shunned.extend(swarm.members.contains_key(&host).then_some(host));
            let bridges = swarm.bridges.values().map(|bridge| Uploader::Bridge(bridge.relay));
            let (members, uploaders) = (
                Vec::from_iter(swarm.members.keys().copied()),
                Vec::from_iter(bridges.chain([Uploader::Source])),
            );
            self.send_all(&members, &Down::BanPeer { job, host });
            uploaders
                .into_iter()
                .for_each(|it| _ = self.order(job, it, ToEndpoint::Forget { host }));
        }
    }

    /// Word from the source or, with `bridge`, from that relay's. Only a downloader's uploader is believed.
    pub fn hear_uploader(
        &mut self,
        job: JobId,
        bridge: Option<HostId>,
        news: FromEndpoint,
    ) -> Option<()> {
        let (swarm, from) =
            (self.swarms.get_mut(&job)?, bridge.map_or(Uploader::Source, Uploader::Bridge));
        match news {
            FromEndpoint::DownloaderLost { host, error } => {
                let joined = swarm.members.get_mut(&host)?;
                let zone = Some(joined.zone).filter(|it| swarm.areas[it].uploader == Some(from))?;
                joined.error = plain_text(&error);
                self.track(job, zone, |tracker| tracker.handle_downloader_lost(host.0));
            }
            FromEndpoint::BridgeLost { host, error } => {
                let bridge = swarm.bridges.values_mut().find(|bridge| bridge.relay == host)?;
                tracing::debug!(%job, "lost a bridge's supply: {}", plain_text(&error));
                bridge.handle_lost(from);
            }
            FromEndpoint::Alive => {
                let own = swarm.bridges.values_mut().find(|it| Some(it.relay) == bridge)?;
                own.heard_at = covey_base::steady_ms();
            }
            _ => {}
        }
        Some(())
    }

    pub(crate) fn handle_replace(&mut self, job: JobId, host: HostId, uploader: HostId) {
        if let Some(zone) = self.zone_in_swarm(job, host) {
            self.track(job, zone, |tracker| tracker.handle_replace(host.0, uploader.0));
        }
    }

    pub(crate) fn handle_starved(&mut self, job: JobId, host: HostId, done_bytes: u64) {
        if let Some(zone) = self.zone_in_swarm(job, host) {
            self.track(job, zone, |tracker| tracker.handle_starved(host.0, done_bytes));
        }
    }

    /// After a change of the topology, which numbers the zones anew.
    pub(crate) fn regroup_swarm(&mut self, job: JobId) {
        let bridges = self.swarms.get(&job).into_iter().flat_map(|swarm| swarm.bridges.values());
        let mut taken = BTreeSet::new();
        let is_unfit = |&relay: &HostId| {
            !(relay == MASTER || self.is_relay(relay)) || !taken.insert(self.zone_of(relay))
        };
        for relay in Vec::from_iter(bridges.map(|bridge| bridge.relay).filter(is_unfit)) {
            self.stop_bridge(job, relay);
        }
        let Some(mut swarm) = self.swarms.remove(&job) else { return };
        let place = |bridge: Bridge| Some((self.zone_of(bridge.relay)?, bridge));
        swarm.bridges =
            std::mem::take(&mut swarm.bridges).into_values().filter_map(place).collect();
        let is_moved = swarm.members.iter().any(|(&it, at)| self.zone_of(it) != Some(at.zone));
        let moved = if is_moved { std::mem::take(&mut swarm.members) } else { HashMap::new() };
        swarm.areas.retain(|&zone, _| !is_moved && zone < self.regions.len());
        self.swarms.insert(job, swarm);
        for is_complete in [true, false] {
            let hosts = moved.iter().filter(|(_, joined)| joined.is_complete == is_complete);
            self.join_swarm(job, &Vec::from_iter(hosts.map(|(&host, _)| host)), is_complete);
        }
    }

    /// Tells a zone's tracker something, and passes on what it says.
    pub(crate) fn track(&mut self, job: JobId, zone: usize, tell: impl FnOnce(&mut Tracker)) {
        let area = self.swarms.get_mut(&job).and_then(|swarm| swarm.areas.get_mut(&zone));
        let Some(&mut Area { ref mut tracker, uploader }) = area else { return };
        tracker.set_remote(uploader != Some(Uploader::Source));
        tell(tracker);
        for introduction in Vec::from_iter(std::iter::from_fn(|| tracker.poll_introduction())) {
            self.introduce(job, uploader, introduction);
        }
    }

    fn zone_in_swarm(&self, job: JobId, host: HostId) -> Option<usize> {
        Some(self.swarms.get(&job)?.members.get(&host)?.zone)
    }

    /// `None` if someone that it needs has gone meanwhile.
    fn introduce(&mut self, job: JobId, seed: Option<Uploader>, what: Introduction) -> Option<()> {
        let swarm = self.swarms.get(&job)?;
        match what {
            Introduction::Uploaders { host, uploaders } => {
                let holder = self.members.get(&HostId(host))?.key;
                let ticket = Ticket::new(covey_base::wall_time(), job, holder);
                let ticket = self.identity.sign(TICKET_PURPOSE, &ticket).into();
                let peer = |uploader| self.peer(HostId(host), HostId(uploader));
                let uploaders = uploaders.into_iter().filter_map(peer).collect();
                self.send(HostId(host), Down::Uploaders { job, ticket, uploaders });
            }
            Introduction::Downloader { host } => {
                let peer = self.peer(seed?.at(swarm)?, HostId(host))?;
                self.order(job, seed?, ToEndpoint::UploadTo(peer));
            }
            Introduction::CutOff { host } => {
                let error = swarm.members.get(&HostId(host))?.error.clone();
                self.notices.push_back(TreeEvent::CutOff { host: HostId(host), job, error });
            }
        }
        Some(())
    }
}
