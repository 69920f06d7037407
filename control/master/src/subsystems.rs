//! All the subsystems, for the handlers and queries that span several. No subsystem sees this struct.

use covey_types::JobId;

use crate::access::Access;
use crate::alerts::{AlertEvaluator, Alerts};
use crate::artifacts::Artifacts;
use crate::cluster::Cluster;
use crate::context::Context;
use crate::flows::Flows;
use crate::hosts::{Hosts, TreeConfig, TreeView};
use crate::jobs::Jobs;
use crate::output_reads::OutputReads;
use crate::proposals::Proposals;
use crate::schedules::{ScheduleEnv, Schedules};
use crate::scripts::Scripts;
use crate::store::StoreError;
use crate::submit::{JobEnv, Submissions};
use crate::syncs::{SyncView, Syncs};
use crate::utilization::UtilizationLog;
use crate::workloads::{WorkloadView, Workloads};

pub(crate) struct Subsystems {
    pub(crate) cluster: Cluster,
    pub(crate) hosts: Hosts,
    pub(crate) tree_config: TreeConfig,
    pub(crate) access: Access,
    pub(crate) alerts: Alerts,
    pub(crate) alert_evaluator: AlertEvaluator,
    pub(crate) utilization: UtilizationLog,
    pub(crate) output_reads: OutputReads,
    pub(crate) scripts: Scripts,
    pub(crate) jobs: Jobs,
    pub(crate) artifacts: Artifacts,
    pub(crate) syncs: Syncs,
    pub(crate) workloads: Workloads,
    pub(crate) submissions: Submissions,
    pub(crate) flows: Flows,
    pub(crate) schedules: Schedules,
    pub(crate) proposals: Proposals,
}

impl Subsystems {
    pub(crate) fn load(
        cx: &mut Context,
        cluster: Cluster,
        hosts: Hosts,
    ) -> Result<Self, StoreError> {
        let access = Access::load(&*cx.store)?;
        let mut jobs = Jobs::load(cx, &hosts)?;
        let mut artifacts = Artifacts::load(cx, &cluster)?;
        let syncs = Syncs::load(
            cx,
            SyncView { hosts: &hosts, access: &access, catalog: &artifacts.catalog },
        )?;
        let mut workloads = Workloads::load(
            cx,
            WorkloadView { hosts: &hosts, access: &access, artifacts: &artifacts },
        )?;
        let flows = Flows::load(&mut JobEnv {
            cx,
            hosts: &hosts,
            access: &access,
            jobs: &mut jobs,
            artifacts: &mut artifacts,
            syncs: &syncs,
            workloads: &mut workloads,
        })?;
        Ok(Self {
            cluster,
            hosts,
            tree_config: TreeConfig::default(),
            access,
            alerts: Alerts::load(cx)?,
            alert_evaluator: AlertEvaluator::default(),
            utilization: UtilizationLog::default(),
            output_reads: OutputReads::new(cx),
            jobs,
            artifacts,
            syncs,
            workloads,
            scripts: Scripts::default(),
            submissions: Submissions::default(),
            flows,
            schedules: Schedules::load(cx)?,
            proposals: Proposals::load(&*cx.store)?,
        })
    }

    /// Whether a change, a job or a flow with this id waits for a second person.
    pub(crate) fn awaits_approval(&self, id: JobId) -> bool {
        self.proposals.get(id).is_some()
            || self.jobs.get(id).is_some_and(|job| job.record().awaits_approval())
            || self.flows.get(id).is_some_and(|flow| flow.record().awaits_approval())
    }

    /// Returns the tree's configuration with what it is worked out from.
    pub(crate) fn tree(&mut self) -> (&mut TreeConfig, TreeView<'_>) {
        (&mut self.tree_config, TreeView { hosts: &self.hosts, cluster: &self.cluster })
    }

    pub(crate) fn job_env<'a>(&'a mut self, cx: &'a mut Context) -> JobEnv<'a> {
        self.flows(cx).1
    }

    /// Returns the syncs with what they depend on.
    pub(crate) fn syncs(&mut self) -> (&mut Syncs, SyncView<'_>) {
        (
            &mut self.syncs,
            SyncView { hosts: &self.hosts, access: &self.access, catalog: &self.artifacts.catalog },
        )
    }

    /// Returns the workloads with what they depend on.
    pub(crate) fn workloads(&mut self) -> (&mut Workloads, WorkloadView<'_>) {
        (
            &mut self.workloads,
            WorkloadView { hosts: &self.hosts, access: &self.access, artifacts: &self.artifacts },
        )
    }

    /// Returns the flows with what they act on.
    pub(crate) fn flows<'a>(&'a mut self, cx: &'a mut Context) -> (&'a mut Flows, JobEnv<'a>) {
        (
            &mut self.flows,
            JobEnv {
                cx,
                hosts: &self.hosts,
                access: &self.access,
                jobs: &mut self.jobs,
                artifacts: &mut self.artifacts,
                syncs: &self.syncs,
                workloads: &mut self.workloads,
            },
        )
    }

    /// Returns the schedules with what they act on.
    pub(crate) fn schedules<'a>(
        &'a mut self,
        cx: &'a mut Context,
    ) -> (&'a mut Schedules, ScheduleEnv<'a>) {
        let jobs = JobEnv {
            cx,
            hosts: &self.hosts,
            access: &self.access,
            jobs: &mut self.jobs,
            artifacts: &mut self.artifacts,
            syncs: &self.syncs,
            workloads: &mut self.workloads,
        };
        (
            &mut self.schedules,
            ScheduleEnv { jobs, flows: &mut self.flows, alerts: &mut self.alerts },
        )
    }
}
