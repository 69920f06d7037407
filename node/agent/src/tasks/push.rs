//! Pushes: each is a transfer on threads of its own, which the agent feeds with peers.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_job::wire::{FromEnd, Up};
use covey_job::{CheckedJob, Hidden, JobId, PathTemplate, Placing, Push, Status};
use covey_link::PublicKey;
use covey_transfer::{Actor, Arrival, ReceiveJob, Receiver, Report};
use tokio::time::Instant;

use super::Tasks;
use crate::journal::Stage;
use crate::upgrade::Programs;

/// A peer's link may come before this host's own grant does. It waits this long, among this many.
const EARLY_FOR: Duration = Duration::from_secs(10);
const MAX_EARLY: usize = 256;
/// No policy has a say in what is only staged, so it must not fill the disk.
const MAX_PROGRAM_BYTES: u64 = 512 << 20;
const MAX_PROGRAM_LISTING_BYTES: u64 = 1024;
/// How long a finished transfer goes on feeding others when no master is there to release it.
const FEED_WITHOUT_MASTER: Duration = Duration::from_secs(600);

/// From transfers' own threads.
pub(super) enum TransferNews {
    Receiver(JobId, Report),
    End(JobId, FromEnd),
    Bridge(JobId, FromEnd),
    /// This user's staging at this path is there, or no longer is.
    Staging(Option<String>, PathBuf, bool),
}

impl Tasks {
    /// The job has no say in where the file lands, or how: that is all that a policy's `upgrade` allows.
    pub(super) fn start_staging(&mut self, job: &CheckedJob, push: &Push) -> anyhow::Result<()> {
        let dest = PathTemplate::quote(&Programs::of(&self.data).await_push()?.to_string_lossy());
        ensure!(job.run_as.is_none(), "an upgrade runs as the agent's own user");
        let is_small = push.shape.as_ref().is_none_or(|it| {
            it.data_bytes <= MAX_PROGRAM_BYTES
                && it.listing.size_bytes() <= MAX_PROGRAM_LISTING_BYTES
        });
        ensure!(is_small, "a program must be one file, of at most 512 MiB");
        let own = std::env::current_exe().ok().filter(|it| it.exists());
        let basis = own.map(|it| PathTemplate::quote(&it.to_string_lossy()));
        self.start_push(
            job,
            &Push {
                dest,
                placing: Placing { mode: Some(0o700), basis, ..Placing::default() },
                ..push.clone()
            },
            None,
        )
    }

    pub(super) fn start_push(
        &mut self,
        job: &CheckedJob,
        push: &Push,
        password: Option<Hidden>,
    ) -> anyhow::Result<()> {
        let basis = push.placing.basis.as_ref().map(|basis| self.expand(job, basis)).transpose()?;
        let receive = ReceiveJob {
            id: job.id,
            shape: push.shape.clone().context("the job does not say what it sends")?,
            source_key: PublicKey(*push.from.key),
            actor: self.actor(&job.run_as, password),
            dest: self.expand(job, &push.dest)?,
            placing: Placing { basis, ..push.placing.clone() },
            filter: push.filter.clone(),
            limit: job.limit_ms.map(Duration::from_millis),
            is_pull: false,
            idle_limit: Duration::from_millis(job.lost_after_ms),
            bytes_per_second: push.bytes_per_second,
            cap: self.cap.clone(),
        };
        tracing::info!(job = %job.id, "receiving into {:?}", receive.dest);
        let (id, news, user, staged_at) =
            (job.id, self.reporter.clone(), job.run_as.clone(), OnceLock::new());
        let report = move |report| {
            let staging = match &report {
                Report::Staging(path) => Some((staged_at.get_or_init(|| path.clone()), true)),
                Report::Finished(_, kept) => staged_at.get().map(|path| (path, *kept)),
                _ => None,
            };
            staging.map(|(path, exists)| {
                news.send(TransferNews::Staging(user.clone(), path.clone(), exists))
            });
            _ = news.send(TransferNews::Receiver(id, report));
        };
        let journalled = self.journal.set(id, Stage::Receiving);
        let transfer =
            Receiver::spawn(self.identity.clone(), receive, || journalled.wait(), report);
        self.transfers.insert(id, transfer.context("cannot start a thread")?);
        self.admit_early(id);
        Ok(())
    }

    pub(super) fn actor(&self, user: &Option<String>, password: Option<Hidden>) -> Actor {
        Actor { run_as: user.clone(), password, workdir: self.workdir.clone() }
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

    pub(super) fn handle_arrival(&mut self, job: JobId, arrival: Arrival) {
        match (arrival, self.transfers.get(&job)) {
            (Arrival::Sink { link }, _) if self.pulled.contains_key(&job) => {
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
            TransferNews::Receiver(job, Report::Replace(feeder)) => {
                self.send(Up::Replace { job, feeder })
            }
            TransferNews::Receiver(job, Report::Starved) => {
                let done_bytes = self.transfers.get(&job).map_or(0, Receiver::done_bytes);
                self.send(Up::Starved { job, done_bytes });
            }
            TransferNews::Receiver(job, Report::Finished(outcome, _)) => self.finish(job, *outcome),
            TransferNews::Receiver(_, Report::SourceLost | Report::Staging(_)) => {}
            TransferNews::End(job, news) => self.handle_end_news(job, news),
            TransferNews::Bridge(job, news) => self.send(Up::Bridge { job, news }),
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
            if let TransferNews::Receiver(job, Report::Finished(outcome, _)) = &news {
                running.retain(|other| other != job);
                if outcome.status == Status::Cancelled {
                    continue;
                }
            }
            self.handle_transfer_news(news);
        }
    }
}
