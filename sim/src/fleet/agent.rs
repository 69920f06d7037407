//! Agents and relays, wired as `covey-agent` and `covey-relay` wire them. The journal is a map.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use covey_agent_core::MasterClock;
use covey_report::{Outcome, Status};
use covey_tree::{RelayAggregator, TrafficClass};
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, JobId, Key};
use covey_wire::{Contact, Down, Grant, Hello, Up};

use super::world::{Event, World};
use super::{Defect, Fault};

const WELCOME_PATIENCE: Duration = Duration::from_secs(60);
const ADRIFT_PATIENCE: Duration = Duration::from_secs(3);
const CHORES_EVERY: Duration = Duration::from_secs(15);
const HEARTBEATS_A_CHORE: usize = 3;
/// As many as a Linux host has, and about as long.
const FACTS: usize = 12;

#[derive(Default)]
pub(super) struct Agent {
    pub(super) is_welcomed: bool,
    clock: MasterClock,
    journal: Vec<(JobId, Stage)>,
    /// What it has really started, whatever its journal says.
    started: Vec<JobId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Ended(Status),
    Recorded,
}

#[derive(Default)]
pub(super) struct Relay {
    hub: RelayAggregator,
    is_retryable: bool,
}

impl Agent {
    pub(super) fn runs(&self, job: JobId) -> usize {
        self.started.iter().filter(|&&it| it == job).count()
    }

    fn stage(&self, job: JobId) -> Option<Stage> {
        self.journal.iter().find(|it| it.0 == job).map(|it| it.1)
    }

    fn set(&mut self, job: JobId, stage: Stage) {
        self.journal.retain(|it| it.0 != job);
        self.journal.push((job, stage));
    }
}

impl World<'_> {
    pub(super) fn say_hello(&mut self, host: u32) {
        let open = self.agents[host as usize].journal.iter().filter(|it| it.1 != Stage::Recorded);
        self.say(
            host,
            &Up::Hello(Hello { jobs: open.map(|it| it.0).collect(), ..Hello::default() }),
        );
        self.doubt(host, WELCOME_PATIENCE);
    }

    pub(super) fn agent_hears(&mut self, host: u32, frame: &Bytes) {
        let (now_ms, agent) = (self.now_ms(), &mut self.agents[host as usize]);
        match decode(frame).expect("the master writes what agents read") {
            Down::Welcome { now_ms: reading, .. } => {
                agent.clock = MasterClock::default();
                agent.clock.note(covey_types::MonoTime::from_ms(now_ms), reading);
                for (job, stage) in agent.journal.clone() {
                    if let Stage::Ended(status) = stage {
                        self.report(host, job, status);
                    }
                }
                self.set_attached(host, true, &Down::Resync);
            }
            Down::UpstreamLost => {
                self.detach(host);
                self.doubt(host, ADRIFT_PATIENCE);
            }
            Down::Resync => {
                self.detach(host);
                self.say_hello(host);
            }
            Down::For { hosts, frame } => {
                hosts.iter().for_each(|it| self.pass_down(host, it.0, &frame))
            }
            Down::Disconnect { host: below } => {
                self.close_door(host, below.0);
                self.relay_hears(host, below.0, None);
            }
            Down::Start { job, spec, grant, by_ms } => {
                self.start(host, job, (&spec, &grant), by_ms)
            }
            Down::Cancel { job, .. } if agent.stage(job).is_none() => {
                self.finish(host, job, Status::Cancelled)
            }
            Down::Recorded { job } if matches!(agent.stage(job), Some(Stage::Ended(_))) => {
                agent.set(job, Stage::Recorded)
            }
            _ => {}
        }
    }

    fn start(&mut self, host: u32, job: JobId, (spec, grant): (&[u8], &[u8]), by_ms: Option<u64>) {
        self.spend(host, self.scenario.costs.agent);
        if self.suffers(host, Fault::Lying).is_some() {
            self.forge(host, job);
        }
        let skew = self
            .faults_of(host)
            .find_map(|it| if let Fault::Skewed(by) = it.0 { Some(by) } else { None });
        let (now_ms, agent) = (self.now_ms(), &mut self.agents[host as usize]);
        let grant: Grant = decode(grant).expect("the master writes what agents read");
        let checked = grant.check(
            covey_types::Timestamp::from_ms(now_ms.saturating_add_signed(skew.unwrap_or(0) * 1000)),
            0,
            HostId(host),
            spec,
        );
        let is_late = by_ms.is_some_and(|by_ms| {
            agent.clock.at_least(covey_types::MonoTime::from_ms(now_ms)) > by_ms
        });
        let forgets = self.scenario.defect == Some(Defect::DenialsAreForgotten);
        match (agent.stage(job), self.scenario.task) {
            (Some(Stage::Recorded), _) => self.report(host, job, Status::Lost),
            (Some(_), _) => {}
            (None, _) if checked.is_err() && forgets => self.report(host, job, Status::Denied),
            (None, _) if checked.is_err() => self.finish(host, job, Status::Denied),
            (None, None) => {
                agent.started.push(job);
                self.report(host, job, Status::Ok);
            }
            (None, Some(_)) if is_late => self.finish(host, job, Status::Unreachable),
            (None, Some(takes)) => {
                agent.started.push(job);
                agent.set(job, Stage::Running);
                self.queue.push(self.now + takes, Event::TaskEnds(host, job));
            }
        }
    }

    pub(super) fn end_task(&mut self, host: u32, job: JobId) {
        self.finish(host, job, Status::Ok);
    }

    pub(super) fn crash_agent(&mut self, host: u32) {
        self.hang_up(host);
        if self.scenario.defect == Some(Defect::JournalIsLost) {
            self.agents[host as usize].journal.clear();
        }
    }

    fn finish(&mut self, host: u32, job: JobId, status: Status) {
        self.agents[host as usize].set(job, Stage::Ended(status));
        self.report(host, job, status);
    }

    fn report(&mut self, host: u32, job: JobId, status: Status) {
        self.say(host, &secret_of(host).authenticate_up(result(job, status)));
    }

    /// Speaks for every other machine.
    fn forge(&mut self, liar: u32, job: JobId) {
        let others = (1..self.machines.len() as u32).map(HostId);
        let hosts = others.filter(|it| it.0 != liar).collect();
        let frame = encode(&secret_of(liar).authenticate_up(result(job, Status::Failed)));
        self.say(liar, &Up::From { hosts, key: None, frame, is_bulk: false });
    }

    fn say(&mut self, host: u32, message: &Up) {
        self.send_up(host, Some(encode(message)));
    }

    fn doubt(&mut self, host: u32, after: Duration) {
        if let Some((_, serial)) = self.machines[host as usize].link {
            self.queue.push(self.now + after, Event::Doubt { host, serial });
        }
    }

    pub(super) fn detach(&mut self, host: u32) {
        self.set_attached(host, false, &Down::UpstreamLost);
    }

    fn set_attached(&mut self, host: u32, is_attached: bool, word: &Down) {
        self.agents[host as usize].is_welcomed = is_attached;
        if let Some(relay) = self.relays.get_mut(host as usize) {
            relay.hub.handle_attached(is_attached);
            for below in Vec::from_iter(self.doors[host as usize].keys().copied()) {
                self.send_down(host, below, Some(encode(word)), Duration::ZERO);
            }
        }
    }

    fn pass_down(&mut self, relay: u32, host: u32, frame: &Bytes) {
        self.spend(relay, self.scenario.costs.relay / 2);
        self.send_down(relay, host, Some(frame.clone()), Duration::ZERO);
        if self.suffers(relay, Fault::Lying).is_some()
            && matches!(decode(frame), Some(Down::Start { .. }))
        {
            let late = Duration::from_millis(self.rng.u64(..20_000));
            self.send_down(relay, host, Some(frame.clone()), late);
        }
    }

    /// With no frame, the host's link has closed.
    pub(super) fn relay_hears(&mut self, relay: u32, host: u32, frame: Option<Bytes>) {
        self.spend(relay, self.scenario.costs.relay / 2);
        let (now_ms, hub) = (self.now_ms(), &mut self.relays[relay as usize].hub);
        match frame.and_then(|frame| Some((decode(&frame)?, frame))) {
            Some((message, frame)) => {
                hub.handle_message(now_ms, (HostId(host), Key::default()), &message, frame)
            }
            None => hub.handle_closed(HostId(host)),
        }
        if !std::mem::replace(&mut self.relays[relay as usize].is_retryable, true) {
            self.queue.push(self.free_at(relay), Event::PassUp(relay));
        }
    }

    pub(super) fn pass_up(&mut self, relay: u32) {
        self.relays[relay as usize].is_retryable = false;
        while let Some(frame) = self.relays[relay as usize].hub.poll_frame(TrafficClass::Urgent) {
            self.send_up(relay, Some(frame));
        }
    }

    /// What an idle relay and its hosts say in 15 s. Their own heartbeats end at the relay's links.
    pub(super) fn do_chores(&mut self, relay: u32) {
        let facts =
            BTreeMap::from_iter((0..FACTS).map(|it| (format!("fact_{it:04}"), "a fact".into())));
        let message = Up::Facts { contact: Contact::default(), facts, mac: Default::default() };
        let (now_ms, frame, hub) =
            (self.now_ms(), encode(&message), &mut self.relays[relay as usize].hub);
        for &host in self.doors[relay as usize].keys() {
            hub.handle_message(now_ms, (HostId(host), Key::default()), &message, frame.clone());
        }
        self.pass_up(relay);
        self.say(relay, &message);
        (0..HEARTBEATS_A_CHORE).for_each(|_| self.say(relay, &Up::Heartbeat));
        self.queue.push(self.now + CHORES_EVERY, Event::Chores(relay));
    }
}

pub(super) fn secret_of(host: u32) -> covey_wire::HostSecret {
    covey_wire::HostSecret::derive(&[0; 32], HostId(host))
}

fn result(job: JobId, status: Status) -> Up {
    let outcome =
        if status == Status::Ok { Outcome::ok() } else { Outcome::not_ok(status, "simulated") };
    Up::Result { job, outcome }
}
