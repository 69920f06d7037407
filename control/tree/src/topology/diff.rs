//! What changes between two topologies, in lines for people.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::format_size;
use covey_wire::tree::{Dial, Transport};

use super::{Topology, TreePosition};

/// Of one zone: its settings, and its relays, hosts and networks.
#[derive(Default)]
struct Facets<'a> {
    settings: BTreeMap<String, String>,
    members: [BTreeSet<std::borrow::Cow<'a, str>>; 3],
}

impl Topology {
    /// Each line starts with `+`, `-` or `~`, and a zone.
    pub fn changes_from(&self, old: &Self) -> Vec<String> {
        let (mut before, blank, mut lines) =
            (BTreeMap::from_iter(old.facets()), Facets::default(), Vec::new());
        for (name, now) in self.facets() {
            let then = before.remove(name);
            let (sign, then) =
                (if then.is_some() { '~' } else { '+' }, then.as_ref().unwrap_or(&blank));
            let mut say = |text: String| lines.push(format!("{sign} {name}: {text}"));
            for (what, (now, then)) in
                ["relays", "hosts", "cidrs"].into_iter().zip(now.members.iter().zip(&then.members))
            {
                for (verb, one, other) in [("add", now, then), ("remove", then, now)] {
                    let members = Vec::from_iter(one.difference(other).map(|it| &**it));
                    match what {
                        _ if members.is_empty() => {}
                        "cidrs" => say(format!("{verb} {what} {}", members.join(", "))),
                        _ => say(format!("{verb} {what} {}", covey_hosts::fold(members))),
                    }
                }
            }
            for key in BTreeSet::from_iter(now.settings.keys().chain(then.settings.keys())) {
                match (then.settings.get(key), now.settings.get(key)) {
                    (Some(then), Some(now)) if then != now => say(format!("{key} {then} → {now}")),
                    (None, Some(now)) => say(format!("{key} {now}")),
                    (Some(then), None) => say(format!("{key} {then} → unset")),
                    _ => {}
                }
            }
        }
        lines.extend(before.keys().map(|name| format!("- {name}")));
        lines
    }

    fn facets(&self) -> Vec<(&str, Facets<'_>)> {
        let mut all = Vec::new();
        for zone in &self.zones {
            let parent = zone.parent.filter(|&parent| parent > 0);
            let own = [
                ("parent", parent.map(|parent| self.zones[parent].name.clone())),
                ("dial", (zone.border.dial == Dial::Down).then(|| "down".into())),
                ("transport", (zone.border.transport == Transport::Tcp).then(|| "tcp".into())),
                ("proxy", zone.border.proxy.clone()),
                ("rate", zone.bytes_per_second.map(|rate| format_size(rate) + "/s")),
            ];
            let relays = zone.relays.iter().flat_map(|relay| {
                let weight = (relay.weight != 1).then(|| relay.weight.to_string());
                [("weight", weight), ("address", relay.address.clone())]
                    .map(|(key, value)| (format!("{key} of {}", relay.name), value))
            });
            let settings = own.into_iter().map(|(key, value)| (key.into(), value)).chain(relays);
            let settings = settings.filter_map(|(key, value)| Some((key, value?))).collect();
            all.push((zone.name.as_str(), Facets { settings, ..Facets::default() }));
        }
        for (name, &TreePosition { zone, is_relay }) in &self.named {
            all[zone].1.members[usize::from(!is_relay)].insert(name.into());
        }
        for &(network, zone) in self.networks.values() {
            all[zone].1.members[2].insert(network.to_string().into());
        }
        all
    }
}
