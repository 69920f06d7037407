//! The feeding ends of links, on a host or at the source.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use covey_job::HostId;
use covey_link::{Link, frame};
use covey_swarm::{Batch, HashBook, LinkId, MAX_MESSAGE_BYTES, Serve, Time, ToFeeder, ToTaker};
use tokio::io::AsyncWrite;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::link_end::LinkEnd;

/// Five times what the tracker gives a host, and all that it gives the source.
const MAX_TAKERS: usize = 32;
/// A piece goes out in parts of this size, which stay in cache from the file to the socket.
const PART_BYTES: usize = 128 << 10;

/// A link this slow may be behind a shaper, and has processor time to spare for small writes.
const SLOW_BYTES_PER_SECOND: f64 = 4e6;

pub(crate) trait ReadAt: Send + Sync {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> anyhow::Result<()>;
}

pub(crate) enum FeedEvent {
    Opened,
    Message(ToFeeder),
    Sent,
    Ended(LinkEnd),
}

/// Connects a [`Serve`] to a task for each of its takers.
pub(crate) struct Takers<S> {
    pub(crate) serve: S,
    pub(crate) events: mpsc::Receiver<(LinkId, FeedEvent)>,
    shared: Arc<Shared>,
    links: BTreeMap<LinkId, Taker>,
    next_link: u32,
}

struct Shared {
    book: Arc<HashBook>,
    file: Arc<dyn ReadAt>,
    events: mpsc::Sender<(LinkId, FeedEvent)>,
}

struct Taker {
    host: HostId,
    batches: mpsc::Sender<Batch>,
    task: AbortHandle,
}

impl<S: Serve> Takers<S> {
    pub(crate) fn new(serve: S, book: Arc<HashBook>, file: Arc<dyn ReadAt>) -> Self {
        let (sender, events) = mpsc::channel(256);
        let shared = Arc::new(Shared { book, file, events: sender });
        Self { serve, events, shared, links: BTreeMap::new(), next_link: 0 }
    }

    pub(crate) fn feeds(&self, host: HostId) -> bool {
        self.links.values().any(|taker| taker.host == host)
    }

    /// Feeds `host` over the link that `open` gives, in place of any older one. Says whether there
    /// was room.
    pub(crate) fn add(
        &mut self,
        host: HostId,
        open: impl Future<Output = Result<Link, LinkEnd>> + Send + 'static,
    ) -> bool {
        if let Some((&older, _)) = self.links.iter().find(|(_, taker)| taker.host == host) {
            self.close(older);
        }
        if self.links.len() >= MAX_TAKERS {
            return false;
        }
        self.next_link += 1;
        let (id, shared) = (LinkId(self.next_link), self.shared.clone());
        let (batches, queue) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            let Err(end) = async { shared.feed(id, open.await?, queue).await }.await;
            _ = shared.tell(id, FeedEvent::Ended(end)).await;
        });
        self.links.insert(id, Taker { host, batches, task: task.abort_handle() });
        true
    }

    /// Gives the taker and the cause, if the event ends its link.
    pub(crate) fn handle(
        &mut self,
        now: Time,
        id: LinkId,
        event: FeedEvent,
    ) -> Option<(HostId, LinkEnd)> {
        let host = self.links.get(&id)?.host;
        let result = match event {
            FeedEvent::Opened => {
                self.serve.handle_taker(id);
                Ok(())
            }
            FeedEvent::Message(message) => {
                self.serve.handle_message(now, id, message).map_err(Into::into)
            }
            FeedEvent::Sent => {
                self.serve.handle_sent(id);
                Ok(())
            }
            FeedEvent::Ended(end) => Err(end),
        };
        let end = result.err()?;
        self.close(id);
        Some((host, end))
    }

    /// Gives each idle link what it should write next.
    pub(crate) fn flush(&mut self) {
        while let Some((id, batch)) = self.serve.poll_batch() {
            // This fails only for a link that has ended, whose event is on its way.
            _ = self.links[&id].batches.try_send(batch);
        }
    }

    fn close(&mut self, id: LinkId) {
        self.links.remove(&id).inspect(|taker| taker.task.abort());
        self.serve.handle_closed(id);
    }
}

impl Shared {
    async fn feed(
        &self,
        id: LinkId,
        link: Link,
        mut batches: mpsc::Receiver<Batch>,
    ) -> Result<Infallible, LinkEnd> {
        let (stream, hints) = link.into_bulk()?;
        let (mut reader, mut writer) = tokio::io::split(stream);
        self.tell(id, FeedEvent::Opened).await?;
        let read = async {
            loop {
                let message = frame::read(&mut reader, MAX_MESSAGE_BYTES).await?;
                self.tell(id, FeedEvent::Message(message)).await?;
            }
        };
        let write = async {
            let (mut buffer, began, mut sent_bytes) = (Buffer::default(), Instant::now(), 0.0);
            while let Some(batch) = batches.recv().await {
                if let Some(request) = batch.piece {
                    sent_bytes += self.book.layout().length(request.piece) as f64;
                    let slow = sent_bytes < SLOW_BYTES_PER_SECOND * began.elapsed().as_secs_f64();
                    hints.set_small_bursts(slow);
                }
                self.write(&mut writer, &mut buffer, batch).await?;
                self.tell(id, FeedEvent::Sent).await?;
            }
            Err(LinkEnd::Closed)
        };
        tokio::select! { end = read => end, end = write => end }
    }

    async fn write(
        &self,
        writer: &mut (impl AsyncWrite + Unpin),
        buffer: &mut Buffer,
        batch: Batch,
    ) -> Result<(), LinkEnd> {
        let piece = batch.piece.map(|request| request.piece);
        self.encode(&mut buffer.frames, batch).map_err(LinkEnd::File)?;
        let layout = self.book.layout();
        let (mut offset, mut left) = piece.map_or((0, 0), |i| (layout.offset(i), layout.length(i)));
        loop {
            let length = left.min(PART_BYTES);
            buffer.part.resize(buffer.part.len().max(length), 0);
            let part = &mut buffer.part[..length];
            if length > 0 {
                self.file.read_at(part, offset).map_err(LinkEnd::File)?;
            }
            frame::write_both(writer, &buffer.frames, part).await?;
            buffer.frames.clear();
            (offset, left) = (offset + length as u64, left - length);
            if left == 0 {
                return Ok(());
            }
        }
    }

    fn encode(&self, frames: &mut Vec<u8>, batch: Batch) -> anyhow::Result<()> {
        if !batch.have.is_empty() {
            frame::append(frames, &ToTaker::Have { runs: batch.have });
        }
        batch.offers.into_iter().for_each(|piece| frame::append(frames, &ToTaker::Offer { piece }));
        if batch.seal {
            let seal = self.book.seal().context("a seal was announced before it came")?.clone();
            frame::append(frames, &ToTaker::Seal { seal });
        }
        if let Some(request) = batch.piece {
            if request.hashes {
                let page = self.book.page_of(request.piece).context("a held piece has no hash")?;
                frame::append(frames, &ToTaker::Hashes { page: page.clone() });
            }
            frame::append(frames, &ToTaker::Piece { piece: request.piece });
        }
        Ok(())
    }

    async fn tell(&self, id: LinkId, event: FeedEvent) -> Result<(), LinkEnd> {
        self.events.send((id, event)).await.map_err(|_| LinkEnd::Closed)
    }
}

#[derive(Default)]
struct Buffer {
    frames: Vec<u8>,
    part: Vec<u8>,
}
