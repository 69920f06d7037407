//! Unpacks an uploaded tar into a folder, from which nothing in it can lead out.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::Path;

use covey_base::TarHeaderLimit;
use covey_master_core::ApiError;
use tar::{Archive, Entry, EntryType};

use super::{LEAST_BYTES, Reservation, cannot_store, check_path, walk};
use crate::os;

const PATH_MAX: usize = 4096;
const MAX_SHOWN_CHARS: usize = 200;

/// Fills `root`, which is empty, and returns the sum of its files' sizes. Their room is taken from `reservation`.
pub(super) fn unpack(
    tar: &File,
    root: &Path,
    reservation: &mut Reservation,
) -> Result<u64, ApiError> {
    let mut unpacker = Unpacker { root, reservation, symlinks: BTreeMap::new(), size_bytes: 0 };
    let limit = TarHeaderLimit::default();
    let mut archive = Archive::new(limit.apply_to(BufReader::new(tar)));
    for entry in archive.entries().map_err(not_a_tar)? {
        let entry = entry.map_err(|_| match limit.is_exceeded() {
            true => not_a_tar(TarHeaderLimit::EXCEEDED),
            false => not_a_tar("it has a header that is cut short or not valid"),
        })?;
        limit.lifted(|| unpacker.add(entry))?;
    }
    // The crate reads the first of the two blocks of zeros that end a tar, but does not miss them.
    let mut last_block = [0; 512];
    archive
        .into_inner()
        .read_exact(&mut last_block)
        .map_err(|_| not_a_tar("it has been cut short"))?;
    // Symlinks come last, so that nothing is written through one, and each is in a real folder.
    for (name, target) in &unpacker.symlinks {
        std::os::unix::fs::symlink(target, root.join(name))
            .map_err(|error| cannot_unpack(name, error))?;
    }
    // With one time, the whole folder expires at once.
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
    walk(root).try_for_each(|(path, _)| os::set_time(&path, now)).map_err(cannot_store)?;
    rustix::fs::syncfs(tar).map_err(|error| cannot_store(error.into()))?;
    Ok(unpacker.size_bytes)
}

struct Unpacker<'a> {
    root: &'a Path,
    reservation: &'a mut Reservation,
    /// The target of each, by its name.
    symlinks: BTreeMap<String, String>,
    size_bytes: u64,
}

impl Unpacker<'_> {
    fn add(&mut self, mut entry: Entry<impl Read>) -> Result<(), ApiError> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let name = plain_name(&entry.path_bytes())?;
        // The crate would take such a file's map of holes for its bytes.
        let mut records =
            entry.pax_extensions().map_err(not_a_tar)?.into_iter().flatten().flatten();
        if records.any(|it| it.key_bytes().starts_with(b"GNU.sparse.")) {
            let cause = "it is a sparse file in the pax format; make the tar with --format=gnu, or with no --sparse";
            return Err(cannot_unpack(&name, cause));
        }
        let path = self.root.join(&name);
        let mode = entry.header().mode().map_err(not_a_tar)?;
        let new_entries = path.ancestors().take_while(|it| !it.exists()).count().max(1) as u64;
        let room_bytes = entry.size().saturating_add(new_entries * LEAST_BYTES);
        self.reservation.grow_to(self.reservation.bytes.saturating_add(room_bytes))?;
        let failed = |error| cannot_unpack(&name, error);
        let folder = if kind.is_dir() { &path } else { path.parent().expect("it is in the root") };
        os::make_folders(folder).map_err(failed)?;
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => os::set_upload_mode(&path, mode | 0o700).map_err(failed),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = File::create_new(&path).map_err(failed)?;
                let size_bytes = io::copy(&mut entry, &mut file).map_err(failed)?;
                if size_bytes < entry.size() {
                    return Err(not_a_tar("it has been cut short"));
                }
                self.size_bytes += size_bytes;
                os::set_upload_mode(&path, mode).map_err(failed)
            }
            EntryType::Link => {
                let first_name = plain_name(&target)?;
                match self.symlinks.get(&first_name) {
                    Some(target) => self.add_symlink(&name, target.clone().as_bytes()),
                    None => fs::hard_link(self.root.join(first_name), &path).map_err(failed),
                }
            }
            EntryType::Symlink => self.add_symlink(&name, &target),
            _ => Err(cannot_unpack(&name, "it is not a file, a folder or a link")),
        }
    }

    fn add_symlink(&mut self, name: &str, target: &[u8]) -> Result<(), ApiError> {
        let target = str::from_utf8(target).ok().filter(|it| it.len() < PATH_MAX);
        let target =
            target.ok_or_else(|| cannot_unpack(name, "its target is too long, or not UTF-8"))?;
        if !stays_inside(name, target) {
            let cause = format!("it is a symlink to {target:?}, which may lead out of the folder");
            return Err(cannot_unpack(name, cause));
        }
        self.symlinks.insert(name.into(), target.into());
        Ok(())
    }
}

/// An entry's path with no `./` before it and no `/` after it. That of the root is empty.
fn plain_name(bytes: &[u8]) -> Result<String, ApiError> {
    let name = str::from_utf8(bytes)
        .map_err(|_| cannot_unpack(&String::from_utf8_lossy(bytes), "its name is not UTF-8"))?;
    let name = name.trim_start_matches("./").trim_end_matches('/');
    if matches!(name, "" | ".") {
        return Ok(String::new());
    }
    if name.len() >= PATH_MAX {
        return Err(cannot_unpack(name, "its name is too long"));
    }
    check_path(name).map(|()| name.into())
}

/// Whether a symlink goes up only at its start, and no further than the root. Whatever symlinks it then passes, it stays inside.
fn stays_inside(name: &str, target: &str) -> bool {
    let parts = || target.split('/').filter(|part| !matches!(*part, "" | "."));
    let ups = parts().take_while(|&part| part == "..").count();
    !target.starts_with('/')
        && ups <= name.matches('/').count()
        && parts().skip(ups).all(|part| part != "..")
}

fn not_a_tar(cause: impl ToString) -> ApiError {
    let cause = covey_report::plain_text(&cause.to_string());
    ApiError::invalid(format!("the upload is not a whole, uncompressed tar: {cause}"))
}

fn cannot_unpack(name: &str, cause: impl std::fmt::Display) -> ApiError {
    let name = String::from_iter(name.chars().take(MAX_SHOWN_CHARS));
    ApiError::invalid(format!("cannot unpack {name:?}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symlink_may_go_up_only_at_its_start_and_only_to_the_root() {
        for (name, target) in [("a", "b"), ("a/b", "../c/./d"), ("a/b/c", "../../"), ("a", ".")] {
            assert!(stays_inside(name, target), "{name} -> {target}");
        }
        for (name, target) in
            [("a", "/etc"), ("a", "../b"), ("a/b", "./../../c"), ("a/b", "c/../d")]
        {
            assert!(!stays_inside(name, target), "{name} -> {target}");
        }
    }
}
