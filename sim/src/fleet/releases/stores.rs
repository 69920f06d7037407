//! The daemons' stores of artifacts. A copy that is not kept is soon evicted, so only keepers can save an artifact.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use covey_master_core::store::{FIRST_MASTER, StoreId};
use covey_spec::ArtifactId;
use covey_swarm::Time;
use covey_wire::{FromStore, HeldCopy, ToEndpoint, ToStore};

const EVICT_EVERY: Duration = Duration::from_secs(20);
pub(in crate::fleet) const MASTERS_STORE: StoreId = StoreId::Master(FIRST_MASTER);

#[derive(Default)]
pub(in crate::fleet) struct Stores {
    /// Each with whether it is kept.
    copies: BTreeMap<(StoreId, ArtifactId), bool>,
    fetches: BTreeMap<(StoreId, ArtifactId), Fetch>,
    outbox: Vec<(StoreId, FromStore)>,
    evicted_at: Time,
}

#[derive(Default)]
struct Fetch {
    has_uploader: bool,
    is_to_keep: bool,
}

impl Stores {
    pub(in crate::fleet) fn take_messages(&mut self) -> Vec<(StoreId, FromStore)> {
        std::mem::take(&mut self.outbox)
    }

    pub(in crate::fleet) fn handle(&mut self, store: StoreId, order: ToStore) {
        match order {
            ToStore::Report => {
                let own = self.copies.iter().filter(|((owner, _), _)| *owner == store);
                let copies = own.map(|(&(_, id), &is_kept)| HeldCopy { id, is_kept }).collect();
                self.outbox.push((store, FromStore::Holds { copies, is_last: true }));
                self.outbox.extend(
                    self.fetches
                        .keys()
                        .filter(|(owner, _)| *owner == store)
                        .map(|&(_, id)| (store, FromStore::Want { id })),
                );
            }
            ToStore::Keep { content } if self.holds(store, content.id) => {
                self.add(store, content.id, true)
            }
            ToStore::Keep { content } => {
                self.want(store, content.id);
                self.fetches.entry((store, content.id)).or_default().is_to_keep = true;
            }
            ToStore::Cache { content } => self.want(store, content.id),
            ToStore::Unkeep { id } if self.holds(store, id) => self.add(store, id, false),
            ToStore::Remove { id } => _ = self.copies.remove(&(store, id)),
            ToStore::Uploaders { id, .. } => self.introduce(store, id),
            ToStore::Supply { id, order, .. } => self.handle_upload_order(id, &order),
            ToStore::Refuse { id, error } => {
                let was_to_keep = self.fetches.remove(&(store, id)).is_some_and(|it| it.is_to_keep);
                if was_to_keep {
                    self.outbox.push((store, FromStore::CannotKeep { id, error }));
                }
            }
            _ => {}
        }
    }

    /// A source or a bridge has been given an order.
    pub(in crate::fleet) fn handle_upload_order(&mut self, id: ArtifactId, order: &ToEndpoint) {
        if let ToEndpoint::UploadTo(peer) = order {
            self.introduce(StoreId::Host(peer.id), id);
        }
    }

    /// Loses each of a keeper's copies of which another keeper has one too.
    pub(in crate::fleet) fn lose_copies(&mut self, store: StoreId) {
        let spare = |&(&(owner, id), &is_kept): &(&(StoreId, ArtifactId), &bool)| {
            owner == store && is_kept && self.count_kept(id) > 1
        };
        for (_, id) in Vec::from_iter(self.copies.iter().filter(spare).map(|(&key, _)| key)) {
            self.copies.remove(&(store, id));
            self.outbox
                .push((store, FromStore::Lacks { id, error: Some("its copy is damaged".into()) }));
        }
    }

    /// A put has brought an artifact to the master, and the master knows.
    pub(super) fn put(&mut self, id: ArtifactId) {
        self.copies.entry((MASTERS_STORE, id)).or_default();
    }

    pub(super) fn holds(&self, store: StoreId, id: ArtifactId) -> bool {
        self.copies.contains_key(&(store, id))
    }

    pub(super) fn is_fetching(&self, store: StoreId, id: ArtifactId) -> bool {
        self.fetches.contains_key(&(store, id))
    }

    pub(super) fn count_kept(&self, id: ArtifactId) -> usize {
        self.copies.iter().filter(|&(&(_, other), &is_kept)| other == id && is_kept).count()
    }

    pub(super) fn want(&mut self, store: StoreId, id: ArtifactId) {
        if !self.holds(store, id) && !self.is_fetching(store, id) {
            self.fetches.insert((store, id), Fetch::default());
            self.outbox.push((store, FromStore::Want { id }));
        }
    }

    pub(super) fn restart(&mut self, store: StoreId) {
        self.fetches.retain(|&(owner, _), _| owner != store);
    }

    pub(super) fn advance(&mut self) {
        let existing = BTreeSet::from_iter(self.copies.keys().map(|&(_, id)| id));
        for ((store, id), fetch) in std::mem::take(&mut self.fetches) {
            if fetch.has_uploader && existing.contains(&id) {
                self.add(store, id, fetch.is_to_keep);
            } else {
                self.outbox.push((store, FromStore::Starved { id, done_bytes: 0 }));
                self.fetches.insert((store, id), fetch);
            }
        }
    }

    /// A put holds its artifact in the master's store.
    pub(super) fn evict(&mut self, now: Time, being_put: Option<ArtifactId>) {
        if now >= self.evicted_at + EVICT_EVERY {
            self.evicted_at = now;
            let evicted = self.copies.extract_if(.., |&(store, id), is_kept| {
                !*is_kept && (store, Some(id)) != (MASTERS_STORE, being_put)
            });
            self.outbox.extend(
                evicted.map(|((store, id), _)| (store, FromStore::Lacks { id, error: None })),
            );
        }
    }

    fn introduce(&mut self, store: StoreId, id: ArtifactId) {
        self.fetches.entry((store, id)).and_modify(|it| it.has_uploader = true);
    }

    fn add(&mut self, store: StoreId, id: ArtifactId, is_kept: bool) {
        self.copies.insert((store, id), is_kept);
        self.outbox.push((store, FromStore::Stored(HeldCopy { id, is_kept })));
    }
}
