//! Records what a host reports of its instances: how each stands, and what it uses.

use covey_types::HostId;
use covey_wire::{Goal, Report};
use covey_workload::{Cause, InstanceReason, InstanceStatus, Usage};

use super::catalog::Catalog;
use super::instances::{Instance, Instances, Key};
use super::usage;
use crate::api::LogSource;
use crate::context::{Context, Urgency};
use crate::hosts::Hosts;

/// What a host reports waits this long for other writes to share its commit.
const STORE_STATUS_WITHIN: Urgency = Urgency { within_ms: 50 };

pub(super) struct ReportRecorder<'a> {
    pub(super) catalog: &'a mut Catalog,
    pub(super) instances: &'a mut Instances,
    pub(super) hosts: &'a Hosts,
}

#[derive(Default)]
pub(super) struct Recorded {
    /// The instances whose indices must be looked at again.
    pub(super) changed: Vec<Key>,
    /// The host has an instance that the master does not know of.
    pub(super) has_unknown_instances: bool,
}

impl ReportRecorder<'_> {
    pub(super) fn record(&mut self, cx: &mut Context, host: HostId, report: Report) -> Recorded {
        let mut recorded = Recorded::default();
        for (id, status) in report.instances {
            match self.instances.find_on(host, id) {
                Some(key) => {
                    recorded.changed.extend(self.record_status(cx, key, status).then_some(key))
                }
                None => recorded.has_unknown_instances = true,
            }
        }
        let known = |(id, usage)| Some((self.instances.find_on(host, id)?, usage));
        let measured = Vec::from_iter(report.usage.into_iter().filter_map(known));
        if !measured.is_empty() {
            self.instances.note_usage(host, &measured);
            measured.iter().for_each(|(key, usage)| self.record_usage(cx, *key, usage));
        }
        recorded
    }

    fn record_usage(&mut self, cx: &mut Context, key: Key, usage: &Usage) {
        let (Some(instance), Some(workload)) =
            (self.instances.get(key), self.catalog.get_mut(key.workload))
        else {
            return;
        };
        let mut has_grown = false;
        for (task, &used) in instance.shape.spec.tasks.keys().zip(&usage.tasks) {
            has_grown |= usage::record(&mut workload.record.usage, cx.now.wall, task, used);
        }
        if has_grown {
            cx.with_urgency(STORE_STATUS_WITHIN, |cx| workload.save(cx));
        }
    }

    /// Returns whether the instance's index must be looked at again.
    fn record_status(&mut self, cx: &mut Context, key: Key, mut status: InstanceStatus) -> bool {
        let Some(instance) = self.instances.get(key) else { return false };
        status.ports.retain(|name, _| instance.shape.spec.ports().any(|(known, _)| known == name));
        status.cause = status.cause.map(|it| Cause::new(it.reason, it.error).into());
        status.is_healthy &= instance.record.goal == Goal::Run;
        let (host, had_output) = (instance.record.host, instance.record.status.has_output);
        let unbroken =
            instance.healthy_since.filter(|_| status.restarts == instance.record.status.restarts);
        let healthy_since = status.is_healthy.then(|| unbroken.unwrap_or(cx.now.steady));
        let mut has_changed = healthy_since != instance.healthy_since;
        self.instances.set_healthy_since(key, healthy_since);
        if status.has_ended
            && status.cause.as_ref().is_some_and(|it| it.reason == InstanceReason::Preempted)
        {
            self.instances.note_eviction(host, cx.now.steady);
        }
        if status.has_output
            && (status.has_ended || !had_output)
            && let Some(instance) = self.instances.get(key)
        {
            list_logs(self.catalog, self.hosts, instance, status.has_ended);
        }
        cx.with_urgency(STORE_STATUS_WITHIN, |cx| {
            has_changed |= self.instances.update(cx, self.hosts, key, |it| {
                // A host ends an instance by itself when it has run once, or is evicted.
                if status.has_ended {
                    it.goal = Goal::Stop;
                }
                it.status = status;
            })
        });
        has_changed
    }
}

/// Tells the followers of a batch of an instance's logs.
pub(super) fn list_logs(
    catalog: &mut Catalog,
    hosts: &Hosts,
    instance: &Instance,
    has_ended: bool,
) {
    let workload = catalog
        .get_mut(instance.record.workload)
        .filter(|it| it.current().record.revision == instance.record.revision);
    if let Some(batch) = workload.and_then(|it| it.batch.as_mut()) {
        batch.logs.extend(instance.log_sources(hosts).map(|it| LogSource { has_ended, ..it }));
    }
}
