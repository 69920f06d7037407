//! What all of a host's transfers share: their links, their news and their timers.

use std::path::PathBuf;
use std::time::Duration;

use covey_report::Status;
use covey_spec::SecretString;
use covey_transfer::{CommitHistory, Receiver, ReceiverEvent, ReceiverInput, RunAs};
use covey_types::JobId;
use covey_wire::{FromEndpoint, Up};
use tokio::time::Instant;

use super::Tasks;
use crate::journal::Stage;

/// A peer's link may come before this host's own grant does. It waits this long, among this many.
const EARLY_FOR: Duration = Duration::from_secs(10);
const MAX_EARLY: usize = 256;
/// How long a finished transfer goes on feeding others when no master is there to release it.
const FEED_WITHOUT_MASTER: Duration = Duration::from_secs(600);

/// From transfers' own threads.
pub(super) enum TransferNews {
    Receiver(JobId, ReceiverEvent),
    End(JobId, FromEndpoint),
    Bridge(JobId, FromEndpoint),
    /// This user's staging at this path is there, or no longer is.
    Staging(Option<String>, PathBuf, bool),
}

impl Tasks {
    pub(super) fn run_as(&self, user: &Option<String>, password: Option<SecretString>) -> RunAs {
        RunAs { user: user.clone(), password, workdir: self.workdir.clone() }
    }

    pub(super) fn history(&self) -> CommitHistory {
        self.leftovers.history.in_epoch(self.journal.epoch())
    }

    /// Hands a job that has just started the links that came before it did.
    pub(super) fn admit_early(&mut self, id: JobId) {
        for (at, job, arrival) in std::mem::take(&mut self.early) {
            match job == id {
                true => self.handle_arrival(job, arrival),
                false => self.early.push_back((at, job, arrival)),
            }
        }
    }

    pub(super) fn handle_arrival(&mut self, job: JobId, arrival: ReceiverInput) {
        match (arrival, self.transfers.get(&job)) {
            (ReceiverInput::Sink { link }, _) if self.pulled.contains_key(&job) => {
                self.handle_sink(job, link)
            }
            (arrival, Some(transfer)) => transfer.offer(arrival),
            (arrival, None) => {
                if matches!(self.journal.stage(job), None | Some(Stage::Repeatable))
                    && self.early.len() < MAX_EARLY
                {
                    self.early.push_back((Instant::now(), job, arrival));
                }
            }
        }
    }

    pub(super) fn handle_transfer_news(&mut self, news: TransferNews) {
        match news {
            TransferNews::Receiver(job, ReceiverEvent::Replace(uploader)) => {
                self.send(Up::ReplaceUploader { job, uploader })
            }
            TransferNews::Receiver(job, ReceiverEvent::Starved) => {
                let done_bytes = self.transfers.get(&job).map_or(0, Receiver::done_bytes);
                self.send(Up::Starved { job, done_bytes });
            }
            TransferNews::Receiver(job, ReceiverEvent::Finished(outcome, _)) => {
                self.finish(job, *outcome)
            }
            TransferNews::Receiver(_, ReceiverEvent::SourceLost | ReceiverEvent::Staging(_)) => {}
            TransferNews::End(job, news) => self.handle_end_news(job, news),
            TransferNews::Bridge(job, news) => self.send(Up::Bridge { job, message: news }),
            TransferNews::Staging(user, path, exists) => {
                self.leftovers.note(user.as_deref(), &path, exists)
            }
        }
    }

    pub(super) fn tick_transfers(&mut self) {
        self.early.retain(|(since, ..)| since.elapsed() < EARLY_FOR);
        for job in Vec::from_iter(self.transfers.keys().copied()) {
            if self.is_receiving(job) {
                let done_bytes = self.transfers[&job].done_bytes();
                self.send(Up::Progress { job, done_bytes, total_bytes: 0 });
            } else if self.master_heard.elapsed() > FEED_WITHOUT_MASTER {
                self.transfers.remove(&job);
            }
        }
    }

    fn is_receiving(&self, job: JobId) -> bool {
        self.journal.stage(job) == Some(&Stage::Receiving)
    }

    /// Lets each transfer put its staging in order. One that was cut short resumes after a restart.
    pub(super) async fn stop_transfers(&mut self) {
        let mut running =
            Vec::from_iter(self.transfers.keys().copied().filter(|&job| self.is_receiving(job)));
        self.transfers.clear();
        while !running.is_empty()
            && let Some(news) = self.reports.recv().await
        {
            if let TransferNews::Receiver(job, ReceiverEvent::Finished(outcome, _)) = &news {
                running.retain(|other| other != job);
                if outcome.status == Status::Cancelled {
                    continue;
                }
            }
            self.handle_transfer_news(news);
        }
    }
}
