//! The hosts and groups that sets are resolved against.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use covey_types::HostId;

/// The zone of every host that no topology places elsewhere.
pub const ROOT_ZONE: &str = "root";

/// The longest name that DNS allows.
pub(crate) const MAX_NAME_BYTES: usize = 253;

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub name: String,
    /// The host's addresses. Peers dial the first.
    pub ips: Vec<IpAddr>,
    pub zone: String,
    /// What an admin says of the host.
    pub labels: BTreeMap<String, String>,
    /// What the host says of itself.
    pub facts: BTreeMap<String, String>,
}

impl Host {
    /// The host's zone, or its label of this key, or else its fact.
    pub fn value(&self, key: &str) -> Option<&String> {
        (key == "zone").then_some(&self.zone).or(self.labels.get(key)).or(self.facts.get(key))
    }
}

#[derive(Default)]
pub struct Inventory {
    hosts: BTreeMap<HostId, Host>,
    /// Each host's id, by its name in lower case.
    names: BTreeMap<String, HostId>,
    ips: BTreeSet<(IpAddr, HostId)>,
    /// The names of revoked hosts, in lower case, and their IPs.
    revoked: BTreeSet<String>,
    /// Each group's set, as written: a group follows the hosts as they come and go.
    pub groups: BTreeMap<String, String>,
    /// The declared zones, which may have no hosts yet.
    pub zones: BTreeSet<String>,
    /// It has only some of the fleet's hosts, so a name that it lacks is no mistake.
    pub(crate) is_partial: bool,
}

impl Inventory {
    /// Adds a host, or replaces what is known of it.
    pub fn insert(&mut self, id: HostId, host: Host) {
        self.remove(id);
        self.names.insert(host.name.to_ascii_lowercase(), id);
        self.ips.extend(host.ips.iter().map(|&ip| (ip, id)));
        self.hosts.insert(id, host);
    }

    /// A copy with only these hosts. It shows which of them a stored selection has, at a cost that the fleet's size has no part in.
    pub fn only(&self, hosts: impl IntoIterator<Item = HostId>) -> Self {
        let mut part = Self {
            groups: self.groups.clone(),
            zones: self.zones.clone(),
            is_partial: true,
            ..Self::default()
        };
        for (id, host) in hosts.into_iter().filter_map(|id| Some((id, self.get(id)?))) {
            part.insert(id, host.clone());
        }
        part
    }

    pub fn remove(&mut self, id: HostId) {
        if let Some(old) = self.hosts.remove(&id) {
            self.names.remove(&old.name.to_ascii_lowercase());
            for &ip in old.ips.iter() {
                self.ips.remove(&(ip, id));
            }
        }
    }

    /// Remembers a revoked host, so that a stored set which names it still resolves, without that host.
    pub fn note_revoked(&mut self, name_or_ip: &str) {
        self.revoked.insert(name_or_ip.to_ascii_lowercase());
    }

    pub(crate) fn was_revoked(&self, name_or_ip: &str) -> bool {
        let ip = name_or_ip.parse::<IpAddr>().map(|ip| ip.to_string());
        self.revoked.contains(&ip.unwrap_or_else(|_| name_or_ip.to_ascii_lowercase()))
    }

    pub(crate) fn len(&self) -> usize {
        self.hosts.len()
    }

    pub fn set_facts(&mut self, id: HostId, facts: BTreeMap<String, String>) {
        if let Some(host) = self.hosts.get_mut(&id) {
            host.facts = facts;
        }
    }

    pub fn set_zone(&mut self, id: HostId, zone: &str) {
        if let Some(host) = self.hosts.get_mut(&id) {
            zone.clone_into(&mut host.zone);
        }
    }

    pub fn get(&self, id: HostId) -> Option<&Host> {
        self.hosts.get(&id)
    }

    /// Finds a host by its name, in any letter case.
    pub fn named(&self, name: &str) -> Option<HostId> {
        self.names.get(&name.to_ascii_lowercase()).copied()
    }

    pub(crate) fn with_ip_in(&self, first: IpAddr, last: IpAddr) -> BTreeSet<HostId> {
        self.ips.range((first, HostId(0))..=(last, HostId(u32::MAX))).map(|&(_, id)| id).collect()
    }

    pub(crate) fn any(&self, test: impl Fn(HostId, &Host) -> bool) -> bool {
        self.hosts.iter().any(|(&id, host)| test(id, host))
    }

    pub(crate) fn matching(&self, test: impl Fn(&Host) -> bool) -> BTreeSet<HostId> {
        self.hosts.iter().filter(|(_, host)| test(host)).map(|(&id, _)| id).collect()
    }

    /// The names that start with `prefix`, in lower case.
    pub(crate) fn names_from<'a>(
        &'a self,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a str, HostId)> {
        let names = self.names.range(prefix.to_owned()..).map(|(name, &id)| (name.as_str(), id));
        names.take_while(move |(name, _)| name.starts_with(prefix))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{name:?} is not a valid {role}: use up to {MAX_NAME_BYTES} letters, digits, `-`, `_` \
     and `.`, starting with a letter or digit"
)]
pub struct InvalidName {
    role: &'static str,
    name: String,
}

/// Checks the name of a host, group or label, so that it is safe in a set and in a path.
/// `role` is what the error calls it, like `host name`.
pub fn check_name(role: &'static str, name: &str) -> Result<(), InvalidName> {
    let is_valid = name.len() <= MAX_NAME_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_valid { Ok(()) } else { Err(InvalidName { role, name: name.into() }) }
}
