//! An upgrade. Its job spans three runs of the agent: the old program checks the new one, the new one
//! runs on trial, and whichever runs after the trial reports the result.

use covey_report::{Outcome, Reason, Status};
use covey_types::JobId;
use covey_wire::Up;

use super::Liveness;
use crate::context::Context;
use crate::journal::Stage;
use crate::{Effect, JournalWritten, WriteId};

#[derive(Debug)]
pub enum UpgradeEffect {
    /// Check the staged program. Answer with [`UpgradeEvent::Passed`] or [`UpgradeEvent::Ended`].
    Check(Box<covey_spec::Upgrade>),
    /// Note the upgrade on disk, and restart to try the program. If that fails, answer with
    /// [`UpgradeEvent::Ended`].
    BeginTrial(Box<covey_spec::Upgrade>),
    /// Remove the upgrade's files. A program that has not succeeded stays staged, for a retry.
    CleanUp { has_succeeded: bool },
}

#[derive(Debug)]
pub enum UpgradeEvent {
    /// The staged program is new, and may be tried.
    Passed,
    /// There will be no trial: the program was refused, or is the one that is already running.
    Ended(Box<Outcome>),
    /// At the agent's start: this program is on trial for the job.
    OnTrial,
    /// At the agent's start: the job's trial is over, with this result.
    TrialEnded(Box<Outcome>),
}

pub(super) struct Upgrade {
    job: JobId,
    state: State,
}

enum State {
    Checking(Box<covey_spec::Upgrade>),
    Journalling {
        upgrade: Box<covey_spec::Upgrade>,
        write: WriteId,
    },
    /// The agent is about to restart, or is the program on trial.
    InTrial,
    /// The trial's result is on its way to the journal. Until it is there, the files are its only record.
    Concluding {
        write: WriteId,
        has_succeeded: bool,
    },
}

impl Upgrade {
    pub(super) fn start(cx: &mut Context, job: JobId, upgrade: covey_spec::Upgrade) -> Self {
        cx.send(Up::Progress { job, done_bytes: 0, total_bytes: 0 });
        emit(cx, job, UpgradeEffect::Check(upgrade.clone().into()));
        Self { job, state: State::Checking(upgrade.into()) }
    }

    /// Takes up what an earlier run of the agent began. Returns the upgrade if it is still live.
    pub(super) fn resume(cx: &mut Context, job: JobId, event: UpgradeEvent) -> Option<Self> {
        let state = match event {
            UpgradeEvent::OnTrial => {
                cx.journal.set(job, Stage::Receiving);
                State::InTrial
            }
            UpgradeEvent::TrialEnded(outcome) => {
                let has_succeeded = outcome.status == Status::Ok;
                if let Some(Stage::Ended(_) | Stage::Recorded(_)) = cx.journal.stage(job) {
                    emit(cx, job, UpgradeEffect::CleanUp { has_succeeded });
                    return None;
                }
                State::Concluding { write: cx.finish_awaited(job, *outcome), has_succeeded }
            }
            UpgradeEvent::Passed | UpgradeEvent::Ended(_) => return None,
        };
        Some(Self { job, state })
    }

    pub(super) fn handle_event(&mut self, cx: &mut Context, event: UpgradeEvent) -> Liveness {
        let job = self.job;
        match (&self.state, event) {
            // The job was cancelled during the check.
            (State::Checking(_), _) if !cx.journal.is_unstarted(job) => {
                emit(cx, job, UpgradeEffect::CleanUp { has_succeeded: false });
                Liveness::Over
            }
            (State::Checking(upgrade), UpgradeEvent::Passed) => {
                let write = cx.journal.set_durable(job, Stage::Receiving);
                self.state = State::Journalling { upgrade: upgrade.clone(), write };
                Liveness::Live
            }
            (State::Checking(_) | State::InTrial, UpgradeEvent::Ended(outcome)) => {
                self.end_without_trial(cx, *outcome)
            }
            _ => Liveness::Live,
        }
    }

    pub(super) fn handle_written(&mut self, cx: &mut Context, written: JournalWritten) -> Liveness {
        match &self.state {
            State::Journalling { upgrade, write } if *write == written.id => {
                if let Err(error) = written.result {
                    return self
                        .end_without_trial(cx, failed(&format!("refused the program: {error}")));
                }
                emit(cx, self.job, UpgradeEffect::BeginTrial(upgrade.clone()));
                self.state = State::InTrial;
                Liveness::Live
            }
            &State::Concluding { write, has_succeeded } if write == written.id => {
                if written.result.is_ok() {
                    emit(cx, self.job, UpgradeEffect::CleanUp { has_succeeded });
                }
                Liveness::Over
            }
            _ => Liveness::Live,
        }
    }

    fn end_without_trial(&self, cx: &mut Context, outcome: Outcome) -> Liveness {
        let has_succeeded = outcome.status == Status::Ok;
        emit(cx, self.job, UpgradeEffect::CleanUp { has_succeeded });
        if has_succeeded {
            // The master's audit must see that the host took the job up, and did not refuse it.
            cx.journal.set(self.job, Stage::Receiving);
            cx.finish(self.job, outcome);
        } else {
            cx.refuse(self.job, outcome);
        }
        Liveness::Over
    }
}

pub(super) fn failed(error: &str) -> Outcome {
    Outcome::failed(error).with_code(Reason::UpgradeFailed)
}

fn emit(cx: &mut Context, job: JobId, effect: UpgradeEffect) {
    cx.emit(Effect::Upgrade { job, effect });
}

#[cfg(test)]
mod tests {
    use covey_spec::Operation;
    use covey_wire::Down;

    use super::*;
    use crate::testing::*;
    use crate::{Config, Input};

    fn upgrade() -> Operation {
        Operation::Upgrade(covey_spec::Upgrade {
            blake3: [0; 32].into(),
            signature: None,
            healthy_ms: 1,
        })
    }

    fn report(host: &mut Host, event: UpgradeEvent) {
        host.input(Input::Upgrade { job: JOB, event });
    }

    fn checking() -> Host {
        let mut host = Host::new();
        host.start(&spec(JOB, upgrade()));
        assert_eq!(host.take(), ["progress 1", "upgrade Check"]);
        host
    }

    #[test]
    fn an_upgrade_spans_three_runs_and_its_files_outlast_the_journals_write() {
        let mut host = checking();
        report(&mut host, UpgradeEvent::Passed);
        host.assert_quiet();
        host.flush_journal();
        assert_eq!(host.take(), ["upgrade BeginTrial"]);

        host.restart();
        report(&mut host, UpgradeEvent::OnTrial);
        host.take();
        host.connect();
        host.start(&spec(JOB, upgrade()));
        assert_eq!(host.take(), ["hello [1]"]);

        host.restart();
        report(&mut host, UpgradeEvent::TrialEnded(Outcome::ok().into()));
        assert_eq!(host.take(), ["hello []", "result 1 ok"]);
        host.flush_journal();
        assert_eq!(host.take(), ["upgrade CleanUp"]);
    }

    #[test]
    fn a_cancelled_upgrade_is_not_tried_and_blocks_another_until_its_check_ends() {
        let mut host = checking();
        host.receive(Down::Cancel { job: JOB, discard: false });
        host.start(&spec(JobId(2), upgrade()));
        host.flush_journal();
        assert_eq!(host.take(), ["result 1 cancelled Cancelled", "result 2 failed UpgradeFailed"]);
        report(&mut host, UpgradeEvent::Passed);
        host.start(&spec(JobId(3), upgrade()));
        host.flush_journal();
        assert_eq!(host.take(), ["upgrade CleanUp", "progress 3", "upgrade Check"]);
    }

    #[test]
    fn an_agent_that_cannot_replace_itself_says_so() {
        let mut host = Host::with_config(Config { can_upgrade: false, ..config() });
        host.start(&spec(JOB, upgrade()));
        host.flush_journal();
        assert_eq!(host.take(), ["result 1 failed Unsupported"]);
    }
}
