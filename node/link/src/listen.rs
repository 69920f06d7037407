//! A listening port.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use covey_base::{FilePressure, frame};
use covey_pki::JoinToken;
use futures_util::stream::{FuturesUnordered, StreamExt};
use socket2::{Domain, SockRef, Type};
use tokio::net::{TcpListener, TcpStream};

use crate::preamble::{Answer, Preamble};
use crate::router::read_preamble;
use crate::socket::{Socket, with_dial_timeout};
use crate::{Link, os};

const MAX_PARENT_DIALS: usize = 64;
/// The backlog is large because a whole zone reconnects at once when its master restarts.
const BACKLOG: i32 = 4096;
const AWAIT_ROOM_EVERY: Duration = Duration::from_millis(10);

pub struct Listener(TcpListener);

impl Listener {
    /// Listens on `address`, or else on `default_port` of every address.
    pub fn bind(address: Option<SocketAddr>, default_port: u16) -> anyhow::Result<Self> {
        let everywhere = || {
            let has_ipv6 = std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
            let ip =
                if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
            SocketAddr::new(ip, default_port)
        };
        let address = address.unwrap_or_else(everywhere);
        let bind = || {
            let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_address(os::REUSES_ADDRESSES)?;
            socket.set_nonblocking(true)?;
            os::avoid_pacing(SockRef::from(&socket));
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            TcpListener::from_std(socket.into())
        };
        bind().map(Self).with_context(|| format!("cannot listen on {address}"))
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a bound socket has an address")
    }

    /// Waits for a parent relay to dial this host, which is not enrolled, and to take it to a master.
    pub async fn enrol_when_dialled(&self, token: &JoinToken) -> Link {
        let answer = async |mut socket: Socket, from: SocketAddr| {
            let preamble = with_dial_timeout(read_preamble(&mut socket)).await.ok()?;
            if !matches!(preamble, Some(Preamble::Border { is_parent: true })) {
                return None;
            }
            with_dial_timeout(frame::write(&mut socket, &Answer::Enrolling)).await.ok()?;
            let called = Link::to_enrol(token, &from.to_string(), async { Ok(socket) }).await;
            called
                .inspect_err(|error| tracing::warn!("cannot enrol through a caller: {error}"))
                .ok()
        };
        let mut calls = FuturesUnordered::new();
        loop {
            tokio::select! {
                (socket, from) = self.accept(), if calls.len() < MAX_PARENT_DIALS => calls.push(answer(socket, from)),
                Some(called) = calls.next() => if let Some(called) = called {
                    return called;
                },
            }
        }
    }

    /// Accepts a connection. When thousands dial at once, handshakes that are under way must finish
    /// before more begin, and none may be spent on a dialler that has given up. Otherwise all of
    /// them time out, again and again.
    pub async fn accept(&self) -> (Socket, SocketAddr) {
        tokio::task::yield_now().await;
        loop {
            match self.accept_with_room().await.map(|(tcp, from)| (Socket::new(tcp), from)) {
                Ok((Ok(socket), from)) if !socket.tcp().is_some_and(os::is_hung_up) => {
                    return (socket, from);
                }
                Ok(_) => {}
                Err(error) => {
                    // Most likely no descriptors are left, which a quick retry won't mend.
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// While descriptors are short, this connection waits for a lower one, and the rest wait in the backlog.
    async fn accept_with_room(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (mut tcp, from) = self.0.accept().await?;
        while FilePressure::of_socket(&tcp) == FilePressure::NoConnections {
            tokio::time::sleep(AWAIT_ROOM_EVERY).await;
            tcp = TcpStream::from_std(SockRef::from(&tcp).try_clone()?.into())?;
        }
        Ok((tcp, from))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn a_dialler_that_has_given_up_is_passed_over() {
        let listener = Listener::bind(Some(([127, 0, 0, 1], 0).into()), 0).unwrap();
        TcpStream::connect(listener.address()).unwrap().write_all(b"hello").unwrap();
        let waiting = TcpStream::connect(listener.address()).unwrap();
        assert_eq!(listener.accept().await.1, waiting.local_addr().unwrap());
    }
}
