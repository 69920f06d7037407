//! Looks at the fleet from time to time, and fires or resolves the alerts that are about its state.

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{MasterInfo, MasterRole};
use covey_spec::shorten;
use covey_stats::{FailureCounts, FailureRate, RefusalBursts, Tally};
use covey_types::{HostId, MonoTime, format_duration, format_size};

use super::{AlertKind, Alerts};
use crate::api::LeaderHealth;
use crate::context::{Context, Timer};
use crate::hosts::Hosts;
use crate::text::{host_actor, rfc3339};

/// The window over which a rate is judged, as a multiple of `--alert-after`.
const RATE_WINDOW: u64 = 5;
/// How long an alert about an event outlasts the last such event, as a multiple of `--alert-after`.
const AUTO_RESOLVE_AFTER: u64 = 10;
/// How many evaluations there are within `--alert-after`.
const EVALUATIONS_PER_DELAY: u64 = 12;
/// An evaluation visits every host. With a rest of 1 ms for this many, it takes about 1% of the time.
const HOSTS_PER_MS_OF_REST: u64 = 100;
/// A disk is short of room when less than one part in this many is free.
const LEAST_FREE_ON_MASTER: u64 = 10;
const LEAST_FREE_ON_HOST: u64 = 20;
const API_CERTIFICATE_NOTICE_MS: u64 = 14 * 86_400_000;
/// The most hosts of one zone that an alert's detail names.
const MAX_NAMED: usize = 1000;

/// The detail of each alert of one kind, by subject.
type Findings = BTreeMap<String, String>;

#[derive(Default)]
pub(crate) struct AlertEvaluator {
    failure_rate: FailureRate,
    refusal_bursts: RefusalBursts,
    short_of_disk: BTreeSet<HostId>,
    /// When each master was last online, or first looked at.
    masters_seen: BTreeMap<u32, MonoTime>,
}

impl AlertEvaluator {
    /// `source` is a user, or a stranger's address.
    pub(crate) fn note_refusal(
        &mut self,
        cx: &mut Context,
        alerts: &mut Alerts,
        source: &str,
        detail: &str,
    ) {
        cx.counters.refusals += 1;
        let window_ms = RATE_WINDOW * delay_ms(cx);
        if let Some(count) = self.refusal_bursts.record(cx.now.steady, window_ms, source) {
            let detail = format!(
                "{count} refusals within {}; the last: {}",
                format_duration(window_ms),
                shorten(detail)
            );
            alerts.fire(cx, AlertKind::Refusals, source, None, &detail);
        }
    }

    pub(crate) fn note_facts(&mut self, host: HostId, facts: &BTreeMap<String, String>) {
        let number = |key: &str| facts.get(key)?.parse::<u64>().ok();
        match number("disk_free_mb").zip(number("disk_mb")) {
            Some((free, size)) if free < size / LEAST_FREE_ON_HOST => {
                self.short_of_disk.insert(host)
            }
            _ => self.short_of_disk.remove(&host),
        };
    }

    /// Whether this leader has had time to learn the hosts' state. Before that, it must not take the last
    /// leader's alerts for resolved.
    pub(crate) fn knows_the_hosts(cx: &Context, hosts: &Hosts) -> bool {
        has_led_for(cx, delay_ms(cx)) && !hosts.may_be_reconnecting(cx)
    }

    pub(crate) fn evaluate(
        &mut self,
        cx: &mut Context,
        alerts: &mut Alerts,
        hosts: &Hosts,
        health: &LeaderHealth,
    ) {
        if let Some(masters) = &health.masters {
            self.evaluate_masters(cx, alerts, masters);
        }
        self.evaluate_failures(cx, alerts);
        if Self::knows_the_hosts(cx, hosts) {
            evaluate_offline_hosts(cx, alerts, hosts);
            self.evaluate_disks(cx, alerts, hosts, health);
            evaluate_certificates(cx, alerts, hosts, health);
        }
        resolve_quiet(cx, alerts, hosts);
        self.refusal_bursts.forget_quiet(cx.now.steady, RATE_WINDOW * delay_ms(cx));
        alerts.forget_old(cx);

        let rest_ms = (delay_ms(cx) / EVALUATIONS_PER_DELAY).clamp(250, 5000);
        let rest_ms = rest_ms.max(hosts.registry.len() as u64 / HOSTS_PER_MS_OF_REST);
        cx.timers.set(Timer::EvaluateAlerts, cx.now.steady.plus_ms(rest_ms));
    }

    fn evaluate_masters(&mut self, cx: &mut Context, alerts: &mut Alerts, masters: &[MasterInfo]) {
        let (now, delay_ms) = (cx.now.steady, delay_ms(cx));
        let mut voters = 0;
        let mut lost_voters = Vec::new();
        let mut lost_standbys = Findings::new();
        for master in masters {
            let seen = self.masters_seen.entry(master.id).or_insert(now);
            if master.online {
                *seen = now;
            }
            let is_down = now.ms_since(*seen) >= delay_ms;
            match master.role {
                MasterRole::Leader | MasterRole::Follower => {
                    voters += 1;
                    lost_voters.extend(is_down.then_some(master.name.as_str()));
                }
                MasterRole::Standby if is_down => {
                    let detail = format!("it is out of touch, and lacks {} commits", master.behind);
                    lost_standbys.insert(master.name.clone(), detail);
                }
                MasterRole::Standby | MasterRole::Joining | MasterRole::Leaving => {}
            }
        }
        // The first evaluation was when the lead began, so by now a master that was already down counts as down.
        if !has_led_for(cx, delay_ms + 2 * (delay_ms / EVALUATIONS_PER_DELAY)) {
            return;
        }
        let mut quorum = Findings::new();
        if !lost_voters.is_empty() {
            let spare = (voters - lost_voters.len()).saturating_sub(voters / 2 + 1);
            let detail = format!(
                "out of touch: {}; of {voters} masters, {spare} more can be lost",
                lost_voters.join(", ")
            );
            quorum.insert("masters".into(), detail);
        }
        alerts.set_all(cx, AlertKind::Quorum, &quorum);
        alerts.set_all(cx, AlertKind::StandbyDown, &lost_standbys);
    }

    fn evaluate_failures(&mut self, cx: &mut Context, alerts: &mut Alerts) {
        let window_ms = RATE_WINDOW * delay_ms(cx);
        let totals = cx.counters.totals.values().map(Tally::failures).sum();
        match self.failure_rate.evaluate(cx.now.steady, window_ms, totals) {
            Some(FailureCounts { failed, counted }) => {
                let window = format_duration(window_ms);
                let detail = format!(
                    "{failed} of {counted} results in {window} were failures; see `covey stats`"
                );
                alerts.fire(cx, AlertKind::FailureRate, "jobs", None, &detail);
            }
            None if has_led_for(cx, window_ms) => {
                alerts.resolve(cx, AlertKind::FailureRate, "jobs")
            }
            None => {}
        }
    }

    fn evaluate_disks(
        &mut self,
        cx: &mut Context,
        alerts: &mut Alerts,
        hosts: &Hosts,
        health: &LeaderHealth,
    ) {
        self.short_of_disk.retain(|&host| hosts.registry.is_enrolled(host));
        let mut found = by_zone(
            cx,
            hosts,
            self.short_of_disk.iter().copied(),
            "under 5% of the root disk is free",
        );
        if health.disk_free_bytes < health.disk_size_bytes / LEAST_FREE_ON_MASTER {
            let [free, size] = [health.disk_free_bytes, health.disk_size_bytes].map(format_size);
            found.insert(
                format!("master {}", cx.config.name),
                format!("its store's disk has {free} free, of {size}"),
            );
        }
        alerts.set_all(cx, AlertKind::Disk, &found);
    }
}

fn evaluate_offline_hosts(cx: &mut Context, alerts: &mut Alerts, hosts: &Hosts) {
    let is_down = |&host: &HostId| {
        hosts
            .network
            .offline_since(cx, host)
            .is_some_and(|since| cx.now.steady.ms_since(since) >= delay_ms(cx))
            && hosts.registry.drain_of(host, cx.now.wall).is_none()
    };
    let mut zones = Findings::new();
    let mut relays = Findings::new();
    if !hosts.are_all_online() {
        zones = by_zone(cx, hosts, hosts.registry.ids().filter(is_down), "offline");
        for (number, zone) in hosts.topology().zones().iter().enumerate() {
            for relay in zone
                .relays
                .iter()
                .filter(|it| hosts.registry.named(&it.name).as_ref().is_some_and(is_down))
            {
                let (online, all) = (hosts.online_relays(number).count(), zone.relays.len());
                let detail =
                    format!("it is offline, and {} has {online} of {all} relays online", zone.name);
                relays.insert(relay.name.clone(), detail);
            }
        }
    }
    alerts.set_all(cx, AlertKind::HostsDown, &zones);
    alerts.set_all(cx, AlertKind::RelayDown, &relays);
}

/// A host renews its certificate by half of its life, so one with only a quarter left is failing to.
fn evaluate_certificates(
    cx: &mut Context,
    alerts: &mut Alerts,
    hosts: &Hosts,
    health: &LeaderHealth,
) {
    let soon = cx.now.wall + cx.config.certificate_lifetime / 4;
    let late =
        hosts.registry.records().filter(|it| it.certified_until < soon && hosts.is_online(it.id));
    let mut found = by_zone(cx, hosts, late.map(|it| it.id), "online, and failing to renew");
    if let Some(expiry) = health.api_certificate_expiry
        && expiry < cx.now.wall.plus_ms(API_CERTIFICATE_NOTICE_MS)
    {
        found.insert(
            "the API".into(),
            format!("that of --api-cert is good until {}", rfc3339(expiry)),
        );
    }
    alerts.set_all(cx, AlertKind::Certificate, &found);
}

/// Resolves the alerts about events that have not come again for a while.
fn resolve_quiet(cx: &mut Context, alerts: &mut Alerts, hosts: &Hosts) {
    let quiet_since = cx.now.steady.minus_ms(AUTO_RESOLVE_AFTER * delay_ms(cx));
    for kind in [AlertKind::Security, AlertKind::Refusals] {
        alerts.resolve_where(cx, kind, |_, last_cause| last_cause < quiet_since);
    }
    // A mismatch between a host's journal and the store lasts until a check finds none, and a revoked host is never checked again.
    let prefix = host_actor("");
    alerts.resolve_where(cx, AlertKind::Mismatch, |subject, last_cause| {
        let host = subject.strip_prefix(&prefix).and_then(|name| hosts.registry.named(name));
        host.is_none() && last_cause < quiet_since
    });
}

/// Returns a finding for each zone that has any of these hosts, which names them after `problem`. Drained hosts do not count.
fn by_zone(
    cx: &Context,
    hosts: &Hosts,
    affected: impl Iterator<Item = HostId>,
    problem: &str,
) -> Findings {
    let mut zones = BTreeMap::<usize, Vec<HostId>>::new();
    for host in affected.filter(|&host| hosts.registry.drain_of(host, cx.now.wall).is_none()) {
        zones.entry(hosts.position(host).zone).or_default().push(host);
    }
    let describe = |(zone, members): (usize, Vec<HostId>)| {
        let set = shorten(&hosts.fold(members.iter().copied().take(MAX_NAMED)).unwrap_or_default());
        let count =
            if members.len() == 1 { String::new() } else { format!(" ({} hosts)", members.len()) };
        (
            format!("zone {}", hosts.topology().zones()[zone].name),
            format!("{problem}: {set}{count}"),
        )
    };
    zones.into_iter().map(describe).collect()
}

/// How long trouble must last to raise an alert.
fn delay_ms(cx: &Context) -> u64 {
    cx.config.alert_after.as_millis() as u64
}

fn has_led_for(cx: &Context, ms: u64) -> bool {
    cx.now.steady.ms_since(cx.lead_began) >= ms
}

#[cfg(test)]
mod tests {
    use crate::api::{Input, LeaderHealth, request};
    use crate::testing::{TestFleet, admin, host};

    fn firing(fleet: &mut TestFleet) -> Vec<String> {
        fleet.handle(Input::Health(LeaderHealth::default()));
        let alerts = fleet.ask(request::ListAlerts { caller: admin() }).unwrap();
        alerts.into_iter().filter(|it| it.resolved.is_none()).map(|it| it.detail).collect()
    }

    #[test]
    fn a_host_that_stays_offline_raises_an_alert_which_a_new_leader_keeps() {
        let mut fleet = TestFleet::with_hosts(2);
        fleet.advance(100_000);
        fleet.disconnect(host(2));
        fleet.advance(59_000);
        assert_eq!(firing(&mut fleet), [""; 0]);
        fleet.advance(1000);
        assert_eq!(firing(&mut fleet), ["offline: web2"]);

        fleet.change_leader();
        assert_eq!(firing(&mut fleet), ["offline: web2"]);
        fleet.connect(host(1));
        fleet.connect(host(2));
        fleet.advance(60_000);
        assert_eq!(firing(&mut fleet), [""; 0]);
    }
}
