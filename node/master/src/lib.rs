//! The master's daemon: it replicates the store by Raft, serves links and the API, and, while it leads,
//! drives the decisions of `covey-master-core`.
//!
//! Each module imports only those above it in this table.
//!
//! | Module | Has |
//! |---|---|
//! | `os`, `webhook`, `config` | System calls, the poster of alerts, and the settings |
//! | `store` | RocksDB under the core's tables, and backups |
//! | `raft` | Replication, links between masters, elections and membership |
//! | `credentials` | This master's key and certificates, and `admin.toml` |
//! | `bootstrap` | Founding, joining, restoring and promoting |
//! | `disk_budget`, `blob_store` | Room on the masters' disks, and the files that users upload or pull |
//! | `node` | The parts above, together, for as long as the process runs |
//! | `leader` | The loop that drives the core, and the handle by which tasks talk to it |
//! | `artifacts` | Making an artifact of what has arrived, and keeping the API's uploads as artifacts |
//! | `follow`, `metrics` | Readers of a job's events, and of the master's figures |
//! | `workers` | The leader's background tasks |
//! | `http` | The API and the console |
//! | `server` | Whether this master leads, and what serves each link that comes in |

mod artifacts;
mod blob_store;
mod bootstrap;
mod config;
mod credentials;
mod disk_budget;
mod follow;
mod http;
#[cfg(test)]
mod import_order;
mod leader;
mod metrics;
mod node;
mod os;
mod raft;
mod server;
mod store;
mod webhook;
mod workers;

use futures_util::future::LocalBoxFuture;

pub use crate::config::{Config, Retention};
pub use crate::http::routes;
pub use crate::raft::StoppedStore;
pub use crate::webhook::Webhook;

/// Runs a master until `stop` completes, or its store fails. It needs a multi-threaded runtime.
pub fn run(
    config: Config,
    stop: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    // An `async fn` is compiled in the crate that awaits it. Boxing keeps the daemon's code in this crate.
    Box::pin(server::run(config, stop))
}
