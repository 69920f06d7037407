//! The link on which a bridge asks for pieces.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use covey_base::frame;
use covey_chunking::PieceIndex;
use covey_link::Link;
use covey_swarm::{HashBook, MAX_MESSAGE_BYTES, ToDownloader, ToUploader, Violation};
use tokio::io::AsyncRead;
use tokio::sync::mpsc;

use crate::link_end::LinkEnd;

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
}

pub(super) async fn run(
    link: Link,
    book: &HashBook,
    piece_bytes: u32,
    mut outgoing: mpsc::UnboundedReceiver<ToUploader>,
    deliveries: mpsc::Sender<Delivery>,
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
                deliveries.send(delivery).await.map_err(|_| LinkEnd::Closed)?;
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
        ToDownloader::Piece { piece, length, .. } if length <= piece_bytes => {
            (piece, length, false)
        }
        ToDownloader::Piece { piece, .. } => return Err(Violation::Garbled(piece).into()),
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
    let mut wire = vec![0; 4 + head.len() + length as usize];
    let (front, body) = wire.split_at_mut(4 + head.len());
    front[..4].copy_from_slice(&(head.len() as u32).to_be_bytes());
    front[4..].copy_from_slice(&head);
    frame::read_bytes(reader, body).await?;
    Ok(Some(Delivery::Answer { piece, is_recipe, wire: wire.into() }))
}
