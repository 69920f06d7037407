//! The live tree: which hosts are online, the way to each, and the secrets that authenticate its messages.

use std::collections::BTreeMap;

use covey_spec::{Capabilities, Capability};
use covey_tree::{CloneDetector, CloneVerdict, Inbound, RoutingAction, RoutingTable};
use covey_types::{HostId, HostMap, Key, MonoTime, cbor};
use covey_wire::tree::MASTER;
use covey_wire::{Down, Hello, HostSecret, HostSecrets, Incarnation, SendingKey, Up};

use crate::api::Effect;
use crate::context::{Context, Outgoing};
use crate::defect::Defect;

#[derive(Default)]
pub(crate) struct Network {
    routing_table: RoutingTable,
    sessions: HostMap<Session>,
    /// A host that is offline and not in this map has been so since the lead began.
    offline_since: HostMap<MonoTime>,
    clone_detectors: BTreeMap<HostId, CloneDetector>,
}

/// What is known of a host while it is online.
pub(crate) struct Session {
    /// Where others in its zone dial the host.
    pub(crate) address: String,
    pub(crate) since: MonoTime,
    /// The generation of the host's certificate.
    pub(crate) generation: u32,
    pub(crate) secrets: HostSecrets,
    pub(crate) capabilities: Capabilities,
    /// That of the hello which has begun the session.
    pub(crate) incarnation: Incarnation,
}

/// What has come up the tree. A [`Heard::Message`] has passed its check of authenticity.
pub(crate) enum Heard {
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
    /// A message in this host's name was not the host's own.
    Forged {
        host: HostId,
        parent: HostId,
    },
    Offline(HostId),
}

impl Network {
    pub(crate) fn is_online(&self, host: HostId) -> bool {
        self.sessions.contains(host)
    }

    pub(crate) fn online_count(&self) -> usize {
        self.sessions.len()
    }

    /// Returns the online hosts, in the order of their numbers.
    pub(crate) fn online(&self) -> impl Iterator<Item = HostId> {
        self.routing_table.online().map(|(host, _)| host)
    }

    pub(crate) fn session(&self, host: HostId) -> Option<&Session> {
        self.sessions.get(host)
    }

    /// For a host that is offline, returns since when.
    pub(crate) fn offline_since(&self, cx: &Context, host: HostId) -> Option<MonoTime> {
        (!self.is_online(host))
            .then(|| self.offline_since.get(host).copied().unwrap_or(cx.lead_began))
    }

    /// The relay or master to which a host has its link.
    pub(crate) fn parent(&self, host: HostId) -> Option<HostId> {
        self.routing_table.parent(host)
    }

    /// Returns an online host, each relay above it, and the master.
    pub(crate) fn chain(&self, host: HostId) -> impl Iterator<Item = HostId> {
        self.routing_table.chain(host)
    }

    /// Returns the hosts that have their links to this relay or master.
    pub(crate) fn links_of(&self, parent: HostId) -> impl Iterator<Item = HostId> {
        self.routing_table.children(parent)
    }

    pub(crate) fn handle_message(&mut self, link: HostId, key: Key, message: Up) {
        self.routing_table.handle_message(link, key, message);
    }

    pub(crate) fn handle_closed(&mut self, link: HostId) {
        self.routing_table.handle_closed(link);
    }

    pub(crate) fn poll_heard(&mut self, cx: &Context) -> Option<Heard> {
        loop {
            match self.routing_table.poll_inbound()? {
                Inbound::Hello { host, parent, key, hello } => {
                    return Some(Heard::Hello { host, parent, key, hello });
                }
                Inbound::Offline { host } => {
                    self.end_session(cx.now.steady, host);
                    return Some(Heard::Offline(host));
                }
                Inbound::Message { host, message } => {
                    let Some(session) = self.sessions.get(host) else { continue };
                    if cx.defect.is(Defect::BelievesForgeries)
                        && let Up::Authenticated { frame, .. } = &message
                        && let Some(message) = cbor::decode(frame)
                    {
                        return Some(Heard::Message { host, message });
                    }
                    return Some(match session.secrets.verify_up(message) {
                        Some(message) => Heard::Message { host, message },
                        None => Heard::Forged { host, parent: self.parent(host).unwrap_or(MASTER) },
                    });
                }
            }
        }
    }

    /// Decides whether a hello comes from the one machine that should have this host's key.
    pub(crate) fn judge_incarnation(
        &mut self,
        cx: &mut Context,
        host: HostId,
        incarnation: Incarnation,
    ) -> CloneVerdict {
        self.clone_detectors.entry(host).or_default().judge(incarnation, || cx.random())
    }

    /// Gives a host its place in the tree. Returns the hosts that this takes offline, which are those of its
    /// older session, and whether `parent` is still online. If it is, [`Self::begin_session`] must follow.
    pub(crate) fn admit(
        &mut self,
        cx: &mut Context,
        host: HostId,
        parent: HostId,
    ) -> (Vec<HostId>, bool) {
        self.route_outgoing(cx);
        let is_admitted = self.routing_table.admit(host, parent);
        (self.take_offline(cx.now.steady), is_admitted)
    }

    pub(crate) fn begin_session(&mut self, cx: &mut Context, host: HostId, session: Session) {
        self.route_outgoing(cx);
        self.offline_since.remove(host);
        self.sessions.insert(host, session);
    }

    pub(crate) fn set_address(&mut self, host: HostId, address: String) {
        if let Some(session) = self.sessions.get_mut(host) {
            session.address = address;
        }
    }

    /// A host has a certificate of a later generation, and with it this secret.
    pub(crate) fn renew(&mut self, host: HostId, generation: u32, secret: HostSecret) {
        if let Some(session) = self.sessions.get_mut(host).filter(|it| it.generation < generation) {
            session.generation = generation;
            session.secrets.renew(secret);
        }
    }

    /// Answers whoever has just said hello as this host, and has no session yet.
    pub(crate) fn answer_hello(&mut self, host: HostId, parent: HostId, message: &Down) {
        self.routing_table.answer(host, parent, message);
    }

    /// Ends the host's link to `parent`, after these last messages.
    pub(crate) fn refuse(
        &mut self,
        cx: &mut Context,
        host: HostId,
        parent: HostId,
        last_messages: &[Down],
    ) {
        self.route_outgoing(cx);
        self.routing_table.refuse(host, parent, last_messages);
    }

    /// Ends an online host's link, after these last messages. Returns the hosts that this takes offline.
    pub(crate) fn disconnect(
        &mut self,
        cx: &mut Context,
        host: HostId,
        last_messages: &[Down],
    ) -> Vec<HostId> {
        if let Some(parent) = self.parent(host) {
            self.refuse(cx, host, parent, last_messages);
        }
        self.take_offline(cx.now.steady)
    }

    pub(crate) fn forget(&mut self, host: HostId) {
        self.clone_detectors.remove(&host);
        self.offline_since.remove(host);
    }

    /// Routes what the subsystems have sent. Hosts below one relay that are sent the same bytes share a
    /// message, until [`Self::poll_action`] is called.
    pub(crate) fn route_outgoing(&mut self, cx: &mut Context) {
        while let Some(outgoing) = cx.poll_outgoing() {
            match outgoing {
                Outgoing::ToOne(MASTER, message) => cx.effect(Effect::ToSelf(message)),
                Outgoing::ToMany(hosts, message) if hosts == [MASTER] => {
                    cx.effect(Effect::ToSelf(message))
                }
                Outgoing::ToOne(host, message) => self.route(&[host], &message),
                Outgoing::ToMany(hosts, message) => self.route(&hosts, &message),
            }
        }
    }

    pub(crate) fn poll_action(&mut self) -> Option<RoutingAction> {
        self.routing_table.poll_action()
    }

    /// Ends the sessions that the routing table has dropped, ahead of the messages that it still holds.
    fn take_offline(&mut self, now: MonoTime) -> Vec<HostId> {
        let offline = self.routing_table.take_offline();
        offline.iter().for_each(|&host| self.end_session(now, host));
        offline
    }

    fn end_session(&mut self, now: MonoTime, host: HostId) {
        self.sessions.remove(host);
        self.offline_since.insert(host, now);
    }

    fn route(&mut self, hosts: &[HostId], message: &Down) {
        if !message.needs_mac() {
            return self.routing_table.send(hosts, message);
        }
        for &host in hosts {
            if let Some(session) = self.sessions.get(host) {
                let encrypts = session.capabilities.contains(Capability::Encryption);
                let key = SendingKey { secret: session.secrets.current, encrypts };
                self.routing_table.send(&[host], &key.protect_down(message));
            }
        }
    }
}
