//! The agent daemon. Its decisions are made in `covey-agent-core`; this crate does its I/O.
//!
//! | Module | Does |
//! |---|---|
//! | `driver` | The loop around the core, with a module for each kind of job |
//! | `enrol`, `uplink`, `connection` | Gets a certificate, and keeps a link to the master or a relay |
//! | `journal_file` | Stores the core's journal |
//! | `supervisor`, `spool` | Runs commands in processes that outlive the agent, and keeps their output |
//! | `workloads`, `dns` | Runs the instances of workloads, and answers for their names |
//! | `password` | Checks a user's password with PAM, LDAP or Windows |
//! | `upgrade` | Checks, tries and adopts a new program |
//! | `registry` | Serves container images from the store of artifacts |
//! | `staging_gc` | Removes what interrupted transfers have left |
//! | `facts`, `doctor` | Describes the host, to the master and to an operator |
//! | `os` | The calls that differ between operating systems |

mod connection;
mod dns;
mod doctor;
mod driver;
mod enrol;
mod facts;
mod journal_file;
mod os;
mod password;
mod registry;
mod spool;
mod staging_gc;
mod supervisor;
mod terminal;
mod upgrade;
mod uplink;
#[cfg_attr(not(target_os = "linux"), path = "no_workloads.rs")]
mod workloads;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
pub use covey_access::{Policy, PolicyError};
use covey_base::disk;
use covey_link::{Listener, PEER_PORT};
use covey_transfer::StoreLimits;
use futures_util::future::LocalBoxFuture;

pub use crate::connection::{Connection, HostKeys, LinkLost};
pub use crate::doctor::{Check, Health, examine};
use crate::driver::{Driver, Exit};
pub use crate::enrol::{EnrolledAs, enrol_now};
use crate::facts::PeerAddress;
pub use crate::password::{CHECK_PASSWORD, check_password};
pub use crate::spool::SpoolLimits;
pub use crate::supervisor::{SUPERVISE, supervise};
use crate::upgrade::Programs;
pub use crate::upgrade::{GUARD, guard};
pub use crate::workloads::{check_sandbox, supervise_tasks};

/// How often an agent sends the master its facts.
pub const FACTS_EVERY: Duration = Duration::from_secs(15);

/// The first argument with which an agent starts this program to supervise the tasks of workloads.
pub const SUPERVISE_TASKS: &str = "supervise-tasks";
/// The first argument with which an agent starts this program to find out whether it can make a sandbox.
pub const CHECK_SANDBOX: &str = "check-sandbox";

/// Exactly what a host offers to workloads. What is absent is measured.
#[derive(Clone, Default)]
pub struct OfferedResources {
    pub millicpus: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub named: std::collections::BTreeMap<String, u32>,
}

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
    pub staging_keep: Duration,
    /// The disk space that pushes may use on their way through this host, as a relay.
    pub relay_cache_bytes: Option<u64>,
    /// Where to serve metrics.
    pub metrics: Option<SocketAddr>,
    pub artifacts: StoreLimits,
    /// Where to serve container images. It must be a loopback address.
    pub registry: Option<SocketAddr>,
    pub resources: OfferedResources,
    pub reclaiming: covey_workload::Reclaiming,
    /// The cap on the log of each of a workload's tasks.
    pub log_bytes: u64,
    /// Where to serve DNS for workloads' endpoints.
    pub dns: Option<SocketAddr>,
}

/// Becomes the program that an upgrade has left in this data folder, if any. Call it before settings are
/// read, since that one may know more of them.
pub fn hand_over(data: &std::path::Path) {
    Programs::of(data).hand_over();
}

/// Runs an agent until `stop` completes. It needs only a single-threaded runtime.
///
/// The program must call [`supervise`] when its first argument is [`SUPERVISE`], [`check_password`]
/// when that is [`CHECK_PASSWORD`], [`supervise_tasks`] for [`SUPERVISE_TASKS`],
/// [`check_sandbox`] for [`CHECK_SANDBOX`], and [`guard`] when it is [`GUARD`]. An upgrade puts another program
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
    let metrics_listener =
        config.metrics.map(|address| Listener::bind(Some(address), 0)).transpose()?;
    let registry_listener =
        config.registry.map(|address| Listener::bind(Some(address), 0)).transpose()?;
    let listener = Listener::bind(config.listen, PEER_PORT)?;
    let address = PeerAddress::new(listener.address(), config.advertise.as_deref())?;

    let mut stop = std::pin::pin!(async {
        tokio::select! { () = stop => {}, () = upgrade::end_of_trial() => {} }
    });
    let enrolment = tokio::select! {
        enrolment = enrol::load_or_enrol(&config, &listener) => enrolment?,
        () = &mut stop => return Ok(()),
    };
    let ready = format!("agent {} is listening on {}", enrolment.name, listener.address());
    let driver = Driver::open(&config, listener, address, enrolment)?;
    tracing::info!("{ready}");
    if let Some(listener) = metrics_listener {
        tokio::spawn(driver.serve_metrics(listener));
    }

    if let Some(listener) = registry_listener {
        tokio::spawn(driver.serve_registry(listener));
    }
    programs.count_start()?;
    let lasting_programs = programs.clone();
    tokio::spawn(async move {
        tokio::time::sleep(upgrade::LASTING).await;
        lasting_programs.forget_starts();
    });
    let exit = driver.run(stop).await;
    programs.forget_starts();
    match exit {
        Exit::Stop => Ok(()),
        Exit::Upgrade => Err(programs.begin_trial()),
    }
}

#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use crate::dns::fuzz as dns_query;
    pub use crate::registry::fuzz as registry_request;
}
