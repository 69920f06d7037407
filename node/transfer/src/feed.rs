//! The feeding ends of links, on a host, at a bridge or at the source.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use bytes::Bytes;
use covey_base::frame;
use covey_chunking::Compressor;
use covey_link::Link;
use covey_pki::Identity;
use covey_swarm::{
    Batch, DownloaderKind, HashBook, LinkId, MAX_MESSAGE_BYTES, Request, Serve, Time, ToDownloader,
    ToUploader,
};
use covey_types::HostId;
use covey_wire::{FromEndpoint, PayloadHello, Peer};
use tokio::io::AsyncWrite;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::link_end::LinkEnd;
use crate::pace::Pacer;
use crate::shelf::PieceCache;

/// Five times what the tracker gives a host, and all that it gives the source.
const MAX_DOWNLOADERS: usize = 32;

/// A link this slow may be behind a shaper, and has processor time to spare for small writes.
const SLOW_BYTES_PER_SECOND: f64 = 4e6;

pub(crate) enum FeedEvent {
    Opened,
    Message(ToUploader),
    Sent,
    Ended(LinkEnd),
}

/// Connects a [`Serve`] to a task for each of its downloaders.
pub(crate) struct Downloaders<S> {
    pub(crate) serve: S,
    pub(crate) events: mpsc::Receiver<(LinkId, FeedEvent)>,
    shared: Arc<Shared>,
    links: BTreeMap<LinkId, Downloader>,
    shunned: Vec<HostId>,
    next_link: u32,
}

struct Shared {
    book: Arc<HashBook>,
    /// A bridge has none, and gives each answer with its batch.
    shelf: Option<Arc<PieceCache>>,
    pacer: Pacer,
    events: mpsc::Sender<(LinkId, FeedEvent)>,
}

/// A relay may be fed twice: as a host, and as a bridge.
pub(crate) type DownloaderId = (HostId, DownloaderKind);

/// With the answer to its request, as it goes on the wire, if that is not to come from the shelf.
type Parcel = (Batch, Option<Bytes>);

struct Downloader {
    who: DownloaderId,
    batches: mpsc::Sender<Parcel>,
    task: AbortHandle,
}

impl<S: Serve> Downloaders<S> {
    pub(crate) fn new(
        serve: S,
        book: Arc<HashBook>,
        shelf: Option<Arc<PieceCache>>,
        pacer: Pacer,
    ) -> Self {
        let (sender, events) = mpsc::channel(256);
        let shared = Arc::new(Shared { book, shelf, pacer, events: sender });
        Self { serve, events, shared, links: BTreeMap::new(), shunned: Vec::new(), next_link: 0 }
    }

    fn feeds(&self, host: HostId) -> bool {
        self.links.values().any(|downloader| downloader.who == (host, DownloaderKind::Host))
    }

    /// Dials and feeds a host, unless it is being fed, or else a bridge, whose older link may be dead.
    pub(crate) fn dial(
        &mut self,
        identity: &Arc<Identity>,
        peer: Peer,
        hello: PayloadHello,
    ) -> Result<(), FromEndpoint> {
        let is_bridge = matches!(hello, PayloadHello::UploadToBridge { .. });
        let who = (peer.id, if is_bridge { DownloaderKind::Bridge } else { DownloaderKind::Host });
        let (identity, is_fed) = (identity.clone(), !is_bridge && self.feeds(peer.id));
        let open = async move { crate::dial(&identity, &peer, &hello).await };
        (is_fed || self.add(who, open))
            .then_some(())
            .ok_or_else(|| loss(who, "it is feeding too many hosts"))
    }

    /// Feeds a downloader over the link that `open` gives, in place of any older one. Says whether there
    /// was room.
    pub(crate) fn add(
        &mut self,
        who: DownloaderId,
        open: impl Future<Output = Result<Link, LinkEnd>> + Send + 'static,
    ) -> bool {
        if let Some((&older, _)) = self.links.iter().find(|(_, downloader)| downloader.who == who) {
            self.close(older);
        }
        let hosts =
            self.links.values().filter(|downloader| downloader.who.1 == DownloaderKind::Host);
        if self.shunned.contains(&who.0)
            || (who.1 == DownloaderKind::Host && hosts.count() >= MAX_DOWNLOADERS)
        {
            return false;
        }
        self.next_link += 1;
        let (id, shared) = (LinkId(self.next_link), self.shared.clone());
        let (batches, queue) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            let Err(end) = async { shared.feed(id, open.await?, queue).await }.await;
            _ = shared.tell(id, FeedEvent::Ended(end)).await;
        });
        self.links.insert(id, Downloader { who, batches, task: task.abort_handle() });
        true
    }

    /// Its ticket may still be good for minutes.
    pub(crate) fn ban_peer(&mut self, host: HostId) {
        self.shunned.extend(Some(host).filter(|it| !self.shunned.contains(it)));
        let links = self.links.iter().filter(|(_, downloader)| downloader.who.0 == host);
        Vec::from_iter(links.map(|(&id, _)| id)).into_iter().for_each(|id| self.close(id));
    }

    /// Gives the downloader and the cause, if the event ends its link.
    pub(crate) fn handle(
        &mut self,
        now: Time,
        id: LinkId,
        event: FeedEvent,
    ) -> Option<(DownloaderId, LinkEnd)> {
        let who = self.links.get(&id)?.who;
        let result = match event {
            FeedEvent::Opened => {
                self.serve.handle_downloader(now, id, who.1);
                Ok(())
            }
            FeedEvent::Message(message) => {
                self.serve.handle_message(now, id, message).map_err(Into::into)
            }
            FeedEvent::Sent => {
                self.serve.handle_sent(now, id);
                Ok(())
            }
            FeedEvent::Ended(end) => Err(end),
        };
        let end = result.err()?;
        self.close(id);
        Some((who, end))
    }

    /// Gives each idle link what it should write next.
    pub(crate) fn flush(&mut self) {
        self.flush_with(|_, _| None);
    }

    /// A link whose request neither `answer` nor the shelf can meet is ended.
    pub(crate) fn flush_with(&mut self, mut answer: impl FnMut(&mut S, &Request) -> Option<Bytes>) {
        while let Some((id, batch)) = self.serve.poll_batch() {
            let answer = batch.piece.as_ref().and_then(|request| answer(&mut self.serve, request));
            // This fails only for a link that has ended, whose event is on its way.
            _ = self.links[&id].batches.try_send((batch, answer));
        }
    }

    fn close(&mut self, id: LinkId) {
        self.links.remove(&id).inspect(|downloader| downloader.task.abort());
        self.serve.handle_closed(id);
    }
}

/// What the master is told of a link that has ended.
pub(crate) fn loss((host, kind): DownloaderId, error: impl ToString) -> FromEndpoint {
    match kind {
        DownloaderKind::Host => FromEndpoint::DownloaderLost { host, error: error.to_string() },
        DownloaderKind::Bridge => FromEndpoint::BridgeLost { host, error: error.to_string() },
    }
}

impl Shared {
    async fn feed(
        &self,
        id: LinkId,
        link: Link,
        mut batches: mpsc::Receiver<Parcel>,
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
            while let Some((batch, answer)) = batches.recv().await {
                if let Some((request, shelf)) = batch.piece.as_ref().zip(self.shelf.as_ref()) {
                    let total = sent_bytes + shelf.store.length(request.piece) as f64;
                    let slow = total < SLOW_BYTES_PER_SECOND * began.elapsed().as_secs_f64();
                    hints.set_small_bursts(slow);
                }
                sent_bytes += self.write(&mut writer, &mut buffer, (batch, answer)).await? as f64;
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
        (batch, answer): Parcel,
    ) -> Result<usize, LinkEnd> {
        let Buffer { frames, piece: plain, compressor } = buffer;
        frames.clear();
        self.encode_news(frames, &batch).map_err(LinkEnd::File)?;
        let mut bytes = answer.as_deref().unwrap_or_default();
        let served;
        if let Some(Request { piece, form, .. }) = batch.piece.filter(|_| answer.is_none()) {
            let shelf = self.shelf.as_ref().context("the cache has lost a piece");
            served = shelf.map_err(LinkEnd::File)?.serve(piece, &form, plain, compressor)?;
            let head;
            (head, bytes) = served.on_the_wire(piece, plain);
            frame::append(frames, &head);
        }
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
            frame::append(frames, &ToDownloader::Hashes { number, page });
        }
        if let Some(distance) = batch.distance {
            frame::append(frames, &ToDownloader::Distance { ms: distance.as_millis() as u32 });
        }
        if !batch.have.is_empty() {
            frame::append(frames, &ToDownloader::Have { runs: batch.have.clone() });
        }
        batch
            .offers
            .iter()
            .for_each(|&piece| frame::append(frames, &ToDownloader::Offer { piece }));
        if batch.trailer {
            let trailer =
                self.book.trailer().context("a seal was announced before it came")?.clone();
            frame::append(frames, &ToDownloader::Trailer { trailer });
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
    compressor: Compressor,
}
