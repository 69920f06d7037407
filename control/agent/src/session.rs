//! The host's session with the master: its hellos, its MACs, and when it may speak.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_spec::Capabilities;
use covey_types::{HostId, JobId, MonoTime, Now};
use covey_wire::tree::UplinkConfig;
use covey_wire::{Contact, Hello, HostSecret, Incarnation, SendingKey, Up};

use crate::{Config, MasterClock};

/// How long a host is silent after the master has told it that it is a clone.
const FENCED_FOR: Duration = Duration::from_secs(3600);

/// What a hello must say of its link.
#[derive(Clone, Debug)]
pub struct LinkInfo {
    /// The master or relay at the other end.
    pub parent: HostId,
    /// See [`Hello::dialled`].
    pub dialled: Option<String>,
    /// The zone and digest of the host's stored [`UplinkConfig`].
    pub zone: String,
    pub uplink_digest: u32,
}

/// What a driver has read of the host.
#[derive(Clone, Debug, Default)]
pub struct HostFacts {
    pub contact: Contact,
    pub facts: BTreeMap<String, String>,
    /// The name of the agent's own OS user, which a policy that limits users needs. The lookup may be
    /// slow, so a driver need give it only for a hello. The last name given is kept.
    pub own_user: Option<String>,
}

struct Link {
    parent: HostId,
    dialled: Option<String>,
    uplink_digest: u32,
    /// Nothing may go out before a link's first hello.
    has_said_hello: bool,
    /// A hello waits for the host's facts.
    is_hello_due: bool,
    is_welcomed: bool,
}

pub(crate) struct Session {
    secret: HostSecret,
    generation: u32,
    encrypts: bool,
    capabilities: Capabilities,
    /// The incarnation in the last hello.
    incarnation: Incarnation,
    link: Option<Link>,
    fenced_until: MonoTime,
    last_heard_at: MonoTime,
    master_clock: MasterClock,
    zone: String,
    ip: String,
    own_user: String,
}

impl Session {
    pub(crate) fn new(now: MonoTime, config: &Config) -> Self {
        Self {
            secret: config.secret,
            generation: config.generation,
            encrypts: false,
            capabilities: config.capabilities.clone(),
            incarnation: Incarnation { id: config.incarnation, ..Incarnation::default() },
            link: None,
            fenced_until: now,
            last_heard_at: now,
            master_clock: MasterClock::default(),
            zone: String::new(),
            ip: String::new(),
            own_user: String::new(),
        }
    }

    pub(crate) fn connect(&mut self, info: LinkInfo) {
        self.zone = info.zone;
        self.link = Some(Link {
            parent: info.parent,
            dialled: info.dialled,
            uplink_digest: info.uplink_digest,
            has_said_hello: false,
            is_hello_due: true,
            is_welcomed: false,
        });
    }

    pub(crate) fn set_encrypts(&mut self, encrypts: bool) {
        self.encrypts = encrypts;
    }

    pub(crate) fn disconnect(&mut self) {
        self.link = None;
    }

    pub(crate) fn note_heard(&mut self, now: MonoTime) {
        self.last_heard_at = now;
    }

    pub(crate) fn handle_welcome(&mut self, now: MonoTime, reading_ms: u64) {
        if let Some(link) = &mut self.link {
            link.is_welcomed = true;
        }
        // This may be another master, with another clock.
        self.master_clock = MasterClock::default();
        self.master_clock.note(now, reading_ms);
    }

    pub(crate) fn handle_heartbeat(&mut self, now: MonoTime, reading_ms: u64) {
        self.master_clock.note(now, reading_ms);
    }

    /// The master wants the hello again, with this nonce.
    pub(crate) fn handle_challenge(&mut self, nonce: u64) {
        self.incarnation.nonce = Some(nonce);
        if let Some(link) = &mut self.link {
            link.is_hello_due = true;
        }
    }

    /// The relay has a new route to the master, which no longer knows this host.
    pub(crate) fn handle_resync(&mut self) {
        if let Some(link) = &mut self.link {
            link.is_hello_due = true;
            link.is_welcomed = false;
        }
    }

    /// Returns whether the fence is for this agent's last hello. A relay may replay an older one.
    pub(crate) fn handle_fence(&mut self, now: MonoTime, incarnation: Incarnation) -> bool {
        if incarnation != self.incarnation {
            return false;
        }
        self.fenced_until = now + FENCED_FOR;
        true
    }

    pub(crate) fn handle_uplink_config(&mut self, config: UplinkConfig) {
        if let Some(link) = &mut self.link {
            link.uplink_digest = config.digest;
        }
        self.zone = config.zone;
    }

    /// Takes new credentials. If their generation is new, returns the [`Up::Renewed`] that tells the
    /// master so, with a MAC under the old secret.
    pub(crate) fn renew(
        &mut self,
        now: MonoTime,
        generation: u32,
        secret: HostSecret,
    ) -> Option<Up> {
        let notice = self.outgoing(now, Up::Renewed { generation });
        let is_new = generation != self.generation;
        self.generation = generation;
        self.secret = secret;
        notice.filter(|_| is_new)
    }

    pub(crate) fn note_facts(&mut self, facts: &HostFacts) {
        if let Some(ip) = facts.contact.ips.first() {
            self.ip.clone_from(ip);
        }
        if let Some(name) = &facts.own_user {
            self.own_user.clone_from(name);
        }
    }

    pub(crate) fn is_hello_due(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_hello_due)
    }

    /// Makes the next hello, with its MACs. Returns `None` if the host has no link, or is fenced.
    pub(crate) fn hello(&mut self, now: Now, facts: HostFacts, jobs: Vec<JobId>) -> Option<Up> {
        let link = self.link.as_mut()?;
        link.is_hello_due = false;
        if now.steady < self.fenced_until {
            return None;
        }
        link.has_said_hello = true;
        self.incarnation.hellos += 1;
        self.incarnation.sent_at = now.wall;
        let hello = Hello {
            contact: facts.contact,
            facts: facts.facts,
            jobs,
            uplink_digest: link.uplink_digest,
            dialled: link.dialled.clone(),
            generation: self.generation,
            incarnation: self.incarnation,
            capabilities: self.capabilities.clone(),
            ..Hello::default()
        };
        Some(self.secret.authenticate_hello(link.parent, hello))
    }

    /// Encrypts a message, or adds its MAC. Returns `None` if the host may not speak now: the message is then dropped,
    /// and whatever matters is sent again after the next welcome.
    pub(crate) fn outgoing(&self, now: MonoTime, message: Up) -> Option<Up> {
        self.sending_key(now).map(|key| key.protect_up(message))
    }

    /// `None` unless the host may speak now.
    pub(crate) fn sending_key(&self, now: MonoTime) -> Option<SendingKey> {
        let has_said_hello = self.link.as_ref().is_some_and(|link| link.has_said_hello);
        (has_said_hello && now >= self.fenced_until)
            .then_some(SendingKey { secret: self.secret, encrypts: self.encrypts })
    }

    /// The incarnation that the agent's last hello gave.
    pub(crate) fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    pub(crate) fn is_welcomed(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_welcomed)
    }

    /// Whether the master's steady clock has certainly passed `deadline_ms`.
    pub(crate) fn is_past(&self, now: MonoTime, deadline_ms: u64) -> bool {
        self.master_clock.at_least(now) > deadline_ms
    }

    pub(crate) fn last_heard_at(&self) -> MonoTime {
        self.last_heard_at
    }

    pub(crate) fn zone(&self) -> &str {
        &self.zone
    }

    pub(crate) fn ip(&self) -> &str {
        &self.ip
    }

    pub(crate) fn own_user(&self) -> &str {
        &self.own_user
    }
}

#[cfg(test)]
mod tests {
    use covey_wire::HostSecrets;
    use covey_wire::tree::MASTER;

    use super::*;
    use crate::testing::{START, config, link};

    fn connected() -> Session {
        let mut session = Session::new(START.steady, &config());
        session.connect(link());
        session
    }

    fn hello(session: &mut Session, now: Now) -> Option<Hello> {
        match session.hello(now, HostFacts::default(), Vec::new())? {
            Up::Hello(hello) => Some(*hello),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_hello_comes_first_on_each_link_and_lists_the_capabilities() {
        let mut session = connected();
        assert_eq!(session.outgoing(START.steady, Up::Heartbeat), None);
        let first = hello(&mut session, START).unwrap();
        assert!(config().secret.verify_hello(MASTER, &first));
        assert_eq!(first.capabilities, Capabilities::all());
        assert_eq!(session.outgoing(START.steady, Up::Heartbeat), Some(Up::Heartbeat));
        session.connect(link());
        assert_eq!(session.outgoing(START.steady, Up::Heartbeat), None);
    }

    #[test]
    fn a_challenge_is_answered_with_its_nonce() {
        let mut session = connected();
        hello(&mut session, START);
        assert!(!session.is_hello_due());
        session.handle_challenge(7);
        assert!(session.is_hello_due());
        let again = hello(&mut session, START).unwrap().incarnation;
        assert_eq!((again.hellos, again.nonce), (2, Some(7)));
    }

    #[test]
    fn only_a_fence_for_the_last_hello_silences_the_host_and_only_for_an_hour() {
        let mut session = connected();
        let older = hello(&mut session, START).unwrap().incarnation;
        let last = hello(&mut session, START).unwrap().incarnation;
        assert!(!session.handle_fence(START.steady, older));
        assert!(session.handle_fence(START.steady, last));
        assert_eq!(session.outgoing(START.steady, Up::Heartbeat), None);
        assert_eq!(hello(&mut session, START.plus_ms(3_599_999)), None);
        assert!(hello(&mut session, START.plus_ms(3_600_000)).is_some());
    }

    #[test]
    fn a_new_generation_is_announced_once_under_the_old_secret() {
        let mut session = connected();
        hello(&mut session, START);
        let new = HostSecret([9; 32].into());
        let notice = session.renew(START.steady, 1, new).unwrap();
        let verified = HostSecrets::new(config().secret).verify_up(notice);
        assert_eq!(verified, Some(Up::Renewed { generation: 1 }));
        assert_eq!(session.renew(START.steady, 1, new), None);
        assert!(new.verify_hello(MASTER, &hello(&mut session, START).unwrap()));
    }
}
