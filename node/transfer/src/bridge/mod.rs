//! A relay's or a master's bridges: for each push that passes, one stand-in for its source.

mod bridge_loop;
mod ring;
mod supply;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_link::Link;
use covey_pki::Identity;
use covey_types::{JobId, Key};
use covey_wire::{BRIDGE_TICKET_PURPOSE, BridgeTicket, FromEndpoint, ToEndpoint};
use tokio::sync::{mpsc, watch};

use self::bridge_loop::{BridgeLoop, Input};
pub use self::ring::CacheLimits;
use crate::runtime;

/// A link may come before the order that opens its bridge.
const EARLY_FOR: Duration = Duration::from_secs(10);
/// Room for an order for every zone below at once.
const MAX_QUEUED: usize = 4096;

/// A daemon's bridges. Dropping the last clone stops them all.
#[derive(Clone)]
pub struct Bridges(Arc<Shared>);

struct Shared {
    identity: Arc<Identity>,
    /// This daemon's own address, where its routes start.
    own_address: String,
    cache: Arc<CacheLimits>,
    emit: Arc<dyn Fn(JobId, FromEndpoint) + Send + Sync>,
    running: watch::Sender<BTreeMap<JobId, mpsc::Sender<Input>>>,
}

impl Bridges {
    pub fn new(
        identity: Arc<Identity>,
        own_address: String,
        cache: CacheLimits,
        emit: impl Fn(JobId, FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        let cache = cache.into();
        let emit = Arc::new(emit);
        let running = watch::Sender::default();
        Self(Arc::new(Shared { identity, own_address, cache, emit, running }))
    }

    /// Any order but [`ToEndpoint::Stop`] needs a signed [`BridgeTicket`], and starts the job's
    /// bridge if there is none.
    pub fn handle(&self, job: JobId, ticket: Vec<u8>, order: ToEndpoint) {
        self.0.running.send_modify(|running| {
            running.retain(|&id, it| !it.is_closed() && (id != job || order != ToEndpoint::Stop));
            if order != ToEndpoint::Stop && !running.contains_key(&job) {
                match self.start(job, &ticket) {
                    Ok(inputs) => _ = running.insert(job, inputs),
                    Err(error) => tracing::warn!(%job, "cannot be a bridge: {error:#}"),
                }
            }
            let order = Input::Order { ticket, order: order.routed_from(&self.0.own_address) };
            if let Some(inputs) = running.get(&job) {
                _ = inputs.try_send(order);
            }
        });
    }

    /// Accepts a link from a peer that claims to be the job's source or, with a ticket, another
    /// bridge.
    pub(crate) async fn supply(
        &self,
        job: JobId,
        ticket: Option<&[u8]>,
        link: Link,
    ) -> anyhow::Result<()> {
        if let Some(ticket) = ticket {
            self.check(job, ticket, &link)?;
        }
        let mut running = self.0.running.subscribe();
        let opened = running.wait_for(|it| it.get(&job).is_some_and(|inputs| !inputs.is_closed()));
        let opened = tokio::time::timeout(EARLY_FOR, opened).await;
        let input = Input::Supply { link: link.into(), is_bridge: ticket.is_some() };
        ensure!(opened.context("there is no bridge for its job")??[&job].try_send(input).is_ok());
        Ok(())
    }

    /// Accepts a further link from a peer that claims to supply the job's bridge already.
    pub(crate) fn supply_in_parallel(&self, job: JobId, link: Link) -> anyhow::Result<()> {
        let running = self.0.running.borrow();
        let inputs = running.get(&job).context("there is no bridge for its job")?;
        ensure!(inputs.try_send(Input::ParallelSupply(link.into())).is_ok());
        Ok(())
    }

    /// Fails unless the link is from the holder of this signed [`BridgeTicket`].
    pub(crate) fn check(&self, job: JobId, ticket: &[u8], link: &Link) -> anyhow::Result<()> {
        let holder = link.peer().context("its certificate names no one")?.key;
        self.open(job, ticket, Key::new(holder.0)).map(drop)
    }

    fn open(&self, job: JobId, ticket: &[u8], holder: Key) -> anyhow::Result<BridgeTicket> {
        let opened: BridgeTicket =
            self.0.identity.open(BRIDGE_TICKET_PURPOSE, ticket).context("bad bridge ticket")?;
        opened.ticket.check(covey_base::wall_time(), job, holder).context("bad bridge ticket")?;
        Ok(opened)
    }

    fn start(&self, job: JobId, ticket: &[u8]) -> anyhow::Result<mpsc::Sender<Input>> {
        let Shared { identity, cache, emit, .. } = &*self.0;
        let ticket = self.open(job, ticket, Key::new(identity.key().public().0))?;
        let size_bytes = match ticket.is_stream {
            true => runtime::STREAM_BYTES,
            false => u64::from(ticket.piece_count) * u64::from(ticket.piece_bytes),
        };
        let bridge = BridgeLoop::new(identity.clone(), job, &ticket, cache.clone())?;
        let (sender, inputs) = mpsc::channel(MAX_QUEUED);
        let emit = emit.clone();
        let run = move || {
            let ran = runtime::run(size_bytes, bridge.run(inputs, move |event| emit(job, event)));
            ran.unwrap_or_else(|error| tracing::warn!(%job, "the bridge has failed: {error}"));
        };
        std::thread::Builder::new().name("bridge".into()).spawn(run)?;
        tracing::info!(%job, "bridging");
        Ok(sender)
    }
}
