//! What every kind of job has: its record, its rollout, and the things that hold the rollout back.

use covey_report::Outcome;
use covey_rollout::{Rollout, StopReason};
use covey_types::HostId;

use super::grants::Grants;
use super::results::Results;
use super::seals::Seals;
use crate::context::{Context, Event, JobEvent};
use crate::store::{Approval, JOBS, JobRecord, StoppedHosts};

/// A kind's own module acts on the job through this struct.
pub(super) struct Common {
    pub(super) record: JobRecord,
    pub(super) rollout: Rollout,
    pub(super) grants: Grants,
    pub(super) results: Results,
    pub(super) seals: Option<Seals>,
    /// The job is a push whose source has yet to list its files.
    pub(super) awaits_listing: bool,
}

impl Common {
    /// How many hosts have no result yet.
    pub(super) fn open_hosts(&self) -> u32 {
        self.record.hosts.saturating_sub(self.results.count())
    }

    /// Whether no host may hear of the job yet, not even a transfer's source or sink.
    pub(super) fn is_held(&self) -> bool {
        self.record.approval == Some(Approval::Awaited)
            || self.record.is_suspended
            || self.seals.as_ref().is_some_and(Seals::are_awaited)
    }

    /// Whether the job's targets may start.
    pub(super) fn is_ready(&self) -> bool {
        !self.is_held() && !self.awaits_listing
    }

    pub(super) fn start_if_ready(&mut self, cx: &Context) {
        if self.is_ready() {
            self.rollout.handle_ready(cx.now.steady);
        }
    }

    /// Only the first reason counts. Returns how many hosts had not ended.
    pub(super) fn stop(&mut self, cx: &mut Context, reason: StopReason) -> usize {
        let open = self.open_hosts();
        if self.record.stop.is_none() && open > 0 {
            self.rollout.handle_stop(cx.now.steady, &reason);
            self.record.stop = Some(reason);
            self.save(cx);
        }
        open as usize
    }

    /// Returns how many of these hosts had not ended.
    pub(super) fn stop_some(
        &mut self,
        cx: &mut Context,
        hosts: &[HostId],
        reason: &StopReason,
    ) -> usize {
        let mut hosts = self.rollout.handle_stop_some(cx.now.steady, hosts, reason);
        let count = hosts.len();
        // The others have their results in this commit.
        hosts.retain(|&host| self.rollout.is_running(host));
        if !hosts.is_empty() {
            self.record.stopped_hosts.push(StoppedHosts { hosts, reason: reason.clone() });
            self.save(cx);
        }
        count
    }

    /// Notes that a host has shown that it has the job. Returns false if it is not running the job.
    pub(super) fn hear_from(&mut self, cx: &Context, host: HostId) -> bool {
        self.rollout.handle_heard(cx.now.steady, host);
        self.rollout.is_running(host)
    }

    /// Any result but a running host's is ignored.
    pub(super) fn end_host(&mut self, cx: &Context, host: HostId, outcome: Outcome) {
        self.rollout.handle_result(cx.now.steady, host, outcome);
    }

    /// Call it just before these hosts are sent their grants.
    pub(super) fn send_seals(&self, cx: &mut Context, hosts: &[HostId]) {
        if let Some(seals) = &self.seals {
            seals.send(cx, self.record.id, hosts);
        }
    }

    pub(super) fn save(&self, cx: &mut Context) {
        cx.stage(JOBS.put(self.record.id, &self.record));
    }

    pub(super) fn after_commit(&self, cx: &mut Context, event: JobEvent) {
        cx.emit_after_commit(Event::Job(self.record.id, event));
    }
}
