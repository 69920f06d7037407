//! Turns a copy of the fleet's state, which may be out of date, into the start of a new epoch.

use anyhow::Context;
use covey_api::AuditRecord;
use covey_base::wall_time;
use covey_link::MasterContact;
use covey_master_core::{AuditAction, rfc3339};

use crate::credentials::Member;
use crate::raft::Storage;
use crate::store::{
    AUDIT, AUDIT_HEAD, CLUSTER_META, Change, Database, HISTORY, JOBS, JOIN_TOKENS, MASTERS,
    ReadTables, SCHEDULES, UNFINISHED_FLOWS, UNFINISHED_JOBS, last_host_number,
};

/// Hosts that enrolled after the copy was made hold numbers which the copy does not know of.
const HOST_NUMBER_GAP: u32 = 1_000_000;

/// Makes `member` the only master. `how` begins the audit record.
///
/// A member that has a number keeps it, and will tell the masters that it replaces to stop.
pub(super) fn begin(
    storage: Storage,
    mut member: Member,
    contact: &MasterContact,
    how: &str,
) -> anyhow::Result<()> {
    let store = storage.state();
    let mut changes = Vec::new();
    let mut meta = store.get(CLUSTER_META, ())?.context("it holds no fleet")?;
    // The epoch goes by the clock, so that it also passes epochs which began after the copy was made.
    meta.epoch = (meta.epoch + 1).max(wall_time().as_ms() / 1000);
    meta.first_free_host = last_host_number(&store, &meta)?
        .checked_add(HOST_NUMBER_GAP)
        .context("the fleet has no host numbers left")?;
    meta.deposed.clear();
    for old in store.all(MASTERS) {
        let old = old?;
        changes.push(MASTERS.delete(old.number));
        if member.number.is_some_and(|own| own != old.number) {
            meta.deposed.push((old.number, old.contact.join));
        }
    }
    let number = *member.number.get_or_insert_with(|| {
        meta.last_master += 1;
        meta.last_master
    });
    changes.push(CLUSTER_META.put((), &meta));
    changes.push(MASTERS.put(number, &member.voter_record(number, contact)?));
    // A join token may have been spent since the copy was made.
    for token in store.all(JOIN_TOKENS) {
        changes.push(JOIN_TOKENS.delete((*token?.hash).into()));
    }

    let jobs = suspend_jobs(&store, &mut changes)?;
    let schedules = pause_schedules(&store, &mut changes)?;
    let mut detail = format!("{how}; the epoch is now {}; ", meta.epoch);
    if jobs.is_empty() {
        detail += "no job was unfinished";
    } else {
        detail += &format!("these jobs are paused: {}", jobs.join(" "));
    }
    if !schedules.is_empty() {
        detail += &format!("; these schedules are paused: {}", schedules.join(" "));
    }
    tracing::warn!("{detail}");
    changes.extend(audit(&store, &detail)?);
    storage.start_afresh(number, &contact.join, changes)?;
    member.save()
}

/// Returns the ids of the jobs and flows that a user must continue.
fn suspend_jobs(store: &Database, changes: &mut Vec<Change>) -> anyhow::Result<Vec<String>> {
    let mut suspended = Vec::new();
    for unfinished in store.all(UNFINISHED_JOBS) {
        let mut unfinished = unfinished?;
        let mut job = store.get(JOBS, unfinished.job)?.context("it lacks one of its jobs")?;
        job.is_inherited = true;
        job.is_suspended = true;
        unfinished.absent.clear();
        changes.extend([JOBS.put(job.id, &job), UNFINISHED_JOBS.put(job.id, &unfinished)]);
        if job.step_of.is_none() {
            suspended.push(job.id.to_string());
        }
    }
    for unfinished in store.all(UNFINISHED_FLOWS) {
        let mut flow = store.get(JOBS, unfinished?.job)?.context("it lacks one of its flows")?;
        flow.is_suspended = true;
        changes.push(JOBS.put(flow.id, &flow));
        suspended.push(flow.id.to_string());
    }
    Ok(suspended)
}

/// Returns the names of the schedules that were not paused already.
fn pause_schedules(store: &Database, changes: &mut Vec<Change>) -> anyhow::Result<Vec<String>> {
    let mut paused = Vec::new();
    for schedule in store.all(SCHEDULES) {
        let mut schedule = schedule?;
        if !schedule.is_paused {
            schedule.is_paused = true;
            changes.push(SCHEDULES.put(schedule.key(), &schedule));
            paused.push(schedule.name);
        }
    }
    Ok(paused)
}

fn audit(store: &Database, detail: &str) -> anyhow::Result<[Change; 3]> {
    let mut head = store.get(AUDIT_HEAD, ())?.unwrap_or_default();
    let record = head.append(AuditRecord {
        time: rfc3339(wall_time()),
        actor: "the master".into(),
        action: AuditAction::Change.name().into(),
        detail: covey_report::plain_text(detail),
        ..AuditRecord::default()
    });
    let row = AUDIT.put(record.number, &record);
    let mut history = store.history()?;
    history.audit_bytes += row.size_bytes() as u64;
    Ok([row, AUDIT_HEAD.put((), &head), HISTORY.put((), &history)])
}
