//! Introduces a swarm's hosts to their feeders, and the source to its takers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::rings::{RINGS, Rings};

/// A host's number in the fleet.
pub type Member = u32;
/// Hosts with equal values share a rack.
pub type Rack = u64;

/// More than [`RINGS`], so that a taker can pass its share of the file to all that it feeds.
const SOURCE_TAKERS: usize = 8;
/// Starved hosts become takers too, up to this many.
const MAX_SOURCE_TAKERS: usize = 32;
/// How many past feeders of a host are remembered, so as not to give them again.
const REMEMBERED: usize = 32;
/// A host is given up when it is starved and the source has failed to reach it this often.
const MAX_STRIKES: u8 = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Introduction {
    /// `host` should take from these, besides the feeders that it has.
    Feeders { host: Member, feeders: Vec<Member> },
    /// The source should dial `host` and feed it.
    Taker { host: Member },
    /// Neither peers nor the source can get pieces to `host`.
    CutOff { host: Member },
}

pub struct Tracker {
    rings: Rings,
    hosts: BTreeMap<Member, Host>,
    takers: BTreeSet<Member>,
    complete: BTreeSet<Member>,
    is_remote: bool,
    introductions: VecDeque<Introduction>,
}

#[derive(Default)]
struct Host {
    /// The feeders that it has been given, and the ring of each.
    given: VecDeque<(Member, usize)>,
    strikes: u8,
    /// What it held when it was last starved.
    starved_with_bytes: u64,
}

impl Tracker {
    pub fn new(seed: u64) -> Self {
        Self {
            rings: Rings::new(seed),
            hosts: BTreeMap::new(),
            takers: BTreeSet::new(),
            complete: BTreeSet::new(),
            is_remote: false,
            introductions: VecDeque::new(),
        }
    }

    /// Where the source is across a border, it feeds only the starved once any host here is complete.
    pub fn set_remote(&mut self, is_remote: bool) {
        self.is_remote = is_remote;
    }

    /// Adds hosts. Joining many at once gives the most even swarm.
    pub fn handle_join(&mut self, hosts: &[(Member, Option<Rack>)]) {
        let mut fresh = hosts.to_vec();
        fresh.retain(|(host, _)| {
            !self.hosts.contains_key(host) && self.hosts.insert(*host, Host::default()).is_none()
        });
        if fresh.is_empty() {
            return;
        }
        self.rings.insert(&fresh);
        let fed = fresh.iter().flat_map(|&(host, _)| self.rings.downstream(host));
        let touched: BTreeSet<_> = fresh.iter().map(|&(host, _)| host).chain(fed).collect();
        for host in touched {
            let feeders = (0..RINGS).filter_map(|ring| {
                self.rings.upstream(host, ring).next().map(|feeder| (feeder, ring))
            });
            self.give(host, feeders.collect());
        }
        self.add_takers();
    }

    /// A host has failed or gone. Those that it fed ask for another when they notice.
    pub fn handle_leave(&mut self, host: Member) {
        self.rings.remove(host);
        self.hosts.remove(&host);
        self.complete.remove(&host);
        self.takers.remove(&host);
        self.add_takers();
    }

    /// A host holds the whole file. It goes on feeding others.
    pub fn handle_complete(&mut self, host: Member) {
        self.complete.extend(self.hosts.contains_key(&host).then_some(host));
        self.takers.remove(&host);
    }

    /// `host` found `feeder` dead, slow or lying. Its word changes its own feeders only.
    pub fn handle_replace(&mut self, host: Member, feeder: Member) {
        let Some(Host { given, .. }) = self.hosts.get(&host) else { return };
        let Some(&(_, ring)) = given.iter().find(|&&(member, _)| member == feeder) else { return };
        let is_new = |candidate: &Member| given.iter().all(|(member, _)| member != candidate);
        let next = self.rings.upstream(host, ring).find(is_new);
        self.give(host, next.map(|feeder| (feeder, ring)).into_iter().collect());
    }

    /// Nothing is reaching `host`, which holds `done_bytes`.
    pub fn handle_starved(&mut self, host: Member, done_bytes: u64) {
        // While the source is feeding others, this may be a pause that peers will make good.
        let source_feeds = self.takers.iter().any(|taker| self.hosts[taker].strikes == 0);
        let Some(state) = self.hosts.get_mut(&host).filter(|_| !self.complete.contains(&host))
        else {
            return;
        };
        if std::mem::replace(&mut state.starved_with_bytes, done_bytes) != done_bytes {
            state.strikes = 0;
        }
        if state.strikes >= MAX_STRIKES && !source_feeds {
            return self.introductions.push_back(Introduction::CutOff { host });
        }
        // One that failed before may be back, so an earlier feeder can be drawn again.
        if let Some(feeder) = self.rings.random().filter(|&feeder| feeder != host) {
            state.given.retain(|&(member, _)| member != feeder);
            self.give(host, vec![(feeder, 0)]);
        }
        if self.takers.len() < MAX_SOURCE_TAKERS {
            self.add_taker(host);
        }
    }

    /// The source is listening, for the first time or again, and needs to hear of its takers.
    pub fn handle_source_attached(&mut self) {
        self.introductions.extend(self.takers.iter().map(|&host| Introduction::Taker { host }));
    }

    /// The source could not reach `host`, or its link there ended early.
    pub fn handle_taker_lost(&mut self, host: Member) {
        if self.takers.remove(&host) {
            self.hosts.entry(host).and_modify(|host| host.strikes = host.strikes.saturating_add(1));
            self.add_takers();
        }
    }

    pub fn poll_introduction(&mut self) -> Option<Introduction> {
        self.introductions.pop_front()
    }

    fn give(&mut self, host: Member, candidates: Vec<(Member, usize)>) {
        let Some(state) = self.hosts.get_mut(&host).filter(|_| !self.complete.contains(&host))
        else {
            return;
        };
        let mut feeders = Vec::new();
        for (feeder, ring) in candidates {
            if state.given.iter().all(|&(member, _)| member != feeder) {
                state.given.push_back((feeder, ring));
                feeders.push(feeder);
            }
        }
        state.given.drain(..state.given.len().saturating_sub(REMEMBERED));
        if !feeders.is_empty() {
            self.introductions.push_back(Introduction::Feeders { host, feeders });
        }
    }

    /// Tops up the source's takers, from hosts that it has not failed to reach.
    fn add_takers(&mut self) {
        let is_needed = !self.is_remote || self.complete.is_empty();
        let Some(start) = self.rings.random().filter(|_| is_needed) else { return };
        let wanted = SOURCE_TAKERS.saturating_sub(self.takers.len());
        // Random draws spread the takers out. The walk finds those that they miss in a small swarm.
        let mut candidates: Vec<_> =
            std::iter::repeat_with(|| self.rings.random()).take(wanted * 4).flatten().collect();
        candidates.extend(self.rings.upstream(start, 0).take(MAX_SOURCE_TAKERS).chain([start]));
        let goal = self.takers.len() + wanted;
        for host in candidates {
            let is_fit = !self.complete.contains(&host) && self.hosts[&host].strikes == 0;
            if self.takers.len() < goal && is_fit {
                self.add_taker(host);
            }
        }
    }

    fn add_taker(&mut self, host: Member) {
        if self.takers.insert(host) {
            self.introductions.push_back(Introduction::Taker { host });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Feeders = BTreeMap<Member, Vec<Member>>;

    fn joined(
        count: u32,
        rack_of: impl Fn(Member) -> Option<Rack>,
    ) -> (Tracker, Feeders, Vec<Member>) {
        let mut tracker = Tracker::new(count.into());
        tracker.handle_join(&(0..count).map(|host| (host, rack_of(host))).collect::<Vec<_>>());
        let (mut all, mut takers) = (Feeders::new(), Vec::new());
        while let Some(introduction) = tracker.poll_introduction() {
            match introduction {
                Introduction::Feeders { host, feeders } => drop(all.insert(host, feeders)),
                Introduction::Taker { host } => takers.push(host),
                Introduction::CutOff { .. } => panic!("a fresh host was cut off"),
            }
        }
        (tracker, all, takers)
    }

    #[test]
    fn every_host_feeds_as_many_as_feed_it() {
        for count in [16, 32, 100, 1000] {
            let (_, feeders, takers) = joined(count, |_| None);
            assert_eq!(takers.len(), SOURCE_TAKERS);
            for host in 0..count {
                let fed = feeders.values().filter(|feeders| feeders.contains(&host)).count();
                assert_eq!((feeders[&host].len(), fed), (RINGS, RINGS), "host {host} of {count}");
            }
        }
    }

    #[test]
    fn every_host_of_a_small_swarm_takes_from_the_source() {
        for count in 1..=SOURCE_TAKERS as u32 {
            let (_, feeders, takers) = joined(count, |_| None);
            assert_eq!(takers.len(), count as usize);
            assert!(feeders.iter().all(|(host, feeders)| !feeders.contains(host)));
        }
    }

    #[test]
    fn most_feeders_are_in_the_same_rack() {
        let (_, feeders, _) = joined(400, |host| Some((host % 10).into()));
        let pairs = feeders.iter().flat_map(|(host, all)| all.iter().map(move |one| (host, one)));
        let near = pairs.filter(|(host, feeder)| *host % 10 == *feeder % 10).count();
        assert!(near > 400 * RINGS * 2 / 3, "{near}");
    }

    #[test]
    fn a_bad_feeder_is_replaced_by_the_host_that_feeds_it() {
        let (mut tracker, feeders, _) = joined(1000, |_| None);
        let bad = feeders[&0][2];
        tracker.handle_replace(0, bad);
        let stand_in = Introduction::Feeders { host: 0, feeders: vec![feeders[&bad][2]] };
        assert_eq!(tracker.poll_introduction(), Some(stand_in));
        assert_eq!(tracker.poll_introduction(), None);
    }

    #[test]
    fn no_host_is_cut_off_while_the_source_feeds_another() {
        let (mut tracker, ..) = joined(2, |_| None);
        for _ in 0..300 {
            tracker.handle_taker_lost(0);
            tracker.handle_starved(0, 0);
        }
        assert!(!tracker.introductions.contains(&Introduction::CutOff { host: 0 }));
    }

    #[test]
    fn a_starved_host_that_the_source_cannot_reach_is_cut_off() {
        let (mut tracker, ..) = joined(1, |_| None);
        for _ in 1..MAX_STRIKES {
            tracker.handle_taker_lost(0);
            tracker.handle_starved(0, 0);
            assert_eq!(tracker.poll_introduction(), Some(Introduction::Taker { host: 0 }));
        }
        tracker.handle_taker_lost(0);
        tracker.handle_starved(0, 0);
        assert_eq!(tracker.poll_introduction(), Some(Introduction::CutOff { host: 0 }));
    }
}
