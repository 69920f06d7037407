//! The agent: keeps a link to its master or relay, checks each job's grant, and runs the task.

mod enrol;
mod host;
mod journal;
mod leftovers;
mod os;
mod peers;
mod spool;
mod supervisor;
mod supervisors;
mod tasks;
mod uplink;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use covey_link::{Junction, Listener, PEER_PORT, Protocol, disk};
use covey_relay::Relay;
use tokio::sync::mpsc;

use crate::journal::Journal;
use crate::peers::Porter;
pub use crate::spool::SpoolLimits;
pub use crate::supervisor::{SUPERVISE, supervise};
use crate::tasks::Tasks;
use crate::uplink::{Finder, Keeper, KeptPlace};

pub struct Config {
    pub data: PathBuf,
    /// The master or a relay, as `HOST` or `HOST:PORT`. It is remembered after the first start.
    pub join: Option<String>,
    /// A SOCKS5 server on the way there, as `HOST:PORT`.
    pub proxy: Option<String>,
    /// Used at the first start only.
    pub token: Option<String>,
    pub name: Option<String>,
    pub listen: Option<SocketAddr>,
    /// What peers should dial, as `HOST` or `HOST:PORT`.
    pub advertise: Option<String>,
    pub workdir: Option<PathBuf>,
    pub spool: SpoolLimits,
    /// For all transfers together, in each direction.
    pub bytes_per_second: Option<u64>,
    /// How long an interrupted transfer's staging waits to be resumed.
    pub staging_keep: std::time::Duration,
}

/// Runs an agent until `stop` completes. It needs only a single-threaded runtime.
///
/// The program must call [`supervise`] when its first argument is [`SUPERVISE`].
pub async fn run(mut config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let workdir = config.workdir.as_deref().map(std::path::absolute).transpose();
    config.workdir = workdir.context("--workdir is not a usable path")?;
    ensure!(config.workdir.iter().all(|it| it.to_str().is_some()), "--workdir must be UTF-8");
    let _lock = disk::lock_folder(&config.data)?;
    let listener = Listener::bind(config.listen, PEER_PORT)?;
    let reach = host::Reach::new(listener.address(), config.advertise.as_deref())?;

    let mut stop = std::pin::pin!(stop);
    let enrolment = tokio::select! {
        enrolment = enrol::load_or_enrol(&config, &listener) => enrolment?,
        () = &mut stop => return Ok(()),
    };
    let journal = Journal::open(&config.data, covey_link::unix_ms())?;
    tracing::info!("agent {} is listening on {}", enrolment.name, listener.address());

    let identity = Arc::new(enrolment.identity);
    let (peer_links, peers) = mpsc::channel(64);
    let (uplink_events, uplink) = mpsc::channel(64);
    let (porter, (relay, doorway)) = (Porter::new(identity.clone(), peer_links), Relay::new());
    let junction = Junction::open(listener, identity.clone(), move |link, origin| {
        let (porter, doorway) = (porter.clone(), doorway.clone());
        async move {
            match link.protocol() {
                Some(Protocol::Control) => doorway.serve(link).await,
                _ => Box::pin(porter.serve(link, origin.address)).await,
            }
        }
    })?;
    let (join, proxy, relay) = (enrolment.join, config.proxy.clone(), relay.at(junction.clone()));
    let finder = Arc::new(Finder { identity: identity.clone(), junction, join, proxy });
    let place = KeptPlace::load(&config.data);
    tokio::spawn(Keeper { finder, place, relay, events: uplink_events }.run());
    Tasks::new(identity, enrolment.name, config, reach, journal)?.run(uplink, peers, stop).await;
    Ok(())
}
