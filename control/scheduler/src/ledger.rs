//! All that has been promised of one host, and how much of the host each band therefore sees.
//!
//! Production sees only its own requests. The lower bands see production's reservations, which may be far less, and
//! the requests of their own band and those above.

use std::collections::BTreeMap;

use covey_workload::{InstanceId, Load, Offer, Priority, Resources};

use crate::preemption::choose_victims;
use crate::{Demand, Machine, Rejection};

/// Whose room an instance takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Room {
    #[default]
    Host,
    /// It takes the host's room, and holds it for the reservation of this name.
    Holds(String),
    Inside(String),
}

/// What an instance that has not ended takes of its host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    pub priority: Priority,
    pub demand: Demand,
    pub room: Room,
    /// It is a batch's, so its room will come free.
    pub runs_once: bool,
    /// What its host expects it to need, once that is known.
    pub reserved: Option<Load>,
    pub is_stopping: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    claims: BTreeMap<InstanceId, Claim>,
    /// The host as production, batch and best-effort work see it. The last has all claims.
    views: [Machine; 3],
    /// The room that each reservation holds here, as if it were a host.
    reservations: BTreeMap<String, Machine>,
}

/// How many equal instances fit without any preemption, and how many if only best-effort work is preempted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeRoom(pub [u32; 2]);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Preemption {
    pub victims: Vec<InstanceId>,
    /// Those that are stopping already, and whose room is needed.
    pub awaited: Vec<InstanceId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// By all bands. It is more than the offer while anything is lent.
    pub requested: Load,
    /// What production has requested, and is not expected to need.
    pub reclaimed: Load,
    /// The part of that which the lower bands have been given.
    pub lent: Load,
}

impl FreeRoom {
    pub const UNLIMITED: Self = Self([u32::MAX; 2]);

    /// From how many bands the next instance preempts, once `placed` have been placed.
    pub(crate) fn bands_preempted(self, placed: u32) -> usize {
        self.0.iter().filter(|&&room| placed >= room).count()
    }
}

impl Claim {
    /// What it takes of the host itself, as a band sees it.
    fn seen_by(&self, view: usize) -> Option<Demand> {
        let mut demand = self.demand.clone();
        let resources = &mut demand.resources;
        match (&self.room, self.reserved) {
            _ if view < view_of(self.priority) => return None,
            (Room::Inside(_), _) => (*resources, demand.slots) = (Resources::default(), 0),
            (Room::Host, Some(reserved)) if self.priority.is_preemptible() => {
                // An instance with no limit on its memory may use more than it has asked for.
                resources.memory_bytes = resources.memory_bytes.max(reserved.memory_bytes);
            }
            (Room::Host, Some(reserved)) if view > 0 => {
                resources.millicpus = resources.millicpus.min(reserved.millicpus);
                resources.memory_bytes = resources.memory_bytes.min(reserved.memory_bytes);
            }
            (Room::Host | Room::Holds(_), _) => {}
        }
        Some(demand)
    }
}

impl Ledger {
    pub fn offer(&self) -> &Offer {
        &self.views[0].offer
    }

    pub fn set_offer(&mut self, offer: Offer) {
        if offer != *self.offer() {
            self.views.iter_mut().for_each(|view| view.offer = offer.clone());
            self.recount();
        }
    }

    pub fn claim(&self, id: InstanceId) -> Option<&Claim> {
        self.claims.get(&id)
    }

    /// Replaces any claim that the instance had.
    pub fn insert(&mut self, id: InstanceId, claim: Claim) {
        let old = self.claims.remove(&id);
        if claim.room == Room::Host && old.is_none() && self.reservations.is_empty() {
            promise(&mut self.views, &claim);
            self.claims.insert(id, claim);
        } else {
            let has_changed = old.as_ref() != Some(&claim);
            self.claims.insert(id, claim);
            if has_changed {
                self.recount();
            }
        }
    }

    pub fn remove(&mut self, id: InstanceId) {
        if self.claims.remove(&id).is_some() {
            self.recount();
        }
    }

    /// Returns whether the lower bands have gained room.
    pub fn set_reserved(&mut self, all: impl IntoIterator<Item = (InstanceId, Load)>) -> bool {
        let before = self.views[2].promised.resources.clone();
        for (id, reserved) in all {
            self.claims.get_mut(&id).into_iter().for_each(|it| it.reserved = Some(reserved));
        }
        self.recount();
        !before.is_within(&self.views[2].promised.resources)
    }

    /// The machine that such an instance must fit. It lacks all that the instance may preempt.
    pub fn machine_for(&self, claim: &Claim) -> Result<&Machine, Rejection> {
        match &claim.room {
            Room::Inside(name) => self.reservations.get(name).ok_or(Rejection::NoReservation),
            Room::Host | Room::Holds(_) => Ok(&self.views[view_of(claim.priority)]),
        }
    }

    pub fn free_room(&self, claim: &Claim) -> FreeRoom {
        match claim.room {
            Room::Inside(_) => FreeRoom::UNLIMITED,
            _ => FreeRoom([2, 1].map(|view| self.views[view].room_for(&claim.demand).unwrap_or(0))),
        }
    }

    /// Whether such an instance will fit once the batches here have ended.
    pub fn will_fit(&self, claim: &Claim) -> bool {
        let mut lasting = self.clone();
        lasting.claims.retain(|_, it| !it.runs_once && !it.is_stopping);
        lasting.recount();
        lasting.machine_for(claim).is_ok_and(|it| it.room_for(&claim.demand).is_ok())
    }

    /// What must stop for an instance that fits [`Self::machine_for`].
    pub fn preemption_for(&self, claim: &Claim) -> Preemption {
        let Some(wanted) = claim.seen_by(2).filter(|it| self.views[2].room_for(it).is_err()) else {
            return Preemption::default();
        };
        let lower = |is_stopping: bool| {
            let lower = self.claims.iter().filter(|(_, it)| {
                it.is_stopping == is_stopping && view_of(it.priority) > view_of(claim.priority)
            });
            BTreeMap::from_iter(
                lower.filter_map(|(&id, it)| Some((id, (it.priority, it.seen_by(2)?)))),
            )
        };
        let (running, stopping) = (lower(false), lower(true));
        let (mut later, mut without_victims) = (self.views[2].clone(), self.views[2].clone());
        stopping.values().for_each(|(_, demand)| later.withdraw(demand));
        let victims = choose_victims(later, &wanted, running.clone());
        victims.iter().for_each(|id| without_victims.withdraw(&running[id].1));
        Preemption { victims, awaited: choose_victims(without_victims, &wanted, stopping) }
    }

    pub fn totals(&self) -> Totals {
        let production = Load::of(&self.views[0].promised.resources);
        let lower = || self.claims.values().filter(|it| it.priority.is_preemptible());
        let idle = |claim: &Claim| {
            let seen = Load::of(&claim.seen_by(0)?.resources);
            Some(seen.zip(Load::of(&claim.seen_by(2)?.resources), u64::saturating_sub))
        };
        let lower_requests = lower().map(|it| Load::of(&it.demand.resources)).sum::<Load>();
        let unrequested = Load::of(&self.offer().resources).zip(production, u64::saturating_sub);
        let reclaimed = self.claims.values().filter_map(idle).sum();
        Totals {
            requested: production.zip(lower_requests, u64::saturating_add),
            reclaimed,
            lent: lower_requests.zip(unrequested, u64::saturating_sub).zip(reclaimed, u64::min),
        }
    }

    fn recount(&mut self) {
        for view in &mut self.views {
            (view.promised, view.instances) = Default::default();
        }
        self.reservations.clear();
        for claim in self.claims.values() {
            promise(&mut self.views, claim);
            let (Room::Holds(name) | Room::Inside(name)) = &claim.room else { continue };
            let reservation = self.reservations.entry(name.clone()).or_default();
            match claim.room {
                Room::Inside(_) => reservation.promise(&claim.demand),
                _ => reservation.offer.resources.add(&claim.demand.resources),
            }
        }
        for reservation in self.reservations.values() {
            // An instance may outlast the room that was held for it, as when it has nowhere to move to.
            let excess = reservation.promised.resources.beyond(&reservation.offer.resources);
            self.views.iter_mut().for_each(|view| view.promised.resources.add(&excess));
        }
        let host = &self.views[0];
        let is_held = |name: &String| {
            self.claims
                .values()
                .any(|it| !it.is_stopping && matches!(&it.room, Room::Holds(own) if own == name))
        };
        self.reservations.retain(|name, reservation| {
            let resources = std::mem::take(&mut reservation.offer.resources);
            reservation.offer = Offer { resources, ..host.offer.clone() };
            (reservation.promised.ports, reservation.instances) =
                (host.promised.ports.clone(), host.instances);
            is_held(name)
        });
    }
}

fn promise(views: &mut [Machine; 3], claim: &Claim) {
    for (view, machine) in views.iter_mut().enumerate() {
        claim.seen_by(view).iter().for_each(|demand| machine.promise(demand));
    }
}

fn view_of(priority: Priority) -> usize {
    match priority {
        Priority::Monitoring | Priority::Production => 0,
        Priority::Batch => 1,
        Priority::BestEffort => 2,
    }
}

#[cfg(test)]
mod tests {
    use covey_types::JobId;
    use covey_workload::Priority::{Batch, BestEffort, Monitoring, Production};

    use super::*;

    fn claim(priority: Priority, cpus: u64) -> Claim {
        let resources = Resources { millicpus: cpus * 1000, ..Resources::default() };
        Claim { priority, demand: Demand { resources, ..Demand::default() }, ..Claim::default() }
    }

    /// A host of 8 CPUs, whose claims have the ids 1, 2, ….
    fn ledger(claims: impl IntoIterator<Item = Claim>) -> Ledger {
        let mut ledger = Ledger::default();
        ledger.set_offer("cpus=8".parse().unwrap());
        (1..).zip(claims).for_each(|(id, claim)| ledger.insert(JobId(id), claim));
        ledger
    }

    fn room(ledger: &Ledger, claim: &Claim) -> u32 {
        ledger.machine_for(claim).and_then(|it| it.room_for(&claim.demand)).unwrap_or(0)
    }

    fn victims(ledger: &Ledger, claim: Claim) -> Vec<u64> {
        ledger.preemption_for(&claim).victims.iter().map(|id| id.0).collect()
    }

    #[test]
    fn production_is_placed_against_requests_and_the_lower_bands_against_reservations() {
        let mut ledger = ledger([claim(Production, 6), claim(Batch, 1), claim(BestEffort, 1)]);
        let rooms =
            |ledger: &Ledger| [Monitoring, Batch, BestEffort].map(|it| room(ledger, &claim(it, 1)));
        assert_eq!(rooms(&ledger), [2, 1, 0]);
        assert!(ledger.set_reserved([(JobId(1), Load { millicpus: 2000, memory_bytes: 0 })]));
        assert_eq!(rooms(&ledger), [2, 5, 4]);
        ledger.insert(JobId(4), claim(Batch, 3));
        let Totals { requested, reclaimed, lent } = ledger.totals();
        assert_eq!([requested, reclaimed, lent].map(|it| it.millicpus), [11_000, 4000, 3000]);
    }

    #[test]
    fn preemption_takes_the_least_from_the_lowest_band() {
        let mut ledger =
            ledger([claim(Batch, 4), claim(Batch, 1), claim(Batch, 1), claim(BestEffort, 2)]);
        assert_eq!(victims(&ledger, claim(Production, 1)), [4]);
        assert_eq!(victims(&ledger, claim(Production, 3)), [3, 4]);
        assert_eq!(victims(&ledger, claim(Production, 4)), [1]);
        assert_eq!(victims(&ledger, claim(Batch, 2)), [4]);
        ledger.insert(JobId(1), Claim { is_stopping: true, ..claim(Batch, 4) });
        let preemption = ledger.preemption_for(&claim(Production, 3));
        assert_eq!(preemption, Preemption { victims: Vec::new(), awaited: vec![JobId(1)] });
        ledger.insert(JobId(2), Claim { is_stopping: true, ..claim(Batch, 1) });
        assert_eq!(ledger.preemption_for(&claim(Production, 3)).awaited, [JobId(1)]);
    }

    #[test]
    fn a_reservation_holds_its_room_used_or_not() {
        let holder = Claim {
            room: Room::Holds("pool".into()),
            reserved: Some(Load::default()),
            ..claim(Production, 5)
        };
        let inside = |cpus| Claim { room: Room::Inside("pool".into()), ..claim(Production, cpus) };
        let mut ledger = ledger([holder, inside(2)]);
        let rooms = |ledger: &Ledger| {
            [claim(Production, 1), claim(BestEffort, 1), inside(1)].map(|it| room(ledger, &it))
        };
        assert_eq!(rooms(&ledger), [3, 3, 3]);
        ledger.remove(JobId(1));
        assert_eq!(rooms(&ledger), [6, 6, 0]);
    }

    #[test]
    fn whatever_fits_its_band_fits_once_its_victims_have_stopped_and_each_of_them_is_needed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut ledger = ledger([]);
            for id in 1..20 {
                let new =
                    claim([Production, Batch, BestEffort][random.usize(..3)], random.u64(1..4));
                if room(&ledger, &new) == 0 {
                    continue;
                }
                let victims = victims(&ledger, new.clone());
                for (place, &victim) in victims.iter().enumerate() {
                    assert!(ledger.claims[&JobId(victim)].priority > new.priority);
                    assert_eq!(ledger.free_room(&new).0[0], 0, "victim {place} is not needed");
                    ledger.remove(JobId(victim));
                }
                assert!(ledger.free_room(&new).0[0] > 0);
                ledger.insert(JobId(id), new);
            }
        }
    }
}
