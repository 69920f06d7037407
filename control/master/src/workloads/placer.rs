//! Shows the scheduler the hosts on which one version's instances may go, and says why the others may not.

use std::collections::{BTreeMap, BTreeSet};

use covey_access::{Ability, Scope};
use covey_api_types::{RuledOut, Why};
use covey_hosts::{Selection, passes_filter};
use covey_scheduler::{
    Candidate, Claim, Demand, Ledger, Machine, Rejection, Rejections, Request, Stacking,
};
use covey_spec::{Capability, shorten};
use covey_types::{HostId, Now};
use covey_workload::{Constraints, Kind};

use super::WorkloadView;
use super::instances::Instances;
use super::workload::{Version, Workload};

pub(super) struct Placer<'a> {
    view: WorkloadView<'a>,
    now: Now,
    version: &'a Version,
    /// Each has been through [`Instances::consider`].
    pool: &'a [HostId],
    /// The hosts whose policies have refused this version's instances.
    refusing: BTreeSet<HostId>,
    scope: Scope<'a>,
}

impl<'a> Placer<'a> {
    pub(super) fn new(
        view: WorkloadView<'a>,
        now: Now,
        version: &'a Version,
        pool: &'a [HostId],
        workload: &Workload,
    ) -> Self {
        let user =
            view.access.users.named(&version.record.deployer).ok().filter(|user| !user.revoked);
        let scope =
            Scope::new(user.map_or(&[], |user| &user.rights), view.hosts.registry.inventory());
        let refusing = workload.refusing(version.record.revision);
        Self { view, now, version, pool, refusing, scope }
    }

    /// Returns hosts for as many of `count` new instances as fit. `siblings` has the host of each instance that will stay.
    pub(super) fn choose(
        &self,
        instances: &Instances,
        count: usize,
        siblings: &[HostId],
        avoid: &BTreeSet<HostId>,
        seed: u64,
    ) -> Vec<HostId> {
        let Constraints { prefer, spread, .. } = &self.version.record.spec.constraints;
        let inventory = self.view.hosts.registry.inventory();
        let domain = |host: HostId, key: &str| {
            inventory.get(host).and_then(|it| it.value(key)).map_or("", String::as_str)
        };
        let mut on_host = BTreeMap::<HostId, u32>::new();
        siblings.iter().for_each(|&host| *on_host.entry(host).or_default() += 1);
        let mut instances_by_domain = vec![BTreeMap::new(); spread.len()];
        for (counts, key) in instances_by_domain.iter_mut().zip(spread) {
            on_host
                .iter()
                .for_each(|(&host, count)| *counts.entry(domain(host, key)).or_default() += count);
        }
        let artifacts = self.view.artifacts;
        let needed = Vec::from_iter(
            self.version
                .shape
                .spec
                .artifacts()
                .filter_map(|it| artifacts.catalog.by_reference(it))
                .map(|it| it.id()),
        );
        let (before, after) = self.pool.split_at(seed as usize % self.pool.len().max(1));
        let candidates =
            after.iter().chain(before).filter(|host| !avoid.contains(host)).filter_map(|&host| {
                let (ledger, machine) = self.screen(instances, host).ok()?;
                machine.room_for(&self.claim().demand).ok()?;
                let is_missed = |filter: &&String| {
                    !inventory.get(host).is_some_and(|it| passes_filter(filter, it))
                };
                Some(Candidate {
                    host,
                    machine,
                    free_room: ledger.free_room(self.claim()),
                    domains: spread.iter().map(|key| domain(host, key)).collect(),
                    missed_preferences: prefer.iter().filter(is_missed).count() as u32,
                    siblings: on_host.get(&host).copied().unwrap_or(0),
                    has_artifacts: needed.iter().all(|&id| artifacts.is_held_by(id, host)),
                })
            });
        // A sample might hold only hosts that have siblings.
        let may_sample = prefer.is_empty() && spread.is_empty() && siblings.is_empty();
        let stacking = match self.version.record.spec.kind {
            Kind::Reservation => Stacking::Never,
            kind if kind == Kind::Batch || self.claim().priority.is_preemptible() => {
                Stacking::BeforePreempting
            }
            _ => Stacking::Last,
        };
        covey_scheduler::place(
            Request {
                demand: &self.claim().demand,
                count,
                instances_by_domain,
                may_sample,
                stacking,
            },
            candidates,
        )
    }

    /// Whether an instance fits this host, once one that takes `old` has stopped there.
    pub(super) fn fits(&self, instances: &Instances, host: HostId, old: &Demand) -> bool {
        self.pool.binary_search(&host).is_ok()
            && self.screen(instances, host).is_ok_and(|(_, machine)| {
                machine.room_for(&self.claim().demand.beyond(old)).is_ok()
            })
    }

    /// The hosts that an instance will fit once the batches there have ended, each with the largest share of it that does not fit now.
    pub(super) fn future_hosts<'s>(
        &'s self,
        instances: &'s Instances,
    ) -> impl Iterator<Item = (HostId, f64)> + 's {
        let wanted = &self.claim().demand.resources;
        self.pool.iter().filter_map(move |&host| {
            let (ledger, machine) = self.screen(instances, host).ok()?;
            ledger
                .will_fit(self.claim())
                .then(|| (host, wanted.beyond(&machine.free()).dominant_share(wanted)))
        })
    }

    /// Counts only the hosts that `is_shown`. `barred` has those that are ruled out whatever their room.
    pub(super) fn explain(
        &self,
        instances: &Instances,
        is_shown: impl Fn(HostId) -> bool,
        barred: &BTreeMap<HostId, Rejection>,
    ) -> Why {
        let (hosts, demand) = (self.view.hosts, &self.claim().demand);
        let (inventory, constraints) =
            (hosts.registry.inventory(), &self.version.record.spec.constraints);
        let in_set = inventory.members(&Selection::of(&constraints.hosts)).unwrap_or_default();
        let (mut rejections, mut fitting_hosts) = (Rejections::default(), 0);
        for host in hosts.registry.ids().filter(|&host| is_shown(host)) {
            let failed = constraints
                .filters
                .iter()
                .find(|filter| !inventory.get(host).is_some_and(|it| passes_filter(filter, it)));
            match (failed, self.screen(instances, host)) {
                _ if !in_set.contains(&host) => rejections.add(host, Rejection::NotInSet),
                (Some(filter), _) => rejections.add(host, Rejection::Filter(filter.clone())),
                (None, Err(rejection)) => rejections.add(host, rejection),
                (None, Ok(_)) if let Some(rejection) = barred.get(&host) => {
                    rejections.add(host, rejection.clone())
                }
                (None, Ok((_, machine))) => {
                    fitting_hosts += u32::from(rejections.test(host, machine, demand))
                }
            }
        }
        let ruled_out = rejections.hosts.into_iter().map(|(rejection, set)| RuledOut {
            reason: rejection.code().into(),
            detail: rejection.to_string(),
            count: set.len() as u32,
            hosts: shorten(&hosts.fold(set).unwrap_or_default()),
        });
        let ports = String::from_iter(demand.ports.iter().map(|port| format!(", the port {port}")));
        Why {
            needs: format!("{}{ports}", demand.resources),
            fitting_hosts,
            ruled_out: ruled_out.collect(),
            would_fit: rejections
                .nearest
                .filter(|_| fitting_hosts == 0)
                .map(|(host, resources)| format!("{resources}, on {}", hosts.name(host))),
            ..Why::default()
        }
    }

    fn claim(&self) -> &'a Claim {
        &self.version.shape.claim
    }

    /// Makes every test of a host in the pool but that of room.
    fn screen<'i>(
        &self,
        instances: &'i Instances,
        host: HostId,
    ) -> Result<(&'i Ledger, &'i Machine), Rejection> {
        let hosts = self.view.hosts;
        if !self
            .scope
            .denied_hosts(Ability::Deploy, self.version.shape.spec.user.as_deref(), &[host])
            .is_empty()
        {
            Err(Rejection::NoRight)
        } else if hosts.registry.drain_of(host, self.now.wall).is_some() {
            Err(Rejection::Drained)
        } else if !hosts.is_online(host) {
            Err(Rejection::Offline)
        } else if hosts.lacks(host, Capability::Workloads) {
            Err(Rejection::Unsupported)
        } else {
            let ledger = instances
                .ledger(host)
                .filter(|_| !self.refusing.contains(&host))
                .ok_or(Rejection::Policy)?;
            if ledger.offer().cannot_sandbox && self.version.shape.spec.needs_sandbox() {
                Err(Rejection::NoSandbox)
            } else if self.claim().priority.is_preemptible()
                && instances.is_short_of_memory(host, self.now.steady)
            {
                Err(Rejection::ShortOfMemory)
            } else {
                Ok((ledger, ledger.machine_for(self.claim())?))
            }
        }
    }
}
