//! Turns what relays say of their load into the strain on them and on their borders.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_stats::{Period, Utilization};
use covey_types::{HostId, UnixMs};
use covey_wire::RelayLoad;
use covey_wire::tree::MASTER;

use super::Fleet;

const OWN_EVERY_MS: u64 = 15_000;

#[derive(Default)]
pub(super) struct Strains {
    /// What has yet to be rolled up.
    fresh: Period,
    /// When the master last took its own, and the processor time that it had used by then.
    own: Option<(UnixMs, Duration)>,
}

impl Fleet {
    pub(crate) fn take_strains(&mut self) -> Period {
        std::mem::take(&mut self.strains.fresh)
    }

    /// The master is the root zone's relay, and can use every core.
    pub(super) fn note_own_load(&mut self, now: UnixMs) {
        if self.strains.own.is_some_and(|(at, _)| now < at + OWN_EVERY_MS) {
            return;
        }
        let (usage, cores) =
            (covey_base::usage(), std::thread::available_parallelism().map_or(1, usize::from));
        let sent_bytes = self
            .zones
            .router
            .take_sent_bytes()
            .into_iter()
            .map(|(node, bytes)| (HostId(node), bytes))
            .collect();
        if let Some((since, time)) = self.strains.own.replace((now, usage.process_time)) {
            let busy_ms = usage.process_time.saturating_sub(time).as_millis() as u64 / cores as u64;
            let (open_files, most_files) = (usage.open_files, usage.most_files);
            self.handle_load(
                MASTER,
                RelayLoad { over_ms: now - since, busy_ms, open_files, most_files, sent_bytes },
            );
        }
    }

    pub(super) fn handle_load(&mut self, relay: HostId, load: RelayLoad) {
        let (zones, own) = (self.zones.topology.zones(), self.seat_of(relay));
        if relay != MASTER && !own.is_relay {
            return;
        }
        let share = |used: u64, most: u64| (used as f64 / most.max(1) as f64).min(1.0);
        let rate = |bytes: u64| bytes.saturating_mul(1000) / load.over_ms.max(1);
        let mut borders = BTreeMap::<usize, Utilization>::new();
        for &(other, bytes) in &load.sent_bytes {
            // It may speak only of the borders that it is at.
            let other = self.seat_of(other).zone;
            let below = [(own.zone, other), (other, own.zone)]
                .into_iter()
                .find(|&(it, above)| zones[it].parent == Some(above));
            let Some((zone, _)) = below.filter(|_| bytes > 0) else { continue };
            let used =
                zones[zone].bytes_per_second.map(|most| (share(rate(bytes), most), "rate".into()));
            borders.entry(zone).or_default().merge(&Utilization {
                used,
                bytes,
                bytes_per_second: rate(bytes),
                links: 0,
            });
        }
        if own.zone != 0 {
            let used = zones[own.zone].bytes_per_second.map(|_| (0.0, "rate".into()));
            borders
                .entry(own.zone)
                .or_default()
                .merge(&Utilization { used, ..Utilization::default() });
        }
        let (processor, files) =
            (share(load.busy_ms, load.over_ms), share(load.open_files, load.most_files));
        let used = Some(if files > processor {
            (files, "open files".into())
        } else {
            (processor, "processor".into())
        });
        let bytes = borders.values().map(|it| it.bytes).fold(0, u64::saturating_add);
        let links = self.tree.routing_table().children(relay).count() as u64;
        let name = if relay == MASTER {
            format!("master {}", self.master.name)
        } else {
            self.host_name(relay).into()
        };
        self.strains.fresh.merge(&Period {
            relays: [(name, Utilization { used, links, bytes, bytes_per_second: rate(bytes) })]
                .into(),
            borders: borders.into_iter().map(|(zone, it)| (zones[zone].name.clone(), it)).collect(),
            ..Period::default()
        });
    }
}
