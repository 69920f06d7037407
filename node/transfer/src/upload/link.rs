//! The uploading end of one link: writes batches, and the hashes that its downloader has asked for.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use bytes::Bytes;
use covey_base::frame;
use covey_chunking::Compressor;
use covey_link::{Link, TrafficHints};
use covey_swarm::{
    Batch, DownloaderKind, HashBook, LinkId, MAX_MESSAGE_BYTES, Request, Signatures, Subscription,
    ToDownloader, ToUploader,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};

use crate::link_end::LinkEnd;
use crate::piece_cache::PieceCache;
use crate::rate_limit::RateLimit;

/// A link this slow may be behind a shaper, and has processor time to spare for small writes.
const SLOW_BYTES_PER_SECOND: f64 = 4e6;
/// Bounds the time that a piece waits behind hashes.
const PAGES_PER_WRITE: usize = 32;

pub(crate) enum UploadEvent {
    Opened,
    Message(ToUploader),
    /// The downloader waits for a page of which this bridge has only the summary.
    NeedsPage(u32),
    Sent,
    Ended(LinkEnd),
}

/// A batch, and the encoded answer to its request unless that is to come from the piece cache.
pub(super) type Outgoing = (Batch, Option<Bytes>);

/// What all the uploading links of one transfer share.
pub(super) struct UploadContext {
    pub(super) book: Arc<HashBook>,
    /// Changes when the book has gained a page or a summary.
    pub(super) book_changed: watch::Sender<()>,
    /// `None` at a bridge, which supplies each answer along with its batch.
    pub(super) cache: Option<Arc<PieceCache>>,
    pub(super) rate_limit: RateLimit,
    pub(super) events: mpsc::Sender<(LinkId, UploadEvent)>,
}

struct Writer<'a, W> {
    context: &'a UploadContext,
    id: LinkId,
    stream: W,
    hints: Arc<TrafficHints>,
    takes: Signatures,
    is_to_bridge: bool,
    subscription: Subscription,
    book_changed: watch::Receiver<()>,
    frames: Vec<u8>,
    compressor: Compressor,
    began: Instant,
    sent_bytes: usize,
}

impl UploadContext {
    pub(super) async fn run_link(
        &self,
        id: LinkId,
        link: Link,
        kind: DownloaderKind,
        batches: mpsc::Receiver<Outgoing>,
    ) -> Result<Infallible, LinkEnd> {
        let takes = match link.is_payload_version_1() {
            true => Signatures::OfPages,
            false => Signatures::OfPagesAndSummaries,
        };
        let (stream, hints) = link.into_bulk()?;
        let (reader, stream) = tokio::io::split(stream);
        let mut writer = Writer {
            context: self,
            id,
            stream,
            hints,
            takes,
            is_to_bridge: kind != DownloaderKind::Host,
            subscription: Subscription::new(kind, takes),
            book_changed: self.book_changed.subscribe(),
            frames: Vec::new(),
            compressor: Compressor::default(),
            began: Instant::now(),
            sent_bytes: 0,
        };
        let (to_writer, about_hashes) = mpsc::channel(64);
        self.emit(id, UploadEvent::Opened).await?;
        tokio::select! {
            end = self.read(id, reader, to_writer) => end,
            end = writer.run(batches, about_hashes) => end,
        }
    }

    pub(super) async fn emit(&self, id: LinkId, event: UploadEvent) -> Result<(), LinkEnd> {
        self.events.send((id, event)).await.map_err(|_| LinkEnd::Closed)
    }

    async fn read(
        &self,
        id: LinkId,
        mut reader: impl AsyncRead + Unpin,
        to_writer: mpsc::Sender<ToUploader>,
    ) -> Result<Infallible, LinkEnd> {
        loop {
            let message = frame::read(&mut reader, MAX_MESSAGE_BYTES).await?;
            if let ToUploader::Subscribe | ToUploader::Expand { .. } = message {
                to_writer.send(message).await.map_err(|_| LinkEnd::Closed)?;
                continue;
            }
            // A bridge thus fetches the page beside the piece, and not a round trip after it.
            if let ToUploader::Request(Request { piece, hashes: true, .. }) = message {
                self.report_need(id, self.book.page_number(piece)).await?;
            }
            self.emit(id, UploadEvent::Message(message)).await?;
        }
    }

    async fn report_need(&self, id: LinkId, page: u32) -> Result<(), LinkEnd> {
        let is_bridge = self.cache.is_none();
        if is_bridge && self.book.unexpanded(page).is_some() {
            self.emit(id, UploadEvent::NeedsPage(page)).await?;
        }
        Ok(())
    }
}

impl<W: AsyncWrite + Unpin> Writer<'_, W> {
    async fn run(
        &mut self,
        mut batches: mpsc::Receiver<Outgoing>,
        mut about_hashes: mpsc::Receiver<ToUploader>,
    ) -> Result<Infallible, LinkEnd> {
        loop {
            let has_more_hashes = self.write_hashes().await?;
            let awaits_hashes = self.subscription.awaited().next().is_some();
            tokio::select! {
                biased;
                Some(message) = about_hashes.recv() => match message {
                    ToUploader::Expand { from, until } => self.subscription.expand(from..until)?,
                    _ => self.subscription.subscribe(),
                },
                outgoing = batches.recv() => {
                    self.write_batch(outgoing.ok_or(LinkEnd::Closed)?).await?;
                    self.context.emit(self.id, UploadEvent::Sent).await?;
                }
                () = async {}, if has_more_hashes => {}
                _ = self.book_changed.changed(), if awaits_hashes => {}
            }
        }
    }

    /// Writes some of what the subscription has, and returns whether it may have more.
    async fn write_hashes(&mut self) -> Result<bool, LinkEnd> {
        self.book_changed.mark_unchanged();
        self.frames.clear();
        let messages = std::iter::from_fn(|| self.subscription.poll_message(&self.context.book));
        let append = |message| frame::append(&mut self.frames, &message);
        let count = messages.take(PAGES_PER_WRITE).map(append).count();
        if count > 0 {
            frame::write_bytes(&mut self.stream, &self.frames).await?;
        }
        for page in self.subscription.awaited() {
            self.context.report_need(self.id, page).await?;
        }
        Ok(count == PAGES_PER_WRITE)
    }

    async fn write_batch(&mut self, (batch, answer): Outgoing) -> Result<(), LinkEnd> {
        let UploadContext { book, cache, rate_limit, .. } = self.context;
        self.frames.clear();
        if let Some(Request { piece, hashes: true, .. }) = batch.piece {
            let page = self.wait_for_page(book.page_number(piece)).await?;
            frame::append(&mut self.frames, &page);
        }
        self.append_announcements(&batch).map_err(LinkEnd::File)?;
        let mut bytes = answer.as_deref().unwrap_or_default();
        let served;
        let mut plain;
        if let Some(Request { piece, form, .. }) = batch.piece.filter(|_| answer.is_none()) {
            let cache =
                cache.as_ref().context("the cache has lost a piece").map_err(LinkEnd::File)?;
            let total_bytes = (self.sent_bytes + cache.store.length(piece)) as f64;
            let slow_bytes = SLOW_BYTES_PER_SECOND * self.began.elapsed().as_secs_f64();
            self.hints.set_small_bursts(total_bytes < slow_bytes);
            plain = cache.buffers.take();
            served = cache.serve(piece, &form, &mut plain, &mut self.compressor)?;
            let head;
            (head, bytes) = match book.payload_key().filter(|_| self.is_to_bridge) {
                Some(key) => (served.encrypt(key, piece, &form, &mut plain), &plain[..]),
                None => served.on_the_wire(piece, &plain),
            };
            frame::append(&mut self.frames, &head);
        }
        for part in bytes.chunks(rate_limit.part_bytes()).chain(bytes.is_empty().then_some(bytes)) {
            rate_limit.admit(part.len()).await;
            frame::write_both(&mut self.stream, &self.frames, part).await?;
            self.frames.clear();
        }
        self.sent_bytes += bytes.len();
        Ok(())
    }

    /// Only a bridge can hold a piece before it has the piece's page.
    async fn wait_for_page(&mut self, page: u32) -> Result<ToDownloader, LinkEnd> {
        let book = &self.context.book;
        while book.unexpanded(page).is_some() {
            self.context.report_need(self.id, page).await?;
            _ = self.book_changed.changed().await;
        }
        book.page_message(page, self.takes).ok_or_else(|| {
            io::Error::other("it is too old to check the hashes that this host has").into()
        })
    }

    fn append_announcements(&mut self, batch: &Batch) -> anyhow::Result<()> {
        let frames = &mut self.frames;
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
            let trailer = self
                .context
                .book
                .trailer()
                .context("a trailer was announced before it came")?
                .clone();
            frame::append(frames, &ToDownloader::Trailer { trailer });
        }
        Ok(())
    }
}
