//! An artifact's upload, which stays on the disk when its request breaks off, so that another can go on with it.

use std::fs::{File, TryLockError};
use std::io::{Seek, SeekFrom};
use std::path::PathBuf;

use covey_master_core::ApiError;

use super::{BlobStore, Upload, cannot_store};

pub(super) const FOLDER: &str = "partial";

/// One user's upload of one version.
pub(crate) struct Resumable<'a> {
    pub(crate) blob_store: &'a BlobStore,
    pub(crate) user: u32,
    pub(crate) reference: &'a str,
}

impl Resumable<'_> {
    pub(crate) fn received_bytes(&self) -> Result<u64, ApiError> {
        Ok(self.path()?.metadata().map_or(0, |it| it.len()))
    }

    /// Anything that has come after `offset` is dropped.
    pub(crate) fn open_at(&self, offset: u64) -> Result<Upload, ApiError> {
        let path = self.path()?;
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(cannot_store)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => ApiError::conflict(format!(
                "another request of yours is still uploading {}",
                self.reference
            )),
            TryLockError::Error(error) => cannot_store(error),
        })?;
        let received_bytes = self.received_bytes()?;
        if offset > received_bytes {
            return Err(ApiError::conflict(format!(
                "this master has only the first {received_bytes} bytes of the upload; go on from there"
            )));
        }
        file.set_len(offset).and_then(|()| file.seek(SeekFrom::End(0))).map_err(cannot_store)?;
        self.blob_store.recount();
        Ok(Upload {
            file,
            path,
            size_bytes: offset,
            resumed_at: offset,
            staged: self.blob_store.stage(0)?,
        })
    }

    /// Remembers the hash that a part has declared for the whole, and returns the one that holds. Call it after [`Self::open_at`].
    pub(crate) fn declared_hash(
        &self,
        offset: u64,
        given: Option<String>,
    ) -> Result<Option<String>, ApiError> {
        let path = self.path()?.with_extension("blake3");
        match &given {
            Some(hash) => std::fs::write(
                &path,
                hash.chars().take(2 * blake3::OUT_LEN + 1).collect::<String>(),
            )
            .map_err(cannot_store)?,
            None if offset == 0 => _ = std::fs::remove_file(&path),
            None => return Ok(std::fs::read_to_string(&path).ok()),
        }
        Ok(given)
    }

    fn path(&self) -> Result<PathBuf, ApiError> {
        Ok(self.blob_store.make_folder(FOLDER)?.join(format!(
            "{}-{}",
            self.user,
            blake3::hash(self.reference.as_bytes())
        )))
    }
}
