//! A relay's upward half: wraps what its hosts say, and folds what many of them say alike.
//!
//! It knows only its own links. A relay below it is one more host, whose messages are wrapped again.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use covey_types::cbor::encode;
use covey_types::{HostId, Key, MonoTime};
use covey_wire::{Contact, MAX_COALESCED_HOSTS, MAX_UP_BYTES, Up, WRAPPING_BYTES};

/// Facts pass at this pace in all, so that an idle zone costs the master the same at any size.
const MS_BETWEEN_FACTS: u64 = 200;
/// Hosts that came together send theirs together, and may run this far ahead of that pace.
const FACTS_AHEAD_MS: u64 = 15_000;
/// Longer messages are seldom alike, and would leave no room for the hosts' numbers.
const MAX_FOLDED_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrafficClass {
    Urgent,
    Bulk,
}

#[derive(Default)]
pub struct RelayAggregator {
    is_attached: bool,
    /// Each host's contact as the master has it, and when its facts last went up.
    hosts: BTreeMap<HostId, (Contact, MonoTime)>,
    /// When the facts that have gone up will have been paid for.
    facts_paid_at: MonoTime,
    lanes: [VecDeque<Waiting>; 2],
    backlog_bytes: usize,
}

struct Waiting {
    hosts: Vec<HostId>,
    key: Option<Key>,
    frame: Bytes,
}

impl RelayAggregator {
    /// Either way, the master has forgotten this relay's hosts, and nothing that waits is of use.
    /// Once it is attached, they must be asked for their hellos.
    pub fn handle_attached(&mut self, is_attached: bool) {
        *self = Self { is_attached, ..Self::default() };
    }

    /// `frame` is the message as it came, so that one from a newer version passes unchanged.
    pub fn handle_message(
        &mut self,
        now: MonoTime,
        (host, key): (HostId, Key),
        message: &Up,
        frame: Bytes,
    ) {
        let facts_every = self.hosts.len() as u64 * MS_BETWEEN_FACTS;
        let has_room = self.facts_paid_at < now.plus_ms(FACTS_AHEAD_MS);
        let lane = match message {
            _ if !self.is_attached => return,
            Up::Hello(hello) => {
                self.hosts.insert(host, (hello.contact.clone(), now));
                return self.push(TrafficClass::Urgent, host, Some(key), frame, false);
            }
            Up::Facts { contact, .. } => match self.hosts.get_mut(&host) {
                Some(last)
                    if last.0 != *contact || (has_room && now >= last.1.plus_ms(facts_every)) =>
                {
                    self.facts_paid_at = self.facts_paid_at.max(now).plus_ms(MS_BETWEEN_FACTS);
                    *last = (contact.clone(), now);
                    TrafficClass::Urgent
                }
                _ => return,
            },
            Up::ReadReply { .. } | Up::From { is_bulk: true, .. } => TrafficClass::Bulk,
            _ => TrafficClass::Urgent,
        };
        let folds = may_fold(message, &frame);
        self.push(lane, host, None, frame, folds);
    }

    /// Also for a host that it does not know of, whose hello may have gone up before it was attached.
    pub fn handle_closed(&mut self, host: HostId) {
        self.hosts.remove(&host);
        if self.is_attached {
            self.push(TrafficClass::Urgent, host, None, encode(&Up::Left), true);
        }
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
    }

    pub fn has_waiting(&self, lane: TrafficClass) -> bool {
        !self.lanes[lane as usize].is_empty()
    }

    /// A message too large to go up is dropped: one host must not be able to end its relay's link.
    pub fn poll_frame(&mut self, lane: TrafficClass) -> Option<Bytes> {
        let wrap = |Waiting { hosts, key, frame }| {
            self.backlog_bytes -= size_of::<Waiting>() + frame.len();
            encode(&Up::From { hosts, key, frame, is_bulk: lane == TrafficClass::Bulk })
        };
        std::iter::from_fn(|| self.lanes[lane as usize].pop_front())
            .map(wrap)
            .find(|frame| frame.len() <= MAX_UP_BYTES + WRAPPING_BYTES)
    }

    /// Only the last in the queue is joined, which keeps each host's messages in order.
    fn push(
        &mut self,
        lane: TrafficClass,
        host: HostId,
        key: Option<Key>,
        frame: Bytes,
        folds: bool,
    ) {
        let queue = &mut self.lanes[lane as usize];
        match queue.back_mut() {
            Some(last)
                if folds && last.frame == frame && last.hosts.len() < MAX_COALESCED_HOSTS =>
            {
                last.hosts.push(host)
            }
            _ => {
                self.backlog_bytes += size_of::<Waiting>() + frame.len();
                queue.push_back(Waiting { hosts: vec![host], key, frame });
            }
        }
    }
}

/// Whether several hosts may share this message. A fold inside a fold would multiply one frame's cost
/// without limit.
pub(crate) fn may_fold(message: &Up, frame: &[u8]) -> bool {
    frame.len() <= MAX_FOLDED_BYTES && !matches!(message, Up::From { .. })
}
