//! Writes an artifact to a destination, as a push would, while the store may still be fetching it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_chunking::{Payload, PieceIndex, VerifiedPiece};
use covey_report::{Outcome, Status};
use covey_spec::ArtifactContent;
use covey_swarm::HashBook;

use super::claims::{Claim, SyncOnHost};
use super::content::Content;
use super::installed::{InstalledPaths, Paths};
use super::lease::{Interrupted, Lease};
use super::put::hash_and_sign;
use super::reader::ArtifactReader;
use super::store::ArtifactStore;
use super::subset::Subset;
use crate::destination::{Destination, DestinationOptions, HistoryEntry, LocalScan};
use crate::error::TransferError;
use crate::rate_limit::JobRate;
use crate::receive::{Committed, FileTarget, Inbox, Target};
use crate::{CommitHistory, ReceiveJob, Receiver, ReceiverEvent};

/// An artifact that a sync has prefetched or checked is needed again, so it is not evicted for this long.
const HOLD_FOR: Duration = Duration::from_secs(3600);

pub struct InstallJob {
    /// Its descriptor and keys are not used.
    pub receive: ReceiveJob,
    pub content: ArtifactContent,
    pub is_prefetch: bool,
    /// The sync whose push this is.
    pub sync: Option<SyncOnHost>,
}

struct Install {
    store: ArtifactStore,
    job: InstallJob,
    inbox: Inbox,
    began: Instant,
}

/// The payload that is written: the artifact's own, or that of the part which a filter takes.
enum Pieces<'a> {
    Whole(&'a Lease, Arc<Content>),
    Part(Box<Subset>, Box<ArtifactReader<'a>>, Arc<HashBook>),
}

/// Starts an install on a thread of its own. It reports as a receiver does, and uploads to no one.
pub fn install(
    store: &ArtifactStore,
    job: InstallJob,
    report: impl Fn(ReceiverEvent) + Send + Sync + 'static,
) -> std::io::Result<Receiver> {
    let store = store.clone();
    Receiver::spawn_with(JobRate::new(job.receive.bytes_per_second), report, move |inbox| {
        let install = Install { store, job, inbox, began: Instant::now() };
        let Committed { outcome, stdout } =
            install.run().unwrap_or_else(|error| install.explain(error).into());
        (install.inbox.report)(ReceiverEvent::Finished {
            outcome: outcome.into(),
            is_staging_kept: false,
            stdout,
        });
        Ok(())
    })
}

impl Install {
    fn run(&self) -> anyhow::Result<Committed> {
        let ReceiveJob { id, dest, history, write_options, .. } = &self.job.receive;
        let changes_nothing = write_options.dry_run || self.job.is_prefetch;
        let history = if changes_nothing { CommitHistory::default() } else { history.clone() };
        let history = Arc::new(history.begin(*id, dest));
        let mut may_fetch_again = true;
        let ended = loop {
            let lease = self
                .store
                .lease_at(&self.job.content, &self.inbox.rate)
                .map_err(TransferError::cannot_start)?;
            let attempt = self.attempt(&lease, &history);
            let is_damaged = lease.arrivals.content().is_some_and(|it| it.is_damaged());
            // Each further attempt follows the commit of an earlier job, or the one mending of a damaged copy.
            if attempt.is_ok()
                || !(history.take_invalidation()
                    || (is_damaged && std::mem::take(&mut may_fetch_again)))
            {
                break attempt;
            }
        };
        history.end();
        ended
    }

    fn attempt(&self, lease: &Lease, history: &Arc<HistoryEntry>) -> anyhow::Result<Committed> {
        let content = lease.arrivals.wait(&|| self.is_stopped(), |it| it.content.clone())?;
        self.inbox.done_bytes.store(0, Relaxed);
        let mut committed = if self.job.is_prefetch {
            self.prefetch(lease, content)?
        } else {
            self.write(lease, content, history)?
        };
        let Outcome { received_bytes, peer_bytes, .. } = lease.wait_for_end(&|| false)?;
        let is_check = self.job.sync.is_some() && self.job.receive.write_options.dry_run;
        let ArtifactContent { id, family, .. } = self.job.content;
        if self.job.is_prefetch || is_check {
            self.store.lock().catalog.hold(id, Instant::now() + HOLD_FOR);
        } else if self.job.sync.is_some() {
            self.store.lock().catalog.end_holds_up_to(id, family);
        }
        committed.outcome = Outcome { received_bytes, peer_bytes, ..committed.outcome };
        Ok(committed)
    }

    fn prefetch(&self, lease: &Lease, content: Arc<Content>) -> anyhow::Result<Committed> {
        let pieces = Pieces::Whole(lease, content.clone());
        let mut count = 0;
        while let Some(piece) = pieces.nth_to_arrive(count, &|| self.is_stopped())? {
            self.inbox.done_bytes.fetch_add(content.payload.length(piece) as u64, Relaxed);
            count += 1;
        }
        Ok(Outcome { size_bytes: Some(self.job.content.shape.data_bytes), ..Outcome::ok() }.into())
    }

    fn write(
        &self,
        lease: &Lease,
        content: Arc<Content>,
        history: &Arc<HistoryEntry>,
    ) -> anyhow::Result<Committed> {
        let ReceiveJob { dest, filter, write_options, .. } = &self.job.receive;
        let mut pieces = match Subset::of(content.payload.manifest(), filter)
            .map_err(TransferError::source_failed)?
        {
            Some(subset) => {
                lease.wait_for_end(&|| self.is_stopped())?;
                let mut reader = lease.reader()?;
                let book = hash_and_sign(&subset.payload, |piece, bytes| {
                    subset.read(&mut reader, piece, bytes)
                })?;
                Pieces::Part(subset.into(), reader.into(), book)
            }
            None => Pieces::Whole(lease, content),
        };
        let payload = pieces.payload()?;
        let remembers = !write_options.removes() || payload.manifest().is_one_file();
        let sync = self.job.sync.as_ref().filter(|_| remembers);
        let installed = sync
            .map(|sync| InstalledPaths::read(&sync.folder, sync.key, dest, payload.manifest()))
            .transpose()?;
        let stale = installed.as_ref().map(|it| it.stale.clone());
        let installed = installed.filter(|_| !write_options.dry_run);
        installed.as_ref().map(InstalledPaths::begin).transpose()?;
        // The store's files are open by now, and the job's user could not have opened them.
        let claims = self.job.sync.iter().flat_map(SyncOnHost::claims_of_others).collect();
        let as_user = || self.write_as_user(&mut pieces, payload, stale, claims, history);
        let (committed, claim) = std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().name("install".into()).spawn_scoped(scope, as_user);
            thread
                .map_err(TransferError::cannot_start)?
                .join()
                .ok()
                .context("the install has crashed")?
        })?;
        if let Some(sync) = self.job.sync.as_ref().filter(|_| !write_options.dry_run) {
            sync.record(&claim)?;
        }
        if let Some(Err(error)) =
            installed.filter(|_| committed.outcome.status == Status::Ok).map(InstalledPaths::finish)
        {
            tracing::warn!("{error:#}");
        }
        Ok(committed)
    }

    fn write_as_user(
        &self,
        pieces: &mut Pieces,
        payload: Payload,
        stale: Option<Paths>,
        claims: Vec<(&str, Claim)>,
        history: &Arc<HistoryEntry>,
    ) -> anyhow::Result<(Committed, Claim)> {
        let job = &self.job.receive;
        let report = self.inbox.report.clone();
        let size_bytes = payload.descriptor().data_bytes;
        let options = DestinationOptions {
            job: job.id,
            key: self.store.0.identity.key().public(),
            history: history.clone(),
            hash_index: job.hash_index.clone(),
            user_paths: job.run_as.assume().map_err(TransferError::cannot_start)?,
            dest: job.dest.clone(),
            write_options: job.write_options.clone(),
            rules: job.filter.clone(),
            archive: false,
            is_pull: false,
            stale,
            staged_at: Box::new(move |path| report(ReceiverEvent::Staging(path))),
        };
        let destination = Destination::open(payload, options)?;
        let claim = Claim::new(destination.real_path(), destination.removes_all_else());
        let target = FileTarget { destination, book: pieces.book() };
        let committed = claim
            .check_against(&claims)
            .and_then(|()| self.fill(&target, pieces))
            .and_then(|()| target.commit());
        let committed = committed
            .map_err(|error| target.check_not_superseded().err().map_or(error, Into::into));
        target.close(false);
        let mut committed = committed?;
        committed.outcome.size_bytes = (committed.outcome.status == Status::Ok
            && !job.write_options.dry_run)
            .then_some(size_bytes);
        Ok((committed, claim))
    }

    /// Compares the destination, and then stages what it lacks.
    fn fill(
        &self,
        FileTarget { destination, book }: &FileTarget,
        pieces: &mut Pieces,
    ) -> anyhow::Result<()> {
        let is_stopped = || self.is_stopped();
        let payload = destination.payload();
        let mut is_there = vec![false; payload.descriptor().piece_count as usize];
        let mut scan = LocalScan::new(destination, book);
        for piece in payload.data_pieces().filter(|&piece| destination.may_have(piece)) {
            pieces.wait_for_hash(piece, &is_stopped)?;
            is_there[piece as usize] = scan.scan(piece, &is_stopped)?;
        }
        let (mut bytes, mut count) = (Vec::new(), 0);
        while let Some(piece) = pieces.nth_to_arrive(count, &is_stopped)? {
            bytes.resize(payload.length(piece), 0);
            if !is_there[piece as usize] {
                destination.write(&pieces.read(piece, &mut bytes)?)?;
            }
            self.inbox.done_bytes.fetch_add(bytes.len() as u64, Relaxed);
            count += 1;
        }
        Ok(())
    }

    fn is_stopped(&self) -> bool {
        let Inbox { cancel, .. } = &self.inbox;
        cancel.borrow().is_some() || cancel.has_changed().is_err() || self.overrun_limit().is_some()
    }

    fn overrun_limit(&self) -> Option<Duration> {
        self.job.receive.limit.filter(|&limit| self.began.elapsed() >= limit)
    }

    fn explain(&self, error: anyhow::Error) -> Outcome {
        match (error.downcast(), self.overrun_limit()) {
            (Ok(Interrupted::Failed(outcome)), _) => *outcome,
            (Ok(Interrupted::Stopped), Some(limit)) => Outcome::timed_out(limit.as_millis() as u64),
            (Ok(Interrupted::Stopped), None) => Outcome::cancelled(),
            (Err(error), _) => TransferError::at_destination(error).into(),
        }
    }
}

impl Pieces<'_> {
    fn payload(&self) -> anyhow::Result<Payload> {
        let (payload, listing) = match self {
            Self::Whole(_, content) => (&content.payload, &content.listing),
            Self::Part(subset, ..) => (&subset.payload, &subset.listing),
        };
        Ok(Payload::from_listing(payload.descriptor(), listing)?)
    }

    fn book(&self) -> Arc<HashBook> {
        match self {
            Self::Whole(_, content) => content.book.clone(),
            Self::Part(.., book) => book.clone(),
        }
    }

    fn wait_for_hash(
        &self,
        piece: PieceIndex,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<(), Interrupted> {
        let Self::Whole(lease, content) = self else { return Ok(()) };
        lease.arrivals.wait(is_stopped, |_| content.book.hash(piece).map(drop))
    }

    /// `None` once the whole artifact is in the store, and has no more pieces.
    fn nth_to_arrive(
        &self,
        count: usize,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<Option<PieceIndex>, Interrupted> {
        match self {
            Self::Whole(lease, _) => lease.arrivals.wait(is_stopped, |it| {
                it.pieces.get(count).copied().map(Some).or(it.end.as_ref().map(|_| None))
            }),
            Self::Part(..) if is_stopped() => Err(Interrupted::Stopped),
            Self::Part(subset, ..) => Ok(subset.payload.data_pieces().nth(count)),
        }
    }

    fn read<'b>(
        &mut self,
        piece: PieceIndex,
        bytes: &'b mut [u8],
    ) -> anyhow::Result<VerifiedPiece<'b>> {
        match self {
            Self::Whole(_, content) => content.read_verified(piece, bytes),
            Self::Part(subset, reader, book) => {
                subset.read(reader, piece, bytes)?;
                Ok(subset.payload.verify(
                    piece,
                    bytes,
                    &book.hash(piece).context("a piece has no hash")?,
                )?)
            }
        }
    }
}
