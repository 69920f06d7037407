//! A daemon's data folder, and the small files in it.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use tempfile::{Builder, NamedTempFile};

use crate::os;

/// The lock file holds the process id of the last daemon to lock it.
const LOCK_FILE: &str = "lock";

/// Creates the folder if need be, and holds it against other daemons while the file stays open.
pub fn lock_folder(folder: &Path) -> anyhow::Result<File> {
    let open = || {
        os::create_data_folder(folder)?;
        let path = folder.join(LOCK_FILE);
        os::create_new(&path, 0o600).or_else(|error| match error.kind() {
            ErrorKind::AlreadyExists => File::options().write(true).open(path),
            _ => Err(error),
        })
    };
    let lock =
        open().with_context(|| format!("cannot use the data folder {}", folder.display()))?;
    match lock.try_lock() {
        Ok(()) => {
            // A full disk must not keep a daemon from starting.
            _ = lock.set_len(0).and_then(|()| writeln!(&lock, "{}", std::process::id()));
            Ok(lock)
        }
        Err(TryLockError::WouldBlock) => {
            bail!("another covey daemon is using the data folder {}", folder.display())
        }
        Err(error) => Err(error).with_context(|| format!("cannot lock {}", folder.display())),
    }
}

/// The process id of the daemon that is using a data folder.
#[cfg(unix)]
pub fn holder_of(folder: &Path) -> Option<u32> {
    let lock = File::open(folder.join(LOCK_FILE)).ok()?;
    let is_held = matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock));
    io::read_to_string(lock).ok().filter(|_| is_held)?.trim().parse().ok()
}

/// Makes sure of a folder that only its owner can enter.
pub fn create_private_folder(folder: &Path) -> anyhow::Result<()> {
    let created = os::create_data_folder(folder).and_then(|()| os::make_private(folder));
    created.with_context(|| format!("cannot create {}", folder.display()))
}

/// Replaces a file, durably and all at once, and gives it back open.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> anyhow::Result<File> {
    let write = || {
        let mut temporary = AtomicFile::of(path, mode)?;
        temporary.write_all(contents).and_then(|()| temporary.commit())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A temporary file that replaces another once it is whole. Dropping it removes it.
pub struct AtomicFile<'a> {
    path: &'a Path,
    file: NamedTempFile,
}

impl<'a> AtomicFile<'a> {
    pub fn of(path: &'a Path, mode: u32) -> io::Result<Self> {
        let file = Builder::new().make_in(folder_of(path), |new| os::create_new(new, mode))?;
        Ok(Self { path, file })
    }

    pub fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.as_file().write_all(bytes)
    }

    pub fn commit(self) -> io::Result<File> {
        self.file.as_file().sync_all()?;
        put_in_place(self.file, self.path)
    }
}

fn put_in_place<T>(mut temporary: NamedTempFile<T>, path: &Path) -> io::Result<T> {
    os::rename(temporary.path(), path, folder_of(path))?;
    temporary.disable_cleanup(true);
    Ok(temporary.into_file())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

/// Replaces a file that this user owns and has not made read-only, and keeps its mode and any symlink to it.
pub fn update_own(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let path = path.canonicalize()?;
    let mode = os::mode_if_own(&path.metadata()?).filter(|mode| mode & 0o200 != 0);
    replace(&path, contents, mode.context("it is not this user's to change")?).map(drop)
}

/// Makes or replaces a symlink, all at once.
pub fn relink(link: &Path, target: &Path) -> anyhow::Result<()> {
    let make = || {
        std::fs::create_dir_all(folder_of(link))?;
        put_in_place(Builder::new().make_in(folder_of(link), |new| os::symlink(target, new))?, link)
    };
    make().with_context(|| format!("cannot write {}", link.display()))
}

/// The target that [`relink`] was given.
pub fn read_link(link: &Path) -> io::Result<PathBuf> {
    os::read_link(link)
}

/// Reads a text file, or gives `None` if there is none.
pub fn read_if_present(path: &Path) -> anyhow::Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Reads a file of Covey's own. One from a newer version is named as that, whatever else it holds.
pub fn parse_toml<T: serde::de::DeserializeOwned>(
    text: &str,
    known_format: u32,
) -> anyhow::Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u32,
    }
    // The parser's own message quotes the line, which may be part of a key.
    let malformed = |error: toml::de::Error| {
        anyhow::anyhow!("it is damaged, or is another kind of file: {}", error.message())
    };
    let Versioned { format } = toml::from_str(text).map_err(malformed)?;
    anyhow::ensure!(format == known_format, "it has format {format}, from a newer covey");
    toml::from_str(text).map_err(malformed)
}
