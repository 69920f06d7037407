//! Takes a task's output from its pipes to the spool.

use std::convert::Infallible;
use std::path::Path;
use std::task::Poll;
use std::time::Duration;

use covey_output::{Backpressure, OutputReporter, SecretMask};
use covey_report::{OutputChunk, Stream};
use covey_wire::ReadRequest;
use tokio::time::Instant;

use super::protocol::{Assignment, FromSupervisor};
use crate::os::Output;
use crate::spool::{self, SpoolWriter};

pub(super) struct Capture {
    pipes: [Option<Output>; 2],
    spools: [SpoolWriter; 2],
    masks: Option<[SecretMask; 2]>,
    buffer: Vec<u8>,
    /// Output that waits for room in the spool. Its pipe is not read meanwhile, which holds the task back.
    unspooled: [Vec<u8>; 2],
    /// The stream that is tried first, so that neither can starve the other.
    first_stream: usize,
    reporter: OutputReporter,
    backpressure: Backpressure,
    began: Instant,
}

pub(super) struct FinalOutput {
    pub(super) sizes: [u64; 2],
    /// The part of `tails` that the present agent has not been sent.
    pub(super) unsent: Vec<OutputChunk>,
    pub(super) tails: Vec<OutputChunk>,
}

impl Capture {
    pub(super) fn new(assignment: &Assignment) -> Self {
        let folder = spool::job_folder(Path::new(""), assignment.job);
        let segment_bytes = assignment.segment_bytes;
        let tail_bytes = assignment.exec.output_budget.tail_bytes as u64;
        let spool = |stream| SpoolWriter::new(folder.clone(), stream, segment_bytes, tail_bytes);
        Self {
            pipes: [None, None],
            spools: Stream::BOTH.map(spool),
            masks: SecretMask::new(assignment.masked.iter().map(|it| it.0.as_str()))
                .map(|it| [it.clone(), it]),
            buffer: Vec::new(),
            unspooled: Default::default(),
            first_stream: 0,
            reporter: OutputReporter::new(assignment.exec.output_budget),
            backpressure: Backpressure::new(Duration::from_millis(assignment.lost_after_ms)),
            began: Instant::now(),
        }
    }

    pub(super) fn attach(&mut self, pipes: [Output; 2]) {
        self.pipes = pipes.map(Some);
    }

    pub(super) fn is_open(&self) -> bool {
        self.pipes.iter().any(Option::is_some)
    }

    /// Whether some output waits for the client to make room.
    pub(super) fn is_stalled(&self) -> bool {
        self.unspooled.iter().any(|bytes| !bytes.is_empty())
    }

    pub(super) fn handle_read(&mut self, read: ReadRequest) {
        self.backpressure.handle_read(self.began.elapsed(), read);
        self.spool_waiting();
    }

    pub(super) fn handle_delivered(&mut self, offsets: Option<[u64; 2]>) {
        self.backpressure.handle_answer(self.began.elapsed(), offsets);
        self.spool_waiting();
    }

    /// Stops waiting for clients, which must not hold up a task that is being stopped.
    pub(super) fn release(&mut self) {
        self.backpressure.release();
        self.spool_waiting();
    }

    /// Spools some output of a stream that is not stalled. Cancel-safe.
    pub(super) async fn take_some(&mut self) {
        let stream = self.read(self.unspooled.each_ref().map(Vec::is_empty)).await;
        self.spool_buffer(stream);
    }

    /// Spools what the pipes hold now.
    pub(super) async fn take_rest(&mut self) {
        for stream in Stream::BOTH {
            let Some(mut pipe) = self.pipes[stream as usize].take() else { continue };
            self.buffer.clear();
            let is_open = pipe.read_rest(&mut self.buffer).await;
            self.spool_buffer(stream);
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

    /// When [`Self::poll_reports`] next has something to do.
    pub(super) fn report_due(&self) -> Option<Instant> {
        let output = self.reporter.poll_timeout().map(Duration::from_millis);
        output.into_iter().chain(self.backpressure.poll_timeout()).min().map(|due| self.began + due)
    }

    pub(super) fn poll_reports(&mut self) -> Vec<FromSupervisor> {
        let now = self.began.elapsed();
        if self.backpressure.poll_ask(now) {
            // With a full disk, the tails are the only way for output to reach the client.
            let tails = self.reporter.flush().into_iter().map(FromSupervisor::Output);
            return tails.chain([FromSupervisor::Stalled]).collect();
        }
        if self.backpressure.needed_from().is_none() {
            self.spool_waiting();
        }
        self.reporter
            .poll_chunks(now.as_millis() as u64)
            .into_iter()
            .map(FromSupervisor::Output)
            .collect()
    }

    pub(super) fn tails(&self) -> Vec<OutputChunk> {
        self.reporter.all_chunks()
    }

    pub(super) fn final_output(&self) -> FinalOutput {
        FinalOutput {
            sizes: self.reporter.sizes(),
            unsent: self.reporter.unsent_chunks(),
            tails: self.tails(),
        }
    }

    /// Fills the buffer from one of the `wanted` pipes.
    async fn read(&mut self, wanted: [bool; 2]) -> Stream {
        std::future::poll_fn(|task| {
            for at in
                [self.first_stream, 1 - self.first_stream].into_iter().filter(|&at| wanted[at])
            {
                let Some(pipe) = &mut self.pipes[at] else { continue };
                self.buffer.clear();
                if let Poll::Ready(is_open) = pipe.poll_read(task, &mut self.buffer) {
                    self.pipes[at].take_if(|_| !is_open);
                    self.first_stream = 1 - at;
                    return Poll::Ready(Stream::BOTH[at]);
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Masks the buffer and spools it. If the stream's pipe has closed, the buffer has its last bytes.
    fn spool_buffer(&mut self, stream: Stream) {
        let at = stream as usize;
        let is_end = self.pipes[stream as usize].is_none();
        let masked = self.masks.as_mut().map(|masks| masks[at].apply(&self.buffer, is_end));
        let bytes = masked.as_ref().unwrap_or(&self.buffer);
        if self.unspooled[at].is_empty() {
            let needed_from = self.backpressure.needed_from().map(|offsets| offsets[at]);
            let (spooled, rest) = bytes.split_at(self.spools[at].write(bytes, needed_from));
            self.reporter.handle_output(stream, spooled);
            self.unspooled[at].extend_from_slice(rest);
        } else {
            self.unspooled[at].extend_from_slice(bytes);
        }
        self.backpressure.set_stalled(self.began.elapsed(), self.is_stalled());
    }

    fn spool_waiting(&mut self) {
        for (at, stream) in Stream::BOTH.into_iter().enumerate() {
            let needed_from = self.backpressure.needed_from().map(|offsets| offsets[at]);
            let length = self.spools[at].write(&self.unspooled[at], needed_from);
            self.reporter.handle_output(stream, self.unspooled[at].drain(..length).as_slice());
        }
        self.backpressure.set_stalled(self.began.elapsed(), self.is_stalled());
    }
}
