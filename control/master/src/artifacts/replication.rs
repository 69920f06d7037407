//! Keeps each artifact on as many keepers as it should be.
//!
//! A store is told to let go of a copy only while enough keepers that are in touch have one, and only after a commit,
//! which a leader that has been deposed cannot make.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use covey_spec::{ArtifactId, Capability};
use covey_types::MonoTime;
use covey_wire::{HeldCopy, ToStore};
use rustc_hash::FxBuildHasher;

use super::catalog::Catalog;
use super::stores::{self, Stores};
use crate::api::Copies;
use crate::context::{Context, Event};
use crate::defect::Defect;
use crate::hosts::Hosts;
use crate::index::JobsBy;
use crate::store::{ArtifactRecord, StoreId};

/// How many lost copies one keeper makes again at once. A put does not wait for them.
const MAX_REPAIRS_EACH: usize = 4;

#[derive(Default)]
pub(super) struct Replication {
    /// The keepers that have been told to keep an artifact, and have yet to answer.
    orders: BTreeMap<ArtifactId, BTreeSet<StoreId>>,
    orders_of: JobsBy<StoreId>,
    refusals: BTreeMap<ArtifactId, BTreeMap<StoreId, Refusal>>,
    /// The artifacts for which too few keepers had a copy or an order, at the last review.
    lacking: BTreeSet<ArtifactId>,
    /// A keeper that has a damaged copy need fetch only the pieces that are wrong.
    damaged: BTreeSet<(ArtifactId, StoreId)>,
}

struct Refusal {
    error: String,
    /// When the keeper may be asked again.
    until: MonoTime,
}

pub(super) struct ReplicationEnv<'a> {
    pub(super) cx: &'a mut Context,
    pub(super) hosts: &'a Hosts,
    pub(super) catalog: &'a mut Catalog,
    pub(super) stores: &'a Stores,
}

impl Replication {
    pub(super) fn is_ordered(&self, id: ArtifactId, store: StoreId) -> bool {
        self.orders.get(&id).is_some_and(|it| it.contains(&store))
    }

    pub(super) fn count_copies(
        &self,
        cx: &Context,
        hosts: &Hosts,
        stores: &Stores,
        record: &ArtifactRecord,
    ) -> Copies {
        let id = record.id();
        let (copies, wanted) =
            (stores.surviving(cx, hosts, record).count(), stores.copies_wanted(hosts, record));
        if copies >= wanted {
            return Copies::Enough;
        }
        if self.orders.get(&id).is_some_and(|it| !it.is_empty()) {
            return Copies::Coming;
        }
        let refusal = |store| self.refusals.get(&id)?.get(&store);
        let explain = |store| {
            let cause = match (refusal(store), store) {
                (Some(refusal), _) => &refusal.error,
                (None, StoreId::Host(host)) if hosts.lacks(host, Capability::Artifacts) => {
                    "its agent is too old to keep artifacts"
                }
                (None, _) if !stores.is_ready(store) => "it is out of touch",
                (None, _) if stores.holders(id).next().is_none() => {
                    "no one who is online has a copy to give it"
                }
                (None, _) => "it is busy with other copies",
            };
            format!("{}: {cause}", stores.name(hosts, store))
        };
        let has_copy = |store: &StoreId| record.keepers.contains(store) && stores.is_ready(*store);
        let without = Vec::from_iter(stores.keepers(hosts).filter(|store| !has_copy(store)));
        let causes = Vec::from_iter(without.iter().copied().map(explain)).join("; ");
        let may_come = without.iter().filter(|&&store| refusal(store).is_none()).count();
        Copies::Short {
            copies: copies as u32,
            cause: format!("it has {copies} of the {wanted} copies that it needs ({causes})"),
            is_final: copies + may_come < wanted,
        }
    }

    pub(super) fn handle_held(
        &mut self,
        env: &mut ReplicationEnv,
        store: StoreId,
        HeldCopy { id, is_kept }: HeldCopy,
    ) {
        match env.catalog.get(id).map(|it| it.keepers.contains(&store)) {
            None if is_kept => release(env.cx, id, store),
            Some(is_recorded) if is_kept || is_recorded => {
                self.damaged.remove(&(id, store));
                self.end_order(id, store);
                env.catalog.update(env.cx, id, |it| {
                    _ = if is_kept { it.keepers.insert(store) } else { it.keepers.remove(&store) }
                });
                self.review(env, id);
            }
            _ => {}
        }
    }

    pub(super) fn handle_lacks(
        &mut self,
        env: &mut ReplicationEnv,
        id: ArtifactId,
        store: StoreId,
        error: Option<String>,
    ) {
        if let Some(record) = env.catalog.get(id).filter(|it| it.keepers.contains(&store)) {
            let (name, cause) = (env.stores.name(env.hosts, store), error.unwrap_or_default());
            tracing::warn!(
                "{name} has lost its copy of {}:{}: {cause}",
                record.name,
                record.version
            );
            self.damaged.insert((id, store));
            env.catalog.update(env.cx, id, |it| _ = it.keepers.remove(&store));
            self.review(env, id);
        }
    }

    pub(super) fn handle_refusal(
        &mut self,
        env: &mut ReplicationEnv,
        id: ArtifactId,
        store: StoreId,
        error: String,
    ) {
        if self.end_order(id, store) {
            let until = env.cx.now.steady + env.cx.config.alert_after;
            self.refusals.entry(id).or_default().insert(store, Refusal { error, until });
            self.review(env, id);
        }
    }

    /// A store has said all that it keeps.
    pub(super) fn handle_report(
        &mut self,
        env: &mut ReplicationEnv,
        store: StoreId,
        kept: &BTreeSet<ArtifactId>,
    ) {
        let is_missing =
            |it: &&ArtifactRecord| it.keepers.contains(&store) && !kept.contains(&it.id());
        for id in Vec::from_iter(env.catalog.records().filter(is_missing).map(ArtifactRecord::id)) {
            env.catalog.update(env.cx, id, |it| _ = it.keepers.remove(&store));
        }
        self.review_all(env);
    }

    /// Returns the artifacts that a store was to keep.
    pub(super) fn take_orders_of(&mut self, store: StoreId) -> Vec<ArtifactId> {
        let ids = Vec::from_iter(self.orders_of.get(store));
        ids.iter().for_each(|&id| _ = self.end_order(id, store));
        ids
    }

    pub(super) fn forget_refusals(&mut self, id: ArtifactId) {
        self.refusals.remove(&id);
    }

    /// Returns the stores that were to keep it.
    pub(super) fn forget_artifact(&mut self, id: ArtifactId) -> BTreeSet<StoreId> {
        self.forget_refusals(id);
        self.lacking.remove(&id);
        self.damaged.retain(|&(other, _)| other != id);
        let ordered = self.orders.remove(&id).unwrap_or_default();
        ordered.iter().for_each(|&store| self.orders_of.remove(store, id));
        ordered
    }

    pub(super) fn review_all(&mut self, env: &mut ReplicationEnv) {
        for id in Vec::from_iter(env.catalog.records().map(ArtifactRecord::id)) {
            self.review(env, id);
        }
    }

    /// Goes on with the repairs that have waited for a keeper to finish others.
    pub(super) fn review_lacking(&mut self, env: &mut ReplicationEnv) {
        for id in Vec::from_iter(self.lacking.iter().copied().take(4 * MAX_REPAIRS_EACH)) {
            self.review(env, id);
        }
    }

    pub(super) fn review(&mut self, env: &mut ReplicationEnv, id: ArtifactId) {
        let ReplicationEnv { hosts, stores, .. } = *env;
        env.catalog
            .update(env.cx, id, |it| it.keepers.retain(|&store| stores.exists(hosts, store)));
        let Some(record) = env.catalog.get(id) else { return };
        let wanted = stores.copies_wanted(hosts, record);
        let mut ranked =
            Vec::from_iter(stores.keepers(hosts).filter(|&store| stores.is_ready(store)));
        // Hashing the family sends the versions of one name to the same keepers, which can then share their bytes.
        ranked.sort_by_key(|&store| {
            let has_bytes = stores.holds(id, store) || self.damaged.contains(&(id, store));
            (
                stores.is_standby(store),
                !has_bytes,
                FxBuildHasher.hash_one((store, record.sealed.content.family)),
            )
        });
        if self.has_enough_in_touch(env, record) {
            self.lacking.remove(&id);
            let is_early =
                env.cx.defect.is(Defect::ReleasesCopiesEarly) && !env.catalog.is_pending(id);
            let needed_count = if is_early { 0 } else { wanted };
            let needed = BTreeSet::from_iter(
                ranked.into_iter().filter(|it| record.keepers.contains(it)).take(needed_count),
            );
            for store in Vec::from_iter(record.keepers.difference(&needed).copied()) {
                env.catalog.update(env.cx, id, |it| _ = it.keepers.remove(&store));
                release(env.cx, id, store);
            }
            return;
        }
        let kept = stores
            .surviving(env.cx, hosts, record)
            .filter(|&store| stores.is_keeper(store))
            .count();
        let mut missing =
            wanted.saturating_sub(kept + self.orders.get(&id).map_or(0, BTreeSet::len));
        for store in ranked.into_iter().filter(|_| stores.holders(id).next().is_some()) {
            let has_refused = self
                .refusals
                .get(&id)
                .and_then(|it| it.get(&store))
                .is_some_and(|it| env.cx.now.steady < it.until);
            let is_busy = !env.catalog.is_pending(id)
                && self.orders_of.get(store).count() >= MAX_REPAIRS_EACH;
            if missing > 0
                && !record.keepers.contains(&store)
                && !self.is_ordered(id, store)
                && !has_refused
                && !is_busy
            {
                missing -= 1;
                self.orders.entry(id).or_default().insert(store);
                self.orders_of.insert(store, id);
                stores::send(
                    env.cx,
                    store,
                    ToStore::Keep { content: record.sealed.content.clone() },
                );
            }
        }
        _ = if missing > 0 { self.lacking.insert(id) } else { self.lacking.remove(&id) };
    }

    fn has_enough_in_touch(&self, env: &ReplicationEnv, record: &ArtifactRecord) -> bool {
        let in_touch = record
            .keepers
            .iter()
            .filter(|&&store| env.stores.is_keeper(store) && env.stores.is_ready(store));
        in_touch.count() >= env.stores.copies_wanted(env.hosts, record)
    }

    /// Returns whether there was such an order.
    fn end_order(&mut self, id: ArtifactId, store: StoreId) -> bool {
        self.orders_of.remove(store, id);
        self.orders.get_mut(&id).is_some_and(|it| it.remove(&store))
    }
}

fn release(cx: &mut Context, id: ArtifactId, store: StoreId) {
    cx.force_commit();
    cx.emit_after_commit(Event::KeeperReleased(id, store));
}
