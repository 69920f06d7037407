//! What the agent says of its own work: to Prometheus, and as a relay to the master.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use covey_link::Listener;
use covey_metrics::Metrics;
use covey_report::{Outcome, Status};
use covey_types::HostId;
use covey_wire::{RelayLoad, Up};
use tokio::sync::oneshot;

use super::{News, Tasks};

#[derive(Default)]
pub(super) struct Figures {
    results: BTreeMap<Status, u64>,
    received_bytes: u64,
    /// When its load was last told, and the processor time that it had used by then.
    told: Option<(Instant, Duration)>,
}

impl Figures {
    pub(super) fn count(&mut self, outcome: &Outcome) {
        *self.results.entry(outcome.status).or_default() += 1;
        self.received_bytes += outcome.received_bytes.unwrap_or(0);
    }
}

impl Tasks {
    pub(crate) fn serve_metrics(&self, listener: Listener) -> impl Future<Output = ()> + use<> {
        let news = self.newsman.clone();
        covey_metrics::serve(listener, move || {
            let (reply, answer) = oneshot::channel();
            _ = news.send(News::Scrape(reply));
            async { answer.await.ok() }
        })
    }

    pub(super) fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::of_daemon(&self.identity, &self.data);
        metrics
            .gauge("covey_agent_connected", "Whether the master has taken this host in.")
            .set(u8::from(self.is_connected()));
        metrics
            .gauge("covey_agent_tasks", "Commands that run, and transfers that it has a part in.");
        metrics.add(&[("kind", "command")], self.commands.len());
        metrics.add(
            &[("kind", "transfer")],
            self.transfers.len() + self.ends.len() + self.pulled.len(),
        );
        metrics.counter(
            "covey_agent_results_total",
            "Jobs that have ended here, but for pings and pulls.",
        );
        for status in Status::ALL {
            metrics.add(
                &[("status", &status.to_string())],
                self.figures.results.get(&status).unwrap_or(&0),
            );
        }
        metrics
            .counter("covey_agent_received_bytes_total", "What those have taken off the network.")
            .set(self.figures.received_bytes);
        metrics
    }

    /// All of a relay's links are served by this one thread, which is thus its limit.
    pub(super) fn tell_load(&mut self) {
        let Some(router) = self.uplink.as_ref().map(|it| &it.router).filter(|it| it.is_relay())
        else {
            return;
        };
        let (now, usage) = (Instant::now(), covey_base::usage());
        let (since, time) = self
            .figures
            .told
            .replace((now, usage.thread_time))
            .unwrap_or((self.started, Duration::ZERO));
        let sent = router.take_sent_bytes().into_iter().filter(|&(_, bytes)| bytes > 0);
        self.send(Up::Load(RelayLoad {
            over_ms: (now - since).as_millis() as u64,
            busy_ms: usage.thread_time.saturating_sub(time).as_millis() as u64,
            open_files: usage.open_files,
            most_files: usage.most_files,
            sent_bytes: sent.map(|(node, bytes)| (HostId(node), bytes)).collect(),
        }));
    }
}
