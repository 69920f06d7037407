//! Keeps the API's uploads as artifacts, so that they outlast the master that took them.
//!
//! A push reads an upload from the leader's folder of files. A new leader fills that again from the artifacts, as it needs them.
//! No upload's record is inside another's: a change inside an uploaded folder makes a new artifact of the whole folder.

use covey_api::FileInfo;
use covey_master_core::request::{AdoptUpload, ForgetUploads, RecordUpload};
use covey_master_core::{ApiError, Caller, PutTarget};
use covey_report::{ProblemCode, Status};
use covey_transfer::{InstallJob, ReceiveJob, ReceiverEvent};
use tokio::sync::mpsc;
use tokio::task::block_in_place;

use super::publish::{Offered, Publisher};
use crate::blob_store::Staged;
use crate::leader::Leader;
use crate::node::Node;
use crate::store::{ARTIFACTS, ReadTables, UploadRecord};

/// One user's uploads.
pub(crate) struct Uploads<'a> {
    pub(crate) node: &'a Node,
    pub(crate) leader: &'a Leader,
    pub(crate) caller: &'a Caller,
}

impl Uploads<'_> {
    /// `detail` is for the audit log.
    pub(crate) async fn add(
        &self,
        path: &str,
        staged: Staged,
        detail: String,
    ) -> Result<(), ApiError> {
        let (user, ledger) = (self.caller.user.id, self.node.upload_ledger());
        let offered = match ledger.record_above(user, path)? {
            Some(_) => None,
            None => Some(self.replicate(path, staged.path()).await?),
        };
        let _lock = self.node.uploads_lock.lock().await;
        let Some(offered) =
            offered.filter(|_| ledger.record_above(user, path).is_ok_and(|it| it.is_none()))
        else {
            let folder = self
                .restore_above(path)
                .await?
                .ok_or_else(|| ApiError::conflict("its folder was removed meanwhile"))?;
            block_in_place(|| self.node.blob_store.place(user, path, staged))?;
            return self.store_again(folder, detail).await;
        };
        block_in_place(|| self.node.blob_store.place(user, path, staged))?;
        self.forget(ledger.records_at(user, path)?.into_iter().filter(|it| it.path != path))
            .await?;
        self.leader
            .ask(RecordUpload {
                caller: self.caller.clone(),
                path: path.into(),
                artifact: Some(offered.id()),
                detail,
            })
            .await
    }

    pub(crate) async fn remove(&self, path: &str) -> Result<FileInfo, ApiError> {
        let (user, _lock) = (self.caller.user.id, self.node.uploads_lock.lock().await);
        let (folder, records) =
            (self.restore_above(path).await?, self.node.upload_ledger().records_at(user, path)?);
        let removed = match block_in_place(|| self.node.blob_store.remove_upload(user, path)) {
            // This master has yet to need these files.
            Err(error) if error.code() == ProblemCode::NotFound && !records.is_empty() => {
                let size_of = |it: &UploadRecord| {
                    Some(self.node.store.get(ARTIFACTS, it.artifact?).ok()??.sealed.size_bytes)
                };
                FileInfo {
                    path: path.into(),
                    size_bytes: records.iter().filter_map(size_of).sum(),
                    blake3: None,
                }
            }
            removed => removed?,
        };
        self.forget(records).await?;
        match folder {
            Some(folder) if self.node.blob_store.find_upload(user, &folder.path).is_err() => {
                self.forget([folder]).await?
            }
            Some(folder) => self.store_again(folder, format!("removed the upload {path}")).await?,
            None => {}
        }
        Ok(removed)
    }

    /// Lists the files, but for any whose artifacts cannot be had.
    pub(crate) async fn list(&self) -> Result<Vec<FileInfo>, ApiError> {
        let (user, _lock) = (self.caller.user.id, self.node.uploads_lock.lock().await);
        for record in self.node.upload_ledger().records_at(user, "")? {
            _ = self.restore(&record).await;
        }
        Ok(block_in_place(|| self.node.blob_store.uploads(user)))
    }

    /// Fails unless this master has all of a file or a folder, or can get it.
    pub(crate) async fn make_complete(&self, path: &str) -> Result<(), ApiError> {
        let (user, _lock) = (self.caller.user.id, self.node.uploads_lock.lock().await);
        self.restore_above(path).await?;
        for record in self.node.upload_ledger().records_at(user, path)? {
            self.restore(&record).await?;
        }
        self.node.blob_store.find_upload(user, path).map(drop)
    }

    async fn replicate(&self, path: &str, files: std::path::PathBuf) -> Result<Offered, ApiError> {
        let publisher = Publisher::begin(
            self.node,
            self.leader,
            self.caller.clone(),
            PutTarget::Upload { path: path.into() },
        )
        .await?;
        publisher.replicate_local(files).await
    }

    /// If a changed folder cannot be stored, its old artifact goes too, so that no later leader pushes that.
    async fn store_again(
        &self,
        UploadRecord { user, path, .. }: UploadRecord,
        detail: String,
    ) -> Result<(), ApiError> {
        let offered = self.replicate(&path, self.node.blob_store.find_upload(user, &path)?).await;
        let artifact = offered.as_ref().ok().map(Offered::id);
        self.leader
            .ask(RecordUpload { caller: self.caller.clone(), path, artifact, detail })
            .await?;
        offered.map(drop)
    }

    async fn forget(
        &self,
        records: impl IntoIterator<Item = UploadRecord>,
    ) -> Result<(), ApiError> {
        let uploads = Vec::from_iter(records.into_iter().map(|it| (it.user, it.path)));
        if uploads.is_empty() { Ok(()) } else { self.leader.ask(ForgetUploads { uploads }).await }
    }

    /// Returns the uploaded folder that `path` is in, if there is one.
    async fn restore_above(&self, path: &str) -> Result<Option<UploadRecord>, ApiError> {
        let Some(folder) = self.node.upload_ledger().record_above(self.caller.user.id, path)?
        else {
            return Ok(None);
        };
        self.restore(&folder).await.map(|()| Some(folder))
    }

    async fn restore(&self, record: &UploadRecord) -> Result<(), ApiError> {
        let (Self { node, .. }, UploadRecord { user, path, master, .. }) = (self, record);
        if !node.upload_ledger().is_elsewhere(record) {
            return Ok(());
        }
        let lacking = |cause: &str| {
            let master = node.peers.name_of(*master);
            ApiError::conflict(format!(
                "{path:?} was uploaded to {master}, which no longer leads{cause}; upload it again, or delete it"
            ))
        };
        let artifact = record
            .artifact
            .map(|id| node.store.get(ARTIFACTS, id))
            .transpose()?
            .flatten()
            .ok_or_else(|| lacking(""))?;
        let (content, staged) =
            (artifact.sealed.content, node.blob_store.stage(artifact.sealed.size_bytes)?);
        let receive = ReceiveJob {
            dest: staged.path().to_string_lossy().into(),
            ..ReceiveJob::of_artifact(&content)
        };
        let (sender, mut ends) = mpsc::unbounded_channel();
        let report = move |event| {
            if let ReceiverEvent::Finished { outcome, .. } = event {
                _ = sender.send(outcome)
            }
        };
        let _install = covey_transfer::install(
            &node.artifacts,
            InstallJob { receive, content, is_prefetch: false, sync: None },
            report,
        )
        .map_err(ApiError::internal)?;
        let outcome = ends.recv().await.ok_or_else(ApiError::interrupted)?;
        if outcome.status != Status::Ok {
            return Err(lacking(&format!(", and {}", outcome.error.unwrap_or_default())));
        }
        block_in_place(|| node.blob_store.place(*user, path, staged))?;
        self.leader.ask(AdoptUpload { user: *user, path: path.clone() }).await
    }
}
