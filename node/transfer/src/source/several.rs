//! Several sources, or one with wildcards. They are sent as the entries of a folder that exists only in the manifest.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use covey_chunking::{Filter, Manifest};

use super::look_up::names;
use super::sent_name;
use crate::cursor::{Member, Members, is_staging};
use crate::os::{self, Folder};

/// Whether a source is to be expanded. One that exists as it is written never is.
pub(super) fn is_pattern(path: &Path) -> bool {
    path.iter().any(has_wildcards) && path.symlink_metadata().is_err()
}

fn has_wildcards(name: &OsStr) -> bool {
    name.as_encoded_bytes().iter().any(|byte| b"*?[".contains(byte))
}

#[derive(Default)]
struct Gathering {
    /// By the name that each is sent under.
    members: BTreeMap<Vec<u8>, Member>,
    folders: Vec<(PathBuf, Folder)>,
    folder_at: BTreeMap<PathBuf, usize>,
}

pub(super) fn gather(paths: &[PathBuf]) -> anyhow::Result<Members> {
    let mut gathering = Gathering::default();
    for path in paths {
        let cannot_read = || format!("cannot read {}", path.display());
        let is_contents = sent_name(path).is_empty();
        if !is_pattern(path) {
            let real = path.canonicalize().with_context(cannot_read)?;
            gathering.add_source(&real, (!is_contents).then(|| sent_name(path)))?;
            continue;
        }
        let mut matches = expand(path).with_context(cannot_read)?;
        // A match may be a symlink that another user has made, so it is sent as one and never followed.
        matches.retain(|it| !is_contents || it.symlink_metadata().is_ok_and(|it| it.is_dir()));
        ensure!(!matches.is_empty(), "nothing matches {}", path.display());
        for found in &matches {
            gathering.add_source(found, (!is_contents).then(|| sent_name(found)))?;
        }
    }
    Ok(Members { folders: gathering.folders, by_name: gathering.members })
}

impl Gathering {
    /// With no name to send it under, a folder stands for its contents.
    fn add_source(&mut self, path: &Path, sent_as: Option<&[u8]>) -> anyhow::Result<()> {
        let cannot_read = || format!("cannot read {}", path.display());
        if let Some(sent_as) = sent_as {
            let (parent, name) = path.parent().zip(path.file_name()).with_context(cannot_read)?;
            let folder = self.open(parent).with_context(cannot_read)?;
            return self.add(sent_as, Member { folder, name: name.as_encoded_bytes().into() });
        }
        let folder = self.open(path).with_context(cannot_read)?;
        let names =
            names(&self.folders[folder].1, Manifest::MAX_ENTRIES).with_context(cannot_read)?;
        let names = names.with_context(|| format!("{} has too many entries", path.display()))?;
        let mut names = names.into_iter().filter(|name| !is_staging(name));
        names.try_for_each(|name| self.add(&name.clone(), Member { folder, name }))
    }

    fn open(&mut self, path: &Path) -> io::Result<usize> {
        if let Some(&index) = self.folder_at.get(path) {
            return Ok(index);
        }
        let folder = Folder::open(path)?;
        super::look_up::check_has_sizes(&folder)?;
        self.folders.push((path.into(), folder));
        self.folder_at.insert(path.into(), self.folders.len() - 1);
        Ok(self.folders.len() - 1)
    }

    /// A source that is given twice is sent once.
    fn add(&mut self, sent_as: &[u8], member: Member) -> anyhow::Result<()> {
        let known = self.members.entry(sent_as.into()).or_insert_with(|| member.clone());
        if *known != member {
            let [one, other] =
                [&*known, &member].map(|it| self.folders[it.folder].0.join(os::name_of(&it.name)));
            bail!(
                "{} and {} would land under the same name; send them one at a time, or send a folder that has both, with --match",
                one.display(),
                other.display()
            );
        }
        Ok(())
    }
}

/// The paths that a pattern matches. As in a shell, a name that starts with a dot is matched only by a dot.
fn expand(pattern: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut found = vec![PathBuf::new()];
    for part in pattern.components() {
        let wild = match part {
            Component::Normal(name) if has_wildcards(name) => name.to_str(),
            _ => None,
        };
        let mut deeper = Vec::new();
        for folder in &found {
            let literal = folder.join(part);
            match wild {
                Some(wild) if literal.symlink_metadata().is_err() => {
                    deeper.extend(matches_in(folder, wild)?)
                }
                _ if unless_absent(literal.symlink_metadata(), &literal)?.is_some() => {
                    deeper.push(literal)
                }
                _ => {}
            }
            ensure!(deeper.len() <= Manifest::MAX_ENTRIES, "it matches too many entries");
        }
        found = deeper;
    }
    Ok(found)
}

fn matches_in(folder: &Path, wild: &str) -> anyhow::Result<Vec<PathBuf>> {
    let glob = Filter::glob(wild)?;
    let here = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let mut matches = Vec::new();
    for entry in unless_absent(here.read_dir(), here)?.into_iter().flatten() {
        let name = entry?.file_name();
        let is_hidden = name.as_encoded_bytes().starts_with(b".") && !wild.starts_with('.');
        if !is_hidden && !is_staging(name.as_encoded_bytes()) && glob.is_match(&name) {
            matches.push(folder.join(name));
        }
    }
    Ok(matches)
}

/// A folder that cannot be read may hold matches, so it is an error, where a shell would pass over it.
fn unless_absent<T>(found: io::Result<T>, path: &Path) -> anyhow::Result<Option<T>> {
    match found {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        found => found.map(Some).with_context(|| path.display().to_string()),
    }
}
