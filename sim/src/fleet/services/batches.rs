//! What each batch has truly done, and what must hold of batches, quotas and preemptions.

use std::collections::{BTreeMap, BTreeSet};

use covey_master_core::store::{
    INSTANCES, InstanceRecord, MemoryStore, ReadTables, VERSIONS, VersionOutcome, VersionRecord,
};
use covey_wire::PreemptionRole;
use covey_workload::{InstanceId, Priority};

use super::plan::{Batch, ServicePlan};
use crate::fleet::{Invariant, Violation};

#[derive(Default)]
pub(super) struct Batches {
    /// For each batch that has begun, the indices that have run to their ends.
    done: BTreeMap<String, BTreeSet<u32>>,
    checked_victims: BTreeSet<InstanceId>,
}

impl Batches {
    /// What is truly left of the batches that have begun is at most what the master has counted against the quota.
    pub(super) fn note_start(&mut self, plan: &ServicePlan, name: &str) -> Option<Violation> {
        self.done.entry(name.into()).or_default();
        let left = |(name, done): (&String, &BTreeSet<u32>)| {
            let batch = plan.batch_named(name).filter(|it| it.priority == Priority::Batch)?;
            Some((u64::from(batch.count) - done.len() as u64) * batch.millicpus)
        };
        let (millicpus, quota) =
            (self.done.iter().filter_map(left).sum::<u64>(), plan.batch_quota_millicpus?);
        (millicpus > quota).then(|| Violation {
            invariant: Invariant::WithinQuota,
            evidence: format!("with {name}, batches have {millicpus} millicpus of {quota}"),
        })
    }

    pub(super) fn note_done(&mut self, name: &str, index: u32) {
        self.done.entry(name.into()).or_default().insert(index);
    }

    pub(super) fn check_commit(
        &mut self,
        plan: &ServicePlan,
        committed: &MemoryStore,
    ) -> Option<Violation> {
        self.check_victims(committed).or_else(|| self.check_outcomes(plan, committed))
    }

    /// Names a batch that has not ended, if there is one.
    pub(super) fn unfinished(&self, plan: &ServicePlan, committed: &MemoryStore) -> Option<String> {
        let ended =
            BTreeSet::from_iter(ended_batches(plan, committed).map(|(batch, _)| &batch.name));
        plan.batches
            .iter()
            .find(|(_, it)| !ended.contains(&it.name))
            .map(|(_, it)| format!("{} has not ended", it.name))
    }

    /// A victim is stored in the same commit as the instance that preempts it, and is checked before that can have been replaced.
    fn check_victims(&mut self, committed: &MemoryStore) -> Option<Violation> {
        let involved =
            Vec::from_iter(committed.all(INSTANCES).flatten().filter(|it| it.preemption.is_some()));
        let band_of = |instance: &InstanceRecord| {
            let mut versions = committed.rows_of(VERSIONS, instance.workload, 0).flatten();
            versions
                .find(|it: &VersionRecord| it.revision == instance.revision)
                .map(|it| it.spec.instance.priority)
        };
        let mut victims = involved.iter().filter(|it| {
            it.preemption == Some(PreemptionRole::Victim) && self.checked_victims.insert(it.id)
        });
        let wronged = victims.find(|victim| {
            !band_of(victim).is_some_and(Priority::is_preemptible)
                || !involved.iter().any(|it| {
                    it.host == victim.host && it.id > victim.id && band_of(it) < band_of(victim)
                })
        })?;
        Some(Violation {
            invariant: Invariant::OnlyLowerBandsArePreempted,
            evidence: format!(
                "an instance of the band {:?} was preempted on m{}",
                band_of(wronged),
                wronged.host
            ),
        })
    }

    fn check_outcomes(&self, plan: &ServicePlan, committed: &MemoryStore) -> Option<Violation> {
        let (batch, _) = ended_batches(plan, committed).find(|(batch, has_finished)| {
            *has_finished != batch.failing_index.is_none()
                || self.done.get(&batch.name).map(BTreeSet::len) != Some(batch.count as usize)
        })?;
        Some(Violation {
            invariant: Invariant::TrueResult,
            evidence: format!(
                "{batch:?} has ended otherwise than its indices {:?} have",
                self.done.get(&batch.name)
            ),
        })
    }
}

/// Each with whether it has finished.
fn ended_batches<'a>(
    plan: &'a ServicePlan,
    committed: &MemoryStore,
) -> impl Iterator<Item = (&'a Batch, bool)> {
    let ended =
        committed.all(VERSIONS).flatten().filter(|it| it.outcome != VersionOutcome::Updating);
    ended.filter_map(|it| {
        Some((plan.batch_named(&it.spec.name)?, it.outcome == VersionOutcome::Healthy))
    })
}
