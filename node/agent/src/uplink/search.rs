//! Probes the relays that a host may link to, and chooses one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use covey_base::frame;
use covey_link::{Border, BorderDial, DialError, Link, Router, UpstreamRoute, first_to_answer};
use covey_pki::{Identity, MASTER, Node};
use covey_tree::{RelayProbe, choose};
use covey_wire::tree::{
    self, AUTHORIZATION_PURPOSE, Dial, RelayAuthorization, RelayOffer, UplinkConfig, Upstream,
};
use covey_wire::{Down, MAX_DOWN_BYTES};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout, timeout_at};

/// More probes would cost every relay a handshake from every host.
const PROBES_AT_ONCE: usize = 3;
/// Once one relay has answered, the others have as long again, and this much more.
const GRACE: Duration = Duration::from_millis(200);
const OFFER_TIMEOUT: Duration = Duration::from_secs(5);

const REPLACED: &str = "it serves a master that has since been replaced";

#[derive(Debug, thiserror::Error)]
#[error("it does not lead, and names {0}")]
struct Redirected(String);

pub(super) struct UpstreamFinder {
    pub(super) identity: Arc<Identity>,
    pub(super) router: Arc<Router>,
    /// Where the host was told to join, which may be the master or any relay.
    pub(super) join: Vec<String>,
    pub(super) proxy: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RelayPreference {
    /// The host has no link. Even a link to the wrong relay will tell it the right ones.
    Any,
    /// A fresh draw among the relays that its configuration lists.
    Listed,
    /// A relay that ranks above the present one, and is not that one.
    Above { rank: Rank, except: Node },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// The configuration does not list this upstream, or not by this kind of route.
    Poor,
    /// The upstream has a weight of zero, and is a last resort.
    Drained,
    Good,
}

pub(super) struct Found {
    pub(super) link: Link,
    pub(super) offer: RelayOffer,
    pub(super) route: Route,
    /// The upstream was chosen by [`RelayPreference::Listed`].
    pub(super) is_drawn: bool,
}

pub(super) struct Route {
    pub(super) way: UpstreamRoute,
    pub(super) name: String,
}

impl UpstreamFinder {
    pub(super) async fn search(
        self: Arc<Self>,
        config: Option<Arc<UplinkConfig>>,
        preference: RelayPreference,
    ) -> Result<Found, String> {
        let config = config.unwrap_or_default();
        let mut errors = Vec::new();
        let mut detached = None;
        let mut random = fastrand::Rng::with_seed(covey_base::random_u64());
        let is_wanted = |it: &&Upstream| match preference {
            RelayPreference::Above { rank, except } => {
                rank_of(it) > rank
                    && (it.host.0 != except || config.border.is_some() || is_several_masters(it))
            }
            _ => true,
        };
        let mut listed = Vec::from_iter(config.upstreams.iter().filter(is_wanted));
        random.shuffle(&mut listed);
        listed.sort_by_key(|it| it.weight == 0);
        for batch in listed
            .chunk_by(|a, b| rank_of(a) == rank_of(b))
            .flat_map(|it| it.chunks(PROBES_AT_ONCE))
        {
            let answers = self.probe(&config, batch, &mut errors).await;
            let (mut ready, others): (Vec<_>, _) =
                answers.into_iter().partition(|it| it.0.offer.is_attached);
            if let Some(at) = choose(&Vec::from_iter(ready.iter().map(|it| it.1)), random.f64()) {
                return Ok(Found {
                    is_drawn: preference == RelayPreference::Listed,
                    ..ready.swap_remove(at).0
                });
            }
            detached = detached.or(others.into_iter().next());
        }
        let mut detached = detached.map(|(found, _)| found);
        if preference == RelayPreference::Any {
            match self.find_any(&config).await {
                Ok(found) if found.offer.is_attached => return Ok(found),
                Ok(found) => detached = detached.or(Some(found)),
                Err(error) if errors.is_empty() => errors.push(format!("{error:#}")),
                Err(_) => {}
            }
        }
        errors.sort();
        detached.ok_or(errors.join("; "))
    }

    async fn probe(
        &self,
        config: &UplinkConfig,
        batch: &[&Upstream],
        errors: &mut Vec<String>,
    ) -> Vec<(Found, RelayProbe)> {
        let mut probes = FuturesUnordered::new();
        for &upstream in batch {
            probes.push(async move { (upstream, self.reach(config, upstream).await) });
        }
        let began = Instant::now();
        let mut until = None;
        let mut answers = Vec::new();
        while let Some((upstream, reached)) = match until {
            Some(until) => timeout_at(until, probes.next()).await.ok().flatten(),
            None => probes.next().await,
        } {
            match reached {
                Ok(found) => {
                    if until.is_none() && found.offer.is_attached {
                        until = Some(Instant::now() + began.elapsed() + GRACE);
                    }
                    let round_trip = found.link.round_trip();
                    let loss = found.link.loss();
                    let probe = RelayProbe {
                        weight: upstream.weight,
                        round_trip,
                        loss,
                        load: found.offer.load,
                    };
                    answers.push((found, probe));
                }
                Err(error) => errors.push(format!("{}: {error:#}", upstream.name)),
            }
        }
        answers
    }

    async fn reach(&self, config: &UplinkConfig, upstream: &Upstream) -> anyhow::Result<Found> {
        // The address that the host was given for the master may be the only one that works from here.
        let given = self.join.iter().filter(|_| upstream.host == tree::MASTER);
        let others =
            upstream.addresses.iter().filter(|it| !given.clone().any(|given| given == *it));
        let addresses = Vec::from_iter(given.clone().chain(others).cloned());
        let node = Some(upstream.host.0);
        let found = match (&config.border, self.router.borders.with(upstream.host.0)) {
            (None, _) => self.dial(config, &addresses, node, None).await,
            (Some(_), Some(border)) => self.dial_across(config, border).await,
            (Some(rules), None) if rules.dial == Dial::Down => bail!("it has not dialled in"),
            (Some(rules), None) => {
                let quic = covey_relay::quic_use(rules);
                let proxy = rules.proxy.as_deref().or(self.proxy.as_deref());
                let how = BorderDial { as_parent: false, quic, proxy, node };
                let dial_border = async |address: &str| {
                    let entered = self
                        .dial_across(config, self.router.dial_border(address, how).await?)
                        .await;
                    entered.map_err(|error| failed(address, &error))
                };
                Ok(first_to_answer(&addresses, dial_border).await?)
            }
        }?;
        Ok(Found { route: Route { name: upstream.name.clone(), ..found.route }, ..found })
    }

    async fn find_any(&self, config: &UplinkConfig) -> anyhow::Result<Found> {
        for border in self.router.borders.all().into_iter().rev().filter(Border::is_to_parent) {
            if let Ok(found) = self.dial_across(config, border).await {
                return Ok(found);
            }
        }
        ensure!(!self.join.is_empty(), "no parent relay has dialled in, and there is no --join");
        self.dial(config, &self.join, None, self.proxy.as_deref()).await
    }

    async fn dial(
        &self,
        config: &UplinkConfig,
        addresses: &[String],
        node: Option<Node>,
        proxy: Option<&str>,
    ) -> anyhow::Result<Found> {
        let proxy = proxy.or(self.proxy.as_deref().filter(|_| node == Some(MASTER)));
        // An address counts as answering only with its offer: the port beside a master's may be an agent's.
        let dial = async |address: &str| {
            let link = Link::dial_upstream(&self.identity, address, proxy).await?;
            link.expect(address, node)?;
            let node = link
                .node()
                .context("its certificate is not a daemon's")
                .map_err(|it| failed(address, &it))?;
            let way = UpstreamRoute::Address {
                node,
                address: address.into(),
                proxy: proxy.map(Into::into),
            };
            Ok(self.read_offer(config, link, Route { way, name: address.into() }).await)
        };
        let dial = async |address: &str| {
            let found = match dial(address).await?.map_err(anyhow::Error::downcast) {
                Err(Ok(Redirected(leader))) => dial(&leader).await?,
                Err(Err(error)) => Err(error),
                Ok(found) => Ok(found),
            };
            found.map_err(|error| failed(address, &error))
        };
        first_to_answer(addresses, dial).await.map_err(|error| match error {
            DialError::OtherFleet(_) => anyhow!(
                "{error} than the one this host is enrolled in; check --join, or start with an \
                 empty data folder to enrol there"
            ),
            error => error.into(),
        })
    }

    async fn dial_across(&self, config: &UplinkConfig, border: Border) -> anyhow::Result<Found> {
        // The border's other end may have died silently, and must then be dialled afresh.
        let link =
            border.dial(&self.identity, "its border").await.inspect_err(|_| border.close())?;
        link.expect("its border", Some(border.node()))?;
        let route =
            Route { way: UpstreamRoute::Border(border.clone()), name: "a parent relay".into() };
        // Another master may be the one to have a border with.
        let found = self.read_offer(config, link, route).await;
        if found.is_err() && border.node() == MASTER {
            border.close();
        }
        found
    }

    async fn read_offer(
        &self,
        config: &UplinkConfig,
        mut link: Link,
        route: Route,
    ) -> anyhow::Result<Found> {
        let first = timeout(OFFER_TIMEOUT, frame::read(&mut link.stream, MAX_DOWN_BYTES));
        let offer = match first
            .await
            .context("it said nothing")?
            .inspect_err(|it| self.identity.note_failure(it))?
        {
            Down::Offer(offer) => offer,
            Down::Refused { reason } => {
                bail!(covey_report::plain_text(&reason))
            }
            Down::Redirect { address } if route.is_to_master() => bail!(Redirected(address)),
            _ => bail!("it made no offer"),
        };
        ensure!(offer.epoch.is_none_or(|epoch| epoch >= config.version.epoch), REPLACED);
        if !route.is_to_master() {
            let signed =
                offer.authorization.as_ref().context("it has no appointment as a relay")?;
            let authorization: RelayAuthorization =
                self.identity.open(AUTHORIZATION_PURPOSE, signed).context("bad appointment")?;
            ensure!(authorization.relay.0 == route.way.node(), "its appointment is another's");
            ensure!(authorization.version.epoch >= config.version.epoch, REPLACED);
            // A relay that is listed now may only be late in hearing of the latest topology.
            let is_listed =
                config.upstreams.iter().any(|upstream| upstream.host == authorization.relay);
            ensure!(
                is_listed || authorization.version >= config.version,
                "its appointment as a relay is out of date"
            );
        }
        Ok(Found { link, offer, route, is_drawn: false })
    }
}

impl Route {
    pub(super) fn rank(&self, config: &UplinkConfig) -> Rank {
        let fits = config.border.is_some() == matches!(self.way, UpstreamRoute::Border(_));
        let listed = config.upstreams.iter().find(|it| fits && it.host.0 == self.way.node());
        listed.map_or(Rank::Poor, rank_of)
    }

    pub(super) fn is_to_master(&self) -> bool {
        self.way.node() == MASTER
    }

    pub(super) fn address(&self) -> Option<String> {
        if let UpstreamRoute::Address { address, .. } = &self.way {
            Some(address.clone())
        } else {
            None
        }
    }

    pub(super) fn through(&self) -> String {
        if self.is_to_master() { String::new() } else { format!(", through {}", self.name) }
    }
}

/// All the masters go by one name, since only the leader takes links.
pub(super) fn is_several_masters(upstream: &Upstream) -> bool {
    upstream.host == tree::MASTER && upstream.addresses.len() > 1
}

fn failed(address: &str, error: &anyhow::Error) -> DialError {
    DialError::Failed(address.into(), std::io::Error::other(format!("{error:#}")))
}

fn rank_of(upstream: &Upstream) -> Rank {
    if upstream.weight == 0 { Rank::Drained } else { Rank::Good }
}
