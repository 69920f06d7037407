//! How well an instance packs on a host. A lower score is better.
//!
//! A resource is stranded if it is free but of no use, because another has run out. A placement is scored by how much
//! more it strands, and then by how little it leaves, so that large holes stay whole for large instances.

use covey_workload::Resources;

use crate::Machine;

/// How much a stranded share of a host counts, beside a share that is merely left free.
const STRANDING_WEIGHT: f64 = 16.0;
/// Named resources, such as GPUs, are the scarce and dear ones, so to strand them counts this much more.
const NAMED_WEIGHT: f64 = 2.0;

/// The parts of a host's CPUs, memory and named resources that are free, each from 0 to 1.
struct FreeShares {
    cpu: f64,
    memory: f64,
    /// The largest of them, if the host has any.
    named: Option<f64>,
}

/// `placed` is how many such instances the host has been given besides those that it has been promised.
pub(crate) fn score(machine: &Machine, wanted: &Resources, placed: u32) -> i64 {
    let (before, after) =
        (FreeShares::of(machine, wanted, placed), FreeShares::of(machine, wanted, placed + 1));
    let left = after.cpu + after.memory + after.named.unwrap_or(0.0);
    ((STRANDING_WEIGHT * (after.stranded() - before.stranded()) + left) * 1e6) as i64
}

impl FreeShares {
    fn of(machine: &Machine, wanted: &Resources, placed: u32) -> Self {
        let (offered, promised) = (&machine.offer.resources, &machine.promised.resources);
        let share = |offered: u64, promised: u64, wanted: u64| {
            offered.saturating_sub(promised + wanted * u64::from(placed)) as f64
                / offered.max(1) as f64
        };
        let named = offered.named.iter().map(|(name, &units)| {
            share(units.into(), promised.units(name).into(), wanted.units(name).into())
        });
        Self {
            cpu: share(offered.millicpus, promised.millicpus, wanted.millicpus),
            memory: share(offered.memory_bytes, promised.memory_bytes, wanted.memory_bytes),
            named: named.reduce(f64::max),
        }
    }

    fn stranded(&self) -> f64 {
        let scarcest = self.cpu.min(self.memory);
        (self.cpu - self.memory).abs()
            + NAMED_WEIGHT * self.named.map_or(0.0, |named| (named - scarcest).max(0.0))
    }
}
