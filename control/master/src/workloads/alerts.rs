//! The alerts about workloads. A batch has none, since whoever runs it hears how it ends.

use covey_api_types::WorkloadState;
use covey_workload::without_output;

use super::catalog::Catalog;
use crate::alerts::{AlertKind, Alerts};
use crate::context::Context;
use crate::store::WorkloadRecord;

/// Raises an alert for each workload that has stayed short of instances, or has one that keeps failing.
pub(super) fn evaluate(cx: &mut Context, catalog: &mut Catalog, alerts: &mut Alerts) {
    let now = cx.now.steady;
    for workload in catalog.iter_mut().filter(|it| it.batch.is_none()) {
        let is_short = workload.standing.unavailable > 0
            || matches!(workload.state(), WorkloadState::Degraded | WorkloadState::Failed);
        workload.short_since = is_short.then(|| workload.short_since.unwrap_or(now));
        let WorkloadRecord { name, owner, .. } = &workload.record;
        if workload.short_since.is_some_and(|since| now.since(since) >= cx.config.alert_after) {
            alerts.fire(
                cx,
                AlertKind::Workload,
                name,
                Some(owner),
                without_output(&workload.describe().summary()),
            );
        }
        if let Some(detail) = &workload.standing.crash_loop {
            alerts.fire(cx, AlertKind::CrashLoop, name, Some(owner), without_output(detail));
        }
    }
    alerts.resolve_where(cx, AlertKind::Workload, |_, last_cause| last_cause < now);
    // An instance that has just moved has yet to show whether it fails there too.
    let has_recovered = |name: &str| {
        catalog
            .named(name)
            .is_none_or(|it| it.standing.crash_loop.is_none() && it.standing.unavailable == 0)
    };
    alerts.resolve_where(cx, AlertKind::CrashLoop, |name, last_cause| {
        last_cause < now && has_recovered(name)
    });
}
