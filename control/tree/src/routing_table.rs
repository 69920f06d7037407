//! The master's view of the live tree: which relay each online host hangs from. It unwraps what comes
//! up, and wraps what goes down, once for each relay on the way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, HostMap, Key};
use covey_wire::tree::MASTER;
use covey_wire::{Down, Hello, MAX_COALESCED_HOSTS, Up};

use crate::aggregator::may_fold;

#[derive(Debug, PartialEq, Eq)]
pub enum RoutingAction {
    /// Sends a frame on the master's own link to this host.
    Send(HostId, Bytes),
    Close(HostId),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Inbound {
    /// A host's hello, to be answered with [`RoutingTable::admit`] or [`RoutingTable::refuse`].
    Hello {
        host: HostId,
        parent: HostId,
        key: Key,
        hello: Box<Hello>,
    },
    Message {
        host: HostId,
        message: Up,
    },
    Offline {
        host: HostId,
    },
}

#[derive(Default)]
pub struct RoutingTable {
    /// Each online host's parent.
    parents: HostMap<HostId>,
    children: BTreeSet<(HostId, HostId)>,
    /// For each relay, the last message to its hosts, which more of them may yet join.
    open: BTreeMap<HostId, (Vec<HostId>, Bytes)>,
    actions: VecDeque<RoutingAction>,
    inbound: VecDeque<Inbound>,
}

impl RoutingTable {
    /// Takes a message from one of the master's own links. `key` is the key of the link's peer.
    pub fn handle_message(&mut self, host: HostId, key: Key, message: Up) {
        self.unwrap(MASTER, host, Some(key), message);
    }

    pub fn handle_closed(&mut self, host: HostId) {
        self.unwrap(MASTER, host, None, Up::Left);
    }

    /// Starts a host's session. Any older one ends, with those of the hosts below it. Says whether the host
    /// is now online.
    pub fn admit(&mut self, host: HostId, parent: HostId) -> bool {
        if let Some(old) = self.parent(host).filter(|&old| old != parent) {
            self.cut(old, host);
        }
        self.remove(host);
        // If the tree is being rearranged, the new parent may have been below this host, and so be offline now.
        let has_way = parent == MASTER || self.parents.contains(parent);
        if has_way {
            self.parents.insert(host, parent);
            self.children.insert((parent, host));
        }
        has_way
    }

    /// Sends these last messages to the host at `parent`, and ends that link. A session elsewhere goes on.
    pub fn refuse(&mut self, host: HostId, parent: HostId, messages: &[Down]) {
        for message in messages {
            self.pass(parent, host, encode(message));
        }
        self.cut(parent, host);
        if self.parent(host) == Some(parent) {
            self.remove(host);
        }
    }

    /// Sends a message to whoever has just said hello as this host at `parent`.
    pub fn answer(&mut self, host: HostId, parent: HostId, message: &Down) {
        self.pass(parent, host, encode(message));
    }

    /// Sends a message to each of the hosts that is online.
    pub fn send(&mut self, hosts: &[HostId], message: &Down) {
        let frame = encode(message);
        for &host in hosts.iter() {
            self.send_frame(host, frame.clone());
        }
    }

    pub fn parent(&self, host: HostId) -> Option<HostId> {
        self.parents.get(host).copied()
    }

    /// The host, each relay above it, and the master. It ends early for an offline host.
    pub fn chain(&self, host: HostId) -> impl Iterator<Item = HostId> {
        std::iter::successors(Some(host), |&host| self.parent(host))
    }

    pub fn children(&self, parent: HostId) -> impl Iterator<Item = HostId> {
        self.children.range((parent, HostId(0))..=(parent, HostId(u32::MAX))).map(|&(_, host)| host)
    }

    /// Each online host, with its parent, in the order of the hosts' numbers.
    pub fn online(&self) -> impl Iterator<Item = (HostId, HostId)> {
        self.parents.iter().map(|(host, &parent)| (host, parent))
    }

    pub fn poll_inbound(&mut self) -> Option<Inbound> {
        self.inbound.pop_front()
    }

    /// Removes each [`Inbound::Offline`] that has yet to be polled, and returns its host.
    pub fn take_offline(&mut self) -> Vec<HostId> {
        let mut offline = Vec::new();
        self.inbound.retain(|inbound| match inbound {
            Inbound::Offline { host } => {
                offline.push(*host);
                false
            }
            Inbound::Hello { .. } | Inbound::Message { .. } => true,
        });
        offline
    }

    /// The later this is called, the more hosts share a message.
    pub fn poll_action(&mut self) -> Option<RoutingAction> {
        while self.actions.is_empty() {
            self.flush(*self.open.first_key_value()?.0);
        }
        self.actions.pop_front()
    }

    /// Unwraps a message, and drops it unless `host` is linked to `parent`. A relay can thus speak only
    /// for the hosts below it.
    fn unwrap(&mut self, parent: HostId, host: HostId, key: Option<Key>, message: Up) {
        match (message, key) {
            (Up::Hello(hello), Some(key)) => {
                self.inbound.push_back(Inbound::Hello { host, parent, key, hello })
            }
            _ if self.parent(host) != Some(parent) => {}
            (Up::Left, _) => self.remove(host),
            (Up::From { hosts, key, frame, .. }, _) => {
                let is_fold = hosts.len() > 1;
                let Some(inner) = decode(&frame) else { return };
                if is_fold && (hosts.len() > MAX_COALESCED_HOSTS || !may_fold(&inner, &frame)) {
                    return;
                }
                for (inner, below) in std::iter::repeat_n(inner, hosts.len()).zip(hosts) {
                    self.unwrap(host, below, key.filter(|_| !is_fold), inner);
                }
            }
            (Up::Hello(_) | Up::Heartbeat | Up::Unknown, _) => {}
            (message, _) => self.inbound.push_back(Inbound::Message { host, message }),
        }
    }

    fn remove(&mut self, top: HostId) {
        let mut going = vec![top];
        while let Some(host) = going.pop() {
            let Some(parent) = self.parents.remove(host) else { continue };
            self.children.remove(&(parent, host));
            self.open.remove(&host);
            going.extend(self.children(host));
            self.inbound.push_back(Inbound::Offline { host });
        }
    }

    fn cut(&mut self, parent: HostId, host: HostId) {
        match parent {
            MASTER => self.actions.push_back(RoutingAction::Close(host)),
            _ => self.send_frame(parent, encode(&Down::Disconnect { host })),
        }
    }

    fn send_frame(&mut self, host: HostId, frame: Bytes) {
        if let Some(parent) = self.parent(host) {
            self.flush(host);
            self.pass(parent, host, frame);
        }
    }

    fn pass(&mut self, parent: HostId, host: HostId, frame: Bytes) {
        match self.open.get_mut(&parent) {
            _ if parent == MASTER => self.actions.push_back(RoutingAction::Send(host, frame)),
            Some((hosts, last)) if *last == frame && hosts.len() < MAX_COALESCED_HOSTS => {
                hosts.push(host)
            }
            _ => {
                self.flush(parent);
                self.open.insert(parent, (vec![host], frame));
            }
        }
    }

    fn flush(&mut self, relay: HostId) {
        if let Some((hosts, frame)) = self.open.remove(&relay) {
            self.send_frame(relay, encode(&Down::For { hosts, frame }));
        }
    }
}

#[cfg(test)]
mod tests {
    use covey_report::Outcome;
    use covey_types::JobId;

    use super::*;
    use crate::{RelayAggregator, TrafficClass};

    const KEY: Key = Key::new([7; 32]);
    const TOP: HostId = HostId(1);
    const LOWER: HostId = HostId(2);

    /// The master, the relay `TOP`, below it the relay `LOWER`, and below that 2,000 hosts.
    struct Chain {
        routing_table: RoutingTable,
        aggregators: [RelayAggregator; 2],
    }

    fn leaves() -> Vec<HostId> {
        (10..2010).map(HostId).collect()
    }

    impl Chain {
        fn new() -> Self {
            let mut chain =
                Self { routing_table: RoutingTable::default(), aggregators: Default::default() };
            for aggregator in chain.aggregators.iter_mut() {
                aggregator.handle_attached(true);
            }
            assert!(
                chain.routing_table.admit(TOP, MASTER) && chain.routing_table.admit(LOWER, TOP)
            );
            for inbound in chain.say(0, &leaves(), &Up::Hello(Box::default())).1 {
                let Inbound::Hello { host, parent: LOWER, .. } = inbound else {
                    panic!("{inbound:?}")
                };
                chain.routing_table.admit(host, LOWER);
            }
            chain
        }

        /// How many frames reach the master, and what it makes of them.
        fn say(&mut self, now: u64, hosts: &[HostId], message: &Up) -> (usize, Vec<Inbound>) {
            let now = covey_types::MonoTime::from_ms(now);
            let ([top, lower], mut frames) = (&mut self.aggregators, 0);
            hosts
                .iter()
                .for_each(|&it| lower.handle_message(now, (it, KEY), message, encode(message)));
            while let Some(frame) = lower.poll_frame(TrafficClass::Urgent) {
                top.handle_message(now, (LOWER, KEY), &decode(&frame).unwrap(), frame);
            }
            while let Some(frame) = top.poll_frame(TrafficClass::Urgent) {
                self.routing_table.handle_message(TOP, KEY, decode(&frame).unwrap());
                frames += 1;
            }
            (frames, std::iter::from_fn(|| self.routing_table.poll_inbound()).collect())
        }
    }

    #[test]
    fn thousands_of_hosts_cost_a_few_frames_each_way() {
        let mut chain = Chain::new();
        let job = JobId(1);
        let result = Up::Result { job, outcome: Outcome::ok().into() };
        let each =
            leaves().into_iter().map(|host| Inbound::Message { host, message: result.clone() });
        assert_eq!(chain.say(0, &leaves(), &result), (2, each.collect()));

        leaves()
            .iter()
            .for_each(|&host| chain.routing_table.send(&[host], &Down::Recorded { job }));
        let open = |frame: &[u8]| match decode(frame) {
            Some(Down::For { hosts, frame }) => (hosts, frame),
            other => panic!("{other:?}"),
        };
        let reached = Vec::from_iter(std::iter::from_fn(|| chain.routing_table.poll_action()).map(
            |action| {
                let RoutingAction::Send(TOP, frame) = action else { panic!("{action:?}") };
                let (relays, frame) = open(&frame);
                let (hosts, frame) = open(&frame);
                assert_eq!((relays, decode(&frame)), (vec![LOWER], Some(Down::Recorded { job })));
                hosts
            },
        ));
        assert_eq!((reached.len(), reached.concat()), (2, leaves()));
    }

    #[test]
    fn a_relay_is_not_heard_for_a_host_that_hangs_elsewhere() {
        let mut chain = Chain::new();
        let moved = HostId(10);
        chain.routing_table.admit(moved, MASTER);
        assert_eq!(chain.routing_table.poll_inbound(), Some(Inbound::Offline { host: moved }));
        for message in [Up::Result { job: JobId(1), outcome: Outcome::ok().into() }, Up::Left] {
            assert_eq!(chain.say(0, &[moved, TOP], &message).1, []);
        }
        chain.routing_table.handle_closed(TOP);
        assert_eq!(Vec::from_iter(chain.routing_table.online()), [(moved, MASTER)]);
    }

    #[test]
    fn a_fold_of_folds_is_not_unwrapped() {
        let mut chain = Chain::new();
        let from =
            |hosts, inner: &Up| Up::From { hosts, key: None, frame: encode(inner), is_bulk: false };
        let inner = from(vec![HostId(10); 3], &Up::Echo { id: 1, has_quic: false });
        for (copies, inbound) in [(1, 3), (2, 0)] {
            chain.routing_table.handle_message(TOP, KEY, from(vec![LOWER; copies], &inner));
            assert_eq!(std::iter::from_fn(|| chain.routing_table.poll_inbound()).count(), inbound);
        }
    }

    #[test]
    fn a_relay_cannot_come_to_hang_below_itself() {
        let mut chain = Chain::new();
        assert!(!chain.routing_table.admit(TOP, LOWER));
        assert_eq!(chain.routing_table.online().count(), 0);
    }

    #[test]
    fn a_large_zones_facts_go_up_seldom_and_an_oversized_message_never() {
        let mut chain = Chain::new();
        let facts = Up::Facts {
            contact: Default::default(),
            facts: BTreeMap::new(),
            mac: Default::default(),
        };
        let passed = [399_999, 400_000].map(|now| chain.say(now, &leaves(), &facts).1.len());
        let huge = Up::Facts {
            mac: Default::default(),
            contact: Default::default(),
            facts: [("a".repeat(90_000), String::new())].into(),
        };
        assert_eq!((passed, chain.say(900_000, &[HostId(10)], &huge).0), ([0, 75], 0));
    }
}
