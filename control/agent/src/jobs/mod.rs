//! The jobs that are live on this host: one map, from a job and the host's role in it, to the state of
//! its kind. A job is live from its admission until nothing of it is left running.
//!
//! Each kind has a module, with its state, its effects and its events. This one routes to them.

pub(crate) mod command;
pub(crate) mod endpoint;
mod password;
mod prepared;
mod producer;
pub(crate) mod pull;
pub(crate) mod push;
pub(crate) mod upgrade;

use std::collections::BTreeMap;

use covey_report::{Outcome, Reason, Status};
use covey_spec::Operation;
use covey_types::JobId;
use covey_wire::{FromEndpoint, InputChunk, ReadRequest, ToEndpoint, Up};

use self::command::{Command, CommandEvent};
use self::endpoint::Endpoint;
use self::password::{AwaitingPassword, HeldMessage};
pub use self::prepared::Prepared;
use self::pull::{Pull, PullEvent};
use self::push::{Push, PushEffect, PushEvent};
use self::upgrade::{Upgrade, UpgradeEvent};
use crate::JournalWritten;
use crate::admission::{Admitted, VERSION};
use crate::context::Context;
use crate::journal::Stage;
use crate::timers::Timer;

/// How many messages may wait for a job that has not started.
const MAX_HELD_MESSAGES: usize = 4096;

/// A host's part in a job. One host may have both roles in the same job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// One of the hosts that the job is for, each of which gets a result.
    Target,
    /// A push's source, or a pull's sink.
    Endpoint,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LiveCounts {
    pub commands: usize,
    pub transfers: usize,
}

/// Whether a job stays in the map after an event.
#[derive(Clone, Copy, PartialEq)]
#[must_use]
enum Liveness {
    Live,
    Over,
}

enum Live {
    AwaitingPassword(Box<AwaitingPassword>),
    Command(Command),
    Push(Push),
    Pull(Pull),
    Upgrade(Upgrade),
    Endpoint(Endpoint),
}

#[derive(Default)]
pub(crate) struct Jobs {
    live: BTreeMap<(JobId, Role), Live>,
    /// The latest upgrade. While it is live, no other may start.
    last_upgrade: Option<JobId>,
}

impl Jobs {
    /// Takes up the commands that the journal shows as running.
    pub(crate) fn recover(cx: &mut Context) -> Self {
        let mut running = Vec::new();
        for (job, stage) in cx.journal.jobs() {
            if let Stage::Running(record) = stage {
                running.push((job, record.clone()));
            }
        }
        let mut jobs = Self::default();
        for (job, record) in running {
            jobs.live.insert((job, Role::Target), Live::Command(Command::adopt(cx, job, &record)));
        }
        jobs
    }

    pub(crate) fn is_live(&self, job: JobId, role: Role) -> bool {
        self.live.contains_key(&(job, role))
    }

    pub(crate) fn is_live_in_any_role(&self, job: JobId) -> bool {
        self.is_live(job, Role::Target) || self.is_live(job, Role::Endpoint)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub(crate) fn ids(&self) -> Vec<JobId> {
        let mut ids: Vec<JobId> = self.live.keys().map(|&(job, _)| job).collect();
        ids.dedup();
        ids
    }

    pub(crate) fn counts(&self) -> LiveCounts {
        let mut counts = LiveCounts::default();
        for live in self.live.values() {
            match live {
                Live::Command(_) => counts.commands += 1,
                Live::Push(_) | Live::Pull(_) | Live::Endpoint(_) => counts.transfers += 1,
                Live::AwaitingPassword(_) | Live::Upgrade(_) => {}
            }
        }
        counts
    }

    /// Starts a job that has been admitted: at once, or else when its password has passed.
    pub(crate) fn begin(&mut self, cx: &mut Context, role: Role, admitted: Admitted) {
        if password::is_needed(cx, role, &admitted) {
            let job = admitted.spec.id;
            let awaiting = AwaitingPassword::ask(cx, role, admitted);
            self.live.insert((job, role), Live::AwaitingPassword(awaiting.into()));
        } else {
            self.start(cx, role, admitted);
        }
    }

    pub(crate) fn handle_password(
        &mut self,
        cx: &mut Context,
        job: JobId,
        role: Role,
        result: Result<(), String>,
    ) {
        // The job may have been cancelled meanwhile.
        let Some(awaiting) = self.take_awaiting_password(job, role) else { return };
        match (result, role) {
            (Ok(()), _) => {
                let (admitted, held) = awaiting.into_parts();
                self.start(cx, role, admitted);
                for message in held {
                    match message {
                        HeldMessage::Push(effect) => self.steer_push(cx, job, effect),
                        HeldMessage::Rate(rate) => self.set_rate(cx, job, rate),
                        HeldMessage::Endpoint(message) => self.steer_endpoint(cx, job, message),
                    }
                }
            }
            (Err(denial), Role::Target) => {
                cx.refuse(
                    job,
                    Outcome::not_ok(Status::Denied, denial).with_code(Reason::PasswordRefused),
                );
            }
            (Err(denial), Role::Endpoint) => {
                // A replayed grant must not cost the user another guess.
                cx.journal.close_endpoint(job);
                endpoint::report_failure(cx, job, Status::Denied, denial);
            }
        }
    }

    fn start(&mut self, cx: &mut Context, role: Role, admitted: Admitted) {
        let job = admitted.spec.id;
        let live = match role {
            Role::Target => {
                self.start_target(cx, admitted).map_err(|outcome| cx.refuse(job, *outcome))
            }
            Role::Endpoint => Endpoint::start(cx, admitted).map(Live::Endpoint).map_err(|error| {
                endpoint::report_failure(cx, job, Status::Failed, error.to_string())
            }),
        };
        if let Ok(live) = live {
            self.live.insert((job, role), live);
        }
    }

    fn start_target(&mut self, cx: &mut Context, admitted: Admitted) -> Result<Live, Box<Outcome>> {
        let job = admitted.spec.id;
        let unsupported =
            |error: &str| Err(Outcome::failed(error).with_code(Reason::Unsupported).into());
        if admitted.spec.operation.is_for_upgrade() && !cx.config.can_upgrade {
            return unsupported(
                "on Windows, an agent is upgraded by running the new program's `service install`",
            );
        }
        match admitted.spec.operation.clone() {
            Operation::Exec(exec) => Command::start(cx, admitted, exec).map(Live::Command),
            Operation::Push(push) => Push::start(cx, admitted, push).map(Live::Push),
            Operation::Pull(pull) => Pull::start(cx, admitted, pull).map(Live::Pull),
            Operation::Upgrade(upgrade) => {
                if self.last_upgrade.is_some_and(|last| self.is_live(last, Role::Target)) {
                    return Err(upgrade::failed("another upgrade is under way on this host").into());
                }
                self.last_upgrade = Some(job);
                Ok(Live::Upgrade(Upgrade::start(cx, job, upgrade)))
            }
            Operation::Ping | Operation::Unknown => {
                unsupported(&format!("covey {VERSION} on this host does not know this kind of job"))
            }
        }
    }

    /// Ends a job at the master's request. A job that never began gets a result too.
    pub(crate) fn cancel(&mut self, cx: &mut Context, job: JobId, discard: bool) {
        match cx.journal.stage(job) {
            Some(Stage::Ended(_)) => {}
            Some(Stage::Recorded(_)) => cx.send_stored_result(job),
            Some(Stage::Running(_) | Stage::Receiving) => match self.target(job) {
                Some(Live::Command(command)) => command.cancel(cx),
                Some(Live::Push(push)) => push.cancel(cx, discard),
                // An upgrade that is in the journal cannot be called off.
                _ => {}
            },
            Some(Stage::Repeatable) | None => {
                let liveness = match self.target(job) {
                    Some(Live::AwaitingPassword(_)) => Liveness::Over,
                    Some(Live::Command(command)) => command.abandon(),
                    Some(Live::Pull(pull)) => pull.stop(cx),
                    // An upgrade's check runs to its end, and then finds the result in the journal.
                    _ => Liveness::Live,
                };
                self.settle(cx, job, liveness);
                cx.journal.expect_late_grant(job, cx.now.wall);
                cx.refuse(job, Outcome::cancelled());
            }
        }
    }

    /// The job is over on every host, so this one need serve no peer or sink any longer.
    pub(crate) fn release(&mut self, cx: &mut Context, job: JobId) {
        let liveness = match self.target(job) {
            Some(Live::Push(push)) => push.release(cx),
            Some(Live::Pull(pull)) => pull.release(cx),
            _ => return,
        };
        self.settle(cx, job, liveness);
    }

    pub(crate) fn handle_written(&mut self, cx: &mut Context, job: JobId, written: JournalWritten) {
        if let Some(endpoint) = self.endpoint(job) {
            endpoint.handle_written(cx, &written);
        }
        let liveness = match self.target(job) {
            Some(Live::Command(command)) => command.handle_written(cx, written),
            Some(Live::Push(push)) => push.handle_written(cx, written),
            Some(Live::Upgrade(upgrade)) => upgrade.handle_written(cx, written),
            _ => return,
        };
        self.settle(cx, job, liveness);
    }

    pub(crate) fn handle_timeout(&mut self, cx: &mut Context, job: JobId) {
        let liveness = match self.target(job) {
            Some(Live::Command(command)) => return command.report_progress(cx),
            Some(Live::Push(push)) => push.handle_timeout(cx),
            Some(Live::Pull(pull)) => pull.handle_timeout(cx),
            _ => return,
        };
        self.settle(cx, job, liveness);
    }

    /// Sends again the requests for input that the last link may have lost.
    pub(crate) fn resend_requests(&self, cx: &mut Context) {
        for live in self.live.values() {
            if let Live::Command(command) = live {
                command.resend_input_request(cx);
            }
        }
    }

    pub(crate) fn handle_command_event(
        &mut self,
        cx: &mut Context,
        job: JobId,
        event: CommandEvent,
    ) {
        if let Some(endpoint) = self.endpoint(job) {
            return endpoint.handle_command_event(cx, event);
        }
        let Some(Live::Command(command)) = self.target(job) else {
            return command::handle_stray_event(cx, job, &event);
        };
        let liveness = command.handle_event(cx, event);
        self.settle(cx, job, liveness);
    }

    pub(crate) fn handle_input(&mut self, cx: &mut Context, job: JobId, chunk: InputChunk) {
        if let Some(Live::Command(command)) = self.target(job) {
            command.handle_input(cx, chunk);
        }
    }

    pub(crate) fn handle_delivered(
        &mut self,
        cx: &mut Context,
        job: JobId,
        offsets: Option<[u64; 2]>,
    ) {
        if let Some(Live::Command(command)) = self.target(job) {
            command.handle_delivered(cx, offsets);
        }
    }

    pub(crate) fn note_read(&mut self, cx: &mut Context, job: JobId, request: ReadRequest) {
        if let Some(Live::Command(command)) = self.target(job) {
            command.note_read(cx, request);
        }
    }

    pub(crate) fn handle_push_event(&mut self, cx: &mut Context, job: JobId, event: PushEvent) {
        let Some(Live::Push(push)) = self.target(job) else {
            return push::handle_stray_event(cx, job, event);
        };
        let liveness = push.handle_event(cx, event);
        self.settle(cx, job, liveness);
    }

    /// Passes the master's word about a push's peers to the transfer, now or when it starts.
    pub(crate) fn steer_push(&mut self, cx: &mut Context, job: JobId, effect: PushEffect) {
        match self.target(job) {
            Some(Live::AwaitingPassword(awaiting)) => awaiting.hold(HeldMessage::Push(effect)),
            Some(Live::Push(push)) => push.steer(cx, effect),
            _ => {}
        }
    }

    /// Gives a transfer a new limit, now or when it starts.
    pub(crate) fn set_rate(&mut self, cx: &mut Context, job: JobId, bytes_per_second: Option<u64>) {
        match self.target(job) {
            Some(Live::AwaitingPassword(awaiting)) => {
                awaiting.hold(HeldMessage::Rate(bytes_per_second))
            }
            Some(Live::Push(push)) => push.steer(cx, PushEffect::SetRate(bytes_per_second)),
            Some(Live::Pull(pull)) => pull.set_rate(cx, bytes_per_second),
            _ => {}
        }
    }

    pub(crate) fn handle_pull_event(&mut self, cx: &mut Context, job: JobId, event: PullEvent) {
        if let Some(Live::Pull(pull)) = self.target(job) {
            let liveness = pull.handle_event(cx, event);
            self.settle(cx, job, liveness);
        }
    }

    pub(crate) fn handle_upgrade_event(
        &mut self,
        cx: &mut Context,
        job: JobId,
        event: UpgradeEvent,
    ) {
        if let Some(Live::Upgrade(upgrade)) = self.target(job) {
            let liveness = upgrade.handle_event(cx, event);
            self.settle(cx, job, liveness);
        } else if let Some(upgrade) = Upgrade::resume(cx, job, event) {
            self.last_upgrade = Some(job);
            self.live.insert((job, Role::Target), Live::Upgrade(upgrade));
        }
    }

    pub(crate) fn handle_endpoint_event(
        &mut self,
        cx: &mut Context,
        job: JobId,
        message: FromEndpoint,
    ) {
        match (self.endpoint(job), message) {
            (Some(endpoint), message) => endpoint.report(cx, message),
            // A sink that has been stopped may still report a host that it had just collected.
            (None, message @ FromEndpoint::Collected { .. }) => {
                cx.send(Up::Endpoint { job, message })
            }
            (None, _) => {}
        }
    }

    /// Passes the master's message to a source or sink, now or when it starts.
    pub(crate) fn steer_endpoint(&mut self, cx: &mut Context, job: JobId, message: ToEndpoint) {
        let key = (job, Role::Endpoint);
        if message == ToEndpoint::Stop {
            let Some(live) = self.live.remove(&key) else { return };
            cx.journal.close_endpoint(job);
            if let Live::Endpoint(endpoint) = live {
                endpoint.stop(cx);
            }
            return;
        }
        match self.live.get_mut(&key) {
            Some(Live::AwaitingPassword(awaiting)) => awaiting.hold(HeldMessage::Endpoint(message)),
            Some(Live::Endpoint(endpoint)) => endpoint.steer(cx, message),
            _ => {}
        }
    }

    /// Answers a repeated grant, which shows that the master may have missed the source's status.
    pub(crate) fn repeat_endpoint_status(&self, cx: &mut Context, job: JobId) {
        if let Some(Live::Endpoint(endpoint)) = self.live.get(&(job, Role::Endpoint)) {
            endpoint.repeat_status(cx);
        }
    }

    fn target(&mut self, job: JobId) -> Option<&mut Live> {
        self.live.get_mut(&(job, Role::Target))
    }

    fn endpoint(&mut self, job: JobId) -> Option<&mut Endpoint> {
        match self.live.get_mut(&(job, Role::Endpoint))? {
            Live::Endpoint(endpoint) => Some(endpoint),
            _ => None,
        }
    }

    fn take_awaiting_password(&mut self, job: JobId, role: Role) -> Option<Box<AwaitingPassword>> {
        match self.live.remove(&(job, role))? {
            Live::AwaitingPassword(awaiting) => Some(awaiting),
            other => {
                self.live.insert((job, role), other);
                None
            }
        }
    }

    /// Removes a target that is over, along with its timer.
    fn settle(&mut self, cx: &mut Context, job: JobId, liveness: Liveness) {
        if liveness == Liveness::Over {
            self.live.remove(&(job, Role::Target));
            cx.timers.cancel(Timer::Job(job));
        }
    }
}
