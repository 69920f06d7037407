//! Rebuilds an unfinished job from its rows, for a new leader.

use std::collections::BTreeSet;

use covey_spec::JobSpec;
use covey_types::{HostId, cbor};

use super::host_order::HostOrder;
use super::job::{Job, StoredJob};
use crate::context::Context;
use crate::defect::Defect;
use crate::store::{BACKLOG, JOBS, RESULTS, ReadTables, SEALS, StoreError, UnfinishedJob, WAVES};

pub(super) fn load(
    cx: &mut Context,
    order: &mut HostOrder,
    mut unfinished: UnfinishedJob,
) -> Result<Job, StoreError> {
    let store = cx.store.clone();
    let id = unfinished.job;
    let mut record =
        store.get(JOBS, id)?.ok_or_else(|| StoreError::Missing(format!("job {id}")))?;
    if cx.defect.is(Defect::ForgetsApprovals) {
        record.approval = None;
    }
    let spec: JobSpec = cbor::try_decode(&unfinished.spec)
        .map_err(|error| StoreError::Malformed(error.to_string()))?;

    let returned = store.rows_of(BACKLOG, id, HostId(0)).collect::<Result<BTreeSet<_>, _>>()?;
    order.restore_job(&record, unfinished.absent.iter().chain(&returned).copied());
    unfinished.absent.retain(|host| !returned.contains(host));

    let mut results = Vec::new();
    let mut result_bytes = 0;
    for row in store.rows_of(RESULTS, id, 0) {
        let row = row?;
        result_bytes += RESULTS.put((id, 0), &row).size_bytes() as u64;
        order.remove_stored(id, row.id);
        results.push((row.id, row.result.outcome.status));
    }
    let waves = store.rows_of(WAVES, id, HostId(0)).collect::<Result<_, _>>()?;
    let seals = store.rows_of(SEALS, id, HostId(0)).collect::<Result<_, _>>()?;
    Ok(Job::restored(
        cx,
        StoredJob { record, spec, unfinished, waves, results, result_bytes, seals },
    ))
}
