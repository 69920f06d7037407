//! What the agent reports of its own work: to Prometheus, and as a relay to the master.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use covey_agent_core::Agent;
use covey_link::{Listener, Router};
use covey_metrics::Metrics;
use covey_pki::Identity;
use covey_report::Status;
use covey_types::HostId;
use covey_wire::RelayLoad;
use tokio::sync::oneshot;

use super::{Event, EventSender};
use crate::connection::HostKeys;

pub(super) struct AgentMetrics {
    identity: Arc<Identity>,
    data: PathBuf,
    results: BTreeMap<Status, u64>,
    received_bytes: u64,
    /// When the relay's load was last reported, or else when the agent started.
    load_reported_at: Instant,
    /// The processor time that the thread had used by `load_reported_at`.
    thread_time: Duration,
}

pub(super) fn serve(listener: Listener, events: EventSender) -> impl Future<Output = ()> {
    covey_metrics::serve(listener, move || {
        let (reply, answer) = oneshot::channel();
        events.send(Event::Scrape(reply));
        async { answer.await.ok() }
    })
}

impl AgentMetrics {
    pub(super) fn new(identity: Arc<Identity>, data: PathBuf) -> Self {
        Self {
            identity,
            data,
            results: BTreeMap::new(),
            received_bytes: 0,
            load_reported_at: Instant::now(),
            thread_time: Duration::ZERO,
        }
    }

    pub(super) fn count_result(&mut self, status: Status, received_bytes: u64) {
        *self.results.entry(status).or_default() += 1;
        self.received_bytes += received_bytes;
    }

    pub(super) fn scrape(&self, core: &Agent<HostKeys>) -> Metrics {
        let live = core.live_counts();
        let mut metrics = Metrics::of_daemon(&self.identity, &self.data);
        metrics
            .gauge("covey_agent_connected", "Whether the master has taken this host in.")
            .set(u8::from(core.is_welcomed()));
        metrics
            .gauge("covey_agent_tasks", "Commands that run, and transfers that it has a part in.");
        metrics.add(&[("kind", "command")], live.commands);
        metrics.add(&[("kind", "transfer")], live.transfers);
        metrics.counter(
            "covey_agent_results_total",
            "Jobs that have ended here, but for pings and pulls.",
        );
        for status in Status::ALL {
            metrics
                .add(&[("status", &status.to_string())], self.results.get(&status).unwrap_or(&0));
        }
        metrics
            .counter("covey_agent_received_bytes_total", "What those have taken off the network.")
            .set(self.received_bytes);
        metrics
    }

    /// Measures the load since the last call. One thread serves all of a relay's links, so the time of
    /// that thread is the relay's limit.
    pub(super) fn relay_load(&mut self, router: &Router) -> RelayLoad {
        let now = Instant::now();
        let usage = covey_base::usage();
        let period = now - std::mem::replace(&mut self.load_reported_at, now);
        let busy = usage.thread_time.saturating_sub(self.thread_time);
        self.thread_time = usage.thread_time;
        let sent =
            router.borders.rates.take_sent_bytes().into_iter().filter(|&(_, bytes)| bytes > 0);
        RelayLoad {
            over_ms: period.as_millis() as u64,
            busy_ms: busy.as_millis() as u64,
            open_files: usage.open_files,
            most_files: usage.most_files,
            sent_bytes: sent.map(|(node, bytes)| (HostId(node), bytes)).collect(),
        }
    }
}
