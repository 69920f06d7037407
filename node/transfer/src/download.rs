//! The downloading end of one link: requests pieces, verifies them and writes them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use covey_base::frame;
use covey_chunking::{PieceIndex, Recipe, expand};
use covey_link::{Link, TrafficHints};
use covey_swarm::{
    Content, EncryptedAnswer, Form, LinkId, MAX_MESSAGE_BYTES, Request, ToDownloader, ToUploader,
    UploaderKind, Violation,
};
use covey_types::Tag;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::{self, OwnedPermit};

use crate::buffer_pool::PooledBuffer;
use crate::error::TransferError;
use crate::link_end::LinkEnd;
use crate::piece_cache::{Cached, PieceCache, PieceSource};
use crate::rate_limit::RateLimit;
use crate::receive::PieceStore;

/// After this many pieces in a row have come uncompressed, peers are asked to leave them so.
const PLAIN_RUN: u32 = 8;

pub(crate) enum DownloadEvent {
    Opened {
        round_trip: Duration,
    },
    Have(Vec<(PieceIndex, u32)>),
    Offer(PieceIndex),
    Distance(Duration),
    /// The book has gained a page or a summary.
    Page,
    Piece {
        piece: PieceIndex,
        stored: bool,
    },
    Trailer,
    Ended(LinkEnd),
}

/// What all the downloading links of one transfer share.
pub(crate) struct DownloadContext {
    pub(crate) store: Arc<PieceStore>,
    pub(crate) cache: Arc<PieceCache>,
    pub(crate) rate_limit: RateLimit,
    pub(crate) events: mpsc::Sender<(LinkId, DownloadEvent)>,
    pub(crate) received_bytes: AtomicU64,
    /// The part of `received_bytes` that came from other hosts, and not from the source.
    pub(crate) peer_bytes: AtomicU64,
    pub(crate) plain_run: AtomicU32,
}

/// Reserved room for a piece's event. The link may end at any wait, and a piece that has been
/// written must be reported.
type Slot = OwnedPermit<(LinkId, DownloadEvent)>;

/// A request that has been sent. `rebuilt` is the piece without its `Form::Ranges`.
struct InFlight {
    piece: PieceIndex,
    form: Form,
    rebuilt: Vec<u8>,
}

/// What an uploader says of the bytes that follow.
struct PieceHeader {
    piece: PieceIndex,
    wire_bytes: usize,
    is_compressed: bool,
    encrypted: Option<(EncryptedAnswer, Tag)>,
}

struct DownloadLink<'a> {
    context: &'a DownloadContext,
    id: LinkId,
    is_from_peer: bool,
    /// The requests that have been sent, in the order in which their answers must come.
    in_flight: Mutex<VecDeque<InFlight>>,
    /// Second requests, for what a recipe left missing. Each follows the answer to an earlier
    /// request, which bounds this queue.
    again: mpsc::UnboundedSender<InFlight>,
}

impl DownloadContext {
    pub(crate) async fn run_link(
        &self,
        id: LinkId,
        kind: UploaderKind,
        link: Link,
        outgoing: mpsc::Receiver<ToUploader>,
    ) -> Result<Infallible, LinkEnd> {
        self.emit(id, DownloadEvent::Opened { round_trip: link.round_trip() }).await?;
        let (stream, hints) = link.into_bulk()?;
        let (reader, writer) = tokio::io::split(stream);
        let (again, follow_ups) = mpsc::unbounded_channel();
        let download = DownloadLink {
            context: self,
            id,
            is_from_peer: matches!(kind, UploaderKind::Peer),
            in_flight: Mutex::default(),
            again,
        };
        tokio::select! {
            biased;
            end = download.write(writer, kind, outgoing, follow_ups, &hints) => end,
            end = download.read(reader) => end,
        }
    }

    pub(crate) async fn emit(&self, id: LinkId, event: DownloadEvent) -> Result<(), LinkEnd> {
        self.events.send((id, event)).await.map_err(|_| LinkEnd::Closed)
    }

    async fn slot(&self) -> Result<Slot, LinkEnd> {
        self.events.clone().reserve_owned().await.map_err(|_| LinkEnd::Closed)
    }

    /// Verifies and writes a piece that came whole, and caches it for the peers that will ask for it.
    fn store(
        &self,
        piece: PieceIndex,
        bytes: PooledBuffer,
        compressed: Option<Vec<u8>>,
    ) -> Result<DownloadEvent, LinkEnd> {
        let Self { store, cache, peer_bytes, .. } = self;
        // A copy that comes late may be of a piece whose hash a stream has forgotten.
        if store.has(piece) {
            return Ok(DownloadEvent::Piece { piece, stored: false });
        }
        let is_in_swarm = peer_bytes.load(Relaxed) > 0;
        let stored = store.write(&store.verify(piece, &bytes)?).map_err(LinkEnd::File)?;
        match compressed {
            _ if !stored => {}
            Some(compressed) => cache.keep(piece, Cached::Compressed(compressed.into())),
            None => {
                cache.note_plain(piece);
                if store.segments(piece).len() > 1 {
                    cache.keep(piece, Cached::Plain(Bytes::copy_from_slice(&bytes)));
                } else if is_in_swarm && 2 * bytes.len() > bytes.capacity() {
                    cache.keep(piece, Cached::Plain(Bytes::from_owner(bytes)));
                }
            }
        }
        Ok(DownloadEvent::Piece { piece, stored })
    }

    fn form_for(&self, piece: PieceIndex, kind: UploaderKind) -> Form {
        match self.store.target_of(piece) {
            Some(target) if target.wants_recipe(piece) => Form::Recipe,
            _ if kind == UploaderKind::Peer
                && self.plain_run.load(Relaxed) >= PLAIN_RUN
                && !piece.is_multiple_of(PLAIN_RUN) =>
            {
                Form::Plain
            }
            _ => Form::Any,
        }
    }
}

impl DownloadLink<'_> {
    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        kind: UploaderKind,
        mut outgoing: mpsc::Receiver<ToUploader>,
        mut follow_ups: mpsc::UnboundedReceiver<InFlight>,
        hints: &TrafficHints,
    ) -> Result<Infallible, LinkEnd> {
        let store = &self.context.store;
        let book = &self.context.store.book;
        let mut messages = Vec::new();
        let mut buffer = Vec::new();
        let mut page_asked_with = None;
        loop {
            tokio::select! {
                count = outgoing.recv_many(&mut messages, usize::MAX) => if count == 0 {
                    return Err(LinkEnd::Closed);
                },
                Some(in_flight) = follow_ups.recv() => {
                    let request = Request { piece: in_flight.piece, form: in_flight.form.clone(), ..Request::default() };
                    frame::append(&mut buffer, &ToUploader::Request(request));
                    self.in_flight().push_back(in_flight);
                }
            }
            for mut message in messages.drain(..) {
                if let ToUploader::Request(Request { piece, hashes, form, .. }) = &mut message {
                    let page = Some(book.page_number(*piece));
                    *hashes = book.hash(*piece).is_none()
                        && std::mem::replace(&mut page_asked_with, page) != page;
                    *form = self.context.form_for(*piece, kind);
                    let mut in_flight = self.in_flight();
                    // If an earlier piece were half read, the low-water mark would hold back the
                    // rest of it.
                    if in_flight.is_empty() && *form == Form::Plain {
                        hints.expect_reply(store.length(*piece));
                    }
                    in_flight.push_back(InFlight {
                        piece: *piece,
                        form: form.clone(),
                        rebuilt: Vec::new(),
                    });
                }
                frame::append(&mut buffer, &message);
            }
            frame::write_bytes(&mut writer, &buffer).await?;
            buffer.clear();
        }
    }

    async fn read(&self, mut reader: impl AsyncRead + Unpin) -> Result<Infallible, LinkEnd> {
        let book = &self.context.store.book;
        loop {
            let event = match frame::read(&mut reader, MAX_MESSAGE_BYTES).await? {
                ToDownloader::Have { runs } => DownloadEvent::Have(runs),
                ToDownloader::Offer { piece } => DownloadEvent::Offer(piece),
                ToDownloader::Distance { ms } => {
                    DownloadEvent::Distance(Duration::from_millis(ms.into()))
                }
                ToDownloader::Trailer { trailer } => {
                    book.add_trailer(trailer).map(|()| DownloadEvent::Trailer)?
                }
                ToDownloader::Hashes { number, page } if !book.has_page(number) => {
                    book.add_page(page).map(|()| DownloadEvent::Page)?
                }
                ToDownloader::ProvedHashes(page) => {
                    book.add_proved_page(page).map(|()| DownloadEvent::Page)?
                }
                ToDownloader::Summary { summary } => {
                    book.add_summary(summary).map(|()| DownloadEvent::Page)?
                }
                ToDownloader::Hashes { .. } | ToDownloader::Unknown => continue,
                ToDownloader::Piece { piece, length, is_compressed } => {
                    self.read_piece(
                        &mut reader,
                        PieceHeader {
                            piece,
                            wire_bytes: length as usize,
                            is_compressed,
                            encrypted: None,
                        },
                    )
                    .await?;
                    continue;
                }
                ToDownloader::Encrypted { answer, tag } => {
                    self.read_encrypted(&mut reader, answer, tag).await?;
                    continue;
                }
                ToDownloader::Recipe { piece, recipe } => {
                    self.handle_recipe(piece, &recipe).await?;
                    continue;
                }
            };
            self.context.emit(self.id, event).await?;
        }
    }

    async fn read_encrypted(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        answer: EncryptedAnswer,
        tag: Tag,
    ) -> Result<(), LinkEnd> {
        let EncryptedAnswer { piece, length, content, is_compressed } = answer;
        let wire_bytes = length as usize;
        if content == Content::Recipe {
            let mut bytes = vec![0; wire_bytes.min(MAX_MESSAGE_BYTES)];
            frame::read_bytes(reader, &mut bytes).await?;
            self.decrypt(answer, &tag, &mut bytes)?;
            return self.handle_recipe(piece, &frame::decode(&bytes)?).await;
        }
        if content == Content::WholePiece
            && let Some(InFlight { form: form @ Form::Ranges(_), .. }) =
                self.in_flight().front_mut()
        {
            *form = Form::Any;
        }
        let encrypted = Some((answer, tag));
        self.read_piece(reader, PieceHeader { piece, wire_bytes, is_compressed, encrypted }).await
    }

    fn decrypt(
        &self,
        answer: EncryptedAnswer,
        tag: &Tag,
        bytes: &mut [u8],
    ) -> Result<(), Violation> {
        let key = self.context.store.book.payload_key();
        let is_genuine = key.is_some_and(|key| key.decrypt(&answer.context(), bytes, tag));
        if is_genuine { Ok(()) } else { Err(Violation::Garbled(answer.piece)) }
    }

    async fn read_piece(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        PieceHeader { piece, wire_bytes, is_compressed, encrypted }: PieceHeader,
    ) -> Result<(), LinkEnd> {
        let DownloadContext { store, plain_run, .. } = self.context;
        let length = match self
            .in_flight()
            .front()
            .filter(|in_flight| in_flight.piece == piece)
            .map(|in_flight| &in_flight.form)
        {
            Some(Form::Any | Form::Plain) => store.length(piece),
            Some(Form::Ranges(ranges)) => ranges.iter().map(|&(_, length)| length as usize).sum(),
            Some(Form::Recipe) | None => return Err(Violation::NotRequested(piece).into()),
        };
        if wire_bytes == 0 && length > 0 && !self.is_from_peer {
            return self.handle_expired(piece).await;
        }
        if wire_bytes > length || (wire_bytes < length && !is_compressed) {
            return Err(Violation::Garbled(piece).into());
        }
        let mut buffer = self.context.cache.buffers.take();
        buffer.resize(length, 0);
        let mut wire = vec![0; if is_compressed { wire_bytes } else { 0 }];
        let received: &mut [u8] = if is_compressed { &mut wire } else { &mut buffer };
        self.read_paced(reader, piece, received).await?;
        if let Some((answer, tag)) = encrypted {
            self.decrypt(answer, &tag, received)?;
        }
        if is_compressed && !expand(&wire, &mut buffer) {
            return Err(Violation::Garbled(piece).into());
        }
        let Some(InFlight { form, mut rebuilt, .. }) = self.in_flight().pop_front() else {
            return Ok(());
        };
        if let Form::Ranges(ranges) = form {
            let mut rest = &buffer[..];
            for (start, length) in ranges {
                let bytes = rest.split_off(..length as usize).unwrap_or_default();
                rebuilt[start as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            return self.finish_rebuilt(piece, rebuilt, length).await;
        }
        match (is_compressed, form) {
            (true, _) => plain_run.store(0, Relaxed),
            (false, Form::Any) => _ = plain_run.fetch_add(1, Relaxed),
            (false, _) => {}
        }
        let slot = self.context.slot().await?;
        slot.send((self.id, self.context.store(piece, buffer, is_compressed.then_some(wire))?));
        Ok(())
    }

    /// The source has let a piece go, which it does once every host that it waits for has it.
    async fn handle_expired(&self, piece: PieceIndex) -> Result<(), LinkEnd> {
        self.in_flight().pop_front();
        if !self.context.store.has(piece) {
            let message =
                "this host has fallen behind, and the source no longer holds what it lacks";
            return Err(LinkEnd::File(TransferError::Stalled(message.into()).into()));
        }
        self.context.emit(self.id, DownloadEvent::Piece { piece, stored: false }).await
    }

    async fn handle_recipe(&self, piece: PieceIndex, recipe: &Recipe) -> Result<(), LinkEnd> {
        let store = &self.context.store;
        let asked = self
            .in_flight()
            .pop_front_if(|in_flight| in_flight.piece == piece && in_flight.form == Form::Recipe);
        let target = asked.and(store.target_of(piece)).ok_or(Violation::NotRequested(piece))?;
        self.count(recipe.wire_bytes());
        let slot = self.context.slot().await?;
        if store.has(piece) || target.compare(piece, recipe) {
            slot.send((self.id, DownloadEvent::Piece { piece, stored: store.claim(piece) }));
            return Ok(());
        }
        drop(slot);
        let mut rebuilt = vec![0; store.length(piece)];
        match target.rebuild(piece, recipe, &mut rebuilt) {
            missing if missing.is_empty() => self.finish_rebuilt(piece, rebuilt, 0).await,
            missing => self.ask_again(piece, missing, rebuilt),
        }
    }

    /// Verifies and writes a rebuilt piece. If it fails its hash and has any local bytes, those may
    /// be at fault and not the uploader, so the whole piece is requested.
    async fn finish_rebuilt(
        &self,
        piece: PieceIndex,
        rebuilt: Vec<u8>,
        fetched_bytes: usize,
    ) -> Result<(), LinkEnd> {
        let slot = self.context.slot().await?;
        let store = &self.context.store;
        match store.verify(piece, &rebuilt) {
            _ if store.has(piece) => {
                slot.send((self.id, DownloadEvent::Piece { piece, stored: false }));
                Ok(())
            }
            Err(Violation::BadPiece(_)) if fetched_bytes < rebuilt.len() => {
                self.ask_again(piece, vec![(0, rebuilt.len() as u32)], rebuilt)
            }
            verified => {
                let stored = store.write(&verified?).map_err(LinkEnd::File)?;
                slot.send((self.id, DownloadEvent::Piece { piece, stored }));
                Ok(())
            }
        }
    }

    fn ask_again(
        &self,
        piece: PieceIndex,
        ranges: Vec<(u32, u32)>,
        rebuilt: Vec<u8>,
    ) -> Result<(), LinkEnd> {
        self.again
            .send(InFlight { piece, form: Form::Ranges(ranges), rebuilt })
            .map_err(|_| LinkEnd::Closed)
    }

    async fn read_paced(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        piece: PieceIndex,
        bytes: &mut [u8],
    ) -> Result<(), LinkEnd> {
        let DownloadContext { rate_limit, store, .. } = self.context;
        for part in bytes.chunks_mut(if rate_limit.is_free() {
            usize::MAX
        } else {
            rate_limit.part_bytes()
        }) {
            frame::read_bytes(reader, part).await?;
            self.count(if store.is_data(piece) { part.len() } else { 0 });
            rate_limit.admit(part.len()).await;
        }
        Ok(())
    }

    fn count(&self, bytes: usize) {
        self.context.received_bytes.fetch_add(bytes as u64, Relaxed);
        if self.is_from_peer {
            self.context.peer_bytes.fetch_add(bytes as u64, Relaxed);
        }
    }

    fn in_flight(&self) -> MutexGuard<'_, VecDeque<InFlight>> {
        self.in_flight.lock().expect("only the link's own task takes it")
    }
}
