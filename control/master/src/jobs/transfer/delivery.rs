//! How far all hosts have got in a push with a window, whose source must hold each piece until they all have it.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::HostId;

#[derive(Default)]
pub(super) struct Delivery {
    /// How many of the first pieces each running host has, of those that have said.
    stored: BTreeMap<HostId, u32>,
    slowest_first: BTreeSet<(u32, HostId)>,
    delivered: u32,
}

impl Delivery {
    /// Reports may come late or twice.
    pub(super) fn handle_stored(&mut self, host: HostId, pieces: u32) {
        let known = self.stored.entry(host).or_default();
        self.slowest_first.remove(&(*known, host));
        *known = pieces.max(*known);
        self.slowest_first.insert((*known, host));
    }

    /// A host that has its result needs nothing more.
    pub(super) fn remove(&mut self, host: HostId) {
        if let Some(pieces) = self.stored.remove(&host) {
            self.slowest_first.remove(&(pieces, host));
        }
    }

    /// How many of the first pieces every host has.
    pub(super) fn delivered(&self) -> u32 {
        self.delivered
    }

    /// Returns whether more has been delivered. `open_hosts` have no result, and may not even have started.
    pub(super) fn advance(&mut self, open_hosts: u32) -> bool {
        let has_heard_all = self.stored.len() >= open_hosts as usize;
        match self.slowest_first.first() {
            Some(&(pieces, _)) if has_heard_all && pieces > self.delivered => {
                self.delivered = pieces;
                true
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slowest_host_without_a_result_decides_even_if_it_has_said_nothing() {
        let mut delivery = Delivery::default();
        delivery.handle_stored(HostId(1), 50);
        delivery.handle_stored(HostId(2), 20);
        delivery.handle_stored(HostId(2), 10);
        assert!(!delivery.advance(3));
        assert!(delivery.advance(2) && delivery.delivered() == 20);
        delivery.remove(HostId(2));
        assert!(delivery.advance(1) && delivery.delivered() == 50);
    }
}
