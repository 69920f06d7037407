//! Holds a job back on a host until the jobs that waited for that host before it have ended.

use std::sync::Arc;

use covey_spec::JobKind;
use covey_types::{HostId, JobId};

use super::input::Supplies;
use super::jobs::Job;
use super::{Fleet, steady_ms};
use crate::store::{JobRecord, RETURNED};

/// Under which id, and for which user, a job stands in a host's backlog.
pub(super) struct Position {
    /// The job's own, or its flow's.
    pub(super) id: JobId,
    pub(super) user: Arc<str>,
}

impl Position {
    /// `None` for a ping, which changes nothing and so needs no order.
    pub(super) fn of(record: &JobRecord) -> Option<Self> {
        let id = record.step_of.unwrap_or(record.id);
        (record.kind != JobKind::Ping).then(|| Self { id, user: record.user.as_str().into() })
    }
}

impl Fleet {
    /// Puts a new job in the backlogs where it belongs. Takes the hosts on which it must wait out of `online`, and gives them.
    pub(super) fn queue_new_job(
        &mut self,
        id: JobId,
        absent: &[HostId],
        online: &mut Vec<HostId>,
    ) -> Vec<HostId> {
        let job = &self.jobs[&id];
        let Some(position) = Position::of(&job.record) else { return Vec::new() };
        let (is_step, mut queued) = (job.record.step_of.is_some(), Vec::new());
        // A job that waits for a person would hold up all that came after it.
        if job.record.approval.is_none() && !self.backlog.is_empty() {
            let must_wait = |host| {
                (self.backlog.contains(host, position.id) || self.would_overtake(&position, host))
                    && self.blockers(&position, host).next().is_some()
            };
            queued.extend(online.extract_if(.., |host| must_wait(*host)));
        }
        queued.iter().for_each(|&host| self.join_backlog(&position, host, false));
        for &host in absent {
            // A job's plan has its absent hosts, but a step's plan goes before its flow has ended.
            if is_step {
                self.join_backlog(&position, host, true);
            } else {
                self.backlog.add(host, position.id, position.user.clone(), true);
            }
        }
        queued
    }

    /// Tells a job that a host has connected. Call it for a host's jobs in the order of [`Self::jobs_in_order`].
    pub(super) fn offer_host(&mut self, id: JobId, host: HostId) {
        let Some(job) = self.jobs.get(&id) else { return };
        if job.rollout.has_waited_for(host)
            && let Some(position) = Position::of(&job.record)
        {
            self.join_backlog(&position, host, true);
        }
        if self.predecessor(&self.jobs[&id], host).is_some() {
            self.drive(id, |rollout| rollout.handle_queued(steady_ms(), host));
        } else {
            self.drive(id, |rollout| rollout.handle_online(steady_ms(), [host]));
        }
    }

    /// The job or flow just ahead of this job on a host. `None` if it may start there.
    pub(super) fn predecessor(&self, job: &Job, host: HostId) -> Option<JobId> {
        let record = &job.record;
        if !self.backlog.contains(host, record.step_of.unwrap_or(record.id)) {
            return None;
        }
        self.blockers(&Position::of(record)?, host).next_back()
    }

    /// The running jobs, in the order of their submission or that of their flows.
    pub(super) fn jobs_in_order(&self) -> Vec<JobId> {
        let mut jobs = Vec::from_iter(
            self.jobs
                .values()
                .map(|job| (job.record.step_of.unwrap_or(job.record.id), job.record.id)),
        );
        jobs.sort_unstable();
        jobs.into_iter().map(|(_, id)| id).collect()
    }

    /// A job has ended on a host, or a flow has ended. The next one starts there once that is durable.
    pub(super) fn leave_backlog(&mut self, id: JobId, host: HostId) {
        if !self.backlog.remove(host, id) {
            return;
        }
        self.after_commit(move |fleet| {
            let jobs = fleet.backlog.jobs_on(host).flat_map(|id| fleet.jobs_of(id));
            let free = jobs.filter(|job| {
                job.rollout.is_queued(host) && fleet.predecessor(job, host).is_none()
            });
            for next in Vec::from_iter(free.map(|job| job.record.id)) {
                fleet.drive(next, |rollout| rollout.handle_online(steady_ms(), [host]));
            }
        });
    }

    /// The job with this id, or the running steps of the flow that has it.
    pub(super) fn jobs_of(&self, id: JobId) -> impl Iterator<Item = &Job> {
        let steps = self.flows.get(&id).map(|flow| flow.run.running_jobs()).unwrap_or_default();
        steps.into_iter().chain([id]).filter_map(|job| self.jobs.get(&job))
    }

    /// What must end on a host before a job may start there, oldest first.
    fn blockers(
        &self,
        position: &Position,
        host: HostId,
    ) -> impl DoubleEndedIterator<Item = JobId> {
        let ahead = self.backlog.ahead_of(host, position.id, &position.user);
        ahead.filter(|&earlier| !self.may_be_one_pipeline([earlier, position.id]))
    }

    /// In `covey exec … | covey exec …`, neither command can end before the other has started.
    fn may_be_one_pipeline(&self, jobs: [JobId; 2]) -> bool {
        let has_open_input = |id| {
            self.jobs.get(&id).and_then(|job| job.supplies.as_ref()).is_some_and(Supplies::is_open)
        };
        jobs.into_iter().any(has_open_input) && jobs.into_iter().all(|id| self.may_have_client(id))
    }

    /// Whether a new job would overtake one that waited for this host, and has yet to start there. It does
    /// not queue behind one that is paused, or that has yet to reach the host in its own rollout.
    fn would_overtake(&self, position: &Position, host: HostId) -> bool {
        let is_idle = |id| {
            self.flows.get(&id).is_some_and(|flow| flow.is_paused())
                || self.jobs_of(id).any(|job| job.rollout.awaits_turn(host))
        };
        let mut ahead = self.backlog.ahead_of(host, position.id, &position.user).peekable();
        ahead.peek().is_some_and(|&head| !is_idle(head))
            && ahead
                .filter(|&id| self.backlog.has_waited(host, id))
                .flat_map(|id| self.jobs_of(id))
                .any(|job| job.rollout.is_queued(host))
    }

    fn join_backlog(&mut self, position: &Position, host: HostId, has_waited: bool) {
        if self.backlog.add(host, position.id, position.user.clone(), has_waited) {
            self.staged.push(RETURNED.put((position.id, host), &host));
        }
    }
}
