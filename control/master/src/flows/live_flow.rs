//! One running flow: it advances the interpreter, and stores what that logs.

use covey_flow::{Flow, Run, StepResults, StopLevel};
use covey_report::{FlowOutcome, Summary};
use covey_rollout::StopReason;
use covey_spec::FlowRequest;
use covey_types::{HostId, JobId, MonoTime};

use super::steps::StepStarter;
use crate::api::{Effect, JobUpdate, REATTACH_MS};
use crate::context::{Context, Event, RECONNECT_MS, Timer};
use crate::jobs::{ATTACH_MS, Job, store_summary};
use crate::store::{Approval, FLOW_LOG, JOBS, JobRecord, UNFINISHED_FLOWS, UnfinishedFlow};
use crate::submit::JobEnv;

/// How often a flow that waits for hosts to find a new leader looks whether they have.
pub(crate) const RECHECK_MS: u64 = 200;

pub(crate) struct LiveFlow {
    record: JobRecord,
    unfinished: UnfinishedFlow,
    run: Run,
    /// Until when the tasks of its steps wait for a first client that may be on its way.
    client_expected_until: MonoTime,
    skips_offline_hosts: bool,
}

impl LiveFlow {
    pub(super) fn submitted(
        cx: &Context,
        record: JobRecord,
        unfinished: UnfinishedFlow,
        run: Run,
    ) -> Self {
        let skips_offline_hosts = skips_offline_hosts(run.flow());
        Self {
            record,
            unfinished,
            run,
            client_expected_until: cx.now.steady.plus_ms(ATTACH_MS),
            skips_offline_hosts,
        }
    }

    /// `run` has replayed the flow's log. The steps whose jobs have ended meanwhile are gathered.
    pub(super) fn restored(
        env: &mut JobEnv,
        record: JobRecord,
        unfinished: UnfinishedFlow,
        run: Run,
    ) -> Self {
        let client_expected_until = env.cx.lead_began.plus_ms(REATTACH_MS);
        let flow =
            Self { client_expected_until, ..Self::submitted(env.cx, record, unfinished, run) };
        for job in flow.run.running_jobs().into_iter().filter(|&job| env.jobs.get(job).is_none()) {
            flow.gather_step(env.cx, job);
        }
        flow
    }

    pub(crate) fn record(&self) -> &JobRecord {
        &self.record
    }

    /// Returns the hosts by which the need for approval has been judged.
    pub(crate) fn named_hosts(&self) -> impl Iterator<Item = HostId> {
        self.unfinished.hosts.iter().copied()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.record.is_suspended || self.run.is_paused()
    }

    /// Whether a restore has suspended the flow, and the numbers of the `confirm` steps that wait.
    pub(crate) fn pauses(&self) -> (bool, Vec<u32>) {
        (self.record.is_suspended, self.run.pauses().collect())
    }

    pub(super) fn schedule(&self) -> Option<&str> {
        self.unfinished.schedule.as_deref()
    }

    pub(super) fn source(&self) -> &FlowRequest {
        self.run.flow().source()
    }

    pub(super) fn approve(&mut self, cx: &mut Context, approver: &str) {
        self.record.approval = Some(Approval::By(approver.into()));
        cx.stage(JOBS.put(self.record.id, &self.record));
        self.wake(cx);
    }

    pub(super) fn reject(&mut self, cx: &mut Context, reason: StopReason) {
        self.stop(cx, StopLevel::Kill, &reason.error);
        self.record.stop = Some(reason);
    }

    pub(super) fn cancel(&mut self, env: &mut JobEnv, reason: &str, is_forced: bool) -> usize {
        // A flow that is held has not begun, or may have ended under the master that was lost.
        let (level, jobs) = if self.is_held() || is_forced {
            (StopLevel::Kill, self.run.running_jobs())
        } else {
            (StopLevel::Cancel, self.run.stoppable_jobs())
        };
        let open_hosts: u32 =
            jobs.into_iter().filter_map(|job| env.jobs.get(job)).map(Job::open_hosts).sum();
        self.stop(env.cx, level, reason);
        open_hosts.max(1) as usize
    }

    pub(super) fn hold(&mut self, env: &mut JobEnv) -> usize {
        let held = self
            .run
            .stoppable_jobs()
            .into_iter()
            .map(|job| env.jobs.hold(env.cx, env.hosts, job))
            .sum();
        if held > 0 {
            self.stop(env.cx, StopLevel::Hold, "it was held back");
        }
        held
    }

    pub(super) fn stop(&mut self, cx: &mut Context, level: StopLevel, reason: &str) {
        self.run.handle_stop(level, reason);
        self.wake(cx);
    }

    /// A flow that a restore has suspended stays at any `confirm` until it is continued once more.
    pub(super) fn resume(&mut self, env: &mut JobEnv) -> Option<usize> {
        let has_moved = std::mem::take(&mut self.record.is_suspended)
            || self.run.handle_continue(env.cx.now) > 0;
        self.record.was_continued = true;
        env.cx.stage(JOBS.put(self.record.id, &self.record));
        self.wake(env.cx);
        let steps = self.run.running_jobs().into_iter();
        let waiting =
            Vec::from_iter(steps.filter_map(|job| env.jobs.resume(env.cx, env.hosts, job)));
        (has_moved || !waiting.is_empty()).then(|| waiting.iter().sum::<usize>().max(1))
    }

    /// A step's results may be a million, and its output may have to come from the hosts, so the driver reads them.
    pub(super) fn gather_step(&self, cx: &mut Context, job: JobId) {
        cx.effect(Effect::GatherStep {
            flow: self.record.id,
            job,
            watcher: self.run.output_watcher(job),
        });
    }

    pub(super) fn handle_step_gathered(
        &mut self,
        cx: &mut Context,
        job: JobId,
        results: StepResults,
        cause: Option<String>,
    ) {
        self.run.handle_ended(cx.now, job, results, cause);
        self.wake(cx);
    }

    /// Starts the steps that may start, and stores all that the run has logged.
    pub(super) fn advance(&mut self, env: &mut JobEnv) {
        let id = self.record.id;
        let deadline = match self.run.stop() {
            level if self.is_held() && level != Some(StopLevel::Kill) => None,
            None if self.skips_offline_hosts && env.hosts.may_be_reconnecting(env.cx) => {
                Some(env.cx.now.steady.plus_ms(RECHECK_MS))
            }
            _ => {
                let now = env.cx.now;
                let workloads =
                    self.run.request().as_flow().map(|it| it.workloads.clone()).unwrap_or_default();
                let mut starter = StepStarter {
                    workloads: &workloads,
                    env,
                    flow: &self.record,
                    unfinished: &mut self.unfinished,
                    client_expected_until: self.client_expected_until,
                };
                self.run.advance(now, &mut starter);
                self.run.poll_timeout()
            }
        };
        let has_logged = self.store_log(env.cx);
        if let Some(outcome) = self.run.outcome().cloned() {
            return store_end(env, &mut self.record, &self.unfinished, self.run.counts(), outcome);
        }
        env.cx.timers.set_or_cancel(Timer::Flow(id), deadline);
        env.jobs.note_flow_paused(id, self.is_paused());
        if has_logged {
            env.cx.effect_after_commit(Effect::JobUpdate(id, JobUpdate::Recorded { paused: None }));
        }
    }

    /// Returns whether there were any new entries.
    fn store_log(&mut self, cx: &mut Context) -> bool {
        let size_before = self.record.size_bytes;
        while let Some(entry) = self.run.poll_entry() {
            let row = FLOW_LOG.put((self.record.id, entry.number), &entry);
            self.record.size_bytes += row.size_bytes() as u64;
            cx.stage(row);
        }
        self.record.size_bytes > size_before
    }

    fn is_held(&self) -> bool {
        self.record.awaits_approval() || self.record.is_suspended
    }

    /// The flow advances at the end of this turn, and so before the next commit.
    fn wake(&self, cx: &mut Context) {
        cx.timers.set(Timer::Flow(self.record.id), cx.now.steady);
    }
}

pub(super) fn store_end(
    env: &mut JobEnv,
    record: &mut JobRecord,
    unfinished: &UnfinishedFlow,
    counts: Summary,
    outcome: FlowOutcome,
) {
    let flow = record.id;
    tracing::info!(job = %flow, "the flow has ended: {}", outcome.flow);
    record.flow_outcome = Some(outcome.clone());
    store_summary(env.cx, record, counts);
    env.cx.stage(UNFINISHED_FLOWS.delete(flow));
    env.jobs.handle_flow_ended(env.cx, flow);
    env.cx.emit(Event::FlowEnded { flow, schedule: unfinished.schedule.clone(), outcome });
    env.cx.emit_after_commit(Event::FlowStored(flow));
}

/// Whether a step would leave out, or give up on, a host that is away for a moment.
pub(crate) fn skips_offline_hosts(flow: &Flow) -> bool {
    flow.outline().iter().flat_map(|step| &step.job).map(|job| &job.request).any(|request| {
        let is_hasty = request
            .options
            .wait_seconds
            .is_some_and(|seconds| seconds * 1000.0 < RECONNECT_MS as f64);
        request.options.skip_offline || is_hasty || !request.selection.filters.is_empty()
    })
}
