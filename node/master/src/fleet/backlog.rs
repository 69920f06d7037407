//! Holds a job back on a host until the jobs that waited for that host before it have ended.

use covey_dispatch::JobOwner;
use covey_job::{HostId, JobId, JobKind};

use super::{Fleet, steady_ms};
use crate::store::{JobRecord, RETURNED};

/// `None` for a ping, which changes nothing and so needs no order.
pub(super) fn owner_of(record: &JobRecord) -> Option<JobOwner> {
    (record.kind != JobKind::Ping)
        .then(|| JobOwner { user: record.user.as_str().into(), flow: record.step_of })
}

impl Fleet {
    /// Tells a job that a host has connected. Call it for a host's jobs in the order of their ids.
    pub(super) fn offer_host(&mut self, id: JobId, host: HostId) {
        let Some(job) = self.jobs.get(&id) else { return };
        if job.rollout.has_waited_for(host)
            && !self.backlog.contains(host, id)
            && let Some(owner) = owner_of(&job.record)
        {
            self.join_backlog(id, host, owner);
        }
        if self.backlog.predecessor(host, id).is_some() {
            self.drive(id, |rollout| rollout.handle_queued(steady_ms(), host));
        } else {
            self.drive(id, |rollout| rollout.handle_online(steady_ms(), [host]));
        }
    }

    /// Whether a new job would overtake jobs that an online host is working through. It does not wait
    /// for one that has yet to reach that host in its own rollout, which may be paused for good.
    pub(super) fn would_overtake(&self, id: JobId, host: HostId, owner: &JobOwner) -> bool {
        let mut ahead =
            self.backlog.ahead_of(host, id, owner).filter_map(|job| self.jobs.get(&job)).peekable();
        ahead.peek().is_some_and(|head| !head.rollout.awaits_turn(host))
            && ahead.any(|job| job.rollout.is_queued(host))
    }

    pub(super) fn join_backlog(&mut self, id: JobId, host: HostId, owner: JobOwner) {
        self.backlog.add(host, id, owner);
        self.staged.push(RETURNED.put((id, host), &host));
    }

    /// A job has ended on a host. The next one starts there once that is durable.
    pub(super) fn leave_backlog(&mut self, id: JobId, host: HostId) {
        if !self.backlog.remove(host, id) {
            return;
        }
        self.after_commit(move |fleet| {
            for next in Vec::from_iter(fleet.backlog.heads(host)) {
                if fleet.jobs.get(&next).is_some_and(|job| job.rollout.is_queued(host)) {
                    fleet.drive(next, |rollout| rollout.handle_online(steady_ms(), [host]));
                }
            }
        });
    }
}
