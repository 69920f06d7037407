//! A keeper's work: making a copy durable within its limit, and scrubbing it from time to time.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use covey_report::short_error;
use covey_spec::{ArtifactContent, ArtifactId};
use covey_types::format_size;
use covey_wire::{FromStore, HeldCopy};

use super::catalog::KEPT_FILE;
use super::store::{ArtifactStore, Shared};
use crate::os::Folder;

const LOOK_FOR_SCRUBS_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Order {
    Cache,
    Keep,
}

#[derive(Default)]
pub(super) struct Keeping {
    /// The orders that are being carried out, each with the flag that cancels it.
    under_way: BTreeMap<(ArtifactId, Order), Arc<AtomicBool>>,
    is_scrubbing: bool,
}

impl Keeping {
    pub(super) fn begin(&mut self, store: &ArtifactStore, content: ArtifactContent, order: Order) {
        let (id, is_cancelled) = (content.id, Arc::<AtomicBool>::default());
        if self.under_way.contains_key(&(id, order)) {
            return;
        }
        let (own_store, own_flag) = (store.clone(), is_cancelled.clone());
        let run = move || {
            let done = carry_out(&own_store, &content, order, &own_flag);
            let mut state = own_store.lock();
            if !own_flag.load(Relaxed) {
                state.keeping.under_way.remove(&(id, order));
                let held =
                    state.catalog.whole(id).map(|entry| HeldCopy { id, is_kept: entry.is_kept });
                match done {
                    Ok(()) => own_store.report(
                        held.map_or(FromStore::Lacks { id, error: None }, FromStore::Stored),
                    ),
                    Err(error) if order == Order::Keep => own_store.report(FromStore::CannotKeep {
                        id,
                        error: short_error(format!("{error:#}")),
                    }),
                    Err(error) => tracing::warn!(artifact = %id, "cannot fetch it: {error:#}"),
                }
            }
        };
        match std::thread::Builder::new().name("keep".into()).spawn(run) {
            Ok(_) => _ = self.under_way.insert((id, order), is_cancelled),
            Err(error) => store.report(FromStore::CannotKeep {
                id,
                error: format!("cannot start a thread: {error}"),
            }),
        }
    }

    pub(super) fn cancel(&mut self, id: ArtifactId) {
        for (_, is_cancelled) in
            self.under_way.extract_if((id, Order::Cache)..=(id, Order::Keep), |_, _| true)
        {
            is_cancelled.store(true, Relaxed);
        }
    }

    pub(super) fn start_scrubbing(&mut self, store: &ArtifactStore) {
        let (shared, every) = (Arc::downgrade(&store.0), store.0.limits.scrub_every);
        self.is_scrubbing = self.is_scrubbing
            || std::thread::Builder::new()
                .name("scrub".into())
                .spawn(move || scrub_all(&shared, every))
                .is_ok();
    }
}

fn carry_out(
    store: &ArtifactStore,
    content: &ArtifactContent,
    order: Order,
    is_cancelled: &AtomicBool,
) -> anyhow::Result<()> {
    let id = content.id;
    let check_fits = |needed_bytes: u64| {
        let limit_bytes = store.0.limits.kept_bytes;
        ensure!(
            order == Order::Cache || needed_bytes <= limit_bytes,
            "it is full: its artifacts would take {}, and its --keeper-size is {}",
            format_size(needed_bytes),
            format_size(limit_bytes)
        );
        Ok(())
    };
    // With a base, what the artifact adds is known only once it is here.
    let state = store.lock();
    let is_all_new = state.catalog.base_for(id, content.family).is_none()
        && state.catalog.entries().iter().all(|it| it.id != id);
    check_fits(if is_all_new {
        state.catalog.bytes_of(|it| it.is_kept) + content.shape.data_bytes
    } else {
        0
    })?;
    drop(state);

    let lease = store.lease(content)?;
    lease.wait_for_end(&|| is_cancelled.load(Relaxed))?;
    if order == Order::Cache {
        return Ok(());
    }
    let folder = store.lock().catalog.whole(id).context("it was removed meanwhile")?.folder.clone();
    sync_files(&folder).context("cannot sync it to the disk")?;
    let mut state = store.lock();
    if is_cancelled.load(Relaxed) || state.catalog.whole(id).is_none_or(|entry| entry.is_kept) {
        return Ok(());
    }
    check_fits(state.catalog.bytes_of(|it| it.is_kept || it.id == id))?;
    File::create(folder.join(KEPT_FILE)).context("cannot mark it as kept")?;
    state.catalog.whole(id).into_iter().for_each(|entry| entry.is_kept = true);
    state.keeping.start_scrubbing(store);
    drop(state);
    folder
        .ancestors()
        .take(3)
        .try_for_each(|it| Folder::open(it)?.sync().map(drop))
        .context("cannot sync it to the disk")
}

fn sync_files(folder: &Path) -> std::io::Result<()> {
    folder
        .read_dir()?
        .try_for_each(|file| File::options().write(true).open(file?.path())?.sync_all())
}

fn scrub_all(shared: &Weak<Shared>, every: Duration) {
    loop {
        std::thread::sleep(every.min(LOOK_FOR_SCRUBS_EVERY));
        let Some(store) = shared.upgrade().map(ArtifactStore) else { return };
        let state = store.lock();
        let kept = Vec::from_iter(
            state
                .catalog
                .entries()
                .iter()
                .filter(|it| it.is_kept && it.is_whole)
                .map(|it| (it.id, it.folder.clone())),
        );
        drop(state);
        for (id, folder) in kept {
            let mark = folder.join(KEPT_FILE);
            let age =
                mark.metadata().and_then(|it| it.modified()).ok().and_then(|at| at.elapsed().ok());
            if age.is_none_or(|age| age >= every) && scrub(&store, id, &folder).is_some() {
                _ = File::options()
                    .write(true)
                    .open(mark)
                    .and_then(|it| it.set_modified(SystemTime::now()));
            }
        }
    }
}

/// Opens the files afresh, since one that has been deleted can still be read where it is open. The store hears of any damage.
fn scrub(store: &ArtifactStore, id: ArtifactId, folder: &Path) -> Option<()> {
    let content = store.load_from(id, folder).ok()??;
    let mut bytes = Vec::new();
    content.payload.data_pieces().try_for_each(|piece| {
        bytes.resize(content.payload.length(piece), 0);
        content.read_verified(piece, &mut bytes).ok().map(drop)
    })
}
