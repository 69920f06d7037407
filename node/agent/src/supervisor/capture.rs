//! Takes a task's output from its pipes to the spool.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::task::Poll;
use std::time::Duration;

use covey_dispatch::{Mask, Teller};
use covey_job::wire::Read;
use covey_job::{Piece, Stream};
use tokio::time::Instant;

use super::protocol::Assignment;
use crate::os::Output;
use crate::spool::{self, SpoolWriter};

/// How long a full spool waits for a reader that has stopped, and for the first one to come.
const READER_PATIENCE: Duration = Duration::from_secs(15);
const FIRST_READER_PATIENCE: Duration = Duration::from_secs(3);
const STRAGGLERS_QUIET: Duration = Duration::from_millis(200);
const STRAGGLERS_FOR: Duration = Duration::from_millis(500);
const MAX_READERS: usize = 64;

pub(super) struct Capture {
    pipes: [Option<Output>; 2],
    spools: [SpoolWriter; 2],
    masks: Option<[Mask; 2]>,
    buffer: Vec<u8>,
    /// The stream that is tried first, so that neither can starve the other.
    turn: usize,
    teller: Teller,
    began: Instant,
    /// From which offset each reader may still need the spool, and until when that counts.
    readers: BTreeMap<(Stream, Option<u64>), (u64, Instant)>,
}

pub(super) struct Ending {
    pub(super) sizes: [u64; 2],
    /// What the present agent has not had of `tails`.
    pub(super) lacking: Vec<Piece>,
    pub(super) tails: Vec<Piece>,
}

impl Capture {
    pub(super) fn new(assignment: &Assignment) -> Self {
        let folder = spool::job_folder(Path::new(""), assignment.job);
        let spool = |stream| SpoolWriter::new(folder.clone(), stream, assignment.segment_bytes);
        Self {
            pipes: [None, None],
            spools: Stream::BOTH.map(spool),
            masks: Mask::new(assignment.masked.iter().map(|it| it.0.as_str()))
                .map(|it| [it.clone(), it]),
            buffer: Vec::new(),
            turn: 0,
            teller: Teller::new(assignment.exec.share),
            began: Instant::now(),
            readers: BTreeMap::new(),
        }
    }

    pub(super) fn attach(&mut self, pipes: [Output; 2]) {
        for (stream, pipe) in Stream::BOTH.into_iter().zip(pipes) {
            self.pipes[stream as usize] = Some(pipe);
            self.readers.insert((stream, None), (0, Instant::now() + FIRST_READER_PATIENCE));
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.pipes.iter().any(Option::is_some)
    }

    pub(super) fn note_reader(&mut self, Read { reader, stream, offset, .. }: Read) {
        let (key, now) = ((stream, reader), Instant::now());
        self.readers.retain(|&(of, who), (_, until)| *until > now && (of, who) != (stream, None));
        if self.readers.len() < MAX_READERS || self.readers.contains_key(&key) {
            let needed = offset.saturating_sub((Read::MAX_AHEAD * Read::MAX_BYTES).into());
            self.readers.insert(key, (needed, now + READER_PATIENCE));
        }
    }

    /// A task that is being stopped is kept waiting by no one.
    pub(super) fn forget_readers(&mut self) {
        self.readers.clear();
    }

    /// Spools some output, or waits for a reader to make room. Cancel-safe.
    pub(super) async fn take_some(&mut self) {
        let held = Stream::BOTH.map(|stream| self.held_until(stream));
        let until = held.into_iter().flatten().min();
        tokio::select! {
            stream = self.read(held.map(|until| until.is_none())) => self.keep(stream),
            () = async { tokio::time::sleep_until(until.unwrap_or_else(Instant::now)).await }, if until.is_some() => {}
        }
    }

    /// Gives a helper that the task has left behind, as in `exec > >(tee log)`, a moment to finish.
    pub(super) async fn take_stragglers(&mut self) {
        let end = Instant::now() + STRAGGLERS_FOR;
        while self.is_open() && Instant::now() < end {
            if tokio::time::timeout(STRAGGLERS_QUIET, self.take_some()).await.is_err() {
                break;
            }
        }
    }

    /// Spools what the pipes hold now.
    pub(super) async fn take_rest(&mut self) {
        for stream in Stream::BOTH {
            let Some(mut pipe) = self.pipes[stream as usize].take() else { continue };
            self.buffer.clear();
            let is_open = pipe.read_rest(&mut self.buffer).await;
            self.keep(stream);
            self.pipes[stream as usize] = is_open.then_some(pipe);
        }
    }

    pub(super) async fn discard_some(&mut self) {
        self.read([true; 2]).await;
    }

    pub(super) async fn discard(&mut self) -> Infallible {
        loop {
            self.discard_some().await;
        }
    }

    pub(super) fn report_due(&self) -> Option<Instant> {
        self.teller.poll_timeout().map(|ms| self.began + Duration::from_millis(ms))
    }

    pub(super) fn reports(&mut self) -> Vec<Piece> {
        self.teller.poll_pieces(self.began.elapsed().as_millis() as u64)
    }

    pub(super) fn tails(&self) -> Vec<Piece> {
        self.teller.all_pieces()
    }

    pub(super) fn ending(&self) -> Ending {
        Ending {
            sizes: self.teller.sizes(),
            lacking: self.teller.last_pieces(),
            tails: self.tails(),
        }
    }

    /// Until when a stream must wait, because more of it would drop what a reader needs.
    fn held_until(&self, stream: Stream) -> Option<Instant> {
        // What is in the pipe when the task ends is taken at once, so there must be room for it.
        let dropped = self.spools[stream as usize].would_drop(Output::MAX_BYTES)?;
        let behind =
            self.readers.iter().filter(|((of, _), (needed, _))| *of == stream && *needed < dropped);
        behind.map(|(_, &(_, until))| until).max().filter(|&until| until > Instant::now())
    }

    /// Fills the buffer from one of the `wanted` pipes.
    async fn read(&mut self, wanted: [bool; 2]) -> Stream {
        std::future::poll_fn(|task| {
            for at in [self.turn, 1 - self.turn].into_iter().filter(|&at| wanted[at]) {
                let Some(pipe) = &mut self.pipes[at] else { continue };
                self.buffer.clear();
                if let Poll::Ready(is_open) = pipe.poll_read(task, &mut self.buffer) {
                    self.pipes[at].take_if(|_| !is_open);
                    self.turn = 1 - at;
                    return Poll::Ready(Stream::BOTH[at]);
                }
            }
            Poll::Pending
        })
        .await
    }

    /// With no pipe left, the buffer has the last of the stream.
    fn keep(&mut self, stream: Stream) {
        let (at, is_end) = (stream as usize, self.pipes[stream as usize].is_none());
        let masked = self.masks.as_mut().map(|masks| masks[at].pass(&self.buffer, is_end));
        let bytes = masked.as_ref().unwrap_or(&self.buffer);
        self.spools[at].write(bytes);
        self.teller.handle_output(stream, bytes);
    }
}
