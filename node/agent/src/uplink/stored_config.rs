//! The host's place in the tree, kept on disk so that it finds its relays after a restart.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use covey_base::disk;
use covey_wire::tree::UplinkConfig;
use tokio::sync::watch;

const FILE: &str = "place.toml";

pub(crate) struct StoredUplinkConfig {
    path: PathBuf,
    place: watch::Sender<Option<Arc<UplinkConfig>>>,
}

impl StoredUplinkConfig {
    /// One that cannot be read is done without, since the master sends it again.
    pub(crate) fn load(data: &Path) -> Self {
        let path = data.join(FILE);
        let text = disk::read_if_present(&path).ok().flatten();
        Self { place: watch::Sender::new(text.and_then(|text| toml::from_str(&text).ok())), path }
    }

    /// For a host that has been told to join somewhere else.
    pub(crate) fn forget(data: &Path) {
        _ = std::fs::remove_file(data.join(FILE));
    }

    pub(crate) fn get(&self) -> Option<Arc<UplinkConfig>> {
        self.place.borrow().clone()
    }

    pub(super) fn watch(&self) -> watch::Receiver<Option<Arc<UplinkConfig>>> {
        self.place.subscribe()
    }

    pub(super) fn set(&mut self, place: UplinkConfig) {
        let save = || disk::replace(&self.path, toml::to_string(&place)?.as_bytes(), 0o644);
        if let Err(error) = save() {
            tracing::warn!("cannot keep this host's place in the tree: {error:#}");
        }
        self.place.send_replace(Some(place.into()));
    }
}
