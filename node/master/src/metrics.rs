//! A master's metrics: its own and, while it leads, the fleet's. Only zones and fixed words are labels.

use std::sync::Arc;

use covey_link::Listener;
use covey_metrics::Metrics;
use covey_report::Status;
use covey_spec::JobKind;
use covey_stats::Tally;

use crate::cluster::{Master, Office};
use crate::fleet::Census;

const KINDS: [JobKind; 6] =
    [JobKind::Ping, JobKind::Exec, JobKind::Push, JobKind::Pull, JobKind::Flow, JobKind::Upgrade];
const STATES: [&str; 2] = ["online", "offline"];
/// Powers of four of a millisecond, from 4 ms to 70 minutes.
const BUCKETS: u32 = 11;

impl Master {
    pub(crate) fn serve_metrics(
        self: &Arc<Self>,
        listener: Listener,
    ) -> impl Future<Output = ()> + use<> {
        let master = Arc::downgrade(self);
        covey_metrics::serve(listener, move || {
            let master = master.upgrade();
            async move { Some(master?.metrics().await) }
        })
    }

    pub(crate) async fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::of_daemon(&self.certifier.identity, &self.config.data);
        let (reign, has_leader) = (self.reign(), !matches!(*self.office.borrow(), Office::Vacant));
        metrics
            .gauge("covey_master_is_leader", "Whether this master leads.")
            .set(u8::from(reign.is_some()));
        metrics
            .gauge("covey_master_has_leader", "Whether it knows of a leader.")
            .set(u8::from(has_leader));
        metrics
            .counter("covey_master_commits_total", "The commits that it has applied.")
            .set(self.replica.metrics().last_applied.map_or(0, |it| it.index));
        if let Some(expiry_ms) = self.certifier.own_expiry_ms() {
            metrics
                .gauge(
                    "covey_api_certificate_expiry_timestamp_seconds",
                    "When the operator's certificate expires.",
                )
                .set(expiry_ms / 1000);
        }
        let Some(reign) = reign else { return metrics };
        if let Ok(masters) = self.describe_masters() {
            let online = masters.iter().filter(|it| it.online).count();
            metrics.gauge("covey_masters", "Masters, standbys included.");
            STATES
                .into_iter()
                .zip([online, masters.len() - online])
                .for_each(|(state, count)| metrics.add(&[("state", state)], count));
        }
        if let Ok(census) = reign.mailbox.read(|fleet| Ok(fleet.census())).await {
            add_fleet(&mut metrics, &census);
            add_jobs(&mut metrics, &census);
        }
        metrics
    }
}

fn add_fleet(metrics: &mut Metrics, census: &Census) {
    for (at, (name, help)) in
        [("covey_hosts", "Enrolled hosts."), ("covey_relays", "Declared relays.")]
            .into_iter()
            .enumerate()
    {
        metrics.gauge(name, help);
        for (zone, counts) in &census.zones {
            STATES
                .into_iter()
                .zip(counts[at])
                .for_each(|(state, count)| metrics.add(&[("zone", zone), ("state", state)], count));
        }
    }
    metrics
        .counter("covey_refusals_total", "Requests that were refused for who made them.")
        .set(census.refusals);
    metrics
        .counter("covey_security_events_total", "Forged, replayed or expired messages.")
        .set(census.security_events);
    metrics.gauge("covey_alerts_firing", "Built-in alerts that fire.");
    census.alerts.iter().for_each(|(kind, count)| metrics.add(&[("alert", kind)], count));
}

fn add_jobs(metrics: &mut Metrics, census: &Census) {
    let kinds =
        KINDS.map(|kind| (kind.to_string(), census.totals.get(&kind).cloned().unwrap_or_default()));
    let of_hosts = || kinds.iter().filter(|(kind, _)| kind != "flow");
    metrics
        .gauge("covey_jobs_running", "Jobs that have not ended, with flows and their steps.")
        .set(census.running_jobs);
    metrics.counter("covey_jobs_total", "Jobs that have ended.");
    for (kind, tally) in &kinds {
        metrics.add(&[("kind", kind), ("outcome", "ok")], tally.jobs_ok);
        metrics.add(&[("kind", kind), ("outcome", "not_ok")], tally.jobs - tally.jobs_ok);
    }
    metrics.counter("covey_results_total", "Hosts' results.");
    for (kind, tally) in of_hosts() {
        for status in Status::ALL {
            metrics.add(
                &[("kind", kind), ("status", &status.to_string())],
                tally.statuses.get(&status).unwrap_or(&0),
            );
        }
    }
    metrics.histogram("covey_result_duration_seconds", "From a host's grant to its result.");
    for (kind, Tally { latencies, .. }) in of_hosts() {
        for bound in (1..=BUCKETS).map(|power| f64::from(4u32.pow(power)) / 1000.0) {
            metrics.add_part(
                "_bucket",
                &[("kind", kind), ("le", &bound.to_string())],
                latencies.count_within(bound),
            );
        }
        let count = latencies.count_within(f64::INFINITY);
        metrics.add_part("_bucket", &[("kind", kind), ("le", "+Inf")], count);
        metrics.add_part("_sum", &[("kind", kind)], latencies.total_seconds());
        metrics.add_part("_count", &[("kind", kind)], count);
    }
    let mut all = Tally::default();
    kinds.iter().for_each(|(_, tally)| all.merge(tally));
    metrics
        .counter("covey_delivered_bytes_total", "What transfers delivered, to all hosts together.")
        .set(all.size_bytes);
    metrics.counter("covey_received_bytes_total", "What those hosts took off the network.");
    metrics.add(&[("from", "source")], all.received_bytes - all.peer_bytes);
    metrics.add(&[("from", "peers")], all.peer_bytes);
}
