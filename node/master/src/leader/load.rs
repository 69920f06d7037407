//! Builds the core from the store at the start of a lead, with the loop and the handle around it.

use std::sync::Arc;

use covey_flow::OutputWatcher;
use covey_master_core::{Config, Input, Loader, Master};
use covey_relay::Acceptor;
use covey_transfer::{Bridges, CacheLimits, PayloadAcceptor};
use covey_types::JobId;
use covey_wire::{Down, ToStore};
use tokio::sync::{mpsc, watch};

use super::driver::{Driver, Inboxes, Outputs};
use super::handle::Leader;
use super::links::ControlLinks;
use super::readers::Readers;
use super::signer::IdentitySigner;
use crate::node::Node;
use crate::store::{HOSTS, ReadTables, StoreError};

const MAX_QUEUED_MESSAGES: usize = 1024;
const HOSTS_PER_BATCH: usize = 1024;
const MAX_QUEUED_BATCHES: usize = 16;

pub(crate) struct Loaded {
    pub(crate) driver: Driver,
    pub(crate) leader: Leader,
    pub(crate) control_acceptor: Acceptor,
    pub(crate) payload_acceptor: PayloadAcceptor,
    pub(crate) queues: WorkQueues,
}

/// What the core leaves to workers. Each queue has a few entries at most for each job or artifact.
pub(crate) struct WorkQueues {
    pub(crate) gather: mpsc::UnboundedReceiver<GatherRequest>,
    /// The transfers whose source or sink is this master.
    pub(crate) own_transfers: mpsc::UnboundedReceiver<JobId>,
    /// The messages for this master as the target of a put.
    pub(crate) puts: mpsc::UnboundedReceiver<Down>,
    /// Each message is for the store of the master with that number.
    pub(crate) stores: mpsc::UnboundedReceiver<(u32, Box<ToStore>)>,
}

/// Asks for the results of a step's job, which has ended.
pub(crate) struct GatherRequest {
    pub(crate) flow: JobId,
    pub(crate) job: JobId,
    pub(crate) watcher: OutputWatcher,
}

/// Blocks for seconds in a large fleet. The store must show all that any leader has committed.
pub(crate) fn load(node: Arc<Node>) -> Result<Loaded, StoreError> {
    node.upload_ledger().remove_outdated_files()?;
    let core = load_core(&node)?;

    let (inbox, messages) = mpsc::channel(MAX_QUEUED_MESSAGES);
    let (urgent, urgent_inputs) = mpsc::unbounded_channel();
    let (gather, gather_queue) = mpsc::unbounded_channel();
    let (own_transfers, transfer_queue) = mpsc::unbounded_channel();
    let (puts, put_queue) = mpsc::unbounded_channel();
    let (stores, store_queue) = mpsc::unbounded_channel();
    let (links, control_acceptor, link_events) =
        ControlLinks::open(node.router.clone(), core.epoch());
    let bridges = open_bridges(&node, urgent.clone());
    let payload_acceptor = PayloadAcceptor::new(
        node.certificates.identity.clone(),
        Some(bridges.clone()),
        node.payload_links.clone(),
    );

    let outputs = Outputs {
        links,
        bridges,
        readers: Readers::new(urgent.clone()),
        directory: watch::Sender::default(),
        api_addresses: watch::Sender::default(),
        gather,
        own_transfers,
        puts,
        stores,
    };
    let leader = Leader {
        inbox,
        urgent,
        readers: outputs.readers.clone(),
        directory: outputs.directory.subscribe(),
        api_addresses: outputs.api_addresses.subscribe(),
    };
    let driver = Driver::new(node, core, Inboxes { messages, urgent_inputs, link_events }, outputs);
    let queues = WorkQueues {
        gather: gather_queue,
        own_transfers: transfer_queue,
        puts: put_queue,
        stores: store_queue,
    };
    Ok(Loaded { driver, leader, control_acceptor, payload_acceptor, queues })
}

fn load_core(node: &Node) -> Result<Master, StoreError> {
    let identity = node.certificates.identity.clone();
    let own = &node.peers.own;
    let config = Config {
        number: own.number,
        name: own.name.clone(),
        contact: own.contact.clone(),
        key: identity.key().public().0.into(),
        certificate_lifetime: node.certificates.lifetime,
        alert_after: node.config.alert_after.unwrap_or(Config::DEFAULT_ALERT_AFTER),
        has_webhook: node.config.webhook.is_some(),
        seed: covey_base::random(),
    };
    let mut loader =
        Loader::new(config, Arc::new(node.store.clone()), Box::new(IdentitySigner(identity)))?;
    // Decoding the hosts takes about as long as indexing them, and no job starts until both are done.
    std::thread::scope(|scope| {
        let (sender, batches) = std::sync::mpsc::sync_channel(MAX_QUEUED_BATCHES);
        scope.spawn(move || {
            let mut hosts = node.store.all(HOSTS);
            loop {
                let batch = Vec::from_iter(hosts.by_ref().take(HOSTS_PER_BATCH));
                if batch.is_empty() || sender.send(batch).is_err() {
                    return;
                }
            }
        });
        for host in batches.into_iter().flatten() {
            loader.add_host(host?);
        }
        Ok::<_, StoreError>(())
    })?;
    loader.finish(covey_base::now())
}

/// The master is the root zone's relay, and so may be a push's bridge.
fn open_bridges(node: &Node, urgent: mpsc::UnboundedSender<Box<Input>>) -> Bridges {
    let cache = CacheLimits::new(node.config.data.clone(), node.config.relay_cache_bytes);
    let emit = move |job, message| _ = urgent.send(Input::OwnBridge { job, message }.into());
    Bridges::new(node.certificates.identity.clone(), node.own_address.clone(), cache, emit)
}
