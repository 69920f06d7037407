//! Carries a terminal's channel over one link.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};

use covey_base::frame;
use covey_link::{Link, Stream};
use covey_wire::{TerminalChannel, TerminalMessage};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const LENGTH_BYTES: usize = 4;

pub struct TerminalLink {
    stream: Stream,
    outgoing: Vec<u8>,
    written_bytes: usize,
    is_flushed: bool,
    /// Has room for a whole frame after a part of one.
    incoming: Box<[u8]>,
    read_bytes: usize,
}

impl TerminalLink {
    /// Makes `link` the channel's one link.
    pub fn new(link: Link, channel: &mut TerminalChannel) -> io::Result<Self> {
        let (stream, _) = link.into_bulk()?;
        channel.handle_link();
        let incoming = vec![0; 2 * TerminalMessage::MAX_BYTES].into();
        Ok(Self {
            stream,
            outgoing: Vec::new(),
            written_bytes: 0,
            is_flushed: true,
            incoming,
            read_bytes: 0,
        })
    }

    /// Is ready once the link has taken all that the channel has to send.
    pub fn poll_send(
        &mut self,
        task: &mut Context,
        channel: &mut TerminalChannel,
    ) -> Poll<io::Result<()>> {
        loop {
            if self.written_bytes == self.outgoing.len() {
                self.outgoing.clear();
                self.written_bytes = 0;
                while self.outgoing.len() < TerminalMessage::MAX_DATA_BYTES
                    && let Some(message) = channel.poll_message()
                {
                    frame::append(&mut self.outgoing, &message);
                }
            }
            if self.outgoing.is_empty() {
                break;
            }
            let unwritten = &self.outgoing[self.written_bytes..];
            self.written_bytes +=
                std::task::ready!(Pin::new(&mut self.stream).poll_write(task, unwritten))?;
            self.is_flushed = false;
        }
        if !self.is_flushed {
            std::task::ready!(Pin::new(&mut self.stream).poll_flush(task))?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    /// Is ready once something has come. Gives the messages that the channel leaves to the caller.
    pub fn poll_receive(
        &mut self,
        task: &mut Context,
        channel: &mut TerminalChannel,
    ) -> Poll<io::Result<Vec<TerminalMessage>>> {
        let mut room = ReadBuf::new(&mut self.incoming[self.read_bytes..]);
        std::task::ready!(Pin::new(&mut self.stream).poll_read(task, &mut room))?;
        if room.filled().is_empty() {
            return Poll::Ready(Err(ErrorKind::UnexpectedEof.into()));
        }
        self.read_bytes += room.filled().len();
        let mut messages = Vec::new();
        let mut unread = &self.incoming[..self.read_bytes];
        while let Some((&length, rest)) = unread.split_first_chunk::<LENGTH_BYTES>() {
            let length = u32::from_be_bytes(length) as usize;
            if length > TerminalMessage::MAX_BYTES {
                return Poll::Ready(Err(io::Error::other("a message is too long")));
            }
            let Some((encoded, rest)) = rest.split_at_checked(length) else { break };
            messages
                .extend(channel.handle_message(frame::decode(encoded)?).map_err(io::Error::other)?);
            unread = rest;
        }
        let left_bytes = unread.len();
        self.incoming.copy_within(self.read_bytes - left_bytes..self.read_bytes, 0);
        self.read_bytes = left_bytes;
        Poll::Ready(Ok(messages))
    }
}
