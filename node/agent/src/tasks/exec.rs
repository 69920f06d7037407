//! Commands: each runs under a supervisor, and the agent passes word between it and the master.

use std::time::Duration;

use anyhow::anyhow;
use covey_report::{Outcome, OutputChunk, Status, Stream};
use covey_spec::{Exec, JobSecrets, OutputBudget, SecretString};
use covey_types::JobId;
use covey_wire::{CheckedJob, InputChunk, InputRequest, ReadReply, ReadRequest, Up};
use tokio::time::Instant;

use super::{News, Tasks};
use crate::journal::{Running, Stage};
use crate::spool;
use crate::supervisor::protocol::{Assignment, Ending, Order, Report};
use crate::supervisors::Supervisor;

/// A supervisor hears of a reader at least this often while it reads.
const READING_EVERY: Duration = Duration::from_secs(1);

/// A command, from its start until the journal has its result.
pub(super) struct Command {
    supervisor: Supervisor,
    /// Present until the journal has the job.
    assignment: Option<Box<Assignment>>,
    /// Set when it has ended: whether the supervisor can take another.
    reusable: Option<bool>,
    want: Option<InputRequest>,
    progress_every: Duration,
    progress_at: Instant,
    /// For each stream, the last read that the supervisor was told of.
    reading: [Option<(ReadRequest, Instant)>; 2],
}

impl Command {
    pub(super) fn new(supervisor: Supervisor, running: &Running) -> Self {
        let progress_every = Duration::from_millis(running.progress_every_ms);
        let progress_at = Instant::now() + progress_every;
        Self {
            supervisor,
            assignment: None,
            reusable: None,
            want: None,
            progress_every,
            progress_at,
            reading: [None; 2],
        }
    }

    pub(super) fn give(&mut self, input: InputChunk) {
        if self.want.take_if(|want| *want == input.request).is_some() {
            self.order(Order::Input(input));
        }
    }

    pub(super) fn order(&self, order: Order) {
        _ = self.supervisor.orders.send(order);
    }
}

impl Tasks {
    pub(super) fn start_exec(
        &mut self,
        job: &CheckedJob,
        exec: &Exec,
        secrets: JobSecrets,
        password: Option<SecretString>,
    ) -> anyhow::Result<()> {
        let mut exec = exec.check().map(|()| exec.clone()).map_err(|error| anyhow!(error))?;
        exec.cwd = exec.cwd.map(|cwd| self.expand(job, &cwd)).transpose()?;
        let own = [
            ("HOST", &self.name),
            ("IP", &self.ip),
            ("ZONE", &self.zone),
            ("JOB", &job.outermost_id().to_string()),
        ];
        exec.env.extend(own.map(|(key, value)| (format!("COVEY_{key}"), value.clone())));

        let supervisor = self.supervisors.take()?;
        let running = Running {
            turn: supervisor.turn,
            boot: self.boot.clone(),
            progress_every_ms: job.lost_after_ms / 4,
        };
        let mut command = Command::new(supervisor, &running);
        command.assignment = Some(Box::new(Assignment {
            job: job.id,
            exec,
            masked: secrets.values().cloned().collect(),
            secrets: secrets.secrets,
            run_as: job.run_as.clone(),
            password,
            workdir: self.workdir.clone(),
            policy: self.policy.clone(),
            limit_ms: job.limit_ms,
            lost_after_ms: job.lost_after_ms,
            segment_bytes: self.spool_limits.segment_bytes(),
        }));
        let (id, news) = (job.id, self.newsman.clone());
        let then = move |written| _ = news.send(News::MayStart(id, written));
        self.journal.set_then(id, Stage::Running(running.into()), then);
        tracing::info!(job = %job.id, "running a command");
        self.commands.insert(job.id, command);
        Ok(())
    }

    pub(super) fn handle_supervisor_report(&mut self, id: u64, report: Report) {
        if let Some(job) = self.job_of(id) {
            self.handle_supervisor(job, report);
        }
    }

    pub(super) fn handle_supervisor_gone(&mut self, id: u64) {
        self.job_of(id).into_iter().for_each(|job| self.settle(job));
    }

    pub(super) fn handle_may_start(&mut self, job: JobId, written: anyhow::Result<()>) {
        if let Err(error) = written {
            self.withdraw(job, Outcome::failed(error));
        } else if let Some(command) = self.commands.get_mut(&job)
            && let Some(assignment) = command.assignment.take()
        {
            command.order(Order::Run(assignment));
        }
    }

    pub(super) fn handle_journalled(&mut self, job: JobId) {
        if let Some(Command { supervisor, reusable, .. }) = self.commands.remove(&job) {
            self.supervisors.release(supervisor, reusable == Some(true));
        }
        // Saying hello again is how a host asks for the grants that it may still use.
        if self.journal.stage(job) == Some(&Stage::Repeatable) {
            self.uplink = None;
        }
    }

    pub(super) fn cancel_command(&mut self, job: JobId) {
        if !self.withdraw(job, Outcome::cancelled()) {
            self.commands.get(&job).into_iter().for_each(|command| command.order(Order::Cancel));
        }
    }

    pub(super) fn handle_read(&mut self, id: u64, job: JobId, read: ReadRequest) {
        if let Some(command) = self.commands.get_mut(&job).filter(|_| read.reader.is_some()) {
            let place = |read: ReadRequest| {
                (read.reader, read.offset / (self.spool_limits.segment_bytes() / 2))
            };
            let last = &mut command.reading[read.stream as usize];
            if last
                .is_none_or(|(last, at)| place(last) != place(read) || at.elapsed() > READING_EVERY)
            {
                *last = Some((read, Instant::now()));
                command.order(Order::Reading(read));
            }
        }
        let Some(uplink) = &self.uplink else { return };
        let answer_to = (uplink.bulk.clone(), self.voice.secret);
        if !self.librarian.ask(id, spool::job_folder(&self.data, job), read, answer_to) {
            self.send(Up::ReadReply { id, reply: ReadReply::Busy, mac: Default::default() });
        }
    }

    /// Says again what the last link may have lost.
    pub(super) fn repeat_commands(&mut self) {
        let outputs = self.tails.iter().flat_map(|(&job, tails)| {
            let pieces = Stream::BOTH.into_iter().flat_map(|it| tails[it as usize].chunks(it));
            pieces.map(move |piece| Up::Output { job, chunk: piece })
        });
        let wants = self
            .commands
            .iter()
            .filter_map(|(&job, it)| Some(Up::InputRequest { job, request: it.want? }));
        Vec::from_iter(outputs.chain(wants)).into_iter().for_each(|message| self.send(message));
    }

    pub(super) fn tick_commands(&mut self) {
        let (now, mut due) = (Instant::now(), Vec::new());
        for (&job, command) in self.commands.iter_mut().filter(|(_, it)| it.progress_at <= now) {
            command.progress_at = now + command.progress_every;
            due.push(job);
        }
        due.into_iter()
            .for_each(|job| self.send(Up::Progress { job, done_bytes: 0, total_bytes: 0 }));
    }

    /// The job that a supervisor is running.
    fn job_of(&self, supervisor: u64) -> Option<JobId> {
        let running = |command: &Command| {
            command.supervisor.turn.supervisor == supervisor && command.reusable.is_none()
        };
        self.commands.iter().find(|(_, command)| running(command)).map(|(&job, _)| job)
    }

    fn handle_supervisor(&mut self, job: JobId, report: Report) {
        match report {
            Report::Output(piece) => self.pass_on(job, piece),
            Report::Want(want) => {
                self.commands.entry(job).and_modify(|command| command.want = Some(want));
                self.send(Up::InputRequest { job, request: want });
            }
            Report::Stalled => self.send(Up::Stalled { job }),
            Report::Ended { outcome, reusable } => {
                self.end_command(job, Stage::Ended(outcome), reusable)
            }
            Report::Unknown => {}
        }
    }

    /// Ends a command that its supervisor has not been given, and says whether it was one.
    fn withdraw(&mut self, job: JobId, outcome: Outcome) -> bool {
        let withdrawn = self.commands.get_mut(&job).and_then(|command| command.assignment.take());
        withdrawn.map(|_| self.end_command(job, Stage::Ended(outcome.into()), false)).is_some()
    }

    /// Finds out what became of a task whose supervisor is no longer there.
    fn settle(&mut self, job: JobId) {
        if self.withdraw(
            job,
            Outcome::not_ok(Status::Failed, "the supervisor died before the task began"),
        ) {
            return;
        }
        let turn = self.commands[&job].supervisor.turn;
        let stage = match self.supervisors.ending(turn) {
            Some(Ending { outcome, tails }) => {
                tails.into_iter().for_each(|piece| self.pass_on(job, piece));
                Stage::Ended(outcome)
            }
            None if self.supervisors.was_unused(turn) => Stage::Repeatable,
            None => {
                let error = match self.journal.stage(job) {
                    Some(Stage::Running(running)) if running.boot != self.boot => {
                        "the host restarted while the task ran"
                    }
                    _ => "the task's supervisor was killed, so its end is not known",
                };
                let sizes = spool::sizes(&spool::job_folder(&self.data, job));
                Stage::Ended(Outcome::not_ok(Status::Lost, error).with_output_bytes(sizes).into())
            }
        };
        self.end_command(job, stage, false);
    }

    fn pass_on(&mut self, job: JobId, piece: OutputChunk) {
        let tail = &mut self.tails.entry(job).or_default()[piece.stream as usize];
        tail.absorb(piece.offset, &piece.bytes, OutputBudget::MAX_TAIL_BYTES);
        self.send(Up::Output { job, chunk: piece });
    }

    fn end_command(&mut self, job: JobId, stage: Stage, reusable: bool) {
        self.commands.entry(job).and_modify(|it| (it.reusable, it.want) = (Some(reusable), None));
        let mut written_bytes = 0;
        if let Stage::Ended(outcome) = &stage {
            written_bytes = outcome.output_bytes().iter().sum();
            self.announce(job, Outcome::clone(outcome));
        }
        let news = self.newsman.clone();
        self.journal.set_then(job, stage, move |_| _ = news.send(News::Journalled(job)));
        self.sweeper.consider(written_bytes, self.commands.keys().copied());
    }
}
