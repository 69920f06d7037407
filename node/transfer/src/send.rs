//! The source's part in a push: hash the file, and feed the takers that the tracker names.

use std::sync::Arc;

use anyhow::Context;
use covey_chunking::Layout;
use covey_job::wire::{PayloadHello, Peer};
use covey_job::{HostId, JobId};
use covey_link::{Identity, Link, frame};
use covey_swarm::{HashBook, Seed, Serve};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::feed::{ReadAt, Takers};
use crate::link_end::LinkEnd;
use crate::{Source, runtime};

/// How far hashing may run ahead of sending. Within this, the second read is from the cache.
const HASH_AHEAD_BYTES: u64 = 32 << 20;

#[derive(Debug, PartialEq, Eq)]
pub enum SourceReport {
    /// A taker could not be reached, or its link has ended, as it also does when it is complete.
    TakerLost { host: HostId, error: String },
    /// The job cannot succeed.
    Failed(String),
}

/// The handle of a source. Dropping it stops the source.
pub struct Sender(mpsc::Sender<Peer>);

impl Sender {
    pub fn spawn(
        identity: Arc<Identity>,
        job: JobId,
        source: Source,
        layout: Layout,
        report: impl Fn(SourceReport) + Send + Sync + 'static,
    ) -> Self {
        let (peers, peer_queue) = mpsc::channel(64);
        let signer = identity.key().signer().public();
        let book = Arc::new(HashBook::new(layout, &job.0.to_be_bytes(), signer));
        let (source, report) = (Arc::new(source), Arc::new(report));
        let seeder = Seeder {
            takers: Takers::new(Seed::new(layout.piece_count()), book.clone(), source.clone()),
            identity,
            job,
            book,
            source,
            report: report.clone(),
        };
        let failed = move |error: anyhow::Error| report(SourceReport::Failed(format!("{error:#}")));
        let (task_failed, thread_failed) = (failed.clone(), failed.clone());
        let task = async move { seeder.run(peer_queue).await.unwrap_or_else(task_failed) };
        let run = move || runtime::run(layout.size_bytes(), task).context("cannot run the source");
        let thread = std::thread::Builder::new().name("source".into());
        let started = thread.spawn(move || run().unwrap_or_else(thread_failed));
        started.map(drop).context("cannot start the source").unwrap_or_else(failed);
        Self(peers)
    }

    pub async fn feed(&self, taker: Peer) {
        // This fails only once the source has failed, which it reports.
        _ = self.0.send(taker).await;
    }
}

struct Seeder {
    identity: Arc<Identity>,
    job: JobId,
    book: Arc<HashBook>,
    source: Arc<Source>,
    takers: Takers<Seed>,
    report: Arc<dyn Fn(SourceReport) + Send + Sync>,
}

impl Seeder {
    async fn run(mut self, mut peers: mpsc::Receiver<Peer>) -> anyhow::Result<()> {
        let began = Instant::now();
        // The hasher waits for room in this queue, which is emptied as pieces are offered.
        let (progress, mut hashed) = mpsc::channel(1);
        let (book, source, identity) =
            (self.book.clone(), self.source.clone(), self.identity.clone());
        tokio::task::spawn_blocking(move || hash(&book, &source, &identity, &progress));
        loop {
            let due = self.takers.serve.poll_timeout();
            let ahead_bytes = self.book.layout().offset(self.takers.serve.unoffered());
            tokio::select! {
                peer = peers.recv() => match peer {
                    Some(peer) => self.dial(peer),
                    None => return Ok(()),
                },
                Some(count) = hashed.recv(), if ahead_bytes < HASH_AHEAD_BYTES => {
                    self.takers.serve.handle_hashed(count?);
                }
                Some((id, event)) = self.takers.events.recv() => {
                    match self.takers.handle(began.elapsed(), id, event) {
                        Some((_, LinkEnd::File(error))) => return Err(error),
                        Some((host, end)) => self.lost(host, end.to_string()),
                        None => {}
                    }
                }
                () = sleep_until(began + due.unwrap_or_default()), if due.is_some() => {
                    self.takers.serve.handle_timeout(began.elapsed());
                }
            }
            if self.takers.serve.wants_seal() {
                self.source.check_unchanged()?;
                self.book.sign_seal(&self.identity.key().signer()).context("a page is unsigned")?;
                self.takers.serve.handle_seal();
            }
            self.takers.flush();
        }
    }

    fn dial(&mut self, peer: Peer) {
        let (identity, hello, host) =
            (self.identity.clone(), PayloadHello::Feed { job: self.job }, peer.id);
        let open = async move {
            let mut link = Link::dial_host(&identity, &peer.address, host.0).await?;
            frame::write(&mut link.stream, &hello).await?;
            Ok(link)
        };
        if !self.takers.feeds(host) && !self.takers.add(host, open) {
            self.lost(host, "the source is feeding too many hosts".into());
        }
    }

    fn lost(&self, host: HostId, error: String) {
        (self.report)(SourceReport::TakerLost { host, error });
    }
}

/// Hashes and signs the file a page at a time, and tells `progress` how many pieces are done.
fn hash(
    book: &HashBook,
    source: &Source,
    identity: &Identity,
    progress: &mpsc::Sender<anyhow::Result<u32>>,
) {
    let (layout, signer, mut buffer) = (book.layout(), identity.key().signer(), Vec::new());
    for span in book.page_spans() {
        let hashes = span.clone().map(|piece| {
            buffer.resize(layout.length(piece), 0);
            source.read_at(&mut buffer, layout.offset(piece))?;
            Ok(layout.hash(piece, &buffer))
        });
        let signed = hashes.collect::<anyhow::Result<Vec<_>>>().map(|hashes| {
            book.sign_page(&signer, span.start, &hashes);
            span.end
        });
        let failed = signed.is_err();
        if progress.blocking_send(signed).is_err() || failed {
            return;
        }
    }
}
