//! Makes a small fleet's store into a large one's, while its master is stopped.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Context;
use covey_api::{AuditRecord, JobKind};
use covey_master::StoppedStore;
use covey_master_core::store::{
    AUDIT, AUDIT_HEAD, AuditedHosts, HOST_JOBS, HOSTS, HostJob, JOBS, JobRecord, PENDING_ROLLUP,
    REQUESTS, RESULTS, ReadTables, ResultRecord, SUBMISSIONS, WAVES, audit_rows, index_rows,
    job_keys,
};
use covey_report::{HostResult, Outcome, Status, Summary};
use covey_types::{HostId, JobId};

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);
const ROWS_PER_WRITE: usize = 50_000;
const HISTORY_SPAN_MS: u64 = 80 * 86_400_000;

/// Adds copies of the store's last host, and for each a copy of the last job, with all its rows.
pub(crate) fn fill_hosts(data: &Path, count: u32) -> anyhow::Result<()> {
    const LACKS: &str = "the store lacks a host that has ended a job";
    let store = StoppedStore::open(data)?;
    let tables = store.tables();
    let mut host = tables.down_from(HOSTS, HostId(u32::MAX)).next().context(LACKS)??;
    let mut job = tables.down_from(JOBS, JobId(u64::MAX)).next().context(LACKS)??;
    let request = tables.get(REQUESTS, job.id)?.context(LACKS)?;
    let mut result = tables.get(RESULTS, (job.id, 0))?.context(LACKS)?;
    let mut wave = tables.rows_of(WAVES, job.id, HostId(0)).next().context(LACKS)??;
    let submission =
        tables.get(SUBMISSIONS, (*job.submission.context(LACKS)?).into())?.context(LACKS)?;
    let record = tables.down_from(AUDIT, u64::MAX).next().context(LACKS)??;
    let mut head = tables.get(AUDIT_HEAD, ())?.context(LACKS)?;
    let mut rows = Vec::new();
    for number in 1..=count {
        let ip = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number);
        let key = covey_base::random();
        host.id.0 += 1;
        host.name = format!("filled{number}");
        host.key = key.into();
        let contact = host.contact.as_mut().context(LACKS)?;
        contact.address = format!("{ip}:7442");
        contact.ips = vec![ip.to_string()];
        job.id.0 += 1;
        job.submission = Some(key.into());
        result.id = host.id;
        result.result.host.clone_from(&host.name);
        wave.hosts = vec![host.id];
        let record = head.append(record.clone());
        rows.extend([
            HOSTS.put(host.id, &host),
            JOBS.put(job.id, &job),
            REQUESTS.put(job.id, &request),
            SUBMISSIONS.put(key.into(), &submission),
            WAVES.put((job.id, host.id), &wave),
            RESULTS.put((job.id, 0), &result),
            HOST_JOBS
                .put((host.id, job.id), &HostJob { job: job.id, result: Some(0), is_pull: false }),
            AUDIT.put(record.number, &record),
        ]);
        if rows.len() >= ROWS_PER_WRITE {
            store.write(std::mem::take(&mut rows))?;
        }
    }
    rows.push(AUDIT_HEAD.put((), &head));
    store.write(rows)?;
    store.close()
}

/// Adds ended jobs, with `hosts` results each, spread over the last 80 days, 200 zones and 50 users. One
/// result in a hundred has failed. The master's next start rolls them up.
pub(crate) fn fill_history(data: &Path, jobs: u64, hosts: u32) -> anyhow::Result<()> {
    let store = StoppedStore::open(data)?;
    let start = covey_base::wall_time().minus_ms(HISTORY_SPAN_MS);
    for number in 0..jobs {
        let time = start.plus_ms(number * HISTORY_SPAN_MS / jobs);
        let id = JobId::next(None, time, number);
        let mut counts = Summary::default();
        let mut rows = Vec::new();
        for host in 0..hosts {
            let luck = u32::from_ne_bytes(covey_base::random());
            let outcome = if luck.is_multiple_of(100) {
                Outcome::not_ok(Status::Failed, "exit code 1")
            } else {
                Outcome::ok()
            };
            counts.add(outcome.status);
            let seconds = (f64::from(luck >> 16) / 8192.0 - 5.0).exp2();
            let result = HostResult { host: format!("filled{host}"), outcome, seconds };
            let zone = Some(format!("zone{}", host % 200));
            rows.push(RESULTS.put((id, host), &ResultRecord { id: HostId(host), result, zone }));
        }
        let kind = [JobKind::Exec, JobKind::Push, JobKind::Pull][number as usize % 3];
        let job = JobRecord {
            description: "filled".into(),
            hosts,
            summary: Some(counts),
            ended_at: Some(time),
            ..JobRecord::new(id, kind, &format!("user{}", number % 50), time)
        };
        rows.extend([JOBS.put(id, &job), PENDING_ROLLUP.put(id, &id)]);
        store.write(rows)?;
    }
    store.close()
}

/// Adds ended jobs as a master would have stored, indexed and audited them, spread over the last 80 days and 50 users.
/// Each has `hosts` results, on hosts that follow each other. One job in a thousand has failed.
pub(crate) fn fill_jobs(data: &Path, jobs: u64, hosts: u32) -> anyhow::Result<()> {
    let store = StoppedStore::open(data)?;
    let fleet = store.tables().all(HOSTS).collect::<Result<Vec<_>, _>>()?;
    let mut head = store.tables().get(AUDIT_HEAD, ())?.unwrap_or_default();
    let start = covey_base::wall_time().minus_ms(HISTORY_SPAN_MS);
    let mut rows = Vec::new();
    for number in 0..jobs {
        let time = start.plus_ms(number * HISTORY_SPAN_MS / jobs);
        let (id, user) = (JobId::next(None, time, number), format!("user{}", number % 50));
        let first = covey_base::random_u64() as usize % (fleet.len() - hosts as usize + 1);
        let chosen = &fleet[first..][..hosts as usize];
        let mut counts = Summary::default();
        for (index, host) in (0..).zip(chosen) {
            let outcome =
                if number % 1000 == 999 { Outcome::failed("exit code 1") } else { Outcome::ok() };
            counts.add(outcome.status);
            let result = HostResult { host: host.name.clone(), outcome, seconds: 0.1 };
            rows.push(RESULTS.put((id, index), &ResultRecord { id: host.id, result, zone: None }));
            rows.push(
                HOST_JOBS
                    .put((host.id, id), &HostJob { job: id, result: Some(index), is_pull: false }),
            );
        }
        let new = JobRecord::new(id, JobKind::Exec, &user, time);
        let job = JobRecord {
            description: "filled".into(),
            hosts,
            summary: Some(counts),
            ended_at: Some(time),
            ..new
        };
        let time = covey_master_core::rfc3339(time);
        let record = head.append(AuditRecord {
            time,
            actor: user,
            action: "submit".into(),
            job: Some(id),
            ..AuditRecord::default()
        });
        rows.push(JOBS.put(id, &job));
        rows.extend(index_rows(job_keys(&job)));
        rows.extend(audit_rows(
            &record,
            Some(&AuditedHosts::new(chosen.iter().map(|host| host.id))),
        ));
        if rows.len() >= ROWS_PER_WRITE {
            store.write(std::mem::take(&mut rows))?;
        }
    }
    rows.push(AUDIT_HEAD.put((), &head));
    store.write(rows)?;
    store.close()
}
