//! An agent's work as a relay: passes messages between its hosts' links and its own.

use std::sync::Arc;

use bytes::Bytes;
use covey_agent_core::MasterClock;
use covey_link::Router;
use covey_tree::{Batching, RelayAggregator, TrafficClass};
use covey_types::cbor::encode;
use covey_types::{HostId, MonoTime};
use covey_wire::Down;
use covey_wire::tree::{RelayConfig, RelayOffer};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use crate::ReverseDialer;
use crate::links::{Acceptor, Advertisement, LinkEvent, LinkUpdate, Links};

/// Past this, hosts are not listened to until the link up has caught up.
const MAX_BACKLOG_BYTES: usize = 32 << 20;
const EVENTS_PER_TURN: usize = 1024;

/// The queues of the agent's own link that its hosts' messages go on.
#[derive(Clone)]
pub struct UplinkQueues {
    pub urgent: mpsc::Sender<Bytes>,
    pub bulk: mpsc::Sender<Bytes>,
}

/// Every agent has one, which refuses hosts until the master makes it a relay.
pub struct Relay {
    links: Links,
    events: mpsc::Receiver<LinkEvent>,
    stance: watch::Sender<Advertisement>,
    hub: RelayAggregator,
    batching: Batching,
    /// Until when the urgent messages wait for more to join them.
    held_until: Option<MonoTime>,
    trunk: Option<UplinkQueues>,
    /// Present once the agent has opened its port.
    router: Option<(Arc<Router>, ReverseDialer)>,
}

impl Relay {
    pub fn new() -> (Self, Acceptor) {
        let (sender, events) = mpsc::channel(EVENTS_PER_TURN);
        let stance = watch::channel(Advertisement {
            clock: Some(MasterClock::default()),
            ..Advertisement::default()
        });
        let (links, hub) = Default::default();
        let relay = Self {
            links,
            events,
            stance: stance.0,
            hub,
            batching: Batching::default(),
            held_until: None,
            trunk: None,
            router: None,
        };
        (relay, Acceptor { stance: stance.1, events: sender })
    }

    pub fn at(self, router: Arc<Router>) -> Self {
        Self { router: Some((router.clone(), ReverseDialer::new(router))), ..self }
    }

    /// Links that it already holds go on after it has ceased to be a relay, until their hosts have moved.
    pub fn set_relay_config(&mut self, relay_config: Option<RelayConfig>) {
        let (is_attached, load) = (self.trunk.is_some(), self.links.hosts().len() as u32);
        self.stance.send_modify(|stance| {
            stance.has_siblings |=
                relay_config.as_ref().is_some_and(|relay_config| relay_config.has_siblings);
            let authorization =
                relay_config.as_ref().map(|relay_config| relay_config.authorization.clone());
            stance.offer = authorization.map(|it| RelayOffer {
                authorization: Some(it),
                is_attached,
                load,
                epoch: None,
            });
        });
        if let Some((router, calls)) = &mut self.router {
            router.borders.set_relay(relay_config.is_some());
            let rates = relay_config.iter().flat_map(|relay_config| &relay_config.rates);
            router.borders.rates.set(rates.map(|&(host, rate)| (host.0, rate)));
            calls.set(relay_config.map_or_else(Vec::new, |relay_config| relay_config.children));
        }
    }

    /// The master has welcomed this relay, and knows none of its hosts.
    pub fn attach(&mut self, trunk: UplinkQueues) {
        self.set_trunk(Some(trunk));
        self.stance.send_modify(|stance| stance.clock = Some(MasterClock::default()));
        self.pass_down(Vec::from_iter(self.links.hosts()), encode(&Down::Resync));
    }

    pub fn detach(&mut self) {
        self.set_trunk(None);
    }

    pub fn note_clock(&mut self, now_ms: u64) {
        self.stance.send_modify(|it| {
            it.clock.iter_mut().for_each(|it| it.note(covey_base::steady_time(), now_ms))
        });
    }

    pub fn pass_down(&mut self, hosts: Vec<HostId>, frame: Bytes) {
        for host in hosts {
            if !self.links.send(host, frame.clone(), true) {
                self.hub.handle_closed(host);
            }
        }
    }

    pub fn evict(&mut self, host: HostId) {
        self.links.close(host);
        self.hub.handle_closed(host);
    }

    /// Passes its hosts' messages up, for as long as it is polled. It can be dropped at any time.
    pub async fn pass_up(&mut self) -> std::convert::Infallible {
        let mut events = Vec::new();
        loop {
            let room = async |lane| {
                let trunk = self.trunk.as_ref().filter(|_| self.hub.has_waiting(lane))?;
                let queue = if lane == TrafficClass::Urgent { &trunk.urgent } else { &trunk.bulk };
                Some((lane, queue.clone().reserve_owned().await.ok()?))
            };
            let held_for = self.held_until.map(|until| until.since(covey_base::steady_time()));
            let (lane, slot) = tokio::select! {
                1.. = self.events.recv_many(&mut events, EVENTS_PER_TURN), if self.hub.backlog_bytes() < MAX_BACKLOG_BYTES => {
                    self.handle_events(&mut events);
                    continue;
                }
                () = sleep(held_for.unwrap_or_default()), if held_for.is_some() => {
                    self.held_until = None;
                    continue;
                }
                Some(room) = room(TrafficClass::Urgent), if held_for.is_none() => room,
                Some(room) = room(TrafficClass::Bulk) => room,
                else => std::future::pending().await,
            };
            let Some(queue) = self.hub.poll_frame(lane).map(|frame| slot.send(frame)) else {
                continue;
            };
            while let Some((slot, frame)) =
                queue.try_reserve().ok().and_then(|slot| Some((slot, self.hub.poll_frame(lane)?)))
            {
                slot.send(frame);
            }
        }
    }

    fn handle_events(&mut self, events: &mut Vec<LinkEvent>) {
        let now = covey_base::steady_time();
        let until = self.batching.handle_messages(now, events.len());
        // What has been held goes up before the next hold begins.
        if !self.hub.has_waiting(TrafficClass::Urgent) {
            self.held_until = until;
        }
        for (host, update) in events.drain(..).filter_map(|event| self.links.handle(event)) {
            match update {
                LinkUpdate::Message { key, message, frame } => {
                    self.hub.handle_message(now, (host, key), &message, frame)
                }
                LinkUpdate::Closed => self.hub.handle_closed(host),
            }
        }
        let load = self.links.hosts().len() as u32;
        self.stance.send_modify(|it| it.offer.iter_mut().for_each(|offer| offer.load = load));
    }

    fn set_trunk(&mut self, trunk: Option<UplinkQueues>) {
        let is_attached = trunk.is_some();
        self.trunk = trunk;
        self.hub.handle_attached(is_attached);
        self.stance
            .send_modify(|it| it.offer.iter_mut().for_each(|it| it.is_attached = is_attached));
    }
}
