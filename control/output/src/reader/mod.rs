//! One subscriber's way through a job's output: each byte once and in order, then each result.
//!
//! It holds no more than a tail for each host. Whatever lies between that and what the subscriber
//! has seen is asked of the host's spool, and only as fast as the subscriber takes it.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use covey_report::{OutputChunk, Stream, Tail};
use covey_spec::OutputBudget;
use covey_types::{HostId, MonoTime};
use covey_wire::{ReadReply, ReadRequest};

/// Reads in flight for one subscriber: 128 × 60 KiB is the most that a stalled one holds.
const MAX_READS_IN_FLIGHT: u32 = 128;
const RETRY_MS: u64 = 250;

/// `R` is a host's result, which is held until all of that host's output has been shown.
pub struct OutputReader<R> {
    waits_for_offline_hosts: bool,
    cursors: BTreeMap<(HostId, Stream), Cursor>,
    /// The streams that have bytes to fetch, in the order in which they get a read.
    behind: VecDeque<(HostId, Stream)>,
    /// The streams whose last read failed, each with the time of its next try.
    retries: VecDeque<(MonoTime, (HostId, Stream))>,
    reads_in_flight: u32,
    results: VecDeque<(HostId, R)>,
    ended: BTreeSet<HostId>,
    shown: VecDeque<ReaderEvent<R>>,
}

#[derive(Default)]
struct Cursor {
    shown: u64,
    /// Where the next read starts, while any is in flight.
    asked: u64,
    reads_in_flight: u32,
    /// The stream is in `behind` or in `retries`.
    queued: bool,
    /// A read has failed, so those after it are of no use, and the next must wait.
    broken: bool,
    tail: Tail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    pub host: HostId,
    pub stream: Stream,
    pub offset: u64,
    pub length: u32,
}

/// Each [`Fetch`] gets one, and one host's come in the order of asking.
#[derive(Clone, Debug)]
pub enum FetchReply {
    Chunk(ReadReply),
    /// The host is offline or silent. `lasting` says that this is more than a reconnection.
    Offline {
        lasting: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum ReaderEvent<R> {
    Bytes { host: HostId, stream: Stream, offset: u64, bytes: Bytes },
    Cut { host: HostId, stream: Stream, offset: u64, bytes: u64, reason: String },
    Result(HostId, R),
}

impl<R> OutputReader<R> {
    pub fn new(waits_for_offline_hosts: bool) -> Self {
        Self {
            waits_for_offline_hosts,
            cursors: BTreeMap::new(),
            behind: VecDeque::new(),
            retries: VecDeque::new(),
            reads_in_flight: 0,
            results: VecDeque::new(),
            ended: BTreeSet::new(),
            shown: VecDeque::new(),
        }
    }

    /// The subscriber already has this much, from an earlier connection. Call it first.
    pub fn skip(&mut self, host: HostId, stream: Stream, bytes: u64) {
        self.cursors.entry((host, stream)).or_default().shown = bytes;
    }

    /// Whether any of a host's output, which is of these sizes, has yet to be shown.
    pub fn lacks(&self, host: HostId, sizes: [u64; 2]) -> bool {
        let shown = |stream| self.cursors.get(&(host, stream)).map_or(0, |cursor| cursor.shown);
        Stream::BOTH.into_iter().any(|stream| shown(stream) < sizes[stream as usize])
    }

    pub fn has_ended(&self, host: HostId) -> bool {
        self.ended.contains(&host)
    }

    pub fn handle_chunk(
        &mut self,
        host: HostId,
        OutputChunk { stream, offset, bytes }: &OutputChunk,
    ) {
        if !self.ended.contains(&host) {
            let cursor = self.cursors.entry((host, *stream)).or_default();
            cursor.tail.absorb(*offset, bytes, OutputBudget::MAX_TAIL_BYTES);
            self.advance((host, *stream));
        }
    }

    /// Results are shown in the order in which they are given.
    pub fn handle_result(&mut self, host: HostId, sizes: [u64; 2], result: R) {
        for (stream, offset) in Stream::BOTH.into_iter().zip(sizes).filter(|&(_, size)| size > 0) {
            self.handle_chunk(host, &OutputChunk { stream, offset, bytes: Bytes::new() });
        }
        self.ended.insert(host);
        self.results.push_back((host, result));
    }

    pub fn handle_answer(&mut self, now: MonoTime, ask: Fetch, answer: FetchReply) {
        let (key, waits_for_offline_hosts) = ((ask.host, ask.stream), self.waits_for_offline_hosts);
        self.reads_in_flight -= 1;
        let Some(cursor) = self.cursors.get_mut(&key) else { return };
        cursor.reads_in_flight -= 1;
        let (shown, size) = (cursor.shown, cursor.tail.size());
        match answer {
            _ if ask.offset + u64::from(ask.length) <= shown => {}
            _ if ask.offset > shown => cursor.asked = u64::MAX,
            FetchReply::Chunk(ReadReply::Bytes(mut bytes)) if !bytes.is_empty() => {
                bytes.truncate(ask.length as usize);
                let seen = ((shown - ask.offset) as usize).min(bytes.len());
                cursor.show(key, bytes.slice(seen..), &mut self.shown);
            }
            // The tail has supplied the start of this read, so the host may well have dropped that part.
            FetchReply::Chunk(ReadReply::Gone { .. }) if ask.offset < shown => {
                cursor.asked = u64::MAX
            }
            // The host's disk is full. Its tail will come when the task ends or goes quiet.
            FetchReply::Chunk(ReadReply::Gone { until: u64::MAX, .. })
                if waits_for_offline_hosts
                    && !self.ended.contains(&ask.host)
                    && cursor.tail.offset() <= shown =>
            {
                cursor.broken = true
            }
            FetchReply::Chunk(ReadReply::Gone { until, reason }) if until > ask.offset => {
                cursor.cut(key, until.min(size), reason, &mut self.shown);
            }
            FetchReply::Offline { lasting: true }
                if !waits_for_offline_hosts || self.ended.contains(&ask.host) =>
            {
                cursor.cut(key, size, "the host cannot be reached".into(), &mut self.shown);
            }
            FetchReply::Offline { .. } | FetchReply::Chunk(_) => cursor.broken = true,
        }
        if cursor.broken
            && cursor.reads_in_flight == 0
            && !std::mem::replace(&mut cursor.queued, true)
        {
            self.retries.push_back((now.plus_ms(RETRY_MS), key));
        }
        self.advance(key);
    }

    pub fn poll_fetch(&mut self, now: MonoTime) -> Option<Fetch> {
        while let Some((_, key)) = self.retries.pop_front_if(|(until, _)| *until <= now) {
            self.cursors.entry(key).and_modify(|it| (it.queued, it.broken) = (false, false));
            self.advance(key);
        }
        while self.reads_in_flight < MAX_READS_IN_FLIGHT {
            let key @ (host, stream) = self.behind.pop_front()?;
            let Some(cursor) = self.cursors.get_mut(&key) else { continue };
            cursor.queued = false;
            if cursor.broken && cursor.reads_in_flight == 0 {
                cursor.queued = true;
                self.retries.push_back((now.plus_ms(RETRY_MS), key));
            } else if let Some(offset) = cursor.next_read() {
                let length =
                    (cursor.tail.size() - offset).min(ReadRequest::MAX_BYTES.into()) as u32;
                (cursor.asked, cursor.reads_in_flight) =
                    (offset + u64::from(length), cursor.reads_in_flight + 1);
                self.reads_in_flight += 1;
                self.advance(key);
                return Some(Fetch { host, stream, offset, length });
            }
        }
        None
    }

    pub fn poll_timeout(&self) -> Option<MonoTime> {
        self.retries.front().map(|&(until, _)| until)
    }

    pub fn poll_event(&mut self) -> Option<ReaderEvent<R>> {
        self.shown.pop_front().or_else(|| {
            let (host, _) = *self.results.front()?;
            let keys = Stream::BOTH.map(|stream| (host, stream));
            if keys.iter().filter_map(|key| self.cursors.get(key)).any(Cursor::is_behind) {
                return None;
            }
            keys.iter().for_each(|key| _ = self.cursors.remove(key));
            self.results.pop_front().map(|(host, result)| ReaderEvent::Result(host, result))
        })
    }

    /// How many results are waiting for their turn.
    pub fn held_results(&self) -> usize {
        self.results.len()
    }

    /// All that it has been told of has been shown.
    pub fn is_idle(&self) -> bool {
        let queues = [self.shown.len(), self.results.len(), self.behind.len(), self.retries.len()];
        self.reads_in_flight == 0 && queues == [0; 4]
    }

    /// Shows what the tail can supply, and queues the cursor if there is more to ask for.
    fn advance(&mut self, key: (HostId, Stream)) {
        let Some(cursor) = self.cursors.get_mut(&key) else { return };
        let known = Bytes::copy_from_slice(cursor.tail.from(cursor.shown));
        cursor.show(key, known, &mut self.shown);
        if !cursor.is_behind() {
            let size = cursor.tail.size();
            cursor.tail = Tail::default();
            cursor.tail.absorb(size, &[], 0);
        }
        if cursor.next_read().is_some() && !std::mem::replace(&mut cursor.queued, true) {
            self.behind.push_back(key);
        }
    }
}

impl Cursor {
    fn is_behind(&self) -> bool {
        self.shown < self.tail.size()
    }

    fn next_read(&self) -> Option<u64> {
        let offset =
            if self.reads_in_flight == 0 { self.shown } else { self.asked.max(self.shown) };
        (!self.broken && self.reads_in_flight < ReadRequest::MAX_AHEAD && offset < self.tail.size())
            .then_some(offset)
    }

    fn show<R>(
        &mut self,
        (host, stream): (HostId, Stream),
        bytes: Bytes,
        to: &mut VecDeque<ReaderEvent<R>>,
    ) {
        if !bytes.is_empty() {
            let offset = self.shown;
            self.shown += bytes.len() as u64;
            to.push_back(ReaderEvent::Bytes { host, stream, offset, bytes });
        }
    }

    /// Gives up on the bytes before `until`, but for those that the tail has.
    fn cut<R>(
        &mut self,
        (host, stream): (HostId, Stream),
        until: u64,
        reason: String,
        to: &mut VecDeque<ReaderEvent<R>>,
    ) {
        let (offset, known) = (self.shown, self.tail.offset());
        self.shown = if known > offset { until.min(known) } else { until }.max(offset);
        if let bytes @ 1.. = self.shown - offset {
            to.push_back(ReaderEvent::Cut { host, stream, offset, bytes, reason });
        }
    }
}
