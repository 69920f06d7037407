//! The uploading ends of links, on a host, at a bridge or at the source.

mod link;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use covey_link::Link;
use covey_pki::Identity;
use covey_swarm::{DownloaderKind, HashBook, LinkId, Request, Serve, Time, ToUploader};
use covey_types::HostId;
use covey_wire::{FromEndpoint, PayloadHello, Peer};
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

pub(crate) use self::link::UploadEvent;
use self::link::{Outgoing, UploadContext};
use crate::link_end::LinkEnd;
use crate::piece_cache::PieceCache;
use crate::rate_limit::RateLimit;
use crate::runtime;

/// Five times what the tracker gives a host, and all that it gives the source.
const MAX_DOWNLOADERS: usize = 32;

/// Connects a [`Serve`] to a task for each of its downloaders.
pub(crate) struct Downloaders<S> {
    pub(crate) serve: S,
    pub(crate) events: mpsc::Receiver<(LinkId, UploadEvent)>,
    context: Arc<UploadContext>,
    links: BTreeMap<LinkId, Downloader>,
    banned: Vec<HostId>,
    next_link: u32,
}

/// A relay may download twice from one uploader: as a host, and as a bridge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DownloaderId {
    pub(crate) host: HostId,
    kind: DownloaderKind,
}

impl DownloaderId {
    fn host(host: HostId) -> Self {
        Self { host, kind: DownloaderKind::Host }
    }
}

struct Downloader {
    who: DownloaderId,
    role: Role,
    batches: mpsc::Sender<Outgoing>,
    task: AbortHandle,
}

enum Role {
    /// A downloader's first link, and the way to open another if this end has dialled it.
    First(Option<Redial>),
    /// A further link to the same downloader. It ends with the first, which goes on without it.
    Parallel { first: LinkId },
}

impl Role {
    /// What a link in this role is to the swarm's logic.
    fn link_kind(&self, who: DownloaderId) -> DownloaderKind {
        match (who.kind, self) {
            (DownloaderKind::Bridge, &Self::Parallel { first }) => {
                DownloaderKind::ParallelToBridge { first }
            }
            (kind, _) => kind,
        }
    }
}

#[derive(Clone)]
struct Redial {
    identity: Arc<Identity>,
    peer: Peer,
    hello: PayloadHello,
}

impl Redial {
    async fn open(self) -> Result<Link, LinkEnd> {
        crate::dial(&self.identity, &self.peer, &self.hello).await
    }
}

impl<S: Serve> Downloaders<S> {
    pub(crate) fn new(
        serve: S,
        book: Arc<HashBook>,
        cache: Option<Arc<PieceCache>>,
        rate_limit: RateLimit,
    ) -> Self {
        let (sender, events) = mpsc::channel(256);
        let book_changed = watch::Sender::new(());
        let context =
            UploadContext { book, book_changed, cache, rate_limit, events: sender }.into();
        Self { serve, events, context, links: BTreeMap::new(), banned: Vec::new(), next_link: 0 }
    }

    /// Call this when the book has gained a page or a summary.
    pub(crate) fn handle_hashes(&self) {
        self.context.book_changed.send_replace(());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// The first link on which a host downloads its own copy.
    pub(crate) fn clear_cache(&self) {
        if let Some(cache) = &self.context.cache {
            cache.clear();
        }
    }

    fn link_to(&self, host: HostId) -> Option<LinkId> {
        self.links.iter().find(|(_, it)| it.who == DownloaderId::host(host)).map(|(&id, _)| id)
    }

    /// Dials a downloader and uploads to it. A host that already has a link keeps that one. A
    /// bridge always gets a new link, since its older one may be dead.
    pub(crate) fn dial(
        &mut self,
        identity: &Arc<Identity>,
        peer: Peer,
        hello: PayloadHello,
    ) -> Result<(), FromEndpoint> {
        let is_bridge = matches!(hello, PayloadHello::UploadToBridge { .. });
        let kind = if is_bridge { DownloaderKind::Bridge } else { DownloaderKind::Host };
        let who = DownloaderId { host: peer.id, kind };
        let has_link = !is_bridge && self.link_to(peer.id).is_some();
        let first = Redial { identity: identity.clone(), peer, hello };
        let redial = match first.hello {
            PayloadHello::Upload { job, .. } => {
                Some(Redial { hello: PayloadHello::Parallel { job }, ..first.clone() })
            }
            PayloadHello::UploadToBridge { job, .. } => {
                Some(Redial { hello: PayloadHello::ParallelToBridge { job }, ..first.clone() })
            }
            _ => None,
        };
        if has_link || self.add_first(who, redial, first.open()) {
            Ok(())
        } else {
            Err(loss(who, "it is uploading to too many hosts"))
        }
    }

    /// Uploads to a host that has dialled in, in place of any older link.
    pub(crate) fn accept(&mut self, host: HostId, link: Link) {
        self.add_first(DownloaderId::host(host), None, async { Ok(link) });
    }

    /// Uploads over one more link from a host that has dialled in.
    pub(crate) fn accept_parallel(&mut self, host: HostId, link: Link) {
        if let Some(first) = self.link_to(host)
            && self.links.len() < runtime::MAX_WORKERS
        {
            self.spawn(DownloaderId::host(host), Role::Parallel { first }, async { Ok(link) });
        }
    }

    /// Returns false if the downloader is banned, or there is no room for it.
    fn add_first(
        &mut self,
        who: DownloaderId,
        redial: Option<Redial>,
        open: impl Future<Output = Result<Link, LinkEnd>> + Send + 'static,
    ) -> bool {
        self.close_all(|other| other == who);
        let hosts =
            self.links.values().filter(|downloader| downloader.who.kind == DownloaderKind::Host);
        if self.banned.contains(&who.host)
            || (who.kind == DownloaderKind::Host && hosts.count() >= MAX_DOWNLOADERS)
        {
            return false;
        }
        self.spawn(who, Role::First(redial), open);
        true
    }

    /// One more link helps only while this end has threads to spare.
    fn dial_again(&mut self, id: LinkId) {
        if let Downloader { who, role: Role::First(Some(redial)), .. } = &self.links[&id]
            && self.links.len() < runtime::useful_links()
        {
            self.spawn(*who, Role::Parallel { first: id }, redial.clone().open());
        }
    }

    fn spawn(
        &mut self,
        who: DownloaderId,
        role: Role,
        open: impl Future<Output = Result<Link, LinkEnd>> + Send + 'static,
    ) {
        self.next_link += 1;
        let id = LinkId(self.next_link);
        let context = self.context.clone();
        let (batches, queue) = mpsc::channel(1);
        let kind = role.link_kind(who);
        let task = tokio::spawn(async move {
            let Err(end) = async { context.run_link(id, open.await?, kind, queue).await }.await;
            _ = context.emit(id, UploadEvent::Ended(end)).await;
        });
        self.links.insert(id, Downloader { who, role, batches, task: task.abort_handle() });
    }

    /// Closes and refuses the links of a revoked host, whose ticket may still be valid for minutes.
    pub(crate) fn ban_peer(&mut self, host: HostId) {
        if !self.banned.contains(&host) {
            self.banned.push(host);
        }
        self.close_all(|who| who.host == host);
    }

    /// Gives the downloader and the cause, if the event ends its link.
    pub(crate) fn handle(
        &mut self,
        now: Time,
        id: LinkId,
        event: UploadEvent,
    ) -> Option<(DownloaderId, LinkEnd)> {
        let who = self.links.get(&id)?.who;
        let result = match event {
            UploadEvent::Opened => {
                self.serve.handle_downloader(now, id, self.links[&id].role.link_kind(who));
                Ok(())
            }
            UploadEvent::Message(ToUploader::DialAgain) => {
                self.dial_again(id);
                Ok(())
            }
            UploadEvent::NeedsPage(_) => Ok(()),
            UploadEvent::Message(message) => {
                self.serve.handle_message(now, id, message).map_err(Into::into)
            }
            UploadEvent::Sent => {
                self.serve.handle_sent(now, id);
                Ok(())
            }
            UploadEvent::Ended(end) => Err(end),
        };
        let end = result.err()?;
        if matches!(self.links[&id].role, Role::Parallel { .. }) && !matches!(end, LinkEnd::File(_))
        {
            self.close(id);
            return None;
        }
        self.close_all(|other| other == who);
        Some((who, end))
    }

    /// Gives each idle link what it should write next.
    pub(crate) fn flush(&mut self) {
        self.flush_with(|_, _| None);
    }

    /// Like [`Self::flush`], with answers from `answer`. A link is ended if neither `answer` nor
    /// the piece cache can meet its request.
    pub(crate) fn flush_with(&mut self, mut answer: impl FnMut(&mut S, &Request) -> Option<Bytes>) {
        while let Some((id, batch)) = self.serve.poll_batch() {
            let answer = batch.piece.as_ref().and_then(|request| answer(&mut self.serve, request));
            // This fails only for a link that has ended, whose event is on its way.
            _ = self.links[&id].batches.try_send((batch, answer));
        }
    }

    fn close_all(&mut self, is_chosen: impl Fn(DownloaderId) -> bool) {
        let chosen = self.links.iter().filter(|(_, downloader)| is_chosen(downloader.who));
        for id in Vec::from_iter(chosen.map(|(&id, _)| id)) {
            self.close(id);
        }
    }

    fn close(&mut self, id: LinkId) {
        if let Some(downloader) = self.links.remove(&id) {
            downloader.task.abort();
        }
        self.serve.handle_closed(id);
    }
}

/// What the master is told of a link that has ended.
pub(crate) fn loss(
    DownloaderId { host, kind }: DownloaderId,
    error: impl ToString,
) -> FromEndpoint {
    match kind {
        DownloaderKind::Host => FromEndpoint::DownloaderLost { host, error: error.to_string() },
        DownloaderKind::Bridge | DownloaderKind::ParallelToBridge { .. } => {
            FromEndpoint::BridgeLost { host, error: error.to_string() }
        }
    }
}
