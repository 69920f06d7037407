//! Running flows. Each step is a job of its own, which is committed together with the entry that tells
//! of it. So whichever master leads next finds both or neither, and no step starts twice.

mod steps;
mod submit;

use std::sync::Arc;

use anyhow::Context;
use covey_base::unix_ms;
use covey_flow::{Flow, Run, StepResults, StopLevel};
use covey_report::{FlowOutcome, StepStatus, Summary};
use covey_types::{HostId, JobId, UnixMs};
use tokio::sync::watch;

pub(super) use self::steps::{StepOf, StepSets};
pub(super) use self::submit::describe;
use super::Fleet;
use super::jobs::RECONNECT_MS;
use crate::follow::Errand;
use crate::store::{
    Approval, ENTRIES, FLOWS, FlowPlan, JOBS, JobRecord, REQUESTS, RETURNED, UNROLLED,
};

pub(super) const LOOK_EVERY_MS: u64 = 200;

pub(super) struct LiveFlow {
    pub(super) record: JobRecord,
    /// By the steady clock. Absent if an earlier leader took the flow in.
    pub(super) submitted_ms: Option<UnixMs>,
    pub(super) plan: FlowPlan,
    pub(super) run: Run,
    /// Changes when more entries are durable, and closes when the summary is.
    logged: watch::Sender<()>,
    due: Option<UnixMs>,
    heeds_absence: bool,
}

impl LiveFlow {
    pub(super) fn awaits_approval(&self) -> bool {
        self.record.approval == Some(Approval::Awaited) && self.record.summary.is_none()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.record.is_suspended || self.run.is_paused()
    }

    fn is_held(&self) -> bool {
        self.awaits_approval() || self.record.is_suspended
    }

    /// It goes on before the next commit.
    pub(super) fn stir(&mut self) {
        self.due = self.record.summary.is_none().then_some(0);
    }
}

impl Fleet {
    pub(super) fn load_flows(&mut self) -> anyhow::Result<()> {
        let state = self.state.clone();
        for plan in state.all(FLOWS) {
            let (plan, lacks) = (plan?, "the store lacks one of its flows");
            let mut record = state.get(JOBS, plan.job)?.context(lacks)?;
            let request = state.get(REQUESTS, plan.job)?.context(lacks)?.parse();
            let Some(flow) = request.ok().and_then(|request| Flow::check(&request).0) else {
                let error = Some("this version of the master cannot read the flow".into());
                self.record_end(
                    &mut record,
                    &plan,
                    Summary::default(),
                    FlowOutcome { flow: StepStatus::Failed, error },
                );
                continue;
            };
            let (id, mut run) = (plan.job, Run::new(flow, covey_base::now()));
            for entry in state.rows_of(ENTRIES, id, 0) {
                let entry = entry?;
                record.size_bytes += ENTRIES.put((id, 0), &entry).size_bytes() as u64;
                run.replay(entry);
            }
            let user = Arc::<str>::from(record.user.as_str());
            for host in state.rows_of(RETURNED, id, HostId(0)) {
                self.backlog.add(host?, id, user.clone(), true);
            }
            let jobs = run.running_jobs();
            self.add_flow(record, None, plan, run);
            jobs.into_iter()
                .filter(|job| !self.jobs.contains_key(job))
                .for_each(|job| self.gather_step(id, job));
        }
        Ok(())
    }

    fn add_flow(
        &mut self,
        record: JobRecord,
        submitted_ms: Option<UnixMs>,
        plan: FlowPlan,
        run: Run,
    ) {
        let (logged, heeds_absence) = (watch::Sender::new(()), heeds_absence(run.flow()));
        self.flows.insert(
            record.id,
            LiveFlow { record, submitted_ms, plan, run, logged, due: Some(0), heeds_absence },
        );
    }

    /// `None` for one that has ended.
    pub(crate) fn watch_flow(&self, id: JobId) -> Option<watch::Receiver<()>> {
        self.flows.get(&id).map(|flow| flow.logged.subscribe())
    }

    /// Call it once the end of a step's job is durable.
    pub(super) fn gather_step(&self, flow: JobId, job: JobId) {
        if let Some(live) = self.flows.get(&flow) {
            _ = self.helpers.gather.send(Errand {
                flow,
                job,
                listener: live.run.output_watcher(job),
            });
        }
    }

    pub(crate) fn end_step(
        &mut self,
        flow: JobId,
        job: JobId,
        ends: StepResults,
        cause: Option<String>,
    ) {
        if let Some(flow) = self.flows.get_mut(&flow) {
            flow.run.handle_ended(covey_base::now(), job, ends, cause);
            flow.stir();
        }
    }

    /// `finally` runs, unless it is forced. Says on how many hosts, and at least one.
    pub(super) fn cancel_flow(&mut self, id: JobId, reason: &str, is_forced: bool) -> usize {
        let Some(flow) = self.flows.get(&id).filter(|it| it.record.summary.is_none()) else {
            return 0;
        };
        // One that is held has not begun, or may have ended under the master that was lost.
        let stop = if flow.is_held() || is_forced { StopLevel::Kill } else { StopLevel::Cancel };
        let jobs = if stop == StopLevel::Kill {
            flow.run.running_jobs()
        } else {
            flow.run.stoppable_jobs()
        };
        let open = jobs
            .iter()
            .filter_map(|job| self.jobs.get(job))
            .map(|it| it.record.hosts - it.counts.total());
        let hosts = open.sum::<u32>().max(1) as usize;
        self.stop_flow(id, stop, reason);
        hosts
    }

    /// If its steps have hosts waiting, it holds those back, and starts no more steps.
    pub(super) fn hold_flow(&mut self, id: JobId) -> usize {
        let jobs = self.flows.get(&id).map(|flow| flow.run.stoppable_jobs()).unwrap_or_default();
        let held = jobs.into_iter().map(|job| self.hold(job)).sum();
        (held > 0).then(|| self.stop_flow(id, StopLevel::Hold, "it was held back"));
        held
    }

    pub(super) fn stop_flow(&mut self, id: JobId, stop: StopLevel, reason: &str) {
        if let Some(flow) = self.flows.get_mut(&id).filter(|it| it.record.summary.is_none()) {
            flow.run.handle_stop(stop, reason);
            flow.stir();
        }
    }

    /// Ends each pause that it is in. A flow that a restore has paused stays at any `confirm`.
    pub(super) fn continue_flow(&mut self, id: JobId) -> Option<usize> {
        let flow = self.flows.get_mut(&id).filter(|it| it.record.summary.is_none())?;
        let was_suspended = std::mem::take(&mut flow.record.is_suspended);
        was_suspended.then(|| self.staged.push(JOBS.put(id, &flow.record)));
        let is_moved = was_suspended || flow.run.handle_continue(covey_base::now()) > 0;
        flow.stir();
        let waiting =
            Vec::from_iter(flow.run.running_jobs().into_iter().filter_map(|job| self.resume(job)));
        (is_moved || !waiting.is_empty()).then(|| waiting.iter().sum::<usize>().max(1))
    }

    pub(super) fn flows_deadline(&self) -> Option<UnixMs> {
        self.flows.values().filter_map(|flow| flow.due).min()
    }

    pub(super) fn tend_flows(&mut self, now: UnixMs) {
        let due = self.flows.iter().filter(|(_, flow)| flow.due.is_some_and(|due| due <= now));
        for id in Vec::from_iter(due.map(|(&id, _)| id)) {
            let mut flow = self.flows.remove(&id).expect("it was just found");
            self.advance(now, &mut flow);
            self.flows.insert(id, flow);
        }
    }

    /// Some hosts may have yet to find this leader, which knows their facts only once they have.
    pub(super) fn is_new_leader(&self, now: UnixMs) -> bool {
        now < self.started_ms + RECONNECT_MS && self.tree.online_count() < self.hosts.len()
    }

    fn advance(&mut self, now: UnixMs, flow: &mut LiveFlow) {
        let is_early = flow.heeds_absence && self.is_new_leader(now);
        flow.due = match flow.run.stop() {
            stop if flow.is_held() && stop != Some(StopLevel::Kill) => None,
            None if is_early => Some(now + LOOK_EVERY_MS),
            _ => {
                flow.run.advance(
                    covey_base::now(),
                    &mut steps::Steps { fleet: self, flow: &flow.record, plan: &mut flow.plan },
                );
                flow.run.poll_timeout().map(|time| time.as_ms())
            }
        };
        let (id, staged) = (flow.record.id, self.staged.len());
        while let Some(entry) = flow.run.poll_entry() {
            let row = ENTRIES.put((id, entry.number), &entry);
            flow.record.size_bytes += row.size_bytes() as u64;
            self.staged.push(row);
        }
        if let Some(verdict) = flow.run.outcome().cloned() {
            flow.due = None;
            self.record_end(&mut flow.record, &flow.plan, flow.run.counts(), verdict);
            self.after_commit(move |fleet| _ = fleet.flows.remove(&id));
        } else if self.staged.len() > staged {
            self.after_commit(move |fleet| {
                _ = fleet.flows.get(&id).map(|it| it.logged.send_replace(()))
            });
        }
    }

    fn record_end(
        &mut self,
        record: &mut JobRecord,
        plan: &FlowPlan,
        counts: Summary,
        verdict: FlowOutcome,
    ) {
        tracing::info!(job = %record.id, "the flow has ended: {}", verdict.flow);
        for host in Vec::from_iter(self.backlog.hosts_of(record.id)) {
            self.leave_backlog(record.id, host);
        }
        plan.schedule.iter().for_each(|name| self.end_scheduled(name, record.id, &verdict));
        (record.summary, record.verdict, record.ended_ms) =
            (Some(counts), Some(verdict), Some(unix_ms()));
        self.history().job_bytes += record.size_bytes;
        self.staged.extend([
            JOBS.put(record.id, record),
            FLOWS.delete(record.id),
            UNROLLED.put(record.id, &record.id),
        ]);
        self.vigil.totals.entry(record.kind).or_default().add_job(record.is_ok());
    }
}

/// Whether a step would leave out, or give up on, a host that is away for a moment.
pub(super) fn heeds_absence(flow: &Flow) -> bool {
    flow.outline().iter().flat_map(|it| &it.job).map(|it| &it.request).any(|it| {
        let is_hasty =
            it.options.wait_seconds.is_some_and(|seconds| seconds * 1000.0 < RECONNECT_MS as f64);
        it.options.skip_offline || is_hasty || !it.selection.filters.is_empty()
    })
}
