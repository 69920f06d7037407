//! The I/O of workloads, whose decisions are made in `covey-agent-core`.
//!
//! | Module | Does |
//! |---|---|
//! | `layout` | Names the files |
//! | `state` | Stores the core's state |
//! | `prepare` | Makes an instance's folder, unpacks its artifacts, and finds its ports |
//! | `tasks` | Starts supervisors, and passes messages to and from them |
//! | `supervisor`, `health` | Run in a supervisor: one task, and its checks |
//! | `logs` | Writes and reads tasks' output |
//! | `offer` | Measures what the host can offer |

mod health;
mod layout;
mod logs;
mod offer;
mod prepare;
mod state;
mod supervisor;
mod tasks;

use covey_agent_core::{StoredWorkloads, WorkloadEffect, WorkloadEvent};
use covey_workload::Offer;

use self::layout::Layout;
use self::offer::Meter;
use self::prepare::Preparations;
pub use self::supervisor::supervise_tasks;
use self::tasks::Tasks;
use crate::Config;
use crate::driver::{EventSender, Transfers};
use crate::os::Account;

pub(crate) const IS_SUPPORTED: bool = true;

pub(crate) struct Workloads {
    layout: Layout,
    events: EventSender,
    preparations: Preparations,
    tasks: Tasks,
    /// Absent if the host's policy takes no workloads.
    meter: Option<Meter>,
}

impl Workloads {
    /// Also returns the core's first input.
    pub(crate) fn open(
        config: &Config,
        events: EventSender,
    ) -> anyhow::Result<(Self, WorkloadEvent)> {
        let layout = Layout::new(&config.data);
        let stored: StoredWorkloads = state::read(&layout)?;
        let tasks = Tasks::open(layout.clone(), config.log_bytes, &stored, events.clone())?;
        prepare::remove_strays(&layout, &stored);
        let meter =
            config.policy.check_workloads().is_ok().then(|| Meter::new(config.resources.clone()));
        let own_user = config
            .policy
            .limits_users()
            .then(|| Account::find(None).ok())
            .flatten()
            .map(|it| it.name)
            .unwrap_or_default();
        let workloads =
            Self { preparations: Preparations::default(), layout, events, tasks, meter };
        Ok((workloads, WorkloadEvent::Restored { stored: stored.into(), own_user }))
    }

    pub(crate) fn offer(&mut self) -> Option<Offer> {
        Some(self.meter.as_mut()?.offer(&self.tasks.usages()))
    }

    /// Returns the answer, for an effect that has one at once.
    pub(crate) fn carry_out(
        &mut self,
        transfers: &Transfers,
        effect: WorkloadEffect,
    ) -> Option<WorkloadEvent> {
        let (layout, events) = (self.layout.clone(), self.events.clone());
        match effect {
            WorkloadEffect::Store(stored) => {
                tokio::task::spawn_blocking(move || {
                    if let Err(error) = state::write(&layout, &stored) {
                        tracing::error!(
                            "{error:#}; after a restart, this agent will need the master to run its workloads"
                        );
                    }
                    events.workloads(WorkloadEvent::Stored);
                });
            }
            WorkloadEffect::Prepare { instance, revision, taken } => {
                let begun = self.preparations.begin(&layout, transfers, instance, revision, &taken);
                return begun.err().map(|error| WorkloadEvent::Prepared {
                    instance,
                    result: Err(format!("{error:#}")),
                });
            }
            WorkloadEffect::Start { task, start } => {
                return self
                    .tasks
                    .start(task, *start)
                    .map(|event| WorkloadEvent::Task { task, event });
            }
            WorkloadEffect::Adopt(task) => self.tasks.adopt(task),
            WorkloadEffect::Stop(task) => self.tasks.stop(task),
            WorkloadEffect::Renew { task, until } => self.tasks.renew(task, until),
            WorkloadEffect::Remove(instance) => {
                self.tasks.forget(instance);
                self.preparations.remove(layout, instance);
            }
            WorkloadEffect::ReadLog { id, request } => {
                tokio::spawn(async move {
                    events.workloads(WorkloadEvent::Log {
                        id,
                        chunk: logs::read(&layout, request).await,
                    })
                });
            }
            WorkloadEffect::Names(_) => {}
        }
        None
    }
}
