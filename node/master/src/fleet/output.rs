//! Commands' output: the tails that hosts send unasked, and the reads that followers make.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use covey_output::{Fetch, FetchReply};
use covey_report::{Outcome, OutputChunk, Stream, Tail};
use covey_types::{HostId, JobId, UnixMs};
use covey_wire::{Down, ReadReply, ReadRequest};
use tokio::sync::mpsc;

use super::jobs::{News, RECONNECT_MS};
use super::{Fleet, steady_ms};
use crate::follow::{Clients, REATTACH_MS};

/// How long a host that is online may take over a read.
const READ_PATIENCE_MS: u64 = 30_000;
/// How long after a job's submission its client may take to ask for the events.
const ATTACH_MS: u64 = 5000;

/// Its length is bounded by the reads that one follower may have in flight.
pub(crate) type Answers = mpsc::UnboundedSender<(Fetch, FetchReply)>;

/// The tails of a job's running hosts.
pub(super) struct LiveTails {
    pub(super) tail_bytes: usize,
    pub(super) hosts: HashMap<HostId, [Tail; 2]>,
    /// When each host was last told to keep its task waiting for a client.
    pub(super) stalled_ms: HashMap<HostId, UnixMs>,
}

/// The reads that hosts have yet to answer, oldest first.
pub(super) struct Reads {
    last_id: u64,
    pending: BTreeMap<u64, (UnixMs, Fetch, Answers)>,
}

impl Reads {
    /// Ids start at random, so that a chunk which a relay has kept answers no later master's read.
    pub(super) fn new() -> Self {
        Self { last_id: super::random_u64() >> 1, pending: BTreeMap::new() }
    }

    pub(super) fn deadline(&self) -> Option<UnixMs> {
        self.pending.first_key_value().map(|(_, &(due, ..))| due)
    }

    pub(super) fn handle_chunk(&mut self, host: HostId, id: u64, chunk: ReadReply) {
        if self.pending.get(&id).is_some_and(|(_, ask, _)| ask.host == host) {
            self.answer(id, FetchReply::Chunk(chunk));
        }
    }

    pub(super) fn handle_offline(&mut self, host: HostId) {
        for (_, (_, ask, answers)) in self.pending.extract_if(.., |_, (_, ask, _)| ask.host == host)
        {
            _ = answers.send((ask, FetchReply::Offline { lasting: false }));
        }
    }

    pub(super) fn handle_timeout(&mut self, now: UnixMs) {
        while let Some((&id, _)) =
            self.pending.first_key_value().filter(|(_, (due, ..))| *due <= now)
        {
            self.answer(id, FetchReply::Offline { lasting: true });
        }
    }

    fn answer(&mut self, id: u64, answer: FetchReply) {
        if let Some((_, ask, answers)) = self.pending.remove(&id) {
            _ = answers.send((ask, answer));
        }
    }
}

impl Fleet {
    /// Asks hosts for a job's output.
    pub(crate) fn read_output(
        &mut self,
        job: JobId,
        reader: Option<u64>,
        asks: Vec<Fetch>,
        answers: &Answers,
    ) {
        let now = steady_ms();
        for ask @ Fetch { host, stream, offset, length } in asks {
            if self.tree.is_online(host) {
                self.reads.last_id += 1;
                let (id, read) =
                    (self.reads.last_id, ReadRequest { reader, stream, offset, length });
                self.reads.pending.insert(id, (now + READ_PATIENCE_MS, ask, answers.clone()));
                self.tree.send(host, Down::Read { id, job, request: read });
            } else {
                let since = self.offline_since.get(&host).unwrap_or(&self.started_ms);
                _ = answers
                    .send((ask, FetchReply::Offline { lasting: now > since + RECONNECT_MS }));
            }
        }
    }

    pub(crate) fn clients(&self) -> &Clients {
        &self.clients
    }

    /// Whether a client is attached to a job or a flow, or may be about to.
    pub(super) fn may_have_client(&self, id: JobId) -> bool {
        let submitted_ms = self.jobs.get(&id).and_then(|job| job.submitted_ms);
        self.clients.is_attached(id) || submitted_ms.is_some_and(|at| steady_ms() < at + ATTACH_MS)
    }

    /// Tells a host whose spool is full how far the job's client has read.
    pub(super) fn handle_stalled(&mut self, id: JobId, host: HostId) {
        let job = self.jobs.get(&id).filter(|job| job.rollout.is_running(host));
        let offsets = job.and_then(|job| {
            // A flow's client has been there since the flow began, not since this step did.
            let flow = job.record.step_of.and_then(|flow| self.flows.get(&flow));
            let expected_until = match flow.map_or(job.submitted_ms, |it| it.submitted_ms) {
                Some(submitted_ms) => submitted_ms + ATTACH_MS,
                None => self.started_ms + REATTACH_MS,
            };
            self.clients.delivered(id, job.record.step_of, host, expected_until)
        });
        if let Some(tails) = self.jobs.get_mut(&id).and_then(|job| job.tails.as_mut()) {
            match offsets {
                Some(_) => tails.stalled_ms.insert(host, steady_ms()),
                None => tails.stalled_ms.remove(&host),
            };
        }
        self.tree.send(host, Down::Delivered { job: id, offsets });
    }

    /// All that is known of the running hosts' output, for a follower that is new or has lagged.
    pub(crate) fn live_output(&self, id: JobId) -> Vec<News> {
        let tails = self.jobs.get(&id).and_then(|job| job.tails.as_ref());
        let news = |(&host, tails)| {
            let name = Arc::<str>::from(self.host_name(host));
            pieces(tails).map(move |piece| News::Output { host, name: name.clone(), piece })
        };
        tails.into_iter().flat_map(|tails| &tails.hosts).flat_map(news).collect()
    }

    pub(super) fn handle_output(&mut self, id: JobId, host: HostId, mut piece: OutputChunk) {
        let name = self.host_name(host).into();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.rollout.is_running(host)) else {
            return;
        };
        let Some(LiveTails { tail_bytes, hosts, .. }) = &mut job.tails else { return };
        job.rollout.handle_heard(steady_ms(), host);
        let tail = &mut hosts.entry(host).or_default()[piece.stream as usize];
        tail.absorb(piece.offset, &piece.bytes, *tail_bytes);
        // A host may send more than its share after a restart, or because it is hostile.
        if piece.bytes.len() > *tail_bytes {
            piece = tail.chunks(piece.stream).next().unwrap_or(piece);
        }
        _ = job.news.send(News::Output { host, name, piece });
    }

    /// Moves an ended host's tails to disk, and makes sure that its outcome has their sizes.
    pub(super) fn keep_tails(&mut self, id: JobId, host: HostId, outcome: Outcome) -> Outcome {
        let live = self.jobs.get_mut(&id).and_then(|job| job.tails.as_mut()?.hosts.remove(&host));
        let Some(tails) = live else { return outcome };
        self.master.tails.put(id, host, &Vec::from_iter(pieces(&tails)));
        let said = outcome.output_bytes();
        outcome.with_output_bytes([0, 1].map(|at| said[at].max(tails[at].size())))
    }
}

fn pieces(tails: &[Tail; 2]) -> impl Iterator<Item = OutputChunk> {
    Stream::BOTH.into_iter().flat_map(|stream| tails[stream as usize].chunks(stream))
}
