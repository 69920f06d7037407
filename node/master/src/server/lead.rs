//! Starts and ends each lead. All that a lead builds is dropped at its end, and the next starts from the store.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use covey_pki::SecretKey;
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Server;
use super::role::{LeaderState, Role};
use crate::http;
use crate::leader::{self, Driver, Loaded};
use crate::node::Node;
use crate::store::{ADMIN_ID, MASTERS, ReadTables, USERS, UserRecord};
use crate::workers::{self, Rollup};

const POLL_EVERY: Duration = Duration::from_millis(50);

/// A task gives an error if the lead must end with it.
type LeaderTasks = JoinSet<Option<anyhow::Error>>;

/// Keeps this master's role in step with Raft. It fails only if the store does.
pub(super) async fn lead_when_elected(server: &Server) -> anyhow::Result<Infallible> {
    loop {
        if let Some(term) = server.election.own_term() {
            server.roles.set(Role::NoLeader);
            let deposed = async {
                while server.election.own_term() == Some(term) {
                    sleep(POLL_EVERY).await;
                }
            };
            let mut tasks = LeaderTasks::new();
            tokio::select! {
                led = lead(server, term, &mut tasks) => led?,
                () = deposed => {}
            }
            if server.roles.leader().is_some() {
                tracing::warn!("this master no longer leads");
            }
            server.roles.set(Role::NoLeader);
            // The next lead may be in the same term, and must see this one's last commit.
            tasks.shutdown().await;
        } else {
            let mut role = Role::NoLeader;
            if let Some(number) = server.election.other_leader()
                && let Some(record) = server.node.store.get(MASTERS, number)?
            {
                role = Role::Follower { number, address: record.contact.join };
            }
            server.roles.set(role);
        }
        sleep(POLL_EVERY).await;
    }
}

/// Returns when a commit fails. An error is the store's.
async fn lead(server: &Server, term: u64, tasks: &mut LeaderTasks) -> anyhow::Result<()> {
    let node = server.node.clone();
    // After a commit in its own term, a leader can read all that any leader has committed.
    if node.replica.commit(term, Vec::new()).await.is_err() {
        return Ok(());
    }
    if let Some(admin) = missing_admin(&node)?
        && node.replica.commit(term, vec![USERS.put(ADMIN_ID, &admin)]).await.is_err()
    {
        return Ok(());
    }

    let began = Instant::now();
    let loading = node.clone();
    let Loaded { driver, leader, control_acceptor, payload_acceptor, queues } =
        tokio::task::spawn_blocking(move || leader::load(loading)).await??;
    spawn_driver(tasks, server.loop_thread.subscribe(), driver, term);
    let rollup = Rollup::new(leader.clone(), node.store.clone());
    for worker in workers::all(&node, &leader, term, queues, rollup.clone()) {
        tasks.spawn(worker.map(|()| None));
    }
    let api = http::router(node, leader.clone(), rollup);
    server
        .roles
        .set(Role::Leader(LeaderState { leader, control_acceptor, payload_acceptor, api }.into()));
    tracing::info!(
        "this master leads, in term {term}, after {} ms of loading",
        began.elapsed().as_millis()
    );

    while let Some(ended) = tasks.join_next().await {
        if let Some(cause) = ended? {
            tracing::warn!("{cause:#}");
            break;
        }
    }
    Ok(())
}

/// A store of covey 0.1 has no users if its master was stopped before it first led.
fn missing_admin(node: &Node) -> anyhow::Result<Option<UserRecord>> {
    if node.store.get(USERS, ADMIN_ID)?.is_some() {
        return Ok(None);
    }
    let key = SecretKey::from_pem(&node.store.cluster_meta()?.admin_key)?;
    Ok(Some(UserRecord::admin(key.public().0.into())))
}

/// The loop gets a thread of its own. On one of the runtime's workers, a long turn could hold up every
/// timer and socket of the process, and so cost this master its lead. `running` is dropped after `driver`.
fn spawn_driver(tasks: &mut LeaderTasks, running: watch::Receiver<()>, driver: Driver, term: u64) {
    // A thread cannot be aborted. This task can, and the thread ends when it does.
    let (alive, aborted) = oneshot::channel::<()>();
    tasks.spawn(async move {
        let _alive = alive;
        std::future::pending().await
    });
    let runtime = tokio::runtime::Handle::current();
    tasks.spawn_blocking(move || {
        let _running = running;
        runtime.block_on(async {
            tokio::select! {
                biased;
                _ = aborted => None,
                failure = driver.run(term) => Some(failure),
            }
        })
    });
}
