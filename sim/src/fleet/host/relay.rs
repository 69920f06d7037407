//! A relay's links, around the real [`RelayAggregator`].

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use covey_tree::{RelayAggregator, TrafficClass};
use covey_types::HostId;
use covey_types::cbor::{decode, encode};
use covey_wire::{Contact, Down, Up};

use super::HostEvent;
use super::machine::Machine;
use crate::fleet::context::Context;
use crate::fleet::layout::key_of;
use crate::fleet::network::{Arrival, Downlinks, End};
use crate::fleet::scenario::HostFault;
use crate::fleet::schedule::Event;

/// A lying relay repeats a message within one of these times.
const REPLAY_WITHIN: [Duration; 3] =
    [Duration::from_secs(3), Duration::from_secs(20), Duration::from_secs(120)];

#[derive(Default)]
pub(in crate::fleet) struct Relay {
    pub(in crate::fleet) links: Downlinks,
    aggregator: RelayAggregator,
    /// A [`HostEvent::PassUp`] is scheduled.
    will_pass_up: bool,
    /// Each idle host's last facts, with the frame that brought them. An idle host sends the same
    /// frame every 15 s, so it is repeated here, which spares a million cores the work.
    facts: BTreeMap<HostId, (Contact, Bytes)>,
}

/// A message that a lying relay has kept.
#[derive(Debug)]
pub(in crate::fleet) struct Replay {
    host: HostId,
    towards: End,
    frame: Bytes,
}

impl Relay {
    /// The master has welcomed the relay and knows none of its hosts, or the relay has lost the master.
    pub(super) fn set_attached(&mut self, cx: &mut Context, machine: &Machine, is_attached: bool) {
        self.aggregator.handle_attached(is_attached);
        let frame = encode(if is_attached { &Down::Resync } else { &Down::UpstreamLost });
        for host in self.links.hosts() {
            self.send_down(cx, machine, host, frame.clone());
        }
    }

    pub(super) fn pass_down(
        &mut self,
        cx: &mut Context,
        machine: &mut Machine,
        hosts: &[HostId],
        frame: &Bytes,
    ) {
        for &host in hosts {
            machine.spend(cx, cx.costs.relay / 2);
            if machine.suffers(cx, HostFault::Lying)
                && matches!(
                    decode(frame),
                    Some(
                        Down::Start { .. }
                            | Down::EncryptedStart { .. }
                            | Down::Encrypted { .. }
                            | Down::Authenticated { .. }
                    )
                )
            {
                keep(cx, machine, Replay { host, towards: End::Host, frame: frame.clone() });
            }
            if !self.send_down(cx, machine, host, frame.clone()) {
                self.handle_closed(cx, machine, host);
            }
        }
    }

    pub(super) fn disconnect(&mut self, cx: &mut Context, machine: &Machine, host: HostId) {
        self.links.close(&mut cx.network, &mut cx.schedule, host);
        self.handle_closed(cx, machine, host);
    }

    pub(super) fn handle_arrival(
        &mut self,
        cx: &mut Context,
        machine: &mut Machine,
        arrival: Arrival,
    ) {
        let Some(host) = self.links.handle(&mut cx.network, &mut cx.schedule, &arrival) else {
            return;
        };
        let Some(frame) = arrival.frame else { return self.handle_closed(cx, machine, host) };
        machine.spend(cx, cx.costs.relay / 2);
        let message = decode(&frame).expect("hosts write what relays read");
        match &message {
            // A heartbeat ends at the link that it came on.
            Up::Heartbeat => return,
            Up::Facts { contact, .. } => {
                self.facts.insert(host, (contact.clone(), frame.clone()));
            }
            Up::Authenticated { .. } | Up::Encrypted { .. }
                if machine.suffers(cx, HostFault::Lying) =>
            {
                keep(cx, machine, Replay { host, towards: End::Upstream, frame: frame.clone() });
            }
            _ => {}
        }
        self.aggregate(cx, machine, host, &message, frame);
    }

    pub(super) fn replay(&mut self, cx: &mut Context, machine: &Machine, replay: Replay) {
        let Replay { host, towards, frame } = replay;
        if towards == End::Host {
            self.send_down(cx, machine, host, frame);
        } else if let Some(message) = decode(&frame) {
            self.aggregate(cx, machine, host, &message, frame);
        }
    }

    pub(super) fn repeat_facts(&mut self, cx: &mut Context, machine: &Machine) {
        let now = machine.now(cx).steady;
        for (&host, (contact, frame)) in &self.facts {
            // The aggregator reads only the contact, and passes the frame on as it is.
            let contact = contact.clone();
            let message = Up::Facts { contact, facts: BTreeMap::new(), mac: Default::default() };
            self.aggregator.handle_message(now, (host, key_of(host)), &message, frame.clone());
        }
        self.pass_up_soon(cx, machine);
    }

    /// Takes the frames that wait for the relay's own uplink.
    pub(super) fn take_frames(&mut self) -> Vec<Bytes> {
        self.will_pass_up = false;
        std::iter::from_fn(|| self.aggregator.poll_frame(TrafficClass::Urgent)).collect()
    }

    fn aggregate(
        &mut self,
        cx: &mut Context,
        machine: &Machine,
        host: HostId,
        message: &Up,
        frame: Bytes,
    ) {
        let now = machine.now(cx).steady;
        self.aggregator.handle_message(now, (host, key_of(host)), message, frame);
        self.pass_up_soon(cx, machine);
    }

    fn handle_closed(&mut self, cx: &mut Context, machine: &Machine, host: HostId) {
        self.facts.remove(&host);
        self.aggregator.handle_closed(host);
        self.pass_up_soon(cx, machine);
    }

    /// What arrives while the relay is busy goes up together.
    fn pass_up_soon(&mut self, cx: &mut Context, machine: &Machine) {
        if !std::mem::replace(&mut self.will_pass_up, true) {
            cx.schedule.at(machine.busy_until, Event::Host(machine.host, HostEvent::PassUp));
        }
    }

    /// Returns whether the host has a link here.
    fn send_down(&self, cx: &mut Context, machine: &Machine, host: HostId, frame: Bytes) -> bool {
        let Some(link) = self.links.of(host) else { return false };
        cx.network.send(&mut cx.schedule, link, End::Upstream, machine.busy_until, frame);
        true
    }
}

fn keep(cx: &mut Context, machine: &Machine, replay: Replay) {
    let within = REPLAY_WITHIN[cx.schedule.rng.usize(..REPLAY_WITHIN.len())];
    let delay = cx.schedule.up_to(within);
    cx.last_replay_at = cx.last_replay_at.max(cx.schedule.now + delay);
    cx.schedule.after(delay, Event::Host(machine.host, HostEvent::Replay(replay)));
}
