//! Pushes: each is a transfer on threads of its own, which the agent feeds with peers.

use std::time::Duration;

use anyhow::Context;
use covey_job::wire::Up;
use covey_job::{CheckedJob, JobId, Push, Status};
use covey_transfer::{Arrival, Placement, ReceiveJob, Receiver, Report};
use tokio::time::Instant;

use super::Tasks;
use crate::journal::Stage;

/// A peer's link may come before this host's own grant does. It waits this long, among this many.
const EARLY_FOR: Duration = Duration::from_secs(10);
const MAX_EARLY: usize = 256;
/// How long a finished transfer goes on feeding others when no master is there to release it.
const FEED_WITHOUT_MASTER: Duration = Duration::from_secs(600);

impl Tasks {
    pub(super) fn start_push(&mut self, job: &CheckedJob, push: &Push) -> anyhow::Result<()> {
        push.file.check().map_err(anyhow::Error::msg)?;
        let placement = Placement {
            run_as: job.run_as.clone(),
            workdir: self.workdir.clone(),
            dest: self.expand(job, &push.dest)?,
            name: push.file.name.clone(),
            tag: format!("{}-{}", job.id, self.id),
        };
        let (id, reports) = (job.id, self.reporter.clone());
        let journalled = self.journal.set(id, Stage::Started(placement.clone().into()));
        let receive = ReceiveJob {
            id,
            push: push.clone(),
            placement,
            limit: job.limit_ms.map(Duration::from_millis),
            idle_limit: Duration::from_millis(job.lost_after_ms),
        };
        let report = move |report| _ = reports.send((id, report));
        let transfer =
            Receiver::spawn(self.identity.clone(), receive, || journalled.wait(), report)
                .context("cannot start a thread")?;
        tracing::info!(job = %id, "receiving {:?}", push.file.name);
        self.transfers.insert(id, transfer);
        for (at, job, arrival) in std::mem::take(&mut self.early) {
            match job == id {
                true => self.handle_arrival(job, arrival),
                false => self.early.push_back((at, job, arrival)),
            }
        }
        Ok(())
    }

    pub(super) fn handle_arrival(&mut self, job: JobId, arrival: Arrival) {
        if let Some(transfer) = self.transfers.get(&job) {
            transfer.offer(arrival);
        } else if matches!(self.journal.stage(job), None | Some(Stage::Abandoned))
            && self.early.len() < MAX_EARLY
        {
            self.early.push_back((Instant::now(), job, arrival));
        }
    }

    pub(super) fn handle_report(&mut self, job: JobId, report: Report) {
        match report {
            Report::Replace(feeder) => self.send(Up::Replace { job, feeder }),
            Report::Starved => {
                let done_bytes = self.transfers.get(&job).map_or(0, Receiver::done_bytes);
                self.send(Up::Starved { job, done_bytes });
            }
            Report::Finished(outcome) => self.finish(job, outcome),
        }
    }

    pub(super) fn tick_transfers(&mut self) {
        self.early.retain(|(since, ..)| since.elapsed() < EARLY_FOR);
        for job in Vec::from_iter(self.transfers.keys().copied()) {
            if self.is_running(job) {
                self.send(Up::Progress { job, done_bytes: self.transfers[&job].done_bytes() });
            } else if self.master_heard.elapsed() > FEED_WITHOUT_MASTER {
                self.transfers.remove(&job);
            }
        }
    }

    fn is_running(&self, job: JobId) -> bool {
        matches!(self.journal.stage(job), Some(Stage::Started(_)))
    }

    /// Lets each transfer remove its staging file. One that did may start over after a restart.
    pub(super) async fn stop_transfers(&mut self) {
        let mut running: Vec<_> =
            self.transfers.keys().copied().filter(|&job| self.is_running(job)).collect();
        self.transfers.clear();
        while !running.is_empty()
            && let Some((job, report)) = self.reports.recv().await
        {
            if let Report::Finished(outcome) = report {
                running.retain(|&other| other != job);
                let cancelled = outcome.status == Status::Cancelled;
                self.journal.set(
                    job,
                    if cancelled { Stage::Abandoned } else { Stage::Ended(outcome.into()) },
                );
            }
        }
    }
}
