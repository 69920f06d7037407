//! Accepts payload links. Each must name a job, and show its right to that job.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use covey_base::frame;
use covey_link::{Link, PreAuthLimiter, PreAuthSlot};
use covey_pki::{Identity, Principal};
use covey_types::{HostId, JobId, Key};
use covey_wire::{PayloadHello, TICKET_PURPOSE, Ticket};
use tokio::sync::mpsc;

use crate::{Bridges, ReceiverInput};

const MAX_HELLO_BYTES: usize = 4096;
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_AWAITING_HELLO: usize = 256;

type ReceiverInputs = mpsc::Sender<(JobId, ReceiverInput)>;

#[derive(Clone)]
pub struct PayloadAcceptor {
    identity: Arc<Identity>,
    /// `None` on a master that does not lead.
    bridges: Option<Bridges>,
    inputs: ReceiverInputs,
    awaiting_hello: PreAuthLimiter,
}

impl PayloadAcceptor {
    pub fn new(identity: Arc<Identity>, bridges: Option<Bridges>, inputs: ReceiverInputs) -> Self {
        Self { identity, bridges, inputs, awaiting_hello: PreAuthLimiter::new(MAX_AWAITING_HELLO) }
    }

    pub async fn serve(self, link: Link, from: SocketAddr) {
        let Some(slot) = self.awaiting_hello.enter(from.ip()) else { return };
        if let Err(error) = self.read_hello(link, slot).await {
            tracing::info!(%from, "refused a payload link: {error:#}");
        }
    }

    fn check_ticket(&self, signed: &[u8], job: JobId, holder: Key) -> anyhow::Result<()> {
        let ticket: Ticket = self.identity.open(TICKET_PURPOSE, signed)?;
        Ok(ticket.check(covey_base::wall_time(), job, holder)?)
    }

    async fn read_hello(&self, mut link: Link, slot: PreAuthSlot) -> anyhow::Result<()> {
        let peer = link.peer().context("its certificate names no one")?;
        let hello = tokio::time::timeout(
            HELLO_TIMEOUT,
            slot.hold(frame::read(&mut link.stream, MAX_HELLO_BYTES)),
        );
        let hello = hello.await.context("it said nothing")??;
        let bridges = || self.bridges.as_ref().context("this master does not lead");
        let input = match (hello, peer.principal) {
            (PayloadHello::UploadToBridge { job, ticket }, _) => {
                return bridges()?.supply(job, ticket.as_ref().map(|it| &it[..]), link).await;
            }
            (PayloadHello::ParallelToBridge { job }, _) => {
                return bridges()?.supply_in_parallel(job, link);
            }
            (PayloadHello::Upload { job, ticket: Some(ticket) }, _) => {
                bridges()?.check(job, &ticket, &link)?;
                (job, ReceiverInput::Bridge { link: link.into() })
            }
            // The transfer compares the link's key with the one that its job names.
            (PayloadHello::Upload { job, .. }, _) => {
                (job, ReceiverInput::Source { link: link.into() })
            }
            (PayloadHello::Collect { job }, _) => (job, ReceiverInput::Sink { link: link.into() }),
            (PayloadHello::Parallel { job }, _) => {
                (job, ReceiverInput::Parallel { link: link.into() })
            }
            (PayloadHello::Download { job, ticket }, principal) => {
                // A master or a client that downloads an artifact gets a number that no host has.
                let host = if let Principal::Host(host) = principal {
                    host
                } else {
                    covey_base::random_u64() as u32 | 1 << 31
                };
                self.check_ticket(&ticket, job, Key::new(peer.key.0)).context("bad ticket")?;
                (job, ReceiverInput::Downloader { host: HostId(host), link: link.into() })
            }
            (PayloadHello::Terminal { job, ticket }, _) => {
                self.check_ticket(&ticket, job, Key::new(peer.key.0)).context("bad ticket")?;
                (job, ReceiverInput::Terminal { link: link.into() })
            }
        };
        _ = self.inputs.send(input).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use covey_link::{Listener, Router};
    use covey_pki::testing;
    use covey_wire::{BRIDGE_TICKET_PURPOSE, BridgeTicket};

    use super::*;

    #[tokio::test]
    async fn only_the_holder_of_the_jobs_ticket_gets_in() {
        let fleet = testing::authority();
        let member = |principal| Arc::new(testing::identity(&fleet, principal));
        let master = member(Principal::Master(1));
        let uploader = member(Principal::Host(1));
        let holder = member(Principal::Host(2));
        let thief = member(Principal::Host(3));
        let listener = Listener::bind(Some(([127, 0, 0, 1], 0).into()), 0).unwrap();
        let address = listener.address().to_string();
        let (sender, mut inputs) = mpsc::channel(1);
        let cache = crate::CacheLimits::new(std::env::temp_dir(), Some(0));
        let bridges = Bridges::new(uploader.clone(), address.clone(), cache, |_, _| ());
        let acceptor = PayloadAcceptor::new(uploader.clone(), Some(bridges), sender);
        Router::open(listener, uploader, move |link, from| {
            acceptor.clone().serve(link, from.address)
        })
        .unwrap();

        let ticket =
            Ticket::new(covey_base::wall_time(), JobId(1), Key::new(holder.key().public().0));
        for (dialler, signer, job, admitted) in [
            (&thief, &master, JobId(1), false),
            (&holder, &master, JobId(2), false),
            (&holder, &holder, JobId(1), false),
            (&holder, &master, JobId(1), true),
        ] {
            let source = Key::new([0; 32]);
            let ticket = ticket.clone();
            let signed = signer.sign(TICKET_PURPOSE, &ticket);
            let bridge_ticket = BridgeTicket {
                ticket,
                source,
                piece_count: 1,
                listing_pieces: 0,
                piece_bytes: 1024,
                is_stream: false,
            };
            let ticket = Some(signer.sign(BRIDGE_TICKET_PURPOSE, &bridge_ticket).into());
            for (hello, admitted) in [
                (PayloadHello::Download { job, ticket: signed.clone().into() }, admitted),
                (PayloadHello::Upload { job, ticket }, admitted),
                (PayloadHello::Upload { job, ticket: Some(signed.into()) }, false),
            ] {
                let mut link = Link::dial_host(dialler, &address, None, 1).await.unwrap();
                frame::write(&mut link.stream, &hello).await.unwrap();
                let got_in = tokio::select! {
                    biased;
                    input = inputs.recv() => matches!(input, Some((_, ReceiverInput::Downloader { host: HostId(2), .. } | ReceiverInput::Bridge { .. }))),
                    _closed = frame::read::<()>(&mut link.stream, 0) => false,
                };
                assert_eq!(got_in, admitted, "{hello:?}");
            }
        }
    }
}
