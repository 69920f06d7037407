//! Upgrades: checks a staged program, and restarts the agent to try it.

use std::ops::ControlFlow;

use covey_access::Policy;
use covey_agent_core::{Input, UpgradeEffect, UpgradeEvent};
use covey_report::{Outcome, Reason, Status};
use covey_spec::Upgrade;
use covey_types::JobId;

use super::EventSender;
use crate::Config;
use crate::upgrade::{self, Checked, Denial, Programs};

pub(super) struct Upgrades {
    programs: Programs,
    policy: Policy,
    events: EventSender,
}

impl Upgrades {
    pub(super) fn new(config: &Config, events: EventSender) -> Self {
        Self { programs: Programs::of(&config.data), policy: config.policy.clone(), events }
    }

    /// Finds the upgrade that an earlier run of the agent has left to this one.
    pub(super) fn left_by_earlier_run(&self) -> Option<Input> {
        let pending =
            self.programs.pending().inspect_err(|error| tracing::warn!("{error:#}")).ok()??;
        let job = pending.job;
        let event = if upgrade::is_on_trial() {
            UpgradeEvent::OnTrial
        } else {
            UpgradeEvent::TrialEnded(pending.outcome().into())
        };
        Some(Input::Upgrade { job, event })
    }

    /// Breaks when the agent is to restart.
    pub(super) fn carry_out(
        &self,
        job: JobId,
        effect: UpgradeEffect,
    ) -> ControlFlow<(), Option<UpgradeEvent>> {
        match effect {
            UpgradeEffect::Check(upgrade) => self.spawn_check(job, *upgrade),
            UpgradeEffect::BeginTrial(upgrade) => {
                if let Err(error) = self.programs.record_pending(job, &upgrade) {
                    return ControlFlow::Continue(Some(refused(&error)));
                }
                tracing::info!(%job, "restarting, to try a new program");
                return ControlFlow::Break(());
            }
            UpgradeEffect::CleanUp { has_succeeded } => {
                self.programs.remove_trial();
                if has_succeeded {
                    self.programs.remove_staged();
                }
            }
        }
        ControlFlow::Continue(None)
    }

    fn spawn_check(&self, job: JobId, upgrade: Upgrade) {
        let program = blake3::Hash::from(*upgrade.blake3);
        let check = upgrade::check(self.programs.clone(), upgrade, self.policy.clone());
        let events = self.events.clone();
        tokio::spawn(async move {
            let event = match check.await {
                Ok(Checked::New) => UpgradeEvent::Passed,
                Ok(Checked::AlreadyRunning) => {
                    UpgradeEvent::Ended(upgrade::already_running(program).into())
                }
                Err(error) => refused(&error),
            };
            events.input(Input::Upgrade { job, event });
        });
    }
}

fn refused(error: &anyhow::Error) -> UpgradeEvent {
    let outcome = if error.is::<Denial>() {
        Outcome::not_ok(Status::Denied, error.to_string()).with_code(Reason::PolicyDenied)
    } else {
        Outcome::failed(format!("refused the program: {error:#}")).with_code(Reason::UpgradeFailed)
    };
    UpgradeEvent::Ended(outcome.into())
}
