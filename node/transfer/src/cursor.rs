//! Reaches a manifest's entries on disk one name at a time, so that no symlink leads elsewhere.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use covey_chunking::{EntryId, Manifest};

use crate::os::{self, Folder};

/// Where a manifest's root is on disk: an open folder, and a name in it. The name is `.` for a
/// folder that a user has named.
pub(crate) struct RootEntry {
    pub(crate) folder: Folder,
    pub(crate) name: Vec<u8>,
    /// The device and inode that the root must have. Anything else of its name counts as missing.
    pub(crate) pinned: Option<(u64, u64)>,
    /// At a source, where the root's entries are, if the root only holds several sources together.
    pub(crate) members: Option<Members>,
}

/// Sources that are sent together.
pub(crate) struct Members {
    pub(crate) folders: Vec<(PathBuf, Folder)>,
    /// By the name that each is sent under.
    pub(crate) by_name: BTreeMap<Vec<u8>, Member>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Member {
    /// An index into [`Members::folders`].
    pub(crate) folder: usize,
    pub(crate) name: Vec<u8>,
}

impl RootEntry {
    pub(crate) fn new(folder: Folder, name: &[u8]) -> Self {
        Self { folder, name: name.into(), pinned: None, members: None }
    }

    fn check_root(&self, root: &File) -> io::Result<()> {
        match self.pinned {
            Some(id) if os::Stat::of(root)?.id != id => Err(ErrorKind::NotFound.into()),
            _ => Ok(()),
        }
    }
}

/// Keeps open the folders that lead to the last entry, since the next is usually near it.
pub(crate) struct Cursor<'a> {
    root_entry: &'a RootEntry,
    manifest: &'a Manifest,
    open: Vec<(EntryId, Folder)>,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(root_entry: &'a RootEntry, manifest: &'a Manifest) -> Self {
        Self { root_entry, manifest, open: Vec::new() }
    }

    /// The folder that an entry is in, and its name there.
    pub(crate) fn locate(&mut self, id: EntryId) -> io::Result<(&Folder, &'a [u8])> {
        let root_entry = self.root_entry;
        let manifest = self.manifest;
        match (id, &root_entry.members) {
            (0, _) => Ok((&root_entry.folder, &root_entry.name)),
            (_, Some(members)) if manifest.entry(id).parent == 0 => {
                let member = members.by_name.get(manifest.name(id)).ok_or(ErrorKind::NotFound)?;
                Ok((&members.folders[member.folder].1, &member.name))
            }
            _ => Ok((self.enter(manifest.entry(id).parent)?, manifest.name(id))),
        }
    }

    pub(crate) fn enter(&mut self, id: EntryId) -> io::Result<&Folder> {
        let manifest = self.manifest;
        while self.open.pop_if(|(open, _)| !(*open..manifest.after(*open)).contains(&id)).is_some()
        {
        }
        if self.open.last().is_none_or(|&(open, _)| open != id) {
            let (parent, name) = self.locate(id)?;
            let folder = parent.enter(name)?;
            if id == 0 {
                self.root_entry.check_root(folder.file())?;
            }
            self.open.push((id, folder));
        }
        Ok(&self.open.last().expect("it was just opened").1)
    }

    pub(crate) fn read(&mut self, id: EntryId) -> io::Result<File> {
        self.open_file(id, Folder::read)
    }

    pub(crate) fn open_file(
        &mut self,
        id: EntryId,
        open: fn(&Folder, &[u8]) -> io::Result<File>,
    ) -> io::Result<File> {
        let (folder, name) = self.locate(id)?;
        let file = open(folder, name)?;
        if id == 0 {
            self.root_entry.check_root(&file)?;
        }
        Ok(file)
    }

    pub(crate) fn stat(&mut self, id: EntryId) -> io::Result<Option<os::Stat>> {
        self.locate(id).and_then(|(folder, name)| folder.stat(name))
    }
}

/// Adds a name to a path from the root, whose own path is empty.
pub(crate) fn join(path: &[u8], name: &[u8]) -> Vec<u8> {
    if path.is_empty() { name.into() } else { [path, b"/", name].concat() }
}

/// An entry's path, for messages.
pub(crate) fn display_path(root: &Path, manifest: &Manifest, id: EntryId) -> PathBuf {
    if id == 0 { root.into() } else { root.join(os::name_of(&manifest.path(id))) }
}

/// Whether a name is one that staging takes. Such an entry is never sent, and never deleted.
pub(crate) fn is_staging(name: &[u8]) -> bool {
    let tag = name.strip_prefix(b".covey-").and_then(|rest| rest.strip_suffix(b".part"));
    tag.is_some_and(|tag| tag.len() == 16 && tag.iter().all(u8::is_ascii_hexdigit))
}

/// Returns the same text for any two names that a case-insensitive file system treats as one.
pub(crate) fn fold_case(name: &[u8]) -> String {
    let upper = |letter: char| Some(letter.to_uppercase()).filter(|it| it.len() == 1)?.next();
    String::from_utf8_lossy(name).chars().map(|letter| upper(letter).unwrap_or(letter)).collect()
}
