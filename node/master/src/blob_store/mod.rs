//! The files that this master holds for callers who serve none: their uploads, and what they have pulled.
//! They go after a day. The keepers of artifacts have copies of the uploads.
//!
//! An upload has no symlink that leads out of it. What is pulled may hold a host's symlinks, so no job
//! reads from there, and no download follows one.

mod ledger;
mod partial;
mod unpack;

use std::convert::Infallible;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use covey_api::FileInfo;
use covey_base::disk;
use covey_master_core::ApiError;
use covey_report::ProblemCode;
use covey_types::{JobId, format_size};
use rustix::fs::{CWD, RenameFlags};
use tempfile::TempDir;

pub(crate) use self::ledger::UploadLedger;
pub(crate) use self::partial::Resumable;
use crate::os;

const DEFAULT_BYTES: u64 = 10_000_000_000;
const KEEP: Duration = Duration::from_secs(86_400);
const TIDY_EVERY: Duration = Duration::from_secs(60);
/// A file or a folder counts as at least this, so that empty ones are not free.
const LEAST_BYTES: u64 = 16 << 10;
const MAX_DEPTH: usize = 16;

pub(crate) struct BlobStore {
    root: PathBuf,
    most_bytes: u64,
    /// The bytes that may still be written. A writer takes from it first. It is counted anew from the
    /// disk each minute, and after a removal.
    room: Arc<AtomicU64>,
    /// What the store needs of the free disk.
    reserve_bytes: AtomicU64,
}

/// A file on its way in.
pub(crate) struct Upload {
    file: File,
    path: PathBuf,
    size_bytes: u64,
    /// How much of it an earlier request has brought.
    resumed_at: u64,
    /// The room for it. Unless it is resumable, it is in this folder too, and so goes when it is dropped.
    staged: Staged,
}

/// A place for a file or a folder that is not yet anyone's upload. All that is there goes when this is dropped.
pub(crate) struct Staged {
    folder: TempDir,
    name: String,
    reservation: Reservation,
}

/// What an upload's bytes are.
pub(crate) enum Contents<'a> {
    File { name: &'a str, mode: u32 },
    Tar,
}

/// Room that is given back when it is dropped.
struct Reservation {
    room: Arc<AtomicU64>,
    bytes: u64,
}

impl BlobStore {
    pub(crate) fn open(data: &Path, most_bytes: Option<u64>) -> anyhow::Result<Self> {
        let root = std::path::absolute(data.join("files"))?;
        let most_bytes = most_bytes.unwrap_or(DEFAULT_BYTES);
        let blob_store = Self { root, most_bytes, room: Arc::default(), reserve_bytes: 0.into() };
        _ = fs::remove_dir_all(blob_store.root.join("incoming"));
        blob_store.tidy();
        Ok(blob_store)
    }

    /// Leaves the store its reserve, beyond which the disk has `spare_bytes` free.
    pub(crate) fn keep_free(&self, reserve_bytes: u64, spare_bytes: u64) {
        self.reserve_bytes.store(reserve_bytes, Relaxed);
        self.room.fetch_min(spare_bytes, Relaxed);
    }

    pub(crate) async fn keep_tidy(self: Arc<Self>) -> Infallible {
        loop {
            tokio::time::sleep(TIDY_EVERY).await;
            let blob_store = self.clone();
            _ = tokio::task::spawn_blocking(move || blob_store.tidy()).await;
        }
    }

    pub(crate) fn stage(&self, size_bytes: u64) -> Result<Staged, ApiError> {
        let folder = tempfile::tempdir_in(self.make_folder("incoming")?).map_err(cannot_store)?;
        let mut reservation = Reservation { room: self.room.clone(), bytes: 0 };
        reservation.grow_to(size_bytes.max(LEAST_BYTES))?;
        Ok(Staged { folder, name: "upload".into(), reservation })
    }

    pub(crate) fn begin_upload(&self) -> Result<Upload, ApiError> {
        let staged = self.stage(0)?;
        let path = staged.folder.path().join("body");
        Ok(Upload {
            file: File::create_new(&path).map_err(cannot_store)?,
            path,
            size_bytes: 0,
            resumed_at: 0,
            staged,
        })
    }

    /// A folder takes the place of any at `path`, whole and at once, and a file that of any file.
    pub(crate) fn place(&self, user: u32, path: &str, mut staged: Staged) -> Result<(), ApiError> {
        check_path(path)?;
        let (new, place) = (staged.path(), self.uploads_of(user).join(path));
        let (is_folder, was_folder) =
            (new.is_dir(), place.symlink_metadata().is_ok_and(|it| it.is_dir()));
        let flags = match (is_folder, was_folder) {
            (true, true) => RenameFlags::EXCHANGE,
            (true, false) => RenameFlags::NOREPLACE,
            (false, _) => RenameFlags::empty(),
        };
        let replaced_bytes = cost_of(&place);
        os::make_folders(place.parent().expect("it is in a folder"))
            .and_then(|()| Ok(rustix::fs::renameat_with(CWD, &new, CWD, &place, flags)?))
            .map_err(|error| cannot_place(path, error))?;
        // The new upload keeps its room, and that of the one which it replaces is given back.
        staged.reservation.bytes = replaced_bytes;
        if is_folder {
            drop(staged);
            self.recount();
        }
        Ok(())
    }

    /// Finds an uploaded file or folder. A slash at the end of `path` is kept.
    pub(crate) fn find_upload(&self, user: u32, path: &str) -> Result<PathBuf, ApiError> {
        check_path(path.strip_suffix('/').unwrap_or(path))?;
        let missing = || {
            ApiError::not_found(format!(
                "you have uploaded no {path:?} to this master in the last day"
            ))
        };
        Some(self.uploads_of(user).join(path)).filter(|it| it.exists()).ok_or_else(missing)
    }

    pub(crate) fn remove_upload(&self, user: u32, path: &str) -> Result<FileInfo, ApiError> {
        let place = self.find_upload(user, path)?;
        let size_bytes = files_in(&place).iter().map(|it| it.size_bytes).sum();
        let removed = self.remove_with_empty_parents(&place);
        self.recount();
        removed.map_err(|error| ApiError::internal(format!("cannot remove it: {error}")))?;
        Ok(FileInfo { path: path.into(), size_bytes, blake3: None })
    }

    pub(crate) fn uploads(&self, user: u32) -> Vec<FileInfo> {
        files_in(&self.uploads_of(user))
    }

    pub(crate) fn make_pull_folder(&self, job: JobId) -> Result<PathBuf, ApiError> {
        self.make_folder(&format!("pulled/{job}"))
    }

    /// Returns the count of bytes that may still be written, for a pull to take from.
    pub(crate) fn room(&self) -> Arc<AtomicU64> {
        self.room.clone()
    }

    pub(crate) fn pulled(&self, job: JobId) -> Result<Vec<FileInfo>, ApiError> {
        self.find_pulled(job).map(|it| files_in(&it))
    }

    pub(crate) fn open_pulled(&self, job: JobId, path: &str) -> Result<File, ApiError> {
        let missing = || ApiError::not_found(format!("job {job} has pulled no file {path:?}"));
        let file = os::open_below(&self.find_pulled(job)?, path).map_err(|_| missing())?;
        if file.metadata().is_ok_and(|it| it.is_file()) { Ok(file) } else { Err(missing()) }
    }

    /// Removes a pull's files before their day is over.
    pub(crate) fn remove_pulled(&self, job: JobId) -> Result<(), ApiError> {
        let removed = fs::remove_dir_all(self.find_pulled(job)?);
        self.recount();
        removed.map_err(|error| ApiError::internal(format!("cannot remove them: {error}")))
    }

    fn remove_with_empty_parents(&self, upload: &Path) -> io::Result<()> {
        if upload.is_dir() { fs::remove_dir_all(upload) } else { fs::remove_file(upload) }?;
        let uploads = self.root.join("uploads");
        _ = upload.ancestors().skip(1).take_while(|it| *it != uploads).try_for_each(fs::remove_dir);
        Ok(())
    }

    fn find_pulled(&self, job: JobId) -> Result<PathBuf, ApiError> {
        let missing = || {
            ApiError::not_found(format!(
                "this master has no files of job {job}; it keeps those of a pull with on_master, for a day"
            ))
        };
        Some(self.root.join("pulled").join(job.to_string()))
            .filter(|it| it.is_dir())
            .ok_or_else(missing)
    }

    fn uploads_of(&self, user: u32) -> PathBuf {
        self.root.join("uploads").join(user.to_string())
    }

    fn make_folder(&self, name: &str) -> Result<PathBuf, ApiError> {
        let folder = self.root.join(name);
        disk::create_private_folder(&self.root).map_err(ApiError::internal)?;
        disk::create_private_folder(&folder).map_err(ApiError::internal)?;
        Ok(folder)
    }

    fn tidy(&self) {
        let now = std::time::UNIX_EPOCH + Duration::from_millis(covey_base::wall_time().as_ms());
        let is_old = |path: &Path| {
            path.symlink_metadata()
                .and_then(|it| it.modified())
                .is_ok_and(|modified| now.duration_since(modified).is_ok_and(|age| age > KEEP))
        };
        let uploads = self.root.join("uploads");
        for path in leaves_in(&uploads).iter().filter(|it| is_old(it)) {
            _ = self.remove_with_empty_parents(path);
        }
        for path in leaves_in(&self.root.join(partial::FOLDER)).iter().filter(|it| is_old(it)) {
            _ = fs::remove_file(path);
        }
        let pulled = self.root.join("pulled").read_dir().into_iter().flatten().flatten();
        for folder in pulled.map(|it| it.path()).filter(|it| is_old(it)) {
            _ = fs::remove_dir_all(folder);
        }
        self.recount();
    }

    /// Counts the room afresh. The replicated store is left its reserve, and half of the free disk beyond that.
    fn recount(&self) {
        let space = self.root.parent().and_then(|it| covey_base::disk_space(it).ok());
        let room = self.most_bytes.saturating_sub(cost_of(&self.root));
        let free_bytes = space.map_or(u64::MAX, |it| it.free_bytes);
        let spare_bytes = free_bytes.saturating_sub(self.reserve_bytes.load(Relaxed));
        self.room.store(room.min(spare_bytes / 2), Relaxed);
    }
}

impl Upload {
    pub(crate) fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<(), ApiError> {
        self.size_bytes += bytes.len() as u64;
        self.staged.reservation.grow_to(self.size_bytes - self.resumed_at)?;
        self.file.write_all(bytes).map_err(cannot_store)
    }

    /// Also returns the size of the file or of the folder's files, and the BLAKE3 of the bytes that came.
    pub(crate) fn end(self, contents: Contents) -> Result<(Staged, u64, blake3::Hash), ApiError> {
        let Self { mut file, path, mut size_bytes, mut staged, .. } = self;
        let body = staged.folder.path().join("body");
        fs::rename(path, &body).and_then(|()| file.rewind()).map_err(cannot_store)?;
        let hash = blake3::Hasher::new().update_reader(&file).map_err(cannot_store)?.finalize();
        match contents {
            Contents::File { name, mode } => {
                staged.name = name.into();
                os::set_upload_mode(&body, mode)
                    .and_then(|()| file.sync_all())
                    .and_then(|()| fs::rename(&body, staged.path()))
                    .map_err(cannot_store)?;
            }
            Contents::Tar => {
                file.rewind()
                    .and_then(|()| os::make_folders(&staged.path()))
                    .map_err(cannot_store)?;
                size_bytes = unpack::unpack(&file, &staged.path(), &mut staged.reservation)?;
            }
        }
        Ok((staged, size_bytes, hash))
    }
}

impl Staged {
    pub(crate) fn path(&self) -> PathBuf {
        self.folder.path().join(&self.name)
    }
}

impl Reservation {
    fn grow_to(&mut self, bytes: u64) -> Result<(), ApiError> {
        let more = bytes.saturating_sub(self.bytes);
        self.room.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more)).map_err(|left| {
            ApiError::new(ProblemCode::NoSpace, format!(
                "the master has room for only {}; remove some files, make room on its disk, or raise its --files-size",
                format_size(left + self.bytes)
            ))
        })?;
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.room.fetch_add(self.bytes, Relaxed);
    }
}

fn cannot_store(error: io::Error) -> ApiError {
    ApiError::internal(format!("the master cannot store the file: {error}"))
}

fn cannot_place(path: &str, error: io::Error) -> ApiError {
    use io::ErrorKind::{AlreadyExists, IsADirectory, NotADirectory};
    match error.kind() {
        IsADirectory | NotADirectory | AlreadyExists => ApiError::conflict(format!(
            "{path:?} clashes with another upload, as a file and a folder"
        )),
        _ => cannot_store(error),
    }
}

/// Makes sure that a path can only lead down.
pub(crate) fn check_path(path: &str) -> Result<(), ApiError> {
    let is_name = |name: &str| {
        !matches!(name, "" | "." | "..") && name.len() <= 255 && !name.contains(char::is_control)
    };
    let is_sound =
        path.split('/').all(is_name) && path.split('/').count() <= MAX_DEPTH && path.len() <= 1024;
    if !is_sound {
        return Err(ApiError::invalid(format!(
            "the path {path:?} is not up to {MAX_DEPTH} plain names with / between them"
        )));
    }
    Ok(())
}

/// Returns the room that a file or a folder takes. The holes of a sparse file take none.
fn cost_of(path: &Path) -> u64 {
    walk(path).map(|(_, it)| os::disk_bytes(&it).max(LEAST_BYTES)).fold(0, u64::saturating_add)
}

/// The plain files at or below `root`, by their paths from there.
fn files_in(root: &Path) -> Vec<FileInfo> {
    let describe = |(path, it): (PathBuf, Metadata)| FileInfo {
        path: path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into(),
        size_bytes: it.len(),
        blake3: None,
    };
    walk(root).filter(|(_, it)| it.is_file()).map(describe).collect()
}

/// The files, symlinks and empty folders below `root`.
fn leaves_in(root: &Path) -> Vec<PathBuf> {
    let is_empty = |folder: &Path| folder.read_dir().is_ok_and(|mut it| it.next().is_none());
    walk(root)
        .skip(1)
        .filter(|(path, it)| !it.is_dir() || is_empty(path))
        .map(|(path, _)| path)
        .collect()
}

/// Yields `root` and all below it, and follows no symlink.
fn walk(root: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> {
    let mut unread = vec![root.to_owned()];
    let next = move || {
        let path = unread.pop()?;
        let metadata = path.symlink_metadata().ok();
        if metadata.as_ref().is_some_and(Metadata::is_dir) {
            unread.extend(path.read_dir().into_iter().flatten().flatten().map(|it| it.path()));
        }
        Some(metadata.map(|it| (path, it)))
    };
    std::iter::from_fn(next).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_takes_no_room_and_a_removal_leaves_nothing_even_beside_a_stalled_upload() {
        let data = tempfile::tempdir().unwrap();
        let blob_store = BlobStore::open(data.path(), Some(1 << 20)).unwrap();
        let upload = |path| {
            let mut upload = blob_store.begin_upload()?;
            upload.write(&[1; 600_000])?;
            blob_store.place(1, path, upload.end(Contents::File { name: "f", mode: 0o644 })?.0)
        };
        let _stalled = blob_store.begin_upload().unwrap();
        File::create(blob_store.make_folder("pulled").unwrap().join("hole"))
            .unwrap()
            .set_len(1 << 40)
            .unwrap();
        blob_store.tidy();
        upload("a/b/c").unwrap();
        assert_eq!(upload("d").unwrap_err().code(), ProblemCode::NoSpace);
        blob_store.remove_upload(1, "a/b/c").unwrap();
        upload("a").unwrap();
    }
}
