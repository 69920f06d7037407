//! Dominant resource fairness: room goes to the user whose largest share of any one resource is the least.
//! Among one user's batches, it goes by the same rule.

use std::collections::{BTreeMap, BTreeSet};

use covey_workload::Resources;

/// Each turn costs a look at every host, so turns grow. One has at most this fraction of what has been placed before it.
const PLACED_PER_TURN: u32 = 8;

/// A batch of one band.
pub struct Contender {
    pub user: String,
    /// What one instance counts as.
    pub weight: Resources,
    pub running: u32,
    pub waiting: u32,
}

/// One round of the queue.
pub struct FairShare {
    capacity: Resources,
    /// Oldest first.
    contenders: Vec<Contender>,
    users: BTreeMap<String, User>,
    placed: u32,
}

#[derive(Default)]
struct User {
    held: Resources,
    /// The share and the place of each of their contenders that waits.
    waiting: BTreeSet<(u64, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// Its place among the contenders.
    pub contender: usize,
    pub count: u32,
}

impl FairShare {
    pub fn new(capacity: Resources, contenders: Vec<Contender>) -> Self {
        let mut users = BTreeMap::<_, User>::new();
        for (place, it) in contenders.iter().enumerate() {
            let (user, held) =
                (users.entry(it.user.clone()).or_default(), it.weight.times(it.running));
            user.held.add(&held);
            user.waiting.extend((it.waiting > 0).then(|| (share(&held, &capacity), place)));
        }
        users.retain(|_, user| !user.waiting.is_empty());
        Self { capacity, contenders, users, placed: 0 }
    }

    /// `None` once nothing waits that could fit.
    pub fn next_turn(&self) -> Option<Turn> {
        let first_of =
            |user: &User| Some((share(&user.held, &self.capacity), *user.waiting.first()?));
        let (_, (_, contender)) = self.users.values().filter_map(first_of).min()?;
        let is_alone = self.users.values().flat_map(|it| &it.waiting).nth(1).is_none();
        let most = if is_alone { u32::MAX } else { (self.placed / PLACED_PER_TURN).max(1) };
        Some(Turn { contender, count: most.min(self.contenders[contender].waiting) })
    }

    /// A contender that has placed fewer than its turn allowed gets no further turn.
    pub fn note_placed(&mut self, turn: Turn, placed: u32) {
        let it = &mut self.contenders[turn.contender];
        let user = self.users.entry(it.user.clone()).or_default();
        let rank =
            |it: &Contender| (share(&it.weight.times(it.running), &self.capacity), turn.contender);
        user.waiting.remove(&rank(it));
        it.running += placed;
        it.waiting = if placed < turn.count { 0 } else { it.waiting - placed };
        user.waiting.extend((it.waiting > 0).then(|| rank(it)));
        user.held.add(&it.weight.times(placed));
        self.placed += placed;
    }
}

/// The bits of a number that is not negative sort as the number does.
fn share(held: &Resources, capacity: &Resources) -> u64 {
    held.dominant_share(capacity).to_bits()
}

#[cfg(test)]
mod tests {
    use covey_workload::Offer;

    use super::*;

    /// Fills one machine, and returns how many instances each batch has.
    fn fill(capacity: &str, batches: &[(&str, &str)]) -> Vec<u32> {
        let resources = |text: &str| text.parse::<Offer>().unwrap().resources;
        let contender = |&(user, weight): &(&str, &str)| Contender {
            user: user.into(),
            weight: resources(weight),
            running: 0,
            waiting: 1000,
        };
        let mut free = resources(capacity);
        let mut round = FairShare::new(free.clone(), batches.iter().map(contender).collect());
        while let Some(turn) = round.next_turn() {
            let weight = &round.contenders[turn.contender].weight;
            let placed = (1..=turn.count)
                .take_while(|&count| weight.times(count).is_within(&free))
                .count() as u32;
            free = free.beyond(&weight.times(placed));
            round.note_placed(turn, placed);
        }
        round.contenders.iter().map(|it| it.running).collect()
    }

    #[test]
    fn users_get_equal_shares_of_what_each_needs_most() {
        let batches = [("ann", "cpus=1 memory=8GB"), ("bob", "cpus=4 memory=1GB")];
        assert_eq!(fill("cpus=20 memory=40GB", &batches), [4, 4]);
    }

    #[test]
    fn a_user_gains_nothing_by_having_more_batches() {
        let batches = [("ann", "cpus=1"), ("ann", "cpus=1"), ("ann", "cpus=1"), ("bob", "cpus=1")];
        assert_eq!(fill("cpus=12", &batches), [2, 2, 2, 6]);
    }
}
