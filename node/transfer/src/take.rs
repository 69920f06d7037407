//! The taking end of one link: asks for pieces, verifies them and writes them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use covey_base::frame;
use covey_chunking::{PieceIndex, Recipe, expand};
use covey_link::{Link, TrafficHints};
use covey_swarm::{
    Form, LinkId, MAX_MESSAGE_BYTES, Request, ToDownloader, ToUploader, UploaderKind, Violation,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::{self, OwnedPermit};
use tokio::task::JoinHandle;

use crate::link_end::LinkEnd;
use crate::pace::Pacer;
use crate::receive::PieceStore;
use crate::shelf::{Kept, PieceCache, Store};

/// After this many pieces in a row have come uncompressed, peers are asked to leave them so.
const PLAIN_RUN: u32 = 8;
/// A lone link has pieces of this size stored on other threads, or one core would set its pace.
const ASIDE_BYTES: usize = 256 << 10;
/// Some are hashed while others are written.
const MAX_ASIDE: usize = 4;

pub(crate) enum TakeEvent {
    Opened { round_trip: Duration },
    Have(Vec<(PieceIndex, u32)>),
    Offer(PieceIndex),
    Distance(Duration),
    Page,
    Piece { piece: PieceIndex, stored: bool },
    Trailer,
    Ended(LinkEnd),
}

/// What all of one transfer's taking links share.
pub(crate) struct Intake {
    pub(crate) stock: Arc<PieceStore>,
    pub(crate) shelf: Arc<PieceCache>,
    pub(crate) pacer: Pacer,
    pub(crate) events: mpsc::Sender<(LinkId, TakeEvent)>,
    pub(crate) received_bytes: AtomicU64,
    /// The part of those that other hosts have sent.
    pub(crate) peer_bytes: AtomicU64,
    pub(crate) plain_run: AtomicU32,
    pub(crate) has_one_link: AtomicBool,
}

/// Room for a piece's report. The link may end at any wait, and a written piece must be reported.
type Slot = OwnedPermit<(LinkId, TakeEvent)>;

#[derive(Default)]
struct Buffers {
    next: Vec<u8>,
    /// Each comes back once its piece has been stored.
    aside: VecDeque<JoinHandle<Vec<u8>>>,
}

/// A request that has been sent. `rebuilt` is the piece without its `Form::Ranges`.
struct InFlight {
    piece: PieceIndex,
    form: Form,
    rebuilt: Vec<u8>,
}

struct Taking<'a> {
    intake: &'a Arc<Intake>,
    id: LinkId,
    is_from_peer: bool,
    /// In the order in which the answers must come.
    owed: Mutex<VecDeque<InFlight>>,
    /// Each follows an answer to an earlier request, which bounds this queue.
    again: mpsc::UnboundedSender<InFlight>,
}

impl Intake {
    pub(crate) async fn take(
        self: &Arc<Self>,
        id: LinkId,
        kind: UploaderKind,
        link: Link,
        outgoing: mpsc::Receiver<ToUploader>,
    ) -> Result<Infallible, LinkEnd> {
        self.tell(id, TakeEvent::Opened { round_trip: link.round_trip() }).await?;
        let (stream, hints) = link.into_bulk()?;
        let ((reader, writer), (again, follow_ups)) =
            (tokio::io::split(stream), mpsc::unbounded_channel());
        let taking = Taking {
            intake: self,
            id,
            is_from_peer: matches!(kind, UploaderKind::Peer),
            owed: Mutex::default(),
            again,
        };
        let mut buffers = Buffers::default();
        let end = tokio::select! {
            biased;
            end = taking.write(writer, kind, outgoing, follow_ups, &hints) => end,
            end = taking.read(reader, &mut buffers) => end,
        };
        // A liar must not be let off by hanging up first.
        for storing in buffers.aside {
            _ = storing.await;
        }
        end
    }

    pub(crate) async fn tell(&self, id: LinkId, event: TakeEvent) -> Result<(), LinkEnd> {
        self.events.send((id, event)).await.map_err(|_| LinkEnd::Closed)
    }

    async fn slot(&self) -> Result<Slot, LinkEnd> {
        self.events.clone().reserve_owned().await.map_err(|_| LinkEnd::Closed)
    }

    /// Verifies and writes a piece that came whole, and shelves it if it is dear to make again.
    fn store(
        &self,
        piece: PieceIndex,
        bytes: &[u8],
        compressed: Option<Vec<u8>>,
    ) -> Result<TakeEvent, LinkEnd> {
        let Self { stock, shelf, .. } = self;
        let stored = stock.write(&stock.verify(piece, bytes)?).map_err(LinkEnd::File)?;
        match compressed {
            _ if !stored => {}
            Some(compressed) => shelf.keep(piece, Kept::Compressed(compressed.into())),
            None => {
                shelf.note_plain(piece);
                if stock.segments(piece).len() > 1 {
                    shelf.keep(piece, Kept::Plain(Bytes::copy_from_slice(bytes)));
                }
            }
        }
        Ok(TakeEvent::Piece { piece, stored })
    }

    fn form_for(&self, piece: PieceIndex, kind: UploaderKind) -> Form {
        match self.stock.landing().filter(|_| self.stock.is_data(piece)) {
            Some(landing) if landing.wants_recipe(piece) => Form::Recipe,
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

impl Taking<'_> {
    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        kind: UploaderKind,
        mut outgoing: mpsc::Receiver<ToUploader>,
        mut follow_ups: mpsc::UnboundedReceiver<InFlight>,
        hints: &TrafficHints,
    ) -> Result<Infallible, LinkEnd> {
        let (stock, book) = (&self.intake.stock, &self.intake.stock.book);
        let (mut messages, mut buffer, mut page_asked_with) = (Vec::new(), Vec::new(), None);
        loop {
            tokio::select! {
                count = outgoing.recv_many(&mut messages, usize::MAX) => (count > 0).then_some(()).ok_or(LinkEnd::Closed)?,
                Some(owed) = follow_ups.recv() => {
                    let request = Request { piece: owed.piece, form: owed.form.clone(), ..Request::default() };
                    frame::append(&mut buffer, &ToUploader::Request(request));
                    self.owed().push_back(owed);
                }
            }
            for mut message in messages.drain(..) {
                if let ToUploader::Request(Request { piece, hashes, form, .. }) = &mut message {
                    let page = Some(book.page_number(*piece));
                    *hashes = book.hash(*piece).is_none()
                        && std::mem::replace(&mut page_asked_with, page) != page;
                    *form = self.intake.form_for(*piece, kind);
                    let mut owed = self.owed();
                    // With an earlier piece half read, the mark would hold back the rest of it.
                    if owed.is_empty() && *form == Form::Plain {
                        hints.expect_reply(stock.length(*piece));
                    }
                    owed.push_back(InFlight {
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

    async fn read(
        &self,
        mut reader: impl AsyncRead + Unpin,
        buffers: &mut Buffers,
    ) -> Result<Infallible, LinkEnd> {
        let book = &self.intake.stock.book;
        loop {
            let event = match frame::read(&mut reader, MAX_MESSAGE_BYTES).await? {
                ToDownloader::Have { runs } => TakeEvent::Have(runs),
                ToDownloader::Offer { piece } => TakeEvent::Offer(piece),
                ToDownloader::Distance { ms } => {
                    TakeEvent::Distance(Duration::from_millis(ms.into()))
                }
                ToDownloader::Trailer { trailer } => {
                    book.add_trailer(trailer).map(|()| TakeEvent::Trailer)?
                }
                ToDownloader::Hashes { number, page } if book.page(number).is_none() => {
                    book.add_page(page).map(|()| TakeEvent::Page)?
                }
                ToDownloader::Hashes { .. } | ToDownloader::Unknown => continue,
                ToDownloader::Piece { piece, length, is_compressed } => {
                    self.read_piece(&mut reader, piece, (length as usize, is_compressed), buffers)
                        .await?;
                    continue;
                }
                ToDownloader::Recipe { piece, recipe } => {
                    self.handle_recipe(piece, &recipe).await?;
                    continue;
                }
            };
            self.intake.tell(self.id, event).await?;
        }
    }

    async fn read_piece(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        piece: PieceIndex,
        (wire_bytes, is_compressed): (usize, bool),
        Buffers { next: buffer, aside }: &mut Buffers,
    ) -> Result<(), LinkEnd> {
        let Intake { stock, plain_run, has_one_link, .. } = &**self.intake;
        let length =
            match self.owed().front().filter(|owed| owed.piece == piece).map(|owed| &owed.form) {
                Some(Form::Any | Form::Plain) => stock.length(piece),
                Some(Form::Ranges(ranges)) => {
                    ranges.iter().map(|&(_, length)| length as usize).sum()
                }
                Some(Form::Recipe) | None => return Err(Violation::NotRequested(piece).into()),
            };
        if wire_bytes > length || (wire_bytes < length && !is_compressed) {
            return Err(Violation::Garbled(piece).into());
        }
        buffer.resize(length, 0);
        let mut wire = vec![0; if is_compressed { wire_bytes } else { 0 }];
        self.read_paced(reader, piece, if is_compressed { &mut wire } else { buffer }).await?;
        if is_compressed && !expand(&wire, buffer) {
            return Err(Violation::Garbled(piece).into());
        }
        let Some(InFlight { form, mut rebuilt, .. }) = self.owed().pop_front() else {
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
        let (id, slot, wire) = (self.id, self.intake.slot().await?, is_compressed.then_some(wire));
        if length < ASIDE_BYTES || !has_one_link.load(Relaxed) {
            slot.send((id, self.intake.store(piece, buffer, wire)?));
            return Ok(());
        }
        let is_full = aside.len() == MAX_ASIDE;
        let spare = match aside.front_mut().filter(|_| is_full) {
            Some(oldest) => oldest.await.map_err(|_| LinkEnd::Closed),
            None => Ok(Vec::new()),
        };
        aside.pop_front_if(|_| is_full);
        let (intake, bytes) = (self.intake.clone(), std::mem::replace(buffer, spare?));
        aside.push_back(tokio::task::spawn_blocking(move || {
            slot.send((id, intake.store(piece, &bytes, wire).unwrap_or_else(TakeEvent::Ended)));
            bytes
        }));
        Ok(())
    }

    async fn handle_recipe(&self, piece: PieceIndex, recipe: &Recipe) -> Result<(), LinkEnd> {
        let stock = &self.intake.stock;
        let asked =
            self.owed().pop_front_if(|owed| owed.piece == piece && owed.form == Form::Recipe);
        let landing = asked.and(stock.landing()).ok_or(Violation::NotRequested(piece))?;
        self.count(recipe.wire_bytes());
        let mut rebuilt = vec![0; stock.length(piece)];
        match landing.rebuild(piece, recipe, &mut rebuilt) {
            missing if missing.is_empty() => self.finish_rebuilt(piece, rebuilt, 0).await,
            missing => self.ask_again(piece, missing, rebuilt),
        }
    }

    /// If it fails its hash with any local bytes in it, those may be at fault, and not the uploader.
    async fn finish_rebuilt(
        &self,
        piece: PieceIndex,
        rebuilt: Vec<u8>,
        fetched_bytes: usize,
    ) -> Result<(), LinkEnd> {
        let (slot, stock) = (self.intake.slot().await?, &self.intake.stock);
        match stock.verify(piece, &rebuilt) {
            Err(Violation::BadPiece(_)) if fetched_bytes < rebuilt.len() => {
                self.ask_again(piece, vec![(0, rebuilt.len() as u32)], rebuilt)
            }
            verified => {
                let stored = stock.write(&verified?).map_err(LinkEnd::File)?;
                slot.send((self.id, TakeEvent::Piece { piece, stored }));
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
        let Intake { pacer, stock, .. } = &**self.intake;
        for part in bytes.chunks_mut(if pacer.is_free() { usize::MAX } else { pacer.part_bytes() })
        {
            frame::read_bytes(reader, part).await?;
            self.count(if stock.is_data(piece) { part.len() } else { 0 });
            pacer.admit(part.len()).await;
        }
        Ok(())
    }

    fn count(&self, bytes: usize) {
        self.intake.received_bytes.fetch_add(bytes as u64, Relaxed);
        self.intake.peer_bytes.fetch_add(if self.is_from_peer { bytes as u64 } else { 0 }, Relaxed);
    }

    fn owed(&self) -> MutexGuard<'_, VecDeque<InFlight>> {
        self.owed.lock().expect("only the link's own task takes it")
    }
}
