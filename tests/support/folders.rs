//! Makes folders, and describes them so that two can be compared.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Each entry is a path and its contents. A path that ends with a slash is a folder.
pub(crate) fn make_folder(root: &Path, entries: &[(&str, &str)]) {
    for (path, contents) in entries {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        fs::create_dir_all(root.join(folder)).unwrap();
        if !name.is_empty() {
            fs::write(root.join(path), contents).unwrap();
        }
    }
}

/// All that a push keeps of each entry below `root`.
pub(crate) fn describe_folder(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut described = BTreeMap::new();
    let mut first_names = BTreeMap::new();
    for path in entries_below(root) {
        let it = path.symlink_metadata().unwrap();
        let name = path.strip_prefix(root).unwrap();
        let contents = if it.is_file() {
            blake3::hash(&fs::read(&path).unwrap()).to_string()
        } else {
            format!("{:?}", fs::read_link(&path).ok())
        };
        let first = first_names.entry(it.ino()).or_insert(name.to_owned());
        let text =
            format!("{:o} {}.{} {contents} {first:?}", it.mode(), it.mtime(), it.mtime_nsec());
        described.insert(name.into(), text);
    }
    described
}

/// The paths below `root`, like `a a/b c`.
pub(crate) fn paths_in(root: &Path) -> String {
    let paths = entries_below(root).into_iter();
    Vec::from_iter(paths.map(|it| it.strip_prefix(root).unwrap().display().to_string())).join(" ")
}

fn entries_below(folder: &Path) -> Vec<PathBuf> {
    let mut entries = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    entries.sort();
    let with_contents = |path: PathBuf| {
        let inside = path.symlink_metadata().unwrap().is_dir().then(|| entries_below(&path));
        [path].into_iter().chain(inside.unwrap_or_default())
    };
    entries.into_iter().flat_map(with_contents).collect()
}
