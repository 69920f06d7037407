//! Renews the host's certificate: when it is due, when the master asks, or when it seems to be why the
//! host has no link. Only the key is needed, so a certificate that has expired is renewed in the same way.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use covey_base::{Backoff, wall_time};
use covey_link::{Border, EnrolReply, Link, UpstreamRoute, first_to_answer};
use covey_pki::Credentials;
use covey_report::plain_text;
use covey_wire::HostSecret;
use covey_wire::tree::{Dial, MASTER, UplinkConfig};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::search::UpstreamFinder;
use crate::enrol::Enrolment;

/// The wall clock may jump, as after a suspension, so it is looked at this often.
const LOOK_EVERY: Duration = Duration::from_secs(60);
const AFTER_REFUSAL: Duration = Duration::from_secs(600);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SPREAD_MS: u64 = 3_600_000;

#[derive(Clone, Copy)]
pub(crate) struct Renewal {
    pub(crate) generation: u32,
    pub(crate) secret: HostSecret,
}

pub(super) struct Renewer {
    pub(super) finder: Arc<UpstreamFinder>,
    pub(super) enrolment: Enrolment,
    pub(super) config: watch::Receiver<Option<Arc<UplinkConfig>>>,
    /// The master's requests, each with the time that it allows.
    pub(super) asked: watch::Receiver<u64>,
    pub(super) renewals: mpsc::Sender<Renewal>,
}

impl Renewer {
    pub(super) async fn run(mut self) {
        let mut backoff = Backoff::new(Backoff::FOR_HOSTS);
        let mut not_before = Instant::now();
        while self.wait_until_due(not_before).await.is_some() {
            let mut last_error = String::new();
            let reply = loop {
                self.asked.mark_unchanged();
                // Boxed, so that an idle host keeps none of a handshake's memory.
                match Box::pin(self.ask()).await.map_err(|error| format!("{error:#}")) {
                    Ok(reply) => break reply,
                    Err(error) if error == last_error => {}
                    Err(error) => {
                        tracing::warn!("cannot renew the certificate yet: {error}");
                        last_error = error;
                    }
                }
                sleep(backoff.wait()).await;
            };
            let renewed = match reply {
                Ok(renewed) => renewed,
                Err(reason) => {
                    tracing::error!("the master refuses this host: {}", plain_text(&reason));
                    sleep(AFTER_REFUSAL).await;
                    continue;
                }
            };
            // A clock that is days ahead finds every certificate due.
            let left_ms = renewed.credentials.expires_at.ms_since(renewed.credentials.renew_at);
            not_before = Instant::now() + Duration::from_millis(left_ms / 4);
            let generation = renewed.credentials.generation;
            let renewal =
                renewed.secret.map(|secret| Renewal { generation, secret: HostSecret(secret) });
            match self.enrolment.store(renewed) {
                Ok(()) => tracing::info!("renewed the certificate"),
                Err(error) => {
                    tracing::warn!("renewed the certificate, but only in memory: {error:#}")
                }
            }
            if let Some(renewal) = renewal {
                _ = self.renewals.send(renewal).await;
            }
            // A host that is still cut off may suspect its certificate again at once, so it keeps backing off.
            if self.finder.router.forwarder.upstream().is_some() {
                backoff = Backoff::new(Backoff::FOR_HOSTS);
            }
            sleep(backoff.wait()).await;
        }
    }

    /// Waits until the certificate should be renewed. Returns `None` when the agent is stopping.
    async fn wait_until_due(&mut self, not_before: Instant) -> Option<()> {
        let UpstreamFinder { identity, router, .. } = &*self.finder;
        let Credentials { renew_at, expires_at, .. } = identity.credentials();
        // A clock that is behind would find the renewal due too late.
        let latest = Instant::now() + expires_at.since(renew_at);
        loop {
            let left =
                renew_at.since(wall_time()).min(latest.saturating_duration_since(Instant::now()));
            let left = left.max(not_before.saturating_duration_since(Instant::now()));
            tokio::select! {
                () = sleep(left.min(LOOK_EVERY)) => if left <= LOOK_EVERY {
                    return Some(());
                },
                () = identity.suspected_stale() => if router.forwarder.upstream().is_none() {
                    return Some(());
                },
                asked = self.asked.changed() => break asked.ok()?,
            }
        }
        let within_ms = (*self.asked.borrow()).clamp(1, MAX_SPREAD_MS);
        sleep(Duration::from_millis(covey_base::random_u64() % within_ms)).await;
        Some(())
    }

    async fn ask(&self) -> anyhow::Result<EnrolReply> {
        let UpstreamFinder { identity, router, join, .. } = &*self.finder;
        let config = self.config.borrow().clone().unwrap_or_default();
        let is_dialled = config.border.as_ref().map_or(join.is_empty(), |it| it.dial == Dial::Down);
        // A parent does not dial again while its border is open, whatever the certificates on it.
        let border = || {
            router
                .borders
                .all()
                .into_iter()
                .rfind(Border::is_to_parent)
                .filter(|_| is_dialled)
                .map(UpstreamRoute::Border)
        };
        let link = match router.forwarder.upstream().or_else(border) {
            Some(way) => router.certificates.dial_to_renew(&way).await?,
            None if is_dialled => {
                let dialled = timeout(CALL_TIMEOUT, router.certificates.renew_when_dialled());
                tokio::select! {
                    dialled = dialled => dialled.context("no parent relay has dialled in")??,
                    Ok(link) = self.dial(&config) => link,
                }
            }
            None => self.dial(&config).await?,
        };
        Ok(link.renew(identity).await?)
    }

    /// Tries each relay, and then where the host was told to join.
    async fn dial(&self, config: &UplinkConfig) -> anyhow::Result<Link> {
        let UpstreamFinder { identity, join, proxy, .. } = &*self.finder;
        let mut ways = Vec::from_iter(config.upstreams.iter().map(|it| {
            let crosses = config.border.is_some() || it.host == MASTER;
            let declared = config.border.as_ref().and_then(|rules| rules.proxy.as_deref());
            (&it.addresses, declared.or(proxy.as_deref().filter(|_| crosses)))
        }));
        fastrand::Rng::with_seed(covey_base::random_u64()).shuffle(&mut ways);
        ways.push((join, proxy.as_deref()));
        let mut failure = anyhow!("it knows no way to the master");
        for (addresses, proxy) in ways.into_iter().filter(|(addresses, _)| !addresses.is_empty()) {
            match first_to_answer(addresses, |it| Link::dial_to_renew(identity, it, proxy)).await {
                Ok(link) => return Ok(link),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }
}
