//! Passes a connection on to its next hop.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use covey_base::{frame, wall_time};
use covey_pki::{Identity, Node};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::task::JoinSet;

use super::borders::Borders;
use super::parallel;
use crate::preamble::{Answer, Hop, Preamble, ROUTE_TICKET_PURPOSE, RouteTicket};
use crate::socket::{Socket, with_dial_timeout};
use crate::{Border, PreAuthLimiter, PreAuthSlot, carriers};

const BUFFER_BYTES: usize = 64 << 10;
/// Once one direction of a forwarded connection has ended, the other has this long to end.
const LINGER: Duration = Duration::from_secs(5);
const MAX_TUNNELS: usize = 1024;
/// Anyone may ask to be forwarded up to a master, so such connections have a limit of their own.
const MAX_UPSTREAM: usize = 512;

/// The way to the next relay up, or to the master.
#[derive(Clone)]
pub enum UpstreamRoute {
    Address { node: Node, address: String, proxy: Option<String> },
    Border(Border),
}

pub struct Forwarder {
    identity: Arc<Identity>,
    node: Node,
    borders: Arc<Borders>,
    upstream: Mutex<Option<UpstreamRoute>>,
    tunnel_slots: PreAuthLimiter,
    upstream_slots: PreAuthLimiter,
}

impl Forwarder {
    pub(super) fn new(identity: Arc<Identity>, node: Node, borders: Arc<Borders>) -> Self {
        Self {
            identity,
            node,
            borders,
            upstream: Mutex::default(),
            tunnel_slots: PreAuthLimiter::new(MAX_TUNNELS),
            upstream_slots: PreAuthLimiter::new(MAX_UPSTREAM),
        }
    }

    pub fn upstream(&self) -> Option<UpstreamRoute> {
        self.upstream.lock().expect("no holder panics").clone()
    }

    pub fn set_upstream(&self, upstream: Option<UpstreamRoute>) {
        *self.upstream.lock().expect("no holder panics") = upstream;
    }

    pub(super) async fn forward(
        &self,
        socket: Socket,
        from: SocketAddr,
        preamble: &Preamble,
    ) -> io::Result<()> {
        let pre_auth = if let Preamble::Tunnel { .. } = preamble {
            &self.tunnel_slots
        } else {
            &self.upstream_slots
        };
        match pre_auth.enter(from.ip()).inspect(PreAuthSlot::note_spoken) {
            Some(slot) => {
                let forward =
                    async { Self::pass_on(socket, preamble, self.open_next(preamble).await).await };
                slot.hold(forward).await
            }
            None => {
                let full = anyhow!("a relay on the way carries too many connections");
                Self::pass_on(socket, preamble, Err(full)).await
            }
        }
    }

    /// Tells the caller whether the next hop is open, and then carries the connection over it.
    async fn pass_on(
        mut socket: Socket,
        preamble: &Preamble,
        next: anyhow::Result<Socket>,
    ) -> io::Result<()> {
        let answer = match &next {
            Ok(_) => Answer::Open,
            Err(error) => Answer::Refused { reason: format!("{error:#}") },
        };
        with_dial_timeout(frame::write(&mut socket, &answer)).await?;
        socket.is_payload = matches!(preamble, Preamble::Tunnel { .. });
        let mut next = next.map_err(io::Error::other)?;
        if !socket.is_payload {
            splice(socket, next).await;
            return Ok(());
        }
        let tunnel = async move {
            socket.move_here()?;
            next.move_here()?;
            splice(socket, next).await;
            Ok(())
        };
        // A set ends its tasks when it is dropped.
        let mut task = JoinSet::new();
        task.spawn_on(tunnel, carriers::runtime()?);
        task.join_all().await.into_iter().collect()
    }

    /// Whether a signed route has this daemon as its only hop. A client near the master reaches the
    /// master's own bridge by such a route.
    pub(super) fn is_whole_route(&self, signed: &[u8]) -> bool {
        let hops = self.open_ticket(signed).map(|ticket| ticket.hops);
        hops.is_ok_and(|hops| matches!(&hops[..], [only] if only.node == self.node))
    }

    pub(super) async fn open_next(&self, preamble: &Preamble) -> anyhow::Result<Socket> {
        let upstream = self.upstream();
        let preamble = match preamble {
            Preamble::Enrol if !self.borders.is_relay() => bail!("that agent is not a relay"),
            Preamble::Enrol => Preamble::Enrol,
            Preamble::Api { via } => Preamble::Api { via: via.or(Some(self.node)) },
            Preamble::Tunnel { ticket, passed, is_parallel } => {
                return self.follow(ticket, *passed, *is_parallel, upstream).await;
            }
            _ => bail!("covey {} does not know that request", env!("CARGO_PKG_VERSION")),
        };
        Ok(upstream
            .context("an agent on the way is cut off from the master")?
            .open(&preamble)
            .await?)
    }

    async fn follow(
        &self,
        signed: &[u8],
        passed: usize,
        is_parallel: bool,
        upstream: Option<UpstreamRoute>,
    ) -> anyhow::Result<Socket> {
        let ticket = self.open_ticket(signed)?;
        let Some([here, Hop { node, name, address }, rest @ ..]) = ticket.hops.get(passed..) else {
            bail!("the route ends here")
        };
        ensure!(here.node == self.node, "the route does not pass here");
        let preamble = match rest {
            [] => Preamble::Here,
            _ => {
                Preamble::Tunnel { ticket: signed.to_vec().into(), passed: passed + 1, is_parallel }
            }
        };
        let known = upstream
            .filter(|it| it.node() == *node)
            .or_else(|| self.borders.with(*node).map(UpstreamRoute::Border));
        let is_capped = self.borders.rates.is_capped(*node);
        ensure!(known.is_some() || !is_capped, "the border from {} to {name} is closed", here.name);
        let route = known.unwrap_or(UpstreamRoute::Address {
            node: *node,
            address: address.clone(),
            proxy: None,
        });
        let opened = match &route {
            UpstreamRoute::Border(border) if is_parallel => {
                parallel::open(&self.identity, border, &preamble).await
            }
            _ => route.open(&preamble).await,
        };
        let mut socket = opened.map_err(|error| match error.kind() {
            // A later hop has said what is wrong.
            ErrorKind::ConnectionRefused if error.raw_os_error().is_none() => error.into(),
            _ => anyhow!("{} cannot reach {name}: {error}", here.name),
        })?;
        socket.bucket =
            matches!(route, UpstreamRoute::Border(_)).then(|| self.borders.rates.bucket(*node));
        socket.is_payload = true;
        Ok(socket)
    }

    fn open_ticket(&self, signed: &[u8]) -> anyhow::Result<RouteTicket> {
        let ticket: RouteTicket =
            self.identity.open(ROUTE_TICKET_PURPOSE, signed).context("bad route")?;
        ensure!(wall_time() < ticket.expires_at, "the route has expired, or a clock is wrong");
        Ok(ticket)
    }
}

impl UpstreamRoute {
    pub fn node(&self) -> Node {
        match self {
            Self::Address { node, .. } => *node,
            Self::Border(border) => border.node(),
        }
    }

    pub(super) async fn open(&self, preamble: &Preamble) -> io::Result<Socket> {
        match self {
            Self::Address { address, proxy, .. } => {
                Socket::open(address, proxy.as_deref(), preamble).await
            }
            Self::Border(border) => border.open(preamble).await,
        }
    }
}

pub(super) async fn splice(one: Socket, other: Socket) {
    let (one_in, one_out) = tokio::io::split(one);
    let (other_in, other_out) = tokio::io::split(other);
    let mut there = std::pin::pin!(copy(one_in, other_out));
    let mut back = std::pin::pin!(copy(other_in, one_out));
    tokio::select! {
        () = &mut there => drop(tokio::time::timeout(LINGER, back).await),
        () = &mut back => drop(tokio::time::timeout(LINGER, there).await),
    }
}

async fn copy(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    _ = tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, from), &mut to).await;
    _ = to.shutdown().await;
}

#[cfg(test)]
mod tests {
    use covey_pki::{Principal, testing};

    use super::*;
    use crate::{Link, Listener, Router};

    #[tokio::test]
    async fn it_forwards_only_along_a_masters_route_and_only_to_a_member() {
        let fleet = testing::authority();
        let member = |principal| Arc::new(testing::identity(&fleet, principal));
        let bind = || Listener::bind(Some(([127, 0, 0, 1], 0).into()), 0).unwrap();
        let [relay, target] = [1, 2].map(|number| {
            let listener = bind();
            let address = listener.address().to_string();
            Router::open(listener, member(Principal::Host(number)), |_, _| async {}).unwrap();
            address
        });
        let other = bind();
        let service = other.address().to_string();
        tokio::spawn(async move {
            let (mut socket, _) = other.accept().await;
            socket.write_all(b"SSH-2.0\r\n").await.unwrap();
            std::future::pending::<()>().await
        });

        let master = member(Principal::Master(1));
        let host = member(Principal::Host(3));
        let soon = wall_time().plus_ms(60_000);
        for (signer, first, address, expires_at, refusal) in [
            (&master, 1, &target, soon, ""),
            (&host, 1, &target, soon, "its signer is not a master"),
            (&master, 9, &target, soon, "the route does not pass here"),
            (&master, 1, &target, wall_time().minus_ms(1), "the route has expired"),
            (&master, 1, &service, soon, "h1 cannot reach h2: that port serves something else"),
        ] {
            let hop = |node| Hop { node, name: format!("h{node}"), address: address.clone() };
            let ticket = signer.sign(
                ROUTE_TICKET_PURPOSE,
                &RouteTicket { hops: vec![hop(first), hop(2)], expires_at },
            );
            let error = Link::dial_host(&host, &relay, Some(&ticket), 2).await.err();
            let error = error.map(|it| it.to_string()).unwrap_or_default();
            assert!(error.contains(refusal) && error.is_empty() == refusal.is_empty(), "{error}");
        }
    }
}
