//! The jobs that have waited for a host. One user's run there one at a time, in the order of their submission.

use std::collections::BTreeMap;
use std::sync::Arc;

use covey_job::{HostId, JobId};

#[derive(Clone, Debug)]
pub struct JobOwner {
    pub user: Arc<str>,
    /// Steps of one flow do not wait for each other: those that are open together were written to run together.
    pub flow: Option<JobId>,
}

/// A job stays in a host's backlog until it has ended there. Job ids sort by submission.
#[derive(Default)]
pub struct Backlog(BTreeMap<(HostId, JobId), JobOwner>);

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, host: HostId, job: JobId) -> bool {
        self.0.contains_key(&(host, job))
    }

    pub fn add(&mut self, host: HostId, job: JobId, owner: JobOwner) {
        self.0.insert((host, job), owner);
    }

    /// Says whether the job was there.
    pub fn remove(&mut self, host: HostId, job: JobId) -> bool {
        self.0.remove(&(host, job)).is_some()
    }

    /// The jobs that must end on a host before one with this id and owner may start there, oldest first.
    pub fn ahead_of(
        &self,
        host: HostId,
        job: JobId,
        owner: &JobOwner,
    ) -> impl DoubleEndedIterator<Item = JobId> {
        let earlier = self.0.range((host, JobId(0))..(host, job));
        let counts = |other: &JobOwner| {
            other.user == owner.user && (owner.flow.is_none() || other.flow != owner.flow)
        };
        earlier.filter(move |(_, other)| counts(other)).map(|(&(_, job), _)| job)
    }

    /// The job just ahead of this one on a host. `None` if it may start, or is not in the backlog.
    pub fn predecessor(&self, host: HostId, job: JobId) -> Option<JobId> {
        self.ahead_of(host, job, self.0.get(&(host, job))?).next_back()
    }

    /// A host's jobs that have none ahead of them.
    pub fn heads(&self, host: HostId) -> impl Iterator<Item = JobId> {
        let jobs =
            self.0.range((host, JobId(0))..=(host, JobId(u64::MAX))).map(|(&(_, job), _)| job);
        jobs.filter(move |&job| self.predecessor(host, job).is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: HostId = HostId(1);

    fn heads(backlog: &Backlog) -> Vec<u64> {
        backlog.heads(HOST).map(|job| job.0).collect()
    }

    #[test]
    fn a_job_waits_only_for_its_users_earlier_jobs_outside_its_own_flow() {
        let mut backlog = Backlog::default();
        let flow = Some(JobId(99));
        for (job, user, flow) in [
            (5, "ada", None),
            (1, "ada", None),
            (2, "bob", None),
            (3, "ada", flow),
            (4, "ada", flow),
        ] {
            backlog.add(HOST, JobId(job), JobOwner { user: user.into(), flow });
        }
        backlog.add(HostId(2), JobId(0), JobOwner { user: "ada".into(), flow: None });
        assert_eq!(heads(&backlog), [1, 2]);
        assert_eq!(backlog.predecessor(HOST, JobId(5)), Some(JobId(4)));
        assert!(backlog.remove(HOST, JobId(1)));
        assert_eq!(heads(&backlog), [2, 3, 4]);
        assert!(backlog.remove(HOST, JobId(4)));
        assert_eq!(backlog.predecessor(HOST, JobId(5)), Some(JobId(3)));
        assert!(backlog.remove(HOST, JobId(3)) && !backlog.remove(HOST, JobId(3)));
        assert_eq!(heads(&backlog), [2, 5]);
    }
}
