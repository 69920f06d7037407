//! Evicts preemptible instances when the host runs short of memory, before the kernel has to choose.

use std::collections::BTreeMap;

use covey_types::format_size;
use covey_workload::{Cause, Evictable, InstanceId, InstanceReason, choose_evictions};

use super::instance::Instance;
use super::protocol::Measurement;
use crate::context::Context;

/// The next look comes before tasks that fill memory at this rate could have used up what is spare.
const FILL_BYTES_PER_MS: u64 = 4_000_000;
const MIN_PAUSE_MS: u64 = 25;
pub(super) const MAX_PAUSE_MS: u64 = 2000;
/// Each task that is measured costs a read of its cgroup.
const TASKS_PER_MS_OF_PAUSE: usize = 2;

/// Returns the instances that it has evicted, and how long to wait for the next measurement.
pub(super) fn guard(
    cx: &mut Context,
    instances: &mut BTreeMap<InstanceId, Instance>,
    measurement: &Measurement,
) -> (Vec<InstanceId>, u64) {
    let used_by = |it: &Instance| it.meter.as_ref().map_or(0, |meter| meter.memory_bytes());
    let dying_bytes: u64 = instances.values().filter(|it| it.is_killed).map(used_by).sum();
    let spare_bytes = measurement.spare_bytes.saturating_add_unsigned(dying_bytes);
    let is_evictable = |it: &&Instance| {
        it.revision.spec.priority.is_preemptible() && it.has_live_tasks() && !it.is_killed
    };
    let candidates = Vec::from_iter(instances.values().filter(is_evictable).map(|it| Evictable {
        id: it.stored.assigned.id,
        priority: it.revision.spec.priority,
        requested_bytes: it.revision.spec.resources().memory_bytes,
        used_bytes: used_by(it),
    }));
    if candidates.is_empty() {
        return (Vec::new(), MAX_PAUSE_MS);
    }
    let evicted = choose_evictions(candidates, spare_bytes.min(0).unsigned_abs());
    for &Evictable { id, requested_bytes, used_bytes, .. } in &evicted {
        // An instance with no limit that takes most of a host would be evicted wherever it ran.
        let cause = if requested_bytes == 0 && used_bytes > measurement.offered_bytes / 2 {
            let error = format_args!(
                "out of memory: it asked for none, and had {} when its host ran short",
                format_size(used_bytes)
            );
            Cause::new(InstanceReason::OutOfMemory, error)
        } else {
            Cause::new(
                InstanceReason::Preempted,
                "it was evicted, since its host ran short of memory",
            )
        };
        instances.get_mut(&id).into_iter().for_each(|it| it.evict(cx, cause.clone()));
    }
    let least_ms = MIN_PAUSE_MS + (measurement.tasks.len() / TASKS_PER_MS_OF_PAUSE) as u64;
    let pause_ms =
        (spare_bytes.max(0).unsigned_abs() / FILL_BYTES_PER_MS).min(MAX_PAUSE_MS).max(least_ms);
    (evicted.into_iter().map(|it| it.id).collect(), pause_ms)
}
