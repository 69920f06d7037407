//! Reaches a manifest's entries on disk one name at a time, so that no symlink leads elsewhere.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use covey_chunking::{EntryId, Manifest};

use crate::os::{self, Folder};

/// Where a manifest's root is. The name is `.` for a folder that a user has named.
pub(crate) struct Site {
    pub(crate) folder: Folder,
    pub(crate) name: Vec<u8>,
}

/// Keeps open the folders that lead to the last entry, since the next is usually near it.
pub(crate) struct Cursor<'a> {
    site: &'a Site,
    manifest: &'a Manifest,
    open: Vec<(EntryId, Folder)>,
    creates: bool,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(site: &'a Site, manifest: &'a Manifest) -> Self {
        Self { site, manifest, open: Vec::new(), creates: false }
    }

    /// It makes the folders that are missing.
    pub(crate) fn creating(self) -> Self {
        Self { creates: true, ..self }
    }

    /// The folder that an entry is in, and its name there.
    pub(crate) fn locate(&mut self, id: EntryId) -> io::Result<(&Folder, &'a [u8])> {
        let (site, manifest) = (self.site, self.manifest);
        match id {
            0 => Ok((&site.folder, &site.name)),
            _ => Ok((self.enter(manifest.entry(id).parent)?, manifest.name(id))),
        }
    }

    pub(crate) fn enter(&mut self, id: EntryId) -> io::Result<&Folder> {
        let (manifest, creates) = (self.manifest, self.creates);
        while self.open.pop_if(|(open, _)| !(*open..manifest.after(*open)).contains(&id)).is_some()
        {
        }
        if self.open.last().is_none_or(|&(open, _)| open != id) {
            let (parent, name) = self.locate(id)?;
            let folder = match parent.enter(name) {
                Err(error) if creates && error.kind() == ErrorKind::NotFound => {
                    // Another thread may have made it meanwhile.
                    let made = parent.create_folder(name);
                    parent.enter(name).map_err(|error| made.err().unwrap_or(error))?
                }
                entered => entered?,
            };
            self.open.push((id, folder));
        }
        Ok(&self.open.last().expect("it was just opened").1)
    }

    pub(crate) fn read(&mut self, id: EntryId) -> io::Result<std::fs::File> {
        self.locate(id).and_then(|(folder, name)| folder.read(name))
    }

    pub(crate) fn stat(&mut self, id: EntryId) -> io::Result<Option<os::Stat>> {
        self.locate(id).and_then(|(folder, name)| folder.stat(name))
    }
}

/// An entry's path, for messages.
pub(crate) fn shown(root: &Path, manifest: &Manifest, id: EntryId) -> PathBuf {
    if id == 0 { root.into() } else { root.join(os::name_of(&manifest.path(id))) }
}

/// Whether a name is one that staging takes. Such an entry is never sent, and never deleted.
pub(crate) fn is_staging(name: &[u8]) -> bool {
    let tag = name.strip_prefix(b".covey-").and_then(|rest| rest.strip_suffix(b".part"));
    tag.is_some_and(|tag| tag.len() == 16 && tag.iter().all(u8::is_ascii_hexdigit))
}

/// The same for any two names that a file system which ignores case takes for one.
pub(crate) fn fold_case(name: &[u8]) -> String {
    let upper = |letter: char| Some(letter.to_uppercase()).filter(|it| it.len() == 1)?.next();
    String::from_utf8_lossy(name).chars().map(|letter| upper(letter).unwrap_or(letter)).collect()
}
