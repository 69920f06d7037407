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
use self::search::{Found, Rank, RelayPreference, Route, UpstreamFinder, is_several_masters};
pub(crate) use self::stored_config::StoredUplinkConfig;
use crate::enrol::Enrolment;

const MAX_QUEUED: usize = 4096;
const MAX_QUEUED_RELAYED: usize = 64;
const MAX_QUEUED_CHUNKS: usize = 16;
/// A link that ends sooner counts as a failed try, so that a refused host does not hammer.
const STEADY_AFTER: Duration = Duration::from_secs(1);
/// A relay or master with siblings sends a heartbeat each second. After this much silence, the host tries
/// the siblings.
const SUSPECT_AFTER: Duration = Duration::from_millis(2500);
/// How long a relay has to find a route to the master, before the host tries its siblings.
const UPSTREAM_LOST_TIMEOUT: Duration = Duration::from_secs(3);

/// A host with no welcome for this long starts over, since the topology may have changed unknown to it.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(60);
/// A host whose link is good waits up to this long to choose a relay again, so that not all probe at once.
const REDRAW_WITHIN_MS: u64 = 3000;

/// The sending end of a control link. Dropping it closes the link, and another is dialled.
pub(crate) struct Uplink {
    pub(crate) urgent: mpsc::Sender<Bytes>,
    /// The queue for chunks of output, which must delay nothing else.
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

/// The task that dials, runs and replaces the link.
struct UplinkTask {
    finder: Arc<UpstreamFinder>,
    config: StoredUplinkConfig,
    relay: Relay,
    events: mpsc::Sender<UplinkEvent>,
    secrets: HostSecrets,
    renew: watch::Sender<u64>,
    renewals: mpsc::Receiver<Renewal>,
}

/// One link's state.
struct LinkState {
    route: Route,
    relay_queues: UplinkQueues,
    heard_at: Instant,
    /// Since when the relay has had no route to the master.
    upstream_lost_since: Option<Instant>,
    /// Since when the master has not known of this link. A busy master may take a while.
    unwelcomed_since: Option<Instant>,
    /// The relays or their weights have changed, so the host chooses again even if this link is good.
    must_redraw: bool,
    /// The earliest that the host may search again.
    search_at: Instant,
    backoff: Backoff,
}

struct HostHeartbeat;

/// Opens the agent's port, and keeps a link up for as long as its events are read.
pub(crate) fn start(
    listener: Listener,
    enrolment: Enrolment,
    proxy: Option<String>,
    config: StoredUplinkConfig,
    acceptor: Option<PayloadAcceptor>,
) -> anyhow::Result<mpsc::Receiver<UplinkEvent>> {
    let (relay, relay_acceptor) = Relay::new();
    let (events, receiver) = mpsc::channel(64);
    let identity = enrolment.identity.clone();
    let join = enrolment.join.clone();
    let router = Router::open(listener, identity.clone(), move |link, origin| {
        let acceptor = acceptor.clone();
        let relay_acceptor = relay_acceptor.clone();
        async move {
            match (link.protocol(), acceptor) {
                (Some(Protocol::Control), _) => relay_acceptor.serve(link).await,
                (_, Some(acceptor)) => Box::pin(acceptor.serve(link, origin.address)).await,
                (_, None) => {}
            }
        }
    })?;
    let relay = relay.at(router.clone());
    let finder = Arc::new(UpstreamFinder { identity, router, join, proxy });
    let (renew, asked) = watch::channel(0);
    let (renewed, renewals) = mpsc::channel(1);
    let secrets = HostSecrets::new(enrolment.secret);
    let renewer = Renewer {
        finder: finder.clone(),
        enrolment,
        config: config.watch(),
        asked,
        renewals: renewed,
    };
    tokio::spawn(renewer.run());
    tokio::spawn(UplinkTask { finder, config, relay, events, secrets, renew, renewals }.run());
    Ok(receiver)
}

impl UplinkTask {
    async fn run(mut self) {
        let mut backoff = self.backoff();
        let mut last_error = String::new();
        let mut next = None;
        let mut borders = self.finder.router.borders.watch_parents();
        while !self.events.is_closed() {
            borders.mark_unchanged();
            let began = Instant::now();
            let config = self.config.get();
            let found = match next.take() {
                Some(found) => Ok(found),
                None => {
                    self.while_relaying(
                        self.finder.clone().search(config.clone(), RelayPreference::Any),
                    )
                    .await
                }
            };
            match found {
                Ok(found) => {
                    let name = found.route.name.clone();
                    let ended = self.run_link(found).await;
                    self.relay.detach();
                    self.finder.router.forwarder.set_upstream(None);
                    _ = self.events.send(UplinkEvent::Disconnected).await;
                    if began.elapsed() > STEADY_AFTER {
                        backoff = self.backoff();
                        last_error.clear();
                    }
                    match ended {
                        Ok(better) => {
                            next = Some(better);
                            continue;
                        }
                        Err(_) if self.config.get() != config => continue,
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
            _ = self.while_relaying(tokio::time::timeout(backoff.wait(), borders.changed())).await;
        }
    }

    /// Does `work` while serving this relay's hosts, whose links must stay up even while its own is down.
    async fn while_relaying<T>(&mut self, work: impl Future<Output = T>) -> T {
        tokio::select! { done = work => done, never = self.relay.pass_up() => match never {} }
    }

    /// Runs a link until it ends, or a better one has been found.
    async fn run_link(
        &mut self,
        Found { link, route, offer, .. }: Found,
    ) -> Result<Found, std::io::Error> {
        if let Ok(renewal) = self.renewals.try_recv() {
            self.handle_renewal(renewal).await;
        }
        let urgent = mpsc::channel(MAX_QUEUED);
        let relayed = mpsc::channel(MAX_QUEUED_RELAYED);
        let bulk = mpsc::channel(MAX_QUEUED_CHUNKS);
        let uplink = Uplink {
            urgent: urgent.0,
            bulk: bulk.0.clone(),
            router: self.finder.router.clone(),
            local_ip: link.local_address().ip().to_canonical(),
        };
        let config = self.config.get();
        let info = LinkInfo {
            parent: covey_types::HostId(route.way.node()),
            dialled: route.address(),
            zone: config
                .as_ref()
                .map_or(covey_hosts::ROOT_ZONE.into(), |config| config.zone.clone()),
            uplink_digest: config.map_or(0, |config| config.digest),
        };
        _ = self.events.send(UplinkEvent::Connected(uplink, info)).await;
        self.finder.router.forwarder.set_upstream(Some(route.way.clone()));

        let outgoing = Outgoing { urgent: urgent.1, relayed: Some(relayed.1), bulk: Some(bulk.1) };
        let (sender, mut messages) = mpsc::channel(64);
        let mut link_task = JoinSet::new();
        link_task.spawn(async move {
            let read = |bytes: Bytes| frame::decode::<Down>(&bytes).map(Some);
            covey_link::run_control_link(
                link,
                outgoing,
                HostHeartbeat,
                MAX_DOWN_BYTES + WRAPPING_BYTES,
                &sender,
                read,
            )
            .await
        });
        let now = Instant::now();
        let mut state = LinkState {
            route,
            relay_queues: UplinkQueues { urgent: relayed.0, bulk: bulk.0 },
            heard_at: now,
            upstream_lost_since: (!offer.is_attached).then_some(now),
            unwelcomed_since: Some(now),
            must_redraw: false,
            search_at: now + STEADY_AFTER,
            backoff: self.backoff(),
        };
        let mut search = Fuse::terminated();
        loop {
            let due = self.search_due(&state).filter(|_| search.is_terminated());
            let give_up_at = state.unwelcomed_since.map(|since| since + WELCOME_TIMEOUT);
            tokio::select! {
                biased;
                Some(renewal) = self.renewals.recv() => self.handle_renewal(renewal).await,
                message = messages.recv() => match message {
                    Some(message) => self.handle(&mut state, message).await,
                    None => return Err(link_task.join_all().await.remove(0)),
                },
                found = &mut search => {
                    state.search_at = Instant::now() + state.backoff.wait();
                    if let Some(better) = self.if_better(&state, found) {
                        return Ok(better);
                    }
                }
                () = sleep_until(due.unwrap_or(now)), if due.is_some() => {
                    let preference = if std::mem::take(&mut state.must_redraw) {
                        RelayPreference::Listed
                    } else {
                        RelayPreference::Above { rank: self.rank(&state), except: state.route.way.node() }
                    };
                    search = self.finder.clone().search(self.config.get(), preference).boxed().fuse();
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

    async fn handle(&mut self, state: &mut LinkState, message: Down) {
        state.heard_at = Instant::now();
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
                    matches!(&state.route.way, UpstreamRoute::Border(it) if it.has_quic());
                let queue = state.relay_queues.urgent.clone();
                tokio::spawn(async move { queue.send(encode(&Up::Echo { id, has_quic })).await });
                return;
            }
            Down::UpstreamLost | Down::Resync => {
                let since = state.upstream_lost_since.unwrap_or(state.heard_at);
                state.upstream_lost_since = (message == Down::UpstreamLost).then_some(since);
                state.unwelcomed_since.get_or_insert(state.heard_at);
                self.relay.detach();
            }
            Down::Welcome { now_ms, .. } => {
                tracing::info!("connected to the master{}", state.route.through());
                state.upstream_lost_since = None;
                state.unwelcomed_since = None;
                self.relay.attach(state.relay_queues.clone());
                self.relay.note_clock(now_ms);
            }
            Down::Heartbeat { now_ms } => self.relay.note_clock(now_ms),
            // A relay may replay an older configuration.
            Down::UplinkConfig(config)
                if self.config.get().is_some_and(|own| config.version < own.version) =>
            {
                return;
            }
            Down::UplinkConfig(ref config) => self.handle_uplink_config(state, config),
            _ => {}
        }
        if message != Down::UpstreamLost {
            _ = self.events.send(UplinkEvent::Message(message)).await;
        }
    }

    fn handle_uplink_config(&mut self, state: &mut LinkState, config: &UplinkConfig) {
        let old = self.config.get().unwrap_or_default();
        self.config.set(config.clone());
        if config.border.is_none() {
            self.relay.set_relay_config(None);
        } else if old.border.is_some() && old.border != config.border {
            // The borders to its parents are closed, and then opened again by the new rules.
            let is_upward = |it: &Border| old.upstreams.iter().any(|up| up.host.0 == it.node());
            for border in self.finder.router.borders.all().into_iter().filter(is_upward) {
                border.close();
            }
        }
        let weights =
            |of: &UplinkConfig| Vec::from_iter(of.upstreams.iter().map(|it| (it.host, it.weight)));
        state.must_redraw |= config.upstreams.len() > 1 && weights(config) != weights(&old);
        let is_good = state.route.rank(config) == Rank::Good;
        let wait_ms = if is_good { covey_base::random_u64() % REDRAW_WITHIN_MS } else { 0 };
        state.search_at = state.heard_at + Duration::from_millis(wait_ms);
        state.backoff = self.backoff();
    }

    /// When to look for another link, unless something is heard first.
    fn search_due(&self, state: &LinkState) -> Option<Instant> {
        let config = self.config.get()?;
        let wants_better = state.must_redraw || state.route.rank(&config) < Rank::Good;
        if wants_better {
            return Some(state.search_at);
        }
        state.suspect_at(&config).map(|due| due.max(state.search_at))
    }

    fn rank(&self, state: &LinkState) -> Rank {
        self.config
            .get()
            .filter(|config| state.suspect_at(config).is_none_or(|at| at > Instant::now()))
            .map_or(Rank::Poor, |config| state.route.rank(&config))
    }

    fn if_better(&self, state: &LinkState, found: Result<Found, String>) -> Option<Found> {
        let found = found.ok().filter(|it| it.offer.is_attached)?;
        let config = self.config.get()?;
        let new = found.route.rank(&config);
        let old = self.rank(state);
        let is_drawn =
            found.is_drawn && new == Rank::Good && found.route.way.node() != state.route.way.node();
        (new > old || is_drawn).then_some(found)
    }

    fn backoff(&self) -> Backoff {
        let is_relay = self.config.get().is_some_and(|config| config.border.is_some());
        Backoff::new(if is_relay { Backoff::FOR_RELAYS } else { Backoff::FOR_HOSTS })
    }
}

impl LinkState {
    /// When the link comes to count as broken, if there is another to turn to.
    fn suspect_at(&self, config: &UplinkConfig) -> Option<Instant> {
        let has_siblings = if self.route.is_to_master() {
            config.upstreams.iter().any(is_several_masters)
        } else {
            config.upstreams.len() > 1
        };
        let detached = self.upstream_lost_since.map(|since| since + UPSTREAM_LOST_TIMEOUT);
        detached.into_iter().chain([self.heard_at + SUSPECT_AFTER]).min().filter(|_| has_siblings)
    }
}

impl Heartbeat for HostHeartbeat {
    fn every(&self) -> Duration {
        HEARTBEAT_EVERY
    }

    fn message(&self) -> Bytes {
        encode(&Up::Heartbeat)
    }
}
