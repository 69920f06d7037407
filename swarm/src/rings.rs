//! The swarm's shape: a few random rings through every host.
//!
//! A host's uploaders are the hosts before it, one in each ring. Every host therefore has as many
//! downloaders as uploaders, and when a host is passed over, the one before it has exactly the
//! bandwidth to stand in.

use std::collections::BTreeMap;

use crate::{Member, Rack};

/// A fresh piece takes about `RINGS × log(hosts) / log(RINGS)` piece times to reach everyone,
/// which favours few rings. With fewer, one slow uploader takes too much of a host's supply.
pub(crate) const RINGS: usize = 6;
/// How many places to weigh for a host, looking for one that repeats no link.
const PLACES_TRIED: usize = 16;

pub(crate) struct Rings {
    nodes: BTreeMap<Member, Node>,
    /// The hosts of each rack and, under `None`, all hosts, to draw from at random.
    draws: BTreeMap<Option<Rack>, Vec<Member>>,
    rng: fastrand::Rng,
}

#[derive(Clone, Copy)]
struct Node {
    rack: Option<Rack>,
    before: [Member; RINGS],
    after: [Member; RINGS],
}

impl Rings {
    pub(crate) fn new(seed: u64) -> Self {
        Self { nodes: BTreeMap::new(), draws: BTreeMap::new(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// Adds hosts that are not yet members.
    pub(crate) fn insert(&mut self, hosts: &[(Member, Option<Rack>)]) {
        for &(host, rack) in hosts {
            self.nodes.insert(host, Node { rack, before: [host; RINGS], after: [host; RINGS] });
            for ring in 0..RINGS {
                self.place(host, ring);
            }
            self.draws.entry(None).or_default().push(host);
            if rack.is_some() {
                self.draws.entry(rack).or_default().push(host);
            }
        }
        // The first hosts had too few places to choose from.
        for _ in 0..3 {
            for &(host, _) in hosts {
                for ring in 0..RINGS {
                    if self.links(self.nodes[&host].before[ring], host) > 1 {
                        self.unlink(host, ring);
                        self.place(host, ring);
                    }
                }
            }
        }
    }

    pub(crate) fn remove(&mut self, host: Member) {
        let Some(node) = self.nodes.get(&host) else { return };
        for rack in [None, node.rack] {
            self.draws.entry(rack).or_default().retain(|&member| member != host);
        }
        for ring in 0..RINGS {
            self.unlink(host, ring);
        }
        self.nodes.remove(&host);
    }

    /// The other hosts of a ring, starting with the one that uploads to `host`.
    pub(crate) fn upstream(&self, host: Member, ring: usize) -> impl Iterator<Item = Member> {
        let before = move |member: &Member| Some(self.nodes.get(member)?.before[ring]);
        std::iter::successors(before(&host), before).take_while(move |&member| member != host)
    }

    /// The hosts that `host` uploads to, by ring.
    pub(crate) fn downstream(&self, host: Member) -> [Member; RINGS] {
        self.nodes[&host].after
    }

    pub(crate) fn random(&mut self) -> Option<Member> {
        self.rng.choice(self.draws.get(&None)?).copied()
    }

    /// Links `host` into one ring. All rings but the first keep a rack's hosts together.
    fn place(&mut self, host: Member, ring: usize) {
        let rack = self.nodes[&host].rack.filter(|_| ring > 0);
        let draw = self.draws.get(&rack).filter(|draw| draw.iter().any(|&other| other != host));
        let Some(draw) = draw.or(self.draws.get(&None)) else { return };
        let places = [(); PLACES_TRIED].map(|()| self.rng.choice(draw).copied());
        let repeats = |&before: &Member| {
            let after = self.nodes[&before].after[ring];
            let mended = usize::from(self.links(before, after) > 1);
            2 * (self.links(before, host) + self.links(host, after)) + 1 - mended
        };
        // The draw's first two hosts make sure of a place, should every random one be `host`.
        let places = places.into_iter().flatten().chain(draw.iter().copied().take(2));
        if let Some(before) = places.filter(|&place| place != host).min_by_key(repeats) {
            let after = self.nodes[&before].after[ring];
            self.link(before, host, ring);
            self.link(host, after, ring);
        }
    }

    fn unlink(&mut self, host: Member, ring: usize) {
        let node = self.nodes[&host];
        self.link(node.before[ring], node.after[ring], ring);
        self.link(host, host, ring);
    }

    fn link(&mut self, before: Member, after: Member, ring: usize) {
        self.nodes.entry(before).and_modify(|node| node.after[ring] = after);
        self.nodes.entry(after).and_modify(|node| node.before[ring] = before);
    }

    /// In how many rings `before` uploads to `after`.
    fn links(&self, before: Member, after: Member) -> usize {
        self.nodes[&before].after.iter().filter(|&&member| member == after).count()
    }
}
