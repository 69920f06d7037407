//! One host: its agent, if that is running, and the disk and supervisors that outlive the agent.

mod agent;
mod disk;
mod machine;
mod relay;
mod supervisors;

use std::time::Duration;

use covey_agent_core::{CommandEvent, Effect, Input};
use covey_master_core::store::StoreId;
use covey_swarm::Time;
use covey_types::HostId;
use covey_types::cbor::decode;
use covey_wire::ToStore;

use self::agent::AgentProcess;
use self::disk::{Disk, DiskWork};
use self::machine::Machine;
use self::relay::{Relay, Replay};
use self::supervisors::{SupervisorEvent, Supervisors};
use super::context::Context;
use super::network::{Arrival, End, LinkId};
use super::scenario::HostFault;
use super::schedule::{Clock, Event};
use super::services::{Place, TaskHappening, Tasks};

/// A sync takes as long as this many appends to the page cache.
const APPENDS_PER_SYNC: u32 = 4;
/// The longest that a host which is [`HostFault::Flapping`] stays down.
const MAX_FLAP: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum HostEvent {
    Start,
    Arrival(Arrival),
    Timer,
    /// The disk has finished some work for the agent's run with this number.
    Disk {
        run: u32,
    },
    Supervisor(u64, SupervisorEvent),
    /// An input that has been waiting, for the agent's run with this number.
    Input {
        run: u32,
        input: Box<Input>,
    },
    /// A relay is free to send what its hosts have said.
    PassUp,
    /// From the store of artifacts, or from an install.
    FromStore(Box<Input>),
    Task(TaskHappening),
    Replay(Replay),
    /// An idle host reports its facts.
    IdleReport,
    Fault {
        fault: HostFault,
        until: Time,
    },
    ClockCorrected,
    Thaw,
}

pub(super) struct Host {
    machine: Machine,
    disk: Disk,
    is_disk_busy: bool,
    supervisors: Supervisors,
    agent: Option<AgentProcess>,
    /// Counts the agent's starts.
    run: u32,
    down_until: Time,
    /// The events that have come for a frozen agent.
    backlog: Vec<HostEvent>,
}

impl Host {
    pub(super) fn new(host: HostId) -> Self {
        Self {
            machine: Machine::new(host),
            disk: Disk::new(),
            is_disk_busy: false,
            supervisors: Supervisors::default(),
            agent: None,
            run: 0,
            down_until: Time::ZERO,
            backlog: Vec::new(),
        }
    }

    pub(super) fn is_welcomed(&self) -> bool {
        self.agent.as_ref().is_some_and(AgentProcess::is_welcomed)
    }

    /// Whether the host is online, and has nothing left to do.
    pub(super) fn is_at_rest(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.is_welcomed() && agent.is_idle())
            && !self.supervisors.is_any_running()
            && !self.is_disk_busy
    }

    pub(super) fn has_link(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.link().is_some())
    }

    /// The host as a relay, if it would now answer a dial.
    pub(super) fn open_relay(&mut self, cx: &Context) -> Option<&mut Relay> {
        let is_frozen = self.machine.suffers(cx, HostFault::Frozen);
        self.agent.as_mut()?.relay.as_deref_mut().filter(|_| !is_frozen)
    }

    /// Returns whether the host looks for an upstream now. One that cannot will try again.
    pub(super) fn take_dial(&mut self, cx: &mut Context) -> bool {
        let Some(agent) = &mut self.agent else { return false };
        if !agent.take_dial(cx.schedule.now) {
            return false;
        }
        let machine = &self.machine;
        let until = machine.end_of(HostFault::Frozen).max(machine.end_of(HostFault::Partitioned));
        if cx.schedule.now < until {
            agent.postpone_dial(cx, machine, until);
            return false;
        }
        true
    }

    pub(super) fn handle_failed_dial(&mut self, cx: &mut Context) {
        if let Some(agent) = &mut self.agent {
            agent.back_off(cx, &self.machine);
        }
    }

    /// `is_attached` says whether the other end has a route to the master.
    pub(super) fn connect(&mut self, cx: &mut Context, link: LinkId, is_attached: bool) {
        let Some(agent) = &mut self.agent else { return };
        cx.network.make_lossy(link, self.machine.end_of(HostFault::Lossy));
        agent.connect(cx, &self.machine, link);
        if !is_attached {
            agent.handle_upstream_lost(cx, &self.machine);
        }
        self.carry_out_effects(cx);
    }

    pub(super) fn handle(&mut self, cx: &mut Context, event: HostEvent) {
        match event {
            HostEvent::Start => self.start_agent(cx),
            HostEvent::FromStore(input) => self.tell_agent(cx, *input),
            HostEvent::Task(happening) => {
                let run = if self.agent.is_some() { self.run } else { 0 };
                if let Some(Some(event)) = act_on_tasks(cx, &self.machine, run, |tasks, place| {
                    tasks.handle(place, happening)
                }) {
                    self.tell_agent(cx, Input::Workloads(event.into()));
                }
            }
            HostEvent::Fault { fault, until } => self.begin_fault(cx, fault, until),
            HostEvent::ClockCorrected => self.machine.clock.skew_ms = 0,
            HostEvent::Thaw => {
                for event in std::mem::take(&mut self.backlog) {
                    self.handle(cx, event);
                }
            }
            HostEvent::Supervisor(supervisor, event) => {
                let host = self.machine.host;
                if let Some((job, event)) = self.supervisors.handle(cx, host, supervisor, event) {
                    self.tell_agent(cx, Input::Command { job, event });
                }
            }
            event if self.machine.suffers(cx, HostFault::Frozen) => self.backlog.push(event),
            event => self.handle_in_agent(cx, event),
        }
    }

    fn handle_in_agent(&mut self, cx: &mut Context, event: HostEvent) {
        let Some(agent) = &mut self.agent else { return };
        let machine = &mut self.machine;
        match event {
            HostEvent::Arrival(arrival) if arrival.end == End::Upstream => {
                if let Some(relay) = &mut agent.relay {
                    relay.handle_arrival(cx, machine, arrival);
                }
            }
            HostEvent::Arrival(arrival) if agent.link() == Some(arrival.link) => {
                match arrival.frame {
                    Some(frame) => {
                        let message = decode(&frame).expect("the master writes what agents read");
                        agent.receive(cx, machine, message);
                    }
                    None => agent.hang_up(cx, machine),
                }
            }
            HostEvent::Timer => agent.handle_timer(cx, machine),
            HostEvent::Disk { run } if run == self.run => {
                self.is_disk_busy = false;
                let is_full = machine.suffers(cx, HostFault::DiskFull);
                if let Some(written) = self.disk.finish_work(is_full, &mut cx.schedule.rng) {
                    agent.input(cx, machine, Input::JournalWritten(written));
                }
            }
            HostEvent::Input { run, input } if run == self.run => agent.input(cx, machine, *input),
            HostEvent::PassUp => agent.pass_up(cx, machine),
            HostEvent::Replay(replay) => {
                if let Some(relay) = &mut agent.relay {
                    relay.replay(cx, machine, replay);
                }
            }
            HostEvent::IdleReport => agent.report_while_idle(cx, machine),
            // The event was for an earlier link, or an earlier run of the agent.
            _ => {}
        }
        self.carry_out_effects(cx);
    }

    fn tell_agent(&mut self, cx: &mut Context, input: Input) {
        self.handle(cx, HostEvent::Input { run: self.run, input: input.into() });
    }

    fn carry_out_effects(&mut self, cx: &mut Context) {
        let Some(agent) = &mut self.agent else { return };
        let host = self.machine.host;
        while let Some(effect) = agent.poll_effect(cx, &self.machine) {
            match effect {
                Effect::WriteJournal(write) => self.disk.enqueue(write),
                Effect::Command { job, effect } => {
                    if let Some(event) = self.supervisors.carry_out(cx, host, job, effect) {
                        agent.input(cx, &self.machine, Input::Command { job, event });
                    }
                }
                Effect::Push { job, effect } => {
                    if let Some(event) = cx.releases.carry_out(host, job, effect) {
                        agent.input(cx, &self.machine, Input::Push { job, event });
                    }
                }
                Effect::Workloads(effect) => {
                    if let Some(Some(event)) =
                        act_on_tasks(cx, &self.machine, self.run, |tasks, place| {
                            tasks.carry_out(place, effect)
                        })
                    {
                        agent.input(cx, &self.machine, Input::Workloads(event.into()));
                    }
                }
                Effect::Store(order) => cx.releases.stores.handle(StoreId::Host(host), *order),
                Effect::ReportStore if cx.scenario.releases.is_some() => {
                    cx.releases.stores.handle(StoreId::Host(host), ToStore::Report)
                }
                Effect::Bridge { job, message, .. } => {
                    cx.releases.stores.handle_upload_order(job, &message)
                }
                Effect::Log(event) => cx.trace(format_args!("m{host} logs {event:?}")),
                Effect::ReportStore | Effect::TrimHeap => {}
                effect => unreachable!("no simulated user's job leads to {effect:?}"),
            }
        }
        if !self.is_disk_busy
            && let Some(work) = self.disk.next_work()
        {
            self.is_disk_busy = true;
            let sync = cx.scenario.delays.sync;
            let mean = if work == DiskWork::Sync { sync } else { sync / APPENDS_PER_SYNC };
            let takes = cx.schedule.around(mean);
            cx.schedule.after(takes, Event::Host(host, HostEvent::Disk { run: self.run }));
            if self.machine.suffers(cx, HostFault::Flapping) && cx.schedule.one_in(4) {
                let fault =
                    if cx.schedule.one_in(2) { HostFault::Crash } else { HostFault::PowerLoss };
                let at = cx.schedule.now + cx.schedule.up_to(takes * 2);
                let until = at + cx.schedule.up_to(MAX_FLAP);
                self.schedule(cx, at, HostEvent::Fault { fault, until });
            }
        }
    }

    fn start_agent(&mut self, cx: &mut Context) {
        if self.agent.is_some() || cx.schedule.now < self.down_until {
            return;
        }
        self.run += 1;
        self.machine.clock = Clock::start(self.machine.clock.skew_ms);
        cx.releases.handle_agent_started(self.machine.host);
        self.agent = Some(AgentProcess::start(cx, &self.machine, self.disk.open()));
        self.carry_out_effects(cx);
    }

    /// Ends the agent's process until `until`, and returns the ends of links that it held.
    fn kill_agent(&mut self, cx: &mut Context, until: Time) -> Vec<(LinkId, End)> {
        let links = self.links();
        self.agent = None;
        self.is_disk_busy = false;
        self.backlog.clear();
        self.down_until = self.down_until.max(until);
        self.schedule(cx, until, HostEvent::Start);
        links
    }

    fn links(&self) -> Vec<(LinkId, End)> {
        let Some(agent) = &self.agent else { return Vec::new() };
        let downlinks = agent.relay.iter().flat_map(|relay| relay.links.all());
        let uplink = agent.link().map(|link| (link, End::Host));
        downlinks.map(|link| (link, End::Upstream)).chain(uplink).collect()
    }

    fn begin_fault(&mut self, cx: &mut Context, fault: HostFault, until: Time) {
        self.machine.add_fault(fault, until);
        let uplink = self.agent.as_ref().and_then(AgentProcess::link);
        match (fault, uplink) {
            (HostFault::Crash, _) => self.crash(cx, until),
            (HostFault::JournalDeleted, _) => {
                self.crash(cx, until);
                self.disk.delete();
                cx.checker.note_deleted_journal(self.machine.host);
            }
            (HostFault::PowerLoss, _) => {
                for (link, end) in self.kill_agent(cx, until) {
                    cx.network.vanish(&mut cx.schedule, link, end);
                }
                self.machine.boots += 1;
                act_on_tasks(cx, &self.machine, self.run, Tasks::kill_all);
                self.disk.lose_power(&mut cx.schedule.rng);
                self.supervisors.lose_power(&mut cx.schedule.rng);
                self.supervisors.handle_agent_gone();
            }
            (HostFault::Frozen, _) => {
                for (link, end) in self.links() {
                    cx.network.fall_silent(&mut cx.schedule, link, end, until);
                }
                self.schedule(cx, until, HostEvent::Thaw);
            }
            (HostFault::SupervisorsKilled, _) => {
                for event in
                    act_on_tasks(cx, &self.machine, self.run, Tasks::kill_all).into_iter().flatten()
                {
                    self.tell_agent(cx, Input::Workloads(event.into()));
                }
                for job in self.supervisors.kill_all() {
                    let event = CommandEvent::SupervisorGone(supervisors::nothing());
                    self.tell_agent(cx, Input::Command { job, event });
                }
            }
            (HostFault::Skewed { seconds }, _) => {
                self.machine.clock.skew_ms = seconds * 1000;
                self.schedule(cx, until, HostEvent::ClockCorrected);
                cx.note_skew(Duration::from_secs(seconds.unsigned_abs()), until);
            }
            (HostFault::Partitioned, Some(link)) => cx.network.block(&mut cx.schedule, link, until),
            (HostFault::LinkReset, Some(link)) => cx.network.reset(&mut cx.schedule, link),
            (HostFault::Lossy, Some(link)) => cx.network.make_lossy(link, until),
            // Nothing happens when such a fault begins: the code that it affects asks whether it is on.
            (HostFault::Partitioned | HostFault::LinkReset | HostFault::Lossy, None)
            | (HostFault::Flapping | HostFault::Slow | HostFault::DiskFull | HostFault::Lying, _) =>
                {}
        }
    }

    fn crash(&mut self, cx: &mut Context, until: Time) {
        for (link, end) in self.kill_agent(cx, until) {
            cx.network.abort(&mut cx.schedule, link, end);
        }
        self.supervisors.handle_agent_gone();
    }

    fn schedule(&self, cx: &mut Context, time: Time, event: HostEvent) {
        cx.schedule.at(time, Event::Host(self.machine.host, event));
    }
}

/// `None` in a scenario that has no services.
fn act_on_tasks<T>(
    cx: &mut Context,
    machine: &Machine,
    agent_run: u32,
    act: impl FnOnce(&mut Tasks, &mut Place) -> T,
) -> Option<T> {
    let mut place = Place {
        plan: cx.scenario.services.as_ref()?,
        schedule: &mut cx.schedule,
        host: machine.host,
        clock: machine.clock,
        agent_run,
    };
    Some(act(&mut cx.services.tasks, &mut place))
}
