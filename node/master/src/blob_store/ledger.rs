//! Compares this master's uploads with the replicated record of which master has each.

use covey_base::wall_time;

use covey_types::Timestamp;

use super::{BlobStore, KEEP, leaves_in};
use crate::raft::Peers;
use crate::store::{Database, FIRST_MASTER, ReadTables, StoreError, UPLOADS, UploadRecord};

pub(crate) struct UploadLedger<'a> {
    pub(crate) store: &'a Database,
    pub(crate) peers: &'a Peers,
    pub(crate) blob_store: &'a BlobStore,
}

impl UploadLedger<'_> {
    /// Returns the records of a file, or of the files in a folder, whichever masters have them. An empty path stands for all.
    pub(crate) fn records_at(
        &self,
        user: u32,
        path: &str,
    ) -> Result<Vec<UploadRecord>, StoreError> {
        let path = path.trim_end_matches('/');
        let mut found = Vec::new();
        for record in self.store.rows_of(UPLOADS, user, [0; 32].into()) {
            let record = record?;
            if record
                .path
                .strip_prefix(path)
                .is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('/'))
            {
                found.push(record);
            }
        }
        Ok(found)
    }

    /// Returns the record of the uploaded folder that a path is in.
    pub(crate) fn record_above(
        &self,
        user: u32,
        path: &str,
    ) -> Result<Option<UploadRecord>, StoreError> {
        let Some((parent, _)) = path.trim_end_matches('/').rsplit_once('/') else {
            return Ok(None);
        };
        Ok(self.record_of(user, parent)?.filter(|it| !has_expired(it, wall_time())))
    }

    /// Whether an upload is still wanted, and its files are with another master.
    pub(crate) fn is_elsewhere(&self, record: &UploadRecord) -> bool {
        record.master != self.peers.own.number && !has_expired(record, wall_time())
    }

    /// Returns the records of the uploads whose day is over.
    pub(crate) fn expired(&self, now: Timestamp) -> Result<Vec<UploadRecord>, StoreError> {
        let mut records = self.store.all(UPLOADS).collect::<Result<Vec<_>, _>>()?;
        records.retain(|it| has_expired(it, now));
        Ok(records)
    }

    /// Removes the uploads that have been replaced or deleted under other leaders.
    pub(crate) fn remove_outdated_files(&self) -> Result<(), StoreError> {
        if self.store.cluster_meta()?.last_master == FIRST_MASTER {
            return Ok(());
        }
        let root = self.blob_store.root.join("uploads");
        for leaf in leaves_in(&root) {
            let name = leaf.strip_prefix(&root).unwrap_or(&leaf).to_string_lossy();
            let Some((user, path)) = name.split_once('/') else { continue };
            let Ok(user) = user.parse() else { continue };
            if self.record_of(user, path)?.is_none_or(|it| it.master != self.peers.own.number)
                && let Err(error) = self.blob_store.remove_with_empty_parents(&leaf)
            {
                tracing::error!("cannot remove the outdated upload {path:?}: {error}");
            }
        }
        self.blob_store.recount();
        Ok(())
    }

    /// Returns a file's own record, or else that of the tar in which it came.
    fn record_of(&self, user: u32, path: &str) -> Result<Option<UploadRecord>, StoreError> {
        let upwards = std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0));
        upwards
            .map(|path| self.store.get(UPLOADS, UploadRecord::key_of(user, path)))
            .find_map(Result::transpose)
            .transpose()
    }
}

fn has_expired(record: &UploadRecord, now: Timestamp) -> bool {
    record.uploaded_at + KEEP < now
}
