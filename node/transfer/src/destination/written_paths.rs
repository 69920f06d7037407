//! The paths that a job has committed, and what an earlier job must therefore leave alone.

use std::path::Path;

use covey_chunking::{EntryId, Filter, FilterRules, Kind, Manifest};
use covey_spec::WriteOptions;
use covey_types::JobId;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The components of a path that has no symlink in it.
pub(super) type PathNames = Vec<Vec<u8>>;

pub(super) fn path_names(real_path: &Path) -> PathNames {
    real_path.components().map(|it| it.as_os_str().as_encoded_bytes().to_vec()).collect()
}

/// Whether two places are the same, or one is inside the other.
pub(super) fn overlap(one: &[Vec<u8>], other: &[Vec<u8>]) -> bool {
    one.starts_with(other) || other.starts_with(one)
}

#[derive(Serialize, Deserialize)]
pub(super) struct WrittenPaths {
    pub(super) job: JobId,
    pub(super) root: PathNames,
    /// Present if the job removes whatever its source lacks, except what these rules leave out.
    removes: Option<FilterRules>,
    /// The name that the rules in `removes` see at the start of each path.
    #[serde(default)]
    folder_name: Vec<u8>,
    pub(super) sets_owner: bool,
    /// The sorted hashes of the paths of the job's folders, from the root.
    folders: Vec<u64>,
    /// The sorted hashes of the paths of the job's files and links.
    files: Vec<u64>,
}

/// What a later job has made of an earlier job's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Superseded {
    /// Both have a folder there. The earlier job may still add to it.
    SharedFolder,
    /// The later job has written or deleted that path, with all that was below it.
    Replaced,
}

impl WrittenPaths {
    pub(super) fn new(
        job: JobId,
        root: PathNames,
        manifest: &Manifest,
        write_options: &WriteOptions,
        rules: &FilterRules,
    ) -> Self {
        let mut folders = Vec::new();
        let mut files = Vec::new();
        let mut hashes = Vec::with_capacity(manifest.ids().len());
        for id in manifest.ids() {
            let entry = manifest.entry(id);
            let hash = match id {
                0 => 0,
                _ => xxh3_64_with_seed(manifest.name(id), hashes[entry.parent as usize]),
            };
            hashes.push(hash);
            match entry.kind {
                Kind::Skipped(_) => {}
                Kind::Folder { .. } => folders.push(hash),
                _ => files.push(hash),
            }
        }
        folders.sort_unstable();
        files.sort_unstable();
        // An atomic switch spares nothing.
        let spared = if write_options.atomic { FilterRules::default() } else { rules.clone() };
        let removes = write_options.removes().then_some(spared);
        let folder_name = super::folder_name(manifest).into();
        Self {
            job,
            root,
            removes,
            folder_name,
            sets_owner: write_options.owner.is_some() || manifest.archive().is_some(),
            folders,
            files,
        }
    }

    /// Whether the earlier job that would write these paths, from `manifest`, must give up as a
    /// whole.
    pub(super) fn yields_to(&self, later: &Self, manifest: &Manifest) -> bool {
        let is_folder = !manifest.is_one_file();
        match later.effect_on(&self.root, is_folder, later.filter().as_ref()) {
            Some(Superseded::Replaced) => true,
            Some(Superseded::SharedFolder) => {
                self.removes.is_some() || (later.removes.is_some() && later.root == self.root)
            }
            None => match (self.filter(), later.root.strip_prefix(&self.root[..])) {
                (Some(filter), Some(inside)) => reaches(&filter, inside, !later.folders.is_empty()),
                _ => false,
            },
        }
    }

    /// The entries of an earlier job's manifest that this job has superseded. Nothing that is below a
    /// replaced entry is listed.
    pub(super) fn supersedes(
        &self,
        root: &[Vec<u8>],
        manifest: &Manifest,
    ) -> Vec<(EntryId, Superseded)> {
        let filter = self.filter();
        let mut found = Vec::new();
        let mut id = 0;
        while manifest.ids().contains(&id) {
            let mut path = root.to_vec();
            if id > 0 {
                path.extend(manifest.path(id).split(|&byte| byte == b'/').map(Vec::from));
            }
            let effect = match manifest.entry(id).kind {
                Kind::Skipped(_) => None,
                kind => self.effect_on(&path, matches!(kind, Kind::Folder { .. }), filter.as_ref()),
            };
            found.extend(effect.map(|effect| (id, effect)));
            id = if effect == Some(Superseded::Replaced) { manifest.after(id) } else { id + 1 };
        }
        found
    }

    fn effect_on(
        &self,
        path: &[Vec<u8>],
        is_folder: bool,
        removes: Option<&Filter>,
    ) -> Option<Superseded> {
        let inside = path.strip_prefix(&self.root[..])?;
        let mut hash = 0;
        for name in inside {
            if self.files.binary_search(&hash).is_ok() {
                return Some(Superseded::Replaced);
            }
            hash = xxh3_64_with_seed(name, hash);
        }
        if self.folders.binary_search(&hash).is_ok() {
            return Some(if is_folder { Superseded::SharedFolder } else { Superseded::Replaced });
        }
        let is_deleted = removes.is_some_and(|filter| {
            !(is_folder && filter.picks_files()) && reaches(filter, inside, is_folder)
        });
        (is_deleted || self.files.binary_search(&hash).is_ok()).then_some(Superseded::Replaced)
    }

    fn filter(&self) -> Option<Filter> {
        Filter::new(self.removes.as_ref()?).and_then(|it| it.in_folder(&self.folder_name)).ok()
    }
}

/// Whether a filter takes a path, and every folder on the way to it.
fn reaches(filter: &Filter, names: &[Vec<u8>], is_folder: bool) -> bool {
    (1..=names.len())
        .all(|depth| filter.takes(&names[..depth].join(&b'/'), is_folder || depth < names.len()))
}

#[cfg(test)]
pub(super) mod tests {
    use covey_chunking::{Builder, Item, Meta};

    use super::*;

    /// Reads a push like `/a: x d/ d/y --delete --exclude=d`. With no entries it is of one file.
    pub(in crate::destination) fn push(job: u64, text: &str) -> (WrittenPaths, Manifest) {
        let (root, words) = text.split_once(':').unwrap();
        let (flags, paths): (Vec<_>, Vec<_>) =
            words.split_whitespace().partition(|word| word.starts_with("--"));
        let file = || Item::File { size_bytes: 1, extents: None };
        let mut builder = Builder::default();
        let top = if paths.is_empty() { file() } else { Item::Folder };
        builder.push(0, b"root", Meta::default(), top).unwrap();
        for path in paths {
            let names = Vec::from_iter(path.split_terminator('/'));
            let item = if path.ends_with('/') { Item::Folder } else { file() };
            let name = names.last().unwrap().as_bytes();
            builder.push(names.len(), name, Meta::default(), item).unwrap();
        }
        let write_options = WriteOptions {
            delete: flags.contains(&"--delete"),
            atomic: flags.contains(&"--atomic"),
            ..WriteOptions::default()
        };
        let exclude = flags.iter().filter_map(|flag| flag.strip_prefix("--exclude="));
        let rules =
            FilterRules { exclude: exclude.map(String::from).collect(), ..Default::default() };
        let root = path_names(Path::new(root));
        let manifest = builder.finish().unwrap();
        (WrittenPaths::new(JobId(job), root, &manifest, &write_options, &rules), manifest)
    }

    fn left_out(earlier: &str, later: &str) -> String {
        let (earlier, manifest) = push(1, earlier);
        let (later, _) = push(2, later);
        if earlier.yields_to(&later, &manifest) {
            return "all".into();
        }
        let superseded = later.supersedes(&earlier.root, &manifest).into_iter();
        let replaced = superseded.filter(|(_, how)| *how == Superseded::Replaced);
        Vec::from_iter(replaced.map(|(id, _)| String::from_utf8(manifest.path(id)).unwrap()))
            .join(" ")
    }

    #[test]
    fn an_earlier_job_leaves_out_exactly_what_a_later_one_wrote_or_deleted() {
        for (earlier, later, expected) in [
            ("/a: d/ d/x y", "/a: d/ d/z", ""),
            ("/a: d/ d/x y", "/a: d/ d/x", "d/x"),
            ("/a: d/ d/x y", "/a: d y/", "d y"),
            ("/a: d/ d/x y", "/a/d/x:", "d/x"),
            ("/a: d/ d/x y", "/a/d: z --atomic", "d/x"),
            ("/a: d/ d/x y", "/: a/ a/y", "y"),
            ("/a: x", "/ab: x --delete", ""),
            ("/a: x", "/a: y --delete", "all"),
            ("/a/x:", "/a/x:", "all"),
            ("/a/x:", "/a: x", "all"),
            ("/a/x:", "/a: y", ""),
            ("/a/x/y:", "/a: x", "all"),
            ("/a/logs/x:", "/a: y --delete", "all"),
            ("/a/logs/x:", "/a: y --delete --exclude=logs", ""),
            ("/a/logs/x:", "/a: y --delete --exclude=/root/logs", ""),
            ("/a/logs/x:", "/a: y --atomic --exclude=logs", "all"),
            ("/a: x --atomic", "/a: y", "all"),
            ("/a: x --delete", "/a/logs/y:", "all"),
            ("/a: x --delete --exclude=logs", "/a/logs/y:", ""),
            ("/a/b: x --delete", "/a: c", ""),
            ("/a/b: x --delete", "/a: b/ b/y", "all"),
        ] {
            assert_eq!(left_out(earlier, later), expected, "{earlier}, overtaken by {later}");
        }
    }
}
