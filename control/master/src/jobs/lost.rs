//! Hosts that were given up as lost, and may have run the job all the same. Their job may have ended.

use std::collections::BTreeSet;

use covey_report::Outcome;
use covey_rollout::StopReason;
use covey_types::{HostId, JobId};

use super::results::host_result;
use crate::context::{Context, Event, JobEvent};
use crate::hosts::Hosts;
use crate::store::{JOBS, JobRecord, LOST, LostHost, ReadTables, StoreError};

/// Takes a result that no job was waiting for. It is kept if the host was lost, and is otherwise a repeat.
pub(super) fn record_late_result(
    cx: &mut Context,
    hosts: &Hosts,
    job: JobId,
    host: HostId,
    outcome: Outcome,
) {
    match cx.store.get(LOST, (job, host)) {
        Ok(Some(LostHost { started_at, late: None, .. })) => {
            let late = Some(host_result(hosts, host, outcome, cx.now.wall.ms_since(started_at)));
            cx.stage(LOST.put((job, host), &LostHost { host, started_at, late }));
        }
        // A leader that has been deposed knows nothing of the jobs that its successor has started. Only a
        // commit that writes something shows that this master still leads.
        Ok(_) => cx.force_commit(),
        Err(error) => return tracing::error!(%job, "cannot record a late result: {error}"),
    }
    cx.emit_after_commit(Event::Job(job, JobEvent::Acknowledge(host)));
}

/// Cancels a command on the lost hosts that have not reported since, and returns how many those are. The
/// reason is stored, so that a host which is offline now is told when it connects.
pub(super) fn cancel(
    cx: &mut Context,
    mut record: JobRecord,
    newly_lost: &[HostId],
    reason: StopReason,
) -> Result<usize, StoreError> {
    let mut lost = BTreeSet::from_iter(newly_lost.iter().copied());
    for row in cx.store.rows_of(LOST, record.id, HostId(0)) {
        match row? {
            LostHost { host, late: None, .. } => lost.insert(host),
            LostHost { host, late: Some(_), .. } => lost.remove(&host),
        };
    }
    if record.stop.is_none() && !lost.is_empty() {
        record.stop = Some(reason);
        cx.stage(JOBS.put(record.id, &record));
    }
    // A host journals a cancel, so it must not hear of one before the store has the host as lost.
    for &host in &lost {
        cx.emit_after_commit(Event::Job(record.id, JobEvent::Cancel { host, discard: false }));
    }
    Ok(lost.len())
}
