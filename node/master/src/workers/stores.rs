//! Carries messages between the core and each master's store of artifacts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use covey_master_core::Input;
use covey_wire::ToStore;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use crate::artifacts::exchange;
use crate::leader::Leader;
use crate::node::Node;
use crate::raft::{PeerRequest, ask};
use crate::store::{MASTERS, MasterRecord, ReadTables};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A master that has answered no heartbeat of Raft's for this long is out of touch.
const SILENT_AFTER: Duration = Duration::from_secs(3);

pub(super) async fn run(
    node: Arc<Node>,
    leader: Leader,
    mut orders: mpsc::UnboundedReceiver<(u32, Box<ToStore>)>,
) {
    let (own, reporting) = (node.peers.own.number, leader.clone());
    node.artifacts.report_to(move |message| {
        reporting.notify_at_once(Input::FromStore { master: own, message })
    });
    leader.notify_at_once(Input::StoreLink { master: own, is_open: true });
    let mut links = HashMap::<u32, mpsc::UnboundedSender<ToStore>>::new();
    let (mut tasks, mut looks) = (JoinSet::new(), tokio::time::interval(LOOK_EVERY));
    loop {
        tokio::select! {
            Some((master, message)) = orders.recv() => {
                if master == own {
                    block_in_place(|| node.artifacts.handle(*message));
                } else if let Some(link) = links.get(&master) {
                    _ = link.send(*message);
                }
            }
            Some(Ok(master)) = tasks.join_next() => drop(links.remove(&master)),
            _ = looks.tick() => {
                for master in node.store.all(MASTERS).flatten().filter(|it| node.peers.has_answered(it.number, SILENT_AFTER)) {
                    links.entry(master.number).or_insert_with(|| {
                        let (sender, orders) = mpsc::unbounded_channel();
                        tasks.spawn(serve_link(node.clone(), leader.clone(), master, orders));
                        sender
                    });
                }
            }
        }
    }
}

/// Returns the master's number when the link has ended.
async fn serve_link(
    node: Arc<Node>,
    leader: Leader,
    record: MasterRecord,
    orders: mpsc::UnboundedReceiver<ToStore>,
) -> u32 {
    let master = record.number;
    let serve = async {
        let mut link = node.peers.dial(master, &record.contact.join).await?;
        ask::<()>(&mut link, &PeerRequest::Store).await?;
        leader.notify_at_once(Input::StoreLink { master, is_open: true });
        exchange(link, orders, |message| {
            leader.notify_at_once(Input::FromStore { master, message })
        })
        .await
    };
    let falls_silent = async {
        while node.peers.has_answered(master, SILENT_AFTER) {
            sleep(LOOK_EVERY).await;
        }
    };
    tokio::select! {
        Err(error) = serve => tracing::debug!("the link to the store of {} has ended: {error:#}", record.name),
        () = falls_silent => {}
    }
    leader.notify_at_once(Input::StoreLink { master, is_open: false });
    master
}
