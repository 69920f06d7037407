//! The master's end of the tree: which hosts are online, and the way to each.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use covey_pki::Identity;
use covey_swarm::Rack;
use covey_tree::{Inbound, RoutingAction, RoutingTable};
use covey_types::{HostId, JobId, Key, UnixMs};
use covey_wire::tree::RelayOffer;
use covey_wire::{Down, HostSecrets, ToEndpoint, Up};
use tokio::sync::{mpsc, watch};

use crate::Region;
use crate::links::{Acceptor, Advertisement, LinkEvent, LinkNews, Links};
use crate::swarms::Swarm;

/// What the tree's owner needs to hear. Swarm traffic stays inside.
#[derive(Debug)]
pub enum TreeEvent {
    Heard(Inbound),
    /// A message in this host's name was not its own.
    Forged {
        host: HostId,
        parent: HostId,
    },
    ForSource {
        job: JobId,
        order: ToEndpoint,
    },
    /// For the master's own bridge.
    ForBridge {
        job: JobId,
        pass: Vec<u8>,
        order: ToEndpoint,
    },
    /// No pieces can reach this host. `error` is the source's last try.
    CutOff {
        host: HostId,
        job: JobId,
        error: String,
    },
}

/// An online host.
pub struct Member {
    pub name: String,
    pub key: Key,
    /// Where others in its zone dial it.
    pub address: String,
    /// Its zone's place in the topology. The root's is zero.
    pub zone: usize,
    pub rack: Option<Rack>,
    /// The digest of the place that it knows.
    pub place: u32,
    pub since_ms: UnixMs,
    /// That of its credentials.
    pub generation: u32,
    pub secrets: HostSecrets,
}

pub struct LiveTree {
    pub(crate) identity: Arc<Identity>,
    pub(crate) routing_table: RoutingTable,
    pub(crate) members: HashMap<HostId, Member>,
    pub(crate) regions: Vec<Region>,
    pub(crate) swarms: HashMap<JobId, Swarm>,
    pub(crate) notices: VecDeque<TreeEvent>,
    links: Links,
    stance: watch::Sender<Advertisement>,
}

impl Member {
    /// Hosts that name the same rack are kept close in swarms that they join from now on.
    pub fn set_rack(&mut self, rack: Option<&str>) {
        self.rack = rack.map(|name| BuildHasherDefault::<DefaultHasher>::new().hash_one(name));
    }
}

impl LiveTree {
    /// `identity` signs tickets and routes.
    pub fn new(identity: Arc<Identity>) -> Self {
        let (routing_table, members, regions, swarms, notices, links, stance) = Default::default();
        Self { identity, routing_table, members, regions, swarms, notices, links, stance }
    }

    /// The way in for hosts' links, and their events for [`Self::handle`].
    pub fn open(&self, epoch: u64) -> (Acceptor, mpsc::Receiver<LinkEvent>) {
        let (events, receiver) = mpsc::channel(1024);
        let offer = RelayOffer { is_attached: true, epoch: Some(epoch), ..RelayOffer::default() };
        self.stance.send_modify(|stance| stance.offer = Some(offer));
        (Acceptor { stance: self.stance.subscribe(), events }, receiver)
    }

    /// Whether there are other masters, to which hosts turn as soon as this one falls silent.
    pub fn set_has_siblings(&self, has_siblings: bool) {
        self.stance.send_modify(|stance| stance.has_siblings = has_siblings);
    }

    pub fn handle(&mut self, event: LinkEvent) {
        match self.links.handle(event) {
            Some((host, LinkNews::Message { key, message, .. })) => {
                self.routing_table.handle_message(host, key, message)
            }
            Some((host, LinkNews::Closed)) => self.routing_table.handle_closed(host),
            None => {}
        }
    }

    pub fn poll_notice(&mut self) -> Option<TreeEvent> {
        while self.notices.is_empty() {
            let heard = self.routing_table.poll_inbound()?;
            self.hear(heard);
        }
        self.notices.pop_front()
    }

    /// Puts what has been sent on the links. Until then, hosts that are told alike share a message.
    /// Says whether there was anything.
    pub fn flush(&mut self) -> bool {
        let mut was_any = false;
        while let Some(action) = self.routing_table.poll_action() {
            was_any = true;
            match action {
                RoutingAction::Send(host, frame) => {
                    let has_hosts = self.routing_table.children(host).next().is_some();
                    (!self.links.send(host, frame, has_hosts))
                        .then(|| self.routing_table.handle_closed(host));
                }
                RoutingAction::Close(host) => {
                    self.links.close(host);
                    self.routing_table.handle_closed(host);
                }
            }
        }
        was_any
    }

    /// Ends a host's older session, whose notices must be handled before [`Self::seat`] is called.
    /// Says whether there is still a way to `parent`.
    pub fn admit(&mut self, host: HostId, parent: HostId) -> bool {
        self.routing_table.admit(host, parent)
    }

    /// Brings an admitted host online.
    pub fn seat(&mut self, host: HostId, member: Member) {
        self.members.insert(host, member);
    }

    pub fn refuse(&mut self, host: HostId, parent: HostId, words: &[Down]) {
        self.routing_table.refuse(host, parent, words);
    }

    pub fn answer(&mut self, host: HostId, parent: HostId, message: &Down) {
        self.routing_table.answer(host, parent, message);
    }

    pub fn routing_table(&self) -> &RoutingTable {
        &self.routing_table
    }

    pub fn member(&mut self, host: HostId) -> Option<&mut Member> {
        self.members.get_mut(&host)
    }

    pub fn members(&self) -> impl Iterator<Item = (HostId, &Member)> {
        self.members.iter().map(|(&host, member)| (host, member))
    }

    pub fn is_online(&self, host: HostId) -> bool {
        self.members.contains_key(&host)
    }

    pub fn online_count(&self) -> usize {
        self.members.len()
    }

    /// Does nothing for an offline host.
    pub fn send(&mut self, host: HostId, message: Down) {
        self.send_all(&[host], &message);
    }

    pub fn send_all(&mut self, hosts: &[HostId], message: &Down) {
        if !message.needs_mac() {
            return self.routing_table.send(hosts, message);
        }
        for (host, member) in hosts.iter().filter_map(|it| self.members.get_key_value(it)) {
            self.routing_table.send(&[*host], &member.secrets.current.authenticate_down(message));
        }
    }

    fn hear(&mut self, heard: Inbound) {
        let Inbound::Message { host, message } = heard else { return self.hear_true(heard) };
        match self.members.get(&host).map(|member| member.secrets.verify_up(message)) {
            Some(Some(message)) => self.hear_true(Inbound::Message { host, message }),
            Some(None) => {
                let parent = self.routing_table.parent(host).unwrap_or(covey_wire::tree::MASTER);
                self.notices.push_back(TreeEvent::Forged { host, parent });
            }
            None => {}
        }
    }

    fn hear_true(&mut self, heard: Inbound) {
        match heard {
            Inbound::Message { host, message: Up::ReplaceUploader { job, uploader } } => {
                self.handle_replace(job, host, uploader)
            }
            Inbound::Message { host, message: Up::Starved { job, done_bytes } } => {
                self.handle_starved(job, host, done_bytes)
            }
            Inbound::Message { host, message: Up::Bridge { job, message: news } } => {
                _ = self.hear_uploader(job, Some(host), news)
            }
            Inbound::Offline { host } => {
                self.members.remove(&host);
                self.notices.push_back(TreeEvent::Heard(heard));
                for job in Vec::from_iter(self.swarms.keys().copied()) {
                    self.lose_bridge(job, host);
                    self.leave_swarm(job, host);
                }
            }
            heard => self.notices.push_back(TreeEvent::Heard(heard)),
        }
    }
}
