//! The index on disk: a file for each tree, of which the least recently used go first.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::SystemTime;

use anyhow::ensure;
use covey_base::disk;

use crate::os;

/// At 32 bytes a piece, this is enough for 32 TiB of files.
const MAX_BYTES: u64 = 256 << 20;
/// A smaller file counts as this much, which bounds the number of files.
const MIN_FILE_BYTES: u64 = 16 << 10;
/// The index never takes the last of a disk, which an agent's journal needs.
const KEEP_FREE_BYTES: u64 = 256 << 20;
const SUFFIX: &str = ".index";

type Request = Box<dyn FnOnce(&mut IndexFolder) + Send>;

/// Does its I/O on a thread of its own, since a transfer's threads act as the run-as user, who must
/// be unable to read or forge the index.
#[derive(Clone)]
pub(super) struct Store(mpsc::Sender<Request>);

impl Store {
    pub(super) fn open(path: PathBuf) -> io::Result<Self> {
        let (sender, requests) = mpsc::channel::<Request>();
        let mut folder = IndexFolder::new(path, MAX_BYTES);
        let serve = move || requests.iter().for_each(|request| request(&mut folder));
        std::thread::Builder::new().name("hash-index".into()).spawn(serve)?;
        Ok(Self(sender))
    }

    pub(super) fn load(&self, tree: blake3::Hash) -> Vec<u8> {
        self.call(move |folder| folder.load(tree).ok()).flatten().unwrap_or_default()
    }

    pub(super) fn save(&self, tree: blake3::Hash, bytes: Vec<u8>) {
        if let Some(Err(error)) = self.call(move |folder| folder.save(tree, &bytes)) {
            tracing::info!("cannot save the hash index: {error:#}");
        }
    }

    pub(super) fn remove(&self, tree: blake3::Hash) {
        self.call(move |folder| fs::remove_file(folder.path_of(tree)).is_ok());
    }

    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut IndexFolder) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.0.send(Box::new(move |folder| _ = reply.send(work(folder)))).ok()?;
        answer.recv().ok()
    }
}

struct IndexFolder {
    path: PathBuf,
    max_bytes: u64,
    /// How much may be saved before the folder is listed again. A pull saves a file for each host.
    room_bytes: u64,
}

impl IndexFolder {
    fn new(path: PathBuf, max_bytes: u64) -> Self {
        Self { path, max_bytes, room_bytes: 0 }
    }

    fn path_of(&self, tree: blake3::Hash) -> PathBuf {
        self.path.join(format!("{}{SUFFIX}", &tree.to_hex()[..32]))
    }

    fn load(&self, tree: blake3::Hash) -> io::Result<Vec<u8>> {
        let file = File::open(self.path_of(tree))?;
        // Under `sudo`, the folder may be another user's.
        if !os::is_own(&file) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        _ = file.set_modified(SystemTime::now());
        let mut bytes = Vec::with_capacity(file.metadata()?.len().min(self.max_bytes) as usize);
        file.take(self.max_bytes).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Syncs nothing, since a file that a crash has damaged fails its checksum.
    fn save(&mut self, tree: blake3::Hash, bytes: &[u8]) -> anyhow::Result<()> {
        let size_bytes = (bytes.len() as u64).max(MIN_FILE_BYTES);
        ensure!(size_bytes <= self.max_bytes, "this tree alone would fill it");
        disk::create_private_folder(&self.path)?;
        let free_bytes = covey_base::disk_space(&self.path)?.free_bytes;
        ensure!(free_bytes >= size_bytes + KEEP_FREE_BYTES, "its disk is nearly full");
        if self.room_bytes < size_bytes {
            let wanted_bytes = size_bytes.max(self.max_bytes / 16);
            trim(&self.path, self.max_bytes - wanted_bytes)?;
            self.room_bytes = wanted_bytes;
        }
        self.room_bytes -= size_bytes;
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.path)?;
        file.write_all(bytes)?;
        file.persist(self.path_of(tree))?;
        Ok(())
    }
}

/// Keeps the most recently used files that fit in `keep_bytes`.
fn trim(folder: &Path, keep_bytes: u64) -> io::Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().ends_with(SUFFIX.as_bytes())
            && let Ok(metadata) = entry.metadata()
        {
            files.push((metadata.modified()?, metadata.len().max(MIN_FILE_BYTES), entry.path()));
        }
    }
    files.sort_unstable();
    let mut total_bytes = 0;
    for (_, size_bytes, path) in files.into_iter().rev() {
        total_bytes += size_bytes;
        if total_bytes > keep_bytes {
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_least_recently_used_trees_make_room() {
        let temporary = tempfile::tempdir().unwrap();
        let mut folder = IndexFolder::new(temporary.path().join("index"), 3 * MIN_FILE_BYTES);
        let tree = |number: u8| blake3::hash(&[number]);
        for number in 0..3 {
            folder.save(tree(number), &[number]).unwrap();
            let used = UNIX_EPOCH + Duration::from_secs(number.into());
            File::open(folder.path_of(tree(number))).unwrap().set_modified(used).unwrap();
        }
        assert_eq!(folder.load(tree(0)).unwrap(), [0]);
        folder.save(tree(3), &[3]).unwrap();
        assert!(folder.save(tree(4), &vec![4; 3 * MIN_FILE_BYTES as usize + 1]).is_err());
        let kept = (0..5).filter(|&number| folder.load(tree(number)).is_ok());
        assert_eq!(Vec::from_iter(kept), [0, 2, 3]);
    }
}
