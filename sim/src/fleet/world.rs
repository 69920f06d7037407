//! A fleet's machines, their processors and the control links between them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use bytes::Bytes;
use covey_report::Status;
use covey_swarm::Time;
use covey_tree::topology::{Topology, TreePosition};
use covey_tree::{RelayProbe, choose};
use covey_types::{JobId, UnixMs};

use super::agent::{Agent, Relay};
use super::master::Master;
use super::{Defect, Fault, Outcome, Scenario};
use crate::Broken;
use crate::queue::Queue;

pub(super) const MASTER: u32 = 0;
/// When the simulation starts, by the master's clock.
const EPOCH_MS: UnixMs = 1 << 40;
const ZONE_DELAY: Duration = Duration::from_micros(250);
/// The end of a link that has not been told of its closing finds out after this.
const SILENT_AFTER: Duration = Duration::from_secs(16);
const SLOW_MESSAGE: Duration = Duration::from_millis(500);
/// Longer than any wait that follows a fault.
const SETTLES_IN: Duration = Duration::from_secs(1000);

pub(super) struct World<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) now: Time,
    pub(super) queue: Queue<Event>,
    pub(super) rng: fastrand::Rng,
    pub(super) topology: Topology,
    pub(super) master: Master,
    /// By machine. The master's are unused.
    pub(super) agents: Vec<Agent>,
    pub(super) relays: Vec<Relay>,
    pub(super) machines: Vec<Machine>,
    /// The links from below, with their serials, of the master and of each relay.
    pub(super) doors: Vec<BTreeMap<u32, u32>>,
    pub(super) master_bytes: u64,
    /// When the first job was submitted.
    began: Option<Time>,
    serial: u32,
}

#[derive(Default)]
pub(super) struct Machine {
    pub(super) seat: TreePosition,
    pub(super) is_down: bool,
    /// Its upstream, and the link's serial.
    pub(super) link: Option<(u32, u32)>,
    free_at: Time,
    /// Of the last message on its link, up and down.
    arrivals: [Time; 2],
}

pub(super) enum Event {
    /// It has died, or is back.
    Power(u32, bool),
    Dial(u32),
    /// No frame means that the other end has closed the link.
    Up {
        host: u32,
        to: u32,
        serial: u32,
        frame: Option<Bytes>,
    },
    Down {
        host: u32,
        serial: u32,
        frame: Option<Bytes>,
    },
    /// The host ends this link, unless the master has welcomed it there.
    Doubt {
        host: u32,
        serial: u32,
    },
    PassUp(u32),
    Chores(u32),
    TaskEnds(u32, JobId),
    Commit,
    Timer,
}

impl<'a> World<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        let (relays, zones, each) =
            (scenario.relays(), scenario.parents.len() as u32, scenario.relays_each);
        let network = |zone: u32| Ipv4Addr::from_bits((11 << 24) + (zone << 16));
        let mut text = String::new();
        for (zone, &parent) in (1..).zip(&scenario.parents) {
            let parent = if parent == 0 { "root".into() } else { format!("z{parent}") };
            let (first, last) = ((zone - 1) * each + 1, zone * each);
            _ = writeln!(text, "[zone.z{zone}]\nparent = '{parent}'\nrelays = 'm[{first}-{last}]'");
            _ = writeln!(text, "cidrs = ['{}/16']", network(zone));
        }
        let topology: Topology = text.parse().expect("the scenario's zones are a tree");
        let machine = |number: u32| {
            let ips = [IpAddr::from(network(number % zones + 1))];
            let seat = topology.seat(&format!("m{number}"), &ips[..usize::from(number > relays)]);
            Machine { seat, ..Machine::default() }
        };
        Self {
            scenario,
            now: Time::ZERO,
            queue: Queue::new(),
            rng: fastrand::Rng::with_seed(scenario.seed),
            master: Master::default(),
            agents: (0..=relays + scenario.hosts).map(|_| Agent::default()).collect(),
            relays: (0..=relays).map(|_| Relay::default()).collect(),
            machines: (0..=relays + scenario.hosts).map(machine).collect(),
            doors: vec![BTreeMap::new(); relays as usize + 1],
            topology,
            master_bytes: 0,
            began: None,
            serial: 0,
        }
    }

    pub(super) fn run(mut self) -> Result<Outcome, Broken> {
        let Scenario { hosts, targets, idle, faults, .. } = self.scenario;
        let (relays, mut outcome) = (self.scenario.relays(), Outcome::default());
        for machines in [1..=relays, relays + 1..=relays + hosts] {
            machines.for_each(|machine| self.queue.push(self.now, Event::Dial(machine)));
            self.pass(SETTLES_IN);
        }
        outcome.busiest_relay_links = self.doors[1..].iter().map(BTreeMap::len).max().unwrap_or(0);
        if !idle.is_zero() {
            (1..=relays).for_each(|relay| self.queue.push(self.now, Event::Chores(relay)));
            self.pass(*idle);
            self.master_bytes = 0;
            self.pass(*idle);
            outcome.idle_bytes_per_second = self.master_bytes as f64 / idle.as_secs_f64();
        }

        let began = *self.began.insert(self.now);
        for (machine, fault, times) in faults {
            self.schedule(*machine, *fault, began + times.start..began + times.end);
        }
        let targets = Vec::from_iter((1..=*targets).map(|host| relays + host));
        let first = self.submit(&targets);
        self.pass(faults.iter().map(|it| it.2.end).max().unwrap_or_default() + SETTLES_IN);
        self.check(first, &targets)?;
        outcome.job_time = self.master.last_result_at - began;
        let last = if faults.is_empty() { first } else { self.submit(&targets) };
        self.pass(SETTLES_IN);
        let failed = targets.iter().find(|&&it| self.master.statuses(last, it) != [Status::Ok]);
        failed.map_or(Ok(()), |&host| Err(Broken::Completion(host)))?;
        Ok(outcome)
    }

    fn check(&self, job: JobId, targets: &[u32]) -> Result<(), Broken> {
        let runs = |host: u32| self.agents[host as usize].runs(job);
        let twice = targets.iter().find(|&&host| runs(host) > 1);
        twice.map_or(Ok(()), |&host| Err(Broken::AtMostOneRun(host)))?;
        targets.iter().try_for_each(|&host| match (self.master.statuses(job, host), runs(host)) {
            ([Status::Ok], 1) | ([Status::Lost], _) => Ok(()),
            ([Status::Unreachable | Status::Denied | Status::Skipped], 0) => Ok(()),
            ([_], _) => Err(Broken::TrueStatus(host)),
            _ => Err(Broken::ExactlyOneStatus(host)),
        })
    }

    fn schedule(&mut self, machine: u32, fault: Fault, times: std::ops::Range<Time>) {
        if fault == Fault::Down {
            self.queue.push(times.start, Event::Power(machine, false));
            self.queue.push(times.end, Event::Power(machine, true));
        }
        let link = self.machines[machine as usize].link.filter(|_| fault == Fault::Partitioned);
        let at = times.start + SILENT_AFTER;
        if let Some((to, serial)) = link.filter(|_| at < times.end) {
            // Each end gives up by itself. One whose process was frozen reads its backlog first.
            self.queue.push(at, Event::Up { host: machine, to, serial, frame: None });
            let at = if self.rng.bool() { at } else { times.end + Duration::from_secs(1) };
            self.queue.push(at, Event::Down { host: machine, serial, frame: None });
        }
    }

    fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some((now, event)) = self.queue.pop_until(until) {
            self.now = now;
            self.handle(event);
        }
        self.now = until;
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Power(machine, is_on) => self.power(machine, is_on),
            Event::Dial(host) => self.dial(host),
            Event::Up { host, to, serial, frame } => {
                if self.doors[to as usize].get(&host) == Some(&serial) {
                    frame.is_none().then(|| self.doors[to as usize].remove(&host));
                    if to == MASTER {
                        self.master_hears(host, frame)
                    } else {
                        self.relay_hears(to, host, frame)
                    }
                }
            }
            Event::Down { host, serial, frame } if self.has_link(host, serial) => match frame {
                Some(frame) => self.agent_hears(host, &frame),
                None => self.hang_up(host),
            },
            Event::Doubt { host, serial } => {
                if self.has_link(host, serial) && !self.agents[host as usize].is_welcomed {
                    self.hang_up(host);
                }
            }
            Event::Down { .. } => {}
            Event::PassUp(relay) => self.pass_up(relay),
            Event::Chores(relay) if self.began.is_none() => self.do_chores(relay),
            Event::Chores(_) => {}
            Event::TaskEnds(host, job) => self.end_task(host, job),
            Event::Commit => self.commit(),
            Event::Timer => self.wake_master(),
        }
    }

    fn power(&mut self, machine: u32, is_on: bool) {
        if std::mem::replace(&mut self.machines[machine as usize].is_down, !is_on) != is_on {
            return;
        }
        let below = self.doors.get(machine as usize).into_iter().flat_map(BTreeMap::keys);
        Vec::from_iter(below.copied()).into_iter().for_each(|host| self.close_door(machine, host));
        match (machine, is_on) {
            (MASTER, false) => self.master.crash(),
            (MASTER, true) => self.restore_master(),
            (_, false) => self.crash_agent(machine),
            (_, true) => self.dial(machine),
        }
    }

    /// Links the host to one of the relays that its seat allows, as an agent's search does.
    fn dial(&mut self, host: u32) {
        let Machine { seat, is_down: false, link: None, .. } = self.machines[host as usize] else {
            return;
        };
        let relays =
            self.topology.above(seat).map_or(&[][..], |it| &self.topology.zones()[it].relays);
        let number = |name: &str| name[1..].parse().expect("a machine is named for its number");
        let mut answering = Vec::from_iter(relays.iter().map(|relay| number(&relay.name)));
        answering.extend(self.topology.allows(seat, None).then_some(MASTER));
        let is_cut_off = self.suffers(host, Fault::Partitioned).is_some();
        answering.retain(|&it| !is_cut_off && !self.machines[it as usize].is_down);
        self.rng.shuffle(&mut answering);
        let is_attached = |&it: &u32| it == MASTER || self.agents[it as usize].is_welcomed;
        let ready = Vec::from_iter(answering.iter().copied().filter(is_attached).take(3));
        let probe = |&it: &u32| RelayProbe {
            weight: 1,
            load: self.doors[it as usize].len() as u32,
            ..RelayProbe::default()
        };
        let drawn = choose(&Vec::from_iter(ready.iter().map(probe)), self.rng.f64());
        let Some(to) = drawn.map(|at| ready[at]).or(answering.pop()) else {
            return self.redial(host);
        };
        self.serial += 1;
        self.machines[host as usize].link = Some((to, self.serial));
        self.doors[to as usize].insert(host, self.serial);
        self.say_hello(host);
    }

    fn redial(&mut self, host: u32) {
        if self.began.is_none() || self.scenario.defect != Some(Defect::HostsDoNotRedial) {
            self.queue
                .push(self.now + Duration::from_millis(self.rng.u64(50..5000)), Event::Dial(host));
        }
    }

    pub(super) fn hang_up(&mut self, host: u32) {
        self.send_up(host, None);
        self.machines[host as usize].link = None;
        self.detach(host);
        self.redial(host);
    }

    pub(super) fn close_door(&mut self, upstream: u32, host: u32) {
        self.send_down(upstream, host, None, Duration::ZERO);
        self.doors[upstream as usize].remove(&host);
    }

    pub(super) fn send_up(&mut self, host: u32, frame: Option<Bytes>) {
        if let Some((to, serial)) = self.machines[host as usize].link {
            let at = self.carry(host, (host, to), frame.as_ref());
            self.queue.push(at, Event::Up { host, to, serial, frame });
        }
    }

    /// One that is `late` does not hold up those that follow.
    pub(super) fn send_down(&mut self, from: u32, host: u32, frame: Option<Bytes>, late: Duration) {
        if let Some(&serial) = self.doors[from as usize].get(&host) {
            let at = self.carry(host, (from, from), frame.as_ref()) + late;
            self.queue.push(at, Event::Down { host, serial, frame });
        }
    }

    /// When a message on `host`'s link will arrive. It leaves once its sender is free.
    fn carry(&mut self, host: u32, (sender, upstream): (u32, u32), frame: Option<&Bytes>) -> Time {
        self.master_bytes +=
            frame.filter(|_| upstream == MASTER).map_or(0, |it| it.len() as u64 + 4);
        let TreePosition { zone, is_relay } = self.machines[host as usize].seat;
        let delay = if is_relay {
            self.scenario.border_delay * (zone as u32 % 10 + 1) / 10
        } else {
            ZONE_DELAY
        };
        let resent = self.suffers(host, Fault::Lossy).map_or(0, |_| self.rng.u64(..3000));
        let held = self.suffers(host, Fault::Partitioned).unwrap_or_default();
        let at = self.free_at(sender).max(held) + delay + Duration::from_millis(resent);
        let last = &mut self.machines[host as usize].arrivals[usize::from(sender == upstream)];
        *last = at.max(*last);
        *last
    }

    /// Keeps the machine's one core busy.
    pub(super) fn spend(&mut self, machine: u32, cost: Duration) {
        let cost = self.suffers(machine, Fault::Slow).map_or(cost, |_| SLOW_MESSAGE);
        self.machines[machine as usize].free_at = self.free_at(machine) + cost;
    }

    pub(super) fn free_at(&self, machine: u32) -> Time {
        self.machines[machine as usize].free_at.max(self.now)
    }

    /// Until when, if it has this fault now.
    pub(super) fn suffers(&self, machine: u32, fault: Fault) -> Option<Time> {
        self.faults_of(machine).filter(|it| it.0 == fault).map(|it| it.1).max()
    }

    pub(super) fn faults_of(&self, machine: u32) -> impl Iterator<Item = (Fault, Time)> {
        self.scenario.faults.iter().filter_map(move |(it, fault, times)| {
            let began = self
                .began
                .filter(|&began| *it == machine && times.contains(&(self.now - began)))?;
            Some((*fault, began + times.end))
        })
    }

    pub(super) fn now_ms(&self) -> UnixMs {
        EPOCH_MS + self.now.as_millis() as u64
    }

    fn has_link(&self, host: u32, serial: u32) -> bool {
        self.machines[host as usize].link.is_some_and(|link| link.1 == serial)
    }
}
