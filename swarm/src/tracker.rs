//! Introduces a swarm's hosts to their uploaders, and the source to its downloaders.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::rings::{RINGS, Rings};

/// A host's number in the fleet.
pub type Member = u32;
/// Hosts with equal values share a rack.
pub type Rack = u64;

/// How many hosts the source uploads to. This is more than [`RINGS`], so that each can pass its
/// share of the file to all of its own downloaders.
const SOURCE_DOWNLOADERS: usize = 8;
/// Starved hosts become downloaders too, up to this many.
const MAX_SOURCE_DOWNLOADERS: usize = 32;
/// How many past uploaders of a host are remembered, so as not to give them again.
const REMEMBERED: usize = 32;
/// A host is given up when it is starved and the source has failed to reach it this often.
const MAX_STRIKES: u8 = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Introduction {
    /// `host` should download from these, besides the uploaders that it has.
    Uploaders { host: Member, uploaders: Vec<Member> },
    /// The source should dial `host` and upload to it.
    Downloader { host: Member },
    /// Neither peers nor the source can get pieces to `host`.
    CutOff { host: Member },
}

pub struct Tracker {
    rings: Rings,
    hosts: BTreeMap<Member, Host>,
    downloaders: BTreeSet<Member>,
    complete: BTreeSet<Member>,
    is_remote: bool,
    /// In a payload with a window, the most bytes that any starved host has held.
    most_starved_bytes: Option<u64>,
    introductions: VecDeque<Introduction>,
}

#[derive(Default)]
struct Host {
    /// The uploaders that this host has been given, and the ring of each.
    given: VecDeque<(Member, usize)>,
    strikes: u8,
    /// The bytes that this host held when it was last starved.
    starved_with_bytes: u64,
}

impl Tracker {
    pub fn new(seed: u64) -> Self {
        Self {
            rings: Rings::new(seed),
            hosts: BTreeMap::new(),
            downloaders: BTreeSet::new(),
            complete: BTreeSet::new(),
            is_remote: false,
            most_starved_bytes: None,
            introductions: VecDeque::new(),
        }
    }

    /// For a payload with a [`crate::Window`], in which a host that nothing reaches holds all the others back.
    pub fn with_window(self) -> Self {
        Self { most_starved_bytes: Some(0), ..self }
    }

    /// A remote source is across a border. Once any host here is complete, it uploads only to
    /// starved hosts.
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
            let uploaders = (0..RINGS).filter_map(|ring| {
                self.rings.upstream(host, ring).next().map(|uploader| (uploader, ring))
            });
            self.give(host, uploaders.collect());
        }
        self.add_downloaders();
    }

    /// Adds hosts that hold the whole file, and so only upload.
    pub fn handle_join_complete(&mut self, hosts: &[(Member, Option<Rack>)]) {
        self.complete.extend(hosts.iter().map(|&(host, _)| host));
        self.handle_join(hosts);
        hosts.iter().for_each(|&(host, _)| self.handle_complete(host));
    }

    /// Removes a host that has failed or gone. Its downloaders ask for another uploader when they
    /// notice.
    pub fn handle_leave(&mut self, host: Member) {
        self.rings.remove(host);
        self.hosts.remove(&host);
        self.complete.remove(&host);
        self.downloaders.remove(&host);
        self.add_downloaders();
    }

    /// A host holds the whole file. It goes on feeding others.
    pub fn handle_complete(&mut self, host: Member) {
        if self.hosts.contains_key(&host) {
            self.complete.insert(host);
        }
        self.downloaders.remove(&host);
    }

    /// `host` found `uploader` dead, slow or lying. A host's report changes only its own uploaders.
    pub fn handle_replace(&mut self, host: Member, uploader: Member) {
        let Some(Host { given, .. }) = self.hosts.get(&host) else { return };
        let Some(&(_, ring)) = given.iter().find(|&&(member, _)| member == uploader) else {
            return;
        };
        let is_new = |candidate: &Member| given.iter().all(|(member, _)| member != candidate);
        let next = self.rings.upstream(host, ring).find(is_new);
        self.give(host, next.map(|uploader| (uploader, ring)).into_iter().collect());
    }

    /// Nothing is reaching `host`, which holds `done_bytes`.
    pub fn handle_starved(&mut self, host: Member, done_bytes: u64) {
        // While the source is uploading to others, this may be a pause that peers will make good.
        let source_uploads =
            self.downloaders.iter().any(|downloader| self.hosts[downloader].strikes == 0);
        let Some(state) = self.hosts.get_mut(&host).filter(|_| !self.complete.contains(&host))
        else {
            return;
        };
        if std::mem::replace(&mut state.starved_with_bytes, done_bytes) != done_bytes {
            state.strikes = 0;
        }
        self.most_starved_bytes = self.most_starved_bytes.map(|most| most.max(done_bytes));
        let holds_others_back = self.most_starved_bytes.is_some_and(|most| done_bytes < most);
        if state.strikes >= MAX_STRIKES && (!source_uploads || holds_others_back) {
            return self.introductions.push_back(Introduction::CutOff { host });
        }
        // An uploader that failed before may be back, so it can be drawn again.
        if let Some(uploader) = self.rings.random().filter(|&uploader| uploader != host) {
            state.given.retain(|&(member, _)| member != uploader);
            self.give(host, vec![(uploader, 0)]);
        }
        if self.downloaders.len() < MAX_SOURCE_DOWNLOADERS {
            self.add_downloader(host);
        }
    }

    /// The source is listening, for the first time or again, and needs to hear of its downloaders.
    pub fn handle_source_attached(&mut self) {
        self.introductions
            .extend(self.downloaders.iter().map(|&host| Introduction::Downloader { host }));
    }

    /// The source could not reach `host`, or its link there ended early.
    pub fn handle_downloader_lost(&mut self, host: Member) {
        if self.downloaders.remove(&host) {
            self.hosts.entry(host).and_modify(|host| host.strikes = host.strikes.saturating_add(1));
            self.add_downloaders();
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
        let mut uploaders = Vec::new();
        for (uploader, ring) in candidates {
            if state.given.iter().all(|&(member, _)| member != uploader) {
                state.given.push_back((uploader, ring));
                uploaders.push(uploader);
            }
        }
        state.given.drain(..state.given.len().saturating_sub(REMEMBERED));
        if !uploaders.is_empty() {
            self.introductions.push_back(Introduction::Uploaders { host, uploaders });
        }
    }

    /// Tops up the source's downloaders, from hosts that it has not failed to reach.
    fn add_downloaders(&mut self) {
        let is_needed = !self.is_remote || self.complete.is_empty();
        let Some(start) = self.rings.random().filter(|_| is_needed) else { return };
        let wanted = SOURCE_DOWNLOADERS.saturating_sub(self.downloaders.len());
        // Random draws spread the downloaders out. The walk finds those that they miss in a small swarm.
        let mut candidates: Vec<_> =
            std::iter::repeat_with(|| self.rings.random()).take(wanted * 4).flatten().collect();
        candidates
            .extend(self.rings.upstream(start, 0).take(MAX_SOURCE_DOWNLOADERS).chain([start]));
        let goal = self.downloaders.len() + wanted;
        for host in candidates {
            let is_fit = !self.complete.contains(&host) && self.hosts[&host].strikes == 0;
            if self.downloaders.len() < goal && is_fit {
                self.add_downloader(host);
            }
        }
    }

    fn add_downloader(&mut self, host: Member) {
        if self.downloaders.insert(host) {
            self.introductions.push_back(Introduction::Downloader { host });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Uploaders = BTreeMap<Member, Vec<Member>>;

    fn joined(
        count: u32,
        rack_of: impl Fn(Member) -> Option<Rack>,
    ) -> (Tracker, Uploaders, Vec<Member>) {
        let mut tracker = Tracker::new(count.into());
        tracker.handle_join(&(0..count).map(|host| (host, rack_of(host))).collect::<Vec<_>>());
        let mut all = Uploaders::new();
        let mut downloaders = Vec::new();
        while let Some(introduction) = tracker.poll_introduction() {
            match introduction {
                Introduction::Uploaders { host, uploaders } => drop(all.insert(host, uploaders)),
                Introduction::Downloader { host } => downloaders.push(host),
                Introduction::CutOff { .. } => panic!("a fresh host was cut off"),
            }
        }
        (tracker, all, downloaders)
    }

    #[test]
    fn every_host_has_as_many_downloaders_as_uploaders() {
        for count in [16, 32, 100, 1000] {
            let (_, uploaders, downloaders) = joined(count, |_| None);
            assert_eq!(downloaders.len(), SOURCE_DOWNLOADERS);
            for host in 0..count {
                let fed = uploaders.values().filter(|uploaders| uploaders.contains(&host)).count();
                assert_eq!((uploaders[&host].len(), fed), (RINGS, RINGS), "host {host} of {count}");
            }
        }
    }

    #[test]
    fn every_host_of_a_small_swarm_downloads_from_the_source() {
        for count in 1..=SOURCE_DOWNLOADERS as u32 {
            let (_, uploaders, downloaders) = joined(count, |_| None);
            assert_eq!(downloaders.len(), count as usize);
            assert!(uploaders.iter().all(|(host, uploaders)| !uploaders.contains(host)));
        }
    }

    #[test]
    fn most_uploaders_are_in_the_same_rack() {
        let (_, uploaders, _) = joined(400, |host| Some((host % 10).into()));
        let pairs = uploaders.iter().flat_map(|(host, all)| all.iter().map(move |one| (host, one)));
        let near = pairs.filter(|(host, uploader)| *host % 10 == *uploader % 10).count();
        assert!(near > 400 * RINGS * 2 / 3, "{near}");
    }

    #[test]
    fn a_bad_uploader_is_replaced_by_the_host_that_uploads_to_it() {
        let (mut tracker, uploaders, _) = joined(1000, |_| None);
        let bad = uploaders[&0][2];
        tracker.handle_replace(0, bad);
        let stand_in = Introduction::Uploaders { host: 0, uploaders: vec![uploaders[&bad][2]] };
        assert_eq!(tracker.poll_introduction(), Some(stand_in));
        assert_eq!(tracker.poll_introduction(), None);
    }

    #[test]
    fn no_host_is_cut_off_while_the_source_uploads_to_another() {
        let (mut tracker, ..) = joined(2, |_| None);
        for _ in 0..300 {
            tracker.handle_downloader_lost(0);
            tracker.handle_starved(0, 0);
        }
        assert!(!tracker.introductions.contains(&Introduction::CutOff { host: 0 }));
    }

    #[test]
    fn with_a_window_a_host_is_cut_off_once_another_has_got_further_and_waits_for_it() {
        let mut tracker = joined(2, |_| None).0.with_window();
        let cut_off = Introduction::CutOff { host: 0 };
        for other_bytes in [0, 0, 0, 0, 1] {
            assert!(!tracker.introductions.contains(&cut_off));
            tracker.handle_starved(1, other_bytes);
            tracker.handle_downloader_lost(0);
            tracker.handle_starved(0, 0);
        }
        assert!(tracker.introductions.contains(&cut_off));
    }

    #[test]
    fn a_starved_host_that_the_source_cannot_reach_is_cut_off() {
        let (mut tracker, ..) = joined(1, |_| None);
        for _ in 1..MAX_STRIKES {
            tracker.handle_downloader_lost(0);
            tracker.handle_starved(0, 0);
            assert_eq!(tracker.poll_introduction(), Some(Introduction::Downloader { host: 0 }));
        }
        tracker.handle_downloader_lost(0);
        tracker.handle_starved(0, 0);
        assert_eq!(tracker.poll_introduction(), Some(Introduction::CutOff { host: 0 }));
    }
}
