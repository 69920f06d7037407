//! Feeds a job's input to a task, as fast as the task takes it.

use std::io::{self, PipeReader, PipeWriter};

use bytes::{Buf, Bytes};
use covey_job::wire::{Input, InputEnd, Supply, Want};
use tokio::io::AsyncWriteExt;

use crate::os;

pub(super) struct Stdin {
    reader: PipeReader,
    writer: Option<os::Input>,
    received_bytes: u64,
    unwritten: Bytes,
    end: Option<InputEnd>,
}

impl Stdin {
    pub(super) fn new((reader, writer): (PipeReader, PipeWriter)) -> io::Result<Self> {
        let writer = Some(os::input_of(writer)?);
        Ok(Self { reader, writer, received_bytes: 0, unwritten: Bytes::new(), end: None })
    }

    /// What to ask the master for, if all that has come is in the pipe.
    pub(super) fn want(&self) -> Option<Want> {
        let want = Want { supply: Supply::Stdin, offset: self.received_bytes };
        (self.unwritten.is_empty() && self.end.is_none()).then_some(want)
    }

    /// An answer may come twice, or to an old question.
    pub(super) fn handle_input(&mut self, Input { want, bytes, end }: Input) {
        if self.want() == Some(want) {
            self.received_bytes += bytes.len() as u64;
            (self.unwritten, self.end) = (bytes, end);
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

    /// Why the input was not whole, if the task read all of it and so may have taken it for whole.
    pub(super) fn misled(&self) -> Option<&str> {
        let Some(InputEnd::Cut(reason)) = &self.end else { return None };
        let all_read = self.writer.is_none() && os::unread_bytes(&self.reader) == 0;
        (all_read && self.received_bytes > 0).then_some(reason)
    }

    fn close_if_done(&mut self) {
        self.writer.take_if(|_| self.unwritten.is_empty() && self.end.is_some());
    }
}
