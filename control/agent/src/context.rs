//! The subsystems that every kind of job uses, and the few steps that involve several of them.

use std::collections::VecDeque;

use covey_report::{Outcome, OutputChunk, Reason, Status, plain_text};
use covey_types::{JobId, Now};
use covey_wire::Up;

use crate::defect::{Defect, Planted};
use crate::journal::{Journal, Stage};
use crate::results::Results;
use crate::session::Session;
use crate::timers::{Timer, Timers};
use crate::{Config, Effect, JournalWritten, LogEvent, WriteId};

pub(crate) const FORGOTTEN: &str =
    "the job is older than this host's journal, so it may have run before";

pub(crate) struct Context {
    /// The time of the input that is being handled.
    pub(crate) now: Now,
    pub(crate) config: Config,
    pub(crate) session: Session,
    pub(crate) journal: Journal,
    pub(crate) timers: Timers,
    pub(crate) defect: Planted,
    results: Results,
    effects: VecDeque<Effect>,
}

impl Context {
    pub(crate) fn new(now: Now, config: Config, journal: Journal, defect: Planted) -> Self {
        let mut results = Results::default();
        for (job, stage) in journal.jobs() {
            // The last agent may have died between the write of a refusal and its sync.
            if let Stage::Ended(_) = stage {
                results.hold(job, Journal::RECOVERY_WRITE);
            }
        }
        let mut session = Session::new(now.steady, &config);
        session.set_encrypts(journal.master_decrypts());
        Self {
            now,
            session,
            config,
            journal,
            timers: Timers::default(),
            defect,
            results,
            effects: VecDeque::new(),
        }
    }

    pub(crate) fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// The journal's writes come first, so that the disk works while the rest is carried out.
    pub(crate) fn poll_effect(&mut self) -> Option<Effect> {
        self.journal.poll_write().map(Effect::WriteJournal).or_else(|| self.effects.pop_front())
    }

    /// Sends a message, unless the host has no link or is fenced.
    pub(crate) fn send(&mut self, message: Up) {
        if let Some(message) = self.session.outgoing(self.now.steady, message) {
            self.emit(Effect::Send(message));
        }
    }

    pub(crate) fn reconnect(&mut self) {
        self.session.disconnect();
        self.timers.cancel(Timer::TrialHealth);
        self.emit(Effect::Reconnect);
    }

    pub(crate) fn raise_alarm(&mut self, job: JobId, reason: String) {
        self.send(Up::Alarm { job, reason: plain_text(&reason) });
        self.emit(Effect::Log(LogEvent::Alarm { job, reason }));
    }

    pub(crate) fn send_output(&mut self, job: JobId, chunk: OutputChunk) {
        self.results.note_output(job, &chunk);
        self.send(Up::Output { job, chunk });
    }

    /// Journals and reports the result of a job that has begun. The report need not wait for the disk,
    /// since the record of the job's start is already there.
    pub(crate) fn finish(&mut self, job: JobId, outcome: Outcome) {
        let outcome = self.announce(job, outcome);
        self.journal.set(job, Stage::Ended(outcome.into()));
        self.results.add(job);
    }

    /// Like [`Self::finish`], for a job that must hear when its result is in the journal.
    pub(crate) fn finish_awaited(&mut self, job: JobId, outcome: Outcome) -> WriteId {
        let outcome = self.announce(job, outcome);
        self.results.add(job);
        self.journal.set_awaited(job, Stage::Ended(outcome.into()))
    }

    /// Ends a job that has not started, unless the journal may have forgotten that it did.
    pub(crate) fn refuse(&mut self, job: JobId, outcome: Outcome) {
        if self.is_forgotten(job) {
            self.announce(job, forgotten());
        } else if self.defect.is(Defect::DenialsAreForgotten) {
            self.announce(job, outcome);
        } else {
            self.refuse_awaited(job, outcome);
        }
    }

    /// Ends a job that has certainly not started. The result is reported only once it is durable, so
    /// that no later grant can make it untrue, even after a crash.
    pub(crate) fn refuse_awaited(&mut self, job: JobId, outcome: Outcome) -> WriteId {
        if self.defect.is(Defect::RefusalsAreSentEarly) {
            return self.finish_awaited(job, outcome);
        }
        let outcome = outcome.with_implied_code();
        self.log_end(job, &outcome);
        let write = self.journal.set_durable(job, Stage::Ended(outcome.into()));
        self.results.hold(job, write);
        write
    }

    /// Sends the results that were waiting for this write.
    pub(crate) fn release_results(&mut self, written: &JournalWritten) {
        let is_recovery = written.id == Journal::RECOVERY_WRITE;
        let jobs = match written.id.waiter {
            Some(job) => vec![job],
            None if is_recovery => self.results.jobs().collect(),
            None => return,
        };
        for job in jobs {
            if !self.results.handle_written(job, written.id) {
                continue;
            }
            // An earlier agent synced the start of each job that it began.
            let cannot_run_again = is_recovery && self.journal.has_begun(job);
            if let Err(cause) = &written.result
                && !cannot_run_again
            {
                self.withdraw_refusal(job, cause);
            }
            self.send_stored_result(job);
        }
    }

    /// Makes a job `lost` whose refusal is not on the disk. The next agent would not know of the refusal,
    /// and a late or replayed grant could start the job.
    fn withdraw_refusal(&mut self, job: JobId, cause: &str) {
        let Some(Stage::Ended(refusal)) = self.journal.stage(job) else { return };
        if refusal.status == Status::Lost {
            return;
        }
        let reason = refusal.error.clone().unwrap_or(refusal.status.to_string());
        let error = format!(
            "the job has not started ({reason}), but may yet, since this host cannot record that: {cause}"
        );
        self.journal.set(job, Stage::Ended(lost(&error).into()));
    }

    pub(crate) fn is_forgotten(&self, job: JobId) -> bool {
        self.journal.is_forgotten(job) && !self.defect.is(Defect::HorizonIsIgnored)
    }

    /// Sends the result in the journal, which a master that was restored may ask for again.
    pub(crate) fn send_stored_result(&mut self, job: JobId) {
        let outcome = match self.journal.stage(job) {
            Some(Stage::Ended(outcome) | Stage::Recorded(Some(outcome))) => Outcome::clone(outcome),
            Some(Stage::Recorded(None)) => lost("this host has already run the job"),
            Some(Stage::Receiving | Stage::Running(_) | Stage::Repeatable) | None => return,
        };
        self.send(Up::Result { job, outcome: outcome.into() });
    }

    /// The master has made the job's result durable.
    pub(crate) fn handle_recorded(&mut self, job: JobId) {
        if let Some(Stage::Ended(outcome)) = self.journal.stage(job) {
            // Notices and changes can be long, and no comparison with the master's record needs them.
            let kept = Outcome { notices: Vec::new(), changes: None, ..Outcome::clone(outcome) };
            self.journal.set(job, Stage::Recorded(Some(kept.into())));
            self.results.handle_recorded(job);
        }
    }

    pub(crate) fn unrecorded_jobs(&self) -> impl Iterator<Item = JobId> {
        self.results.jobs()
    }

    /// Sends again what the last link may have lost. Output goes first, since a result closes it.
    pub(crate) fn resend_results(&mut self) {
        for (job, chunk) in self.results.tails() {
            self.send(Up::Output { job, chunk });
        }
        if self.defect.is(Defect::ResultsAreNotResent) {
            return;
        }
        for job in self.results.sendable() {
            self.send_stored_result(job);
        }
    }

    /// Logs and sends a result, and returns it with its code. The result of a supervisor from version
    /// 0.1 has no code of its own.
    fn announce(&mut self, job: JobId, outcome: Outcome) -> Outcome {
        let outcome = outcome.with_implied_code();
        self.send(Up::Result { job, outcome: outcome.clone().into() });
        self.log_end(job, &outcome);
        outcome
    }

    fn log_end(&mut self, job: JobId, outcome: &Outcome) {
        self.emit(Effect::Log(LogEvent::JobEnded {
            job,
            status: outcome.status,
            error: outcome.error.clone(),
            received_bytes: outcome.received_bytes.unwrap_or(0),
        }));
    }
}

/// The result of a job that lies behind the journal's horizon.
pub(crate) fn forgotten() -> Outcome {
    lost(FORGOTTEN)
}

pub(crate) fn lost(error: &str) -> Outcome {
    Outcome::not_ok(Status::Lost, error).with_code(Reason::HostLost)
}

pub(crate) fn cannot_start(error: impl std::fmt::Display) -> Outcome {
    Outcome::failed(error).with_code(Reason::CannotStart)
}
