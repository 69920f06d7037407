//! The reads of output that subscribers make on hosts' spools, until each is answered or given up.

use std::collections::{BTreeMap, BTreeSet};

use covey_output::{Fetch, FetchReply};
use covey_types::{HostId, JobId, MonoTime};
use covey_wire::{Down, ReadReply, ReadRequest};

use crate::api::{ClientId, Effect};
use crate::context::{Context, RECONNECT_MS, Timer};
use crate::hosts::Hosts;

/// How long a host that is online may take over a read.
const READ_TIMEOUT_MS: u64 = 30_000;

pub(crate) struct OutputReads {
    last_id: u64,
    /// By id, and so oldest first.
    pending: BTreeMap<u64, PendingRead>,
    by_host: BTreeSet<(HostId, u64)>,
}

struct PendingRead {
    subscriber: ClientId,
    fetch: Fetch,
    deadline: MonoTime,
}

impl OutputReads {
    /// Ids start at random, so that a reply which a relay has kept answers no later leader's read.
    pub(crate) fn new(cx: &mut Context) -> Self {
        Self { last_id: cx.random() >> 1, pending: BTreeMap::new(), by_host: BTreeSet::new() }
    }

    pub(crate) fn fetch(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        subscriber: ClientId,
        job: JobId,
        reader: Option<u64>,
        fetch: Fetch,
    ) {
        let Fetch { host, stream, offset, length } = fetch;
        if let Some(since) = hosts.network.offline_since(cx, host) {
            let reply =
                FetchReply::Offline { lasting: cx.now.steady.ms_since(since) > RECONNECT_MS };
            return cx.effect(Effect::Fetched { subscriber, fetch, reply });
        }
        self.last_id += 1;
        let id = self.last_id;
        self.pending.insert(
            id,
            PendingRead { subscriber, fetch, deadline: cx.now.steady.plus_ms(READ_TIMEOUT_MS) },
        );
        self.by_host.insert((host, id));
        self.set_timer(cx);
        cx.send(
            host,
            Down::Read { id, job, request: ReadRequest { reader, stream, offset, length } },
        );
    }

    pub(crate) fn handle_reply(
        &mut self,
        cx: &mut Context,
        host: HostId,
        id: u64,
        reply: ReadReply,
    ) {
        if self.by_host.contains(&(host, id)) {
            self.answer(cx, id, FetchReply::Chunk(reply));
        }
    }

    pub(crate) fn handle_offline(&mut self, cx: &mut Context, host: HostId) {
        while let Some(&(_, id)) = self.by_host.range((host, 0)..=(host, u64::MAX)).next() {
            self.answer(cx, id, FetchReply::Offline { lasting: false });
        }
    }

    pub(crate) fn handle_timeout(&mut self, cx: &mut Context) {
        while let Some((&id, _)) =
            self.pending.first_key_value().filter(|(_, read)| read.deadline <= cx.now.steady)
        {
            self.answer(cx, id, FetchReply::Offline { lasting: true });
        }
        self.set_timer(cx);
    }

    fn answer(&mut self, cx: &mut Context, id: u64, reply: FetchReply) {
        if let Some(PendingRead { subscriber, fetch, .. }) = self.pending.remove(&id) {
            self.by_host.remove(&(fetch.host, id));
            self.set_timer(cx);
            cx.effect(Effect::Fetched { subscriber, fetch, reply });
        }
    }

    fn set_timer(&self, cx: &mut Context) {
        cx.timers.set_or_cancel(
            Timer::OutputReads,
            self.pending.values().next().map(|read| read.deadline),
        );
    }
}

#[cfg(test)]
mod tests {
    use covey_report::Stream;
    use covey_wire::Up;

    use super::*;
    use crate::api::Input;
    use crate::testing::{TestFleet, host};

    fn replies(fleet: &mut TestFleet) -> Vec<FetchReply> {
        let reply =
            |effect| if let Effect::Fetched { reply, .. } = effect { Some(reply) } else { None };
        fleet.take_effects().into_iter().filter_map(reply).collect()
    }

    #[test]
    fn only_the_host_that_was_asked_can_answer_and_silence_ends_the_read() {
        let mut fleet = TestFleet::with_hosts(2);
        let fetches = vec![Fetch { host: host(1), stream: Stream::Stdout, offset: 0, length: 9 }];
        fleet.handle(Input::FetchOutput {
            subscriber: ClientId(1),
            job: JobId(1),
            reader: None,
            fetches,
        });
        let [Down::Read { id, .. }] = fleet.take_sent(host(1))[..] else {
            panic!("no read was sent")
        };
        fleet.say(
            host(2),
            Up::ReadReply { id, reply: ReadReply::Busy, mac: [0; 32].into(), is_encrypted: false },
        );
        assert!(replies(&mut fleet).is_empty());
        fleet.advance(READ_TIMEOUT_MS);
        assert!(matches!(replies(&mut fleet)[..], [FetchReply::Offline { lasting: true }]));
    }
}
