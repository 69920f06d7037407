//! The live jobs, with an index for each way in which an input can concern several of them.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::{HostId, JobId};

use super::job::Job;
use crate::index::JobsBy;
use crate::store::FileId;

#[derive(Default)]
pub(super) struct JobTable {
    jobs: BTreeMap<JobId, Box<Job>>,
    by_host: JobsBy<HostId>,
    by_user: JobsBy<String>,
    by_flow: JobsBy<JobId>,
    by_file: JobsBy<[u8; 32]>,
    by_supersession_hash: JobsBy<[u8; 32]>,
    steps: usize,
    transfers: BTreeSet<JobId>,
    awaiting_approval: BTreeSet<JobId>,
}

impl JobTable {
    pub(super) fn insert(&mut self, job: Job) {
        let record = job.record();
        let id = record.id;
        job.concerned_hosts().for_each(|host| self.by_host.insert(host, id));
        files_of(&job).for_each(|file| self.by_file.insert(file.into(), id));
        self.by_user.insert(record.user.clone(), id);
        if let Some(flow) = record.step_of {
            self.by_flow.insert(flow, id);
            self.steps += 1;
        }
        if job.transfer().is_some() {
            self.transfers.insert(id);
            self.by_supersession_hash.insert(*record.supersession_hash, id);
        }
        if record.awaits_approval() {
            self.awaiting_approval.insert(id);
        }
        self.jobs.insert(id, job.into());
    }

    pub(super) fn remove(&mut self, id: JobId) -> Option<Job> {
        let job = *self.jobs.remove(&id)?;
        let record = job.record();
        job.concerned_hosts().for_each(|host| self.by_host.remove(host, id));
        files_of(&job).for_each(|file| self.by_file.remove(file.into(), id));
        self.by_user.remove(record.user.clone(), id);
        if let Some(flow) = record.step_of {
            self.by_flow.remove(flow, id);
            self.steps -= 1;
        }
        self.transfers.remove(&id);
        self.by_supersession_hash.remove(*record.supersession_hash, id);
        self.awaiting_approval.remove(&id);
        Some(job)
    }

    /// A host has its result in a job.
    pub(super) fn note_result(&mut self, id: JobId, host: HostId) {
        if !self.get(id).and_then(Job::transfer).is_some_and(|transfer| transfer.is_served_by(host))
        {
            self.by_host.remove(host, id);
        }
    }

    pub(super) fn note_approved(&mut self, id: JobId) {
        self.awaiting_approval.remove(&id);
    }

    pub(super) fn get(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, id: JobId) -> Option<&mut Job> {
        self.jobs.get_mut(&id).map(Box::as_mut)
    }

    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn count_steps(&self) -> usize {
        self.steps
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().map(Box::as_ref)
    }

    pub(super) fn on_host(&self, host: HostId) -> impl Iterator<Item = &Job> {
        self.look_up(self.by_host.get(host))
    }

    pub(super) fn of_user(&self, user: &str) -> impl Iterator<Item = &Job> {
        self.look_up(self.by_user.get(user.into()))
    }

    pub(super) fn within(&self, id: JobId) -> impl Iterator<Item = &Job> {
        self.look_up(self.by_flow.get(id).chain([id]))
    }

    pub(super) fn with_supersession_hash(&self, hash: blake3::Hash) -> impl Iterator<Item = &Job> {
        self.look_up(self.by_supersession_hash.get(hash.into()))
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &Job> {
        self.look_up(self.transfers.iter().copied())
    }

    pub(super) fn awaiting_approval(&self) -> impl Iterator<Item = &Job> {
        self.look_up(self.awaiting_approval.iter().copied())
            .filter(|job| job.record().awaits_approval())
    }

    pub(super) fn needs_file(&self, file: FileId) -> bool {
        self.by_file.has(file.into())
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
            && self.by_host.is_empty()
            && self.by_user.is_empty()
            && self.by_file.is_empty()
    }

    fn look_up(&self, ids: impl Iterator<Item = JobId>) -> impl Iterator<Item = &Job> {
        ids.filter_map(|id| self.get(id))
    }
}

fn files_of(job: &Job) -> impl Iterator<Item = FileId> {
    job.exec().into_iter().flat_map(|exec| exec.inputs.files())
}
