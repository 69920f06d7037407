//! Running flows. Each step is a job of its own, which is committed together with the log entry that tells
//! of it. So whichever master leads next finds both or neither, and no step starts twice.

mod admission;
mod live_flow;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::Submitted;
use covey_flow::{Flow, Run, StepResults, StopLevel};
use covey_report::{FlowOutcome, StepStatus, Summary};
use covey_rollout::StopReason;
use covey_spec::JobRequest;
use covey_types::JobId;

pub(crate) use self::admission::{FlowOrigin, describe};
pub(crate) use self::live_flow::{LiveFlow, RECHECK_MS, skips_offline_hosts};
use crate::api::{Caller, Effect, JobUpdate};
use crate::context::{Context, Timer};
use crate::defect::Defect;
use crate::error::ApiError;
use crate::index::JobsBy;
use crate::store::{
    FLOW_LOG, FileId, JOBS, REQUESTS, ReadTables, StoreError, UNFINISHED_FLOWS, UnfinishedFlow,
    receipt_of,
};
use crate::submit::JobEnv;

const MAX_FLOWS_EACH: usize = 1000;

/// The flows whose end is not yet durable.
#[derive(Default)]
pub(crate) struct Flows {
    live: BTreeMap<JobId, LiveFlow>,
    by_user: JobsBy<String>,
    by_schedule: JobsBy<String>,
    /// By the earlier run that each resumes.
    by_resumed: JobsBy<JobId>,
    /// By the scripts that steps may yet run, and the files that show who has sent each.
    by_file: JobsBy<[u8; 32]>,
    awaiting_approval: BTreeSet<JobId>,
}

impl Flows {
    /// Call it after the jobs have been loaded.
    pub(crate) fn load(env: &mut JobEnv) -> Result<Self, StoreError> {
        let mut flows = Self::default();
        let store = env.cx.store.clone();
        for unfinished in store.all(UNFINISHED_FLOWS) {
            flows.load_one(env, unfinished?)?;
        }
        Ok(flows)
    }

    pub(crate) fn submit(
        &mut self,
        env: &mut JobEnv,
        caller: &Caller,
        request: &JobRequest,
        origin: FlowOrigin,
    ) -> Result<Submitted, ApiError> {
        if let Some(earlier) = request.as_flow().and_then(|flow| flow.resume) {
            admission::check_not_resumed(
                env.cx,
                caller,
                earlier,
                self.by_resumed.get(earlier).next(),
            )?;
        }
        if self.by_user.get(caller.name().into()).count() >= MAX_FLOWS_EACH {
            return Err(ApiError::over_quota(format!(
                "a user can have {MAX_FLOWS_EACH} flows running"
            )));
        }
        let (answer, flow) = admission::admit(env, caller, request, origin)?;
        if let Some(flow) = flow {
            self.insert(env, flow);
        }
        Ok(answer)
    }

    pub(crate) fn get(&self, id: JobId) -> Option<&LiveFlow> {
        self.live.get(&id)
    }

    pub(crate) fn len(&self) -> usize {
        self.live.len()
    }

    pub(crate) fn of_user(&self, user: &str) -> impl Iterator<Item = JobId> {
        self.by_user.get(user.into())
    }

    pub(crate) fn of_schedule(&self, name: &str) -> impl Iterator<Item = &LiveFlow> {
        self.by_schedule.get(name.into()).filter_map(|id| self.get(id))
    }

    pub(crate) fn awaiting_approval(&self) -> impl Iterator<Item = &LiveFlow> {
        self.awaiting_approval
            .iter()
            .filter_map(|&id| self.get(id))
            .filter(|flow| flow.record().awaits_approval())
    }

    pub(crate) fn needs_file(&self, file: FileId) -> bool {
        self.by_file.has(file.into())
    }

    pub(crate) fn approve(&mut self, cx: &mut Context, id: JobId, approver: &str) {
        self.awaiting_approval.remove(&id);
        if let Some(flow) = self.running_mut(id) {
            flow.approve(cx, approver);
        }
    }

    /// The flow's `finally` runs, unless `is_forced`. Returns on how many hosts it acts, and at least one.
    pub(crate) fn cancel(
        &mut self,
        env: &mut JobEnv,
        id: JobId,
        reason: &str,
        is_forced: bool,
    ) -> usize {
        self.running_mut(id).map_or(0, |flow| flow.cancel(env, reason, is_forced))
    }

    /// Stops a flow at once, with its `finally`.
    pub(crate) fn kill(&mut self, cx: &mut Context, id: JobId, reason: &str) {
        if let Some(flow) = self.running_mut(id) {
            flow.stop(cx, StopLevel::Kill, reason);
        }
    }

    pub(crate) fn reject(&mut self, cx: &mut Context, id: JobId, reason: StopReason) {
        if let Some(flow) = self.running_mut(id) {
            flow.reject(cx, reason);
        }
    }

    /// If the flow's steps have hosts waiting, holds those back and starts no more steps. Returns how many hosts.
    pub(crate) fn hold(&mut self, env: &mut JobEnv, id: JobId) -> usize {
        self.running_mut(id).map_or(0, |flow| flow.hold(env))
    }

    /// Ends each pause that the flow is in. Returns how many hosts waited for that, and at least one.
    pub(crate) fn resume(&mut self, env: &mut JobEnv, id: JobId) -> Option<usize> {
        self.running_mut(id)?.resume(env)
    }

    /// The summary of a step's job is durable.
    pub(crate) fn handle_step_ended(&self, cx: &mut Context, id: JobId, job: JobId) {
        if let Some(flow) = self.get(id) {
            flow.gather_step(cx, job);
        }
    }

    pub(crate) fn handle_step_gathered(
        &mut self,
        cx: &mut Context,
        id: JobId,
        job: JobId,
        results: StepResults,
        cause: Option<String>,
    ) {
        if let Some(flow) = self.running_mut(id) {
            flow.handle_step_gathered(cx, job, results, cause);
        }
    }

    pub(crate) fn handle_timeout(&mut self, env: &mut JobEnv, id: JobId) {
        if let Some(flow) = self.running_mut(id) {
            flow.advance(env);
        }
    }

    /// The flow's summary is durable.
    pub(crate) fn handle_stored(&mut self, env: &mut JobEnv, id: JobId) {
        let Some(flow) = self.live.remove(&id) else { return };
        self.by_user.remove(flow.record().user.clone(), id);
        if let Some(name) = flow.schedule() {
            self.by_schedule.remove(name.into(), id);
        }
        if let Some(earlier) = flow.source().resume {
            self.by_resumed.remove(earlier, id);
        }
        for file in files_of(env, &flow) {
            self.by_file.remove(file.into(), id);
        }
        self.awaiting_approval.remove(&id);
        env.cx.effect(Effect::JobUpdate(id, JobUpdate::Ended));
    }

    fn running_mut(&mut self, id: JobId) -> Option<&mut LiveFlow> {
        self.live.get_mut(&id).filter(|flow| !flow.record().has_ended())
    }

    fn insert(&mut self, env: &mut JobEnv, flow: LiveFlow) {
        let id = flow.record().id;
        self.by_user.insert(flow.record().user.clone(), id);
        if let Some(name) = flow.schedule() {
            self.by_schedule.insert(name.into(), id);
        }
        if let Some(earlier) = flow.source().resume {
            self.by_resumed.insert(earlier, id);
        }
        for file in files_of(env, &flow) {
            self.by_file.insert(file.into(), id);
        }
        if flow.record().awaits_approval() {
            self.awaiting_approval.insert(id);
        }
        env.cx.timers.set(Timer::Flow(id), env.cx.now.steady);
        self.live.insert(id, flow);
    }

    fn load_one(&mut self, env: &mut JobEnv, unfinished: UnfinishedFlow) -> Result<(), StoreError> {
        let id = unfinished.job;
        let store = env.cx.store.clone();
        let missing = || StoreError::Missing(format!("the flow {id}"));
        let mut record = store.get(JOBS, id)?.ok_or_else(missing)?;
        let request = store.get(REQUESTS, id)?.ok_or_else(missing)?.parse();
        let Some(flow) = request.ok().and_then(|request| Flow::check(&request).0) else {
            let error = Some("this version of the master cannot read the flow".into());
            let outcome = FlowOutcome { flow: StepStatus::Failed, error };
            live_flow::store_end(env, &mut record, &unfinished, Summary::default(), outcome);
            return Ok(());
        };
        let mut run = Run::new(flow, env.cx.now);
        for entry in
            store.rows_of(FLOW_LOG, id, 0).filter(|_| !env.cx.defect.is(Defect::ForgetsFlowLogs))
        {
            let entry = entry?;
            record.size_bytes += FLOW_LOG.put((id, 0), &entry).size_bytes() as u64;
            run.replay(entry);
        }
        env.jobs.restore_flow_backlog(env.cx, &record)?;
        let flow = LiveFlow::restored(env, record, unfinished, run);
        self.insert(env, flow);
        Ok(())
    }
}

fn files_of(env: &JobEnv, flow: &LiveFlow) -> Vec<FileId> {
    let user = env.access.users.named(&flow.record().user).map_or(0, |user| user.id);
    script_files(flow.source().scripts.values(), user).collect()
}

/// Returns the files that must be kept for a user to run the scripts with these ids.
pub(crate) fn script_files<'a>(
    ids: impl Iterator<Item = &'a String>,
    user: u32,
) -> impl Iterator<Item = FileId> {
    ids.flat_map(FileId::from_hex).flat_map(move |script| [script, receipt_of(script, user)])
}
