//! The stream between a terminal on a host and its client. It outlives any one link: each end keeps what it has sent
//! until the other has consumed it, and a new link goes on where the last one stopped.

use std::collections::VecDeque;

use bytes::Bytes;
use covey_report::Outcome;
use covey_spec::WindowSize;
use serde::{Deserialize, Serialize};

/// The most bytes that one end may have sent and the other not consumed. Over a round trip of 100 ms, that is 20 MB/s.
const WINDOW_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TerminalMessage {
    /// The first message on a link: how many bytes have come on earlier ones.
    Resume(u64),
    Bytes(Bytes),
    /// How many bytes have been written to the terminal. It is also a heartbeat.
    Consumed(u64),
    /// From the client.
    Resize(WindowSize),
    /// From the host, after its last byte.
    Exit(Box<Outcome>),
    /// From the client, which will not be back.
    HangUp,
}

impl TerminalMessage {
    /// The most bytes in one [`Self::Bytes`].
    pub const MAX_DATA_BYTES: usize = 60 << 10;
    pub const MAX_BYTES: usize = 64 << 10;
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the other end of the terminal has lost count of its bytes")]
pub struct OutOfStep;

/// One end of the stream.
#[derive(Default)]
pub struct TerminalChannel {
    /// The bytes that the other end has not consumed, and the offset of the first.
    outgoing: VecDeque<u8>,
    outgoing_from: u64,
    /// The offset of the next byte for this link. `None` until the other end has said where to resume.
    send_from: Option<u64>,
    /// The bytes that this end has not consumed, and the offset of the first.
    incoming: VecDeque<u8>,
    incoming_from: u64,
    /// What the other end has last been told of `incoming_from`.
    reported: u64,
    /// Messages that go ahead of the bytes.
    urgent: VecDeque<TerminalMessage>,
    exit: Option<Box<Outcome>>,
    is_exit_sent: bool,
}

impl TerminalChannel {
    /// A new link has taken the place of any other.
    pub fn handle_link(&mut self) {
        self.send_from = None;
        self.is_exit_sent = false;
        self.urgent =
            [TerminalMessage::Resume(self.incoming_from + self.incoming.len() as u64)].into();
        self.report_consumed();
    }

    /// Whether the other end has answered on the present link.
    pub fn is_resumed(&self) -> bool {
        self.send_from.is_some()
    }

    /// Returns the message if it is for the caller to act on.
    pub fn handle_message(
        &mut self,
        message: TerminalMessage,
    ) -> Result<Option<TerminalMessage>, OutOfStep> {
        let end = self.outgoing_from + self.outgoing.len() as u64;
        match message {
            TerminalMessage::Resume(offset) if (self.outgoing_from..=end).contains(&offset) => {
                self.send_from = Some(offset)
            }
            TerminalMessage::Consumed(offset)
                if self
                    .send_from
                    .is_some_and(|sent| (self.outgoing_from..=sent).contains(&offset)) =>
            {
                self.outgoing.drain(..(offset - self.outgoing_from) as usize);
                self.outgoing_from = offset;
            }
            TerminalMessage::Bytes(bytes) if self.incoming.len() + bytes.len() <= WINDOW_BYTES => {
                self.incoming.extend(&bytes[..])
            }
            TerminalMessage::Resume(_)
            | TerminalMessage::Consumed(_)
            | TerminalMessage::Bytes(_) => {
                return Err(OutOfStep);
            }
            other => return Ok(Some(other)),
        }
        Ok(None)
    }

    pub fn poll_message(&mut self) -> Option<TerminalMessage> {
        if let Some(message) = self.urgent.pop_front() {
            return Some(message);
        }
        let send_from = self.send_from.as_mut()?;
        let start = (*send_from - self.outgoing_from) as usize;
        if start == self.outgoing.len() {
            let exit = self.exit.clone().filter(|_| !self.is_exit_sent)?;
            self.is_exit_sent = true;
            return Some(TerminalMessage::Exit(exit));
        }
        let (front, back) = self.outgoing.as_slices();
        let unsent =
            if start < front.len() { &front[start..] } else { &back[start - front.len()..] };
        let length = unsent
            .len()
            .min(TerminalMessage::MAX_DATA_BYTES)
            .min(WINDOW_BYTES.saturating_sub(start));
        *send_from += length as u64;
        (length > 0).then(|| TerminalMessage::Bytes(Bytes::copy_from_slice(&unsent[..length])))
    }

    /// Whether the caller should read more from its terminal.
    pub fn has_room(&self) -> bool {
        self.outgoing.len() < WINDOW_BYTES
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.outgoing.extend(bytes);
    }

    /// Sends a message ahead of any bytes, on the present link only.
    pub fn send_now(&mut self, message: TerminalMessage) {
        if !self.urgent.contains(&message) {
            self.urgent.push_back(message);
        }
    }

    /// Sends the command's outcome, after all bytes.
    pub fn send_exit(&mut self, outcome: Box<Outcome>) {
        self.exit = Some(outcome);
    }

    /// Some of the bytes that wait to be written to this end's terminal. It is empty only if none do.
    pub fn received(&self) -> &[u8] {
        self.incoming.as_slices().0
    }

    pub fn consume(&mut self, length: usize) {
        self.incoming.drain(..length);
        self.incoming_from += length as u64;
        if self.incoming_from - self.reported >= WINDOW_BYTES as u64 / 8 {
            self.report_consumed();
        }
    }

    pub fn report_consumed(&mut self) {
        self.reported = self.incoming_from;
        self.send_now(TerminalMessage::Consumed(self.reported));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_comes_once_and_in_order_however_links_break() {
        for seed in 0..8 {
            let mut random = fastrand::Rng::with_seed(seed);
            let written =
                Vec::from_iter((0..3 * WINDOW_BYTES as u32 / 4).flat_map(u32::to_le_bytes));
            let (mut unwritten, mut shown) = (&written[..], Vec::new());
            let mut ends = [TerminalChannel::default(), TerminalChannel::default()];
            let mut on_the_way = [VecDeque::new(), VecDeque::new()];
            ends.iter_mut().for_each(TerminalChannel::handle_link);
            let mut has_exited = false;
            while !has_exited || !ends[1].received().is_empty() {
                let from = random.usize(..2);
                match random.u8(..100) {
                    0 => {
                        on_the_way = Default::default();
                        ends.iter_mut().for_each(TerminalChannel::handle_link);
                    }
                    1..20 if unwritten.is_empty() => ends[0].send_exit(Outcome::ok().into()),
                    1..20 if ends[0].has_room() => ends[0].send(
                        unwritten
                            .split_off(..random.usize(..200_000).min(unwritten.len()))
                            .unwrap(),
                    ),
                    20..25 => {
                        let length = random.usize(..200_000).min(ends[1].received().len());
                        shown.extend_from_slice(&ends[1].received()[..length]);
                        ends[1].consume(length);
                    }
                    25..60 => on_the_way[from].extend(ends[from].poll_message()),
                    _ => {
                        let Some(message) = on_the_way[from].pop_front() else { continue };
                        has_exited |= ends[1 - from].handle_message(message).unwrap().is_some();
                    }
                }
            }
            assert!(shown == written, "seed {seed}");
        }
    }

    #[test]
    fn a_peer_can_neither_overfill_an_end_nor_claim_bytes_that_were_never_sent() {
        let mut end = TerminalChannel::default();
        end.send(b"ab");
        assert_eq!(end.handle_message(TerminalMessage::Resume(3)), Err(OutOfStep));
        assert_eq!(end.handle_message(TerminalMessage::Resume(1)), Ok(None));
        assert_eq!(end.handle_message(TerminalMessage::Consumed(2)), Err(OutOfStep));
        let flood = TerminalMessage::Bytes(vec![0; WINDOW_BYTES + 1].into());
        assert_eq!(end.handle_message(flood), Err(OutOfStep));
    }
}
