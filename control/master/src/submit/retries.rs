//! Links a job to its retries, and keeps a retry off the hosts that another has mended.

use std::collections::BTreeSet;

use covey_report::Status;
use covey_types::{HostId, JobId};

use super::earlier_jobs::own_job;
use crate::api::Caller;
use crate::context::Context;
use crate::error::ApiError;
use crate::jobs::Jobs;
use crate::store::{JOBS, JobRecord, RESULTS, ReadTables, Store, StoreError};

/// The job that a request runs again.
pub(super) struct Retried {
    record: JobRecord,
    /// The job's first run and all the retries that descend from that, but for the job itself.
    other_runs: Vec<JobRecord>,
}

impl Retried {
    /// Fails while another retry is running, since it is not yet known which hosts that one will mend.
    pub(super) fn find(
        store: &dyn Store,
        jobs: &Jobs,
        caller: &Caller,
        id: JobId,
    ) -> Result<Self, ApiError> {
        let record = own_job(store, caller, id)?;
        if !record.has_ended() {
            return Err(ApiError::conflict(format!(
                "job {id} is still running; let it end, or cancel it"
            )));
        }
        let mut runs = all_runs(store, record.clone())?;
        // The store may not know yet of a retry that has just been submitted.
        let is_a_run = |id| runs.iter().any(|run| run.id == id);
        let live = jobs.records().find(|it| it.retry_of.is_some_and(is_a_run));
        if let Some(running) = live.or(runs.iter().find(|run| !run.has_ended())) {
            return Err(ApiError::conflict(format!(
                "job {id} is being retried as job {}; let that end, or cancel it",
                running.id
            )));
        }
        runs.retain(|run| run.id != id);
        Ok(Self { record, other_runs: runs })
    }

    /// Takes out of `hosts` those on which another run was `ok`, and those on which one was lost unless `includes_lost`.
    pub(super) fn leave_out_mended(
        &self,
        store: &dyn Store,
        hosts: &mut Vec<HostId>,
        includes_lost: bool,
    ) -> Result<(), ApiError> {
        let mut mended = BTreeSet::new();
        for run in &self.other_runs {
            for row in store.rows_of(RESULTS, run.id, 0) {
                let row = row?;
                match row.result.outcome.status {
                    Status::Ok => _ = mended.insert(row.id),
                    // A loss before the retried job was answered by the retry that led to it.
                    Status::Lost if !includes_lost && run.id > self.record.id => {
                        _ = mended.insert(row.id)
                    }
                    _ => {}
                }
            }
        }
        hosts.retain(|host| !mended.contains(host));
        match self.other_runs.iter().map(|run| run.id).max() {
            Some(last) if hosts.is_empty() => Err(ApiError::conflict(format!(
                "job {} has been retried, last as job {last}, and each of those hosts has since been ok or lost",
                self.record.id
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn link_to(mut self, cx: &mut Context, retry: JobId) {
        self.record.retried_by.push(retry);
        cx.stage(JOBS.put(self.record.id, &self.record));
    }
}

/// Leaves out the runs that have been forgotten.
fn all_runs(store: &dyn Store, start: JobRecord) -> Result<Vec<JobRecord>, StoreError> {
    let (mut seen, mut runs) = (BTreeSet::from([start.id]), vec![start]);
    let mut visited = 0;
    while let Some(run) = runs.get(visited) {
        let linked = Vec::from_iter(run.retry_of.into_iter().chain(run.retried_by.clone()));
        for id in linked.into_iter().filter(|&id| seen.insert(id)) {
            runs.extend(store.get(JOBS, id)?);
        }
        visited += 1;
    }
    Ok(runs)
}
