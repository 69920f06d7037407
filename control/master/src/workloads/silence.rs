//! When a silent host counts as lost. It may only be cut off, and still be running its tasks.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::{HostId, MonoTime, RateLimiter};

use super::instances::Instances;
use crate::context::Context;
use crate::hosts::Hosts;

/// Hosts that fall silent within this time of each other have probably done so for one cause.
const TOGETHER_MS: u64 = 300_000;
/// Once this many hosts, and half of a zone's, have fallen silent together, none of them is given up.
const MIN_MASS_SILENCE: usize = 3;
/// Of every this many hosts, one a second may be given up.
const HOSTS_PER_LOSS_A_SECOND: usize = 1000;
const BURST_SECONDS: u32 = 3;
/// A census visits every host.
const CENSUS_EVERY_MS: u64 = 2000;
pub(super) const LOOK_AGAIN_MS: u64 = 500;
/// A lease is over this long before the next instance may start, besides what its host takes off for drift.
pub(super) const LEASE_MARGIN_MS: u64 = 250;

#[derive(Default)]
pub(super) struct Silence {
    lost: BTreeSet<HostId>,
    /// The network forgets a revoked host.
    revoked_at: BTreeMap<HostId, MonoTime>,
    limiter: RateLimiter,
    census: Option<Census>,
}

struct Census {
    taken_at: MonoTime,
    zones: BTreeMap<usize, ZoneCensus>,
}

#[derive(Default)]
struct ZoneCensus {
    online: usize,
    /// When each of the others fell silent, in order.
    silent_since: Vec<MonoTime>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Judgement {
    Lost,
    /// Other hosts have just been given up.
    Later,
    MassSilence,
}

impl Silence {
    /// `None` if the host is online.
    pub(super) fn since(&self, cx: &Context, hosts: &Hosts, host: HostId) -> Option<MonoTime> {
        self.revoked_at.get(&host).copied().or_else(|| hosts.network.offline_since(cx, host))
    }

    pub(super) fn is_lost(&self, host: HostId) -> bool {
        self.lost.contains(&host)
    }

    pub(super) fn handle_online(&mut self, host: HostId) {
        self.lost.remove(&host);
    }

    pub(super) fn handle_revoked(&mut self, cx: &Context, host: HostId) {
        self.revoked_at.entry(host).or_insert(cx.now.steady);
    }

    /// Call it for a host that has been silent for some workload's `lost_after`.
    pub(super) fn judge(
        &mut self,
        cx: &Context,
        hosts: &Hosts,
        instances: &Instances,
        host: HostId,
        since: MonoTime,
    ) -> Judgement {
        if self.is_lost(host) {
            return Judgement::Lost;
        }
        let now = cx.now.steady;
        let fresh = self
            .census
            .take()
            .filter(|it| it.taken_at > since && now.ms_since(it.taken_at) < CENSUS_EVERY_MS);
        let census =
            self.census.insert(fresh.unwrap_or_else(|| Census::take(cx, hosts, instances)));
        if census
            .zones
            .get(&hosts.position(host).zone)
            .is_some_and(|zone| zone.is_mass_silence(since))
        {
            return Judgement::MassSilence;
        }
        let a_second = (hosts.registry.len() / HOSTS_PER_LOSS_A_SECOND).max(1) as u32;
        if !self.limiter.take(now, a_second, a_second * BURST_SECONDS) {
            return Judgement::Later;
        }
        self.lost.insert(host);
        Judgement::Lost
    }
}

/// What users are told while a host is not given up for [`Judgement::MassSilence`].
pub(super) fn describe_mass_silence(host: &str) -> String {
    format!(
        "{host} has fallen silent with much of its zone, so its instances are not replaced unless it is drained"
    )
}

impl Census {
    fn take(cx: &Context, hosts: &Hosts, instances: &Instances) -> Self {
        let mut zones = BTreeMap::<_, ZoneCensus>::new();
        for (host, position) in hosts.registry.positions() {
            let zone = zones.entry(position.zone).or_default();
            match hosts.network.offline_since(cx, host) {
                None => zone.online += 1,
                // A host that this leader has never seen, and that runs nothing, may have been dead for long.
                Some(since)
                    if since == cx.lead_began && !instances.on(host).any(|it| it.is_active()) => {}
                Some(_) if hosts.registry.drain_of(host, cx.now.wall).is_some() => {}
                Some(since) => zone.silent_since.push(since),
            }
        }
        zones.values_mut().for_each(|zone| zone.silent_since.sort_unstable());
        Self { taken_at: cx.now.steady, zones }
    }
}

impl ZoneCensus {
    fn is_mass_silence(&self, since: MonoTime) -> bool {
        let before = |time: MonoTime| self.silent_since.partition_point(|&it| it < time);
        let together = before(since.plus_ms(TOGETHER_MS)) - before(since.minus_ms(TOGETHER_MS));
        together >= MIN_MASS_SILENCE.max(self.online)
    }
}
