//! The taking end of one link: asks for pieces, verifies them and writes them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use covey_chunking::PieceIndex;
use covey_link::{Hints, Link, frame};
use covey_swarm::{HashBook, LinkId, MAX_MESSAGE_BYTES, ToFeeder, ToTaker, Violation};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

use crate::link_end::LinkEnd;
use crate::staging::Staging;

pub(crate) enum TakeEvent {
    Opened { round_trip: Duration },
    Have(Vec<(PieceIndex, u32)>),
    Offer(PieceIndex),
    Piece { piece: PieceIndex, stored: bool },
    Seal,
    Ended(LinkEnd),
}

/// What all of one transfer's taking links share.
pub(crate) struct Intake {
    pub(crate) book: Arc<HashBook>,
    pub(crate) staging: Arc<Staging>,
    pub(crate) events: mpsc::Sender<(LinkId, TakeEvent)>,
    pub(crate) received_bytes: AtomicU64,
}

/// The pieces that a link has asked for and not yet read, in the order in which they must come.
#[derive(Default)]
struct Owed(Mutex<VecDeque<PieceIndex>>);

impl Owed {
    fn lock(&self) -> MutexGuard<'_, VecDeque<PieceIndex>> {
        self.0.lock().expect("only the link's own task takes it")
    }
}

impl Intake {
    pub(crate) async fn take(
        &self,
        id: LinkId,
        link: Link,
        outgoing: mpsc::Receiver<ToFeeder>,
    ) -> Result<Infallible, LinkEnd> {
        self.tell(id, TakeEvent::Opened { round_trip: link.round_trip() }).await?;
        let (stream, hints) = link.into_bulk()?;
        let (reader, writer) = tokio::io::split(stream);
        let owed = Owed::default();
        tokio::select! {
            biased;
            end = self.write(writer, outgoing, &owed, &hints) => end,
            end = self.read(id, reader, &owed) => end,
        }
    }

    pub(crate) async fn tell(&self, id: LinkId, event: TakeEvent) -> Result<(), LinkEnd> {
        self.events.send((id, event)).await.map_err(|_| LinkEnd::Closed)
    }

    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut outgoing: mpsc::Receiver<ToFeeder>,
        owed: &Owed,
        hints: &Hints,
    ) -> Result<Infallible, LinkEnd> {
        let (mut messages, mut buffer) = (Vec::new(), Vec::new());
        let mut page_asked_with = None;
        while outgoing.recv_many(&mut messages, usize::MAX).await > 0 {
            for mut message in messages.drain(..) {
                if let ToFeeder::Request(request) = &mut message {
                    let page = Some(self.book.page_number(request.piece));
                    request.hashes = self.book.page_of(request.piece).is_none()
                        && std::mem::replace(&mut page_asked_with, page) != page;
                    let mut owed = owed.lock();
                    // With an earlier piece half read, the mark would hold back the rest of it.
                    if owed.is_empty() {
                        hints.expect_reply(self.book.layout().length(request.piece));
                    }
                    owed.push_back(request.piece);
                }
                frame::append(&mut buffer, &message);
            }
            frame::write_bytes(&mut writer, &buffer).await?;
            buffer.clear();
        }
        Err(LinkEnd::Closed)
    }

    async fn read(
        &self,
        id: LinkId,
        mut reader: impl AsyncRead + Unpin,
        owed: &Owed,
    ) -> Result<Infallible, LinkEnd> {
        let mut buffer = Vec::new();
        loop {
            let event = match frame::read(&mut reader, MAX_MESSAGE_BYTES).await? {
                ToTaker::Have { runs } => TakeEvent::Have(runs),
                ToTaker::Offer { piece } => TakeEvent::Offer(piece),
                ToTaker::Seal { seal } => self.book.add_seal(seal).map(|()| TakeEvent::Seal)?,
                ToTaker::Piece { piece } if owed.lock().front() == Some(&piece) => {
                    buffer.resize(self.book.layout().length(piece), 0);
                    frame::read_bytes(&mut reader, &mut buffer).await?;
                    owed.lock().pop_front();
                    self.received_bytes.fetch_add(buffer.len() as u64, Ordering::Relaxed);
                    let verified = self.book.verify(piece, &buffer)?;
                    // The link may end at any wait, and a written piece must not go unreported.
                    let slot = self.events.reserve().await.map_err(|_| LinkEnd::Closed)?;
                    let stored = self.staging.write(&verified).map_err(LinkEnd::File)?;
                    slot.send((id, TakeEvent::Piece { piece, stored }));
                    continue;
                }
                ToTaker::Piece { piece } => return Err(Violation::NotRequested(piece).into()),
                ToTaker::Hashes { page } => {
                    self.book.add_page(page)?;
                    continue;
                }
                ToTaker::Unknown => continue,
            };
            self.tell(id, event).await?;
        }
    }
}
