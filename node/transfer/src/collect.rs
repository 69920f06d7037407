//! A pull's sink: dials each host that the master admits, and takes its files as a transfer of its own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use covey_base::frame;
use covey_chunking::FilterRules;
use covey_link::Link;
use covey_pki::Identity;
use covey_report::{Outcome, Status};
use covey_spec::{PathTemplate, PathVariables, WriteOptions};
use covey_types::{HostId, JobId};
use covey_wire::{FromEndpoint, PayloadHello, Peer, ToEndpoint};
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

use crate::send::Offer;
use crate::{
    CommitHistory, RateCap, ReceiveJob, Receiver, ReceiverEvent, ReceiverInput, RunAs, StagingWatch,
};

const MAX_OFFER_BYTES: usize = 16 << 10;
const REDIAL_EVERY: Duration = Duration::from_millis(500);
/// How long a host that has never answered is dialled for.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);
/// How many links may end without a gain before a host is given up.
const MAX_FRUITLESS: u32 = 3;

pub struct CollectJob {
    pub id: JobId,
    /// The job that paths name.
    pub whole: JobId,
    pub run_as: RunAs,
    pub dest: PathTemplate,
    pub utc_offset_seconds: i32,
    pub lost_after: Duration,
    pub cap: RateCap,
    pub history: CommitHistory,
    /// The bytes that may still be stored, where that is limited. Each host's files take from it.
    pub room: Option<Arc<AtomicU64>>,
}

/// Dropping it stops every transfer. It needs a runtime.
pub struct Collector {
    shared: Arc<Shared>,
    hosts: HashMap<HostId, Collecting>,
}

struct Collecting {
    task: AbortHandle,
    /// The way to it changes when it, or a relay, moves.
    peer: watch::Sender<Peer>,
    outcome: Arc<OnceLock<Outcome>>,
}

struct Shared {
    identity: Arc<Identity>,
    job: CollectJob,
    tell: Box<dyn Fn(FromEndpoint) + Send + Sync>,
    staging: Box<dyn Fn(PathBuf, bool) + Send + Sync>,
}

impl Collector {
    /// `staging` hears when a path comes to need cleaning up after a crash, and when it no longer does.
    pub fn new(
        identity: Arc<Identity>,
        job: CollectJob,
        tell: impl Fn(FromEndpoint) + Send + Sync + 'static,
        staging: impl Fn(PathBuf, bool) + Send + Sync + 'static,
    ) -> Self {
        let shared = Shared { identity, job, tell: Box::new(tell), staging: Box::new(staging) };
        Self { shared: shared.into(), hosts: HashMap::new() }
    }

    pub fn handle(&mut self, order: ToEndpoint) {
        match order {
            ToEndpoint::Collect { peer, ip, zone } => match self.hosts.get(&peer.id) {
                // The master has not heard, or has restarted.
                Some(known) => {
                    known.outcome.get().into_iter().for_each(|it| self.shared.report(peer.id, it));
                    known.peer.send_replace(peer);
                }
                None => {
                    let (host, shared, outcome) =
                        (peer.id, self.shared.clone(), Arc::new(OnceLock::new()));
                    let (kept, (peer, latest)) = (outcome.clone(), watch::channel(peer));
                    let task = tokio::spawn(async move {
                        let collected = shared
                            .collect(&latest, &ip, &zone)
                            .await
                            .unwrap_or_else(Outcome::failed);
                        shared.report(host, outcome.get_or_init(|| collected));
                    });
                    self.hosts.insert(
                        host,
                        Collecting { task: task.abort_handle(), peer, outcome: kept },
                    );
                }
            },
            ToEndpoint::Forget { host } => {
                self.hosts.remove(&host).into_iter().for_each(|it| it.task.abort())
            }
            _ => {}
        }
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.hosts.values().for_each(|it| it.task.abort());
    }
}

impl Shared {
    fn report(&self, host: HostId, outcome: &Outcome) {
        (self.tell)(FromEndpoint::Collected { host, outcome: outcome.clone().into() });
    }

    /// A link that breaks is dialled again, and the next transfer resumes from the staging.
    async fn collect(
        self: &Arc<Self>,
        peer: &watch::Receiver<Peer>,
        ip: &str,
        zone: &str,
    ) -> anyhow::Result<Outcome> {
        let dest = self.dest_for(&peer.borrow().name, ip, zone).map_err(|error| anyhow!(error))?;
        let mut give_up_at = Instant::now() + FIRST_PATIENCE;
        let (mut received_bytes, mut taken_bytes, mut most_done, mut fruitless) = (0, 0, 0, 0);
        loop {
            let latest = peer.borrow().clone();
            match self.dial(&latest).await {
                Ok((_, Err(refusal))) => bail!(refusal),
                Ok((link, Ok(descriptor))) => {
                    self.take_room(descriptor.data_bytes.saturating_sub(taken_bytes))?;
                    taken_bytes = taken_bytes.max(descriptor.data_bytes);
                    let (outcome, broke_at) = self.receive(link, descriptor, dest.clone()).await?;
                    received_bytes += outcome.received_bytes.unwrap_or(0);
                    let Some(done) = broke_at else {
                        return Ok(Outcome { received_bytes: Some(received_bytes), ..outcome });
                    };
                    fruitless += u32::from(done <= most_done);
                    most_done = most_done.max(done);
                    anyhow::ensure!(
                        fruitless < MAX_FRUITLESS,
                        "the link to the host keeps breaking, or its files keep changing"
                    );
                    give_up_at = Instant::now() + self.job.lost_after;
                }
                Err(error) if Instant::now() > give_up_at => return Err(error),
                Err(_) => {}
            }
            tokio::time::sleep(REDIAL_EVERY).await;
        }
    }

    fn take_room(&self, bytes: u64) -> anyhow::Result<()> {
        let Some(room) = &self.job.room else { return Ok(()) };
        let taken = room.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes));
        let [bytes, left] =
            [Ok(bytes), taken].map(|it| covey_types::format_size(it.unwrap_or_else(|left| left)));
        taken.map(drop).map_err(|_| {
            anyhow!("its files come to {bytes}, and the destination has room for {left}")
        })
    }

    /// These come from the master, and may only name a folder under the destination.
    fn dest_for(&self, host: &str, ip: &str, zone: &str) -> Result<String, String> {
        covey_hosts::check_name("host name", host)?;
        covey_hosts::check_name("zone name", zone)?;
        ip.parse::<std::net::IpAddr>().map_err(|_| format!("{ip:?} is not an IP"))?;
        let CollectJob { whole: job, utc_offset_seconds, .. } = self.job;
        self.job.dest.expand(PathVariables {
            host,
            ip,
            zone,
            job,
            created_ms: job.created_ms(),
            utc_offset_seconds,
        })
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

    /// If it ended because the link did, also says how many bytes were done.
    async fn receive(
        self: &Arc<Self>,
        link: Link,
        descriptor: covey_chunking::PayloadDescriptor,
        dest: String,
    ) -> anyhow::Result<(Outcome, Option<u64>)> {
        let job = ReceiveJob {
            id: self.job.id,
            descriptor,
            source_key: link.peer().context("the host's certificate names no one")?.key,
            run_as: self.job.run_as.clone(),
            dest,
            write_options: WriteOptions::default(),
            filter: FilterRules::default(),
            limit: None,
            is_pull: true,
            idle_limit: self.job.lost_after,
            bytes_per_second: None,
            cap: self.job.cap.clone(),
            history: self.job.history.clone(),
        };
        let ((sender, mut reports), shared, watch) =
            (mpsc::unbounded_channel(), self.clone(), StagingWatch::default());
        // On the transfer's thread, which outlives this task if that is aborted.
        let report = move |report| {
            if let Some((path, exists)) = watch.handle(&report) {
                (shared.staging)(path, exists);
            }
            _ = sender.send(report);
        };
        let receiver = Receiver::spawn(self.identity.clone(), job, || Ok(()), report)
            .context("cannot start a thread")?;
        receiver.offer(ReceiverInput::Source { link: link.into() });
        let mut broke = false;
        loop {
            match reports.recv().await.context("the transfer has crashed")? {
                ReceiverEvent::Finished(outcome, _) => {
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
