//! The file beside the destination that pieces land in, and its commit.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, anyhow, bail};
use covey_chunking::{Layout, VerifiedPiece};
use covey_job::SourceFile;
use indicatif::DecimalBytes;
use serde::{Deserialize, Serialize};

use crate::feed::ReadAt;
use crate::os::{self, Folder};

/// Where a file is to land on this host, and as whom.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub run_as: Option<String>,
    /// Where a relative `dest` starts, in place of the user's home.
    pub workdir: Option<PathBuf>,
    /// A file, or a folder to put `name` in: one that exists, or ends with a slash.
    pub dest: String,
    pub name: String,
    /// Tells this transfer's staging file from every other's.
    pub tag: String,
}

impl Placement {
    /// Removes the staging file that a killed agent left. `true` shows that it never committed.
    pub fn discard(&self) -> bool {
        let discard = || {
            let (folder, _) = self.resolve(os::become_user(self.run_as.as_deref())?)?;
            anyhow::Ok(Folder::open(&folder)?.remove(&self.staging_name())?)
        };
        std::thread::scope(|scope| scope.spawn(discard).join().is_ok_and(|result| result.is_ok()))
    }

    /// The destination's folder and file name.
    fn resolve(&self, home: Option<PathBuf>) -> anyhow::Result<(PathBuf, PathBuf)> {
        let (base, dest) = match self.dest.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => (home, format!(".{rest}")),
            _ => (self.workdir.clone().or(home), self.dest.clone()),
        };
        let path = match Path::new(&dest).is_absolute() {
            true => PathBuf::from(&dest),
            false => {
                base.context("the user has no home folder; give an absolute path")?.join(&dest)
            }
        };
        let names_folder = matches!(dest.rsplit('/').next(), Some("" | "." | ".."));
        let path = PathBuf::from_iter(path.components());
        match (path.parent(), path.file_name()) {
            (Some(folder), Some(name)) if !names_folder && !path.is_dir() => {
                Ok((folder.into(), name.into()))
            }
            _ => Ok((path, self.name.clone().into())),
        }
    }

    fn staging_name(&self) -> String {
        format!(".covey-{}.part", self.tag)
    }
}

/// Every method must be called as the run-as user, so that the kernel decides access.
pub(crate) struct Staging {
    /// The destination, for messages.
    pub(crate) path: PathBuf,
    layout: Layout,
    folder: Folder,
    staging_name: String,
    final_name: PathBuf,
    /// Closed before the commit: a program cannot run while its file is open for writing.
    writer: RwLock<Option<File>>,
    reader: File,
    claimed: Box<[AtomicBool]>,
}

impl Staging {
    pub(crate) fn create(
        placement: &Placement,
        home: Option<PathBuf>,
        layout: Layout,
    ) -> anyhow::Result<Self> {
        let (folder_path, final_name) = placement.resolve(home)?;
        let path = folder_path.join(&final_name);
        let cannot_write = || format!("cannot write {}", path.display());
        check_replaceable(&path).with_context(cannot_write)?;
        create_folders(&folder_path).with_context(cannot_write)?;
        let folder = Folder::open(&folder_path).with_context(cannot_write)?;
        check_space(&folder, layout).with_context(cannot_write)?;

        let staging_name = placement.staging_name();
        let (writer, reader) = folder.create(&staging_name).with_context(cannot_write)?;
        let reserved = os::reserve(&writer, layout.size_bytes());
        let claimed = (0..layout.piece_count()).map(|_| AtomicBool::new(false)).collect();
        let writer = RwLock::new(Some(writer));
        let staging =
            Self { path, layout, folder, staging_name, final_name, writer, reader, claimed };
        reserved.map_err(|error| staging.write_failed(error))?;
        Ok(staging)
    }

    /// Writes a piece, unless another link got there first. Says whether it did.
    pub(crate) fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<bool> {
        let writer = self.writer.read().expect("no holder panics");
        let claim = |_: &&File| !self.claimed[piece.index() as usize].swap(true, Ordering::Relaxed);
        let Some(writer) = writer.as_ref().filter(claim) else { return Ok(false) };
        let offset = self.layout.offset(piece.index());
        os::write_at(writer, piece.bytes(), offset).map_err(|error| self.write_failed(error))?;
        Ok(true)
    }

    /// Gives the file its metadata, makes it durable and renames it over the destination.
    pub(crate) fn commit(&self, source: &SourceFile) -> anyhow::Result<()> {
        let commit = || {
            let writer = self.writer.write().expect("no holder panics").take();
            let writer = writer.ok_or_else(|| io::Error::other("the transfer was ended"))?;
            os::set_mode(&writer, source.mode)?;
            writer.set_modified(modified(source).ok_or(ErrorKind::InvalidInput)?)?;
            writer.sync_all()?;
            drop(writer);
            self.folder.rename(&self.staging_name, &self.final_name)
        };
        commit().map_err(|error| self.write_failed(error))
    }

    /// Removes the staging file, if the commit has not renamed it.
    pub(crate) fn discard(&self) {
        if let Err(error) = self.folder.remove(&self.staging_name)
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!("cannot remove the staging file for {}: {error}", self.path.display());
        }
    }

    fn write_failed(&self, error: io::Error) -> anyhow::Error {
        let error = match error.kind() {
            ErrorKind::StorageFull => {
                anyhow!(
                    "the disk filled up; the file needs {}",
                    DecimalBytes(self.layout.size_bytes())
                )
            }
            _ => error.into(),
        };
        error.context(format!("cannot write {}", self.path.display()))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.discard();
    }
}

impl ReadAt for Staging {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> anyhow::Result<()> {
        os::read_at(&self.reader, bytes, offset)
            .with_context(|| format!("cannot read back {}", self.path.display()))
    }
}

/// A rename would fail on a folder only after the whole transfer, and would replace a device.
fn check_replaceable(path: &Path) -> anyhow::Result<()> {
    match path.symlink_metadata() {
        Ok(old) if old.is_dir() => bail!("a folder has that name"),
        Ok(old) if !old.is_file() && !old.is_symlink() => bail!("it is a device, socket or FIFO"),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// Creates what is missing of a path, durably: the commit syncs only the last folder.
fn create_folders(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    std::fs::create_dir_all(path)?;
    let parents = path.ancestors().skip(1).take(missing);
    parents.filter_map(|parent| File::open(parent).ok()).try_for_each(|parent| parent.sync_all())
}

fn check_space(folder: &Folder, layout: Layout) -> anyhow::Result<()> {
    match folder.free_bytes() {
        Some(free) if free < layout.size_bytes() => {
            let (needed, free) = (DecimalBytes(layout.size_bytes()), DecimalBytes(free));
            bail!("not enough space: needs {needed}, {free} free")
        }
        _ => Ok(()),
    }
}

fn modified(source: &SourceFile) -> Option<std::time::SystemTime> {
    let seconds = Duration::from_secs(source.modified_seconds.unsigned_abs());
    let whole = match source.modified_seconds {
        0.. => UNIX_EPOCH.checked_add(seconds),
        _ => UNIX_EPOCH.checked_sub(seconds),
    };
    whole?.checked_add(Duration::from_nanos(source.modified_nanos.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_follows_rsyncs_rules() {
        let resolve = |dest: &str, workdir: Option<&str>| {
            let placement = Placement {
                run_as: None,
                workdir: workdir.map(Into::into),
                dest: dest.into(),
                name: "app.tar".into(),
                tag: String::new(),
            };
            let (folder, name) = placement.resolve(Some("/no/home".into())).unwrap();
            format!("{} {}", folder.display(), name.display())
        };
        assert_eq!(resolve("/no/such/", None), "/no/such app.tar");
        assert_eq!(resolve("/no/such/.", None), "/no/such app.tar");
        assert_eq!(resolve("/no/such", None), "/no such");
        assert_eq!(resolve("/tmp", None), "/tmp app.tar");
        assert_eq!(resolve("a/b", None), "/no/home/a b");
        assert_eq!(resolve("a/b", Some("/no/work")), "/no/work/a b");
        assert_eq!(resolve("~", Some("/no/work")), "/no/home app.tar");
        assert_eq!(resolve("~/b", Some("/no/work")), "/no/home b");
    }
}
