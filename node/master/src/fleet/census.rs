//! The whole fleet in a few figures, for `covey status` and the metrics.

use std::collections::{BTreeMap, HashMap};

use covey_access::Ability;
use covey_api::FleetStatus;
use covey_spec::JobKind;
use covey_stats::Tally;
use covey_tree::topology::Zone;

use super::alerts::Trouble;
use super::{Caller, Failure, Fleet};

/// All that the leader's metrics show.
pub(crate) struct Census {
    /// For each zone: its name, and how many hosts, and how many relays, are online and offline.
    pub(crate) zones: Vec<(String, [[usize; 2]; 2])>,
    pub(crate) running_jobs: usize,
    pub(crate) totals: BTreeMap<JobKind, Tally>,
    pub(crate) refusals: u64,
    pub(crate) security_events: u64,
    pub(crate) alerts: Vec<(String, usize)>,
}

impl Fleet {
    pub(crate) fn census(&self) -> Census {
        let (zones, mut enrolled) = (self.zones.topology.zones(), HashMap::<&str, usize>::new());
        for host in self.hosts.keys().filter_map(|&host| self.inventory.get(host)) {
            *enrolled.entry(&host.zone).or_default() += 1;
        }
        let mut online = vec![0; zones.len()];
        self.tree.members().for_each(|(_, member)| online[member.zone] += 1);
        let count = |(at, zone): (usize, &Zone)| {
            let (hosts, relays) =
                (enrolled.get(&*zone.name).copied().unwrap_or(0), self.live_relays(at).count());
            (
                zone.name.clone(),
                [
                    [online[at], hosts.saturating_sub(online[at])],
                    [relays, zone.relays.len() - relays],
                ],
            )
        };
        Census {
            zones: zones.iter().enumerate().map(count).collect(),
            running_jobs: self.jobs.len() + self.flows.len(),
            totals: self.vigil.totals.clone(),
            refusals: self.vigil.refusals,
            security_events: self.vigil.security_events,
            alerts: Trouble::ALL
                .map(|kind| (kind.to_string(), self.alerts.firing(kind).count()))
                .into(),
        }
    }

    pub(crate) fn status(&mut self, caller: &Caller) -> Result<FleetStatus, Failure> {
        let ((hosts, online, running_jobs), masters) =
            (self.counts(caller), self.master.describe_masters()?);
        let zones = self
            .zones
            .topology
            .zones()
            .iter()
            .enumerate()
            .filter(|_| caller.user.can(Ability::Admin));
        let relays = zones.map(|(at, zone)| (zone.relays.len(), self.live_relays(at).count()));
        let (relays, relays_online) = relays.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        Ok(FleetStatus {
            leader: self.master.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            join: self.master.contact.join.clone(),
            hosts,
            online,
            running_jobs,
            masters: masters.len(),
            masters_online: masters.iter().filter(|it| it.online).count(),
            alerts: self.alerts(caller).filter(|it| it.resolved.is_none()).count(),
            pending: self.pending(caller)?.len(),
            relays,
            relays_online,
            user: caller.name().into(),
            can: caller.user.rights.iter().flat_map(|it| &it.can).copied().collect(),
        })
    }

    /// How many hosts there are, how many are online, and how many jobs are running.
    fn counts(&self, caller: &Caller) -> (usize, usize, usize) {
        let records =
            self.jobs.values().map(|it| &it.record).chain(self.flows.values().map(|it| &it.record));
        let jobs = records.filter(|it| it.step_of.is_none() && caller.owns(&it.user)).count();
        match self.scope(caller).visible() {
            Some(seen) => {
                (seen.len(), seen.iter().filter(|&&it| self.tree.is_online(it)).count(), jobs)
            }
            None => (self.hosts.len(), self.tree.online_count(), jobs),
        }
    }
}
