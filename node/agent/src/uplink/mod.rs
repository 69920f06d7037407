//! Keeps the control link up, to the master or a relay, and moves it when there is a better one.

mod renewal;
mod search;
mod stored_config;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use covey_agent_core::LinkInfo;
use covey_base::{Backoff, frame};
use covey_link::{
    Border, HEARTBEAT_EVERY, Heartbeat, Listener, Outgoing, Protocol, Router, UpstreamRoute,
};
use covey_relay::{Relay, UplinkQueues};
use covey_transfer::PayloadAcceptor;
use covey_types::cbor::encode;
use covey_wire::tree::UplinkConfig;
use covey_wire::{Down, HostSecrets, MAX_DOWN_BYTES, Up, WRAPPING_BYTES};
use futures_util::future::{Fuse, FusedFuture, FutureExt};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub(crate) use self::renewal::Renewal;
use self::renewal::Renewer;
use self::search::{Finder, Found, Rank, RelayPreference, Route, is_several_masters};
pub(crate) use self::stored_config::StoredUplinkConfig;
use crate::enrol::Enrolment;

const MAX_QUEUED: usize = 4096;
const MAX_QUEUED_RELAYED: usize = 64;
const MAX_QUEUED_CHUNKS: usize = 16;
/// A link that ends sooner counts as a failed try, so that a refused host does not hammer.
const STEADY_AFTER: Duration = Duration::from_secs(1);
/// A relay or master with siblings beats each second. After this much silence, they are tried.
const SUSPECT_AFTER: Duration = Duration::from_millis(2500);
/// How long a relay has to find its way to the master, before its siblings are tried.
const ADRIFT_PATIENCE: Duration = Duration::from_secs(3);

/// After this the host starts over, since the topology may have changed without its hearing.
const WELCOME_PATIENCE: Duration = Duration::from_secs(60);
/// A host whose link will do waits up to this long to draw again, so that not all probe at once.
const REDRAW_WITHIN_MS: u64 = 3000;

/// Dropping it closes the link, and another is dialled.
pub(crate) struct Uplink {
    pub(crate) urgent: mpsc::Sender<Bytes>,
    /// For chunks of output, which must delay nothing else.
    pub(crate) bulk: mpsc::Sender<Bytes>,
    /// This end's address.
    pub(crate) local_ip: IpAddr,
    pub(crate) router: Arc<Router>,
}

pub(crate) enum UplinkEvent {
    Connected(Uplink, LinkInfo),
    Disconnected,
    /// A message whose MAC, if it needs one, has been verified.
    Message(Down),
    Forgery,
    Renewed(Renewal),
}

struct UplinkTask {
    finder: Arc<Finder>,
    place: StoredUplinkConfig,
    relay: Relay,
    events: mpsc::Sender<UplinkEvent>,
    secrets: HostSecrets,
    renew: watch::Sender<u64>,
    renewals: mpsc::Receiver<Renewal>,
}

/// One link's state.
struct Session {
    route: Route,
    trunk: UplinkQueues,
    heard_at: Instant,
    /// Since when the relay has had no way to the master.
    adrift_since: Option<Instant>,
    /// Since when the master has not known of this link. A busy one may take a while.
    unwelcomed_since: Option<Instant>,
    /// Its place has changed, so it chooses again even if this link will do.
    is_unsettled: bool,
    /// The earliest that it may search again.
    search_at: Instant,
    backoff: Backoff,
}

struct Beat;

/// Opens the agent's port, and keeps a link up for as long as its events are read.
pub(crate) fn start(
    listener: Listener,
    enrolment: Enrolment,
    proxy: Option<String>,
    place: StoredUplinkConfig,
    acceptor: Option<PayloadAcceptor>,
) -> anyhow::Result<mpsc::Receiver<UplinkEvent>> {
    let ((relay, doorway), (events, receiver)) = (Relay::new(), mpsc::channel(64));
    let (identity, join) = (enrolment.identity.clone(), enrolment.join.clone());
    let router = Router::open(listener, identity.clone(), move |link, origin| {
        let (acceptor, doorway) = (acceptor.clone(), doorway.clone());
        async move {
            match (link.protocol(), acceptor) {
                (Some(Protocol::Control), _) => doorway.serve(link).await,
                (_, Some(acceptor)) => Box::pin(acceptor.serve(link, origin.address)).await,
                (_, None) => {}
            }
        }
    })?;
    let relay = relay.at(router.clone());
    let finder = Arc::new(Finder { identity, router, join, proxy });
    let ((renew, asked), (renewed, renewals)) = (watch::channel(0), mpsc::channel(1));
    let secrets = HostSecrets::new(enrolment.secret);
    let renewer = Renewer {
        finder: finder.clone(),
        enrolment,
        place: place.watch(),
        asked,
        renewals: renewed,
    };
    tokio::spawn(renewer.run());
    tokio::spawn(UplinkTask { finder, place, relay, events, secrets, renew, renewals }.run());
    Ok(receiver)
}

impl UplinkTask {
    async fn run(mut self) {
        let (mut backoff, mut last_error, mut next) = (self.backoff(), String::new(), None);
        let mut calls = self.finder.router.watch_borders();
        while !self.events.is_closed() {
            calls.mark_unchanged();
            let (began, place) = (Instant::now(), self.place.get());
            let found = match next.take() {
                Some(found) => Ok(found),
                None => {
                    self.meanwhile(self.finder.clone().search(place.clone(), RelayPreference::Any))
                        .await
                }
            };
            match found {
                Ok(found) => {
                    let name = found.route.name.clone();
                    let ended = self.hold(found).await;
                    self.relay.detach();
                    self.finder.router.set_upstream(None);
                    _ = self.events.send(UplinkEvent::Disconnected).await;
                    if began.elapsed() > STEADY_AFTER {
                        (backoff, last_error) = (self.backoff(), String::new());
                    }
                    match ended {
                        Ok(better) => {
                            next = Some(better);
                            continue;
                        }
                        Err(_) if self.place.get() != place => continue,
                        Err(end) => {
                            tracing::warn!("lost the link to {name}: {end}; will keep trying")
                        }
                    }
                }
                Err(error) if error != last_error => {
                    tracing::warn!("{error}; will keep trying");
                    last_error = error;
                }
                Err(_) => {}
            }
            _ = self.meanwhile(tokio::time::timeout(backoff.wait(), calls.changed())).await;
        }
    }

    /// A relay with no link up must still hold its hosts' links.
    async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> T {
        tokio::select! { done = work => done, never = self.relay.pass_up() => match never {} }
    }

    /// Runs a link until it ends, or a better one has been found.
    async fn hold(
        &mut self,
        Found { link, route, offer, .. }: Found,
    ) -> Result<Found, std::io::Error> {
        if let Ok(renewal) = self.renewals.try_recv() {
            self.handle_renewal(renewal).await;
        }
        let (urgent, relayed, bulk) = (
            mpsc::channel(MAX_QUEUED),
            mpsc::channel(MAX_QUEUED_RELAYED),
            mpsc::channel(MAX_QUEUED_CHUNKS),
        );
        let uplink = Uplink {
            urgent: urgent.0,
            bulk: bulk.0.clone(),
            router: self.finder.router.clone(),
            local_ip: link.local_address().ip().to_canonical(),
        };
        let config = self.place.get();
        let info = LinkInfo {
            parent: covey_types::HostId(route.way.node()),
            dialled: route.address(),
            zone: config
                .as_ref()
                .map_or(covey_hosts::ROOT_ZONE.into(), |config| config.zone.clone()),
            uplink_digest: config.map_or(0, |config| config.digest),
        };
        _ = self.events.send(UplinkEvent::Connected(uplink, info)).await;
        self.finder.router.set_upstream(Some(route.way.clone()));

        let outgoing = Outgoing { urgent: urgent.1, relayed: Some(relayed.1), bulk: Some(bulk.1) };
        let ((sender, mut messages), mut run_control_link) = (mpsc::channel(64), JoinSet::new());
        run_control_link.spawn(async move {
            let read = |bytes: Bytes| frame::decode::<Down>(&bytes).map(Some);
            covey_link::run_control_link(
                link,
                outgoing,
                Beat,
                MAX_DOWN_BYTES + WRAPPING_BYTES,
                &sender,
                read,
            )
            .await
        });
        let now = Instant::now();
        let mut session = Session {
            route,
            trunk: UplinkQueues { urgent: relayed.0, bulk: bulk.0 },
            heard_at: now,
            adrift_since: (!offer.is_attached).then_some(now),
            unwelcomed_since: Some(now),
            is_unsettled: false,
            search_at: now + STEADY_AFTER,
            backoff: self.backoff(),
        };
        let mut search = Fuse::terminated();
        loop {
            let due = self.search_due(&session).filter(|_| search.is_terminated());
            let give_up_at = session.unwelcomed_since.map(|since| since + WELCOME_PATIENCE);
            tokio::select! {
                biased;
                Some(renewal) = self.renewals.recv() => self.handle_renewal(renewal).await,
                message = messages.recv() => match message {
                    Some(message) => self.handle(&mut session, message).await,
                    None => return Err(run_control_link.join_all().await.remove(0)),
                },
                found = &mut search => {
                    session.search_at = Instant::now() + session.backoff.wait();
                    if let Some(better) = self.judge(&session, found) {
                        return Ok(better);
                    }
                }
                () = sleep_until(due.unwrap_or(now)), if due.is_some() => {
                    let preference = match std::mem::take(&mut session.is_unsettled) {
                        true => RelayPreference::Listed,
                        false => RelayPreference::Above { rank: self.rank(&session), but: session.route.way.node() },
                    };
                    search = self.finder.clone().search(self.place.get(), preference).boxed().fuse();
                }
                () = sleep_until(give_up_at.unwrap_or(now)), if give_up_at.is_some() => {
                    return Err(std::io::Error::other("the master has not answered for a minute"));
                }
                never = self.relay.pass_up() => match never {},
            }
        }
    }

    async fn handle_renewal(&mut self, renewal: Renewal) {
        self.secrets.renew(renewal.secret);
        _ = self.events.send(UplinkEvent::Renewed(renewal)).await;
    }

    async fn handle(&mut self, session: &mut Session, message: Down) {
        session.heard_at = Instant::now();
        let Some(message) = self.secrets.verify_down(message) else {
            _ = self.events.send(UplinkEvent::Forgery).await;
            return;
        };
        match message {
            Down::Renew { within_ms } => _ = self.renew.send(within_ms),
            Down::For { hosts, frame } => return self.relay.pass_down(hosts, frame),
            Down::Disconnect { host } => return self.relay.evict(host),
            Down::RelayConfig(relay_config) => {
                return self.relay.set_relay_config(Some(relay_config));
            }
            Down::Echo { id } => {
                let has_quic =
                    matches!(&session.route.way, UpstreamRoute::Border(it) if it.has_quic());
                let queue = session.trunk.urgent.clone();
                tokio::spawn(async move { queue.send(encode(&Up::Echo { id, has_quic })).await });
                return;
            }
            Down::UpstreamLost | Down::Resync => {
                let since = session.adrift_since.unwrap_or(session.heard_at);
                session.adrift_since = (message == Down::UpstreamLost).then_some(since);
                session.unwelcomed_since.get_or_insert(session.heard_at);
                self.relay.detach();
            }
            Down::Welcome { now_ms, .. } => {
                tracing::info!("connected to the master{}", session.route.through());
                (session.adrift_since, session.unwelcomed_since) = (None, None);
                self.relay.attach(session.trunk.clone());
                self.relay.note_clock(now_ms);
            }
            Down::Heartbeat { now_ms } => self.relay.note_clock(now_ms),
            // A relay may have kept it.
            Down::UplinkConfig(place)
                if self.place.get().is_some_and(|own| place.version < own.version) =>
            {
                return;
            }
            Down::UplinkConfig(ref place) => self.handle_place(session, place),
            _ => {}
        }
        if message != Down::UpstreamLost {
            _ = self.events.send(UplinkEvent::Message(message)).await;
        }
    }

    fn handle_place(&mut self, session: &mut Session, place: &UplinkConfig) {
        let old = self.place.get().unwrap_or_default();
        self.place.set(place.clone());
        if place.border.is_none() {
            self.relay.set_relay_config(None);
        } else if old.border.is_some() && old.border != place.border {
            // They are opened again by the new rules.
            let is_upward = |it: &Border| old.upstreams.iter().any(|up| up.host.0 == it.node());
            self.finder.router.borders().into_iter().filter(is_upward).for_each(|it| it.close());
        }
        let shares =
            |of: &UplinkConfig| Vec::from_iter(of.upstreams.iter().map(|it| (it.host, it.weight)));
        session.is_unsettled |= place.upstreams.len() > 1 && shares(place) != shares(&old);
        let will_do = session.route.rank(place) == Rank::Good;
        let wait_ms = if will_do { covey_base::random_u64() % REDRAW_WITHIN_MS } else { 0 };
        session.search_at = session.heard_at + Duration::from_millis(wait_ms);
        session.backoff = self.backoff();
    }

    /// When to look for another link, unless something is heard first.
    fn search_due(&self, session: &Session) -> Option<Instant> {
        let place = self.place.get()?;
        let is_lowly = session.is_unsettled || session.route.rank(&place) < Rank::Good;
        is_lowly
            .then_some(session.search_at)
            .or(session.trouble_at(&place))
            .map(|due| due.max(session.search_at))
    }

    fn rank(&self, session: &Session) -> Rank {
        self.place
            .get()
            .filter(|place| session.trouble_at(place).is_none_or(|at| at > Instant::now()))
            .map_or(Rank::Poor, |place| session.route.rank(&place))
    }

    fn judge(&self, session: &Session, found: Result<Found, String>) -> Option<Found> {
        let (found, place) = (found.ok().filter(|it| it.offer.is_attached)?, self.place.get()?);
        let (new, old) = (found.route.rank(&place), self.rank(session));
        let is_drawn = found.is_drawn
            && new == Rank::Good
            && found.route.way.node() != session.route.way.node();
        (new > old || is_drawn).then_some(found)
    }

    fn backoff(&self) -> Backoff {
        let is_relay = self.place.get().is_some_and(|place| place.border.is_some());
        Backoff::new(if is_relay { Backoff::FOR_RELAYS } else { Backoff::FOR_HOSTS })
    }
}

impl Session {
    /// When the link comes to count as broken, if there is another to turn to.
    fn trouble_at(&self, place: &UplinkConfig) -> Option<Instant> {
        let has_siblings = match self.route.is_to_master() {
            true => place.upstreams.iter().any(is_several_masters),
            false => place.upstreams.len() > 1,
        };
        let adrift = self.adrift_since.map(|since| since + ADRIFT_PATIENCE);
        adrift.into_iter().chain([self.heard_at + SUSPECT_AFTER]).min().filter(|_| has_siblings)
    }
}

impl Heartbeat for Beat {
    fn every(&self) -> Duration {
        HEARTBEAT_EVERY
    }

    fn message(&self) -> Bytes {
        encode(&Up::Heartbeat)
    }
}
