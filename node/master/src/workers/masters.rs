//! What the leader does about the other masters.

use std::sync::Arc;
use std::time::Duration;

use covey_master_core::request::{ForgetMaster, Ping};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::leader::Leader;
use crate::node::Node;
use crate::raft::membership::{self, Step};

const MEMBERSHIP_STEP_EVERY: Duration = Duration::from_millis(200);
const STALL_CHECK_EVERY: Duration = Duration::from_millis(500);
const FENCE_EVERY: Duration = Duration::from_secs(3);
/// The old site may be far off.
const FENCE_TIMEOUT: Duration = Duration::from_secs(5);

/// Brings Raft's membership in line with the masters that the store names, one step at a time.
pub(super) async fn change_membership(node: Arc<Node>, leader: Leader) {
    loop {
        if let Err(error) = take_membership_step(&node, &leader).await {
            tracing::warn!("cannot change the cluster yet: {error:#}");
        }
        sleep(MEMBERSHIP_STEP_EVERY).await;
    }
}

async fn take_membership_step(node: &Node, leader: &Leader) -> anyhow::Result<()> {
    match membership::next_step(&node.replica)? {
        Step::None => {}
        Step::Change(change) => _ = node.replica.raft.change_membership(change, false).await?,
        Step::Forget(number) => leader.ask(ForgetMaster { number }).await?,
    }
    Ok(())
}

/// A disk that hangs may stop the leader's loop before it stops Raft, whose heartbeats would then keep the
/// others from electing. An empty commit makes Raft meet the disk too. If the loop is only busy, the
/// commit goes through and nothing changes.
pub(super) async fn expose_disk_stalls(node: Arc<Node>, leader: Leader, term: u64) {
    loop {
        sleep(STALL_CHECK_EVERY).await;
        if timeout(STALL_CHECK_EVERY, leader.ask(Ping {})).await.is_err() {
            _ = node.replica.commit(term, Vec::new()).await;
        }
    }
}

/// Keeps greeting the masters that a promotion has replaced. The greeting stops any that comes back.
pub(super) async fn fence_deposed(node: Arc<Node>) {
    let deposed = node.store.cluster_meta().map(|it| it.deposed).unwrap_or_default();
    if deposed.is_empty() {
        return;
    }
    loop {
        let mut greetings = Vec::new();
        for (number, address) in &deposed {
            greetings.push(timeout(FENCE_TIMEOUT, node.peers.dial(*number, address)));
        }
        join_all(greetings).await;
        sleep(FENCE_EVERY).await;
    }
}

pub(super) async fn watch_disks(node: Arc<Node>) {
    node.disk_budget.watch_others(&node.peers, &node.store).await;
}
