//! Unpacks an uploaded tar into a folder, from which nothing in it can lead out.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use covey_master_core::ApiError;
use tar::{Archive, Entry, EntryType};

use super::{LEAST_BYTES, Reservation, cannot_store, check_path, walk};
use crate::os;

/// Fills `root`, which is empty, and returns the sum of its files' sizes. Their room is taken from `reservation`.
pub(super) fn unpack(
    tar: &File,
    root: &Path,
    reservation: &mut Reservation,
) -> Result<u64, ApiError> {
    let mut unpacker = Unpacker { root, reservation, symlinks: Vec::new(), size_bytes: 0 };
    let mut archive = Archive::new(BufReader::new(tar));
    for entry in archive.entries().map_err(not_a_tar)? {
        unpacker.add(entry.map_err(not_a_tar)?)?;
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
    /// The name and the target of each.
    symlinks: Vec<(String, PathBuf)>,
    size_bytes: u64,
}

impl Unpacker<'_> {
    fn add(&mut self, mut entry: Entry<impl Read>) -> Result<(), ApiError> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let name = plain_name(&entry.path_bytes())?;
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
                fs::hard_link(self.root.join(plain_name(&target)?), &path).map_err(failed)
            }
            EntryType::Symlink => {
                let target = String::from_utf8_lossy(&target).into_owned();
                if !stays_inside(&name, &target) {
                    return Err(cannot_unpack(
                        &name,
                        format!("it is a symlink to {target:?}, which may lead out of the folder"),
                    ));
                }
                self.symlinks.push((name, target.into()));
                Ok(())
            }
            _ => Err(cannot_unpack(&name, "it is not a file, a folder or a link")),
        }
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
