//! Removes an entry and what is in it, or lists what would go.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::anyhow;
use covey_chunking::Manifest;

use super::errors::stays_closed;
use super::notices::Notices;
use crate::cursor::join;
use crate::os::{self, Folder, Type};

/// Anyone may have made folders that nest deeper than a thread's stack allows.
const MAX_DEPTH: usize = 2 * Manifest::MAX_DEPTH;
/// Another transfer may be staging inside a folder that is being removed, until it notices.
const MAX_PASSES: usize = 16;

/// Removes an entry and all that is in it. A symlink is removed, and never followed, and a mount
/// point is an error.
pub(super) fn remove_all(folder: &Folder, name: &[u8]) -> io::Result<()> {
    let mut remover = Remover::new(&|_, _| false, Removal::Delete, Report::Nothing);
    remover.remove_with_retries(folder, name, &mut Vec::new()).map(drop)
}

/// Like `rm -rf`, also for folders that their owner may not write in. It follows no symlink, and crosses no mount point.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    remove_all(&Folder::open(folder)?, name.as_encoded_bytes())
}

/// POSIX allows two errors for a folder that is not empty. XFS gives one, and ext4 the other.
pub(super) fn is_not_empty(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists)
}

/// On NFS, what another client has removed is stale.
pub(super) fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Removal {
    Delete,
    /// Only report what would be deleted.
    ListOnly,
}

/// Where removals are reported.
pub(super) enum Report<'a> {
    Nothing,
    /// A folder that goes whole gets one notice.
    Notices(&'a mut Notices),
    /// Every entry's path.
    Paths(&'a mut Vec<Vec<u8>>),
}

pub(super) struct Remover<'a, 'b> {
    /// Takes a path, and whether it is a folder's.
    spares: &'a dyn Fn(&[u8], bool) -> bool,
    pub(super) spares_folders: bool,
    report: Report<'b>,
    pub(super) has_removed: bool,
    removal: Removal,
    /// For a dry run: fail where this user would not be allowed to remove an entry.
    pub(super) checks_access: bool,
}

impl<'a, 'b> Remover<'a, 'b> {
    pub(super) fn new(
        spares: &'a dyn Fn(&[u8], bool) -> bool,
        removal: Removal,
        report: Report<'b>,
    ) -> Self {
        Self {
            spares,
            spares_folders: false,
            report,
            has_removed: false,
            removal,
            checks_access: false,
        }
    }

    /// Removes an entry. If it is gone, returns how many entries went, itself included. `path` is
    /// its folder's.
    pub(super) fn remove(
        &mut self,
        folder: &Folder,
        name: &[u8],
        path: &mut Vec<u8>,
        depth: usize,
    ) -> io::Result<Option<u64>> {
        let Some(stat) = folder.stat(name)? else { return Ok(Some(0)) };
        let is_folder = stat.kind == Type::Folder;
        let parent_bytes = path.len();
        if parent_bytes > 0 {
            path.push(b'/');
        }
        path.extend(name);
        let mut gone = !(self.spares)(path, is_folder);
        let mut inside = Vec::new();
        if gone && is_folder {
            if depth >= MAX_DEPTH {
                return Err(io::Error::other("its folders nest too deep"));
            }
            let open = || {
                if folder.is_mount(name)? {
                    return Err(io::Error::other("it is a mount point"));
                }
                let inner = folder.enter(name)?;
                let mode = if self.removal == Removal::Delete { inner.unlock() } else { None };
                Ok((inner.names()?, inner, mode))
            };
            let (names, inner, mode) = match open() {
                // A host that shares the file system has removed it first.
                Err(error) if is_gone(&error) => {
                    path.truncate(parent_bytes);
                    return Ok(Some(0));
                }
                opened => opened?,
            };
            for name in names {
                match self.remove(&inner, &name, path, depth + 1)? {
                    Some(count) => inside.push((name, count)),
                    None => gone = false,
                }
            }
            gone &= !self.spares_folders;
            if !gone && let Some(mode) = mode {
                inner.set_own_mode(mode)?;
            }
        }
        if !gone {
            for (name, count) in &inside {
                self.report(path, name, *count);
            }
        } else if self.checks_access && stays_closed(folder) {
            return Err(ErrorKind::PermissionDenied.into());
        } else if self.removal == Removal::Delete {
            match if is_folder { folder.remove_folder(name) } else { folder.remove(name) } {
                Err(error) if !is_gone(&error) => return Err(error),
                _ => {}
            }
        }
        self.has_removed |= gone;
        if gone && let Report::Paths(paths) = &mut self.report {
            paths.push(path.clone());
        }
        path.truncate(parent_bytes);
        Ok(gone.then(|| 1 + inside.iter().map(|(_, count)| count).sum::<u64>()))
    }

    /// Like [`Self::remove`], with retries, for a folder that another transfer may still be adding
    /// to.
    fn remove_with_retries(
        &mut self,
        folder: &Folder,
        name: &[u8],
        path: &mut Vec<u8>,
    ) -> io::Result<Option<u64>> {
        let parent_bytes = path.len();
        for _ in 1..MAX_PASSES {
            match self.remove(folder, name, path, 0) {
                Err(error) if is_not_empty(&error) => path.truncate(parent_bytes),
                removed => return removed,
            }
        }
        self.remove(folder, name, path, 0)
    }

    /// Like [`Self::remove_with_retries`], with a notice, and an error that names the place. `path` is
    /// from `root`.
    pub(super) fn remove_and_report(
        &mut self,
        folder: &Folder,
        name: &[u8],
        root: &Path,
        mut path: Vec<u8>,
    ) -> anyhow::Result<()> {
        let count = self.remove_with_retries(folder, name, &mut path).map_err(|error| {
            anyhow!("cannot delete {}: {error}", root.join(os::name_of(&path)).display())
        })?;
        self.report(&path, name, count.unwrap_or(0));
        Ok(())
    }

    fn report(&mut self, folder: &[u8], name: &[u8], count: u64) {
        let Report::Notices(notices) = &mut self.report else { return };
        let remark = match count {
            0 => return,
            1 => String::new(),
            2 => " and the entry in it".into(),
            _ => format!(" and the {} entries in it", count - 1),
        };
        notices.add("deleted", &join(folder, name), &remark);
    }
}
