//! One transfer's loop: take pieces, feed others, commit, and go on feeding until released.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_base::frame;
use covey_chunking::{FileTree, PieceIndex};
use covey_pki::Identity;
use covey_report::{Outcome, Status};
use covey_swarm::{DownloaderKind, HashBook, Serve, Upload};
use covey_types::format_duration;
use tokio::time::{Instant, sleep_until};

use super::survey::{Finding, Survey};
use super::uploaders::{Gain, Uploaders};
use super::{Inbox, PieceStore, ReceiveJob, ReceiverEvent, ReceiverInput};
use crate::feed::{DownloaderId, Downloaders};
use crate::landing::{CommitHistory, Landing, Request, Turn};
use crate::link_end::LinkEnd;
use crate::pace::Pacer;
use crate::run_as::Acting;
use crate::runtime;
use crate::shelf::{PieceCache, Store};
use crate::trailer::Trailer;

/// However short `--lost-after` is, finding new uploaders may take this long.
const MIN_IDLE_LIMIT: Duration = Duration::from_secs(60);
/// Peers lag by some tens of pieces.
const SHELF_BYTES: isize = 24 << 20;
/// An interrupted transfer that has less than this leaves nothing behind.
const WORTH_RESUMING_BYTES: u64 = 4 << 20;

pub(super) fn receive(
    identity: Arc<Identity>,
    job: ReceiveJob,
    inbox: Inbox,
) -> anyhow::Result<()> {
    job.descriptor.check().context("the source is at fault")?;
    let history = if job.write_options.rehearse { &CommitHistory::default() } else { &job.history };
    let mut run = Run {
        turn: Arc::new(history.begin(job.id, &job.dest)),
        acting: job.run_as.assume()?,
        inbox,
        began: Instant::now(),
        received_bytes: 0,
        peer_bytes: 0,
    };
    // Each further attempt follows the commit of an earlier job, of which there are only so many.
    loop {
        let attempt = Transfer::new(identity.clone(), job.clone(), run)?.run();
        match runtime::run(job.descriptor.data_bytes, attempt).context("cannot run the transfer")? {
            Some(again) => run = again,
            None => return Ok(()),
        }
    }
}

/// What lasts from one attempt at a transfer to the next.
struct Run {
    turn: Arc<Turn>,
    acting: Acting,
    inbox: Inbox,
    began: Instant,
    /// By the attempts that have ended.
    received_bytes: u64,
    peer_bytes: u64,
}

struct Transfer {
    job: ReceiveJob,
    run: Run,
    stock: Arc<PieceStore>,
    uploaders: Uploaders,
    downloaders: Downloaders<Upload>,
    survey: Survey,
    staged_at: Arc<OnceLock<PathBuf>>,
    listing_missing: u32,
    surveyed: bool,
    /// The pages of hashes below this are all here.
    pages: u32,
    gained_at: Duration,
}

/// Why a transfer ended before its commit.
enum Stop {
    /// What is staged is still good.
    Interrupted(Box<Outcome>),
    Discarded,
    Failed(anyhow::Error),
}

impl Transfer {
    fn new(identity: Arc<Identity>, job: ReceiveJob, run: Run) -> anyhow::Result<Self> {
        let (descriptor, report) = (job.descriptor.clone(), run.inbox.report.clone());
        let verifier = job.source_key.verifier().context("the source's key is not valid")?;
        let book = Arc::new(HashBook::new(
            descriptor.piece_count,
            descriptor.listing.piece_bytes(),
            &job.id.0.to_be_bytes(),
            verifier,
        ));
        let staged_at = Arc::<OnceLock<PathBuf>>::default();
        let noted = staged_at.clone();
        let request = Request {
            job: job.id,
            key: identity.key().public(),
            turn: run.turn.clone(),
            acting: run.acting.clone(),
            dest: job.dest.clone(),
            write_options: job.write_options.clone(),
            rules: job.filter.clone(),
            staged_at: Box::new(move |path| {
                report(ReceiverEvent::Staging(noted.get_or_init(|| path).clone()))
            }),
        };
        let stock = Arc::new(PieceStore::new(book.clone(), descriptor.clone()));
        let shelf = Arc::new(PieceCache::new(stock.clone(), &descriptor, SHELF_BYTES));
        let pacer = |cap: &Option<_>| Pacer::new(job.bytes_per_second, cap.clone());
        Ok(Self {
            downloaders: Downloaders::new(
                Upload::new(descriptor.piece_count),
                book,
                Some(shelf.clone()),
                pacer(&job.cap.up),
            ),
            uploaders: Uploaders::new(identity, &job, stock.clone(), shelf, pacer(&job.cap.down)),
            survey: Survey::new(request),
            listing_missing: descriptor.listing_pieces(),
            surveyed: false,
            pages: 0,
            gained_at: run.began.elapsed(),
            job,
            run,
            stock,
            staged_at,
        })
    }

    /// Gives the run back if it needs another attempt. That is when an earlier job has committed
    /// meanwhile, and so may have replaced the files or the staging that this one counted on.
    async fn run(mut self) -> Option<Run> {
        let fetched = self.fetch().await;
        self.uploaders.close_all();
        self.survey.stop().await;
        self.stock.close();
        self.run.received_bytes += self.uploaders.received_bytes();
        self.run.peer_bytes += self.uploaders.peer_bytes();
        let worth_it = self.run.inbox.done_bytes.load(Ordering::Relaxed) >= WORTH_RESUMING_BYTES
            || self.stock.landing().is_some_and(Landing::is_resumed);
        let keep = worth_it && matches!(fetched, Err(Stop::Interrupted(..)));
        let ended = match fetched {
            Ok(()) => self.commit().await,
            Err(Stop::Interrupted(outcome)) => Ok(*outcome),
            Err(Stop::Discarded) => Ok(Outcome::cancelled()),
            Err(Stop::Failed(error)) => Err(error),
        };
        let mut outcome = match ended {
            Ok(outcome) => outcome,
            Err(_) if self.take_disturbance().await => return Some(self.start_over()),
            Err(error) => {
                // A later job that has taken the staging away is the cause, and not its loss.
                let overtaken = self.stock.landing().and_then(|it| it.check_not_overtaken().err());
                Outcome::failed(overtaken.unwrap_or(error))
            }
        };
        self.run.turn.end();
        let left_at_opening = || self.staged_at.get().is_some_and(|path| path.exists());
        let kept = self.stock.landing().map_or_else(left_at_opening, |it| it.close(keep));
        outcome.received_bytes = Some(self.run.received_bytes);
        let committed = outcome.status == Status::Ok;
        outcome.peer_bytes = Some(self.run.peer_bytes).filter(|&it| it > 0);
        outcome.size_bytes = (committed && !self.job.write_options.rehearse)
            .then_some(self.job.descriptor.data_bytes);
        (self.run.inbox.report)(ReceiverEvent::Finished(outcome.into(), kept));
        if committed {
            self.feed().await;
        }
        None
    }

    async fn take_disturbance(&mut self) -> bool {
        let turn = self.run.turn.clone();
        tokio::task::spawn_blocking(move || turn.take_disturbance()).await.unwrap_or(false)
    }

    /// The next attempt starts with no links. A push's gets new ones by starving, and a pull's sink
    /// dials again when it hears that the source is lost.
    fn start_over(self) -> Run {
        tracing::info!(job = %self.job.id, "starting over: an earlier job has changed the place");
        if let Some(landing) = self.stock.landing() {
            landing.close(true);
        }
        self.run.inbox.done_bytes.store(0, Ordering::Relaxed);
        (self.run.inbox.report)(ReceiverEvent::SourceLost);
        self.run
    }

    async fn fetch(&mut self) -> Result<(), Stop> {
        let (mut timer, mut cancel) =
            (std::pin::pin!(sleep_until(self.run.began)), self.run.inbox.cancel.clone());
        let mut cancelled = std::pin::pin!(async {
            cancel.wait_for(Option::is_some).await.is_ok_and(|it| *it == Some(true))
        });
        if self.listing_missing == 0 {
            self.survey.start(self.stock.clone());
        }
        while self.uploaders.download.poll_timeout().is_some() || !self.surveyed {
            // Setting a timer is dear, so one that is early is left to fire and be set again.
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
                Some(arrival) = self.run.inbox.arrivals.recv() => self.handle_arrival(arrival),
                Some(first) = self.uploaders.events.recv() => {
                    let mut next = Some(first);
                    // All the news first: a pick is only as good as what it knows.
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
                Some(finding) = self.survey.findings.recv() => self.handle_finding(finding).map_err(Stop::Failed)?,
            }
            let report = |report| match report {
                ReceiverEvent::Starved if self.survey.is_busy() => {}
                report => (self.run.inbox.report)(report),
            };
            self.uploaders.flush(self.run.began.elapsed(), &report);
            self.downloaders.flush();
        }
        Ok(())
    }

    fn handle_timeout(&mut self) -> Result<(), Stop> {
        let now = self.run.began.elapsed();
        if let Some(limit) = self.job.limit.filter(|&limit| now >= limit) {
            return Err(Stop::Interrupted(Outcome::timed_out(limit.as_millis() as u64).into()));
        }
        // A page may have come on a link that ended before it could say so.
        self.survey.wake();
        if self.survey.is_busy() || self.uploaders.has_received_more() {
            self.gained_at = now;
        }
        let sealing = self.stock.landing().filter(|_| self.uploaders.download.has_every_piece());
        let idle_limit = self.job.idle_limit.max(MIN_IDLE_LIMIT)
            + sealing.map_or(Duration::ZERO, |it| Trailer::longest_making(it.payload.manifest()));
        if now >= self.gained_at + idle_limit {
            let idle = format_duration(idle_limit.as_millis() as u64);
            let outcome = Outcome::failed(format_args!("no piece has arrived for {idle}"));
            return Err(Stop::Interrupted(outcome.into()));
        }
        self.uploaders.download.handle_timeout(now);
        self.downloaders.serve.handle_timeout(now);
        Ok(())
    }

    fn handle_arrival(&mut self, arrival: ReceiverInput) {
        match arrival {
            ReceiverInput::Uploaders { ticket, uploaders } => {
                self.uploaders.dial(&ticket, uploaders)
            }
            ReceiverInput::Sink { .. } => {}
            ReceiverInput::BanPeer { host } => {
                self.downloaders.ban_peer(host);
                self.uploaders.ban_peer(host);
            }
            ReceiverInput::Source { link } => self.uploaders.accept_source(*link, false),
            ReceiverInput::Bridge { link } => self.uploaders.accept_source(*link, true),
            ReceiverInput::Downloader { host, link } => {
                _ = self.downloaders.add((host, DownloaderKind::Host), async { Ok(*link) })
            }
        }
    }

    fn handle_gain(&mut self, now: Duration, gain: Gain) {
        self.gained_at = now;
        match gain {
            Gain::Trailer => self.downloaders.serve.handle_trailer(),
            Gain::Piece(piece) => self.handle_stored(now, piece),
            Gain::Page => {
                self.pages = self.stock.book.next_missing_page(self.pages);
                self.downloaders.serve.handle_pages(self.pages);
                self.survey.wake();
            }
        }
    }

    fn handle_finding(&mut self, finding: Finding) -> anyhow::Result<()> {
        let now = self.run.began.elapsed();
        match finding {
            Finding::NeedsHashes => self.uploaders.subscribe(),
            Finding::Passed { gate, reused } => {
                if reused {
                    self.uploaders.download.handle_reused(gate - 1);
                    self.handle_gain(now, Gain::Piece(gate - 1));
                }
                self.uploaders.download.handle_scanned(now, gate);
            }
            Finding::Ended(ended) => self.surveyed = ended.map(|()| true)?,
        }
        Ok(())
    }

    fn handle_stored(&mut self, now: Duration, piece: PieceIndex) {
        let is_data = self.stock.is_data(piece);
        if !is_data || self.stock.landing().is_none_or(|landing| landing.can_serve(piece)) {
            self.downloaders.serve.handle_stored(now, piece);
        }
        if is_data {
            self.run.inbox.done_bytes.fetch_add(self.stock.length(piece) as u64, Ordering::Relaxed);
        } else {
            self.listing_missing -= 1;
            if self.listing_missing == 0 {
                self.survey.start(self.stock.clone());
            }
        }
    }

    async fn commit(&mut self) -> anyhow::Result<Outcome> {
        let (stock, rehearse) = (self.stock.clone(), self.job.write_options.rehearse);
        let committing = tokio::task::spawn_blocking(move || commit(&stock, rehearse));
        let feeding = async {
            self.feed().await;
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            committed = committing => committed?,
            never = feeding => match never {},
        }
    }

    /// Feeds others until the handle is dropped.
    async fn feed(&mut self) {
        loop {
            // A page may have come with no event left to say so.
            self.downloaders.serve.handle_pages(self.stock.book.next_missing_page(self.pages));
            self.downloaders.flush();
            tokio::select! {
                arrival = self.run.inbox.arrivals.recv() => match arrival {
                    Some(arrival @ (ReceiverInput::Downloader { .. } | ReceiverInput::BanPeer { .. })) => self.handle_arrival(arrival),
                    Some(_) => {}
                    None => return,
                },
                Some((id, event)) = self.downloaders.events.recv() => {
                    log_downloader_end(self.downloaders.handle(self.run.began.elapsed(), id, event));
                }
            }
        }
    }
}

fn commit(stock: &PieceStore, rehearse: bool) -> anyhow::Result<Outcome> {
    const MISMATCH: &str =
        "the source changed during the transfer: its seal does not match its hashes";
    let landing = stock.landing().context("the destination was never opened")?;
    let trailer: Trailer = frame::decode(stock.book.trailer_body().context(MISMATCH)?)?;
    if rehearse {
        return landing.rehearse();
    }
    // Only the source hashes holes, so for a sparse file its word must do.
    let folded =
        FileTree::of(&landing.payload).and_then(|tree| tree.fold(|it| stock.book.hash(it), &[]));
    ensure!(folded.is_none_or(|hash| Some(hash.0) == trailer.blake3.map(|it| *it)), MISMATCH);
    landing.commit(&trailer, &stock.book)
}

fn log_downloader_end(end: Option<(DownloaderId, LinkEnd)>) {
    if let Some(((host, _), end @ (LinkEnd::Violation(_) | LinkEnd::File(_)))) = end {
        tracing::warn!("stopped feeding host {host}: {end}");
    }
}
