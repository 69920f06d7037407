//! Probes the relays that a host may link to, and chooses one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use covey_base::frame;
use covey_link::{Border, BorderDial, DialError, Link, Router, UpstreamRoute, first_to_answer};
use covey_pki::{Identity, MASTER, Node};
use covey_tree::{RelayProbe, choose};
use covey_wire::tree::{
    self, AUTHORIZATION_PURPOSE, Dial, RelayAuthorization, RelayOffer, Transport, UplinkConfig,
    Upstream,
};
use covey_wire::{Down, MAX_DOWN_BYTES};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout, timeout_at};

/// More would cost every relay a handshake from every host.
const PROBES_AT_ONCE: usize = 3;
/// Once one has answered, the others have as long again, and this much more.
const GRACE: Duration = Duration::from_millis(200);
const OFFER_TIMEOUT: Duration = Duration::from_secs(5);

const REPLACED: &str = "it serves a master that has since been replaced";

#[derive(Debug, thiserror::Error)]
#[error("it does not lead, and names {0}")]
struct Elsewhere(String);

pub(super) struct Finder {
    pub(super) identity: Arc<Identity>,
    pub(super) router: Arc<Router>,
    /// Where the host was told to join, which may be the master or any relay.
    pub(super) join: Vec<String>,
    pub(super) proxy: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RelayPreference {
    /// The host has no link. One to the wrong place will at least tell it the right one.
    Any,
    /// A fresh draw among those that its place lists.
    Listed,
    Above {
        rank: Rank,
        but: Node,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// Not one that the place lists, or not reached as it says.
    Poor,
    Drained,
    Good,
}

pub(super) struct Found {
    pub(super) link: Link,
    pub(super) offer: RelayOffer,
    pub(super) route: Route,
    pub(super) is_drawn: bool,
}

pub(super) struct Route {
    pub(super) way: UpstreamRoute,
    pub(super) name: String,
}

impl Finder {
    pub(super) async fn search(
        self: Arc<Self>,
        place: Option<Arc<UplinkConfig>>,
        preference: RelayPreference,
    ) -> Result<Found, String> {
        let (place, mut errors, mut adrift) = (place.unwrap_or_default(), Vec::new(), None);
        let mut random = fastrand::Rng::with_seed(covey_base::random_u64());
        let is_wished = |it: &&Upstream| match preference {
            RelayPreference::Above { rank, but } => {
                rank_of(it) > rank
                    && (it.host.0 != but || place.border.is_some() || is_several_masters(it))
            }
            _ => true,
        };
        let mut listed = Vec::from_iter(place.upstreams.iter().filter(is_wished));
        random.shuffle(&mut listed);
        listed.sort_by_key(|it| it.weight == 0);
        for batch in listed
            .chunk_by(|a, b| rank_of(a) == rank_of(b))
            .flat_map(|it| it.chunks(PROBES_AT_ONCE))
        {
            let answers = self.probe(&place, batch, &mut errors).await;
            let (mut ready, others): (Vec<_>, _) =
                answers.into_iter().partition(|it| it.0.offer.is_attached);
            if let Some(at) = choose(&Vec::from_iter(ready.iter().map(|it| it.1)), random.f64()) {
                return Ok(Found {
                    is_drawn: preference == RelayPreference::Listed,
                    ..ready.swap_remove(at).0
                });
            }
            adrift = adrift.or(others.into_iter().next());
        }
        let mut adrift = adrift.map(|(found, _)| found);
        if preference == RelayPreference::Any {
            match self.find_any(&place).await {
                Ok(found) if found.offer.is_attached => return Ok(found),
                Ok(found) => adrift = adrift.or(Some(found)),
                Err(error) if errors.is_empty() => errors.push(format!("{error:#}")),
                Err(_) => {}
            }
        }
        errors.sort();
        adrift.ok_or(errors.join("; "))
    }

    async fn probe(
        &self,
        place: &UplinkConfig,
        batch: &[&Upstream],
        errors: &mut Vec<String>,
    ) -> Vec<(Found, RelayProbe)> {
        let mut probes = FuturesUnordered::new();
        batch.iter().for_each(|&it| probes.push(async move { (it, self.reach(place, it).await) }));
        let (began, mut until, mut answers) = (Instant::now(), None, Vec::new());
        while let Some((upstream, reached)) = match until {
            Some(until) => timeout_at(until, probes.next()).await.ok().flatten(),
            None => probes.next().await,
        } {
            match reached {
                Ok(found) => {
                    until = until.or(found
                        .offer
                        .is_attached
                        .then(|| Instant::now() + began.elapsed() + GRACE));
                    let (round_trip, loss) = (found.link.round_trip(), found.link.loss());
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

    async fn reach(&self, place: &UplinkConfig, upstream: &Upstream) -> anyhow::Result<Found> {
        // The address that the host was given for the master may be the only one that works from here.
        let given = self.join.iter().filter(|_| upstream.host == tree::MASTER);
        let others =
            upstream.addresses.iter().filter(|it| !given.clone().any(|given| given == *it));
        let addresses = Vec::from_iter(given.clone().chain(others).cloned());
        let node = Some(upstream.host.0);
        let found = match (&place.border, self.router.border(upstream.host.0)) {
            (None, _) => self.dial(place, &addresses, node, None).await,
            (Some(_), Some(border)) => self.enter(place, border).await,
            (Some(rules), None) if rules.dial == Dial::Down => bail!("it has not dialled in"),
            (Some(rules), None) => {
                let tcp_only = rules.transport == Transport::Tcp;
                let proxy = rules.proxy.as_deref().or(self.proxy.as_deref());
                let how = BorderDial { as_parent: false, tcp_only, proxy, node };
                let dial_border = async |address: &str| {
                    let entered =
                        self.enter(place, self.router.dial_border(address, how).await?).await;
                    entered.map_err(|error| failed(address, &error))
                };
                Ok(first_to_answer(&addresses, dial_border).await?)
            }
        }?;
        Ok(Found { route: Route { name: upstream.name.clone(), ..found.route }, ..found })
    }

    async fn find_any(&self, place: &UplinkConfig) -> anyhow::Result<Found> {
        for border in self.router.borders().into_iter().rev().filter(Border::is_to_parent) {
            if let Ok(found) = self.enter(place, border).await {
                return Ok(found);
            }
        }
        ensure!(!self.join.is_empty(), "no parent relay has dialled in, and there is no --join");
        self.dial(place, &self.join, None, self.proxy.as_deref()).await
    }

    async fn dial(
        &self,
        place: &UplinkConfig,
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
            Ok(self.read_offer(place, link, Route { way, name: address.into() }).await)
        };
        let dial = async |address: &str| {
            let found = match dial(address).await?.map_err(anyhow::Error::downcast) {
                Err(Ok(Elsewhere(leader))) => dial(&leader).await?,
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

    async fn enter(&self, place: &UplinkConfig, border: Border) -> anyhow::Result<Found> {
        // Its other end may have died without a word, and must then be dialled afresh.
        let link =
            border.dial(&self.identity, "its border").await.inspect_err(|_| border.close())?;
        link.expect("its border", Some(border.node()))?;
        let route =
            Route { way: UpstreamRoute::Border(border.clone()), name: "a parent relay".into() };
        // Another master may be the one to have a border with.
        self.read_offer(place, link, route)
            .await
            .inspect_err(|_| _ = (border.node() == MASTER).then(|| border.close()))
    }

    async fn read_offer(
        &self,
        place: &UplinkConfig,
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
            Down::Redirect { address } if route.is_to_master() => bail!(Elsewhere(address)),
            _ => bail!("it made no offer"),
        };
        ensure!(offer.epoch.is_none_or(|epoch| epoch >= place.version.epoch), REPLACED);
        if !route.is_to_master() {
            let signed =
                offer.authorization.as_ref().context("it has no appointment as a relay")?;
            let it: RelayAuthorization =
                self.identity.open(AUTHORIZATION_PURPOSE, signed).context("bad appointment")?;
            ensure!(it.relay.0 == route.way.node(), "its appointment is another's");
            ensure!(it.version.epoch >= place.version.epoch, REPLACED);
            // One that is listed now may only be late in hearing of the latest topology.
            let is_listed = place.upstreams.iter().any(|upstream| upstream.host == it.relay);
            ensure!(
                is_listed || it.version >= place.version,
                "its appointment as a relay is out of date"
            );
        }
        Ok(Found { link, offer, route, is_drawn: false })
    }
}

impl Route {
    pub(super) fn rank(&self, place: &UplinkConfig) -> Rank {
        let fits = place.border.is_some() == matches!(self.way, UpstreamRoute::Border(_));
        let listed = place.upstreams.iter().find(|it| fits && it.host.0 == self.way.node());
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
