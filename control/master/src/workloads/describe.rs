//! What users are told of a workload: its instances, its endpoints, why it waits, and what a new version would do.

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{
    EndpointInfo, HostInstance, InstanceInfo, PlannedAction, PlannedInstance, PlannedPreemption,
    VersionInfo, Why, WorkloadState,
};
use covey_scheduler::{Claim, Demand, Ledger, Rejection};
use covey_types::{HostId, JobId};
use covey_wire::Goal;
use covey_workload::{Cause, InstanceReason, InstanceState, Kind, RevisionId, differences};

use super::instances::Instance;
use super::placer::Placer;
use super::vacancies::staying_hosts;
use super::workload::{Version, Workload};
use super::{Fleet, WorkloadView};
use crate::api::{BatchLogs, LogSource};
use crate::context::Context;
use crate::store::VersionOutcome;

/// A workload, with all that its descriptions are made from.
pub(crate) struct Described<'a> {
    pub(super) workload: &'a Workload,
    pub(super) fleet: &'a mut Fleet,
    pub(super) view: WorkloadView<'a>,
    /// The hosts that other batches hold against it.
    pub(super) held: BTreeSet<HostId>,
}

/// What a new version would do.
pub(super) struct Plan {
    pub(super) placements: Vec<PlannedInstance>,
    pub(super) preemptions: Vec<PlannedPreemption>,
    /// Present if some instance would find no host.
    pub(super) why: Option<Why>,
}

impl Described<'_> {
    /// A line for each live instance, and for each index that has none. It stops after the first index that reaches `most`.
    pub(crate) fn instances(&self, from_index: u32, most: usize) -> Vec<InstanceInfo> {
        let (workload, spec) = (self.workload, self.workload.spec());
        let end = match spec.kind {
            Kind::System => 0,
            Kind::Batch => spec.count,
            Kind::Service | Kind::Reservation => workload.count(),
        };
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
            let last = here.iter().copied().rfind(|it| !it.is_active());
            lines.extend(here.iter().filter(is_shown).map(|it| self.describe(it, last)));
            if workload.batch.is_some() {
                lines.extend(
                    (index < end && lines.len() == count).then(|| self.idle_index(index, &here)),
                );
            } else if index < end && !here.iter().any(|it| it.is_active()) {
                lines.push(self.pending(index, last));
            } else if lines.len() == count && workload.record.is_stopped {
                lines.extend(here.last().map(|it| self.describe(it, None)));
            }
            next = index + 1;
        }
        lines
    }

    /// Leaves out the instances that have ended.
    pub(crate) fn instances_on(&self, host: HostId) -> Vec<HostInstance> {
        let record = &self.workload.record;
        let live = self
            .fleet
            .instances
            .on(host)
            .filter(|it| it.record.workload == record.id && !it.has_ended());
        live.map(|it| HostInstance {
            workload: record.name.clone(),
            instance: self.describe(it, None),
        })
        .collect()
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
        let of_interest = instances.filter(|it| {
            it.is_active()
                || self.workload.batch.is_some()
                || self.view.hosts.is_online(it.record.host)
        });
        let may_have_output = |it: &&Instance| match self.workload.spec().kind {
            Kind::Batch => it.record.status.has_output,
            kind => kind != Kind::Reservation,
        };
        of_interest.filter(may_have_output).flat_map(|it| it.log_sources(self.view.hosts)).collect()
    }

    /// `from` is how many sources the asker has had of `known`. `None` if the workload is no batch.
    pub(crate) fn batch_logs(&self, known: RevisionId, from: usize) -> Option<BatchLogs> {
        let (logs, revision) =
            (&self.workload.batch.as_ref()?.logs, self.workload.current().record.revision);
        Some(BatchLogs {
            revision,
            sources: logs.iter().skip(if known == revision { from } else { 0 }).cloned().collect(),
            is_over: !matches!(
                self.workload.state(),
                WorkloadState::Running | WorkloadState::Stopping
            ) || self.workload.describe().unconfirmed > 0,
        })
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
        let placer = Placer::new(self.view, cx.now, version, &pool, self.workload);
        let occupied =
            if version.record.spec.kind == Kind::System { self.hosts() } else { BTreeSet::new() };
        let barred = match version.record.spec.kind {
            Kind::Reservation => {
                self.hosts().into_iter().map(|host| (host, Rejection::HasInstance)).collect()
            }
            _ => self.held.iter().map(|&host| (host, Rejection::HeldForLarger)).collect(),
        };
        let why = placer.explain(
            &self.fleet.instances,
            |host| is_shown(host) && !occupied.contains(&host),
            &barred,
        );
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
    ) -> Plan {
        let (spec, hosts) = (&version.record.spec, self.view.hosts);
        let pool = self.fleet.considered_pool(self.view, version);
        let placer = Placer::new(self.view, cx.now, version, &pool, self.workload);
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
            Kind::Service | Kind::Batch | Kind::Reservation => Vec::from_iter(0..spec.count),
            Kind::System => pool.iter().filter(|host| is_usable(host)).map(|host| host.0).collect(),
        };
        let (mut planned, mut vacancies) = (Vec::new(), Vec::new());
        let goes_on = self
            .workload
            .batch
            .as_ref()
            .filter(|_| self.workload.current().record.revision == version.record.revision);
        for index in wanted {
            match running.remove(&index) {
                None if goes_on.is_some_and(|batch| batch.is_concluded(index)) => {
                    planned.push((index, None, PlannedAction::Skip))
                }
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
        let stops_first = spec.kind != Kind::Service || spec.instance.lease_ms.is_some();
        let in_place = |old: Option<&Instance>| {
            old.filter(|old| {
                placer.fits(instances, old.record.host, &version.shape.inherits_from(&old.shape))
            })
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
        let mut arrivals = Vec::new();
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
            let replaced = old.filter(|old| {
                action == PlannedAction::ReplaceAfterStop && Some(old.record.host) == host
            });
            let inherited =
                replaced.map(|old| version.shape.inherits_from(&old.shape)).unwrap_or_default();
            let claim = &version.shape.claim;
            arrivals.extend(host.map(|host| {
                (host, Claim { demand: claim.demand.beyond(&inherited), ..claim.clone() })
            }));
            planned.push((index, host, action));
        }
        planned.sort_by_key(|it| it.0);
        let pending = planned.iter().filter(|it| it.2 == PlannedAction::Wait).count() as u32;
        let placement = |(index, host, action): (_, Option<_>, _)| PlannedInstance {
            index,
            host: host.map(|host| hosts.name(host).into()),
            action,
        };
        Plan {
            placements: planned.into_iter().map(placement).collect(),
            why: (pending > 0)
                .then(|| Why { pending, ..placer.explain(instances, is_shown, &BTreeMap::new()) }),
            preemptions: self.preemptions(arrivals),
        }
    }

    /// What these claims would preempt, if they were made one after another.
    fn preemptions(&self, arrivals: Vec<(HostId, Claim)>) -> Vec<PlannedPreemption> {
        let instances = &self.fleet.instances;
        let (mut ledgers, mut preemptions) = (BTreeMap::<_, Ledger>::new(), Vec::new());
        for (number, (host, claim)) in (0..).zip(arrivals) {
            let ledger = ledgers
                .entry(host)
                .or_insert_with(|| instances.ledger(host).cloned().unwrap_or_default());
            let victims = ledger.preemption_for(&claim).victims;
            for victim in
                victims.into_iter().filter_map(|id| instances.get(instances.find_on(host, id)?))
            {
                ledger.remove(victim.record.id);
                preemptions.push(PlannedPreemption {
                    workload: victim.shape.workload.clone(),
                    index: victim.record.index,
                    host: self.view.hosts.name(host).into(),
                    priority: victim.shape.spec.priority,
                });
            }
            ledger.insert(JobId(number), claim);
        }
        preemptions
    }

    /// A batch's index that has no live instance.
    fn idle_index(&self, index: u32, instances: &[&Instance]) -> InstanceInfo {
        let revision = self.workload.current().record.revision;
        let tries = || instances.iter().copied().filter(|it| it.record.revision == revision);
        let is_concluded = self.workload.batch.as_ref().is_some_and(|it| it.is_concluded(index));
        match tries().rfind(|it| it.has_ended()) {
            Some(last) if is_concluded => self.describe(last, None),
            _ if self.workload.record.ended_at.is_some() => InstanceInfo {
                state: InstanceState::Stopped,
                reason: None,
                error: None,
                ..self.pending(index, None)
            },
            _ => self.pending(index, tries().next_back()),
        }
    }

    /// `earlier` is the last of the index's instances that has stopped.
    fn describe(&self, instance: &Instance, earlier: Option<&Instance>) -> InstanceInfo {
        let (record, status) = (&instance.record, &instance.record.status);
        let is_silent = !self.view.hosts.is_online(record.host)
            && instance.listed_at.is_none()
            && !instance.has_ended();
        let cause = if is_silent {
            Some(Cause::new(InstanceReason::HostLost, "the host is offline"))
        } else {
            instance.cause().or_else(|| self.setback(earlier))
        };
        let (reason, error) = cause.map(|it| (it.reason, it.error)).unzip();
        InstanceInfo {
            index: record.index,
            host: Some(self.view.hosts.name(record.host).into()),
            version: self.workload.version_of(record.revision).map_or(0, |it| it.record.number),
            state: match record.goal {
                Goal::Stop if !instance.has_ended() => InstanceState::Stopping,
                _ if is_silent && self.fleet.silence.is_lost(record.host) => InstanceState::Failed,
                _ => status.state,
            },
            healthy: instance.listed_at.is_some()
                || (instance.shape.spec.runs_once
                    && instance.is_active()
                    && status.is_healthy
                    && !is_silent),
            restarts: record.earlier_restarts.saturating_add(status.restarts),
            ports: status.ports.clone(),
            reason,
            error,
            id: Some(record.id),
        }
    }

    /// Why an index needs another instance, unless that is only an update or a move.
    fn setback(&self, earlier: Option<&Instance>) -> Option<Cause> {
        earlier?
            .cause()
            .filter(|it| self.workload.batch.is_some() || it.reason == InstanceReason::Preempted)
    }

    fn pending(&self, index: u32, earlier: Option<&Instance>) -> InstanceInfo {
        let update = self.workload.record.update.as_ref();
        let waits_for_wave = update.is_some_and(|it| it.has_waves && !it.wave.contains(&index));
        let (reason, error) = match &self.workload.standing.waits_for {
            Some(what) => (InstanceReason::Waiting, format!("it waits for {what}")),
            None if let Some(cause) = self.setback(earlier) => (cause.reason, cause.error),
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
            restarts: self.workload.batch.as_ref().map_or(0, |it| it.setbacks_of(index).failures),
            ports: BTreeMap::new(),
            reason: Some(reason),
            error: Some(error),
            id: None,
        }
    }
}
