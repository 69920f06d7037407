//! What a host has, and how much of it has been promised.

use std::collections::BTreeSet;

use covey_workload::{InstanceSpec, Offer, Resources};

use crate::Rejection;

/// What one instance takes of its host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub resources: Resources,
    /// The ports whose numbers are fixed. The host chooses the others.
    pub ports: BTreeSet<u16>,
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// It may have shrunk below what has been promised.
    pub offer: Offer,
    pub promised: Demand,
    pub instances: u32,
}

impl Demand {
    pub fn of(spec: &InstanceSpec) -> Self {
        Self { resources: spec.resources(), ports: spec.fixed_ports() }
    }

    /// What this takes of a host on which it replaces `old`.
    pub fn beyond(&self, old: &Self) -> Self {
        Self { resources: self.resources.beyond(&old.resources), ports: &self.ports - &old.ports }
    }
}

impl Machine {
    /// A host's whole assignment is one message.
    pub const MAX_INSTANCES: u32 = 1000;

    pub fn promise(&mut self, demand: &Demand) {
        self.promised.resources.add(&demand.resources);
        self.promised.ports.extend(&demand.ports);
        self.instances += 1;
    }

    pub fn free(&self) -> Resources {
        self.offer.resources.beyond(&self.promised.resources)
    }

    /// Returns how many such instances fit, which is at least one.
    pub fn room_for(&self, demand: &Demand) -> Result<u32, Rejection> {
        let (offered, promised, wanted) =
            (&self.offer.resources, &self.promised.resources, &demand.resources);
        if wanted.memory_bytes > 0 && self.offer.cannot_limit_memory {
            return Err(Rejection::NoCgroups);
        }
        let mut room = u64::from(Self::MAX_INSTANCES.saturating_sub(self.instances));
        let mut has_room = |offered: u64, promised: u64, wanted: u64| {
            let fitting = offered.saturating_sub(promised).checked_div(wanted).unwrap_or(u64::MAX);
            room = room.min(fitting);
            fitting > 0
        };
        for (name, &units) in &wanted.named {
            if !has_room(offered.units(name).into(), promised.units(name).into(), units.into()) {
                return Err(Rejection::Lacks(name.clone()));
            }
        }
        if !has_room(offered.memory_bytes, promised.memory_bytes, wanted.memory_bytes) {
            return Err(Rejection::Lacks("memory".into()));
        }
        if !has_room(offered.millicpus, promised.millicpus, wanted.millicpus) {
            return Err(Rejection::Lacks("CPU".into()));
        }
        match demand.ports.intersection(&self.promised.ports).next() {
            Some(&port) => Err(Rejection::PortTaken(port)),
            None if room == 0 => Err(Rejection::TooManyInstances),
            None if demand.ports.is_empty() => Ok(room as u32),
            None => Ok(1),
        }
    }
}
