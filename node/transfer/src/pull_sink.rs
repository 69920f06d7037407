//! A pull's sink: dials each host that the master admits, and downloads its files as a separate
//! transfer.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use covey_base::frame;
use covey_chunking::{FilterRules, PayloadDescriptor};
use covey_link::Link;
use covey_pki::Identity;
use covey_report::{Outcome, Status};
use covey_spec::{PathTemplate, PathVariables, WriteOptions};
use covey_types::{HostId, JobId};
use covey_wire::{FromEndpoint, PayloadHello, Peer, ToEndpoint};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use crate::error::TransferError;
use crate::send::Offer;
use crate::{
    CommitHistory, HashIndex, RateCap, ReceiveJob, Receiver, ReceiverEvent, ReceiverInput, RunAs,
    StagingWatch,
};

const MAX_OFFER_BYTES: usize = 16 << 10;
const REDIAL_EVERY: Duration = Duration::from_millis(500);
/// How long a host that has never answered is dialled for.
const FIRST_DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// How many links may end without progress before the sink gives a host up.
const MAX_FRUITLESS: u32 = 3;

pub struct CollectJob {
    pub id: JobId,
    /// The job whose id and time fill the destination's macros. For a flow's step, that is the
    /// flow.
    pub whole: JobId,
    pub run_as: RunAs,
    pub dest: PathTemplate,
    pub utc_offset_seconds: i32,
    pub lost_after: Duration,
    pub cap: RateCap,
    pub history: CommitHistory,
    pub hash_index: HashIndex,
    /// Whether hosts are to send archives.
    pub archive: bool,
    /// The one host's one file goes to this process's stdout, whatever `dest` says.
    pub to_stdout: bool,
    /// The bytes that may still be stored, where that is limited. Each host's files are subtracted.
    pub room: Option<Arc<AtomicU64>>,
}

/// Runs a pull's transfers on the current runtime. Dropping it stops them all.
pub struct Collector {
    shared: Arc<Shared>,
    hosts: HashMap<HostId, Collecting>,
}

struct Collecting {
    task: AbortHandle,
    /// The route to the host, which changes when the host or a relay moves.
    peer: watch::Sender<Peer>,
    outcome: Arc<OnceLock<Outcome>>,
}

struct Shared {
    identity: Arc<Identity>,
    job: CollectJob,
    emit: Box<dyn Fn(FromEndpoint) + Send + Sync>,
    staging: Box<dyn Fn(PathBuf, bool) + Send + Sync>,
}

impl Collector {
    /// `staging` hears when a path comes to need cleaning up after a crash, and when it no longer does.
    pub fn new(
        identity: Arc<Identity>,
        job: CollectJob,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
        staging: impl Fn(PathBuf, bool) + Send + Sync + 'static,
    ) -> Self {
        let shared = Shared { identity, job, emit: Box::new(emit), staging: Box::new(staging) };
        Self { shared: shared.into(), hosts: HashMap::new() }
    }

    pub fn handle(&mut self, order: ToEndpoint) {
        match order {
            ToEndpoint::Collect { peer, ip, zone } => match self.hosts.get(&peer.id) {
                // The master has missed the result, or has restarted.
                Some(known) => {
                    if let Some(outcome) = known.outcome.get() {
                        self.shared.report(peer.id, outcome);
                    }
                    known.peer.send_replace(peer);
                }
                None => {
                    let host = peer.id;
                    let shared = self.shared.clone();
                    let outcome = Arc::new(OnceLock::new());
                    let kept = outcome.clone();
                    let (peer, latest) = watch::channel(peer);
                    let task = tokio::spawn(async move {
                        let collected =
                            shared.collect(&latest, &ip, &zone).await.unwrap_or_else(Outcome::from);
                        shared.report(host, outcome.get_or_init(|| collected));
                    });
                    self.hosts.insert(
                        host,
                        Collecting { task: task.abort_handle(), peer, outcome: kept },
                    );
                }
            },
            ToEndpoint::Forget { host } => {
                if let Some(collecting) = self.hosts.remove(&host) {
                    collecting.task.abort();
                }
            }
            _ => {}
        }
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        for it in self.hosts.values() {
            it.task.abort();
        }
    }
}

impl Shared {
    fn report(&self, host: HostId, outcome: &Outcome) {
        (self.emit)(FromEndpoint::Collected { host, outcome: outcome.clone().into() });
    }

    /// A link that breaks is dialled again, and the next transfer resumes from the staging.
    async fn collect(
        self: &Arc<Self>,
        peer: &watch::Receiver<Peer>,
        ip: &str,
        zone: &str,
    ) -> Result<Outcome, TransferError> {
        let dest =
            self.dest_for(&peer.borrow().name, ip, zone).map_err(TransferError::CannotStart)?;
        let mut give_up_at = Instant::now() + FIRST_DIAL_TIMEOUT;
        let mut received_bytes = 0;
        let mut taken_bytes = 0;
        let mut most_done = 0;
        let mut fruitless = 0;
        loop {
            let latest = peer.borrow().clone();
            match self.dial(&latest).await {
                Ok((_, Err(refusal))) => return Err(TransferError::SourceFailed(refusal)),
                Ok((link, Ok(descriptor))) => {
                    self.take_room(descriptor.data_bytes.saturating_sub(taken_bytes))?;
                    taken_bytes = taken_bytes.max(descriptor.data_bytes);
                    let received =
                        self.receive(&latest, link, descriptor.clone(), dest.clone()).await;
                    let (outcome, broke_at) = received.map_err(TransferError::cannot_start)?;
                    received_bytes += outcome.received_bytes.unwrap_or(0);
                    let Some(done) = broke_at else {
                        return Ok(Outcome { received_bytes: Some(received_bytes), ..outcome });
                    };
                    if self.job.to_stdout {
                        return Err(self.explain_cut(&latest, &descriptor).await);
                    }
                    fruitless += u32::from(done <= most_done);
                    most_done = most_done.max(done);
                    if fruitless >= MAX_FRUITLESS {
                        let message =
                            "the link to the host keeps breaking, or its files keep changing";
                        return Err(TransferError::Stalled(message.into()));
                    }
                    give_up_at = Instant::now() + self.job.lost_after;
                }
                Err(error) if Instant::now() > give_up_at => {
                    return Err(TransferError::source_failed(error));
                }
                Err(_) => {}
            }
            tokio::time::sleep(REDIAL_EVERY).await;
        }
    }

    /// What has gone to stdout cannot be taken back, so such a pull is not resumed. A new listing shows why it broke off.
    async fn explain_cut(&self, peer: &Peer, listed: &PayloadDescriptor) -> TransferError {
        let cause = match self.dial(peer).await {
            Ok((_, Ok(now))) if now != *listed => "the file changed while it was read".into(),
            Ok((_, Err(refusal))) => refusal,
            _ => "the link to the host broke, or the host could not read the file".into(),
        };
        TransferError::SourceFailed(format!("the output is incomplete: {cause}"))
    }

    fn take_room(&self, bytes: u64) -> Result<(), TransferError> {
        let Some(room) = &self.job.room else { return Ok(()) };
        let Err(left) = room.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)) else {
            return Ok(());
        };
        let [bytes, left] = [bytes, left].map(covey_types::format_size);
        Err(TransferError::NoSpace(format!(
            "its files come to {bytes}, and the destination has room for {left}"
        )))
    }

    /// Fills in the destination's macros. The values come from the master, and are checked so that
    /// none can lead outside the destination.
    fn dest_for(&self, host: &str, ip: &str, zone: &str) -> Result<String, String> {
        covey_hosts::check_name("host name", host).map_err(|error| error.to_string())?;
        covey_hosts::check_name("zone name", zone).map_err(|error| error.to_string())?;
        ip.parse::<std::net::IpAddr>().map_err(|_| format!("{ip:?} is not an IP"))?;
        let CollectJob { whole: job, utc_offset_seconds, .. } = self.job;
        self.job
            .dest
            .expand(PathVariables {
                host,
                ip,
                zone,
                job,
                created: job.created(),
                utc_offset_seconds,
            })
            .map_err(|error| error.to_string())
    }

    async fn dial(&self, peer: &Peer) -> anyhow::Result<(Link, Offer)> {
        let hello = PayloadHello::Collect { job: self.job.id };
        let mut link =
            crate::dial(&self.identity, peer, &hello).await.map_err(|end| anyhow!("{end}"))?;
        let offer = frame::read(&mut link.stream, MAX_OFFER_BYTES)
            .await
            .context("the host did not list its files")?;
        Ok((link, offer))
    }

    /// Runs one transfer. If that ended because its link broke, also returns how many bytes were
    /// done.
    async fn receive(
        self: &Arc<Self>,
        peer: &Peer,
        link: Link,
        descriptor: PayloadDescriptor,
        dest: String,
    ) -> anyhow::Result<(Outcome, Option<u64>)> {
        let job = ReceiveJob {
            payload_key: None,
            id: self.job.id,
            descriptor,
            source_key: link.peer().context("the host's certificate names no one")?.key,
            run_as: self.job.run_as.clone(),
            dest,
            write_options: WriteOptions::default(),
            filter: FilterRules::default(),
            limit: None,
            is_pull: true,
            has_window: false,
            to_stdout: self.job.to_stdout,
            archive: self.job.archive,
            idle_limit: self.job.lost_after,
            bytes_per_second: None,
            cap: self.job.cap.clone(),
            history: self.job.history.clone(),
            hash_index: self.job.hash_index.clone(),
        };
        let (sender, mut reports) = mpsc::unbounded_channel();
        let shared = self.clone();
        let watch = StagingWatch::default();
        // This runs on the transfer's thread, which outlives this task if the task is aborted.
        let report = move |report| {
            if let Some((path, exists)) = watch.handle(&report) {
                (shared.staging)(path, exists);
            }
            _ = sender.send(report);
        };
        let receiver =
            Receiver::spawn(self.identity.clone(), job, report).context("cannot start a thread")?;
        receiver.offer(ReceiverInput::Source { link: link.into() });
        let mut broke = false;
        let mut dials = JoinSet::new();
        loop {
            let report = tokio::select! {
                report = reports.recv() => report.context("the transfer has crashed")?,
                Some(dialled) = dials.join_next() => {
                    if let Ok(Ok(link)) = dialled {
                        receiver.offer(ReceiverInput::Parallel { link: Box::new(link) });
                    }
                    continue;
                }
            };
            match report {
                ReceiverEvent::WantsParallelLink => {
                    let (identity, peer) = (self.identity.clone(), peer.clone());
                    let hello = PayloadHello::Parallel { job: self.job.id };
                    dials.spawn(async move { crate::dial(&identity, &peer, &hello).await });
                }
                ReceiverEvent::Finished { outcome, .. } => {
                    let broke = broke && outcome.status == Status::Cancelled;
                    return Ok((*outcome, broke.then(|| receiver.done_bytes())));
                }
                ReceiverEvent::SourceLost => {
                    broke = true;
                    receiver.cancel(false);
                }
                _ => {}
            }
        }
    }
}
