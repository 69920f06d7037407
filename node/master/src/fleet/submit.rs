//! Turns a request into a job.

use covey_access::is_user_name;
use covey_api::{JobKind, JobRequest, Submitted};
use covey_base::unix_ms;
use covey_flow::StepStart;
use covey_hosts::{Selection, natural_key};
use covey_rollout::Timeouts;
use covey_spec::{JobSpec, JobTimeouts, Operation, Pace, SecretsSummary};
use covey_types::{HostId, JobId};
use covey_wire::InputEnd;
use serde_bytes::ByteArray;

use super::flows::StepOf;
use super::permit::ability_for;
use super::select::Viewer;
use super::{Caller, Failure, Fleet, random_u64};
use crate::store::{
    Approval, JOBS, JobRecord, LEFT_OUT, LeftOut, Plan, REQUESTS, SUBMISSIONS, Submission,
    UNFINISHED, input_of,
};

/// About what the rest of a job's record, and its submission, take in the store.
pub(super) const OTHER_BYTES_A_JOB: u64 = 500;

/// A job that has passed its checks.
pub(super) struct Vetted {
    pub(super) spec: JobSpec,
    pub(super) warnings: Vec<String>,
    pace: Pace,
    patience: Timeouts,
    /// The most hosts that can be running together.
    pub(super) at_once: u32,
}

impl Fleet {
    pub(crate) fn submit(
        &mut self,
        caller: &Caller,
        request: &JobRequest,
        key: Option<&[u8]>,
    ) -> Result<Submitted, Failure> {
        let key = key.map(|key| blake3::hash(&[caller.name().as_bytes(), b"\0", key].concat()));
        let request_hash = (*request.idempotency_hash().as_bytes()).into();
        if let Some(first) = key.map(|key| self.submission(key)).transpose()?.flatten() {
            if first.request_hash != request_hash {
                return Err(Failure::Conflict(
                    "that idempotency key was used for a different job".into(),
                ));
            }
            if !request.dry_run {
                let awaits_approval = first.answer.id.is_some_and(|id| self.awaits_approval(id));
                return Ok(Submitted {
                    repeat: true,
                    absent: None,
                    queued: None,
                    awaits_approval,
                    ..first.answer
                });
            }
        }
        let answer = match request.kind() {
            JobKind::Flow => self.submit_flow(caller, request, key, None)?,
            _ => self.submit_job(caller, request, key, None)?,
        };
        if let Some(key) = key.filter(|_| !request.dry_run) {
            let submission = Submission { request_hash, answer: answer.clone() };
            self.staged.push(SUBMISSIONS.put(key, &submission));
            self.submissions.insert(key, submission);
            self.after_commit(move |fleet| _ = fleet.submissions.remove(&key));
        }
        Ok(answer)
    }

    /// A step that has no hosts gets no id, and one that must wait for its user's quota is `Busy`.
    pub(super) fn submit_job(
        &mut self,
        caller: &Caller,
        request: &JobRequest,
        key: Option<blake3::Hash>,
        mut step: Option<StepOf>,
    ) -> Result<Submitted, Failure> {
        let id = JobId::next(self.last_job, unix_ms(), random_u64());
        // A revocation may have overtaken the request.
        let user = self.live_user(caller.name())?;
        let scope = covey_access::Scope::new(&user.rights, &self.inventory);
        let (mut hosts, offline) =
            self.targets((caller, &scope), request, step.as_ref().map(|it| it.start))?;
        if hosts.is_empty() {
            return Ok(Submitted::default());
        }
        let Vetted { mut spec, warnings, mut pace, patience, at_once } =
            self.vet((caller, &scope), request, (&hosts, hosts.len()), id, step.is_some())?;
        spec.flow = step.as_ref().map(|it| it.flow.resumes.unwrap_or(it.flow.id));
        let end = spec.operation.endpoint_host();
        let mut request = request.clone();
        request.options.run_as.clone_from(&spec.run_as);
        let request = &request;
        self.check_quota(&user, at_once).map_err(|failure| match user.limits.max_tasks {
            Some(most) if step.is_some() && at_once <= most => Failure::Busy(failure.to_string()),
            _ => failure,
        })?;
        let is_marked = user.limits.needs_approval;
        // A program that is only staged, and is read from no host, changes nothing. The restart into it is what waits.
        let awaits_approval = request.kind() != JobKind::Ping
            && !(request.as_push().is_some_and(|push| push.for_upgrade) && end.is_none())
            && match &mut step {
                Some(step) => {
                    self.step_needs_approval(step, hosts.iter().copied().chain(end), is_marked)
                }
                None => {
                    is_marked
                        || self.rules.approve_above.is_some_and(|most| hosts.len() > most as usize)
                }
            };
        let (input_of, input_bytes) = request
            .as_exec()
            .and_then(|exec| exec.stdin_of)
            .map(|old| self.find_input(caller, old))
            .transpose()?
            .unzip();
        let (listing_of, listing) = self.delivered_listing(caller, request)?.unzip();
        let mut absent =
            Vec::from_iter(hosts.iter().copied().filter(|&host| !self.tree.is_online(host)));
        let answer = Submitted {
            absent: self.fold(absent.iter().copied()),
            repeat: false,
            awaits_approval,
            warnings,
            id: (!request.dry_run).then_some(id),
            hosts: hosts.len() as u32,
            set: self.fold(hosts.iter().copied().take_while(|_| request.dry_run)),
            offline: self.fold(offline.iter().copied()),
            queued: None,
            steps: Vec::new(),
        };
        if request.dry_run {
            return Ok(answer);
        }

        let command = request.supersession_hash(caller.name());
        step.is_none().then(|| self.take_over(command, id, &hosts));
        let description = request.describe();
        let within = step.as_ref().map_or(String::new(), |it| {
            format!("step {} of the flow {}, ", it.start.step, it.flow.id)
        });
        let detail = for_audit(request, (&answer, self.fold(hosts.iter().copied())), &description);
        self.audit(caller.name(), "submit", Some(id), &(within + &detail));
        // The wait for offline hosts begins with their turn, and so with the approval.
        absent.retain(|_| !awaits_approval);
        let mut record = JobRecord {
            submission: key.map(|key| (*key.as_bytes()).into()),
            end,
            listing,
            listing_of,
            input_of,
            approval: awaits_approval.then_some(Approval::Awaited),
            command: (*command.as_bytes()).into(),
            patience,
            input_bytes: input_bytes.unwrap_or(0),
            input_end: input_bytes.map(|_| InputEnd::Complete),
            is_on_master: request.is_on_master(),
            step_of: step.map(|it| it.flow.id),
            ..JobRecord::new(
                id,
                request.kind(),
                covey_spec::shorten(&description),
                &user.name,
                answer.hosts,
            )
        };
        tracing::info!(job = %id, "{} submitted {:?} on {} hosts", caller.name(), record.description, hosts.len());
        if pace.takes_turns() {
            hosts.sort_by_cached_key(|&host| natural_key(self.host_name(host)));
        }
        (request.kind() == JobKind::Upgrade).then(|| self.order_upgrade(&mut hosts, &mut pace));
        let plan = Plan { job: id, spec: spec.encode().into(), pace, hosts, absent };
        let request = request.clone().with_selection(Selection::default());
        let request = REQUESTS.put(id, &(&request).into());
        record.size_bytes =
            (request.size_bytes() + record.description.len()) as u64 + OTHER_BYTES_A_JOB;
        if let Some(set) = answer.offline.clone() {
            let row = LEFT_OUT.put(id, &LeftOut { hosts: offline, set });
            record.size_bytes += row.size_bytes() as u64;
            self.staged.push(row);
        }
        self.staged.extend([JOBS.put(id, &record), UNFINISHED.put(id, &plan), request]);
        self.last_job = Some(id);
        let queued = self.start_job(record, &spec, plan);
        Ok(Submitted { queued: self.fold(queued), ..answer })
    }

    /// Makes every check that does not depend on what else is running. `together` is how many of the hosts one job has.
    pub(super) fn vet(
        &self,
        viewer: Viewer,
        request: &JobRequest,
        (hosts, together): (&[HostId], usize),
        id: JobId,
        is_step: bool,
    ) -> Result<Vetted, Failure> {
        let pace = request.pace()?;
        let usual = ability_for(request.kind())
            .filter(|_| !request.as_push().is_some_and(|push| push.for_upgrade))
            .and_then(|ability| viewer.1.default_user(ability));
        let mut request = request.clone();
        request.options.run_as = request.options.run_as.or(usual.map(Into::into));
        let request = &request;
        let at_once = pace.fanout.unwrap_or(u32::MAX).min(together as u32);
        let task = self.plan(viewer, request, at_once, is_step)?;
        if let Operation::Pull(pull) = &task {
            self.check_apart(pull, &hosts[..together.min(hosts.len())], id)?;
        }
        let (spec, patience) = specify(request, task, id, unix_ms())?;
        self.check_rights(viewer.0.name(), viewer.1, &spec, hosts)?;
        let warnings = if let Operation::Exec(exec) = &spec.operation {
            self.check_dangers(exec)?
        } else {
            Vec::new()
        };
        Ok(Vetted { spec, warnings, pace, patience, at_once })
    }

    /// The list of files that the push which is retried has given to some hosts, and which job that was.
    fn delivered_listing(
        &self,
        caller: &Caller,
        request: &JobRequest,
    ) -> Result<Option<(JobId, ByteArray<32>)>, Failure> {
        let Some(old) = request.as_push().and_then(|push| push.same_source_as) else {
            return Ok(None);
        };
        let record = self.state.get(JOBS, old)?.filter(|record| caller.owns(&record.user));
        let record = record.ok_or_else(|| Failure::Invalid(format!("there is no job {old}")))?;
        let is_delivered =
            record.listing_of.is_some() || record.summary.is_some_and(|it| it.ok > 0);
        Ok(record.listing.filter(|_| is_delivered).map(|it| (record.listing_of.unwrap_or(old), it)))
    }

    /// The job that first had an old job's input, and how large that is.
    fn find_input(&self, caller: &Caller, old: JobId) -> Result<(JobId, u64), Failure> {
        let record = self.state.get(JOBS, old)?.filter(|record| caller.owns(&record.user));
        let record = record.ok_or_else(|| Failure::Invalid(format!("there is no job {old}")))?;
        let first = record.input_of.unwrap_or(old);
        let why = match (record.input_bytes, record.input_end) {
            (bytes, Some(InputEnd::Complete))
                if bytes == 0 || self.state.usable_file(input_of(first))?.is_some() =>
            {
                return Ok((first, bytes));
            }
            (_, Some(InputEnd::Complete)) => "the master no longer has it",
            _ => "the master never had all of it",
        };
        Err(Failure::Invalid(format!("cannot use the input of job {old} again: {why}")))
    }

    fn submission(&self, key: blake3::Hash) -> anyhow::Result<Option<Submission>> {
        self.submissions
            .get(&key)
            .map_or_else(|| self.state.get(SUBMISSIONS, key), |staged| Ok(Some(staged.clone())))
    }

    /// The hosts to run on, and those left out for being offline.
    pub(super) fn targets(
        &self,
        viewer: Viewer,
        request: &JobRequest,
        step: Option<&StepStart>,
    ) -> Result<(Vec<HostId>, Vec<HostId>), Failure> {
        let mut selection = request.selection.clone();
        if let Some(only) = step.and_then(|it| it.only.as_ref()) {
            let hosts = only.iter().map(|&host| self.host_name(host).into()).collect();
            selection = Selection { hosts, ..Selection::default() };
        }
        let pick = selection.pick.take_if(|&mut count| request.options.skip_offline && count > 0);
        let (mut hosts, mut offline): (Vec<_>, Vec<_>) = self
            .select_with(viewer, &selection, step.map(|it| &it.sets))?
            .into_iter()
            .partition(|&host| !request.options.skip_offline || self.tree.is_online(host));
        if let Some(count) = pick {
            // An offline host is left out only where it would have been needed to make up the number.
            covey_hosts::pick(&mut offline, count.saturating_sub(hosts.len()), random_u64());
            covey_hosts::pick(&mut hosts, count, random_u64());
        }
        match hosts.is_empty() && !offline.is_empty() {
            true => Err(Failure::Invalid("every selected host is offline".into())),
            false => Ok((hosts, offline)),
        }
    }
}

/// The command comes last, since a long record is cut short.
fn for_audit(
    request: &JobRequest,
    (answer, set): (&Submitted, Option<String>),
    description: &str,
) -> String {
    let set = covey_spec::shorten(&set.unwrap_or_default());
    let mut parts = vec![if answer.hosts == 1 {
        format!("on {set}")
    } else {
        format!("on {} hosts ({set})", answer.hosts)
    }];
    parts.extend(
        answer.offline.iter().map(|set| format!("leaving out {}", covey_spec::shorten(set))),
    );
    parts.extend(request.audit_notes(&answer.warnings));
    format!("{}: {description}", parts.join(", "))
}

fn specify(
    request: &JobRequest,
    task: Operation,
    id: JobId,
    now: u64,
) -> Result<(JobSpec, Timeouts), Failure> {
    if let Some(name) = request
        .options
        .run_as
        .iter()
        .chain(request.as_push().and_then(|push| push.source_user.as_ref()))
        .find(|name| !is_user_name(name))
    {
        return Err(Failure::Invalid(format!("{name:?} is not a user name")));
    }
    let JobTimeouts { limit_ms, wait_ms, lost_after_ms } = request.timeouts()?;
    let read_only = request.kind() == JobKind::Ping;
    let patience = Timeouts { limit_ms, wait_ms, lost_after_ms, read_only };
    let spec = JobSpec {
        id,
        created_at: covey_types::Timestamp::from_ms(now),
        utc_offset_seconds: request.options.utc_offset_seconds,
        run_as: request.options.run_as.clone(),
        limit_ms,
        lost_after_ms: patience.lost_after_ms,
        sealed: request.sealed.clone().filter(|it| *it != SecretsSummary::default()),
        requires: task.requirements(),
        operation: task,
        flow: None,
    };
    Ok((spec, patience))
}
