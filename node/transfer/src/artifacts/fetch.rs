//! Brings an artifact into the store, from the uploaders that the leader names.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use covey_report::{Outcome, Reason, Status};
use covey_spec::ArtifactContent;
use covey_wire::{FromStore, HeldCopy};

use super::lease::Arrivals;
use super::store::ArtifactStore;
use super::writer::Writer;
use crate::rate_limit::JobRate;
use crate::receive::Opener;
use crate::{ReceiveJob, Receiver, ReceiverEvent};

pub(super) struct Fetch {
    pub(super) receiver: Receiver,
    pub(super) arrivals: Arc<Arrivals>,
}

/// The opener of a receiver that writes into the store. It leaves the artifact's folder in `folder`.
pub(super) fn opener(
    store: &ArtifactStore,
    id: covey_spec::ArtifactId,
    family: u64,
    arrivals: Arc<Arrivals>,
    folder: Arc<OnceLock<PathBuf>>,
) -> Opener {
    let store = store.clone();
    Arc::new(move |payload, listing, book| {
        let site = store.prepare_site(id, family)?;
        folder.get_or_init(|| site.folder.clone());
        Ok(Box::new(Writer::open(site, payload, listing, book, arrivals.clone())?))
    })
}

impl Fetch {
    pub(super) fn start(
        store: &ArtifactStore,
        content: ArtifactContent,
        rate: &JobRate,
    ) -> anyhow::Result<Self> {
        let (arrivals, folder) = (Arc::<Arrivals>::default(), Arc::<OnceLock<PathBuf>>::default());
        let opener = opener(store, content.id, content.family, arrivals.clone(), folder.clone());
        let job = ReceiveJob { cap: store.0.cap.clone(), ..ReceiveJob::of_artifact(&content) };
        let (identity, store, own, id) =
            (store.0.identity.clone(), store.clone(), arrivals.clone(), content.id);
        let report = move |event| match event {
            ReceiverEvent::Replace(uploader) => store.report(FromStore::Replace { id, uploader }),
            ReceiverEvent::Starved => {
                let done_bytes =
                    store.lock().fetches.get(&id).map(|fetch| fetch.receiver.done_bytes());
                done_bytes
                    .into_iter()
                    .for_each(|done_bytes| store.report(FromStore::Starved { id, done_bytes }));
            }
            ReceiverEvent::Finished { outcome, .. } => {
                finish(&store, &content, &own, folder.get().cloned(), *outcome)
            }
            _ => {}
        };
        let receiver = Receiver::spawn_into(identity, job, opener, rate.clone(), report)
            .context("cannot start a thread")?;
        Ok(Self { receiver, arrivals })
    }

    pub(super) fn refuse(&self, error: &str) {
        self.arrivals.end(Outcome::failed(error).with_code(Reason::SourceFailed));
        self.receiver.cancel(false);
    }
}

fn finish(
    store: &ArtifactStore,
    content: &ArtifactContent,
    arrivals: &Arc<Arrivals>,
    folder: Option<PathBuf>,
    mut outcome: Outcome,
) {
    let id = content.id;
    if let Some((folder, arrived)) =
        folder.as_ref().zip(arrivals.content()).filter(|_| outcome.status == Status::Ok)
    {
        store.watch_for_damage(id, folder, &arrived);
        if let Err(error) = arrived.save(folder, content.clone(), &arrived.book) {
            outcome = crate::error::TransferError::at_destination(
                error.context("cannot store the artifact"),
            )
            .into();
        }
    }
    let mut state = store.lock();
    folder.into_iter().for_each(|folder| state.catalog.add(folder));
    // The fetch may have been given up, and another begun.
    let own =
        state.fetches.extract_if(id..=id, |_, fetch| Arc::ptr_eq(&fetch.arrivals, arrivals)).next();
    match (own, outcome.status) {
        (own, Status::Ok) => {
            own.into_iter().for_each(|(_, fetch)| state.serving.keep_uploading(id, fetch.receiver));
            let is_kept = state.catalog.whole(id).is_some_and(|entry| entry.is_kept);
            store.report(FromStore::Stored(HeldCopy { id, is_kept }));
        }
        (Some(_), _) => store.report(FromStore::Lacks { id, error: outcome.error.clone() }),
        (None, _) => {}
    }
    store.evict(&mut state, store.0.limits.cache_bytes);
    arrivals.end(outcome);
}
