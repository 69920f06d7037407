//! Connects a [`Download`] to a task for each of its uploaders.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use covey_chunking::PieceIndex;
use covey_link::Link;
use covey_pki::{Identity, PublicKey};
use covey_swarm::{
    Download, DownloadAction, LinkId, MAX_WINDOW, ParallelLinks, Request, Time, ToUploader,
    UploaderKind, Violation,
};
use covey_types::{HostId, JobId};
use covey_wire::{PayloadHello, Peer};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::core_watch::CoreWatch;
use super::{PieceStore, ReceiveJob, ReceiverEvent};
use crate::download::{DownloadContext, DownloadEvent};
use crate::error::TransferError;
use crate::link_end::LinkEnd;
use crate::piece_cache::PieceCache;
use crate::rate_limit::RateLimit;
use crate::runtime;

/// The most open links and pending dials, together.
const MAX_LINKS: usize = 32;
/// A few uploaders fill a link, and the rest are there for when one falters. Dialling those later
/// gets the first pieces moving sooner, and spares a small file their handshakes.
const FIRST_DIALS: u32 = 3;
const STAGGER: Duration = Duration::from_millis(250);
/// Each lost link makes later dials wait this much longer, so that a host whose dials all fail at
/// once does not spin through the swarm.
const DIAL_DELAY: Duration = Duration::from_millis(20);
const MAX_DIAL_DELAY: Duration = Duration::from_secs(2);

/// Something new that this host can pass on.
pub(super) enum Gain {
    Page,
    Piece(PieceIndex),
    Trailer,
}

pub(super) struct Uploaders {
    pub(super) events: mpsc::Receiver<(LinkId, DownloadEvent)>,
    pub(super) download: Download,
    subscribed: bool,
    /// The pages of the summary that the scan has last asked for.
    expanding: Option<Range<u32>>,
    source: Option<SourceLink>,
    is_pull: bool,
    source_lost: bool,
    is_bridged: bool,
    seen_bytes: u64,
    cores: CoreWatch,
    identity: Arc<Identity>,
    job: JobId,
    source_key: PublicKey,
    context: Arc<DownloadContext>,
    links: BTreeMap<LinkId, Uploader>,
    next_link: u32,
    losses: u32,
    banned: BTreeSet<HostId>,
    to_replace: Vec<HostId>,
}

/// The first link from the source or its bridge. Any parallel ones end with it.
struct SourceLink {
    id: LinkId,
    key: PublicKey,
    parallel: ParallelLinks,
}

struct Uploader {
    /// `None` for the source, or its bridge.
    peer: Option<Peer>,
    outgoing: mpsc::Sender<ToUploader>,
    task: AbortHandle,
    replaced: bool,
}

impl Uploaders {
    pub(super) fn new(
        identity: Arc<Identity>,
        job: &ReceiveJob,
        store: Arc<PieceStore>,
        cache: Arc<PieceCache>,
        rate_limit: RateLimit,
    ) -> Self {
        let (sender, events) = mpsc::channel(256);
        let seed = covey_base::random_u64();
        let descriptor = &job.descriptor;
        Self {
            events,
            download: Download::new(Time::ZERO, descriptor.known_piece_count(), seed)
                .gated_from(descriptor.listing_pieces()),
            identity,
            job: job.id,
            source_key: job.source_key,
            subscribed: false,
            expanding: None,
            source: None,
            is_pull: job.is_pull,
            source_lost: false,
            is_bridged: false,
            seen_bytes: 0,
            cores: CoreWatch::default(),
            context: Arc::new(DownloadContext {
                store,
                cache,
                rate_limit,
                events: sender,
                received_bytes: 0.into(),
                peer_bytes: 0.into(),
                plain_run: 0.into(),
            }),
            links: BTreeMap::new(),
            next_link: 0,
            losses: 0,
            banned: BTreeSet::new(),
            to_replace: Vec::new(),
        }
    }

    pub(super) fn received_bytes(&self) -> u64 {
        self.context.received_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn peer_bytes(&self) -> u64 {
        self.context.peer_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn dial(&mut self, ticket: &[u8], peers: Vec<Peer>) {
        for (turn, peer) in (1u32..).zip(peers) {
            let known = self.link_to(Some(peer.id)).is_some() || self.banned.contains(&peer.id);
            if known || self.links.len() >= MAX_LINKS {
                continue;
            }
            let hello = PayloadHello::Download { job: self.job, ticket: ticket.to_vec().into() };
            let identity = self.identity.clone();
            let uploader = peer.clone();
            let stagger = STAGGER * turn.saturating_sub(FIRST_DIALS);
            let delay = (stagger + DIAL_DELAY * self.losses).min(MAX_DIAL_DELAY);
            let id = self.add(Some(peer), async move {
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                }
                crate::dial(&identity, &uploader, &hello).await
            });
            self.ask_for_hashes(id);
        }
    }

    /// Downloads over a link that claims to be the source's, if its key is the one that the job names.
    pub(super) fn accept_source(&mut self, now: Time, link: Link) {
        if link.peer().is_none_or(|peer| peer.key != self.source_key) {
            return tracing::warn!(job = %self.job, "refused a link that claimed to be the source's");
        }
        self.is_bridged = false;
        self.replace_source_link(now, link);
    }

    /// Downloads from a bridge, whose ticket has been checked.
    pub(super) fn accept_bridge(&mut self, now: Time, link: Link) {
        if link.node().is_some_and(|node| self.banned.contains(&HostId(node))) {
            return;
        }
        self.is_bridged = true;
        self.replace_source_link(now, link);
    }

    /// Downloads over one more link, if it is from the same peer as the source's link.
    pub(super) fn accept_parallel(&mut self, link: Link) {
        let is_same =
            link.peer().zip(self.source.as_ref()).is_some_and(|(new, old)| new.key == old.key);
        if is_same && self.links.len() < runtime::MAX_WORKERS {
            self.add(None, async { Ok(link) });
        }
    }

    fn replace_source_link(&mut self, now: Time, link: Link) {
        let Some(key) = link.peer().map(|peer| peer.key) else { return };
        if let Some(older) = self.link_to(None) {
            self.close(older);
        }
        let most = if link.is_payload_version_1() { 1 } else { runtime::useful_links() };
        let id = self.add(None, async { Ok(link) });
        let parallel = ParallelLinks::new(now, self.received_bytes(), most);
        self.source = Some(SourceLink { id, key, parallel });
        self.ask_for_hashes(id);
    }

    pub(super) fn ban_peer(&mut self, host: HostId) {
        self.banned.insert(host);
        if let Some(id) = self.link_to(Some(host)) {
            self.replace(id);
            self.close(id);
        }
    }

    /// Fails if the transfer cannot go on.
    pub(super) fn handle(
        &mut self,
        now: Time,
        id: LinkId,
        event: DownloadEvent,
    ) -> Result<Option<Gain>, TransferError> {
        let checked = match event {
            // Pieces, pages and the trailer count even if their link has since been closed.
            DownloadEvent::Piece { piece, stored } => {
                self.download.handle_piece(now, id, piece, stored);
                self.context.store.slide_to(self.download.stored_prefix());
                return Ok(stored.then_some(Gain::Piece(piece)));
            }
            DownloadEvent::Page => return Ok(Some(Gain::Page)),
            DownloadEvent::Trailer => {
                self.download.handle_trailer(self.context.store.book.piece_count());
                return Ok(Some(Gain::Trailer));
            }
            DownloadEvent::Ended(LinkEnd::File(error)) => {
                return Err(TransferError::at_destination(error));
            }
            DownloadEvent::Ended(end) => Err(end),
            DownloadEvent::Have(runs) => self.download.handle_have(id, &runs).map_err(Into::into),
            DownloadEvent::Offer(piece) => {
                self.download.handle_offer(id, piece).map_err(Into::into)
            }
            DownloadEvent::Distance(distance) => {
                self.download.handle_distance(id, distance);
                Ok(())
            }
            DownloadEvent::Opened { round_trip } => {
                if let Some(Uploader { peer, .. }) = self.links.get(&id) {
                    let kind =
                        if peer.is_some() { UploaderKind::Peer } else { UploaderKind::Source };
                    self.download.handle_uploader(id, kind, round_trip);
                }
                Ok(())
            }
        };
        checked.or_else(|end| self.handle_end(id, end)).map(|()| None)
    }

    /// Asks every uploader, now and from now on, for all the pages of hashes.
    pub(super) fn subscribe(&mut self) {
        self.subscribed = true;
        self.send_to_each_uploader(&ToUploader::Subscribe);
    }

    /// Asks every uploader, now and until the next call, for the pages of a summary.
    pub(super) fn expand(&mut self, pages: Range<u32>) {
        self.send_to_each_uploader(&ToUploader::Expand { from: pages.start, until: pages.end });
        self.expanding = Some(pages);
    }

    fn send_to_each_uploader(&mut self, message: &ToUploader) {
        let peers = self.links.iter().filter(|(_, uploader)| uploader.peer.is_some());
        let source = self.source.as_ref().map(|source| source.id);
        for id in Vec::from_iter(peers.map(|(&id, _)| id).chain(source)) {
            self.send(id, message.clone());
        }
    }

    /// Tells a new uploader what the others have been asked for.
    fn ask_for_hashes(&mut self, id: LinkId) {
        if self.subscribed {
            self.send(id, ToUploader::Subscribe);
        }
        if let Some(pages) = &self.expanding
            && let from = self.context.store.book.next_missing_page(pages.start)
            && from < pages.end
        {
            self.send(id, ToUploader::Expand { from, until: pages.end });
        }
    }

    /// Whether any bytes have arrived since the last call. On a very slow link, a whole piece may
    /// take minutes.
    pub(super) fn has_received_more(&mut self) -> bool {
        let received_bytes = self.received_bytes();
        std::mem::replace(&mut self.seen_bytes, received_bytes) < received_bytes
    }

    pub(super) fn flush(&mut self, now: Time, report: &dyn Fn(ReceiverEvent)) {
        let received_bytes = self.received_bytes();
        self.download.set_cores_busy(self.cores.are_the_limit(now, received_bytes));
        if let Some(SourceLink { id, parallel, .. }) = &mut self.source
            && parallel.wants_another(now, received_bytes, self.links.len())
        {
            match (*id, self.is_pull) {
                (_, true) => report(ReceiverEvent::WantsParallelLink),
                (id, false) => self.send(id, ToUploader::DialAgain),
            }
        }
        while let Some(action) = self.download.poll_action(now) {
            match action {
                DownloadAction::Request { link, piece, ahead } => {
                    self.send(
                        link,
                        ToUploader::Request(Request { piece, ahead, ..Request::default() }),
                    );
                }
                DownloadAction::Decline { link, piece, more } => {
                    self.send(link, ToUploader::Decline { piece, more })
                }
                DownloadAction::Replace { link } => self.replace(link),
                DownloadAction::Close { link } => self.close(link),
                DownloadAction::Starved => report(ReceiverEvent::Starved),
            }
        }
        let lost = std::mem::take(&mut self.source_lost).then_some(ReceiverEvent::SourceLost);
        self.to_replace.drain(..).map(ReceiverEvent::Replace).chain(lost).for_each(report);
    }

    pub(super) fn close_all(&mut self) {
        for uploader in std::mem::take(&mut self.links).values() {
            uploader.task.abort();
        }
    }

    fn add(
        &mut self,
        peer: Option<Peer>,
        open: impl Future<Output = Result<Link, LinkEnd>> + Send + 'static,
    ) -> LinkId {
        self.next_link += 1;
        let id = LinkId(self.next_link);
        let context = self.context.clone();
        let (outgoing, queue) = mpsc::channel(2 * MAX_WINDOW);
        let kind = if peer.is_some() { UploaderKind::Peer } else { UploaderKind::Source };
        let task = tokio::spawn(async move {
            let Err(end) = async { context.run_link(id, kind, open.await?, queue).await }.await;
            _ = context.emit(id, DownloadEvent::Ended(end)).await;
        });
        self.links
            .insert(id, Uploader { peer, outgoing, task: task.abort_handle(), replaced: false });
        id
    }

    fn handle_end(&mut self, id: LinkId, end: LinkEnd) -> Result<(), TransferError> {
        let Some(uploader) = self.links.get(&id) else { return Ok(()) };
        let or_relay = if self.is_bridged { ", or a relay on the way is at fault" } else { "" };
        match (&uploader.peer, end) {
            (None, LinkEnd::Violation(Violation::BadPiece(_))) if self.is_pull => {
                self.source_lost = true
            }
            (None, LinkEnd::Violation(Violation::BadPiece(bad))) => {
                return Err(TransferError::SourceFailed(format!(
                    "the source changed during the transfer{or_relay}: {bad}"
                )));
            }
            (None, LinkEnd::Violation(violation)) => {
                return Err(TransferError::SourceFailed(format!(
                    "the source is at fault{or_relay}: {violation}"
                )));
            }
            (Some(peer), LinkEnd::Violation(violation)) => {
                tracing::warn!(job = %self.job, "dropped the uploader {}: {violation}", peer.name);
                self.banned.insert(peer.id);
            }
            (None, end) if self.source.as_ref().is_some_and(|source| source.id != id) => {
                tracing::debug!(job = %self.job, "lost a parallel link: {end}");
            }
            (peer, end) => {
                let name = peer.as_ref().map_or("the source", |peer| &peer.name);
                tracing::info!(job = %self.job, "lost the link to {name}: {end}");
                self.losses += 1;
                self.source_lost |= peer.is_none();
            }
        }
        self.replace(id);
        self.close(id);
        Ok(())
    }

    fn send(&mut self, id: LinkId, message: ToUploader) {
        // A full queue means an uploader that makes offers and does not read the answers.
        let sent = self.links.get(&id).map(|uploader| uploader.outgoing.try_send(message));
        if let Some(Err(mpsc::error::TrySendError::Full(_))) = sent {
            self.close(id);
        }
    }

    fn replace(&mut self, id: LinkId) {
        if let Some(Uploader { peer: Some(peer), replaced, .. }) = self.links.get_mut(&id)
            && !std::mem::replace(replaced, true)
        {
            self.to_replace.push(peer.id);
        }
    }

    fn close(&mut self, id: LinkId) {
        self.download.handle_closed(id);
        let Some(uploader) = self.links.remove(&id) else { return };
        uploader.task.abort();
        if self.source.take_if(|source| source.id == id).is_some() {
            while let Some(parallel) = self.link_to(None) {
                self.close(parallel);
            }
        }
    }

    fn link_to(&self, host: Option<HostId>) -> Option<LinkId> {
        let leads_there = |uploader: &Uploader| uploader.peer.as_ref().map(|peer| peer.id) == host;
        self.links.iter().find(|(_, uploader)| leads_there(uploader)).map(|(&id, _)| id)
    }
}
