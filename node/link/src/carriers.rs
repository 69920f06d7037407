//! The threads that carry borders and tunnels, so that payload never holds up a daemon's control links,
//! and is not limited to their one core.

use std::io;
use std::sync::OnceLock;

use tokio::runtime::{Builder, Handle, Runtime};

const MAX_THREADS: usize = 8;

/// Starts the threads at its first call, so a host that carries nothing has none.
pub(crate) fn runtime() -> io::Result<&'static Handle> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if RUNTIME.get().is_none() {
        let cores = covey_base::core_count();
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(cores.min(MAX_THREADS)).thread_name("tunnels");
        if let Err(spare) = RUNTIME.set(builder.enable_all().build()?) {
            spare.shutdown_background();
        }
    }
    Ok(RUNTIME.get().expect("it has just been set").handle())
}
