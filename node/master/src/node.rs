//! The parts of a master that last as long as its process, whether or not it leads.

use std::sync::Arc;

use covey_link::Router;
use covey_transfer::{ArtifactStore, ReceiverInput};
use covey_types::JobId;
use tokio::sync::{Mutex, mpsc};

use crate::blob_store::{BlobStore, UploadLedger};
use crate::config::Config;
use crate::credentials::OwnCertificates;
use crate::disk_budget::DiskBudget;
use crate::raft::{Peers, Replica};
use crate::store::{Database, Tails};

pub(crate) struct Node {
    pub(crate) config: Config,
    /// The address at which this master reaches its own port for agents.
    pub(crate) own_address: String,
    /// The address at which this master reaches its own API, where a client's routes start.
    pub(crate) own_api_address: String,
    pub(crate) router: Arc<Router>,
    pub(crate) certificates: OwnCertificates,
    pub(crate) replica: Replica,
    pub(crate) peers: Arc<Peers>,
    /// What `replica` has applied.
    pub(crate) store: Database,
    pub(crate) tails: Tails,
    pub(crate) blob_store: Arc<BlobStore>,
    pub(crate) artifacts: ArtifactStore,
    /// Takes the payload links that are for `artifacts`.
    pub(crate) payload_links: mpsc::Sender<(JobId, ReceiverInput)>,
    /// Held while uploads are made again from their artifacts, or change places.
    pub(crate) uploads_lock: Mutex<()>,
    pub(crate) disk_budget: DiskBudget,
}

impl Node {
    pub(crate) fn name(&self) -> &str {
        &self.peers.own.name
    }

    pub(crate) fn upload_ledger(&self) -> UploadLedger<'_> {
        UploadLedger { store: &self.store, peers: &self.peers, blob_store: &self.blob_store }
    }
}
