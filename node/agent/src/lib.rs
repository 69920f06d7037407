//! The agent: keeps a link to its master or relay, checks each job's grant, and runs the task.

mod doctor;
mod enrol;
mod host;
mod journal;
mod leftovers;
mod os;
mod password;
mod spool;
#[cfg(feature = "stand-in")]
mod stand_in;
mod supervisor;
mod supervisors;
mod tasks;
mod upgrade;
mod uplink;
mod voice;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
pub use covey_access::Policy;
use covey_base::disk;
use covey_link::{Listener, PEER_PORT};
use covey_transfer::PayloadAcceptor;
use futures_util::future::LocalBoxFuture;
use futures_util::future::OptionFuture;
use tokio::sync::mpsc;

pub use crate::doctor::{Check, Health, examine};
pub use crate::enrol::{Known, enrol_now};
use crate::journal::Journal;
pub use crate::password::{CHECK_PASSWORD, check_password};
pub use crate::spool::SpoolLimits;
#[cfg(feature = "stand-in")]
pub use crate::stand_in::stand_in;
pub use crate::supervisor::{SUPERVISE, supervise};
use crate::tasks::{Ending, Tasks};
use crate::upgrade::Programs;
pub use crate::upgrade::{GUARD, guard};
use crate::uplink::KeptPlace;

#[derive(Default)]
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
    pub policy: Policy,
    pub spool: SpoolLimits,
    /// For all transfers together, in each direction.
    pub bytes_per_second: Option<u64>,
    /// How long an interrupted transfer's staging waits to be resumed.
    pub staging_keep: std::time::Duration,
    /// The disk that pushes may use on their way through this host, as a relay.
    pub relay_cache_bytes: Option<u64>,
    /// Where to serve metrics.
    pub metrics: Option<SocketAddr>,
}

/// Becomes the program that an upgrade has left in this data folder, if any. Call it before settings are
/// read, since that one may know more of them.
pub fn hand_over(data: &std::path::Path) {
    Programs::of(data).hand_over();
}

/// Runs an agent until `stop` completes. It needs only a single-threaded runtime.
///
/// The program must call [`supervise`] when its first argument is [`SUPERVISE`], [`check_password`]
/// when that is [`CHECK_PASSWORD`], and [`guard`] when it is [`GUARD`]. An upgrade puts another program
/// in this process's place, with the same arguments.
pub fn run(
    config: Config,
    stop: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    // An `async fn` is compiled in the crate that awaits it. Boxing keeps the daemon's code in this crate.
    Box::pin(run_until(config, stop))
}

async fn run_until(mut config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    os::share_one_heap();
    let workdir = config.workdir.as_deref().map(std::path::absolute).transpose();
    config.workdir = workdir.context("--workdir is not a usable path")?;
    ensure!(config.workdir.iter().all(|it| it.to_str().is_some()), "--workdir must be UTF-8");
    let _lock = disk::lock_folder(&config.data)?;
    config.data = std::path::absolute(&config.data)?;
    let programs = Programs::of(&config.data);
    os::reap_inherited();
    let scrapes = config.metrics.map(|it| Listener::bind(Some(it), 0)).transpose()?;
    let listener = Listener::bind(config.listen, PEER_PORT)?;
    let reach = host::Reach::new(listener.address(), config.advertise.as_deref())?;

    let mut stop = std::pin::pin!(async {
        tokio::select! { () = stop => {}, () = upgrade::end_of_trial() => {} }
    });
    let enrolment = tokio::select! {
        enrolment = enrol::load_or_enrol(&config, &listener) => enrolment?,
        () = &mut stop => return Ok(()),
    };
    let journal = Journal::open(&config.data, covey_base::unix_ms())?;
    tracing::info!("agent {} is listening on {}", enrolment.name, listener.address());

    let (identity, (peer_links, peers)) = (enrolment.identity.clone(), mpsc::channel(64));
    let (place, proxy) = (KeptPlace::load(&config.data), config.proxy.clone());
    let known_as = (enrolment.name.clone(), enrolment.secret);
    let tasks = Tasks::new(identity.clone(), known_as, config, reach, journal)?;
    let acceptor = PayloadAcceptor::new(identity, tasks.bridges.clone(), Some(peer_links));
    let uplink = uplink::start(listener, enrolment, proxy, place, Some(acceptor))?;
    tokio::spawn(OptionFuture::from(scrapes.map(|listener| tasks.serve_metrics(listener))));
    programs.count_start()?;
    let lasted = programs.clone();
    tokio::spawn(async move {
        tokio::time::sleep(upgrade::LASTING).await;
        lasted.forget_starts();
    });
    let ending = tasks.run(uplink, peers, stop).await;
    programs.forget_starts();
    match ending {
        Ending::Stop => Ok(()),
        Ending::Upgrade => Err(programs.begin_trial()),
    }
}
