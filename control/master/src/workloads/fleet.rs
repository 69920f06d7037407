//! The state that all workloads share: their instances, the hosts that they may use, and which hosts are silent.

use std::sync::Arc;

use covey_types::{HostId, MonoTime};
use covey_workload::Kind;

use super::instances::Instances;
use super::pools::Pools;
use super::silence::Silence;
use super::{Version, Workload, WorkloadView};

/// A reconciliation visits each index that is not settled. With a rest of 1 ms for this many, that takes a small share of the time.
const INDICES_PER_MS_OF_REST: usize = 200;

/// What all workloads share.
#[derive(Default)]
pub(super) struct Fleet {
    pub(super) instances: Instances,
    pub(super) pools: Pools,
    pub(super) silence: Silence,
    /// The end of the last rest that a large workload has been given.
    rests_until: MonoTime,
}

impl Fleet {
    /// Returns until when a workload rests after a visit of this many indices. Large ones take turns, and small ones never wait.
    pub(super) fn book_rest(&mut self, now: MonoTime, indices: usize) -> MonoTime {
        match indices / INDICES_PER_MS_OF_REST {
            0 => now,
            ms => {
                self.rests_until = self.rests_until.max(now).plus_ms(ms as u64);
                self.rests_until
            }
        }
    }

    pub(super) fn unsettle_all(&mut self, view: WorkloadView, workload: &mut Workload) {
        workload.unsettled.extend(self.instances.of(workload.record.id).map(|it| it.record.index));
        match workload.spec().kind {
            Kind::Service | Kind::Reservation => workload.unsettled.extend(0..workload.count()),
            Kind::Batch => {
                let queued = workload.batch.iter().flat_map(|it| it.queued.iter().copied());
                workload
                    .unsettled
                    .extend(queued.chain(0..workload.spec().count).collect::<Vec<_>>());
            }
            Kind::System => {
                let pool =
                    self.pools.get(view.hosts.registry.inventory(), &workload.spec().constraints);
                workload.unsettled.extend(pool.unwrap_or_default().iter().map(|host| host.0));
            }
        }
    }

    pub(super) fn considered_pool(
        &mut self,
        view: WorkloadView,
        version: &Version,
    ) -> Arc<Vec<HostId>> {
        let pool = self
            .pools
            .get(view.hosts.registry.inventory(), &version.record.spec.constraints)
            .unwrap_or_default();
        pool.iter().for_each(|&host| self.instances.consider(view.hosts, host));
        pool
    }
}
