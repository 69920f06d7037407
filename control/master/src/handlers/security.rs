//! What the audit log and the alerts are told of logins, refusals, forgeries and journals that do not match.

use std::collections::BTreeSet;

use covey_api_types::Mismatch;
use covey_spec::shorten;
use covey_types::{HostId, JobId};
use covey_wire::Down;
use covey_wire::tree::MASTER;

use crate::alerts::AlertKind;
use crate::api::request::{AuditLogin, AuditRefusal};
use crate::api::{AuditAction, JournalAsked};
use crate::context::Context;
use crate::error::ApiError;
use crate::store::{MISMATCHES, ReadTables};
use crate::subsystems::Subsystems;
use crate::text::host_actor;

/// The most new mismatches that one check of one host adds to the audit log. The rest wait for the next.
const MAX_NEW_MISMATCHES: usize = 100;

pub(super) fn raise_alarm(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    job: Option<JobId>,
    reason: &str,
) {
    let actor = host_actor(state.hosts.name(host));
    cx.audit_limited(&actor, AuditAction::Security, job, reason);
    cx.counters.security_events += 1;
    state.alerts.fire(cx, AlertKind::Security, &actor, None, &shorten(reason));
}

/// Any relay on the way may have forged the message, so the alarm names the one nearest to the host.
pub(super) fn report_forgery(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    parent: HostId,
) {
    let reason = format!("passed on a message without the MAC of {}", state.hosts.name(host));
    raise_alarm(state, cx, if parent == MASTER { host } else { parent }, None, &reason);
}

pub(super) fn ask_for_journal(
    state: &Subsystems,
    cx: &mut Context,
    host: HostId,
    id: u64,
    after: JobId,
) -> Option<JournalAsked> {
    let key = state.hosts.registry.get(host).filter(|_| state.hosts.is_online(host))?.key;
    cx.send(host, Down::Journal { id, after });
    let open = BTreeSet::from_iter(state.jobs.on_host(host).map(|job| job.record().id));
    Some(JournalAsked { key, open, last_job: cx.last_job_id() })
}

/// Each mismatch goes in the audit log once, and raises an alert that lasts until a check finds none.
pub(super) fn record_mismatches(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    mismatches: &[Mismatch],
) -> Result<(), ApiError> {
    let actor = host_actor(state.hosts.name(host));
    if mismatches.is_empty() {
        state.alerts.resolve(cx, AlertKind::Mismatch, &actor);
    }
    let mut recorded = 0;
    for Mismatch { job, problem } in mismatches {
        if recorded < MAX_NEW_MISMATCHES && cx.store.get(MISMATCHES, (*job, host))?.is_none() {
            cx.stage(MISMATCHES.put((*job, host), &()));
            cx.audit(&actor, AuditAction::Mismatch, Some(*job), problem);
            state.alerts.fire(
                cx,
                AlertKind::Mismatch,
                &actor,
                None,
                &format!("job {job}: {problem}"),
            );
            recorded += 1;
        }
    }
    Ok(())
}

/// A host that has gone offline meanwhile is not worth a record.
pub(super) fn record_unchecked(state: &Subsystems, cx: &mut Context, host: HostId, error: &str) {
    if state.hosts.is_online(host) {
        cx.audit_limited(
            &host_actor(state.hosts.name(host)),
            AuditAction::Mismatch,
            None,
            &format!("not checked: {error}"),
        );
    }
}

pub(super) fn audit_login(cx: &mut Context, AuditLogin { user, detail }: AuditLogin) {
    // A user without rights has no other way to fill the log, and is not given this one.
    if user.rights.is_empty() {
        cx.audit_limited(&user.name, AuditAction::Login, None, &detail);
    } else {
        cx.audit(&user.name, AuditAction::Login, None, &detail);
    }
}

pub(super) fn audit_refusal(
    state: &mut Subsystems,
    cx: &mut Context,
    AuditRefusal { actor, source, detail }: AuditRefusal,
) {
    cx.audit_limited(&actor, AuditAction::Refusal, None, &detail);
    if let Some(source) = source {
        state.alert_evaluator.note_refusal(cx, &mut state.alerts, &source, &detail);
    }
}
