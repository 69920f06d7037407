//! A daemon's data folder, and the small files in it.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, bail};

use crate::os;

/// Creates the folder if need be, and holds it against other daemons while the file stays open.
pub fn lock_folder(folder: &Path) -> anyhow::Result<File> {
    let open = || {
        std::fs::create_dir_all(folder)?;
        os::private_options().write(true).create(true).truncate(false).open(folder.join("lock"))
    };
    let lock =
        open().with_context(|| format!("cannot use the data folder {}", folder.display()))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!("another covey daemon is using the data folder {}", folder.display())
        }
        Err(error) => Err(error).with_context(|| format!("cannot lock {}", folder.display())),
    }
}

/// Makes sure of a folder that only its owner can enter.
pub fn create_private_folder(folder: &Path) -> anyhow::Result<()> {
    let create = || {
        std::fs::create_dir_all(folder)?;
        os::set_mode(&File::open(folder)?, 0o700)
    };
    create().with_context(|| format!("cannot create {}", folder.display()))
}

/// Replaces a file, durably and all at once, and gives it back open.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> anyhow::Result<File> {
    let write = || {
        let folder = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        os::set_mode(file.as_file(), mode)?;
        file.as_file().sync_all()?;
        let file = file.persist(path)?;
        File::open(folder)?.sync_all()?;
        std::io::Result::Ok(file)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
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
        let folder = link.parent().unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        tempfile::Builder::new().make_in(folder, |new| os::symlink(target, new))?.persist(link)?;
        File::open(folder)?.sync_all()
    };
    make().with_context(|| format!("cannot write {}", link.display()))
}

/// Reads a text file, or gives `None` if there is none.
pub fn read_if_present(path: &Path) -> anyhow::Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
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
