//! One leader's process: the real core, with its links, its commit in flight and its users' calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_flow::OutputWatcher;
use covey_master_core::Copies;
use covey_master_core::request::Deploy;
use covey_master_core::request::{Approve, ControlJob, Reject, Submit};
use covey_master_core::store::{Change, FIRST_MASTER, HOSTS, MemoryStore, ReadTables};
use covey_master_core::{
    ApiError, Caller, Config, Directory, Effect, Input, JobControl, LeaderHealth, Loader, Master,
    Reply, Request, RequestId, Signer, Statement,
};
use covey_swarm::Time;
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, JobId};
use covey_wire::tree::MASTER;
use covey_wire::{Down, Up};
use serde_bytes::ByteBuf;

use super::{LeaderEvent, Term, rows};
use crate::fleet::context::Context;
use crate::fleet::layout::key_of;
use crate::fleet::network::{Arrival, Downlinks, End};
use crate::fleet::releases::{MASTERS_STORE, Releases};
use crate::fleet::schedule::{Alarm, Clock, Event};
use crate::fleet::users::Person;
use crate::fleet::users::{Action, Answer, Call, UserEvent};

/// The time from one turn to the next, if a deadline has already passed.
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);

/// A statement counts as signed once it is encoded.
struct PlainSigner;

impl Signer for PlainSigner {
    fn sign(&self, statement: Statement<'_>) -> ByteBuf {
        match statement {
            Statement::Grant(grant) => encode(grant).to_vec().into(),
            // No simulated host checks any other statement.
            _ => ByteBuf::new(),
        }
    }
}

pub(super) struct Leader {
    term: Term,
    core: Master,
    store: MemoryStore,
    clock: Clock,
    pub(super) links: Downlinks,
    /// The changes that are on their way to a majority.
    proposal: Option<Vec<Change>>,
    directory: Arc<Directory>,
    calls: BTreeMap<RequestId, OpenCall>,
    last_call: u64,
    /// The flow and the watcher of each step whose results a worker is reading.
    steps: BTreeMap<JobId, (JobId, OutputWatcher)>,
    alarm: Alarm,
    /// What the leader sends or proposes leaves only when its one core is free.
    busy_until: Time,
    frozen_until: Time,
    /// The events that have come while the leader was frozen, or while its core had no room.
    backlog: VecDeque<LeaderEvent>,
}

/// A call that awaits its reply.
struct OpenCall {
    request: usize,
    kind: CallKind,
}

enum CallKind {
    Submission,
    Approval(JobId),
    Interruption,
    Publishing,
    /// With its place in the plan.
    Deploy(usize),
    /// The user learns what came of the call by looking at the job.
    Unheeded,
}

impl Leader {
    pub(super) fn load(cx: &mut Context, term: Term, store: MemoryStore, skew_ms: i64) -> Self {
        let config = Config {
            number: FIRST_MASTER,
            name: "master".into(),
            contact: rows::master_contact(),
            key: key_of(MASTER),
            certificate_lifetime: rows::CERTIFICATE_LIFETIME,
            alert_after: Config::DEFAULT_ALERT_AFTER,
            has_webhook: false,
            seed: std::array::from_fn(|_| cx.schedule.rng.u8(..)),
        };
        let loader = Loader::new(config, Arc::new(store.clone()), Box::new(PlainSigner));
        let mut loader = loader.expect("the store holds a fleet");
        #[cfg(feature = "defects")]
        if let Some(crate::fleet::Defect::Master(defect)) = cx.scenario.defect {
            loader.plant(defect);
        }
        for record in store.all(HOSTS) {
            loader.add_host(record.expect("the core reads what it has stored"));
        }
        let clock = Clock::start(skew_ms);
        let core = loader.finish(clock.read(cx.schedule.now));
        let mut leader = Self {
            term,
            core: core.expect("the core reads what it has stored"),
            store,
            clock,
            links: Downlinks::default(),
            proposal: None,
            directory: Arc::default(),
            calls: BTreeMap::new(),
            last_call: 0,
            steps: BTreeMap::new(),
            alarm: Alarm::default(),
            busy_until: Time::ZERO,
            frozen_until: Time::ZERO,
            backlog: VecDeque::new(),
        };
        if cx.scenario.releases.is_some() {
            leader.input(cx, Input::StoreLink { master: FIRST_MASTER, is_open: true });
        }
        leader.end_turn(cx);
        leader
    }

    pub(super) fn take_proposal(&mut self) -> Option<Vec<Change>> {
        self.proposal.take()
    }

    pub(super) fn is_frozen(&self, cx: &Context) -> bool {
        cx.schedule.now < self.frozen_until
    }

    pub(super) fn freeze(&mut self, cx: &mut Context, until: Time) {
        self.frozen_until = self.frozen_until.max(until);
        for link in self.links.all() {
            cx.network.fall_silent(&mut cx.schedule, link, End::Upstream, until);
        }
        self.schedule(cx, until, LeaderEvent::Thaw);
    }

    pub(super) fn skew_clock(&mut self, cx: &mut Context, skew_ms: i64, until: Time) {
        self.clock.skew_ms = skew_ms;
        cx.note_skew(Duration::from_millis(skew_ms.unsigned_abs()), until);
        self.schedule(cx, until, LeaderEvent::ClockCorrected);
    }

    pub(super) fn handle(&mut self, cx: &mut Context, event: LeaderEvent) {
        let needs_room = matches!(event, LeaderEvent::Arrival(_) | LeaderEvent::Call(_));
        let must_queue = needs_room && !(self.core.has_room() && self.backlog.is_empty());
        if self.is_frozen(cx) || must_queue {
            return self.backlog.push_back(event);
        }
        self.handle_now(cx, event);
        while let Some(event) = self.next_in_backlog() {
            self.handle_now(cx, event);
        }
    }

    /// While the core has no room, only the events that can make room may pass.
    fn next_in_backlog(&mut self) -> Option<LeaderEvent> {
        if self.core.has_room() {
            return self.backlog.pop_front();
        }
        let makes_room = |event: &_| matches!(event, LeaderEvent::Committed | LeaderEvent::EndTurn);
        self.backlog.remove(self.backlog.iter().position(makes_room)?)
    }

    fn handle_now(&mut self, cx: &mut Context, event: LeaderEvent) {
        match event {
            LeaderEvent::Arrival(arrival) => self.handle_arrival(cx, &arrival),
            LeaderEvent::Call(call) => self.handle_call(cx, call),
            LeaderEvent::EndTurn => {
                if self.alarm.take_due(cx.schedule.now) {
                    self.end_turn(cx);
                }
            }
            LeaderEvent::Publish(elapsed) => self.publish(cx, elapsed),
            LeaderEvent::Deploy(elapsed) => self.deploy(cx, elapsed),
            LeaderEvent::FromStore(message) => {
                self.input(cx, Input::FromStore { master: FIRST_MASTER, message })
            }
            LeaderEvent::Committed => self.input(cx, Input::Committed),
            LeaderEvent::StepRead(job) => {
                if let Some((flow, watcher)) = self.steps.remove(&job) {
                    let results = watcher.summarize(rows::step_outcomes(&self.store, job));
                    self.input(cx, Input::StepGathered { flow, job, results, cause: None });
                }
            }
            LeaderEvent::ClockCorrected => self.clock.skew_ms = 0,
            // A deposed leader's commit never reaches a majority. A thaw only lets the backlog be read.
            LeaderEvent::Replicated | LeaderEvent::Stops | LeaderEvent::Thaw => {}
        }
    }

    fn handle_arrival(&mut self, cx: &mut Context, arrival: &Arrival) {
        let Some(link) = self.links.handle(&mut cx.network, &mut cx.schedule, arrival) else {
            return;
        };
        let Some(frame) = &arrival.frame else { return self.input(cx, Input::LinkClosed(link)) };
        match decode(frame).expect("hosts write what the master reads") {
            // Heartbeats end at the link. They are sent only to be weighed, so each gets one in return.
            Up::Heartbeat => {
                let now_ms = self.clock.read(cx.schedule.now).steady.as_ms();
                self.send(cx, link, encode(&Down::Heartbeat { now_ms }));
            }
            message => {
                self.spend(cx, if let Up::From { hosts, .. } = &message { hosts.len() } else { 1 });
                self.input(cx, Input::Message { link, key: key_of(link), message });
            }
        }
    }

    fn handle_call(&mut self, cx: &mut Context, call: Call) {
        let user = self.directory.users[&rows::user_id(call.person)].clone();
        let caller = Caller { key: user.key, user, via: None };
        let control = |job, control| ControlJob { caller: caller.clone(), job, control }.into();
        let (kind, request): (_, Request) = match call.action {
            Action::Submit(request) => {
                let idempotency_key = Some(call.request.to_string().into());
                let submit =
                    Submit { caller, request: *request, idempotency_key, upload_error: None };
                (CallKind::Submission, submit.into())
            }
            Action::Approve(id) => {
                (CallKind::Approval(id), Approve { caller, id, topology: None }.into())
            }
            Action::Reject(id) => (CallKind::Unheeded, Reject { caller, id }.into()),
            Action::Cancel(job) => {
                (CallKind::Interruption, control(job, JobControl::Cancel { force: false }))
            }
            Action::Hold(job) => (CallKind::Interruption, control(job, JobControl::Hold)),
            Action::Continue(job) => {
                let pause = self.core.pause_of(job);
                (CallKind::Unheeded, control(job, JobControl::Continue { pause }))
            }
        };
        self.call(cx, OpenCall { request: call.request, kind }, request);
    }

    fn publish(&mut self, cx: &mut Context, elapsed: Duration) {
        let Some(plan) = &cx.scenario.releases else { return };
        let caller = self.admin();
        let Releases { publisher, stores, .. } = &mut cx.releases;
        if let Some(request) =
            publisher.next_request(plan, elapsed, self.term, caller, &self.store, stores)
        {
            self.call(cx, OpenCall { request: 0, kind: CallKind::Publishing }, request);
        }
    }

    fn deploy(&mut self, cx: &mut Context, elapsed: Duration) {
        let Some(plan) = &cx.scenario.services else { return };
        for (place, request) in cx.services.deployer.due(plan, elapsed, &self.store) {
            self.call(
                cx,
                OpenCall { request: 0, kind: CallKind::Deploy(place) },
                Deploy { caller: self.admin(), request }.into(),
            );
        }
    }

    fn admin(&self) -> Caller {
        Caller {
            user: self.directory.users[&rows::user_id(Person::Admin)].clone(),
            key: None,
            via: None,
        }
    }

    fn call(&mut self, cx: &mut Context, call: OpenCall, request: Request) {
        self.last_call += 1;
        let id = RequestId(self.last_call);
        self.calls.insert(id, call);
        self.input(cx, Input::Request { id: Some(id), request: request.into() });
    }

    /// The inputs of one moment share a turn.
    fn input(&mut self, cx: &mut Context, input: Input) {
        cx.leader_work += timed(|| self.core.handle(self.clock.read(cx.schedule.now), input));
        self.wake_at(cx, cx.schedule.now);
    }

    fn end_turn(&mut self, cx: &mut Context) {
        cx.leader_work += timed(|| self.core.end_turn(self.clock.read(cx.schedule.now)));
        while let Some(effect) = self.core.poll_effect() {
            self.carry_out(cx, effect);
        }
        if let Some(deadline) = self.core.poll_timeout() {
            self.wake_at(cx, self.clock.when(deadline).max(cx.schedule.now + SHORTEST_SLEEP));
        }
    }

    fn carry_out(&mut self, cx: &mut Context, effect: Effect) {
        match effect {
            Effect::Commit(changes) => {
                assert!(
                    self.proposal.replace(changes).is_none(),
                    "one commit is in flight at a time"
                );
                let delay = cx.schedule.around(cx.scenario.delays.commit / 2);
                let replicated_at = self.busy_until.max(cx.schedule.now) + delay;
                self.schedule(cx, replicated_at, LeaderEvent::Replicated);
            }
            Effect::Reply { id, result } => self.reply(cx, id, result),
            Effect::Send { link, frame, .. } => {
                if !cx.costs.master.is_zero() {
                    self.spend(cx, recipients(&frame));
                }
                if !self.send(cx, link, frame) {
                    self.input(cx, Input::LinkClosed(link));
                }
            }
            Effect::CloseLink(link) => self.links.close(&mut cx.network, &mut cx.schedule, link),
            Effect::GatherStep { flow, job, watcher } => {
                self.steps.insert(job, (flow, watcher));
                let read_at = cx.schedule.now + cx.schedule.up_to(cx.scenario.delays.commit);
                self.schedule(cx, read_at, LeaderEvent::StepRead(job));
            }
            Effect::ToStore { message, .. } => cx.releases.stores.handle(MASTERS_STORE, *message),
            Effect::DirectoryChanged(directory) => self.directory = directory,
            Effect::ReportHealth => self.input(cx, Input::Health(LeaderHealth::default())),
            // The rest concern subscribers, output, transfers and certificates, which are not simulated.
            _ => {}
        }
    }

    fn reply(&mut self, cx: &mut Context, id: RequestId, result: Result<Box<Reply>, ApiError>) {
        let call = self.calls.remove(&id).expect("a request gets one reply");
        let answer = match (call.kind, result.map(|reply| *reply)) {
            (CallKind::Submission, Ok(Reply::Submit(submitted))) => {
                Answer::Accepted(submitted.id.expect("no request is a dry run"))
            }
            (CallKind::Submission, Err(error)) => Answer::SubmissionRefused(error.to_string()),
            (CallKind::Approval(job), Ok(_)) => Answer::Approved(job),
            (CallKind::Publishing, Ok(Reply::CountCopies(Copies::Enough))) => {
                return cx.releases.publisher.handle_enough_copies(self.term);
            }
            (CallKind::Deploy(place), Ok(_)) => return cx.services.deployer.confirm(place),
            (CallKind::Deploy(_), Err(error))
                if error.code() == covey_report::ProblemCode::OverQuota =>
            {
                return;
            }
            (CallKind::Deploy(_), Err(error)) => panic!("a deploy was refused: {error}"),
            (CallKind::Interruption, _) => Answer::Interrupted,
            _ => return,
        };
        cx.schedule.after(Duration::ZERO, Event::User(UserEvent::Answer(call.request, answer)));
    }

    /// Returns whether the host has a link here.
    fn send(&mut self, cx: &mut Context, host: HostId, frame: Bytes) -> bool {
        let Some(link) = self.links.of(host) else { return false };
        cx.network.send(&mut cx.schedule, link, End::Upstream, self.busy_until, frame);
        true
    }

    /// A host's grant and its result each take half of what the host costs.
    fn spend(&mut self, cx: &Context, hosts: usize) {
        self.busy_until = self.busy_until.max(cx.schedule.now) + cx.costs.master / 2 * hosts as u32;
    }

    fn wake_at(&mut self, cx: &mut Context, time: Time) {
        if self.alarm.set(time) {
            self.schedule(cx, time, LeaderEvent::EndTurn);
        }
    }

    fn schedule(&self, cx: &mut Context, time: Time, event: LeaderEvent) {
        cx.schedule.at(time, Event::Leader(self.term, event));
    }
}

fn recipients(frame: &[u8]) -> usize {
    if let Some(Down::For { hosts, .. }) = decode(frame) { hosts.len() } else { 1 }
}

#[expect(clippy::disallowed_methods, reason = "the time is reported, and decides nothing")]
fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}
