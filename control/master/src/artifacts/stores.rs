//! The daemons' stores as the leader knows them: which are keepers, which are in touch, and what each holds.

use std::collections::{BTreeMap, BTreeSet};

use covey_spec::ArtifactId;
use covey_types::{HostId, MonoTime};
use covey_wire::{HeldCopy, ToStore};

use crate::api::Effect;
use crate::cluster::Cluster;
use crate::context::Context;
use crate::hosts::Hosts;
use crate::index::JobsBy;
use crate::store::{ArtifactRecord, KEEPERS, MasterRecord, ReadTables, Store, StoreError, StoreId};

const DEFAULT_COPIES: u32 = 2;

#[derive(Default)]
pub(super) struct Stores {
    masters: BTreeMap<u32, MasterRecord>,
    keeper_hosts: BTreeSet<HostId>,
    /// The keepers that have said all that they hold, since they last connected.
    ready: BTreeSet<StoreId>,
    /// The kept copies in each keeper's report so far.
    reports: BTreeMap<StoreId, BTreeSet<ArtifactId>>,
    /// A master that is not in this map has been in touch since this lead began, or never.
    masters_offline_since: BTreeMap<u32, MonoTime>,
    /// The stores that are in touch, and have a whole copy.
    holders: BTreeMap<ArtifactId, BTreeSet<StoreId>>,
    held_by: JobsBy<StoreId>,
}

/// A message for a store that is out of touch is dropped.
pub(super) fn send(cx: &mut Context, store: StoreId, message: ToStore) {
    match store {
        StoreId::Master(master) => cx.effect(Effect::ToStore { master, message: message.into() }),
        StoreId::Host(host) => cx.send(host, message.into()),
    }
}

impl Stores {
    pub(super) fn load(store: &dyn Store, cluster: &Cluster) -> Result<Self, StoreError> {
        let keeper_hosts = store.get(KEEPERS, ())?.into_iter().flatten().collect();
        Ok(Self { masters: cluster.masters().clone(), keeper_hosts, ..Self::default() })
    }

    pub(super) fn set_masters(&mut self, cluster: &Cluster) {
        self.masters.clone_from(cluster.masters());
    }

    pub(super) fn master(&self, number: u32) -> Option<&MasterRecord> {
        self.masters.get(&number)
    }

    pub(super) fn set_keepers(&mut self, cx: &mut Context, hosts: Vec<HostId>) {
        cx.stage(KEEPERS.put((), &hosts));
        let before = std::mem::replace(&mut self.keeper_hosts, hosts.into_iter().collect());
        for &host in self.keeper_hosts.difference(&before) {
            send(cx, StoreId::Host(host), ToStore::Report);
        }
    }

    pub(super) fn keepers(&self, hosts: &Hosts) -> impl Iterator<Item = StoreId> {
        let masters = self
            .masters
            .keys()
            .map(|&number| StoreId::Master(number))
            .filter(|&it| self.is_keeper(it));
        masters.chain(
            self.keeper_hosts
                .iter()
                .filter(|&&host| hosts.registry.is_enrolled(host))
                .map(|&host| StoreId::Host(host)),
        )
    }

    pub(super) fn is_keeper(&self, store: StoreId) -> bool {
        match store {
            StoreId::Master(number) => {
                self.keeper_hosts.is_empty() && self.master(number).is_some_and(|it| !it.is_leaving)
            }
            StoreId::Host(host) => self.keeper_hosts.contains(&host),
        }
    }

    pub(super) fn is_standby(&self, store: StoreId) -> bool {
        matches!(store, StoreId::Master(number) if self.master(number).is_some_and(|it| it.is_standby))
    }

    pub(super) fn is_ready(&self, store: StoreId) -> bool {
        self.ready.contains(&store)
    }

    /// Whether the daemon still belongs to the fleet.
    pub(super) fn exists(&self, hosts: &Hosts, store: StoreId) -> bool {
        match store {
            StoreId::Master(number) => self.masters.contains_key(&number),
            StoreId::Host(host) => hosts.registry.is_enrolled(host),
        }
    }

    /// The stores that keep an artifact, but for those that have been out of touch for so long that they count as lost.
    pub(super) fn surviving(
        &self,
        cx: &Context,
        hosts: &Hosts,
        record: &ArtifactRecord,
    ) -> impl Iterator<Item = StoreId> {
        record.keepers.iter().copied().filter(move |&store| {
            let offline_since = match store {
                StoreId::Master(_) if self.is_ready(store) => None,
                StoreId::Master(number) => {
                    Some(self.masters_offline_since.get(&number).copied().unwrap_or(cx.lead_began))
                }
                StoreId::Host(host) => hosts.network.offline_since(cx, host),
            };
            self.exists(hosts, store)
                && offline_since.is_none_or(|since| cx.now.steady < since + cx.config.alert_after)
        })
    }

    pub(super) fn copies_wanted(&self, hosts: &Hosts, record: &ArtifactRecord) -> usize {
        self.keepers(hosts).take(record.copies.unwrap_or(DEFAULT_COPIES) as usize).count().max(1)
    }

    pub(super) fn name(&self, hosts: &Hosts, store: StoreId) -> String {
        match store {
            StoreId::Master(number) => {
                self.master(number).map_or(format!("master {number}"), |it| it.name.clone())
            }
            StoreId::Host(host) => hosts.name(host).into(),
        }
    }

    pub(super) fn note_reported(&mut self, store: StoreId, copies: &[HeldCopy]) {
        if matches!(store, StoreId::Master(_)) || self.is_keeper(store) {
            self.reports
                .entry(store)
                .or_default()
                .extend(copies.iter().filter(|it| it.is_kept).map(|it| it.id));
        }
    }

    /// Returns all that the store keeps, if it is a master or a keeper.
    pub(super) fn end_report(&mut self, store: StoreId) -> Option<BTreeSet<ArtifactId>> {
        self.reports.remove(&store).inspect(|_| _ = self.ready.insert(store))
    }

    pub(super) fn handle_offline(&mut self, cx: &Context, store: StoreId) {
        self.reports.remove(&store);
        if self.ready.remove(&store)
            && let StoreId::Master(number) = store
        {
            self.masters_offline_since.insert(number, cx.now.steady);
        }
        for id in Vec::from_iter(self.held_by.get(store)) {
            self.remove_holder(id, store);
        }
    }

    pub(super) fn holders(&self, id: ArtifactId) -> impl Iterator<Item = StoreId> {
        self.holders.get(&id).into_iter().flatten().copied()
    }

    pub(super) fn holds(&self, id: ArtifactId, store: StoreId) -> bool {
        self.holders.get(&id).is_some_and(|it| it.contains(&store))
    }

    pub(super) fn add_holder(&mut self, id: ArtifactId, store: StoreId) {
        self.holders.entry(id).or_default().insert(store);
        self.held_by.insert(store, id);
    }

    pub(super) fn remove_holder(&mut self, id: ArtifactId, store: StoreId) {
        self.holders.entry(id).and_modify(|it| _ = it.remove(&store));
        self.held_by.remove(store, id);
    }

    /// Returns its holders.
    pub(super) fn forget_artifact(&mut self, id: ArtifactId) -> BTreeSet<StoreId> {
        let holders = self.holders.remove(&id).unwrap_or_default();
        holders.iter().for_each(|&store| self.held_by.remove(store, id));
        holders
    }
}
