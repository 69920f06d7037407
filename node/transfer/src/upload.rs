//! The uploading ends of links, on a host, at a bridge or at the source.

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
use crate::piece_cache::PieceCache;
use crate::rate_limit::RateLimit;

/// Five times what the tracker gives a host, and all that it gives the source.
const MAX_DOWNLOADERS: usize = 32;

/// A link this slow may be behind a shaper, and has processor time to spare for small writes.
const SLOW_BYTES_PER_SECOND: f64 = 4e6;

pub(crate) enum UploadEvent {
    Opened,
    Message(ToUploader),
    Sent,
    Ended(LinkEnd),
}

/// Connects a [`Serve`] to a task for each of its downloaders.
pub(crate) struct Downloaders<S> {
    pub(crate) serve: S,
    pub(crate) events: mpsc::Receiver<(LinkId, UploadEvent)>,
    shared: Arc<Shared>,
    links: BTreeMap<LinkId, Downloader>,
    banned: Vec<HostId>,
    next_link: u32,
}

struct Shared {
    book: Arc<HashBook>,
    /// `None` at a bridge, which supplies each answer along with its batch.
    cache: Option<Arc<PieceCache>>,
    rate_limit: RateLimit,
    events: mpsc::Sender<(LinkId, UploadEvent)>,
}

/// A relay may download twice from one uploader: as a host, and as a bridge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DownloaderId {
    pub(crate) host: HostId,
    kind: DownloaderKind,
}

impl DownloaderId {
    pub(crate) fn host(host: HostId) -> Self {
        Self { host, kind: DownloaderKind::Host }
    }
}

/// A batch, and the encoded answer to its request unless that is to come from the piece cache.
type Outgoing = (Batch, Option<Bytes>);

struct Downloader {
    who: DownloaderId,
    batches: mpsc::Sender<Outgoing>,
    task: AbortHandle,
}

impl<S: Serve> Downloaders<S> {
    pub(crate) fn new(
        serve: S,
        book: Arc<HashBook>,
        cache: Option<Arc<PieceCache>>,
        rate_limit: RateLimit,
    ) -> Self {
        let (sender, events) = mpsc::channel(256);
        let shared = Arc::new(Shared { book, cache, rate_limit, events: sender });
        Self { serve, events, shared, links: BTreeMap::new(), banned: Vec::new(), next_link: 0 }
    }

    fn uploads_to(&self, host: HostId) -> bool {
        self.links.values().any(|downloader| downloader.who == DownloaderId::host(host))
    }

    /// Dials a downloader and uploads to it. A host that already has a link keeps that one. A
    /// bridge always gets a new link, since its older one may be dead.
    pub(crate) fn dial(
        &mut self,
        identity: &Arc<Identity>,
        peer: Peer,
        hello: PayloadHello,
    ) -> Result<(), FromEndpoint> {
        let is_bridge = matches!(hello, PayloadHello::UploadToBridge { .. });
        let kind = if is_bridge { DownloaderKind::Bridge } else { DownloaderKind::Host };
        let who = DownloaderId { host: peer.id, kind };
        let identity = identity.clone();
        let has_link = !is_bridge && self.uploads_to(peer.id);
        let open = async move { crate::dial(&identity, &peer, &hello).await };
        if has_link || self.add(who, open) {
            Ok(())
        } else {
            Err(loss(who, "it is uploading to too many hosts"))
        }
    }

    /// Uploads to a downloader over the link that `open` gives, in place of any older link. Returns
    /// false if the downloader is banned, or there is no room for it.
    pub(crate) fn add(
        &mut self,
        who: DownloaderId,
        open: impl Future<Output = Result<Link, LinkEnd>> + Send + 'static,
    ) -> bool {
        if let Some((&older, _)) = self.links.iter().find(|(_, downloader)| downloader.who == who) {
            self.close(older);
        }
        let hosts =
            self.links.values().filter(|downloader| downloader.who.kind == DownloaderKind::Host);
        if self.banned.contains(&who.host)
            || (who.kind == DownloaderKind::Host && hosts.count() >= MAX_DOWNLOADERS)
        {
            return false;
        }
        self.next_link += 1;
        let id = LinkId(self.next_link);
        let shared = self.shared.clone();
        let (batches, queue) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            let Err(end) = async { shared.upload(id, open.await?, queue).await }.await;
            _ = shared.emit(id, UploadEvent::Ended(end)).await;
        });
        self.links.insert(id, Downloader { who, batches, task: task.abort_handle() });
        true
    }

    /// Closes and refuses the links of a revoked host, whose ticket may still be valid for minutes.
    pub(crate) fn ban_peer(&mut self, host: HostId) {
        if !self.banned.contains(&host) {
            self.banned.push(host);
        }
        let links = self.links.iter().filter(|(_, downloader)| downloader.who.host == host);
        for id in Vec::from_iter(links.map(|(&id, _)| id)) {
            self.close(id);
        }
    }

    /// Gives the downloader and the cause, if the event ends its link.
    pub(crate) fn handle(
        &mut self,
        now: Time,
        id: LinkId,
        event: UploadEvent,
    ) -> Option<(DownloaderId, LinkEnd)> {
        let who = self.links.get(&id)?.who;
        let result = match event {
            UploadEvent::Opened => {
                self.serve.handle_downloader(now, id, who.kind);
                Ok(())
            }
            UploadEvent::Message(message) => {
                self.serve.handle_message(now, id, message).map_err(Into::into)
            }
            UploadEvent::Sent => {
                self.serve.handle_sent(now, id);
                Ok(())
            }
            UploadEvent::Ended(end) => Err(end),
        };
        let end = result.err()?;
        self.close(id);
        Some((who, end))
    }

    /// Gives each idle link what it should write next.
    pub(crate) fn flush(&mut self) {
        self.flush_with(|_, _| None);
    }

    /// Like [`Self::flush`], with answers from `answer`. A link is ended if neither `answer` nor
    /// the piece cache can meet its request.
    pub(crate) fn flush_with(&mut self, mut answer: impl FnMut(&mut S, &Request) -> Option<Bytes>) {
        while let Some((id, batch)) = self.serve.poll_batch() {
            let answer = batch.piece.as_ref().and_then(|request| answer(&mut self.serve, request));
            // This fails only for a link that has ended, whose event is on its way.
            _ = self.links[&id].batches.try_send((batch, answer));
        }
    }

    fn close(&mut self, id: LinkId) {
        if let Some(downloader) = self.links.remove(&id) {
            downloader.task.abort();
        }
        self.serve.handle_closed(id);
    }
}

/// What the master is told of a link that has ended.
pub(crate) fn loss(
    DownloaderId { host, kind }: DownloaderId,
    error: impl ToString,
) -> FromEndpoint {
    match kind {
        DownloaderKind::Host => FromEndpoint::DownloaderLost { host, error: error.to_string() },
        DownloaderKind::Bridge => FromEndpoint::BridgeLost { host, error: error.to_string() },
    }
}

impl Shared {
    async fn upload(
        &self,
        id: LinkId,
        link: Link,
        mut batches: mpsc::Receiver<Outgoing>,
    ) -> Result<Infallible, LinkEnd> {
        let (stream, hints) = link.into_bulk()?;
        let (mut reader, mut writer) = tokio::io::split(stream);
        self.emit(id, UploadEvent::Opened).await?;
        let read = async {
            loop {
                let message = frame::read(&mut reader, MAX_MESSAGE_BYTES).await?;
                self.emit(id, UploadEvent::Message(message)).await?;
            }
        };
        let write = async {
            let mut buffer = Buffer::default();
            let began = Instant::now();
            let mut sent_bytes = 0.0;
            while let Some((batch, answer)) = batches.recv().await {
                if let Some((request, cache)) = batch.piece.as_ref().zip(self.cache.as_ref()) {
                    let total = sent_bytes + cache.store.length(request.piece) as f64;
                    let slow = total < SLOW_BYTES_PER_SECOND * began.elapsed().as_secs_f64();
                    hints.set_small_bursts(slow);
                }
                sent_bytes += self.write(&mut writer, &mut buffer, (batch, answer)).await? as f64;
                self.emit(id, UploadEvent::Sent).await?;
            }
            Err(LinkEnd::Closed)
        };
        tokio::select! { end = read => end, end = write => end }
    }

    async fn write(
        &self,
        writer: &mut (impl AsyncWrite + Unpin),
        buffer: &mut Buffer,
        (batch, answer): Outgoing,
    ) -> Result<usize, LinkEnd> {
        let Buffer { frames, piece: plain, compressor } = buffer;
        frames.clear();
        self.encode_announcements(frames, &batch).map_err(LinkEnd::File)?;
        let mut bytes = answer.as_deref().unwrap_or_default();
        let served;
        if let Some(Request { piece, form, .. }) = batch.piece.filter(|_| answer.is_none()) {
            let cache = self.cache.as_ref().context("the cache has lost a piece");
            served = cache.map_err(LinkEnd::File)?.serve(piece, &form, plain, compressor)?;
            let head;
            (head, bytes) = served.on_the_wire(piece, plain);
            frame::append(frames, &head);
        }
        for part in
            bytes.chunks(self.rate_limit.part_bytes()).chain(bytes.is_empty().then_some(bytes))
        {
            self.rate_limit.admit(part.len()).await;
            frame::write_both(writer, frames, part).await?;
            frames.clear();
        }
        Ok(bytes.len())
    }

    fn encode_announcements(&self, frames: &mut Vec<u8>, batch: &Batch) -> anyhow::Result<()> {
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
        for &piece in &batch.offers {
            frame::append(frames, &ToDownloader::Offer { piece });
        }
        if batch.trailer {
            let trailer =
                self.book.trailer().context("a trailer was announced before it came")?.clone();
            frame::append(frames, &ToDownloader::Trailer { trailer });
        }
        Ok(())
    }

    async fn emit(&self, id: LinkId, event: UploadEvent) -> Result<(), LinkEnd> {
        self.events.send((id, event)).await.map_err(|_| LinkEnd::Closed)
    }
}

#[derive(Default)]
struct Buffer {
    frames: Vec<u8>,
    piece: Vec<u8>,
    compressor: Compressor,
}
