//! Removes what a destination has and its source does not.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::anyhow;
use covey_chunking::{EntryId, Filter, Kind, Manifest};

use super::errors::stays_closed;
use super::location::Location;
use super::notices::Notices;
use super::{BLOCKED, Destination, EXISTS, LEFT_OUT, VANISHED};
use crate::cursor::{Cursor, fold_case, is_staging, join};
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

/// Each name in a folder on disk, with the entry that has it in the manifest's folder, if any does.
pub(super) fn pair_up(
    manifest: &Manifest,
    id: EntryId,
    names: Vec<Vec<u8>>,
) -> impl Iterator<Item = (Vec<u8>, Option<EntryId>)> {
    let mut children = manifest.children(id).peekable();
    names.into_iter().map(move |name| {
        while children.next_if(|&child| *manifest.name(child) < *name).is_some() {}
        let entry = children.next_if(|&child| *manifest.name(child) == *name);
        (name, entry)
    })
}

/// The names in a folder on disk that the manifest's folder lacks. Where the file system ignores case,
/// a file that was sent as `a` may be listed as `A`, and is not one of them.
fn extras(manifest: &Manifest, id: EntryId, folder: &Folder) -> io::Result<Vec<Vec<u8>>> {
    let (sent, mut extras): (Vec<_>, Vec<_>) =
        pair_up(manifest, id, folder.names()?).partition(|(_, entry)| entry.is_some());
    if !extras.is_empty() {
        let listed = HashSet::<_>::from_iter(sent.iter().filter_map(|(_, entry)| *entry));
        let unlisted = manifest.children(id).filter(|child| !listed.contains(child));
        let unlisted =
            unlisted.map(|child| (fold_case(manifest.name(child)), manifest.name(child)));
        let unlisted = HashMap::<_, _>::from_iter(unlisted);
        let opens = |name: &&[u8]| folder.stat(name).is_ok_and(|it| it.is_some());
        extras.retain(|(name, _)| !unlisted.get(&fold_case(name)).is_some_and(opens));
    }
    Ok(extras.into_iter().map(|(name, _)| name).collect())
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

struct Remover<'a, 'b> {
    /// Takes a path, and whether it is a folder's.
    spares: &'a dyn Fn(&[u8], bool) -> bool,
    spares_folders: bool,
    report: Report<'b>,
    has_removed: bool,
    removal: Removal,
    /// For a dry run: fail where this user would not be allowed to remove an entry.
    checks_access: bool,
}

impl<'a, 'b> Remover<'a, 'b> {
    fn new(spares: &'a dyn Fn(&[u8], bool) -> bool, removal: Removal, report: Report<'b>) -> Self {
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
    fn remove(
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
    fn remove_and_report(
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

impl Destination {
    /// Whether the folder that has this entry's name holds nothing but what a sync's earlier versions have left.
    pub(super) fn holds_only_stale(&self, id: EntryId, dest: &mut Cursor) -> io::Result<bool> {
        let Some(stale) = self.stale.as_ref().filter(|_| id > 0) else { return Ok(false) };
        let manifest = self.manifest();
        let (own_path, mut parent) = (manifest.path(id), manifest.path(manifest.entry(id).parent));
        let spares = |path: &[u8], _| path != own_path && !stale.contains(path);
        let (folder, name) = dest.locate(id)?;
        let mut remover = Remover::new(&spares, Removal::ListOnly, Report::Nothing);
        Ok(remover.remove(folder, name, &mut parent, 0)?.is_some())
    }

    /// Removes a sync's earlier versions of one file, which had other names in DEST. Returns whether there were any.
    pub(super) fn remove_stale_files(&self, notices: &mut Notices) -> anyhow::Result<bool> {
        let Location { root_entry, parent_path, is_file_name, .. } = &self.location;
        let mut remover =
            Remover::new(&|_, is_folder| is_folder, Removal::Delete, Report::Notices(notices));
        if self.manifest().is_one_file() && !is_file_name {
            for name in self.stale.iter().flatten().filter(|name| !name.contains(&b'/')) {
                remover.remove_and_report(&root_entry.folder, name, parent_path, Vec::new())?;
            }
        }
        Ok(remover.has_removed)
    }

    /// Names what must go because an entry of another kind takes its name.
    pub(super) fn name_blockers(&self, report: Report) -> anyhow::Result<()> {
        let manifest = self.manifest();
        let mut dest = self.at_dest();
        let mut remover = Remover::new(&|_, _| false, Removal::ListOnly, report);
        for id in manifest.ids().filter(|&id| self.is(id, BLOCKED) && !self.is(id, LEFT_OUT)) {
            let (folder, name) = dest.locate(id).map_err(|error| self.cannot_write(id, error))?;
            let parent = manifest.path(manifest.entry(id).parent);
            remover.remove_and_report(folder, name, &self.location.path, parent)?;
        }
        Ok(())
    }

    /// Removes the entries that the source lacks, except those that `filter` leaves out. Returns
    /// whether there were any.
    pub(super) fn remove_extras(
        &self,
        filter: &Filter,
        removal: Removal,
        report: Report,
    ) -> anyhow::Result<bool> {
        // With no filter, an extra folder goes whole, with any staging in it: an earlier job has been
        // superseded there, and a later one starts over.
        let spares = |path: &[u8], is_folder| {
            !filter.takes(path, is_folder)
                || self.stale.as_ref().is_some_and(|only| !only.contains(path))
                || (!filter.is_empty()
                    && path.rsplit(|&byte| byte == b'/').next().is_some_and(is_staging))
        };
        let mut remover = Remover {
            spares: &spares,
            spares_folders: filter.picks_files(),
            report,
            has_removed: false,
            removal,
            // An atomic switch succeeds even if the old folder cannot be removed afterwards.
            checks_access: self.is_dry_run()
                && !self.write_options.verify
                && !self.write_options.atomic,
        };
        let manifest = self.manifest();
        let mut dest = self.at_dest();
        let is_old_folder = |&id: &EntryId| {
            self.wanted().is_sent(id)
                && self.is(id, EXISTS)
                && matches!(manifest.entry(id).kind, Kind::Folder { .. })
        };
        for id in manifest.ids().filter(is_old_folder) {
            let failed = |error| anyhow!("cannot delete from {}: {error}", self.display_path(id));
            let listed =
                dest.enter(id).and_then(|folder| Ok((extras(manifest, id, folder)?, folder)));
            let (extras, folder) = match listed {
                // A host that shares the file system has switched first, and is removing the old folder.
                Err(error) if is_gone(&error) && self.write_options.atomic => continue,
                listed => listed.map_err(failed)?,
            };
            let vanished = manifest.children(id).filter(|&child| self.is(child, VANISHED));
            let vanished = vanished.map(|child| manifest.name(child).to_vec());
            for name in extras.into_iter().chain(vanished) {
                if is_staging(&name) {
                    continue;
                }
                let mode = if removal == Removal::Delete { folder.unlock() } else { None };
                let removed = remover.remove_and_report(
                    folder,
                    &name,
                    &self.location.path,
                    manifest.path(id),
                );
                mode.map_or(Ok(()), |mode| folder.set_own_mode(mode))
                    .map_err(failed)
                    .and(removed)?;
            }
        }
        Ok(remover.has_removed)
    }
}
