//! Reads what a listing needs of each entry in a source, but for what may be large: a symlink's target, a sparse
//! file's extents and the values of attributes. A large tree is shared among threads.

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use covey_chunking::{Filter, Special};

use super::{Purpose, edge_digest};
use crate::archive::Holder;
use crate::cursor::{is_staging, join};
use crate::os::{self, Folder, Stat, Type, acl};
use crate::parallel::map_shares;
use crate::runtime::MAX_WORKERS;

/// Less work than either of these takes less time than starting a thread does.
const MIN_NAMES_PER_THREAD: usize = 256;
const MIN_FOLDERS_PER_THREAD: usize = 4;
/// A folder with more names is not read ahead, since its own names are enough to share.
const MAX_NAMES_AHEAD: usize = 1024;

pub(super) struct Entry {
    pub(super) name: Vec<u8>,
    /// For one of several sources: its name in the manifest. That differs if a symlink was followed to it.
    pub(super) sent_as: Option<Vec<u8>>,
    /// The entry's status, or its folder's if the entry's own cannot be read.
    pub(super) stat: Stat,
    /// The mode that the entry is sent with.
    pub(super) mode: u16,
    /// Whether an archive needs any attribute of the entry.
    pub(super) has_attributes: bool,
    pub(super) content: io::Result<Content>,
}

impl Entry {
    pub(super) fn sent_name(&self) -> &[u8] {
        self.sent_as.as_ref().unwrap_or(&self.name)
    }
}

pub(super) enum Content {
    Folder,
    File {
        /// Zero in a push.
        edge_digest: u32,
    },
    Symlink,
    Special(Special),
}

pub(super) struct LookUp<'a> {
    filter: &'a Filter,
    purpose: Purpose,
    is_archive: bool,
    /// Whether the user is root, who need not be asked about each file.
    reads_everything: bool,
    cores: OnceLock<usize>,
}

impl<'a> LookUp<'a> {
    pub(super) fn new(filter: &'a Filter, is_archive: bool, purpose: Purpose) -> Self {
        let reads_everything = os::HAS_MODES && os::own_uid() == 0;
        Self { filter, purpose, is_archive, reads_everything, cores: OnceLock::new() }
    }

    /// The file or folder that a user has named.
    pub(super) fn root(&self, name: &[u8], file: &File, stat: Stat) -> io::Result<Entry> {
        let acl = if self.is_archive { None } else { os::attribute_of(file, acl::ACCESS)? };
        let mode = mode_without(acl, stat);
        let content =
            if stat.kind == Type::Folder { Content::Folder } else { self.open_file(file, stat) };
        Ok(Entry {
            name: name.into(),
            sent_as: None,
            stat,
            mode,
            has_attributes: self.is_archive,
            content: Ok(content),
        })
    }

    /// The entries with these names, in order, but for those that are filtered out or have gone. `path` leads from
    /// the root to `folder`.
    pub(super) fn entries(
        &self,
        folder: &Folder,
        path: &[u8],
        names: &[Vec<u8>],
    ) -> io::Result<Vec<Entry>> {
        let look_up = |names: &[_]| self.entries_on_this_thread(folder, path, names);
        let mut entries = Vec::with_capacity(names.len());
        for share in self.share(names, MIN_NAMES_PER_THREAD, look_up) {
            entries.extend(share?);
        }
        Ok(entries)
    }

    /// The entries of each of these subfolders. `None` for one that is large, or cannot be read.
    pub(super) fn read_ahead(
        &self,
        folder: &Folder,
        path: &[u8],
        subfolders: &[&[u8]],
    ) -> Vec<Option<Vec<Entry>>> {
        let read = |name: &&[u8]| {
            let inner = folder.enter(name).ok()?;
            let names = names(&inner, MAX_NAMES_AHEAD).ok()??;
            self.entries_on_this_thread(&inner, &join(path, name), &names).ok()
        };
        let read_all = |share: &[_]| Vec::from_iter(share.iter().map(read));
        self.share(subfolders, MIN_FOLDERS_PER_THREAD, read_all).into_iter().flatten().collect()
    }

    fn share<T: Sync, R: Send>(
        &self,
        items: &[T],
        least_each: usize,
        work: impl Fn(&[T]) -> R + Sync,
    ) -> Vec<R> {
        let threads = match items.len() / least_each {
            0 | 1 => 1,
            useful => useful.min(MAX_WORKERS).min(*self.cores.get_or_init(covey_base::core_count)),
        };
        map_shares(0..items.len() as u32, threads, |at| {
            work(&items[at.start as usize..at.end as usize])
        })
    }

    fn entries_on_this_thread(
        &self,
        folder: &Folder,
        path: &[u8],
        names: &[Vec<u8>],
    ) -> io::Result<Vec<Entry>> {
        let names = names.iter().filter(|name| !is_staging(name));
        names.filter_map(|name| self.entry(folder, &join(path, name), name).transpose()).collect()
    }

    /// What has gone since its name was read is left out. A push notices, by its folder's time.
    pub(super) fn entry(
        &self,
        folder: &Folder,
        path: &[u8],
        name: &[u8],
    ) -> io::Result<Option<Entry>> {
        let entry = |stat: Stat, content| Entry {
            name: name.into(),
            sent_as: None,
            stat,
            mode: stat.meta.mode,
            has_attributes: false,
            content,
        };
        let unreadable = |stat, error| Ok(Some(entry(stat, Err(error))));
        let stat = match folder.stat(name) {
            Ok(Some(stat)) if self.filter.takes(path, stat.kind == Type::Folder) => stat,
            Ok(_) => return Ok(None),
            // The entry's kind is unknown, so it is skipped only if the filter leaves out both kinds.
            Err(_) if [false, true].iter().all(|&it| !self.filter.takes(path, it)) => {
                return Ok(None);
            }
            Err(error) => return unreadable(Stat::of(folder.file())?, error),
        };
        let complete = || {
            let mut entry = entry(stat, self.content(folder, name, stat));
            if self.is_archive {
                entry.has_attributes = !Holder::Named(folder, name).keys()?.is_empty();
            } else if stat.meta.mode & 0o070 != 0 && matches!(stat.kind, Type::File | Type::Folder)
            {
                entry.mode = mode_without(os::attribute(folder, name, acl::ACCESS)?, stat);
            }
            io::Result::Ok(entry)
        };
        match complete() {
            Ok(entry) => Ok(Some(entry)),
            Err(error) => unreadable(stat, error),
        }
    }

    fn content(&self, folder: &Folder, name: &[u8], stat: Stat) -> io::Result<Content> {
        match stat.kind {
            Type::Folder => Ok(Content::Folder),
            Type::File if self.purpose.is_pull() => Ok(self.open_file(&folder.read(name)?, stat)),
            Type::File => {
                if !self.reads_everything {
                    folder.check_readable(name)?;
                }
                Ok(Content::File { edge_digest: 0 })
            }
            Type::Symlink => Ok(Content::Symlink),
            Type::Special(special) => Ok(Content::Special(special)),
        }
    }

    fn open_file(&self, file: &File, stat: Stat) -> Content {
        let edge_digest = match self.purpose {
            Purpose::Pull | Purpose::PullToStdout => edge_digest(file, stat.size_bytes),
            Purpose::Push | Purpose::LivePush => 0,
        };
        Content::File { edge_digest }
    }
}

/// A folder's names in order, or `None` if there are more than `most`.
pub(super) fn names(folder: &Folder, most: usize) -> io::Result<Option<Vec<Vec<u8>>>> {
    check_has_sizes(folder)?;
    folder.names_up_to(most)
}

pub(super) fn check_has_sizes(folder: &Folder) -> io::Result<()> {
    if folder.is_made_up() {
        return Err(io::Error::other("its files have no true size; send a copy of them"));
    }
    Ok(())
}

/// Where an ACL is not sent, its mask must not arrive as the rights of the entry's group.
fn mode_without(acl: Option<Vec<u8>>, stat: Stat) -> u16 {
    acl.map_or(stat.meta.mode, |acl| acl::mode_without(&acl, stat.meta.mode))
}
