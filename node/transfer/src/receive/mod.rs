//! A host's part in a push: take pieces, feed others, commit, and go on feeding until released.

mod feeders;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Context;
use covey_job::wire::Peer;
use covey_job::{HostId, JobId, Outcome, Push, Status, format_duration};
use covey_link::{Identity, Link, PublicKey};
use covey_swarm::{HashBook, Serve, Upload};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use self::feeders::{Feeders, Gain};
use crate::feed::Takers;
use crate::link_end::LinkEnd;
use crate::staging::{Placement, Staging};
use crate::{os, runtime};

/// However short `--lost-after` is, finding new feeders may take this long.
const MIN_IDLE_LIMIT: Duration = Duration::from_secs(60);

pub struct ReceiveJob {
    pub id: JobId,
    pub push: Push,
    pub placement: Placement,
    /// The limit on the whole task.
    pub limit: Option<Duration>,
    /// How long nothing may arrive before the host gives up by itself.
    pub idle_limit: Duration,
}

/// A way to get or give pieces.
pub enum Arrival {
    /// Hosts to dial and take from, and the ticket to show them.
    Feeders { ticket: Vec<u8>, feeders: Vec<Peer> },
    /// A link from a host whose ticket has been checked.
    Taker { host: HostId, link: Box<Link> },
    /// A link from one who claims to be the source.
    Source { link: Box<Link> },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Report {
    Replace(HostId),
    Starved,
    /// Comes exactly once. After an `ok` the host goes on feeding others.
    Finished(Outcome),
}

/// The handle of a transfer on this host. Dropping it cancels the transfer and ends its feeding.
pub struct Receiver {
    arrivals: mpsc::Sender<Arrival>,
    cancel: watch::Sender<bool>,
    done_bytes: Arc<AtomicU64>,
}

struct Inbox {
    arrivals: mpsc::Receiver<Arrival>,
    cancel: watch::Receiver<bool>,
    done_bytes: Arc<AtomicU64>,
    report: Arc<dyn Fn(Report) + Send + Sync>,
}

impl Receiver {
    /// Starts a transfer on a thread of its own, which does nothing until `ready` has returned.
    pub fn spawn(
        identity: Arc<Identity>,
        job: ReceiveJob,
        ready: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
        report: impl Fn(Report) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let (arrivals, cancel) = (mpsc::channel(64), watch::channel(false));
        let (done_bytes, report) = (Arc::<AtomicU64>::default(), Arc::new(report));
        let inbox = Inbox {
            arrivals: arrivals.1,
            cancel: cancel.1,
            done_bytes: done_bytes.clone(),
            report: report.clone(),
        };
        std::thread::Builder::new().name("transfer".into()).spawn(move || {
            if let Err(error) = ready().and_then(|()| receive(identity, job, inbox)) {
                report(Report::Finished(failed(error)));
            }
        })?;
        Ok(Self { arrivals: arrivals.0, cancel: cancel.0, done_bytes })
    }

    /// An arrival that finds the queue full is dropped, and whoever waits on it asks the tracker.
    pub fn offer(&self, arrival: Arrival) {
        _ = self.arrivals.try_send(arrival);
    }

    /// Has no effect once the commit has begun.
    pub fn cancel(&self) {
        self.cancel.send_replace(true);
    }

    pub fn done_bytes(&self) -> u64 {
        self.done_bytes.load(Ordering::Relaxed)
    }
}

fn receive(identity: Arc<Identity>, job: ReceiveJob, inbox: Inbox) -> anyhow::Result<()> {
    let (layout, source_key) = (job.push.layout, PublicKey(*job.push.source_key));
    let verifier = source_key.verifier().context("the source's key is not valid")?;
    let book = Arc::new(HashBook::new(layout, &job.id.0.to_be_bytes(), verifier));
    let home = os::become_user(job.placement.run_as.as_deref())?;
    let staging = Arc::new(Staging::create(&job.placement, home, layout)?);
    let transfer = Transfer {
        takers: Takers::new(Upload::new(layout.piece_count()), book.clone(), staging.clone()),
        feeders: Feeders::new(identity, job.id, source_key, book.clone(), staging.clone()),
        began: Instant::now(),
        job,
        inbox,
        book,
        staging,
    };
    runtime::run(layout.size_bytes(), transfer.run()).context("cannot run the transfer")
}

fn failed(error: anyhow::Error) -> Outcome {
    Outcome::not_ok(Status::Failed, format!("{error:#}"))
}

struct Transfer {
    job: ReceiveJob,
    inbox: Inbox,
    book: Arc<HashBook>,
    staging: Arc<Staging>,
    feeders: Feeders,
    takers: Takers<Upload>,
    began: Instant,
}

impl Transfer {
    async fn run(mut self) {
        let fetched = self.fetch().await;
        self.feeders.close_all();
        let mut outcome = match fetched {
            Ok(()) => self.commit().await.unwrap_or_else(failed),
            Err(outcome) => outcome,
        };
        self.staging.discard();
        outcome.received_bytes = Some(self.feeders.received_bytes());
        let committed = outcome.status == Status::Ok;
        (self.inbox.report)(Report::Finished(outcome));
        if committed {
            self.feed().await;
        }
    }

    async fn fetch(&mut self) -> Result<(), Outcome> {
        let idle_limit = self.job.idle_limit.max(MIN_IDLE_LIMIT);
        let (mut gained_at, mut timer) = (Duration::ZERO, std::pin::pin!(sleep_until(self.began)));
        let mut cancel = self.inbox.cancel.clone();
        let mut cancelled =
            std::pin::pin!(async { cancel.wait_for(|&cancel| cancel).await.is_ok() });
        while let Some(due) = self.feeders.poll_timeout() {
            // Setting a timer is dear, so one that is early is left to fire and be set again.
            let due = [self.job.limit, self.takers.serve.poll_timeout()]
                .into_iter()
                .flatten()
                .fold(due, Ord::min);
            let due = self.began + due;
            if due < timer.deadline() || timer.is_elapsed() {
                timer.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                _ = &mut cancelled => return Err(Outcome::not_ok(Status::Cancelled, "cancelled")),
                Some(arrival) = self.inbox.arrivals.recv() => self.handle_arrival(arrival),
                Some(first) = self.feeders.events.recv() => {
                    let mut next = Some(first);
                    // All the news first: a pick is only as good as what it knows.
                    while let Some((id, event)) = next {
                        let now = self.began.elapsed();
                        if let Some(gain) = self.feeders.handle(now, id, event).map_err(failed)? {
                            self.handle_gain(now, gain);
                            gained_at = now;
                        }
                        next = self.feeders.events.try_recv().ok();
                    }
                }
                () = &mut timer => self.handle_timeout(gained_at + idle_limit, idle_limit).map_err(|outcome| *outcome)?,
                Some((id, event)) = self.takers.events.recv() => {
                    log_taker_end(self.takers.handle(self.began.elapsed(), id, event));
                }
            }
            self.feeders.flush(self.began.elapsed(), &*self.inbox.report);
            self.takers.flush();
        }
        Ok(())
    }

    fn handle_timeout(
        &mut self,
        give_up_at: Duration,
        idle_limit: Duration,
    ) -> Result<(), Box<Outcome>> {
        let (now, text) =
            (self.began.elapsed(), |time: Duration| format_duration(time.as_millis() as u64));
        if let Some(limit) = self.job.limit.filter(|&limit| now >= limit) {
            return Err(Outcome::not_ok(
                Status::Timeout,
                format!("not done within {}", text(limit)),
            )
            .into());
        }
        if now >= give_up_at {
            let error = format!("no piece has arrived for {}", text(idle_limit));
            return Err(Outcome::not_ok(Status::Failed, error).into());
        }
        self.feeders.handle_timeout(now);
        self.takers.serve.handle_timeout(now);
        Ok(())
    }

    fn handle_arrival(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Feeders { ticket, feeders } => self.feeders.dial(&ticket, feeders),
            Arrival::Source { link } => self.feeders.accept_source(*link),
            Arrival::Taker { host, link } => _ = self.takers.add(host, async { Ok(*link) }),
        }
    }

    fn handle_gain(&mut self, now: Duration, gain: Gain) {
        match gain {
            Gain::Seal => self.takers.serve.handle_seal(),
            Gain::Piece(piece) => {
                let length = self.book.layout().length(piece) as u64;
                self.inbox.done_bytes.fetch_add(length, Ordering::Relaxed);
                self.takers.serve.handle_stored(now, piece);
            }
        }
    }

    async fn commit(&mut self) -> anyhow::Result<Outcome> {
        let hash =
            self.book.sealed_hash().context("the source's seal does not match its hashes")?;
        let (staging, file) = (self.staging.clone(), self.job.push.file.clone());
        let committing = tokio::task::spawn_blocking(move || staging.commit(&file));
        let feeding = async {
            self.feed().await;
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            committed = committing => committed??,
            never = feeding => match never {},
        }
        let path = Some(self.staging.path.display().to_string());
        Ok(Outcome { blake3: Some(hash.to_string()), path, ..Outcome::ok() })
    }

    /// Feeds others until the handle is dropped.
    async fn feed(&mut self) {
        loop {
            tokio::select! {
                arrival = self.inbox.arrivals.recv() => match arrival {
                    Some(arrival @ Arrival::Taker { .. }) => self.handle_arrival(arrival),
                    Some(_) => {}
                    None => return,
                },
                Some((id, event)) = self.takers.events.recv() => {
                    log_taker_end(self.takers.handle(self.began.elapsed(), id, event));
                }
            }
            self.takers.flush();
        }
    }
}

fn log_taker_end(end: Option<(HostId, LinkEnd)>) {
    if let Some((host, end @ (LinkEnd::Violation(_) | LinkEnd::File(_)))) = end {
        tracing::warn!("stopped feeding host {host}: {end}");
    }
}
