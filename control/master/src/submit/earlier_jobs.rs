//! What a request takes from an earlier job: its input, its list of files, or all of it, for a retry.

use covey_api_types::RetryRequest;
use covey_spec::{JobKind, JobRequest};
use covey_types::JobId;
use covey_wire::InputEnd;
use serde_bytes::ByteArray;

use crate::api::Caller;
use crate::error::ApiError;
use crate::store::{JOBS, JobRecord, LEFT_OUT, REQUESTS, ReadTables, Store, input_of, usable_file};

pub(super) struct StoredInput {
    /// The job that first had this input.
    pub(super) job: JobId,
    pub(super) size_bytes: u64,
}

/// Returns the request that runs a job again where it was not ok, for a caller who will not stay to serve it.
/// The request is submitted as a new job of the caller's, with the caller's rights.
pub fn retry_request(
    store: &dyn Store,
    caller: &Caller,
    id: JobId,
    RetryRequest { include_lost, hosts, dry_run }: RetryRequest,
) -> Result<JobRequest, ApiError> {
    let refuse = |why: &str| Err(ApiError::conflict(format!("job {id} {why}")));
    let record = store.get(JOBS, id)?.ok_or_else(|| ApiError::no_such_job(id))?;
    let Some(counts) = record.summary else {
        return refuse("is still running; let it end, or cancel it");
    };
    let Some(request) = store.get(REQUESTS, id)? else { return refuse("has been forgotten") };
    let request = request.parse()?;
    let left_hosts_out = store.get(LEFT_OUT, id)?.is_some();

    if let Some(flow) = record.step_of.filter(|_| !left_hosts_out) {
        return refuse(&format!("is a step; retry its flow, {flow}"));
    }
    if request.kind() == JobKind::Shell {
        return refuse("is a shell; open another with `covey shell`");
    }
    if record.sync.is_some() {
        return refuse("is a sync's; `covey sync resume` tries its failed hosts again");
    }
    if request.client_path().is_some() || request.sealed.is_some() {
        return refuse("needs its client's files or secrets; use `covey job retry`");
    }
    if request.is_on_master() && request.kind() == JobKind::Push && record.user != caller.name() {
        return refuse(&format!("sends an upload of {}, who alone can retry it", record.user));
    }
    if request.kind() != JobKind::Flow && counts.to_retry(include_lost) == 0 && !left_hosts_out {
        return refuse(match counts.lost {
            0 => "was ok on every host",
            _ => "has only lost hosts left, where it may have run; give include_lost",
        });
    }
    let retry = JobRequest { dry_run, ..request.into_retry(id, include_lost) };
    match hosts {
        Some(_) if retry.kind() == JobKind::Flow => {
            refuse("is a flow, which is resumed on all its hosts")
        }
        Some(set) => Ok(retry.retried_only_on(&set)),
        None => Ok(retry),
    }
}

pub(super) fn stored_input(
    store: &dyn Store,
    caller: &Caller,
    earlier: JobId,
) -> Result<StoredInput, ApiError> {
    let record = own_job(store, caller, earlier)?;
    let input =
        StoredInput { job: record.input_of.unwrap_or(earlier), size_bytes: record.input_bytes };
    let why = if record.input_end != Some(InputEnd::Complete) {
        "the master never had all of it"
    } else if input.size_bytes > 0 && usable_file(store, input_of(input.job))?.is_none() {
        "the master no longer has it"
    } else {
        return Ok(input);
    };
    Err(ApiError::invalid(format!("cannot use the input of job {earlier} again: {why}")))
}

/// If a push that is retried has given its files to some hosts, returns the job that did, and the hash of their list.
pub(super) fn delivered_listing(
    store: &dyn Store,
    caller: &Caller,
    earlier: JobId,
) -> Result<Option<(JobId, ByteArray<32>)>, ApiError> {
    let record = own_job(store, caller, earlier)?;
    let is_delivered =
        record.listing_of.is_some() || record.summary.is_some_and(|counts| counts.ok > 0);
    Ok(record
        .listing
        .filter(|_| is_delivered)
        .map(|listing| (record.listing_of.unwrap_or(earlier), listing)))
}

pub(super) fn own_job(
    store: &dyn Store,
    caller: &Caller,
    id: JobId,
) -> Result<JobRecord, ApiError> {
    let record = store.get(JOBS, id)?.filter(|record| caller.owns(&record.user));
    record.ok_or_else(|| ApiError::invalid(format!("there is no job {id}")))
}
