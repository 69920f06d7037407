//! The feeding ends of links, on a host or at the source.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use covey_chunking::Squeezer;
use covey_job::HostId;
use covey_link::{Link, frame};
use covey_swarm::{Batch, HashBook, LinkId, MAX_MESSAGE_BYTES, Serve, Time, ToFeeder, ToTaker};
use tokio::io::AsyncWrite;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::link_end::LinkEnd;
use crate::pace::Pacer;
use crate::shelf::{Served, Shelf};

/// Five times what the tracker gives a host, and all that it gives the source.
const MAX_TAKERS: usize = 32;

/// A link this slow may be behind a shaper, and has processor time to spare for small writes.
const SLOW_BYTES_PER_SECOND: f64 = 4e6;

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
    shelf: Arc<Shelf>,
    pacer: Pacer,
    events: mpsc::Sender<(LinkId, FeedEvent)>,
}

struct Taker {
    host: HostId,
    batches: mpsc::Sender<Batch>,
    task: AbortHandle,
}

impl<S: Serve> Takers<S> {
    pub(crate) fn new(serve: S, book: Arc<HashBook>, shelf: Arc<Shelf>, pacer: Pacer) -> Self {
        let (sender, events) = mpsc::channel(256);
        let shared = Arc::new(Shared { book, shelf, pacer, events: sender });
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
                if let Some(request) = &batch.piece {
                    let total = sent_bytes + self.shelf.store.length(request.piece) as f64;
                    let slow = total < SLOW_BYTES_PER_SECOND * began.elapsed().as_secs_f64();
                    hints.set_small_bursts(slow);
                }
                sent_bytes += self.write(&mut writer, &mut buffer, batch).await? as f64;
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
    ) -> Result<usize, LinkEnd> {
        let Buffer { frames, piece: plain, squeezer } = buffer;
        frames.clear();
        self.encode_news(frames, &batch).map_err(LinkEnd::File)?;
        let served = batch.piece.map(|it| {
            self.shelf.serve(it.piece, &it.form, plain, squeezer).map(|served| (it.piece, served))
        });
        let served = served.transpose()?;
        let (message, bytes) = match &served {
            Some((piece, Served::Plain)) => {
                (Some(ToTaker::Piece { piece: *piece, squeezed: None }), &plain[..])
            }
            Some((piece, Served::Squeezed(bytes))) => (
                Some(ToTaker::Piece { piece: *piece, squeezed: Some(bytes.len() as u32) }),
                &bytes[..],
            ),
            Some((piece, Served::Recipe(recipe))) => {
                (Some(ToTaker::Recipe { piece: *piece, recipe: recipe.clone() }), &[][..])
            }
            None => (None, &[][..]),
        };
        message.iter().for_each(|message| frame::append(frames, message));
        for part in bytes.chunks(self.pacer.part_bytes()).chain(bytes.is_empty().then_some(bytes)) {
            self.pacer.admit(part.len()).await;
            frame::write_both(writer, frames, part).await?;
            frames.clear();
        }
        Ok(bytes.len())
    }

    fn encode_news(&self, frames: &mut Vec<u8>, batch: &Batch) -> anyhow::Result<()> {
        let asked = batch.piece.iter().filter(|request| request.hashes);
        for number in
            batch.pages.clone().chain(asked.map(|request| self.book.page_number(request.piece)))
        {
            let page = self.book.page(number).context("a held piece has no hash")?.clone();
            frame::append(frames, &ToTaker::Hashes { number, page });
        }
        if !batch.have.is_empty() {
            frame::append(frames, &ToTaker::Have { runs: batch.have.clone() });
        }
        batch.offers.iter().for_each(|&piece| frame::append(frames, &ToTaker::Offer { piece }));
        if batch.seal {
            let seal = self.book.seal().context("a seal was announced before it came")?.clone();
            frame::append(frames, &ToTaker::Seal { seal });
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
    piece: Vec<u8>,
    squeezer: Squeezer,
}
