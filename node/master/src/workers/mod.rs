//! The tasks that run beside the leader's loop, and do what would keep it waiting.

mod gather;
mod journal_audit;
mod masters;
mod own_load;
mod own_transfers;
mod puts;
mod retention;
mod rollup;
mod stores;
mod webhook;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

pub(crate) use self::journal_audit::JournalAuditor;
pub(crate) use self::rollup::Rollup;
use crate::follow::EventSources;
use crate::leader::{Leader, WorkQueues};
use crate::node::Node;

/// Returns the workers of one lead. The caller runs them until the lead ends.
pub(crate) fn all(
    node: &Arc<Node>,
    leader: &Leader,
    term: u64,
    queues: WorkQueues,
    rollup: Rollup,
) -> Vec<BoxFuture<'static, ()>> {
    let auditor = JournalAuditor::new(leader.clone(), node.store.clone());
    let mut workers = vec![
        gather::run(EventSources::new(node, leader.clone()), queues.gather).boxed(),
        auditor.run(node.config.audit_journals_every).boxed(),
        masters::change_membership(node.clone(), leader.clone()).boxed(),
        masters::expose_disk_stalls(node.clone(), leader.clone(), term).boxed(),
        masters::fence_deposed(node.clone()).boxed(),
        masters::watch_disks(node.clone()).boxed(),
        own_load::run(node.router.clone(), leader.clone()).boxed(),
        own_transfers::run(node.clone(), leader.clone(), queues.own_transfers).boxed(),
        puts::run(node.clone(), leader.clone(), queues.puts).boxed(),
        stores::run(node.clone(), leader.clone(), queues.stores).boxed(),
        retention::run(node.clone(), leader.clone()).boxed(),
        rollup.run().boxed(),
    ];
    if let Some(target) = node.config.webhook.clone() {
        workers.push(webhook::run(target, leader.clone(), node.store.clone()).boxed());
    }
    workers
}
