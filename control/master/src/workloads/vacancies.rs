//! Gives a new instance to each index of a service, a reservation or a system workload that needs one.

use std::collections::{BTreeMap, BTreeSet};

use covey_scheduler::Demand;
use covey_types::HostId;
use covey_wire::Goal;
use covey_workload::{InstanceStatus, Kind};

use super::WorkloadView;
use super::instances::{Instances, Key};
use super::placer::Placer;
use super::pools::{Pool, is_drained};
use super::update::Tally;
use super::wakeup::Wakeup;
use super::workload::{GATHER_MS, Standing, Version, Workload};
use crate::context::{Context, RECONNECT_MS};
use crate::store::InstanceRecord;

/// This bounds a turn of the loop, and a commit.
pub(super) const MAX_PLACEMENTS: usize = 20_000;

/// A version that indices may want, with its hosts.
pub(super) struct Target {
    pub(super) version: Version,
    pub(super) pool: Pool,
}

/// An index that needs a new instance.
pub(super) struct Vacancy {
    pub(super) index: u32,
    pub(super) has_turn: bool,
    /// The instance whose place on its host the new one could take.
    pub(super) outdated: Option<Key>,
    /// The instance that is to move because it keeps failing.
    pub(super) failing: Option<Key>,
}

pub(super) struct VacancyFiller<'a> {
    pub(super) cx: &'a mut Context,
    pub(super) view: WorkloadView<'a>,
    pub(super) instances: &'a mut Instances,
    pub(super) workload: &'a mut Workload,
    pub(super) standing: &'a mut Standing,
    pub(super) tally: &'a mut Tally,
    pub(super) wakeup: &'a mut Wakeup,
    /// How many more hosts a system workload's quota has room for.
    pub(super) room_in_quota: u32,
}

impl VacancyFiller<'_> {
    /// Finds hosts for these indices.
    pub(super) fn fill(&mut self, mut vacancies: Vec<Vacancy>, target: &Target) {
        if vacancies.is_empty() {
            return;
        }
        let (hosts, spec) = (self.view.hosts, &target.version.record.spec);
        let pool = target.pool.as_deref().map_or(&[][..], Vec::as_slice);
        let is_unseen =
            |&host: &HostId| hosts.network.offline_since(self.cx, host) == Some(self.cx.lead_began);
        if spec.kind != Kind::System
            && hosts.may_be_reconnecting(self.cx)
            && pool.iter().any(is_unseen)
        {
            self.standing.waits_for = Some("hosts to find the new leader".into());
            self.wakeup.has_come(self.cx.lead_began.plus_ms(RECONNECT_MS));
            return;
        }
        if vacancies.len() > MAX_PLACEMENTS {
            self.workload.unsettled.extend(vacancies.drain(MAX_PLACEMENTS..).map(|it| it.index));
            self.tally.busy += 1;
            self.wakeup.after_ms(0);
        }
        let placer = Placer::new(self.view, self.cx.now, &target.version, pool, self.workload);
        if spec.kind == Kind::System {
            return vacancies
                .into_iter()
                .for_each(|vacancy| self.fill_own_host(&placer, &vacancy, target));
        }
        pool.iter().for_each(|&host| self.instances.consider(hosts, host));
        // An exclusive instance stops first wherever its replacement goes, and may have files on its host. A reservation has instances inside it.
        let stays_on_its_host = spec.instance.lease_ms.is_some() || spec.kind == Kind::Reservation;
        vacancies.retain(|vacancy| {
            !stays_on_its_host || !self.replace_in_place(&placer, vacancy, target)
        });
        let (moves, others): (Vec<_>, Vec<_>) =
            vacancies.into_iter().partition(|it| it.failing.is_some());
        for batch in [others, moves].into_iter().filter(|it| !it.is_empty()) {
            let seed = self.cx.random();
            let instances = &*self.instances;
            let avoid = BTreeSet::from_iter(
                batch.iter().filter_map(|it| Some(instances.get(it.failing?)?.record.host)),
            );
            let siblings = staying_hosts(
                instances,
                self.workload,
                &BTreeSet::from_iter(batch.iter().map(|it| it.index)),
            );
            let mut chosen =
                placer.choose(instances, batch.len(), &siblings, &avoid, seed).into_iter();
            for vacancy in batch {
                match chosen.next() {
                    Some(host) => self.place(&vacancy, host, Goal::Run, target),
                    None if self.replace_in_place(&placer, &vacancy, target) => {}
                    None => self.note_pending(&vacancy),
                }
            }
        }
        if self.standing.pending > 0 {
            pool.iter().for_each(|&host| _ = is_drained(self.cx, self.view.hosts, host));
        }
    }

    fn fill_own_host(&mut self, placer: &Placer, vacancy: &Vacancy, target: &Target) {
        let host = HostId(vacancy.index);
        self.instances.consider(self.view.hosts, host);
        if vacancy.outdated.is_some() {
            if !self.replace_in_place(placer, vacancy, target) {
                self.note_pending(vacancy);
            }
        } else if placer.fits(self.instances, host, &Demand::default()) {
            let Some(room) = self.room_in_quota.checked_sub(1) else {
                self.standing.pending += 1;
                self.standing.trouble = Some(format!(
                    "its quota has no room for an instance on {}",
                    self.view.hosts.name(host)
                ));
                return;
            };
            self.room_in_quota = room;
            self.place(vacancy, host, Goal::Run, target);
            // It has not been counted, and no update may end before it has.
            self.tally.busy += 1;
            self.workload.unsettled.insert(vacancy.index);
        }
    }

    /// Returns whether the new instance fits where the outdated one is.
    fn replace_in_place(&mut self, placer: &Placer, vacancy: &Vacancy, target: &Target) -> bool {
        let old = vacancy
            .outdated
            .filter(|_| vacancy.failing.is_none())
            .and_then(|key| self.instances.get(key));
        let host = old
            .filter(|old| {
                placer.fits(
                    self.instances,
                    old.record.host,
                    &target.version.shape.inherits_from(&old.shape),
                )
            })
            .map(|old| old.record.host);
        host.inspect(|&host| self.place(vacancy, host, Goal::Prepare, target)).is_some()
    }

    fn place(&mut self, vacancy: &Vacancy, host: HostId, goal: Goal, target: &Target) {
        let (workload, Version { record: version, shape }) =
            (self.workload.record.id, &target.version);
        let is_alone = shape.spec.lease_ms.is_some() || version.spec.kind == Kind::System;
        let must_wait = self
            .instances
            .at(workload, vacancy.index)
            .any(|old| !old.has_ended() && (is_alone || old.shape.spec.lease_ms.is_some()));
        let failing = vacancy.failing.and_then(|key| self.instances.get(key));
        let record = InstanceRecord {
            id: self.cx.next_job_id(),
            workload,
            index: vacancy.index,
            host,
            revision: version.revision,
            goal: if must_wait { Goal::Prepare } else { goal },
            moves: failing.map_or(0, |old| old.record.moves + u32::from(!old.is_denied())),
            earlier_restarts: failing.map_or(0, |old| {
                old.record.earlier_restarts.saturating_add(old.record.status.restarts)
            }),
            earlier_preemptions: 0,
            preemption: None,
            is_condemned: false,
            status: InstanceStatus::default(),
        };
        self.instances.add(self.cx, self.view.hosts, record, shape.clone());
        self.wakeup.after_ms(GATHER_MS);
    }

    fn note_pending(&mut self, vacancy: &Vacancy) {
        self.standing.pending += 1;
        self.tally.is_hopeless |= vacancy.has_turn && vacancy.failing.is_some();
        let name = &self.workload.record.name;
        self.standing.trouble.get_or_insert_with(|| {
            format!("{name}/{} fits no host; see `covey workload why {name}`", vacancy.index)
        });
    }
}

/// The host of each instance that counts for the spread: the newest of each index, but for those that are to be replaced.
pub(super) fn staying_hosts(
    instances: &Instances,
    workload: &Workload,
    leaving: &BTreeSet<u32>,
) -> Vec<HostId> {
    let staying = instances
        .of(workload.record.id)
        .filter(|it| it.is_active() && !leaving.contains(&it.record.index));
    BTreeMap::from_iter(staying.map(|it| (it.record.index, it.record.host))).into_values().collect()
}
