//! Artifacts, syncs and container images.

mod images;
mod store;
mod syncs;
mod uploads;

use std::fs;

use crate::support::*;

fn received_bytes(ended: &Ended, host: &str) -> usize {
    ended.results()[host]["received_bytes"].as_u64().unwrap() as usize
}

impl Fleet {
    /// Publishes a folder whose file `version` says which it is.
    #[track_caller]
    pub(crate) fn put_version(&self, version: &str) {
        let folder = format!("build-{version}");
        make_folder(
            &self.path(&folder),
            &[("version", version), (&format!("lib/only-in-{version}"), "")],
        );
        self.covey(&format!("artifact put app:{version} {folder}")).exits(0);
    }

    fn version_on(&self, host: u8) -> String {
        fs::read_to_string(self.workdir(host).join("app/version")).unwrap_or_default()
    }
}
