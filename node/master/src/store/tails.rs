//! The last bytes of each ended task's output. They are a copy of what the host's spool has, so
//! they stay outside Raft, are never synced, and give way to newer ones.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use covey_base::frame;
use covey_report::OutputChunk;
use covey_types::{HostId, JobId};
use rocksdb::{DB, DBCompactionStyle, FifoCompactOptions};

use super::Table;

const MAX_BYTES: u64 = 1 << 30;
const TAILS: Table<(JobId, HostId), Vec<OutputChunk>> = Table::new(b'o');

#[derive(Clone)]
pub(crate) struct Tails(Arc<DB>);

impl Tails {
    /// A tail is deleted soon after it is as old as `keep`, as its job is.
    pub(crate) fn open(path: &Path, keep: Duration) -> anyhow::Result<Self> {
        let mut options = super::database::options();
        let mut fifo = FifoCompactOptions::default();
        fifo.set_max_table_files_size(MAX_BYTES);
        options.set_compaction_style(DBCompactionStyle::Fifo);
        options.set_fifo_compaction_options(&fifo);
        options.set_ttl(keep.as_secs().max(1));
        options.set_max_open_files(-1);
        let db = DB::open(&options, path).or_else(|error| {
            tracing::warn!("starting {} afresh: {error}", path.display());
            DB::destroy(&options, path).and_then(|()| DB::open(&options, path))
        });
        Ok(Self(db.with_context(|| format!("cannot open {}", path.display()))?.into()))
    }

    pub(crate) fn put(&self, job: JobId, host: HostId, chunks: &[OutputChunk]) {
        if let Err(error) = self.0.put(TAILS.key((job, host)), frame::encode(&chunks)) {
            tracing::warn!(%job, "cannot keep a tail of output: {error}");
        }
    }

    pub(crate) fn get(&self, job: JobId, host: HostId) -> Vec<OutputChunk> {
        let bytes = self.0.get_pinned(TAILS.key((job, host))).ok().flatten();
        bytes.and_then(|bytes| frame::decode(&bytes).ok()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_tails_go_when_newer_ones_are_written() {
        let folder = tempfile::tempdir().unwrap();
        let tails = Tails::open(folder.path(), Duration::from_secs(1)).unwrap();
        let began = std::time::Instant::now();
        let mut job = 0;
        while job == 0 || tails.0.get(TAILS.key((JobId(1), HostId(1)))).unwrap().is_some() {
            job += 1;
            tails.put(JobId(job), HostId(1), &[]);
            tails.0.flush().unwrap();
            std::thread::sleep(Duration::from_millis(100));
            assert!(began.elapsed() < Duration::from_secs(60), "the first is still there");
        }
        assert!(job > 1);
    }
}
