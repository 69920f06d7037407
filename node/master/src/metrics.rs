//! A master's metrics: its own and, while it leads, the fleet's. Only zones and fixed words are labels.

use covey_master_core::request::ReadMetrics;
use covey_master_core::{FleetMetrics, OnlineCount};
use covey_metrics::Metrics;
use covey_report::Status;
use covey_spec::JobKind;
use covey_stats::Tally;

use crate::leader::Leader;
use crate::node::Node;
use crate::raft::membership;

/// The bounds of the latency buckets are powers of four of a millisecond, from 4 ms to 70 minutes.
const BUCKETS: u32 = 11;

pub(crate) enum Leadership {
    Leads(Leader),
    Follows,
    NoLeader,
}

pub(crate) async fn collect(node: &Node, leadership: Leadership) -> Metrics {
    let leads = matches!(leadership, Leadership::Leads(_));
    let knows_leader = !matches!(leadership, Leadership::NoLeader);
    let mut metrics = Metrics::of_daemon(&node.certificates.identity, &node.config.data);
    metrics.gauge("covey_master_is_leader", "Whether this master leads.").set(u8::from(leads));
    metrics
        .gauge("covey_master_has_leader", "Whether it knows of a leader.")
        .set(u8::from(knows_leader));
    metrics
        .counter("covey_master_commits_total", "The commits that it has applied.")
        .set(node.replica.metrics().last_applied.map_or(0, |it| it.index));
    if let Some(expiry) = node.certificates.operator_certificate_expiry() {
        metrics
            .gauge(
                "covey_api_certificate_expiry_timestamp_seconds",
                "When the operator's certificate expires.",
            )
            .set(expiry.as_ms() / 1000);
    }
    let Leadership::Leads(leader) = leadership else { return metrics };
    if let Ok(masters) = membership::describe(&node.replica) {
        let online = masters.iter().filter(|it| it.online).count();
        metrics.gauge("covey_masters", "Masters, standbys included.");
        for (state, count) in by_state(OnlineCount { online, offline: masters.len() - online }) {
            metrics.add(&[("state", state)], count);
        }
    }
    if let Ok(fleet) = leader.ask(ReadMetrics {}).await {
        add_zones(&mut metrics, &fleet);
        add_alerts(&mut metrics, &fleet);
        add_jobs(&mut metrics, &fleet);
        add_workloads(&mut metrics, &fleet);
    }
    metrics
}

fn by_state(count: OnlineCount) -> [(&'static str, usize); 2] {
    [("online", count.online), ("offline", count.offline)]
}

fn add_zones(metrics: &mut Metrics, fleet: &FleetMetrics) {
    let add = |metrics: &mut Metrics, zone: &str, counts| {
        for (state, count) in by_state(counts) {
            metrics.add(&[("zone", zone), ("state", state)], count);
        }
    };
    metrics.gauge("covey_hosts", "Enrolled hosts.");
    for zone in &fleet.zones {
        add(metrics, &zone.name, zone.hosts);
    }
    metrics.gauge("covey_relays", "Declared relays.");
    for zone in &fleet.zones {
        add(metrics, &zone.name, zone.relays);
    }
}

fn add_alerts(metrics: &mut Metrics, fleet: &FleetMetrics) {
    metrics
        .counter("covey_refusals_total", "Requests that were refused for who made them.")
        .set(fleet.refusals);
    metrics
        .counter("covey_security_events_total", "Forged, replayed or expired messages.")
        .set(fleet.security_events);
    metrics.gauge("covey_alerts_firing", "Built-in alerts that fire.");
    for (kind, count) in &fleet.alerts {
        metrics.add(&[("alert", kind)], count);
    }
}

fn add_workloads(metrics: &mut Metrics, fleet: &FleetMetrics) {
    let mut add = |name, help, value_of: fn(&covey_api::WorkloadInfo) -> u32| {
        metrics.gauge(name, help);
        fleet.workloads.iter().for_each(|it| metrics.add(&[("workload", &it.name)], value_of(it)));
    };
    add("covey_workload_instances_wanted", "How many instances a workload should have.", |it| {
        it.count
    });
    add("covey_workload_instances_healthy", "How many of those are healthy.", |it| it.healthy);
    add("covey_workload_version", "The version of a workload that should run.", |it| it.version);
}

fn add_jobs(metrics: &mut Metrics, fleet: &FleetMetrics) {
    let none = Tally::default();
    let tally_of = |kind| fleet.totals.get(&kind).unwrap_or(&none);
    // A flow's results are counted under the kinds of its steps.
    let kinds_with_results = || JobKind::ALL.iter().copied().filter(|&kind| kind != JobKind::Flow);

    metrics
        .gauge("covey_jobs_running", "Jobs that have not ended, with flows and their steps.")
        .set(fleet.running_jobs);
    metrics.counter("covey_jobs_total", "Jobs that have ended.");
    for &kind in JobKind::ALL {
        let tally = tally_of(kind);
        let kind = kind.to_string();
        metrics.add(&[("kind", &kind), ("outcome", "ok")], tally.jobs_ok);
        metrics.add(&[("kind", &kind), ("outcome", "not_ok")], tally.jobs - tally.jobs_ok);
    }
    metrics.counter("covey_results_total", "Hosts' results.");
    for kind in kinds_with_results() {
        for status in Status::ALL {
            let count = tally_of(kind).statuses.get(&status).unwrap_or(&0);
            metrics.add(&[("kind", &kind.to_string()), ("status", &status.to_string())], count);
        }
    }
    metrics.histogram("covey_result_duration_seconds", "From a host's grant to its result.");
    for kind in kinds_with_results() {
        let latencies = &tally_of(kind).latencies;
        let kind = kind.to_string();
        for bound in (1..=BUCKETS).map(|power| f64::from(4u32.pow(power)) / 1000.0) {
            metrics.add_part(
                "_bucket",
                &[("kind", &kind), ("le", &bound.to_string())],
                latencies.count_within(bound),
            );
        }
        let count = latencies.count_within(f64::INFINITY);
        metrics.add_part("_bucket", &[("kind", &kind), ("le", "+Inf")], count);
        metrics.add_part("_sum", &[("kind", &kind)], latencies.total_seconds());
        metrics.add_part("_count", &[("kind", &kind)], count);
    }

    let mut all = Tally::default();
    for tally in fleet.totals.values() {
        all.merge(tally);
    }
    metrics
        .counter("covey_delivered_bytes_total", "What transfers delivered, to all hosts together.")
        .set(all.size_bytes);
    metrics.counter("covey_received_bytes_total", "What those hosts took off the network.");
    metrics.add(&[("from", "source")], all.received_bytes - all.peer_bytes);
    metrics.add(&[("from", "peers")], all.peer_bytes);
}
