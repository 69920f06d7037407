//! Reports the master's load as the root zone's relay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use covey_link::Router;
use covey_master_core::Input;
use covey_types::HostId;
use covey_wire::RelayLoad;

use crate::leader::Leader;

const REPORT_EVERY: Duration = Duration::from_secs(15);

pub(super) async fn run(router: Arc<Router>, leader: Leader) {
    // Unlike an agent, a master can use every core.
    let cores = covey_base::core_count() as u64;
    // What was sent before this lead belongs to no report.
    router.borders.rates.take_sent_bytes();
    let mut since = Instant::now();
    let mut earlier = covey_base::usage();
    loop {
        tokio::time::sleep(REPORT_EVERY).await;
        let usage = covey_base::usage();
        let sent_bytes = router.borders.rates.take_sent_bytes().into_iter();
        let load = RelayLoad {
            over_ms: since.elapsed().as_millis() as u64,
            busy_ms: usage.process_time.saturating_sub(earlier.process_time).as_millis() as u64
                / cores,
            open_files: usage.open_files,
            most_files: usage.most_files,
            sent_bytes: sent_bytes.map(|(node, bytes)| (HostId(node), bytes)).collect(),
        };
        since = Instant::now();
        earlier = usage;
        leader.notify(Input::OwnLoad(load)).await;
    }
}
