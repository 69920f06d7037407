//! The I/O of workloads, whose decisions are made in `covey-agent-core`.
//!
//! | Module | Does |
//! |---|---|
//! | `layout` | Names the files |
//! | `state` | Stores the core's state |
//! | `prepare` | Makes an instance's folder, unpacks its artifacts, and finds its ports |
//! | `tasks` | Starts supervisors, and passes messages to and from them |
//! | `roots`, `image` | Unpack the artifacts and images that tasks have as their roots |
//! | `protocol` | Nothing: it has the messages to and from supervisors |
//! | `supervisor`, `enclosure`, `health`, `output` | Run in a supervisor: one task, its sandbox and cgroups, its checks, and its output |
//! | `sandbox_check` | Finds out whether the host can make a sandbox |
//! | `logs` | Writes and reads tasks' output |
//! | `offer` | Measures what the host can offer, and what tasks use |

mod enclosure;
mod health;
mod image;
mod layout;
mod logs;
mod offer;
mod output;
mod prepare;
mod protocol;
mod roots;
mod sandbox_check;
mod state;
mod supervisor;
mod tasks;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use covey_agent_core::{StoredWorkloads, TaskId, WorkloadEffect, WorkloadEvent};
use covey_pki::SecretKey;
use covey_spec::{ArtifactId, InstanceTask};
use covey_types::CipherKey;
use covey_workload::Offer;

use self::layout::Layout;
use self::offer::Meter;
use self::prepare::Preparations;
use self::roots::Roots;
use self::sandbox_check::SandboxCheck;
pub use self::sandbox_check::check_sandbox;
pub use self::supervisor::supervise_tasks;
use self::tasks::Tasks;
use crate::Config;
use crate::driver::{EventSender, Transfers};
use crate::os::Account;
use crate::supervisor::protocol::TaskSetting;

pub(crate) const IS_SUPPORTED: bool = true;
/// A sweep looks at every log that is kept.
const SWEEP_LOGS_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Workloads {
    layout: Layout,
    events: EventSender,
    preparations: Preparations,
    roots: Roots,
    tasks: Tasks,
    meter: Meter,
    /// Absent if the host's policy takes no workloads.
    sandbox_check: Option<SandboxCheck>,
    state_key: CipherKey,
    log_bytes: u64,
    /// Present if an instance has been removed since the last sweep of the logs.
    sweep_logs_at: Option<Instant>,
}

impl Workloads {
    /// Also returns the core's first input.
    pub(crate) fn open(
        config: &Config,
        key: &SecretKey,
        events: EventSender,
    ) -> anyhow::Result<(Self, WorkloadEvent)> {
        let layout = Layout::new(&config.data);
        let state_key = state::key_of(key);
        let stored = state::read(&layout, &state_key)?;
        let mut roots = Roots::open(&layout);
        roots.note_in_use(artifacts_of(&stored));
        let tasks = Tasks::open(layout.clone(), config.log_bytes, &stored, events.clone())?;
        prepare::remove_strays(&layout, &stored);

        let own_user = config
            .policy
            .limits_users()
            .then(|| Account::find(None).ok())
            .flatten()
            .map(|it| it.name)
            .unwrap_or_default();
        let workloads = Self {
            preparations: Preparations::default(),
            meter: Meter::new(config.resources.clone()),
            sandbox_check: config.policy.check_workloads().is_ok().then(SandboxCheck::default),
            log_bytes: config.log_bytes,
            sweep_logs_at: None,
            layout,
            events,
            roots,
            tasks,
            state_key,
        };
        Ok((workloads, WorkloadEvent::Restored { stored: stored.into(), own_user }))
    }

    /// What the host offers, and why it has no sandbox, if it has none.
    pub(crate) fn facts(&mut self) -> Vec<(String, String)> {
        let Some(check) = &mut self.sandbox_check else { return Vec::new() };
        let failure = check.failure(&self.layout.data).cloned();
        let offer =
            Offer { cannot_sandbox: failure.is_some(), ..self.meter.offer(&self.tasks.running()) };
        let failure = failure.map(|error| (Offer::NO_SANDBOX_FACT.into(), error));
        [(Offer::FACT.into(), offer.to_string())].into_iter().chain(failure).collect()
    }

    /// `None` unless the task is running.
    pub(crate) fn setting_of(
        &self,
        InstanceTask { instance, number }: InstanceTask,
    ) -> Option<TaskSetting> {
        Some(self.tasks.running().get(&TaskId { instance, number })?.setting.clone())
    }

    /// Removes old logs, and the roots that nothing has used for a while.
    pub(crate) fn collect_garbage(&mut self) {
        self.roots.remove_unused();
        if self.sweep_logs_at.take_if(|time| *time <= Instant::now()).is_some() {
            let (layout, log_bytes) = (self.layout.clone(), self.log_bytes);
            tokio::task::spawn_blocking(move || logs::remove_old(&layout, log_bytes));
        }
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
                self.roots.note_in_use(artifacts_of(&stored));
                let key = self.state_key;
                tokio::task::spawn_blocking(move || {
                    if let Err(error) = state::write(&layout, &key, &stored) {
                        tracing::error!(
                            "{error:#}; after a restart, this agent will need the master to run its workloads"
                        );
                    }
                    events.workloads(WorkloadEvent::Stored);
                });
            }
            WorkloadEffect::Prepare { instance, revision, taken } => {
                let begun = self.preparations.begin(
                    &layout,
                    transfers,
                    &mut self.roots,
                    instance,
                    revision,
                    &taken,
                );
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
            WorkloadEffect::Kill(task) => self.tasks.kill(task),
            WorkloadEffect::Measure => {
                let measure = self.meter.measure(self.tasks.running());
                tokio::task::spawn_blocking(move || {
                    events.workloads(WorkloadEvent::Measured(measure()))
                });
            }
            WorkloadEffect::Renew { task, until } => self.tasks.renew(task, until),
            WorkloadEffect::Remove(instance) => {
                self.tasks.forget(instance);
                self.preparations.remove(layout, instance);
                self.sweep_logs_at.get_or_insert_with(|| Instant::now() + SWEEP_LOGS_EVERY);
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

fn artifacts_of(stored: &StoredWorkloads) -> BTreeSet<ArtifactId> {
    stored.revisions.iter().flat_map(|it| it.artifacts.values()).map(|it| it.id).collect()
}
