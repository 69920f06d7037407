//! Stands in for `workloads` on any system but Linux. Its agent lacks the capability, and so is assigned nothing.

use covey_agent_core::{WorkloadEffect, WorkloadEvent};
use covey_pki::SecretKey;
use covey_spec::InstanceTask;

use crate::Config;
use crate::driver::{EventSender, Transfers};
use crate::supervisor::protocol::TaskSetting;

pub(crate) const IS_SUPPORTED: bool = false;

pub(crate) struct Workloads;

pub fn supervise_tasks() -> anyhow::Result<()> {
    anyhow::bail!("workloads run only on Linux")
}

pub fn check_sandbox() -> anyhow::Result<()> {
    supervise_tasks()
}

impl Workloads {
    pub(crate) fn open(
        _: &Config,
        _: &SecretKey,
        _: EventSender,
    ) -> anyhow::Result<(Self, WorkloadEvent)> {
        Ok((Self, WorkloadEvent::Restored { stored: Box::default(), own_user: String::new() }))
    }

    pub(crate) fn facts(&mut self) -> Vec<(String, String)> {
        Vec::new()
    }

    pub(crate) fn setting_of(&self, _: InstanceTask) -> Option<TaskSetting> {
        None
    }

    pub(crate) fn collect_garbage(&mut self) {}

    pub(crate) fn carry_out(&mut self, _: &Transfers, _: WorkloadEffect) -> Option<WorkloadEvent> {
        None
    }
}
