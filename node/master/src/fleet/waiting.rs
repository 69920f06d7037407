//! Says why a job's hosts are not getting on.

use std::collections::BTreeMap;

use covey_report::{WaitReason, Waiting};
use covey_types::{HostId, JobId, UnixMs, format_duration};
use covey_wire::InputEnd;

use super::jobs::Job;
use super::{Fleet, steady_ms};

/// A host whose task waits for its client says so every 5 s.
const STALL_SHOWN_MS: u64 = 11_000;

impl Fleet {
    /// For a flow, those of its running steps.
    pub(crate) fn waiting_hosts(&self, id: JobId) -> Vec<Waiting> {
        self.jobs_of(id).flat_map(|job| self.waiting_hosts_of(job)).collect()
    }

    fn waiting_hosts_of(&self, job: &Job) -> Vec<Waiting> {
        let (now, mut groups) = (steady_ms(), BTreeMap::<_, Vec<HostId>>::new());
        for host in job.rollout.waiting().chain(job.rollout.running()) {
            if let Some(reason) = self.wait_reason(job, host, now) {
                groups.entry((reason, self.predecessor(job, host))).or_default().push(host);
            }
        }
        let describe = |((reason, earlier_job), hosts)| {
            let message = explain(job, reason, earlier_job);
            Some(Waiting { hosts: self.fold(hosts)?, reason, earlier_job, message })
        };
        groups.into_iter().filter_map(describe).collect()
    }

    /// `None` for a host that is simply running.
    fn wait_reason(&self, job: &Job, host: HostId, now: UnixMs) -> Option<WaitReason> {
        if job.rollout.is_queued(host) {
            return Some(WaitReason::EarlierJob);
        }
        if job.rollout.is_running(host) {
            let stalled_ms = job.tails.as_ref().and_then(|it| it.stalled_ms.get(&host));
            if stalled_ms.is_some_and(|&at| now < at + STALL_SHOWN_MS) {
                return Some(WaitReason::Client);
            }
            let is_cut = matches!(job.record.input_end, Some(InputEnd::Cut(_)));
            return is_cut.then_some(WaitReason::Input);
        }
        Some(if job.awaits_approval() {
            WaitReason::Approval
        } else if !self.tree.is_online(host) {
            WaitReason::Offline
        } else if job.rollout.paused().is_some() {
            WaitReason::Pause
        } else if job.is_held() {
            WaitReason::Secrets
        } else if !job.is_ready() {
            WaitReason::Source
        } else {
            WaitReason::Turn
        })
    }
}

fn explain(job: &Job, reason: WaitReason, earlier_job: Option<JobId>) -> String {
    let id = job.record.step_of.unwrap_or(job.record.id);
    match (reason, earlier_job, &job.record.input_end) {
        (WaitReason::Offline, ..) => {
            let time = format_duration(job.record.patience.wait_ms);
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
