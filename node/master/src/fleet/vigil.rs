//! Watches for the trouble that raises alerts, and keeps the counts that metrics show.

use std::collections::{BTreeMap, BTreeSet};

use covey_api::MasterRole;
use covey_base::{steady_ms, unix_ms};
use covey_spec::{JobKind, shorten};
use covey_stats::{FailureCounts, FailureRate, RefusalBursts, Tally};
use covey_types::{HostId, MonoTime, UnixMs, format_duration, format_size};

use super::alerts::Trouble;
use super::{Fleet, timestamp};

const DEFAULT_PATIENCE_MS: u64 = 60_000;
/// These two are multiples of that: what a rate is judged over, and how long an event's alert outlasts it.
const WINDOW: u64 = 5;
const QUIET: u64 = 10;
const LOOKS_A_PATIENCE: u64 = 12;
/// However large the fleet, looking takes at most this share of the time.
const REST_A_LOOK: u64 = 100;
/// One part in this many.
const LEAST_FREE_ON_MASTER: u64 = 10;
const LEAST_FREE_ON_HOST: u64 = 20;
const OWN_CERTIFICATE_NOTICE_MS: u64 = 14 * 86_400_000;
/// Of one zone's, in an alert's detail.
const MAX_NAMED: usize = 1000;

#[derive(Default)]
pub(super) struct Vigil {
    pub(super) look_at: UnixMs,
    /// These count from when this master began to lead.
    pub(super) totals: BTreeMap<JobKind, Tally>,
    pub(super) refusals: u64,
    pub(super) security_events: u64,
    failures: FailureRate,
    bursts: RefusalBursts,
    short_of_disk: BTreeSet<HostId>,
    masters_seen: BTreeMap<u32, UnixMs>,
}

impl Fleet {
    /// `source` is a user, or a stranger's address.
    pub(crate) fn note_refusal(&mut self, source: &str, detail: &str) {
        let window_ms = WINDOW * self.patience_ms();
        self.vigil.refusals += 1;
        if let Some(count) = self.vigil.bursts.record(covey_base::steady_time(), window_ms, source)
        {
            let detail = format!(
                "{count} refusals within {}; the last: {}",
                format_duration(window_ms),
                shorten(detail)
            );
            self.fire_alert(Trouble::Refusals, source, None, &detail);
        }
    }

    pub(super) fn note_disk(&mut self, host: HostId, facts: &BTreeMap<String, String>) {
        let number = |key: &str| facts.get(key)?.parse::<u64>().ok();
        match number("disk_free_mb").zip(number("disk_mb")) {
            Some((free, size)) if free < size / LEAST_FREE_ON_HOST => {
                self.vigil.short_of_disk.insert(host)
            }
            _ => self.vigil.short_of_disk.remove(&host),
        };
    }

    pub(super) fn keep_vigil(&mut self, now: UnixMs) {
        if now < self.vigil.look_at {
            return;
        }
        let patience_ms = self.patience_ms();
        self.note_own_load(now);
        self.watch_masters(now, patience_ms);
        self.watch_failures(now, WINDOW * patience_ms);
        // A new leader knows nothing yet, and must not take the last one's alerts for resolved.
        if now >= self.started_ms + patience_ms && !self.is_new_leader(now) {
            self.watch_hosts(now, patience_ms);
            self.watch_disks();
            self.watch_certificates();
            self.renew_postdated();
        }
        for kind in [Trouble::Security, Trouble::Refusals] {
            self.resolve_where(kind, |_, last_ms| last_ms + QUIET * patience_ms < now);
        }
        let is_gone = |subject: &str| {
            subject.strip_prefix("host ").is_none_or(|it| self.inventory.named(it).is_none())
        };
        let gone = BTreeSet::from_iter(
            self.alerts
                .firing(Trouble::Mismatch)
                .map(|it| it.0.subject.clone())
                .filter(|it| is_gone(it)),
        );
        self.resolve_where(Trouble::Mismatch, |subject, last_ms| {
            gone.contains(subject) && last_ms + QUIET * patience_ms < now
        });
        self.vigil.bursts.forget_quiet(MonoTime::from_ms(now), WINDOW * patience_ms);
        self.forget_resolved();
        let rest_ms = (patience_ms / LOOKS_A_PATIENCE).clamp(250, 5000);
        self.vigil.look_at = now + rest_ms.max(REST_A_LOOK * steady_ms().saturating_sub(now));
    }

    fn patience_ms(&self) -> u64 {
        self.master.config.alert_after.map_or(DEFAULT_PATIENCE_MS, |it| it.as_millis() as u64)
    }

    fn watch_hosts(&mut self, now: UnixMs, patience_ms: u64) {
        let is_down = |host: &HostId| {
            !self.tree.is_online(*host)
                && self.offline_since.get(host).unwrap_or(&self.started_ms) + patience_ms <= now
        };
        let is_any_offline = self.tree.online_count() < self.hosts.len();
        let down = self.hosts.keys().copied().take_while(|_| is_any_offline).filter(is_down);
        let (zones, mut relays) = (self.by_zone(down, "offline"), BTreeMap::new());
        for (at, zone) in self.zones.topology.zones().iter().enumerate() {
            for relay in zone
                .relays
                .iter()
                .filter(|it| self.inventory.named(&it.name).as_ref().is_some_and(is_down))
            {
                let (live, all) = (self.live_relays(at).count(), zone.relays.len());
                relays.insert(
                    relay.name.clone(),
                    format!("it is offline, and {} has {live} of {all} relays online", zone.name),
                );
            }
        }
        self.set_alerts(Trouble::HostsDown, zones);
        self.set_alerts(Trouble::RelayDown, relays);
    }

    fn watch_masters(&mut self, now: UnixMs, patience_ms: u64) {
        let Ok(masters) = self.master.describe_masters() else { return };
        let (mut voters, mut lost, mut standbys) = (0, Vec::new(), BTreeMap::new());
        for master in masters {
            let seen = self.vigil.masters_seen.entry(master.id).or_insert(now);
            *seen = if master.online { now } else { *seen };
            let is_down = *seen + patience_ms <= now;
            match master.role {
                MasterRole::Leader | MasterRole::Follower => {
                    voters += 1;
                    lost.extend(is_down.then_some(master.name));
                }
                MasterRole::Standby if is_down => {
                    standbys.insert(
                        master.name,
                        format!("it is out of touch, and lacks {} commits", master.behind),
                    );
                }
                _ => {}
            }
        }
        // Its first look was at its start, so one that was already down counts as that by now.
        if now >= self.started_ms + patience_ms + 2 * (patience_ms / LOOKS_A_PATIENCE) {
            let spare = (voters - lost.len()).saturating_sub(voters / 2 + 1);
            let detail = format!(
                "out of touch: {}; of {voters} masters, {spare} more can be lost",
                lost.join(", ")
            );
            self.set_alerts(
                Trouble::Quorum,
                (!lost.is_empty()).then(|| ("masters".into(), detail)).into_iter().collect(),
            );
            self.set_alerts(Trouble::StandbyDown, standbys);
        }
    }

    fn watch_failures(&mut self, now: UnixMs, window_ms: u64) {
        let counts = self.vigil.totals.values().map(Tally::failures).sum();
        match self.vigil.failures.evaluate(MonoTime::from_ms(now), window_ms, counts) {
            Some(FailureCounts { failed, counted: judged }) => {
                let detail = format!(
                    "{failed} of {judged} results in {} were failures; see `covey stats`",
                    format_duration(window_ms)
                );
                self.fire_alert(Trouble::FailureRate, "jobs", None, &detail);
            }
            None if now >= self.started_ms + window_ms => {
                self.resolve_alert(Trouble::FailureRate, "jobs")
            }
            None => {}
        }
    }

    fn watch_disks(&mut self) {
        self.vigil.short_of_disk.retain(|host| self.hosts.contains_key(host));
        let mut found = self
            .by_zone(self.vigil.short_of_disk.iter().copied(), "under 5% of the root disk is free");
        let space = covey_base::disk_space(&self.master.config.data).ok();
        if let Some(space) = space.filter(|it| it.free_bytes < it.size_bytes / LEAST_FREE_ON_MASTER)
        {
            let [free, size] = [space.free_bytes, space.size_bytes].map(format_size);
            found.insert(
                format!("master {}", self.master.name),
                format!("its store's disk has {free} free, of {size}"),
            );
        }
        self.set_alerts(Trouble::Disk, found);
    }

    /// A host renews by half of its certificate's life.
    fn watch_certificates(&mut self) {
        let soon = unix_ms() + self.master.certifier.lifetime.as_millis() as u64 / 4;
        let late =
            self.hosts.values().filter(|it| it.certified_ms < soon && self.tree.is_online(it.id));
        let mut found = self.by_zone(late.map(|it| it.id), "online, and failing to renew");
        if let Some(expiry) = self
            .master
            .certifier
            .own_expiry_ms()
            .filter(|&it| it < unix_ms() + OWN_CERTIFICATE_NOTICE_MS)
        {
            found.insert(
                "the API".into(),
                format!("that of --api-cert is good until {}", timestamp(expiry)),
            );
        }
        self.set_alerts(Trouble::Certificate, found);
    }

    /// For each zone with any of these hosts: its subject, and a detail that names them.
    fn by_zone(&self, hosts: impl Iterator<Item = HostId>, what: &str) -> BTreeMap<String, String> {
        let mut zones = BTreeMap::<&str, Vec<HostId>>::new();
        for (host, known) in hosts.filter_map(|host| Some((host, self.inventory.get(host)?))) {
            zones.entry(&known.zone).or_default().push(host);
        }
        let describe = |(zone, hosts): (&str, Vec<HostId>)| {
            let set =
                shorten(&self.fold(hosts.iter().copied().take(MAX_NAMED)).unwrap_or_default());
            let count =
                if hosts.len() == 1 { String::new() } else { format!(" ({} hosts)", hosts.len()) };
            (format!("zone {zone}"), format!("{what}: {set}{count}"))
        };
        zones.into_iter().map(describe).collect()
    }
}
