//! The links on which a bridge asks for pieces.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use covey_base::frame;
use covey_chunking::PieceIndex;
use covey_link::Link;
use covey_pki::PublicKey;
use covey_swarm::{
    Bridge, Content, HashBook, LinkId, MAX_MESSAGE_BYTES, ParallelLinks, Time, ToDownloader,
    ToUploader, Violation,
};
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::link_end::LinkEnd;
use crate::runtime;

/// Each link holds up to a piece while it reads. A relay neither verifies nor stores a copy, so this many carry several GB/s.
const MAX_LINKS: usize = 4;

pub(super) enum Delivery {
    Page,
    Trailer,
    Distance(Duration),
    /// The answer to a request. `wire` is its frame, and then the bytes that followed.
    Answer {
        piece: PieceIndex,
        is_recipe: bool,
        wire: Bytes,
    },
    Ended(LinkEnd),
}

/// A bridge's links to its one uploader. Dropping it closes them.
pub(super) struct Supply {
    uploader: PublicKey,
    book: Arc<HashBook>,
    piece_bytes: u32,
    /// The bridge's window bounds its requests, and each other message follows one from a downloader.
    outgoing: BTreeMap<LinkId, mpsc::UnboundedSender<ToUploader>>,
    next_link: LinkId,
    parallel: ParallelLinks,
    received_bytes: u64,
    delivery_sender: mpsc::Sender<(LinkId, Delivery)>,
    deliveries: mpsc::Receiver<(LinkId, Delivery)>,
    tasks: JoinSet<()>,
}

impl Supply {
    /// `uploader` is the key at the other end of `first`.
    pub(super) fn new(
        now: Time,
        first: Link,
        uploader: PublicKey,
        book: Arc<HashBook>,
        piece_bytes: u32,
    ) -> Self {
        let (delivery_sender, deliveries) = mpsc::channel(2);
        let mut supply = Self {
            uploader,
            book,
            piece_bytes,
            outgoing: BTreeMap::new(),
            next_link: Bridge::FIRST_SUPPLY,
            parallel: ParallelLinks::new(now, 0, runtime::useful_links().min(MAX_LINKS)),
            received_bytes: 0,
            delivery_sender,
            deliveries,
            tasks: JoinSet::new(),
        };
        supply.add(first);
        supply
    }

    /// Drops a link from anyone but the uploader, and any past the limit.
    pub(super) fn add(&mut self, link: Link) -> Option<LinkId> {
        let id = self.next_link;
        if link.peer()?.key != self.uploader || id.0 as usize >= MAX_LINKS {
            return None;
        }
        self.next_link.0 += 1;
        let (sender, outgoing) = mpsc::unbounded_channel();
        self.outgoing.insert(id, sender);
        let book = self.book.clone();
        let piece_bytes = self.piece_bytes;
        let deliveries = self.delivery_sender.clone();
        self.tasks.spawn(async move {
            let Err(end) = run(id, link, &book, piece_bytes, outgoing, &deliveries).await;
            _ = deliveries.send((id, Delivery::Ended(end))).await;
        });
        Some(id)
    }

    pub(super) fn send(&self, link: LinkId, message: ToUploader) {
        _ = self.outgoing[&link].send(message);
    }

    /// Cancel-safe.
    pub(super) async fn next(&mut self) -> (LinkId, Delivery) {
        self.deliveries.recv().await.expect("this holds a sender")
    }

    /// Asks the uploader for another link, if answers come fast enough to use one.
    pub(super) fn count_answer(&mut self, now: Time, bytes: usize) {
        self.received_bytes += bytes as u64;
        if self.parallel.wants_another(now, self.received_bytes, self.outgoing.len()) {
            self.send(Bridge::FIRST_SUPPLY, ToUploader::DialAgain);
        }
    }
}

async fn run(
    id: LinkId,
    link: Link,
    book: &HashBook,
    piece_bytes: u32,
    mut outgoing: mpsc::UnboundedReceiver<ToUploader>,
    deliveries: &mpsc::Sender<(LinkId, Delivery)>,
) -> Result<Infallible, LinkEnd> {
    let (mut reader, mut writer) = tokio::io::split(link.into_bulk()?.0);
    let write = async {
        let mut messages = Vec::new();
        let mut buffer = Vec::new();
        while outgoing.recv_many(&mut messages, usize::MAX).await > 0 {
            buffer.clear();
            for message in messages.drain(..) {
                frame::append(&mut buffer, &message);
            }
            frame::write_bytes(&mut writer, &buffer).await?;
        }
        Err(LinkEnd::Closed)
    };
    let read = async {
        loop {
            if let Some(delivery) = read(&mut reader, book, piece_bytes).await? {
                deliveries.send((id, delivery)).await.map_err(|_| LinkEnd::Closed)?;
            }
        }
    };
    tokio::select! { biased; end = write => end, end = read => end }
}

async fn read(
    reader: &mut (impl AsyncRead + Unpin),
    book: &HashBook,
    piece_bytes: u32,
) -> Result<Option<Delivery>, LinkEnd> {
    let head = frame::read_encoded(reader, MAX_MESSAGE_BYTES).await?;
    let (piece, length, is_recipe) = match frame::decode(&head)? {
        ToDownloader::Piece { piece, length, .. } => (piece, length, false),
        ToDownloader::Encrypted { answer, .. } => {
            (answer.piece, answer.length, answer.content == Content::Recipe)
        }
        ToDownloader::Recipe { piece, .. } => (piece, 0, true),
        ToDownloader::Hashes { number, page } if !book.has_page(number) => {
            return Ok(book.add_page(page).map(|()| Some(Delivery::Page))?);
        }
        ToDownloader::Summary { summary } => {
            return Ok(book.add_summary(summary).map(|()| Some(Delivery::Page))?);
        }
        ToDownloader::Trailer { trailer } => {
            return Ok(book.add_trailer(trailer).map(|()| Some(Delivery::Trailer))?);
        }
        ToDownloader::Distance { ms } => {
            return Ok(Some(Delivery::Distance(Duration::from_millis(ms.into()))));
        }
        _ => return Ok(None),
    };
    if length > piece_bytes {
        return Err(Violation::Garbled(piece).into());
    }
    let mut wire = vec![0; 4 + head.len() + length as usize];
    let (front, body) = wire.split_at_mut(4 + head.len());
    front[..4].copy_from_slice(&(head.len() as u32).to_be_bytes());
    front[4..].copy_from_slice(&head);
    frame::read_bytes(reader, body).await?;
    Ok(Some(Delivery::Answer { piece, is_recipe, wire: wire.into() }))
}
