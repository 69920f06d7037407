//! Control links. Each is a TCP connection: in order, and whole until it breaks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use covey_swarm::Time;
use covey_types::HostId;

use super::masters::Term;
use super::schedule::{Event, Schedule};

/// The end of a link gives up after this much silence. Heartbeats themselves are not simulated.
const SILENT_AFTER: Duration = Duration::from_secs(16);
/// The longest that a frame waits for its lost packets to be sent again.
const MAX_RETRANSMISSION: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LinkId(u32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Upstream {
    Relay(HostId),
    Leader(Term),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Host,
    Upstream,
}

/// A frame that reaches one end of a link.
#[derive(Debug)]
pub(super) struct Arrival {
    pub(super) link: LinkId,
    pub(super) end: End,
    /// `None` tells the end that the link is over.
    pub(super) frame: Option<Bytes>,
}

struct Link {
    host: HostId,
    upstream: Upstream,
    delay: Duration,
    /// Nothing passes before this.
    blocked_until: Time,
    lossy_until: Time,
    /// By [`End`].
    ends: [EndState; 2],
}

#[derive(Clone, Copy, Default)]
struct EndState {
    is_closed: bool,
    /// What this end has sent, and has not yet arrived, never will.
    is_lost: bool,
    /// When the last frame that this end has sent arrives.
    last_arrival: Time,
}

#[derive(Default)]
pub(super) struct Network {
    links: Vec<Link>,
    /// The frames on the leaders' links, both ways, each with its length but without TLS's and TCP's headers.
    pub(super) leader_bytes: u64,
}

impl End {
    fn other(self) -> Self {
        match self {
            Self::Host => Self::Upstream,
            Self::Upstream => Self::Host,
        }
    }
}

impl Network {
    pub(super) fn open(&mut self, host: HostId, upstream: Upstream, delay: Duration) -> LinkId {
        self.links.push(Link {
            host,
            upstream,
            delay,
            blocked_until: Time::ZERO,
            lossy_until: Time::ZERO,
            ends: Default::default(),
        });
        LinkId(self.links.len() as u32 - 1)
    }

    pub(super) fn host(&self, link: LinkId) -> HostId {
        self.links[link.0 as usize].host
    }

    pub(super) fn upstream(&self, link: LinkId) -> Upstream {
        self.links[link.0 as usize].upstream
    }

    /// Sends a frame, which leaves once its sender is free at `leaves`.
    pub(super) fn send(
        &mut self,
        schedule: &mut Schedule,
        link: LinkId,
        from: End,
        leaves: Time,
        frame: Bytes,
    ) {
        if let Upstream::Leader(_) = self.upstream(link) {
            self.leader_bytes += frame.len() as u64 + 4;
        }
        self.carry(schedule, link, from, leaves, Some(frame));
    }

    /// Closes one end. The other end reads what was sent, and then learns of it.
    pub(super) fn close(&mut self, schedule: &mut Schedule, link: LinkId, end: End) {
        self.carry(schedule, link, end, schedule.now, None);
        self.state(link, end).is_closed = true;
    }

    /// Closes one end, as when its process is killed. What it has sent may not have left its buffers.
    pub(super) fn abort(&mut self, schedule: &mut Schedule, link: LinkId, end: End) {
        self.state(link, end).is_lost |= schedule.one_in(2);
        self.close(schedule, link, end);
    }

    /// One end vanishes, as when its power fails. The other end is left to notice the silence.
    pub(super) fn vanish(&mut self, schedule: &mut Schedule, link: LinkId, end: End) {
        let state = self.state(link, end);
        state.is_lost = true;
        state.is_closed = true;
        // A host that has another upstream to turn to gives up much sooner.
        let noticed_after = schedule.up_to(SILENT_AFTER);
        notify_at(schedule, schedule.now + noticed_after, link, end.other());
    }

    /// Breaks a link, and loses what is on its way. Each end learns of it by itself.
    pub(super) fn reset(&mut self, schedule: &mut Schedule, link: LinkId) {
        for end in [End::Host, End::Upstream] {
            self.state(link, end).is_lost = true;
            let limit = if schedule.one_in(4) { SILENT_AFTER } else { SILENT_AFTER / 100 };
            let noticed_after = schedule.up_to(limit);
            notify_at(schedule, schedule.now + noticed_after, link, end);
        }
    }

    /// Holds up all that is sent on a link before `until`.
    pub(super) fn block(&mut self, schedule: &mut Schedule, link: LinkId, until: Time) {
        let blocked_until = &mut self.links[link.0 as usize].blocked_until;
        *blocked_until = until.max(*blocked_until);
        self.fall_silent(schedule, link, End::Host, until);
        self.fall_silent(schedule, link, End::Upstream, until);
    }

    /// One end sends no heartbeat before `until`. If that is long enough, the other end gives up.
    pub(super) fn fall_silent(
        &mut self,
        schedule: &mut Schedule,
        link: LinkId,
        end: End,
        until: Time,
    ) {
        let given_up_at = schedule.now + SILENT_AFTER;
        if given_up_at < until {
            notify_at(schedule, given_up_at, link, end.other());
        }
    }

    pub(super) fn make_lossy(&mut self, link: LinkId, until: Time) {
        self.links[link.0 as usize].lossy_until = until;
    }

    /// Returns whether the arrival is still to be handled by its end.
    pub(super) fn admit(&mut self, arrival: &Arrival) -> bool {
        let is_lost =
            arrival.frame.is_some() && self.state(arrival.link, arrival.end.other()).is_lost;
        !is_lost && !self.state(arrival.link, arrival.end).is_closed
    }

    fn carry(
        &mut self,
        schedule: &mut Schedule,
        id: LinkId,
        from: End,
        leaves: Time,
        frame: Option<Bytes>,
    ) {
        let link = &mut self.links[id.0 as usize];
        let state = &mut link.ends[from as usize];
        if state.is_closed {
            return;
        }
        let mut arrives = leaves.max(schedule.now).max(link.blocked_until) + link.delay;
        if schedule.now < link.lossy_until {
            arrives += schedule.up_to(MAX_RETRANSMISSION);
        }
        state.last_arrival = arrives.max(state.last_arrival);
        let arrival = Arrival { link: id, end: from.other(), frame };
        schedule.at(state.last_arrival, Event::Arrival(arrival));
    }

    fn state(&mut self, link: LinkId, end: End) -> &mut EndState {
        &mut self.links[link.0 as usize].ends[end as usize]
    }
}

fn notify_at(schedule: &mut Schedule, time: Time, link: LinkId, end: End) {
    schedule.at(time, Event::Arrival(Arrival { link, end, frame: None }));
}

/// The links that hosts hold to one relay or leader. A link counts as its host's from its first frame,
/// and then replaces any other.
#[derive(Default)]
pub(super) struct Downlinks {
    unheard: BTreeSet<LinkId>,
    current: BTreeMap<HostId, LinkId>,
}

impl Downlinks {
    pub(super) fn accept(&mut self, link: LinkId) {
        self.unheard.insert(link);
    }

    /// Returns the host whose present link the arrival is on, if there is one.
    pub(super) fn handle(
        &mut self,
        network: &mut Network,
        schedule: &mut Schedule,
        arrival: &Arrival,
    ) -> Option<HostId> {
        let host = network.host(arrival.link);
        if self.unheard.remove(&arrival.link) {
            if arrival.frame.is_none() {
                network.close(schedule, arrival.link, End::Upstream);
                return None;
            }
            self.close(network, schedule, host);
            self.current.insert(host, arrival.link);
        }
        if self.of(host) != Some(arrival.link) {
            return None;
        }
        if arrival.frame.is_none() {
            self.close(network, schedule, host);
        }
        Some(host)
    }

    pub(super) fn close(&mut self, network: &mut Network, schedule: &mut Schedule, host: HostId) {
        if let Some(link) = self.current.remove(&host) {
            network.close(schedule, link, End::Upstream);
        }
    }

    pub(super) fn of(&self, host: HostId) -> Option<LinkId> {
        self.current.get(&host).copied()
    }

    pub(super) fn hosts(&self) -> Vec<HostId> {
        self.current.keys().copied().collect()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = LinkId> {
        self.current.values().chain(&self.unheard).copied()
    }

    pub(super) fn count(&self) -> usize {
        self.current.len() + self.unheard.len()
    }
}
