//! The receiving end of a transfer, and its handle.

mod core_watch;
mod file_target;
mod piece_store;
mod scan_thread;
mod stdout_target;
mod stream_target;
mod target;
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
use covey_spec::{ArtifactContent, WriteOptions};
use covey_types::{CipherKey, HostId, JobId};
use covey_wire::Peer;
use tokio::sync::{mpsc, watch};

pub(crate) use self::file_target::FileTarget;
pub(crate) use self::piece_store::PieceStore;
pub(crate) use self::scan_thread::{Scan, ScanEvent};
pub(crate) use self::target::{Committed, Opener, Target};
pub(crate) use self::transfer::upload_to_peers;
use crate::error::TransferError;
use crate::rate_limit::JobRate;
use crate::{CommitHistory, HashIndex, RateCap, RunAs};

#[derive(Clone)]
pub struct ReceiveJob {
    pub id: JobId,
    pub descriptor: PayloadDescriptor,
    pub source_key: PublicKey,
    pub payload_key: Option<CipherKey>,
    /// In a pull, the source lists its files again for each link, so a piece that has changed ends
    /// only the link.
    pub is_pull: bool,
    /// Whether the job has `--archive`. A manifest that says otherwise is refused.
    pub archive: bool,
    /// The source holds each piece until every host has reported it as [`ReceiverEvent::Stored`].
    pub has_window: bool,
    /// The one file goes to this process's stdout, whatever `dest` says.
    pub to_stdout: bool,
    pub run_as: RunAs,
    /// The destination, with its macros expanded. So is the basis in `write_options`.
    pub dest: String,
    pub write_options: WriteOptions,
    pub filter: FilterRules,
    /// The time limit of the whole transfer.
    pub limit: Option<Duration>,
    /// How long nothing may arrive before the host gives up by itself.
    pub idle_limit: Duration,
    pub bytes_per_second: Option<u64>,
    pub cap: RateCap,
    pub history: CommitHistory,
    pub hash_index: HashIndex,
}

impl ReceiveJob {
    /// A plain push of this payload, as this process's own user, and so far to nowhere.
    pub fn new(
        id: JobId,
        descriptor: PayloadDescriptor,
        source_key: PublicKey,
        payload_key: Option<CipherKey>,
    ) -> Self {
        Self {
            id,
            descriptor,
            source_key,
            payload_key,
            is_pull: false,
            archive: false,
            has_window: false,
            to_stdout: false,
            run_as: RunAs::default(),
            dest: String::new(),
            write_options: WriteOptions::default(),
            filter: FilterRules::default(),
            limit: None,
            idle_limit: Duration::ZERO,
            bytes_per_second: None,
            cap: RateCap::default(),
            history: CommitHistory::default(),
            hash_index: HashIndex::default(),
        }
    }

    /// Like [`Self::new`], for a download from those who hold an artifact.
    pub fn of_artifact(content: &ArtifactContent) -> Self {
        Self::new(
            content.id,
            content.shape.clone(),
            PublicKey(*content.signer),
            Some(content.payload_key),
        )
    }
}

/// What a running transfer is told of: new peers and links, and peers to drop.
pub enum ReceiverInput {
    /// Hosts to dial and download from, and the ticket to show them.
    Uploaders { ticket: Vec<u8>, uploaders: Vec<Peer> },
    /// A link from a host whose ticket has been checked.
    Downloader { host: HostId, link: Box<Link> },
    /// A link from a peer that claims to be the source.
    Source { link: Box<Link> },
    /// A host that has been revoked.
    BanPeer { host: HostId },
    /// A link from a bridge whose ticket has been checked.
    Bridge { link: Box<Link> },
    /// A link from a peer that claims to be a pull's sink. Only a [`crate::Provider`] uses it.
    Sink { link: Box<Link> },
    /// A further link from a peer that claims to have one already, as the source, a bridge or a sink.
    Parallel { link: Box<Link> },
    /// A link from a shell's client, whose ticket has been checked. No transfer uses it.
    Terminal { link: Box<Link> },
}

#[derive(Debug, PartialEq, Eq)]
pub enum ReceiverEvent {
    /// This uploader is dead, slow or lying, and the tracker should name another.
    Replace(HostId),
    /// No pieces are arriving.
    Starved,
    /// In a push with a window: the host has this many of the first pieces.
    Stored(u32),
    /// The link to the source has ended.
    SourceLost,
    /// A pull is fast enough to use one more link.
    WantsParallelLink,
    /// There is now something at this path to remove, should the transfer never end.
    Staging(PathBuf),
    /// The result, which comes exactly once.
    /// After an `ok`, the host goes on uploading to others.
    Finished {
        outcome: Box<Outcome>,
        /// The staging has been left for a later transfer.
        is_staging_kept: bool,
        /// A dry run's whole list of changes, if the outcome has no room for it.
        stdout: Vec<u8>,
    },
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
            ReceiverEvent::Finished { is_staging_kept, .. } => {
                Some((latest.take()?, *is_staging_kept))
            }
            _ => None,
        }
    }
}

/// The handle of a transfer on this host. Dropping it cancels the transfer and ends its uploads.
pub struct Receiver {
    inputs: mpsc::Sender<ReceiverInput>,
    /// Set on a cancel, to whether the staging should be removed too.
    cancel: watch::Sender<Option<bool>>,
    done_bytes: Arc<AtomicU64>,
    rate: JobRate,
}

/// Gives a receiver its inputs, and does not keep it running.
pub(crate) struct Offerer(mpsc::WeakSender<ReceiverInput>);

/// A transfer's own end of its [`Receiver`].
pub(crate) struct Inbox {
    pub(crate) inputs: mpsc::Receiver<ReceiverInput>,
    pub(crate) cancel: watch::Receiver<Option<bool>>,
    pub(crate) done_bytes: Arc<AtomicU64>,
    pub(crate) rate: JobRate,
    pub(crate) report: Arc<dyn Fn(ReceiverEvent) + Send + Sync>,
}

impl Offerer {
    pub(crate) fn offer(&self, input: ReceiverInput) {
        _ = self.0.upgrade().map(|inputs| inputs.try_send(input).is_ok());
    }
}

impl Receiver {
    /// Starts a transfer on a thread of its own.
    pub fn spawn(
        identity: Arc<Identity>,
        job: ReceiveJob,
        report: impl Fn(ReceiverEvent) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        Self::spawn_with(JobRate::new(job.bytes_per_second), report, |inbox| {
            transfer::receive(identity, job, None, inbox)
        })
    }

    /// Like [`Self::spawn`], into a target of the caller's own. Once that is complete, the thread ends when it has no downloaders.
    pub(crate) fn spawn_into(
        identity: Arc<Identity>,
        job: ReceiveJob,
        opener: Opener,
        rate: JobRate,
        report: impl Fn(ReceiverEvent) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        Self::spawn_with(rate, report, |inbox| {
            transfer::receive(identity, job, Some(opener), inbox)
        })
    }

    /// An error from `run` is reported as the result.
    pub(crate) fn spawn_with(
        rate: JobRate,
        report: impl Fn(ReceiverEvent) + Send + Sync + 'static,
        run: impl FnOnce(Inbox) -> Result<(), TransferError> + Send + 'static,
    ) -> std::io::Result<Self> {
        let inputs = mpsc::channel(64);
        let cancel = watch::channel(None);
        let done_bytes = Arc::<AtomicU64>::default();
        let report = Arc::new(report);
        let inbox = Inbox {
            inputs: inputs.1,
            cancel: cancel.1,
            done_bytes: done_bytes.clone(),
            rate: rate.clone(),
            report: report.clone(),
        };
        std::thread::Builder::new().name("transfer".into()).spawn(move || {
            if let Err(error) = run(inbox) {
                let outcome = Outcome::from(error).into();
                report(ReceiverEvent::Finished {
                    outcome,
                    is_staging_kept: false,
                    stdout: Vec::new(),
                });
            }
        })?;
        Ok(Self { inputs: inputs.0, cancel: cancel.0, done_bytes, rate })
    }

    pub(crate) fn offerer(&self) -> Offerer {
        Offerer(self.inputs.downgrade())
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.inputs.is_closed()
    }

    /// An input that finds the queue full is dropped. The peer that needed it then asks the tracker
    /// again.
    pub fn offer(&self, input: ReceiverInput) {
        _ = self.inputs.try_send(input);
    }

    /// Cancels the transfer, unless its commit has begun. Without `discard`, a large staging is
    /// left so that a later transfer can resume.
    pub fn cancel(&self, discard: bool) {
        self.cancel.send_replace(Some(discard));
    }

    pub fn set_rate(&self, bytes_per_second: Option<u64>) {
        self.rate.set(bytes_per_second);
    }

    pub fn done_bytes(&self) -> u64 {
        self.done_bytes.load(Ordering::Relaxed)
    }
}
