//! Reads a topology file, and names each fault with its line.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use covey_hosts::{HostSet, ROOT_ZONE, check_name, natural_key};
use covey_types::parse_rate;
use covey_wire::tree::{BorderRules, Dial, Transport, parse_proxy};
use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;

use super::{Relay, Topology, TreePosition, Zone};

const MAX_ZONES: usize = 10_000;
/// Each level wraps a message once more, and lengthens a route.
const MAX_DEPTH: usize = 64;
/// A host is told of all its zone's relays, in one message.
const MAX_RELAYS: usize = 64;
/// A relay is told of all that it must dial, in one message.
const MAX_DIALLED: usize = 400;
const MAX_NAMES: usize = 4_000_000;
const MAX_FAULTS: usize = 20;

/// Each fault's line and cause.
#[derive(Debug, PartialEq, Eq)]
pub struct BadTopology(Vec<(usize, String)>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    zone: BTreeMap<Spanned<String>, Declared>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Declared {
    parent: Option<Spanned<String>>,
    relays: Option<Spanned<Texts>>,
    hosts: Option<Spanned<Texts>>,
    cidrs: Option<Spanned<Texts>>,
    weights: BTreeMap<Spanned<String>, u32>,
    addresses: BTreeMap<Spanned<String>, String>,
    rate: Option<Spanned<String>>,
    dial: Dial,
    transport: DeclaredTransport,
    proxy: Option<Spanned<String>>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DeclaredTransport {
    #[default]
    Auto,
    Tcp,
    Quic,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
enum Texts {
    One(String),
    Many(Vec<String>),
}

struct Reader<'a> {
    text: &'a str,
    topology: Topology,
    faults: Vec<(usize, String)>,
}

impl FromStr for Topology {
    type Err = BadTopology;

    fn from_str(text: &str) -> Result<Self, BadTopology> {
        let topology = Self { zones: Vec::new(), ..Self::default() };
        let mut reader = Reader { text, topology, faults: Vec::new() };
        match toml::from_str::<File>(text) {
            Ok(file) if file.zone.len() > MAX_ZONES => {
                reader.fault(0, format!("there are over {MAX_ZONES} zones"))
            }
            Ok(file) => reader.read(&file),
            Err(error) => reader.fault(error.span().map_or(0, |it| it.start), error.message()),
        }
        reader.faults.sort();
        if reader.faults.is_empty() { Ok(reader.topology) } else { Err(BadTopology(reader.faults)) }
    }
}

impl Reader<'_> {
    fn read(&mut self, file: &File) {
        let mut below = BTreeMap::<&str, Vec<_>>::new();
        for (name, declared) in file.zone.iter().filter(|(name, _)| *name.get_ref() != ROOT_ZONE) {
            below.entry(parent_of(declared)).or_default().push((name, declared));
        }
        let root = Spanned::new(0..0, ROOT_ZONE.to_owned());
        let blank = Declared::default();
        let mut next =
            vec![(file.zone.get_key_value(ROOT_ZONE).unwrap_or((&root, &blank)), None, 0)];
        while let Some(((name, declared), parent, depth)) = next.pop() {
            if depth == MAX_DEPTH + 1 {
                self.fault(name.span().start, format!("zones nest over {MAX_DEPTH} deep"));
            }
            let children = below.remove(name.get_ref().as_str()).unwrap_or_default();
            let at = self.add_zone(name, declared, parent);
            next.extend(children.into_iter().rev().map(|child| (child, Some(at), depth + 1)));
        }
        for (name, declared) in below.into_values().flatten() {
            self.explain_orphan(file, name.get_ref(), declared);
        }
        let mut dialled = BTreeMap::<_, usize>::new();
        for zone in self.topology.zones.iter().filter(|zone| zone.border.dial == Dial::Down) {
            *dialled.entry(zone.parent).or_default() += zone.relays.len();
        }
        if dialled.values().any(|&count| count > MAX_DIALLED) {
            self.fault(0, format!("one zone can dial down to at most {MAX_DIALLED} relays"));
        }
    }

    /// Reports why a zone does not lead to the root, unless it only hangs below the zone that is at fault.
    fn explain_orphan(&mut self, file: &File, name: &str, declared: &Declared) {
        let parent = parent_of(declared);
        let at = declared.parent.as_ref().map_or(0, |it| it.span().start);
        if !file.zone.contains_key(parent) {
            return self.fault(at, format!("the parent of {name}, {parent:?}, is not a zone"));
        }
        let mut way = vec![name];
        while let Some(above) = file.zone.get(way[way.len() - 1]).map(parent_of)
            && way.len() <= MAX_ZONES
            && above >= name
        {
            way.push(above);
            if above == name {
                return self.fault(at, format!("these parents form a cycle: {}", way.join(" → ")));
            }
        }
    }

    fn add_zone(
        &mut self,
        name: &Spanned<String>,
        declared: &Declared,
        parent: Option<usize>,
    ) -> usize {
        let at = self.topology.zones.len();
        let line = name.span().start;
        let name = name.get_ref();
        self.check(line, check_name("zone name", name));
        let border = BorderRules {
            dial: declared.dial,
            transport: match declared.transport {
                DeclaredTransport::Auto | DeclaredTransport::Quic => Transport::Auto,
                DeclaredTransport::Tcp => Transport::Tcp,
            },
            prefers_quic: declared.transport == DeclaredTransport::Quic,
            proxy: self.value(&declared.proxy, parse_proxy),
        };
        let bytes_per_second = self.value(&declared.rate, parse_rate);
        let zone =
            Zone { name: name.clone(), parent, relays: Vec::new(), border, bytes_per_second };
        self.topology.zones.push(zone);
        for (key, given) in [("parent", &declared.parent), ("rate", &declared.rate)] {
            if let Some(given) = given.as_ref().filter(|_| parent.is_none()) {
                self.fault(given.span().start, format!("the root has no {key}"));
            }
        }
        if parent.is_some() && declared.relays.is_none() {
            self.fault(line, format!("the zone {name} needs relays"));
        }
        self.topology.zones[at].relays = self.read_relays(declared, at);
        if let Some(hosts) = &declared.hosts {
            let names = self.names(hosts);
            self.assign_all(hosts.span().start, &names, TreePosition { zone: at, is_relay: false });
        }
        for (line, cidr) in declared.cidrs.iter().flat_map(each) {
            let added = self.add_network(cidr, at);
            self.check(line, added);
        }
        at
    }

    fn read_relays(&mut self, declared: &Declared, zone: usize) -> Vec<Relay> {
        let faults = self.faults.len();
        let line = declared.relays.as_ref().map(|it| it.span().start);
        let mut names = declared.relays.as_ref().map_or_else(Vec::new, |it| self.names(it));
        if self.faults.len() > faults {
            return Vec::new();
        }
        if let Some(line) = line {
            if names.len() > MAX_RELAYS || (names.is_empty() && zone > 0) {
                self.fault(line, format!("a zone needs from 1 to {MAX_RELAYS} relays"));
                return Vec::new();
            }
            if let Some(ip) = names.iter().find(|name| name.parse::<IpAddr>().is_ok()) {
                self.fault(
                    line,
                    format!("give the relay {ip} by name, since an IP is only a host's claim"),
                );
            }
            self.assign_all(line, &names, TreePosition { zone, is_relay: true });
        }
        names.sort_by_cached_key(|name| natural_key(name));
        let mut relays =
            Vec::from_iter(names.into_iter().map(|name| Relay { name, weight: 1, address: None }));
        for (name, &weight) in &declared.weights {
            if let Some(relay) = self.relay(&mut relays, name) {
                relay.weight = weight;
            }
        }
        for (name, address) in &declared.addresses {
            self.check(name.span().start, covey_hosts::with_port(address, 0));
            if let Some(relay) = self.relay(&mut relays, name) {
                relay.address = Some(address.clone());
            }
        }
        relays
    }

    fn relay<'r>(
        &mut self,
        relays: &'r mut [Relay],
        name: &Spanned<String>,
    ) -> Option<&'r mut Relay> {
        let found = relays.iter_mut().find(|relay| relay.name.eq_ignore_ascii_case(name.get_ref()));
        self.check(
            name.span().start,
            found.ok_or(format!("{:?} is not one of this zone's relays", name.get_ref())),
        )
    }

    fn names(&mut self, sets: &Spanned<Texts>) -> Vec<String> {
        let read = |set: &str| {
            let names = set.parse::<HostSet>().map_err(|error| error.to_string())?.plain_names();
            names.ok_or(format!("{set:?} must be only names and ranges; give a network in cidrs"))
        };
        let canonical = |name: String| {
            name.parse::<std::net::IpAddr>()
                .map_or_else(|_| name.to_ascii_lowercase(), |ip| ip.to_string())
        };
        let mut names = Vec::new();
        for (line, set) in each(sets) {
            if self.topology.named.len() + names.len() > MAX_NAMES {
                self.fault(line, format!("over {MAX_NAMES} hosts are named"));
                break;
            }
            names.extend(self.check(line, read(set)).into_iter().flatten().map(canonical));
        }
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Gives each name this position, unless it has one already. A zone's hosts may include its own relays.
    fn assign_all(&mut self, line: usize, names: &[String], position: TreePosition) {
        let mut taken = BTreeMap::<usize, Vec<&str>>::new();
        for name in names {
            match self.topology.named.entry(name.clone()) {
                Entry::Vacant(free) => _ = free.insert(position),
                Entry::Occupied(other) if other.get().zone == position.zone => {}
                Entry::Occupied(other) => taken.entry(other.get().zone).or_default().push(name),
            }
        }
        for (other, names) in taken {
            let [one, other] = [position.zone, other].map(|zone| &self.topology.zones[zone].name);
            let verb = if names.len() == 1 { "is" } else { "are" };
            let set = covey_hosts::fold(names);
            self.fault(line, format!("{set} {verb} in two zones, {other} and {one}"));
        }
    }

    fn add_network(&mut self, text: &str, zone: usize) -> Result<(), String> {
        let network = text
            .parse::<IpNet>()
            .map_err(|_| format!("{text:?} is not a network like 10.1.0.0/16"))?
            .trunc();
        let before = self.topology.networks.range(..=network.broadcast()).next_back();
        if let Some((_, (other, at))) =
            before.filter(|(_, (it, _))| it.contains(&network) || network.contains(it))
        {
            return Err(format!(
                "{network} overlaps {other}, of the zone {}",
                self.topology.zones[*at].name
            ));
        }
        self.topology.networks.insert(network.network(), (network, zone));
        Ok(())
    }

    fn value<T, E: fmt::Display>(
        &mut self,
        given: &Option<Spanned<String>>,
        read: fn(&str) -> Result<T, E>,
    ) -> Option<T> {
        given.as_ref().and_then(|text| self.check(text.span().start, read(text.get_ref())))
    }

    /// Gives the value, or else records the error as a fault at this offset of the text.
    fn check<T>(&mut self, offset: usize, checked: Result<T, impl fmt::Display>) -> Option<T> {
        checked.map_err(|cause| self.fault(offset, cause.to_string())).ok()
    }

    fn fault(&mut self, offset: usize, cause: impl Into<String>) {
        if self.faults.len() < MAX_FAULTS {
            let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            self.faults.push((line, covey_report::plain_text(&cause.into())));
        }
    }
}

fn parent_of(zone: &Declared) -> &str {
    zone.parent.as_ref().map_or(ROOT_ZONE, |parent| parent.get_ref())
}

/// Each text, with where its key is.
fn each(texts: &Spanned<Texts>) -> impl Iterator<Item = (usize, &str)> {
    let all = match texts.get_ref() {
        Texts::One(text) => std::slice::from_ref(text),
        Texts::Many(texts) => texts,
    };
    all.iter().map(|text| (texts.span().start, text.as_str()))
}

impl fmt::Display for BadTopology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.0.iter().map(|(line, cause)| format!("line {line}: {cause}"));
        f.write_str(&Vec::from_iter(lines).join("\n"))
    }
}

impl std::error::Error for BadTopology {}
