//! One transfer's loop: download, upload to others, commit, and go on uploading until released.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use covey_chunking::PieceIndex;
use covey_pki::Identity;
use covey_report::{Outcome, Status};
use covey_swarm::{HashBook, Serve, Upload, Window};
use covey_types::format_duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::scan_thread::{ScanEvent, ScanThread};
use super::target::{Committed, Opener};
use super::uploaders::{Gain, Uploaders};
use super::{Inbox, PieceStore, ReceiveJob, ReceiverEvent, ReceiverInput};
use crate::destination::{CommitHistory, DestinationOptions, HistoryEntry};
use crate::error::TransferError;
use crate::link_end::LinkEnd;
use crate::piece_cache::{PieceCache, PieceSource};
use crate::rate_limit::RateLimit;
use crate::run_as::UserPaths;
use crate::runtime;
use crate::upload::{DownloaderId, Downloaders};

/// However short `--lost-after` is, finding new uploaders may take this long.
const MIN_IDLE_LIMIT: Duration = Duration::from_secs(60);
const IDLE_UPLOAD_LIMIT: Duration = Duration::from_secs(3);
/// The size of the piece cache. Peers lag by some tens of pieces.
const CACHE_BYTES: isize = 24 << 20;
/// An interrupted transfer that has less than this leaves nothing behind.
const WORTH_RESUMING_BYTES: u64 = 4 << 20;

pub(super) fn receive(
    identity: Arc<Identity>,
    job: ReceiveJob,
    opener: Option<Opener>,
    inbox: Inbox,
) -> Result<(), TransferError> {
    job.descriptor
        .check()
        .context("the source is at fault")
        .map_err(TransferError::source_failed)?;
    let history = if job.write_options.dry_run { &CommitHistory::default() } else { &job.history };
    let mut run = Run {
        history: Arc::new(history.begin(job.id, &job.dest)),
        user_paths: job.run_as.assume().map_err(TransferError::cannot_start)?,
        opener,
        inbox,
        began: Instant::now(),
        received_bytes: 0,
        peer_bytes: 0,
    };
    // Each further attempt follows the commit of an earlier job, of which there are only so many.
    loop {
        let transfer = Transfer::new(identity.clone(), job.clone(), run);
        let attempt = transfer.map_err(TransferError::source_failed)?.run();
        let ran = runtime::run(runtime::expected_bytes(&job.descriptor), attempt);
        match ran.context("cannot run the transfer").map_err(TransferError::cannot_start)? {
            Some(again) => run = again,
            None => return Ok(()),
        }
    }
}

/// What lasts from one attempt at a transfer to the next.
struct Run {
    history: Arc<HistoryEntry>,
    user_paths: UserPaths,
    /// Present for an artifact, whose receiver no master releases.
    opener: Option<Opener>,
    inbox: Inbox,
    began: Instant,
    /// Received by the attempts that have ended.
    received_bytes: u64,
    peer_bytes: u64,
}

struct Transfer {
    job: ReceiveJob,
    run: Run,
    store: Arc<PieceStore>,
    uploaders: Uploaders,
    downloaders: Downloaders<Upload>,
    scan: ScanThread,
    staged_at: Arc<OnceLock<PathBuf>>,
    listing_missing: u32,
    is_scanned: bool,
    /// How many pieces the master has been told of, in a push with a window.
    reported_prefix: u32,
    gained_at: Duration,
}

/// Why a transfer ended before its commit.
enum Stop {
    /// What is staged is still good.
    Interrupted(Box<Outcome>),
    Discarded,
    Failed(TransferError),
}

impl Transfer {
    fn new(identity: Arc<Identity>, job: ReceiveJob, run: Run) -> anyhow::Result<Self> {
        let descriptor = job.descriptor.clone();
        let report = run.inbox.report.clone();
        let verifier = job.source_key.verifier().context("the source's key is not valid")?;
        let book = Arc::new(
            HashBook::new(
                descriptor.known_piece_count(),
                descriptor.listing.piece_bytes(),
                &job.id.0.to_be_bytes(),
                verifier,
            )
            .with_payload_key(job.payload_key),
        );
        let staged_at = Arc::<OnceLock<PathBuf>>::default();
        let noted = staged_at.clone();
        let options = DestinationOptions {
            job: job.id,
            key: identity.key().public(),
            history: run.history.clone(),
            hash_index: job.hash_index.clone(),
            user_paths: run.user_paths.clone(),
            dest: job.dest.clone(),
            write_options: job.write_options.clone(),
            rules: job.filter.clone(),
            archive: job.archive,
            is_pull: job.is_pull,
            stale: None,
            staged_at: Box::new(move |path| {
                report(ReceiverEvent::Staging(noted.get_or_init(|| path).clone()))
            }),
        };
        let store = Arc::new(PieceStore::new(
            book.clone(),
            descriptor.clone(),
            job.to_stdout,
            run.opener.clone(),
        ));
        let cache = Arc::new(PieceCache::new(store.clone(), &descriptor, CACHE_BYTES));
        let rate_limit = |own: &Arc<covey_base::TokenBucket>, cap: &Option<_>| {
            RateLimit::new(Some(own.clone()), cap.clone())
        };
        Ok(Self {
            downloaders: Downloaders::new(
                Upload::new(descriptor.known_piece_count()),
                book,
                Some(cache.clone()),
                rate_limit(&run.inbox.rate.up, &job.cap.up),
            ),
            uploaders: Uploaders::new(
                identity,
                &job,
                store.clone(),
                cache,
                rate_limit(&run.inbox.rate.down, &job.cap.down),
            ),
            scan: ScanThread::new(options),
            listing_missing: descriptor.listing_pieces(),
            is_scanned: false,
            reported_prefix: 0,
            gained_at: run.began.elapsed(),
            job,
            run,
            store,
            staged_at,
        })
    }

    /// Returns the run if it needs another attempt. That happens when an earlier job has committed
    /// meanwhile, and so may have replaced the files or the staging that this attempt relied on.
    async fn run(mut self) -> Option<Run> {
        let fetched = self.fetch().await;
        self.uploaders.close_all();
        self.scan.stop().await;
        self.store.close();
        self.run.received_bytes += self.uploaders.received_bytes();
        self.run.peer_bytes += self.uploaders.peer_bytes();
        let worth_it = self.run.inbox.done_bytes.load(Ordering::Relaxed) >= WORTH_RESUMING_BYTES
            || self.store.target().is_some_and(|it| it.is_resumed());
        let keep = worth_it && matches!(fetched, Err(Stop::Interrupted(..)));
        let ended = match fetched {
            Ok(()) => self.commit().await,
            Err(Stop::Interrupted(outcome)) => Ok((*outcome).into()),
            Err(Stop::Discarded) => Ok(Outcome::cancelled().into()),
            Err(Stop::Failed(error)) => Err(error),
        };
        let Committed { mut outcome, stdout } = match ended {
            Ok(committed) => committed,
            Err(error) => {
                let error = match self.take_invalidation().await {
                    true if !self.job.has_window => return Some(self.start_over()),
                    true => TransferError::Stalled(
                        "an earlier job has written to the same place meanwhile, and this source is read only once; push again".into(),
                    ),
                    false => error,
                };
                // If a later job has removed the staging, report that job, and not the missing
                // staging.
                let superseded = self.store.target().and_then(|it| it.check_not_superseded().err());
                Outcome::from(superseded.unwrap_or(error)).into()
            }
        };
        self.run.history.end();
        let left_at_opening = || self.staged_at.get().is_some_and(|path| path.exists());
        let kept = self.store.target().map_or_else(left_at_opening, |it| it.close(keep));
        outcome.received_bytes = Some(self.run.received_bytes);
        let committed = outcome.status == Status::Ok;
        outcome.peer_bytes = Some(self.run.peer_bytes).filter(|&it| it > 0);
        let stream_bytes = self.store.book.stream_layout().size_bytes;
        outcome.size_bytes = (committed && !self.job.write_options.dry_run)
            .then_some(stream_bytes.unwrap_or(self.job.descriptor.data_bytes));
        (self.run.inbox.report)(ReceiverEvent::Finished {
            outcome: outcome.into(),
            is_staging_kept: kept,
            stdout,
        });
        if committed {
            self.upload(self.run.opener.is_some()).await;
        }
        None
    }

    async fn take_invalidation(&mut self) -> bool {
        let history = self.run.history.clone();
        tokio::task::spawn_blocking(move || history.take_invalidation()).await.unwrap_or(false)
    }

    /// The next attempt starts with no links. A push gets new ones by reporting that it is starved,
    /// and a pull's sink dials again when it hears that the source is lost.
    fn start_over(self) -> Run {
        tracing::info!(job = %self.job.id, "starting over: an earlier job has changed the place");
        if let Some(target) = self.store.target() {
            target.close(true);
        }
        self.run.inbox.done_bytes.store(0, Ordering::Relaxed);
        (self.run.inbox.report)(ReceiverEvent::SourceLost);
        self.run
    }

    async fn fetch(&mut self) -> Result<(), Stop> {
        let mut timer = std::pin::pin!(sleep_until(self.run.began));
        let mut cancel = self.run.inbox.cancel.clone();
        let mut cancelled = std::pin::pin!(async {
            cancel.wait_for(Option::is_some).await.is_ok_and(|it| *it == Some(true))
        });
        if self.listing_missing == 0 {
            self.scan.start(self.store.clone());
        }
        while self.uploaders.download.poll_timeout().is_some() || !self.is_scanned {
            // Resetting a timer is costly, so a timer that is too early is left to fire, and is
            // then set again.
            let due = [
                self.job.limit,
                self.downloaders.serve.poll_timeout(),
                self.uploaders.download.poll_timeout(),
            ];
            let due = self.run.began
                + due
                    .into_iter()
                    .flatten()
                    .min()
                    .unwrap_or(self.run.began.elapsed() + MIN_IDLE_LIMIT);
            if due < timer.deadline() || timer.is_elapsed() {
                timer.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                discard = &mut cancelled => {
                    return Err(if discard { Stop::Discarded } else { Stop::Interrupted(Outcome::cancelled().into()) });
                }
                Some(input) = self.run.inbox.inputs.recv() => self.handle_input(input),
                Some(first) = self.uploaders.events.recv() => {
                    let mut next = Some(first);
                    // Handle every waiting event first, so that the next pick is well informed.
                    while let Some((id, event)) = next {
                        let now = self.run.began.elapsed();
                        if let Some(gain) = self.uploaders.handle(now, id, event).map_err(Stop::Failed)? {
                            self.handle_gain(now, gain);
                        }
                        next = self.uploaders.events.try_recv().ok();
                    }
                }
                () = &mut timer => self.handle_timeout()?,
                Some((id, event)) = self.downloaders.events.recv() => {
                    log_downloader_end(self.downloaders.handle(self.run.began.elapsed(), id, event));
                }
                Some(event) = self.scan.events.recv() => self.handle_scan_event(event).map_err(Stop::Failed)?,
            }
            let report = |report| match report {
                ReceiverEvent::Starved if self.scan.is_busy() => {}
                report => (self.run.inbox.report)(report),
            };
            self.uploaders.flush(self.run.began.elapsed(), &report);
            self.downloaders.flush();
            self.report_stored();
        }
        self.downloaders.serve.announce_all();
        Ok(())
    }

    fn report_stored(&mut self) {
        let window = Window::for_pieces_of(self.job.descriptor.listing.piece_bytes());
        let stored = self.uploaders.download.stored_prefix();
        if self.job.has_window && window.is_report_due(self.reported_prefix, stored) {
            self.reported_prefix = stored;
            (self.run.inbox.report)(ReceiverEvent::Stored(stored));
        }
    }

    fn handle_timeout(&mut self) -> Result<(), Stop> {
        let now = self.run.began.elapsed();
        if let Some(limit) = self.job.limit.filter(|&limit| now >= limit) {
            return Err(Stop::Interrupted(Outcome::timed_out(limit.as_millis() as u64).into()));
        }
        // A page may have come on a link that ended before it could say so.
        self.handle_hashes();
        // A source with a window may wait for any time, for its producer or for a slower host.
        if self.job.has_window || self.scan.is_busy() || self.uploaders.has_received_more() {
            self.gained_at = now;
        }
        let awaiting_trailer =
            self.store.target().filter(|_| self.uploaders.download.has_every_piece());
        let idle_limit = self.job.idle_limit.max(MIN_IDLE_LIMIT)
            + awaiting_trailer.map_or(Duration::ZERO, |it| it.time_for_trailer());
        if now >= self.gained_at + idle_limit {
            let idle = format_duration(idle_limit.as_millis() as u64);
            let outcome =
                Outcome::from(TransferError::Stalled(format!("no piece has arrived for {idle}")));
            return Err(Stop::Interrupted(outcome.into()));
        }
        self.uploaders.download.handle_timeout(now);
        self.downloaders.serve.handle_timeout(now);
        Ok(())
    }

    fn handle_hashes(&self) {
        self.downloaders.handle_hashes();
        self.scan.wake();
    }

    fn handle_input(&mut self, input: ReceiverInput) {
        let now = self.run.began.elapsed();
        match input {
            ReceiverInput::Uploaders { ticket, uploaders } => {
                self.uploaders.dial(&ticket, uploaders)
            }
            ReceiverInput::Sink { .. } | ReceiverInput::Terminal { .. } => {}
            ReceiverInput::BanPeer { host } => {
                self.downloaders.ban_peer(host);
                self.uploaders.ban_peer(host);
            }
            ReceiverInput::Source { link } => self.uploaders.accept_source(now, *link),
            ReceiverInput::Bridge { link } => self.uploaders.accept_bridge(now, *link),
            ReceiverInput::Parallel { link } => self.uploaders.accept_parallel(*link),
            ReceiverInput::Downloader { host, link } => self.downloaders.accept(host, *link),
        }
    }

    fn handle_gain(&mut self, now: Duration, gain: Gain) {
        self.gained_at = now;
        match gain {
            Gain::Trailer => self.downloaders.serve.handle_trailer(),
            Gain::Piece(piece) => self.handle_stored(now, piece),
            Gain::Page => self.handle_hashes(),
        }
    }

    fn handle_scan_event(&mut self, event: ScanEvent) -> Result<(), TransferError> {
        let now = self.run.began.elapsed();
        match event {
            ScanEvent::NeedsHashes => self.uploaders.subscribe(),
            ScanEvent::NeedsPages(pages) => self.uploaders.expand(pages),
            ScanEvent::FilledSummary => self.downloaders.handle_hashes(),
            ScanEvent::Passed { gate, reused } => {
                for piece in gate - reused..gate {
                    self.uploaders.download.handle_reused(piece);
                    self.handle_gain(now, Gain::Piece(piece));
                }
                self.uploaders.download.handle_scanned(now, gate);
            }
            ScanEvent::Ended(ended) => {
                ended.map_err(TransferError::at_destination)?;
                self.is_scanned = true;
            }
        }
        Ok(())
    }

    fn handle_stored(&mut self, now: Duration, piece: PieceIndex) {
        if self.store.target_of(piece).is_none_or(|target| target.can_serve(piece)) {
            self.downloaders.serve.handle_stored(now, piece);
        }
        if self.store.is_data(piece) {
            self.run.inbox.done_bytes.fetch_add(self.store.length(piece) as u64, Ordering::Relaxed);
        } else {
            self.listing_missing -= 1;
            if self.listing_missing == 0 {
                self.scan.start(self.store.clone());
            }
        }
    }

    async fn commit(&mut self) -> Result<Committed, TransferError> {
        let store = self.store.clone();
        let committing = tokio::task::spawn_blocking(move || {
            store.target().context("the destination was never opened")?.commit()
        });
        let uploading = async {
            self.upload(false).await;
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            committed = committing => {
                let committed = committed.unwrap_or_else(|crash| Err(crash.into()));
                committed.map_err(TransferError::at_destination)
            }
            never = uploading => match never {},
        }
    }

    async fn upload(&mut self, ends_when_idle: bool) {
        upload_to_peers(
            &mut self.downloaders,
            &mut self.run.inbox.inputs,
            self.run.began,
            ends_when_idle,
        )
        .await;
    }
}

/// Uploads to others until the handle is dropped or, with `ends_when_idle`, until none has downloaded for a while.
pub(crate) async fn upload_to_peers(
    downloaders: &mut Downloaders<Upload>,
    inputs: &mut mpsc::Receiver<ReceiverInput>,
    began: Instant,
    ends_when_idle: bool,
) {
    // A page may have come with no event left to say so.
    downloaders.handle_hashes();
    loop {
        downloaders.flush();
        let is_idle = ends_when_idle && downloaders.is_empty();
        // A host may wait for late peers of many artifacts at once.
        if is_idle {
            downloaders.clear_cache();
        }
        tokio::select! {
            input = inputs.recv() => match input {
                Some(ReceiverInput::Downloader { host, link }) => downloaders.accept(host, *link),
                Some(ReceiverInput::BanPeer { host }) => downloaders.ban_peer(host),
                Some(_) => {}
                None => return,
            },
            Some((id, event)) = downloaders.events.recv() => log_downloader_end(downloaders.handle(began.elapsed(), id, event)),
            () = async { tokio::time::sleep(IDLE_UPLOAD_LIMIT).await }, if is_idle => return,
        }
    }
}

fn log_downloader_end(end: Option<(DownloaderId, LinkEnd)>) {
    if let Some((DownloaderId { host, .. }, end @ (LinkEnd::Violation(_) | LinkEnd::File(_)))) = end
    {
        tracing::warn!("stopped uploading to host {host}: {end}");
    }
}
