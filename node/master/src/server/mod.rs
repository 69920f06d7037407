//! What every master does, whether or not it leads: it votes, keeps a copy of the state, and sends
//! whoever comes to the leader.

mod enrol;
mod incoming;
mod lead;
mod peer_requests;
mod renewal;
mod role;

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use anyhow::{Context, anyhow};
use covey_base::disk;
use covey_link::{API_PORT, Listener, MASTER_PORT, PreAuthLimiter, Router, own_address};
use covey_transfer::{ArtifactStore, PayloadAcceptor, RateCap};
use tokio::sync::watch;

use self::role::{Role, Roles};
use crate::blob_store::BlobStore;
use crate::config::Config;
use crate::credentials::{Member, OwnCertificates};
use crate::disk_budget::DiskBudget;
use crate::metrics::{self, Leadership};
use crate::node::Node;
use crate::raft::{Election, OwnMaster, Peers, Replica};
use crate::store::{self, CLUSTER_META, ReadTables, Tails};
use crate::{bootstrap, http, os};

const LAST_TURN_WITHIN: Duration = Duration::from_secs(10);

struct Server {
    node: Arc<Node>,
    member: Mutex<Member>,
    election: Election,
    roles: Roles,
    /// Limits the connections that have shown no credentials yet.
    pre_auth: PreAuthLimiter,
    /// This channel has a receiver for as long as the thread of the leader's loop runs.
    loop_thread: watch::Sender<()>,
    /// Serves artifacts while this master does not lead.
    payload_acceptor: PayloadAcceptor,
}

pub(crate) async fn run(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    config.check()?;
    os::keep_heap_small();
    covey_base::filter_clock_jumps(os::uptime_ms);
    let _lock = disk::lock_folder(&config.data)?;
    let mut stop = std::pin::pin!(stop);
    let server = tokio::select! {
        started = start(config) => started?,
        () = &mut stop => return Ok(()),
    };
    let ended = tokio::select! {
        failure = run_until_failure(&server) => Err(failure),
        () = stop => Ok(()),
    };
    // The loop may be in the middle of a turn, and needs the runtime and the store until that ends.
    _ = tokio::time::timeout(LAST_TURN_WITHIN, server.loop_thread.closed()).await;
    _ = server.node.replica.raft.shutdown().await;
    ended
}

async fn start(config: Config) -> anyhow::Result<Arc<Server>> {
    let agents = Listener::bind(config.listen, MASTER_PORT)?;
    let api = Listener::bind(config.api, API_PORT)?;
    let scrapes = config.metrics.map(|it| Listener::bind(Some(it), 0)).transpose()?;
    let contact =
        bootstrap::advertise(config.advertise.as_deref(), agents.address(), api.address())
            .map_err(|error| anyhow!("--advertise: {error}"))?;
    let (member, storage) = bootstrap::open(&config, &contact).await?;

    let store = storage.state();
    let failed = |error| store::explain_failure(&config.data, error);
    let meta = store.get(CLUSTER_META, ()).map_err(|error| failed(error.into()))?;
    let certificates = OwnCertificates::new(&config, &member, meta.as_ref(), &contact)?;
    let number = member.number.context("this master has no number")?;
    let own = OwnMaster { number, name: member.name.clone(), contact };
    let peers = Arc::new(Peers::new(own, certificates.identity.clone(), store.clone()));
    let replica = Replica::start(storage, peers.clone()).await.map_err(failed)?;

    // The server needs the router, and the router the server. A link that comes in between is dropped.
    let slot = Arc::new(OnceLock::<Weak<Server>>::new());
    let shared_slot = slot.clone();
    let serve = move |link, origin| {
        let server = shared_slot.get().and_then(Weak::upgrade);
        async move {
            if let Some(server) = server {
                incoming::serve(&server, link, origin).await;
            }
        }
    };
    let own_api_address = own_address(api.address());
    let own_address = own_address(agents.address());
    let router = Router::open(agents, certificates.identity.clone(), serve)?;
    certificates.renew(&store, &router)?;
    router.open_api(api);

    let artifacts = ArtifactStore::open(
        config.data.join("artifacts"),
        config.artifacts,
        certificates.identity.clone(),
        own_address.clone(),
        RateCap::default(),
    );
    let payload_links = crate::artifacts::accept_links(artifacts.clone());
    let payload_acceptor =
        PayloadAcceptor::new(certificates.identity.clone(), None, payload_links.clone());
    let node = Arc::new(Node {
        artifacts,
        payload_links,
        uploads_lock: Default::default(),
        tails: Tails::open(&config.data.join(store::FOLDER).join("tails"), config.retention.jobs)?,
        blob_store: BlobStore::open(&config.data, config.files_bytes)?.into(),
        disk_budget: DiskBudget::default(),
        config,
        own_address,
        own_api_address,
        router,
        certificates,
        replica,
        peers,
        store,
    });
    let server = Arc::new(Server {
        member: member.into(),
        election: Election::new(node.replica.clone()),
        roles: Roles::new(node.router.clone()),
        pre_auth: PreAuthLimiter::new(
            http::MAX_ANONYMOUS.min(covey_base::file_limit() / 2) as usize
        ),
        loop_thread: watch::Sender::default(),
        payload_acceptor,
        node,
    });
    _ = slot.set(Arc::downgrade(&server));
    if let Some(listener) = scrapes {
        tokio::spawn(serve_metrics(Arc::downgrade(&server), listener));
    }
    Ok(server)
}

async fn run_until_failure(server: &Server) -> anyhow::Error {
    let node = &server.node;
    let store_failed = |error| store::explain_failure(&node.config.data, error);
    let mut dismissal = node.peers.dismissal.subscribe();
    tokio::select! {
        biased;
        Ok(reason) = dismissal.wait_for(Option::is_some) => {
            let mut member = server.member.lock().expect("no holder panics");
            member.dismissal.clone_from(&reason);
            match member.save() {
                Ok(()) => bootstrap::dismissed(reason.as_deref().unwrap_or_default()),
                Err(error) => error,
            }
        }
        fault = node.replica.keep_log_short() => store_failed(fault),
        Err(error) = lead::lead_when_elected(server) => store_failed(error),
        Err(error) = server.election.run() => store_failed(error),
        Err(error) = node.replica.reclaim_room() => store_failed(error),
        Err(error) = renewal::keep_files_current(server) => error,
        never = node.disk_budget.watch_own(node.name(), &node.config.data, &node.store, &node.blob_store, &node.artifacts) => match never {},
        never = node.blob_store.clone().keep_tidy() => match never {},
    }
}

async fn serve_metrics(server: Weak<Server>, listener: Listener) {
    let collect = move || {
        let server = server.upgrade();
        async move {
            let server = server?;
            let leadership = match server.roles.current() {
                Role::Leader(state) => Leadership::Leads(state.leader.clone()),
                Role::Follower { .. } => Leadership::Follows,
                Role::NoLeader => Leadership::NoLeader,
            };
            Some(metrics::collect(&server.node, leadership).await)
        }
    };
    covey_metrics::serve(listener, collect).await;
}
