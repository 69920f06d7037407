//! For benchmarks: makes a small fleet's store into a large one's.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Context;
use covey_report::{HostResult, Outcome, Status, Summary};
use covey_spec::JobKind;
use covey_types::{HostId, JobId};

use crate::cluster::recovery::STORE;
use crate::raft::Storage;
use crate::store::{
    self, AUDIT, AUDIT_HEAD, HOSTS, JOBS, JobRecord, REQUESTS, RESULTS, ResultRecord, SUBMISSIONS,
    UNROLLED, WAVES, WORK, Work,
};

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);
const ROWS_A_WRITE: usize = 50_000;

/// Adds copies of a stopped master's last host, and for each a copy of its last job, with all its rows.
pub fn fill(data: &Path, count: u32) -> anyhow::Result<()> {
    let storage = Storage::open(&data.join(STORE), false)?;
    storage.apply_log_of(&storage)?;
    let (state, lacks) = (storage.state(), "the store lacks a host that has ended a job");
    let mut host = state.down_from(HOSTS, HostId(u32::MAX)).next().context(lacks)??;
    let mut job = state.down_from(JOBS, JobId(u64::MAX)).next().context(lacks)??;
    let request = state.get(REQUESTS, job.id)?.context(lacks)?;
    let mut result = state.get(RESULTS, (job.id, 0))?.context(lacks)?;
    let mut wave = state.rows_of(WAVES, job.id, HostId(0)).next().context(lacks)??;
    let submission =
        state.get(SUBMISSIONS, (*job.submission.context(lacks)?).into())?.context(lacks)?;
    let record = state.down_from(AUDIT, u64::MAX).next().context(lacks)??;
    let (mut head, mut rows) = (state.get(AUDIT_HEAD, ())?.context(lacks)?, Vec::new());
    for number in 1..=count {
        let (ip, key) =
            (Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number), covey_base::random());
        (host.id.0, job.id.0) = (host.id.0 + 1, job.id.0 + 1);
        (host.name, host.key, job.submission) =
            (format!("filled{number}"), key.into(), Some(key.into()));
        let contact = host.contact.as_mut().context(lacks)?;
        (contact.address, contact.ips) = (format!("{ip}:7442"), vec![ip.to_string()]);
        (result.id, result.result.host, wave.hosts) = (host.id, host.name.clone(), vec![host.id]);
        let record = head.append(record.clone());
        rows.extend([
            HOSTS.put(host.id, &host),
            JOBS.put(job.id, &job),
            REQUESTS.put(job.id, &request),
            SUBMISSIONS.put(key.into(), &submission),
            WAVES.put((job.id, host.id), &wave),
            RESULTS.put((job.id, 0), &result),
            WORK.put((host.id, job.id), &Work { job: job.id, result: Some(0), is_pull: false }),
            AUDIT.put(record.number, &record),
        ]);
        if rows.len() >= ROWS_A_WRITE {
            state.write(store::batch(rows.drain(..)))?;
        }
    }
    state.write(store::batch(rows.into_iter().chain([AUDIT_HEAD.put((), &head)])))?;
    state.flush()?;
    // The next start makes another, so that a master which joins gets all this too.
    Ok(std::fs::remove_dir_all(data.join(STORE).join("snapshots"))?)
}

/// Adds ended jobs, with `hosts` results each, spread over the last 80 days, 200 zones and 50 users. One result
/// in a hundred has failed. The next start rolls them up.
pub fn fill_history(data: &Path, jobs: u64, hosts: u32) -> anyhow::Result<()> {
    const SPAN_MS: u64 = 80 * 86_400_000;
    let storage = Storage::open(&data.join(STORE), false)?;
    storage.apply_log_of(&storage)?;
    let (state, now) = (storage.state(), covey_base::unix_ms());
    for number in 0..jobs {
        let id = JobId::next(None, now - SPAN_MS + number * SPAN_MS / jobs, number);
        let (kind, mut counts, mut rows) = (
            [JobKind::Exec, JobKind::Push, JobKind::Pull][number as usize % 3],
            Summary::default(),
            Vec::new(),
        );
        for host in 0..hosts {
            let luck = u32::from_ne_bytes(covey_base::random());
            let outcome = if luck.is_multiple_of(100) {
                Outcome::not_ok(Status::Failed, "exit code 1")
            } else {
                Outcome::ok()
            };
            counts.add(outcome.status);
            let result = HostResult {
                host: format!("filled{host}"),
                outcome,
                seconds: (f64::from(luck >> 16) / 8192.0 - 5.0).exp2(),
            };
            rows.push(RESULTS.put(
                (id, host),
                &ResultRecord {
                    id: HostId(host),
                    result,
                    zone: Some(format!("zone{}", host % 200)),
                },
            ));
        }
        let job = JobRecord::new(id, kind, "filled".into(), &format!("user{}", number % 50), hosts);
        rows.extend([
            JOBS.put(
                id,
                &JobRecord { summary: Some(counts), ended_ms: Some(id.created_ms()), ..job },
            ),
            UNROLLED.put(id, &id),
        ]);
        state.write(store::batch(rows))?;
    }
    state.flush()
}
