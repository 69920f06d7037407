//! A host's supervisors and their commands. They outlive the agent, but not a loss of power.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_agent_core::{CommandEffect, CommandEvent, Prepared, Remains, RunId};
use covey_report::{Outcome, Status};
use covey_spec::{Exec, Program};
use covey_types::{HostId, JobId};

use super::HostEvent;
use crate::fleet::context::Context;
use crate::fleet::schedule::Event;
use crate::fleet::work::Command;

/// The longest that a cancelled command takes to stop.
const MAX_STOP_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub(in crate::fleet) enum SupervisorEvent {
    /// The supervisor reads the command that the agent has sent it.
    Receives,
    Exits(Status),
}

#[derive(Default)]
pub(super) struct Supervisors {
    by_number: BTreeMap<u64, Supervisor>,
    started: u64,
}

struct Supervisor {
    job: JobId,
    /// The present agent has a socket to this supervisor.
    is_attached: bool,
    state: State,
}

enum State {
    Idle,
    /// The command is on its way from the agent, and perhaps a cancel behind it.
    Receiving {
        tag: u32,
        limit: Option<Duration>,
        is_cancelled: bool,
    },
    Running,
    /// The agent has been given the result, and has not yet released the supervisor.
    Ended(Status),
    /// The supervisor has exited, and left its result in a synced file.
    LeftResult(Status),
    /// The supervisor has exited, and left a mark that it had no command. The mark is not synced.
    LeftUnused,
}

impl Supervisors {
    /// Returns the answer, for an effect that has one at once.
    pub(super) fn carry_out(
        &mut self,
        cx: &mut Context,
        host: HostId,
        job: JobId,
        effect: CommandEffect,
    ) -> Option<CommandEvent> {
        match effect {
            CommandEffect::ReserveSupervisor => {
                self.started += 1;
                let supervisor = Supervisor { job, is_attached: true, state: State::Idle };
                self.by_number.insert(self.started, supervisor);
                return Some(CommandEvent::Reserved(Ok(RunId::first(self.started))));
            }
            CommandEffect::AdoptSupervisor(run) => {
                return self.adopt(run).map(CommandEvent::SupervisorGone);
            }
            CommandEffect::Run(prepared) => {
                let (number, supervisor) = self.attached_to(job)?;
                supervisor.state = receiving(&prepared);
                let delay = cx.schedule.up_to(cx.scenario.delays.sync);
                tell(cx, host, number, delay, SupervisorEvent::Receives);
            }
            CommandEffect::Cancel => {
                let (number, supervisor) = self.attached_to(job)?;
                if let State::Receiving { is_cancelled, .. } = &mut supervisor.state {
                    *is_cancelled = true;
                } else {
                    stop(cx, host, number);
                }
            }
            CommandEffect::ReleaseSupervisor { .. } => {
                let (number, _) = self.attached_to(job)?;
                self.by_number.remove(&number);
            }
            // Simulated commands have no input and no output.
            CommandEffect::Input(_) | CommandEffect::Reading(_) | CommandEffect::Delivered(_) => {}
        }
        None
    }

    /// Returns what the supervisor tells the agent, and of which job.
    pub(super) fn handle(
        &mut self,
        cx: &mut Context,
        host: HostId,
        number: u64,
        event: SupervisorEvent,
    ) -> Option<(JobId, CommandEvent)> {
        let supervisor = self.by_number.get_mut(&number)?;
        let job = supervisor.job;
        match (&supervisor.state, event) {
            (&State::Receiving { tag, limit, is_cancelled }, SupervisorEvent::Receives) => {
                supervisor.state = State::Running;
                cx.checker.note_run(job, host, tag);
                cx.releases.note_run(host, tag);
                let (takes, status) = draw_end(cx, tag, limit);
                tell(cx, host, number, takes, SupervisorEvent::Exits(status));
                if is_cancelled {
                    stop(cx, host, number);
                }
                None
            }
            (State::Running, SupervisorEvent::Exits(status)) => {
                cx.checker.note_exit(job, host, status);
                if !supervisor.is_attached {
                    supervisor.state = State::LeftResult(status);
                    return None;
                }
                supervisor.state = State::Ended(status);
                Some((job, CommandEvent::Ended { outcome: outcome_of(status), is_reusable: true }))
            }
            _ => None,
        }
    }

    pub(super) fn handle_agent_gone(&mut self) {
        for supervisor in self.by_number.values_mut() {
            supervisor.is_attached = false;
            match supervisor.state {
                State::Idle | State::Receiving { .. } => supervisor.state = State::LeftUnused,
                State::Ended(status) => supervisor.state = State::LeftResult(status),
                State::Running | State::LeftResult(_) | State::LeftUnused => {}
            }
        }
    }

    pub(super) fn lose_power(&mut self, rng: &mut fastrand::Rng) {
        self.by_number.retain(|_, supervisor| match supervisor.state {
            State::LeftResult(_) => true,
            State::LeftUnused => rng.bool(),
            _ => false,
        });
    }

    /// Kills every live supervisor, and returns the jobs whose supervisor the agent sees go.
    pub(super) fn kill_all(&mut self) -> Vec<JobId> {
        let is_live = |_: &u64, supervisor: &mut Supervisor| {
            !matches!(supervisor.state, State::LeftResult(_) | State::LeftUnused)
        };
        let killed = self.by_number.extract_if(.., is_live).map(|(_, supervisor)| supervisor);
        killed.filter(|it| it.is_attached).map(|it| it.job).collect()
    }

    pub(super) fn is_any_running(&self) -> bool {
        self.by_number.values().any(|it| matches!(it.state, State::Running))
    }

    /// Returns what the supervisor has left, if it is no longer there.
    fn adopt(&mut self, run: RunId) -> Option<Remains> {
        let Some(supervisor) = self.by_number.get_mut(&run.supervisor) else {
            return Some(nothing());
        };
        supervisor.is_attached = true;
        match supervisor.state {
            State::LeftResult(status) => {
                Some(Remains::Result { outcome: outcome_of(status), tails: Vec::new() })
            }
            State::LeftUnused => Some(Remains::Unused),
            _ => None,
        }
    }

    fn attached_to(&mut self, job: JobId) -> Option<(u64, &mut Supervisor)> {
        let mut all = self.by_number.iter_mut().map(|(&number, supervisor)| (number, supervisor));
        all.find(|(_, supervisor)| supervisor.is_attached && supervisor.job == job)
    }
}

pub(super) fn nothing() -> Remains {
    Remains::Nothing { output_bytes: [0; 2] }
}

fn receiving(prepared: &Prepared<Exec>) -> State {
    let Program::Shell(text) = &prepared.operation.program else {
        unreachable!("users submit only shell commands");
    };
    State::Receiving {
        tag: Command::tag_in(text).expect("every command has a tag"),
        limit: prepared.spec.limit_ms.map(Duration::from_millis),
        is_cancelled: false,
    }
}

/// Decides how long one run of a command takes, and how it ends if it is left alone.
fn draw_end(cx: &mut Context, tag: u32, limit: Option<Duration>) -> (Duration, Status) {
    let Command { takes, fails_percent, .. } = *cx.checker.command(tag);
    let takes = cx.schedule.around(takes);
    match limit {
        Some(limit) if limit < takes => (limit, Status::Timeout),
        _ if cx.schedule.rng.u32(..100) < fails_percent => (takes, Status::Failed),
        _ => (takes, Status::Ok),
    }
}

fn stop(cx: &mut Context, host: HostId, supervisor: u64) {
    let delay = cx.schedule.up_to(MAX_STOP_TIME);
    tell(cx, host, supervisor, delay, SupervisorEvent::Exits(Status::Cancelled));
}

fn tell(cx: &mut Context, host: HostId, supervisor: u64, delay: Duration, event: SupervisorEvent) {
    cx.schedule.after(delay, Event::Host(host, HostEvent::Supervisor(supervisor, event)));
}

fn outcome_of(status: Status) -> Box<Outcome> {
    let outcome = match status {
        Status::Ok => Outcome::ok(),
        Status::Failed => Outcome { exit_code: Some(1), ..Outcome::failed("exit code 1") },
        _ => Outcome::not_ok(status, "stopped"),
    };
    outcome.with_output_bytes([0; 2]).into()
}
