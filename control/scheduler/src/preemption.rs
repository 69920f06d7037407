//! The least that must stop on a host for an instance of a higher band to fit.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use covey_workload::{InstanceId, Priority};

use crate::{Demand, Machine};

/// `machine` has been promised each of `candidates`. Takes from the lowest band first, and then spares each victim that
/// turns out not to be needed. If nothing makes enough room, it takes all that help.
pub(crate) fn choose_victims(
    mut machine: Machine,
    wanted: &Demand,
    mut candidates: BTreeMap<InstanceId, (Priority, Demand)>,
) -> Vec<InstanceId> {
    let mut victims = Vec::new();
    while let before = shortfall(&machine, wanted)
        && before > 0
    {
        let rank = |(&id, (priority, demand)): (&InstanceId, &(Priority, Demand))| {
            let mut without = machine.clone();
            without.withdraw(demand);
            let left = shortfall(&without, wanted);
            let size = (demand.weight().dominant_share(&machine.offer.resources) * 1e6) as u64;
            // Of equal ones, the newest loses the least work.
            (left < before).then_some((Reverse(*priority), left, size, Reverse(id)))
        };
        let best = candidates.iter().filter_map(rank).min();
        let Some((id, (_, demand))) = best.and_then(|(.., id)| candidates.remove_entry(&id.0))
        else {
            break;
        };
        machine.withdraw(&demand);
        victims.push((id, demand));
    }
    let least = shortfall(&machine, wanted);
    let is_needed = |(_, demand): &(InstanceId, Demand)| {
        machine.promise(demand);
        let is_needed = shortfall(&machine, wanted) > least;
        if is_needed {
            machine.withdraw(demand);
        }
        is_needed
    };
    victims.into_iter().rev().filter(is_needed).map(|(id, _)| id).collect()
}

/// How much the machine lacks, in millionths of each thing that is wanted. It is zero only if the demand fits.
fn shortfall(machine: &Machine, wanted: &Demand) -> u128 {
    let lack = |offered: u64, promised: u64, wanted: u64| match wanted {
        0 => 0,
        _ => (u128::from((promised + wanted).saturating_sub(offered)) * 1_000_000)
            .div_ceil(wanted.into()),
    };
    let (offered, promised) = (&machine.offer.resources, &machine.promised.resources);
    let named = wanted.resources.named.iter().map(|(name, &units)| {
        lack(offered.units(name).into(), promised.units(name).into(), units.into())
    });
    let ports = wanted.ports.intersection(&machine.promised.ports).map(|_| lack(1, 1, 1));
    lack(offered.millicpus, promised.millicpus, wanted.resources.millicpus)
        + lack(offered.memory_bytes, promised.memory_bytes, wanted.resources.memory_bytes)
        + lack(machine.offered_slots(), machine.promised.slots.into(), wanted.slots.into())
        + lack(Machine::MAX_INSTANCES.into(), machine.instances.into(), 1)
        + named.chain(ports).sum::<u128>()
}
