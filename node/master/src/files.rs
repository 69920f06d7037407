//! The scripts and inputs that hosts fetch. They outlive their jobs for a time, for `job retry`.

use std::collections::HashSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use covey_job::{JobId, Runner, clean_script, script_needs_cleaning};
use tempfile::NamedTempFile;

const KEEP: Duration = Duration::from_secs(7 * 86_400);
/// A file this new may be an upload, or be about to be named by a job.
const KEEP_AT_LEAST: Duration = Duration::from_secs(600);
const KEEP_BYTES: u64 = 8 << 30;
/// Cleaning is done in memory.
const MAX_CLEANED_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub(crate) struct Files(PathBuf);

impl Files {
    pub(crate) fn open(folder: PathBuf) -> anyhow::Result<Self> {
        covey_link::disk::create_private_folder(&folder).map(|()| Self(folder))
    }

    pub(crate) fn script(&self, hash: blake3::Hash) -> PathBuf {
        self.0.join(format!("script.{hash}"))
    }

    /// It exists once this user has sent the script. Its hash alone, which others may see, gives no right to it.
    pub(crate) fn receipt(&self, hash: blake3::Hash, user: u32) -> PathBuf {
        self.0.join(format!("receipt.{hash}.{user}"))
    }

    pub(crate) fn stdin(&self, job: JobId) -> PathBuf {
        self.0.join(format!("stdin.{job}"))
    }

    pub(crate) fn begin_upload(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(&self.0)
    }

    /// Makes an uploaded script clean and durable, and gives its hash and size.
    pub(crate) fn keep_script(&self, mut upload: NamedTempFile) -> io::Result<(blake3::Hash, u64)> {
        let (head, size_bytes) = head(upload.path())?;
        if script_needs_cleaning(&head) {
            if size_bytes > MAX_CLEANED_BYTES {
                let error = "a script saved with CRLF or a byte order mark can have at most 16 MiB";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, error));
            }
            let clean = clean_script(&fs::read(upload.path())?);
            upload = self.begin_upload()?;
            upload.write_all(&clean)?;
        }
        let mut hasher = blake3::Hasher::new();
        let hash = hasher.update_reader(upload.reopen()?)?.finalize();
        upload.as_file().sync_all()?;
        upload.persist(self.script(hash))?;
        File::open(&self.0)?.sync_all()?;
        Ok((hash, hasher.count()))
    }

    /// Writes part of a job's input, and makes all of it durable if that is its `end`.
    pub(crate) fn write_stdin(
        &self,
        job: JobId,
        offset: u64,
        bytes: &[u8],
        end: bool,
    ) -> io::Result<()> {
        let mut options = OpenOptions::new();
        let mut file = options.write(true).create(true).truncate(false).open(self.stdin(job))?;
        file.seek(SeekFrom::Start(offset))?;
        file.write_all(bytes)?;
        if end { file.sync_all().and_then(|()| File::open(&self.0)?.sync_all()) } else { Ok(()) }
    }

    /// Removes what is old, and then the oldest of what is too much.
    pub(crate) fn prune(&self, in_use: &HashSet<PathBuf>) {
        let now = SystemTime::now();
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((
                now.duration_since(metadata.modified().ok()?).ok()?,
                metadata.len(),
                entry.path(),
            ))
        };
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let (mut files, mut total_bytes) = (Vec::from_iter(entries.filter_map(describe)), 0);
        files.sort_unstable();
        for (age, bytes, path) in files.into_iter().filter(|(.., path)| !in_use.contains(path)) {
            total_bytes += bytes;
            if age > KEEP || (total_bytes > KEEP_BYTES && age > KEEP_AT_LEAST) {
                _ = fs::remove_file(path);
            }
        }
    }
}

/// A file's first bytes, and its size.
pub(crate) fn head(path: &Path) -> io::Result<(Vec<u8>, u64)> {
    Ok((read(path, 0, Runner::HEAD_BYTES)?, fs::metadata(path)?.len()))
}

/// Up to `length` bytes.
pub(crate) fn read(path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::with_capacity(length));
    file.seek(SeekFrom::Start(offset))?;
    file.take(length as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_file_goes_unless_a_job_needs_it() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files::open(folder.path().into()).unwrap();
        for (job, age) in [(1, KEEP / 2), (2, KEEP * 2), (3, KEEP * 2)] {
            let file = File::create(files.stdin(JobId(job))).unwrap();
            file.set_modified(SystemTime::now() - age).unwrap();
        }
        files.prune(&[files.stdin(JobId(3))].into());
        assert_eq!([1, 2, 3].map(|job| files.stdin(JobId(job)).exists()), [true, false, true]);
    }
}
