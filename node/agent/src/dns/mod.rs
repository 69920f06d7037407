//! DNS for the fleet's endpoints, by UDP and TCP. The table is also on the disk, so it is served with no master.

mod answer;
mod table;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_base::disk;
use covey_link::Listener;
use covey_types::cbor;
use covey_wire::NameChanges;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, watch};

use self::answer::{Transport, answer};
use self::table::NameTable;

const FILE: &str = "names";
const MAX_CONNECTIONS: usize = 64;
const IDLE_LIMIT: Duration = Duration::from_secs(5);
const MAX_QUERY_BYTES: usize = 1500;
/// After each write of the table, there is none for this many times as long.
const REST_PER_WRITE: u32 = 20;

pub(crate) struct DnsServer(watch::Sender<NameTable>);

impl DnsServer {
    pub(crate) fn start(address: SocketAddr, data: &Path) -> anyhow::Result<Self> {
        let udp = std::net::UdpSocket::bind(address)
            .with_context(|| format!("cannot listen on {address}, for --dns"))?;
        udp.set_nonblocking(true)?;
        let (listener, path) = (Listener::bind(Some(udp.local_addr()?), 0)?, data.join(FILE));
        let (sender, table) = watch::channel(
            std::fs::read(&path).ok().and_then(|bytes| cbor::decode(&bytes)).unwrap_or_default(),
        );
        tokio::spawn(serve_udp(UdpSocket::from_std(udp)?, table.clone()));
        tokio::spawn(serve_tcp(listener, table.clone()));
        tokio::spawn(store(path, table));
        Ok(Self(sender))
    }

    pub(crate) fn apply(&self, changes: NameChanges) {
        self.0.send_modify(|table| table.apply(changes));
    }
}

async fn serve_udp(socket: UdpSocket, table: watch::Receiver<NameTable>) {
    let (mut query, mut random) = ([0; MAX_QUERY_BYTES], fastrand::Rng::new());
    loop {
        let Ok((length, client)) = socket.recv_from(&mut query).await else { continue };
        let reply = answer(&table.borrow(), &query[..length], Transport::Udp, &mut random);
        if let Some(reply) = reply {
            _ = socket.send_to(&reply, client).await;
        }
    }
}

async fn serve_tcp(listener: Listener, table: watch::Receiver<NameTable>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let ((mut socket, _), table) = (listener.accept().await, table.clone());
        tokio::spawn(async move {
            let _slot = slot;
            while let Ok(Ok(())) =
                tokio::time::timeout(IDLE_LIMIT, answer_one(&mut socket, &table)).await
            {
            }
        });
    }
}

async fn answer_one(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    table: &watch::Receiver<NameTable>,
) -> io::Result<()> {
    let mut query = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut query).await?;
    let reply = answer(&table.borrow(), &query, Transport::Tcp, &mut fastrand::Rng::new())
        .ok_or(io::ErrorKind::InvalidData)?;
    socket.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await
}

async fn store(path: PathBuf, mut table: watch::Receiver<NameTable>) {
    while table.changed().await.is_ok() {
        let began = Instant::now();
        let (path, bytes) = (path.clone(), cbor::encode(&*table.borrow_and_update()));
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || disk::replace(&path, &bytes, 0o600).map(drop)).await
        {
            tracing::warn!("{error:#}");
        }
        tokio::time::sleep(began.elapsed() * REST_PER_WRITE).await;
    }
}

/// Answers a message from a table with these endpoints, and returns whether it was a query.
#[cfg(feature = "fuzzing")]
pub fn fuzz(endpoints: covey_wire::NameChanges, message: &[u8]) -> bool {
    let (mut table, mut random) = (NameTable::default(), fastrand::Rng::with_seed(0));
    table.apply(endpoints);
    [Transport::Udp, Transport::Tcp]
        .into_iter()
        .all(|transport| answer(&table, message, transport, &mut random).is_some())
}
