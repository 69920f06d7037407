//! Trouble that someone should know of. An alert fires once, however often its cause comes, until it is resolved.

use covey_api::Alert;
use covey_job::{Ability, plain_text};
use covey_link::unix_ms;

use super::{Caller, Fleet, timestamp};
use crate::store::ALERTS;

const KEEP_RESOLVED_MS: u64 = 86_400_000;

impl Fleet {
    pub(super) fn load_alerts(&mut self) -> anyhow::Result<()> {
        let alerts = self
            .state
            .all(ALERTS)
            .map(|it| it.map(|it| ((it.alert.clone(), it.subject.clone()), it)));
        self.alerts = alerts.collect::<anyhow::Result<_>>()?;
        Ok(())
    }

    /// Those that fire come first.
    pub(crate) fn alerts(&mut self, caller: &Caller) -> Vec<Alert> {
        self.forget_resolved();
        let is_seen = |it: &&Alert| {
            caller.user.can(Ability::Admin) || it.user.as_deref() == Some(caller.name())
        };
        let mut alerts = Vec::from_iter(self.alerts.values().filter(is_seen).cloned());
        alerts.sort_by_key(|it| it.resolved.is_some());
        alerts
    }

    /// `user` may see it, besides admins.
    pub(super) fn fire_alert(
        &mut self,
        kind: &str,
        subject: &str,
        user: Option<&str>,
        detail: &str,
    ) {
        self.forget_resolved();
        let firing =
            self.alerts.get(&(kind.into(), subject.into())).filter(|it| it.resolved.is_none());
        let (since, detail) = (firing.map(|it| it.since.clone()), plain_text(detail));
        since.is_none().then(|| tracing::warn!("alert: {kind} {subject}: {detail}"));
        let since = since.unwrap_or_else(|| timestamp(unix_ms()));
        self.save_alert(Alert {
            alert: kind.into(),
            subject: subject.into(),
            detail,
            since,
            resolved: None,
            user: user.map(Into::into),
        });
    }

    pub(super) fn resolve_alert(&mut self, kind: &str, subject: &str) {
        if let Some(alert) =
            self.alerts.get(&(kind.into(), subject.into())).filter(|it| it.resolved.is_none())
        {
            self.save_alert(Alert { resolved: Some(timestamp(unix_ms())), ..alert.clone() });
        }
    }

    fn save_alert(&mut self, alert: Alert) {
        self.staged.push(ALERTS.put(key_of(&alert), &alert));
        self.alerts.insert((alert.alert.clone(), alert.subject.clone()), alert);
    }

    fn forget_resolved(&mut self) {
        let oldest = timestamp(unix_ms().saturating_sub(KEEP_RESOLVED_MS));
        let old =
            self.alerts.extract_if(.., |_, it| it.resolved.as_ref().is_some_and(|at| *at < oldest));
        self.staged.extend(old.map(|(_, alert)| ALERTS.delete(key_of(&alert))));
    }
}

fn key_of(alert: &Alert) -> blake3::Hash {
    blake3::hash(format!("{}\0{}", alert.alert, alert.subject).as_bytes())
}
