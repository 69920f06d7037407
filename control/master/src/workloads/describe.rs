//! What users are told of a workload: its instances, its endpoints, why it waits, and what a new version would do.

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{
    EndpointInfo, InstanceInfo, PlannedAction, PlannedInstance, VersionInfo, Why,
};
use covey_scheduler::Demand;
use covey_types::HostId;
use covey_wire::Goal;
use covey_workload::{InstanceReason, InstanceState, Kind, differences};

use super::instances::Instance;
use super::placer::Placer;
use super::reconcile::staying_hosts;
use super::workload::{Version, Workload};
use super::{Fleet, WorkloadView};
use crate::api::LogSource;
use crate::context::Context;
use crate::store::VersionOutcome;

/// A workload, with all that its descriptions are made from.
pub(crate) struct Described<'a> {
    pub(super) workload: &'a Workload,
    pub(super) fleet: &'a mut Fleet,
    pub(super) view: WorkloadView<'a>,
}

impl Described<'_> {
    /// A line for each live instance, and for each index that has none. It stops after the first index that reaches `most`.
    pub(crate) fn instances(&self, from_index: u32, most: usize) -> Vec<InstanceInfo> {
        let (workload, spec) = (self.workload, self.workload.spec());
        let end = if spec.kind == Kind::Service { workload.count() } else { 0 };
        let mut placed =
            self.fleet.instances.within(workload.record.id, from_index..=u32::MAX).peekable();
        let (mut lines, mut next) = (Vec::new(), from_index);
        while lines.len() < most
            && let Some(index) =
                (next < end).then_some(next).or(placed.peek().map(|it| it.record.index))
        {
            let here = Vec::from_iter(std::iter::from_fn(|| {
                placed.next_if(|it| it.record.index == index)
            }));
            // An instance that was left behind on a silent host is of no interest once it has been replaced.
            let is_shown = |it: &&&Instance| {
                it.is_active() || (!it.has_ended() && self.view.hosts.is_online(it.record.host))
            };
            let count = lines.len();
            lines.extend(here.iter().filter(is_shown).map(|it| self.describe(it)));
            if index < end && !here.iter().any(|it| it.is_active()) {
                lines.push(self.pending(index));
            } else if lines.len() == count && workload.record.is_stopped {
                lines.extend(here.last().map(|it| self.describe(it)));
            }
            next = index + 1;
        }
        lines
    }

    pub(crate) fn endpoint_tag(&self) -> String {
        format!("{:016x}", self.fleet.instances.endpoint_tag(self.workload.record.id))
    }

    pub(crate) fn endpoints(&self) -> Vec<EndpointInfo> {
        let endpoint = |it: &Instance| {
            Some(EndpointInfo {
                ip: it.listed_at?,
                index: it.record.index,
                host: self.view.hosts.name(it.record.host).into(),
                ports: it.record.status.ports.clone(),
            })
        };
        self.fleet.instances.of(self.workload.record.id).filter_map(endpoint).collect()
    }

    pub(crate) fn has_instance(&self, index: u32) -> bool {
        self.fleet.instances.at(self.workload.record.id, index).any(Instance::is_active)
    }

    /// The hosts that have any of its live instances.
    pub(crate) fn hosts(&self) -> BTreeSet<HostId> {
        self.fleet
            .instances
            .of(self.workload.record.id)
            .filter(|it| it.is_active())
            .map(|it| it.record.host)
            .collect()
    }

    /// Those of each live instance, and of the last that has ended of each index.
    pub(crate) fn log_sources(&self, index: Option<u32>) -> Vec<LogSource> {
        let instances = self
            .fleet
            .instances
            .within(self.workload.record.id, index.map_or(0..=u32::MAX, |index| index..=index));
        let of_interest =
            instances.filter(|it| it.is_active() || self.view.hosts.is_online(it.record.host));
        let sources = of_interest.flat_map(|it| {
            it.shape.spec.tasks.keys().map(move |task| LogSource {
                instance: it.record.id,
                task: task.clone(),
                index: it.record.index,
                host: it.record.host,
                host_name: self.view.hosts.name(it.record.host).into(),
                has_ended: it.has_ended(),
            })
        });
        sources.collect()
    }

    pub(crate) fn history(&self) -> Vec<VersionInfo> {
        let before = |later: &Version| {
            let earlier = self
                .workload
                .versions()
                .map(|it| &it.record)
                .filter(|it| it.number < later.record.number);
            earlier
                .rev()
                .find(|it| !matches!(it.outcome, VersionOutcome::RolledBack(_)))
                .map(|it| &it.spec)
        };
        self.workload
            .versions()
            .map(|it| VersionInfo {
                differences: differences(before(it), &it.record.spec),
                ..it.describe()
            })
            .collect()
    }

    /// Counts only the hosts that `is_shown`.
    pub(crate) fn why(&mut self, cx: &Context, is_shown: impl Fn(HostId) -> bool) -> Why {
        let version = self.workload.current();
        let pool = self.fleet.considered_pool(self.view, version);
        let placer = Placer::new(self.view, cx.now.wall, version, &pool, self.workload);
        let occupied =
            if version.record.spec.kind == Kind::System { self.hosts() } else { BTreeSet::new() };
        let why = placer
            .explain(&self.fleet.instances, |host| is_shown(host) && !occupied.contains(&host));
        let without_host = self
            .instances(0, usize::MAX)
            .iter()
            .filter(|it| it.state == InstanceState::Pending)
            .count() as u32;
        Why {
            pending: self.workload.standing.pending.max(without_host),
            waits_for: self.workload.standing.waits_for.clone(),
            ..why
        }
    }

    /// Where the instances of a new version would go, if all were placed now.
    pub(super) fn plan(
        &mut self,
        cx: &mut Context,
        version: &Version,
        is_shown: impl Fn(HostId) -> bool,
    ) -> (Vec<PlannedInstance>, Option<Why>) {
        let (spec, hosts) = (&version.record.spec, self.view.hosts);
        let pool = self.fleet.considered_pool(self.view, version);
        let placer = Placer::new(self.view, cx.now.wall, version, &pool, self.workload);
        let instances = &self.fleet.instances;
        let mut running = BTreeMap::from_iter(
            instances
                .of(self.workload.record.id)
                .filter(|it| it.is_active())
                .map(|it| (it.record.index, it)),
        );
        let is_usable = |host: &HostId| {
            pool.binary_search(host).is_ok()
                && hosts.registry.drain_of(*host, cx.now.wall).is_none()
        };
        let wanted = match spec.kind {
            Kind::Service => Vec::from_iter(0..spec.count),
            Kind::System => pool.iter().filter(|host| is_usable(host)).map(|host| host.0).collect(),
        };
        let (mut planned, mut vacancies) = (Vec::new(), Vec::new());
        for index in wanted {
            match running.remove(&index) {
                Some(old)
                    if old.record.revision == version.record.revision
                        && is_usable(&old.record.host) =>
                {
                    planned.push((index, Some(old.record.host), PlannedAction::Keep))
                }
                old => vacancies.push((index, old)),
            }
        }
        let leaving = vacancies.iter().map(|it| it.0).chain(running.keys().copied()).collect();
        planned.extend(
            running
                .into_iter()
                .map(|(index, old)| (index, Some(old.record.host), PlannedAction::Stop)),
        );
        let stops_first = spec.kind == Kind::System || spec.instance.lease_ms.is_some();
        let in_place = |old: Option<&Instance>| {
            old.filter(|old| placer.fits(instances, old.record.host, &old.shape.demand))
                .map(|old| old.record.host)
        };
        let count = if spec.kind == Kind::System { 0 } else { vacancies.len() };
        let mut chosen = placer
            .choose(
                instances,
                count,
                &staying_hosts(instances, self.workload, &leaving),
                &BTreeSet::new(),
                cx.random(),
            )
            .into_iter();
        // New indices get the free room first, as in an update's waves.
        vacancies.sort_by_key(|(_, old)| old.is_some());
        for (index, old) in vacancies {
            let own_host = || {
                Some(HostId(index)).filter(|&host| {
                    spec.kind == Kind::System
                        && old.is_none()
                        && placer.fits(instances, host, &Demand::default())
                })
            };
            let (host, action) = match in_place(old)
                .filter(|_| stops_first)
                .or_else(own_host)
                .or_else(|| chosen.next())
            {
                Some(host) if old.is_none() => (Some(host), PlannedAction::Start),
                Some(host) if !stops_first => (Some(host), PlannedAction::Replace),
                host => host.or(in_place(old)).map_or((None, PlannedAction::Wait), |host| {
                    (Some(host), PlannedAction::ReplaceAfterStop)
                }),
            };
            planned.push((index, host, action));
        }
        planned.sort_by_key(|it| it.0);
        let pending = planned.iter().filter(|it| it.1.is_none()).count() as u32;
        let why = (pending > 0).then(|| Why { pending, ..placer.explain(instances, is_shown) });
        (
            planned
                .into_iter()
                .map(|(index, host, action)| PlannedInstance {
                    index,
                    host: host.map(|host| hosts.name(host).into()),
                    action,
                })
                .collect(),
            why,
        )
    }

    fn describe(&self, instance: &Instance) -> InstanceInfo {
        let (record, status) = (&instance.record, &instance.record.status);
        let is_silent = !self.view.hosts.is_online(record.host)
            && instance.listed_at.is_none()
            && !instance.has_ended();
        let cause = match &status.cause {
            _ if is_silent => Some((InstanceReason::HostLost, "the host is offline".into())),
            cause => cause.as_ref().map(|it| (it.reason, it.error.clone())),
        };
        let (reason, error) = cause.unzip();
        InstanceInfo {
            index: record.index,
            host: Some(self.view.hosts.name(record.host).into()),
            version: self.workload.version_of(record.revision).map_or(0, |it| it.record.number),
            state: match record.goal {
                Goal::Stop if !instance.has_ended() => InstanceState::Stopping,
                _ if is_silent && self.fleet.silence.is_lost(record.host) => InstanceState::Failed,
                _ => status.state,
            },
            healthy: instance.listed_at.is_some(),
            restarts: record.earlier_restarts.saturating_add(status.restarts),
            ports: status.ports.clone(),
            reason,
            error,
            id: Some(record.id),
        }
    }

    fn pending(&self, index: u32) -> InstanceInfo {
        let update = self.workload.record.update.as_ref();
        let waits_for_wave = update.is_some_and(|it| it.has_waves && !it.wave.contains(&index));
        let (reason, error) = match &self.workload.standing.waits_for {
            Some(what) => (InstanceReason::Waiting, format!("it waits for {what}")),
            None if waits_for_wave || self.workload.standing.pending == 0 => {
                (InstanceReason::Waiting, "it waits for its turn".into())
            }
            None => (
                InstanceReason::NoFit,
                format!("it fits no host; see `covey workload why {}`", self.workload.record.name),
            ),
        };
        InstanceInfo {
            index,
            host: None,
            version: self.workload.record.current,
            state: InstanceState::Pending,
            healthy: false,
            restarts: 0,
            ports: BTreeMap::new(),
            reason: Some(reason),
            error: Some(error),
            id: None,
        }
    }
}
