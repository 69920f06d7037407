//! One run of an agent's process: the real core, with its uplink and, on a relay, its downlinks.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_agent_core::{Agent, Config, Effect, HostFacts, Input, Keys, LinkInfo, StoredJournal};
use covey_report::Outcome;
use covey_swarm::Time;
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, JobId};
use covey_wire::tree::MASTER;
use covey_wire::{Down, Grant, HostSecrets, Up};
use covey_workload::Offer;

use super::HostEvent;
use super::machine::Machine;
use super::relay::Relay;
use crate::fleet::context::Context;
use crate::fleet::layout::{name_of, secret_of};
use crate::fleet::network::{End, LinkId, Upstream};
use crate::fleet::scenario::{HostFault, Scenario};
use crate::fleet::schedule::{Alarm, Event};

/// A host with no welcome for this long starts over.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a relay has to find a route to the master, before its hosts try its siblings.
const UPSTREAM_LOST_TIMEOUT: Duration = Duration::from_secs(3);
/// The waits between dials double, from the first to the longest.
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_HOST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_RELAY_BACKOFF: Duration = Duration::from_secs(2);
/// A Linux host reports this many facts, of about the length of those below.
const FACTS: usize = 12;
/// A link carries this many heartbeats each way between two reports of facts.
const HEARTBEATS_PER_REPORT: usize = 3;

/// A grant counts as signed if it can be decoded. No simulated job has secrets.
struct PlainKeys;

impl Keys for PlainKeys {
    fn open_grant(&self, signed: &[u8]) -> Result<Grant, String> {
        decode(signed).ok_or("bad signature".into())
    }

    fn unseal(&self, _: &[u8], _: &[u8], _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn sign_journal_page(&self, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }
}

pub(super) struct AgentProcess {
    core: Agent<PlainKeys>,
    secrets: HostSecrets,
    uplink: Option<Uplink>,
    /// Present once the master has made this host a relay.
    pub(super) relay: Option<Box<Relay>>,
    /// The zone and digest of the last [`Down::UplinkConfig`].
    zone: String,
    uplink_digest: u32,
    backoff: Duration,
    dial_at: Option<Time>,
    alarm: Alarm,
    /// Its core has deadlines for as long as it has exclusive instances.
    runs_services: bool,
}

struct Uplink {
    link: LinkId,
    /// Since when the master has not known of this link.
    unwelcomed_since: Option<Time>,
    /// The relay at the other end has no route to the master.
    is_upstream_lost: bool,
}

impl AgentProcess {
    pub(super) fn start(cx: &mut Context, machine: &Machine, journal: StoredJournal) -> Self {
        let host = machine.host;
        let config = Config {
            incarnation: cx.schedule.rng.u64(..),
            boot_id: machine.boots.to_string(),
            remembered_jobs: cx.scenario.remembered_jobs,
            ..Config::new(host, name_of(host), secret_of(host))
        };
        let secrets = HostSecrets::new(config.secret);
        let now = machine.now(cx);
        let core = match cx.scenario {
            #[cfg(feature = "defects")]
            Scenario { defect: Some(crate::fleet::Defect::Agent(defect)), .. } => {
                Agent::with_defect(now, config, PlainKeys, journal, Some(*defect))
            }
            Scenario { .. } => Agent::new(now, config, PlainKeys, journal),
        };
        let mut process = Self {
            core: core.expect("the journal has this version's format"),
            secrets,
            uplink: None,
            relay: None,
            zone: String::new(),
            uplink_digest: 0,
            backoff: FIRST_BACKOFF,
            dial_at: None,
            alarm: Alarm::default(),
            runs_services: cx.scenario.services.is_some(),
        };
        process.input(cx, machine, Input::Workloads(cx.services.tasks.restore(host).into()));
        process.dial_after(cx, machine, Duration::ZERO);
        process
    }

    pub(super) fn link(&self) -> Option<LinkId> {
        self.uplink.as_ref().map(|uplink| uplink.link)
    }

    pub(super) fn is_welcomed(&self) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| uplink.unwelcomed_since.is_none())
    }

    /// Whether the core has no live job, and so no deadline.
    pub(super) fn is_idle(&self) -> bool {
        (self.runs_services || self.core.poll_timeout().is_none())
            && self.core.live_counts() == Default::default()
    }

    pub(super) fn input(&mut self, cx: &Context, machine: &Machine, input: Input) {
        self.core.handle(machine.now(cx), input);
    }

    /// Carries out the effects that concern the link, and returns the next that does not.
    pub(super) fn poll_effect(&mut self, cx: &mut Context, machine: &Machine) -> Option<Effect> {
        while let Some(effect) = self.core.poll_effect() {
            match effect {
                Effect::Send(message) => self.send(cx, machine, &message),
                Effect::Reconnect => self.hang_up(cx, machine),
                Effect::ReadFacts => self.read_facts(cx, machine),
                effect => return Some(effect),
            }
        }
        if let Some(deadline) = self.core.poll_timeout() {
            let time = machine.clock.when(deadline);
            if self.alarm.set(time) {
                cx.schedule.at(time, Event::Host(machine.host, HostEvent::Timer));
            }
        }
        None
    }

    pub(super) fn handle_timer(&mut self, cx: &mut Context, machine: &Machine) {
        let now = cx.schedule.now;
        if self.alarm.take_due(now) {
            self.input(cx, machine, Input::Timeout);
        }
        let unwelcomed_since = self.uplink.as_ref().and_then(|uplink| uplink.unwelcomed_since);
        if unwelcomed_since.is_some_and(|since| now >= since + WELCOME_TIMEOUT) {
            self.hang_up(cx, machine);
        }
    }

    /// Returns whether the host is due to look for an upstream, and still needs one.
    pub(super) fn take_dial(&mut self, now: Time) -> bool {
        let is_due = self.dial_at.take_if(|at| *at <= now).is_some();
        is_due && self.uplink.as_ref().is_none_or(|uplink| uplink.is_upstream_lost)
    }

    pub(super) fn back_off(&mut self, cx: &mut Context, machine: &Machine) {
        let is_relay = cx.layout.is_relay(machine.host);
        let longest = if is_relay { LONGEST_RELAY_BACKOFF } else { LONGEST_HOST_BACKOFF };
        let wait = self.backoff / 4 + cx.schedule.up_to(self.backoff * 3 / 4);
        self.backoff = (self.backoff * 2).min(longest);
        self.dial_after(cx, machine, wait);
    }

    /// Takes a new link, in place of any other.
    pub(super) fn connect(&mut self, cx: &mut Context, machine: &Machine, link: LinkId) {
        self.disconnect(cx, machine);
        self.uplink = Some(Uplink { link, unwelcomed_since: None, is_upstream_lost: false });
        self.await_welcome(cx, machine);
        let parent = match cx.network.upstream(link) {
            Upstream::Relay(relay) => relay,
            Upstream::Leader(_) => MASTER,
        };
        let zone = self.zone.clone();
        let info = LinkInfo { parent, dialled: None, zone, uplink_digest: self.uplink_digest };
        self.input(cx, machine, Input::Connected(info));
    }

    pub(super) fn hang_up(&mut self, cx: &mut Context, machine: &Machine) {
        self.disconnect(cx, machine);
        self.back_off(cx, machine);
    }

    /// Handles a message from the uplink, as the agent's uplink task does before its core.
    pub(super) fn receive(&mut self, cx: &mut Context, machine: &mut Machine, message: Down) {
        let Some(message) = self.secrets.verify_down(message) else {
            return self.input(cx, machine, Input::Forgery);
        };
        match &message {
            Down::For { hosts, frame } => {
                if let Some(relay) = &mut self.relay {
                    relay.pass_down(cx, machine, hosts, frame);
                }
            }
            &Down::Disconnect { host } => {
                if let Some(relay) = &mut self.relay {
                    relay.disconnect(cx, machine, host);
                }
            }
            Down::RelayConfig(_) if self.relay.is_none() => {
                let is_attached = self.is_welcomed();
                self.relay.insert(Box::default()).set_attached(cx, machine, is_attached);
            }
            Down::UplinkConfig(config) => {
                self.zone.clone_from(&config.zone);
                self.uplink_digest = config.digest;
            }
            Down::UpstreamLost => return self.handle_upstream_lost(cx, machine),
            Down::Resync => {
                self.await_welcome(cx, machine);
                self.note_upstream_found();
            }
            Down::Welcome { .. } => self.handle_welcome(cx, machine),
            &Down::Start { job, .. } | &Down::EncryptedStart { job, .. } => {
                machine.spend(cx, cx.costs.agent);
                cx.checker.note_grant(job, machine.host);
                if machine.suffers(cx, HostFault::Lying) {
                    self.forge_results(cx, machine, job);
                }
            }
            &Down::Recorded { job } => cx.checker.note_acknowledgement(job, machine.host),
            _ => {}
        }
        self.input(cx, machine, Input::Message(message));
    }

    pub(super) fn handle_upstream_lost(&mut self, cx: &mut Context, machine: &Machine) {
        self.await_welcome(cx, machine);
        if let Some(uplink) = &mut self.uplink {
            uplink.is_upstream_lost = true;
        }
        self.dial_after(cx, machine, UPSTREAM_LOST_TIMEOUT);
    }

    /// Sends what waits at the relay.
    pub(super) fn pass_up(&mut self, cx: &mut Context, machine: &Machine) {
        let Some(relay) = &mut self.relay else { return };
        for frame in relay.take_frames() {
            if let Some(link) = self.link() {
                cx.network.send(&mut cx.schedule, link, End::Host, machine.busy_until, frame);
            }
        }
    }

    /// Sends what an idle host sends between one report of its facts and the next.
    pub(super) fn report_while_idle(&mut self, cx: &mut Context, machine: &Machine) {
        self.read_facts(cx, machine);
        if let Some(relay) = &mut self.relay {
            relay.repeat_facts(cx, machine);
            for _ in 0..HEARTBEATS_PER_REPORT {
                self.send(cx, machine, &Up::Heartbeat);
            }
        }
    }

    fn handle_welcome(&mut self, cx: &mut Context, machine: &Machine) {
        self.backoff = FIRST_BACKOFF;
        self.note_upstream_found();
        if let Some(uplink) = &mut self.uplink {
            uplink.unwelcomed_since = None;
        }
        if let Some(relay) = &mut self.relay {
            relay.set_attached(cx, machine, true);
        }
    }

    fn note_upstream_found(&mut self) {
        if let Some(uplink) = &mut self.uplink {
            uplink.is_upstream_lost = false;
        }
    }

    /// Notes that the master does not know of the link, and so of none of a relay's hosts.
    fn await_welcome(&mut self, cx: &mut Context, machine: &Machine) {
        let Some(uplink) = self.uplink.as_mut().filter(|it| it.unwelcomed_since.is_none()) else {
            return;
        };
        uplink.unwelcomed_since = Some(cx.schedule.now);
        cx.schedule.after(WELCOME_TIMEOUT, Event::Host(machine.host, HostEvent::Timer));
        if let Some(relay) = &mut self.relay {
            relay.set_attached(cx, machine, false);
        }
    }

    fn disconnect(&mut self, cx: &mut Context, machine: &Machine) {
        let Some(uplink) = self.uplink.take() else { return };
        cx.network.close(&mut cx.schedule, uplink.link, End::Host);
        if let Some(relay) = &mut self.relay {
            relay.set_attached(cx, machine, false);
        }
        self.input(cx, machine, Input::Disconnected);
    }

    fn dial_after(&mut self, cx: &mut Context, machine: &Machine, delay: Duration) {
        self.dial_at = Some(cx.schedule.now + delay);
        cx.schedule.after(delay, Event::Dial(machine.host));
    }

    pub(super) fn postpone_dial(&mut self, cx: &mut Context, machine: &Machine, until: Time) {
        self.dial_after(cx, machine, until.saturating_sub(cx.schedule.now));
    }

    fn read_facts(&mut self, cx: &Context, machine: &Machine) {
        // Facts are only weighed in the measurement of an idle fleet. Elsewhere they would cost time.
        let count = if cx.scenario.idle.is_zero() { 0 } else { FACTS };
        let fact = |number| (format!("fact_{number:04}"), "a fact".to_owned());
        let offer = cx.scenario.services.as_ref().map(|plan| {
            (Offer::FACT.into(), format!("cpus={}", plan.host_millicpus as f64 / 1000.0))
        });
        let facts = BTreeMap::from_iter((0..count).map(fact).chain(offer));
        let contact = cx.layout.contact(machine.host);
        self.input(cx, machine, Input::Facts(HostFacts { contact, facts, own_user: None }));
    }

    /// Says `ok` for every other host, under the only secret that this host has.
    fn forge_results(&mut self, cx: &mut Context, machine: &Machine, job: JobId) {
        let others = cx.scenario.host_numbers().map(HostId).filter(|&host| host != machine.host);
        let result = Up::Result { job, outcome: Outcome::ok().into() };
        let frame = encode(&self.secrets.current.authenticate_up(result));
        let message = Up::From { hosts: others.collect(), key: None, frame, is_bulk: false };
        self.send(cx, machine, &message);
    }

    fn send(&self, cx: &mut Context, machine: &Machine, message: &Up) {
        if let Some(link) = self.link() {
            cx.network.send(&mut cx.schedule, link, End::Host, machine.busy_until, encode(message));
        }
    }
}
