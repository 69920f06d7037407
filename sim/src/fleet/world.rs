//! One run: the fleet comes up, gets its requests and faults, comes to rest, and is checked.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use covey_agent_core::Input;
use covey_master_core::store::StoreId;
use covey_master_core::store::{INSTANCES, ReadTables};
use covey_swarm::Time;
use covey_types::HostId;
use covey_types::cbor::decode;
use covey_wire::{Down, Up};

use super::context::Context;
use super::dial::{dial, index};
use super::host::{Host, HostEvent};
use super::invariant::{Invariant, Violation};
use super::masters::{LeaderEvent, Masters};
use super::network::{Arrival, End, Upstream};
use super::releases::{self, ReleasePlan};
use super::scenario::{Fault, MAX_LEADER_SKEW, ScheduledFault};
use super::schedule::Event;
use super::users::Users;
use super::work::{Command, Request, Work};
use super::{LeaderFault, ServiceCosts};
use super::{Outcome, Scenario};

/// Longer than all the timeouts and commands of a scenario together.
const RESTS_WITHIN: Duration = Duration::from_secs(3600);
/// Longer than any frame is on its way, or any dead link goes unnoticed, once the faults have stopped.
const LINKS_SETTLE_IN: Duration = Duration::from_secs(25);
/// How often to look whether the fleet has come to rest.
const LOOK_EVERY: Duration = Duration::from_secs(5);
const DEPLOY_EVERY: Duration = Duration::from_secs(2);
/// An agent reports its facts this often.
const FACTS_EVERY: Duration = Duration::from_secs(15);

pub(super) struct World<'a> {
    cx: Context<'a>,
    hosts: Vec<Host>,
    masters: Masters,
    users: Users,
    /// Hashes every frame, with its time and its link.
    traffic: DefaultHasher,
}

impl<'a> World<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        let mut cx = Context::new(scenario);
        Self {
            hosts: scenario.host_numbers().map(HostId).map(Host::new).collect(),
            masters: Masters::found(&mut cx),
            users: Users::default(),
            traffic: DefaultHasher::new(),
            cx,
        }
    }

    pub(super) fn run(mut self) -> Result<Outcome, Violation> {
        let scenario = self.cx.scenario;
        self.start_agents()?;
        let relays = &mut self.hosts[..scenario.relays() as usize];
        let links = relays.iter_mut().filter_map(|it| Some(it.open_relay(&self.cx)?.links.count()));
        let busiest_relay_links = links.max().unwrap_or(0);
        let idle_bytes_per_second = self.measure_idle_traffic()?;

        let origin = self.cx.schedule.now;
        self.cx.costs = scenario.costs;
        for request in &scenario.requests {
            self.users.add(&mut self.cx, origin, request.clone());
        }
        for fault in &scenario.faults {
            self.schedule_fault(origin, fault);
        }
        if let Some(plan) = &scenario.releases {
            self.cx.checker.note_sync_command(ReleasePlan::command());
            self.cx.schedule.at(origin, Event::Release(origin));
            plan.losses
                .iter()
                .for_each(|&(at, host)| self.cx.schedule.at(origin + at, Event::CopiesLost(host)));
        }
        if scenario.services.is_some() {
            self.cx.schedule.at(origin, Event::Deploy(origin));
        }
        let last_end = scenario.faults.iter().map(|fault| fault.during.end).max();
        self.pass_until(origin + last_end.unwrap_or_default())?;
        self.come_to_rest()?;
        let job_time = self.masters.last_result_at().saturating_sub(origin);

        if scenario.faults.is_empty() {
            self.check_pings_were_answered()?;
        } else {
            self.check_fleet_works()?;
        }
        self.cx.checker.check_final_state()?;
        let digest = self.traffic.finish();
        Ok(Outcome { job_time, idle_bytes_per_second, busiest_relay_links, digest })
    }

    pub(super) fn measure_services(mut self) -> Result<ServiceCosts, Violation> {
        let scenario = self.cx.scenario;
        let instances = scenario
            .services
            .iter()
            .flat_map(|plan| &plan.deploys)
            .filter_map(|(_, it)| it.count)
            .map(u64::from)
            .sum();
        self.start_agents()?;

        let (origin, work) = (self.cx.schedule.now, self.cx.leader_work);
        self.cx.schedule.at(origin, Event::Deploy(origin));
        while (self.masters.committed().all(INSTANCES).count() as u64) < instances
            && self.cx.schedule.now < origin + LOOK_EVERY
        {
            self.pass_until(self.cx.schedule.now + scenario.delays.commit * 5)?;
        }
        let placing = self.cx.leader_work - work;
        self.pass_while(Self::unfinished_work)?;
        let until_healthy = self.cx.leader_work - work;
        let ((idle_bytes, idle_work), starts) =
            (self.measure_idle_minute()?, self.cx.services.tasks.starts);
        let fault = LeaderFault::Deposed { lingers: Duration::ZERO, skew_ms: 0 };
        self.cx.schedule.after(
            Duration::ZERO,
            Event::LeaderFault { fault, until: self.cx.schedule.now + Duration::from_secs(2) },
        );
        self.come_to_rest()?;
        self.pass_until(self.cx.schedule.now + 4 * FACTS_EVERY)?;
        let restarts_under_new_leader = self.cx.services.tasks.starts - starts;
        Ok(ServiceCosts {
            instances,
            placing,
            until_healthy,
            idle_bytes,
            idle_work,
            restarts_under_new_leader,
        })
    }

    /// Returns the bytes on the leader's links, and the real time that its core takes.
    fn measure_idle_minute(&mut self) -> Result<(u64, Duration), Violation> {
        let last_host = self.cx.scenario.host_numbers().end - 1;
        // A relay passes on no facts until some minutes after its hosts have connected.
        (0..16).try_for_each(|_| self.idle(last_host, FACTS_EVERY))?;
        let (bytes, work) = (self.cx.network.leader_bytes, self.cx.leader_work);
        (0..4).try_for_each(|_| self.idle(last_host, FACTS_EVERY))?;
        Ok((self.cx.network.leader_bytes - bytes, self.cx.leader_work - work))
    }

    /// The relays start first, so that hosts can choose among all of them.
    fn start_agents(&mut self) -> Result<(), Violation> {
        let all = self.cx.scenario.host_numbers();
        let first_host = self.cx.scenario.relays() + 1;
        for group in [all.start..first_host, first_host..all.end] {
            for host in group.clone().map(HostId) {
                let delay = self.cx.schedule.up_to(Duration::from_secs(1));
                self.cx.schedule.after(delay, Event::Host(host, HostEvent::Start));
            }
            self.pass_while(|world| {
                let mut hosts = group.clone().map(HostId);
                let absent = hosts.find(|&host| !world.hosts[index(host)].is_at_rest())?;
                Some(format!("m{absent} has not come online"))
            })?;
        }
        Ok(())
    }

    fn measure_idle_traffic(&mut self) -> Result<f64, Violation> {
        let idle = self.cx.scenario.idle;
        if idle.is_zero() {
            return Ok(0.0);
        }
        // A relay repeats its hosts' facts, so each host need report only once.
        self.idle(self.cx.scenario.host_numbers().end - 1, Duration::from_secs(1))?;
        let rounds = idle.as_secs().div_ceil(FACTS_EVERY.as_secs()) as u32;
        let mut bytes = 0;
        for round in 0..2 * rounds {
            if round == rounds {
                bytes = self.cx.network.leader_bytes;
            }
            self.idle(self.cx.scenario.relays(), FACTS_EVERY)?;
        }
        Ok((self.cx.network.leader_bytes - bytes) as f64 / (FACTS_EVERY * rounds).as_secs_f64())
    }

    /// Has the hosts up to this number report, and lets the time pass.
    fn idle(&mut self, last_host: u32, time: Duration) -> Result<(), Violation> {
        for host in (1..=last_host).map(HostId) {
            self.hosts[index(host)].handle(&mut self.cx, HostEvent::IdleReport);
        }
        self.pass_until(self.cx.schedule.now + time)
    }

    fn schedule_fault(&mut self, origin: Time, scheduled: &ScheduledFault) {
        let until = origin + scheduled.during.end;
        let event = match scheduled.fault {
            Fault::Host(host, fault) => Event::Host(host, HostEvent::Fault { fault, until }),
            Fault::Leader(fault) => Event::LeaderFault { fault, until },
        };
        self.cx.schedule.at(origin + scheduled.during.start, event);
    }

    /// Waits until nothing is left to do, and until that has lasted for long enough to be believed.
    fn come_to_rest(&mut self) -> Result<(), Violation> {
        loop {
            self.pass_while(Self::unfinished_work)?;
            let last_harm = self.cx.schedule.now.max(self.cx.last_replay_at);
            self.pass_until(last_harm + LINKS_SETTLE_IN)?;
            if self.unfinished_work().is_none() {
                return Ok(());
            }
        }
    }

    fn unfinished_work(&self) -> Option<String> {
        if let Some(request) = self.users.unanswered_request() {
            return Some(format!("request {request} has no answer"));
        }
        if let Some(job) = self.cx.checker.unfinished_job() {
            return Some(format!("{job} has not ended"));
        }
        if !self.masters.is_stable() {
            return Some("the lead is changing".into());
        }
        let (scenario, committed) = (self.cx.scenario, self.masters.committed());
        if let Some(left) = scenario.releases.as_ref().and_then(|plan| {
            self.cx.releases.unfinished(plan, committed, scenario.host_numbers().map(HostId))
        }) {
            return Some(left);
        }
        if let Some(left) = scenario.services.as_ref().and_then(|plan| {
            self.cx.services.tasks.unfinished(plan, committed, self.hosts.len() as u32)
        }) {
            return Some(left);
        }
        let busy = self.hosts.iter().position(|host| !host.is_at_rest())?;
        Some(format!("m{} is offline or busy", busy + 1))
    }

    fn check_pings_were_answered(&self) -> Result<(), Violation> {
        let requests = self.cx.scenario.requests.iter().enumerate();
        for (number, request) in requests {
            if matches!(request.work, Work::Ping { .. }) && request.interruption.is_none() {
                self.check_succeeded(number)?;
            }
        }
        Ok(())
    }

    /// Once the faults have healed, a command must succeed on every host.
    fn check_fleet_works(&mut self) -> Result<(), Violation> {
        self.pass_until((self.cx.skew_passed_at + MAX_LEADER_SKEW).max(self.cx.schedule.now))?;
        let hosts = self.cx.scenario.host_numbers();
        let command = Command { tag: 0, hosts, takes: Duration::ZERO, fails_percent: 0 };
        let now = self.cx.schedule.now;
        let number = self.users.add(&mut self.cx, now, Request::by_admin(Work::Command(command)));
        self.come_to_rest()?;
        self.check_succeeded(number)
    }

    fn check_succeeded(&self, request: usize) -> Result<(), Violation> {
        let job = self.users.job_of(request).expect("the fleet is at rest");
        if self.cx.checker.job(job).is_some_and(|job| job.is_ok) {
            return Ok(());
        }
        let evidence = format!("{job} met no fault, and is not ok");
        Err(Violation { invariant: Invariant::Completion, evidence })
    }

    /// Lets time pass for as long as `obstacle` names one.
    fn pass_while(&mut self, obstacle: impl Fn(&Self) -> Option<String>) -> Result<(), Violation> {
        let give_up_at = self.cx.schedule.now + RESTS_WITHIN;
        while let Some(evidence) = obstacle(self) {
            if self.cx.schedule.now >= give_up_at {
                return Err(Violation { invariant: Invariant::Completion, evidence });
            }
            self.pass_until(self.cx.schedule.now + LOOK_EVERY)?;
        }
        Ok(())
    }

    fn pass_until(&mut self, time: Time) -> Result<(), Violation> {
        while let Some(event) = self.cx.schedule.next_until(time) {
            self.handle(event);
            self.cx.checker.result()?;
            self.cx.services.tasks.violation.take().map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) {
        let cx = &mut self.cx;
        if !matches!(
            event,
            Event::Arrival(_) | Event::Dial(_) | Event::Release(_) | Event::Deploy(_)
        ) {
            cx.trace(format_args!("{event:?}"));
        }
        match event {
            Event::Arrival(arrival) => self.deliver(arrival),
            Event::Dial(host) => dial(cx, &mut self.hosts, &mut self.masters, host),
            Event::Host(host, event) => self.hosts[index(host)].handle(cx, event),
            Event::Leader(term, event) => self.masters.handle(cx, term, event),
            Event::LeaderFault { fault, until } => self.masters.begin_fault(cx, fault, until),
            Event::Election { skew_ms } => self.masters.elect(cx, skew_ms),
            Event::User(event) => self.users.handle(cx, &self.masters, event),
            Event::Release(origin) => self.advance_releases(origin),
            Event::Deploy(origin) => {
                if let Some(plan) = &cx.scenario.services {
                    cx.services.tasks.note_commits(plan, self.masters.committed());
                }
                if let Some(term) =
                    self.masters.rightful().filter(|term| self.masters.answering(cx).contains(term))
                {
                    cx.schedule.after(
                        Duration::ZERO,
                        Event::Leader(term, LeaderEvent::Deploy(cx.schedule.now - origin)),
                    );
                }
                cx.schedule.after(DEPLOY_EVERY, Event::Deploy(origin));
            }
            Event::CopiesLost(host) => cx.releases.stores.lose_copies(StoreId::Host(host)),
        }
        for (store, message) in self.cx.releases.stores.take_messages() {
            let event = match store {
                StoreId::Host(host) => Some(Event::Host(
                    host,
                    HostEvent::FromStore(Input::Store(message.into()).into()),
                )),
                StoreId::Master(_) => self
                    .masters
                    .rightful()
                    .map(|term| Event::Leader(term, LeaderEvent::FromStore(message))),
            };
            event.into_iter().for_each(|event| self.cx.schedule.after(Duration::ZERO, event));
        }
    }

    fn advance_releases(&mut self, origin: Time) {
        let (cx, now) = (&mut self.cx, Duration::ZERO);
        match cx.releases.advance(self.masters.committed(), cx.schedule.now) {
            Ok(inputs) => inputs.into_iter().for_each(|(host, input)| {
                cx.schedule.after(now, Event::Host(host, HostEvent::FromStore(input.into())))
            }),
            Err(Violation { invariant, evidence }) => cx.checker.fail(invariant, evidence),
        }
        if let Some(term) =
            self.masters.rightful().filter(|term| self.masters.answering(cx).contains(term))
        {
            cx.schedule
                .after(now, Event::Leader(term, LeaderEvent::Publish(cx.schedule.now - origin)));
        }
        cx.schedule.after(releases::LOOK_EVERY, Event::Release(origin));
    }

    fn deliver(&mut self, arrival: Arrival) {
        let cx = &mut self.cx;
        if !cx.network.admit(&arrival) {
            return;
        }
        (cx.schedule.now, arrival.link, &arrival.frame).hash(&mut self.traffic);
        let host = cx.network.host(arrival.link);
        let upstream = cx.network.upstream(arrival.link);
        if cx.scenario.is_traced {
            let arrow = if arrival.end == End::Host { "<-" } else { "->" };
            cx.trace(format_args!("m{host} {arrow} {upstream:?}: {}", describe(&arrival)));
        }
        match (arrival.end, upstream) {
            (End::Host, _) => self.hosts[index(host)].handle(cx, HostEvent::Arrival(arrival)),
            (End::Upstream, Upstream::Relay(relay)) => {
                self.hosts[index(relay)].handle(cx, HostEvent::Arrival(arrival));
            }
            (End::Upstream, Upstream::Leader(term)) => {
                self.masters.handle(cx, term, LeaderEvent::Arrival(arrival));
            }
        }
    }
}

fn describe(arrival: &Arrival) -> String {
    match (&arrival.frame, arrival.end) {
        (None, _) => "closed".into(),
        (Some(frame), End::Host) => describe_down(frame),
        (Some(frame), End::Upstream) => describe_up(frame),
    }
}

/// Describes the message inside all of a frame's envelopes.
fn describe_down(frame: &[u8]) -> String {
    match decode(frame).unwrap_or(Down::Unknown) {
        Down::For { hosts, frame } => format!("for {hosts:?}: {}", describe_down(&frame)),
        Down::Authenticated { frame, .. } => describe_down(&frame),
        Down::Encrypted { .. } => "Encrypted".into(),
        Down::EncryptedStart { job, .. } => format!("EncryptedStart {{ job: {job:?} }}"),
        Down::Start { job, by_ms, .. } => format!("Start {{ job: {job:?}, by_ms: {by_ms:?} }}"),
        message => format!("{message:?}"),
    }
}

/// Describes the message inside all of a frame's envelopes.
fn describe_up(frame: &[u8]) -> String {
    match decode(frame).unwrap_or(Up::Unknown) {
        Up::From { hosts, frame, .. } => format!("from {hosts:?}: {}", describe_up(&frame)),
        Up::Authenticated { frame, .. } => describe_up(&frame),
        Up::Encrypted { .. } => "Encrypted".into(),
        Up::Hello(hello) => format!("Hello {:?} {:?}", hello.jobs, hello.incarnation),
        Up::Result { job, outcome } => {
            format!("Result {job:?} {} {:?}", outcome.status, outcome.error)
        }
        message => format!("{message:?}"),
    }
}
