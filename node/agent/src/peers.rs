//! The door for payload links: each must name a job, and show its right to it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use covey_job::wire::PayloadHello;
use covey_job::{HostId, JobId, Key, TICKET_PURPOSE, Ticket};
use covey_link::{Identity, Link, Principal, frame};
use covey_transfer::Arrival;
use tokio::sync::{Semaphore, mpsc};

const MAX_HELLO_BYTES: usize = 4096;
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_UNGREETED: usize = 256;

#[derive(Clone)]
pub(crate) struct Porter {
    identity: Arc<Identity>,
    arrivals: mpsc::Sender<(JobId, Arrival)>,
    ungreeted: Arc<Semaphore>,
}

impl Porter {
    pub(crate) fn new(identity: Arc<Identity>, arrivals: mpsc::Sender<(JobId, Arrival)>) -> Self {
        Self { identity, arrivals, ungreeted: Arc::new(Semaphore::new(MAX_UNGREETED)) }
    }

    pub(crate) async fn serve(self, link: Link, from: SocketAddr) {
        let Ok(_permit) = self.ungreeted.try_acquire() else { return };
        match greet(&self.identity, link).await {
            Ok(arrival) => _ = self.arrivals.send(arrival).await,
            Err(error) => tracing::info!(%from, "refused a payload link: {error:#}"),
        }
    }
}

async fn greet(identity: &Identity, mut link: Link) -> anyhow::Result<(JobId, Arrival)> {
    let peer = link.peer().context("its certificate names no one")?;
    let hello = tokio::time::timeout(HELLO_TIMEOUT, frame::read(&mut link.stream, MAX_HELLO_BYTES));
    let hello = hello.await.context("it said nothing")??;
    match (hello, peer.principal) {
        // The transfer compares the link's key with the one that its job names.
        (PayloadHello::Feed { job }, _) => Ok((job, Arrival::Source { link: link.into() })),
        (PayloadHello::Collect { job }, _) => Ok((job, Arrival::Sink { link: link.into() })),
        (PayloadHello::Take { job, ticket }, Principal::Host(host)) => {
            let ticket: Ticket = identity.open(TICKET_PURPOSE, &ticket).context("bad ticket")?;
            ticket.check(covey_link::unix_ms(), job, Key::new(peer.key.0)).context("bad ticket")?;
            Ok((job, Arrival::Taker { host: HostId(host), link: link.into() }))
        }
        (PayloadHello::Take { .. }, other) => bail!("{other} is not a host"),
    }
}

#[cfg(test)]
mod tests {
    use covey_link::{Authority, Junction, Listener};

    use super::*;

    #[tokio::test]
    async fn only_the_holder_of_the_jobs_ticket_gets_in() {
        let fleet = Authority::generate().unwrap();
        let member = |principal| Arc::new(fleet.new_identity(principal, "test").unwrap());
        let (master, feeder) = (member(Principal::Master(1)), member(Principal::Host(1)));
        let (holder, thief) = (member(Principal::Host(2)), member(Principal::Host(3)));
        let listener = Listener::bind(Some(([127, 0, 0, 1], 0).into()), 0).unwrap();
        let address = listener.address().to_string();
        let (sender, mut arrivals) = mpsc::channel(1);
        let porter = Porter::new(feeder.clone(), sender);
        Junction::open(listener, feeder, move |link, from| {
            porter.clone().serve(link, from.address)
        })
        .unwrap();

        let ticket =
            Ticket::new(covey_link::unix_ms(), JobId(1), Key::new(holder.key().public().0));
        for (dialler, signer, job, admitted) in [
            (&thief, &master, JobId(1), false),
            (&holder, &master, JobId(2), false),
            (&holder, &holder, JobId(1), false),
            (&holder, &master, JobId(1), true),
        ] {
            let mut link = Link::dial_host(dialler, &address, None, 1).await.unwrap();
            let ticket = signer.sign(TICKET_PURPOSE, &ticket).into();
            frame::write(&mut link.stream, &PayloadHello::Take { job, ticket }).await.unwrap();
            let got_in = tokio::select! {
                biased;
                arrival = arrivals.recv() => matches!(arrival, Some((_, Arrival::Taker { host: HostId(2), .. }))),
                _closed = frame::read::<()>(&mut link.stream, 0) => false,
            };
            assert_eq!(got_in, admitted);
        }
    }
}
