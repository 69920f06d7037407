//! Trouble that someone should know of. An alert fires once, however often its cause comes, until it is resolved.

mod evaluator;

use std::collections::BTreeMap;

use covey_access::Ability;
use covey_report::plain_text;
use covey_spec::shorten;
use covey_types::{JobId, MonoTime};

pub(crate) use self::evaluator::AlertEvaluator;
use crate::api::Caller;
use crate::context::Context;
use crate::store::{ALERTS, AlertRecord, ReadTables, StoreError, WEBHOOK_QUEUE, WebhookMessage};
use crate::text::rfc3339;

const KEEP_RESOLVED_MS: u64 = 86_400_000;
/// The most alerts of one kind, resolved or not. Further subjects share one, so that no stranger can fill the store.
const MAX_PER_KIND: usize = 1000;
const OTHER_SUBJECTS: &str = "(others)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AlertKind {
    HostsDown,
    RelayDown,
    Quorum,
    StandbyDown,
    FailureRate,
    Disk,
    Certificate,
    Security,
    Refusals,
    Mismatch,
    Schedule,
    Artifact,
    Sync,
    Workload,
    CrashLoop,
}

impl AlertKind {
    const ALL: [Self; 15] = [
        Self::HostsDown,
        Self::RelayDown,
        Self::Quorum,
        Self::StandbyDown,
        Self::FailureRate,
        Self::Disk,
        Self::Certificate,
        Self::Security,
        Self::Refusals,
        Self::Mismatch,
        Self::Schedule,
        Self::Artifact,
        Self::Sync,
        Self::Workload,
        Self::CrashLoop,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::HostsDown => "hosts_down",
            Self::RelayDown => "relay_down",
            Self::Quorum => "quorum",
            Self::StandbyDown => "standby_down",
            Self::FailureRate => "failure_rate",
            Self::Disk => "disk",
            Self::Certificate => "certificate",
            Self::Security => "security",
            Self::Refusals => "refusals",
            Self::Mismatch => "mismatch",
            Self::Schedule => "schedule",
            Self::Artifact => "artifact",
            Self::Sync => "sync",
            Self::Workload => "workload",
            Self::CrashLoop => "crash_loop",
        }
    }
}

#[derive(Default)]
pub(crate) struct Alerts {
    /// By the kind's name, which may be a later version's, and then by subject.
    all: BTreeMap<String, BTreeMap<String, Entry>>,
    last_webhook_id: Option<JobId>,
}

struct Entry {
    alert: AlertRecord,
    /// When the alert's cause last came.
    last_cause: MonoTime,
}

impl Alerts {
    pub(crate) fn load(cx: &Context) -> Result<Self, StoreError> {
        let newest = cx.store.down_from(WEBHOOK_QUEUE, JobId(u64::MAX)).next().transpose()?;
        let mut alerts = Self { last_webhook_id: newest.map(|it| it.id), ..Self::default() };
        for alert in cx.store.all(ALERTS) {
            alerts.insert(cx.now.steady, alert?);
        }
        Ok(alerts)
    }

    pub(crate) fn visible_to(&self, caller: &Caller) -> impl Iterator<Item = &AlertRecord> {
        let all = self.all.values().flat_map(BTreeMap::values).map(|entry| &entry.alert);
        all.filter(|alert| {
            caller.user.can(Ability::Audit) || alert.user.as_deref() == Some(caller.name())
        })
    }

    pub(crate) fn count_firing(&self) -> Vec<(&'static str, usize)> {
        AlertKind::ALL.map(|kind| (kind.name(), self.firing(kind).count())).into()
    }

    /// `user` may see the alert, besides those who may audit. If it fires already, the new detail is stored
    /// only when it is resolved.
    pub(crate) fn fire(
        &mut self,
        cx: &mut Context,
        kind: AlertKind,
        subject: &str,
        user: Option<&str>,
        detail: &str,
    ) {
        let of_kind = self.all.entry(kind.name().into()).or_default();
        let (subject, user, detail) =
            if of_kind.len() < MAX_PER_KIND || of_kind.contains_key(subject) {
                (subject, user, plain_text(detail))
            } else {
                (OTHER_SUBJECTS, None, plain_text(&format!("{subject}: {detail}")))
            };
        if let Some(entry) = of_kind.get_mut(subject).filter(|entry| entry.alert.resolved.is_none())
        {
            entry.alert.detail = detail;
            entry.last_cause = cx.now.steady;
            return;
        }
        tracing::warn!("alert: {} {subject}: {}", kind.name(), shorten(&detail));
        let alert = AlertRecord {
            kind: kind.name().into(),
            subject: subject.into(),
            detail,
            since: rfc3339(cx.now.wall),
            resolved: None,
            user: user.map(Into::into),
        };
        self.announce(cx, alert);
    }

    pub(crate) fn resolve(&mut self, cx: &mut Context, kind: AlertKind, subject: &str) {
        let entry = self.all.get(kind.name()).and_then(|of_kind| of_kind.get(subject));
        if let Some(Entry { alert, .. }) = entry.filter(|entry| entry.alert.resolved.is_none()) {
            tracing::info!("resolved: {} {subject}", kind.name());
            let alert = AlertRecord { resolved: Some(rfc3339(cx.now.wall)), ..alert.clone() };
            self.announce(cx, alert);
        }
    }

    /// Fires for these subjects, each with its detail, and resolves the other alerts of the kind.
    fn set_all(&mut self, cx: &mut Context, kind: AlertKind, found: &BTreeMap<String, String>) {
        for (subject, detail) in found {
            self.fire(cx, kind, subject, None, detail);
        }
        let now = cx.now.steady;
        self.resolve_where(cx, kind, |subject, last_cause| {
            !found.contains_key(subject) && (subject != OTHER_SUBJECTS || last_cause < now)
        });
    }

    /// `is_over` gets each firing alert's subject, and when its cause last came.
    pub(crate) fn resolve_where(
        &mut self,
        cx: &mut Context,
        kind: AlertKind,
        is_over: impl Fn(&str, MonoTime) -> bool,
    ) {
        let over =
            self.firing(kind).filter(|entry| is_over(&entry.alert.subject, entry.last_cause));
        for subject in Vec::from_iter(over.map(|entry| entry.alert.subject.clone())) {
            self.resolve(cx, kind, &subject);
        }
    }

    fn forget_old(&mut self, cx: &mut Context) {
        // Times in this form sort as their texts do.
        let oldest = rfc3339(cx.now.wall.minus_ms(KEEP_RESOLVED_MS));
        for of_kind in self.all.values_mut() {
            let old = of_kind.extract_if(.., |_, entry| {
                entry.alert.resolved.as_ref().is_some_and(|at| *at < oldest)
            });
            cx.stage_all(old.map(|(_, entry)| ALERTS.delete(key_of(&entry.alert))));
        }
    }

    fn firing(&self, kind: AlertKind) -> impl Iterator<Item = &Entry> {
        let of_kind = self.all.get(kind.name()).into_iter().flat_map(BTreeMap::values);
        of_kind.filter(|entry| entry.alert.resolved.is_none())
    }

    /// Stores a change of an alert, in one commit with the webhook's message about it.
    fn announce(&mut self, cx: &mut Context, alert: AlertRecord) {
        cx.stage(ALERTS.put(key_of(&alert), &alert));
        if cx.config.has_webhook {
            let id = JobId::next(self.last_webhook_id, cx.now.wall, cx.random());
            self.last_webhook_id = Some(id);
            cx.stage(WEBHOOK_QUEUE.put(id, &WebhookMessage { id, alert: alert.clone() }));
        }
        self.insert(cx.now.steady, alert);
    }

    fn insert(&mut self, now: MonoTime, alert: AlertRecord) {
        let of_kind = self.all.entry(alert.kind.clone()).or_default();
        of_kind.insert(alert.subject.clone(), Entry { alert, last_cause: now });
    }
}

fn key_of(alert: &AlertRecord) -> blake3::Hash {
    blake3::hash(format!("{}\0{}", alert.kind, alert.subject).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{admin, context, take_staged};

    #[test]
    fn an_alert_is_announced_once_when_it_fires_and_once_when_it_is_resolved() {
        let mut cx = context();
        cx.config.has_webhook = true;
        let mut alerts = Alerts::default();
        for detail in ["first", "second"] {
            alerts.fire(&mut cx, AlertKind::Disk, "zone root", None, detail);
        }
        for _ in 0..2 {
            alerts.set_all(&mut cx, AlertKind::Disk, &BTreeMap::new());
        }
        assert_eq!(
            take_staged(&mut cx).iter().filter(|change| WEBHOOK_QUEUE.has(change)).count(),
            2
        );
        let alert = alerts.visible_to(&admin()).next().cloned().unwrap();
        assert_eq!((alert.detail.as_str(), alert.resolved.is_some()), ("second", true));
    }

    #[test]
    fn subjects_past_the_limit_share_one_alert() {
        let mut cx = context();
        let mut alerts = Alerts::default();
        for source in 0..2 * MAX_PER_KIND {
            alerts.fire(&mut cx, AlertKind::Refusals, &source.to_string(), None, "many");
        }
        assert_eq!(alerts.firing(AlertKind::Refusals).count(), MAX_PER_KIND + 1);
    }
}
