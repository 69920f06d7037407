//! The hosts that each workload's `hosts` and `where` come to. Workloads that say the same share one list.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_hosts::{Inventory, Selection};
use covey_types::HostId;
use covey_workload::Constraints;

use crate::context::{Context, Timer};
use crate::hosts::Hosts;

/// The hosts in order, or why the set can no longer be worked out, as when its group has been removed.
pub(super) type Pool = Result<Arc<Vec<HostId>>, String>;

/// Past this many, all are forgotten, and those that are needed are worked out again.
const MAX_POOLS: usize = 4096;

#[derive(Default)]
pub(super) struct Pools(BTreeMap<(String, Vec<String>), Pool>);

impl Pools {
    pub(super) fn get(&mut self, inventory: &Inventory, constraints: &Constraints) -> Pool {
        if self.0.len() > MAX_POOLS {
            self.clear();
        }
        let resolve = || {
            inventory
                .members(&constraints.selection())
                .map(|hosts| Vec::from_iter(hosts).into())
                .map_err(|error| error.to_string())
        };
        self.0
            .entry((constraints.hosts.clone(), constraints.filters.clone()))
            .or_insert_with(resolve)
            .clone()
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Tests only these hosts again.
    pub(super) fn refresh(&mut self, inventory: &Inventory, changed: &BTreeSet<HostId>) {
        if self.0.is_empty() {
            return;
        }
        let part = inventory.only(changed.iter().copied());
        self.0.retain(|(set, filters), pool| {
            let (Ok(hosts), Ok(members)) =
                (pool, part.members(&Selection { filters: filters.clone(), ..Selection::of(set) }))
            else {
                return false;
            };
            if changed
                .iter()
                .any(|host| members.contains(host) != hosts.binary_search(host).is_ok())
            {
                let hosts = Arc::make_mut(hosts);
                hosts.retain(|host| !changed.contains(host));
                hosts.extend(members);
                hosts.sort();
            }
            true
        });
    }
}

/// A set that cannot be worked out takes no host from a workload.
pub(super) fn may_have(pool: &Pool, host: HostId) -> bool {
    pool.as_ref().ok().is_none_or(|hosts| hosts.binary_search(&host).is_ok())
}

/// Also has the workloads looked at again when the drain runs out.
pub(super) fn is_drained(cx: &mut Context, hosts: &Hosts, host: HostId) -> bool {
    let drain = hosts.registry.drain_of(host, cx.now.wall);
    if let Some(until) = drain.and_then(|it| it.until) {
        cx.wake_within(Timer::DrainEnded, until.ms_since(cx.now.wall) + 1);
    }
    drain.is_some()
}
