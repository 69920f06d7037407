//! Turns a request into a job.

use covey_api::{JobKind, JobRequest, Submitted};
use covey_dispatch::Patience;
use covey_hosts::{Selection, natural_key};
use covey_job::wire::InputEnd;
use covey_job::{HostId, JobId, JobSpec, Task};
use covey_link::{PublicKey, frame, unix_ms};

use super::{Failure, Fleet, plan, random_u64, to_ms};
use crate::store::{JOBS, JobRecord, Plan, REQUESTS, SUBMISSIONS, Submission, UNFINISHED};

const DEFAULT_WAIT_MS: u64 = 15_000;
const DEFAULT_LOST_AFTER_MS: u64 = 60_000;
const TRANSFER_LOST_AFTER_MS: u64 = 600_000;
/// How many hosts one sink takes from at once. Each costs it a few threads and buffers.
const DEFAULT_PULLS: u32 = 32;
const MAX_PULLS: u32 = 256;
const MAX_NAME_BYTES: usize = 255;

/// The user behind a request.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) name: String,
    pub(crate) key: PublicKey,
    /// The agent that it says it has come in by. Routes for its transfers start there.
    pub(crate) via: Option<HostId>,
}

impl Fleet {
    pub(crate) fn submit(
        &mut self,
        caller: &Caller,
        request: &JobRequest,
        key: Option<&[u8]>,
    ) -> Result<Submitted, Failure> {
        let key = key.map(|key| blake3::hash(&[caller.name.as_bytes(), b"\0", key].concat()));
        // Daylight saving between two tries, or another shell, does not make it another request.
        let essence =
            JobRequest { dry_run: false, utc_offset_seconds: 0, stdin: false, ..request.clone() };
        let request_hash = (*blake3::hash(&frame::encode(&essence.to_json())).as_bytes()).into();
        if let Some(first) = key.map(|key| self.submission(key)).transpose()?.flatten() {
            if first.request_hash != request_hash {
                return Err(Failure::Conflict(
                    "that idempotency key was used for a different job".into(),
                ));
            }
            if !request.dry_run {
                return Ok(Submitted { repeat: true, absent: None, ..first.answer });
            }
        }

        let now = unix_ms();
        let id = JobId::next(self.last_job, now, random_u64());
        let mut pace = request.pace().settled().map_err(Failure::Invalid)?;
        if request.kind == JobKind::Pull {
            pace.fanout = Some(pace.fanout.map_or(DEFAULT_PULLS, |fanout| fanout.min(MAX_PULLS)));
        }
        let (mut hosts, offline) = self.targets(request)?;
        let at_once = pace.fanout.unwrap_or(u32::MAX).min(hosts.len() as u32);
        let task = self.plan(caller, request, at_once).map_err(Failure::Invalid)?;
        if let Task::Pull(pull) = &task {
            self.check_apart(pull, &hosts, id).map_err(Failure::Invalid)?;
        }
        let (spec, patience) = specify(request, task, id, now)?;
        let input_bytes = request
            .stdin_of
            .map(|old| self.reuse_input(old, (!request.dry_run).then_some(id)))
            .transpose()?;
        let absent =
            Vec::from_iter(hosts.iter().copied().filter(|&host| !self.tree.is_online(host)));
        let answer = Submitted {
            absent: self.fold(absent.iter().copied()),
            repeat: false,
            id: (!request.dry_run).then_some(id),
            hosts: hosts.len() as u32,
            set: self.fold(hosts.iter().copied().take_while(|_| request.dry_run)),
            offline: self.fold(offline),
        };
        if request.dry_run {
            return Ok(answer);
        }

        if let Some(key) = key {
            let submission = Submission { request_hash, answer: answer.clone() };
            self.staged.push(SUBMISSIONS.put(key, &submission));
            self.submissions.insert(key, submission);
            self.after_commit(move |fleet| _ = fleet.submissions.remove(&key));
        }
        let JobRequest { kind, source, dest, run_as, rehearse, .. } = request;
        let command =
            blake3::hash(&frame::encode(&(&caller.name, kind, source, dest, run_as, rehearse)));
        self.take_over(command, id, &hosts);
        let record = JobRecord {
            command: (*command.as_bytes()).into(),
            id,
            kind: request.kind,
            description: plan::describe(&spec.task, request),
            user: caller.name.clone(),
            created_ms: now,
            hosts: answer.hosts,
            patience,
            halt: None,
            input_bytes: input_bytes.unwrap_or(0),
            input_end: input_bytes.map(|_| InputEnd::Whole),
            summary: None,
        };
        tracing::info!(job = %id, "{} submitted {:?} on {} hosts", caller.name, record.description, hosts.len());
        if pace.takes_turns() {
            hosts.sort_by_cached_key(|&host| natural_key(self.host_name(host)));
        }
        let plan = Plan { job: id, spec: spec.encode().into(), pace, hosts, absent };
        let request = request.clone().with_selection(Selection::default());
        self.staged.extend([
            JOBS.put(id, &record),
            UNFINISHED.put(id, &plan),
            REQUESTS.put(id, &request),
        ]);
        self.last_job = Some(id);
        self.start_job(record, &spec.task, plan);
        Ok(answer)
    }

    /// Gives a new job, unless it is a dry run, the input of an old one. Says how large it is.
    fn reuse_input(&self, old: JobId, new: Option<JobId>) -> Result<u64, Failure> {
        let record = self.state.get(JOBS, old)?;
        let record = record.ok_or_else(|| Failure::Invalid(format!("there is no job {old}")))?;
        let cannot =
            |why: &str| Failure::Invalid(format!("cannot use the input of job {old} again: {why}"));
        match (record.input_bytes, record.input_end) {
            (0, Some(InputEnd::Whole)) => Ok(0),
            (bytes, Some(InputEnd::Whole)) => {
                let (path, link) = (self.files.stdin(old), new.map(|new| self.files.stdin(new)));
                let kept = link.map_or_else(
                    || path.metadata().map(drop),
                    |link| std::fs::hard_link(&path, link),
                );
                kept.map(|()| bytes).map_err(|error| cannot(&error.to_string()))
            }
            _ => Err(cannot("the master never had all of it")),
        }
    }

    fn submission(&self, key: blake3::Hash) -> anyhow::Result<Option<Submission>> {
        self.submissions
            .get(&key)
            .map_or_else(|| self.state.get(SUBMISSIONS, key), |staged| Ok(Some(staged.clone())))
    }

    /// The hosts to run on, and those left out for being offline.
    fn targets(&self, request: &JobRequest) -> Result<(Vec<HostId>, Vec<HostId>), Failure> {
        let mut selection = request.selection();
        let pick = selection.pick.take_if(|&mut count| request.skip_offline && count > 0);
        let (mut hosts, offline): (Vec<_>, _) = self
            .select(&selection)?
            .into_iter()
            .partition(|&host| !request.skip_offline || self.tree.is_online(host));
        if let Some(count) = pick {
            covey_hosts::pick(&mut hosts, count, random_u64());
        }
        match hosts.is_empty() {
            true => Err(Failure::Invalid("every selected host is offline".into())),
            false => Ok((hosts, offline)),
        }
    }
}

fn specify(
    request: &JobRequest,
    task: Task,
    id: JobId,
    now: u64,
) -> Result<(JobSpec, Patience), Failure> {
    let is_name = |name: &String| {
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
    };
    if let Some(name) =
        request.run_as.iter().chain(&request.source_user).find(|name| !is_name(name))
    {
        return Err(Failure::Invalid(format!("{name:?} is not a user name")));
    }
    if jiff::tz::Offset::from_seconds(request.utc_offset_seconds).is_err() {
        return Err(Failure::Invalid("utc_offset_seconds is out of range".into()));
    }
    let usual = if matches!(request.kind, JobKind::Push | JobKind::Pull) {
        TRANSFER_LOST_AFTER_MS
    } else {
        DEFAULT_LOST_AFTER_MS
    };
    // As in clush, a limit of zero is no limit.
    let limit_ms = to_ms("the limit on a task", request.limit_seconds, 0.0)?.filter(|&ms| ms > 0);
    let patience = Patience {
        limit_ms,
        wait_ms: to_ms("the wait for offline hosts", request.wait_seconds, 0.0)?
            .unwrap_or(DEFAULT_WAIT_MS),
        // A running host reports at most a few times a second.
        lost_after_ms: to_ms("the time before a host is lost", request.lost_after_seconds, 1.0)?
            .unwrap_or(usual),
        harmless: request.kind == JobKind::Ping,
    };
    let spec = JobSpec {
        id,
        created_ms: now,
        utc_offset_seconds: request.utc_offset_seconds,
        run_as: request.run_as.clone(),
        limit_ms,
        lost_after_ms: patience.lost_after_ms,
        task,
    };
    Ok((spec, patience))
}
