//! Reads that combine several tables.

use covey_report::{Event, Tagged};
use covey_types::{HostId, JobId};

use super::{
    ClusterMeta, FLOW_LOG, HOSTS, LEFT_OUT, LeftOut, REVOKED, ReadTables, Store, StoreError,
};

/// Returns the hosts that were left out of a job, or out of each step of a flow, with the job of each.
pub fn left_out_hosts(store: &dyn Store, id: JobId) -> Result<Vec<(JobId, LeftOut)>, StoreError> {
    let mut jobs = vec![id];
    for entry in store.rows_of(FLOW_LOG, id, 0) {
        if let Some(Tagged { event: Event::Step(step), tag: Some(tag) }) = entry?.event
            && step.status.is_running()
        {
            jobs.extend(tag.job);
        }
    }
    let mut found = Vec::new();
    for job in jobs {
        found.extend(store.get(LEFT_OUT, job)?.map(|hosts| (job, hosts)));
    }
    Ok(found)
}

/// Returns the highest number that the fleet has given to a host, or has passed over.
pub fn last_host_number(store: &dyn Store, meta: &ClusterMeta) -> Result<u32, StoreError> {
    let top = HostId(u32::MAX);
    let enrolled = store.down_from(HOSTS, top).next().transpose()?.map(|host| host.id);
    let revoked = store.down_from(REVOKED, top).next().transpose()?.map(|(id, _)| id);
    Ok(enrolled.max(revoked).map_or(0, |id| id.0).max(meta.first_free_host))
}
