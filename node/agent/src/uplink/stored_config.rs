//! The host's [`UplinkConfig`], kept on disk so that the host finds its relays after a restart.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use covey_base::disk;
use covey_wire::tree::UplinkConfig;
use tokio::sync::watch;

const FILE: &str = "place.toml";

pub(crate) struct StoredUplinkConfig {
    path: PathBuf,
    config: watch::Sender<Option<Arc<UplinkConfig>>>,
}

impl StoredUplinkConfig {
    /// A file that cannot be read is ignored, since the master sends the configuration again.
    pub(crate) fn load(data: &Path) -> Self {
        let path = data.join(FILE);
        let text = disk::read_if_present(&path).ok().flatten();
        Self { config: watch::Sender::new(text.and_then(|text| toml::from_str(&text).ok())), path }
    }

    /// Removes the file, for a host that has been told to join somewhere else.
    pub(crate) fn forget(data: &Path) {
        _ = std::fs::remove_file(data.join(FILE));
    }

    pub(crate) fn get(&self) -> Option<Arc<UplinkConfig>> {
        self.config.borrow().clone()
    }

    pub(super) fn watch(&self) -> watch::Receiver<Option<Arc<UplinkConfig>>> {
        self.config.subscribe()
    }

    pub(super) fn set(&mut self, config: UplinkConfig) {
        let save = || disk::replace(&self.path, toml::to_string(&config)?.as_bytes(), 0o644);
        if let Err(error) = save() {
            tracing::warn!("cannot keep this host's place in the tree: {error:#}");
        }
        self.config.send_replace(Some(config.into()));
    }
}
