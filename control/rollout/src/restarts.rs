//! The order in which agents restart, so that none loses its way to the master while it is on trial.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use covey_spec::Amount;
use covey_tree::topology::{Topology, TreePosition};
use covey_types::HostId;

/// Gives the hosts in order, and the size of each wave. Ordinary hosts go first, by `batch`, which is
/// not empty. Relays follow from the deepest zones up, and no wave has two of one zone.
pub fn order_restarts(
    topology: &Topology,
    hosts: &[(HostId, TreePosition)],
    batch: &[Amount],
) -> (Vec<HostId>, Vec<Amount>) {
    let (mut groups, mut turns) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for &(host, position) in hosts {
        let place = position.is_relay.then(|| {
            let turn = *turns.entry(position.zone).and_modify(|it| *it += 1).or_insert(0u32);
            (Reverse((topology.way_to(position).len(), position.zone != 0)), turn)
        });
        groups.entry(place).or_default().push(host);
    }
    let mut waves = Vec::new();
    for group in groups.values() {
        let mut left = group.len() as u32;
        while left > 0 {
            let wanted = batch[waves.len().min(batch.len() - 1)].of(hosts.len() as u32);
            let size = (wanted.ceil() as u32).clamp(1, left);
            waves.push(Amount::Hosts(size));
            left -= size;
        }
    }
    (groups.into_values().flatten().collect(), waves)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relays_go_last_the_deepest_first_and_one_of_a_zone_at_a_time() {
        let text = "[zone.a]\nrelays = 'h[1-2]'\n[zone.b]\nparent = 'a'\nrelays = 'h3'\n[zone.c]\nrelays = 'h4'";
        let topology: Topology = text.parse().unwrap();
        let hosts = Vec::from_iter(
            (1..=8).map(|it| (HostId(it), topology.position_of(&format!("h{it}"), &[]))),
        );
        let (order, waves) =
            order_restarts(&topology, &hosts, &[Amount::Hosts(1), Amount::Percent(100.0)]);
        assert_eq!(order, [5, 6, 7, 8, 3, 1, 4, 2].map(HostId));
        assert_eq!(waves, [1, 3, 1, 2, 1].map(Amount::Hosts));
    }
}
