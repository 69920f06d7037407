//! Serves whole artifacts: to peers that dial in with a ticket, and as the source of a swarm.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use covey_chunking::{PayloadDescriptor, PieceIndex};
use covey_spec::ArtifactId;
use covey_swarm::{HashBook, Time, Upload};
use covey_types::HostId;
use covey_wire::{FromStore, ToEndpoint};
use serde_bytes::ByteBuf;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::content::Content;
use super::store::ArtifactStore;
use crate::piece_cache::PieceCache;
use crate::rate_limit::RateLimit;
use crate::receive::upload_to_peers;
use crate::send::{Feed, FeedEvent};
use crate::upload::Downloaders;
use crate::{HashIndex, PayloadKey, Receiver, ReceiverInput, SendJob, Sender, runtime};

/// It holds the pieces that have been compressed.
const CACHE_BYTES: isize = 16 << 20;

#[derive(Default)]
pub(super) struct Serving {
    /// Each ends by itself, once it has had no downloader for a while.
    uploads: BTreeMap<ArtifactId, Receiver>,
    sources: BTreeMap<ArtifactId, Sender>,
}

struct StoredFeed {
    content: Arc<Content>,
    cache: Arc<PieceCache>,
}

impl Serving {
    /// Takes a receiver that has fetched the artifact, and still has downloaders.
    pub(super) fn keep_uploading(&mut self, id: ArtifactId, receiver: Receiver) {
        self.uploads.retain(|_, it| !it.has_ended());
        self.uploads.insert(id, receiver);
    }

    pub(super) fn serve(&mut self, store: &ArtifactStore, id: ArtifactId, link: ReceiverInput) {
        if !matches!(link, ReceiverInput::Downloader { .. }) {
            return;
        }
        if self.uploads.get(&id).is_none_or(Receiver::has_ended) {
            match spawn_upload(store.clone(), id) {
                Ok(receiver) => self.keep_uploading(id, receiver),
                Err(error) => return tracing::warn!(artifact = %id, "cannot serve it: {error}"),
            }
        }
        self.uploads[&id].offer(link);
    }

    pub(super) fn ban_peer(&self, id: ArtifactId, host: HostId) {
        if let Some(upload) = self.uploads.get(&id) {
            upload.offer(ReceiverInput::BanPeer { host });
        }
    }

    pub(super) fn supply(
        &mut self,
        store: &ArtifactStore,
        id: ArtifactId,
        ticket: ByteBuf,
        order: ToEndpoint,
    ) {
        if order == ToEndpoint::Stop {
            self.sources.remove(&id);
        } else {
            self.sources
                .entry(id)
                .or_insert_with(|| spawn_source(store, id))
                .handle_with_ticket(order, ticket);
        }
    }

    pub(super) fn stop(&mut self, id: ArtifactId) {
        self.uploads.remove(&id);
        self.sources.remove(&id);
    }

    pub(super) fn stop_supplying(&mut self) {
        self.sources.clear();
    }
}

fn open(store: &ArtifactStore, id: ArtifactId) -> anyhow::Result<StoredFeed> {
    let content = store.load(id)?.context("it no longer has the artifact")?;
    let cache = PieceCache::new(content.clone(), content.payload.descriptor(), CACHE_BYTES).into();
    Ok(StoredFeed { content, cache })
}

fn spawn_upload(store: ArtifactStore, id: ArtifactId) -> std::io::Result<Receiver> {
    Receiver::spawn_with(crate::rate_limit::JobRate::new(None), drop, move |mut inbox| {
        let StoredFeed { content, cache } =
            open(&store, id).map_err(crate::error::TransferError::source_failed)?;
        let _lease = store.pin(id, Arc::default());
        let descriptor = content.payload.descriptor();
        let mut upload = Upload::new(descriptor.known_piece_count());
        (0..descriptor.piece_count).for_each(|piece| upload.handle_stored(Time::ZERO, piece));
        upload.handle_trailer();
        upload.announce_all();
        let mut downloaders = Downloaders::new(
            upload,
            content.book.clone(),
            Some(cache),
            RateLimit::new(None, store.0.cap.up.clone()),
        );
        let serve = async move {
            upload_to_peers(&mut downloaders, &mut inbox.inputs, Instant::now(), true).await
        };
        runtime::run(descriptor.data_bytes, serve)
            .map_err(crate::error::TransferError::cannot_start)
    })
}

fn spawn_source(store: &ArtifactStore, id: ArtifactId) -> Sender {
    let job = SendJob {
        id,
        bytes_per_second: None,
        cap: store.0.cap.clone(),
        hash_index: HashIndex::default(),
        payload_key: PayloadKey::Known(None),
    };
    let (opening, reporting) = (store.clone(), store.clone());
    let open = move || Ok(Arc::new(open(&opening, id)?) as Arc<dyn Feed>);
    Sender::spawn_signed(store.0.identity.clone(), job, open, move |message| {
        reporting.report(FromStore::Supply { id, message })
    })
}

/// All of it has been hashed and signed already.
impl Feed for StoredFeed {
    fn descriptor(&self) -> PayloadDescriptor {
        self.content.payload.descriptor().clone()
    }

    fn book(&self) -> Arc<HashBook> {
        self.content.book.clone()
    }

    fn cache(&self) -> Arc<PieceCache> {
        self.cache.clone()
    }

    fn start(self: Arc<Self>, events: mpsc::UnboundedSender<anyhow::Result<FeedEvent>>) {
        _ = events.send(Ok(FeedEvent::Signed));
    }

    fn set_horizon(&self, _: PieceIndex) {}

    fn sign_trailer(&self) -> anyhow::Result<()> {
        Ok(())
    }

    fn stop(&self) {}
}
