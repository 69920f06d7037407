//! The receiving end of a transfer, and its handle.

mod stock;
mod survey;
mod transfer;
mod uploaders;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use covey_chunking::{FilterRules, PayloadDescriptor};
use covey_link::Link;
use covey_pki::{Identity, PublicKey};
use covey_report::Outcome;
use covey_spec::WriteOptions;
use covey_types::{HostId, JobId};
use covey_wire::Peer;
use tokio::sync::{mpsc, watch};

pub(crate) use self::stock::PieceStore;
use crate::{CommitHistory, RateCap, RunAs};

#[derive(Clone)]
pub struct ReceiveJob {
    pub id: JobId,
    pub descriptor: PayloadDescriptor,
    pub source_key: PublicKey,
    /// The source lists its files anew for each link, so a piece that has changed ends only the link.
    pub is_pull: bool,
    pub run_as: RunAs,
    /// With its macros expanded, as is the basis in `write_options`.
    pub dest: String,
    pub write_options: WriteOptions,
    pub filter: FilterRules,
    /// The limit on the whole task.
    pub limit: Option<Duration>,
    /// How long nothing may arrive before the host gives up by itself.
    pub idle_limit: Duration,
    pub bytes_per_second: Option<u64>,
    pub cap: RateCap,
    pub history: CommitHistory,
}

/// A way to get or give pieces.
pub enum ReceiverInput {
    /// Hosts to dial and take from, and the ticket to show them.
    Uploaders { ticket: Vec<u8>, uploaders: Vec<Peer> },
    /// A link from a host whose ticket has been checked.
    Downloader { host: HostId, link: Box<Link> },
    /// A link from one who claims to be the source.
    Source { link: Box<Link> },
    /// A host that has been revoked.
    BanPeer { host: HostId },
    /// A link from a bridge whose pass has been checked.
    Bridge { link: Box<Link> },
    /// A link from one who claims to be a pull's sink. It is for a [`crate::Provider`].
    Sink { link: Box<Link> },
}

#[derive(Debug, PartialEq, Eq)]
pub enum ReceiverEvent {
    Replace(HostId),
    Starved,
    /// The link to the source has ended.
    SourceLost,
    /// There is now something at this path to remove, should the transfer never end.
    Staging(PathBuf),
    /// Comes exactly once, with whether staging has been left for a later transfer. After an `ok`
    /// the host goes on feeding others.
    Finished(Box<Outcome>, bool),
}

/// Follows one transfer's reports, to tell where it has staging.
#[derive(Default)]
pub struct StagingWatch(Mutex<Option<PathBuf>>);

impl StagingWatch {
    /// The path of the staging and whether it is there, if the report changes that.
    pub fn handle(&self, report: &ReceiverEvent) -> Option<(PathBuf, bool)> {
        let mut latest = self.0.lock().expect("no holder panics");
        match report {
            ReceiverEvent::Staging(path) => Some((latest.insert(path.clone()).clone(), true)),
            ReceiverEvent::Finished(_, kept) => Some((latest.take()?, *kept)),
            _ => None,
        }
    }
}

/// The handle of a transfer on this host. Dropping it cancels the transfer and ends its feeding.
pub struct Receiver {
    arrivals: mpsc::Sender<ReceiverInput>,
    /// Set to whether the staging is to go too.
    cancel: watch::Sender<Option<bool>>,
    done_bytes: Arc<AtomicU64>,
}

struct Inbox {
    arrivals: mpsc::Receiver<ReceiverInput>,
    cancel: watch::Receiver<Option<bool>>,
    done_bytes: Arc<AtomicU64>,
    report: Arc<dyn Fn(ReceiverEvent) + Send + Sync>,
}

impl Receiver {
    /// Starts a transfer on a thread of its own, which does nothing until `ready` has returned.
    pub fn spawn(
        identity: Arc<Identity>,
        job: ReceiveJob,
        ready: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
        report: impl Fn(ReceiverEvent) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let (arrivals, cancel) = (mpsc::channel(64), watch::channel(None));
        let (done_bytes, report) = (Arc::<AtomicU64>::default(), Arc::new(report));
        let inbox = Inbox {
            arrivals: arrivals.1,
            cancel: cancel.1,
            done_bytes: done_bytes.clone(),
            report: report.clone(),
        };
        std::thread::Builder::new().name("transfer".into()).spawn(move || {
            if let Err(error) = ready().and_then(|()| transfer::receive(identity, job, inbox)) {
                report(ReceiverEvent::Finished(Outcome::failed(error).into(), false));
            }
        })?;
        Ok(Self { arrivals: arrivals.0, cancel: cancel.0, done_bytes })
    }

    /// An arrival that finds the queue full is dropped, and whoever waits on it asks the tracker.
    pub fn offer(&self, arrival: ReceiverInput) {
        _ = self.arrivals.try_send(arrival);
    }

    /// Has no effect once the commit has begun. Without `discard`, much staging is left to resume.
    pub fn cancel(&self, discard: bool) {
        self.cancel.send_replace(Some(discard));
    }

    pub fn done_bytes(&self) -> u64 {
        self.done_bytes.load(Ordering::Relaxed)
    }
}
