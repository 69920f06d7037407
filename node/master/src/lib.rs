//! The master: keeps the fleet's hosts and jobs, signs grants, and serves the API.

mod enrol;
mod files;
mod fleet;
mod founding;
mod http;
mod raft;
mod store;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::anyhow;
use covey_link::{API_PORT, Listener, MASTER_PORT, Principal, Protocol, disk};
use tokio::sync::mpsc;

use crate::files::Files;
use crate::fleet::Fleet;
use crate::raft::Replica;
use crate::store::Tails;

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
}

/// Runs a master until `stop` completes, or its store fails. It needs a multi-threaded runtime.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let name = config.name.clone().unwrap_or_else(covey_link::host_name);
    covey_hosts::check_name("master name", &name).map_err(anyhow::Error::msg)?;
    let _lock = disk::lock_folder(&config.data)?;
    let agents = Listener::bind(config.listen, MASTER_PORT)?;
    let api = Listener::bind(config.api, API_PORT)?;
    let advertised =
        founding::Advertised::new(config.advertise.as_deref(), agents.address(), api.address())
            .map_err(|error| anyhow!("--advertise: {error}"))?;

    let replica = Replica::open(&config.data.join("store"), FIRST_MASTER.into()).await?;
    let charter = founding::load_or_found(&replica).await?;
    founding::write_files(&config.data, &charter.authority, &advertised)?;
    let identity =
        Arc::new(charter.authority.new_identity(Principal::Master(FIRST_MASTER), &name)?);
    let tails = Tails::open(&config.data.join("store/tails"))?;
    let files = Files::open(config.data.join("files"))?;
    let (fleet, mailbox) =
        Fleet::load(replica.state(), tails.clone(), files.clone(), identity.clone(), &charter)?;
    tracing::info!(
        "master {name}: agents join at {}, the API is at https://{}",
        advertised.join,
        advertised.api[0]
    );

    let (link_events, links) = mpsc::channel(1024);
    let enrolments = mailbox.clone();
    tokio::spawn(agents.serve(&identity, move |link, from| {
        let (mailbox, link_events) = (enrolments.clone(), link_events.clone());
        async move {
            match link.protocol() {
                Some(Protocol::Control) => covey_relay::serve_host(link, link_events).await,
                Some(Protocol::Enrol) => enrol::serve(link, from, &mailbox).await,
                _ => {}
            }
        }
    })?);
    let router = http::router(http::Context {
        mailbox,
        state: replica.state(),
        tails,
        files,
        name,
        join: advertised.join,
    });
    tokio::spawn(api.serve_api(&charter.authority, &advertised.names, move |link, _| {
        http::serve(link, router.clone())
    })?);

    let ended = tokio::select! {
        failure = tokio::spawn(fleet.run(replica.clone(), links)) => Err(failure?),
        () = stop => Ok(()),
    };
    replica.shut_down().await;
    ended
}
