//! The last bytes of each running task's output, which hosts send unasked.

use std::collections::BTreeMap;
use std::sync::Arc;

use covey_report::{Outcome, OutputChunk, Stream, Tail};
use covey_types::{HostId, JobId, MonoTime};

use crate::api::{Effect, JobUpdate};
use crate::context::Context;
use crate::hosts::Hosts;

/// A task that waits for its client says so every 5 s, so it counts as waiting for a little over twice that.
const WAITING_SHOWN_MS: u64 = 11_000;

pub(super) struct Tails {
    /// The most bytes of one stream.
    limit: usize,
    /// The tail of each host's stdout and stderr.
    tails: BTreeMap<HostId, [Tail; 2]>,
    /// When each host was last told to keep its task waiting for a client.
    waiting_for_client: BTreeMap<HostId, MonoTime>,
}

impl Tails {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, tails: BTreeMap::new(), waiting_for_client: BTreeMap::new() }
    }

    /// Keeps the end of a chunk, and passes it on to the job's subscribers.
    pub(super) fn publish(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        job: JobId,
        host: HostId,
        chunk: OutputChunk,
    ) {
        let chunk = self.absorb(host, chunk);
        cx.effect(Effect::JobUpdate(
            job,
            JobUpdate::Output { host, name: hosts.name(host).into(), chunk },
        ));
    }

    /// Returns the part of the chunk to pass on to subscribers.
    fn absorb(&mut self, host: HostId, chunk: OutputChunk) -> OutputChunk {
        let tail = &mut self.tails.entry(host).or_default()[chunk.stream as usize];
        tail.absorb(chunk.offset, &chunk.bytes, self.limit);
        // A host may send more than its share after a restart, or because it is hostile.
        if chunk.bytes.len() > self.limit {
            return tail.chunks(chunk.stream).next().unwrap_or(chunk);
        }
        chunk
    }

    pub(super) fn replay(&self, hosts: &Hosts) -> Vec<JobUpdate> {
        let mut updates = Vec::new();
        for (&host, tails) in &self.tails {
            let name = Arc::<str>::from(hosts.name(host));
            updates.extend(chunks(tails).map(|chunk| JobUpdate::Output {
                host,
                name: name.clone(),
                chunk,
            }));
        }
        updates
    }

    /// Hands an ended host's tails to the driver, and makes sure that its outcome has their sizes.
    pub(super) fn save(
        &mut self,
        cx: &mut Context,
        job: JobId,
        host: HostId,
        outcome: Outcome,
    ) -> Outcome {
        self.waiting_for_client.remove(&host);
        let Some(tails) = self.tails.remove(&host) else { return outcome };
        cx.effect(Effect::SaveTails { job, host, chunks: chunks(&tails).collect() });
        let reported = outcome.output_bytes();
        outcome.with_output_bytes([0, 1].map(|stream| reported[stream].max(tails[stream].size())))
    }

    pub(super) fn note_waiting_for_client(&mut self, host: HostId, since: Option<MonoTime>) {
        match since {
            Some(since) => self.waiting_for_client.insert(host, since),
            None => self.waiting_for_client.remove(&host),
        };
    }

    pub(super) fn is_waiting_for_client(&self, now: MonoTime, host: HostId) -> bool {
        self.waiting_for_client
            .get(&host)
            .is_some_and(|&since| now.ms_since(since) < WAITING_SHOWN_MS)
    }
}

fn chunks(tails: &[Tail; 2]) -> impl Iterator<Item = OutputChunk> {
    Stream::BOTH.into_iter().flat_map(|stream| tails[stream as usize].chunks(stream))
}
