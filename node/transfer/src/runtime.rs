//! The threads of one transfer.

use std::io;

use tokio::runtime::Builder;

/// A core moves about 1 GB/s, so four fill a 25 Gbit/s link.
const MAX_WORKERS: usize = 4;
/// A smaller payload is over before more threads would pay for their start.
const BYTES_PER_WORKER: u64 = 64 << 20;

/// Runs `task` on a new runtime. Its threads act as the same user as this one.
pub(crate) fn run<T: Send + 'static>(
    size_bytes: u64,
    task: impl Future<Output = T> + Send + 'static,
) -> io::Result<T> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let useful = (size_bytes / BYTES_PER_WORKER).min(MAX_WORKERS as u64) as usize;
    let workers = cores.min(useful).max(1);
    let mut builder =
        if workers > 1 { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.worker_threads(workers).on_thread_start(crate::os::pass_on_user());
    let runtime = builder.enable_all().build()?;
    // Spawned as a task, the work shares a worker thread with the links that wake it.
    runtime.block_on(runtime.spawn(task)).map_err(io::Error::other)
}
