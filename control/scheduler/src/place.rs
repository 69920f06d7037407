//! Chooses hosts for any number of equal instances, in one evaluation of each host.
//!
//! A host is chosen by these, in order: the fewest of the workload's instances in its domains, the fewest preferences
//! missed, the fewest of those instances on the host itself, the fewest bands preempted, its score,
//! and whether it holds the artifacts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use covey_types::HostId;

use crate::score::score;
use crate::{Demand, FreeRoom, Machine};

/// A request that may sample stops at this many hosts that fit, and twice as many as it has instances.
const SAMPLE_HOSTS: usize = 2000;

pub struct Request<'a> {
    pub demand: &'a Demand,
    pub count: usize,
    /// For each key that the workload is spread over, how many of its instances each value has.
    pub instances_by_domain: Vec<BTreeMap<&'a str, u32>>,
    /// The candidates come in a random order, and it has no spread or preference that a sample could miss.
    pub may_sample: bool,
    pub stacking: Stacking,
}

/// When a host gets more than one of a workload's instances.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stacking {
    Never,
    /// Once every host that fits has as many, even if that takes a preemption.
    Last,
    /// Like [`Self::Last`], but nothing is preempted while any host has free room.
    BeforePreempting,
}

pub struct Candidate<'a> {
    pub host: HostId,
    pub machine: &'a Machine,
    pub free_room: FreeRoom,
    /// The host's value of each key that the workload is spread over.
    pub domains: Vec<&'a str>,
    pub missed_preferences: u32,
    /// How many of the workload's instances it has.
    pub siblings: u32,
    pub has_artifacts: bool,
}

/// A candidate that fits, with what it has been given so far.
struct Fitting<'a> {
    candidate: Candidate<'a>,
    room: u32,
    placed: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    missed_preferences: u32,
    /// The same as `bands_preempted` if that counts for more than `siblings`, and else zero.
    avoidable_preemptions: usize,
    siblings: u32,
    bands_preempted: usize,
    score: i64,
    lacks_artifacts: bool,
    instances: u32,
    /// The host's place among those that fit.
    position: usize,
}

/// The hosts that have the same domains, with the best on top.
struct Group<'a> {
    domains: Vec<&'a str>,
    ranks: BinaryHeap<Reverse<Rank>>,
}

/// Returns a host for each instance, for as many as fit.
pub fn place<'a>(
    mut request: Request<'a>,
    candidates: impl Iterator<Item = Candidate<'a>>,
) -> Vec<HostId> {
    let Request { demand, stacking, .. } = request;
    let most = if request.may_sample { SAMPLE_HOSTS + 2 * request.count } else { usize::MAX };
    let fit = |candidate: Candidate<'a>| {
        let room = match (stacking, candidate.machine.room_for(demand).ok()?) {
            (Stacking::Never, _) if candidate.siblings > 0 => return None,
            (Stacking::Never, _) => 1,
            (_, room) => room,
        };
        Some(Fitting { room, candidate, placed: 0 })
    };
    let mut hosts = Vec::from_iter(candidates.filter_map(fit).take(most));

    let mut by_domains = BTreeMap::<_, BinaryHeap<_>>::new();
    for (position, host) in hosts.iter_mut().enumerate() {
        let rank = host.rank(demand, stacking, position);
        by_domains
            .entry(std::mem::take(&mut host.candidate.domains))
            .or_default()
            .push(Reverse(rank));
    }
    let mut groups =
        Vec::from_iter(by_domains.into_iter().map(|(domains, ranks)| Group { domains, ranks }));
    let mut queue = BinaryHeap::from_iter(
        groups.iter().enumerate().filter_map(|(number, group)| group.entry(&request, number)),
    );

    let mut chosen = Vec::new();
    while chosen.len() < request.count
        && let Some(queued @ Reverse((_, rank, number))) = queue.pop()
    {
        let group = &mut groups[number];
        // A placement in another group may have filled a domain of this one. Its entry can then only have got worse.
        if group.entry(&request, number) == Some(queued) {
            let host = &mut hosts[rank.position];
            chosen.push(host.candidate.host);
            host.placed += 1;
            group.ranks.pop();
            group.ranks.extend(
                (host.placed < host.room)
                    .then(|| Reverse(host.rank(demand, stacking, rank.position))),
            );
            for (counts, domain) in request.instances_by_domain.iter_mut().zip(&group.domains) {
                *counts.entry(domain).or_default() += 1;
            }
        }
        queue.extend(group.entry(&request, number));
    }
    chosen
}

impl Fitting<'_> {
    fn rank(&self, demand: &Demand, stacking: Stacking, position: usize) -> Rank {
        let Candidate { machine, missed_preferences, siblings, has_artifacts, .. } = self.candidate;
        let is_free_of_cost = demand.resources == Default::default();
        let bands_preempted = self.candidate.free_room.bands_preempted(self.placed);
        Rank {
            missed_preferences,
            avoidable_preemptions: if stacking == Stacking::BeforePreempting {
                bands_preempted
            } else {
                0
            },
            bands_preempted,
            siblings: siblings + self.placed,
            score: if is_free_of_cost { 0 } else { score(machine, &demand.resources, self.placed) },
            lacks_artifacts: !has_artifacts,
            instances: machine.instances + self.placed,
            position,
        }
    }
}

impl Group<'_> {
    /// `None` once all its hosts are full.
    fn entry(&self, request: &Request, number: usize) -> Option<Reverse<(u32, Rank, usize)>> {
        let counts = request.instances_by_domain.iter().zip(&self.domains);
        let crowding = counts.filter_map(|(counts, domain)| counts.get(domain)).sum();
        Some(Reverse((crowding, self.ranks.peek()?.0, number)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(offer: &str) -> Machine {
        Machine { offer: offer.parse().unwrap(), ..Machine::default() }
    }

    fn demand(resources: &str) -> Demand {
        Demand { resources: machine(resources).offer.resources, ..Demand::default() }
    }

    /// Each host is in the rack of its letter, and a capital one misses a preference. Returns how many each gets.
    fn spread(machines: &[Machine], racks: &str, demand: &Demand, count: usize) -> Vec<usize> {
        let lower = racks.to_ascii_lowercase();
        let candidates = machines.iter().enumerate().map(|(at, machine)| Candidate {
            host: HostId(at as u32),
            machine,
            free_room: FreeRoom::UNLIMITED,
            domains: Vec::from_iter(lower.get(at..=at)),
            missed_preferences: u32::from(lower.get(at..=at) != racks.get(at..=at)),
            siblings: 0,
            has_artifacts: false,
        });
        let chosen = place(
            Request {
                demand,
                count,
                instances_by_domain: vec![BTreeMap::new()],
                may_sample: false,
                stacking: Stacking::Last,
            },
            candidates,
        );
        (0..machines.len())
            .map(|at| chosen.iter().filter(|host| host.0 == at as u32).count())
            .collect()
    }

    #[test]
    fn spread_comes_before_preferences_and_those_before_the_spread_over_hosts() {
        let (machines, demand) = (vec![machine("cpus=8"); 4], demand("cpus=1"));
        assert_eq!(spread(&machines, "", &demand, 4), [1, 1, 1, 1]);
        assert_eq!(spread(&machines, "aaab", &demand, 6), [1, 1, 1, 3]);
        assert_eq!(spread(&machines, "aAAB", &demand, 6), [3, 0, 0, 3]);
    }

    #[test]
    fn an_instance_without_gpus_leaves_them_usable() {
        let machines = [machine("cpus=8 memory=8GB gpu=2"), machine("cpus=32 memory=32GB")];
        assert_eq!(spread(&machines, "", &demand("cpus=8 memory=8GB"), 1), [0, 1]);
    }

    #[test]
    fn no_host_is_promised_more_than_it_has_and_none_is_passed_over() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = |most: u32| {
            format!(
                "cpus={} memory={}GB gpu={}",
                random.u32(..most),
                random.u32(1..most),
                random.u32(..most / 2)
            )
        };
        for _ in 0..100 {
            let mut machines = Vec::from_iter((0..5).map(|_| machine(&draw(16))));
            for _ in 0..10 {
                let demand = demand(&draw(4));
                let counts = spread(&machines, "aabbc", &demand, 4);
                for (machine, &count) in machines.iter_mut().zip(&counts) {
                    (0..count).for_each(|_| machine.promise(&demand));
                    assert!(machine.promised.resources.is_within(&machine.offer.resources));
                }
                assert!(
                    counts.iter().sum::<usize>() == 4
                        || machines.iter().all(|it| it.room_for(&demand).is_err())
                );
            }
        }
    }
}
