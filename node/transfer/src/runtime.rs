//! The threads of one transfer.

use std::io;

use tokio::runtime::Builder;

/// A core moves about 1 GB/s, so four fill a 25 Gbit/s link.
const MAX_WORKERS: usize = 4;
/// A smaller payload is over before more threads would pay for their start.
const BYTES_PER_WORKER: u64 = 64 << 20;

/// Runs `task` on a new runtime. Its threads start from this one, and so share its user.
pub(crate) fn run<T: Send + 'static>(
    size_bytes: u64,
    task: impl Future<Output = T> + Send + 'static,
) -> io::Result<T> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let useful = (size_bytes / BYTES_PER_WORKER).min(MAX_WORKERS as u64) as usize;
    let runtime = match cores.min(useful) {
        0 | 1 => Builder::new_current_thread().enable_all().build()?,
        workers => Builder::new_multi_thread().worker_threads(workers).enable_all().build()?,
    };
    // As a task, it shares a worker with the links that wake it.
    runtime.block_on(runtime.spawn(task)).map_err(io::Error::other)
}
