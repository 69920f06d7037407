//! Stands in for `workloads` on any system but Linux. Its agent lacks the capability, and so is assigned nothing.

use covey_agent_core::{WorkloadEffect, WorkloadEvent};
use covey_workload::Offer;

use crate::Config;
use crate::driver::{EventSender, Transfers};

pub(crate) const IS_SUPPORTED: bool = false;

pub(crate) struct Workloads;

pub fn supervise_tasks() -> anyhow::Result<()> {
    anyhow::bail!("workloads run only on Linux")
}

impl Workloads {
    pub(crate) fn open(_: &Config, _: EventSender) -> anyhow::Result<(Self, WorkloadEvent)> {
        Ok((Self, WorkloadEvent::Restored { stored: Box::default(), own_user: String::new() }))
    }

    pub(crate) fn offer(&mut self) -> Option<Offer> {
        None
    }

    pub(crate) fn carry_out(&mut self, _: &Transfers, _: WorkloadEffect) -> Option<WorkloadEvent> {
        None
    }
}
