//! Which master has each upload. The files are not replicated, but this is. Without it, a master that
//! leads again would push an upload that has since been replaced, and a new one half of a folder.

use covey_base::unix_ms;
use covey_types::UnixMs;
use serde::{Deserialize, Serialize};

use super::{KEEP, files_in};
use crate::Failure;
use crate::cluster::Master;
use crate::store::{CLUSTER_META, Change, State, Table};

/// By the user, and the hash of the path.
const UPLOADS: Table<(u32, blake3::Hash), UploadRecord> = Table::new(b'D');

#[derive(Serialize, Deserialize)]
struct UploadRecord {
    user: u32,
    path: String,
    master: u32,
    uploaded_ms: UnixMs,
}

impl UploadRecord {
    fn key(&self) -> (u32, blake3::Hash) {
        key_of(self.user, &self.path)
    }

    fn has_expired(&self, now: UnixMs) -> bool {
        self.uploaded_ms + (KEEP.as_millis() as u64) < now
    }
}

fn key_of(user: u32, path: &str) -> (u32, blake3::Hash) {
    (user, blake3::hash(path.as_bytes()))
}

impl Master {
    pub(crate) fn record_upload(&self, user: u32, path: &str) -> Change {
        let (path, master) = (path.into(), self.peers.number);
        let record = UploadRecord { user, path, master, uploaded_ms: unix_ms() };
        UPLOADS.put(record.key(), &record)
    }

    /// Removes the records of a file or a folder, on whichever masters its files are.
    pub(crate) fn forget_uploads(&self, user: u32, path: &str) -> anyhow::Result<Vec<Change>> {
        Ok(self.uploads_at(user, path)?.iter().map(|it| UPLOADS.delete(it.key())).collect())
    }

    /// Fails unless this master has all of the file or folder.
    pub(crate) fn check_upload(&self, user: u32, path: &str) -> Result<(), Failure> {
        let now = unix_ms();
        let mut elsewhere = self.uploads_at(user, path)?;
        elsewhere.retain(|it| it.master != self.peers.number && !it.has_expired(now));
        match elsewhere.iter().min_by_key(|it| &it.path) {
            None => self.blob_store.find_upload(user, path).map(drop),
            Some(UploadRecord { path, master, .. }) => Err(Failure::Conflict(format!(
                "{path:?} was uploaded to {}, which no longer leads; upload it again, or delete it",
                self.peers.name_of(*master)
            ))),
        }
    }

    /// At the start of a lead, removes the uploads that have been replaced or deleted under other leaders.
    pub(crate) fn drop_stale_uploads(&self) -> anyhow::Result<()> {
        let (state, root) = (self.replica.state(), self.blob_store.root.join("uploads"));
        if state.get(CLUSTER_META, ())?.is_none_or(|cluster_meta| cluster_meta.last_master == 1) {
            return Ok(());
        }
        for file in files_in(&root) {
            let Some((Ok(user), path)) = file.path.split_once('/').map(|it| (it.0.parse(), it.1))
            else {
                continue;
            };
            let record = state.get(UPLOADS, key_of(user, path))?;
            if record.is_none_or(|it| it.master != self.peers.number)
                && let Err(error) =
                    self.blob_store.remove_with_empty_parents(&root.join(&file.path))
            {
                tracing::error!("cannot remove the outdated upload {path:?}: {error}");
            }
        }
        self.blob_store.recount();
        Ok(())
    }

    fn uploads_at(&self, user: u32, path: &str) -> anyhow::Result<Vec<UploadRecord>> {
        let (state, path) = (self.replica.state(), path.trim_end_matches('/'));
        let is_inside = |record: &UploadRecord| {
            record
                .path
                .strip_prefix(path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let records = state.rows_of(UPLOADS, user, [0; 32].into());
        records.filter(|record| record.as_ref().map_or(true, is_inside)).collect()
    }
}

/// The changes that forget the uploads whose day is over.
pub(crate) fn expired_uploads(state: &State, now: UnixMs) -> anyhow::Result<Vec<Change>> {
    let records = state.all(UPLOADS).collect::<anyhow::Result<Vec<_>>>()?;
    Ok(records.iter().filter(|it| it.has_expired(now)).map(|it| UPLOADS.delete(it.key())).collect())
}
