//! The agent's one loop: it owns the journal and the running tasks, and answers the master.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use covey_job::wire::{Down, Hello, Up};
use covey_job::{
    CheckedJob, GRANT_PURPOSE, Grant, HostId, JobId, Outcome, PathTemplate, PathVariables, Push,
    Status, Task,
};
use covey_link::{Identity, Principal};
use covey_transfer::{Arrival, Placement, ReceiveJob, Receiver, Report};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};

use crate::host::{self, Reach};
use crate::journal::{Journal, Stage};
use crate::uplink::UplinkEvent;

const PROGRESS_EVERY: Duration = Duration::from_millis(400);
/// A peer's link may come before this host's own grant does. It waits this long, among this many.
const EARLY_FOR: Duration = Duration::from_secs(10);
const MAX_EARLY: usize = 256;
/// How long a finished transfer goes on feeding others when no master is there to release it.
const FEED_WITHOUT_MASTER: Duration = Duration::from_secs(600);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Tasks {
    identity: Arc<Identity>,
    id: HostId,
    name: String,
    ip: String,
    zone: String,
    workdir: Option<PathBuf>,
    reach: Reach,
    journal: Journal,
    uplink: Option<mpsc::Sender<Up>>,
    master_heard: Instant,
    has_worked: bool,
    transfers: BTreeMap<JobId, Receiver>,
    early: VecDeque<(Instant, JobId, Arrival)>,
    /// Each transfer's reports are paced by its own timers and links, which bounds this queue.
    reports: mpsc::UnboundedReceiver<(JobId, Report)>,
    reporter: mpsc::UnboundedSender<(JobId, Report)>,
}

impl Tasks {
    pub(crate) fn new(
        identity: Arc<Identity>,
        name: String,
        workdir: Option<PathBuf>,
        reach: Reach,
        journal: Journal,
    ) -> anyhow::Result<Self> {
        let Principal::Host(id) = identity.principal() else {
            bail!("the certificate is not a host's")
        };
        let (reporter, reports) = mpsc::unbounded_channel();
        Ok(Self {
            identity,
            id: HostId(id),
            name,
            ip: String::new(),
            zone: String::new(),
            workdir,
            reach,
            journal,
            uplink: None,
            master_heard: Instant::now(),
            has_worked: false,
            transfers: BTreeMap::new(),
            early: VecDeque::new(),
            reports,
            reporter,
        })
    }

    pub(crate) async fn run(
        mut self,
        mut uplink: mpsc::Receiver<UplinkEvent>,
        mut peers: mpsc::Receiver<(JobId, Arrival)>,
        stop: impl Future<Output = ()>,
    ) {
        let mut stop = std::pin::pin!(stop);
        let mut ticks = tokio::time::interval(PROGRESS_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let busy = !self.transfers.is_empty() || !self.early.is_empty();
            tokio::select! {
                Some(event) = uplink.recv() => self.handle_uplink(event),
                Some((job, arrival)) = peers.recv() => self.handle_arrival(job, arrival),
                Some((job, report)) = self.reports.recv() => self.handle_report(job, report),
                _ = ticks.tick(), if busy => self.tick(),
                () = &mut stop => break,
            }
        }
        _ = tokio::time::timeout(STOP_TIMEOUT, self.stop()).await;
    }

    /// Lets each transfer remove its staging file. One that did may start over after a restart.
    async fn stop(&mut self) {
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

    fn handle_uplink(&mut self, event: UplinkEvent) {
        self.master_heard = Instant::now();
        match event {
            UplinkEvent::Message(message) => self.handle_message(message),
            UplinkEvent::Connected { sender, outbound } => {
                let contact = self.reach.contact(outbound);
                self.ip.clone_from(&contact.ips[0]);
                self.uplink = Some(sender);
                let jobs = self.transfers.keys().copied().collect();
                self.send(Up::Hello(Hello { contact, facts: host::facts(), jobs }));
            }
        }
    }

    fn handle_message(&mut self, message: Down) {
        match message {
            Down::Welcome { zone } => {
                tracing::info!("connected to the master");
                self.zone = zone;
                let results =
                    self.journal.unrecorded().map(|(job, outcome)| (job, outcome.clone()));
                for (job, outcome) in Vec::from_iter(results) {
                    self.send(Up::Result { job, outcome });
                }
                crate::os::shed_memory();
            }
            Down::Refused { reason } => tracing::error!("the master refuses this host: {reason}"),
            Down::Start { job, spec, grant } => {
                if let Some(outcome) = self.start(job, &spec, &grant) {
                    self.send(Up::Result { job, outcome });
                }
            }
            Down::Feeders { job, ticket, feeders } => {
                if let Some(transfer) = self.transfers.get(&job) {
                    transfer.offer(Arrival::Feeders { ticket: ticket.into_vec(), feeders });
                }
            }
            Down::Cancel { job } => self.cancel(job),
            Down::Recorded { job } => {
                if let Some(Stage::Ended(_)) = self.journal.stage(job) {
                    self.journal.set(job, Stage::Recorded);
                }
            }
            Down::Release { job } => _ = self.transfers.remove(&job),
            // A heartbeat shows that the master has had nothing to say for a while.
            Down::Heartbeat
                if self.transfers.is_empty() && std::mem::take(&mut self.has_worked) =>
            {
                crate::os::shed_memory()
            }
            Down::Heartbeat | Down::Unknown => {}
        }
    }

    /// Gives the result, if there is one at once.
    fn start(&mut self, id: JobId, spec: &[u8], grant: &[u8]) -> Option<Outcome> {
        match self.journal.stage(id) {
            // It is running, or its result is on its way.
            Some(Stage::Started(_) | Stage::Ended(_)) => return None,
            Some(Stage::Recorded) => {
                return Some(Outcome::not_ok(Status::Lost, "this host has already run the job"));
            }
            Some(Stage::Abandoned) | None => {}
        }
        let job = match self.check(id, spec, grant) {
            Ok(job) => job,
            Err(error) => {
                tracing::warn!(job = %id, "refused the grant: {error:#}");
                return Some(Outcome::not_ok(
                    Status::Denied,
                    format!("refused the grant: {error:#}"),
                ));
            }
        };
        let started = match &job.task {
            Task::Ping => return Some(Outcome::ok()),
            _ if self.journal.is_forgotten(id) => {
                let error = "the job is older than this host's journal, so it may have run before";
                return Some(Outcome::not_ok(Status::Lost, error));
            }
            Task::Push(push) => self.start_push(&job, push),
            Task::Unknown => Err(anyhow::anyhow!(
                "covey {} on this host does not know this kind of job",
                env!("CARGO_PKG_VERSION")
            )),
        };
        if let Err(error) = started {
            self.finish(id, Outcome::not_ok(Status::Failed, format!("{error:#}")));
        }
        None
    }

    fn check(&mut self, id: JobId, spec: &[u8], grant: &[u8]) -> anyhow::Result<CheckedJob> {
        let grant: Grant = self.identity.open(GRANT_PURPOSE, grant)?;
        let job = grant.check(covey_link::unix_ms(), self.journal.epoch(), self.id, spec)?;
        ensure!(job.id == id, "it is for another job");
        self.journal.raise_epoch(grant.epoch());
        Ok(job)
    }

    fn start_push(&mut self, job: &CheckedJob, push: &Push) -> anyhow::Result<()> {
        let variables = PathVariables {
            host: &self.name,
            ip: &self.ip,
            zone: &self.zone,
            job: job.id,
            created_ms: job.created_ms,
            utc_offset_seconds: job.utc_offset_seconds,
        };
        let dest =
            push.file.check().and_then(|()| push.dest.parse::<PathTemplate>()?.expand(variables));
        let placement = Placement {
            run_as: job.run_as.clone(),
            workdir: self.workdir.clone(),
            dest: dest.map_err(anyhow::Error::msg)?,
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
        self.has_worked = true;
        for (at, job, arrival) in std::mem::take(&mut self.early) {
            match job == id {
                true => self.handle_arrival(job, arrival),
                false => self.early.push_back((at, job, arrival)),
            }
        }
        Ok(())
    }

    fn cancel(&mut self, job: JobId) {
        match self.journal.stage(job) {
            Some(Stage::Started(_)) => {
                self.transfers.get(&job).into_iter().for_each(Receiver::cancel)
            }
            Some(Stage::Ended(_) | Stage::Recorded) => {}
            Some(Stage::Abandoned) | None => {
                self.finish(job, Outcome::not_ok(Status::Cancelled, "cancelled"))
            }
        }
    }

    fn handle_arrival(&mut self, job: JobId, arrival: Arrival) {
        if let Some(transfer) = self.transfers.get(&job) {
            transfer.offer(arrival);
        } else if matches!(self.journal.stage(job), None | Some(Stage::Abandoned))
            && self.early.len() < MAX_EARLY
        {
            self.early.push_back((Instant::now(), job, arrival));
        }
    }

    fn handle_report(&mut self, job: JobId, report: Report) {
        match report {
            Report::Replace(feeder) => self.send(Up::Replace { job, feeder }),
            Report::Starved => {
                let done_bytes = self.transfers.get(&job).map_or(0, Receiver::done_bytes);
                self.send(Up::Starved { job, done_bytes });
            }
            Report::Finished(outcome) => self.finish(job, outcome),
        }
    }

    fn finish(&mut self, job: JobId, outcome: Outcome) {
        match &outcome.error {
            None => tracing::info!(%job, "ok"),
            Some(error) => {
                tracing::warn!(%job, "{}: {error}", outcome.status);
                self.transfers.remove(&job);
            }
        }
        self.journal.set(job, Stage::Ended(outcome.clone().into()));
        self.send(Up::Result { job, outcome });
    }

    fn tick(&mut self) {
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

    /// A link that is full or gone is dropped, and the next one starts from the journal.
    fn send(&mut self, message: Up) {
        self.uplink.take_if(|uplink| uplink.try_send(message).is_err());
    }
}
