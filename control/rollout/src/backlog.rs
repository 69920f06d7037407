//! The jobs that have waited for a host. Each user's jobs run there one at a time, in the order of their submission.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_types::{HostId, JobId};

/// A job stays in a host's backlog until it has ended there, and a flow until it has ended altogether: its
/// steps share its place. Job ids sort by submission.
#[derive(Default)]
pub struct Backlog {
    by_host: BTreeMap<(HostId, JobId), Entry>,
    by_job: BTreeSet<(JobId, HostId)>,
}

struct Entry {
    user: Arc<str>,
    /// False for a job that came when the host was back, and only queued behind those that had waited.
    has_waited: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.by_host.is_empty()
    }

    /// Returns whether the job is new there.
    pub fn add(&mut self, host: HostId, job: JobId, user: Arc<str>, has_waited: bool) -> bool {
        self.by_host.entry((host, job)).or_insert(Entry { user, has_waited });
        self.by_job.insert((job, host))
    }

    /// Returns whether the job was there.
    pub fn remove(&mut self, host: HostId, job: JobId) -> bool {
        self.by_host.remove(&(host, job)).is_some() && self.by_job.remove(&(job, host))
    }

    pub fn contains(&self, host: HostId, job: JobId) -> bool {
        self.by_host.contains_key(&(host, job))
    }

    pub fn has_waited(&self, host: HostId, job: JobId) -> bool {
        self.by_host.get(&(host, job)).is_some_and(|entry| entry.has_waited)
    }

    pub fn hosts_of(&self, job: JobId) -> impl Iterator<Item = HostId> {
        self.by_job.range((job, HostId(0))..=(job, HostId(u32::MAX))).map(|&(_, host)| host)
    }

    pub fn jobs_on(&self, host: HostId) -> impl Iterator<Item = JobId> {
        self.by_host.range((host, JobId(0))..=(host, JobId(u64::MAX))).map(|(&(_, job), _)| job)
    }

    /// This user's jobs on a host that were submitted before `job`, oldest first.
    pub fn ahead_of(
        &self,
        host: HostId,
        job: JobId,
        user: &str,
    ) -> impl DoubleEndedIterator<Item = JobId> {
        let earlier = self.by_host.range((host, JobId(0))..(host, job));
        earlier.filter(move |(_, entry)| *entry.user == *user).map(|(&(_, job), _)| job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_users_earlier_jobs_on_that_host_are_ahead_of_a_job() {
        let (mut backlog, host) = (Backlog::default(), HostId(1));
        for (job, user) in [(5, "ada"), (1, "ada"), (2, "bob"), (3, "ada"), (6, "ada")] {
            assert!(backlog.add(host, JobId(job), user.into(), true));
        }
        backlog.add(HostId(2), JobId(0), "ada".into(), true);
        let ahead = |backlog: &Backlog| {
            Vec::from_iter(backlog.ahead_of(host, JobId(5), "ada").map(|it| it.0))
        };
        assert_eq!(ahead(&backlog), [1, 3]);
        assert!(backlog.remove(host, JobId(3)) && !backlog.remove(host, JobId(3)));
        assert_eq!(ahead(&backlog), [1]);
        assert!(
            !backlog.add(host, JobId(1), "ada".into(), false) && backlog.has_waited(host, JobId(1))
        );
    }
}
