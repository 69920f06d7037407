//! Removes what a destination has and its source does not.

use std::io::{self, ErrorKind};

use covey_chunking::{EntryId, Filter, Kind, Manifest};

use super::notices::Notices;
use super::{EXISTS, Landing};
use crate::os::{Folder, Type};
use crate::tree::is_staging;

/// Anyone may have made folders that nest deeper than a thread's stack allows.
const MAX_DEPTH: usize = 2 * Manifest::MAX_DEPTH;

/// Removes an entry and all that is in it. A symlink is removed, and never followed, and a mount
/// point is an error.
pub(super) fn remove_all(folder: &Folder, name: &[u8]) -> io::Result<()> {
    Remover { spares: &|_, _| false, spares_folders: false, notices: None, pretends: false }
        .remove(folder, name, &mut Vec::new(), 0)
        .map(drop)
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

struct Remover<'a> {
    /// Takes a path, and whether it is a folder's.
    spares: &'a dyn Fn(&[u8], bool) -> bool,
    spares_folders: bool,
    notices: Option<&'a mut Notices>,
    pretends: bool,
}

impl Remover<'_> {
    /// Says whether it is gone. `path` is its folder's.
    fn remove(
        &mut self,
        folder: &Folder,
        name: &[u8],
        path: &mut Vec<u8>,
        depth: usize,
    ) -> io::Result<bool> {
        let Some(stat) = folder.stat(name)? else { return Ok(true) };
        let (is_folder, parent_bytes) = (stat.kind == Type::Folder, path.len());
        path.extend(b"/".iter().filter(|_| parent_bytes > 0).chain(name));
        let mut gone = !(self.spares)(path, is_folder);
        if gone && is_folder {
            (depth < MAX_DEPTH)
                .then_some(())
                .ok_or(io::Error::other("its folders nest too deep"))?;
            if folder.is_mount(name)? {
                return Err(io::Error::other("it is a mount point"));
            }
            let inner = folder.enter(name)?;
            let mode = (!self.pretends).then(|| inner.unlock()).flatten();
            for name in inner.names()? {
                gone &= self.remove(&inner, &name, path, depth + 1)?;
            }
            gone &= !self.spares_folders;
            mode.filter(|_| !gone).map_or(Ok(()), |mode| inner.set_own_mode(mode))?;
        }
        if gone && !self.pretends {
            match if is_folder { folder.remove_folder(name) } else { folder.remove(name) } {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        let verb = if self.pretends { "would delete" } else { "deleted" };
        self.notices.iter_mut().filter(|_| gone).for_each(|notices| notices.add(verb, path, ""));
        path.truncate(parent_bytes);
        Ok(gone)
    }
}

impl Landing {
    /// For `--delete`, which spares what `filter` leaves out. Says whether there was anything.
    pub(super) fn remove_extras(
        &self,
        filter: &Filter,
        pretends: bool,
        notices: &mut Notices,
    ) -> anyhow::Result<bool> {
        let spares = |path: &[u8], is_folder| {
            !filter.takes(path, is_folder)
                || path.rsplit(|&byte| byte == b'/').next().is_some_and(is_staging)
        };
        let mut remover = Remover {
            spares: &spares,
            spares_folders: filter.picks_files(),
            notices: Some(notices),
            pretends,
        };
        let (manifest, mut dest) = (self.manifest(), self.at_dest());
        let is_old_folder = |&id: &EntryId| {
            self.is(id, EXISTS) && matches!(manifest.entry(id).kind, Kind::Folder { .. })
        };
        let before = remover.notices.as_ref().map(|notices| notices.count());
        for id in manifest.ids().filter(is_old_folder) {
            let mut path = manifest.path(id);
            let removed = dest.enter(id).and_then(|folder| {
                for (name, _) in
                    pair_up(manifest, id, folder.names()?).filter(|(_, entry)| entry.is_none())
                {
                    let mode = (!pretends).then(|| folder.unlock()).flatten();
                    remover.remove(folder, &name, &mut path, 0)?;
                    mode.map_or(Ok(()), |mode| folder.set_own_mode(mode))?;
                }
                Ok(())
            });
            let shown = || self.place.path.join(crate::os::name_of(&path));
            removed
                .map_err(|error| anyhow::anyhow!("cannot delete {}: {error}", shown().display()))?;
        }
        Ok(before != Some(notices.count()))
    }
}
