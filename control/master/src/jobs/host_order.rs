//! Holds a job back on a host until the same user's jobs that waited for that host before it have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_rollout::Backlog;
use covey_spec::JobKind;
use covey_types::{HostId, JobId};

use super::job::Job;
use super::table::JobTable;
use crate::context::{Context, Event, JobEvent};
use crate::store::{BACKLOG, JobRecord, ReadTables, StoreError};

#[derive(Default)]
pub(super) struct HostOrder {
    backlog: Backlog,
    paused_flows: BTreeSet<JobId>,
    /// How many clients follow each job or flow that has any.
    subscribers: BTreeMap<JobId, usize>,
}

/// Under which id, and for which user, a job stands in a host's backlog.
struct Place {
    /// The job's own id, or its flow's.
    id: JobId,
    user: Arc<str>,
}

impl Place {
    /// `None` for a ping, which changes nothing and so needs no order.
    fn of(record: &JobRecord) -> Option<Self> {
        (record.kind != JobKind::Ping)
            .then(|| Self { id: record.outermost_id(), user: record.user.as_str().into() })
    }
}

impl HostOrder {
    /// Puts a new job in the backlogs where it belongs. Moves the hosts on which it must wait out of `online`,
    /// and returns them.
    pub(super) fn add_job(
        &mut self,
        cx: &mut Context,
        jobs: &JobTable,
        id: JobId,
        absent: &[HostId],
        online: &mut Vec<HostId>,
    ) -> Vec<HostId> {
        let Some((record, place)) =
            jobs.get(id).and_then(|job| Some((job.record(), Place::of(job.record())?)))
        else {
            return Vec::new();
        };
        let mut queued = Vec::new();
        // A job that waits for a person would hold up all that came after it.
        if record.approval.is_none() && !self.backlog.is_empty() {
            let must_wait = |host| {
                (self.backlog.contains(host, place.id) || self.would_overtake(jobs, &place, host))
                    && self.blockers(cx, jobs, &place, host).next().is_some()
            };
            queued.extend(online.extract_if(.., |host| must_wait(*host)));
        }
        for &host in &queued {
            self.join(cx, &place, host, false);
        }
        for &host in absent {
            // An unfinished job's record has its absent hosts, but a step's goes before its flow has ended.
            if record.step_of.is_some() {
                self.join(cx, &place, host, true);
            } else {
                self.backlog.add(host, place.id, place.user.clone(), true);
            }
        }
        queued
    }

    /// Puts a loaded job back in the backlogs of the hosts that it has waited for.
    pub(super) fn restore_job(&mut self, record: &JobRecord, hosts: impl Iterator<Item = HostId>) {
        let Some(place) = Place::of(record) else { return };
        for host in hosts {
            self.backlog.add(host, place.id, place.user.clone(), true);
        }
    }

    pub(super) fn restore_flow(
        &mut self,
        cx: &Context,
        flow: &JobRecord,
    ) -> Result<(), StoreError> {
        let hosts = cx.store.rows_of(BACKLOG, flow.id, HostId(0)).collect::<Result<Vec<_>, _>>()?;
        self.restore_job(flow, hosts.into_iter());
        Ok(())
    }

    /// A host has connected. Call it for each of the host's jobs, in the order of their outermost ids. Returns
    /// whether the job must wait there for an earlier one.
    pub(super) fn handle_online(
        &mut self,
        cx: &mut Context,
        jobs: &JobTable,
        id: JobId,
        host: HostId,
    ) -> bool {
        let Some(job) = jobs.get(id) else { return false };
        if job.rollout().has_waited_for(host)
            && let Some(place) = Place::of(job.record())
        {
            self.join(cx, &place, host, true);
        }
        self.predecessor(cx, jobs, job, host).is_some()
    }

    /// A job has ended on a host. The next one starts there once that is durable.
    pub(super) fn remove(&mut self, cx: &mut Context, id: JobId, host: HostId) {
        if self.backlog.remove(host, id) {
            cx.emit_after_commit(Event::Job(id, JobEvent::LeftBacklog(host)));
        }
    }

    /// Like [`Self::remove`], for a result that is durable already.
    pub(super) fn remove_stored(&mut self, id: JobId, host: HostId) {
        self.backlog.remove(host, id);
    }

    pub(super) fn remove_flow(&mut self, cx: &mut Context, flow: JobId) {
        self.paused_flows.remove(&flow);
        for host in Vec::from_iter(self.backlog.hosts_of(flow)) {
            self.remove(cx, flow, host);
        }
    }

    /// Returns the jobs that are queued on a host, and have nothing ahead of them there any more.
    pub(super) fn unblocked(&self, cx: &Context, jobs: &JobTable, host: HostId) -> Vec<JobId> {
        let in_backlog = self.backlog.jobs_on(host).flat_map(|id| jobs.within(id));
        let is_free = |job: &&Job| {
            job.rollout().is_queued(host) && self.predecessor(cx, jobs, job, host).is_none()
        };
        in_backlog.filter(is_free).map(|job| job.record().id).collect()
    }

    /// Returns the job or flow just ahead of this job on a host, or `None` if the job may start there.
    pub(super) fn predecessor(
        &self,
        cx: &Context,
        jobs: &JobTable,
        job: &Job,
        host: HostId,
    ) -> Option<JobId> {
        if !self.backlog.contains(host, job.record().outermost_id()) {
            return None;
        }
        self.blockers(cx, jobs, &Place::of(job.record())?, host).next_back()
    }

    pub(super) fn note_flow_paused(&mut self, flow: JobId, is_paused: bool) {
        if is_paused {
            self.paused_flows.insert(flow);
        } else {
            self.paused_flows.remove(&flow);
        }
    }

    pub(super) fn note_subscriber(&mut self, id: JobId, is_attached: bool) {
        let count = self.subscribers.entry(id).or_default();
        *count = if is_attached { *count + 1 } else { count.saturating_sub(1) };
        if *count == 0 {
            self.subscribers.remove(&id);
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.backlog.is_empty() && self.paused_flows.is_empty()
    }

    /// Returns what must end on a host before a job may start there, oldest first.
    fn blockers(
        &self,
        cx: &Context,
        jobs: &JobTable,
        place: &Place,
        host: HostId,
    ) -> impl DoubleEndedIterator<Item = JobId> {
        let ahead = self.backlog.ahead_of(host, place.id, &place.user);
        ahead.filter(move |&earlier| !self.may_be_one_pipeline(cx, jobs, [earlier, place.id]))
    }

    /// In `covey exec … | covey exec …`, neither command can end before the other has started.
    fn may_be_one_pipeline(&self, cx: &Context, jobs: &JobTable, pair: [JobId; 2]) -> bool {
        let has_open_input = |id| {
            jobs.get(id).and_then(Job::exec).is_some_and(|exec| exec.inputs.open_bytes().is_some())
        };
        let may_have_client = |id| {
            self.subscribers.contains_key(&id)
                || jobs.get(id).is_some_and(|job| job.is_fresh(cx.now.steady))
        };
        pair.into_iter().any(has_open_input) && pair.into_iter().all(may_have_client)
    }

    /// Whether a new job would overtake one that waited for this host, and has yet to start there. It does not
    /// queue behind one that is paused, or that has yet to reach the host in its own rollout.
    fn would_overtake(&self, jobs: &JobTable, place: &Place, host: HostId) -> bool {
        let is_idle = |id| {
            self.paused_flows.contains(&id)
                || jobs.within(id).any(|job| job.rollout().awaits_turn(host))
        };
        let mut ahead = self.backlog.ahead_of(host, place.id, &place.user).peekable();
        if ahead.peek().is_none_or(|&first| is_idle(first)) {
            return false;
        }
        let waited = ahead.filter(|&id| self.backlog.has_waited(host, id));
        waited.flat_map(|id| jobs.within(id)).any(|job| job.rollout().is_queued(host))
    }

    fn join(&mut self, cx: &mut Context, place: &Place, host: HostId, has_waited: bool) {
        if self.backlog.add(host, place.id, place.user.clone(), has_waited) {
            cx.stage(BACKLOG.put((place.id, host), &host));
        }
    }
}
