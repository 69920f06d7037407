//! Gives a fast transfer's parallel tunnels a connection each, beside the border that they cross.
//!
//! One task carries all of a border's streams, which bounds their rate by one core. A parallel connection is
//! served by whichever task uses its tunnel. It is dialled as the border was, and has the border's TLS, so it needs
//! no other rule in a firewall. The end that was dialled asks the other to call back.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use covey_pki::{Identity, Node};

use super::borders::Borders;
use crate::border::BorderAddress;
use crate::preamble::Preamble;
use crate::socket::{Socket, with_dial_timeout};
use crate::{Border, Link, Protocol};

/// Opens a tunnel across `border`: on a connection of its own if one can be had, and else as a stream.
pub(super) async fn open(
    identity: &Identity,
    border: &Border,
    preamble: &Preamble,
) -> io::Result<Socket> {
    // Where QUIC is the faster, pieces on a TCP connection would hold up those behind them.
    if border.has_quic() {
        return border.open(preamble).await;
    }
    let error = match new_connection(identity, border).await {
        Ok(mut socket) => match socket.preamble(preamble).await {
            Err(error) if !is_from_later_hop(&error) => error,
            answer => return answer.map(|_| socket),
        },
        Err(error) => error,
    };
    tracing::debug!("a parallel tunnel shares its border: {error}");
    border.open(preamble).await
}

async fn new_connection(identity: &Identity, border: &Border) -> io::Result<Socket> {
    let lease = border.lease()?;
    let link = match border.dialled_at() {
        Some(address) => dial_beside(identity, border, address, false).await?,
        None => {
            let call = border.expect_call();
            border.open(&Preamble::CallBack).await?;
            with_dial_timeout(async { call.await.map_err(io::Error::other) }).await?
        }
    };
    link.into_pipe(lease)
}

/// Dials a connection for `node`, which has asked for one, and serves it as a stream of their border.
pub(super) async fn call_back(
    identity: &Identity,
    borders: &Borders,
    node: Node,
    from: SocketAddr,
) -> io::Result<()> {
    let border = borders.with(node).ok_or(ErrorKind::NotConnected)?;
    let address = border.dialled_at().ok_or(io::Error::other("this end does not dial"))?;
    let lease = border.lease()?;
    let link = dial_beside(identity, &border, address, true).await?;
    borders.accept(link.into_pipe(lease)?, from, node);
    Ok(())
}

/// Takes a connection that a border's other end has dialled beside it.
pub(super) fn accept(
    borders: &Borders,
    link: Link,
    from: SocketAddr,
    is_call_back: bool,
) -> io::Result<()> {
    let border = link.node().and_then(|node| borders.with(node));
    let border = border.ok_or(io::Error::other("its dialler has no border here"))?;
    if is_call_back {
        border.deliver_call(link);
    } else {
        borders.accept(link.into_pipe(border.lease()?)?, from, border.node());
    }
    Ok(())
}

async fn dial_beside(
    identity: &Identity,
    border: &Border,
    BorderAddress { address, proxy }: &BorderAddress,
    is_call_back: bool,
) -> io::Result<Link> {
    let preamble = Preamble::Parallel { is_call_back };
    let socket = Socket::open(address, proxy.as_deref(), &preamble);
    let link = Link::with_member(identity, address, socket, Protocol::Border).await;
    let link = link.map_err(io::Error::other)?;
    link.expect(address, Some(border.node())).map_err(io::Error::other)?;
    Ok(link)
}

/// A refusal or a silence comes from further along the route. Any other error in a preamble shows that the border's
/// other end has dropped the connection.
fn is_from_later_hop(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::TimedOut)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use covey_base::{frame, wall_time};
    use covey_pki::{Principal, testing};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::border::MAX_PARALLEL;
    use crate::{BorderDial, Hop, Listener, QuicUse, ROUTE_TICKET_PURPOSE, RouteTicket, Router};

    /// Relay 1 has dialled a border to relay 2, through a firewall that counts connections. Both echo numbers.
    struct Relays {
        master: Identity,
        addresses: [String; 2],
        routers: [Arc<Router>; 2],
        crossings: Arc<AtomicUsize>,
    }

    impl Relays {
        async fn start(most_crossings: usize) -> Self {
            let fleet = testing::authority();
            let listeners =
                [(); 2].map(|()| Listener::bind(Some(([127, 0, 0, 1], 0).into()), 0).unwrap());
            let addresses = listeners.each_ref().map(|it| it.address().to_string());
            let mut numbers = 1..;
            let routers = listeners.map(|listener| {
                let identity = testing::identity(&fleet, Principal::Host(numbers.next().unwrap()));
                Router::open(listener, identity.into(), |mut link, _| async move {
                    while let Ok(number) = frame::read::<u32>(&mut link.stream, 9).await {
                        _ = frame::write(&mut link.stream, &number).await;
                    }
                })
                .unwrap()
            });
            let (firewall, crossings) = firewall(addresses[1].clone(), most_crossings).await;
            let how = BorderDial { as_parent: true, quic: QuicUse::Never, proxy: None, node: None };
            let mut dialled = routers[1].borders.watch_parents();
            routers[0].dial_border(&firewall, how).await.unwrap();
            dialled.changed().await.unwrap();
            let master = testing::identity(&fleet, Principal::Master(1));
            Self { master, addresses, routers, crossings }
        }

        /// A parallel tunnel that has been shown to work. Its route has no address, so only the border can carry it.
        async fn tunnel(&self, from: Node, to: Node) -> Link {
            let hop = |node| Hop { node, name: format!("h{node}"), address: String::new() };
            let expires_at = wall_time().plus_ms(60_000);
            let route = RouteTicket { hops: vec![hop(from), hop(to)], expires_at };
            let ticket = self.master.sign(ROUTE_TICKET_PURPOSE, &route);
            let address = &self.addresses[from as usize - 1];
            let mut link =
                Link::dial_parallel(&self.master, address, Some(&ticket), to).await.unwrap();
            frame::write(&mut link.stream, &7).await.unwrap();
            assert_eq!(frame::read::<u32>(&mut link.stream, 9).await.unwrap(), 7);
            link
        }
    }

    async fn firewall(inside: String, most_crossings: usize) -> (String, Arc<AtomicUsize>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let crossings = Arc::new(AtomicUsize::new(0));
        let counted = crossings.clone();
        tokio::spawn(async move {
            while counted.load(Relaxed) < most_crossings {
                let mut outer = listener.accept().await.unwrap().0;
                let mut inner = TcpStream::connect(&inside).await.unwrap();
                counted.fetch_add(1, Relaxed);
                tokio::spawn(
                    async move { tokio::io::copy_bidirectional(&mut outer, &mut inner).await },
                );
            }
        });
        (address, crossings)
    }

    #[tokio::test]
    async fn tunnels_either_way_get_a_bounded_number_of_connections_that_end_with_the_border() {
        let relays = Relays::start(usize::MAX).await;
        let mut links = Vec::new();
        for (from, to) in [(1, 2), (2, 1)].into_iter().cycle().take(MAX_PARALLEL + 2) {
            links.push(relays.tunnel(from, to).await);
            assert_eq!(relays.crossings.load(Relaxed), 1 + links.len().min(MAX_PARALLEL));
        }
        relays.routers[1].borders.with(1).unwrap().close();
        for mut link in links {
            assert!(frame::read::<u32>(&mut link.stream, 9).await.is_err());
        }
    }

    #[tokio::test]
    async fn a_tunnel_shares_a_border_whose_other_end_has_no_place_for_it() {
        let relays = Relays::start(usize::MAX).await;
        let border = relays.routers[1].borders.with(1).unwrap();
        let _leases = Vec::from_iter(std::iter::from_fn(|| border.lease().ok()));
        relays.tunnel(1, 2).await;
    }

    #[tokio::test]
    async fn tunnels_share_a_border_beside_which_nothing_gets_through() {
        let relays = Relays::start(1).await;
        relays.tunnel(1, 2).await;
        relays.tunnel(2, 1).await;
        assert_eq!(relays.crossings.load(Relaxed), 1);
    }
}
