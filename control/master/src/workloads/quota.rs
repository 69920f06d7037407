//! What workloads count against their deployers' quotas, and whether a new version may be admitted.
//!
//! A workload counts as all its instances' requests, placed or not, so nothing that has been admitted can pass a quota later.
//! Instances that it no longer wants, such as those of an older version, count until they have ended.

use std::cell::LazyCell;

use covey_access::Ability;
use covey_api_types::QuotaInfo;
use covey_types::format_size;
use covey_workload::{Kind, Load, Priority, WorkloadSpec};

use super::catalog::Catalog;
use super::instances::{Instances, Shape};
use super::usage::amounts;
use super::{Version, Workload};
use crate::error::ApiError;
use crate::store::{QuotaRecord, UserRecord};

/// One user's workloads in one band.
pub(super) struct Account<'a> {
    pub(super) user: &'a UserRecord,
    pub(super) band: Priority,
    pub(super) catalog: &'a Catalog,
    pub(super) instances: &'a Instances,
}

/// Equal instances, with the indices from 0.
#[derive(Clone, Copy, Default)]
struct Charge {
    each: Load,
    count: u32,
}

/// One of the things that a quota limits.
struct Resource {
    /// In a workload's file.
    key: &'static str,
    limit: fn(QuotaRecord) -> Option<u64>,
    amount: fn(Load) -> u64,
    words: fn(u64) -> String,
}

const RESOURCES: [Resource; 2] = [
    Resource {
        key: "cpus",
        limit: |it| it.millicpus,
        amount: |it| it.millicpus,
        words: |millicpus| format!("{} CPUs", millicpus as f64 / 1000.0),
    },
    Resource {
        key: "memory",
        limit: |it| it.memory_bytes,
        amount: |it| it.memory_bytes,
        words: |bytes| format!("{} of memory", format_size(bytes)),
    },
];

impl Account<'_> {
    pub(super) fn describe(&self) -> QuotaInfo {
        let QuotaRecord { millicpus, memory_bytes } = self.limit().unwrap_or_default();
        QuotaInfo {
            user: self.user.name.clone(),
            priority: self.band,
            cpus: millicpus.map(|it| it as f64 / 1000.0),
            memory_bytes,
            requested: amounts(self.requested()),
        }
    }

    /// `new` would have `count` instances to run. What asks for no more than it did is admitted, even past a lowered quota.
    pub(super) fn admit(
        &self,
        known: Option<&Workload>,
        new: &Version,
        count: u32,
    ) -> Result<(), ApiError> {
        let (spec, user, band) = (&new.record.spec, &self.user.name, self.band);
        let Some(each) = self.size_of(&new.shape) else { return Ok(()) };
        let is_in_band = known
            .is_some_and(|it| it.wanted_versions().any(|it| self.size_of(&it.shape).is_some()));
        let before = known.map(|it| self.charge_of(it)).unwrap_or_default();
        let old = known.and_then(|it| self.fallback_of(it, spec)).unwrap_or_default();
        let wanted = [Charge { each, count }, old];
        let left_over = known.map(|it| self.left_over(it, wanted, spec.count)).unwrap_or_default();
        let after = together(wanted).zip(left_over, u64::saturating_add);
        let Some(limit) = self.limit() else {
            if is_in_band
                && after.zip(before, u64::max) == before
                && known.is_some_and(|it| count <= it.count())
            {
                return Ok(());
            }
            return Err(ApiError::over_quota(format!(
                "{user} has no quota for {band}, and {} asks for {} CPUs and {} of memory; an admin gives one by `covey quota set {user} --priority {band}`, and best-effort work needs none",
                spec.name,
                amounts(after).cpus,
                format_size(after.memory_bytes)
            )));
        };
        let others = LazyCell::new(|| self.requested().zip(before, u64::saturating_sub));
        for Resource { key, limit: most, amount, words } in RESOURCES {
            let Some(most) = most(limit) else { continue };
            let is_new = known.is_none_or(|it| it.spec().instance != spec.instance);
            let unstated =
                spec.instance.tasks.iter().find(|(_, task)| amount(Load::of(&task.resources)) == 0);
            if let Some((task, _)) = unstated.filter(|_| is_new) {
                return Err(ApiError::over_quota(format!(
                    "{user}'s quota for {band} is {}, so the task {task} must say what it needs, by `{key}`",
                    words(most)
                )));
            }
            if amount(after) > amount(before)
                && amount(*others).saturating_add(amount(after)) > most
            {
                return Err(ApiError::over_quota(format!(
                    "{user}'s quota for {band} is {}; other workloads have {}, and {} asks for {}",
                    words(most),
                    words(amount(*others)),
                    spec.name,
                    words(amount(after))
                )));
            }
        }
        Ok(())
    }

    /// How many more instances of this version the quota has room for.
    pub(super) fn room_for(&self, version: &Version) -> u32 {
        match (self.size_of(&version.shape), self.limit()) {
            (None, _) | (_, Some(QuotaRecord { millicpus: None, memory_bytes: None })) => u32::MAX,
            (Some(_), None) => 0,
            (Some(each), Some(QuotaRecord { millicpus, memory_bytes })) => {
                let most = Load {
                    millicpus: millicpus.unwrap_or(u64::MAX),
                    memory_bytes: memory_bytes.unwrap_or(u64::MAX),
                };
                let free = most.zip(self.requested(), u64::saturating_sub);
                let room = free.zip(each, |free, each| free.checked_div(each).unwrap_or(u64::MAX));
                room.millicpus.min(room.memory_bytes).try_into().unwrap_or(u32::MAX)
            }
        }
    }

    /// `None` if the user may have nothing in this band.
    fn limit(&self) -> Option<QuotaRecord> {
        let needs_none = self.band.is_preemptible() || self.user.can(Ability::Admin);
        self.user.quotas.get(&self.band).copied().or(needs_none.then(QuotaRecord::default))
    }

    fn requested(&self) -> Load {
        self.catalog.iter().map(|it| self.charge_of(it)).sum()
    }

    /// What an instance of this version counts as, if it is in this account. A reservation has paid for what is inside it.
    fn size_of(&self, shape: &Shape) -> Option<Load> {
        let is_ours = shape.deployer == self.user.name
            && shape.spec.priority == self.band
            && shape.spec.inside.is_none();
        is_ours.then(|| Load::of(&shape.claim.demand.resources))
    }

    fn charge_of(&self, workload: &Workload) -> Load {
        let charge = |version: &Version| {
            let each = self.size_of(&version.shape)?;
            let count = match &workload.batch {
                Some(batch) => version.record.spec.count.saturating_sub(batch.concluded()),
                None => self.count_of(workload, &version.record.spec, workload.record.scaled_to),
            };
            Some(Charge { each, count })
        };
        let mut charges = workload.wanted_versions().filter_map(charge);
        let wanted = [(); 2].map(|()| charges.next().unwrap_or_default());
        together(wanted)
            .zip(self.left_over(workload, wanted, workload.count()), u64::saturating_add)
    }

    /// What a workload's instances still have beyond what is `wanted` of the indices below `count`.
    /// An index may have one instance more for nothing, which is on its way to replace another.
    fn left_over(&self, workload: &Workload, wanted: [Charge; 2], count: u32) -> Load {
        if workload.versions().all(|it| self.size_of(&it.shape).is_none()) {
            return Load::default();
        }
        let live =
            self.instances.of(workload.record.id).filter(|it| !it.has_ended() && !it.is_lost());
        let live =
            Vec::from_iter(live.filter_map(|it| Some((it.record.index, self.size_of(&it.shape)?))));
        let most = |one: Load, other| one.zip(other, u64::max);
        let beyond = |at_index: &[(u32, Load)]| {
            let (index, sizes) = (at_index[0].0, at_index.iter().map(|it| it.1));
            let is_paid = |charge: &&Charge| match workload.spec().kind {
                Kind::Service | Kind::Reservation => index < charge.count,
                Kind::Batch => index < count,
                Kind::System => {
                    self.instances.at(workload.record.id, index).any(|it| it.is_active())
                }
            };
            let paid = wanted.iter().filter(is_paid).map(|it| it.each).fold(Load::default(), most);
            let largest = sizes.clone().fold(Load::default(), most);
            most(largest, sizes.sum::<Load>().zip(largest, u64::saturating_sub))
                .zip(paid, u64::saturating_sub)
        };
        live.chunk_by(|one, other| one.0 == other.0).map(beyond).sum()
    }

    /// The version that may run beside a new one, or come back in its place.
    fn fallback_of(&self, workload: &Workload, new: &WorkloadSpec) -> Option<Charge> {
        let is_scale = workload.spec().instance == new.instance;
        let old = workload.wanted_versions().last().filter(|_| workload.batch.is_none())?;
        let spec = Some(&old.record.spec).filter(|it| it.instance != new.instance)?;
        Some(Charge {
            each: self.size_of(&old.shape)?,
            count: self.count_of(workload, spec, is_scale.then_some(new.count)),
        })
    }

    fn count_of(&self, workload: &Workload, spec: &WorkloadSpec, scaled_to: Option<u32>) -> u32 {
        if spec.kind != Kind::System {
            return spec.count.max(scaled_to.unwrap_or(0));
        }
        let live = self.instances.of(workload.record.id).filter(|it| it.is_active());
        let mut indices = Vec::from_iter(live.map(|it| it.record.index));
        indices.dedup();
        indices.len() as u32
    }
}

/// During an update, each index may have either version.
fn together([one, other]: [Charge; 2]) -> Load {
    let times =
        |each: Load, count: u32| each.zip(each, |amount, _| amount.saturating_mul(count.into()));
    let (shared, longer) =
        (one.count.min(other.count), if one.count > other.count { one } else { other });
    [times(one.each.zip(other.each, u64::max), shared), times(longer.each, longer.count - shared)]
        .into_iter()
        .sum()
}
