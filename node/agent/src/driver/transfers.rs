//! What all of a host's transfers share: its identity and rate cap, its staging, its artifacts, and a relay's bridges.

use std::path::PathBuf;
use std::sync::Arc;

use covey_agent_core::{Input, Prepared};
use covey_pki::Identity;
use covey_transfer::{
    ArtifactStore, Bridges, CacheLimits, CommitHistory, HashIndex, RateCap, RunAs,
};
use covey_types::JobId;
use covey_wire::ToEndpoint;

use super::EventSender;
use crate::staging_gc::{Staging, StagingGc};
use crate::upgrade::Programs;
use crate::{Config, os};

const HISTORY_FOLDER: &str = "commits";
const HASH_INDEX_FOLDER: &str = "hash-index";
const ARTIFACTS_FOLDER: &str = "artifacts";
const SYNCS_FOLDER: &str = "syncs";

pub(crate) struct Transfers {
    pub(super) identity: Arc<Identity>,
    pub(super) cap: RateCap,
    pub(super) hash_index: HashIndex,
    pub(crate) artifacts: ArtifactStore,
    pub(crate) events: EventSender,
    /// Where the agent reaches its own port, at which its routes to other zones start.
    pub(super) own_address: String,
    pub(super) programs: Programs,
    data: PathBuf,
    workdir: Option<PathBuf>,
    history: CommitHistory,
    staging_gc: StagingGc,
    bridges: Bridges,
}

impl Transfers {
    pub(super) fn open(
        config: &Config,
        identity: Arc<Identity>,
        own_address: String,
        events: EventSender,
    ) -> anyhow::Result<Self> {
        let cache = CacheLimits::new(config.data.clone(), config.relay_cache_bytes);
        let bridge_events = events.clone();
        let bridges =
            Bridges::new(identity.clone(), own_address.clone(), cache, move |job, message| {
                bridge_events.input(Input::Bridge { job, message });
            });
        let cap = RateCap::new(config.bytes_per_second);
        let artifacts = ArtifactStore::open(
            config.data.join(ARTIFACTS_FOLDER),
            config.artifacts,
            identity.clone(),
            own_address.clone(),
            cap.clone(),
        );
        let store_events = events.clone();
        artifacts.report_to(move |message| store_events.input(Input::Store(message.into())));
        Ok(Self {
            identity,
            cap,
            artifacts,
            hash_index: HashIndex::open(config.data.join(HASH_INDEX_FOLDER)),
            events,
            own_address,
            programs: Programs::of(&config.data),
            data: config.data.clone(),
            workdir: config.workdir.clone(),
            history: CommitHistory::open(config.data.join(HISTORY_FOLDER))?,
            staging_gc: StagingGc::open(&config.data, config.staging_keep)?,
            bridges,
        })
    }

    pub(super) fn run_as<T>(&self, prepared: &Prepared<T>, user: &Option<String>) -> RunAs {
        let password = os::logon_password(&prepared.secrets);
        RunAs { user: user.clone(), password, workdir: self.workdir.clone() }
    }

    /// The install of an artifact for an instance of a workload. The caller gives it its destination.
    #[cfg(target_os = "linux")]
    pub(crate) fn unpacking(
        &self,
        id: JobId,
        content: covey_spec::ArtifactContent,
        user: Option<String>,
    ) -> covey_transfer::InstallJob {
        let receive = covey_transfer::ReceiveJob {
            id,
            descriptor: content.shape.clone(),
            source_key: covey_pki::PublicKey(*content.signer),
            payload_key: Some(content.payload_key),
            is_pull: false,
            archive: false,
            has_window: false,
            to_stdout: false,
            run_as: RunAs { user, password: None, workdir: None },
            dest: String::new(),
            write_options: Default::default(),
            filter: Default::default(),
            limit: None,
            idle_limit: std::time::Duration::MAX,
            bytes_per_second: None,
            cap: self.cap.clone(),
            history: CommitHistory::default(),
            hash_index: HashIndex::default(),
        };
        covey_transfer::InstallJob { receive, content, is_prefetch: false, sync: None }
    }

    pub(super) fn spool_folder(&self, job: JobId) -> PathBuf {
        crate::spool::job_folder(&self.data, job)
    }

    /// Where the paths that each sync has written are remembered.
    pub(super) fn syncs_folder(&self) -> PathBuf {
        self.data.join(SYNCS_FOLDER)
    }

    pub(super) fn history(&self, epoch: u64) -> CommitHistory {
        self.history.in_epoch(epoch)
    }

    pub(super) fn bridges(&self) -> Bridges {
        self.bridges.clone()
    }

    pub(super) fn steer_bridge(&self, job: JobId, ticket: Vec<u8>, message: ToEndpoint) {
        self.bridges.handle(job, ticket, message);
    }

    pub(super) fn note_staging(&self, staging: &Staging) {
        self.staging_gc.note(staging);
    }

    /// Removes old records of commits, and staging that no transfer has resumed.
    pub(super) fn collect_garbage(&mut self) {
        self.history.prune();
        self.staging_gc.sweep();
    }
}
