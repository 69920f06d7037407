//! Gives a push one bridge in each zone on its way, each supplied by the one before it.

use std::collections::BTreeSet;

use covey_base::steady_ms;
use covey_swarm::{Span, Tracker};
use covey_tree::{RelayProbe, choose};
use covey_types::{HostId, JobId, Key, UnixMs};
use covey_wire::tree::MASTER;
use covey_wire::{BRIDGE_TICKET_PURPOSE, BridgeTicket, Down, Ticket, ToEndpoint};

use crate::swarms::Swarm;
use crate::{LiveTree, TreeEvent};

/// A relay is passed over once its bridge's supply has failed this often, with no such rest between.
const MAX_STRIKES: u32 = 4;
const STRIKES_LAPSE_MS: u64 = 20_000;
/// So is one whose bridge has missed three of its beats, if it has a sibling.
const SILENT_AFTER_MS: u64 = 3500;
const PASSED_OVER_MS: u64 = 60_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Uploader {
    Source,
    Bridge(HostId),
}

pub(crate) struct Bridge {
    pub(crate) relay: HostId,
    /// Who has been told to supply it, and by which hops.
    supply: Option<(Uploader, Vec<HostId>)>,
    strikes: u32,
    lost_at: UnixMs,
    pub(crate) heard_at: UnixMs,
}

impl Uploader {
    /// The daemon at which its routes start.
    pub(crate) fn at(self, swarm: &Swarm) -> Option<HostId> {
        if let Self::Bridge(relay) = self { Some(relay) } else { swarm.source_at }
    }
}

impl Bridge {
    pub(crate) fn handle_lost(&mut self, from: Uploader) {
        if self.supply.take_if(|(uploader, _)| *uploader == from).is_some() {
            self.strikes = self.recent_strikes() + 1;
            self.lost_at = steady_ms();
        }
    }

    fn recent_strikes(&self) -> u32 {
        if steady_ms() < self.lost_at + STRIKES_LAPSE_MS { self.strikes } else { 0 }
    }
}

impl Swarm {
    /// It has started anew, or may have, and must hear again whom to feed.
    fn forget_orders(&mut self, uploader: Uploader) {
        self.areas.values_mut().for_each(|area| _ = area.uploader.take_if(|it| *it == uploader));
        self.bridges.values_mut().for_each(|it| _ = it.supply.take_if(|it| it.0 == uploader));
    }

    fn may_use(&self, relay: HostId) -> bool {
        self.passed_over.get(&relay).is_none_or(|&until| until <= steady_ms())
    }

    /// The first bridge in these zones, or else the source.
    fn uploader_among(&self, zones: &[usize]) -> Uploader {
        let bridge = zones.iter().find_map(|zone| self.bridges.get(zone));
        bridge.map_or(Uploader::Source, |bridge| Uploader::Bridge(bridge.relay))
    }
}

impl LiveTree {
    /// The source has come, or come again. Its routes start `at` this daemon.
    pub fn attach_source(&mut self, job: JobId, at: HostId) {
        if let Some(swarm) = self.swarms.get_mut(&job) {
            swarm.source_at = Some(at);
            swarm.forget_orders(Uploader::Source);
            self.tick_swarm(job);
        }
    }

    /// Opens the bridges that are missing, and mends their supplies. Call it about twice a second.
    pub fn tick_swarm(&mut self, job: JobId) -> Option<()> {
        self.drop_failing_bridges(job);
        let swarm = self.swarms.get(&job)?;
        let (source, home) = swarm.source_at.and_then(|at| Some((at, self.zone_of(at)?)))?;
        let ways = Vec::from_iter(swarm.areas.keys().map(|&zone| self.zones_between(zone, home)));
        let tails = ways.iter().flat_map(|way| (0..way.len()).map(|at| &way[at..]));
        let nearest_first = BTreeSet::from_iter(tails.map(|way| (way.len(), way)));
        // The source can itself supply one neighbour.
        let forks = nearest_first.iter().filter(|(length, _)| *length == 2).count() > 1;
        let (is_shared, forks) = (swarm.is_shared, forks || swarm.bridges.contains_key(&home));
        for (_, way) in nearest_first.into_iter().filter(|it| is_shared && (it.0 > 1 || forks)) {
            self.tend_bridge(job, source, way);
        }
        for way in &ways {
            let swarm = self.swarms.get_mut(&job)?;
            let uploader = Some(swarm.uploader_among(if way.len() > 1 { way } else { &[] }));
            if std::mem::replace(&mut swarm.areas.get_mut(&way[0])?.uploader, uploader) != uploader
            {
                self.track(job, way[0], Tracker::handle_source_attached);
            }
        }
        Some(())
    }

    pub(crate) fn lose_bridge(&mut self, job: JobId, relay: HostId) {
        if let Some(swarm) = self.swarms.get_mut(&job)
            && swarm.bridges.extract_if(.., |_, bridge| bridge.relay == relay).count() > 0
        {
            swarm.forget_orders(Uploader::Bridge(relay));
        }
    }

    pub(crate) fn stop_bridge(&mut self, job: JobId, relay: HostId) {
        self.order(job, Uploader::Bridge(relay), ToEndpoint::Stop);
        self.lose_bridge(job, relay);
    }

    fn drop_failing_bridges(&mut self, job: JobId) -> Option<()> {
        let (swarm, now) = (self.swarms.get(&job)?, steady_ms());
        let is_failing = |&(&zone, bridge): &(_, &Bridge)| {
            let has_sibling = || {
                self.live_relays(zone).iter().any(|it| it.0 != bridge.relay && swarm.may_use(it.0))
            };
            bridge.recent_strikes() >= MAX_STRIKES
                || (now > bridge.heard_at + SILENT_AFTER_MS && has_sibling())
        };
        for relay in Vec::from_iter(swarm.bridges.iter().filter(is_failing).map(|it| it.1.relay)) {
            tracing::warn!(%job, "the bridge at {} has failed", self.name_of(relay));
            self.stop_bridge(job, relay);
            self.swarms.get_mut(&job)?.passed_over.insert(relay, now + PASSED_OVER_MS);
        }
        Some(())
    }

    pub(crate) fn order(
        &mut self,
        job: JobId,
        uploader: Uploader,
        order: ToEndpoint,
    ) -> Option<()> {
        let Uploader::Bridge(relay) = uploader else {
            self.notices.push_back(TreeEvent::ForSource { job, order });
            return Some(());
        };
        let (source, Span { piece_count, listing_pieces, piece_bytes }) =
            self.swarms.get(&job)?.payload?;
        let holder = match relay {
            MASTER => Key::new(self.identity.key().public().0),
            _ => self.members.get(&relay)?.key,
        };
        let ticket = Ticket::new(covey_base::wall_time(), job, holder);
        let pass = BridgeTicket { ticket, source, piece_count, listing_pieces, piece_bytes };
        let pass = self.identity.sign(BRIDGE_TICKET_PURPOSE, &pass);
        match relay {
            MASTER => self.notices.push_back(TreeEvent::ForBridge { job, pass, order }),
            _ => self.send(relay, Down::Bridge { job, ticket: pass.into(), message: order }),
        }
        Some(())
    }

    /// `way` is the bridge's zone, and those on to the source's. A zone with no usable relay has no
    /// bridge, and is fed from the one before.
    fn tend_bridge(&mut self, job: JobId, source: HostId, way: &[usize]) -> Option<()> {
        let (swarm, (&zone, before)) = (self.swarms.get(&job)?, way.split_first()?);
        let known = swarm.bridges.get(&zone).map(|bridge| bridge.relay);
        let relay = known.or_else(|| self.choose_bridge(job, source, zone))?;
        let uploader = swarm.uploader_among(before);
        let (from, supply) =
            uploader.at(swarm).and_then(|at| Some((at, (uploader, self.way(at, relay)?))))?;
        if known.is_none() {
            // One may be left from before a restart of the master, or a break in its link.
            let others = self.live_relays(zone).into_iter().filter(|it| it.0 != relay);
            others.for_each(|(other, _)| {
                _ = self.order(job, Uploader::Bridge(other), ToEndpoint::Stop)
            });
        }
        let swarm = self.swarms.get_mut(&job)?;
        let fresh = Bridge { relay, supply: None, strikes: 0, lost_at: 0, heard_at: steady_ms() };
        let bridge = swarm.bridges.entry(zone).or_insert(fresh);
        if bridge.supply.replace(supply.clone()) != Some(supply) {
            swarm.forget_orders(Uploader::Bridge(relay));
            self.order(
                job,
                Uploader::Bridge(relay),
                ToEndpoint::Open { crosses_border: !before.is_empty() },
            );
            self.order(
                job,
                uploader,
                ToEndpoint::UploadToBridge(self.peer_along_links(from, relay)?),
            );
        }
        Some(())
    }

    /// One that the payload must pass anyway, or else one drawn by weight. The master is the last resort.
    fn choose_bridge(&self, job: JobId, source: HostId, zone: usize) -> Option<HostId> {
        let swarm = self.swarms.get(&job)?;
        let relays =
            Vec::from_iter(self.live_relays(zone).into_iter().filter(|it| swarm.may_use(it.0)));
        let passed = self.payload_chain(source).find(|host| relays.iter().any(|it| it.0 == *host));
        let probe = |&(_, weight): &_| RelayProbe { weight, ..RelayProbe::default() };
        let draw = job.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) as f64 / u64::MAX as f64;
        let drawn =
            || choose(&Vec::from_iter(relays.iter().map(probe)), draw).map(|it| relays[it].0);
        let master = (zone == 0).then_some(MASTER);
        let usable = |relay: Option<HostId>| relay.filter(|&it| swarm.may_use(it));
        passed.or(usable(self.lead(zone))).or_else(drawn).or(usable(master))
    }
}
