//! How the tree stands: each zone's relays, and the way to a host.

use covey_api_types::{Hop, RelayInfo, RelayState, TopologyInfo, ZoneInfo};
use covey_tree::topology::{Relay, Zone};
use covey_wire::Down;
use covey_wire::tree::MASTER;

use super::fleet::count_by_zone;
use crate::api::{OnlineCount, Route};
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Selector};

pub(super) fn describe(hosts: &Hosts) -> TopologyInfo {
    let zones = hosts.topology().zones();
    let describe_zone = |(zone, count): (&Zone, OnlineCount)| ZoneInfo {
        zone: zone.name.clone(),
        parent: zone.parent.map(|parent| zones[parent].name.clone()),
        border: zone.border.clone(),
        bytes_per_second: zone.bytes_per_second,
        hosts: count.online + count.offline,
        online: count.online,
        relays: zone.relays.iter().map(|relay| describe_relay(hosts, relay)).collect(),
    };
    let zones = zones.iter().zip(count_by_zone(hosts)).map(describe_zone).collect();
    TopologyInfo { version: hosts.zones.version(), text: hosts.zones.text().into(), zones }
}

/// Sends an echo to each hop on the way to a host or, if that is offline, to the nearest relay that is not.
pub(super) fn trace_route(
    cx: &mut Context,
    hosts: &Hosts,
    name: &str,
    id: u64,
) -> Result<Route, ApiError> {
    let [host] = Selector::new(cx, &hosts.registry).select_any(name)?[..] else {
        return Err(ApiError::invalid("a route is to one host"));
    };
    let (last_hop, error) = if hosts.is_online(host) {
        (Some(host), None)
    } else {
        let zones = hosts.topology().way_to(hosts.position(host));
        let nearest = zones.into_iter().rev().find_map(|zone| hosts.online_relays(zone).next());
        (
            nearest,
            Some(
                hosts
                    .broken_hop(host)
                    .unwrap_or_else(|| format!("{} is offline", hosts.name(host))),
            ),
        )
    };
    let upwards = Vec::from_iter(
        last_hop.into_iter().flat_map(|hop| hosts.network.chain(hop)).filter(|&hop| hop != MASTER),
    );
    let mut hops = Vec::new();
    for hop in upwards.into_iter().rev() {
        cx.send(hop, Down::Echo { id });
        let zone = hosts.topology().zones()[hosts.position(hop).zone].name.clone();
        hops.push((
            hop,
            Hop {
                host: hosts.name(hop).into(),
                zone,
                transport: "tcp".into(),
                round_trip_ms: None,
            },
        ));
    }
    Ok(Route { hops, error })
}

fn describe_relay(hosts: &Hosts, relay: &Relay) -> RelayInfo {
    let host = hosts.registry.named(&relay.name);
    let state = match host {
        Some(host) if hosts.is_online(host) => RelayState::Online,
        Some(_) => RelayState::Offline,
        None => RelayState::NotEnrolled,
    };
    let links = host.map_or(0, |host| hosts.network.links_of(host).count());
    RelayInfo { host: relay.name.clone(), state, weight: relay.weight, links }
}
