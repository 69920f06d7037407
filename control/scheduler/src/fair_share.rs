//! Dominant resource fairness: room goes to the user whose largest share of any one resource is the least.
//! Among one user's batches, it goes by the same rule.

use std::collections::BTreeMap;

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
    held_by_user: BTreeMap<String, Resources>,
    placed: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// Its place among the contenders.
    pub contender: usize,
    pub count: u32,
}

impl FairShare {
    pub fn new(capacity: Resources, contenders: Vec<Contender>) -> Self {
        let mut held_by_user = BTreeMap::<_, Resources>::new();
        for it in &contenders {
            held_by_user.entry(it.user.clone()).or_default().add(&it.weight.times(it.running));
        }
        Self { capacity, contenders, held_by_user, placed: 0 }
    }

    /// `None` once nothing waits that could fit.
    pub fn next_turn(&self) -> Option<Turn> {
        let waiting = || self.contenders.iter().enumerate().filter(|(_, it)| it.waiting > 0);
        // The bits of a number that is not negative sort as the number does.
        let share = |held: &Resources| held.dominant_share(&self.capacity).to_bits();
        let (contender, Contender { waiting: count, .. }) = waiting().min_by_key(|(_, it)| {
            (share(&self.held_by_user[&it.user]), share(&it.weight.times(it.running)))
        })?;
        let is_alone = waiting().nth(1).is_none();
        let most = if is_alone { u32::MAX } else { (self.placed / PLACED_PER_TURN).max(1) };
        Some(Turn { contender, count: most.min(*count) })
    }

    /// A contender that has placed fewer than its turn allowed gets no further turn.
    pub fn note_placed(&mut self, turn: Turn, placed: u32) {
        let it = &mut self.contenders[turn.contender];
        it.running += placed;
        it.waiting = if placed < turn.count { 0 } else { it.waiting - placed };
        self.held_by_user.entry(it.user.clone()).or_default().add(&it.weight.times(placed));
        self.placed += placed;
    }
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
