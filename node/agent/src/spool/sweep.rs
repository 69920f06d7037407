//! Removes the spools of ended tasks, by age and then by total size.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use covey_types::JobId;

use super::{FOLDER, SpoolLimits, job_folder};
use crate::os;

const SWEEP_EVERY: Duration = Duration::from_secs(600);

pub(crate) struct Sweeper {
    data: PathBuf,
    limits: SpoolLimits,
    last: Option<(Instant, JoinHandle<()>)>,
    added_bytes: u64,
}

impl Sweeper {
    pub(crate) fn new(data: PathBuf, limits: SpoolLimits) -> Self {
        Self { data, limits, last: None, added_bytes: 0 }
    }

    pub(crate) fn note_written(&mut self, bytes: u64) {
        self.added_bytes = self.added_bytes.saturating_add(bytes);
    }

    /// Sweeps, on another thread, if enough time has passed or enough has been written.
    pub(crate) fn sweep_if_due(&mut self, running: impl Iterator<Item = JobId>) {
        let limits = self.limits;
        if let Some((began, thread)) = &self.last {
            let has_grown = self.added_bytes > limits.total_bytes / 8;
            let is_time = began.elapsed() >= SWEEP_EVERY.min(limits.keep);
            if !thread.is_finished() || !(has_grown || is_time) {
                return;
            }
        }
        let data = self.data.clone();
        let running = Vec::from_iter(running);
        let thread = std::thread::Builder::new().spawn(move || sweep(&data, limits, &running));
        self.last = thread.ok().map(|thread| (Instant::now(), thread));
        self.added_bytes = 0;
    }
}

fn sweep(data: &Path, limits: SpoolLimits, running: &[JobId]) {
    let began = SystemTime::now();
    let mut spools = Vec::new();
    for entry in fs::read_dir(data.join(FOLDER)).into_iter().flatten().flatten() {
        let job = entry.file_name().to_str().and_then(|name| name.parse().ok());
        let Some(job) = job.filter(|job| !running.contains(job)) else { continue };
        let files = fs::read_dir(entry.path()).into_iter().flatten().flatten().chain([entry]);
        let files = Vec::from_iter(files.filter_map(|file| file.metadata().ok()));
        let written = files.iter().filter_map(|file| file.modified().ok()).max();
        // A spool that is newer than this sweep belongs to a task that has started since.
        let Some(Ok(age)) = written.map(|written| began.duration_since(written)) else { continue };
        spools.push((age, job, files.iter().map(os::allocated_bytes).sum::<u64>()));
    }
    spools.sort_unstable();
    let mut total_bytes = 0;
    for (age, job, bytes) in spools {
        total_bytes += bytes;
        if age > limits.keep || total_bytes > limits.total_bytes {
            _ = fs::remove_dir_all(job_folder(data, job));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_and_then_the_oldest_go_and_a_running_task_stays() {
        let hour = Duration::from_secs(3600);
        for (total_bytes, kept) in [(u64::MAX, vec![1, 2, 4]), (150_000, vec![1, 4])] {
            let data = tempfile::tempdir().unwrap();
            let folder = |job: u32| job_folder(data.path(), JobId(job.into()));
            for job in 1..=4 {
                fs::create_dir_all(folder(job)).unwrap();
                fs::write(folder(job).join("stdout.0"), vec![1; 100_000]).unwrap();
                for path in [folder(job).join("stdout.0"), folder(job)] {
                    fs::File::open(path)
                        .unwrap()
                        .set_modified(SystemTime::now() - hour * job)
                        .unwrap();
                }
            }
            let limits = SpoolLimits { total_bytes, keep: hour * 5 / 2, stream_bytes: 0 };
            sweep(data.path(), limits, &[JobId(4)]);
            assert_eq!(Vec::from_iter((1..=4).filter(|&job| folder(job).exists())), kept);
        }
    }
}
