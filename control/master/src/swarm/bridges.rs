//! Gives a push one bridge in each zone on its way, each supplied by the one before it.

use std::collections::{BTreeMap, BTreeSet};

use covey_spec::Capability;
use covey_tree::{RelayProbe, choose};
use covey_types::{HostId, JobId, MonoTime};
use covey_wire::ToEndpoint;
use covey_wire::tree::MASTER;

use super::uploaders::{Uploader, Uploaders};
use crate::context::Context;
use crate::hosts::Routes;

/// A relay is passed over once its bridge's supply has failed this often, with less than
/// [`FAILURES_LAPSE_MS`] between any two failures.
const MAX_FAILURES: u32 = 4;
const FAILURES_LAPSE_MS: u64 = 20_000;
/// A relay that has a sibling is also passed over once its bridge has missed three heartbeats.
const SILENT_AFTER_MS: u64 = 3500;
const PASSED_OVER_MS: u64 = 60_000;

pub(super) struct Bridges {
    job: JobId,
    /// What a relay needs to bridge this payload.
    needs: Vec<Capability>,
    by_zone: BTreeMap<usize, Bridge>,
    /// The relays whose bridges have failed, each with when it may be tried again.
    passed_over: BTreeMap<HostId, MonoTime>,
    /// The uploaders that have forgotten whom to upload to since [`Self::take_restarted`] was last called.
    restarted: Vec<Uploader>,
}

struct Bridge {
    relay: HostId,
    /// `None` while no one has been told to supply the bridge.
    supply: Option<Supply>,
    failures: u32,
    last_failure: MonoTime,
    last_heard: MonoTime,
}

#[derive(PartialEq)]
struct Supply {
    from: Uploader,
    hops: Vec<HostId>,
}

impl Bridge {
    fn recent_failures(&self, now: MonoTime) -> u32 {
        if now.ms_since(self.last_failure) < FAILURES_LAPSE_MS { self.failures } else { 0 }
    }
}

impl Bridges {
    pub(super) fn new(job: JobId, needs: Vec<Capability>) -> Self {
        Self {
            job,
            needs,
            by_zone: BTreeMap::new(),
            passed_over: BTreeMap::new(),
            restarted: Vec::new(),
        }
    }

    pub(super) fn uploaders(&self) -> impl Iterator<Item = Uploader> {
        self.by_zone.values().map(|bridge| Uploader::Bridge(bridge.relay))
    }

    /// Returns the first bridge in these zones, or else the source.
    pub(super) fn first_on(&self, zones: &[usize]) -> Uploader {
        let bridge = zones.iter().find_map(|zone| self.by_zone.get(zone));
        bridge.map_or(Uploader::Source, |bridge| Uploader::Bridge(bridge.relay))
    }

    /// An uploader has started anew, or may have.
    pub(super) fn forget_orders_of(&mut self, uploader: Uploader) {
        self.restarted.push(uploader);
        for bridge in self.by_zone.values_mut() {
            bridge.supply.take_if(|supply| supply.from == uploader);
        }
    }

    pub(super) fn take_restarted(&mut self) -> Vec<Uploader> {
        std::mem::take(&mut self.restarted)
    }

    /// `from` has failed to supply the bridge on `relay`.
    pub(super) fn handle_supply_lost(&mut self, now: MonoTime, relay: HostId, from: Uploader) {
        if let Some(bridge) = self.by_zone.values_mut().find(|bridge| bridge.relay == relay)
            && bridge.supply.take_if(|supply| supply.from == from).is_some()
        {
            bridge.failures = bridge.recent_failures(now) + 1;
            bridge.last_failure = now;
        }
    }

    pub(super) fn handle_alive(&mut self, now: MonoTime, from: Uploader) {
        if let Some(bridge) =
            self.by_zone.values_mut().find(|bridge| Uploader::Bridge(bridge.relay) == from)
        {
            bridge.last_heard = now;
        }
    }

    /// Forgets the bridge on a relay, if it has one.
    pub(super) fn remove(&mut self, relay: HostId) {
        if self.by_zone.extract_if(.., |_, bridge| bridge.relay == relay).count() > 0 {
            self.forget_orders_of(Uploader::Bridge(relay));
        }
    }

    pub(super) fn drop_failing(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        uploaders: &mut Uploaders,
    ) {
        let now = cx.now.steady;
        let is_failing = |&(&zone, bridge): &(&usize, &Bridge)| {
            let has_sibling = || {
                self.candidates(now, routes, zone).iter().any(|&(relay, _)| relay != bridge.relay)
            };
            bridge.recent_failures(now) >= MAX_FAILURES
                || (now.ms_since(bridge.last_heard) > SILENT_AFTER_MS && has_sibling())
        };
        for relay in
            Vec::from_iter(self.by_zone.iter().filter(is_failing).map(|(_, bridge)| bridge.relay))
        {
            tracing::warn!(job = %self.job, "the bridge at {} has failed", routes.name(relay));
            self.stop(cx, routes, uploaders, relay);
            self.passed_over.insert(relay, now.plus_ms(PASSED_OVER_MS));
        }
    }

    /// Opens or mends a bridge in each zone of these paths, which lead from zones with targets to `home`, the source's.
    pub(super) fn build(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        uploaders: &mut Uploaders,
        home: usize,
        paths: &[Vec<usize>],
    ) {
        let from_each_zone =
            paths.iter().flat_map(|path| (0..path.len()).map(|start| &path[start..]));
        let nearest_first = BTreeSet::from_iter(from_each_zone.map(|path| (path.len(), path)));
        // The source can supply one neighbouring zone itself. For more, its own zone gets a bridge too.
        let neighbours = nearest_first.iter().filter(|&&(length, _)| length == 2).count();
        let bridges_home = neighbours > 1 || self.by_zone.contains_key(&home);
        for (length, path) in nearest_first {
            if length > 1 || bridges_home {
                self.open_or_mend(cx, routes, uploaders, path[0], &path[1..]);
            }
        }
    }

    /// Files each bridge under its zone in a new topology. A zone keeps one, and a host that is no relay any more none.
    pub(super) fn regroup(&mut self, cx: &mut Context, routes: Routes, uploaders: &mut Uploaders) {
        let mut taken_zones = BTreeSet::new();
        for relay in Vec::from_iter(self.by_zone.values().map(|bridge| bridge.relay)) {
            let may_bridge = relay == MASTER || routes.is_relay(relay);
            if !may_bridge || !taken_zones.insert(routes.zone_of(relay)) {
                self.stop(cx, routes, uploaders, relay);
            }
        }
        let bridges = std::mem::take(&mut self.by_zone).into_values();
        self.by_zone =
            bridges.filter_map(|bridge| Some((routes.zone_of(bridge.relay)?, bridge))).collect();
    }

    /// `upstream` are the zones from `zone` on to the source's. A zone with no usable relay gets no bridge,
    /// and is supplied from the zone before it.
    fn open_or_mend(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        uploaders: &mut Uploaders,
        zone: usize,
        upstream: &[usize],
    ) -> Option<()> {
        let now = cx.now.steady;
        let known = self.by_zone.get(&zone).map(|bridge| bridge.relay);
        let relay = known.or_else(|| {
            self.choose_relay(now, routes, uploaders.first_hop(Uploader::Source)?, zone)
        })?;
        let supplier = self.first_on(upstream);
        let first_hop = uploaders.first_hop(supplier)?;
        let supply = Some(Supply { from: supplier, hops: routes.hops(first_hop, relay)? });
        if known.is_none() {
            // A sibling may have a bridge left from before a change of leader, or a break in its link.
            for (sibling, _) in
                routes.usable_relays(zone).into_iter().filter(|&(other, _)| other != relay)
            {
                uploaders.order(cx, routes, Uploader::Bridge(sibling), ToEndpoint::Stop);
            }
        }
        let new = Bridge {
            relay,
            supply: None,
            failures: 0,
            last_failure: MonoTime::ZERO,
            last_heard: now,
        };
        let bridge = self.by_zone.entry(zone).or_insert(new);
        if bridge.supply != supply {
            bridge.supply = supply;
            self.forget_orders_of(Uploader::Bridge(relay));
            let open = ToEndpoint::Open { crosses_border: !upstream.is_empty() };
            uploaders.order(cx, routes, Uploader::Bridge(relay), open);
            let peer = routes.peer_along_links(cx, first_hop, relay)?;
            uploaders.order(cx, routes, supplier, ToEndpoint::UploadToBridge(peer));
        }
        Some(())
    }

    /// Prefers a relay that the payload must pass anyway, then the one that keeps a border's rate limit, then one drawn by weight.
    /// In the root zone the master is the last resort.
    fn choose_relay(
        &self,
        now: MonoTime,
        routes: Routes,
        source_hop: HostId,
        zone: usize,
    ) -> Option<HostId> {
        let candidates = self.candidates(now, routes, zone);
        let on_the_way = routes
            .hops_to_master(source_hop)
            .find(|hop| candidates.iter().any(|(relay, _)| relay == hop));
        let gateway = routes.gateway(zone).filter(|&relay| self.may_use(now, routes, relay));
        let drawn = || {
            let probes = Vec::from_iter(
                candidates
                    .iter()
                    .map(|&(_, weight)| RelayProbe { weight, ..RelayProbe::default() }),
            );
            // Fibonacci hashing spreads the job's id over the range, and every leader draws the same.
            let draw = self.job.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) as f64 / u64::MAX as f64;
            choose(&probes, draw).map(|index| candidates[index].0)
        };
        let master = (zone == 0 && self.may_use(now, routes, MASTER)).then_some(MASTER);
        on_the_way.or(gateway).or_else(drawn).or(master)
    }

    /// Returns the relays of a zone that could have a bridge now, with their weights.
    fn candidates(&self, now: MonoTime, routes: Routes, zone: usize) -> Vec<(HostId, u32)> {
        routes
            .usable_relays(zone)
            .into_iter()
            .filter(|&(relay, _)| self.may_use(now, routes, relay))
            .collect()
    }

    fn may_use(&self, now: MonoTime, routes: Routes, relay: HostId) -> bool {
        let is_too_old = self.needs.iter().any(|&needed| routes.0.lacks(relay, needed));
        !is_too_old && self.passed_over.get(&relay).is_none_or(|&until| until <= now)
    }

    fn stop(&mut self, cx: &mut Context, routes: Routes, uploaders: &mut Uploaders, relay: HostId) {
        uploaders.order(cx, routes, Uploader::Bridge(relay), ToEndpoint::Stop);
        self.remove(relay);
    }
}
