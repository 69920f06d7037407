//! Which hosts are online, and the way to each.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use covey_job::wire::{Down, Hello, Peer, Up};
use covey_job::{HostId, JobId};
use covey_link::{Identity, PublicKey};
use covey_swarm::Rack;
use tokio::sync::mpsc;

use crate::host_link::{Happened, LinkEvent};
use crate::swarms::Swarm;

/// What a zone's owner needs to hear. Swarm traffic stays inside the zone.
#[derive(Debug)]
pub enum Notice {
    /// Answer with [`Zone::admit`] or [`Zone::refuse`].
    Hello {
        host: HostId,
        key: PublicKey,
        hello: Hello,
    },
    Offline {
        host: HostId,
    },
    /// From an admitted host, and none of the zone's own business.
    Message {
        host: HostId,
        message: Up,
    },
    /// The job's source should dial this host and feed it.
    Taker {
        job: JobId,
        peer: Peer,
    },
    /// No pieces can reach this host. `error` is the source's last try.
    CutOff {
        host: HostId,
        job: JobId,
        error: String,
    },
}

pub struct Zone {
    pub(crate) identity: Arc<Identity>,
    pub(crate) links: HashMap<HostId, HostLink>,
    pub(crate) swarms: HashMap<JobId, Swarm>,
    pub(crate) notices: VecDeque<Notice>,
}

pub(crate) struct HostLink {
    serial: u64,
    sender: mpsc::Sender<Down>,
    pub(crate) key: PublicKey,
    /// Set once the host is admitted.
    pub(crate) place: Option<(Peer, Option<Rack>)>,
}

impl Zone {
    /// `identity` signs the zone's tickets.
    pub fn new(identity: Arc<Identity>) -> Self {
        Self { identity, links: HashMap::new(), swarms: HashMap::new(), notices: VecDeque::new() }
    }

    pub fn handle(&mut self, LinkEvent { host, serial, what }: LinkEvent) {
        let current = self.links.get(&host).filter(|link| link.serial == serial);
        match (what, current) {
            (Happened::Opened { key, sender }, _) => {
                self.drop_link(host);
                self.links.insert(host, HostLink { serial, sender, key, place: None });
            }
            (_, None) => {}
            (Happened::Closed, _) => self.drop_link(host),
            (Happened::Message(Up::Hello(hello)), Some(&HostLink { key, place: None, .. })) => {
                self.notices.push_back(Notice::Hello { host, key, hello });
            }
            (Happened::Message(_), Some(HostLink { place: None, .. })) => {}
            (Happened::Message(message), _) => self.handle_message(host, message),
        }
    }

    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// Brings a host online. `peer` is how others will reach it.
    pub fn admit(&mut self, peer: Peer, zone: &str) {
        let host = peer.id;
        self.links.entry(host).and_modify(|link| link.place = Some((peer, None)));
        self.send(host, Down::Welcome { zone: zone.into(), now_ms: covey_link::steady_ms() });
    }

    pub fn refuse(&mut self, host: HostId, reason: String) {
        self.send(host, Down::Refused { reason });
        self.drop_link(host);
    }

    /// Hosts that name the same rack are kept close in swarms that they join from now on.
    pub fn set_rack(&mut self, host: HostId, rack: Option<&str>) {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        if let Some((_, place)) = self.links.get_mut(&host).and_then(|link| link.place.as_mut()) {
            *place = rack.map(|name| BuildHasherDefault::<DefaultHasher>::new().hash_one(name));
        }
    }

    pub fn is_online(&self, host: HostId) -> bool {
        self.links.get(&host).is_some_and(|link| link.place.is_some())
    }

    pub fn online_count(&self) -> usize {
        self.links.values().filter(|link| link.place.is_some()).count()
    }

    /// Does nothing for an offline host.
    pub fn send(&mut self, host: HostId, message: Down) {
        if self.links.get(&host).is_some_and(|link| link.sender.try_send(message).is_err()) {
            self.drop_link(host);
        }
    }

    fn handle_message(&mut self, host: HostId, message: Up) {
        match message {
            Up::Replace { job, feeder } => self.track(job, |t| t.handle_replace(host.0, feeder.0)),
            Up::Starved { job, done_bytes } => {
                self.track(job, |t| t.handle_starved(host.0, done_bytes))
            }
            Up::Hello(_) | Up::Heartbeat | Up::Unknown => {}
            message => self.notices.push_back(Notice::Message { host, message }),
        }
    }

    fn drop_link(&mut self, host: HostId) {
        if self.links.remove(&host).is_some_and(|link| link.place.is_some()) {
            self.notices.push_back(Notice::Offline { host });
            for job in Vec::from_iter(self.swarms.keys().copied()) {
                self.leave_swarm(job, host);
            }
        }
    }
}
