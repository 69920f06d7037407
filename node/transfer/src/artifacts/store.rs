//! The store as its daemon sees it. No call here waits for the network, and only those that say so read an artifact.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, RwLock, Weak};

use anyhow::Context;
use covey_pki::Identity;
use covey_spec::{ArtifactContent, ArtifactId};
use covey_types::JobId;
use covey_wire::{FromStore, HeldCopy, ToStore};

use super::base::Base;
use super::catalog::{Catalog, StoreLimits};
use super::content::{Content, Index, PARTIAL_FILE};
use super::fetch::Fetch;
use super::keep::{Keeping, Order};
use super::lease::{Arrivals, Lease};
use super::packs::Packs;
use super::serve::Serving;
use super::writer::Site;
use crate::rate_limit::JobRate;
use crate::receive::Offerer;
use crate::{RateCap, ReceiverInput};

/// An agent needs room for its journal and its spools.
const DEFAULT_RESERVE_BYTES: u64 = 32 << 20;

type Reporter = Box<dyn Fn(FromStore) + Send + Sync>;

#[derive(Clone)]
pub struct ArtifactStore(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) identity: Arc<Identity>,
    pub(super) cap: RateCap,
    pub(super) limits: StoreLimits,
    /// This daemon's own address, where its routes start.
    own_address: String,
    reserve_bytes: AtomicU64,
    reporter: RwLock<Reporter>,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) catalog: Catalog,
    pub(super) fetches: BTreeMap<ArtifactId, Fetch>,
    /// The receivers of the jobs that put an artifact here.
    pub(super) puts: BTreeMap<JobId, Offerer>,
    pub(super) serving: Serving,
    pub(super) keeping: Keeping,
    leases: BTreeMap<ArtifactId, usize>,
    loaded: BTreeMap<ArtifactId, Weak<Content>>,
}

impl ArtifactStore {
    pub fn open(
        folder: PathBuf,
        limits: StoreLimits,
        identity: Arc<Identity>,
        own_address: String,
        cap: RateCap,
    ) -> Self {
        let state = State {
            catalog: Catalog::open(folder),
            fetches: BTreeMap::new(),
            puts: BTreeMap::new(),
            serving: Serving::default(),
            keeping: Keeping::default(),
            leases: BTreeMap::new(),
            loaded: BTreeMap::new(),
        };
        let (reserve_bytes, reporter) =
            (DEFAULT_RESERVE_BYTES.into(), RwLock::new(Box::new(drop) as Reporter));
        let store = Self(Arc::new(Shared {
            identity,
            cap,
            limits,
            own_address,
            reserve_bytes,
            reporter,
            state: state.into(),
        }));
        let mut state = store.lock();
        store.evict(&mut state, limits.cache_bytes);
        if state.catalog.entries().iter().any(|it| it.is_kept) {
            state.keeping.start_scrubbing(&store);
        }
        drop(state);
        store
    }

    /// From now on the store's messages for the leader go to `report`, which must neither wait nor call the store.
    pub fn report_to(&self, report: impl Fn(FromStore) + Send + Sync + 'static) {
        *self.0.reporter.write().expect("no holder panics") = Box::new(report);
    }

    /// Sets the free space that no artifact may take.
    pub fn keep_free(&self, reserve_bytes: u64) {
        self.0.reserve_bytes.store(reserve_bytes, Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        let state = self.lock();
        state.catalog.entries().is_empty() && state.fetches.is_empty()
    }

    pub fn handle(&self, order: ToStore) {
        let own_address = &self.0.own_address;
        let mut state = self.lock();
        match order {
            ToStore::Report => self.report_all(&mut state),
            ToStore::Keep { content } => state.keeping.begin(self, content, Order::Keep),
            ToStore::Cache { content } => state.keeping.begin(self, content, Order::Cache),
            ToStore::Unkeep { id } => {
                state.keeping.cancel(id);
                match state.catalog.unkeep(id) {
                    Ok(()) if state.catalog.whole(id).is_some() => {
                        self.report(FromStore::Stored(HeldCopy { id, is_kept: false }))
                    }
                    Ok(()) => {}
                    Err(error) => tracing::warn!(artifact = %id, "cannot let go of it: {error}"),
                }
                self.evict(&mut state, self.0.limits.cache_bytes);
            }
            ToStore::Remove { id } => {
                state.keeping.cancel(id);
                state.serving.stop(id);
                state.loaded.remove(&id);
                state.catalog.remove_where(|it| it.id == id);
            }
            ToStore::Uploaders { id, ticket, uploaders } => {
                let uploaders =
                    uploaders.into_iter().map(|peer| peer.routed_from(own_address)).collect();
                if let Some(fetch) = state.fetches.get(&id) {
                    fetch
                        .receiver
                        .offer(ReceiverInput::Uploaders { ticket: ticket.into_vec(), uploaders });
                }
            }
            ToStore::BanPeer { id, host } => match state.fetches.get(&id) {
                Some(fetch) => fetch.receiver.offer(ReceiverInput::BanPeer { host }),
                None => state.serving.ban_peer(id, host),
            },
            ToStore::Supply { id, ticket, order } => {
                state.serving.supply(self, id, ticket, order.routed_from(own_address))
            }
            ToStore::Refuse { id, error } => {
                state.fetches.get(&id).into_iter().for_each(|fetch| fetch.refuse(&error))
            }
            ToStore::Image { .. } | ToStore::Images { .. } | ToStore::Unknown => {}
        }
    }

    /// Takes a peer's link. Gives it back unless it is for an artifact that is here or on its way, or for a put.
    pub fn offer_link(&self, id: JobId, link: ReceiverInput) -> Option<ReceiverInput> {
        let mut state = self.lock();
        if let Some(put) = state.puts.get(&id) {
            put.offer(link);
        } else if let Some(fetch) = state.fetches.get(&id) {
            fetch.receiver.offer(link);
        } else if state.catalog.whole(id).is_some() {
            state.serving.serve(self, id, link);
        } else {
            return Some(link);
        }
        None
    }

    /// Holds an artifact, and starts to fetch it if it is not here. It reads the index of one that is.
    pub fn lease(&self, content: &ArtifactContent) -> anyhow::Result<Lease> {
        self.lease_at(content, &JobRate::new(None))
    }

    /// A fetch that this starts keeps to `rate`.
    pub(super) fn lease_at(
        &self,
        content: &ArtifactContent,
        rate: &JobRate,
    ) -> anyhow::Result<Lease> {
        let mut lease = self.pin(content.id, Arc::default());
        loop {
            if let Some(loaded) = self.load(content.id)? {
                self.lock().catalog.whole(content.id).into_iter().for_each(|entry| entry.touch());
                lease.arrivals = Arrivals::of_whole(loaded).into();
                return Ok(lease);
            }
            let mut state = self.lock();
            if state.catalog.whole(content.id).is_none() {
                if !state.fetches.contains_key(&content.id) {
                    self.make_room(&mut state, content.shape.data_bytes);
                    state.fetches.insert(content.id, Fetch::start(self, content.clone(), rate)?);
                    self.report(FromStore::Want { id: content.id });
                }
                lease.arrivals = state.fetches[&content.id].arrivals.clone();
                return Ok(lease);
            }
        }
    }

    pub(super) fn pin(&self, id: ArtifactId, arrivals: Arc<Arrivals>) -> Lease {
        *self.lock().leases.entry(id).or_default() += 1;
        Lease { store: self.clone(), id, arrivals }
    }

    /// A fetch that no one waits for any more is stopped, and what it has is left for the next.
    pub(super) fn release(&self, id: ArtifactId) {
        let mut state = self.lock();
        state.leases.entry(id).and_modify(|count| *count -= 1);
        if state.leases.get(&id) == Some(&0) {
            state.leases.remove(&id);
            if state.fetches.remove(&id).is_some() {
                self.report(FromStore::Lacks { id, error: None });
            }
            self.evict(&mut state, self.0.limits.cache_bytes);
        }
    }

    /// Reads an artifact's index, unless it is in memory. `None` if the store does not have it whole.
    pub(super) fn load(&self, id: ArtifactId) -> anyhow::Result<Option<Arc<Content>>> {
        let mut state = self.lock();
        let Some(folder) = state.catalog.whole(id).map(|entry| entry.folder.clone()) else {
            return Ok(None);
        };
        state.loaded.retain(|_, content| content.strong_count() > 0);
        if let Some(content) = state.loaded.get(&id).and_then(Weak::upgrade) {
            return Ok(Some(content));
        }
        drop(state);
        let Some(content) = self.load_from(id, &folder)?.map(Arc::new) else { return Ok(None) };
        self.lock().loaded.insert(id, Arc::downgrade(&content));
        Ok(Some(content))
    }

    /// `None` if the artifact turns out to be damaged.
    pub(super) fn load_from(
        &self,
        id: ArtifactId,
        folder: &Path,
    ) -> anyhow::Result<Option<Content>> {
        match Content::load(folder) {
            Ok(content) => {
                self.watch_for_damage(id, folder, &content);
                Ok(Some(content))
            }
            // Running out of descriptors or of memory says nothing about the disk.
            Err(error) if error.downcast_ref().is_some_and(covey_base::is_out_of_resources) => {
                Err(error).context("cannot open the artifact")
            }
            Err(error) => {
                self.handle_damage(id, folder, format!("{error:#}"));
                Ok(None)
            }
        }
    }

    pub(super) fn watch_for_damage(&self, id: ArtifactId, folder: &Path, content: &Content) {
        let (store, folder) = (Arc::downgrade(&self.0), folder.to_owned());
        content.on_damage(move |cause| {
            store
                .upgrade()
                .into_iter()
                .for_each(|it| Self(it).handle_damage(id, &folder, cause.clone()))
        });
    }

    /// Makes the folder for an arriving artifact, and opens what it may be made of.
    pub(super) fn prepare_site(&self, id: ArtifactId, family: u64) -> anyhow::Result<Site> {
        let state = self.lock();
        let (base, partial) =
            (state.catalog.base_for(id, family), state.catalog.partial_for(id, family));
        let folder = state.catalog.make_folder(id, family)?;
        drop(state);
        let open_base = |id| {
            Some(Base::new(self.load(id).ok()??, self.lock().catalog.whole(id)?.folder.clone()))
        };
        let open_partial = |folder: PathBuf| {
            Packs::open(&folder, Index::read(&folder.join(PARTIAL_FILE)).ok()?.packs).ok()
        };
        let reserve_bytes = self.0.reserve_bytes.load(Relaxed);
        Ok(Site {
            folder,
            base: base.and_then(open_base),
            partial: partial.and_then(open_partial),
            reserve_bytes,
        })
    }

    /// Evicts as much as the disk lacks for this many bytes.
    pub(super) fn make_room(&self, state: &mut State, size_bytes: u64) {
        let needed_bytes = size_bytes + self.0.reserve_bytes.load(Relaxed);
        if let Some(lacking @ 1..) =
            state.catalog.free_bytes().map(|free| needed_bytes.saturating_sub(free))
        {
            self.evict(state, state.catalog.cached_bytes().saturating_sub(lacking));
        }
    }

    pub(super) fn evict(&self, state: &mut State, most_bytes: u64) {
        let in_use = BTreeSet::from_iter(state.leases.keys().copied());
        for id in state.catalog.evict_to(most_bytes, &in_use) {
            state.loaded.remove(&id);
            self.report(FromStore::Lacks { id, error: None });
        }
    }

    pub(super) fn report(&self, message: FromStore) {
        self.0.reporter.read().expect("no holder panics")(message);
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("no holder panics")
    }

    fn handle_damage(&self, id: ArtifactId, folder: &Path, cause: String) {
        let mut state = self.lock();
        if state.catalog.mark_damaged(folder) {
            tracing::warn!(artifact = %id, "the copy in {} is damaged: {cause}", folder.display());
            state.serving.stop(id);
            state.loaded.remove(&id);
            self.report(FromStore::Lacks {
                id,
                error: Some(format!("its copy is damaged: {cause}")),
            });
        }
    }

    fn report_all(&self, state: &mut State) {
        state.serving.stop_supplying();
        let entries = state.catalog.entries();
        let copies = Vec::from_iter(
            entries
                .iter()
                .filter(|it| it.is_whole)
                .map(|it| HeldCopy { id: it.id, is_kept: it.is_kept }),
        );
        let mut pages = copies.chunks(FromStore::COPIES_PER_PAGE);
        let last = pages.next_back().unwrap_or_default();
        pages
            .for_each(|page| self.report(FromStore::Holds { copies: page.into(), is_last: false }));
        for entry in entries.iter().filter(|it| it.is_kept && !it.is_whole) {
            self.report(FromStore::Lacks {
                id: entry.id,
                error: Some("its copy is damaged".into()),
            });
        }
        self.report(FromStore::Holds { copies: last.into(), is_last: true });
        state.fetches.keys().for_each(|&id| self.report(FromStore::Want { id }));
    }
}
