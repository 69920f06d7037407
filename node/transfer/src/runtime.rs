//! The threads of one transfer.

use std::io;

use covey_chunking::PayloadDescriptor;
use tokio::runtime::Builder;

/// A core moves 1 to 2 GB/s, so these fill a link of 50 Gbit/s.
pub(crate) const MAX_WORKERS: usize = 8;
/// A smaller payload is over before more threads would pay for their start.
const BYTES_PER_WORKER: u64 = 64 << 20;
/// One thread reads and hashes a stream, and this gives as many workers as can be kept busy by it.
pub(crate) const STREAM_BYTES: u64 = 4 * BYTES_PER_WORKER;

/// The size for which a payload's threads are chosen.
pub(crate) fn expected_bytes(descriptor: &PayloadDescriptor) -> u64 {
    if descriptor.is_stream { STREAM_BYTES } else { descriptor.data_bytes }
}

/// How many threads a stage of a transfer of this size should have.
pub(crate) fn threads_for(size_bytes: u64) -> usize {
    let useful = (size_bytes / BYTES_PER_WORKER).min(MAX_WORKERS as u64) as usize;
    // Counting the cores reads the cgroup's files, which a small transfer can do without.
    if useful <= 1 {
        return 1;
    }
    covey_base::core_count().min(useful)
}

/// A link is served by one thread at a time, so this many keep the current runtime busy.
pub(crate) fn useful_links() -> usize {
    tokio::runtime::Handle::current().metrics().num_workers()
}

/// Runs `task` on a new runtime. Its threads act as the same user as this one.
pub(crate) fn run<T: Send + 'static>(
    size_bytes: u64,
    task: impl Future<Output = T> + Send + 'static,
) -> io::Result<T> {
    let workers = threads_for(size_bytes);
    let mut builder =
        if workers > 1 { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.worker_threads(workers).on_thread_start(crate::os::pass_on_user());
    let runtime = builder.enable_all().build()?;
    // Spawned as a task, the work shares a worker thread with the links that wake it.
    runtime.block_on(runtime.spawn(task)).map_err(io::Error::other)
}
