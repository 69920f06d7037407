//! A host's search for an upstream, around the real [`choose`].

use covey_tree::{RelayProbe, choose};
use covey_types::HostId;
use covey_wire::tree::MASTER;

use super::context::Context;
use super::host::Host;
use super::masters::Masters;
use super::network::Upstream;

/// An agent probes this many upstreams at once.
const PROBES_AT_ONCE: usize = 3;

/// An upstream that has answered a probe.
struct Offer {
    upstream: Upstream,
    /// The upstream has a route to the master.
    is_attached: bool,
    load: usize,
}

/// Links the host to an upstream. A host that has a link leaves it only for one with a route to the master.
pub(super) fn dial(cx: &mut Context, hosts: &mut [Host], masters: &mut Masters, host: HostId) {
    if !hosts[index(host)].take_dial(cx) {
        return;
    }
    let mut offers = probe(cx, hosts, masters, host);
    if hosts[index(host)].has_link() || offers.iter().any(|offer| offer.is_attached) {
        offers.retain(|offer| offer.is_attached);
    }
    cx.schedule.rng.shuffle(&mut offers);
    let to_probe =
        |offer: &Offer| RelayProbe { weight: 1, load: offer.load as u32, ..RelayProbe::default() };
    let probes = Vec::from_iter(offers.iter().take(PROBES_AT_ONCE).map(to_probe));
    let Some(chosen) = choose(&probes, cx.schedule.rng.f64()) else {
        return hosts[index(host)].handle_failed_dial(cx);
    };
    let Offer { upstream, is_attached, .. } = offers[chosen];
    cx.trace(format_args!("m{host} dials {upstream:?}"));
    let link = cx.network.open(host, upstream, cx.layout.delay(host));
    match upstream {
        Upstream::Relay(relay) => {
            let relay = hosts[index(relay)].open_relay(cx).expect("the relay has just answered");
            relay.links.accept(link);
        }
        Upstream::Leader(term) => masters.accept(term, link),
    }
    hosts[index(host)].connect(cx, link, is_attached);
}

/// Hosts are numbered from 1.
pub(super) fn index(host: HostId) -> usize {
    host.0 as usize - 1
}

fn probe(cx: &Context, hosts: &mut [Host], masters: &Masters, host: HostId) -> Vec<Offer> {
    let mut offers = Vec::new();
    for upstream in cx.layout.upstreams(host) {
        if upstream == MASTER {
            for term in masters.answering(cx) {
                offers.push(Offer { upstream: Upstream::Leader(term), is_attached: true, load: 0 });
            }
            continue;
        }
        let is_attached = hosts[index(upstream)].is_welcomed();
        if let Some(relay) = hosts[index(upstream)].open_relay(cx) {
            let load = relay.links.count();
            offers.push(Offer { upstream: Upstream::Relay(upstream), is_attached, load });
        }
    }
    offers
}
