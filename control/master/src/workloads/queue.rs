//! Gives the room that one band has to the batches that wait in it, by fair share between their users.
//!
//! A batch whose instances do not fit, while smaller ones take each bit of room that comes free, would wait for ever.
//! So one that has been passed holds a host, which no other batch of its band may use until it has been served.

use std::collections::{BTreeMap, BTreeSet};

use covey_scheduler::{Contender, FairShare};
use covey_types::HostId;
use covey_wire::Goal;
use covey_workload::InstanceStatus;

use super::batch::{Batch, Phase};
use super::catalog::Catalog;
use super::placer::Placer;
use super::vacancies::MAX_PLACEMENTS;
use super::{Fleet, Workload, WorkloadView};
use crate::context::Context;
use crate::store::{InstanceRecord, WorkloadId};

/// A held host may have an instance that runs for days, so a batch that still waits holds one more after this time.
const HOLD_ANOTHER_MS: u64 = 30_000;
/// A batch holds at most this fraction of the hosts that it could use, and at least one.
const HOSTS_PER_HOLD: usize = 4;

/// A retry goes back to the host of its failure if the batch has had no room elsewhere for this long.
const AVOID_HOST_MS: u64 = 5000;

pub(super) struct Queue<'a> {
    pub(super) cx: &'a mut Context,
    pub(super) view: WorkloadView<'a>,
    pub(super) fleet: &'a mut Fleet,
    pub(super) catalog: &'a mut Catalog,
}

impl Queue<'_> {
    /// `batches` are those of one band that have not ended, oldest first. Returns whether more could have been placed.
    pub(super) fn serve(&mut self, batches: &[WorkloadId]) -> bool {
        let contenders = batches.iter().filter_map(|&id| contender_of(self.catalog.get(id)?));
        let mut round =
            FairShare::new(self.fleet.instances.offered().clone(), contenders.collect());
        // Each batch that has found no room, with how many placements had been made by then.
        let (mut given, mut unserved) = (Vec::new(), Vec::new());
        let holds = |id: &WorkloadId| {
            self.catalog
                .get(*id)
                .and_then(|it| it.batch.as_ref())
                .is_some_and(|it| !it.held.is_empty())
        };
        let mut holders = Vec::from_iter(batches.iter().copied().filter(holds));
        while let Some(mut turn) = round.next_turn() {
            if given.len() >= MAX_PLACEMENTS {
                return true;
            }
            turn.count = turn.count.min(MAX_PLACEMENTS as u32);
            let id = batches[turn.contender];
            let hosts =
                self.place(id, turn.count as usize, &held_by_others(self.catalog, &holders, id));
            round.note_placed(turn, hosts.len() as u32);
            unserved.extend(hosts.is_empty().then_some((id, given.len())));
            given.extend(hosts);
        }
        unserved.sort_by_key(|&(id, _)| {
            self.catalog.get(id).and_then(|it| Some(it.batch.as_ref()?.served_at))
        });
        for (id, before) in unserved {
            let barred = held_by_others(self.catalog, &holders, id);
            if self.renew_holds(id, &given[before..], &barred) && !holders.contains(&id) {
                holders.push(id);
            }
        }
        false
    }

    /// Returns the host of each instance that it has placed.
    fn place(&mut self, id: WorkloadId, most: usize, barred: &BTreeSet<HostId>) -> Vec<HostId> {
        let Some(workload) = self.catalog.get_mut(id) else { return Vec::new() };
        let version = workload.current().clone();
        let pool = self.fleet.considered_pool(self.view, &version);
        let placer = Placer::new(self.view, self.cx.now, &version, &pool, workload);
        let Some(batch) = &mut workload.batch else { return Vec::new() };
        let (mut placed, mut avoided) = (Vec::new(), barred.clone());
        let now = self.cx.now.steady;
        let has_waited = batch.short_since.is_some_and(|since| now >= since.plus_ms(AVOID_HOST_MS));
        // A chosen host may be one on which all the waiting indices have failed. The second pass chooses without it.
        for _ in 0..2 {
            let siblings = Vec::from_iter(batch.running.values().copied());
            let instances = &mut self.fleet.instances;
            let chosen = placer.choose(
                instances,
                most - placed.len(),
                &siblings,
                &avoided,
                self.cx.random(),
            );
            let avoided_before = avoided.len();
            for host in chosen {
                let index = next_index(batch, host).or_else(|| {
                    let may_return = placer.future_hosts(instances).nth(1).is_none()
                        || (has_waited && batch.running.values().all(|&other| other == host));
                    batch.retrying.keys().next().copied().filter(|_| may_return)
                });
                let Some(index) = index else {
                    avoided.insert(host);
                    continue;
                };
                let setbacks = batch.setbacks_of(index);
                let record = InstanceRecord {
                    id: self.cx.next_job_id(),
                    workload: id,
                    index,
                    host,
                    revision: version.record.revision,
                    goal: Goal::Run,
                    moves: setbacks.failures,
                    earlier_restarts: setbacks.failures,
                    earlier_preemptions: setbacks.preemptions,
                    preemption: None,
                    is_condemned: false,
                    status: InstanceStatus::default(),
                };
                instances.add(self.cx, self.view.hosts, record, version.shape.clone());
                batch.set_phase(index, Phase::Running(host));
                placed.push(host);
            }
            if avoided.len() == avoided_before {
                break;
            }
        }
        batch.short_since = placed.is_empty().then(|| batch.short_since.unwrap_or(now));
        if !placed.is_empty() {
            (batch.held, batch.served_at) = (BTreeSet::new(), now);
        }
        workload.standing.pending = batch.waiting();
        placed
    }

    /// `given_since` has the hosts that other batches have been given after this one found no room. Returns whether it holds any.
    fn renew_holds(
        &mut self,
        id: WorkloadId,
        given_since: &[HostId],
        barred: &BTreeSet<HostId>,
    ) -> bool {
        let Some(workload) = self.catalog.get_mut(id) else { return false };
        if given_since.is_empty() && workload.batch.as_ref().is_none_or(|it| it.held.is_empty()) {
            return false;
        }
        let (version, now) = (workload.current().clone(), self.cx.now);
        let pool = self.fleet.considered_pool(self.view, &version);
        let placer = Placer::new(self.view, now, &version, &pool, workload);
        let Some(batch) = &mut workload.batch else { return false };
        let future = BTreeMap::from_iter(placer.future_hosts(&self.fleet.instances));
        batch.held.retain(|host| future.contains_key(host));
        let was_passed = given_since.iter().any(|host| future.contains_key(host));
        let may_hold_more = batch.held.is_empty()
            || (batch.held.len() < future.len() / HOSTS_PER_HOLD
                && now.steady >= batch.held_at.plus_ms(HOLD_ANOTHER_MS));
        if was_passed && may_hold_more {
            let free = future
                .iter()
                .filter(|&(host, _)| !barred.contains(host) && !batch.held.contains(host));
            let nearest = free
                .filter(|&(&host, _)| next_index(batch, host).is_some() || future.len() == 1)
                .min_by(|one, other| one.1.total_cmp(other.1));
            batch.held.extend(nearest.map(|(&host, _)| host));
            batch.held_at = now.steady;
        }
        !batch.held.is_empty()
    }
}

/// The hosts that the others of these batches hold.
pub(super) fn held_by_others(
    catalog: &Catalog,
    batches: &[WorkloadId],
    own: WorkloadId,
) -> BTreeSet<HostId> {
    let others = batches.iter().filter(|&&id| id != own).filter_map(|&id| catalog.get(id));
    others
        .filter(|it| it.standing.pending > 0)
        .flat_map(|it| &it.batch)
        .flat_map(|it| &it.held)
        .copied()
        .collect()
}

fn contender_of(workload: &Workload) -> Option<Contender> {
    let shape = &workload.current().shape;
    Some(Contender {
        user: shape.deployer.clone(),
        weight: shape.claim.demand.weight(),
        running: workload.batch.as_ref()?.running.len() as u32,
        waiting: workload.standing.pending,
    })
}

/// Retries go first, but not to the host on which they have failed, or one broken host would use them all up.
fn next_index(batch: &Batch, host: HostId) -> Option<u32> {
    let retry =
        batch.retrying.iter().find(|&(_, &failed_on)| failed_on != host).map(|(index, _)| index);
    retry.or(batch.queued.first()).copied()
}
