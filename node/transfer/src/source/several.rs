//! Several sources, or one with wildcards. They are sent as the entries of a folder that exists only in the manifest.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use covey_chunking::{Filter, Manifest};

use super::look_up::{check_has_sizes, names};
use super::sent_name;
use crate::cursor::{Member, Members, is_staging};
use crate::os::{self, Folder, Stat, Type};

/// Whether a source is to be expanded. Real names may have `?` or `[`, so such a name that exists stands for itself. Anyone who may write
/// in the folder can make a name, though, so neither one with `*` nor a symlink does.
pub(super) fn is_pattern(path: &Path) -> bool {
    path.ancestors().any(|it| {
        let is_there = || it.symlink_metadata().is_ok_and(|found| !found.is_symlink());
        it.file_name().is_some_and(|name| has_star(name) || (has_wildcards(name) && !is_there()))
    })
}

fn has_star(name: &OsStr) -> bool {
    name.as_encoded_bytes().contains(&b'*')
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
        let added =
            if is_pattern(path) { gathering.add_matches(path) } else { gathering.add_named(path) };
        added.with_context(|| format!("cannot send {}", path.display()))?;
    }
    Ok(Members { folders: gathering.folders, by_name: gathering.members })
}

impl Gathering {
    fn add_named(&mut self, path: &Path) -> anyhow::Result<()> {
        let real = path.canonicalize()?;
        match (sent_name(path), real.parent().zip(real.file_name())) {
            (b"", _) | (_, None) => self.add_contents(&real, &Folder::open(&real)?),
            (sent_as, Some((parent, name))) => {
                let folder = self.keep(parent, || Folder::open(parent))?;
                self.add(sent_as, Member { folder, name: name.as_encoded_bytes().into() })
            }
        }
    }

    fn add_matches(&mut self, pattern: &Path) -> anyhow::Result<()> {
        let start = pattern.ancestors().find(|it| !is_pattern(it)).unwrap_or(Path::new(""));
        let rest = Vec::from_iter(pattern.strip_prefix(start)?);
        let folder = Folder::open(&Path::new(".").join(start))?;
        let count = self.expand(start, &folder, &rest, sent_name(pattern).is_empty())?;
        ensure!(count > 0, "nothing matches");
        Ok(())
    }

    /// Adds what matches `rest` below a folder, and returns the count of matches. Any other user may have made
    /// what a wildcard leads to, so no symlink is followed.
    fn expand(
        &mut self,
        path: &Path,
        folder: &Folder,
        rest: &[&OsStr],
        is_contents: bool,
    ) -> anyhow::Result<usize> {
        let Some((part, rest)) = rest.split_first() else {
            return self.add_contents(path, folder).map(|()| 1);
        };
        let mut count = 0;
        for name in matches_in(folder, part).with_context(|| path.display().to_string())? {
            let inner_path = path.join(os::name_of(&name));
            let shown = || inner_path.display().to_string();
            match folder.stat(&name).with_context(shown)?.map(|it| it.kind) {
                Some(_) if rest.is_empty() && !is_contents => {
                    let folder = self.keep(path, || folder.enter(b"."))?;
                    self.add(&name.clone(), Member { folder, name })?;
                    count += 1;
                }
                Some(Type::Folder) => {
                    let inner = folder.enter(&name).with_context(shown)?;
                    count += self.expand(&inner_path, &inner, rest, is_contents)?;
                }
                Some(Type::Symlink) if inner_path.is_dir() => {
                    bail!(
                        "{} is a symlink to a folder, and none is followed after a wildcard; name it as a source of its own",
                        shown()
                    )
                }
                _ => {}
            }
        }
        Ok(count)
    }

    fn add_contents(&mut self, path: &Path, folder: &Folder) -> anyhow::Result<()> {
        let names = all_names(folder)?;
        let folder = self.keep(path, || folder.enter(b"."))?;
        names.into_iter().try_for_each(|name| self.add(&name.clone(), Member { folder, name }))
    }

    /// The index of the folder at `path`, which is opened only once.
    fn keep(
        &mut self,
        path: &Path,
        open: impl FnOnce() -> io::Result<Folder>,
    ) -> io::Result<usize> {
        if let Some(&index) = self.folder_at.get(path) {
            return Ok(index);
        }
        let folder = open()?;
        check_has_sizes(&folder)?;
        self.folders.push((path.into(), folder));
        self.folder_at.insert(path.into(), self.folders.len() - 1);
        Ok(self.folders.len() - 1)
    }

    /// A source that is given twice is sent once.
    fn add(&mut self, sent_as: &[u8], member: Member) -> anyhow::Result<()> {
        let known = self.members.entry(sent_as.into()).or_insert_with(|| member.clone());
        let place = |it: &Member| {
            (Stat::of(self.folders[it.folder].1.file()).ok().map(|stat| stat.id), it.name.clone())
        };
        if *known != member && place(known) != place(&member) {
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

/// The names that one part of a pattern stands for. As in a shell, a name's first dot is matched only by a dot.
/// A folder that cannot be read may hold matches, so it is an error, where a shell would pass over it.
fn matches_in(folder: &Folder, part: &OsStr) -> anyhow::Result<Vec<Vec<u8>>> {
    let literal = part.as_encoded_bytes();
    if !has_wildcards(part)
        || (!has_star(part) && folder.stat(literal).is_ok_and(|it| it.is_some()))
    {
        return Ok(vec![literal.into()]);
    }
    let glob = Filter::glob(part.to_str().context("a name with wildcards must be UTF-8")?)?;
    let mut names = all_names(folder)?;
    names.retain(|name| {
        (literal.starts_with(b".") || !name.starts_with(b".")) && glob.is_match(os::name_of(name))
    });
    Ok(names)
}

fn all_names(folder: &Folder) -> anyhow::Result<Vec<Vec<u8>>> {
    let mut names = names(folder, Manifest::MAX_ENTRIES)?.context("it has too many entries")?;
    names.retain(|name| !is_staging(name));
    Ok(names)
}
