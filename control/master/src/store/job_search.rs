//! Finds jobs by host, user, time and state, and by the start of their ids.

use std::collections::BTreeSet;

use covey_api_types::JobState;
use covey_report::Summary;
use covey_spec::JobKind;
use covey_types::{HostId, JobId, JobReference, Timestamp};

use super::index::{HOUR_MS, Numbers, Term, merge};
use super::{
    Direction, HISTORY, HOST_JOBS, JOBS, JobRecord, RESULTS, ReadTables, SearchWords, Store,
    StoreError, UNFINISHED_FLOWS, UNFINISHED_JOBS,
};

/// A page ends after this many rows, however few of them are wanted.
pub(super) const MAX_LOOKED_AT: usize = 20_000;
/// Most jobs reach one of a larger set, so reading the jobs beats reading each host's index.
pub(super) const MAX_MERGED_HOSTS: usize = 256;

#[derive(Default)]
pub struct JobFilter {
    /// With hosts, a flow's steps are found in place of the flow.
    pub hosts: Option<BTreeSet<HostId>>,
    pub user: Option<String>,
    pub kind: Option<JobKind>,
    pub state: Option<JobState>,
    /// A job that had not ended by then is found however long before that it was submitted.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub words: SearchWords,
}

/// Some of what a search finds. `next` is where to go on from, unless that was all.
pub struct Found<T, K> {
    pub items: Vec<T>,
    pub next: Option<K>,
}

impl JobFilter {
    /// The newest jobs that are older than `after`.
    pub fn search(
        &self,
        store: &dyn Store,
        after: Option<JobId>,
        limit: usize,
    ) -> Result<Found<JobRecord, JobId>, StoreError> {
        let before =
            after.into_iter().chain(self.until.map(|time| JobId::first_at(time.plus_ms(1)))).min();
        let from = before.map_or(u64::MAX, |id| id.0.saturating_sub(1));
        // Those that are running are read first, so that one which ends meanwhile is in the index.
        let running = self.running(store)?;
        let first_hour = self.since.map_or(0, |time| time.as_ms() / HOUR_MS);
        let oldest = JobId::first_at(Timestamp::from_ms(first_hour * HOUR_MS)).0;
        let ended = self
            .ended(store, from)?
            .take_while(move |id| !id.as_ref().is_ok_and(|&id| id < oldest));
        let lists: Vec<Numbers> = vec![
            Box::new(running.range(..=from).rev().map(|&id| Ok(id))),
            Box::new(ended),
            Term::RunningAtHour(first_hour).scan(store, from, Direction::Down),
        ];
        let mut found = Found { items: Vec::new(), next: None };
        for (looked_at, id) in (1..).zip(merge(lists, Direction::Down)) {
            let id = JobId(id?);
            if let Some(job) = store.get(JOBS, id)?.filter(|job| self.wants(job))
                && (running.contains(&id.0) || self.has_a_host(store, &job, id.0 >= oldest)?)
                && self.has_state(store, &job)?
            {
                found.items.push(job);
            }
            if found.items.len() == limit || looked_at == MAX_LOOKED_AT {
                found.next = Some(id);
                break;
            }
        }
        Ok(found)
    }

    /// The counts of an ended job's results on the filter's hosts. `None` if it has none there.
    pub fn results_on_hosts(
        &self,
        store: &dyn Store,
        job: &JobRecord,
    ) -> Result<Option<Summary>, StoreError> {
        let Some(hosts) = self.hosts.as_ref().filter(|_| job.summary.is_some()) else {
            return Ok(None);
        };
        let mut counts = Summary::default();
        if job.hosts as usize > hosts.len() {
            for &host in hosts {
                if let Some(number) = store.get(HOST_JOBS, (host, job.id))?.and_then(|it| it.result)
                    && let Some(row) = store.get(RESULTS, (job.id, number))?
                {
                    counts.add(row.result.outcome.status);
                }
            }
        } else {
            for row in store.rows_of(RESULTS, job.id, 0) {
                let row = row?;
                if hosts.contains(&row.id) {
                    counts.add(row.result.outcome.status);
                }
            }
        }
        Ok((counts.total() > 0).then_some(counts))
    }

    /// With hosts, a job has failed only if it has on one of them.
    fn has_state(&self, store: &dyn Store, job: &JobRecord) -> Result<bool, StoreError> {
        let Some(wanted) = self.state else { return Ok(true) };
        let state = match job.summary {
            None => JobState::Running,
            Some(_)
                if job.is_ok()
                    || self.results_on_hosts(store, job)?.is_some_and(|it| it.ok == it.total()) =>
            {
                JobState::Ok
            }
            Some(_) => JobState::NotOk,
        };
        Ok(state == wanted)
    }

    fn wants(&self, job: &JobRecord) -> bool {
        (job.step_of.is_none() || self.hosts.is_some())
            && self.since.is_none_or(|it| {
                job.summary.is_none() || job.ended_at.unwrap_or(job.created_at) >= it
            })
            && self.user.as_ref().is_none_or(|it| *it == job.user)
            && self.kind.is_none_or(|it| it == job.kind)
            && self.words.are_in(|| format!("{} {} {}", job.id, job.user, job.description))
    }

    fn running(&self, store: &dyn Store) -> Result<BTreeSet<u64>, StoreError> {
        let mut ids = BTreeSet::new();
        for job in store.all(UNFINISHED_JOBS) {
            let job = job?;
            let endpoint =
                || Ok::<_, StoreError>(store.get(JOBS, job.job)?.and_then(|it| it.endpoint));
            match &self.hosts {
                Some(hosts)
                    if !job.hosts.iter().chain(&endpoint()?).any(|it| hosts.contains(it)) => {}
                _ => _ = ids.insert(job.job.0),
            }
        }
        for flow in store.all(UNFINISHED_FLOWS).filter(|_| self.hosts.is_none()) {
            ids.insert(flow?.job.0);
        }
        Ok(ids)
    }

    /// The ended jobs that may be wanted, from the index that narrows them down best.
    fn ended<'a>(&self, store: &'a dyn Store, from: u64) -> Result<Numbers<'a>, StoreError> {
        let all_from = |from| -> Numbers<'a> {
            Box::new(store.down_from(JOBS, JobId(from)).map(|job| Ok(job?.id.0)))
        };
        let term = match (&self.hosts, &self.user, self.state) {
            (_, _, Some(JobState::Running)) => return Ok(Box::new(std::iter::empty())),
            (Some(hosts), ..) if hosts.len() <= MAX_MERGED_HOSTS => {
                let jobs_of = |&host| -> Numbers<'a> {
                    Box::new(
                        store.rows_down_of(HOST_JOBS, host, JobId(from)).map(|row| Ok(row?.job.0)),
                    )
                };
                return Ok(merge(hosts.iter().map(jobs_of).collect(), Direction::Down));
            }
            (Some(_), ..) | (None, None, None) => return Ok(all_from(from)),
            (None, Some(user), _) => Term::JobOfUser(user),
            (None, None, Some(state)) => Term::EndedJob { is_ok: state == JobState::Ok },
        };
        let unindexed = store
            .get(HISTORY, ())?
            .and_then(|it| it.unindexed)
            .map_or(from, |it| it.jobs.min(from));
        Ok(merge(
            vec![term.scan(store, from, Direction::Down), all_from(unindexed)],
            Direction::Down,
        ))
    }

    /// With `is_from_ended`, the job has come from [`Self::ended`], which looks at the hosts itself if they are few.
    fn has_a_host(
        &self,
        store: &dyn Store,
        job: &JobRecord,
        is_from_ended: bool,
    ) -> Result<bool, StoreError> {
        match &self.hosts {
            Some(hosts) if !is_from_ended || hosts.len() > MAX_MERGED_HOSTS => {
                has_ended_on(store, job, hosts)
            }
            _ => Ok(true),
        }
    }
}

/// Whether one of these hosts has had a part in a job other than a ping.
pub(super) fn has_ended_on(
    store: &dyn Store,
    job: &JobRecord,
    hosts: &BTreeSet<HostId>,
) -> Result<bool, StoreError> {
    if job.hosts as usize > hosts.len() || job.kind == JobKind::Ping {
        for &host in hosts.iter().filter(|_| job.kind != JobKind::Ping) {
            if store.get(HOST_JOBS, (host, job.id))?.is_some() {
                return Ok(true);
            }
        }
        return Ok(false);
    }
    for result in store.rows_of(RESULTS, job.id, 0) {
        if hosts.contains(&result?.id) {
            return Ok(true);
        }
    }
    Ok(job.endpoint.is_some_and(|host| hosts.contains(&host)))
}

/// How far back `last` looks.
const MOST_SYNC_JOBS_PASSED: usize = 1000;

/// Up to two of the jobs that a reference may stand for, newest first. `last` is the newest job of `user`.
pub fn jobs_named(
    store: &dyn Store,
    reference: JobReference,
    user: &str,
    may_see: impl Fn(&JobRecord) -> bool,
) -> Result<Vec<JobId>, StoreError> {
    let Some(ids) = reference.ids() else {
        let own = JobFilter { user: Some(user.into()), ..JobFilter::default() };
        // A sync's jobs are the user's too, but come unasked.
        let newest = own.search(store, None, MOST_SYNC_JOBS_PASSED)?.items;
        return Ok(newest
            .iter()
            .filter(|job| job.sync.is_none())
            .map(|job| job.id)
            .take(1)
            .collect());
    };
    let mut found = Vec::new();
    for job in store.down_from(JOBS, *ids.end()) {
        let job = job?;
        if !ids.contains(&job.id) || found.len() == 2 {
            break;
        }
        found.extend(may_see(&job).then_some(job.id));
    }
    Ok(found)
}
