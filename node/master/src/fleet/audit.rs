//! Writes the audit log. A record is committed together with the change that it tells of.

use std::collections::HashMap;

use covey_api::{AuditHead, AuditRecord};
use covey_base::{steady_ms, unix_ms};
use covey_report::plain_text;
use covey_spec::shorten;
use covey_types::{HostId, JobId, RateLimiter};

use super::alerts::Trouble;
use super::{Fleet, timestamp};
use crate::store::{AUDIT, AUDIT_HEAD};

/// No one can fill the disk by being refused, or drown out another's refusals.
const NOISE_A_SECOND: u32 = 2;
const NOISE_BURST: u32 = 100;

#[derive(Default)]
pub(super) struct Audit {
    pub(super) head: AuditHead,
    /// For each noisy actor, with how many of its records have been left out.
    noise: HashMap<String, (RateLimiter, u64)>,
}

impl Fleet {
    pub(super) fn load_audit(&mut self) -> anyhow::Result<()> {
        self.audit.head = self.state.get(AUDIT_HEAD, ())?.unwrap_or_default();
        Ok(())
    }

    pub(crate) fn audit(&mut self, actor: &str, action: &str, job: Option<JobId>, detail: &str) {
        let (time, actor, action) = (timestamp(unix_ms()), actor.into(), action.into());
        let detail = plain_text(detail);
        let record = self.audit.head.append(AuditRecord {
            time,
            actor,
            action,
            job,
            detail,
            ..AuditRecord::default()
        });
        let row = AUDIT.put(record.number, &record);
        self.history().audit_bytes += row.size_bytes() as u64;
        self.staged.extend([row, AUDIT_HEAD.put((), &self.audit.head)]);
    }

    /// For what anyone can cause as often as they like. `actor` is a user, a host, or a word for a stranger.
    pub(crate) fn audit_noise(
        &mut self,
        actor: &str,
        action: &str,
        job: Option<JobId>,
        detail: &str,
    ) {
        let (allowance, left_out) =
            self.audit.noise.entry(format!("{action} {actor}")).or_default();
        if !allowance.take(steady_ms(), NOISE_A_SECOND, NOISE_BURST) {
            *left_out += 1;
            return;
        }
        match std::mem::take(left_out) {
            0 => self.audit(actor, action, job, detail),
            count => self.audit(
                actor,
                action,
                job,
                &format!("(after {count} more that were left out) {detail}"),
            ),
        }
    }

    pub(super) fn note_denial(&mut self, host: HostId, job: JobId, reason: &str) {
        self.audit_noise(&format!("host {}", self.host_name(host)), "refusal", Some(job), reason);
    }

    /// A host has been sent, or has done, what only an attack or a grave fault explains.
    pub(super) fn raise_alarm(&mut self, host: HostId, job: Option<JobId>, reason: &str) {
        let actor = format!("host {}", self.host_name(host));
        self.audit_noise(&actor, "security", job, reason);
        self.vigil.security_events += 1;
        self.fire_alert(Trouble::Security, &actor, None, &shorten(reason));
    }
}
