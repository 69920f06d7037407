//! A command. It runs under a supervisor process, which outlives the agent.
//!
//! The journal names the supervisor before the supervisor is given the command. A restarted agent thus
//! knows whom to ask, and the supervisor is kept until the journal has the result.

#[cfg(test)]
mod tests;

use std::time::Duration;

use covey_report::{Outcome, OutputChunk};
use covey_spec::Exec;
use covey_types::{JobId, MonoTime};
use covey_wire::{InputChunk, InputRequest, ReadRequest, Up};

use super::Liveness;
use super::prepared::{Prepared, add_variables, expand_path};
use crate::admission::Admitted;
use crate::context::{Context, cannot_start, lost};
use crate::defect::Defect;
use crate::journal::{Running, Stage};
use crate::timers::{PROGRESS_EVERY, Timer};
use crate::{Effect, JournalWritten, RunId, WriteId};

/// A supervisor hears of a reader at least this often while the reader reads.
const READING_EVERY: Duration = Duration::from_secs(1);
/// This many progress reports fit in the time after which the master counts a host as lost.
const REPORTS_BEFORE_LOST: u64 = 4;

#[derive(Debug)]
pub enum CommandEffect {
    /// Set an idle or new supervisor aside for this job. Answer with [`CommandEvent::Reserved`].
    ReserveSupervisor,
    /// Reconnect to the supervisor that an earlier agent gave this job. If it is no longer there, answer
    /// with [`CommandEvent::SupervisorGone`].
    AdoptSupervisor(RunId),
    /// Give the command to its supervisor. This is the one effect that starts a process.
    Run(Box<Prepared<Exec>>),
    /// Stop the command's processes. [`CommandEvent::Ended`] follows.
    Cancel,
    Input(InputChunk),
    /// A client that the command waits for is reading the spool here.
    Reading(ReadRequest),
    /// The master's answer to [`CommandEvent::Stalled`].
    Delivered(Option<[u64; 2]>),
    /// The job needs its supervisor, and whatever that left on disk, no longer.
    ReleaseSupervisor {
        is_reusable: bool,
    },
}

#[derive(Debug)]
pub enum CommandEvent {
    /// The error is in words for the user.
    Reserved(Result<RunId, String>),
    Output(OutputChunk),
    /// The command wants more of its script or stdin.
    NeedsInput(InputRequest),
    /// Output waits for room in the spool.
    Stalled,
    /// A supervisor is not reusable while the command's daemons are below it.
    Ended {
        outcome: Box<Outcome>,
        is_reusable: bool,
    },
    /// The supervisor has exited or died, and left this behind.
    SupervisorGone(Remains),
}

/// What a supervisor that is gone has left on disk.
#[derive(Debug)]
pub enum Remains {
    /// The command ended while no agent was there to take its result.
    Result { outcome: Box<Outcome>, tails: Vec<OutputChunk> },
    /// Proof that the agent died before the supervisor was given the command.
    Unused,
    /// The command may have run, and wrote this much to stdout and stderr.
    Nothing { output_bytes: [u64; 2] },
}

pub(super) struct Command {
    job: JobId,
    state: State,
    progress_every: Duration,
    /// A shell ends after this long without the master, which alone could say that its user has been revoked.
    hang_up_after: Option<Duration>,
}

enum State {
    Reserving(Box<Prepared<Exec>>),
    /// The record that names the supervisor is on its way to the disk.
    Journalling {
        prepared: Box<Prepared<Exec>>,
        write: WriteId,
    },
    Running {
        /// The request that the master has not yet answered.
        input_request: Option<InputRequest>,
        /// For each stream, the last read that the supervisor was told of, and when.
        last_reads: [Option<(ReadRequest, MonoTime)>; 2],
    },
    /// The record of the command's end is on its way to the disk.
    Ending {
        write: WriteId,
        is_reusable: bool,
    },
}

const JUST_STARTED: State = State::Running { input_request: None, last_reads: [None; 2] };

impl Command {
    pub(super) fn start(
        cx: &mut Context,
        admitted: Admitted,
        mut exec: Exec,
    ) -> Result<Self, Box<Outcome>> {
        let spec = &admitted.spec;
        exec.check().map_err(cannot_start)?;
        if let Some(cwd) = &mut exec.cwd {
            *cwd = expand_path(cx, spec, cwd).map_err(cannot_start)?;
        }
        add_variables(cx, &admitted, &mut exec);
        let job = spec.id;
        let progress_every_ms = spec.lost_after_ms / REPORTS_BEFORE_LOST;
        let hang_up_after =
            exec.terminal.as_ref().map(|_| Duration::from_millis(spec.lost_after_ms));
        let state = State::Reserving(Prepared::new(cx, admitted, exec));
        let command = Self { hang_up_after, ..Self::new(cx, job, state, progress_every_ms) };
        command.emit(cx, CommandEffect::ReserveSupervisor);
        Ok(command)
    }

    /// Takes up a command that an earlier agent started.
    pub(super) fn adopt(cx: &mut Context, job: JobId, record: &Running) -> Self {
        let command = Self::new(cx, job, JUST_STARTED, record.progress_every_ms);
        command.emit(cx, CommandEffect::AdoptSupervisor(record.run));
        command
    }

    fn new(cx: &mut Context, job: JobId, state: State, progress_every_ms: u64) -> Self {
        let progress_every = Duration::from_millis(progress_every_ms).max(PROGRESS_EVERY);
        cx.timers.set(Timer::Job(job), cx.now.steady + progress_every);
        Self { job, state, progress_every, hang_up_after: None }
    }

    pub(super) fn handle_event(&mut self, cx: &mut Context, event: CommandEvent) -> Liveness {
        let job = self.job;
        match (&mut self.state, event) {
            (State::Reserving(_), CommandEvent::Reserved(Ok(run))) => self.journal_start(cx, run),
            (State::Reserving(_), CommandEvent::Reserved(Err(error))) => {
                cx.refuse(job, cannot_start(error));
                return Liveness::Over;
            }
            (State::Journalling { .. }, CommandEvent::SupervisorGone(_)) => {
                self.withdraw(cx, cannot_start("the supervisor died before the task began"));
            }
            (State::Running { .. }, CommandEvent::Output(chunk)) => cx.send_output(job, chunk),
            (State::Running { input_request, .. }, CommandEvent::NeedsInput(request)) => {
                *input_request = Some(request);
                cx.send(Up::InputRequest { job, request });
            }
            (State::Running { .. }, CommandEvent::Stalled) => cx.send(Up::Stalled { job }),
            (State::Running { .. }, CommandEvent::Ended { outcome, is_reusable }) => {
                self.state = State::Ending { write: cx.finish_awaited(job, *outcome), is_reusable };
            }
            (State::Running { .. }, CommandEvent::SupervisorGone(remains)) => {
                self.conclude_from(cx, remains);
            }
            // A supervisor may repeat itself, or exit, after it has given its result.
            _ => {}
        }
        Liveness::Live
    }

    pub(super) fn handle_written(&mut self, cx: &mut Context, written: JournalWritten) -> Liveness {
        match self.state {
            State::Journalling { write, .. } if write == written.id => match written.result {
                Ok(()) => self.run(cx),
                Err(error) => self.withdraw(cx, cannot_start(error)),
            },
            State::Ending { write, is_reusable } if write == written.id => {
                self.emit(cx, CommandEffect::ReleaseSupervisor { is_reusable });
                // A new hello, without this job, is how a host asks for a grant that it may still use.
                if cx.journal.stage(self.job) == Some(&Stage::Repeatable) {
                    cx.reconnect();
                }
                return Liveness::Over;
            }
            _ => {}
        }
        Liveness::Live
    }

    /// Cancels a command that the journal has as running.
    pub(super) fn cancel(&mut self, cx: &mut Context) {
        match self.state {
            State::Journalling { .. } => self.withdraw(cx, Outcome::cancelled()),
            State::Running { .. } => self.emit(cx, CommandEffect::Cancel),
            State::Reserving(_) | State::Ending { .. } => {}
        }
    }

    /// Gives up a command that the journal does not have as running. One that never began may still be
    /// waiting to release its last supervisor.
    pub(super) fn abandon(&self) -> Liveness {
        if let State::Reserving(_) = self.state { Liveness::Over } else { Liveness::Live }
    }

    /// Tells the master that the command is alive.
    pub(super) fn report_progress(&mut self, cx: &mut Context) {
        if self
            .hang_up_after
            .take_if(|after| cx.now.steady >= cx.session.last_heard_at() + *after)
            .is_some()
        {
            self.cancel(cx);
        }
        cx.timers.set(Timer::Job(self.job), cx.now.steady + self.progress_every);
        cx.send(Up::Progress { job: self.job, done_bytes: 0, total_bytes: 0 });
    }

    pub(super) fn resend_input_request(&self, cx: &mut Context) {
        if let State::Running { input_request: Some(request), .. } = self.state {
            cx.send(Up::InputRequest { job: self.job, request });
        }
    }

    /// Passes on the answer to the open request. An answer may come twice, or to an older request.
    pub(super) fn handle_input(&mut self, cx: &mut Context, chunk: InputChunk) {
        if let State::Running { input_request, .. } = &mut self.state
            && *input_request == Some(chunk.request)
        {
            *input_request = None;
            self.emit(cx, CommandEffect::Input(chunk));
        }
    }

    pub(super) fn handle_delivered(&self, cx: &mut Context, offsets: Option<[u64; 2]>) {
        if let State::Running { .. } = self.state {
            self.emit(cx, CommandEffect::Delivered(offsets));
        }
    }

    /// Tells the supervisor where a client is reading: once for each half segment, and once a second.
    pub(super) fn note_read(&mut self, cx: &mut Context, request: ReadRequest) {
        let State::Running { last_reads, .. } = &mut self.state else { return };
        if request.reader.is_none() {
            return;
        }
        let half_segment_bytes = (cx.config.spool_segment_bytes / 2).max(1);
        let position = |read: ReadRequest| (read.reader, read.offset / half_segment_bytes);
        let now = cx.now.steady;
        let last_read = &mut last_reads[request.stream as usize];
        let is_known = last_read.is_some_and(|(last, told_at)| {
            position(last) == position(request) && now.since(told_at) <= READING_EVERY
        });
        if !is_known {
            *last_read = Some((request, now));
            self.emit(cx, CommandEffect::Reading(request));
        }
    }

    fn journal_start(&mut self, cx: &mut Context, run: RunId) {
        let State::Reserving(prepared) = std::mem::replace(&mut self.state, JUST_STARTED) else {
            unreachable!("only a command that is reserving gets a supervisor");
        };
        let progress_every_ms = self.progress_every.as_millis() as u64;
        let record = Running { run, boot: cx.config.boot_id.clone(), progress_every_ms };
        let write = cx.journal.set_durable(self.job, Stage::Running(record.into()));
        self.state = State::Journalling { prepared, write };
        if cx.defect.is(Defect::StartsBeforeJournal) {
            self.run(cx);
        }
    }

    fn run(&mut self, cx: &mut Context) {
        if let State::Journalling { prepared, .. } =
            std::mem::replace(&mut self.state, JUST_STARTED)
        {
            self.emit(cx, CommandEffect::Run(prepared));
        }
    }

    /// Ends a command that its supervisor has not been given.
    fn withdraw(&mut self, cx: &mut Context, outcome: Outcome) {
        self.state =
            State::Ending { write: cx.refuse_awaited(self.job, outcome), is_reusable: false };
    }

    /// Decides what became of a command whose supervisor is no longer there.
    fn conclude_from(&mut self, cx: &mut Context, remains: Remains) {
        let job = self.job;
        let write = match remains {
            Remains::Result { outcome, tails } => {
                for chunk in tails {
                    cx.send_output(job, chunk);
                }
                cx.finish_awaited(job, *outcome)
            }
            Remains::Unused => cx.journal.set_awaited(job, Stage::Repeatable),
            Remains::Nothing { .. } if cx.defect.is(Defect::LostCommandsStartOver) => {
                cx.journal.set_awaited(job, Stage::Repeatable)
            }
            Remains::Nothing { output_bytes } => {
                let error = match cx.journal.stage(job) {
                    Some(Stage::Running(record)) if record.boot != cx.config.boot_id => {
                        "the host restarted while the task ran"
                    }
                    _ => "the task's supervisor was killed, so its end is not known",
                };
                cx.finish_awaited(job, lost(error).with_output_bytes(output_bytes))
            }
        };
        self.state = State::Ending { write, is_reusable: false };
    }

    fn emit(&self, cx: &mut Context, effect: CommandEffect) {
        cx.emit(Effect::Command { job: self.job, effect });
    }
}

/// Handles an event for a command that is not live: one that was cancelled while it was reserving.
pub(super) fn handle_stray_event(cx: &mut Context, job: JobId, event: &CommandEvent) {
    if let CommandEvent::Reserved(Ok(_)) = event {
        let effect = CommandEffect::ReleaseSupervisor { is_reusable: false };
        cx.emit(Effect::Command { job, effect });
    }
}
