//! The fleet's endpoints, as the leader has last given them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use covey_wire::{Generation, NameChange, NameChanges};
use covey_workload::{InstanceId, Ports};
use serde::{Deserialize, Serialize};

pub(super) type Endpoint = (IpAddr, Ports);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct NameTable {
    /// Absent until the leader has first sent all endpoints.
    generation: Option<Generation>,
    /// An index has two instances while one takes the other's place.
    workloads: BTreeMap<String, BTreeMap<u32, BTreeMap<InstanceId, Endpoint>>>,
    #[serde(skip)]
    held: Option<NameChanges>,
}

impl NameTable {
    pub(super) fn is_known(&self) -> bool {
        self.generation.is_some()
    }

    /// The newest healthy instance of each index.
    pub(super) fn endpoints(&self, workload: &str) -> impl Iterator<Item = (u32, &Endpoint)> {
        self.workloads
            .get(workload)
            .into_iter()
            .flatten()
            .filter_map(|(&index, instances)| Some((index, instances.values().next_back()?)))
    }

    pub(super) fn endpoint(&self, workload: &str, index: u32) -> Option<&Endpoint> {
        self.workloads.get(workload)?.get(&index)?.values().next_back()
    }

    pub(super) fn apply(&mut self, mut page: NameChanges) {
        if Some(page.generation) <= self.held.as_ref().map(|it| it.generation).max(self.generation)
        {
            return;
        }
        if let Some(mut earlier) = self.held.take().filter(|_| !page.starts_afresh) {
            earlier.changes.append(&mut page.changes);
            page = NameChanges {
                starts_afresh: earlier.starts_afresh,
                changes: earlier.changes,
                ..page
            };
        }
        if page.has_more {
            self.held = Some(page);
            return;
        }
        if page.starts_afresh {
            self.workloads.clear();
        }
        self.generation = Some(page.generation);
        for NameChange { workload, index, instance, endpoint } in page.changes {
            let indices = self.workloads.entry(workload.clone()).or_default();
            let instances = indices.entry(index).or_default();
            match endpoint.and_then(|(ip, ports)| Some((ip.parse().ok()?, ports))) {
                Some(endpoint) => instances.insert(instance, endpoint),
                None => instances.remove(&instance),
            };
            if instances.is_empty() && indices.remove(&index).is_some() && indices.is_empty() {
                self.workloads.remove(&workload);
            }
        }
    }
}
