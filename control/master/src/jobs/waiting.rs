//! Says why a job's hosts are not getting on.

use std::collections::BTreeMap;

use covey_report::{WaitReason, Waiting};
use covey_types::{HostId, JobId, format_duration};
use covey_wire::InputEnd;

use super::job::Job;
use crate::context::Context;
use crate::hosts::Hosts;
use crate::store::JobRecord;

/// Groups the hosts by what they wait for. `predecessor` gives the job that is ahead of this one on a host.
pub(super) fn explain(
    cx: &Context,
    hosts: &Hosts,
    job: &Job,
    predecessor: impl Fn(HostId) -> Option<JobId>,
) -> Vec<Waiting> {
    let mut groups = BTreeMap::<_, Vec<HostId>>::new();
    for host in job.rollout().waiting().chain(job.rollout().running()) {
        if let Some(reason) = wait_reason(cx, hosts, job, host) {
            groups.entry((reason, predecessor(host))).or_default().push(host);
        }
    }
    let describe = |((reason, earlier_job), members)| {
        let message = message(job.record(), reason, earlier_job);
        Some(Waiting { hosts: hosts.fold(members)?, reason, earlier_job, message })
    };
    groups.into_iter().filter_map(describe).collect()
}

/// Returns `None` for a host that is simply running.
fn wait_reason(cx: &Context, hosts: &Hosts, job: &Job, host: HostId) -> Option<WaitReason> {
    if job.rollout().is_queued(host) {
        return Some(WaitReason::EarlierJob);
    }
    if job.is_running_on(host) {
        if job.exec().is_some_and(|exec| exec.tails.is_waiting_for_client(cx.now.steady, host)) {
            return Some(WaitReason::Client);
        }
        return matches!(job.record().input_end, Some(InputEnd::Cut(_)))
            .then_some(WaitReason::Input);
    }
    Some(if job.record().awaits_approval() {
        WaitReason::Approval
    } else if !hosts.is_online(host) {
        WaitReason::Offline
    } else if job.is_paused() {
        WaitReason::Pause
    } else if job.common.is_held() {
        WaitReason::Secrets
    } else if !job.common.is_ready() {
        WaitReason::Source
    } else {
        WaitReason::Turn
    })
}

fn message(job: &JobRecord, reason: WaitReason, earlier_job: Option<JobId>) -> String {
    let id = job.outermost_id();
    match (reason, earlier_job, &job.input_end) {
        (WaitReason::Offline, ..) => {
            let time = format_duration(job.timeouts.wait_ms);
            let then = earlier_job
                .map_or(String::new(), |it| format!(", and then for job {it} to end there"));
            format!("waiting up to {time} for the host, which is offline{then}")
        }
        (WaitReason::EarlierJob, Some(earlier), _) => {
            format!("waiting for job {earlier} to end there")
        }
        (WaitReason::Approval, ..) => "waiting for a second person's approval".into(),
        (WaitReason::Secrets, ..) => "waiting for the job's password or secrets".into(),
        (WaitReason::Source, ..) => "waiting for the source to list its files".into(),
        (WaitReason::Pause, ..) => {
            format!("waiting for the pause to end; `covey job continue {id}` ends it")
        }
        (WaitReason::Client, ..) => "waiting for the job's client to read its output".into(),
        (WaitReason::Input, _, Some(InputEnd::Cut(cause))) => format!(
            "its input was cut short, since {cause}; if the task needs more, it is waiting for `covey job cancel {id}`"
        ),
        _ => "waiting".into(),
    }
}
