//! The whole fleet in a few figures: for `covey status`, the metrics and `covey ca`.

use covey_access::Ability;
use covey_types::HostId;
use covey_workload::Kind;

use super::pending;
use crate::api::{CaStatus, Caller, FleetCounts, FleetMetrics, OnlineCount, ZoneMetrics};
use crate::cluster::Cluster;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Viewer};
use crate::subsystems::Subsystems;

pub(super) fn count(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
) -> Result<FleetCounts, ApiError> {
    let pending = pending::list(state, cx, caller)?.len();
    let Subsystems { hosts, jobs, flows, alerts, .. } = &*state;
    let host_count = match Viewer::new(caller, &hosts.registry).scope.visible() {
        Some(visible) => {
            out_of(visible.iter().filter(|&&host| hosts.is_online(host)).count(), visible.len())
        }
        None => out_of(hosts.network.online_count(), hosts.registry.len()),
    };
    let mut relays = OnlineCount::default();
    let running_jobs = if caller.user.can(Ability::Admin) {
        for OnlineCount { online, offline } in
            (0..hosts.topology().zones().len()).map(|zone| count_relays(hosts, zone))
        {
            relays.online += online;
            relays.offline += offline;
        }
        jobs.len() - jobs.count_steps() + flows.len()
    } else {
        jobs.of_user(caller.name()).filter(|job| job.record().step_of.is_none()).count()
            + flows.of_user(caller.name()).count()
    };
    let firing_alerts = alerts.visible_to(caller).filter(|alert| alert.resolved.is_none()).count();
    Ok(FleetCounts { hosts: host_count, relays, running_jobs, firing_alerts, pending })
}

pub(super) fn metrics(state: &Subsystems, cx: &Context) -> FleetMetrics {
    let hosts = &state.hosts;
    let zones = hosts.topology().zones().iter().zip(count_by_zone(hosts)).enumerate();
    let zones = zones.map(|(number, (zone, count))| ZoneMetrics {
        name: zone.name.clone(),
        hosts: count,
        relays: count_relays(hosts, number),
    });
    FleetMetrics {
        zones: zones.collect(),
        running_jobs: state.jobs.len() + state.flows.len(),
        totals: cx.counters.totals.clone(),
        refusals: cx.counters.refusals,
        security_events: cx.counters.security_events,
        alerts: state.alerts.count_firing(),
        workloads: state
            .workloads
            .catalog
            .iter()
            .filter(|it| it.spec().kind != Kind::Batch)
            .map(|it| it.describe())
            .collect(),
    }
}

pub(crate) fn ca_status(state: &Subsystems) -> CaStatus {
    let behind = state.hosts.fold(hosts_behind(&state.hosts, &state.cluster));
    CaStatus { authority: state.cluster.authority().clone(), behind }
}

/// Returns the online hosts whose certificates are of an earlier generation than the CA's.
pub(crate) fn hosts_behind(hosts: &Hosts, cluster: &Cluster) -> Vec<HostId> {
    let is_behind = |&host: &HostId| {
        hosts.network.session(host).is_some_and(|it| it.generation < cluster.authority().generation)
    };
    hosts.network.online().filter(is_behind).collect()
}

/// Counts the hosts of each zone, in the topology's order.
pub(super) fn count_by_zone(hosts: &Hosts) -> Vec<OnlineCount> {
    let mut counts = vec![OnlineCount::default(); hosts.topology().zones().len()];
    for (host, position) in hosts.registry.positions() {
        if hosts.is_online(host) {
            counts[position.zone].online += 1;
        } else {
            counts[position.zone].offline += 1;
        }
    }
    counts
}

/// A declared relay that has not enrolled counts as offline.
fn count_relays(hosts: &Hosts, zone: usize) -> OnlineCount {
    out_of(hosts.online_relays(zone).count(), hosts.topology().zones()[zone].relays.len())
}

fn out_of(online: usize, all: usize) -> OnlineCount {
    OnlineCount { online, offline: all.saturating_sub(online) }
}
