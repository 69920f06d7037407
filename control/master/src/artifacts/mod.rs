//! Artifacts: their names, who keeps them, and how they get to the stores that want them.
//!
//! | Module | Decides |
//! |---|---|
//! | `catalog` | Which versions and tags there are, and who may use them |
//! | `stores` | Which daemons are keepers, which are in touch, and what each holds |
//! | `replication` | Which keepers get a copy, and which may let go of one |
//! | `fetch` | From whom the stores that want an artifact download it |

mod catalog;
mod fetch;
mod replication;
mod stores;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{ArtifactInfo, KeeperInfo};
use covey_report::plain_text;
use covey_spec::{ArtifactId, shorten};
use covey_types::HostId;
use covey_wire::{FromEndpoint, FromStore, HeldCopy, ToStore};

pub(crate) use self::catalog::Catalog;
use self::fetch::{Fetch, FetchView};
use self::replication::{Replication, ReplicationEnv};
use self::stores::Stores;
use crate::alerts::{AlertKind, Alerts};
use crate::api::Copies;
use crate::cluster::Cluster;
use crate::context::{Context, Event, Timer};
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::store::{ArtifactRecord, StoreError, StoreId};
use crate::swarm::SwarmMessage;
use crate::text::rfc3339;

pub(crate) struct Artifacts {
    pub(crate) catalog: Catalog,
    stores: Stores,
    replication: Replication,
    fetches: BTreeMap<ArtifactId, Fetch>,
}

impl Artifacts {
    pub(crate) fn load(cx: &Context, cluster: &Cluster) -> Result<Self, StoreError> {
        Ok(Self {
            catalog: Catalog::load(&*cx.store)?,
            stores: Stores::load(&*cx.store, cluster)?,
            replication: Replication::default(),
            fetches: BTreeMap::new(),
        })
    }

    pub(crate) fn describe(
        &self,
        cx: &Context,
        hosts: &Hosts,
        record: &ArtifactRecord,
    ) -> ArtifactInfo {
        let name = self.catalog.name(&record.name);
        let tags =
            name.iter().flat_map(|it| &it.tags).filter(|(_, version)| **version == record.version);
        let keepers = Vec::from_iter(
            self.stores.surviving(cx, hosts, record).map(|store| self.stores.name(hosts, store)),
        );
        ArtifactInfo {
            name: record.name.clone(),
            version: record.version.clone(),
            tags: tags.map(|(tag, _)| tag.clone()).collect(),
            blake3: blake3::Hash::from(*record.sealed.blake3).to_string(),
            size_bytes: record.sealed.size_bytes,
            copies: keepers.len() as u32,
            copies_wanted: self.stores.copies_wanted(hosts, record) as u32,
            keepers,
            owner: name.map(|it| it.owner.clone()).unwrap_or_default(),
            created: rfc3339(record.created_at),
            is_folder: record.is_folder(),
            image_digest: record.sealed.image.as_ref().map(|it| it.digest.clone()),
        }
    }

    pub(crate) fn describe_keepers(&self, hosts: &Hosts) -> Vec<KeeperInfo> {
        let describe = |store| KeeperInfo {
            name: self.stores.name(hosts, store),
            is_master: matches!(store, StoreId::Master(_)),
            online: match store {
                StoreId::Master(_) => self.stores.is_ready(store),
                StoreId::Host(host) => hosts.is_online(host),
            },
            artifacts: self.catalog.records().filter(|it| it.keepers.contains(&store)).count()
                as u32,
        };
        self.stores.keepers(hosts).map(describe).collect()
    }

    /// With no hosts, the masters are the keepers. Former keepers let go of each copy once the new ones have it.
    pub(crate) fn set_keepers(&mut self, cx: &mut Context, hosts: &Hosts, keepers: Vec<HostId>) {
        self.stores.set_keepers(cx, keepers);
        self.replicate(cx, hosts, Replication::review_all);
    }

    /// Fails unless the fleet has this many keepers.
    pub(crate) fn check_copies(&self, hosts: &Hosts, copies: Option<u32>) -> Result<(), ApiError> {
        match (copies.unwrap_or(1), self.stores.keepers(hosts).count()) {
            (_, 0) => Err(ApiError::conflict(
                "every keeper has been revoked; name others with `covey artifact keepers`",
            )),
            (copies, keepers) if copies as usize > keepers => Err(ApiError::invalid(format!(
                "{copies} copies need as many keepers, and the fleet has {keepers}; see `covey artifact keepers`"
            ))),
            _ => Ok(()),
        }
    }

    /// Starts to copy an artifact that is in this master's store. Returns the one whose copies the put must wait for,
    /// which is an earlier one if that has the same version and content.
    pub(crate) fn offer(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        record: ArtifactRecord,
    ) -> Result<ArtifactId, ApiError> {
        let (own, copies) = (StoreId::Master(cx.config.number), record.copies);
        // The same content takes the place of a version whose copies have all been lost.
        let same = self
            .catalog
            .same_as(&record)?
            .filter(|same| self.stores.surviving(cx, hosts, same).next().is_some());
        let id = match same.map(ArtifactRecord::id) {
            Some(same) => {
                stores::send(cx, own, ToStore::Remove { id: record.id() });
                self.catalog.update(cx, same, |it| it.copies = copies.or(it.copies));
                same
            }
            None => {
                self.stores.add_holder(record.id(), own);
                self.catalog.add_pending(record)
            }
        };
        self.replication.forget_refusals(id);
        self.replicate(cx, hosts, |it, env| it.review(env, id));
        Ok(id)
    }

    pub(crate) fn is_held_by(&self, id: ArtifactId, host: HostId) -> bool {
        self.stores.holds(id, StoreId::Host(host))
    }

    pub(crate) fn count_copies(
        &self,
        cx: &Context,
        hosts: &Hosts,
        id: ArtifactId,
    ) -> Result<Copies, ApiError> {
        let record = self
            .catalog
            .get(id)
            .ok_or_else(|| ApiError::conflict("the artifact was removed meanwhile"))?;
        Ok(self.replication.count_copies(cx, hosts, &self.stores, record))
    }

    /// Stores an artifact that was offered, in place of any with its version.
    pub(crate) fn commit(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: ArtifactId,
        user: &str,
    ) -> Result<(), ApiError> {
        if let Some(replaced) = self.catalog.commit(cx, id, user)? {
            self.remove(cx, hosts, replaced);
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, cx: &mut Context, hosts: &Hosts, id: ArtifactId) {
        self.update_fetch(cx, hosts, id, |fetch, cx, view| {
            fetch.refuse_all(cx, view, "the artifact has been removed")
        });
        let Some(record) = self.catalog.remove(cx, id) else { return };
        let mut copies = self.stores.forget_artifact(id);
        copies.extend(record.keepers.into_iter().chain(self.replication.forget_artifact(id)));
        cx.emit_after_commit(Event::ArtifactRemoved(id, copies.into_iter().collect()));
    }

    pub(crate) fn handle_removed(cx: &mut Context, id: ArtifactId, copies: Vec<StoreId>) {
        copies.into_iter().for_each(|store| stores::send(cx, store, ToStore::Remove { id }));
    }

    pub(crate) fn handle_released(&mut self, cx: &mut Context, id: ArtifactId, store: StoreId) {
        let is_counted_on = self.catalog.get(id).is_some_and(|it| it.keepers.contains(&store));
        if !is_counted_on && !self.replication.is_ordered(id, store) {
            stores::send(cx, store, ToStore::Unkeep { id });
        }
    }

    pub(crate) fn handle_masters_changed(&mut self, cluster: &Cluster) {
        self.stores.set_masters(cluster);
    }

    /// A host's store reports by itself unless it is empty, which of a keeper must be known too.
    pub(crate) fn handle_online(&mut self, cx: &mut Context, store: StoreId) {
        if matches!(store, StoreId::Master(_)) || self.stores.is_keeper(store) {
            stores::send(cx, store, ToStore::Report);
        }
    }

    pub(crate) fn handle_offline(&mut self, cx: &mut Context, hosts: &Hosts, store: StoreId) {
        self.stores.handle_offline(cx, store);
        self.update_fetches(cx, hosts, |fetch, cx, view| fetch.handle_offline(cx, view, store));
        for id in self.replication.take_orders_of(store) {
            self.replicate(cx, hosts, |it, env| it.review(env, id));
        }
    }

    pub(crate) fn handle_revoked(&mut self, cx: &mut Context, hosts: &Hosts, host: HostId) {
        self.update_fetches(cx, hosts, |fetch, cx, view| fetch.ban(cx, view, host));
    }

    pub(crate) fn handle_zones_changed(&mut self, cx: &mut Context, hosts: &Hosts) {
        self.update_fetches(cx, hosts, Fetch::regroup);
    }

    pub(crate) fn handle_bridge(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: ArtifactId,
        relay: HostId,
        message: FromEndpoint,
    ) {
        self.update_fetch(cx, hosts, id, |fetch, cx, view| {
            fetch.handle_swarm(cx, view, StoreId::Host(relay), SwarmMessage::FromBridge(message))
        });
    }

    pub(crate) fn handle_timeout(&mut self, cx: &mut Context, hosts: &Hosts, id: ArtifactId) {
        self.update_fetch(cx, hosts, id, Fetch::handle_timeout);
    }

    /// `may_read` says whether a host that is no keeper may have an artifact.
    pub(crate) fn handle_message(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        from: StoreId,
        message: FromStore,
        may_read: impl Fn(&Catalog, HostId, &ArtifactRecord) -> bool,
    ) {
        match message {
            FromStore::Holds { copies, is_last } => {
                self.stores.note_reported(from, &copies);
                copies.into_iter().for_each(|copy| self.handle_held(cx, hosts, from, copy));
                if is_last {
                    self.handle_report_end(cx, hosts, from);
                }
            }
            FromStore::Stored(copy) => {
                self.handle_held(cx, hosts, from, copy);
                if self.stores.is_keeper(from) {
                    self.replicate(cx, hosts, Replication::review_lacking);
                }
            }
            FromStore::Lacks { id, error } => {
                self.stores.remove_holder(id, from);
                self.update_fetch(cx, hosts, id, |fetch, cx, view| {
                    fetch.handle_gone(cx, view, from)
                });
                self.replicate(cx, hosts, |it, env| {
                    it.handle_lacks(env, id, from, error.as_deref().map(plain_text))
                });
            }
            FromStore::CannotKeep { id, error } => self.replicate(cx, hosts, |it, env| {
                it.handle_refusal(env, id, from, shorten(&plain_text(&error)))
            }),
            FromStore::Want { id } => {
                let is_allowed = |record: &&ArtifactRecord| match from {
                    StoreId::Master(_) => true,
                    StoreId::Host(host) => {
                        self.stores.is_keeper(from) || may_read(&self.catalog, host, record)
                    }
                };
                let Some(record) = self.catalog.get(id).filter(is_allowed) else {
                    let error =
                        "the artifact has been removed, or this host may not read it".into();
                    return stores::send(cx, from, ToStore::Refuse { id, error });
                };
                self.stores.remove_holder(id, from);
                self.fetches.entry(id).or_insert_with(|| Fetch::new(cx, record));
                self.update_fetch(cx, hosts, id, |fetch, cx, view| {
                    fetch.handle_want(cx, view, from)
                });
            }
            FromStore::Starved { id, done_bytes } => {
                self.update_fetch(cx, hosts, id, |fetch, cx, view| {
                    fetch.handle_swarm(cx, view, from, SwarmMessage::Starved { done_bytes })
                })
            }
            FromStore::Replace { id, uploader } => {
                self.update_fetch(cx, hosts, id, |fetch, cx, view| {
                    fetch.handle_swarm(cx, view, from, SwarmMessage::Replace(uploader))
                })
            }
            FromStore::Supply { id, message } => {
                self.update_fetch(cx, hosts, id, |fetch, cx, view| {
                    fetch.handle_source(cx, view, from, message)
                })
            }
            FromStore::FindImage { request, name, reference } => {
                let StoreId::Host(host) = from else { return };
                let is_held = |id| self.stores.holds(id, from);
                let found = self.catalog.find_image(&name, &reference, is_held);
                let file = found
                    .filter(|(record, _)| may_read(&self.catalog, host, record))
                    .map(|(_, file)| file);
                stores::send(cx, from, ToStore::Image { request, file });
            }
            FromStore::ListImages { request, name } => {
                let StoreId::Host(host) = from else { return };
                let is_shared = self
                    .catalog
                    .versions_of(&name)
                    .next()
                    .is_some_and(|record| may_read(&self.catalog, host, record));
                let labels = if is_shared { self.catalog.image_labels(&name) } else { Vec::new() };
                stores::send(cx, from, ToStore::Images { request, labels });
            }
            FromStore::Unknown => {}
        }
    }

    /// Makes the copies of lost keepers again, and raises an alert for each name whose versions lack copies.
    pub(crate) fn evaluate(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        alerts: Option<&mut Alerts>,
    ) {
        self.replicate(cx, hosts, Replication::review_all);
        let Some(alerts) = alerts else { return };
        let mut names = BTreeSet::new();
        for record in self.catalog.versions() {
            if let Copies::Short { cause, .. } =
                self.replication.count_copies(cx, hosts, &self.stores, record)
                && names.insert(&*record.name)
            {
                let owner = self.catalog.name(&record.name).map(|it| &*it.owner);
                alerts.fire(
                    cx,
                    AlertKind::Artifact,
                    &record.name,
                    owner,
                    &format!("version {}: {cause}", record.version),
                );
            }
        }
        let now = cx.now.steady;
        alerts.resolve_where(cx, AlertKind::Artifact, |_, last_cause| last_cause < now);
    }

    fn handle_held(&mut self, cx: &mut Context, hosts: &Hosts, from: StoreId, copy: HeldCopy) {
        if self.catalog.get(copy.id).is_some() {
            self.stores.add_holder(copy.id, from);
            self.update_fetch(cx, hosts, copy.id, |fetch, cx, view| {
                fetch.handle_held(cx, view, from)
            });
        }
        self.replicate(cx, hosts, |it, env| it.handle_held(env, from, copy));
    }

    fn handle_report_end(&mut self, cx: &mut Context, hosts: &Hosts, from: StoreId) {
        self.update_fetches(cx, hosts, |fetch, cx, view| fetch.handle_restarted(cx, view, from));
        if let Some(kept) = self.stores.end_report(from) {
            self.replicate(cx, hosts, |it, env| it.handle_report(env, from, &kept));
        }
    }

    fn replicate(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        work: impl FnOnce(&mut Replication, &mut ReplicationEnv),
    ) {
        work(
            &mut self.replication,
            &mut ReplicationEnv { cx, hosts, catalog: &mut self.catalog, stores: &self.stores },
        );
    }

    /// Lets `change` act on an artifact's swarm, if it has one, and closes that once no store wants the artifact.
    fn update_fetch(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: ArtifactId,
        change: impl FnOnce(&mut Fetch, &mut Context, FetchView),
    ) {
        let Some(fetch) = self.fetches.get_mut(&id) else { return };
        let view = FetchView { hosts, stores: &self.stores };
        change(fetch, cx, view);
        fetch.carry_out_notices(cx, view);
        if fetch.is_over()
            && let Some(fetch) = self.fetches.remove(&id)
        {
            cx.timers.cancel(Timer::Fetch(id));
            fetch.close(cx, view);
        }
    }

    fn update_fetches(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        change: impl Fn(&mut Fetch, &mut Context, FetchView),
    ) {
        for id in Vec::from_iter(self.fetches.keys().copied()) {
            self.update_fetch(cx, hosts, id, &change);
        }
    }
}
