//! A search gives what a scan of all history would, whichever index it takes, and also where covey 0.1 has kept none.

use std::collections::BTreeSet;

use covey_api_types::{AuditHead, AuditRecord, JobState};
use covey_report::{HostResult, Outcome, Summary};
use covey_spec::JobKind;
use covey_types::{HostId, JobId, Timestamp};

use super::*;
use crate::text::rfc3339;

const HOSTS_IN_FLEET: u32 = 600;
const JOB_COUNT: u64 = 120;
const UNINDEXED_JOBS: u64 = 40;

struct Past {
    record: JobRecord,
    hosts: BTreeSet<HostId>,
}

fn time_of(number: u64) -> Timestamp {
    Timestamp::from_ms(number * 60_000)
}

fn some_hosts(random: &mut fastrand::Rng) -> BTreeSet<HostId> {
    let count = [1, 3, 40, 500][random.usize(..4)];
    (0..count).map(|_| HostId(random.u32(1..=HOSTS_IN_FLEET))).collect()
}

/// Each job has one audit record, of the job's own number.
fn history(random: &mut fastrand::Rng) -> (MemoryStore, Vec<Past>) {
    let (mut rows, mut jobs, mut head) = (Vec::new(), Vec::new(), AuditHead::default());
    for number in 1..=JOB_COUNT {
        let (id, hosts, user) = (
            JobId::first_at(time_of(number)),
            some_hosts(random),
            ["ann", "bob"][random.usize(..2)],
        );
        let mut counts = Summary::default();
        let outcome = if random.bool() { Outcome::ok() } else { Outcome::failed("no") };
        counts.add(outcome.status);
        let new = JobRecord::new(id, JobKind::Exec, user, time_of(number));
        let minutes = if number > UNINDEXED_JOBS { [0, 0, 5, 70][random.usize(..4)] } else { 0 };
        let record = JobRecord {
            hosts: hosts.len() as u32,
            ended_at: Some(time_of(number + minutes)),
            summary: Some(counts),
            ..new
        };
        for (index, &host) in (0..).zip(&hosts) {
            let result = HostResult { host: String::new(), outcome: outcome.clone(), seconds: 0.0 };
            rows.push(RESULTS.put((id, index), &ResultRecord { id: host, result, zone: None }));
            rows.push(
                HOST_JOBS
                    .put((host, id), &HostJob { job: id, result: Some(index), is_pull: false }),
            );
        }
        let audited = head.append(AuditRecord {
            time: rfc3339(time_of(number)),
            actor: user.into(),
            job: Some(id),
            ..AuditRecord::default()
        });
        rows.extend([JOBS.put(id, &record), AUDIT.put(number, &audited)]);
        if number > UNINDEXED_JOBS {
            rows.extend(index_rows(job_keys(&record)));
            rows.extend(audit_rows(&audited, Some(&AuditedHosts::new(hosts.iter().copied()))));
        }
        jobs.push(Past { record, hosts });
    }
    let unindexed = Some(Unindexed {
        jobs: JobId::first_at(time_of(UNINDEXED_JOBS)).0,
        audit_records: UNINDEXED_JOBS,
    });
    rows.extend([
        AUDIT_HEAD.put((), &head),
        HISTORY.put((), &History { unindexed, ..History::default() }),
    ]);
    let store = MemoryStore::default();
    store.apply(rows);
    (store, jobs)
}

fn all_pages<T, K>(mut search: impl FnMut(Option<K>) -> Result<Found<T, K>, StoreError>) -> Vec<T> {
    let mut page = search(None).unwrap();
    let mut items = std::mem::take(&mut page.items);
    while page.next.is_some() {
        page = search(page.next).unwrap();
        items.append(&mut page.items);
    }
    items
}

#[test]
fn every_search_finds_just_what_a_scan_would() {
    let mut random = fastrand::Rng::with_seed(1);
    let (store, jobs) = history(&mut random);
    let mut found_count = 0;
    for _ in 0..60 {
        let hosts = random.bool().then(|| some_hosts(&mut random));
        let user = random.bool().then(|| "ann".to_owned());
        let [since, until] =
            [0, 80].map(|least| random.bool().then(|| time_of(least + random.u64(..80))));
        let state = random.bool().then_some(JobState::NotOk);
        let wanted = Vec::from_iter(jobs.iter().filter(|job| {
            hosts.as_ref().is_none_or(|hosts| !hosts.is_disjoint(&job.hosts))
                && user.as_ref().is_none_or(|user| *user == job.record.user)
                && job.record.ended_at >= since
                && until.is_none_or(|time| job.record.created_at <= time)
        }));
        found_count += wanted.len();

        let named = hosts
            .as_ref()
            .map(|hosts| hosts.iter().map(|&host| (host, host.to_string())).collect());
        let filter = AuditFilter {
            hosts: named,
            actor: user.clone(),
            since,
            until,
            ..AuditFilter::default()
        };
        let mut expected = Vec::from_iter(
            wanted
                .iter()
                .filter(|job| Some(job.record.created_at) >= since)
                .map(|job| job.record.id),
        );
        for direction in [Direction::Up, Direction::Down] {
            let records = all_pages(|after| filter.search(&store, after, direction, 25));
            assert_eq!(Vec::from_iter(records.iter().flat_map(|record| record.job)), expected);
            expected.reverse();
        }

        let filter = JobFilter { hosts, user, state, since, until, ..JobFilter::default() };
        let expected = wanted.iter().rev().filter(|job| state.is_none() || !job.record.is_ok());
        let found = all_pages(|after| filter.search(&store, after, 25));
        assert!(found.iter().map(|job| job.id).eq(expected.map(|job| job.record.id)));
    }
    assert!(found_count > 1000);
}
