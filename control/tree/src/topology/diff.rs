//! What changes between two topologies, in lines for people.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::format_size;
use covey_wire::tree::Dial;

use super::{Topology, TreePosition};

/// What can be compared of one zone.
#[derive(Default)]
struct Facets<'a> {
    settings: BTreeMap<String, String>,
    relays: BTreeSet<&'a str>,
    hosts: BTreeSet<&'a str>,
    networks: BTreeSet<String>,
}

impl Facets<'_> {
    fn changes_from(&self, old: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (what, new, old) in
            [("relays", &self.relays, &old.relays), ("hosts", &self.hosts, &old.hosts)]
        {
            for (verb, names) in differences(new, old) {
                changes.push(format!("{verb} {what} {}", covey_hosts::fold(names)));
            }
        }
        for (verb, networks) in differences(&self.networks, &old.networks) {
            changes.push(format!("{verb} cidrs {}", networks.join(", ")));
        }
        for key in BTreeSet::from_iter(self.settings.keys().chain(old.settings.keys())) {
            match (old.settings.get(key), self.settings.get(key)) {
                (Some(old), Some(new)) if old != new => {
                    changes.push(format!("{key} {old} → {new}"))
                }
                (None, Some(new)) => changes.push(format!("{key} {new}")),
                (Some(old), None) => changes.push(format!("{key} {old} → unset")),
                _ => {}
            }
        }
        changes
    }
}

/// `add` with the members that are new, and `remove` with those that are gone, if there are any.
fn differences<T: Clone + Ord>(
    new: &BTreeSet<T>,
    old: &BTreeSet<T>,
) -> impl Iterator<Item = (&'static str, Vec<T>)> {
    let added = Vec::from_iter(new.difference(old).cloned());
    let removed = Vec::from_iter(old.difference(new).cloned());
    [("add", added), ("remove", removed)].into_iter().filter(|(_, members)| !members.is_empty())
}

impl Topology {
    /// A line for each change. It starts with `+`, `-` or `~`, and the zone's name.
    pub fn changes_from(&self, old: &Self) -> Vec<String> {
        let mut old_zones = BTreeMap::from_iter(old.facets());
        let mut lines = Vec::new();
        for (name, facets) in self.facets() {
            let old_facets = old_zones.remove(name);
            let sign = if old_facets.is_some() { '~' } else { '+' };
            for change in facets.changes_from(&old_facets.unwrap_or_default()) {
                lines.push(format!("{sign} {name}: {change}"));
            }
        }
        lines.extend(old_zones.keys().map(|name| format!("- {name}")));
        lines
    }

    fn facets(&self) -> Vec<(&str, Facets<'_>)> {
        let mut all = Vec::new();
        for zone in &self.zones {
            let parent = zone.parent.filter(|&parent| parent > 0);
            let own = [
                ("parent", parent.map(|parent| self.zones[parent].name.clone())),
                ("dial", (zone.border.dial == Dial::Down).then(|| "down".into())),
                ("transport", zone.border.chosen_transport().map(String::from)),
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
            let (_, facets) = &mut all[zone];
            if is_relay {
                facets.relays.insert(name);
            } else {
                facets.hosts.insert(name);
            }
        }
        for &(network, zone) in self.networks.values() {
            let (_, facets) = &mut all[zone];
            facets.networks.insert(network.to_string());
        }
        all
    }
}
