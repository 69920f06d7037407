//! Where each sync has written on this host, so that no two undo each other's work, however their destinations are spelled.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::bail;
use covey_base::disk;
use covey_types::{JobId, cbor};
use serde::{Deserialize, Serialize};

pub struct SyncOnHost {
    pub key: JobId,
    /// The names of the host's other syncs, by their keys.
    pub others: BTreeMap<JobId, String>,
    /// Where syncs' paths are remembered.
    pub folder: PathBuf,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    path: String,
    /// The sync removes everything else that is there.
    clears: bool,
}

impl SyncOnHost {
    pub(super) fn claims_of_others(&self) -> impl Iterator<Item = (&str, Claim)> {
        self.others.iter().filter_map(|(&key, name)| Some((name.as_str(), self.claim_of(key)?)))
    }

    pub(super) fn record(&self, claim: &Claim) -> anyhow::Result<()> {
        if self.claim_of(self.key).as_ref() != Some(claim) {
            disk::create_private_folder(&self.folder)?;
            disk::replace(&self.file_of(self.key), &cbor::encode(claim), 0o600)?;
        }
        Ok(())
    }

    fn claim_of(&self, key: JobId) -> Option<Claim> {
        cbor::decode(&std::fs::read(self.file_of(key)).ok()?)
    }

    fn file_of(&self, key: JobId) -> PathBuf {
        self.folder.join(format!("{key}.dest"))
    }
}

impl Claim {
    pub(super) fn new(path: &Path, clears: bool) -> Self {
        Self { path: PathBuf::from_iter(path.components()).to_string_lossy().into(), clears }
    }

    pub(super) fn check_against(&self, others: &[(&str, Self)]) -> anyhow::Result<()> {
        let removes = |outer: &Self, inner: &Self| {
            outer.clears && Path::new(&inner.path).starts_with(&outer.path)
        };
        match others.iter().find(|(_, other)| {
            other.path == self.path || removes(self, other) || removes(other, self)
        }) {
            Some((name, other)) => {
                bail!("the sync {name} already keeps that destination, at {}", other.path)
            }
            None => Ok(()),
        }
    }
}
