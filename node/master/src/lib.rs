//! The master: keeps the fleet's hosts and jobs, signs grants, and serves the API.

mod certifier;
mod enrol;
mod files;
mod fleet;
mod founding;
mod http;
mod os;
mod raft;
mod reconcile;
mod store;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use covey_link::{API_PORT, Junction, Listener, MASTER_PORT, Protocol, disk, own_door};
use covey_relay::Doorway;
use covey_transfer::{Bridges, CacheLimits, Porter};
use futures_util::FutureExt;

use crate::certifier::Certifier;
use crate::files::Files;
use crate::fleet::{Fleet, Mailbox, Zones};
pub use crate::http::routes;
use crate::raft::Replica;
use crate::reconcile::Reconciler;
use crate::store::{TOPOLOGY, Tails};

/// The number of a fleet's first master.
const FIRST_MASTER: u32 = 1;

pub struct Config {
    pub data: PathBuf,
    pub name: Option<String>,
    /// Where agents connect.
    pub listen: Option<SocketAddr>,
    pub api: Option<SocketAddr>,
    /// The host name or IP that others should dial.
    pub advertise: Option<String>,
    /// The disk that pushes may use on their way between zones.
    pub relay_cache_bytes: Option<u64>,
    pub certificate_lifetime: Option<Duration>,
    /// Zero is never.
    pub reconcile_every: Option<Duration>,
}

/// Runs a master until `stop` completes, or its store fails. It needs a multi-threaded runtime.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let name = config.name.clone().unwrap_or_else(covey_link::host_name);
    covey_hosts::check_name("master name", &name).map_err(anyhow::Error::msg)?;
    os::keep_heap_small();
    let _lock = disk::lock_folder(&config.data)?;
    let agents = Listener::bind(config.listen, MASTER_PORT)?;
    let api = Listener::bind(config.api, API_PORT)?;
    let advertised =
        founding::Advertised::new(config.advertise.as_deref(), agents.address(), api.address())
            .map_err(|error| anyhow!("--advertise: {error}"))?;

    let replica = Replica::open(&config.data.join("store"), FIRST_MASTER.into()).await?;
    let charter = founding::load_or_found(&replica).await?;
    let admin = founding::write_files(&config.data, &charter.authority, &advertised)?;
    let mut certifier =
        Certifier::new(&charter.authority, (FIRST_MASTER, &name), &config, advertised.clone())?;
    let identity = certifier.identity.clone();
    let tails = Tails::open(&config.data.join("store/tails"))?;
    let files = Files::open(config.data.join("files"))?;
    let ((mailbox, calls), (doorway, links)) = (Mailbox::new(), Doorway::for_master());
    let reconciler = Reconciler { mailbox: mailbox.clone(), state: replica.state() };
    let directory = tokio::sync::watch::Sender::default();
    let router = http::router(http::Context {
        mailbox: mailbox.clone(),
        state: replica.state(),
        tails: tails.clone(),
        files: files.clone(),
        name: name.clone(),
        directory: directory.subscribe(),
        allowances: Default::default(),
        join: advertised.join.clone(),
    });
    let (inbox, runtime) = (mailbox.clone(), tokio::runtime::Handle::current());
    let tell = move |job, news| {
        let inbox = inbox.clone();
        runtime
            .spawn(async move { inbox.tell(move |fleet| fleet.hear_own_bridge(job, news)).await });
    };
    let cache = CacheLimits::new(config.data.clone(), config.relay_cache_bytes);
    let bridges = Bridges::new(identity.clone(), own_door(agents.address()), cache, tell);
    let porter = Porter::new(identity.clone(), bridges.clone(), None);
    let lobby = covey_link::Lobby::new(http::MAX_ANONYMOUS);
    let junction =
        Junction::open(agents, identity.clone(), move |link, origin| match link.protocol() {
            Some(Protocol::Control) => doorway.clone().serve(link).boxed(),
            Some(Protocol::Enrol) => {
                enrol::serve(link, origin.address, mailbox.clone(), lobby.clone()).boxed()
            }
            Some(Protocol::Payload) => porter.clone().serve(link, origin.address).boxed(),
            _ if origin.is_for_api => {
                http::serve(link, origin, router.clone(), lobby.clone()).boxed()
            }
            _ => async {}.boxed(),
        })?;
    certifier.renew(&charter.authority, &junction)?;
    junction.open_api(api);
    let record = replica.state().get(TOPOLOGY, ())?.unwrap_or_default();
    let zones = Zones::new(record, advertised.join.clone(), junction, bridges)?;
    let mut fleet = Fleet::load(replica.state(), tails, files, certifier, charter, zones, calls)?;
    fleet.load_users(directory, admin)?;
    tracing::info!(
        "master {name}: agents join at {}, the API is at https://{}",
        advertised.join,
        advertised.api[0]
    );

    tokio::spawn(reconciler.patrol(config.reconcile_every));
    let ended = tokio::select! {
        failure = tokio::spawn(fleet.run(replica.clone(), links)) => Err(failure?),
        () = stop => Ok(()),
    };
    replica.shut_down().await;
    ended
}
