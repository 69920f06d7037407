//! Passes a job's input to a task, as fast as the task reads it.
//!
//! The pipe is closed only where the producer ended the input. After a cut it stays open, since a task
//! cannot tell one end from another, and would act on a part as if it were the whole.

use std::io::{self, PipeReader, PipeWriter};
use std::time::Duration;

use bytes::{Buf, Bytes};
use covey_wire::{InputChunk, InputEnd, InputRequest, InputSource};
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use crate::os;

/// After a cut, the time between two looks for a blocked reader doubles from the first of these to the second.
const MIN_LOOK_INTERVAL: Duration = Duration::from_millis(50);
const MAX_LOOK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Stdin {
    reader: PipeReader,
    writer: Option<os::Input>,
    received_bytes: u64,
    unwritten: Bytes,
    end: Option<InputEnd>,
    /// After a cut: when to look for a blocked reader, and how long after the last look that is.
    next_look: Option<(Instant, Duration)>,
}

impl Stdin {
    pub(super) fn new((reader, writer): (PipeReader, PipeWriter)) -> io::Result<Self> {
        let writer = Some(os::input_of(writer)?);
        Ok(Self {
            reader,
            writer,
            received_bytes: 0,
            unwritten: Bytes::new(),
            end: None,
            next_look: None,
        })
    }

    /// What to ask the master for, if all that has come is in the pipe.
    pub(super) fn next_request(&self) -> Option<InputRequest> {
        let request = InputRequest { source: InputSource::Stdin, offset: self.received_bytes };
        (self.unwritten.is_empty() && self.end.is_none()).then_some(request)
    }

    /// Takes the answer to the open request. An answer may come twice, or to an older request.
    pub(super) fn handle_input(&mut self, InputChunk { request, bytes, end }: InputChunk) {
        if self.next_request() == Some(request) {
            self.received_bytes += bytes.len() as u64;
            if matches!(end, Some(InputEnd::Cut(_))) {
                self.next_look = Some((Instant::now(), MIN_LOOK_INTERVAL));
            }
            self.unwritten = bytes;
            self.end = end;
            self.close_if_done();
        }
    }

    /// Completes when the last of what has come goes into the pipe. Cancel-safe.
    pub(super) async fn drain(&mut self) -> Option<()> {
        let writer = self.writer.as_mut().filter(|_| !self.unwritten.is_empty())?;
        while !self.unwritten.is_empty() {
            self.unwritten.advance(writer.write(&self.unwritten).await.ok()?);
        }
        self.close_if_done();
        Some(())
    }

    /// When [`Self::starves_task`] is next due.
    pub(super) fn look_at(&self) -> Option<Instant> {
        self.next_look.map(|(at, _)| at)
    }

    /// Why the input was cut, if the task has read all that came and is blocked on a read for more.
    /// The reason is returned only once. A task that does not read, or needed only the start, is left to finish.
    pub(super) fn starves_task(&mut self) -> Option<String> {
        let (_, interval) = self.next_look.take()?;
        let Some(InputEnd::Cut(reason)) = &self.end else { return None };
        if self.read_bytes() == self.received_bytes && os::has_blocked_reader(&self.reader) {
            return Some(reason.clone());
        }
        let interval = (interval * 2).min(MAX_LOOK_INTERVAL);
        self.next_look = Some((Instant::now() + interval, interval));
        None
    }

    pub(super) fn is_open(&self) -> bool {
        self.writer.is_some()
    }

    /// How much the task has taken out of the pipe.
    pub(super) fn read_bytes(&self) -> u64 {
        let unread = self.unwritten.len() + os::unread_bytes(&self.reader);
        self.received_bytes.saturating_sub(unread as u64)
    }

    pub(super) fn pipe(&self) -> &PipeReader {
        &self.reader
    }

    /// The writing end, unless the input has ended. Dropping that end tells any reader that the input has ended.
    pub(super) fn into_open_end(self) -> Option<os::Input> {
        self.writer
    }

    fn close_if_done(&mut self) {
        if self.unwritten.is_empty() && self.end == Some(InputEnd::Complete) {
            self.writer = None;
        }
    }
}
