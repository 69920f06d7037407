//! Turns the paths that a user has given into open folders.
//!
//! Symlinks in those paths are followed, as they would be at a shell. A name that comes from the
//! source never is.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf, is_separator};

use anyhow::{Context, ensure};
use covey_chunking::{Filter, Manifest};
use covey_job::Placing;

use crate::actor::Acting;
use crate::os::{self, Folder};
use crate::tree::{Site, is_staging};

pub(super) struct Place {
    /// Where the manifest's root lands.
    pub(super) path: PathBuf,
    /// The same, with no symlink in it.
    pub(super) real: PathBuf,
    pub(super) site: Site,
    /// The root is a folder that the user named and that was there, so its mode and owner stay.
    pub(super) is_given: bool,
    /// Only in a rehearsal: the folder for the root is missing, and `site` is somewhere above it.
    pub(super) is_missing: bool,
    pub(super) basis: Option<Site>,
}

impl Place {
    pub(super) fn find(
        acting: &Acting,
        dest: &str,
        manifest: &Manifest,
        placing: &Placing,
    ) -> anyhow::Result<Self> {
        let given = acting.resolve(dest)?;
        let names_folder = matches!(dest.rsplit(is_separator).next(), Some("" | "." | ".." | "~"));
        let (given, root) = (PathBuf::from_iter(given.components()), manifest.name(0));
        let path = match manifest.is_one_file() {
            true if !names_folder && !given.is_dir() => given,
            _ if root.is_empty() => given,
            _ => {
                let name = os::name_of(root);
                os::check_name(root).with_context(|| format!("cannot write {}", name.display()))?;
                given.join(name)
            }
        };
        let cannot_write = || format!("cannot write {}", path.display());
        let is_there = root.is_empty() && path.symlink_metadata().is_ok();
        ensure!(!is_there || path.is_dir(), "{}: it is not a folder", cannot_write());

        let real =
            if is_there { path.canonicalize().with_context(cannot_write)? } else { path.clone() };
        let is_given = is_there && !placing.atomic;
        let (folder, name) = match (real.parent(), real.file_name()) {
            _ if is_given => (&*real, &b"."[..]),
            (Some(parent), Some(name)) => (parent, name.as_encoded_bytes()),
            _ => anyhow::bail!("{}: it has no folder above it", cannot_write()),
        };
        let is_missing = placing.rehearse && !folder.exists();
        let nearest = folder.ancestors().find(|it| !is_missing || it.exists()).unwrap_or(folder);
        let opened = create_folders(nearest).and_then(|()| Folder::open(nearest));
        let site = Site { folder: opened.with_context(cannot_write)?, name: name.into() };
        let basis =
            placing.basis.as_deref().and_then(|glob| find_basis(acting, glob, &real, manifest));
        let real = folder.canonicalize().map_or(real.clone(), |it| it.join(os::name_of(name)));
        Ok(Self { path, real, site, is_given, is_missing, basis })
    }
}

/// Creates what is missing of a path, durably: the commit syncs only the last folder.
fn create_folders(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    if missing > 0 {
        std::fs::create_dir_all(path)?;
    }
    let parents = path.ancestors().skip(1).take(missing);
    parents.filter_map(|parent| File::open(parent).ok()).try_for_each(|parent| parent.sync_all())
}

/// The newest match of the root's kind. A bare name is also looked for beside the destination.
fn find_basis(acting: &Acting, glob: &str, dest: &Path, manifest: &Manifest) -> Option<Site> {
    let beside =
        dest.parent().filter(|_| !glob.trim_end_matches(is_separator).contains(is_separator));
    let mut found = Vec::from_iter(beside.into_iter().flat_map(|it| expand(it, Path::new(glob))));
    found.extend(
        acting.resolve_pattern(glob).into_iter().flat_map(|it| expand(Path::new("/"), &it)),
    );
    let describe = |path: PathBuf| {
        let path = path.canonicalize().ok().filter(|path| path != dest)?;
        let metadata = path.metadata().ok()?;
        let fits = if manifest.is_one_file() { metadata.is_file() } else { metadata.is_dir() };
        fits.then_some((metadata.modified().ok()?, path))
    };
    let (_, newest) = found.into_iter().filter_map(describe).max()?;
    Some(Site {
        folder: Folder::open(newest.parent()?).ok()?,
        name: newest.file_name()?.as_encoded_bytes().into(),
    })
}

fn expand(from: &Path, pattern: &Path) -> Vec<PathBuf> {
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
