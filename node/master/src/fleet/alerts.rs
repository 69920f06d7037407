//! Trouble that someone should know of. An alert fires once, however often its cause comes, until it is resolved.

use std::collections::BTreeMap;

use covey_access::Ability;
use covey_api::Alert;
use covey_base::{steady_ms, unix_ms};
use covey_report::plain_text;
use covey_spec::shorten;
use covey_types::{JobId, UnixMs};

use super::{Caller, Fleet, random_u64, timestamp};
use crate::store::{ALERTS, NOTICES, Notice};

const KEEP_RESOLVED_MS: u64 = 86_400_000;
/// Of one kind, resolved or not. Further subjects share one, so that no stranger can fill the store.
const MAX_EACH: usize = 1000;
const OTHERS: &str = "(others)";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Trouble {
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
}

impl Trouble {
    pub(super) const ALL: [Self; 11] = [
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
    ];
}

impl std::fmt::Display for Trouble {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

#[derive(Default)]
pub(super) struct Alerts {
    /// By kind and subject, each with when its cause last came.
    all: BTreeMap<String, BTreeMap<String, (Alert, UnixMs)>>,
    last_notice: Option<JobId>,
}

impl Alerts {
    pub(super) fn firing(&self, kind: Trouble) -> impl Iterator<Item = &(Alert, UnixMs)> {
        let all = self.all.get(&kind.to_string()).into_iter().flat_map(BTreeMap::values);
        all.filter(|(alert, _)| alert.resolved.is_none())
    }

    fn get(&mut self, kind: Trouble, subject: &str) -> Option<&mut (Alert, UnixMs)> {
        self.all.get_mut(&kind.to_string())?.get_mut(subject)
    }

    fn insert(&mut self, alert: Alert) {
        self.all
            .entry(alert.alert.clone())
            .or_default()
            .insert(alert.subject.clone(), (alert, steady_ms()));
    }
}

impl Fleet {
    pub(super) fn load_alerts(&mut self) -> anyhow::Result<()> {
        self.alerts.last_notice =
            self.state.down_from(NOTICES, JobId(u64::MAX)).next().transpose()?.map(|it| it.id);
        self.state.all(ALERTS).try_for_each(|alert| alert.map(|it| self.alerts.insert(it)))
    }

    pub(crate) fn alerts(&self, caller: &Caller) -> impl Iterator<Item = &Alert> {
        let all = self.alerts.all.values().flat_map(BTreeMap::values).map(|(alert, _)| alert);
        all.filter(|it| {
            caller.user.can(Ability::Audit) || it.user.as_deref() == Some(caller.name())
        })
    }

    /// `user` may see it, besides those who may audit. A later detail is stored only with the alert's end.
    pub(super) fn fire_alert(
        &mut self,
        kind: Trouble,
        subject: &str,
        user: Option<&str>,
        detail: &str,
    ) {
        let known = self.alerts.all.get(&kind.to_string());
        let has_room = known.is_none_or(|it| it.len() < MAX_EACH || it.contains_key(subject));
        let (subject, user, detail) = match has_room {
            true => (subject, user, plain_text(detail)),
            false => (OTHERS, None, plain_text(&format!("{subject}: {detail}"))),
        };
        match self.alerts.get(kind, subject) {
            Some((alert, last_ms)) if alert.resolved.is_none() => {
                (alert.detail, *last_ms) = (detail, steady_ms())
            }
            _ => {
                tracing::warn!("alert: {kind} {subject}: {}", shorten(&detail));
                let (since, user) = (timestamp(unix_ms()), user.map(Into::into));
                self.announce(Alert {
                    alert: kind.to_string(),
                    subject: subject.into(),
                    detail,
                    since,
                    resolved: None,
                    user,
                });
            }
        }
    }

    pub(super) fn resolve_alert(&mut self, kind: Trouble, subject: &str) {
        if let Some((alert, _)) =
            self.alerts.get(kind, subject).filter(|it| it.0.resolved.is_none()).cloned()
        {
            tracing::info!("resolved: {kind} {subject}");
            self.announce(Alert { resolved: Some(timestamp(unix_ms())), ..alert });
        }
    }

    /// Fires for these subjects, each with its detail, and resolves the others of the kind.
    pub(super) fn set_alerts(&mut self, kind: Trouble, found: BTreeMap<String, String>) {
        let began = steady_ms();
        found.iter().for_each(|(subject, detail)| self.fire_alert(kind, subject, None, detail));
        self.resolve_where(kind, |subject, last_ms| {
            !found.contains_key(subject) && (subject != OTHERS || last_ms < began)
        });
    }

    /// `is_over` has a subject, and when its cause last came.
    pub(super) fn resolve_where(&mut self, kind: Trouble, is_over: impl Fn(&str, UnixMs) -> bool) {
        let over =
            self.alerts.firing(kind).filter(|(alert, last_ms)| is_over(&alert.subject, *last_ms));
        for subject in Vec::from_iter(over.map(|(alert, _)| alert.subject.clone())) {
            self.resolve_alert(kind, &subject);
        }
    }

    pub(super) fn forget_resolved(&mut self) {
        let oldest = timestamp(unix_ms().saturating_sub(KEEP_RESOLVED_MS));
        for alerts in self.alerts.all.values_mut() {
            let old = alerts
                .extract_if(.., |_, (it, _)| it.resolved.as_ref().is_some_and(|at| *at < oldest));
            self.staged.extend(old.map(|(_, (alert, _))| ALERTS.delete(key_of(&alert))));
        }
    }

    /// The change and the webhook's notice of it are one commit.
    fn announce(&mut self, alert: Alert) {
        self.staged.push(ALERTS.put(key_of(&alert), &alert));
        if self.master.config.webhook.is_some() {
            let id = *self.alerts.last_notice.insert(JobId::next(
                self.alerts.last_notice,
                unix_ms(),
                random_u64(),
            ));
            self.staged.push(NOTICES.put(id, &Notice { id, alert: alert.clone() }));
        }
        self.alerts.insert(alert);
    }
}

fn key_of(alert: &Alert) -> blake3::Hash {
    blake3::hash(format!("{}\0{}", alert.alert, alert.subject).as_bytes())
}
