//! Turns what relays report of their load into the utilization of each relay and each border.

use std::collections::BTreeMap;

use covey_stats::{Period, Utilization};
use covey_types::HostId;
use covey_wire::RelayLoad;
use covey_wire::tree::MASTER;

use crate::context::Context;
use crate::hosts::Hosts;

/// Collects reports until the rollup takes them.
#[derive(Default)]
pub(crate) struct UtilizationLog(Period);

impl UtilizationLog {
    pub(crate) fn take(&mut self) -> Period {
        std::mem::take(&mut self.0)
    }

    /// `relay` may be the master, which is the root zone's relay.
    pub(crate) fn record(&mut self, cx: &Context, hosts: &Hosts, relay: HostId, load: &RelayLoad) {
        if relay != MASTER && !hosts.position(relay).is_relay {
            return;
        }
        let borders = border_utilization(hosts, relay, load);
        let processor = share(load.busy_ms, load.over_ms);
        let files = share(load.open_files, load.most_files);
        let used = if files > processor {
            (files, "open files".into())
        } else {
            (processor, "processor".into())
        };
        let bytes = borders.values().map(|it| it.bytes).fold(0, u64::saturating_add);
        let links = hosts.network.links_of(relay).count() as u64;
        let own =
            Utilization { used: Some(used), links, bytes, bytes_per_second: rate(bytes, load) };
        let name = if relay == MASTER {
            format!("master {}", cx.config.name)
        } else {
            hosts.name(relay).into()
        };
        self.0.merge(&Period { relays: [(name, own)].into(), borders, ..Period::default() });
    }
}

/// A border is named by the zone below it. A relay is believed only about the borders that it is at.
fn border_utilization(
    hosts: &Hosts,
    relay: HostId,
    load: &RelayLoad,
) -> BTreeMap<String, Utilization> {
    let zones = hosts.topology().zones();
    let own_zone = hosts.position(relay).zone;
    let mut borders = BTreeMap::<String, Utilization>::new();
    let mut add = |zone: usize, bytes: u64| {
        let bytes_per_second = rate(bytes, load);
        let used =
            zones[zone].bytes_per_second.map(|most| (share(bytes_per_second, most), "rate".into()));
        let border = borders.entry(zones[zone].name.clone()).or_default();
        border.merge(&Utilization { used, bytes, bytes_per_second, links: 0 });
    };
    for &(other, bytes) in load.sent_bytes.iter().filter(|&&(_, bytes)| bytes > 0) {
        let other_zone = hosts.position(other).zone;
        if zones[own_zone].parent == Some(other_zone) {
            add(own_zone, bytes);
        } else if zones[other_zone].parent == Some(own_zone) {
            add(other_zone, bytes);
        }
    }
    // An idle border is listed too.
    if own_zone != 0 {
        add(own_zone, 0);
    }
    borders
}

fn share(used: u64, most: u64) -> f64 {
    (used as f64 / most.max(1) as f64).min(1.0)
}

fn rate(bytes: u64, load: &RelayLoad) -> u64 {
    bytes.saturating_mul(1000) / load.over_ms.max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Input, request};
    use crate::testing::{TestFleet, host};
    use covey_wire::Up;

    #[test]
    fn a_relays_scarcest_resource_counts_and_a_plain_host_is_not_believed() {
        let mut fleet = TestFleet::with_hosts(1);
        let load = RelayLoad {
            over_ms: 1000,
            busy_ms: 100,
            open_files: 50,
            most_files: 100,
            sent_bytes: Vec::new(),
        };
        fleet.say(host(1), Up::Load(load.clone()));
        fleet.handle(Input::OwnLoad(load));
        let relays = fleet.ask(request::TakeUtilization {}).unwrap().relays;
        assert_eq!(Vec::from_iter(relays.keys()), ["master m1"]);
        assert_eq!(relays["master m1"].used, Some((0.5, "open files".into())));
    }
}
