//! Hosts, their labels and their groups.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound;

use covey_api::{Affected, Group, HostInfo, HostSearch, LabelRequest, Page};
use covey_hosts::{Host, HostSet, Selection, check_name};
use covey_types::HostId;
use covey_wire::{Contact, Hello};

use super::{Caller, Failure, Fleet};
use crate::store::{GROUPS, HOSTS, HostRecord, REVOKED, REVOKED_IPS};

/// The label by which swarms keep neighbours close.
pub(super) const RACK: &str = "rack";
const MAX_PAGE: usize = 10_000;
const LOAD_BATCH: usize = 1024;

impl Fleet {
    pub(super) fn load_hosts(&mut self) -> anyhow::Result<()> {
        let state = self.state.clone();
        // Decoding takes about as long as indexing, and no job starts until both are done.
        std::thread::scope(|scope| {
            let ((sender, batches), state) = (std::sync::mpsc::sync_channel(16), &state);
            scope.spawn(move || {
                let mut hosts = state.all(HOSTS);
                while let batch = Vec::from_iter(hosts.by_ref().take(LOAD_BATCH))
                    && !batch.is_empty()
                    && sender.send(batch).is_ok()
                {}
            });
            batches
                .into_iter()
                .flatten()
                .try_for_each(|host| host.map(|host| self.index_host(host)))
        })?;
        self.revoked = state.all(REVOKED).collect::<Result<_, _>>()?;
        self.revoked.values().for_each(|name| self.inventory.note_revoked(name));
        for ips in state.all(REVOKED_IPS) {
            ips?.iter().for_each(|ip| self.inventory.note_revoked(ip));
        }
        state.all(GROUPS).try_for_each(|group| {
            group.map(|group| _ = self.inventory.groups.insert(group.name, group.hosts))
        })
    }

    pub(crate) fn search_hosts(
        &self,
        caller: &Caller,
        search: &HostSearch,
    ) -> Result<Page<HostInfo>, Failure> {
        let after = search.after.as_ref().map(|after| after.parse().map(HostId)).transpose();
        let after =
            after.map_err(|_| Failure::Invalid("after must be an earlier page's next".into()))?;
        let limit = search.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
        let (scope, text) =
            (self.scope(caller), search.search.as_ref().map(|it| it.to_ascii_lowercase()));
        let is_found = |id: &HostId| {
            search.online.is_none_or(|it| it == self.tree.is_online(*id))
                && text.as_ref().is_none_or(|text| {
                    self.inventory.get(*id).is_some_and(|host| has_text(host, text))
                })
        };
        let (mut ids, limit) = match &search.selection {
            // Each request would pick anew, so a pick is never split into pages.
            Some(selection) => {
                (self.select_for((caller, &scope), selection)?, selection.pick.unwrap_or(limit))
            }
            None => {
                let rest = self
                    .hosts
                    .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
                let is_seen =
                    |id: &HostId| scope.visible().is_none_or(|visible| visible.contains(id));
                (
                    rest.map(|(&id, _)| id)
                        .filter(is_seen)
                        .filter(is_found)
                        .take(limit + 1)
                        .collect(),
                    limit,
                )
            }
        };
        ids.retain(|id| Some(*id) > after && is_found(id));
        let next = (ids.len() > limit).then(|| ids[limit - 1].to_string());
        Ok(Page {
            items: ids.into_iter().take(limit).filter_map(|id| self.describe_host(id)).collect(),
            next,
        })
    }

    /// Gives the hosts that it is for.
    pub(super) fn check_labelling(&self, request: &LabelRequest) -> Result<Vec<HostId>, Failure> {
        check_labels(&request.labels)?;
        self.select(&Selection::of(&request.hosts))
    }

    pub(super) fn label(&mut self, request: LabelRequest) -> Result<Affected, Failure> {
        let ids = self.check_labelling(&request)?;
        for id in &ids {
            let mut host = self.hosts.remove(id).expect("the inventory lists only recorded hosts");
            host.labels.extend(request.labels.clone());
            host.labels.retain(|_, value| !value.is_empty());
            self.save_host(host);
        }
        Ok(Affected { hosts: ids.len() })
    }

    /// Any but an admin gets the hosts that they can see, and not the set as it was written.
    pub(crate) fn groups(&self, caller: &Caller) -> Vec<Group> {
        let (groups, scope) = (self.inventory.groups.clone().into_iter(), self.scope(caller));
        let show = |(name, hosts): (String, String)| {
            if scope.visible().is_none() {
                return Some(Group { name, hosts });
            }
            let selection = Selection::of(format!("@{name}"));
            Some(Group {
                name,
                hosts: self.fold(self.select_for((caller, &scope), &selection).ok()?)?,
            })
        };
        groups.filter_map(show).collect()
    }

    /// Says how many hosts it would have.
    pub(super) fn check_group(&mut self, Group { name, hosts }: &Group) -> Result<usize, Failure> {
        check_name("group name", name).map_err(Failure::invalid)?;
        hosts.parse::<HostSet>().map_err(|error| Failure::Invalid(error.to_string()))?;
        // It is tried in place, which is what shows a group that contains itself.
        let old = self.inventory.groups.insert(name.clone(), hosts.clone());
        let tried = self.try_group(hosts);
        self.inventory.groups.remove(name);
        self.inventory.groups.extend(old.map(|old| (name.clone(), old)));
        tried.map_err(|error| Failure::Invalid(error.to_string()))
    }

    pub(super) fn set_group(&mut self, group: Group) -> Result<Affected, Failure> {
        let hosts = self.check_group(&group)?;
        self.staged.push(GROUPS.put(blake3::hash(group.name.as_bytes()), &group));
        self.inventory.groups.insert(group.name, group.hosts);
        Ok(Affected { hosts })
    }

    pub(super) fn find_group(&self, name: &str) -> Result<Group, Failure> {
        let missing = || Failure::NotFound(format!("there is no group named {name}"));
        let hosts = self.inventory.groups.get(name).ok_or_else(missing)?.clone();
        Ok(Group { name: name.into(), hosts })
    }

    pub(super) fn remove_group(&mut self, name: String) -> Result<Group, Failure> {
        let group = self.find_group(&name)?;
        self.inventory.groups.remove(&name);
        self.staged.push(GROUPS.delete(blake3::hash(name.as_bytes())));
        Ok(group)
    }

    pub(crate) fn host_named(&self, name: &str) -> Option<HostId> {
        self.inventory.named(name)
    }

    pub(super) fn host_name(&self, id: HostId) -> &str {
        let name = self.hosts.get(&id).map(|host| &host.name).or_else(|| self.revoked.get(&id));
        name.map_or("an unknown host", String::as_str)
    }

    /// The hosts as one set, if there are any.
    pub(super) fn fold(&self, hosts: impl IntoIterator<Item = HostId>) -> Option<String> {
        let set = covey_hosts::fold(hosts.into_iter().map(|host| self.host_name(host)));
        (!set.is_empty()).then_some(set)
    }

    pub(super) fn save_host(&mut self, host: HostRecord) {
        self.staged.push(HOSTS.put(host.id, &host));
        self.index_host(host);
    }

    fn index_host(&mut self, host: HostRecord) {
        let ips = host.contact.as_ref().map(ips_of).unwrap_or_default();
        let facts = match self.inventory.get(host.id) {
            Some(known) => known.facts.clone(),
            None => super::facts::parse(&host.facts),
        };
        let (name, labels) = (host.name.clone(), host.labels.clone());
        let seat = self.zones.topology.seat(&name, &ips);
        let zone = self.zones.topology.zones()[seat.zone].name.clone();
        self.zones.is_stale |= seat.is_relay;
        self.inventory.insert(host.id, Host { name, ips, zone, labels, facts });
        if let Some(member) = self.tree.member(host.id) {
            member.zone = seat.zone;
            member.set_rack(host.labels.get(RACK).map(String::as_str));
        }
        self.hosts.insert(host.id, host);
    }

    fn describe_host(&self, id: HostId) -> Option<HostInfo> {
        let Host { name, ips, zone, labels, facts } = self.inventory.get(id)?.clone();
        let version = self.hosts.get(&id)?.contact.as_ref().map(|contact| contact.version.clone());
        let (ip, online) = (ips.first().map(ToString::to_string), self.tree.is_online(id));
        Some(HostInfo { host: name, ip, zone, online, version, labels, facts })
    }
}

/// `text` is in small letters.
fn has_text(Host { name, ips, .. }: &Host, text: &str) -> bool {
    let is_in_name = text.is_empty()
        || name.as_bytes().windows(text.len()).any(|it| it.eq_ignore_ascii_case(text.as_bytes()));
    is_in_name
        || (text.contains(['.', ':']) && ips.iter().any(|ip| ip.to_string().starts_with(text)))
}

pub(super) fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Failure> {
    for (key, value) in labels {
        check_name("label key", key).map_err(Failure::invalid)?;
        if matches!(key.as_str(), "zone" | "job" | "step") {
            return Err(Failure::Invalid(format!(
                "`{key}` cannot be a label: @{key}: has its own meaning in a set"
            )));
        }
        if !Hello::is_plain(value) {
            return Err(Failure::Invalid(format!(
                "the label {key} must be at most {} bytes, with no control characters",
                Hello::MAX_TEXT_BYTES
            )));
        }
    }
    Ok(())
}

pub(super) fn ips_of(contact: &Contact) -> Vec<IpAddr> {
    contact.ips.iter().filter_map(|ip| ip.parse().ok()).collect()
}
