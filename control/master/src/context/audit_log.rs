//! Writes the audit log, which is a hash chain.

use std::collections::BTreeMap;

use covey_api_types::{AuditHead, AuditRecord};
use covey_types::{MonoTime, RateLimiter};

use super::commits::Commits;
use crate::api::AuditAction;
use crate::store::{AUDIT_HEAD, AuditedHosts, ReadTables, Store, StoreError, audit_rows};

/// With these limits no one can fill the disk by being refused, or drown out another's refusals.
const LIMITED_PER_SECOND: u32 = 2;
const LIMITED_BURST: u32 = 100;

pub(super) struct AuditLog {
    head: AuditHead,
    limits: BTreeMap<(AuditAction, String), Limit>,
}

#[derive(Default)]
struct Limit {
    rate: RateLimiter,
    left_out: u64,
}

impl AuditLog {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        Ok(Self { head: store.get(AUDIT_HEAD, ())?.unwrap_or_default(), limits: BTreeMap::new() })
    }

    pub(super) fn last_number(&self) -> u64 {
        self.head.records
    }

    /// Gives the record its number and its hash.
    pub(super) fn append(
        &mut self,
        commits: &mut Commits,
        record: AuditRecord,
        hosts: Option<&AuditedHosts>,
    ) {
        for row in audit_rows(&self.head.append(record), hosts) {
            commits.history_mut().audit_bytes += row.size_bytes() as u64;
            commits.stage(row);
        }
        commits.stage(AUDIT_HEAD.put((), &self.head));
    }

    /// Returns the detail to record, or `None` if the actor is over its rate.
    pub(super) fn admit(
        &mut self,
        now: MonoTime,
        actor: &str,
        action: AuditAction,
        detail: &str,
    ) -> Option<String> {
        let limit = self.limits.entry((action, actor.into())).or_default();
        if !limit.rate.take(now, LIMITED_PER_SECOND, LIMITED_BURST) {
            limit.left_out += 1;
            return None;
        }
        Some(match std::mem::take(&mut limit.left_out) {
            0 => detail.into(),
            count => format!("(after {count} more that were left out) {detail}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::MemoryStore;

    #[test]
    fn a_noisy_actor_is_counted_and_silences_no_other() {
        let mut log = AuditLog::load(&MemoryStore::default()).unwrap();
        let mut admit =
            |ms, actor| log.admit(MonoTime::from_ms(ms), actor, AuditAction::Refusal, "no");
        let kept = (0..150).filter_map(|_| admit(1_000_000, "eve")).count();
        assert_eq!(kept, LIMITED_BURST as usize);
        assert_eq!(admit(1_000_000, "bob").unwrap(), "no");
        assert_eq!(admit(1_001_000, "eve").unwrap(), "(after 50 more that were left out) no");
    }
}
