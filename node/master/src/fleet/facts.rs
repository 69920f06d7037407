//! Keeps `--where` from leaving out hosts whose facts a new leader has not heard yet.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_base::steady_ms;
use covey_types::HostId;

use super::{Failure, Fleet, Mailbox};
use crate::store::HOSTS;

/// The facts that are stored, so that a host which is offline still has them.
const LASTING: [&str; 8] =
    ["os", "distro", "arch", "kernel", "cpus", "memory_mb", "disk_mb", "addresses"];
/// An old value of these would be worse than none.
const CHANGING: [&str; 4] = ["load", "memory_free_mb", "disk_free_mb", "clock_skew_seconds"];
const LOOK_EVERY: Duration = Duration::from_millis(100);

impl Fleet {
    /// Called only when a host connects, since a size may waver with every report.
    pub(super) fn store_lasting_facts(&mut self, id: HostId) {
        let (Some(known), Some(record)) = (self.inventory.get(id), self.hosts.get_mut(&id)) else {
            return;
        };
        let line = |key: &str| Some(format!("{key}={}\n", known.facts.get(key)?));
        let facts = String::from_iter(LASTING.into_iter().filter_map(line));
        if facts != record.facts {
            record.facts = facts;
            self.staged.push(HOSTS.put(id, record));
        }
    }
}

/// Reads a host record's facts.
pub(super) fn parse(stored: &str) -> BTreeMap<String, String> {
    let pairs = stored.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

impl Mailbox {
    /// If one of the filters tests a fact that is not stored, waits until hosts have had time to find this leader.
    pub(crate) async fn wait_for_facts(&self, filters: &[String]) -> Result<(), Failure> {
        let mut keys = filters.iter().filter_map(|it| it.split(['=', '!', '<', '>']).next());
        if keys.any(|key| CHANGING.contains(&key.trim())) {
            while self.read(|fleet| Ok(fleet.is_new_leader(steady_ms()))).await? {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
        Ok(())
    }
}
