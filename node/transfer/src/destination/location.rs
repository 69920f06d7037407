//! Turns the paths that a user has given into open folders.
//!
//! Symlinks in those paths are followed, as they would be at a shell. A name that comes from the
//! source never is.

use std::io;
use std::path::{Component, Path, PathBuf, is_separator};

use anyhow::{Context, ensure};
use covey_chunking::{Filter, Manifest};
use covey_spec::WriteOptions;

use super::errors::NO_INODES;
use super::link_dest::find_snapshot;
use super::permissions::is_planted;
use crate::cursor::{RootEntry, is_staging};
use crate::os::{self, FileSystem, Folder, Stat, Type};
use crate::run_as::UserPaths;

/// Linux follows this many symlinks in one path.
const MAX_SYMLINKS: usize = 40;

pub(super) struct Location {
    /// Where the manifest's root lands.
    pub(super) path: PathBuf,
    /// `path`, with no symlink in it.
    pub(super) real: PathBuf,
    pub(super) root_entry: RootEntry,
    /// The path of the folder that holds the root.
    pub(super) parent_path: PathBuf,
    /// The root, or a folder on the way to it, is a stranger's in a folder where anyone may write.
    pub(super) is_in_planted: bool,
    /// The root is a folder that the user named and that was there, so its mode stays.
    pub(super) is_given: bool,
    /// The root is one file, and DEST is its name and not its folder.
    pub(super) is_file_name: bool,
    /// Only in a dry run: the folder for the root is missing, and `root_entry` is somewhere above it.
    pub(super) is_missing: bool,
    pub(super) basis: Option<RootEntry>,
}

/// Whether a root must be below a folder that only this user can enter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Privacy {
    Any,
    /// For an archive from a host that is not trusted, whose set-id programs and devices no other user may reach.
    Required,
}

impl Location {
    pub(super) fn find(
        user_paths: &UserPaths,
        dest: &str,
        manifest: &Manifest,
        write_options: &WriteOptions,
        privacy: Privacy,
    ) -> anyhow::Result<Self> {
        let given = user_paths.resolve(dest)?;
        let names_folder = matches!(dest.rsplit(is_separator).next(), Some("" | "." | ".." | "~"));
        let given = PathBuf::from_iter(given.components());
        let root = manifest.name(0);
        let followed =
            follow_symlinks(&given).with_context(|| format!("cannot write {}", given.display()))?;
        let is_file_name = manifest.is_one_file() && !names_folder && !given.is_dir();
        let path = if is_file_name || root.is_empty() {
            given
        } else {
            let name = os::name_of(root);
            os::check_name(root).with_context(|| format!("cannot write {}", name.display()))?;
            given.join(name)
        };
        let cannot_write = || format!("cannot write {}", path.display());
        if manifest.has_several_sources()
            && !write_options.dry_run
            && path.symlink_metadata().is_err()
        {
            create_folders(&path, privacy).with_context(cannot_write)?;
        }
        let is_there = root.is_empty() && path.symlink_metadata().is_ok();
        ensure!(!is_there || path.is_dir(), "{}: it is not a folder", cannot_write());

        let real = if is_there {
            path.canonicalize().with_context(cannot_write)?
        } else if is_file_name {
            followed
        } else {
            path.clone()
        };
        let is_given = is_there && !write_options.atomic;
        let (folder, name) = match (real.parent(), real.file_name()) {
            _ if is_given => (&*real, &b"."[..]),
            (Some(parent), Some(name)) => (parent, name.as_encoded_bytes()),
            _ => anyhow::bail!("{}: it has no folder above it", cannot_write()),
        };
        let is_missing = write_options.dry_run && !folder.exists();
        let nearest = folder.ancestors().find(|it| !is_missing || it.exists()).unwrap_or(folder);
        let opened = create_folders(nearest, privacy).and_then(|()| Folder::open(nearest));
        let root_entry = RootEntry::new(opened.with_context(cannot_write)?, name);
        let basis = write_options.basis.as_deref();
        let mut basis = basis.and_then(|glob| find_basis(user_paths, glob, &real, manifest));
        let parent_path = nearest.canonicalize().unwrap_or_else(|_| nearest.into());
        let real = if is_missing { real.clone() } else { parent_path.join(os::name_of(name)) };
        let plain = PathBuf::from_iter(real.components());
        if let Some(glob) = &write_options.link_dest {
            ensure!(
                !manifest.is_one_file(),
                "--link-dest needs a folder, and the source is a file"
            );
            basis = find_snapshot(user_paths, glob, &plain, !root.is_empty())?;
        }
        // The source chooses the mode of the root, unless that only holds several sources.
        let own_folder =
            plain.parent().filter(|_| !manifest.has_several_sources()).unwrap_or(&plain);
        if privacy == Privacy::Required && !own_folder.ancestors().any(is_private) {
            anyhow::bail!(
                "{}: a host's archive may hold set-id programs and devices, so it lands only below a folder that \
                 no other user can enter; run chmod 700 on {}, or pull into a new folder",
                cannot_write(),
                own_folder.display()
            );
        }
        let is_in_planted = plain.ancestors().any(is_planted_at);
        Ok(Self {
            path,
            real,
            root_entry,
            parent_path,
            is_in_planted,
            is_given,
            is_file_name,
            is_missing,
            basis,
        })
    }

    /// Fails if the root's folder has been moved. That folder stays open, so files would otherwise
    /// follow it to its new place.
    pub(super) fn check_unmoved(&self) -> anyhow::Result<()> {
        let id_of = |folder: &Folder| Stat::of(folder.file()).map(|stat| stat.id).ok();
        let now = Folder::open(&self.parent_path).ok();
        ensure!(
            now.as_ref().and_then(id_of) == id_of(&self.root_entry.folder),
            "cannot write {}: the folder {} was moved or removed during the transfer",
            self.path.display(),
            self.parent_path.display()
        );
        Ok(())
    }
}

/// The entry at a path, without following it, and its folder.
fn stat_with_folder(path: &Path) -> Option<(Stat, Stat)> {
    let folder = Folder::open(path.parent()?).ok()?;
    let entry = folder.stat(path.file_name()?.as_encoded_bytes()).ok()??;
    Some((entry, Stat::of(folder.file()).ok()?))
}

/// Where a folder has an ACL, the group's bits are its mask, so they also stand for the users that it names.
fn is_private(path: &Path) -> bool {
    let stat = Folder::open(path).and_then(|folder| Stat::of(folder.file()));
    stat.is_ok_and(|stat| stat.uid == os::own_uid() && stat.meta.mode & 0o011 == 0)
}

fn is_planted_at(path: &Path) -> bool {
    stat_with_folder(path).is_some_and(|(entry, folder)| is_planted(&entry, &folder, os::own_uid()))
}

/// Follows the symlinks at the end of a path, even to a file that is not there yet. The kernel does
/// not see them followed, so the rule of Linux's `protected_symlinks` is applied here.
fn follow_symlinks(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        let link = stat_with_folder(&path).filter(|(entry, _)| entry.kind == Type::Symlink);
        let Some((link, folder)) = link else { return Ok(path) };
        if is_planted(&link, &folder, os::own_uid()) {
            return Err(io::Error::other(format!(
                "{} is another user's symlink, in a folder where anyone may write; \
                 remove it, or name its target",
                path.display()
            )));
        }
        let target = path.read_link()?;
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("its symlinks form a loop"))
}

/// Creates what is missing of a path, durably: the commit syncs only the last folder.
fn create_folders(path: &Path, privacy: Privacy) -> io::Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    if missing == 0 {
        return Ok(());
    }
    let created = match privacy {
        Privacy::Any => std::fs::create_dir_all(path),
        Privacy::Required => os::create_private_folders(path),
    };
    if let Err(error) = created {
        let nearest = path.ancestors().find_map(|folder| Folder::open(folder).ok());
        let is_full = error.kind() == io::ErrorKind::StorageFull;
        if is_full && nearest.is_some_and(|folder| folder.is_out_of_inodes()) {
            return Err(io::Error::new(io::ErrorKind::StorageFull, NO_INODES));
        }
        return Err(error);
    }
    for parent in path.ancestors().skip(1).take(missing) {
        if !Folder::open(parent).map_or(Ok(false), |parent| parent.sync())? {
            FileSystem::of(Folder::open(path)?.read(b".")?).sync()?;
        }
    }
    Ok(())
}

/// The paths that match. A bare name is also looked for beside `dest`.
pub(super) fn expand_near(user_paths: &UserPaths, glob: &str, dest: &Path) -> Vec<PathBuf> {
    let beside =
        dest.parent().filter(|_| !glob.trim_end_matches(is_separator).contains(is_separator));
    let mut found = Vec::from_iter(beside.into_iter().flat_map(|it| expand(it, Path::new(glob))));
    found.extend(
        user_paths.resolve_pattern(glob).into_iter().flat_map(|it| expand(Path::new("/"), &it)),
    );
    found
}

/// The newest match of the root's kind.
fn find_basis(
    user_paths: &UserPaths,
    glob: &str,
    dest: &Path,
    manifest: &Manifest,
) -> Option<RootEntry> {
    let found = expand_near(user_paths, glob, dest);
    let describe = |path: PathBuf| {
        let path = path.canonicalize().ok().filter(|path| path != dest)?;
        let metadata = path.metadata().ok()?;
        let fits = if manifest.is_one_file() { metadata.is_file() } else { metadata.is_dir() };
        fits.then_some((metadata.modified().ok()?, path))
    };
    let (_, newest) = found.into_iter().filter_map(describe).max()?;
    Some(RootEntry::new(
        Folder::open(newest.parent()?).ok()?,
        newest.file_name()?.as_encoded_bytes(),
    ))
}

pub(super) fn expand(from: &Path, pattern: &Path) -> Vec<PathBuf> {
    let step = |found: Vec<PathBuf>, part: Component| {
        let wild = part.as_os_str().to_str().filter(|text| text.contains(['*', '?', '[']));
        let Some(Ok(glob)) = wild.map(Filter::glob) else {
            return found.into_iter().map(|path| path.join(part)).collect();
        };
        let entries = found.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let matches =
            |name: &std::ffi::OsStr| glob.is_match(name) && !is_staging(name.as_encoded_bytes());
        entries.filter(|entry| matches(&entry.file_name())).map(|entry| entry.path()).collect()
    };
    pattern.components().fold(vec![from.into()], step)
}
