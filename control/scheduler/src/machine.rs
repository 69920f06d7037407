//! What a host has, and how much of it has been promised.

use std::collections::BTreeSet;

use covey_workload::{InstanceSpec, Offer, Resources};

use crate::Rejection;

const MILLICPUS_PER_SLOT: u64 = 100;
/// A host whose CPUs are all taken still gets on with such a batch.
const MIN_SLOTS: u64 = 4;

/// What one instance takes of its host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub resources: Resources,
    /// The ports whose numbers are fixed. The host chooses the others.
    pub ports: BTreeSet<u16>,
    /// A batch's instance that asks for no CPUs takes a slot, or a host would start a whole batch at once.
    pub slots: u32,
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
        let resources = spec.resources();
        let slots = u32::from(spec.runs_once && resources.millicpus == 0);
        Self { resources, ports: spec.fixed_ports(), slots }
    }

    /// Its resources, with a slot as the CPU that it stands for.
    pub fn weight(&self) -> Resources {
        let millicpus = self.resources.millicpus + u64::from(self.slots) * MILLICPUS_PER_SLOT;
        Resources { millicpus, ..self.resources.clone() }
    }

    /// What this takes of a host on which it replaces `old`.
    pub fn beyond(&self, old: &Self) -> Self {
        Self {
            resources: self.resources.beyond(&old.resources),
            ports: &self.ports - &old.ports,
            slots: self.slots,
        }
    }
}

impl Machine {
    /// A host's whole assignment is one message.
    pub const MAX_INSTANCES: u32 = 1000;

    pub fn promise(&mut self, demand: &Demand) {
        self.promised.resources.add(&demand.resources);
        self.promised.ports.extend(&demand.ports);
        self.promised.slots += demand.slots;
        self.instances += 1;
    }

    /// Undoes [`Self::promise`].
    pub(crate) fn withdraw(&mut self, demand: &Demand) {
        let slots = self.promised.slots.saturating_sub(demand.slots);
        self.promised = Demand { slots, ..self.promised.beyond(demand) };
        self.instances = self.instances.saturating_sub(1);
    }

    pub(crate) fn offered_slots(&self) -> u64 {
        (self.offer.resources.millicpus / MILLICPUS_PER_SLOT).max(MIN_SLOTS)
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
        if !has_room(offered.millicpus, promised.millicpus, wanted.millicpus)
            || !has_room(self.offered_slots(), self.promised.slots.into(), demand.slots.into())
        {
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
